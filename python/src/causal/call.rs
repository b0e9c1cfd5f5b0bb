//! One call of a causal convolution: it checks the tensors, gathers their description, and runs a cached plan.

use std::sync::{Arc, LazyLock, Mutex};

use hashlink::LruCache;
use warpweft::{Activation, CausalConv, CausalOperand, CausalOperands, CausalPass, CausalPlan, DType, Layout, Untyped};

use super::address;
use crate::error::{Error, Result, require};
use crate::lock;
use crate::place::Place;
use crate::stats::{self, Tally, by_axis};
use crate::torch::stack::arguments;
use crate::torch::tensor::{Tensor, VECTOR_BYTES};

/// The most plans that are kept. They hold no device memory.
const CAPACITY: usize = 1024;

type Key = (CausalConv, CausalPass, [DType; 2], Place);
type Plan = Arc<(CausalPlan<Untyped>, Arc<Tally>)>;

static PLANS: LazyLock<Mutex<LruCache<Key, Plan>>> = LazyLock::new(|| Mutex::new(LruCache::new(CAPACITY)));

arguments! {
    /// The arguments that all three operators start with.
    pub struct Layer {
        input: Tensor,
        weight: Tensor,
        bias: Option<Tensor>,
        offsets: Option<Tensor>,
        dilation: i64,
        silu: bool,
        /// How the output and the input's gradient are packed, by the numbers that `_causal.py` gives the orders.
        order: i64,
    }
}

pub struct Call<'a> {
    pub operands: CausalOperands,
    layer: &'a Layer,
    conv: CausalConv,
    place: Place,
    dtypes: [DType; 2],
    sequences: usize,
    /// Those of operands whose strides did not suit.
    copies: Vec<Tensor>,
}

impl<'a> Call<'a> {
    /// If it `has_states`, they are packed and have a slot for each sequence.
    pub fn new(layer: &'a Layer, has_states: bool) -> Result<Self> {
        let Layer { input, weight, .. } = layer;
        let (&[batch, channels, length], &[.., width]) = (input.shape(), weight.shape()) else {
            return Err(Error::Declined(format!(
                "the input is {:?} and the weight {:?}, but they must have 3 axes and 2",
                input.shape(),
                weight.shape()
            )));
        };
        require!(layer.dilation > 0, "the dilation is {}, but must be at least 1", layer.dilation);
        let [n, c, l] = [batch, channels, length].map(|size| size.max(1));
        let (layout, strides) = match layer.order {
            0 => (Layout::ChannelsFirst, [c * l, l, 1]),
            1 => (Layout::ChannelsLast, [c * l, 1, c]),
            2 => (Layout::ChannelsFirst, [l, n * l, 1]),
            other => return Err(Error::Declined(format!("there is no order {other}"))),
        };
        let packed =
            layer.offsets.as_ref().map(|offsets| offsets.shape().first().map_or(0, |len| len.saturating_sub(1)));
        let mut conv = CausalConv::new([batch, channels, length], width)
            .dilation(layer.dilation as usize)
            .activation(if layer.silu { Activation::Silu } else { Activation::Identity })
            .layout(layout)
            .alignment(input.alignment())
            .memory_strides(CausalOperand::Input, strides_of(input))
            .memory_strides(CausalOperand::Output, strides)
            .memory_strides(CausalOperand::InputGradient, strides);
        let sequences = packed.unwrap_or(batch);
        conv = packed.into_iter().fold(conv, CausalConv::packed);
        conv = if has_states { conv.states(sequences) } else { conv };

        let (place, dtypes) = (Place::of(input.location()?)?, [input.dtype()?, weight.dtype()?]);
        let mut call =
            Self { operands: CausalOperands::default(), layer, conv, place, dtypes, sequences, copies: Vec::new() };
        call.operands.input = address(input);
        call.operands.filter = call.with_strides("weight", Some(weight), dtypes[1], &[channels, width], &[width, 1])?;
        call.operands.bias = call.with_strides("bias", layer.bias.as_ref(), dtypes[1], &[channels], &[1])?;
        call.operands.offsets = call.indices("offsets", layer.offsets.as_ref(), sequences + 1)?;
        Ok(call)
    }

    /// A new tensor for an operand or, unless that is `wanted`, an empty one.
    pub fn result(&self, operand: CausalOperand, wanted: bool) -> Result<Tensor> {
        let (shape, strides) = (self.conv.shape_of(operand)?, self.conv.strides_of(operand)?);
        let (shape, strides) = if wanted { (&shape[..], &strides[..]) } else { (&[0][..], &[1][..]) };
        Tensor::empty(shape, strides, self.dtypes[0], self.place.location())
    }

    /// New tensors for the gradients of the weight and of the bias.
    pub fn weight_gradients(&self) -> Result<[Tensor; 2]> {
        let [channels, _, width] = self.conv.shape_of(CausalOperand::Filter)?;
        let empty =
            |shape: &[usize], strides: &[usize]| Tensor::empty(shape, strides, self.dtypes[1], self.place.location());
        Ok([
            empty(&[channels, width], &[width, 1])?,
            empty(&[if self.layer.bias.is_some() { channels } else { 0 }], &[1])?,
        ])
    }

    /// The address of a state or its gradient, or of a packed copy.
    pub fn packed_state(&mut self, name: &str, tensor: Option<&Tensor>) -> Result<u64> {
        let (shape, strides) = (self.conv.shape_of(CausalOperand::State)?, self.conv.strides_of(CausalOperand::State)?);
        self.with_strides(name, tensor, self.dtypes[0], &shape, &strides)
    }

    /// Takes the output's gradient. It and the input are copied unless their vectors line up with those of the input's
    /// gradient, as a backward pass without vectors takes far longer than the copies.
    pub fn take_output_gradient(&mut self, gradient: &Tensor) -> Result<()> {
        let (input, packed) = (&self.layer.input, self.conv.strides_of(CausalOperand::InputGradient)?);
        let (vector, mut addresses) = (VECTOR_BYTES / self.dtypes[0].size(), [0; 2]);
        let operands = [("input", CausalOperand::Input, input), ("output's gradient", CausalOperand::Output, gradient)];
        for (to, (name, operand, tensor)) in addresses.iter_mut().zip(operands) {
            self.require(name, tensor, self.dtypes[0], input.shape())?;
            let own = strides_of(tensor);
            let agrees = |axis: usize| match packed[axis] {
                1 => own[axis] == 1,
                stride => own[axis] % vector == stride % vector,
            };
            let lines_up =
                tensor.alignment() == VECTOR_BYTES && (0..3).all(|axis| input.shape()[axis] < 2 || agrees(axis));
            self.conv = self.conv.memory_strides(operand, if lines_up { own } else { packed }).alignment(VECTOR_BYTES);
            *to = address(if lines_up { tensor } else { self.copies.push_mut(tensor.with_strides(&packed)?) });
        }
        [self.operands.input, self.operands.output_gradient] = addresses;
        Ok(())
    }

    /// The address of a state of any strides and any number of slots.
    pub fn state_in_place(&mut self, state: &Tensor) -> Result<u64> {
        self.conv = self.conv.states(state.shape().first().copied().unwrap_or(0));
        self.require("state", state, self.dtypes[0], &self.conv.shape_of(CausalOperand::State)?)?;
        self.conv = self.conv.memory_strides(CausalOperand::State, strides_of(state));
        Ok(address(state))
    }

    pub fn slots(&self, slots: Option<&Tensor>) -> Result<u64> {
        self.indices("slots", slots, self.sequences)
    }

    fn indices(&self, name: &str, tensor: Option<&Tensor>, len: usize) -> Result<u64> {
        let Some(tensor) = tensor else { return Ok(0) };
        require!(tensor.shape() == [len], "the {name} are {:?}, but must be [{len}]", tensor.shape());
        require!(tensor.index_bytes() == Some(4) && tensor.has_strides(&[1]), "the {name} must be contiguous int32");
        let (own, location) = (tensor.location()?, self.place.location());
        require!(own == location, "the {name} are on {own}, but must be on {location}");
        Ok(address(tensor))
    }

    fn require(&self, name: &str, tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
        require!(tensor.shape() == shape, "the {name} is {:?}, but must be {shape:?}", tensor.shape());
        tensor.require_like(name, dtype, self.place.location())
    }

    fn with_strides(
        &mut self,
        name: &str,
        tensor: Option<&Tensor>,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<u64> {
        let Some(tensor) = tensor else { return Ok(0) };
        self.require(name, tensor, dtype, shape)?;
        if tensor.has_strides(strides) {
            return Ok(address(tensor));
        }
        Ok(address(self.copies.push_mut(tensor.with_strides(strides)?)))
    }

    /// Enqueues a pass on the current stream.
    ///
    /// # Safety
    ///
    /// Each of the operands is an address that a method of this call gave, or is of a tensor that one made. Those that
    /// are written overlap nothing.
    pub unsafe fn run(mut self, pass: CausalPass) -> Result<()> {
        let (plan, tally) = &*self.plan(pass)?;
        let scratch = Tensor::workspace(plan.workspace_bytes(), self.place.location())?;
        self.operands.workspace = scratch.as_ref().map_or(0, Tensor::address);
        // SAFETY: the caller's contract. PyTorch reuses memory in the order of the current stream.
        unsafe { plan.run_raw(self.place.current_stream()?, &self.operands) }?;
        tally.count_run();
        stats::count_call();
        Ok(())
    }

    fn plan(&self, pass: CausalPass) -> Result<Plan> {
        let (key, [dtype, filter_dtype]) = ((self.conv, pass, self.dtypes, self.place), self.dtypes);
        if let Some(plan) = lock(&PLANS).get(&key) {
            return Ok(plan.clone());
        }
        let plan = self.conv.plan_untyped(pass, dtype, filter_dtype, &self.place.device()?)?;
        let [input, weight] = [&self.layer.input, &self.layer.weight].map(|tensor| by_axis(tensor.shape()));
        let tally = Tally::new(format!("causal {pass} pass of {dtype} {input} * {weight}"), plan.to_string());
        let plan = Arc::new((plan, tally));
        lock(&PLANS).insert(key, plan.clone());
        Ok(plan)
    }
}

/// Those of a tensor that is known to have three axes.
fn strides_of(tensor: &Tensor) -> [usize; 3] {
    std::array::from_fn(|axis| tensor.strides()[axis])
}
