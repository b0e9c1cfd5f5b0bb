//! How tuning runs a convolution's candidates, and how its cache tells convolutions apart.

use std::time::Duration;

use super::{expectations, quantized, term_expectations};
use crate::conv::problem::geometry::Axis;
use crate::conv::problem::quantization::Quantization;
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
        let epilogue = self.epilogue.map(|kind| {
            let EpilogueKind {
                has_alpha,
                has_residual,
                has_bias,
                activation,
                has_scale,
                is_bias_per_image,
                is_residual_last,
                has_pre_activation,
            } = kind;
            let others = [
                (has_scale, ", a scale"),
                (is_bias_per_image, ", a bias for each image"),
                (is_residual_last, ", the residual last"),
                (has_pre_activation, ", a pre-activation"),
            ];
            let others: String = others.into_iter().filter_map(|(has, clause)| has.then_some(clause)).collect();
            format!(
                " with alpha {has_alpha}, residual {has_residual}, bias {has_bias}, activation {activation:?}{others}"
            )
        });
        let crop = self.is_cropped().then(|| format!(" cropped by {:?}", self.crop));
        let mode = self.borders.iter().flatten().next().map(|border| format!(" with {} padding", border.mode));
        let Quantization { filter_dtype, zero_points, has_channel_zero_points } = self.quantization;
        let quantization = self.is_quantized().then(|| {
            format!(
                " with a filter of {filter_dtype:?}, zero points {zero_points:?}, by channel {has_channel_zero_points}"
            )
        });
        Ok(format!(
            "Problem {{ pass: {pass:?}, transposed: {transposed}, dtype: {dtype:?}, result_dtype: {result_dtype:?}, \
             precision: {precision:?}, chain_divisor: 1, has_transformed_filter: {has_transformed_filter}, rank: {rank}, \
             axes: [{}], groups: {groups}, input: {input}, filter: {filter}, output: {output} }}{}",
            axes.join(", "),
            [crop, mode, epilogue, quantization].into_iter().flatten().collect::<String>()
        ))
    }

    /// Noise does as well as a transformed filter.
    fn tensors(choice: &Choice<Self>) -> Vec<(DType, u64)> {
        let (problem, kind) = (&choice.planner.problem, choice.planner.problem.epilogue.unwrap_or_default());
        let [output, input, filter, pre_activation, residual] = expectations(choice);
        let [scale, bias] = term_expectations(problem, [None; 2], kind.is_bias_per_image);
        let (result, term) = (problem.result_dtype, term_dtype(problem));
        let tensors = [
            (problem.dtype, input),
            (problem.filter_dtype(), filter),
            (result, output),
            (term, bias),
            (result, residual.only_if(kind.has_residual)),
            (term, scale.only_if(kind.has_scale)),
            (result, pre_activation.only_if(kind.has_pre_activation)),
            (problem.filter_dtype(), quantized::expectations(problem)[1]),
        ];
        tensors.map(|(dtype, expected)| (dtype, expected.elements)).into()
    }

    fn plan(choice: &Choice<Self>) -> Result<Self::Plan> {
        ConvCandidate(choice.clone()).plan()
    }

    unsafe fn run(plan: &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()> {
        // SAFETY: the caller vouches for distinct buffers of the planned lengths.
        unsafe { plan.run_raw(stream, &plan.stand_ins(tensors, workspace).0) }
    }
}

impl ConvPlan<Untyped> {
    /// The operands of a timed run, given addresses that start with those of its [`Tunable::tensors`], and the rest of those.
    pub(crate) fn stand_ins<'a>(&self, tensors: &'a [u64], workspace: u64) -> (ConvOperands, &'a [u64]) {
        let kind = self.problem().epilogue.unwrap_or_default();
        let operands = ConvOperands {
            workspace,
            bias: if kind.has_bias { tensors[3] } else { 0 },
            is_bias_per_image: kind.is_bias_per_image,
            residual: tensors[4],
            is_residual_last: kind.is_residual_last,
            scale: if kind.has_scale { tensors[5] } else { 0 },
            pre_activation: if kind.has_pre_activation { tensors[6] } else { 0 },
            filter_zero_points: if self.problem().quantization.has_channel_zero_points { tensors[7] } else { 0 },
            scale_dtype: Some(term_dtype(self.problem())),
            bias_dtype: Some(term_dtype(self.problem())),
            alpha: if kind.has_alpha { 0.5 } else { 1.0 },
            beta: if kind.has_residual { 1.0 } else { 0.0 },
            activation: kind.activation,
            ..ConvOperands::new(tensors[0], tensors[1], tensors[2])
        };
        (operands, &tensors[8..])
    }
}

/// The type of the scale and the bias that tuning runs with.
fn term_dtype(problem: &Problem) -> DType {
    if problem.is_quantized() && problem.result_dtype != DType::I32 { DType::F32 } else { problem.result_dtype }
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
