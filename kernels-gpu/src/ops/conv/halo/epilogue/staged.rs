//! The store through shared memory.
//!
//! Each warp transposes its accumulators in its own staging buffer, a subtile of 32 rows at a time, so that its lanes
//! access the result in the order of memory. A lane handles a *batch* of accesses at once.

use super::super::{FRAGMENT_COLUMNS, FRAGMENT_ROWS, Shape, VECTOR_BYTES};
use super::{ENTRY_BYTES, Entry, Output, WarpTile};
use crate::gemm::epilogue::fusion::{Place, store_vector_if};
use crate::gemm::mainloop::mma::accumulators::Accumulators;
use crate::prelude::*;

/// The elements in a batch of the general pattern.
pub const GENERAL_BATCH: usize = 4;
/// The elements in a batch of every other pattern.
const BATCH: usize = FRAGMENT_COLUMNS as usize;
/// The most batches in a subtile, outside the general pattern.
const MAX_BATCHES: usize = 4;
const SUBTILE_ROWS: u32 = LANES;
/// The bytes from one column of a column-major staging buffer to the next. It spreads a fragment over all banks.
const COLUMN_PITCH: u32 = (SUBTILE_ROWS + 4) * 4;

/// The size of a warp's staging buffer, for a warp tile of so many columns.
pub const fn staging_bytes(columns: u32) -> u32 {
    SUBTILE_ROWS * row_pitch(columns)
}

/// The bytes from one row of a row-major staging buffer to the next.
const fn row_pitch(columns: u32) -> u32 {
    (columns + 4) * 4
}

/// Which lane accesses what of a subtile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct StorePattern(u32);

impl StorePattern {
    /// Elements, as a [`GeneralPattern`] says.
    pub const GENERAL: Self = Self(0);
    /// Neighbouring lanes take a row's vectors. Each is aligned, and lies in one phase.
    pub const VECTORS: Self = Self(1);
    /// Each lane takes the elements of a row. There are no phases.
    pub const ROW_PER_LANE: Self = Self(2);
    /// Neighbouring lanes take a row's elements. A run that is not plain takes the general pattern instead.
    pub const COLUMN_PER_LANE: Self = Self(4);

    /// Tests the pattern's bit. Comparisons would compile to a jump table, which is slower.
    pub(super) fn is(self, pattern: Self) -> bool {
        self.0 & pattern.0 != 0
    }
}

/// A pattern of single elements that is known only at run time.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct GeneralPattern {
    /// The columns that the warp accesses at once, one in each of so many neighbouring lanes.
    pub columns: Divisor,
    /// The rows that the warp accesses at once: a power of two.
    pub rows: u32,
    /// The batches of a subtile. They fill its rows exactly if it is row-major, and otherwise its columns.
    pub batches: u32,
}

/// A lane's form of a [`StorePattern`], with batches of `N` elements in accesses of `V`.
///
/// Outside the general pattern, all but `first` is known at compile time.
#[derive(Clone, Copy)]
struct Pattern<const V: usize, const N: usize> {
    /// The lane's row and column in the warp's first access. An idle lane's column is past the last.
    first: [u32; 2],
    /// The rows and columns that the warp accesses at once.
    extents: [u32; 2],
    /// The staging buffer's order. A batch goes down a column of a row-major one, and along a row of the other.
    is_row_major: bool,
    /// Whether a batch is neighbouring channels of a pixel, so that the first element's entry locates them all.
    is_one_pixel: bool,
    /// The batches of a subtile.
    batches: u32,
    /// The columns of the warp tile.
    columns: u32,
}

/// Where a lane's batch lies.
#[derive(Clone, Copy)]
struct Batch {
    /// The first access's row and column in the warp tile.
    first: [u32; 2],
    /// Each access's place in the result.
    entries: [Entry; BATCH],
}

/// The subtile in a warp's staging buffer.
#[derive(Clone, Copy)]
struct Subtile<'a> {
    output: &'a Output,
    warp_tile: WarpTile,
    staging: Shared,
    /// The subtile's first row in the warp tile.
    first_row: u32,
}

impl Output {
    /// Applies the epilogue to a warp tile, and stores it through the warp's staging buffer.
    ///
    /// # Safety
    ///
    /// Collective over the warp, whose index is `warp`. The tables are complete, and no other warp has the warp tile.
    pub(super) unsafe fn store_staged<M: Math, const MF: usize, const NF: usize>(
        &self,
        accumulators: &Accumulators<M, MF, NF>,
        warp_tile: WarpTile,
        warp: u32,
    ) {
        let Shape { rows, columns, .. } = Shape::of::<M>(MF, NF);
        let staging = Shared::base() + self.staging + warp * staging_bytes(columns);
        // Derived from the warp's index, or ptxas would hold every pattern's addresses in registers all the time.
        let (lane, subtiles) = (opaque(thread::thread_idx_x() - warp * LANES) % LANES, rows / SUBTILE_ROWS);
        // The count is hidden, so that the loop stays rolled.
        for index in 0..if subtiles > 1 { opaque(subtiles) } else { 1 } {
            warp::sync_warp();
            // Registers can only be named by constants, so every subtile has its own stores.
            for constant in 0..subtiles {
                if index % subtiles == constant {
                    self.stage(accumulators, (constant * SUBTILE_ROWS / FRAGMENT_ROWS) as usize, staging);
                }
            }
            warp::sync_warp();
            let subtile = Subtile { output: self, warp_tile, staging, first_row: index * SUBTILE_ROWS };
            // Plain runs part first, as ptxas tests the epilogue's terms in the last code that all its patterns share.
            match self.is_plain {
                0 => self.store_subtile::<M::Element, false>(subtile, lane, columns),
                _ => self.store_subtile::<M::Element, true>(subtile, lane, columns),
            }
        }
    }

    /// Stores a `lane`'s part of a subtile of so many `columns`, in the run's pattern.
    ///
    /// # Safety
    ///
    /// `IS_PLAIN` says whether the run is. The tables are complete, and the warp has staged the subtile.
    unsafe fn store_subtile<T: Packed, const IS_PLAIN: bool>(&self, subtile: Subtile, lane: u32, columns: u32) {
        if self.pattern.is(StorePattern::VECTORS) {
            match size_of::<T>() {
                2 => Pattern::<8, BATCH>::by_rows(lane, columns).store::<T, IS_PLAIN>(subtile),
                _ => Pattern::<4, BATCH>::by_rows(lane, columns).store::<T, IS_PLAIN>(subtile),
            }
        } else if self.pattern.is(StorePattern::ROW_PER_LANE) {
            Pattern::row_per_lane(lane, columns).store::<T, IS_PLAIN>(subtile);
        } else if IS_PLAIN && self.pattern.is(StorePattern::COLUMN_PER_LANE) {
            Pattern::<1, BATCH>::by_rows(lane, columns).store_plain::<T>(subtile);
        } else {
            Pattern::general(self, lane, columns).store::<T, IS_PLAIN>(subtile);
        }
    }

    /// Writes the subtile that starts at fragment row `first` into the `staging` buffer.
    ///
    /// # Safety
    ///
    /// No lane is reading the buffer.
    unsafe fn stage<M: Math, const MF: usize, const NF: usize>(
        &self,
        accumulators: &Accumulators<M, MF, NF>,
        first: usize,
        staging: Shared,
    ) {
        let (lane, shape) = (warp::lane_id(), Shape::of::<M>(MF, NF));
        let each_pair = |store: &dyn Fn(u32, u32, [f32; 2])| {
            for eighth in 0..4 {
                for j in 0..NF {
                    let value = |e| accumulators.get(first + eighth / 2, j, eighth % 2 * 2 + e);
                    store(8 * eighth as u32, j as u32, [value(0), value(1)]);
                }
            }
        };
        if self.is_row_major != 0 {
            // The columns from one lane's pair to the next lane's, and from one fragment's to the next fragment's.
            let (by_lane, by_fragment) =
                if shape.has_lane_vectors() { (shape.columns / 4, 2) } else { (2, FRAGMENT_COLUMNS) };
            let pitch = row_pitch(shape.columns);
            let own = staging + lane / 4 * pitch + lane % 4 * by_lane * 4;
            each_pair(&|row, j, pair| (own + row * pitch + j * by_fragment * 4).store(pair));
        } else {
            let own = staging + lane / 4 * 4 + lane % 4 * 2 * COLUMN_PITCH;
            each_pair(&|row, j, pair| {
                let at = own + row * 4 + j * FRAGMENT_COLUMNS * COLUMN_PITCH;
                at.store(pair[0]);
                (at + COLUMN_PITCH).store(pair[1]);
            });
        }
    }
}

impl Pattern<1, BATCH> {
    fn row_per_lane(lane: u32, columns: u32) -> Self {
        let (first, batches) = ([lane, 0], columns / BATCH as u32);
        Self { first, extents: [LANES, 1], is_row_major: false, is_one_pixel: true, batches, columns }
    }
}

impl Pattern<1, GENERAL_BATCH> {
    fn general(Output { general, is_row_major, .. }: &Output, lane: u32, columns: u32) -> Self {
        let (row, column) = general.columns.div_rem(lane);
        let first = if row < general.rows { [row, column] } else { [0, columns] };
        let (extents, is_row_major) = ([general.rows, general.columns.get()], *is_row_major != 0);
        Self { first, extents, is_row_major, is_one_pixel: false, batches: general.batches, columns }
    }
}

impl<const V: usize, const N: usize> Pattern<V, N> {
    const ACCESSES: usize = N / V;
    const IS_GENERAL: bool = N == GENERAL_BATCH;

    /// The pattern in which neighbouring lanes take all of a row.
    fn by_rows(lane: u32, columns: u32) -> Self {
        let width = columns.next_power_of_two();
        let lanes = width / V as u32;
        let (first, extents) = ([lane / lanes, lane % lanes * V as u32], [LANES / lanes, width]);
        Self { first, extents, is_row_major: true, is_one_pixel: false, batches: width / N as u32, columns }
    }

    /// The rows and columns from one access of a batch to the next.
    fn access_stride(&self) -> [u32; 2] {
        if self.is_row_major { [self.extents[0], 0] } else { [0, self.extents[1]] }
    }

    /// Locates the lane's part of the batch that starts at the `cursor`, and moves that on to the warp's next batch.
    ///
    /// # Safety
    ///
    /// The cursor lies in the warp tile, and the tables are complete.
    unsafe fn next_batch(&self, subtile: Subtile, cursor: &mut [u32; 2]) -> Batch {
        // Said outright for a constant pattern, as LLVM does not see that its cursor never leaves column 0.
        cursor[1] = if self.is_row_major && !Self::IS_GENERAL { 0 } else { cursor[1] };
        let (stride, column) = (self.access_stride(), cursor[1] + self.first[1]);
        let is_idle = !self.is_one_pixel && column >= self.columns;
        let first = [cursor[0] + self.first[0], if is_idle { 0 } else { column }];
        let [row, column] = subtile.output.entries(subtile.warp_tile, first);
        let (fixed, moving) = if self.is_row_major { (column, row) } else { (row, column) };
        let (mut fixed, mut entries) = (fixed.load::<Entry>(), [Entry::zeroed(); BATCH]);
        fixed.bounds |= if is_idle { Entry::PADDING } else { 0 };
        for i in 0..if self.is_one_pixel { 1 } else { Self::ACCESSES } {
            entries[i] = fixed.plus((moving + i as u32 * (stride[0] + stride[1]) * ENTRY_BYTES).load());
        }

        let extent = |axis: usize| self.extents[axis] + (Self::ACCESSES as u32 - 1) * stride[axis];
        let column = cursor[1] + extent(1);
        *cursor = if column < self.columns { [cursor[0], column] } else { [cursor[0] + extent(0), 0] };
        Batch { first, entries }
    }

    /// The address of a batch's access `i` in a `tensor` with the result's strides, and whether it is in bounds.
    fn access<T: Pod>(&self, subtile: Subtile, batch: &Batch, i: usize, tensor: Global<u8>) -> (Global<T>, bool) {
        let first = tensor.cast::<T>().offset(subtile.warp_tile.tile_offset);
        if !self.is_one_pixel {
            return (batch.entries[i].address(first), batch.entries[i].is_in_bounds());
        }
        let (entry, stride) = (batch.entries[0], subtile.output.channel_stride * size_of::<T>() as u32);
        let channels = if entry.is_in_bounds() { entry.bounds >> Entry::CHANNELS_SHIFT } else { 0 };
        (entry.address(first).strided(i as i32, stride as i32), (i as u32) < opaque(channels))
    }

    /// Reads a batch's accumulators.
    ///
    /// # Safety
    ///
    /// The batch lies in the subtile, which the warp has staged.
    unsafe fn accumulators(&self, subtile: Subtile, batch: &Batch) -> [f32; N] {
        let pitches = if self.is_row_major { [row_pitch(self.columns), 4] } else { [4, COLUMN_PITCH] };
        let bytes = |[row, column]: [u32; 2]| row * pitches[0] + column * pitches[1];
        let first = subtile.staging + bytes([batch.first[0] % SUBTILE_ROWS, batch.first[1]]);
        load_strided::<V, N>(first, bytes(self.access_stride()))
    }

    /// Reads a batch's bias.
    ///
    /// # Safety
    ///
    /// The table of biases is complete.
    unsafe fn bias(&self, subtile: Subtile, batch: &Batch) -> [f32; N] {
        let first = Self::in_bias_table(subtile, batch);
        if self.is_one_pixel {
            load_strided::<N, N>(first, 0)
        } else {
            load_strided::<V, N>(first, self.access_stride()[1] * 4)
        }
    }

    /// The entry of a batch's first column in the table of biases.
    fn in_bias_table(subtile: Subtile, batch: &Batch) -> Shared {
        Shared::base() + subtile.output.bias_table + (subtile.warp_tile.origin[1] + batch.first[1]) * 4
    }

    /// A place with the image and the channel of a batch's element `i`.
    ///
    /// # Safety
    ///
    /// The table of biases is complete, and holds channels.
    unsafe fn place(&self, subtile: Subtile, batch: &Batch, i: u32) -> Place {
        let (access, in_access) = if self.is_one_pixel { (0, i) } else { (i / V as u32, i % V as u32) };
        let mut offset = batch.entries[0].offset;
        for other in 1..if self.is_one_pixel { 1 } else { Self::ACCESSES } {
            offset = if access == other as u32 { batch.entries[other].offset } else { offset };
        }
        let channel: u32 =
            (Self::in_bias_table(subtile, batch) + (access * self.access_stride()[1] + in_access) * 4).load();
        Place { offset: subtile.warp_tile.tile_offset + u64::from(offset), channel: channel.into() }
    }

    /// Reads a batch of a `tensor` with the result's strides, into words as its elements would lie in memory.
    ///
    /// # Safety
    ///
    /// The tensor holds `T`, and no other thread has the batch.
    unsafe fn load_batch<T: Packed>(&self, subtile: Subtile, batch: &Batch, tensor: Global<u8>) -> [u32; BATCH] {
        let mut words = [0; BATCH];
        for i in 0..Self::ACCESSES {
            let ((from, is_in_bounds), mut loaded) = (self.access::<T>(subtile, batch, i, tensor), [0; 4]);
            from.load_words_if(is_in_bounds.into(), V, &mut loaded);
            let byte = i * V * size_of::<T>();
            for word in 0..(V * size_of::<T>()).div_ceil(4) {
                words[byte / 4 + word] += loaded[word] << (byte % 4 * 8);
            }
        }
        words
    }

    /// Rounds a batch's `results`, and stores them in a `tensor` with the result's strides.
    ///
    /// # Safety
    ///
    /// The tensor holds `T`, and no other thread has the batch.
    unsafe fn store_batch<T: Packed>(&self, subtile: Subtile, batch: &Batch, tensor: Global<u8>, results: [f32; N]) {
        for i in 0..Self::ACCESSES {
            let (to, is_in_bounds) = self.access::<T>(subtile, batch, i, tensor);
            store_vector_if::<T, V>(to, is_in_bounds, &results[i * V..]);
        }
    }

    /// Stores the lane's part of a subtile as it is.
    ///
    /// # Safety
    ///
    /// The result holds `T` and allows this pattern. The tables are complete, and the warp has staged the subtile.
    unsafe fn store_plain<T: Packed>(&self, subtile: Subtile) {
        let mut cursor = [subtile.first_row, 0];
        // Hiding the count keeps the loop rolled. A row per lane is the commonest pattern, and worth unrolling.
        for _ in 0..if self.is_one_pixel { self.batches } else { opaque(self.batches) } {
            let batch = self.next_batch(subtile, &mut cursor);
            self.store_batch::<T>(subtile, &batch, subtile.output.epilogue.output, self.accumulators(subtile, &batch));
        }
    }

    /// Applies the epilogue to the lane's part of a subtile, unless the run `IS_PLAIN`, and stores it.
    ///
    /// # Safety
    ///
    /// The operands allow this pattern, and hold `T` unless it is the general one and they are wider. The tables are
    /// complete, and the warp has staged the subtile.
    unsafe fn store<T: Packed, const IS_PLAIN: bool>(&self, subtile: Subtile) {
        if IS_PLAIN {
            return self.store_plain::<T>(subtile);
        }
        // Where the batches are few, all of the residual is loaded first, so that the warp waits for L2 only once.
        let (epilogue, mut residuals) = (&subtile.output.epilogue, [[0; BATCH]; MAX_BATCHES]);
        if !Self::IS_GENERAL && !epilogue.residual.is_null() {
            let mut cursor = [subtile.first_row, 0];
            for i in 0..self.batches as usize {
                residuals[i] = self.load_batch::<T>(subtile, &self.next_batch(subtile, &mut cursor), epilogue.residual);
            }
        }
        let (mut cursor, is_wide) = ([subtile.first_row, 0], Self::IS_GENERAL && epilogue.is_wider_than::<T>());
        // The loop stays rolled, as the activations are long. So each batch's residual moves up to the first place.
        for _ in 0..opaque(self.batches) {
            let batch = self.next_batch(subtile, &mut cursor);
            let residual = |tensor| {
                if is_wide {
                    let words = self.load_batch::<f32>(subtile, &batch, tensor);
                    return core::array::from_fn(|i| f32::from_bits(words[i]));
                }
                let words = if Self::IS_GENERAL { self.load_batch::<T>(subtile, &batch, tensor) } else { residuals[0] };
                core::array::from_fn(|i| T::element(&words, i))
            };
            let store = |tensor, values| match is_wide {
                true => self.store_batch::<f32>(subtile, &batch, tensor, values),
                false => self.store_batch::<T>(subtile, &batch, tensor, values),
            };
            let place = |first: u32, i: usize| self.place(subtile, &batch, first + i as u32);
            let acc = epilogue.affine.apply_in_batches::<f32, N, 4>(
                T::DTYPE as u32,
                self.accumulators(subtile, &batch),
                place,
            );
            store(epilogue.output, epilogue.apply(acc, residual, || self.bias(subtile, &batch), store));
            for i in BATCH..if Self::IS_GENERAL { 0 } else { self.batches as usize * BATCH } {
                // Hidden, or LLVM would peel the loop until the places stop changing.
                residuals[i / BATCH - 1][i % BATCH] = opaque(residuals[i / BATCH][i % BATCH]);
            }
        }
    }
}

/// Reads `N` values, of which each `V` are contiguous and lie `stride` bytes after the `V` before.
///
/// # Safety
///
/// They lie in shared memory and have been written. Unless `V` is 1, each `V` are whole aligned vectors.
unsafe fn load_strided<const V: usize, const N: usize>(first: Shared, stride: u32) -> [f32; N] {
    let mut values = [0.0; N];
    for i in 0..N / V {
        let at = first + i as u32 * stride;
        if V == 1 {
            values[i] = at.load();
        }
        for quad in 0..V / 4 {
            values[i * V + 4 * quad..][..4].copy_from_slice(&(at + quad as u32 * VECTOR_BYTES).load::<[f32; 4]>());
        }
    }
    values
}
