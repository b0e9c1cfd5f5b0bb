//! The operands of a raw run, and their checks.

use warpweft_kernels::gemm::epilogue::activation::default_slope;

use crate::NormOperand;
use crate::norm::problem::{Argument, Problem};
use crate::prelude::*;
use crate::problem::expectation::{Regions, checked_regions};

/// The device addresses and the numbers of one run, for [`NormPlan::run_raw`](crate::NormPlan::run_raw). Each address is of
/// an operand's first element, or 0 for none, which is the default. [`NormExtras`](crate::NormExtras) describes them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormOperands {
    /// Both passes need it.
    pub input: u64,
    /// The forward pass needs it. So does the backward pass, which reads it, if ReLU follows a residual.
    pub output: u64,
    /// The forward pass needs it if the description has one. So does the backward pass, if an activation other than ReLU
    /// follows it.
    pub residual: u64,
    /// Either pass may have it.
    pub weight: u64,
    /// Either pass may have it.
    pub bias: u64,
    /// In inference both passes need it. In training the forward pass of batch normalisation may have it, and updates it.
    pub running_mean: u64,
    /// It goes with the running mean.
    pub running_variance: u64,
    /// The forward pass may have it, and writes it. In training the backward pass needs it.
    pub mean: u64,
    /// 1 / √(variance + ε), which is saved as the mean is.
    pub inverse_deviation: u64,
    /// The backward pass needs it.
    pub output_gradient: u64,
    /// The backward pass needs it.
    pub input_gradient: u64,
    /// The backward pass needs it if an activation follows the residual.
    pub residual_gradient: u64,
    /// The backward pass may have it.
    pub weight_gradient: u64,
    /// The backward pass may have it.
    pub bias_gradient: u64,
    /// Scratch memory of the plan's [`workspace_bytes`](crate::NormPlan::workspace_bytes), aligned to 16. It may hold
    /// garbage.
    pub workspace: u64,
    /// What is added to the variance. The default is 1e-5.
    pub epsilon: f64,
    /// The share of the batch in the updated running statistics. The default is 0.1. If it is 1, their old values are not
    /// read.
    pub momentum: f64,
    /// The slope of leaky ReLU or ELU, in place of its default.
    pub slope: Option<f64>,
    /// Whether the saved mean and inverse deviation have the input's type, as those of PyTorch's group normalisation do.
    /// That costs a 16-bit backward pass some accuracy. By default they have the type of its sums.
    pub rounds_statistics: bool,
}

impl Default for NormOperands {
    fn default() -> Self {
        Self {
            input: 0,
            output: 0,
            residual: 0,
            weight: 0,
            bias: 0,
            running_mean: 0,
            running_variance: 0,
            mean: 0,
            inverse_deviation: 0,
            output_gradient: 0,
            input_gradient: 0,
            residual_gradient: 0,
            weight_gradient: 0,
            bias_gradient: 0,
            workspace: 0,
            epsilon: 1e-5,
            momentum: 0.1,
            slope: None,
            rounds_statistics: false,
        }
    }
}

impl NormOperands {
    /// Each address but the workspace's.
    pub(super) fn each(&mut self) -> [(Argument, &mut u64); 14] {
        [
            (Argument::Tensor(NormOperand::Input), &mut self.input),
            (Argument::Tensor(NormOperand::Output), &mut self.output),
            (Argument::Tensor(NormOperand::Residual), &mut self.residual),
            (Argument::Tensor(NormOperand::OutputGradient), &mut self.output_gradient),
            (Argument::Tensor(NormOperand::InputGradient), &mut self.input_gradient),
            (Argument::ResidualGradient, &mut self.residual_gradient),
            (Argument::Weight, &mut self.weight),
            (Argument::Bias, &mut self.bias),
            (Argument::WeightGradient, &mut self.weight_gradient),
            (Argument::BiasGradient, &mut self.bias_gradient),
            (Argument::RunningMean, &mut self.running_mean),
            (Argument::RunningVariance, &mut self.running_variance),
            (Argument::Mean, &mut self.mean),
            (Argument::InverseDeviation, &mut self.inverse_deviation),
        ]
    }

    pub(super) fn address(&mut self, argument: Argument) -> &mut u64 {
        self.each().into_iter().find(|(it, _)| *it == argument).expect("each argument has an address").1
    }

    /// The memory that a run touches, if they are as the `problem` expects.
    pub(super) fn regions(mut self, problem: &Problem, workspace_bytes: usize) -> Result<Regions> {
        let Self { epsilon, slope, running_mean, running_variance, rounds_statistics, workspace, .. } = self;
        let given = self.each().map(|(argument, address)| (argument, *address));
        let mut expected = given.map(|(argument, _)| problem.expectation(argument));
        for (expected, (argument, address)) in expected.iter_mut().zip(given) {
            let needs = problem.needs(argument);
            if let Err(reason) = needs {
                require!(address == 0, "the {} is given, but {reason}", expected.name);
            }
            if rounds_statistics && matches!(argument, Argument::Mean | Argument::InverseDeviation) {
                expected.size = problem.dtypes[0].size() as u64;
            }
            *expected = expected.only_if(needs == Ok(true) || address != 0);
        }

        require!((0.0..).contains(&epsilon), "epsilon is {epsilon}, but must be at least 0");
        if let Some(slope) = slope {
            let activation = problem.activation;
            require!(default_slope(activation).is_some(), "the slope is {slope}, but {activation:?} has none");
        }
        require!(
            (running_mean == 0) == (running_variance == 0),
            "only one of the running mean and the running variance is given, but they go together"
        );
        require!(
            running_mean == 0 || problem.is_inference || problem.group_values() != 1,
            "the input {:?} has one value in each channel, but a running variance needs at least two",
            problem.shape
        );
        checked_regions(expected, given.map(|(_, address)| address), None, (workspace, workspace_bytes))
    }
}
