//! Fprop, dgrad and wgrad on any GPU, and on the f64 tensor cores: an implicit GEMM on the
//! [FMA mainloop](crate::gemm::mainloop::fma).
//!
//! A block has one tile. Operands are [gathered](crate::ops::conv::gather) element by element, so they may have any
//! strides and alignment.

mod epilogue;
mod loader;

use self::loader::GatherLoader;
use crate::gemm::epilogue::destination::Destination;
use crate::gemm::mainloop::fma::{Config, Shape};
use crate::gemm::scheduler::{Schedule, Tile};
use crate::ops::conv::gather::{BStrides, Gather};
use crate::prelude::*;

/// The argument of [`Conv`]. The grid has a block for each tile, with [`shared_bytes`].
///
/// The gather's vectors are single elements, so an operand spans at most 2³² elements.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result or, under split-K, the partials of the first split.
    pub destination: Destination,
    /// The tensor that the window slides over.
    pub a: Global<u8>,
    /// The filter or, in wgrad, the output's gradient.
    pub b: Global<u8>,
    /// A's geometry.
    pub gather: Gather,
    /// B's strides, as those of a K-major operand.
    pub b_strides: BStrides,
    /// The tiles.
    pub schedule: Schedule,
    /// A's stride along its channels.
    pub channel_stride: u32,
    /// Nonzero for wgrad.
    pub is_wgrad: u32,
    /// Nonzero if taps are innermost among the im2col matrix's columns. Otherwise channels are.
    pub taps_innermost: u32,
    /// For A and B, nonzero if neighbouring lanes load along K. Otherwise they load along M or N.
    pub is_k_major: [u32; 2],
    /// Nonzero if neighbouring lanes store along M, and not along N. The destination's vectors, if any, lie that way.
    pub stores_along_m: u32,
    /// The elements from one split's partials to the next, or 0 if the destination is the result.
    pub split_stride: u32,
    /// Fills the size up to the alignment.
    pub unused: u32,
}

/// The shared memory of a block.
pub fn shared_bytes(shape: &Shape) -> u32 {
    loader::shared_bytes(shape).max(epilogue::shared_bytes(shape))
}

/// The blocks that fit a multiprocessor's registers, given accumulators, their operands, a k-tile's loads and addresses.
const fn resident_blocks(shape: &Shape) -> u32 {
    const FOR_ADDRESSES: u32 = 24;
    /// More blocks would hide no more latency.
    const ENOUGH: u32 = 4;
    let ([rows, columns], words) = (shape.thread_tile, shape.acc_bytes() / 4);
    let loads = (shape.tile[0] + shape.tile[1]) * shape.k_tile / shape.thread_count();
    let staged = if shape.dmma_rows.is_some() { 0 } else { loads };
    let wanted = (rows * columns + rows + columns + staged) * words + 2 * loads + FOR_ADDRESSES;
    let fitting = REGISTERS / shape.thread_count() / wanted;
    if fitting < ENOUGH { fitting } else { ENOUGH }
}

/// The kernel on the mainloop `C`.
pub struct Conv<C>(PhantomData<C>);

impl<C: Config> Kernel for Conv<C> {
    type Params = Params;
    type Spec = Shape;
    const SPEC: Shape = C::SHAPE;
    const TIER: Tier = C::TIER;
    const THREADS: u32 = C::SHAPE.thread_count();
    const RESIDENT_BLOCKS: u32 = resident_blocks(&C::SHAPE);
    const PDL: bool = true;

    unsafe fn run(p: Arguments<'_, Params>) {
        let loader = GatherLoader::<C>::new(&p);
        thread::launch_dependents_and_wait();
        let acc = C::mainloop(&loader);
        epilogue::store::<C>(&acc, &p, &tile::<C>(&p));
    }
}

/// The block's tile. The shuffle makes the compiler work it out anew at each call, which frees registers in between.
///
/// # Safety
///
/// Collective over the warp.
unsafe fn tile<C: Config>(p: &Params) -> Tile {
    p.schedule.tile(warp::shuffle(thread::block_idx_x(), 0), C::SHAPE.tile, &p.destination.pixels, true)
}
