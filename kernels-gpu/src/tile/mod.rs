//! Element types and arithmetic.

pub mod bytes;
pub mod custom;
pub mod divisor;
pub mod element;
pub mod math;
pub mod moments;
pub mod real;
pub mod scan;
pub mod two_level;
