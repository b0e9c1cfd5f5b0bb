//! Element types and arithmetic.

pub mod divisor;
pub mod element;
pub mod math;
pub mod moments;
pub mod real;
pub mod two_level;
