//! The PTX of the kernels that the tests launch.

/// As the builder wrote it.
pub const PTX: &str = include_str!(env!("KERNELS_PTX"));
