//! Batch and group normalisation: the overrides of PyTorch's operators, and warpweft's own with an activation and a residual.

pub mod call;
pub mod fused;
pub mod layout;
pub mod overrides;
