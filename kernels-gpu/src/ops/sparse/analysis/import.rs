//! Validates a caller's sparse pattern, and lists its entries' rows and columns as 32-bit numbers.
//!
//! Whatever the indices hold, no access leaves its array, and an entry outside the matrix is listed as (0, 0).

use core::any::TypeId;

use super::THREADS;
use crate::prelude::*;

/// The entries that a thread lists. The lists are filled up with zeros to a multiple of it.
pub const ENTRIES_A_THREAD: usize = 4;

/// An array of 32- or 64-bit integers. Signed or not, a value with its top bit set is too large to be an index.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Indices {
    /// The first.
    pub data: Global<u8>,
    /// The size of one.
    pub bytes: u32,
    /// Nonzero if they are signed.
    pub signed: u32,
}

impl Indices {
    /// # Safety
    ///
    /// The array has such an element.
    unsafe fn get(&self, index: u32) -> u64 {
        if self.bytes == 8 {
            return self.data.cast::<u64>().offset(index.into()).load_constant();
        }
        let word = self.data.cast::<u32>().offset(index.into()).load_constant();
        if self.signed != 0 { word as i32 as u64 } else { word.into() }
    }
}

/// What the kernel finds. It starts as zeros, and a fault is kept as the complement of the least index that has it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Findings {
    /// An offset that is not 0 at the start, falls, or passes the indices' end.
    pub bad_offset: u32,
    /// A row or a column outside the matrix.
    pub bad_index: u32,
    /// The indices that are used.
    pub count: u32,
}

/// The argument of [`Import`]. A pattern is made of blocks, which are 1 × 1 unless it is block-sparse.
///
/// The grid has a thread for each offset, and for each [`ENTRIES_A_THREAD`] entries that `capacity` blocks would have.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// If `compressed`, the first block of each row of blocks and the end of the last. Otherwise each block's row.
    pub rows: Indices,
    /// Each block's column.
    pub columns: Indices,
    /// The list of rows.
    pub listed_rows: Global<[u32; ENTRIES_A_THREAD]>,
    /// The list of columns.
    pub listed_columns: Global<[u32; ENTRIES_A_THREAD]>,
    /// The verdict, or null if none is wanted. Then all `capacity` blocks are listed, whatever the last offset says.
    pub findings: Global<Findings>,
    /// The entries in a row of a block.
    pub block_width: WideDivisor,
    /// The rows of a block.
    pub block_height: WideDivisor,
    /// The rows and columns of blocks.
    pub shape: [u32; 2],
    /// The length of `columns`.
    pub capacity: u32,
    /// Nonzero if `rows` holds offsets.
    pub compressed: u32,
}

/// The kernel.
pub struct Import;

impl Kernel for Import {
    type Params = Params;
    type Spec = TypeId;
    const SPEC: TypeId = TypeId::of::<Params>();
    const THREADS: u32 = THREADS;

    unsafe fn run(p: Arguments<'_, Params>) {
        let index = thread::block_idx_x() * Self::THREADS + thread::thread_idx_x();
        let finding = |field: usize| p.findings.cast::<u8>().offset(field as u64).cast::<u32>();
        let (capacity, is_checked) = (u64::from(p.capacity), !p.findings.is_null());
        let count = if is_checked && p.compressed != 0 { p.rows.get(p.shape[0]).min(capacity) } else { capacity };
        if is_checked && index == 0 {
            finding(core::mem::offset_of!(Findings, count)).store(count as u32);
        }
        if is_checked && p.compressed != 0 && index <= p.shape[0] {
            let offset = p.rows.get(index);
            if if index == 0 { offset != 0 } else { offset < p.rows.get(index - 1) || offset > capacity } {
                finding(core::mem::offset_of!(Findings, bad_offset)).atomic_max(!index);
            }
        }

        let (first, entries) =
            (u64::from(index) * ENTRIES_A_THREAD as u64, count * p.block_height.get() * p.block_width.get());
        if first >= entries {
            return;
        }
        let (mut rows, mut columns) = ([0; ENTRIES_A_THREAD], [0; ENTRIES_A_THREAD]);
        let mut search = RowSearch { row: 0, end: 0 };
        for i in 0..ENTRIES_A_THREAD {
            if first + (i as u64) < entries {
                let (line, x) = p.block_width.div_rem(first + i as u64);
                let (block, y) = p.block_height.div_rem(line);
                let block = block as u32;
                let row = if p.compressed != 0 { search.row_of(&p, block).into() } else { p.rows.get(block) };
                let column = p.columns.get(block);
                if row < p.shape[0].into() && column < p.shape[1].into() {
                    rows[i] = (row * p.block_height.get() + y) as u32;
                    columns[i] = (column * p.block_width.get() + x) as u32;
                } else if is_checked {
                    finding(core::mem::offset_of!(Findings, bad_index)).atomic_max(!block);
                }
            }
        }
        p.listed_rows.offset(index.into()).store(rows);
        p.listed_columns.offset(index.into()).store(columns);
    }
}

/// The row that was found last, and the block after its last.
struct RowSearch {
    row: u32,
    end: u64,
}

impl RowSearch {
    /// The row that holds `block`, which is no earlier than the one asked for before.
    ///
    /// # Safety
    ///
    /// The pattern is compressed.
    unsafe fn row_of(&mut self, p: &Params, block: u32) -> u32 {
        if u64::from(block) >= self.end {
            let mut beyond = p.shape[0];
            while beyond - self.row > 1 {
                let middle = self.row + (beyond - self.row) / 2;
                if p.rows.get(middle) <= block.into() { self.row = middle } else { beyond = middle }
            }
            self.end = p.rows.get(beyond);
        }
        self.row
    }
}
