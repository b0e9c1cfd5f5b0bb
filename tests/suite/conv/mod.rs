//! Convolution.

mod ampere;
mod bias;
mod case;
mod geometries;
mod gradients;
mod hopper;
mod illegal;
mod large;
mod narrow;
mod planning;
mod regressions;
mod tensor_cores;
