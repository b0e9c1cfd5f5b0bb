//! The kernels, one module per family.

#[cfg(any(not(one_family), family = "conformance"))]
pub mod conformance;
#[cfg(any(not(one_family), family = "conv_direct"))]
pub mod conv_direct;
#[cfg(any(not(one_family), family = "conv_hopper"))]
pub mod conv_hopper;
#[cfg(any(not(one_family), family = "split_sum"))]
pub mod split_sum;
