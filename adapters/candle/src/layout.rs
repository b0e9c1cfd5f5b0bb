//! The order of a tensor's axes.
//!
//! candle takes an operation's result for contiguous. So a channels-last result has its axes in the order of memory, and
//! the caller gets a permuted view in logical order: batch × channels × spatial.

use candle_core::{Result, Shape, Tensor};
use warpweft::Layout;

pub(crate) fn layout_of(tensor: &Tensor) -> Layout {
    let is_last = tensor.stride().get(1) == Some(&1) && !tensor.is_contiguous();
    if is_last { Layout::ChannelsLast } else { Layout::ChannelsFirst }
}

/// A logical shape in the order of a layout's memory.
pub(crate) fn shape_in_memory(logical: &[usize], layout: Layout) -> Shape {
    let mut shape = logical.to_vec();
    shape[1..].rotate_left(usize::from(layout == Layout::ChannelsLast));
    shape.into()
}

/// A view in logical order of a tensor whose axes are in the order of a layout's memory.
pub(crate) fn in_logical_order(tensor: &Tensor, layout: Layout) -> Result<Tensor> {
    let last = tensor.rank() - 1;
    match layout {
        Layout::ChannelsLast => tensor.permute([0, last].into_iter().chain(1..last).collect::<Vec<_>>()),
        _ => Ok(tensor.clone()),
    }
}

/// The inverse of [`in_logical_order`]. The result is contiguous, so it is a copy unless the tensor is packed in that layout.
pub(crate) fn packed(tensor: &Tensor, layout: Layout) -> Result<Tensor> {
    match layout {
        Layout::ChannelsLast => {
            tensor.permute([0].into_iter().chain(2..tensor.rank()).chain([1]).collect::<Vec<_>>())?.contiguous()
        }
        _ => tensor.contiguous(),
    }
}
