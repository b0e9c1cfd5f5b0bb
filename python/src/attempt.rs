//! `warpweft_attempt`: the fused operators for compiled graphs, which hand a call back where the others raise an error.
//!
//! The results of a call that is declined are all `None`, and nothing has been written. `_fallback.py` then computes it.

use std::ffi::CStr;

use crate::error::Result;
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::Argument;
use crate::torch::tensor::Tensor;

/// An operator whose work PyTorch could do in several calls.
pub struct Attempt<O>(O);

impl<O: Argument> Argument for Attempt<O> {
    const WORDS: usize = O::WORDS;

    unsafe fn take(words: &[u64]) -> Self {
        // SAFETY: the caller's contract.
        Self(unsafe { O::take(words) })
    }
}

// SAFETY: the arguments and the results are `O`'s.
unsafe impl<const N: usize, O: CustomOperator<Results = [Tensor; N]>> CustomOperator for Attempt<O> {
    const SCHEMA: &CStr = O::SCHEMA;
}

// SAFETY: the arguments and the results are `O`'s.
unsafe impl<const N: usize, O: Operator<Results = [Tensor; N]>> Operator for Attempt<O> {
    const NAME: &CStr = O::NAME;
    type Results = [Tensor; N];

    fn run(&self) -> Result<[Tensor; N]> {
        self.0.run()
    }

    /// It counts nothing, as the overrides will count the calls that take its place.
    fn fall_back(&self, _: String) -> Result<[Tensor; N]> {
        Ok(std::array::from_fn(|_| Tensor::undefined()))
    }
}
