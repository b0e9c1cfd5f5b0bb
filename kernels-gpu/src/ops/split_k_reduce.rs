//! The second launch of split-K: [reduces](crate::gemm::split_k::reduce) the partials and runs the epilogue.
//!
//! There is a kernel for each [`Layout`] of the partials.

pub mod fragments;
pub mod packed;

use crate::tile::element::DType;

/// Threads in a block.
pub const THREADS: u32 = 256;
/// The shared memory of a block.
pub const SHARED_BYTES: u32 = THREADS * 16;

/// How the launch before stored each split's accumulators.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// As the tensor cores hold them: [`Partials`](crate::gemm::split_k::Partials).
    Fragments,
    /// As a packed tensor with the result's axes, in any order.
    Packed,
}

/// The layout of a kernel's partials, and the type of its result.
pub type Spec = (Layout, DType);
