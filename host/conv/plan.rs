//! A planned convolution, and the checks that stand between a caller's operands and a launch.

use std::marker::PhantomData;

use super::problem::Problem;
use crate::error::require;
use crate::launch::{Queue, Region};
use crate::{
    Buffer, Candidate, DType, Device, Element, Epilogue, Operand, RawOperands, RawStream, Result, Stream, Untyped,
    View, ViewMut,
};

/// The alignment that a workspace must have.
const WORKSPACE_ALIGNMENT: u64 = 16;

/// A convolution with its kernels chosen and loaded. It holds no device memory, and may run on several streams at once.
///
/// One plan on one device gives the same bits every time.
#[derive(Clone, Debug)]
pub struct ConvPlan<T> {
    candidate: Candidate,
    element: PhantomData<T>,
}

impl ConvPlan<Untyped> {
    pub(super) fn new(candidate: Candidate) -> Self {
        Self { candidate, element: PhantomData }
    }

    /// The same plan, with safe calls on buffers of `T`.
    ///
    /// # Errors
    ///
    /// If it was planned for another type.
    pub fn typed<T: Element>(self) -> Result<ConvPlan<T>> {
        require!(self.dtype() == T::DTYPE, "the plan is for {}, not {}", self.dtype(), T::DTYPE);
        Ok(ConvPlan { candidate: self.candidate, element: PhantomData })
    }
}

impl<T: Element> ConvPlan<T> {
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
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run_fused(stream, input, filter, output, Epilogue::new())
    }

    /// As [`Self::run`], with an [`Epilogue`].
    ///
    /// # Errors
    ///
    /// As [`Self::run`].
    pub fn run_fused<'a>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T>>,
        filter: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
        epilogue: Epilogue<'a, T>,
    ) -> Result<()> {
        let (input, filter, mut output) = (input.into(), filter.into(), output.into());
        stream.device().require_same(self.device(), "the plan")?;
        for (what, len, needed) in [
            ("input", Some(input.len()), self.input_len()),
            ("filter", Some(filter.len()), self.filter_len()),
            ("output", Some(output.len()), self.output_len()),
            ("residual", epilogue.residual.map(|view| view.len()), self.output_len()),
            ("bias", epilogue.bias.map(|view| view.len()), self.problem().output_channels() as usize),
        ] {
            let len = len.unwrap_or(needed);
            require!(len >= needed, "the {what} has {len} elements, but the plan needs {needed}");
        }

        let workspace = Buffer::<u8>::uninitialized(stream, self.workspace_bytes())?;
        let operands = RawOperands::new(
            input.read_on(stream, "the input")?,
            filter.read_on(stream, "the filter")?,
            output.write_on(stream, "the output")?,
        );
        let operands = RawOperands { workspace: workspace.address(), ..epilogue.attach(operands, stream)? };
        // SAFETY: the operands are long enough and the borrows keep the output apart from the others. Each buffer knows
        // of this stream, so conflicting uses and its release come after the run.
        unsafe { self.run_raw(stream.as_raw(), &operands) }
    }
}

impl<T> ConvPlan<T> {
    /// Enqueues a run on a caller's memory and stream. It allocates nothing, waits for nothing and tracks nothing, so it
    /// can be captured in a CUDA graph.
    ///
    /// # Errors
    ///
    /// If an address that is needed is null or less aligned than planned, an operand starts at the output or within
    /// the workspace, or the launch fails.
    ///
    /// # Safety
    ///
    /// The stream belongs to the device's primary context. Each address that is needed points to as much of the device's
    /// memory as the plan needs, until the run has ended. Until then nothing else writes any of it, or reads the output
    /// or the workspace. Those two overlap no other operand, except that the residual may be exactly the output.
    pub unsafe fn run_raw(&self, stream: RawStream, operands: &RawOperands) -> Result<()> {
        if self.output_len() == 0 {
            return Ok(());
        }
        let regions = self.checked_regions(operands)?;
        refuse_certain_overlaps(&regions)?;
        let queue = Queue { backend: self.device().backend(), stream, regions: &regions };
        // SAFETY: the caller's contract, and the alignments were just checked.
        unsafe { self.candidate.recipe.enqueue(queue, operands) }
    }

    /// The memory that a run touches, once each address is known to be as planned.
    fn checked_regions(&self, operands: &RawOperands) -> Result<[Region; 6]> {
        let problem = self.problem();
        let region = |name, address: u64, elements: u64, planned_as: Operand| {
            let (size, alignment) = (problem.element_bytes(), problem.tensor(planned_as).alignment);
            if elements > 0 {
                require!(address != 0, "the {name} is null");
                let actual = 1u64 << address.trailing_zeros();
                require!(
                    actual >= size,
                    "the {name}'s address {address:#x} is not aligned to its {size}-byte elements"
                );
                require!(
                    actual >= alignment,
                    "the {name} is aligned to {actual} bytes, but the plan needs {alignment}: plan with the \
                     {planned_as}'s alignment set to {actual}"
                );
            }
            Ok(Region { name, address, bytes: elements * size, writable: false })
        };
        let (workspace, bytes) = (operands.workspace, self.workspace_bytes() as u64);
        if bytes > 0 {
            require!(workspace != 0, "the workspace is null, but the plan needs {bytes} bytes");
            require!(
                workspace.is_multiple_of(WORKSPACE_ALIGNMENT),
                "the workspace's address {workspace:#x} is not a multiple of {WORKSPACE_ALIGNMENT}"
            );
        }
        let residual_len = if operands.reads_residual() { problem.output.span } else { 0 };
        let bias_len = if operands.bias == 0 { 0 } else { problem.output_channels() };
        Ok([
            Region { writable: true, ..region("output", operands.output, problem.output.span, Operand::Output)? },
            region("input", operands.input, problem.input.span, Operand::Input)?,
            region("filter", operands.filter, problem.filter.span, Operand::Filter)?,
            region("residual", operands.residual, residual_len, Operand::Output)?,
            region("bias", operands.bias, bias_len, Operand::Output)?,
            Region { name: "workspace", address: workspace, bytes, writable: true },
        ])
    }

    /// The elements that an input buffer must have.
    pub fn input_len(&self) -> usize {
        self.problem().input.span as usize
    }

    /// The elements that a filter buffer must have.
    pub fn filter_len(&self) -> usize {
        self.problem().filter.span as usize
    }

    /// The elements that an output buffer must have.
    pub fn output_len(&self) -> usize {
        self.problem().output.span as usize
    }

    /// The output's shape, in logical order.
    pub fn output_shape(&self) -> Vec<usize> {
        self.problem().logical(self.problem().output.sizes)
    }

    /// The scratch memory that a run needs. A safe run takes it from the stream's pool.
    pub fn workspace_bytes(&self) -> usize {
        self.candidate.workspace_bytes()
    }

    /// The type of the operands.
    pub fn dtype(&self) -> DType {
        self.problem().dtype
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.candidate.device
    }

    /// The choice that it was made from.
    pub fn candidate(&self) -> &Candidate {
        &self.candidate
    }

    fn problem(&self) -> &Problem {
        &self.candidate.problem
    }
}

/// Strided tensors may lie in each other's gaps, so only where an operand starts can prove an overlap.
fn refuse_certain_overlaps([output, input, filter, residual, bias, workspace]: &[Region; 6]) -> Result<()> {
    let used = |region: &&Region| region.bytes > 0;
    for Region { name, address, .. } in [input, filter, bias].into_iter().filter(used) {
        require!(*address != output.address, "the output overlaps the {name}, and only the residual may");
    }
    for Region { name, address, .. } in [output, input, filter, residual, bias].into_iter().filter(used) {
        let apart = address.wrapping_sub(workspace.address) >= workspace.bytes;
        require!(apart, "the workspace overlaps the {name}, which starts within its {} bytes", workspace.bytes);
    }
    Ok(())
}
