//! From a warp's sums to the result.
//!
//! Each warp turns its sums around in its own *tray* of shared memory, as many rows at a time as it has lanes, so that
//! lanes store in the order of memory. An *item* is what one store moves: an element, or a cell where channels allow.
//! Only a plain result whose cells hold a lane's columns needs no tray.
//!
//! A row has *room* for so many phases along each axis and so many channels, and a column *needs* so many. The four
//! counts share a word, each under a guard bit, so that one subtraction tells whether their sum is in the result.

use bytemuck::{Pod, Zeroable};

use super::columns::Columns;
use super::patch::tabulate;
use super::sums::Sums;
use super::tiles::Tiles;
use super::{CELL_BYTES, FRAGMENT_COLUMNS, Shape};
use crate::instr::warp::{self, LANES};
use crate::instr::{hint::opaque, shared::Shared};
use crate::pipeline::epilogue::{Epilogue, Place, store_run};
use crate::tile::divisor::{Divisor, digits};
use crate::tile::{element::Packed, product::Product};

const PHASE_BITS: u32 = 6;
const CHANNEL_SHIFT: u32 = 3 * PHASE_BITS;
const GUARDS: u32 = 1 << 31 | 1 << (3 * PHASE_BITS - 1) | 1 << (2 * PHASE_BITS - 1) | 1 << (PHASE_BITS - 1);
/// The most phases along an axis.
pub const MAX_PHASES: u32 = (1 << (PHASE_BITS - 1)) - 1;
/// The most channels of the result in a bundle. A column that needs one more is dropped.
pub const MAX_CHANNELS: u32 = (1 << (31 - CHANNEL_SHIFT)) - 2;
/// The elements that a lane stores together.
pub const ELEMENT_BATCH: usize = 4;
/// The size of a row's or a column's entry in its table.
pub const ENTRY_BYTES: u32 = size_of::<Entry>() as u32;
/// The bytes from one column of a tray of columns to the next. It spreads a fragment over all banks.
const COLUMN_PITCH: u32 = (LANES + 4) * 4;

/// The size of a tray for sums of so many columns.
pub const fn tray_bytes(columns: u32) -> u32 {
    LANES * row_pitch(columns)
}

/// The bytes from one row of a tray of rows to the next.
const fn row_pitch(columns: u32) -> u32 {
    (columns + 4) * 4
}

/// A result, and the way to it. Arrays go along the width, height, depth and images.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Drain {
    /// The operands and factors.
    pub epilogue: Epilogue,
    /// The elements from one image to the next.
    pub image_step: u64,
    /// The elements from one pixel to the next.
    pub steps: [u32; 3],
    /// The elements from one channel to the next. The sums of a tile's bundle span less than 2 GiB.
    pub channel_step: u32,
    /// The result's sizes.
    pub sizes: [u32; 4],
    /// The phases.
    pub phases: [u32; 3],
    /// The result's channels.
    pub channels: u32,
    /// Those of a bundle.
    pub bundle_channels: u32,
    /// Nonzero if items are cells: each is then aligned, and in one phase.
    pub has_cells: u32,
    /// The items of a row that neighbouring lanes store.
    pub neighbours: Divisor,
    /// Nonzero if a tray holds rows, and otherwise columns. It must if items are cells. A lane's elements are then taken
    /// down a column, and otherwise along a row.
    pub by_rows: u32,
    /// Fills the size up to the alignment.
    pub unused: u32,
    /// Nonzero if the epilogue changes nothing.
    pub plain: u32,
    /// Nonzero if it is plain, and there are neither phases nor neighbours.
    pub has_planes: u32,
    /// The starts of the tables in shared memory, which have an entry for each row of all jobs, and each column.
    pub tables: [u32; 2],
    /// The start of the warps' trays.
    pub trays: u32,
}

/// A warp's share of a tile.
#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    /// Its first position in the tile.
    pub row: u32,
    pub bundle: u32,
    /// Its first column in the slab.
    pub column: u32,
}

/// A row's or a column's part of a sum's place.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    /// In elements.
    offset: u32,
    /// A column's need, or a row's room for phases under its guard bits.
    counts: u32,
}

/// A tray that is full.
struct Tray {
    sums: Shared,
    /// The entries of its first row and column.
    entries: [Shared; 2],
    columns: u32,
    /// The place that their offsets start from.
    first: Place,
    /// The channels of its bundle.
    channels: u32,
}

impl Drain {
    /// Fills the table of rows, for the tile at this `corner`.
    ///
    /// # Safety
    ///
    /// As [`tabulate`].
    pub(super) unsafe fn tabulate_rows(&self, tiles: &Tiles, corner: [u32; 4], rows: u32) {
        tabulate(Shared::base() + self.tables[0], rows, |position| {
            let at = digits(&tiles.extents, position);
            let mut entry = Entry { offset: at[3].wrapping_mul(self.image_step as u32), counts: 0 };
            for i in 0..3 {
                let room = self.sizes[i].saturating_sub((corner[i] + at[i]) * self.phases[i]).min(self.phases[i]);
                entry.offset = entry.offset.wrapping_add(at[i] * self.phases[i] * self.steps[i]);
                entry.counts |= room << (i as u32 * PHASE_BITS);
            }
            let exists = (position < tiles.positions) & (corner[3] + at[3] < self.sizes[3]);
            Entry { counts: GUARDS | if exists { entry.counts } else { 0 }, ..entry }
        });
    }

    /// Fills the table of columns, with so many from the `first` on.
    ///
    /// # Safety
    ///
    /// As [`tabulate`].
    pub(super) unsafe fn tabulate_columns(&self, columns: &Columns, first: u32, count: u32) {
        tabulate(Shared::base() + self.tables[1], count, |index| {
            let column = columns.get(first + index);
            let channels = if column.exists { column.channel } else { MAX_CHANNELS } + 1;
            let mut entry = Entry { offset: column.channel * self.channel_step, counts: channels << CHANNEL_SHIFT };
            for i in 0..3 {
                entry.offset += column.remainders[i] * self.steps[i];
                entry.counts |= (column.remainders[i] + 1) << (i as u32 * PHASE_BITS);
            }
            entry
        });
    }

    /// Finishes and stores a job's sums, given the corner of its tile.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and the tables have landed. No other warp has the job.
    pub(super) unsafe fn store<P: Product, const DOWN: usize, const ACROSS: usize>(
        &self,
        sums: &Sums<P, DOWN, ACROSS>,
        corner: [u32; 4],
        job: Job,
        warp: u32,
    ) {
        let (lane, columns) = (warp::lane_id(), ACROSS as u32 * FRAGMENT_COLUMNS);
        let channel = job.bundle * self.bundle_channels;
        let mut offset = u64::from(corner[3]) * self.image_step + u64::from(channel) * u64::from(self.channel_step);
        for i in 0..3 {
            offset += u64::from(corner[i] * self.phases[i]) * u64::from(self.steps[i]);
        }
        let entry = |table: usize, index: u32| Shared::base() + self.tables[table] + index * ENTRY_BYTES;
        let mut tray = Tray {
            sums: Shared::base() + self.trays + warp * tray_bytes(columns),
            entries: [entry(0, job.row), entry(1, job.column)],
            columns,
            first: Place { offset, channel: channel.into() },
            channels: self.bundle_channels.min(self.channels - channel),
        };
        if Shape::of::<P>(DOWN, ACROSS).has_runs() && self.has_cells != 0 && self.plain != 0 {
            return match ACROSS {
                1 => self.store_runs::<P, DOWN, ACROSS, 2>(sums, &tray),
                2 => self.store_runs::<P, DOWN, ACROSS, 4>(sums, &tray),
                _ => self.store_runs::<P, DOWN, ACROSS, 8>(sums, &tray),
            };
        }
        // The count is hidden, so that the loop stays rolled.
        for round in 0..opaque(DOWN as u32 / 2) {
            warp::sync_warp();
            // Registers can only be named by constants, so every round has its own stores.
            for constant in 0..DOWN / 2 {
                if round == constant as u32 {
                    self.fill_tray(sums, 2 * constant, tray.sums, lane);
                }
            }
            warp::sync_warp();
            match (self.has_cells != 0, size_of::<P::Element>()) {
                (true, 2) => self.empty::<P::Element, 8, 8>(&tray),
                (true, _) => self.empty::<P::Element, 4, 4>(&tray),
                _ if self.has_planes != 0 => self.empty_planes::<P::Element>(&tray),
                _ => self.empty::<P::Element, 1, ELEMENT_BATCH>(&tray),
            }
            tray.entries[0] = tray.entries[0] + LANES * ENTRY_BYTES;
        }
    }

    /// Stores each of a lane's rows as one run of `V` columns. The tray only says where.
    ///
    /// # Safety
    ///
    /// The result is plain and has cells, and the shape has runs of that length.
    unsafe fn store_runs<P: Product, const DOWN: usize, const ACROSS: usize, const V: usize>(
        &self,
        sums: &Sums<P, DOWN, ACROSS>,
        tray: &Tray,
    ) {
        let lane = warp::lane_id();
        let column: Entry = (tray.entries[1] + lane % 4 * V as u32 * ENTRY_BYTES).load();
        let output = self.epilogue.output.cast::<P::Element>().offset(tray.first.offset + u64::from(column.offset));
        let shortfall = column.counts.wrapping_sub(tray.channels << CHANNEL_SHIFT);
        for eighth in 0..2 * DOWN {
            let (row, mut run) =
                ((tray.entries[0] + (lane / 4 + 8 * eighth as u32) * ENTRY_BYTES).load::<Entry>(), [0.0; V]);
            for i in 0..V {
                run[i] = sums.get(eighth / 2, i / 2, eighth % 2 * 2 + i % 2);
            }
            let to = output.stepped(row.offset as i32, size_of::<P::Element>() as i32);
            store_run::<P::Element, V>(to, row.counts.wrapping_sub(shortfall) & GUARDS == GUARDS, &run);
        }
    }

    /// Puts two rows of fragments, from `first` on, into the tray.
    ///
    /// # Safety
    ///
    /// No lane is reading the tray.
    unsafe fn fill_tray<P: Product, const DOWN: usize, const ACROSS: usize>(
        &self,
        sums: &Sums<P, DOWN, ACROSS>,
        first: usize,
        tray: Shared,
        lane: u32,
    ) {
        let each_pair = |store: &dyn Fn(u32, u32, [f32; 2])| {
            for eighth in 0..4 {
                for j in 0..ACROSS {
                    let sum = |e| sums.get(first + eighth / 2, j, eighth % 2 * 2 + e);
                    store(8 * eighth as u32, j as u32 * FRAGMENT_COLUMNS, [sum(0), sum(1)]);
                }
            }
        };
        if self.by_rows != 0 {
            let pitch = row_pitch(ACROSS as u32 * FRAGMENT_COLUMNS);
            let has_runs = Shape::of::<P>(DOWN, ACROSS).has_runs();
            let own = tray + lane / 4 * pitch + lane % 4 * if has_runs { ACROSS as u32 * 8 } else { 8 };
            each_pair(&|row, column, pair| {
                (own + row * pitch + if has_runs { column } else { column * 4 }).store(pair)
            });
        } else {
            let own = tray + lane / 4 * 4 + lane % 4 * 2 * COLUMN_PITCH;
            each_pair(&|row, column, pair| {
                (own + row * 4 + column * COLUMN_PITCH).store(pair[0]);
                (own + row * 4 + (column + 1) * COLUMN_PITCH).store(pair[1]);
            });
        }
    }

    /// Stores each lane's row, whose columns are evenly spaced channels.
    ///
    /// # Safety
    ///
    /// The operands hold `T`, and the result has planes.
    unsafe fn empty_planes<T: Packed>(&self, tray: &Tray) {
        const ONE_PHASE: u32 = 1 | 1 << PHASE_BITS | 1 << (2 * PHASE_BITS);
        let lane = warp::lane_id();
        let row: Entry = (tray.entries[0] + lane * ENTRY_BYTES).load();
        let skip = (tray.entries[1].load::<Entry>().counts >> CHANNEL_SHIFT) - 1;
        let columns = if row.counts == GUARDS | ONE_PHASE { tray.channels.saturating_sub(skip) } else { 0 };
        let to = self.epilogue.output.cast::<T>().offset(tray.first.offset);
        let to =
            to.stepped(row.offset.wrapping_add(skip.wrapping_mul(self.channel_step)) as i32, size_of::<T>() as i32);
        for first in (0..tray.columns).step_by(FRAGMENT_COLUMNS as usize) {
            let mut sums = [0.0; FRAGMENT_COLUMNS as usize];
            for i in 0..FRAGMENT_COLUMNS {
                sums[i as usize] = (tray.sums + lane * 4 + (first + i) * COLUMN_PITCH).load();
            }
            for i in 0..FRAGMENT_COLUMNS {
                let to = to.stepped((first + i) as i32, (self.channel_step * size_of::<T>() as u32) as i32);
                to.store_if(first + i < columns, T::narrow_natively(sums[i as usize]));
            }
        }
    }

    /// Stores a tray's items of `V` sums, `N` sums at a time.
    ///
    /// # Safety
    ///
    /// The operands hold `T`, and the items are of that size.
    unsafe fn empty<T: Packed, const V: usize, const N: usize>(&self, tray: &Tray) {
        let (first_row, item) = self.neighbours.div_rem(warp::lane_id());
        let hops = [self.neighbours.div_rem(LANES).0, self.neighbours.get() * V as u32];
        let by_rows = V > 1 || self.by_rows != 0;
        let (batch, pitches) =
            if by_rows { ([hops[0], 0], [row_pitch(tray.columns), 4]) } else { ([0, hops[1]], [4, COLUMN_PITCH]) };
        let mut row = if first_row < hops[0] { first_row } else { LANES };
        while row < LANES {
            let mut column = item * V as u32;
            loop {
                self.store_batch::<T, V, N>(tray, [row, column], batch, pitches);
                column += hops[1] + (N / V - 1) as u32 * batch[1];
                // Neighbouring lanes take all cells of a row.
                if V > 1 || column >= tray.columns {
                    break;
                }
            }
            row += hops[0] + (N / V - 1) as u32 * batch[0];
        }
    }

    /// Stores the items from the `first` row and column on, at these `steps`, as far as the tray goes.
    ///
    /// # Safety
    ///
    /// As [`Self::empty`]. The first lies in the tray, whose rows and columns have these `pitches`.
    unsafe fn store_batch<T: Packed, const V: usize, const N: usize>(
        &self,
        tray: &Tray,
        first: [u32; 2],
        steps: [u32; 2],
        pitches: [u32; 2],
    ) {
        let (mut sums, mut offsets, mut channels, mut is_kept) = ([0.0; N], [0; N], [0; N], [false; N]);
        for i in 0..N / V {
            let own = [first[0] + i as u32 * steps[0], first[1] + i as u32 * steps[1]];
            let exists = i == 0 || (own[0] < LANES) & (own[1] < tray.columns);
            let own = [if exists { own[0] } else { 0 }, if exists { own[1] } else { 0 }];
            let entry = |axis: usize| (tray.entries[axis] + own[axis] * ENTRY_BYTES).load::<Entry>();
            let (row, column, at) = (entry(0), entry(1), tray.sums + own[0] * pitches[0] + own[1] * pitches[1]);
            is_kept[i] = exists & (((row.counts | tray.channels << CHANNEL_SHIFT) - column.counts) & GUARDS == GUARDS);
            (offsets[i], channels[i]) = (row.offset.wrapping_add(column.offset), (column.counts >> CHANNEL_SHIFT) - 1);
            if V == 1 {
                sums[i] = at.load();
            }
            for quad in 0..V / 4 {
                sums[4 * quad..][..4].copy_from_slice(&(at + quad as u32 * CELL_BYTES).load::<[f32; 4]>());
            }
        }
        let Place { offset, channel } = tray.first;
        if self.plain != 0 {
            let output = self.epilogue.output.cast::<T>().offset(offset);
            for i in 0..N / V {
                store_run::<T, V>(output.stepped(offsets[i] as i32, size_of::<T>() as i32), is_kept[i], &sums[i * V..]);
            }
        } else {
            self.epilogue.finish_runs::<T, V, N>(sums, |i| {
                is_kept[i].then_some(Place {
                    offset: offset + u64::from(offsets[i]),
                    channel: channel + u64::from(channels[i]),
                })
            });
        }
    }
}
