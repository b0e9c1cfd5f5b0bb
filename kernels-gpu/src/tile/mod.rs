//! Element types, arithmetic, and layouts of shared memory.

pub mod divisor;
pub mod element;
pub mod real;
