//! Convolution: the geometry that its families share, and the families.

pub mod gather;
pub mod tap_range;
pub mod window;

#[cfg(any(
    not(one_family),
    family = "conv_ampere",
    family = "conv_turing",
    family = "quantized_mma",
    custom_epilogues
))]
pub mod ampere;
#[cfg(any(not(one_family), family = "block_diagonal"))]
pub mod block_diagonal;
#[cfg(any(not(one_family), family = "conv_causal"))]
pub mod causal;
#[cfg(any(not(one_family), family = "channel_sum"))]
pub mod channel_sum;
#[cfg(any(not(one_family), family = "col2im"))]
pub mod col2im;
#[cfg(any(not(one_family), family = "conv_depthwise"))]
pub mod depthwise;
#[cfg(any(not(one_family), family = "conv_direct", family = "quantized_direct"))]
pub mod direct;
#[cfg(any(not(one_family), family = "conv_fma"))]
pub mod fma;
#[cfg(any(not(one_family), family = "conv_gemv"))]
pub mod gemv;
#[cfg(any(not(one_family), family = "conv_halo"))]
pub mod halo;
#[cfg(any(not(one_family), family = "conv_hopper", family = "quantized_hopper", custom_epilogues))]
pub mod hopper;
#[cfg(any(not(one_family), family = "im2col"))]
pub mod im2col;
#[cfg(any(not(one_family), family = "interleave"))]
pub mod interleave;
pub mod pointwise;
#[cfg(any(not(one_family), family = "quantized_depthwise"))]
pub mod quantized_depthwise;
#[cfg(any(not(one_family), family = "quantized_thin"))]
pub mod quantized_thin;
#[cfg(any(not(one_family), family = "unpad"))]
pub mod unpad;
#[cfg(any(not(one_family), family = "winograd"))]
pub mod winograd;
