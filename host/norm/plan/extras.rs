//! The optional operands of a safe run, as borrowed buffers.

use super::operands::NormOperands;
use crate::norm::problem::{Argument, Problem};
use crate::prelude::*;
use crate::{Element, NormOperand, View, ViewMut};

/// The optional operands of a safe run, for tensors of `T` and parameters of `V`.
#[derive(Debug)]
#[must_use]
pub struct NormExtras<'a, T: Element, V = T> {
    /// Without any address.
    numbers: NormOperands,
    tensors: Loans<'a, T>,
    parameters: Loans<'a, V>,
    statistics: Loans<'a, T::Sum>,
}

impl<T: Element, V> Default for NormExtras<'_, T, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T: Element, V> NormExtras<'a, T, V> {
    /// None of them.
    pub fn new() -> Self {
        let numbers = NormOperands::default();
        Self { numbers, tensors: Loans(Vec::new()), parameters: Loans(Vec::new()), statistics: Loans(Vec::new()) }
    }

    /// Sets what is added to the variance. The default is 1e-5.
    pub fn epsilon(mut self, epsilon: f64) -> Self {
        self.numbers.epsilon = epsilon;
        self
    }

    /// Sets the slope of leaky ReLU or ELU, in place of its default.
    pub fn slope(mut self, slope: f64) -> Self {
        self.numbers.slope = Some(slope);
        self
    }

    /// Gives a factor for each channel, in place of ones.
    pub fn weight(self, weight: impl Into<View<'a, V>>) -> Self {
        Self { parameters: self.parameters.reading(Argument::Weight, weight), ..self }
    }

    /// Gives a term for each channel, in place of zeros.
    pub fn bias(self, bias: impl Into<View<'a, V>>) -> Self {
        Self { parameters: self.parameters.reading(Argument::Bias, bias), ..self }
    }

    /// Gives the residual. A backward pass takes it only if an activation other than ReLU follows it.
    pub fn residual(self, residual: impl Into<View<'a, T>>) -> Self {
        self.reading(NormOperand::Residual, residual)
    }

    /// Gives a backward pass the forward pass's output, which it takes only if ReLU follows a residual.
    pub fn output(self, output: impl Into<View<'a, T>>) -> Self {
        self.reading(NormOperand::Output, output)
    }

    /// Gives the statistics of each channel, for inference.
    pub fn running_statistics(self, mean: impl Into<View<'a, V>>, variance: impl Into<View<'a, V>>) -> Self {
        let parameters = self.parameters.reading(Argument::RunningMean, mean);
        Self { parameters: parameters.reading(Argument::RunningVariance, variance), ..self }
    }

    /// Has a forward pass in training set each running statistic to `(1 − momentum) · old + momentum · the batch's`. As in
    /// PyTorch, this variance is the unbiased one.
    pub fn update_running_statistics(
        self,
        mean: impl Into<ViewMut<'a, V>>,
        variance: impl Into<ViewMut<'a, V>>,
        momentum: f64,
    ) -> Self {
        let parameters = self.parameters.writing(Argument::RunningMean, mean);
        let numbers = NormOperands { momentum, ..self.numbers };
        Self { parameters: parameters.writing(Argument::RunningVariance, variance), numbers, ..self }
    }

    /// Has a forward pass store the mean and 1 / √(variance + ε) of each channel or, in group normalisation, of each group
    /// of each image.
    pub fn save_statistics(
        self,
        mean: impl Into<ViewMut<'a, T::Sum>>,
        inverse_deviation: impl Into<ViewMut<'a, T::Sum>>,
    ) -> Self {
        let statistics = self.statistics.writing(Argument::Mean, mean);
        Self { statistics: statistics.writing(Argument::InverseDeviation, inverse_deviation), ..self }
    }

    /// Gives a backward pass in training what the forward pass [saved](Self::save_statistics).
    pub fn saved_statistics(
        self,
        mean: impl Into<View<'a, T::Sum>>,
        inverse_deviation: impl Into<View<'a, T::Sum>>,
    ) -> Self {
        let statistics = self.statistics.reading(Argument::Mean, mean);
        Self { statistics: statistics.reading(Argument::InverseDeviation, inverse_deviation), ..self }
    }

    /// Has a backward pass store the weight's gradient.
    pub fn weight_gradient(self, gradient: impl Into<ViewMut<'a, V>>) -> Self {
        Self { parameters: self.parameters.writing(Argument::WeightGradient, gradient), ..self }
    }

    /// Has a backward pass store the bias's gradient.
    pub fn bias_gradient(self, gradient: impl Into<ViewMut<'a, V>>) -> Self {
        Self { parameters: self.parameters.writing(Argument::BiasGradient, gradient), ..self }
    }

    /// Has a backward pass store the gradient of a residual that an activation follows, as it then must. Any other
    /// residual's gradient is the output's.
    pub fn residual_gradient(self, gradient: impl Into<ViewMut<'a, T>>) -> Self {
        Self { tensors: self.tensors.writing(Argument::ResidualGradient, gradient), ..self }
    }

    pub(super) fn reading(self, operand: NormOperand, view: impl Into<View<'a, T>>) -> Self {
        Self { tensors: self.tensors.reading(Argument::Tensor(operand), view), ..self }
    }

    pub(crate) fn writing(self, operand: NormOperand, view: impl Into<ViewMut<'a, T>>) -> Self {
        Self { tensors: self.tensors.writing(Argument::Tensor(operand), view), ..self }
    }

    /// Their addresses, which the `stream` may then use.
    pub(super) fn lend(self, problem: &Problem, stream: &Stream) -> Result<NormOperands> {
        let mut operands = self.numbers;
        self.tensors.lend(problem, stream, &mut operands)?;
        self.parameters.lend(problem, stream, &mut operands)?;
        self.statistics.lend(problem, stream, &mut operands).map(|()| operands)
    }
}

#[derive(Debug)]
enum Loan<'a, E> {
    Shared(View<'a, E>),
    Exclusive(ViewMut<'a, E>),
}

/// The operands of one type.
#[derive(Debug)]
struct Loans<'a, E>(Vec<(Argument, Loan<'a, E>)>);

impl<'a, E> Loans<'a, E> {
    fn reading(mut self, argument: Argument, view: impl Into<View<'a, E>>) -> Self {
        self.0.push((argument, Loan::Shared(view.into())));
        self
    }

    fn writing(mut self, argument: Argument, view: impl Into<ViewMut<'a, E>>) -> Self {
        self.0.push((argument, Loan::Exclusive(view.into())));
        self
    }

    fn lend(self, problem: &Problem, stream: &Stream, operands: &mut NormOperands) -> Result<()> {
        for (argument, loan) in self.0 {
            let expected = problem.expectation(argument);
            let name = expected.name;
            *operands.address(argument) = match (loan, problem.needs(argument), expected.writable) {
                (_, Err(reason), _) => Err(Error::InvalidArgument(format!("the {name} is given, but {reason}"))),
                (Loan::Shared(view), _, false) => expected.read(view, stream),
                (Loan::Exclusive(view), _, true) => expected.write(view, stream),
                (.., writable) => {
                    let [given, used] = if writable { ["read", "writes"] } else { ["written", "reads"] };
                    Err(Error::InvalidArgument(format!("the {name} is given to be {given}, but this plan {used} it")))
                }
            }?;
        }
        Ok(())
    }
}
