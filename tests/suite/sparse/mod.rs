//! SDDMM, the sparse-times-dense product, softmax and attention.

mod attention;
mod case;
mod corners;
mod gradients;
mod infinities;
mod large;
mod limits;
mod masks;
mod patterns;
mod products;
mod softmax;
mod spmm_tiles;
mod stacks;
mod trusted;
mod tuning;
