//! Attention as the user describes it, and as validated.

use crate::prelude::*;
use crate::problem::constraints::Constraints;
use crate::problem::expectation::Expectation;
use crate::problem::strides::count_fits;
use crate::sparse::problem::import::MAX_ENTRIES;
use crate::sparse::problem::storage::{Matrices, ValueArray, head_count};
use crate::{Algorithm, Pattern, Storage};

/// The longest row of any operand, which one warp holds in registers.
const MAX_DEPTH: usize = 256;

/// Attention at a pattern's entries: softmax(scale · QKᵀ + bias) · V, with no value kept for any entry.
///
/// Q and the output have a row for each of the pattern's rows, and K and V one for each of its columns. Repeated entries
/// count separately. A row that has no entries, or only scores of −∞, gives zeros. Nothing is checked until it is
/// planned.
///
/// ```
/// use warpweft::{Attention, AttentionExtras, Device, Pattern};
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// let pattern = Pattern::coo(&stream, [2, 3], &[0, 0], &[0, 2])?;
/// let plan = Attention::new(&pattern, 1).forward::<f32>(&device)?;
///
/// let (q, k, v) = (stream.upload(&[1.0; 2])?, stream.upload(&[5.0; 3])?, stream.upload(&[1.0, 10.0, 3.0])?);
/// let mut output = stream.zeros(2)?;
/// plan.run(&stream, [&q, &k, &v], &mut output, AttentionExtras::new())?;
/// assert_eq!(stream.download(&output)?, [2.0, 0.0]);
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention {
    pattern: Pattern,
    depth: usize,
    value_depth: Option<usize>,
    heads: usize,
    key_heads: Option<usize>,
    scale: Option<f64>,
    negative_slope: Option<f64>,
    dropout: f64,
    heads_side_by_side: bool,
    /// By [`AttentionOperand`].
    storages: [Option<Storage>; 8],
    bias_strides: Option<[usize; 2]>,
    weight_strides: Option<[usize; 2]>,
    pub(super) constraints: Constraints,
}

/// A pass of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[non_exhaustive]
pub enum AttentionPass {
    /// Computes the output.
    #[display("forward")]
    Forward,
    /// Computes all gradients.
    #[display("backward")]
    Backward,
}

/// A dense operand of attention, whose logical shape is heads × rows × depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AttentionOperand {
    /// Q.
    Query,
    /// K.
    Key,
    /// V.
    Value,
    /// The result.
    Output,
    /// dQ, which by default lies in memory as Q does.
    QueryGradient,
    /// dK, which by default lies in memory as K does.
    KeyGradient,
    /// dV, which by default lies in memory as V does.
    ValueGradient,
    /// The result's gradient, which by default lies in memory as the result does.
    OutputGradient,
}

/// What attention computes, whatever its operands' types and places.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Definition {
    /// Of the queries, and of the keys and values.
    pub heads: [u32; 2],
    /// The same for each pattern of a stack.
    pub part_heads: [u32; 2],
    /// Of the queries and keys, and of the values.
    pub depths: [u32; 2],
    pub scale: f64,
    /// The score is additive if it has one.
    pub negative_slope: Option<f64>,
    pub dropout: f64,
}

/// A legal pass.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub pattern: Pattern,
    pub pass: AttentionPass,
    pub definition: Definition,
    /// By [`AttentionOperand`]. A forward pass's gradients are empty.
    pub dense: [Matrices; 8],
    pub bias: ValueArray,
    /// The weights or, backward, the bias's gradient.
    pub by_entry: ValueArray,
}

/// Heads that have one pattern, and that one launch takes. They are all of them, unless there is a stack or workspace is short.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub pattern: Pattern,
    /// Those of the queries, and of the keys and values.
    pub heads: [u32; 2],
    /// The heads before its own.
    pub first_heads: [u32; 2],
    /// The entries of the patterns before it.
    pub first_entry: u64,
}

impl Part {
    /// Its heads in so many equal `rounds`, for a run that has no value for each entry. They divide its key heads.
    pub fn in_rounds(&self, rounds: u32) -> impl Iterator<Item = Self> {
        let heads = self.heads.map(|heads| heads / rounds);
        (0..rounds).map(move |round| {
            let first_heads = [0, 1].map(|side| self.first_heads[side] + round * heads[side]);
            Self { heads, first_heads, ..self.clone() }
        })
    }
}

/// Whether a pass takes an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Required,
    Optional,
    Refused,
}

impl Attention {
    /// Attention with queries, keys and values of `depth` elements, at most 256, at the entries of `pattern`.
    pub fn new(pattern: &Pattern, depth: usize) -> Self {
        Self {
            pattern: pattern.clone(),
            depth,
            value_depth: None,
            heads: 1,
            key_heads: None,
            scale: None,
            negative_slope: None,
            dropout: 0.0,
            heads_side_by_side: false,
            storages: [None; 8],
            bias_strides: None,
            weight_strides: None,
            constraints: Constraints::default(),
        }
    }

    /// Gives the values and the output another depth than the queries and the keys.
    pub fn value_depth(self, depth: usize) -> Self {
        Self { value_depth: Some(depth), ..self }
    }

    /// Sets the number of heads, over all sequences of a batch. The default is 1. They share the pattern, unless it is
    /// a [stack](Pattern::stack).
    pub fn heads(self, heads: usize) -> Self {
        Self { heads, ..self }
    }

    /// Gives K and V fewer heads, each of which serves as many neighbouring query heads: grouped-query attention.
    pub fn key_heads(self, heads: usize) -> Self {
        Self { key_heads: Some(heads), ..self }
    }

    /// Sets the factor of the dot products. The default is 1 / √depth, or 1 for an [additive](Self::additive) score.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Uses the score of graph attention networks (GAT): LeakyReLU(scale · (q + k) + bias), with this slope below zero.
    /// Q and K then have one element in each row, and the depth is that of the values alone.
    pub fn additive(self, negative_slope: f64) -> Self {
        Self { negative_slope: Some(negative_slope), ..self }
    }

    /// Drops each weight with this probability, and divides the others by that of being kept. Unless it is 0, each run
    /// needs a [seed](crate::AttentionExtras::seed).
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }

    /// Sets whether operands lie by default as rows × heads × depth and entries × heads, as in graph libraries.
    /// Otherwise heads are outermost.
    pub fn heads_side_by_side(self, side_by_side: bool) -> Self {
        Self { heads_side_by_side: side_by_side, ..self }
    }

    /// Sets how a dense operand lies in memory. Its batches are the heads.
    pub fn storage(mut self, operand: AttentionOperand, storage: Storage) -> Self {
        self.storages[operand as usize] = Some(storage);
        self
    }

    /// Sets the bias's elements from one head to the next, and from one entry to the next. With `[0, 1]`, all heads
    /// share one bias.
    pub fn bias_strides(self, strides: [usize; 2]) -> Self {
        Self { bias_strides: Some(strides), ..self }
    }

    /// Sets those strides for the weights and for the bias's gradient, which have an element for every head and entry.
    pub fn weight_strides(self, strides: [usize; 2]) -> Self {
        Self { weight_strides: Some(strides), ..self }
    }

    /// Allows one algorithm only. [`Algorithm::Tiles`] may spread a NaN across a tile, which [`Algorithm::Gather`] never
    /// does.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { constraints: Constraints { algorithm: Some(algorithm), ..self.constraints }, ..self }
    }

    /// Sets the most workspace, in bytes, that a plan may need to cut long rows. With little, those are slow, as few
    /// threads share them. A backward pass needs 8 bytes for each row and head besides. The default is
    /// [`DEFAULT_WORKSPACE_LIMIT`](crate::DEFAULT_WORKSPACE_LIMIT).
    pub fn workspace_limit(self, bytes: usize) -> Self {
        Self { constraints: Constraints { workspace_limit: bytes, ..self.constraints }, ..self }
    }

    pub(crate) fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    pub(crate) fn definition(&self) -> Result<Definition> {
        let &Self { depth, negative_slope, dropout, .. } = self;
        let depths = [if negative_slope.is_some() { 1 } else { depth }, self.value_depth.unwrap_or(depth)];
        for (name, depth) in [("depth", depth), ("values' depth", depths[1])] {
            require!((1..=MAX_DEPTH).contains(&depth), "the {name} is {depth}, but must be from 1 to {MAX_DEPTH}");
        }
        let (heads, key_heads) = (self.heads, self.key_heads.unwrap_or(self.heads));
        require!(
            heads.is_multiple_of(key_heads) && key_heads <= heads,
            "there are {key_heads} key heads, but their number must divide the {heads} heads"
        );
        let parts = self.pattern.parts().len();
        require!(
            key_heads.is_multiple_of(parts),
            "the stack has {parts} patterns, but their number must divide the {key_heads} key heads"
        );
        let scale = self.scale.unwrap_or((depths[0] as f64).sqrt().recip());
        for (name, factor) in [("scale", scale), ("negative slope", negative_slope.unwrap_or(0.0))] {
            require!((factor as f32).is_finite(), "the {name} is {factor:e}, but must be finite in f32");
        }
        require!((0.0..=1.0).contains(&dropout), "the probability of dropout is {dropout}, but must be from 0 to 1");
        let heads = [head_count("heads", heads)?, key_heads as u32];
        let part_heads = heads.map(|heads| (heads as usize / parts) as u32);
        Ok(Definition { heads, part_heads, depths: depths.map(|depth| depth as u32), scale, negative_slope, dropout })
    }

    pub(super) fn validate(&self, pass: AttentionPass, [dtype, bias]: [DType; 2], device: &Device) -> Result<Problem> {
        crate::problem::element::require_unquantized("attention", dtype)?;
        let (pattern, definition, is_forward) = (&self.pattern, self.definition()?, pass == AttentionPass::Forward);
        device.require_same(pattern.device(), "pattern")?;
        require!(dtype != DType::F64, "the operands are f64, but attention takes bf16, f16 or f32");
        ValueArray::require_types(["bias is", "it"], [dtype, bias])?;
        let ([rows, columns], [heads, key_heads]) = (pattern.shape(), definition.heads.map(|heads| heads as usize));
        let [depth, value_depth] = definition.depths.map(|depth| depth as usize);
        require!(count_fits(&[rows as u64, heads as u64], 16), "{rows} rows in {heads} heads overflow 63 bits");

        let operands = [
            (["query", "query's gradient"], [heads, rows, depth]),
            (["key", "key's gradient"], [key_heads, columns, depth]),
            (["value", "value's gradient"], [key_heads, columns, value_depth]),
            (["output", "output's gradient"], [heads, rows, value_depth]),
        ];
        let matrices = |index: usize| {
            let ((names, [heads, rows, depth]), is_gradient) = (operands[index % 4], index >= 4);
            let side_by_side = self.heads_side_by_side.then(|| Storage::strided([depth, heads * depth, 1]));
            let storage = self.storages[index].or(self.storages[index % 4]).or(side_by_side).unwrap_or_default();
            let heads = if is_forward && is_gradient { 0 } else { heads };
            let writable = if is_forward { index == 3 } else { (4..7).contains(&index) };
            Matrices::new(names[index / 4], storage, [heads, rows, depth], dtype, writable)
        };
        let dense: Vec<_> = (0..8).map(matrices).collect::<Result<_>>()?;
        // A run is refused these arrays if the entries are too many, so their sizes must not fail the plan.
        let entries = if pattern.len() <= MAX_ENTRIES { pattern.len() } else { 0 };
        let array = |name, strides: Option<[usize; 2]>, dtypes, writable| {
            let heads = definition.part_heads[0] as usize;
            let strides = strides.or(self.heads_side_by_side.then_some([1, heads]));
            ValueArray::named(name, [heads, entries], strides, dtypes, writable)
        };
        let (name, dtypes) =
            if is_forward { ("array of weights", [DType::F32; 2]) } else { ("bias's gradient", [dtype, bias]) };
        Ok(Problem {
            pattern: pattern.clone(),
            pass,
            definition,
            dense: std::array::from_fn(|index| dense[index]),
            bias: array("bias", self.bias_strides, [dtype, bias], false)?,
            by_entry: array(name, self.weight_strides, dtypes, true)?,
        })
    }
}

impl Problem {
    pub fn dtype(&self) -> DType {
        self.bias.dtypes[0]
    }

    pub fn parts(&self) -> impl Iterator<Item = Part> {
        (0..).zip(self.pattern.parts()).scan(0, |entries, (index, pattern): (u32, _)| {
            let first_entry = std::mem::replace(entries, *entries + pattern.len() as u64);
            Some(Part {
                pattern: pattern.clone(),
                heads: self.definition.part_heads,
                first_heads: self.definition.part_heads.map(|it| index * it),
                first_entry,
            })
        })
    }

    /// The rows of all heads together.
    pub fn head_rows(&self) -> u64 {
        self.pattern.shape()[0] as u64 * u64::from(self.definition.heads[0])
    }

    /// Checks that the entries are few enough for the bias, its gradient and the weights, if a run `has` any.
    pub fn admit_by_entry(&self, has: [bool; 3]) -> Result<()> {
        let mut given = ["a bias", "a bias's gradient", "the weights"].into_iter().zip(has).filter(|&(_, has)| has);
        given.try_for_each(|(name, _)| self.pattern.require_positions(name))
    }

    /// What a run takes: the dense operands, the bias, its gradient, the weights, the log-sum-exp and the seed.
    pub fn arguments(&self) -> [(Expectation, Need); 13] {
        let is_forward = self.pass == AttentionPass::Forward;
        let by_pass = |forward, backward| if is_forward { forward } else { backward };
        let log_sum_exp = Expectation::new("log-sum-exp", DType::F32, self.head_rows(), 4);
        let seed = Expectation::new("seed", DType::F64, 1, 8);
        let others = [
            (self.bias.expected, Need::Optional),
            (Expectation { name: "bias's gradient", ..self.by_entry.expected }, by_pass(Need::Refused, Need::Optional)),
            (
                Expectation { name: "array of weights", ..self.by_entry.expected },
                by_pass(Need::Optional, Need::Refused),
            ),
            (Expectation { writable: is_forward, ..log_sum_exp }, by_pass(Need::Optional, Need::Required)),
            (seed, if self.definition.dropout > 0.0 { Need::Required } else { Need::Optional }),
        ];
        std::array::from_fn(|index| match index {
            0..4 => (self.dense[index].expected, Need::Required),
            4..8 => (self.dense[index].expected, by_pass(Need::Refused, Need::Required)),
            _ => others[index - 8],
        })
    }
}
