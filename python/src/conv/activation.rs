//! `warpweft::activation_gradient`: the backward pass of a fused activation, with the bias's gradient.

use std::ffi::CStr;

use warpweft::{ActivationOperands, Conv, DType, Layout};

use super::layout::packed_strides;
use crate::activation::Function;
use crate::error::{Result, require};
use crate::place::Place;
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::{Tensor, VECTOR_BYTES};

arguments! {
    /// Its results are the gradients of the activation's input and of the bias, which is empty if there is none.
    pub struct ActivationGradient {
        gradient: Tensor,
        saved: Tensor,
        function: Function,
        is_output_saved: bool,
        has_bias: bool,
        is_bias_f32: bool,
        channels_last: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for ActivationGradient {
    const SCHEMA: &CStr = c"activation_gradient(Tensor gradient, Tensor saved, int activation, float? slope, \
        bool is_output_saved, bool has_bias, bool is_bias_f32, bool channels_last) -> (Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for ActivationGradient {
    const NAME: &CStr = c"activation_gradient";
    type Results = [Tensor; 2];

    fn run(&self) -> Result<[Tensor; 2]> {
        let Self { gradient, saved, function, .. } = self;
        let (shape, dtype, location) = (saved.shape(), saved.dtype()?, saved.location()?);
        gradient.require_like("output's gradient", dtype, location)?;
        require!(
            gradient.shape() == shape && (3..=5).contains(&shape.len()),
            "the output's gradient is {:?} and the saved tensor {shape:?}, but they must have one shape of 3 to 5 axes",
            gradient.shape()
        );
        let layout = if self.channels_last { Layout::ChannelsLast } else { Layout::ChannelsFirst };
        let (place, bias_dtype) = (Place::of(location)?, if self.is_bias_f32 { DType::F32 } else { dtype });
        // Only the output's shape counts, and this plan takes no search, so it needs no cache.
        let (mut input, mut filter) = (shape.to_vec(), vec![1; shape.len()]);
        std::mem::swap(&mut input[1], &mut filter[0]);
        let plan =
            Conv::new(input, filter).layout(layout).activation_gradient_untyped(dtype, bias_dtype, &place.device()?)?;

        let strides = packed_strides(shape, layout);
        let packed_copy = |tensor: &Tensor| {
            let is_packed = tensor.alignment() == VECTOR_BYTES && tensor.has_strides(&strides);
            (!is_packed).then(|| tensor.with_strides(&strides)).transpose()
        };
        let (saved_copy, gradient_copy) = (packed_copy(saved)?, packed_copy(gradient)?);
        let (saved, gradient) = (saved_copy.as_ref().unwrap_or(saved), gradient_copy.as_ref().unwrap_or(gradient));
        let result = Tensor::empty(shape, &strides, dtype, location)?;
        let bias = Tensor::empty(&[if self.has_bias { shape[1] } else { 0 }], &[1], bias_dtype, location)?;
        let scratch = Tensor::workspace(if self.has_bias { plan.workspace_bytes() } else { 0 }, location)?;

        let mut operands =
            ActivationOperands::new(function.activation()?, saved.address(), gradient.address(), result.address());
        (operands.slope, operands.is_output_saved) = (function.slope, self.is_output_saved);
        operands.sums.bias = if self.has_bias { bias.address() } else { 0 };
        operands.sums.workspace = scratch.as_ref().map_or(0, Tensor::address);
        let stream = place.current_stream()?;
        // SAFETY: every tensor is on the plan's device, packed in its layout, and those that it writes are new. PyTorch
        // reuses memory in the order of the current stream, so all of it outlasts the run.
        unsafe { plan.run_raw(stream, &operands) }?;
        Ok([result, bias])
    }
}
