//! The A tile and the B tile in shared memory: how warps copy them in, and how they read them back as fragments.

use core::cell::Cell;

use super::{MAX_FRAGMENTS, Shape, ThreadIndex};
use crate::prelude::*;

/// What one copy moves.
pub type Vector = [u32; 4];
/// The size of a [`Vector`].
pub const VECTOR_BYTES: u32 = size_of::<Vector>() as u32;
/// The rows of A, or columns of B, that are loaded together.
pub(super) const LDMATRIX_SPAN: u32 = 16;
/// The vectors that cover all banks of shared memory.
const BANK_VECTORS: u32 = 8;

/// The direction in which an operand's elements are contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Major {
    /// Along K.
    K,
    /// Along M in A, and along N in B.
    Mn,
}

/// An operand's tile as rows of vectors: those of global memory, swizzled. An MN-major tile has a row for each k.
///
/// Each warp copies consecutive rows, in two nested loops: a lane has one row in each *row iteration*, and one vector of
/// that row in each *vector iteration*.
#[derive(Clone, Copy, Debug)]
pub struct TileLayout {
    /// The rows that a warp copies.
    pub warp_rows: u32,
    /// The bytes from the start of the stage.
    start: u32,
    row_vectors: u32,
    major: Major,
    /// Whether moving along a row from a lane's first vector never carries. One register then serves all its vectors.
    never_carries: bool,
    element_bytes: u32,
}

impl TileLayout {
    pub(super) const fn of_stage(shape: &Shape, [a, b]: [Major; 2]) -> [Self; 2] {
        [Self::new(shape, 0, a), Self::new(shape, 1, b)]
    }

    /// That of A, which is `operand` 0, or of B.
    pub const fn new(shape: &Shape, operand: usize, major: Major) -> Self {
        let (extent, is_k_major) = (shape.tile[operand], matches!(major, Major::K));
        let (rows, elements) = if is_k_major { (extent, shape.k_tile) } else { (shape.k_tile, extent) };
        let warps_are_aligned = match operand {
            0 => shape.warps[0].is_power_of_two(),
            _ => shape.warp_tile()[1].is_power_of_two() || shape.warps[1] == 1,
        };
        let layout = Self {
            warp_rows: rows / shape.warp_count(),
            start: operand as u32 * shape.tile[0] * shape.k_tile_bytes(),
            row_vectors: elements / shape.vector_elements(),
            major,
            never_carries: is_k_major || warps_are_aligned,
            element_bytes: shape.element_bytes(),
        };
        let covers_rows = layout.row_iterations() * layout.iteration_rows() * shape.warp_count() == rows;
        let covers_vectors = layout.vector_iterations() * layout.iteration_vectors() == layout.row_vectors;
        let (side, most) = (shape.warp_tile()[operand], MAX_FRAGMENTS as u32 * LDMATRIX_SPAN);
        assert!(
            side * shape.warps[operand] == extent && side.is_multiple_of(LDMATRIX_SPAN) && side <= most,
            "each side of a warp tile is a multiple of 16, and at most 96"
        );
        assert!(
            !shape.is_turing() || side.is_multiple_of(2 * LDMATRIX_SPAN),
            "on Turing, each side of a warp tile is a multiple of 32"
        );
        assert!(covers_rows && covers_vectors, "all lanes must copy as many vectors");
        layout
    }

    /// The vectors of a row that a warp copies at once.
    pub const fn iteration_vectors(&self) -> u32 {
        if self.row_vectors.is_multiple_of(BANK_VECTORS) { BANK_VECTORS } else { BANK_VECTORS / 2 }
    }

    /// The copies that a lane makes in one row.
    pub const fn vector_iterations(&self) -> u32 {
        self.row_vectors / self.iteration_vectors()
    }

    /// The rows that a warp copies at once.
    pub const fn iteration_rows(&self) -> u32 {
        LANES / self.iteration_vectors()
    }

    /// The rows that a lane copies into.
    pub const fn row_iterations(&self) -> u32 {
        self.warp_rows / self.iteration_rows()
    }

    /// A lane's row in a row iteration, among those of its warp.
    pub fn lane_row(&self, lane: u32, iteration: u32) -> u32 {
        iteration * self.iteration_rows() + lane / self.iteration_vectors()
    }

    /// A lane's vector in a vector iteration.
    pub fn lane_vector(&self, lane: u32, iteration: u32) -> u32 {
        iteration * self.iteration_vectors() + lane % self.iteration_vectors()
    }

    /// A thread's first row, among all rows of the tile.
    pub fn first_row(&self, thread: ThreadIndex) -> u32 {
        thread.warp * self.warp_rows + self.lane_row(thread.lane, 0)
    }

    /// The address of the vector that is so many `rows` and `vectors` after a lane's first. Those two are constants,
    /// and all but their remainders in the swizzle's period end up in the instruction's offset.
    fn address(&self, stage: Shared, [row, vector]: [u32; 2], [rows, vectors]: [u32; 2]) -> Shared {
        let (row_period, period) = (if self.is_read_by_words() { 4 } else { 8 }, self.iteration_vectors());
        let (added, flipped) = if self.never_carries { (0, vectors % period) } else { (vectors % period, 0) };
        let (row, vector) = (row + rows % row_period, vector + added);
        // Either the same vector of eight rows covers all banks, or the same two vectors of four rows do.
        let swizzle = match (self.is_read_by_words(), period) {
            (true, _) => row % 4 * 2,
            (false, BANK_VECTORS) => row % 8,
            (false, _) => row / 2 % 4,
        };
        let constant = (rows - rows % row_period) * self.row_vectors + vectors - vectors % period;
        let own = opaque((row * self.row_vectors + (vector ^ swizzle)) * VECTOR_BYTES);
        Shared(opaque(opaque(stage.0 + own) ^ (flipped * VECTOR_BYTES))) + (self.start + constant * VECTOR_BYTES)
    }

    /// Whether fragments take plain loads, as `ldmatrix` transposes only 16-bit elements.
    fn is_read_by_words(&self) -> bool {
        self.major == Major::Mn && self.element_bytes == 4
    }

    /// One k-block of the [`LDMATRIX_SPAN`] rows of A, or columns of B, that start a constant `skip` after the warp's `first`.
    ///
    /// Each word holds a quarter. `halves(word)` says which half that is along M or N, and which along K.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and the stage has landed.
    pub(super) unsafe fn fragment(
        &self,
        stage: Shared,
        lane: u32,
        [first, skip]: [u32; 2],
        k_block: u32,
        halves: impl Fn(u32) -> [u32; 2],
    ) -> [u32; 4] {
        let [mn, k] = halves(lane / 8);
        if self.major == Major::K {
            self.address(stage, [first + 8 * mn + lane % 8, k], [skip, 2 * k_block]).load_matrices()
        } else if !self.is_read_by_words() {
            self.address(stage, [8 * k + lane % 8, first / 8 + mn], [16 * k_block, skip / 8]).load_matrices_transposed()
        } else {
            let (mut words, own) = ([0; 4], [lane % 4, first / 4 + lane / 16]);
            for word in 0..4 {
                let [mn, k] = halves(word as u32);
                words[word] =
                    self.address(stage + lane / 4 % 4 * 4, own, [8 * k_block + 4 * k, skip / 4 + 2 * mn]).load();
            }
            words
        }
    }

    /// One of Turing's k-blocks, of two [`LDMATRIX_SPAN`]s that lie a `pitch` apart and start a constant `skip` after the
    /// warp's `first`. Each word holds eight rows of A, or columns of B, in order.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and the stage has landed.
    pub(super) unsafe fn fragments_k8(
        &self,
        stage: Shared,
        lane: u32,
        [first, skip, pitch]: [u32; 3],
        k_block: u32,
    ) -> [u32; 4] {
        let first = first + lane / 16 * pitch + lane / 8 % 2 * 8;
        match self.major {
            Major::K => self.address(stage, [first + lane % 8, 0], [skip, k_block]).load_matrices(),
            Major::Mn => self.address(stage, [lane % 8, first / 8], [8 * k_block, skip / 8]).load_matrices_transposed(),
        }
    }
}

/// The destination of a thread's copies in one row iteration.
#[derive(Clone, Copy, Debug)]
pub struct TileCopy<'a> {
    /// The operand's layout.
    pub layout: TileLayout,
    pub(super) stage: Shared,
    /// The thread.
    pub thread: ThreadIndex,
    /// The row iteration.
    pub iteration: u32,
    /// On Turing, where the operand's vectors wait on their way to the stage.
    pub(super) registers: Option<&'a [Cell<Vector>]>,
}

impl TileCopy<'_> {
    /// The rows from the thread's [first](TileLayout::first_row) to this one, which is a constant.
    pub fn skipped_rows(&self) -> u32 {
        self.iteration * self.layout.iteration_rows()
    }

    /// Where the thread's vector of a vector `iteration` goes.
    pub(super) fn destination(&self, iteration: u32) -> Shared {
        let Self { layout, stage, thread, .. } = *self;
        let first = [layout.first_row(thread), layout.lane_vector(thread.lane, 0)];
        layout.address(stage, first, [self.skipped_rows(), iteration * layout.iteration_vectors()])
    }

    /// Starts copying the thread's vector of a vector `iteration`: that at `from` if it `exists`, and otherwise zeros.
    ///
    /// # Safety
    ///
    /// Nothing is accessing the row, and a vector that exists lies in an operand of the launch.
    pub unsafe fn start(&self, iteration: u32, from: Global<Vector>, exists: bool) {
        let to = self.destination(iteration);
        if let Some(registers) = self.registers {
            let mut vector = [0; 4];
            from.load_words_if(exists.into(), 1, &mut vector);
            return registers[(self.iteration * self.layout.vector_iterations() + iteration) as usize].set(vector);
        }
        cp_async::copy(to, from, if exists { VECTOR_BYTES } else { 0 });
    }
}

/// How many of `first..end` a thread copies: all if its vectors `exist`, else none. One comparison with a constant then
/// decides each copy.
pub fn count_if(exist: bool, first: u32, end: u32) -> i32 {
    opaque(if exist { end.wrapping_sub(first) } else { 0 }) as i32
}
