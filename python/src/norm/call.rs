//! One call of a normalisation: it checks the tensors, gathers their description, and runs a cached plan.

use std::fmt;
use std::sync::Arc;

use warpweft::{DType, Norm, NormOperand, NormOperands, NormPass, NormPlan, Untyped};

use super::layout::Order;
use crate::activation::{Function, Fused};
use crate::cache::Plans;
use crate::error::{Error, Result, require};
use crate::place::Place;
use crate::stats::{self, Tally, by_axis};
use crate::torch::cxx::Flags;
use crate::torch::tensor::Tensor;
use crate::tuning;

/// The last is whether the plan is tuned.
type Key = (Norm, NormPass, [DType; 2], Place, bool);
type Plan = (NormPlan<Untyped>, Arc<Tally>);

static PLANS: Plans<Key, Plan> = Plans::new();

/// What both passes of every operator have.
pub struct Layer<'a> {
    pub input: &'a Tensor,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    /// The mean and the variance.
    pub running: [Option<&'a Tensor>; 2],
    /// None for batch normalisation.
    pub groups: Option<i64>,
    pub is_training: bool,
    pub epsilon: f64,
    /// That of the results.
    pub order: Order,
}

pub struct Call<'a> {
    pub operands: NormOperands,
    pub norm: Norm,
    /// Only for the statistics.
    pub fused: Fused,
    layer: Layer<'a>,
    pass: NormPass,
    place: Place,
    /// The types of the input and of the parameters.
    pub dtypes: [DType; 2],
    /// Those of the results.
    strides: Vec<usize>,
    /// Each tensor that is read where it lies, and is not packed.
    slices: Vec<(NormOperand, &'a Tensor)>,
    /// Those of operands whose strides did not suit.
    copies: Vec<Tensor>,
}

/// The tensor, unless it is absent or stands for `None`.
pub fn defined(tensor: &Option<Tensor>) -> Option<&Tensor> {
    tensor.as_ref().filter(|tensor| tensor.is_defined())
}

impl<'a> Call<'a> {
    pub fn new(layer: Layer<'a>, pass: NormPass) -> Result<Self> {
        let Layer { input, weight, bias, running, groups, is_training, .. } = layer;
        let (place, shape, dtype) = (Place::of(input.location()?)?, input.shape(), input.dtype()?);
        require!(shape.len() >= 2, "the input is {shape:?}, but must have a batch and channels");
        let norm = match groups {
            Some(groups @ 1..) => Norm::group(shape, groups as usize),
            Some(groups) => return Err(Error::Declined(format!("there are {groups} groups, but must be at least 1"))),
            None if is_training => Norm::batch(shape),
            None => Norm::batch(shape).inference(),
        };
        let parameter = [weight, bias].into_iter().chain(running).flatten().next();
        let dtypes = [dtype, parameter.map_or(Ok(dtype), Tensor::dtype)?];
        let (mut operands, strides) = (NormOperands::default(), layer.order.packed_strides(shape));
        operands.epsilon = layer.epsilon;
        let (fused, slices, copies) = Default::default();
        let mut call = Self { operands, norm, fused, layer, pass, place, dtypes, strides, slices, copies };

        call.operands.input = call.read(NormOperand::Input, Some(input))?;
        call.operands.weight = call.vector("weight", weight, dtypes[1], &[shape[1]])?;
        call.operands.bias = call.vector("bias", bias, dtypes[1], &[shape[1]])?;
        if !is_training || pass == NormPass::Forward {
            let copies = call.copies.len();
            call.operands.running_mean = call.vector("running mean", running[0], dtypes[1], &[shape[1]])?;
            call.operands.running_variance = call.vector("running variance", running[1], dtypes[1], &[shape[1]])?;
            require!(!is_training || call.copies.len() == copies, "the running statistics must be contiguous");
        }
        Ok(call)
    }

    /// The same call with an activation.
    pub fn activated(mut self, function: &Function) -> Result<Self> {
        (self.fused.activation, self.operands.slope) = (function.activation()?, function.slope);
        Ok(Self { norm: self.norm.activation(self.fused.activation), ..self })
    }

    /// Has a forward pass add any `residual`, and write new tensors: the output and the saved statistics.
    pub fn fused_results(
        &mut self,
        residual: Option<&'a Tensor>,
        is_residual_last: bool,
        momentum: f64,
    ) -> Result<[Tensor; 3]> {
        if residual.is_some() {
            self.fused.has_residual = true;
            self.norm = if is_residual_last { Norm::residual_last } else { Norm::residual }(self.norm.clone());
            self.operands.residual = self.read(NormOperand::Residual, residual)?;
        }
        let (output, [mean, inverse_deviation]) = (self.result()?, self.save_statistics(false)?);
        (self.operands.output, self.operands.momentum) = (output.address(), momentum);
        Ok([output, mean, inverse_deviation])
    }

    /// The address of a tensor of the input's shape, or of a packed copy.
    pub fn read(&mut self, operand: NormOperand, tensor: Option<&'a Tensor>) -> Result<u64> {
        let Some(tensor) = tensor else { return Ok(0) };
        self.require(&operand.to_string(), tensor, self.dtypes[0], self.layer.input.shape())?;
        if !self.layer.order.suits(tensor, self.dtypes[0].size()) {
            return Ok(self.copies.push_mut(tensor.with_strides(&self.strides)?).address());
        }
        self.slices.extend((!tensor.has_strides(&self.strides)).then_some((operand, tensor)));
        Ok(tensor.address())
    }

    /// A new tensor of the input's shape.
    pub fn result(&self) -> Result<Tensor> {
        Tensor::empty(self.layer.input.shape(), &self.strides, self.dtypes[0], self.place.location())
    }

    /// Has a forward pass save its statistics in new tensors. Unless the input has 16 bits, `rounds` changes nothing.
    pub fn save_statistics(&mut self, rounds: bool) -> Result<[Tensor; 2]> {
        self.operands.rounds_statistics = rounds;
        let (shape, dtype) = self.statistics();
        let saved = [self.packed(&shape, dtype)?, self.packed(&shape, dtype)?];
        [self.operands.mean, self.operands.inverse_deviation] = saved.each_ref().map(Tensor::address);
        Ok(saved)
    }

    /// Gives a backward pass in training the statistics that were saved.
    pub fn take_statistics(&mut self, [mean, inverse_deviation]: [Option<&Tensor>; 2]) -> Result<()> {
        if self.layer.is_training {
            self.operands.rounds_statistics = mean.is_some_and(|it| it.dtype().is_ok_and(|own| own == self.dtypes[0]));
            let (shape, dtype) = self.statistics();
            self.operands.mean = self.vector("saved mean", mean, dtype, &shape)?;
            self.operands.inverse_deviation =
                self.vector("saved inverse deviation", inverse_deviation, dtype, &shape)?;
        }
        Ok(())
    }

    /// Has a backward pass write new tensors for the gradients of the input and, if `wanted`, the weight and the bias.
    pub fn gradients(&mut self, of_output: &'a Tensor, wanted: [bool; 2]) -> Result<(Tensor, [Option<Tensor>; 2])> {
        let new = |is_wanted: bool| is_wanted.then(|| self.packed(&[self.layer.input.shape()[1]], self.dtypes[1]));
        let (of_input, of_parameters) = (self.result()?, [new(wanted[0]).transpose()?, new(wanted[1]).transpose()?]);
        self.operands.output_gradient = self.read(NormOperand::OutputGradient, Some(of_output))?;
        self.operands.input_gradient = of_input.address();
        [self.operands.weight_gradient, self.operands.bias_gradient] =
            of_parameters.each_ref().map(|gradient| gradient.as_ref().map_or(0, Tensor::address));
        Ok((of_input, of_parameters))
    }

    /// Whether the parameters have the input's type.
    pub fn has_one_type(&self) -> bool {
        self.dtypes[0] == self.dtypes[1]
    }

    /// The shape and the type of each saved statistic.
    fn statistics(&self) -> (Vec<usize>, DType) {
        let (shape, is_wide) =
            (self.layer.input.shape(), self.dtypes[0].size() == 2 && !self.operands.rounds_statistics);
        let shape = self.layer.groups.map_or_else(|| vec![shape[1]], |groups| vec![shape[0], groups as usize]);
        (shape, if is_wide { DType::F32 } else { self.dtypes[0] })
    }

    fn packed(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        Tensor::empty(shape, &Order::channels_first(shape.len()).packed_strides(shape), dtype, self.place.location())
    }

    fn require(&self, name: &str, tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
        tensor.require_like(name, dtype, self.place.location())?;
        require!(tensor.shape() == shape, "the {name} is {:?}, but must be {shape:?}", tensor.shape());
        Ok(())
    }

    /// The address of an operand of one or two axes, or of a contiguous copy.
    fn vector(&mut self, name: &str, tensor: Option<&Tensor>, dtype: DType, shape: &[usize]) -> Result<u64> {
        let Some(tensor) = tensor else { return Ok(0) };
        self.require(name, tensor, dtype, shape)?;
        let strides = &[shape[shape.len() - 1], 1][2 - shape.len()..];
        Ok(if tensor.has_strides(strides) { tensor } else { self.copies.push_mut(tensor.with_strides(strides)?) }
            .address())
    }

    /// Enqueues the pass on the current stream.
    ///
    /// # Safety
    ///
    /// Each of the operands is an address that a method of this call gave, or is of a live tensor that one made. The
    /// running statistics may be written, and overlap nothing.
    pub unsafe fn run(mut self) -> Result<()> {
        let (plan, tally) = &*self.plan()?;
        let scratch = Tensor::workspace(plan.workspace_bytes(), self.place.location())?;
        self.operands.workspace = scratch.as_ref().map_or(0, Tensor::address);
        // SAFETY: the caller's contract. PyTorch reuses memory in the order of the current stream.
        unsafe { plan.run_raw(self.place.current_stream()?, &self.operands) }?;
        tally.count_run();
        stats::count_call();
        Ok(())
    }

    /// With the strides of its operands.
    pub fn description(&self) -> Norm {
        use NormOperand::*;
        let packed = [Input, Output, Residual, OutputGradient, InputGradient].map(|it| (it, &self.strides[..]));
        let strides = packed.into_iter().chain(self.slices.iter().map(|&(operand, it)| (operand, it.strides())));
        strides.fold(self.norm.clone(), |norm, (operand, strides)| norm.memory_strides(operand, strides))
    }

    fn plan(&self) -> Result<Arc<Plan>> {
        let &Self { pass, place, dtypes: dtypes @ [dtype, parameter_dtype], .. } = self;
        PLANS.get((self.description(), pass, dtypes, place, Flags::current().benchmark), |(norm, .., is_tuned)| {
            let device = place.device()?;
            let plan = match is_tuned {
                true => tuning::fastest(norm.rank(pass, dtype, parameter_dtype, &device)?, place)?.plan()?,
                false => norm.plan_untyped(pass, dtype, parameter_dtype, &device)?,
            };
            let kernels = format!("{plan}{}", if *is_tuned { ", tuned" } else { "" });
            Ok((plan, Tally::new(self.to_string(), kernels)))
        })
    }
}

/// Prints as the statistics list it.
impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}{}", describe(self.pass, self.layer.groups, self.layer.input), self.dtypes[0], self.fused)
    }
}

/// A layer, as the statistics list it.
pub fn describe(pass: NormPass, groups: Option<i64>, input: &Tensor) -> String {
    let kind = groups.map_or("batch norm".into(), |groups| format!("norm in {groups} groups"));
    format!("{pass} pass of {} {kind}", by_axis(input.shape()))
}
