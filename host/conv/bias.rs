//! The bias gradient, which is the gradient of a pointwise filter over one channel of ones.

use crate::{ConvPlan, Element, Epilogue, RawOperands, RawStream, Result, Stream, View, ViewMut};

/// A planned bias gradient: the sum, for each channel, of an output's gradient of `T`, written as `V`.
#[derive(Clone, Debug)]
pub struct BiasPlan<T, V = T>(pub(super) ConvPlan<T, V>);

impl<T: Element, V: Element> BiasPlan<T, V> {
    /// Enqueues `bias = α · sum + β · bias`, given `[α, β]`. If β is 0 the old contents are not read.
    ///
    /// # Errors
    ///
    /// As [`ConvPlan::run`].
    pub fn run_scaled<'a>(
        &self,
        stream: &Stream,
        gradient: impl Into<View<'a, T>>,
        bias: impl Into<ViewMut<'a, V>>,
        [alpha, beta]: [f64; 2],
    ) -> Result<()> {
        self.0.run_on_views(stream, None, gradient.into(), bias.into(), Epilogue::new().alpha(alpha).accumulate(beta))
    }

    /// Enqueues the plain sums.
    ///
    /// # Errors
    ///
    /// As [`ConvPlan::run`].
    pub fn run<'a>(
        &self,
        stream: &Stream,
        gradient: impl Into<View<'a, T>>,
        bias: impl Into<ViewMut<'a, V>>,
    ) -> Result<()> {
        self.run_scaled(stream, gradient, bias, [1.0, 0.0])
    }

    /// As [`Self::run_scaled`], on a caller's memory and stream.
    ///
    /// # Errors
    ///
    /// As [`ConvPlan::run_raw`].
    ///
    /// # Safety
    ///
    /// As [`ConvPlan::run_raw`].
    pub unsafe fn run_raw(&self, stream: RawStream, gradient: u64, bias: u64, [alpha, beta]: [f64; 2]) -> Result<()> {
        // SAFETY: the caller's contract. This plan needs neither an input nor workspace.
        unsafe {
            self.0.run_raw(stream, &RawOperands { alpha, beta, residual: bias, ..RawOperands::new(0, gradient, bias) })
        }
    }
}
