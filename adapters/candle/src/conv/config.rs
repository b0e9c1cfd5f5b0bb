//! All of a convolution's description that does not follow from its tensors.

use std::path::Path;
use std::time::Duration;

use candle_core::Tensor;
use warpweft::{Conv, DEFAULT_WORKSPACE_LIMIT, Layout, Padding, PaddingMode, PerAxis, Precision};

use super::tuning::Tuning;
use crate::layout::layout_of;

/// The geometry and the options of a [`conv`](crate::conv()). A setter that [`warpweft::Conv`] also has
/// means the same.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConvConfig {
    stride: PerAxis,
    dilation: PerAxis,
    padding: Padding,
    padding_mode: PaddingMode,
    crop: [PerAxis; 2],
    pub(crate) groups: usize,
    pub(crate) is_transposed: bool,
    output_padding: PerAxis,
    precision: Precision,
    workspace_limit: usize,
    is_contiguous: bool,
    pub(super) tuning: Tuning,
}

impl Default for ConvConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl ConvConfig {
    /// Stride 1, without padding, dilation or groups.
    pub fn new() -> Self {
        Self {
            stride: 1.into(),
            dilation: 1.into(),
            padding: 0.into(),
            padding_mode: PaddingMode::Zeros,
            crop: [0.into(), 0.into()],
            groups: 1,
            is_transposed: false,
            output_padding: 0.into(),
            precision: Precision::default(),
            workspace_limit: DEFAULT_WORKSPACE_LIMIT,
            is_contiguous: false,
            tuning: Tuning::default(),
        }
    }

    /// Sets the step from one window to the next.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// Sets the step from one tap to the next.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Sets the amount of padding around the input.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Sets what the padding holds.
    pub fn padding_mode(self, padding_mode: PaddingMode) -> Self {
        Self { padding_mode, ..self }
    }

    /// Sets negative padding: the elements that are left out at the start and at the end of the input.
    pub fn crop(self, before: impl Into<PerAxis>, after: impl Into<PerAxis>) -> Self {
        Self { crop: [before.into(), after.into()], ..self }
    }

    /// Splits the channels into groups that are convolved apart.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Makes it a transposed convolution, whose filter is C×K/groups×spatial.
    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// Sets the elements added at the end of a transposed convolution's output.
    pub fn output_padding(self, padding: impl Into<PerAxis>) -> Self {
        Self { output_padding: padding.into(), ..self }
    }

    /// Sets how products may be computed. By default f32 keeps its precision.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets the most scratch memory, in bytes, that a pass takes from candle's allocator.
    pub fn workspace_limit(self, bytes: usize) -> Self {
        Self { workspace_limit: bytes, ..self }
    }

    /// Makes the output contiguous even if the input is channels last, for those of candle's operations that refuse a
    /// permuted view.
    pub fn contiguous(self) -> Self {
        Self { is_contiguous: true, ..self }
    }

    /// Has each pass [time its candidates](warpweft::Ranking::tune_with) at its first call with each shape, for about so
    /// long, and keep the fastest. That call waits for the device. The default is zero, which times nothing.
    ///
    /// The winner can differ from one process to the next, and with it the last bits of a result.
    pub fn tune(self, budget: Duration) -> Self {
        Self { tuning: Tuning { budget, ..self.tuning }, ..self }
    }

    /// Keeps the times in a [`warpweft::TuningCache`] in this folder. Without [`Self::tune`], they are only recalled.
    pub fn tuning_cache(self, folder: impl AsRef<Path>) -> Self {
        Self { tuning: Tuning { folder: Some(folder.as_ref().into()), ..self.tuning }, ..self }
    }

    pub(super) fn result_layout(&self, input: &Tensor) -> Layout {
        if self.is_contiguous { Layout::ChannelsFirst } else { layout_of(input) }
    }

    pub(super) fn describe(&self, input: &[usize], filter: &[usize]) -> Conv {
        let Self { stride, dilation, padding, padding_mode, crop: [before, after], output_padding, .. } = self.clone();
        let conv = Conv::new(input, filter).stride(stride).dilation(dilation).groups(self.groups);
        let conv = conv.padding(padding).padding_mode(padding_mode).crop(before, after).output_padding(output_padding);
        let conv = conv.precision(self.precision).workspace_limit(self.workspace_limit);
        if self.is_transposed { conv.transposed() } else { conv }
    }
}
