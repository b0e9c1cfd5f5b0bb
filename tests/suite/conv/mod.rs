//! Convolution.

mod case;
mod geometries;
mod gradients;
mod illegal;
mod large;
mod planning;
mod regressions;
