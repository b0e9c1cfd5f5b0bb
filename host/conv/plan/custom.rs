//! Plans whose activation is a user's function.
//!
//! Where the GEMM kernel of a good recipe also finishes the result, the user's copy of that kernel takes its place. Any other
//! recipe runs without an activation, and a pass of its own applies the function.

use warpweft_kernels::ops::conv::pointwise::{BATCH, Params};
use warpweft_std::Epilogue;

use crate::backend::launch::Loaded;
use crate::conv::families::recipe::Recipe;
use crate::conv::problem::{CHANNEL, Problem, Tensor};
use crate::prelude::*;
use crate::problem::expectation::Expectation;
use crate::{Activation, Conv, ConvCandidate, ConvOperands, ConvPlan, Element, Module, Pass};

/// What planners and kernels are told in the function's place. Any activation that is not short would do.
const STAND_IN: Activation = Activation::Silu;

/// A user's function, and the kernel that applies it. It prints as a clause of a plan's description.
#[derive(Debug)]
pub(super) struct Custom {
    name: &'static str,
    parameters: usize,
    kernel: Loaded,
    /// The kernel of the recipe that this one replaces. With none, it is a pass of its own.
    replaced: Option<&'static Entry>,
}

impl Conv {
    /// As [`Self::forward`], with an `#[epilogue]` function, given as `kernels::snake`, in the activation's place.
    ///
    /// Runs pass its parameters with [`ConvEpilogue::parameters`](crate::ConvEpilogue::parameters). It is fused into the
    /// tensor cores' GEMM kernels. Where another kernel is faster, as for depthwise layers, the function takes a pass of its
    /// own, and then its input has been rounded to `T`. The plan's description says which.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`], or if the module lacks the function or was compiled for another version of warpweft.
    ///
    /// # Safety
    ///
    /// The module's PTX was compiled from the function's source. The function is sound for any arguments, and uses no
    /// collective and no shared memory.
    pub unsafe fn forward_with<T: Element>(
        &self,
        module: &Module,
        epilogue: impl FnOnce() -> Epilogue<T>,
    ) -> Result<ConvPlan<T>> {
        let (epilogue, device) = (epilogue(), module.device());
        let conv = self.clone().epilogue(self.epilogue.unwrap_or_default().activation(STAND_IN));
        let ranking = conv.rank(Pass::Forward, T::DTYPE, T::DTYPE, device)?;
        let best = ranking.best()?;
        let unfused_us = best.0.estimate_us + best.0.planner.problem.pass_over_result_us(2.0, &device.target);
        let mut better = ranking.candidates.iter().filter(|it| it.0.estimate_us <= unfused_us);
        let candidate = better.find(|it| it.fusing(module, &epilogue).is_some()).unwrap_or(best);
        // SAFETY: the caller's contract.
        unsafe { candidate.plan_with(module, || epilogue) }
    }
}

impl ConvCandidate {
    /// As [`Self::plan`], with a function as for [`Conv::forward_with`]. To tune such a layer, tune it with SiLU.
    ///
    /// # Errors
    ///
    /// As [`Conv::forward_with`], or if this is not a forward pass from `T` to `T` on the module's device.
    ///
    /// # Safety
    ///
    /// As [`Conv::forward_with`].
    pub unsafe fn plan_with<T: Element>(
        &self,
        module: &Module,
        epilogue: impl FnOnce() -> Epilogue<T>,
    ) -> Result<ConvPlan<T>> {
        let (epilogue, planner) = (epilogue(), &self.0.planner);
        let Epilogue { name, parameters, .. } = epilogue;
        planner.device.require_same(module.device(), "module")?;
        require!(planner.problem.pass == Pass::Forward, "{name} can end only a forward pass, and this is a gradient");
        require!(!planner.problem.is_quantized(), "{name} cannot end a convolution of 8-bit operands");
        let (replaced, theirs) = self.fusing(module, &epilogue).unzip();
        let kernel = module.load(theirs.unwrap_or(&epilogue.pointwise))?;
        require!(
            kernel.max_shared_bytes == module.device().target.shared_bytes,
            "{name} uses shared memory, which an epilogue may not"
        );
        self.load(Some(Custom { name, parameters, kernel, replaced }))?.typed()
    }

    /// Its kernel that the function can be fused into, and the user's copy of that.
    fn fusing<T>(&self, module: &Module, epilogue: &Epilogue<T>) -> Option<(&'static Entry, &'static Entry)> {
        let ours = self.0.recipe.finisher?;
        let name = format!("{}_{}", epilogue.name, ours.name);
        let theirs = epilogue.gemms.into_iter().flatten().find(|entry| entry.name == name && module.can_load(entry))?;
        Some((ours, theirs))
    }
}

/// What the parameters must be in a run of a plan that has this function, or none.
pub(super) fn expected_parameters(custom: Option<&Custom>, problem: &Problem) -> Expectation {
    let elements = custom.map_or(0, |custom| custom.parameters as u64 * problem.operands()[2].sizes[CHANNEL]);
    Expectation::new("table of parameters", DType::F32, elements, 4)
}

impl Custom {
    /// Whether the plan never launches this kernel of its recipe.
    pub fn replaces(&self, entry: &Entry) -> bool {
        self.replaced.is_some_and(|replaced| replaced.name == entry.name)
    }

    /// Checks a caller's epilogue, and returns it with the function's stand-in.
    pub fn standing_in(&self, operands: &ConvOperands) -> Result<ConvOperands> {
        let (name, activation) = (self.name, operands.activation);
        require!(
            activation == Activation::Identity,
            "the activation is {activation:?}, but the plan has {name} in its place"
        );
        require!(
            !(operands.is_residual_last && operands.reads_residual() && operands.residual == operands.output),
            "a residual that is added after {name} cannot be the output itself"
        );
        Ok(ConvOperands { activation: STAND_IN, ..*operands })
    }

    /// Enqueues a run of the `recipe` with the function.
    ///
    /// # Safety
    ///
    /// That of [`Recipe::enqueue`], and the parameters are as expected. The recipe and the problem are the plan's.
    pub unsafe fn enqueue(
        &self,
        queue: Queue<'_>,
        recipe: &Recipe,
        problem: &Problem,
        operands: &ConvOperands,
    ) -> Result<()> {
        if let Some(ours) = self.replaced {
            // SAFETY: the caller's contract, and the two kernels have one contract.
            return unsafe { recipe.enqueue(&queue.replacing(ours, &self.kernel), operands) };
        }
        let [before, after] = if operands.is_residual_last { [0.0, operands.beta] } else { [operands.beta, 0.0] };
        let plain =
            ConvOperands { activation: Activation::Identity, beta: before, is_residual_last: false, ..*operands };
        let params = Params {
            output: Global::new(operands.output),
            residual: Global::new(if after == 0.0 { 0 } else { operands.residual }),
            parameters: Global::new(operands.parameters),
            beta: Scalar::new(after, DType::F32),
            ..axes_of_result(problem.operands()[2])
        };
        let entry = &self.kernel.entry;
        let grid = Grid::capped(params.elements.div_ceil(u64::from(entry.threads) * BATCH as u64));
        // SAFETY: the caller's contract, and the first launches write what the last reads.
        unsafe { recipe.enqueue(&queue, &plain).and_then(|()| queue.launch_loaded(&self.kernel, grid, &params)) }
    }
}

/// The part of the pass's argument that describes a result that is not empty.
fn axes_of_result(result: &Tensor) -> Params {
    let mut order = [0, 1, 2, 3, 4];
    order.sort_by_key(|&axis| result.strides[axis]);
    let mut axes = arrayvec::ArrayVec::<(u64, u64, bool), 5>::new();
    for axis in order.into_iter().filter(|&axis| result.sizes[axis] > 1) {
        let (size, stride, is_channel) = (result.sizes[axis], result.strides[axis], axis == CHANNEL);
        match axes.last_mut() {
            Some((inner, inner_stride, false)) if !is_channel && *inner * *inner_stride == stride => *inner *= size,
            _ => axes.push((size, stride, is_channel)),
        }
    }
    Params {
        elements: result.elements(),
        sizes: std::array::from_fn(|i| WideDivisor::new(axes.get(i).map_or(1, |axis| axis.0))),
        strides: std::array::from_fn(|i| axes.get(i).map_or(0, |axis| axis.1)),
        inner_axes: axes.len().saturating_sub(1) as u32,
        channel_axis: axes.iter().position(|axis| axis.2).map_or(u32::MAX, |axis| axis as u32),
        ..Params::zeroed()
    }
}

impl fmt::Display for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, ", {} {}", self.name, if self.replaced.is_some() { "fused" } else { "in a pass of its own" })
    }
}
