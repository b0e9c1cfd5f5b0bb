//! How work on a pattern's rows is balanced.
//!
//! Planning cuts long rows into *segments*, and sorts all segments by length, so that a warp's threads finish together
//! and no row holds the others up. The segments of a row that was cut are its *pieces*. Each leaves a partial result in
//! a *slot*, and a later launch merges a row's slots in order, so results are deterministic.

use crate::prelude::*;

/// Part or all of a row's terms.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    /// The row of the output.
    pub row: u32,
    /// Its first term: an entry or, in a launch that merges partials, a slot.
    pub start: u32,
    /// The term after its last.
    pub end: u32,
    /// The slot of its partials, or [`Self::WHOLE`].
    pub slot: u32,
}

impl Segment {
    /// The slot of a segment that is a whole row.
    pub const WHOLE: u32 = u32::MAX;
    /// What fills a table that was sized before its segments were counted. Kernels skip it.
    pub const PADDING: Self = Self { row: u32::MAX, start: 0, end: 0, slot: 0 };
}

/// A launch in which a subwarp of neighbouring threads takes each *item*: one segment in one head.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Subwarps {
    /// The segments.
    pub segments: Global<Segment>,
    /// The heads in which neighbouring subwarps take one segment. It divides the number of heads.
    pub heads_together: Divisor,
    /// The blocks that cover the items of one such group of heads. The grid has so many for each group.
    pub group_blocks: Divisor,
    /// The items of a group. With the spare subwarps of its last block, they are fewer than 2³¹.
    pub group_items: u32,
    /// The binary logarithm of a subwarp's lanes. Only a kernel that does not shuffle may have more than a warp.
    pub lane_bits: u32,
    /// The number of heads.
    pub heads: u32,
    /// Unused.
    pub padding: u32,
}

/// A thread's part in an item.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    /// It is empty unless the item exists.
    pub segment: Segment,
    /// The head, or batch.
    pub head: u32,
    /// The thread's index in its subwarp.
    pub lane: u32,
    /// The threads in a subwarp.
    pub lanes: u32,
    /// False for padding and past the last item, where threads only take part in their warp's shuffles.
    pub exists: bool,
}

impl Subwarps {
    /// This thread's item, once the kernel before has ended.
    ///
    /// # Safety
    ///
    /// The segments are in memory, and every thread of a grid with blocks of `threads` calls this.
    pub unsafe fn item(&self, threads: u32) -> Item {
        let (group, block) = self.group_blocks.div_rem(thread::block_idx_x());
        let thread = u64::from(block) * u64::from(threads) + u64::from(thread::thread_idx_x());
        let (index, lanes) = ((thread >> self.lane_bits) as u32, 1 << self.lane_bits);
        let (segment, head_in_group) = self.heads_together.div_rem(index);
        let head = group * self.heads_together.get() + head_in_group;
        let (exists, mut words) = (index < self.group_items, [0; 4]);
        thread::launch_dependents_and_wait();
        self.segments.offset(segment.into()).load_words_if(exists.into(), 1, &mut words);
        let [row, start, end, slot] = words;
        let exists = exists & (row != Segment::PADDING.row);
        let segment = Segment { row: if exists { row } else { 0 }, start, end, slot };
        Item { segment, head, lane: thread as u32 & (lanes - 1), lanes, exists }
    }

    /// The index of a head's element in an array of rows, or of slots, × heads.
    pub fn index(&self, row: u32, head: u32) -> u64 {
        u64::from(row) * u64::from(self.heads) + u64::from(head)
    }
}

impl Item {
    /// Combines each of the `values` over the subwarp. Every lane gets the same bits, if `combine` is commutative.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    pub unsafe fn all_reduce<R: Real, const N: usize>(
        &self,
        mut values: [R; N],
        combine: impl Fn(R, R) -> R,
    ) -> [R; N] {
        let mut bit = 1;
        while bit < self.lanes {
            for i in 0..N {
                values[i] = combine(values[i], values[i].shuffle_xor(bit));
            }
            bit *= 2;
        }
        values
    }

    /// Shares the segment's terms out among the lanes, and visits this lane's in batches.
    pub fn each_batch<const N: usize>(&self, mut visit: impl FnMut(Terms<N>)) {
        // A pattern's indices leave room to run this far past the last.
        const { assert!(N as u32 * LANES < 256) };
        let (mut first, stride) = (self.segment.start + self.lane, self.lanes);
        while first < self.segment.end {
            visit(Terms { first, stride, count: (self.segment.end - first + stride - 1) >> stride.trailing_zeros() });
            first += N as u32 * stride;
        }
    }
}

/// `N` terms of a segment, whose loads are in flight together.
#[derive(Clone, Copy, Debug)]
pub struct Terms<const N: usize> {
    /// The index of the first.
    pub first: u32,
    /// From one index to the next.
    pub stride: u32,
    /// Only so many lie before the segment's end. It may exceed `N`.
    pub count: u32,
}

impl<const N: usize> Terms<N> {
    /// The neighbouring terms from `first` on, which is not past the `end`.
    pub fn until(first: u32, end: u32) -> Self {
        Self { first, stride: 1, count: end - first }
    }

    /// Whether term number `i` lies before the segment's end.
    pub fn has(&self, i: usize) -> bool {
        (i as u32) < self.count
    }

    /// The index of term number `i`.
    pub fn index(&self, i: usize) -> u32 {
        self.first + i as u32 * self.stride
    }

    /// Each one's element of a table, or 0 past the segment's end.
    ///
    /// # Safety
    ///
    /// The table has an element for each of the segment's terms.
    pub unsafe fn look_up(&self, table: Global<u32>) -> [u32; N] {
        let first = table.offset(self.first.into());
        array::from_fn(|i| first.offset(u64::from(i as u32 * self.stride)).load_if(self.has(i)))
    }

    /// The entries' positions among the values, which are their indices if the table is null.
    ///
    /// # Safety
    ///
    /// As [`Self::look_up`], unless the table is null.
    pub unsafe fn positions(&self, table: Global<u32>) -> [u32; N] {
        if table.is_null() { array::from_fn(|i| self.index(i)) } else { self.look_up(table) }
    }
}
