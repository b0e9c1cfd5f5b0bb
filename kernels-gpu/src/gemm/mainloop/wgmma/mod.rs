//! The warp-specialized mainloop on `wgmma` and TMA, generic over a [`Loader`] (`sm_90a`).
//!
//! # Roles
//!
//! Blocks are persistent. The producer warpgroup copies k-tiles into a [pipeline], with TMA where it can. Two or three
//! consumer warpgroups [multiply](consumer) them and run the epilogue, either cooperatively or [ping-pong](ping_pong).
//!
//! # Shared memory
//!
//! A k-tile is 128 bytes of K. Its A tile and B tile lie in swizzled rows of 128 bytes, which run along K if the operand
//! is K-major. An MN-major tile is cut into boxes of 128 bytes along M or N. `wgmma` reads 16-bit operands either way.
//! An MN-major TF32 A goes [through registers](fragments), and an MN-major TF32 B is [transposed](prepare) first.
//!
//! One A tile may serve several k-tiles, each some rows further down, so A and B have [separate slots](SharedLayout).
//!
//! # Barriers
//!
//! A stage is full when its copies have landed, and empty when every warp that reads it has arrived. A has enough slots
//! that an empty stage frees the slot that it loads. Where k-tiles are [prepared](prepare), a stage is full only when that is
//! done.

pub mod consumer;
pub mod fp8;
pub mod fragments;
mod layout;
pub mod operands;
pub mod ping_pong;
pub mod pipeline;
pub mod prepare;
pub mod repair;
pub mod tf32x3;

pub use self::layout::{Cursor, SharedLayout};
use self::pipeline::Pipeline;
use self::prepare::prepare_k_tiles;
use crate::instr::wgmma::{WARPGROUP, Width};
use crate::instr::{hint::opaque, mbarrier, shared::Shared, thread, tma::TensorMapRef, warp};
use crate::tile::math::{Arithmetic, Math};

/// The warps in a warpgroup.
pub const WARPGROUP_WARPS: u32 = WARPGROUP / warp::LANES;
/// The rows of one `wgmma`: a row block.
pub const WGMMA_ROWS: u32 = 64;
/// The bytes in a row of shared memory, which is the span of the swizzle and the length of a k-tile.
pub const ROW_BYTES: u32 = 128;
/// The bytes of K that one `wgmma` takes.
pub const K_BLOCK_BYTES: u32 = 32;
/// The k-blocks in a k-tile.
pub const K_BLOCKS: u32 = ROW_BYTES / K_BLOCK_BYTES;

/// The producer warps that split B tiles for 3xTF32.
pub const SPLITTING_WARPS: u32 = 3;

/// Where a byte lies under the swizzle, given its offset from a multiple of 1024.
pub fn swizzled(offset: u32) -> u32 {
    offset ^ (offset / ROW_BYTES % 8 * 16)
}

/// The elements in a row of shared memory: the length of a k-tile, and the width of an MN-major box.
pub const fn row_elements<M: Math>() -> u32 {
    ROW_BYTES / size_of::<M::Element>() as u32
}

/// The registers of each consumer's threads, once the producer has given up those that it does not need.
const fn consumer_registers<M: Math, W: Width>(consumers: u32) -> u32 {
    match (consumers, M::ARITHMETIC, W::COLUMNS) {
        (2, ..) => 232,
        // These consumers can spare some, and with only 32 the producer spills while it transposes so many columns.
        (_, Arithmetic::Tf32, 128) | (_, Arithmetic::Tf32x3, 96) => 152,
        _ => 160,
    }
}

/// Whether each product is three.
pub const fn is_tf32x3<M: Math>() -> bool {
    matches!(M::ARITHMETIC, Arithmetic::Tf32x3)
}

/// An operation's side of the producer: what is copied for each k-tile of a block's tiles.
pub trait Loader {
    /// The tensor maps of A and B, unless threads gather them.
    fn maps(&self) -> [Option<TensorMapRef>; 2];

    /// How many warps issue copies. They leave the producer those that prepare k-tiles.
    fn warps(&self) -> u32 {
        1
    }

    /// The k-tiles of all of this block's tiles.
    fn k_tiles(&self) -> u32;

    /// Loads them in order, from the `cursor` on. Each warp arrives once at each stage's [landing](Cursor::landing) barrier.
    ///
    /// # Safety
    ///
    /// Collective over the loading warps, once the pipeline is ready. The caller is number `warp` of so many `warps`.
    unsafe fn load(&self, cursor: Cursor, warp: u32, warps: u32);
}

/// Sets up the pipeline, and gives each warp its role. The `CONSUMERS` warpgroups come first, and `consume` with their
/// warps' indices. B tiles have `W` columns.
///
/// # Safety
///
/// Collective over a block of `CONSUMERS + 1` warpgroups, which has the shared memory of `layout`. Consumers release
/// exactly the k-tiles that the loader loads. Both [wait for the kernel before](thread::wait_for_predecessor) ahead of
/// their first access to global memory, which lets them work out their first tile while it ends.
pub unsafe fn run<M: Math, W: Width, const CONSUMERS: u32>(
    layout: &SharedLayout,
    loader: &impl Loader,
    consume: impl FnOnce(u32),
) {
    const { assert!(matches!(CONSUMERS, 2 | 3), "registers are divided for two or three consumers") };
    let (warp, first_producer) = (warp::warp_id(), CONSUMERS * WARPGROUP_WARPS);
    let preparing_warps = if is_tf32x3::<M>() { SPLITTING_WARPS } else { layout.preparing_warps };
    let available = WARPGROUP_WARPS - preparing_warps;
    let loading_warps = loader.warps();

    if warp::elect_one() {
        for operand in 0..2 {
            if let Some(map) = loader.maps()[operand].filter(|_| warp == first_producer + operand as u32) {
                map.prefetch();
            }
        }
        // The warps share out the stages, as one takes a while for each barrier.
        let (readers, mut stage) = (if layout.is_ping_pong != 0 { WARPGROUP_WARPS } else { first_producer }, warp);
        while stage < layout.stages.count() {
            Pipeline::init(Shared::base() + layout.landing_barriers, stage, loading_warps, readers);
            if preparing_warps > 0 {
                Pipeline::init(Shared::base() + layout.barriers, stage, preparing_warps, readers);
            }
            stage = opaque(stage + first_producer + WARPGROUP_WARPS);
        }
        mbarrier::fence_init();
    }
    warp::sync_warp();
    thread::sync_threads();
    thread::launch_dependents();

    // A new index leaves the last one's register free.
    let warp = warp::warp_id();
    let registers = const { consumer_registers::<M, W>(CONSUMERS) };
    if warp < first_producer {
        match registers {
            232 => thread::grow_registers::<232>(),
            160 => thread::grow_registers::<160>(),
            _ => thread::grow_registers::<152>(),
        }
        return consume(warp);
    }
    match registers {
        232 => thread::shrink_registers::<40>(),
        160 => thread::shrink_registers::<32>(),
        _ => thread::shrink_registers::<56>(),
    }
    let (warp, cursor) = (warp - first_producer, layout.cursor(0, 0));
    if warp < loading_warps {
        loader.load(cursor, warp, loading_warps);
    } else if warp >= available && preparing_warps > 0 {
        let warps = [warp - available, preparing_warps];
        if CONSUMERS == 2 {
            prepare_k_tiles::<M, W, 4>(layout, cursor, loader.k_tiles(), warps);
        } else {
            prepare_k_tiles::<M, W, 2>(layout, cursor, loader.k_tiles(), warps);
        }
    }
}
