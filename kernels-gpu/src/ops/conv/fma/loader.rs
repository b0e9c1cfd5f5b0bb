//! The loader, which gathers single elements.
//!
//! In each k-tile a thread loads a few elements of each operand, all at one k. Their rows and columns stay the same, and
//! it keeps those offsets. The offsets of each k come from a double-buffered table in shared memory. Every thread works
//! out one entry of one half, while the block reads the other half.

use core::ops::Range;

use super::{Params, tile};
use crate::gemm::mainloop::fma::{AsyncLoader, Config, Loader, Shape};
use crate::gemm::scheduler::Tile;
use crate::instr::cp_async;
use crate::ops::conv::gather::{CheckedOffset, Im2col, dot};
use crate::prelude::*;

/// The most elements of an operand that a thread loads in a k-tile.
const MAX_LOADS: usize = 16;

/// The table's entry for one k.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    a: CheckedOffset,
    /// The offset in B, and whether this k is within the tile's split.
    b: [u32; 2],
}

/// Where in shared memory a row's offset lies: after the stages and the table.
const fn row_slot(shape: &Shape, row: u32) -> u32 {
    shape.pipeline_bytes()
        + 2 * shape.thread_count() * size_of::<Entry>() as u32
        + row * size_of::<CheckedOffset>() as u32
}

pub(super) const fn shared_bytes(shape: &Shape) -> u32 {
    row_slot(shape, shape.thread_count())
}

pub(super) struct GatherLoader<'a, C> {
    p: &'a Params,
    k_tiles: u32,
    /// The thread's k in a k-tile, for each operand.
    ks: [u32; 2],
    /// Where in a stage its first element of each operand goes.
    stage_offsets: [u32; 2],
    /// The offsets of its rows, and where the first lies in shared memory.
    rows: ([CheckedOffset; MAX_LOADS], Shared),
    /// Offsets in B. Columns beyond the group's repeat its last.
    columns: [u32; MAX_LOADS],
    config: PhantomData<C>,
}

impl<'a, C: Config> GatherLoader<'a, C> {
    const THREADS: u32 = C::SHAPE.thread_count();
    /// The threads that load at one k, and so the rows or columns from one of a thread's elements to the next. It is
    /// also the number of k-tiles that half of the table covers.
    const SPACING: u32 = Self::THREADS / C::SHAPE.k_tile;
    const LOADS: [usize; 2] =
        [(C::SHAPE.tile[0] / Self::SPACING) as usize, (C::SHAPE.tile[1] / Self::SPACING) as usize];
    /// Whether the rows' offsets are read anew in each k-tile. Two blocks of 256 threads have no registers for them,
    /// and no thread has for more than eight.
    const REREADS_ROWS: bool = Self::THREADS >= 256 || Self::LOADS[0] > 8;

    /// Also fills the first half of the table.
    ///
    /// # Safety
    ///
    /// Collective over the block, and nothing is accessing its shared memory.
    pub unsafe fn new(p: &'a Params) -> Self {
        let (thread, tile, k_tile) = (thread::thread_idx_x(), tile::<C>(p), C::SHAPE.k_tile);
        let (matrix, [start, end]) = matrix_and_k_range(p, &tile);
        let k_and_first = |operand: usize| match p.is_k_major[operand] {
            0 => (thread / Self::SPACING, thread % Self::SPACING),
            _ => (thread % k_tile, thread / k_tile),
        };
        let ((a_k, first_row), (b_k, first_column)) = (k_and_first(0), k_and_first(1));

        // Each row's offset is worked out once, and passed on through shared memory.
        let slot = |row: u32| Shared::base() + row_slot(&C::SHAPE, row);
        const { assert!(C::SHAPE.tile[0] <= Self::THREADS) };
        let row = tile.row_in_phase + thread;
        slot(thread).store(match p.is_wgrad {
            0 => matrix.row(&p.gather, row, p.gather.positions).0,
            _ => column(p, &matrix, row, matrix.columns).0,
        });
        Self::fill_table(p, 0);
        thread::sync_threads();
        let kept = if Self::REREADS_ROWS { 0 } else { Self::LOADS[0] };
        let rows = (Self::read_rows(slot(first_row), 0..kept), slot(first_row));

        let mut columns = [0; MAX_LOADS];
        let origin = p.b_strides.origin_of(tile.column.group, &matrix);
        for i in 0..Self::LOADS[1] {
            let column = tile.column.index + first_column + i as u32 * Self::SPACING;
            columns[i] = dot(origin, [column.min(p.destination.group_outputs - 1)], [p.b_strides.row]);
        }
        let stage_offsets = [C::SHAPE.offset(0, a_k, first_row), C::SHAPE.offset(1, b_k, first_column)];
        let k_tiles = (end - start).div_ceil(k_tile);
        Self { p, k_tiles, ks: [a_k, b_k], stage_offsets, rows, columns, config: PhantomData }
    }

    /// # Safety
    ///
    /// A barrier has followed the writing of the rows' offsets, and the thread's first lies at `first`.
    unsafe fn read_rows(first: Shared, wanted: Range<usize>) -> [CheckedOffset; MAX_LOADS] {
        let mut rows = [CheckedOffset::default(); MAX_LOADS];
        for i in wanted {
            rows[i] = (first + i as u32 * Self::SPACING * size_of::<CheckedOffset>() as u32).load();
        }
        rows
    }

    fn entry(k: u32) -> Shared {
        Shared::base() + C::SHAPE.pipeline_bytes() + k % (2 * Self::THREADS) * size_of::<Entry>() as u32
    }

    /// Fills the half of the table that starts `first` elements into the tile's split.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and nothing is reading that half.
    unsafe fn fill_table(p: &Params, first: u32) {
        let ((matrix, [start, end]), k) = (matrix_and_k_range(p, &tile::<C>(p)), first + thread::thread_idx_x());
        let (a, b) = if p.is_wgrad != 0 {
            let (row, position) = matrix.row(&p.gather, start + k, end);
            (row, p.b_strides.gradient_offset(0, position))
        } else {
            let (column, coordinates) = column(p, &matrix, start + k, end);
            (column, p.b_strides.filter_offset(0, coordinates))
        };
        Self::entry(k).store(Entry { a, b: [b, (start + k < end).into()] });
    }

    /// Calls `fetch` for one `part` of so many `parts` of the thread's elements of a k-tile: with each one's operand, its
    /// index, its address, and whether it exists.
    ///
    /// # Safety
    ///
    /// That k-tile is the last that was [prepared](AsyncLoader::prepare).
    unsafe fn for_each_element(
        &self,
        k_tile: u32,
        [part, parts]: [usize; 2],
        mut fetch: impl FnMut(usize, usize, Global<C::Element>, bool),
    ) {
        let p = self.p;
        let share = |operand: usize| Self::LOADS[operand] * part / parts..Self::LOADS[operand] * (part + 1) / parts;
        let entry = |operand: usize| Self::entry(k_tile * C::SHAPE.k_tile + self.ks[operand]);
        let (a, [b, b_exists]) = (entry(0).load(), (entry(1) + size_of::<CheckedOffset>() as u32).load::<[u32; 2]>());
        let element = |operand: Global<u8>, offset: u32| operand.cast::<C::Element>().offset(offset.into());
        let rows = if Self::REREADS_ROWS { Self::read_rows(self.rows.1, share(0)) } else { self.rows.0 };
        for i in share(0) {
            let (offset, exists) = p.gather.locate(rows[i], a);
            fetch(0, i, element(p.a, offset), exists);
        }
        for i in share(1) {
            fetch(1, i, element(p.b, self.columns[i].wrapping_add(b)), b_exists != 0);
        }
    }

    /// Where the thread's element `index` of an operand goes in a stage.
    fn place(&self, stage: Shared, operand: usize, index: usize) -> Shared {
        stage + self.stage_offsets[operand] + index as u32 * Self::SPACING * C::SHAPE.acc_bytes()
    }
}

impl<C: Config> Loader for GatherLoader<'_, C> {
    type Config = C;
    type Registers = [[C::Element; MAX_LOADS]; 2];

    fn k_tiles(&self) -> u32 {
        self.k_tiles
    }

    unsafe fn load(&self, k_tile: u32) -> Self::Registers {
        let mut loaded = Self::Registers::zeroed();
        self.prepare(k_tile);
        self.for_each_element(k_tile, [0, 1], |operand, i, from, exists| loaded[operand][i] = from.load_if(exists));
        loaded
    }

    unsafe fn store(&self, stage: Shared, loaded: &Self::Registers) {
        for operand in 0..2 {
            for i in 0..Self::LOADS[operand] {
                self.place(stage, operand, i).store(loaded[operand][i].widen());
            }
        }
    }
}

impl<C: Config> AsyncLoader for GatherLoader<'_, C> {
    unsafe fn prepare(&self, k_tile: u32) {
        // At the second k-tile of one half of the table, a barrier has followed the last read of the other half.
        let previous = k_tile.wrapping_sub(1);
        if previous.is_multiple_of(Self::SPACING) && previous + Self::SPACING <= self.k_tiles {
            Self::fill_table(self.p, previous * C::SHAPE.k_tile + Self::THREADS);
        }
    }

    unsafe fn copy(&self, stage: Shared, k_tile: u32, part: u32, parts: u32) {
        self.for_each_element(k_tile, [part as usize, parts as usize], |operand, i, from, exists| {
            let bytes = if exists { size_of::<f64>() as u32 } else { 0 };
            cp_async::copy(self.place(stage, operand, i), from.cast::<f64>(), bytes);
        });
    }
}

/// Column `index` of the matrix, which is zeros from `end` on, and its coordinates.
fn column(p: &Params, matrix: &Im2col, index: u32, end: u32) -> (CheckedOffset, [u32; 4]) {
    let coordinates = matrix.column_coordinates(&p.gather, index, p.taps_innermost != 0);
    (p.gather.column(coordinates, p.channel_stride, index < end), coordinates)
}

/// A tile's im2col matrix, and the start and the end of its split.
fn matrix_and_k_range(p: &Params, tile: &Tile) -> (Im2col, [u32; 2]) {
    let matrix = Im2col::new(&p.gather, tile.column.group, Some(tile.remainders));
    (matrix, p.schedule.split_range(tile, if p.is_wgrad != 0 { p.gather.positions } else { matrix.columns }))
}
