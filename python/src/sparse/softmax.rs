//! `warpweft::softmax` and its backward pass, on tensors of batches × entries.

use std::ffi::CStr;

use super::pattern::Pattern;
use super::plan::{Problem, Product};
use super::strides_of_result;
use crate::error::{Result, require};
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;

arguments! {
    pub struct Softmax {
        pattern: Tensor,
        /// The scores or, backward, the weights.
        input: Tensor,
        /// Whether the result has its batches side by side.
        side_by_side: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Softmax {
    const SCHEMA: &CStr = c"softmax(Tensor pattern, Tensor scores, bool side_by_side) -> Tensor";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Softmax {
    const NAME: &CStr = c"softmax";
    type Results = Tensor;

    fn run(&self) -> Result<Tensor> {
        self.run_pass(None)
    }
}

arguments! {
    pub struct SoftmaxBackward {
        softmax: Softmax,
        gradient: Tensor,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for SoftmaxBackward {
    const SCHEMA: &CStr =
        c"softmax_backward(Tensor pattern, Tensor weights, bool side_by_side, Tensor gradient) -> Tensor";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for SoftmaxBackward {
    const NAME: &CStr = c"softmax_backward";
    type Results = Tensor;

    fn run(&self) -> Result<Tensor> {
        self.softmax.run_pass(Some(&self.gradient))
    }
}

impl Softmax {
    fn run_pass(&self, gradient: Option<&Tensor>) -> Result<Tensor> {
        let (pattern, dtype) = (Pattern::of(&self.pattern)?, self.input.dtype()?);
        let shape = [self.input.shape().first().copied().unwrap_or(0), pattern.entries.len()];
        let (strides, location) = (strides_of_result(&shape, self.side_by_side), pattern.place.location());
        let (mut addresses, mut copies) = ([0; 2], Vec::new());
        for (address, tensor) in addresses.iter_mut().zip([&self.input].into_iter().chain(gradient)) {
            tensor.require_like("tensor of scores", dtype, location)?;
            require!(tensor.shape() == shape, "the scores are {:?}, but the pattern needs {shape:?}", tensor.shape());
            // All operands of a plan lie alike.
            let copy = (!tensor.has_strides(&strides)).then(|| tensor.with_strides(&strides)).transpose()?;
            *address = copy.as_ref().unwrap_or(tensor).address();
            copies.push(copy);
        }
        let product = Product::Softmax { value_strides: [strides[0], strides[1]] };
        let result = Tensor::empty(&shape, &strides, dtype, location)?;
        // SAFETY: the operands, or their copies, have these strides, and the result is new.
        unsafe { pattern.run(Problem { product, dtype, batches: shape[0], depth: 0 }, addresses, &result) }?;
        Ok(result)
    }
}
