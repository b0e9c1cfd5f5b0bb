//! How tuning runs a convolution's candidates, and how its cache tells convolutions apart.

use std::time::Duration;

use super::expectations;
use crate::conv::problem::geometry::Axis;
use crate::conv::problem::{Problem, Tensor};
use crate::planner::candidate::Choice;
use crate::planner::stopwatch::Tunable;
use crate::{
    ConvCandidate, ConvOperands, ConvPlan, DType, EpilogueKind, Ranking, RawStream, Result, Tuned, TuningCache, Untyped,
};

impl Tunable for Problem {
    type Plan = ConvPlan<Untyped>;

    /// Format 1 of the cache fixes this text, so add to it only for problems that could not be described before.
    fn cache_key(&self) -> Result<String> {
        let Self { pass, transposed, dtype, result_dtype, precision, has_transformed_filter, rank, groups, .. } = self;
        let axes = self.axes.map(|Axis { input, taps, stride, dilation, before, output }| {
            format!(
                "Axis {{ input: {input}, taps: {taps}, stride: {stride}, dilation: {dilation}, before: {before}, \
                 output: {output} }}"
            )
        });
        let [input, filter, output] = [self.input, self.filter, self.output].map(|tensor| {
            let Tensor { sizes, strides, span, alignment } = tensor;
            format!("Tensor {{ sizes: {sizes:?}, strides: {strides:?}, span: {span}, alignment: {alignment} }}")
        });
        let epilogue = self.epilogue.map(|EpilogueKind { has_alpha, has_residual, has_bias, activation }| {
            format!(" with alpha {has_alpha}, residual {has_residual}, bias {has_bias}, activation {activation:?}")
        });
        let crop = self.is_cropped().then(|| format!(" cropped by {:?}", self.crop));
        let mode = self.borders.iter().flatten().next().map(|border| format!(" with {} padding", border.mode));
        Ok(format!(
            "Problem {{ pass: {pass:?}, transposed: {transposed}, dtype: {dtype:?}, result_dtype: {result_dtype:?}, \
             precision: {precision:?}, chain_divisor: 1, has_transformed_filter: {has_transformed_filter}, rank: {rank}, \
             axes: [{}], groups: {groups}, input: {input}, filter: {filter}, output: {output} }}{}",
            axes.join(", "),
            [crop, mode, epilogue].into_iter().flatten().collect::<String>()
        ))
    }

    /// Noise does as well as a transformed filter.
    fn tensors(choice: &Choice<Self>) -> Vec<(DType, u64)> {
        let Self { dtype, result_dtype, epilogue, .. } = *choice.planner.problem;
        let [output, input, filter, bias, residual] = expectations(choice).map(|expected| expected.elements);
        let residual = if epilogue.is_some_and(|kind| kind.has_residual) { residual } else { 0 };
        vec![(dtype, input), (dtype, filter), (result_dtype, output), (result_dtype, bias), (result_dtype, residual)]
    }

    fn plan(choice: &Choice<Self>) -> Result<Self::Plan> {
        ConvCandidate(choice.clone()).plan()
    }

    unsafe fn run(plan: &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()> {
        let kind = plan.problem().epilogue.unwrap_or_default();
        let operands = ConvOperands {
            workspace,
            bias: if kind.has_bias { tensors[3] } else { 0 },
            residual: tensors[4],
            alpha: if kind.has_alpha { 0.5 } else { 1.0 },
            beta: if kind.has_residual { 1.0 } else { 0.0 },
            activation: kind.activation,
            ..ConvOperands::new(tensors[0], tensors[1], tensors[2])
        };
        // SAFETY: the caller vouches for distinct buffers of the planned lengths.
        unsafe { plan.run_raw(stream, &operands) }
    }
}

impl Ranking<ConvCandidate> {
    /// [`Self::tune_with`] without a cache.
    ///
    /// # Errors
    ///
    /// If the operands do not fit in the device's memory, or a run fails. The ranking is then unchanged.
    pub fn tune(&mut self, budget: Duration, progress: impl FnMut(usize, usize)) -> Result<()> {
        self.tune_with(None, budget, progress).map(drop)
    }
}

impl TuningCache {
    /// [`Ranking::tune_with`] this cache, for a convolution.
    ///
    /// # Errors
    ///
    /// As [`Ranking::tune`]. Trouble with the folder is no error.
    pub fn tune(
        &self,
        ranking: &mut Ranking<ConvCandidate>,
        budget: Duration,
        progress: impl FnMut(usize, usize),
    ) -> Result<Tuned> {
        ranking.tune_with(Some(self), budget, progress)
    }
}
