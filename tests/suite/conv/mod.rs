//! Forward convolution.

mod case;
mod geometries;
mod illegal;
mod large;
mod planning;
mod regressions;
