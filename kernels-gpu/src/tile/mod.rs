//! Element types, arithmetic, and layouts of shared memory.

pub mod dense;
pub mod divisor;
pub mod element;
pub mod long_sums;
pub mod product;
pub mod real;
pub mod split;
pub mod sums;
