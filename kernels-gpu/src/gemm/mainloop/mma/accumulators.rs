//! A warp's accumulators for `mma.sync`, and the products of fragments that add to them.

use crate::gemm::tf32x3::{Halves, corrected};
use crate::instr::mma::{Format, Operand, multiply_add, multiply_add_k8, multiply_add_m8};
use crate::prelude::*;
use crate::tile::bytes::{E4M3_SHRINKAGE, fp8_as_f16};

/// `ROWS` × `COLUMNS` fragments. Those that are never used take no registers.
///
/// The tensor cores truncate as they add. So in [3xTF32](crate::gemm::tf32x3) they accumulate only the corrections, and
/// the main products are added outside them. So are all products of Ada's FP8, whose sums keep only 14 bits. Before Ada,
/// FP8 is widened to f16, which holds it exactly.
#[derive(Debug)]
pub struct Accumulators<M, const ROWS: usize, const COLUMNS: usize> {
    main: [[[f32; 4]; COLUMNS]; ROWS],
    corrections: [[[f32; 4]; COLUMNS]; ROWS],
    math: PhantomData<M>,
}

impl<M: Math, const ROWS: usize, const COLUMNS: usize> Accumulators<M, ROWS, COLUMNS> {
    /// All zeros.
    pub const ZEROS: Self =
        Self { main: [[[0.0; 4]; COLUMNS]; ROWS], corrections: [[[0.0; 4]; COLUMNS]; ROWS], math: PhantomData };
    const IS_TF32X3: bool = matches!(M::ARITHMETIC, Arithmetic::Tf32x3);
    const IS_WIDENED: bool = matches!(M::ARITHMETIC, Arithmetic::Fp8) && !M::HAS_FP8_MMA;
    /// Whether A, and B, is E5M2.
    const IS_E5M2: [bool; 2] =
        [matches!(M::Operand::FORMAT, Format::E5m2), matches!(M::Operand::B_FORMAT, Format::E5m2)];

    /// Adds the product of a fragment of A and one of B to fragment `j` of row `i`.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    pub unsafe fn add(&mut self, [i, j]: [usize; 2], a: [u32; 4], b: [u32; 2]) {
        if const { is_before_ampere(M::MMA_TIER) } {
            self.add_k8([i, j], [a[0], a[1]], b[0]);
            return self.add_k8([i, j], [a[2], a[3]], b[1]);
        }
        if M::HAS_FP8_MMA {
            let mut products = [0.0; 4];
            multiply_add::<M::Operand>(&mut products, a, b);
            self.main[i][j] = array::from_fn(|e| self.main[i][j][e] + products[e]);
            return;
        }
        if const { Self::IS_WIDENED } {
            for k in 0..2 {
                let [upper, lower] = [0, 1].map(|half| fp8_as_f16(Self::IS_E5M2[0], a[2 * k + half]));
                let (a, b) = ([upper[0], lower[0], upper[1], lower[1]], fp8_as_f16(Self::IS_E5M2[1], b[k]));
                multiply_add::<half::f16>(&mut self.main[i][j], a, b);
            }
            return;
        }
        if !Self::IS_TF32X3 {
            return multiply_add::<M::Operand>(&mut self.main[i][j], a, b);
        }
        let (a, b, mut products) = (Halves::of(a), Halves::of(b), [0.0; 4]);
        multiply_add::<M::Operand>(&mut products, a.big, b.big);
        multiply_add::<M::Operand>(&mut self.corrections[i][j], a.small, b.big);
        multiply_add::<M::Operand>(&mut self.corrections[i][j], a.big, b.small);
        for e in 0..4 {
            self.main[i][j][e] += products[e];
        }
    }

    /// Like [`Self::add`], for fragments of f16 or of integers that are half as long along K.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    pub unsafe fn add_k8(&mut self, [i, j]: [usize; 2], a: [u32; 2], b: u32) {
        let acc = &mut self.main[i][j];
        if const { matches!(M::ARITHMETIC, Arithmetic::Int8) } {
            let upper = multiply_add_m8::<M::Operand>([acc[0], acc[1]], a[0], b);
            *acc = bytemuck::cast([upper, multiply_add_m8::<M::Operand>([acc[2], acc[3]], a[1], b)]);
        } else {
            multiply_add_k8(acc, a, b);
        }
    }

    /// Adds the products of a fragment of A and each of B to row `i`.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    pub unsafe fn add_row(&mut self, i: usize, a: [u32; 4], b: &[[u32; 2]; COLUMNS]) {
        for j in 0..COLUMNS {
            self.add([i, j], a, b[j]);
        }
    }

    /// Element `e` of a fragment, which is laid out as in [`multiply_add`].
    pub fn get(&self, i: usize, j: usize, e: usize) -> f32 {
        if Self::IS_WIDENED {
            let growth = |operand: usize| if Self::IS_E5M2[operand] { 1.0 } else { E4M3_SHRINKAGE };
            return self.main[i][j][e] * (growth(0) * growth(1));
        }
        if Self::IS_TF32X3 { corrected(self.main[i][j][e], self.corrections[i][j][e]) } else { self.main[i][j][e] }
    }

    /// Every element.
    pub fn totals(&self) -> [[[f32; 4]; COLUMNS]; ROWS] {
        let mut totals = self.main;
        for i in 0..if Self::IS_TF32X3 || Self::IS_WIDENED { ROWS } else { 0 } {
            for e in 0..4 * COLUMNS {
                totals[i][e / 4][e % 4] = self.get(i, e / 4, e % 4);
            }
        }
        totals
    }
}
