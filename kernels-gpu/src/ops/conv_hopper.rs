//! Convolution on Hopper, as an implicit matrix product: pixels × (taps, input channels) × output channels.
//!
//! A data gradient at stride 1 is the same product over the output's gradient, with another [`Panel`].
//!
//! # Roles
//!
//! Blocks are persistent. One warp, the producer, copies operands into a [ring](crate::pipeline::ring) with TMA, and
//! two or three warpgroups, the consumers, multiply them with `wgmma` and drain the sums. Either they share
//! each tile, one below another, or they [take turns](Turns) at whole tiles, so that one drains while another
//! multiplies.
//!
//! # Strips and steps
//!
//! A *strip* is 64 channels of the input under a tile's pixels, at one tap. A *step* multiplies it by the filter's
//! panel for that tap, and is one stage of the ring.
//!
//! At stride 1, the next tap along the width sees the same pixels, moved up by the dilation. So a strip can be a few
//! rows longer and serve all of those taps, which divides the input's traffic by the filter's width. For that, each
//! line of the product is longer than the output's by the padding, which it shares with the next line.
//!
//! A filter that fits stays in shared memory for all of a block's tiles.
//!
//! # Barriers
//!
//! A stage is full when its copies have landed, and empty when every warp that reads it has arrived. Strips have slots
//! of their own, enough that a stage's being empty frees the slot that it loads.

mod consumer;
mod panel;
mod params;
mod producer;

use core::marker::PhantomData;
use core::mem::offset_of;

pub use self::panel::{Backward, Forward, Panel};
pub use self::params::{Buffers, Params, Reduction, Schedule, Window};
use crate::instr::entry::Arguments;
use crate::instr::shared::Shared;
use crate::instr::wgmma::{WARPGROUP, Width};
use crate::instr::{mbarrier, thread, warp};
use crate::kernel::{Kernel, Tier};
pub use crate::pipeline::consumers::{GROUP_WARPS, ROW_BYTES};
use crate::pipeline::{consumers::Turns, ring::Ring};
use crate::tile::element::{DType, Half};

/// The channels in a strip and in a panel.
pub const CHANNELS: u32 = 64;
/// The channels that one `wgmma` takes.
pub const SLICE_CHANNELS: u32 = 16;

/// What the planner knows of a [`Hopper`] kernel.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// The type of all operands.
    pub dtype: DType,
    /// The output channels in a tile.
    pub columns: u32,
    /// The pixels that one consumer sums.
    pub consumer_rows: u32,
    /// The warpgroups that multiply.
    pub consumers: u32,
    /// [`Panel::COPY_COLUMNS`], which is 0 for the forward pass.
    pub copy_columns: u32,
}

/// The kernel whose `CONSUMERS` warpgroups each sum `BLOCKS` × 64 pixels by `W` channels.
#[derive(Debug)]
pub struct Hopper<T, W, const BLOCKS: usize, const CONSUMERS: u32, P = Forward>(PhantomData<(T, W, P)>);

impl<T: Half, W: Width, const BLOCKS: usize, const CONSUMERS: u32, P: Panel> Kernel
    for Hopper<T, W, BLOCKS, CONSUMERS, P>
{
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = {
        assert!(matches!(CONSUMERS, 2 | 3), "registers are divided for two or three consumers");
        Spec {
            dtype: T::DTYPE,
            columns: W::COLUMNS,
            consumer_rows: consumer::rows(BLOCKS),
            consumers: CONSUMERS,
            copy_columns: P::COPY_COLUMNS,
        }
    };
    const TIER: Tier = Tier::Sm90a;
    const THREADS: u32 = (CONSUMERS + 1) * WARPGROUP;

    #[inline(always)]
    unsafe fn run(p: Arguments<'_, Params>) {
        let (input, filter) = (p.tensor_map(offset_of!(Params, input)), p.tensor_map(offset_of!(Params, filter)));
        let warp = warp::warp_id();
        let is_producers_warp = warp == CONSUMERS * GROUP_WARPS;

        if is_producers_warp && warp::elect_one() {
            input.prefetch();
            filter.prefetch();
            let readers = Turns::<CONSUMERS>::readers(p.schedule.take_turns != 0);
            Ring::init(Shared::base() + p.buffers.barriers, p.buffers.stages.get(), 1, readers);
            mbarrier::fence_init();
        }
        warp::sync_warp();
        thread::sync_threads();
        thread::launch_dependents();
        thread::wait_for_predecessor();

        if warp >= CONSUMERS * GROUP_WARPS {
            if CONSUMERS == 2 {
                thread::shrink_registers::<24>()
            } else {
                thread::shrink_registers::<32>()
            }
            if is_producers_warp {
                producer::run::<W, P>(&p, input, filter);
            }
        } else {
            if CONSUMERS == 2 {
                thread::grow_registers::<240>()
            } else {
                thread::grow_registers::<160>()
            }
            consumer::run::<T, W, P, BLOCKS, CONSUMERS>(&p, warp);
        }
    }
}
