//! The reduction of partials that are [fragments](Partials).
//!
//! A thread reduces one [`Item`]. Where there are few items and many splits, the warps of a block share the splits of
//! the same items.

use super::{Layout, Spec, THREADS};
use crate::gemm::epilogue::destination::{Column, Destination};
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS, PADDED_COLUMNS, Partials, item::Item, reduce::Splits};
use crate::prelude::*;

/// The warps of a block.
pub const WARPS: u32 = THREADS / LANES;
/// The fragments of an item, unless warps share its splits. Then it has one.
pub const ITEM_FRAGMENTS: u32 = PADDED_COLUMNS / FRAGMENT_COLUMNS;

/// The argument of [`ReduceFragments`]. The grid has `item_warps` threads for each item, of which there are under 2³¹.
///
/// Items go by group, columns, the fragments' rows and, innermost, lanes. But a channels-first filter has its taps
/// closest in memory, though they are a box of channels apart in the GEMM. There, neighbouring quads of lanes take
/// neighbouring taps, so that a warp stores whole sectors.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result.
    pub destination: Destination,
    /// Each split's accumulators. All splits together have fewer than 2³² fragments, which is 2 TiB.
    pub partials: Partials,
    /// The number of splits.
    pub splits: u32,
    /// The number of items.
    pub items: u32,
    /// The warps that share an item's splits: a power of two up to [`WARPS`].
    pub item_warps: Divisor,
    /// The taps that neighbouring quads take, or 1.
    pub taps: Divisor,
    /// The fragments down one box of channels, or 1.
    pub box_fragments: Divisor,
    /// The fragments down all rows, divided by `taps` and `box_fragments`.
    pub boxes: Divisor,
    /// The items across one group.
    pub group_items: Divisor,
    /// Fills the size up to the alignment.
    pub unused: u32,
}

/// The kernel for a result of `T`, from Ampere on or else `FOR_TURING`.
pub struct ReduceFragments<T, const FOR_TURING: bool = false>(PhantomData<T>);

impl<T: Packed, const FOR_TURING: bool> Kernel for ReduceFragments<T, FOR_TURING> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = (Layout::Fragments, T::DTYPE);
    const TIER: Tier = if FOR_TURING { Tier::Sm75 } else { Tier::Sm80 };
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 3;

    unsafe fn run(p: Arguments<'_, Params>) {
        thread::launch_dependents();
        let (warp, first) = p.item_warps.div_rem(thread::block_idx_x() * WARPS + thread::thread_idx_x() / LANES);
        let splits = Splits { first, stride: p.item_warps.get(), end: p.splits };
        let columns = if splits.stride == 1 { PADDED_COLUMNS } else { FRAGMENT_COLUMNS };
        let (item, partials) = locate(&p, warp * LANES + warp::lane_id(), columns, first == 0);
        thread::wait_for_predecessor();
        // Either way a thread has eight 16-byte loads in flight.
        if splits.stride == 1 {
            let sum = || Some(sum::<{ 4 * ITEM_FRAGMENTS as usize }, 2>(&p, partials, Splits { first: 0, ..splits }));
            item.finish::<T, _>(&p.destination, Self::TIER, sum);
        } else {
            let sum = || splits.sum_across_threads(sum::<4, 8>(&p, partials, splits), LANES);
            item.finish::<T, _>(&p.destination, Self::TIER, sum);
        }
    }
}

/// Item number `index`, in items of so many `columns`, and its accumulators in the first fragment of split 0. Past the
/// end, it reads the last item and stores nothing.
fn locate(p: &Params, index: u32, columns: u32, stores: bool) -> (Item, Global<[f32; 4]>) {
    let (stores, index) = (stores & (index < p.items), index.min(p.items - 1));
    let (rest, tap) = p.taps.div_rem(index / 4);
    let lane = rest % 8 * 4 + index % 4;
    let (rest, in_box) = p.box_fragments.div_rem(rest / 8);
    let (rest, box_index) = p.boxes.div_rem(rest);
    let (group, in_group) = p.group_items.div_rem(rest);
    let row = ((box_index * p.taps.get() + tap) * p.box_fragments.get() + in_box) * FRAGMENT_ROWS;
    let column = Column { group, index: in_group * columns };
    (Item::new(&p.destination, row, column, lane, stores), p.partials.address(0, row, column, lane))
}

/// Adds up the `N` accumulators of an item over `splits`. Those of split 0 start at `first`.
///
/// # Safety
///
/// The launch before has ended and wrote every kept accumulator of each split.
unsafe fn sum<const N: usize, const BATCH: usize>(p: &Params, first: Global<[f32; 4]>, splits: Splits) -> [f32; N] {
    splits.sum_fragments::<N, BATCH>(|split, fragment| {
        let split = first.offset(u64::from(split * p.partials.split_fragments) * u64::from(LANES));
        split.offset((fragment * LANES).into()).load()
    })
}
