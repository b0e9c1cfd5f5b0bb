//! SDDMM, SpMM, softmax and attention: what their families share, and the families.

pub mod dense;
pub mod normalizer;
pub mod segments;
pub mod tile;

#[cfg(any(not(one_family), family = "analysis"))]
pub mod analysis;
#[cfg(any(not(one_family), family = "attention"))]
pub mod attention;
#[cfg(any(not(one_family), family = "sddmm_gather"))]
pub mod sddmm_gather;
#[cfg(any(not(one_family), family = "sddmm_hopper"))]
pub mod sddmm_hopper;
#[cfg(any(not(one_family), family = "sddmm_tiles"))]
pub mod sddmm_tiles;
#[cfg(any(not(one_family), family = "softmax"))]
pub mod softmax;
#[cfg(any(not(one_family), family = "spmm"))]
pub mod spmm;
