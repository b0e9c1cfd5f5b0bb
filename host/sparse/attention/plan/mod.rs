//! A planned pass of attention, and its runs.

pub(super) mod operands;
mod work;

use std::marker::PhantomData;

use self::work::Work;
use super::problem::{Definition, Need, Problem};
use crate::plan::{impl_typed, with_workspace};
use crate::planner::candidate::Choice;
use crate::planner::stopwatch::Tunable;
use crate::prelude::*;
use crate::problem::expectation::{Regions, checked_regions};
use crate::{
    Algorithm, Attention, AttentionCandidate, AttentionExtras, AttentionOperand, AttentionOperands, AttentionPass,
    Element, Untyped, View, ViewMut,
};

/// A pass of attention with its kernels chosen and loaded, for dense operands of `T` and a bias of `V`. It prints as
/// its candidate does.
///
/// It owns tables on the device, may run on several streams at once, and gives the same bits every time.
#[derive(Clone, Debug, derive_more::Display)]
#[display("{}", choice.recipe)]
pub struct AttentionPlan<T, V = T> {
    choice: Choice<Problem>,
    work: Work,
    dtypes: [DType; 2],
    types: PhantomData<(T, V)>,
}

impl_typed!(AttentionPlan { choice, work }, ["is for operands of", "is for a bias of"]);

impl Attention {
    /// Plans the forward pass. That balances the pattern's rows, unless another plan on it has, and loads the kernels.
    ///
    /// # Errors
    ///
    /// If the description is illegal, a forced algorithm cannot take it, there is too little memory, or the driver
    /// fails.
    pub fn forward<T: Element>(&self, device: &Device) -> Result<AttentionPlan<T>> {
        self.plan_untyped(AttentionPass::Forward, T::DTYPE, T::DTYPE, device)?.typed()
    }

    /// Plans the backward pass, which computes all gradients together. It also transposes the pattern.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn backward<T: Element>(&self, device: &Device) -> Result<AttentionPlan<T>> {
        self.plan_untyped(AttentionPass::Backward, T::DTYPE, T::DTYPE, device)?.typed()
    }

    /// Plans either pass, for types that are known only at run time. The bias's is that of the dense operands or, if
    /// that has 16 bits, may be f32.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn plan_untyped(
        &self,
        pass: AttentionPass,
        dtype: DType,
        bias_dtype: DType,
        device: &Device,
    ) -> Result<AttentionPlan<Untyped>> {
        Tunable::plan(&self.planner(pass, [dtype, bias_dtype], device)?.choose()?)
    }
}

impl AttentionCandidate {
    /// Builds its tables on the device and loads its kernels. [`AttentionPlan::typed`] gives that plan its safe calls.
    ///
    /// # Errors
    ///
    /// If there is too little memory, or the driver fails.
    pub fn plan(&self) -> Result<AttentionPlan<Untyped>> {
        Tunable::plan(&self.0)
    }
}

impl<T: Element, V: Element> AttentionPlan<T, V> {
    /// Enqueues the forward pass on the `inputs` Q, K and V. The output's old contents are not read.
    ///
    /// # Errors
    ///
    /// If an operand is too short, less aligned than planned, on another device, missing, or not one of this pass's, or
    /// the workspace does not fit.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        inputs: [impl Into<View<'a, T>>; 3],
        output: impl Into<ViewMut<'a, T>>,
        extras: AttentionExtras<'a, V>,
    ) -> Result<()> {
        self.require_call(stream, AttentionPass::Forward)?;
        let mut operands = extras.lend(self.problem(), stream, inputs.map(Into::into))?;
        operands.output =
            self.problem().dense[AttentionOperand::Output as usize].expected.write(output.into(), stream)?;
        // SAFETY: every address is of a view that was lent just now.
        unsafe { self.run_lent(stream, operands) }
    }

    /// Enqueues the backward pass, which writes the `gradients` of the `inputs` Q, K and V. Their old contents are not
    /// read. `results` are the forward pass's output and log-sum-exp, and the `extras` must have its bias and seed.
    ///
    /// # Errors
    ///
    /// As [`Self::run`].
    pub fn run_backward<'a>(
        &self,
        stream: &Stream,
        inputs: [impl Into<View<'a, T>>; 3],
        results: (impl Into<View<'a, T>>, impl Into<View<'a, f32>>),
        output_gradient: impl Into<View<'a, T>>,
        gradients: [impl Into<ViewMut<'a, T>>; 3],
        extras: AttentionExtras<'a, V>,
    ) -> Result<()> {
        self.require_call(stream, AttentionPass::Backward)?;
        let lent = extras.lend(self.problem(), stream, inputs.map(Into::into))?;
        require!(lent.log_sum_exp == 0, "the backward pass stores no log-sum-exp");
        let [.., output, for_dq, for_dk, for_dv, of_output, _, _, _, log_sum_exp, _] =
            self.problem().arguments().map(|(expected, _)| expected);
        let [dq, dk, dv] = gradients.map(Into::into);
        let operands = AttentionOperands {
            output: output.read(results.0.into(), stream)?,
            log_sum_exp: log_sum_exp.read(results.1.into(), stream)?,
            output_gradient: of_output.read(output_gradient.into(), stream)?,
            query_gradient: for_dq.write(dq, stream)?,
            key_gradient: for_dk.write(dk, stream)?,
            value_gradient: for_dv.write(dv, stream)?,
            ..lent
        };
        // SAFETY: every address is of a view that was lent just now.
        unsafe { self.run_lent(stream, operands) }
    }

    fn require_call(&self, stream: &Stream, pass: AttentionPass) -> Result<()> {
        let planned = self.problem().pass;
        require!(planned == pass, "the plan is of the {planned} pass, but the call is for the {pass} one");
        stream.device().require_same(self.device(), "plan")
    }

    /// # Safety
    ///
    /// Each address is of a view that has been checked and lent to the `stream`, and is still borrowed.
    unsafe fn run_lent(&self, stream: &Stream, operands: AttentionOperands) -> Result<()> {
        self.work.tables.read_on(stream)?;
        // SAFETY: the operands are long enough, and the borrows keep those that are written apart from the others. Each
        // buffer knows of this stream, so conflicting uses and its release come after the run.
        with_workspace(stream, self.workspace_bytes(), |workspace| unsafe {
            self.run_raw(stream.as_raw(), &AttentionOperands { workspace, ..operands })
        })
    }
}

impl<T, V> AttentionPlan<T, V> {
    /// Enqueues its pass on a caller's memory and stream. It allocates nothing and waits for nothing, so it can be
    /// captured in a CUDA graph, whose launches read the seed anew.
    ///
    /// # Errors
    ///
    /// If an address that is needed is null, one is less aligned than planned or not of this pass, or a launch fails.
    ///
    /// # Safety
    ///
    /// The stream belongs to the device's primary context. Each address that is given points to as much of the device's
    /// memory as the plan needs. That memory and the plan, whose tables the run reads, live until the run has ended.
    /// Until then nothing else writes any operand, or reads those that the run writes or the workspace. Those overlap no
    /// other operand.
    pub unsafe fn run_raw(&self, stream: RawStream, operands: &AttentionOperands) -> Result<()> {
        let regions: Vec<_> = self.regions(operands)?.into_iter().chain(self.work.tables.regions()).collect();
        let queue = &Queue::new(self.device().backend(), stream, &regions)?;
        // SAFETY: the caller's contract, and the operands were just checked.
        unsafe { self.work.enqueue(queue, self.problem(), operands) }
    }

    fn regions(&self, operands: &AttentionOperands) -> Result<Regions> {
        let (arguments, addresses, pass) = (self.problem().arguments(), operands.addresses(), self.problem().pass);
        for ((expected, need), address) in arguments.into_iter().zip(addresses) {
            require!(address == 0 || need != Need::Refused, "the {pass} pass takes no {}", expected.name);
        }
        self.problem().admit_by_entry([operands.bias, operands.bias_gradient, operands.weights].map(|it| it != 0))?;
        require!(
            operands.seed != 0 || self.problem().definition.dropout == 0.0,
            "the plan has dropout, so it needs a seed"
        );
        require!(
            operands.weights == 0 || operands.log_sum_exp != 0 || self.log_sum_exp_len() == 0,
            "a run that stores the weights must also store the log-sum-exp"
        );
        let expected =
            std::array::from_fn(|i| arguments[i].0.only_if(addresses[i] != 0 || arguments[i].1 == Need::Required));
        checked_regions(expected, addresses, None, (operands.workspace, self.workspace_bytes()))
    }

    /// The elements that a buffer for a dense operand must have, gaps included, or 0 if the pass does not take it.
    pub fn len_of(&self, operand: AttentionOperand) -> usize {
        self.problem().dense[operand as usize].expected.elements as usize
    }

    /// The elements that a buffer for the bias must have, or 0 if the pattern has too many entries for one.
    pub fn bias_len(&self) -> usize {
        self.problem().bias.expected.elements as usize
    }

    /// The elements that a buffer for the weights, or for the bias's gradient, must have, or 0 likewise.
    pub fn weights_len(&self) -> usize {
        self.problem().by_entry.expected.elements as usize
    }

    /// The elements that a buffer for the log-sum-exp must have: one for each row and head.
    pub fn log_sum_exp_len(&self) -> usize {
        self.problem().head_rows() as usize
    }

    /// The scratch memory that a run needs. A safe run takes it from the stream's pool.
    pub fn workspace_bytes(&self) -> usize {
        self.choice.workspace_bytes
    }

    /// The device memory that its runs read besides the operands, which the pattern and other plans on it may share.
    pub fn table_bytes(&self) -> usize {
        self.work.tables.bytes()
    }

    /// The algorithm that was chosen.
    pub fn algorithm(&self) -> Algorithm {
        self.choice.algorithm()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.choice.planner.device
    }

    fn problem(&self) -> &Problem {
        &self.choice.planner.problem
    }
}

/// Tuning runs a pass with only the operands that it requires.
impl Tunable for Problem {
    type Plan = AttentionPlan<Untyped>;

    fn cache_key(&self) -> Result<String> {
        let (pattern, pass, dtype) = (self.pattern.cache_key()?, self.pass, self.dtype());
        let Definition { negative_slope, dropout, .. } = self.definition;
        let (additive, drops) = (negative_slope.is_some(), dropout > 0.0);
        let dense = self.dense.map(|operand| operand.cache_key()).join(", ");
        Ok(format!("attention {pass} on {pattern} in {dtype}, additive {additive}, dropout {drops}, operands {dense}"))
    }

    fn tensors(choice: &Choice<Self>) -> Vec<(DType, u64)> {
        let problem = &choice.planner.problem;
        let dtype_of = |size| [problem.dtype(), DType::F32, DType::F64].into_iter().find(|it| it.size() as u64 == size);
        let required = problem.arguments().into_iter().filter(|&(_, need)| need == Need::Required);
        required.map(|(it, _)| (dtype_of(it.size).expect("one of those is as large"), it.elements)).collect()
    }

    fn plan(choice: &Choice<Self>) -> Result<Self::Plan> {
        let (problem, choice) = (&choice.planner.problem, choice.clone());
        let work = Work::new(problem, &choice.recipe, &choice.planner.device.target)?;
        choice.planner.device.backend().load(&work.kernels())?;
        Ok(AttentionPlan { choice, work, dtypes: problem.bias.dtypes, types: PhantomData })
    }

    fn await_tables(plan: &Self::Plan, stream: &Stream) -> Result<()> {
        plan.work.tables.read_on(stream)
    }

    unsafe fn run(plan: &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()> {
        let mut operands = AttentionOperands { workspace, ..AttentionOperands::default() };
        let places = operands.each().into_iter().zip(plan.problem().arguments());
        let required = places.filter(|(_, (_, need))| *need == Need::Required);
        required.zip(tensors).for_each(|((place, _), &address)| *place = address);
        // SAFETY: the caller vouches for distinct buffers of the planned lengths, and keeps the plan.
        unsafe { plan.run_raw(stream, &operands) }
    }
}
