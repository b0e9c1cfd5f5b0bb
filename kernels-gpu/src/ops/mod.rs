//! The kernels, one module per family.

#[cfg(any(not(one_family), family = "conv_direct"))]
pub mod conv_direct;
