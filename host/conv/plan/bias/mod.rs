//! The bias gradient: the sum of each channel of the output's gradient.

pub(in crate::conv) mod activation;
pub(in crate::conv) mod pre_activation;
mod stages;

use std::marker::PhantomData;

use warpweft_kernels::ops::conv::channel_sum::{Backward, Params, SHARED_BYTES};
use warpweft_kernels::table::channel_sum::ROWS;

use self::stages::Stage;
use crate::conv::problem::{CHANNEL, Problem, Tensor};
use crate::plan::{impl_typed, with_workspace};
use crate::prelude::*;
use crate::problem::expectation::{Expectation, checked_regions};
use crate::{Conv, Element, Operand, Untyped, View, ViewMut};

/// A planned bias gradient: the sum, for each channel, of an output's gradient of `T`, written as `V`.
///
/// It holds no device memory, and may run on several streams at once. It gives the same bits every time.
#[derive(Clone, Debug)]
pub struct BiasPlan<T, V = T> {
    device: Device,
    /// The types of the output's gradient and of the bias's. `expected` has the same order.
    dtypes: [DType; 2],
    expected: [Expectation; 2],
    stages: Vec<Stage>,
    types: PhantomData<(T, V)>,
}

impl_typed!(BiasPlan { device, expected, stages }, ["is for", "writes"]);

/// The device addresses and factors of one run, for [`BiasPlan::run_raw`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct BiasOperands {
    /// The first element of the output's gradient.
    pub gradient: u64,
    /// The first element of the bias's gradient.
    pub bias: u64,
    /// Scratch memory of the plan's [`workspace_bytes`](BiasPlan::workspace_bytes), aligned to 16. It may hold garbage.
    pub workspace: u64,
    /// The factor of the sums.
    pub alpha: f64,
    /// The factor of the old result, which is read only if this is not 0.
    pub beta: f64,
}

impl BiasOperands {
    /// The plain sums, without workspace. Set the other fields as needed.
    pub fn new(gradient: u64, bias: u64) -> Self {
        Self { gradient, bias, workspace: 0, alpha: 1.0, beta: 0.0 }
    }
}

fn kernel(has_activation: bool) -> &'static Entry {
    entry_for(ROWS, |&spec| spec == has_activation)
}

/// The types of a gradient and of its sums, if they go together.
fn checked_dtypes(dtypes @ [dtype, result]: [DType; 2]) -> Result<[DType; 2]> {
    crate::problem::element::require_unquantized("a bias gradient", dtype)?;
    require!(
        result == dtype || (dtype.size() == 2 && result == DType::F32),
        "the result is {result} and the output's gradient {dtype}, but only a 16-bit bias gradient may be written as f32"
    );
    Ok(dtypes)
}

impl BiasPlan<Untyped> {
    pub(in crate::conv) fn new(conv: &Conv, dtypes: [DType; 2], device: &Device) -> Result<Self> {
        let gradient = *Problem::of_shapes(conv, |_| dtypes[0])?.tensor(Operand::Output);
        Self::of_tensor(
            &gradient,
            "output's gradient",
            checked_dtypes(dtypes)?,
            conv.constraints.workspace_limit as u64,
            device,
        )
    }

    /// For the sums of any `gradient`, which messages call `name`, with a `limit` on the workspace.
    fn of_tensor(
        gradient: &Tensor,
        name: &'static str,
        dtypes: [DType; 2],
        limit: u64,
        device: &Device,
    ) -> Result<Self> {
        let ([dtype, result], channels) = (dtypes, gradient.sizes[CHANNEL]);
        let planned_as = name.strip_suffix("'s gradient").unwrap_or(name);
        let input = Expectation::new(planned_as, dtype, gradient.span, gradient.alignment);
        let output = Expectation::new("bias's gradient", result, channels, result.size() as u64);
        let expected = [Expectation { name, ..input }, Expectation { writable: true, ..output }];
        let entry = kernel(false);
        let slots = u64::from(device.target.multiprocessors) * u64::from(entry.resident_blocks);
        let stages = if channels == 0 { Vec::new() } else { stages::plan(gradient, dtypes, slots, limit)? };
        device.backend().load(&[entry])?;
        Ok(Self { device: device.clone(), dtypes, expected, stages, types: PhantomData })
    }
}

impl<T: Element, V: Element> BiasPlan<T, V> {
    /// Enqueues the plain sums. The old contents of `bias` are not read.
    ///
    /// # Errors
    ///
    /// As [`ConvPlan::run`](crate::ConvPlan::run).
    pub fn run<'a>(
        &self,
        stream: &Stream,
        gradient: impl Into<View<'a, T>>,
        bias: impl Into<ViewMut<'a, V>>,
    ) -> Result<()> {
        self.run_scaled(stream, gradient, bias, [1.0, 0.0])
    }

    /// Enqueues `bias = α · sum + β · bias`, given `[α, β]`. If β is 0 the old contents are not read.
    ///
    /// # Errors
    ///
    /// As [`Self::run`].
    pub fn run_scaled<'a>(
        &self,
        stream: &Stream,
        gradient: impl Into<View<'a, T>>,
        bias: impl Into<ViewMut<'a, V>>,
        [alpha, beta]: [f64; 2],
    ) -> Result<()> {
        stream.device().require_same(&self.device, "plan")?;
        let gradient = self.expected[0].read(gradient.into(), stream)?;
        let bias = self.expected[1].write(bias.into(), stream)?;
        // SAFETY: the operands are long enough and the borrows keep them apart. Each buffer knows of this stream, so
        // conflicting uses and its release come after the run.
        with_workspace(stream, self.workspace_bytes(), |workspace| unsafe {
            self.run_raw(stream.as_raw(), &BiasOperands { gradient, bias, workspace, alpha, beta })
        })
    }
}

impl<T, V> BiasPlan<T, V> {
    /// Enqueues a run on a caller's memory and stream. It can be captured in a CUDA graph.
    ///
    /// # Errors
    ///
    /// As [`ConvPlan::run_raw`](crate::ConvPlan::run_raw).
    ///
    /// # Safety
    ///
    /// The stream is live and belongs to the plan's device. The gradient, the bias and the workspace lie in that
    /// device's memory, have the sizes that the plan states and do not overlap. They stay valid until the run has
    /// ended, and meanwhile nothing else writes the gradient or uses the other two.
    pub unsafe fn run_raw(&self, stream: RawStream, operands: &BiasOperands) -> Result<()> {
        let workspace = (operands.workspace, self.workspace_bytes());
        let regions = checked_regions(self.expected, [operands.gradient, operands.bias], None, workspace)?;
        let queue = &Queue::new(self.device.backend(), stream, &regions)?;
        // SAFETY: the caller's contract, and the alignments were just checked.
        unsafe { self.enqueue(queue, operands, None) }
    }

    /// Enqueues the stages. If the first runs a `backward` pass, the bias may be null, and it is then the only one.
    ///
    /// # Safety
    ///
    /// The contract of [`Self::run_raw`] holds, also for the tensors of the backward pass, and the queue's regions cover them.
    unsafe fn enqueue(&self, queue: &Queue<'_>, operands: &BiasOperands, mut backward: Option<Backward>) -> Result<()> {
        let (mut from, mut free, has_bias) = (operands.gradient, operands.workspace, operands.bias != 0);
        for &Stage { params, blocks, partial_bytes } in self.stages.iter().take(if has_bias { usize::MAX } else { 1 }) {
            let (entry, backward) = (kernel(backward.is_some()), backward.take().unwrap_or(params.backward));
            let (to, factors) = if partial_bytes == 0 || !has_bias {
                (operands.bias, [operands.alpha, operands.beta])
            } else {
                (free, [1.0, 0.0])
            };
            let [alpha, beta] = factors.map(|factor| Scalar::new(factor, self.dtypes[0]));
            let accumulates = (factors[1] != 0.0).into();
            let params =
                Params { from: Global::new(from), to: Global::new(to), alpha, beta, accumulates, backward, ..params };
            let grid = Grid { shared_bytes: SHARED_BYTES, ..Grid::capped(blocks) };
            // SAFETY: the caller's contract.
            unsafe { queue.launch(entry, grid, &params) }?;
            (from, free) = (to, free + partial_bytes);
        }
        Ok(())
    }

    /// The elements that a buffer for the output's gradient must have.
    pub fn gradient_len(&self) -> usize {
        self.expected[0].elements as usize
    }

    /// The elements of the result, one for each output channel.
    pub fn bias_len(&self) -> usize {
        self.expected[1].elements as usize
    }

    /// The scratch memory that a run needs. A safe run takes it from the stream's pool.
    pub fn workspace_bytes(&self) -> usize {
        self.stages.iter().map(|stage| stage.partial_bytes as usize).sum()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }
}
