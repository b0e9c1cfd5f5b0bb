//! The store of an 8-bit result with vectors along N, after a scale, a bias, a residual and ReLU.
//!
//! Each step runs over all accumulators in place, so one that a run lacks costs one branch. The shortest epilogue takes
//! two and a half instructions for each integer, and one and three quarters for each FP8.
//!
//! A lane has two neighbouring columns of each fragment. It packs those of two fragments into a word, and the four lanes of
//! a row stage their words as one vector. Whoever reads that puts its eight pairs in order. A residual goes the other way.

use super::super::{MAX_ACCUMULATORS, MAX_ROW_BLOCKS, Results};
use super::{COLUMN_TERM_BYTES, QuantizedStore};
use crate::gemm::epilogue::quantized::{add_bits, byte_dtypes, is_integer, sum_value};
use crate::gemm::epilogue::staging;
use crate::gemm::epilogue::visitor::Accumulators;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::instr::bytes::{pack_integers, permute};
use crate::instr::hint::opaque_copy;
use crate::prelude::*;
use crate::tile::bytes::{converts_fp8, fp8_values, fp8_word, integer_values, integer_word};

type Vector = [u32; 4];
/// The columns of a vector.
const VECTOR: u32 = size_of::<Vector>() as u32;
/// The columns that one `ldmatrix` or `stmatrix` moves: two vectors of each row.
const STRIP: u32 = 2 * VECTOR;
/// A lane's words of each strip of each row block, or its vectors of each subtile. A row block's last may be unused.
type Words = [Vector; MAX_ACCUMULATORS / 16 + MAX_ROW_BLOCKS];
/// The size of a pair of columns' staged terms: both factors, and then both biases.
const PAIR_TERM_BYTES: u32 = 2 * COLUMN_TERM_BYTES;

/// Where a lane's vectors lie in any tensor with the result's strides.
struct Places {
    /// In each row block, the offsets in vectors of the rows of the lane's vectors. A dropped one is all ones.
    rows: [[u32; 4]; MAX_ROW_BLOCKS],
    /// The column of its vectors in the first subtile.
    column: u32,
}

impl<M: Math, A: Accumulators> QuantizedStore<'_, M, A> {
    /// The columns of a subtile, as many as fill a cache line.
    const SUBTILE: u32 = {
        assert!(A::COLUMNS.is_multiple_of(STRIP) && A::COLUMNS / 2 * PAIR_TERM_BYTES <= staging::WARP_BYTES);
        if A::COLUMNS.is_multiple_of(128) {
            128
        } else if A::COLUMNS >= 64 {
            64
        } else {
            STRIP
        }
    };
    /// The vectors in a row of a subtile, which go to neighbouring lanes.
    const ROW_VECTORS: u32 = Self::SUBTILE / VECTOR;
    /// The strips of a subtile, which also is the number of each lane's vectors.
    const STRIPS: u32 = Self::SUBTILE / STRIP;
    /// The subtiles across a row block.
    const ACROSS: u32 = A::COLUMNS.div_ceil(Self::SUBTILE);
    const SUBTILES: u32 = A::ROW_BLOCKS * Self::ACROSS;
    /// Whether there are registers to apply the terms while a residual is on its way.
    const OVERLAPS: bool = matches!(A::TIER, Tier::Sm90a) && (A::ROW_BLOCKS == 1 || A::ROW_BLOCKS * A::COLUMNS < 256);

    /// # Safety
    ///
    /// As [`Self::prepare`].
    pub(super) unsafe fn stage_terms(&self, lane: u32) {
        let (destination, mut terms) = (self.tile.destination, [[0.0f32; 2]; 8]);
        for i in 0..A::COLUMNS / LANES {
            let column = i * LANES + lane;
            let channel = destination.channel(self.tile.column.after(column));
            terms[i as usize] =
                destination.epilogue.affine.load(DType::F32 as u32, [0, channel], column < self.tile.columns());
        }
        warp::sync_warp();
        for i in 0..A::COLUMNS / LANES {
            let to = self.terms + (i * LANES + lane) / 2 * PAIR_TERM_BYTES + lane % 2 * 4;
            to.store(terms[i as usize][0]);
            (to + PAIR_TERM_BYTES / 2).store(terms[i as usize][1]);
        }
        warp::sync_warp();
    }

    /// # Safety
    ///
    /// As [`Self::prefetch`], and there is a residual.
    pub(super) unsafe fn prefetch_residual(&self, down: u32, lane: u32) {
        let (rows, first) = (self.rows(down, lane), self.first_vector(self.tile.destination.epilogue.residual, 0));
        for i in 0..A::ROW_BLOCKS.div_ceil(2) * Self::ACROSS {
            let (row, skip) = (rows[(i / Self::ACROSS) as usize], i % Self::ACROSS * Self::SUBTILE);
            let line = first.offset(row.into()).offset((skip / VECTOR).into());
            line.prefetch_if((row != u32::MAX) & (skip < self.tile.columns()));
        }
    }

    /// # Safety
    ///
    /// As [`Self::run`].
    pub(super) unsafe fn store_bytes(&self, mut results: Results<A>, lane: u32) -> f32 {
        let (epilogue, quantization) = (&self.tile.destination.epilogue, self.quantization);
        let rows = self.rows(0, lane);
        let (has_residual, overlaps) = (!epilogue.residual.is_null(), Self::OVERLAPS);
        if !(has_residual && overlaps) {
            self.apply_terms(&mut results, lane);
        }
        if has_residual {
            let (mut vectors, places) = (Words::default(), Self::vector_places(rows, lane));
            for i in 0..Self::SUBTILES * Self::STRIPS {
                let (from, is_kept) = self.vector(epilogue.residual, &places, i);
                from.load_words_if(is_kept.into(), 1, &mut vectors[i as usize]);
            }
            if overlaps {
                self.apply_terms(&mut results, lane);
            }
            self.add_residual(&mut results, self.unstage(vectors, lane));
        }
        if quantization.shortcuts.has_relu != 0 {
            results.map(|value| if value <= 0.0 { 0.0 } else { value });
        }
        let amax = if quantization.amax.is_null() { 0.0 } else { self.amax(&results, rows, lane) };
        if quantization.output_factor != 1.0 {
            results.map(|value| value * quantization.output_factor);
        }

        let (is_second, zero_point) = (self.is_second(), quantization.output_zero_point);
        let words = match (is_integer::<M>(), is_second) {
            (true, _) if zero_point != 0.0 => {
                Self::pack(&results, |values| integer_word(is_second, zero_point, values))
            }
            (true, true) => Self::pack(&results, |values| pack_integers(true, values)),
            (true, false) => Self::pack(&results, |values| pack_integers(false, values)),
            (false, true) => Self::pack(&results, |values| fp8_word(converts_fp8::<M>(A::TIER), true, values)),
            (false, false) => Self::pack(&results, |values| fp8_word(converts_fp8::<M>(A::TIER), false, values)),
        };
        self.store_words(words, &Self::vector_places(rows, lane), lane);
        amax
    }

    /// Whether the result is u8 or E5M2.
    fn is_second(&self) -> bool {
        self.tile.destination.epilogue.dtype as u32 == byte_dtypes::<M>()[1]
    }

    /// Applies α, the scale and the bias, which leaves floats.
    ///
    /// # Safety
    ///
    /// The terms are staged.
    unsafe fn apply_terms(&self, results: &mut Results<A>, lane: u32) {
        if is_integer::<M>() && self.quantization.is_bias_integer != 0 {
            self.with_terms(results, lane, |acc, factor, bias| sum_value::<M>(add_bits(acc, bias)).fma(factor, 0.0));
        } else {
            self.with_terms(results, lane, |acc, factor, bias| sum_value::<M>(acc).fma(factor, bias));
        }
    }

    /// Replaces each accumulator by `apply` of itself, its column's factor and its bias.
    ///
    /// # Safety
    ///
    /// As [`Self::apply_terms`].
    unsafe fn with_terms(&self, results: &mut Results<A>, lane: u32, apply: impl Fn(f32, f32, f32) -> f32) {
        let own = self.terms + lane % 4 * PAIR_TERM_BYTES;
        for fragment in 0..Results::<A>::FRAGMENTS {
            let terms: [f32; 4] = (own + fragment * FRAGMENT_COLUMNS / 2 * PAIR_TERM_BYTES).load();
            results.change(fragment, |_, i, acc| apply(acc, terms[i % 2], terms[2 + i % 2]));
        }
    }

    /// Adds β times the residual, given the lane's words of it.
    fn add_residual(&self, results: &mut Results<A>, words: Words) {
        let zero_point = self.quantization.output_zero_point;
        match (is_integer::<M>(), self.is_second()) {
            (true, is_unsigned) => self.add_words(results, words, |word| integer_values(is_unsigned, zero_point, word)),
            (false, true) => self.add_words(results, words, |word| fp8_values(converts_fp8::<M>(A::TIER), true, word)),
            (false, false) => {
                self.add_words(results, words, |word| fp8_values(converts_fp8::<M>(A::TIER), false, word))
            }
        }
    }

    fn add_words(&self, results: &mut Results<A>, words: Words, values_of: impl Fn(u32) -> [f32; 4]) {
        let beta = f32::from_scalar(self.tile.destination.epilogue.beta);
        Self::for_each_word(|[strip, word], places| {
            let values = values_of(words[strip][word]);
            for i in 0..4 {
                results.0[places[i]] = beta.fma(values[i], results.0[places[i]]);
            }
        });
    }

    /// The largest magnitude among the lane's results that are kept.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn amax(&self, results: &Results<A>, rows: [u32; 2], lane: u32) -> f32 {
        let mut amax = 0.0f32;
        for row in 0..2 * A::ROW_BLOCKS {
            let (block, half, mut in_row) = (row / 2, row % 2, 0.0f32);
            for vector in 0..A::COLUMNS / VECTOR {
                let [a, b, c, d] = Self::places(block, vector, half).map(|place| results.0[place].abs());
                in_row =
                    if vector * VECTOR < self.tile.columns() { in_row.max(a).max(b).max(c).max(d) } else { in_row };
            }
            let is_kept = Self::row(rows, block, 8 * half + lane / 4) != u32::MAX;
            amax = if is_kept { amax.max(in_row) } else { amax };
        }
        amax
    }

    /// Where the results lie that make up the lane's word of a `vector`, in one `half` of a row block's rows.
    fn places(block: u32, vector: u32, half: u32) -> [usize; 4] {
        let [first, second] = [0, 1].map(|i| Results::<A>::index(block, 2 * vector + i) + 2 * half as usize);
        [first, first + 1, second, second + 1]
    }

    /// Visits the index of each of the lane's [`Words`], with its [places](Self::places).
    fn for_each_word(mut visit: impl FnMut([usize; 2], [usize; 4])) {
        for block in 0..A::ROW_BLOCKS {
            for word in 0..4 * A::COLUMNS / STRIP {
                let strip = block * Self::ACROSS * Self::STRIPS + word / 4;
                visit([strip as usize, word as usize % 4], Self::places(block, word / 2, word % 2));
            }
        }
    }

    fn pack(results: &Results<A>, word_of: impl Fn([f32; 4]) -> u32) -> Words {
        let mut words = Words::default();
        Self::for_each_word(|[strip, word], places| words[strip][word] = word_of(places.map(|place| results.0[place])));
        words
    }

    /// Takes the lane's vectors of a tensor through the staging buffer, and returns its words of them.
    ///
    /// # Safety
    ///
    /// Collective over the warp, which has finished with the staged terms.
    unsafe fn unstage(&self, mut words: Words, lane: u32) -> Words {
        for subtile in 0..Self::SUBTILES {
            let first = (subtile * Self::STRIPS) as usize;
            warp::sync_warp();
            for i in 0..Self::STRIPS {
                let [a, b, c, d] = words[first + i as usize];
                let interleaved =
                    [permute(a, c, 0x5410), permute(a, c, 0x7632), permute(b, d, 0x5410), permute(b, d, 0x7632)];
                self.staged_vector(i, lane).store(interleaved);
            }
            warp::sync_warp();
            for strip in 0..Self::STRIPS {
                words[first + strip as usize] = self.matrices(strip, lane).load_matrices();
            }
        }
        words
    }

    /// Takes the lane's words through the staging buffer, and stores them as vectors.
    ///
    /// # Safety
    ///
    /// Collective over the warp, which has finished with the staged terms, and alone stores these results.
    unsafe fn store_words(&self, words: Words, places: &Places, lane: u32) {
        for subtile in 0..Self::SUBTILES {
            let first = subtile * Self::STRIPS;
            warp::sync_warp();
            for strip in 0..Self::STRIPS {
                let words = words[(first + strip) as usize];
                if const { matches!(A::TIER, Tier::Sm90a) } {
                    self.matrices(strip, lane).store_matrices(words, false);
                } else {
                    for i in 0..4 {
                        (self.staged(lane / 4 + i % 2 * 8, 2 * strip + i / 2) + lane % 4 * 4).store(words[i as usize]);
                    }
                }
            }
            warp::sync_warp();
            let mut vectors = [Vector::default(); 4];
            for i in 0..Self::STRIPS {
                vectors[i as usize] = self.staged_vector(i, lane).load();
            }
            for i in 0..Self::STRIPS {
                let [a, b, c, d] = vectors[i as usize];
                let ordered =
                    [permute(a, b, 0x5410), permute(c, d, 0x5410), permute(a, b, 0x7632), permute(c, d, 0x7632)];
                let (to, is_kept) = self.vector(self.tile.destination.epilogue.output, places, first + i);
                to.store_words_if(is_kept, 1, ordered);
            }
        }
    }

    /// Where a vector of a subtile is staged. The swizzle spreads a vector of eight rows over all banks.
    fn staged(&self, row: u32, vector: u32) -> Shared {
        let swizzle = row / (8 / Self::ROW_VECTORS) % Self::ROW_VECTORS;
        self.staging() + row * Self::SUBTILE + (vector ^ swizzle) * VECTOR
    }

    /// The row of a lane's vector number `index` of a subtile.
    fn vector_row(index: u32, lane: u32) -> u32 {
        lane / Self::ROW_VECTORS + index * (LANES / Self::ROW_VECTORS)
    }

    /// Where that vector is staged.
    fn staged_vector(&self, index: u32, lane: u32) -> Shared {
        self.staged(Self::vector_row(index, lane), lane % Self::ROW_VECTORS)
    }

    /// The address that the lane gives to `ldmatrix` or `stmatrix`, for a `strip` of the subtile.
    fn matrices(&self, strip: u32, lane: u32) -> Shared {
        self.staged(lane % FRAGMENT_ROWS, 2 * strip + lane / FRAGMENT_ROWS)
    }

    /// The offsets in vectors of the lane's row in every other row block, so many rows further `down`. A dropped one is all
    /// ones. Each half of the warp has the rows of one block.
    fn rows(&self, down: u32, lane: u32) -> [u32; 2] {
        let row = down + self.tile.team.warp * FRAGMENT_ROWS + lane % FRAGMENT_ROWS;
        let row_vectors = self.quantization.shortcuts.row_vectors;
        if row_vectors == 0 {
            return self.tile.row_offsets(row, lane).map(|offset| (offset.0 / u64::from(VECTOR)) as u32);
        }
        array::from_fn(|i| {
            let row = self.tile.row + (2 * i as u32 + lane / FRAGMENT_ROWS).min(A::ROW_BLOCKS - 1) * A::TEAM_ROWS + row;
            if row < self.tile.destination.pixels.rows { row * row_vectors } else { u32::MAX }
        })
    }

    /// The offset in vectors of a `row` of a row block, among the `rows` that the lanes hold. A dropped one is all ones.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn row(rows: [u32; 2], block: u32, row: u32) -> u32 {
        warp::shuffle(rows[block as usize / 2], block % 2 * FRAGMENT_ROWS + row)
    }

    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn vector_places(rows: [u32; 2], lane: u32) -> Places {
        let mut places = Places { rows: Default::default(), column: lane % Self::ROW_VECTORS * VECTOR };
        for i in 0..A::ROW_BLOCKS * Self::STRIPS {
            let (block, index) = (i / Self::STRIPS, i % Self::STRIPS);
            places.rows[block as usize][index as usize] = Self::row(rows, block, Self::vector_row(index, lane));
        }
        places
    }

    /// The address of one of the warp's columns in the first pixel of a tensor with the result's strides.
    fn first_vector(&self, tensor: Global<u8>, column: u32) -> Global<Vector> {
        // LLVM would otherwise add the column to each row's address.
        opaque_copy(tensor.offset(self.tile.destination.channel(self.tile.column.after(column)))).cast()
    }

    /// The address in such a tensor of the lane's vector number `index`, over all subtiles, and whether it exists.
    fn vector(&self, tensor: Global<u8>, places: &Places, index: u32) -> (Global<Vector>, bool) {
        let (subtile, first) = (index / Self::STRIPS, self.first_vector(tensor, places.column));
        let row = places.rows[(subtile / Self::ACROSS) as usize][(index % Self::STRIPS) as usize];
        let skip = subtile % Self::ACROSS * Self::SUBTILE;
        let address = first.offset(row.into()).offset((skip / VECTOR).into());
        (address, (row != u32::MAX) & (places.column + skip < self.tile.columns()))
    }
}
