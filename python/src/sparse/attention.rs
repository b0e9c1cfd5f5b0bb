//! `warpweft::attention` and its backward pass, on tensors of heads × rows × depth.
//!
//! A result that a call does not have is an empty tensor, as an operator cannot return `None`.

use std::ffi::CStr;
use std::sync::Arc;

use warpweft::AttentionOperand::{self, *};
use warpweft::{Attention, AttentionOperands, AttentionPass, AttentionPlan, DType, Storage, Untyped};

use super::pattern::Pattern;
use super::strides_of_result;
use crate::error::{Error, Result, require};
use crate::stats::{self, Tally, by_axis};
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::{Location, Tensor};

arguments! {
    /// What both operators start with.
    pub struct Layer {
        pattern: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Option<Tensor>,
        seed: Option<Tensor>,
        scale: Option<f64>,
        negative_slope: Option<f64>,
        dropout: f64,
        /// Whether results have their heads side by side.
        side_by_side: bool,
    }
}

arguments! {
    pub struct Forward {
        layer: Layer,
        /// The pattern's, if the weights are wanted.
        entries: Option<i64>,
        /// The patterns of a stack, or 1.
        parts: i64,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Forward {
    const SCHEMA: &CStr = c"attention(Tensor pattern, Tensor query, Tensor key, Tensor value, Tensor? bias, \
        Tensor? seed, float? scale, float? negative_slope, float dropout, bool side_by_side, SymInt? entries, \
        int parts) -> (Tensor, Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Forward {
    const NAME: &CStr = c"attention";
    type Results = [Tensor; 3];

    fn run(&self) -> Result<[Tensor; 3]> {
        let mut call = Call::new(&self.layer, AttentionPass::Forward)?;
        let entries = call.pattern.entries.len();
        require!(self.entries.is_none_or(|given| given == entries as i64), "the pattern has {entries} entries");
        require!(self.parts == call.pattern.parts as i64, "the stack has {} patterns", call.pattern.parts);
        let (output, weights) = (call.result(Output)?, call.by_entry(DType::F32, self.entries.is_some())?);
        let shape = call.log_sum_exp_shape();
        let log_sum_exp = Tensor::empty(&shape, &strides_of_result(&shape, false), DType::F32, call.location)?;
        let results = [output, log_sum_exp, weights];
        [call.operands.output, call.operands.log_sum_exp, call.operands.weights] = results.each_ref().map(address);
        // SAFETY: the call has checked or made each tensor, and the results are new.
        unsafe { call.run() }.map(|()| results)
    }
}

arguments! {
    pub struct Backward {
        layer: Layer,
        output: Tensor,
        log_sum_exp: Tensor,
        output_gradient: Tensor,
        has_bias_gradient: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Backward {
    const SCHEMA: &CStr = c"attention_backward(Tensor pattern, Tensor query, Tensor key, Tensor value, Tensor? bias, \
        Tensor? seed, float? scale, float? negative_slope, float dropout, bool side_by_side, Tensor output, \
        Tensor log_sum_exp, Tensor output_gradient, bool has_bias_gradient) -> (Tensor, Tensor, Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Backward {
    const NAME: &CStr = c"attention_backward";
    type Results = [Tensor; 4];

    fn run(&self) -> Result<[Tensor; 4]> {
        let (mut call, log_sum_exp) = (Call::new(&self.layer, AttentionPass::Backward)?, &self.log_sum_exp);
        let shape = call.log_sum_exp_shape();
        log_sum_exp.require_like("log-sum-exp", DType::F32, call.location)?;
        require!(
            log_sum_exp.shape() == shape && log_sum_exp.has_strides(&strides_of_result(&shape, false)),
            "the log-sum-exp is not the forward pass's, a contiguous tensor of {shape:?}"
        );
        call.operands.log_sum_exp = address(log_sum_exp);
        call.operands.output = call.take("output", Output, &self.output)?;
        call.operands.output_gradient = call.take("output's gradient", OutputGradient, &self.output_gradient)?;
        let of_bias = call.by_entry(call.problem.dtypes[1], self.has_bias_gradient)?;
        let results = [call.result(QueryGradient)?, call.result(KeyGradient)?, call.result(ValueGradient)?, of_bias];
        let to = &mut call.operands;
        [to.query_gradient, to.key_gradient, to.value_gradient, to.bias_gradient] = results.each_ref().map(address);
        // SAFETY: the call has checked or made each tensor, and the results are new.
        unsafe { call.run() }.map(|()| results)
    }
}

/// An empty tensor counts as absent.
fn address(tensor: &Tensor) -> u64 {
    if tensor.is_empty() { 0 } else { tensor.address() }
}

/// All that a plan depends on, besides its pattern.
#[derive(PartialEq, Eq, Hash)]
pub struct Problem {
    pass: AttentionPass,
    /// Of the dense operands, and of the bias.
    dtypes: [DType; 2],
    /// Of the queries, and of the keys and values.
    heads: [usize; 2],
    /// Of the queries and keys, and of the values.
    depths: [usize; 2],
    /// The bits of the scale, of the negative slope and of the dropout.
    numbers: [Option<u64>; 3],
    side_by_side: bool,
    storages: Vec<(AttentionOperand, Storage)>,
    bias_strides: Option<[usize; 2]>,
}

pub struct Plan {
    kernels: AttentionPlan<Untyped>,
    tally: Arc<Tally>,
}

impl Plan {
    fn new(problem: &Problem, pattern: &warpweft::Pattern) -> Result<Self> {
        let &Problem { pass, dtypes: [dtype, bias_dtype], heads: [heads, key_heads], depths, .. } = problem;
        let [scale, negative_slope, dropout] = problem.numbers.map(|bits| bits.map(f64::from_bits));
        let attention = Attention::new(pattern, depths[0]).value_depth(depths[1]).heads(heads).key_heads(key_heads);
        let attention = scale.into_iter().fold(attention.heads_side_by_side(problem.side_by_side), Attention::scale);
        let attention = negative_slope.into_iter().fold(attention, Attention::additive);
        let attention = dropout.into_iter().fold(attention, Attention::dropout);
        let attention = problem.bias_strides.into_iter().fold(attention, Attention::bias_strides);
        let attention = problem.storages.iter().fold(attention, |it, &(operand, storage)| it.storage(operand, storage));
        let kernels = attention.plan_untyped(pass, dtype, bias_dtype, pattern.device())?;
        let (shape, entries, depth) = (by_axis(&pattern.shape()), pattern.len(), depths[1]);
        let layer = format!("{pass} attention of {dtype} {shape}, {entries} entries, depth {depth}, {heads} heads");
        Ok(Self { tally: Tally::new(layer, kernels.to_string()), kernels })
    }
}

/// A call, whose problem and addresses grow as its tensors are checked.
struct Call {
    pattern: Arc<Pattern>,
    location: Location,
    problem: Problem,
    operands: AttentionOperands,
    /// They must live until the run is on the stream.
    copies: Vec<Tensor>,
}

impl Call {
    fn new(layer: &Layer, pass: AttentionPass) -> Result<Self> {
        let (pattern, Layer { query, key, value, .. }) = (Pattern::of(&layer.pattern)?, layer);
        let (&[heads, _, depth], &[key_heads, _, value_depth]) = (query.shape(), value.shape()) else {
            return Err(Error::Declined("the query and the value must be heads x rows x depth".into()));
        };
        require!(
            depth == 1 || layer.negative_slope.is_none(),
            "the query's depth is {depth}, but must be 1 for an additive score"
        );
        let (dtype, location) = (query.dtype()?, pattern.place.location());
        let problem = Problem {
            pass,
            dtypes: [dtype, layer.bias.as_ref().map_or(Ok(dtype), Tensor::dtype)?],
            heads: [heads, key_heads],
            depths: [depth, value_depth],
            numbers: [layer.scale, layer.negative_slope, Some(layer.dropout)].map(|number| number.map(f64::to_bits)),
            side_by_side: layer.side_by_side,
            storages: Vec::new(),
            bias_strides: None,
        };
        let mut call = Self { pattern, location, problem, operands: AttentionOperands::default(), copies: Vec::new() };
        call.operands.query = call.take("query", Query, query)?;
        call.operands.key = call.take("key", Key, key)?;
        call.operands.value = call.take("value", Value, value)?;
        if let Some(bias) = &layer.bias {
            call.require(
                "bias",
                bias,
                call.problem.dtypes[1],
                &[heads / call.pattern.parts, call.pattern.entries.len()],
            )?;
            (call.operands.bias, call.problem.bias_strides) = (address(bias), bias.strides().try_into().ok());
        }
        if let Some(seed) = &layer.seed {
            let is_seed = seed.index_bytes() == Some(8) && seed.shape() == [1] && seed.location()? == location;
            require!(is_seed, "the seed must be one int64 on {location}");
            call.operands.seed = seed.address();
        }
        Ok(call)
    }

    fn shape_of(&self, operand: AttentionOperand) -> [usize; 3] {
        let (Problem { heads, depths, .. }, [rows, columns]) = (&self.problem, self.pattern.entries.shape());
        match operand {
            Query | QueryGradient => [heads[0], rows, depths[0]],
            Key | KeyGradient => [heads[1], columns, depths[0]],
            Value | ValueGradient => [heads[1], columns, depths[1]],
            _ => [heads[0], rows, depths[1]],
        }
    }

    fn log_sum_exp_shape(&self) -> [usize; 2] {
        [self.pattern.entries.shape()[0], self.problem.heads[0]]
    }

    fn require(&self, name: &str, tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
        tensor.require_like(name, dtype, self.location)?;
        let own = tensor.shape();
        require!(own == shape, "the {name} is {own:?}, but the pattern and the other operands need {shape:?}");
        Ok(())
    }

    /// Checks a dense input, and returns the address to read it at.
    fn take(&mut self, name: &str, operand: AttentionOperand, tensor: &Tensor) -> Result<u64> {
        let shape = self.shape_of(operand);
        self.require(name, tensor, self.problem.dtypes[0], &shape)?;
        if shape[2] == 1 || tensor.strides()[2] == 1 {
            return Ok(self.note(operand, tensor));
        }
        // One operand whose rows are not contiguous, such as the gradient of a sum, would slow the loads of all.
        let copy = tensor.with_strides(&strides_of_result(&shape, self.problem.side_by_side))?;
        let address = self.note(operand, &copy);
        self.copies.push(copy);
        Ok(address)
    }

    fn result(&mut self, operand: AttentionOperand) -> Result<Tensor> {
        let (shape, Problem { dtypes, side_by_side, .. }) = (self.shape_of(operand), &self.problem);
        let result = Tensor::empty(&shape, &strides_of_result(&shape, *side_by_side), dtypes[0], self.location)?;
        self.note(operand, &result);
        Ok(result)
    }

    /// Plans for the layout of a tensor of three axes, and returns its address.
    fn note(&mut self, operand: AttentionOperand, tensor: &Tensor) -> u64 {
        let storage = Storage::strided(std::array::from_fn(|axis| tensor.strides()[axis]));
        self.problem.storages.push((operand, storage.alignment(tensor.alignment())));
        address(tensor)
    }

    /// A result with an element for each head of a pattern and each entry, which lies as the plan's do by default.
    fn by_entry(&self, dtype: DType, is_wanted: bool) -> Result<Tensor> {
        let shape =
            if is_wanted { [self.problem.heads[0] / self.pattern.parts, self.pattern.entries.len()] } else { [0; 2] };
        Tensor::empty(&shape, &strides_of_result(&shape, self.problem.side_by_side), dtype, self.location)
    }

    /// Enqueues the pass on the current stream.
    ///
    /// # Safety
    ///
    /// Each address is of a live tensor that this call has checked or made, and those that it writes are new.
    unsafe fn run(mut self) -> Result<()> {
        self.pattern.attention.run(&self.pattern, self.problem, Plan::new, |plan, stream| {
            let scratch = Tensor::workspace(plan.kernels.workspace_bytes(), self.location)?;
            self.operands.workspace = scratch.as_ref().map_or(0, Tensor::address);
            // SAFETY: the caller's contract. PyTorch reuses memory in the order of the current stream. The cache keeps the
            // plan's tables.
            unsafe { plan.kernels.run_raw(stream, &self.operands) }?;
            plan.tally.count_run();
            Ok(())
        })?;
        stats::count_call();
        Ok(())
    }
}
