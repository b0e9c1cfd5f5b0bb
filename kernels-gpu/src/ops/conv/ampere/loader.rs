//! The loaders. In fprop and dgrad, K runs over the columns of the [`Im2col`] matrix, and in wgrad over its rows.
//!
//! Either way, the A tile in shared memory is a rectangle of that matrix. One of its sides stays the same for a whole
//! tile, and a lane keeps those offsets. In each k-tile a lane works out one offset of the other side, and takes any more
//! that it needs from its neighbours.

use super::Params;
use crate::gemm::mainloop::mma::layout::{Major, TileCopy, TileLayout, count_if};
use crate::gemm::mainloop::mma::{Config, Loader, ThreadIndex};
use crate::gemm::scheduler::Tile;
use crate::ops::conv::gather::{CheckedOffset, Im2col, dot};
use crate::prelude::*;

/// The most row iterations, or vector iterations, over an A tile.
const MAX_ITERATIONS: usize = 16;

/// The matrix's row in each of a lane's row iterations or, in wgrad, its column in each vector iteration.
pub(super) type Offsets = [CheckedOffset; MAX_ITERATIONS];

/// What a thread knows of its tile's operands.
pub(super) struct Operands<C> {
    matrix: Im2col,
    thread: ThreadIndex,
    /// The start and the end of the tile's split, in columns of the matrix or, in wgrad, in rows.
    k_range: [u32; 2],
    /// B's offset at the tile's group and phase.
    b_origin: u32,
    first_column: u32,
    /// In wgrad, the matrix's column in each of the lane's vector iterations. Otherwise the lane's row among each 32
    /// that its warp copies, which takes fewer registers during the epilogue than [`Self::offsets`] do.
    kept: [CheckedOffset; MAX_ITERATIONS],
    config: PhantomData<C>,
}

impl<C: Config> Operands<C> {
    /// # Safety
    ///
    /// Collective over the warp.
    pub unsafe fn new(p: &Params, tile: &Tile, thread: ThreadIndex, is_wgrad: bool) -> Self {
        let (gather, group) = (&p.gather, tile.column.group);
        let matrix = Im2col::new(gather, group, (!is_wgrad).then_some(tile.remainders));
        let k_range = p.schedule.split_range(tile, if is_wgrad { gather.positions } else { matrix.columns });
        let (b_origin, mut kept) = (p.b_strides.origin_of(group, &matrix), [CheckedOffset::default(); MAX_ITERATIONS]);
        if is_wgrad {
            // B's layout is left out, as a shape that only fprop has may lack it.
            let layout = const { TileLayout::new(&C::SHAPE, 0, WgradLoader::<C>::MAJORS[0]) };
            for i in 0..layout.vector_iterations() {
                let index = tile.row / C::SHAPE.vector_elements() + layout.lane_vector(thread.lane, i);
                kept[i as usize] =
                    gather.column(matrix.column_coordinates(gather, index, false), 1, index < matrix.columns);
            }
        } else {
            let warp_rows = FpropLoader::<C, false>::LAYOUTS[0].warp_rows;
            for i in 0..warp_rows.div_ceil(LANES) {
                let index = tile.row_in_phase + thread.warp * warp_rows + i * LANES + thread.lane;
                kept[i as usize] = matrix.row(gather, index, gather.positions).0;
            }
        }
        Self { matrix, thread, k_range, b_origin, first_column: tile.column.index, kept, config: PhantomData }
    }

    /// The offsets that the lane's copies of A need throughout the tile.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    pub unsafe fn offsets(&self, is_wgrad: bool) -> Offsets {
        let (layout, mut offsets) = (FpropLoader::<C, false>::LAYOUTS[0], self.kept);
        for i in 0..if is_wgrad { 0 } else { layout.row_iterations() } {
            let own = self.kept[(i * layout.iteration_rows() / LANES) as usize];
            offsets[i as usize] = own.of_lane(layout.lane_row(self.thread.lane, i));
        }
        offsets
    }

    /// Copies the vector in a row and a column of the matrix, in a vector `iteration`.
    ///
    /// # Safety
    ///
    /// Nothing is accessing the destination.
    unsafe fn copy_a(&self, p: &Params, to: TileCopy, iteration: u32, row: CheckedOffset, column: CheckedOffset) {
        let (offset, exists) = p.gather.locate(row, column);
        to.start(iteration, p.a.offset(offset.into()), exists);
    }

    /// Copies the tile's columns of the row of an MN-major B that starts at `offset`, or zeros unless it `exists`.
    ///
    /// # Safety
    ///
    /// Nothing is accessing the destination.
    unsafe fn copy_mn_major_b(&self, p: &Params, to: TileCopy, offset: u32, exists: bool) {
        let elements = C::SHAPE.vector_elements();
        let first = self.first_column / elements + to.layout.lane_vector(self.thread.lane, 0);
        let from = p.b.offset(offset.wrapping_add(first).into());
        let columns = count_if(exists, first * elements, p.destination.group_outputs);
        for i in 0..to.layout.vector_iterations() {
            let skip = i * to.layout.iteration_vectors();
            to.start(i, from.offset(skip.into()), ((skip * elements) as i32) < columns);
        }
    }
}

/// The one column, or in wgrad the one row, of the matrix that a lane works out in a k-tile.
pub(super) struct KTile {
    a: CheckedOffset,
    /// B's offset at the same k, and the group's first column.
    b: u32,
    /// The columns or rows from the warp's first to the end of the split.
    remaining: i32,
}

/// The loader of fprop and dgrad.
pub(super) struct FpropLoader<'a, C, const B_IS_MN_MAJOR: bool>(pub &'a Params, pub &'a Operands<C>, pub &'a Offsets);

impl<C: Config, const B_IS_MN_MAJOR: bool> Loader for FpropLoader<'_, C, B_IS_MN_MAJOR> {
    type Config = C;
    type KTile = KTile;
    const MAJORS: [Major; 2] = [Major::K, if B_IS_MN_MAJOR { Major::Mn } else { Major::K }];

    fn k_tiles(&self) -> u32 {
        (self.1.k_range[1] - self.1.k_range[0]).div_ceil(C::SHAPE.k_tile_vectors())
    }

    fn k_tile(&self, index: u32) -> KTile {
        let Self(p, &Operands { matrix, thread, k_range: [start, end], b_origin, .. }, _) = *self;
        let first = opaque(start + index * C::SHAPE.k_tile_vectors());
        let own = first + Self::LAYOUTS[0].lane_vector(thread.lane, 0);
        let coordinates = matrix.column_coordinates(&p.gather, own, false);
        let (a, b) = (p.gather.column(coordinates, 1, own < end), p.b_strides.filter_offset(b_origin, coordinates));
        KTile { a, b, remaining: end.wrapping_sub(first) as i32 }
    }

    unsafe fn copy_a(&self, k_tile: &KTile, to: TileCopy) {
        self.1.copy_a(self.0, to, 0, self.2[to.iteration as usize], k_tile.a);
    }

    unsafe fn copy_b(&self, k_tile: &KTile, to: TileCopy) {
        let (p, row, skip) = (self.0, to.layout.first_row(to.thread), to.skipped_rows());
        if B_IS_MN_MAJOR {
            let elements = C::SHAPE.vector_elements();
            let (vector, channel) = ((row + skip) / elements, (row + skip) % elements);
            let offset = dot(warp::shuffle(k_tile.b, vector), [channel], [p.b_strides.row]);
            self.1.copy_mn_major_b(self.0, to, offset, (vector as i32) < k_tile.remaining);
        } else {
            let (column, vector) = (self.1.first_column + row, to.layout.lane_vector(to.thread.lane, 0));
            let columns = count_if((vector as i32) < k_tile.remaining, column, p.destination.group_outputs);
            let offset = dot(opaque(dot(k_tile.b, [column], [p.b_strides.row])), [skip], [p.b_strides.row]);
            to.start(0, p.b.offset(offset.into()), (skip as i32) < columns);
        }
    }
}

/// The loader of wgrad. Lane `l` works out row `l` of those that its warp copies.
pub(super) struct WgradLoader<'a, C>(pub &'a Params, pub &'a Operands<C>, pub &'a Offsets);

impl<C: Config> Loader for WgradLoader<'_, C> {
    type Config = C;
    type KTile = KTile;
    const MAJORS: [Major; 2] = [Major::Mn; 2];

    fn k_tiles(&self) -> u32 {
        (self.1.k_range[1] - self.1.k_range[0]).div_ceil(C::SHAPE.k_tile)
    }

    fn k_tile(&self, index: u32) -> KTile {
        let Self(p, &Operands { matrix, thread, k_range: [start, end], b_origin, .. }, _) = *self;
        let first = opaque(start + index * C::SHAPE.k_tile + thread.warp * Self::LAYOUTS[0].warp_rows);
        let (a, position) = matrix.row(&p.gather, first + thread.lane, end);
        KTile { a, b: p.b_strides.gradient_offset(b_origin, position), remaining: end.wrapping_sub(first) as i32 }
    }

    unsafe fn copy_a(&self, k_tile: &KTile, to: TileCopy) {
        let row = k_tile.a.of_lane(to.layout.lane_row(to.thread.lane, to.iteration));
        for i in 0..to.layout.vector_iterations() {
            self.1.copy_a(self.0, to, i, row, self.2[i as usize]);
        }
    }

    unsafe fn copy_b(&self, k_tile: &KTile, to: TileCopy) {
        let row = to.layout.lane_row(to.thread.lane, to.iteration);
        self.1.copy_mn_major_b(self.0, to, warp::shuffle(k_tile.b, row), (row as i32) < k_tile.remaining);
    }
}
