//! SDDMM and the sparse-times-dense product.

mod case;
mod corners;
mod gradients;
mod large;
mod patterns;
mod products;
