//! Convolutions of 8-bit operands.

mod case;
mod families;
mod rules;
