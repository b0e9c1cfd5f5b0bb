//! A forward pass of 8-bit operands, as one of their values less their zero points. Padding then is zeros.

use super::{Convolution, Values};
use crate::error::require;
use crate::prelude::sum_type;
use crate::{Conv, Element, Operand, Pass, Result};

impl Convolution<'static, f64> {
    /// The sums of a forward pass of 8-bit operands, with the zero points of the input and the filter. Operands are packed
    /// in logical order. `filter_zero_points` has one for each output channel if the description says so, and else none.
    ///
    /// Each result is in the type of the sums, and exact for integers. For an output of another type, go on with
    /// [`stored_as`](crate::reference::Expected::stored_as), the epilogue, and the output's scale and zero point.
    ///
    /// # Errors
    ///
    /// If the description is illegal for these types, or an operand has the wrong length.
    pub fn quantized<T: Element, W: Element>(
        conv: &Conv,
        input: &[T],
        filter: &[W],
        filter_zero_points: &[W],
    ) -> Result<Self> {
        let mut quantization = conv.quantization;
        quantization.zero_points[Operand::Output as usize] = 0;
        let quantization = quantization.checked(Pass::Forward, [T::DTYPE, sum_type(T::DTYPE)])?;
        let (described, channels) = (quantization.filter_dtype.unwrap_or(T::DTYPE), conv.shape_of(Operand::Output)?[1]);
        require!(W::DTYPE == described, "the filter is {}, but the description has one of {described}", W::DTYPE);
        let (given, needed) =
            (filter_zero_points.len(), if quantization.has_channel_zero_points { channels } else { 0 });
        require!(given == needed, "the filter has {given} zero points, but the description needs {needed}");

        let (shape, (_, groups, is_transposed)) = (conv.shape_of(Operand::Filter)?, conv.ordinary_geometry()?);
        let (len, taps) = (filter.len(), shape[2..].iter().product::<usize>());
        require!(len == shape.iter().product(), "the filter has {len} elements, but its shape is {shape:?}");
        let channel_of = |index: usize| {
            let (outer, inner) = (index / taps / shape[1], index / taps % shape[1]);
            if is_transposed { outer / (shape[0] / groups) * shape[1] + inner } else { outer }
        };
        let [of_input, of_filter, _] = quantization.zero_points.map(f64::from);
        let zero_point = |index| filter_zero_points.get(channel_of(index)).map_or(of_filter, |point| point.to_f64());
        let input = input.iter().map(|value| value.to_f64() - of_input).collect();
        let filter = filter.iter().enumerate().map(|(index, weight)| weight.to_f64() - zero_point(index)).collect();
        Self::of_values(conv, Pass::Forward, [input, filter].map(Values::Owned), T::DTYPE)
    }
}
