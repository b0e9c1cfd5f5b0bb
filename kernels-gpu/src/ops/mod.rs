//! The kernels. Each family is one module, which wires a loader and an epilogue to a mainloop, or is no GEMM at all.

pub mod border;
#[cfg(any(not(one_family), family = "conformance"))]
pub mod conformance;
pub mod conv;
#[cfg(any(not(one_family), family = "norm"))]
pub mod norm;
#[cfg(any(not(one_family), family = "repack"))]
pub mod repack;
pub mod sparse;
#[cfg(any(not(one_family), family = "split_k_reduce"))]
pub mod split_k_reduce;
