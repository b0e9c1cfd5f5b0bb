//! Batch and group normalisation: the overrides of PyTorch's operators, and warpweft's own with an activation and a residual.

mod call;
pub mod fused;
mod layout;
pub mod overrides;
