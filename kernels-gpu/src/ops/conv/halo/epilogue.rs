//! From a warp's accumulators to the result.
//!
//! A plain result whose vectors hold a lane's columns is stored from the registers. Any other is `staged`. The block
//! prefetches a tile's residual into L2 before it multiplies, and keeps the bias in shared memory.
//!
//! An accumulator's address is the sum of its row's and its column's entries in two tables. The GEMM kernels'
//! [store](crate::gemm::epilogue::store) does not fit here. It takes rows to be consecutive pixels and columns to be
//! channels, in multiples of 16, whereas a tile here is a box, a column also has a phase, and a warp may have 8 or 24.
//! And it divides to place each row, which after so short a K would take longer than the MMAs. Both finish with
//! [`Epilogue::apply`].

mod staged;

pub use self::staged::{GENERAL_BATCH, GeneralPattern, StorePattern, staging_bytes};
use super::columns::Column;
use super::tiles::Tiles;
use super::{FRAGMENT_COLUMNS, Shape, THREADS, fill_table};
use crate::gemm::epilogue::fusion::{Epilogue, store_vector_if};
use crate::gemm::mainloop::mma::accumulators::Accumulators;
use crate::prelude::*;

/// The most phases along an axis.
pub const MAX_PHASES: u32 = Entry::PHASE_GUARD - 1;
/// The size of an entry in the tables of rows and columns.
pub const ENTRY_BYTES: u32 = size_of::<Entry>() as u32;
/// The bytes before the table of rows that hold the tile's offset in the result.
pub const TILE_OFFSET_BYTES: u32 = 8;

/// The result, and how it is stored. Arrays go along the width, height, depth and images.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Output {
    /// The operands and factors.
    pub epilogue: Epilogue,
    /// The elements from one image to the next.
    pub image_stride: u64,
    /// The elements from one pixel to the next.
    pub strides: [u32; 3],
    /// The elements from one channel to the next. A block's tile spans less than 2 GiB.
    pub channel_stride: u32,
    /// The result's sizes.
    pub sizes: [u32; 4],
    /// The phases.
    pub phases: [u32; 3],
    /// The result's channels.
    pub channels: u32,
    /// The channels of a merged group.
    pub merged_channels: u32,
    /// The columns of a channel tile, in whole warp tiles.
    pub columns: u32,
    /// Nonzero if the run is plain, and its result has the operands' type. A wider one needs the general pattern.
    pub is_plain: u32,
    /// Which lane stores what.
    pub pattern: StorePattern,
    /// The pattern as run-time values, for when the kernel has no code of its own for it.
    pub general: GeneralPattern,
    /// Nonzero if staging buffers are row-major, as they must be for vectors and for a column per lane.
    pub is_row_major: u32,
    /// Which elements of the residual are prefetched.
    pub prefetch: Prefetch,
    /// The offset in shared memory of the table of rows, which covers a tile's warp tiles.
    pub row_table: u32,
    /// The offset of the table of columns, which covers the channel tile.
    pub column_table: u32,
    /// The offset of the table with each column's bias, as f32.
    pub bias_table: u32,
    /// The offset of the warps' staging buffers.
    pub staging: u32,
}

/// A grid of a tile's rows and columns, with about one point in each sector of memory. Arrays go along the axis that is
/// contiguous in memory, and then along the other.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Prefetch {
    /// The offset of each axis's table in shared memory.
    pub tables: [u32; 2],
    /// The bytes from one point's entry to the next.
    pub pitches: [u32; 2],
    /// The points along the contiguous axis.
    pub width: Divisor,
    /// The points in all.
    pub count: u32,
}

/// A row's or a column's part of an accumulator's address and of its bounds check. Their sum is the accumulator's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    /// The elements from the tile's first.
    offset: u32,
    /// A field for each axis, in which a column has its phase, and a row has [`Self::PHASE_GUARD`] less its phases that
    /// lie in the result. So a sum reaches the guard bit if it is out of bounds along that axis.
    bounds: u32,
}

impl Entry {
    const PHASE_BITS: u32 = 6;
    const PHASE_GUARD: u32 = 1 << (Self::PHASE_BITS - 1);
    const PHASE_GUARDS: u32 = Self::PHASE_GUARD * (1 | 1 << Self::PHASE_BITS | 1 << (2 * Self::PHASE_BITS));
    /// Added by a column that only pads a warp tile, and by a lane that has nothing to store. Both may add it.
    const PADDING: u32 = 1 << (3 * Self::PHASE_BITS);
    const GUARDS: u32 = Self::PHASE_GUARDS | Self::PADDING | Self::PADDING << 1;
    /// From this bit up, a column counts its merged group's channels from its own on, as far as a fragment's columns.
    const CHANNELS_SHIFT: u32 = 28;

    fn plus(self, other: Self) -> Self {
        Self { offset: self.offset.wrapping_add(other.offset), bounds: self.bounds + other.bounds }
    }

    fn is_in_bounds(self) -> bool {
        self.bounds & Self::GUARDS == 0
    }

    /// The element's address, given that of the tile's `first`.
    fn address<T: Pod>(self, first: Global<T>) -> Global<T> {
        first.strided(self.offset as i32, size_of::<T>() as i32)
    }
}

/// Where a warp's accumulators go.
#[derive(Clone, Copy, Debug)]
struct WarpTile {
    /// The elements from the start of the result to the first of the block's tile.
    tile_offset: u64,
    /// The warp tile's first row and column in the tables.
    origin: [u32; 2],
}

impl Output {
    /// Writes this thread's share of the table of rows, for the tile at this `origin`.
    ///
    /// # Safety
    ///
    /// The table has so many `rows`, and no thread is reading it.
    pub(super) unsafe fn fill_row_table(&self, tiles: &Tiles, origin: [u32; 4], rows: u32) {
        fill_table(Shared::base() + self.row_table, rows, |position| {
            let at = digits(&tiles.extents, position);
            let (mut offset, mut inside) = (at[3].wrapping_mul(self.image_stride as u32), 0);
            for i in 0..3 {
                let phases = self.sizes[i].saturating_sub((origin[i] + at[i]) * self.phases[i]).min(self.phases[i]);
                offset = offset.wrapping_add(at[i] * self.phases[i] * self.strides[i]);
                inside |= phases << (i as u32 * Entry::PHASE_BITS);
            }
            let exists = (position < tiles.positions) & (origin[3] + at[3] < self.sizes[3]);
            Entry { offset, bounds: Entry::PHASE_GUARDS - if exists { inside } else { 0 } }
        });
    }

    /// Writes this thread's share of the table of columns, and leaves their channels in the table of biases. `locate`
    /// gives each entry's merged group, and its column.
    ///
    /// # Safety
    ///
    /// No thread is reading either table.
    pub(super) unsafe fn fill_column_table(&self, first_merged_group: u32, locate: impl Fn(u32) -> (u32, Column)) {
        fill_table(Shared::base() + self.column_table, self.columns, |index| {
            let (merged_group, column) = locate(index);
            let end = ((merged_group + 1) * self.merged_channels).min(self.channels);
            let channel = merged_group * self.merged_channels + column.channel;
            (Shared::base() + self.bias_table + index * 4).store(channel.min(self.channels - 1));
            let mut entry = Entry {
                offset: (channel - first_merged_group * self.merged_channels) * self.channel_stride,
                bounds: Entry::PADDING,
            };
            if column.exists & (channel < end) {
                entry.bounds = (end - channel).min(FRAGMENT_COLUMNS) << Entry::CHANNELS_SHIFT;
            }
            for i in 0..3 {
                entry.offset += column.phase[i] * self.strides[i];
                entry.bounds |= column.phase[i] << (i as u32 * Entry::PHASE_BITS);
            }
            entry
        });
    }

    /// Replaces each channel that this thread left in the table of biases with its bias, if there is one. An affine
    /// stage has a bias of its own, and so finds the channels there.
    ///
    /// # Safety
    ///
    /// The bias holds `T`. This is the thread's first call since [`Self::fill_column_table`].
    pub(super) unsafe fn load_bias<T: Packed>(&self) {
        let (table, bias) = (Shared::base() + self.bias_table, self.epilogue.bias.cast::<T>());
        fill_table(table, if bias.is_null() { 0 } else { self.columns }, |index| {
            bias.offset((table + index * 4).load::<u32>().into()).load().widen()
        });
    }

    /// Leaves the offset of the tile at this `origin` in shared memory, so that no warp tile need work it out again, and
    /// starts this thread's share of fetching the tile's residual into L2.
    ///
    /// # Safety
    ///
    /// Any residual holds `T`, or is wider. The tables of rows and columns are complete, and no warp is storing the tile before.
    pub(super) unsafe fn start_tile<T: Packed>(&self, origin: [u32; 4], first_merged_group: u32) {
        let (grid, mut index, has_residual) =
            (&self.prefetch, thread::thread_idx_x(), !self.epilogue.residual.is_null());
        if index > 0 && !has_residual {
            return;
        }
        let channel = u64::from(first_merged_group * self.merged_channels);
        let mut offset = u64::from(origin[3]) * self.image_stride + channel * u64::from(self.channel_stride);
        for i in 0..3 {
            offset += u64::from(origin[i] * self.phases[i]) * u64::from(self.strides[i]);
        }
        if index == 0 {
            self.tile_offset().store(offset);
        }
        let size = if self.epilogue.is_wider_than::<T>() { size_of::<f32>() } else { size_of::<T>() };
        let first = self.epilogue.residual.offset(offset * size as u64);
        let entry =
            |axis: usize, at: u32| (Shared::base() + grid.tables[axis] + at * grid.pitches[axis]).load::<Entry>();
        while has_residual && index < grid.count {
            let (outer, inner) = grid.width.div_rem(index);
            let point = entry(0, inner).plus(entry(1, outer));
            if point.is_in_bounds() {
                first.strided(point.offset as i32, size as i32).prefetch();
            }
            index += THREADS;
        }
    }

    /// Where the tile's offset is kept.
    fn tile_offset(&self) -> Shared {
        Shared::base() + (self.row_table - TILE_OFFSET_BYTES)
    }

    /// Applies the epilogue to the warp tile that starts at this row and column of the tables, and stores it.
    ///
    /// # Safety
    ///
    /// Collective over the warp, whose index is `warp`. The tables and the tile's offset are complete, and no other
    /// warp has the warp tile.
    pub(super) unsafe fn store<M: Math, const MF: usize, const NF: usize>(
        &self,
        accumulators: &Accumulators<M, MF, NF>,
        origin: [u32; 2],
        warp: u32,
    ) {
        let warp_tile = WarpTile { tile_offset: self.tile_offset().load(), origin };
        if Shape::of::<M>(MF, NF).has_lane_vectors() && self.pattern.is(StorePattern::VECTORS) && self.is_plain != 0 {
            return match NF {
                1 => self.store_directly::<M, MF, NF, 2>(accumulators, warp_tile),
                2 => self.store_directly::<M, MF, NF, 4>(accumulators, warp_tile),
                _ => self.store_directly::<M, MF, NF, 8>(accumulators, warp_tile),
            };
        }
        self.store_staged(accumulators, warp_tile, warp);
    }

    /// The addresses of the entries of a warp tile's `row` and `column`.
    fn entries(&self, WarpTile { origin, .. }: WarpTile, [row, column]: [u32; 2]) -> [Shared; 2] {
        let entry = |table: u32, index: u32| Shared::base() + table + index * ENTRY_BYTES;
        [entry(self.row_table, origin[0] + row), entry(self.column_table, origin[1] + column)]
    }

    /// Stores a lane's `V` accumulators of each of its rows as one vector.
    ///
    /// # Safety
    ///
    /// The run is plain and stores vectors, and `V` is `2 × NF`. The tables are complete, and no other warp has the warp
    /// tile.
    unsafe fn store_directly<M: Math, const MF: usize, const NF: usize, const V: usize>(
        &self,
        accumulators: &Accumulators<M, MF, NF>,
        warp_tile: WarpTile,
    ) {
        let lane = warp::lane_id();
        let [rows, column] = self.entries(warp_tile, [lane / 4, lane % 4 * V as u32]);
        let column: Entry = column.load();
        let first = self.epilogue.output.cast::<M::Element>().offset(warp_tile.tile_offset + u64::from(column.offset));
        for eighth in 0..2 * MF {
            let row = (rows + 8 * eighth as u32 * ENTRY_BYTES).load::<Entry>();
            let vector: [f32; V] =
                core::array::from_fn(|i| accumulators.get(eighth / 2, i / 2, eighth % 2 * 2 + i % 2));
            store_vector_if::<M::Element, V>(row.address(first), row.plus(column).is_in_bounds(), &vector);
        }
    }
}
