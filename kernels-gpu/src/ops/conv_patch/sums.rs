//! A warp's sums, and the products of fragments that add to them.

use core::marker::PhantomData;

use crate::instr::mma::multiply_add;
use crate::tile::product::{Arithmetic, Product, low_halves};

/// `DOWN` × `ACROSS` fragments.
///
/// A split product keeps the products of its high halves apart from the two small *corrections*. Only those are chained
/// on the tensor cores, which truncate as they add. An operand that is not finite makes them NaN, and they are then
/// dropped, which gives what [`multiply_add_split`](crate::tile::product::multiply_add_split) does.
pub(super) struct Sums<P, const DOWN: usize, const ACROSS: usize> {
    main: [[[f32; 4]; ACROSS]; DOWN],
    corrections: [[[f32; 4]; ACROSS]; DOWN],
    product: PhantomData<P>,
}

impl<P: Product, const DOWN: usize, const ACROSS: usize> Sums<P, DOWN, ACROSS> {
    pub const ZEROS: Self =
        Self { main: [[[0.0; 4]; ACROSS]; DOWN], corrections: [[[0.0; 4]; ACROSS]; DOWN], product: PhantomData };
    const IS_SPLIT: bool = matches!(P::ARITHMETIC, Arithmetic::SplitTf32);

    /// Adds a step's products to row `i` of the fragments.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    pub unsafe fn add(&mut self, i: usize, rows: [u32; 4], columns: &[[u32; 2]; ACROSS]) {
        for j in 0..ACROSS {
            if !Self::IS_SPLIT {
                multiply_add::<P::Operand>(&mut self.main[i][j], rows, columns[j]);
                continue;
            }
            let mut products = [0.0; 4];
            multiply_add::<P::Operand>(&mut products, rows, columns[j]);
            multiply_add::<P::Operand>(&mut self.corrections[i][j], low_halves(rows), columns[j]);
            multiply_add::<P::Operand>(&mut self.corrections[i][j], rows, low_halves(columns[j]));
            for e in 0..4 {
                self.main[i][j][e] += products[e];
            }
        }
    }

    /// Element `e` of a fragment, which is laid out as in [`multiply_add`].
    pub fn get(&self, i: usize, j: usize, e: usize) -> f32 {
        let (main, correction) = (self.main[i][j][e], self.corrections[i][j][e]);
        if Self::IS_SPLIT && correction.is_finite() { main + correction } else { main }
    }
}
