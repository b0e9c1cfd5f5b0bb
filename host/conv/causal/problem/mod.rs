//! A validated causal convolution, and what its runs expect of their operands.

pub(super) mod description;

use crate::prelude::*;
use crate::problem::expectation::Expectation;
use crate::problem::strides::{count_fits, fits, may_overlap, span};
use crate::{Activation, CausalConv, CausalOperand, CausalPass, Layout};

/// A pass of a legal causal convolution.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub pass: CausalPass,
    /// The types of the input and of the filter.
    pub dtypes: [DType; 2],
    pub input: Tensor,
    pub filter: Tensor,
    pub output: Tensor,
    pub state: Tensor,
    pub input_gradient: Tensor,
    pub alignment: u64,
    pub dilation: u64,
    pub silu: bool,
    pub sequences: u64,
    pub is_packed: bool,
    pub has_states: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tensor {
    pub sizes: [u64; 3],
    pub strides: [u64; 3],
    /// The elements from its first to its last.
    pub span: u64,
}

/// Any operand of a run. Those that are written come last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Argument {
    Input,
    Filter,
    Bias,
    Offsets,
    InitialState,
    InitialSlots,
    FinalSlots,
    OutputGradient,
    FinalStateGradient,
    Output,
    FinalState,
    InputGradient,
    FilterGradient,
    BiasGradient,
    InitialStateGradient,
}

/// The positions before an output that it depends on.
fn history(&CausalConv { width, dilation, .. }: &CausalConv) -> Result<usize> {
    require!(width > 0, "the width is 0, but a filter needs at least one tap");
    require!(dilation > 0, "the dilation is 0, but must be at least 1");
    require!(
        width.checked_mul(dilation).is_some_and(|reach| (reach as u64) < 1 << 58),
        "the width is {width} and the dilation {dilation}, but their product must be under 2^58"
    );
    Ok((width - 1) * dilation)
}

impl Tensor {
    fn new(conv: &CausalConv, operand: CausalOperand, dtype: DType) -> Result<Self> {
        let sizes @ [_, channels, length] = conv.shape_of(operand)?.map(|size| size as u64);
        require!(
            count_fits(&sizes, dtype.size()),
            "the {operand} {sizes:?} is too large: its size in bytes overflows 63 bits"
        );
        let inherited = conv.strides[CausalOperand::Input as usize].filter(|_| operand == CausalOperand::InputGradient);
        let strides = match conv.strides[operand as usize].or(inherited) {
            Some(strides) => strides.map(|stride| stride as u64),
            None if conv.layout == Layout::ChannelsLast && operand != CausalOperand::Filter => {
                [channels * length, 1, channels]
            }
            None => [channels * length, length, 1],
        };
        let span = span(&sizes, &strides);
        require!(
            fits(span, dtype.size()),
            "the {operand} {sizes:?} with memory strides {strides:?} spans more than 2^63 bytes"
        );
        Ok(Self { sizes, strides, span: span.unwrap_or(0) })
    }

    /// Its strides, with 0 for one that is never taken and so may be anything.
    pub fn used_strides(&self) -> [u64; 3] {
        std::array::from_fn(|axis| if self.sizes[axis] > 1 && self.span > 0 { self.strides[axis] } else { 0 })
    }

    /// Refuses to write it, or its gradient, if two elements may share an address.
    fn require_writable(&self, name: &str) -> Result<()> {
        let Self { sizes, strides, .. } = self;
        require!(
            !may_overlap(sizes, strides),
            "the {name} {sizes:?} has memory strides {strides:?}, but each must step over all axes with smaller ones"
        );
        Ok(())
    }
}

impl Problem {
    pub fn new(conv: &CausalConv, pass: CausalPass, dtypes @ [dtype, filter_dtype]: [DType; 2]) -> Result<Self> {
        crate::problem::element::require_unquantized("a causal convolution", dtype)?;
        let &CausalConv { input: [batch, _, length], activation, packed, slots, alignment, .. } = conv;
        require!(
            filter_dtype == dtype || (dtype.size() == 2 && filter_dtype == DType::F32),
            "the filter is {filter_dtype} and the input {dtype}, but only a 16-bit input may have an f32 filter"
        );
        require!(
            matches!(activation, Activation::Identity | Activation::Silu),
            "the activation is {activation:?}, but a causal convolution takes only Identity or Silu"
        );
        require!(alignment.is_power_of_two(), "the alignment is {alignment}, but must be a power of two");
        if let Some(sequences) = packed {
            require!(batch == 1, "the batch is {batch}, but packed sequences lie in one row");
            require!(
                length.max(sequences) < i32::MAX as usize,
                "there are {sequences} packed sequences in a length of {length}, but offsets have 32 bits, so both must \
                 be under {}",
                i32::MAX
            );
        }
        let (sequences, tensor) = (packed.unwrap_or(batch), |operand| Tensor::new(conv, operand, dtype));
        let problem = Self {
            pass,
            dtypes,
            input: tensor(CausalOperand::Input)?,
            filter: Tensor::new(conv, CausalOperand::Filter, filter_dtype)?,
            output: tensor(CausalOperand::Output)?,
            state: tensor(CausalOperand::State)?,
            input_gradient: tensor(CausalOperand::InputGradient)?,
            alignment: alignment.clamp(dtype.size(), VECTOR_BYTES as usize) as u64,
            dilation: conv.dilation as u64,
            silu: activation == Activation::Silu,
            sequences: sequences as u64,
            is_packed: packed.is_some(),
            has_states: slots.is_some(),
        };
        problem.state.require_writable("state")?;
        if pass == CausalPass::Forward {
            return problem.output.require_writable("output").map(|()| problem);
        }
        let slots = slots.unwrap_or(sequences);
        require!(
            slots == sequences,
            "there are {slots} slots, but a backward pass needs one for each of its {sequences} sequences"
        );
        problem.input_gradient.require_writable("input's gradient")?;
        problem.filter.require_writable("filter's gradient").map(|()| problem)
    }

    pub fn channels(&self) -> u64 {
        self.input.sizes[1]
    }

    pub fn length(&self) -> u64 {
        self.input.sizes[2]
    }

    pub fn width(&self) -> u64 {
        self.filter.sizes[2]
    }

    pub fn history(&self) -> u64 {
        self.state.sizes[2]
    }

    /// The tensors of the input's shape that the pass reads or writes.
    pub fn streamed(&self) -> Vec<&Tensor> {
        let all = [&self.input, &self.output, &self.input_gradient];
        all[..if self.pass == CausalPass::Forward { 2 } else { 3 }].into()
    }

    /// The bytes of [those tensors](Self::streamed).
    pub fn streamed_bytes(&self) -> f64 {
        self.input.sizes.iter().product::<u64>() as f64 * (self.streamed().len() * self.dtypes[0].size()) as f64
    }

    /// What a run expects of an operand, if it is given.
    pub fn expectation(&self, argument: Argument) -> Expectation {
        let [dtype, filter_dtype] = self.dtypes;
        let streamed = |name, tensor: &Tensor| Expectation {
            planned_as: "description",
            ..Expectation::new(name, dtype, tensor.span, self.alignment)
        };
        let state = |name| Expectation::new(name, dtype, self.state.span, 1);
        let weights = |name, elements| Expectation::new(name, filter_dtype, elements, 1);
        let indices = |name, elements| Expectation::new(name, DType::F32, elements, 1);
        let expectation = match argument {
            Argument::Input => streamed("input", &self.input),
            Argument::Filter => weights("filter", self.filter.span),
            Argument::Bias => weights("bias", self.channels()),
            Argument::Offsets => indices("list of offsets", self.sequences + 1),
            Argument::InitialState => state("initial state"),
            Argument::InitialSlots => indices("list of initial slots", self.sequences),
            Argument::FinalSlots => indices("list of final slots", self.sequences),
            Argument::OutputGradient => streamed("output's gradient", &self.output),
            Argument::FinalStateGradient => state("final state's gradient"),
            Argument::Output => streamed("output", &self.output),
            Argument::FinalState => state("final state"),
            Argument::InputGradient => streamed("input's gradient", &self.input_gradient),
            Argument::FilterGradient => weights("filter's gradient", self.filter.span),
            Argument::BiasGradient => weights("bias's gradient", self.channels()),
            Argument::InitialStateGradient => state("initial state's gradient"),
        };
        Expectation { writable: argument >= Argument::Output, ..expectation }
    }

    /// Whether a run needs an operand, or else why it must not have it.
    pub fn needs(&self, argument: Argument) -> Result<bool, &'static str> {
        use Argument::*;
        let is_forward = self.pass == CausalPass::Forward;
        match argument {
            Output | FinalState | InitialSlots | FinalSlots if !is_forward => Err("the plan is of the backward pass"),
            OutputGradient | FinalStateGradient | InputGradient | FilterGradient | BiasGradient
            | InitialStateGradient
                if is_forward =>
            {
                Err("the plan is of the forward pass")
            }
            Offsets if !self.is_packed => Err("the description has no packed sequences"),
            InitialState | FinalState | InitialSlots | FinalSlots | FinalStateGradient | InitialStateGradient
                if !self.has_states =>
            {
                Err("the description has no states")
            }
            Input | Filter | Offsets | Output | OutputGradient | InputGradient | FilterGradient => Ok(true),
            _ => Ok(false),
        }
    }
}
