//! Runs the `warpweft` executable as a user does.

mod attention;
mod calibration;
mod causal;
mod dtypes;
mod files;
mod model;
mod norm;
mod passes;
mod patterns;
mod quantized;
mod refusals;
mod runs;
mod sddmm;
mod sddmm_passes;
mod support;
