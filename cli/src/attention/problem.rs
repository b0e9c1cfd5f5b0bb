//! The sizes of a legal attention, as the report gives them, and what follows from them.

use anyhow::Result;
use serde::Serialize;
use warpweft::{Attention, Pattern};

use super::flags::{Flags, Pass};
use crate::options::spelling;
use crate::pattern::{Extent, heads_and_depth, resized, rows_in};
use crate::report::{Facts, Rows};
use crate::require;
use crate::tensor::Shape;
use crate::timing::Work;

#[derive(Serialize)]
pub struct Problem {
    pub pass: Pass,
    pattern: Shape,
    patterns: usize,
    /// Of all patterns together.
    pub entries: usize,
    q: Shape,
    k: Shape,
    v: Shape,
    pub output: Shape,
    pub bias: Option<Shape>,
    heads: usize,
    key_heads: usize,
    pub heads_axis: usize,
    depth: usize,
    value_depth: usize,
    scale: f64,
    negative_slope: Option<f64>,
    dropout: f64,
    pub seed: u64,
    dtype: String,
}

/// A mask has a row for each of Q's, and a column for each of K's.
pub fn extent_of_mask(flags: &Flags, q: &Shape, k: &Shape) -> Result<Extent> {
    let rows = |name: &str, shape: &Shape| {
        let rows = rows_in(shape, flags.heads_axis.into());
        require!(rows.is_some(), "{name} has the shape {shape}, but must have 2 axes, or 3 with heads");
        Ok(rows.unwrap_or_default())
    };
    Ok(Extent { shape: [rows("Q", q)?, rows("K", k)?], is_inferred: false })
}

impl Problem {
    /// It lacks [its entries](Self::with_entries_of).
    pub fn new(flags: &Flags, extent: Extent, [q, k, v]: [&Shape; 3], bias: Option<&Shape>) -> Result<Self> {
        let heads_axis = usize::from(flags.heads_axis);
        let [heads, depth] = heads_and_depth("Q", q, extent, 0, heads_axis)?;
        let [key_heads, key_depth] = heads_and_depth("K", k, extent, 1, heads_axis)?;
        let [value_heads, value_depth] = heads_and_depth("V", v, extent, 1, heads_axis)?;
        require!(depth == key_depth, "the depth, which is the last axis, is {depth} in Q but {key_depth} in K");
        require!(
            key_heads == value_heads,
            "K has {key_heads} heads and V has {value_heads}, but they must have as many"
        );
        require!(
            depth == 1 || flags.negative_slope.is_none(),
            "Q and K have the depth {depth}, but with --negative-slope it must be 1"
        );
        Ok(Self {
            pass: flags.pass,
            pattern: Shape(extent.shape.into()),
            patterns: 1,
            entries: 0,
            q: q.clone(),
            k: k.clone(),
            v: v.clone(),
            output: resized(q, heads_axis, [extent.shape[0], value_depth]),
            bias: bias.cloned(),
            heads,
            key_heads,
            heads_axis,
            depth,
            value_depth,
            scale: flags.scale.unwrap_or((depth as f64).sqrt().recip()),
            negative_slope: flags.negative_slope,
            dropout: flags.dropout,
            seed: flags.seed,
            dtype: spelling(flags.options.dtype),
        })
    }

    /// The same on a `stack` of so many `patterns`.
    pub fn with_entries_of(self, stack: &Pattern, patterns: usize) -> Result<Self> {
        let problem = Self { patterns, entries: stack.len(), ..self };
        let (entries, by_entry) = (problem.entries, problem.by_entry());
        if let Some(bias) = &problem.bias {
            require!(
                bias[..] == [entries] || *bias == by_entry,
                "the bias is {bias}, but must be {entries} or {by_entry}"
            );
        }
        Ok(problem)
    }

    /// The shape of a tensor with a value for each head of a pattern, and each entry.
    pub fn by_entry(&self) -> Shape {
        let heads = self.heads / self.patterns;
        Shape(if self.heads_axis == 0 { vec![heads, self.entries] } else { vec![self.entries, heads] })
    }

    pub fn describe(&self, pattern: &Pattern) -> Attention {
        let attention = Attention::new(pattern, self.depth).value_depth(self.value_depth).scale(self.scale);
        let attention = attention.heads(self.heads).key_heads(self.key_heads).heads_side_by_side(self.heads_axis == 1);
        let attention = self.negative_slope.into_iter().fold(attention.dropout(self.dropout), Attention::additive);
        if self.bias.as_ref().is_some_and(|bias| bias.len() == 1) { attention.bias_strides([0, 1]) } else { attention }
    }

    /// What the reference's softmax of a typical row costs, in products.
    pub fn row_cost(&self) -> usize {
        /// An entry's exponentials, and finding its rows.
        const ENTRY: usize = 64;
        self.entries.div_ceil(self.pattern[0].max(1) * self.patterns).saturating_mul(self.depth + ENTRY)
    }

    /// For elements of so many bytes. The backward pass computes the scores again, and that counts once.
    pub fn work(&self, element_bytes: usize) -> Work {
        let dense: f64 = [&self.q, &self.k, &self.v, &self.output].iter().map(|shape| shape.elements() as f64).sum();
        let (bias, scores) = (self.bias.as_ref().map_or(0, Shape::elements) as f64, self.by_entry().elements() as f64);
        let (elements, products) = match self.pass {
            Pass::Forward => (dense + bias, self.depth + self.value_depth),
            Pass::Backward => {
                (2.0 * dense + if bias > 0.0 { bias + scores } else { 0.0 }, 3 * self.depth + 2 * self.value_depth)
            }
        };
        Work { flops: 2.0 * scores * products as f64, bytes: elements * element_bytes as f64 }
    }
}

impl Facts for Problem {
    fn add_to(&self, rows: &mut Rows) {
        let Self { pattern, entries, q, k, v, output, scale, dropout, dtype, .. } = self;
        let pass = if self.pass == Pass::Backward { "gradients of " } else { "" };
        rows.add("problem", format_args!("{pass}Q {q}, K {k}, V {v} -> {output}, {dtype}"));
        let options = [
            (self.patterns > 1).then(|| format!(", in {} patterns", self.patterns)),
            self.bias.as_ref().map(|bias| format!(", bias {bias}")),
            self.negative_slope.map(|slope| format!(", additive with slope {slope:?}")),
            (*dropout > 0.0).then(|| format!(", dropout {dropout:?}")),
        ];
        let options: String = options.into_iter().flatten().collect();
        rows.add("", format_args!("{entries} entries of {pattern}, scale {scale:?}{options}"));
    }
}
