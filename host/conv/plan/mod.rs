//! A planned convolution, and the checks that stand between a caller's operands and a launch.

pub(super) mod bias;
mod custom;
mod epilogue;
mod passes;
mod quantized;
mod tuning;

use std::marker::PhantomData;

use self::custom::{Custom, expected_parameters};
use self::epilogue::{normalised, term_expectations};
use crate::conv::problem::Problem;
use crate::conv::problem::operands::Term;
use crate::plan::{impl_typed, with_workspace};
use crate::planner::candidate::Choice;
use crate::prelude::*;
use crate::problem::expectation::{Expectation, checked_regions};
use crate::{ConvCandidate, ConvEpilogue, ConvOperands, Element, Untyped, View, ViewMut};

/// A convolution with its kernels chosen and loaded. It holds no device memory, and may run on several streams at once.
/// It prints as its candidate does.
///
/// It reads operands of `T` and writes a result of `V`. Its `input`, `filter` and `output` are the tensors that
/// [`Pass::operands`](crate::Pass::operands) names. One plan on one device gives the same bits every time.
#[derive(Clone, Debug)]
pub struct ConvPlan<T, V = T> {
    candidate: ConvCandidate,
    /// The candidate's [`expectations`].
    expected: [Expectation; 5],
    custom: Option<Arc<Custom>>,
    dtypes: [DType; 2],
    types: PhantomData<(T, V)>,
}

impl<T, V> fmt::Display for ConvPlan<T, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.custom {
            Some(custom) => f.pad(&format!("{}{custom}", self.candidate)),
            None => self.candidate.fmt(f),
        }
    }
}

impl_typed!(ConvPlan { candidate, expected, custom }, ["is for", "writes"]);

impl ConvCandidate {
    /// Loads its kernels, and makes a plan of it. [`ConvPlan::typed`] gives that plan its safe calls.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn plan(&self) -> Result<ConvPlan<Untyped>> {
        self.load(None)
    }

    fn load(&self, custom: Option<Custom>) -> Result<ConvPlan<Untyped>> {
        let Choice { planner, recipe, .. } = &self.0;
        let is_launched = |entry: &&Entry| custom.as_ref().is_none_or(|custom| !custom.replaces(entry));
        planner.device.backend().load(&recipe.kernels.iter().copied().filter(is_launched).collect::<Vec<_>>())?;
        let (expected, custom) = (expectations(&self.0), custom.map(Arc::new));
        let dtypes = [planner.problem.dtype, planner.problem.result_dtype];
        Ok(ConvPlan { candidate: self.clone(), expected, custom, dtypes, types: PhantomData })
    }
}

impl<T: Element, V: Element> ConvPlan<T, V> {
    /// Enqueues `output = convolution(input, filter)`. The output's old contents are not read.
    ///
    /// # Errors
    ///
    /// If an operand is too short, less aligned than planned or on another device, or the workspace does not fit.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T>>,
        filter: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, V>>,
    ) -> Result<()> {
        self.run_fused(stream, input, filter, output, ConvEpilogue::new())
    }

    /// Makes what the runs of a plan for a [transformed filter](crate::Conv::transformed_filter) take as their filter.
    /// It suits this plan alone, and its contents are not specified.
    ///
    /// # Errors
    ///
    /// If the plan is not for a transformed filter, `filter` is too short, less aligned than planned or on another
    /// device, or the result does not fit.
    pub fn transform_filter<'a>(&self, stream: &Stream, filter: impl Into<View<'a, T>>) -> Result<Buffer<T>> {
        stream.device().require_same(self.device(), "plan")?;
        let filter = described(self.problem(), 1).read(filter.into(), stream)?;
        let transformed = Buffer::uninitialized(stream, self.filter_len())?;
        // SAFETY: the filter is long enough, the other buffer is new, and both know of this stream.
        unsafe { self.transform_filter_raw(stream.as_raw(), filter, transformed.address()) }.map(|()| transformed)
    }

    /// As [`Self::run`], with a [`ConvEpilogue`].
    ///
    /// # Errors
    ///
    /// As [`Self::run`], or if the epilogue has a term that this pass or type cannot have.
    pub fn run_fused<'a>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T>>,
        filter: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, V>>,
        epilogue: ConvEpilogue<'a, V>,
    ) -> Result<()> {
        self.run_views(stream, (input.into(), filter.into()), (output.into(), None, None), epilogue)
    }

    /// As [`Self::run_fused`] for 8-bit operands, with a filter that may have [a type of its own](crate::Conv::filter_dtype).
    ///
    /// It raises the first element of `amax`, which must not be negative, to the largest magnitude among the results before
    /// the [output's scale](ConvEpilogue::output_scale). It passes over a NaN.
    ///
    /// # Errors
    ///
    /// As [`Self::run_fused`], or if the filter was planned with another type.
    pub fn run_quantized<'a, W: Element>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T>>,
        filter: impl Into<View<'a, W>>,
        output: impl Into<ViewMut<'a, V>>,
        amax: Option<ViewMut<'a, f32>>,
        epilogue: ConvEpilogue<'a, V>,
    ) -> Result<()> {
        self.run_views(stream, (input.into(), filter.into()), (output.into(), None, amax), epilogue)
    }

    /// As [`Self::run_fused`], and also stores the activation's input, which an [`ActivationPlan`](crate::ActivationPlan) may
    /// need. `pre_activation` has the output's strides and alignment.
    ///
    /// # Errors
    ///
    /// As [`Self::run_fused`].
    pub fn run_saving<'a>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T>>,
        filter: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, V>>,
        pre_activation: impl Into<ViewMut<'a, V>>,
        epilogue: ConvEpilogue<'a, V>,
    ) -> Result<()> {
        self.run_views(
            stream,
            (input.into(), filter.into()),
            (output.into(), Some(pre_activation.into()), None),
            epilogue,
        )
    }

    fn run_views<W: Element>(
        &self,
        stream: &Stream,
        sources: (View<'_, T>, View<'_, W>),
        outputs: Outputs<'_, V>,
        epilogue: ConvEpilogue<'_, V>,
    ) -> Result<()> {
        let operands = self.lend(stream, sources, outputs, epilogue)?;
        with_workspace(stream, self.workspace_bytes(), |workspace| {
            // SAFETY: the operands are long enough and the borrows keep the outputs apart from the others. Each buffer
            // knows of this stream, so conflicting uses and its release come after the run.
            unsafe { self.run_raw(stream.as_raw(), &ConvOperands { workspace, ..operands }) }
        })
    }
}

/// A run's output, and any pre-activation and largest magnitude.
type Outputs<'a, V> = (ViewMut<'a, V>, Option<ViewMut<'a, V>>, Option<ViewMut<'a, f32>>);

impl<T, V> ConvPlan<T, V> {
    /// The addresses of the input and the filter, which the `stream` may then read.
    fn lend_sources<A, W: Element>(
        &self,
        stream: &Stream,
        (input, filter): (View<'_, A>, View<'_, W>),
    ) -> Result<[u64; 2]> {
        stream.device().require_same(self.device(), "plan")?;
        let planned = self.problem().filter_dtype();
        require!(W::DTYPE == planned, "the filter is {}, but the plan is for one of {planned}", W::DTYPE);
        Ok([self.expected[1].read(input, stream)?, self.expected[2].read(filter, stream)?])
    }

    /// The addresses of all operands, which the `stream` may then use.
    pub(crate) fn lend<A, W: Element, B>(
        &self,
        stream: &Stream,
        sources: (View<'_, A>, View<'_, W>),
        (output, pre_activation, amax): Outputs<'_, B>,
        epilogue: ConvEpilogue<'_, B>,
    ) -> Result<ConvOperands> {
        let [for_output, _, _, for_pre_activation, for_residual] = self.expected;
        let ConvEpilogue {
            alpha,
            beta,
            residual,
            is_residual_last,
            scale,
            bias,
            is_bias_per_image,
            activation,
            slope,
            parameters,
            output_scale,
            filter_zero_points,
        } = epilogue;
        let planned = self.problem().filter_dtype();
        let [for_amax, for_zero_points] = quantized::expectations(self.problem());
        let read_zero_points = |(view, dtype)| {
            require!(dtype == planned, "the filter's zero points are {dtype}, but the filter is {planned}");
            for_zero_points.read(view, stream)
        };
        let [input, filter] = self.lend_sources(stream, sources)?;
        let output = for_output.write(output, stream)?;
        let [for_scale, for_bias] = term_expectations(self.problem(), [None; 2], is_bias_per_image);
        let read = |term, expected: Expectation| match term {
            None => Ok((0, None)),
            Some(Term::LikeOutput(view)) => expected.read(view, stream).map(|address| (address, None)),
            Some(Term::F32(view)) => expected.read(view, stream).map(|address| (address, Some(DType::F32))),
            Some(Term::I32(view)) => expected.read(view, stream).map(|address| (address, Some(DType::I32))),
        };
        let ((scale, scale_dtype), (bias, bias_dtype)) = (read(scale, for_scale)?, read(bias, for_bias)?);
        let for_parameters = expected_parameters(self.custom.as_deref(), self.problem());
        Ok(ConvOperands {
            parameters: parameters.map_or(Ok(0), |view| for_parameters.read(view, stream))?,
            residual: residual.map_or(Ok(output), |view| for_residual.read(view, stream))?,
            pre_activation: pre_activation.map_or(Ok(0), |view| for_pre_activation.write(view, stream))?,
            amax: amax.map_or(Ok(0), |view| for_amax.write(view, stream))?,
            filter_zero_points: filter_zero_points.map_or(Ok(0), read_zero_points)?,
            output_scale,
            alpha,
            beta,
            is_residual_last,
            scale,
            scale_dtype,
            bias,
            bias_dtype,
            is_bias_per_image,
            activation,
            slope,
            ..ConvOperands::new(input, filter, output)
        })
    }

    /// Enqueues a run on a caller's memory and stream. It allocates nothing, waits for nothing and tracks nothing, so
    /// it can be captured in a CUDA graph.
    ///
    /// # Errors
    ///
    /// If an address that is needed is null or less aligned than planned, an operand starts at the output or within
    /// the workspace, the epilogue has a term that this pass or type cannot have, or the launch fails.
    ///
    /// # Safety
    ///
    /// The stream belongs to the device's primary context. Each address that is needed points to as much of the
    /// device's memory as the plan needs, until the run has ended. Until then nothing else writes any of it, or reads
    /// the outputs or the workspace. Those overlap no other operand, except that the residual may be exactly the
    /// output.
    pub unsafe fn run_raw(&self, stream: RawStream, operands: &ConvOperands) -> Result<()> {
        if self.output_len() == 0 {
            return Ok(());
        }
        let ConvOperands { output, input, filter, pre_activation, scale, bias, residual, parameters, .. } = *operands;
        let custom = self.custom.as_deref();
        require!(
            parameters == 0 || custom.is_some(),
            "there are parameters, but only a plan from `forward_with` has a use for them"
        );
        let normalised = match custom {
            Some(custom) => normalised(self.problem(), &custom.standing_in(operands)?),
            None => normalised(self.problem(), operands),
        }?;
        let [for_output, for_input, for_filter, for_pre_activation, for_residual] = self.expected;
        let [for_scale, for_bias] =
            term_expectations(self.problem(), [operands.scale_dtype, operands.bias_dtype], operands.is_bias_per_image);
        let ([for_amax, for_zero_points], amax) = (quantized::expectations(self.problem()), operands.amax);
        let regions = checked_regions(
            [
                for_output,
                for_input,
                for_filter,
                for_pre_activation.only_if(pre_activation != 0),
                for_scale.only_if(scale != 0),
                for_bias.only_if(bias != 0),
                expected_parameters(custom, self.problem()),
                for_amax.only_if(amax != 0),
                for_zero_points,
                for_residual.only_if(operands.reads_residual()),
            ],
            [
                output,
                input,
                filter,
                pre_activation,
                scale,
                bias,
                parameters,
                amax,
                operands.filter_zero_points,
                residual,
            ],
            Some("residual"),
            (operands.workspace, self.workspace_bytes()),
        )?;
        let (queue, recipe) = (Queue::new(self.device().backend(), stream, &regions)?, &self.candidate.0.recipe);
        // SAFETY: the caller's contract, and the alignments were just checked.
        unsafe {
            match custom {
                Some(custom) => custom.enqueue(queue, recipe, self.problem(), &normalised),
                None => recipe.enqueue(&queue, &normalised),
            }
        }
    }

    /// As [`ConvPlan::transform_filter`], on a caller's memory and stream.
    ///
    /// # Errors
    ///
    /// If the plan is not for a transformed filter, an address is null or less aligned than planned, the two are the
    /// same, or the launch fails.
    ///
    /// # Safety
    ///
    /// The stream belongs to the device's primary context. `filter` spans the described filter. `transformed` has
    /// [`Self::filter_len`] elements, and the filter's alignment or 16 bytes, whichever is more. The two do not overlap,
    /// and stay valid until the launch has run. Until then nothing else writes either, or reads `transformed`.
    pub unsafe fn transform_filter_raw(&self, stream: RawStream, filter: u64, transformed: u64) -> Result<()> {
        require!(
            self.problem().has_transformed_filter,
            "the plan's runs take the filter as it is: describe a forward pass or a data gradient with a \
             transformed filter"
        );
        let result = Expectation { name: "transformed filter", writable: true, ..self.expected[2] };
        let regions = checked_regions([result, described(self.problem(), 1)], [transformed, filter], None, (0, 0))?;
        let queue = &Queue::new(self.device().backend(), stream, &regions)?;
        // SAFETY: the caller's contract, and the alignments were just checked.
        unsafe {
            match (self.candidate.0.recipe.filter_transform, regions[1].bytes) {
                (Some(transform), _) => transform.enqueue_input(queue, filter, transformed, 0),
                (None, 0) => Ok(()),
                (None, bytes) => self.device().backend().copy(transformed, filter, bytes as usize, stream),
            }
        }
    }

    /// The filter's type, which differs from [`Self::dtype`] only if the description [says so](crate::Conv::filter_dtype).
    pub fn filter_dtype(&self) -> DType {
        self.problem().filter_dtype()
    }

    /// The elements that an input buffer must have.
    pub fn input_len(&self) -> usize {
        self.problem().operands()[0].span as usize
    }

    /// The elements that a filter buffer must have, once it is transformed if the plan is for that.
    pub fn filter_len(&self) -> usize {
        self.expected[2].elements as usize
    }

    /// The elements that an output buffer must have.
    pub fn output_len(&self) -> usize {
        self.problem().operands()[2].span as usize
    }

    /// The output's shape, in logical order.
    pub fn output_shape(&self) -> Vec<usize> {
        self.problem().logical(self.problem().operands()[2].sizes)
    }

    /// The scratch memory that a run needs. A safe run takes it from the stream's pool.
    pub fn workspace_bytes(&self) -> usize {
        self.candidate.workspace_bytes()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.candidate.0.planner.device
    }

    /// The choice that it was made from.
    pub fn candidate(&self) -> &ConvCandidate {
        &self.candidate
    }

    /// Says so if it is far slower than its problem deserves, and says what would help: [`ConvCandidate::warning`].
    pub fn warning(&self) -> Option<String> {
        self.candidate.warning()
    }

    fn problem(&self) -> &Problem {
        &self.candidate.0.planner.problem
    }
}

/// What the output, the input, the filter, a pre-activation and a residual must be.
fn expectations(Choice { planner, recipe, .. }: &Choice<Problem>) -> [Expectation; 5] {
    let problem = &*planner.problem;
    let [input, mut filter, output] = [0, 1, 2].map(|slot| described(problem, slot));
    if let Some(transform) = recipe.filter_transform {
        let elements = transform.cost.bytes / filter.size;
        filter = Expectation { name: "transformed filter", elements, alignment: VECTOR_BYTES, ..filter };
    }
    [
        Expectation { writable: true, ..output },
        input,
        filter,
        Expectation { name: "pre-activation", writable: true, ..output },
        Expectation { name: "residual", ..output },
    ]
}

/// What the description says of the tensor in a run's input (0), filter (1) or output (2).
fn described(problem: &Problem, slot: usize) -> Expectation {
    let (tensor, dtype) = (problem.operands()[slot], if slot == 2 { problem.result_dtype } else { problem.dtype });
    let planned = Expectation::new(problem.pass.operands()[slot].name(), dtype, tensor.span, tensor.alignment);
    Expectation { name: problem.pass.operand_names()[slot], ..planned }
}
