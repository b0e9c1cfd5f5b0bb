//! The store of a result that has aligned vectors: along N, as in channels last, or along M, as in channels first.
//!
//! A residual takes the same way backwards: it is loaded in vectors, as early as there are registers for it, and passes
//! through the staging buffer into the fragments' layout. So with a short activation, the epilogue costs only its bytes.
//!
//! Accesses are predicated. After a divergent branch, ptxas would doubt that the warp converges again, and keep the whole
//! mainloop's state out of the uniform registers.

use super::transpose::{Pair, Transpose};
use super::{Store, by_columns};
use crate::gemm::epilogue::activation::{Activation, Function};
use crate::gemm::epilogue::statistics::ColumnMoments;
use crate::gemm::epilogue::visitor::Accumulators;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::prelude::*;

/// A lane's share of a subtile in memory's order.
type Vectors = [[u32; 4]; 4];
/// The most subtiles of the residual that are in flight.
const MAX_IN_FLIGHT: u32 = 4;

/// What has been worked out and loaded ahead.
pub(super) struct Inputs<T> {
    /// The warp's [rows](Store::row_offsets), counted in vectors. A dropped one is all ones.
    rows: [u32; 2],
    residual: [Vectors; MAX_IN_FLIGHT as usize],
    /// The bias of every 32nd column, from the one with the lane's number on.
    bias: [T; 8],
}

impl<T: Packed> Inputs<T> {
    pub fn zeros() -> Self {
        Self { rows: [0; 2], residual: [[[0; 4]; 4]; MAX_IN_FLIGHT as usize], bias: [T::zeroed(); 8] }
    }
}

const fn min(a: u32, b: u32) -> u32 {
    if a < b { a } else { b }
}

impl<T: Packed, A: Accumulators> Store<'_, T, A> {
    /// The subtiles across a row block.
    pub(super) const ACROSS: u32 = A::COLUMNS.div_ceil(Self::SUBTILE_COLUMNS);
    const SUBTILES: u32 = A::ROW_BLOCKS * Self::ACROSS;
    /// The subtiles of the residual that are in flight together.
    const IN_FLIGHT: u32 = {
        let registers = if A::PREFETCH_REGISTERS > 0 { A::PREFETCH_REGISTERS } else { A::INPUT_REGISTERS };
        min(min(4 * registers / size_of::<Vectors>() as u32, MAX_IN_FLIGHT), Self::SUBTILES)
    };

    /// Finds the warp's rows. If this store applies the epilogue, it starts loading the bias and the first subtiles of
    /// the residual too.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The destination has vectors, and its operands hold `T`.
    pub(super) unsafe fn start_vectors(&mut self, lane: u32) {
        let (is_along_m, index) = (self.has_vectors_along_m(), lane % FRAGMENT_ROWS);
        let row = if is_along_m { index * Self::VECTOR % A::TEAM_ROWS } else { self.team.warp * FRAGMENT_ROWS + index };
        let offsets = self.row_offsets(row, lane);
        for i in 0..2 {
            self.inputs.rows[i] = (offsets[i].0 / u64::from(Self::VECTOR)) as u32;
        }
        if !self.fuses_with_vectors() {
            return;
        }
        if is_along_m && Self::FUSES_ALONG_M {
            self.start_residual::<true>(lane)
        } else {
            self.start_residual::<false>(lane)
        }
        for i in 0..A::COLUMNS.div_ceil(LANES) {
            self.inputs.bias[i as usize] = self.load_channel(self.destination.epilogue.bias, i * LANES + lane);
        }
    }

    /// Starts loading the subtiles of the residual that there are registers for. Ahead of time, it prefetches the rest.
    ///
    /// # Safety
    ///
    /// Collective over the warp, whose rows have been found. The residual is null, or holds `T` in such vectors.
    unsafe fn start_residual<const ALONG_M: bool>(&mut self, lane: u32) {
        for index in 0..Self::IN_FLIGHT {
            self.load_residual::<ALONG_M>(index, lane);
        }
        for index in Self::IN_FLIGHT..if A::PREFETCH_REGISTERS > 0 { Self::SUBTILES } else { 0 } {
            // Eight lanes share each cache line, so together they can name the lines of all four vectors.
            let residual = self.destination.epilogue.residual;
            let [(from, is_kept)] = self.vectors::<ALONG_M, 1>(residual, [index, lane % 4], lane);
            from.prefetch_if(is_kept & !residual.is_null());
        }
    }

    /// Stores the accumulators, after the epilogue if it `IS_FUSED` here, and adds the results to any `moments`.
    ///
    /// # Safety
    ///
    /// Collective over the team, after [`Self::start_vectors`]. It alone uses its staging buffer and stores these
    /// results. The destination holds `T`, in vectors `ALONG_M` or else along N.
    pub(super) unsafe fn store_vectors<const ALONG_M: bool, const IS_FUSED: bool>(
        &mut self,
        acc: &impl Accumulators,
        mut moments: Option<&mut ColumnMoments<'_>>,
        lane: u32,
    ) {
        let staged = Transpose::<T, A, ALONG_M>::new(self.team, lane);
        let derivative = moments.as_ref().map(|moments| &moments.statistics.derivative);
        let mut store_subtile = |index: u32| {
            if IS_FUSED {
                self.stage_fused::<ALONG_M>(acc, derivative, index, lane);
            } else {
                staged.sync();
                for pair in 0..Self::pairs(index) {
                    let (block, first) = (index / Self::ACROSS, Self::first_fragment(index, pair));
                    staged.write(pair, [acc.fragment(block, first), acc.fragment(block, first + 1)]);
                }
            }
            if let Some(moments) = &mut moments {
                self.add_moments::<ALONG_M>(moments, index, lane);
            }
            staged.sync();
            let (mut vectors, columns) = (Vectors::default(), 2 * Self::pairs(index) * FRAGMENT_COLUMNS);
            for i in 0..4 {
                if columns == Self::SUBTILE_COLUMNS || staged.vector_column(i) < columns {
                    vectors[i as usize] = staged.vector(i).load();
                }
            }
            let places = self.vectors::<ALONG_M, 4>(self.destination.epilogue.output, [index, 0], lane);
            for i in 0..4 {
                places[i].0.store_words_if(places[i].1, Self::VECTOR as usize, vectors[i]);
            }
        };
        // LLVM leaves a loop this long rolled if its last subtile is short, and the accumulators then end up in memory.
        macro_rules! unrolled {
            ($($index:literal)*) => {{
                const { assert!(Self::SUBTILES as usize <= [$($index),*].len()) };
                $(if $index < Self::SUBTILES { store_subtile($index) })*
            }};
        }
        unrolled!(0 1 2 3 4 5 6 7 8 9);
    }

    /// Stages subtile number `index` of the residual, and replaces it by the results. Those are the gradients before the
    /// `derivative`'s activation, if there is one.
    ///
    /// # Safety
    ///
    /// Collective over the team, for each subtile in order. No other lane is accessing this one's staged vectors.
    unsafe fn stage_fused<const ALONG_M: bool>(
        &mut self,
        acc: &impl Accumulators,
        derivative: Option<&Function>,
        index: u32,
        lane: u32,
    ) {
        let staged = Transpose::<T, A, ALONG_M>::new(self.team, lane);
        for i in 0..4 {
            staged.vector(i).store(self.inputs.residual[(index % Self::IN_FLIGHT) as usize][i as usize]);
        }
        // Registers are scarcest in the first subtile, as no accumulator has left yet. One of f32 frees so few that the
        // second is tight too, where three row blocks share the registers of three consumers.
        let tight_subtiles = if size_of::<T>() == 4 && A::ROW_BLOCKS == 3 { 2 } else { 1 };
        let (has_later, is_tight) =
            (index + Self::IN_FLIGHT < Self::SUBTILES, index < tight_subtiles && Self::IN_FLIGHT == 1);
        if has_later && !is_tight {
            self.load_residual::<ALONG_M>(index + Self::IN_FLIGHT, lane);
        }
        staged.sync();
        let at_once = if is_tight { 1 } else { Self::pairs(index) };
        for batch in 0..Self::pairs(index) / at_once {
            let (first, mut values) = (batch * at_once, [Pair::default(); 4]);
            for pair in 0..at_once {
                values[pair as usize] = staged.read(first + pair);
            }
            let fragment = |i: u32| acc.fragment(index / Self::ACROSS, Self::first_fragment(index, first) + i);
            if let Some(function) = derivative.filter(|function| !function.is(Activation::Identity)) {
                for i in 0..2 * at_once {
                    let values = &mut values[i as usize / 2][i as usize % 2];
                    *values = function.backward_of_lines(*values, fragment(i));
                }
            } else {
                for i in 0..2 * at_once {
                    let column = (Self::first_fragment(index, first) + i) * FRAGMENT_COLUMNS;
                    let bias = by_columns(self.inputs.bias[(column / LANES) as usize].widen(), column % LANES, lane);
                    let values = &mut values[i as usize / 2][i as usize % 2];
                    *values = self.destination.epilogue.combine(fragment(i), *values, bias);
                }
            }
            warp::sync_warp();
            self.destination.epilogue.activation.with_short(bytemuck::cast(values), |values| {
                for pair in 0..at_once {
                    staged.write(first + pair, bytemuck::cast::<[f32; 32], [Pair; 4]>(values)[pair as usize]);
                }
            });
        }
        if has_later && is_tight {
            self.load_residual::<ALONG_M>(index + Self::IN_FLIGHT, lane);
        }
    }

    /// Starts loading subtile number `index` of the residual, if there is one.
    ///
    /// # Safety
    ///
    /// Collective over the warp, whose rows have been found. The residual is null, or holds `T` in such vectors.
    unsafe fn load_residual<const ALONG_M: bool>(&mut self, index: u32, lane: u32) {
        let residual = self.destination.epilogue.residual;
        let places = self.vectors::<ALONG_M, 4>(residual, [index, 0], lane);
        for i in 0..4 {
            let ((from, is_kept), to) = (places[i], &mut self.inputs.residual[(index % Self::IN_FLIGHT) as usize][i]);
            from.load_words_if((is_kept & !residual.is_null()).into(), Self::VECTOR as usize, to);
        }
    }

    /// `N` of the lane's vectors of subtile number `index`, from its `first` on: the address of each in a tensor with the
    /// result's strides, and whether it exists.
    ///
    /// # Safety
    ///
    /// Collective over the warp, whose rows have been found.
    unsafe fn vectors<const ALONG_M: bool, const N: usize>(
        &self,
        tensor: Global<u8>,
        [index, first]: [u32; 2],
        lane: u32,
    ) -> [(Global<T>, bool); N] {
        let (staged, block) = (Transpose::<T, A, ALONG_M>::new(self.team, lane), index / Self::ACROSS);
        let step = staged.vector_column(1) - staged.vector_column(0);
        let stride = if ALONG_M { self.destination.channel_stride } else { 1 };
        let (column, skip) = (staged.vector_column(first), index % Self::ACROSS * Self::SUBTILE_COLUMNS);
        let channel = self.destination.channel(self.column.after(column)) + u64::from(skip);
        let top = tensor.cast::<T>().offset(channel.wrapping_mul(stride)).cast::<[u32; 4]>();
        let (mut vectors, mut address, mut row) = ([(tensor.cast(), false); N], tensor.cast::<T>(), 0);
        for i in 0..N as u32 {
            if ALONG_M && i > 0 {
                address = address.offset(stride.wrapping_mul(step.into()));
            } else {
                let source = block % 2 * FRAGMENT_ROWS + staged.vector_row(first + i);
                row = warp::shuffle(self.inputs.rows[block as usize / 2], source);
                address = top.offset(row.into()).cast();
            }
            let has_column = ((skip + i * step) as i32) < self.columns() as i32 - column as i32;
            vectors[i as usize] = (address, (row != u32::MAX) & has_column);
        }
        vectors
    }

    /// A bit for each of the warp's rows in a row `block` that the result has.
    ///
    /// # Safety
    ///
    /// Collective over the warp, whose rows have been found.
    pub(super) unsafe fn kept_rows<const ALONG_M: bool>(&self, block: u32, lane: u32) -> u32 {
        let mut rows = self.inputs.rows[block as usize / 2];
        if ALONG_M {
            let vector = (self.team.warp * FRAGMENT_ROWS + lane % FRAGMENT_ROWS) / Self::VECTOR;
            rows = warp::shuffle(rows, lane / FRAGMENT_ROWS * FRAGMENT_ROWS + vector);
        }
        (warp::ballot(rows != u32::MAX) >> (block % 2 * FRAGMENT_ROWS)) % (1 << FRAGMENT_ROWS)
    }

    /// The pairs of fragments in subtile number `index`.
    pub(super) fn pairs(index: u32) -> u32 {
        (A::COLUMNS - index % Self::ACROSS * Self::SUBTILE_COLUMNS).min(Self::SUBTILE_COLUMNS) / (2 * FRAGMENT_COLUMNS)
    }

    fn first_fragment(index: u32, pair: u32) -> u32 {
        index % Self::ACROSS * Self::SUBTILE_COLUMNS / FRAGMENT_COLUMNS + 2 * pair
    }
}
