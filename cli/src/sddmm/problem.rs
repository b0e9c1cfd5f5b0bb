//! A legal SDDMM's sizes, as the report gives them, and what follows from them.

use anyhow::Result;
use serde::Serialize;
use warpweft::{DType, Pattern, Sddmm, Storage};

use super::flags::{Flags, Pass};
use crate::formats::sparse::Matrix;
use crate::options::spelling;
use crate::pattern::{heads_and_depth, matrices_in, rows_in};
use crate::report::{Facts, Rows};
use crate::require;
use crate::tensor::{Shape, Tensor};
use crate::timing::Work;

#[derive(Serialize)]
pub struct Problem {
    pass: Pass,
    pattern: Shape,
    entries: usize,
    a: Shape,
    b: Shape,
    pub output: Shape,
    pub batches: usize,
    heads_axis: usize,
    pub depth: usize,
    alpha: f64,
    beta: f64,
    scale_by_values: bool,
    dtype: String,
    #[serde(skip)]
    element_bytes: usize,
}

impl Problem {
    pub fn new(flags: &Flags, matrix: &Matrix, a: &Shape, b: &Shape, dtype: DType) -> Result<Self> {
        let heads_axis = usize::from(flags.heads_axis);
        let [in_a, depth] = heads_and_depth("A", a, matrix, 0, heads_axis)?;
        let [in_b, depth_of_b] = heads_and_depth("B", b, matrix, 1, heads_axis)?;
        require!(depth == depth_of_b, "the depth, which is the last axis, is {depth} in A but {depth_of_b} in B");
        require!(
            in_a == in_b || in_a == 1 || in_b == 1,
            "A has {in_a} batches and B has {in_b}, but they must have as many, or one of them a single matrix"
        );
        let (batches, entries) = (if in_a == 1 { in_b } else { in_a }, matrix.row_indices.len());
        for (pass, name, matrices) in [(Pass::A, "A", in_a), (Pass::B, "B", in_b)] {
            require!(
                flags.pass != pass || matrices == batches,
                "{name} is one matrix for {batches} batches, and each has a gradient of its own: give {name} a shape \
                 with {batches} batches, and sum the result over them"
            );
        }
        let mut output = vec![entries];
        if a.len().max(b.len()) == 3 {
            output.insert(heads_axis, batches);
        }
        Ok(Self {
            pass: flags.pass,
            pattern: Shape(vec![matrix.rows, matrix.columns]),
            entries,
            a: a.clone(),
            b: b.clone(),
            output: Shape(output),
            batches,
            heads_axis,
            depth,
            alpha: flags.alpha,
            beta: flags.beta,
            scale_by_values: flags.scale_by_values,
            dtype: spelling(flags.options.dtype),
            element_bytes: dtype.size(),
        })
    }

    pub fn describe(&self, pattern: &Pattern) -> Sddmm {
        let storage = |shape| match (matrices_in(shape, self.heads_axis), self.heads_axis) {
            (1, _) => Storage::row_major().batch_stride(0),
            (_, 0) => Storage::row_major(),
            (heads, _) => Storage::strided([self.depth, heads.max(1).saturating_mul(self.depth), 1]),
        };
        let sddmm = Sddmm::new(pattern, self.depth).batches(self.batches).a(storage(&self.a)).b(storage(&self.b));
        if self.heads_axis == 0 { sddmm } else { sddmm.value_strides([1, self.batches.max(1)]) }
    }

    /// The shape of what the pass computes.
    pub fn result(&self) -> &Shape {
        match self.pass {
            Pass::Forward => &self.output,
            Pass::A => &self.a,
            Pass::B => &self.b,
        }
    }

    /// The logical index of an item of a batch, in a tensor with these counts of both. Items are rows or entries.
    pub fn index_of(&self, [batch, item]: [usize; 2], [batches, items]: [usize; 2]) -> usize {
        if self.heads_axis == 0 { batch * items + item } else { item * batches + batch }
    }

    /// The batch and the item at a logical index of the result, which has so many `items` in each batch.
    pub fn locate(&self, index: usize, items: usize) -> [usize; 2] {
        if self.heads_axis == 0 { [index / items, index % items] } else { [index % self.batches, index / self.batches] }
    }

    /// One row of A or B, as a batch sees it.
    pub fn row_of<'a, T>(&self, Tensor { shape, values }: &'a Tensor<T>, batch: usize, row: usize) -> &'a [T] {
        let rows = rows_in(shape, self.heads_axis).expect("an operand is a matrix, or a batch of them");
        let matrices = matrices_in(shape, self.heads_axis);
        &values[self.index_of([batch % matrices, row], [matrices, rows]) * self.depth..][..self.depth]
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
        let bytes = if self.result().elements() == 0 { 0 } else { self.bytes() };
        Work { flops: 2.0 * outputs as f64 * self.depth as f64, bytes: bytes as f64 }
    }
}

impl Facts for Problem {
    fn add_to(&self, rows: &mut Rows) {
        let Self { pattern, entries, a, b, output, alpha, beta, dtype, .. } = self;
        let pass = match self.pass {
            Pass::Forward => "",
            Pass::A => "A's gradient of ",
            Pass::B => "B's gradient of ",
        };
        rows.add("problem", format_args!("{pass}{a} * {b} -> {output}, {dtype}"));
        let scaled = if self.scale_by_values { ", scaled by the values" } else { "" };
        rows.add("", format_args!("{entries} entries of {pattern}, alpha {alpha:?}, beta {beta:?}{scaled}"));
    }
}
