//! Batch and group normalisation, forward and backward, with an activation and a residual.
//!
//! A *group* is the values that share a mean: some channels of one image or, in batch normalisation, one channel of a
//! batch that counts as a single image. Both passes have the same three steps.
//!
//! | Step | Forward | Backward |
//! |---|---|---|
//! | *Reduce* a tile to a *partial* for each channel | [Moments](crate::tile::moments) | The sums of `g` and `g x̂` |
//! | *Merge* a group's partials into its *summary* | The mean and the inverse deviation | The means of `γ g` and `γ g x̂` |
//! | *Apply* the summary to each element | The output | The input's gradient |
//!
//! There `x̂` is the normalised input, `γ` the weight, and `g` the gradient of the activation's argument. If a block or a
//! cluster has whole groups, one launch of [`tiled`] does all three. Otherwise it runs twice, with [`merge`] between.

mod backward;
pub mod cursor;
mod forward;
pub mod layer;
pub mod merge;
mod pipeline;
mod scratch;
mod team;
pub mod tile;
pub mod tiled;

pub use self::backward::Backward;
pub use self::forward::Forward;
use self::layer::{Channel, Layer};
use self::pipeline::Pipeline;
use self::scratch::Scratch;
use crate::prelude::*;

/// Threads in a block, which are also the most channels in a tile.
pub const THREADS: u32 = 256;

/// What the planner knows of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// The type of its tensors.
    pub dtype: DType,
    /// Whether it is of the backward pass.
    pub is_backward: bool,
    /// The size of a partial.
    pub partial_bytes: u32,
    /// Only [`tiled`] has this.
    pub tiled: Option<tiled::Spec>,
}

impl Spec {
    const fn of<T: Element, P: Pass<T>>(tiled: Option<tiled::Spec>) -> Self {
        Self { dtype: T::DTYPE, is_backward: P::IS_BACKWARD, partial_bytes: size_of::<P::Partial>() as u32, tiled }
    }
}

/// The arithmetic of a pass over tensors of `T`.
trait Pass<T: Element>: Sized {
    /// What some values of a channel reduce to. Zeros stand for no values.
    type Partial: Pod + AsRef<[T::Acc]> + AsMut<[T::Acc]>;

    const IS_BACKWARD: bool;
    /// The rows that a thread should have in flight, from 4 to 8.
    const ROWS_AHEAD: u32;
    /// How many of the inputs [`Self::reduce`] may read.
    const REDUCED_INPUTS: u32;
    /// The most values that it [broadcasts](Scratch::broadcast) for a channel.
    const COEFFICIENTS: u32;

    /// The partial of each element of this thread's column.
    ///
    /// # Safety
    ///
    /// Collective over the block. The pipeline has started its sweep down, and `channel` is the thread's own.
    unsafe fn reduce<const V: usize, const SM: u32>(
        pipeline: Pipeline<'_, T, Self, V, SM>,
        channel: &Channel<T::Acc>,
    ) -> [Self::Partial; V];

    /// The partial of two sets of values together.
    fn merge(first: Self::Partial, second: Self::Partial) -> Self::Partial;

    /// What a `partial` of a `channel` contributes to its group.
    ///
    /// # Safety
    ///
    /// The contract of [`Layer`] holds, and it has that channel.
    unsafe fn contribution(layer: &Layer, channel: u32, partial: Self::Partial) -> Self::Partial;

    /// The summary of a `group`, counted over all images. If this thread `owns` it, stores the group's other results.
    ///
    /// # Safety
    ///
    /// The contract of [`Layer`] holds, it has that group, and no other thread owns it.
    unsafe fn summarize(layer: &Layer, group: u64, total: Self::Partial, owns: bool) -> [T::Acc; 2];

    /// Computes and stores the results of this thread's column.
    ///
    /// # Safety
    ///
    /// Collective over the block, whose threads have passed a barrier since any [`Self::reduce`]. The pipeline has
    /// started its sweep up, `channel` is the thread's own, and `summary` is that channel's.
    unsafe fn apply<const V: usize, const SM: u32>(
        pipeline: Pipeline<'_, T, Self, V, SM>,
        channel: &Channel<T::Acc>,
        summary: [T::Acc; 2],
    );
}

/// A partial or a summary, given its number at each index.
fn gather<R, A: Pod + AsMut<[R]>>(number: impl Fn(u32) -> R) -> A {
    let mut all = A::zeroed();
    for i in 0..all.as_mut().len() {
        all.as_mut()[i] = number(i as u32);
    }
    all
}

/// Hands each number of a partial or a summary to `store`, with its index.
fn scatter<R: Copy>(all: impl AsRef<[R]>, store: impl Fn(u32, R)) {
    for i in 0..all.as_ref().len() {
        store(i as u32, all.as_ref()[i]);
    }
}
