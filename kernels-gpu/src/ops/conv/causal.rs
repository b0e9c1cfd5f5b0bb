//! Causal depthwise convolution along one axis, with states and packed sequences.
//!
//! The vector kernels, [`channels_first`] and [`channels_last`], stream whole rows of the batch and know nothing of
//! states or of where a packed sequence starts. That leaves a few positions wrong at the ends of each sequence. A
//! second launch, of a [`general`] kernel, computes those again and moves the states. As one block then owns each
//! channel of a state, it can update it in place, and a short run needs that launch alone. A run of one position has
//! a kernel of its own, in [`step`].

pub mod channels_first;
pub mod channels_last;
pub mod general;
mod heads;
mod sequence;
pub mod step;
mod taps;

use crate::prelude::*;

/// Threads in a block.
pub const THREADS: u32 = 128;
/// The widest filter of the vector kernels, and the taps that the general ones load at once.
pub const TAPS: usize = 4;

/// What a kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The output. The general kernel also writes the final state.
    Fprop,
    /// The output and the final state, for a length of 1.
    Step,
    /// The gradients of the input and of the initial state.
    Dgrad,
    /// Partial sums of the gradients of the filter and of the bias.
    Wgrad,
    /// The input's gradient and those partial sums, in one pass over memory.
    Backward,
}

/// An axis of the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// The channels.
    Channel,
    /// The positions.
    Time,
}

/// What the planner knows of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// The type of the input.
    pub dtype: DType,
    /// What it computes.
    pub role: Role,
    /// The axis of its vectors, if it is a vector kernel.
    pub vectors_along: Option<Axis>,
    /// The elements in one access.
    pub vector: u32,
    /// The positions that a thread loads at once.
    pub batch: u32,
}

/// The tier of a vector kernel: only bf16 needs an instruction of Ampere's, to round.
const fn vector_tier(dtype: DType) -> Tier {
    if matches!(dtype, DType::Bf16) { Tier::Sm80 } else { Tier::Sm70 }
}

/// A tensor of three axes, of which the channels are the second. It is absent if its address is null.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tensor {
    /// Its first element.
    pub data: Global<u8>,
    /// In elements.
    pub strides: [u64; 3],
}

impl Tensor {
    fn exists(&self) -> bool {
        !self.data.is_null()
    }

    fn at<T: Pod>(&self, outer: u64, channel: u64, inner: u64) -> Global<T> {
        let [a, b, c] = self.strides;
        let data = self.data.cast::<T>();
        data.offset(outer.wrapping_mul(a)).offset(channel.wrapping_mul(b)).offset(inner.wrapping_mul(c))
    }
}

/// How threads divide the work. It comes in *units*, each a piece of one channel, or of one vector of channels.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ThreadMap {
    /// The numbers of channels and of pieces or, if `time_innermost`, of pieces and of channels.
    pub radices: [WideDivisor; 2],
    /// The number of units. The grid has `lanes` threads for each.
    pub units: u64,
    /// The pieces of a row or a sequence.
    pub pieces: u64,
    /// The positions in a piece.
    pub span: u64,
    /// The threads that share a unit: a power of two up to [`THREADS`].
    pub lanes: u32,
    /// Whether neighbouring threads are lanes of one unit, and not the same lane of neighbouring units.
    pub time_innermost: u32,
}

/// A thread's part of the work.
struct Place {
    exists: bool,
    /// The row of the batch, or the sequence.
    outer: u64,
    channel: u64,
    piece: u64,
    lane: u32,
}

impl ThreadMap {
    fn place(&self) -> Place {
        let (thread, time_innermost) = (thread::thread_idx_x(), self.time_innermost != 0);
        let block_units = THREADS >> self.lanes.trailing_zeros();
        let neighbours = if time_innermost { self.lanes } else { block_units };
        let (slow, fast) = (thread >> neighbours.trailing_zeros(), thread & (neighbours - 1));
        let (in_block, lane) = if time_innermost { (slow, fast) } else { (fast, slow) };
        let unit = u64::from(thread::block_idx_x()) * u64::from(block_units) + u64::from(in_block);
        let (rest, inner) = self.radices[0].div_rem(unit);
        let (outer, middle) = self.radices[1].div_rem(rest);
        let (channel, piece) = if time_innermost { (middle, inner) } else { (inner, middle) };
        Place { exists: unit < self.units, outer, channel, piece, lane }
    }
}

/// The argument of every kernel here.
///
/// The tensors have the stated sizes, and those that are written overlap no other, except that the final state may be
/// the initial one. The offsets and the slots may hold any values: no access leaves a tensor for that.
///
/// A vector kernel needs a dilation of 1, at most [`TAPS`] taps, a length up to [`MAX_VECTOR_LENGTH`], and what its
/// module says.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The threads' work.
    pub map: ThreadMap,
    /// Batch × channels × length.
    pub input: Tensor,
    /// The output or, in a backward pass, its gradient.
    pub output: Tensor,
    /// The input's gradient.
    pub input_gradient: Tensor,
    /// 1 × channels × width, of `filter_dtype`.
    pub filter: Tensor,
    /// 1 × channels × 1, of `filter_dtype`. It may be absent, as may the states.
    pub bias: Tensor,
    /// Slots × channels × history.
    pub initial_state: Tensor,
    /// The final state or, in a backward pass, its gradient.
    pub final_state: Tensor,
    /// The initial state's gradient.
    pub initial_state_gradient: Tensor,
    /// The partial sums of the filter's gradient: splits × channels × width, of `sums_dtype`.
    pub filter_sums: Tensor,
    /// Those of the bias's gradient: splits × channels × 1. It may be absent.
    pub bias_sums: Tensor,
    /// Where each sequence starts in a batch of one row, and where the last ends. If null, each row is a sequence.
    pub offsets: Global<i32>,
    /// Each sequence's slot of the initial state. If null, that is its own index.
    pub initial_slots: Global<i32>,
    /// The same for the final state.
    pub final_slots: Global<i32>,
    /// The number of sequences.
    pub sequences: u64,
    /// The number of slots.
    pub slots: u64,
    /// The positions in a row of the batch.
    pub length: u64,
    /// The number of taps.
    pub width: u64,
    /// The positions from one tap to the next.
    pub dilation: u64,
    /// The positions before an output that it depends on: (width − 1) × dilation.
    pub history: u64,
    /// For [`general::Wgrad`]: the batches of [`TAPS`] taps that cover the filter.
    pub tap_batches: WideDivisor,
    /// For [`general::Wgrad`]: the threads that take turns with the sequences.
    pub sequence_splits: u64,
    /// The discriminant of the filter's [`DType`], which accumulates in the same type as the input's.
    pub filter_dtype: u32,
    /// That of the partial sums. For a vector kernel it is f32.
    pub sums_dtype: u32,
    /// Whether the output goes through SiLU.
    pub silu: u32,
    /// Whether another launch has the rest. [`general::Dgrad`] then computes only the first and last `history`
    /// positions of each sequence, and a vector kernel leaves the first `history` out of its partial sums.
    pub splits_ends: u32,
}

/// The longest row of a vector kernel, whose positions are `i32`.
pub const MAX_VECTOR_LENGTH: u64 = 1 << 30;

impl Params {
    /// Loads elements of the filter or the bias. `index` gives the channel and the tap of each, and whether it exists.
    /// The others are zeros.
    ///
    /// # Safety
    ///
    /// Those that exist lie in the `tensor`, and `R` is the type of the accumulators.
    unsafe fn weights<R: Real, const N: usize>(
        &self,
        tensor: &Tensor,
        index: impl Fn(usize) -> (u64, u64, bool),
    ) -> [R; N] {
        let mut weights = [R::ZERO; N];
        with_summed_element!(R, self.filter_dtype, F => {
            let mut stored = [F::zeroed(); N];
            for i in 0..N {
                let (channel, tap, exists) = index(i);
                stored[i] = tensor.at::<F>(0, channel, tap).load_if(exists);
            }
            for i in 0..N {
                weights[i] = bytemuck::cast(stored[i].widen());
            }
        });
        weights
    }
}
