//! Exclusive prefix sums, in place and in two launches, so that no block waits for another. Sums saturate.

use core::any::TypeId;

use super::{THREADS, WARPS};
use crate::prelude::*;
use crate::tile::scan::{scan_block, sum};

const ITEMS_A_THREAD: usize = 8;
/// The elements that a block takes at a time.
pub const TILE: u32 = THREADS * ITEMS_A_THREAD as u32;
/// The shared memory of a block.
pub const SHARED_BYTES: u32 = 4 * WARPS;

/// The kernel, and its argument. The grid has [`Self::blocks`] for each list.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Scan {
    /// Lists of `len + 1` elements, one after another. The last of each is not read, and becomes its total.
    pub lists: Global<u32>,
    /// The sum of each block's span.
    pub totals: Global<u32>,
    /// The terms of a list.
    pub len: u64,
    /// The elements of a list that each block takes, which is a multiple of [`TILE`].
    pub span: u64,
    /// The blocks that cover a list.
    pub blocks: Divisor,
    /// Nonzero in the first launch, which only leaves the totals. One block for each list needs no such launch.
    pub only_totals: u32,
}

impl Kernel for Scan {
    type Params = Self;
    type Spec = TypeId;
    const SPEC: TypeId = TypeId::of::<Self>();
    const THREADS: u32 = THREADS;

    unsafe fn run(p: Arguments<'_, Self>) {
        let ((list, block), thread) = (p.blocks.div_rem(thread::block_idx_x()), thread::thread_idx_x());
        let (elements, totals) =
            (p.lists.offset(u64::from(list) * (p.len + 1)), p.totals.offset((list * p.blocks.get()).into()));
        let own = |tile: u64, i: usize| tile + u64::from(thread) * ITEMS_A_THREAD as u64 + i as u64;
        let load = |tile: u64| -> [u32; ITEMS_A_THREAD] {
            array::from_fn(|i| elements.offset(own(tile, i)).load_if(own(tile, i) < p.len))
        };
        let first = u64::from(block) * p.span;
        let tiles = (first..(first + p.span).min(p.len + 1)).step_by(TILE as usize);

        if p.only_totals != 0 {
            let [_, total] = scan_block::<{ WARPS as usize }>(sum(tiles.map(|tile| sum(load(tile)))));
            return totals.offset(block.into()).store_if(thread == 0, total);
        }
        let earlier = (thread..block).step_by(THREADS as usize).map(|other| totals.offset(other.into()).load());
        let mut carry = if block == 0 { 0 } else { scan_block::<{ WARPS as usize }>(sum(earlier))[1] };
        for tile in tiles {
            let terms = load(tile);
            let [before, total] = scan_block::<{ WARPS as usize }>(sum(terms));
            let mut prefix = carry.saturating_add(before);
            for i in 0..ITEMS_A_THREAD {
                elements.offset(own(tile, i)).store_if(own(tile, i) <= p.len, prefix);
                prefix = prefix.saturating_add(terms[i]);
            }
            carry = carry.saturating_add(total);
        }
    }
}
