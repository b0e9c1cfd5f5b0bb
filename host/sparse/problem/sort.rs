//! Prefix sums and stable sorts on the device.

use warpweft_kernels::ops::sparse::analysis::rows::{FindStarts, Permute};
use warpweft_kernels::ops::sparse::analysis::scan::{self, Scan};
use warpweft_kernels::ops::sparse::analysis::sort::{self, DIGIT_BITS, SortPass};

use super::analysis::Analysis;
use super::tables::Table;
use crate::prelude::*;

/// Each block of a scan adds up the totals of those before it, so they must be few.
const MOST_SCAN_BLOCKS: u64 = 1024;

/// Keys in order.
pub(super) struct Sorted {
    pub keys: Table,
    /// The index that each had before.
    pub order: Table,
}

impl Analysis {
    /// Replaces each of so many `lists`, which fill one of its own tables, with its exclusive prefix sums. A list's last
    /// element is no term, and gets the total. Sums saturate.
    pub(super) fn scan(&mut self, table: &Table, lists: u32) -> Result<()> {
        let elements = table.count::<u32>() / u64::from(lists);
        let span = elements.div_ceil(MOST_SCAN_BLOCKS).next_multiple_of(scan::TILE.into());
        let blocks = elements.div_ceil(span) as u32;
        let totals = self.table("totals of blocks", if blocks > 1 { (lists * blocks).into() } else { 0 })?.address();
        let grid = Grid { shared_bytes: scan::SHARED_BYTES, ..Grid::of(lists * blocks) };
        let (lists, len) = (table.address(), elements - 1);
        let launches = if blocks > 1 { [1, 0].as_slice() } else { &[0] };
        launches.iter().try_for_each(|&only_totals| {
            // SAFETY: the grid covers the lists, and has a total for each block.
            unsafe { self.launch(grid, &Scan { lists, totals, len, span, blocks: Divisor::new(blocks), only_totals }) }
        })
    }

    /// Sorts the first `len` of some `keys`, none of which is over `most`. Equal ones keep their order.
    pub(super) fn sort(&mut self, keys: &Table, len: u32, most: u32) -> Result<Sorted> {
        let (len, all_bits) = (u64::from(len), most.max(1).ilog2() + 1);
        let passes = all_bits.div_ceil(DIGIT_BITS);
        let (bits, blocks) = (all_bits.div_ceil(passes), len.div_ceil(sort::TILE.into()));
        let counts = self.table("counts of digits", (blocks << bits) + 1)?;
        let pair = |_| Ok(Sorted { keys: self.table("sorted keys", len)?, order: self.table("positions", len)? });
        let mut pairs = (0..passes.min(2)).map(pair).collect::<Result<Vec<_>>>()?;

        let grid = Grid { shared_bytes: sort::SHARED_BYTES, ..Grid::of(blocks as u32) };
        let (mut from, null) = ([self.read(keys), Global::new(0)], [Global::new(0); 2]);
        for pass in 0..passes {
            pairs.reverse();
            let to = [pairs[0].keys.address(), pairs[0].order.address()];
            let params = SortPass { from, to, counts: counts.address(), len, shift: pass * bits, digits: 1 << bits };
            // SAFETY: each array has `len` elements, and there is a count for each digit and block.
            unsafe { self.launch(grid, &SortPass { to: null, ..params }) }?;
            self.scan(&counts, 1)?;
            // SAFETY: as above, and the counts are now the places of the keys.
            unsafe { self.launch(grid, &params) }?;
            from = to;
        }
        Ok(pairs.swap_remove(0))
    }

    /// Where each number up to a `bound` starts among the first `len` of some sorted `keys`.
    pub(super) fn starts(&mut self, keys: &Table, len: u32, bound: u32) -> Result<Table> {
        let (keys, starts) = (self.read(keys), self.table("starts", u64::from(bound) + 1)?);
        // SAFETY: both tables are as long as the step is told.
        unsafe { self.run(&FindStarts { keys, starts: starts.address(), len, bound }) }.map(|()| starts)
    }

    /// The elements of `values` at the indices in `order`.
    ///
    /// # Safety
    ///
    /// Each of them is an index of a value.
    pub(super) unsafe fn permute(&mut self, values: &Table, order: &Table) -> Result<Table> {
        let (from, len, order) = (self.read(values), order.count::<u32>(), self.read(order));
        let to = self.table(values.name, len)?;
        // SAFETY: the caller's contract.
        unsafe { self.run(&Permute { from, order, to: to.address(), len }) }.map(|()| to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::on_both_back_ends;

    on_both_back_ends!(scans_are_exclusive_and_saturate, sorts_are_stable);

    fn scans_are_exclusive_and_saturate(device: &Device) {
        let (mut analysis, mut random) = (Analysis::new(&device.stream().unwrap()), fastrand::Rng::with_seed(0));
        // One block, several, more than a block has threads, and more than one tile for each.
        for (lists, len, most) in [(1, 0, 9), (3, 2047, 9), (3, 2048, 9), (2, 9000, 1 << 20), (1, 2_200_000, 1000)] {
            let terms: Vec<_> = (0..lists * (len + 1)).map(|_| random.u32(..most)).collect();
            let table = analysis.table("terms", terms.len() as u64).unwrap();
            let (stream, bytes) = (analysis.stream(), bytemuck::cast_slice(&terms));
            // SAFETY: the table is that long.
            unsafe { stream.backend().upload(table.buffer.address(), bytes, stream.as_raw()) }.unwrap();
            analysis.scan(&table, lists as u32).unwrap();
            let prefix = |sum: &mut u32, term: &u32| Some(std::mem::replace(sum, sum.saturating_add(*term)));
            let expected: Vec<_> = terms.chunks(len + 1).flat_map(|list| list.iter().scan(0, prefix)).collect();
            assert!(analysis.download::<u32>(&table, terms.len()).unwrap() == expected, "{lists} lists of {len}");
        }
    }

    fn sorts_are_stable(device: &Device) {
        let (mut analysis, mut random) = (Analysis::new(&device.stream().unwrap()), fastrand::Rng::with_seed(0));
        for (len, most) in [(0, 5), (1, 0), (33, 1), (2048, 255), (2049, 256), (20_000, 70_000), (5000, u32::MAX)] {
            let keys: Vec<_> = (0..len).map(|_| random.u32(..=most)).collect();
            let table = analysis.upload("keys", &keys).unwrap();
            let sorted = analysis.sort(&table, len, most).unwrap();
            let mut expected: Vec<_> = keys.into_iter().zip(0..).collect();
            expected.sort_unstable();
            let [keys, order] = [sorted.keys, sorted.order].map(|it| analysis.download(&it, len as usize).unwrap());
            assert!(keys.into_iter().zip(order).eq::<Vec<(u32, u32)>>(expected), "{len} keys up to {most}");
        }
    }
}
