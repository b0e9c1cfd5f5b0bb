//! A legal SDDMM's sizes, as the report gives them, and what follows from them.

use anyhow::Result;
use serde::Serialize;
use warpweft::{DType, Pattern, Sddmm, Storage};

use super::flags::Flags;
use crate::formats::mtx::Matrix;
use crate::options::spelling;
use crate::report::{Facts, Rows};
use crate::require;
use crate::tensor::Shape;
use crate::timing::Work;

#[derive(Serialize)]
pub struct Problem {
    pattern: Shape,
    entries: usize,
    a: Shape,
    b: Shape,
    pub output: Shape,
    pub batches: usize,
    depth: usize,
    alpha: f64,
    beta: f64,
    scale_by_values: bool,
    dtype: String,
    #[serde(skip)]
    element_bytes: usize,
}

impl Problem {
    pub fn new(flags: &Flags, matrix: &Matrix, a: &Shape, b: &Shape, dtype: DType) -> Result<Self> {
        for (name, shape, rows, axis) in [("A", a, matrix.rows, "rows"), ("B", b, matrix.columns, "columns")] {
            require!(
                matches!(shape[..], [actual, _] | [_, actual, _] if actual == rows),
                "{name} has the shape {shape}, but must be {rows} x depth or batch x {rows} x depth, as the pattern \
                 has {rows} {axis}"
            );
        }
        let [depth, depth_of_b] = [a, b].map(|shape| shape[shape.len() - 1]);
        require!(depth == depth_of_b, "the depth, which is the last axis, is {depth} in A but {depth_of_b} in B");
        let [in_a, in_b] = [a, b].map(matrices_in);
        require!(
            in_a == in_b || in_a == 1 || in_b == 1,
            "A has {in_a} batches and B has {in_b}, but they must have as many, or one of them a single matrix"
        );
        let (batches, entries) = (if in_a == 1 { in_b } else { in_a }, matrix.indices.len());
        Ok(Self {
            pattern: Shape(vec![matrix.rows, matrix.columns]),
            entries,
            a: a.clone(),
            b: b.clone(),
            output: Shape(if a.len().max(b.len()) == 3 { vec![batches, entries] } else { vec![entries] }),
            batches,
            depth,
            alpha: flags.alpha,
            beta: flags.beta,
            scale_by_values: flags.scale_by_values,
            dtype: spelling(flags.options.dtype),
            element_bytes: dtype.size(),
        })
    }

    pub fn describe(&self, pattern: &Pattern) -> Sddmm {
        let packed = Storage::row_major();
        let storage = |shape| if matrices_in(shape) == 1 { packed.batch_stride(0) } else { packed };
        Sddmm::new(pattern, self.depth).batches(self.batches).a(storage(&self.a)).b(storage(&self.b))
    }

    /// The size of all of its dense tensors together.
    pub fn bytes(&self) -> usize {
        let factors = if self.scale_by_values { self.output.elements() } else { 0 };
        let elements = [&self.a, &self.b, &self.output].map(Shape::elements);
        elements.into_iter().fold(factors, usize::saturating_add).saturating_mul(self.element_bytes)
    }

    /// Only the products at the pattern's entries count, whatever a tile kernel multiplies.
    pub fn work(&self) -> Work {
        let outputs = self.output.elements();
        let bytes = if outputs == 0 { 0 } else { self.bytes() };
        Work { flops: 2.0 * outputs as f64 * self.depth as f64, bytes: bytes as f64 }
    }

    /// What the reference spends on one output, in products.
    pub fn reference_cost(&self) -> usize {
        /// Finding an entry's row takes a binary search.
        const LOCATING: usize = 32;
        self.depth + LOCATING
    }
}

/// The matrices in an operand. A single one serves every batch.
pub fn matrices_in(operand: &Shape) -> usize {
    if operand.len() == 3 { operand[0] } else { 1 }
}

impl Facts for Problem {
    fn add_to(&self, rows: &mut Rows) {
        let Self { pattern, entries, a, b, output, alpha, beta, dtype, .. } = self;
        rows.add("problem", format_args!("{a} * {b} -> {output}, {dtype}"));
        let scaled = if self.scale_by_values { ", scaled by the values" } else { "" };
        rows.add("", format_args!("{entries} entries of {pattern}, alpha {alpha:?}, beta {beta:?}{scaled}"));
    }
}
