//! The store of the tensor cores' sums of 8-bit products, through the [quantized epilogue](crate::gemm::epilogue::quantized).
//!
//! A layer between two quantized ones writes half the bytes of a 16-bit one from as many accumulators, so it is short of
//! instructions sooner. Its results take straight-line code: see `bytes`. All others pass through one rolled loop of
//! `blocks`. Before either, zero points take their `corrections` in place. Each warp works alone.

mod blocks;
mod bytes;
mod corrections;
mod shortcuts;

pub use self::shortcuts::Shortcuts;
use super::{Results, Store, Team, late_lane};
use crate::gemm::epilogue::destination::{Column, Destination};
use crate::gemm::epilogue::quantized::{Quantization, is_integer};
use crate::gemm::epilogue::staging;
use crate::gemm::epilogue::visitor::Accumulators;
use crate::prelude::*;

/// The shared memory that a column's factor and bias take.
pub const COLUMN_TERM_BYTES: u32 = 8;

/// Where a warp's accumulators `A` of the arithmetic `M` go.
pub struct QuantizedStore<'a, M, A> {
    /// The warp's rows and columns.
    tile: Store<'a, u8, A>,
    quantization: &'a Quantization,
    /// Where the columns' terms are staged.
    terms: Shared,
    math: PhantomData<M>,
}

impl<'a, M: Math, A: Accumulators> QuantizedStore<'a, M, A> {
    /// For a team whose accumulators start at this `row` and `column` of the GEMM. It needs no barrier.
    pub fn new(
        (destination, quantization): (&'a Destination, &'a Quantization),
        team: Team,
        row: u32,
        column: Column,
    ) -> Self {
        let terms = team.staging + team.warp * staging::WARP_BYTES;
        Self { tile: Store::new(destination, team, row, column), quantization, terms, math: PhantomData }
    }

    /// Keeps the columns' `terms` in a buffer of their own, where they serve all warps and tiles that have those columns.
    /// Otherwise they are in the warp's staging buffer, and last for one tile.
    #[must_use]
    pub fn with_terms_at(self, terms: Shared) -> Self {
        Self { terms, ..self }
    }

    /// Moves to the team that starts so many `columns` into the tile.
    #[must_use]
    pub fn skipping(self, columns: u32) -> Self {
        Self { tile: self.tile.skipping(columns), ..self }
    }

    /// Starts fetching an 8-bit residual into L2, for the tile that lies so many rows further `down`.
    ///
    /// # Safety
    ///
    /// Collective over the warp, in a kernel that may access global memory.
    pub unsafe fn prefetch(&self, down: u32) {
        if self.stores_bytes() && !self.tile.destination.epilogue.residual.is_null() {
            self.prefetch_residual(down, late_lane());
        }
    }

    /// Stages each column's terms. Call it as soon as their buffer is free, as it waits for its loads.
    ///
    /// # Safety
    ///
    /// Collective over the warp, in a kernel that may access global memory. Nothing else writes that buffer until the last
    /// [`Self::run`] that reads it has returned, and a barrier comes before any other warp's.
    pub unsafe fn prepare(&self) {
        if self.stores_bytes() {
            self.stage_terms(late_lane());
        }
    }

    /// Stores the results. Returns the largest magnitude among this lane's, if that is wanted.
    ///
    /// # Safety
    ///
    /// Collective over the warp, after [`Self::prepare`]. The argument meets the contract of
    /// [`Quantized`](crate::gemm::epilogue::quantized::Quantized), and no other team stores these rows and columns.
    pub unsafe fn run(&self, acc: &A) -> f32 {
        let (lane, mut results) = (late_lane(), Results::of(acc));
        if is_integer::<M>() {
            self.correct(&mut results, lane);
        }
        if self.stores_bytes() { self.store_bytes(results, lane) } else { self.store_blocks(&results, lane) }
    }

    fn stores_bytes(&self) -> bool {
        self.quantization.shortcuts.stores_bytes != 0
    }

    /// The warp's own staging buffer.
    fn staging(&self) -> Shared {
        self.tile.team.staging + self.tile.team.warp * staging::WARP_BYTES
    }
}

impl<A: Accumulators> Results<A> {
    /// Replaces the accumulators of one column `fragment`, in every row block, by `change` of each one's row block, its
    /// index in the fragment and itself.
    fn change(&mut self, fragment: u32, mut change: impl FnMut(usize, usize, f32) -> f32) {
        for i in 0..4 * A::ROW_BLOCKS as usize {
            let value = &mut self.0[Self::index(0, fragment) + i];
            *value = change(i / 4, i % 4, *value);
        }
    }

    /// Replaces every accumulator by `change` of itself.
    fn map(&mut self, change: impl Fn(f32) -> f32) {
        for i in 0..Self::index(0, Self::FRAGMENTS) {
            self.0[i] = change(self.0[i]);
        }
    }
}
