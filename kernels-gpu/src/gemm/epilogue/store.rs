//! The epilogue that writes a dense result, in any layout (`sm_75` or, for bf16, `sm_80`).
//!
//! Results are rounded and transposed in the staging buffer (`transpose`), and leave in `vectors` or as `elements`. The
//! first applies the common epilogues on the way, and otherwise they are applied beforehand (`in_place`). An `affine` stage
//! comes before either. Split-K partials skip all that, as they keep the fragments' layout.
//!
//! Each of a multiprocessor's warp schedulers often has only one warp here, so every branch and dependent instruction
//! costs its whole latency. That is why the store of vectors is straight-line code.

mod affine;
mod elements;
mod in_place;
mod moments;
pub mod quantized;
mod transpose;
mod vectors;

use self::vectors::Inputs;
use super::destination::{Column, Destination, RowOffset, Vectors};
use super::fusion::Epilogue;
use super::staging;
use super::statistics::ColumnMoments;
use super::visitor::Accumulators;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS, PADDED_COLUMNS, Partials};
use crate::prelude::*;

/// The most row blocks of any kernel.
const MAX_ROW_BLOCKS: usize = 4;
/// The most accumulators that a lane has in any kernel.
pub const MAX_ACCUMULATORS: usize = 160;

/// A warp's place in its [team](Accumulators).
#[derive(Clone, Copy, Debug)]
pub struct Team {
    /// The team's staging buffer: [`staging::WARP_BYTES`] for each warp, at a multiple of 128 bytes.
    pub staging: Shared,
    /// A named barrier that only this team uses.
    pub barrier: u32,
    /// The warp's index in the team.
    pub warp: u32,
}

/// Where a warp's accumulators `A` go, as elements of `T`.
pub struct Store<'a, T, A> {
    destination: &'a Destination,
    team: Team,
    row: u32,
    column: Column,
    inputs: Inputs<T>,
    is_filter_gradient: bool,
    /// The first column of the tile's first team.
    tile_column: u32,
    accumulators: PhantomData<A>,
}

impl<'a, T: Packed, A: Accumulators> Store<'a, T, A> {
    /// The elements in 16 bytes.
    const VECTOR: u32 = 16 / size_of::<T>() as u32;
    /// The columns of a subtile, which fills the staging buffer once it is rounded.
    const SUBTILE_COLUMNS: u32 = staging::COLUMNS / 4 * Self::VECTOR;
    /// Whether vectors along M have fused code too. It pays for its size only where the residual loads ahead, or the
    /// kernel has no other.
    const FUSES_ALONG_M: bool = A::PREFETCH_REGISTERS > 0 || A::HAS_STATISTICS;

    /// For a team whose accumulators start at this `row` and `column` of the GEMM.
    pub fn new(destination: &'a Destination, team: Team, row: u32, column: Column) -> Self {
        Self {
            destination,
            team,
            row,
            column,
            inputs: Inputs::zeros(),
            is_filter_gradient: false,
            tile_column: column.index,
            accumulators: PhantomData,
        }
    }

    /// Moves to the team that starts so many `columns` into the tile.
    #[must_use]
    pub fn skipping(self, columns: u32) -> Self {
        Self { column: self.column.after(columns), ..self }
    }

    /// For a kernel that computes only filter gradients, leaves out the straight-line fused code, which those rarely
    /// need, and [what they never have](Epilogue::of_filter_gradient). `is_filter_gradient` must be a constant.
    #[must_use]
    pub fn of_filter_gradient(self, is_filter_gradient: bool) -> Self {
        Self { is_filter_gradient, ..self }
    }

    /// Starts loading the residual and the bias, into the registers that the mainloop leaves and otherwise into L2. Call
    /// it a memory latency before the mainloop ends, or sooner.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The destination's operands hold `T`, and the kernel may access global memory.
    pub unsafe fn prefetch(&mut self) {
        let lane = late_lane();
        if A::PREFETCH_REGISTERS > 0 && self.has_vectors() {
            self.start_vectors(lane);
        }
        let is_loaded = A::PREFETCH_REGISTERS > 0 && self.fuses_with_vectors();
        if !self.destination.epilogue.residual.is_null() && !is_loaded {
            self.prefetch_residual_to_l2(lane);
        }
    }

    /// Stores the accumulators: as this `split` of the `partials` if there are any, and otherwise as the result.
    ///
    /// # Safety
    ///
    /// Collective over the team, after [`Self::prefetch`] if `A` has registers for that. Nothing else is using the staging
    /// buffer, the destination's operands hold `T`, and no other team stores these rows and columns of this split.
    pub unsafe fn run(mut self, acc: &A, partials: &Partials, split: u32) {
        let lane = late_lane();
        if !partials.data.is_null() {
            return self.store_partials(acc, partials, split, lane);
        }
        let mut results = Results::of(acc);
        if self.destination.plain == 0 {
            if self.epilogue().affine.is_active != 0 {
                self.apply_affine(&mut results, lane);
            }
            if self.fuses_with_vectors() {
                return self.store_any_vectors::<true>(&results, None, lane);
            }
            self.fuse_in_place(&mut results, lane);
        }
        if self.has_vectors() {
            self.store_any_vectors::<false>(&results, None, lane);
        } else if self.most_columns() > 0 {
            self.store_elements(&results, lane);
        }
    }

    /// Stores the accumulators as the result, and adds that to the `moments`.
    ///
    /// # Safety
    ///
    /// As [`Self::run`]. `A` has statistics, and the destination [suits them](super::statistics::WithStatistics).
    pub unsafe fn run_with_statistics(mut self, acc: &A, moments: &mut ColumnMoments<'_>) {
        let lane = late_lane();
        if self.fuses_with_vectors() {
            self.store_any_vectors::<true>(acc, Some(moments), lane);
        } else {
            self.store_any_vectors::<false>(acc, Some(moments), lane);
        }
    }

    /// # Safety
    ///
    /// Collective over the team, which alone uses its staging buffer and stores these results, after [`Self::prefetch`]
    /// if `A` has registers for that. The destination holds `T` in vectors.
    unsafe fn store_any_vectors<const IS_FUSED: bool>(
        &mut self,
        acc: &impl Accumulators,
        moments: Option<&mut ColumnMoments<'_>>,
        lane: u32,
    ) {
        if A::PREFETCH_REGISTERS == 0 {
            self.start_vectors(lane);
        }
        if self.has_vectors_along_m() && (Self::FUSES_ALONG_M || !IS_FUSED) {
            self.store_vectors::<true, IS_FUSED>(acc, moments, lane);
        } else {
            self.store_vectors::<false, IS_FUSED>(acc, moments, lane);
        }
    }

    /// Where a `row` of each of the team's row blocks goes. Each half of the warp finds those of every other block, and
    /// lanes fetch them with a shuffle.
    fn row_offsets(&self, row: u32, lane: u32) -> [RowOffset; MAX_ROW_BLOCKS / 2] {
        let mut offsets = [RowOffset::DROPPED; MAX_ROW_BLOCKS / 2];
        for i in 0..A::ROW_BLOCKS.div_ceil(2) {
            let block = 2 * i + if 2 * i + 1 < A::ROW_BLOCKS { lane / FRAGMENT_ROWS } else { 0 };
            offsets[i as usize] = self.destination.row_offset(self.row + block * A::TEAM_ROWS + row);
        }
        offsets
    }

    /// # Safety
    ///
    /// There is a residual, which holds `T`.
    unsafe fn prefetch_residual_to_l2(&self, lane: u32) {
        let (destination, thread) = (self.destination, self.team.warp * LANES + lane);
        // Each thread takes one row, and every so many columns of it, so that they touch each 128-byte line.
        let (row, first, stride) = if destination.channel_stride == 1 {
            (thread / 2, thread % 2 * Self::SUBTILE_COLUMNS, 2 * Self::SUBTILE_COLUMNS)
        } else {
            (thread % 4 * (A::TEAM_ROWS - 1) / 3, thread / 4, A::TEAM_ROWS / 2)
        };
        for block in 0..opaque(A::ROW_BLOCKS) {
            let row = destination.row_offset(self.row + block * A::TEAM_ROWS + row);
            let (columns, mut skip) = (if row.is_kept() { self.columns() } else { 0 }, opaque(0));
            while skip < A::COLUMNS {
                self.at_column(destination.epilogue.residual, first + skip)
                    .offset(row.0)
                    .prefetch_if(first + skip < columns);
                skip += stride;
            }
        }
    }

    /// # Safety
    ///
    /// No other warp stores these fragments of this split.
    unsafe fn store_partials(&self, acc: &A, partials: &Partials, split: u32, lane: u32) {
        // A group's partials are padded, so several fragments share one test.
        let together = if A::COLUMNS.is_multiple_of(PADDED_COLUMNS) { 4 } else { 2 };
        for block in 0..A::ROW_BLOCKS {
            let first = partials.address(split, self.top(block), self.column, lane);
            for test in 0..A::COLUMNS / FRAGMENT_COLUMNS / together {
                if partials.holds(self.top(block), self.column.after(test * together * FRAGMENT_COLUMNS)) {
                    for index in test * together..(test + 1) * together {
                        first.offset((index * LANES).into()).store(acc.fragment(block, index));
                    }
                }
            }
        }
    }

    /// The element of a per-channel tensor for one of the warp's columns. It is zero if either is absent.
    ///
    /// # Safety
    ///
    /// The tensor is null, or holds a `T` for each channel.
    unsafe fn load_channel(&self, tensor: Global<u8>, column: u32) -> T {
        let index = self.destination.bias_index(self.column.after(column));
        tensor.cast::<T>().offset(index).load_if(!tensor.is_null() & (column < self.columns()))
    }

    /// The destination's epilogue, without what the kernel has no code for.
    fn epilogue(&self) -> Epilogue {
        let epilogue = &self.destination.epilogue;
        if self.is_filter_gradient { epilogue.of_filter_gradient() } else { *epilogue }
    }

    fn has_vectors(&self) -> bool {
        A::HAS_STATISTICS || self.destination.vectors != Vectors::NONE
    }

    fn has_vectors_along_m(&self) -> bool {
        self.destination.vectors == Vectors::OF_ROWS
    }

    /// Whether there is an epilogue, and the store of vectors applies it.
    fn fuses_with_vectors(&self) -> bool {
        let Destination { epilogue, plain, .. } = self.destination;
        let has_code = !self.is_filter_gradient & (Self::FUSES_ALONG_M | !self.has_vectors_along_m());
        has_code & self.has_vectors() & (*plain == 0) & (epilogue.is_short != 0)
    }

    /// The warp's first row in a row block.
    fn top(&self, block: u32) -> u32 {
        self.row + block * A::TEAM_ROWS + self.team.warp * FRAGMENT_ROWS
    }

    /// The most [columns](Self::columns) of any team of the tile. Loops around barriers count these: for `sm_80`, ptxas
    /// cannot tell that a warp's own count is uniform, and would keep the mainloop's state out of the uniform registers.
    fn most_columns(&self) -> u32 {
        self.destination.group_outputs.saturating_sub(self.tile_column).min(A::COLUMNS)
    }

    /// How many of the warp's columns the result has.
    fn columns(&self) -> u32 {
        self.destination.group_outputs.saturating_sub(self.column.index).min(A::COLUMNS)
    }

    /// The address of one of the warp's columns in the first pixel of a tensor with the result's strides.
    fn at_column(&self, tensor: Global<u8>, column: u32) -> Global<T> {
        let channel = self.destination.channel(self.column.after(column));
        tensor.cast::<T>().offset(channel.wrapping_mul(self.destination.channel_stride))
    }
}

/// The lane's index, from a shuffle. That keeps addresses from being computed early, and held over the mainloop.
///
/// # Safety
///
/// Collective over the warp.
unsafe fn late_lane() -> u32 {
    warp::shuffle(warp::lane_id(), warp::lane_id()) % LANES
}

/// A value for each accumulator of a fragment, given that the lanes hold those of 32 columns, and that the fragment starts
/// `skip` columns into these.
///
/// # Safety
///
/// Collective over the warp.
unsafe fn by_columns(own: f32, skip: u32, lane: u32) -> [f32; 4] {
    let of = |i: u32| f32::from_bits(warp::shuffle(own.to_bits(), skip + lane % 4 * 2 + i));
    let pair = [of(0), of(1)];
    [pair[0], pair[1], pair[0], pair[1]]
}

/// A copy of accumulators `A` that can be changed. The copying is free, as all indices are constants.
struct Results<A>([f32; MAX_ACCUMULATORS], PhantomData<A>);

impl<A: Accumulators> Results<A> {
    const FRAGMENTS: u32 = A::COLUMNS / FRAGMENT_COLUMNS;

    fn of(acc: &A) -> Self {
        const { assert!(A::ROW_BLOCKS as usize <= MAX_ROW_BLOCKS && Self::index(0, Self::FRAGMENTS) <= MAX_ACCUMULATORS) };
        let mut results = Self([0.0; MAX_ACCUMULATORS], PhantomData);
        for i in 0..A::ROW_BLOCKS * Self::FRAGMENTS {
            results.0[4 * i as usize..][..4].copy_from_slice(&acc.fragment(i % A::ROW_BLOCKS, i / A::ROW_BLOCKS));
        }
        results
    }

    /// Where a fragment starts. Row blocks are innermost, so that the first few columns of them all lie together.
    const fn index(block: u32, fragment: u32) -> usize {
        4 * (fragment * A::ROW_BLOCKS + block) as usize
    }
}

impl<A: Accumulators> Accumulators for Results<A> {
    type Function = A::Function;
    const TEAM_WARPS: u32 = A::TEAM_WARPS;
    const ROW_BLOCKS: u32 = A::ROW_BLOCKS;
    const COLUMNS: u32 = A::COLUMNS;
    const TIER: Tier = A::TIER;

    fn fragment(&self, block: u32, index: u32) -> [f32; 4] {
        let first = Self::index(block, index);
        [self.0[first], self.0[first + 1], self.0[first + 2], self.0[first + 3]]
    }
}
