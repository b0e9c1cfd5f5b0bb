//! Fused attention on any pattern and any GPU: `softmax(scale · QKᵀ + bias) · V`, gathered through the caches.
//!
//! A subwarp takes a [segment](super::segments) of a row in one head, and its lanes share the depth. It keeps that row
//! of one operand in registers and gathers the rows of two others for each entry, several entries at a time.
//! No score is stored: the [`forward`] pass is an online softmax, and the [`backward`] pass computes the scores again.
//!
//! A kernel's [`indexing`] finds the entries in lists or, for a mask or blocks, works them out. A *plain* run has dot
//! products for scores, and no bias, dropout or result by entry. On lists it has leaner kernels of its own.
//!
//! Where a pattern has dense [`tiles`], other kernels may take those on the tensor cores.
//!
//! Operands come in pairs. The first of a pair has the keys' depth, and the second the values'.
//!
//! | Launch | Segments of | Own | Gathered | Results |
//! |---|---|---|---|---|
//! | Forward | Rows | Q | K, V | O |
//! | dQ | Rows | Q, dO | K, V | dQ |
//! | dK and dV | Columns | K, V | Q, dO | dK, dV |

pub mod backward;
pub mod dropout;
mod entries;
pub mod forward;
mod fragment;
pub mod indexing;
pub mod tiles;

use self::dropout::Dropout;
use self::indexing::{Indexing, Structure};
use super::dense::Dense;
use super::segments::{Segment, Subwarps};
use crate::gemm::epilogue::values::Values;
use crate::prelude::*;

const THREADS: u32 = 128;

/// What a kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The output, or its partials.
    Forward,
    /// The output of the rows that were cut.
    Merge,
    /// The weights, from the scores.
    Weights,
    /// The gradients of Q and of the bias.
    QueryGradient,
    /// The gradients of K and V.
    KeyValueGradients,
}

/// What the planner knows of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    /// What it computes.
    pub role: Role,
    /// The type of the dense operands.
    pub dtype: DType,
    /// The elements in one load: 1, or 16 bytes of them.
    pub elements: u32,
    /// The loads with which a lane reads its part of a row.
    pub loads: u32,
    /// The entries whose rows are in flight together. With fewer, a thread needs fewer registers.
    pub batch: u32,
    /// That of a kernel for [`tiles`], and none for one that gathers.
    pub tile: Option<TileSpec>,
    /// Whether its indexing is [`indexing::Implicit`].
    pub is_implicit: bool,
    /// Whether it takes only plain runs.
    pub is_plain: bool,
}

impl Spec {
    /// That of a kernel that gathers, with this indexing.
    pub const fn gathering<I: Indexing>(role: Role, dtype: DType, [elements, loads, batch]: [usize; 3]) -> Self {
        let (elements, loads, batch) = (elements as u32, loads as u32, batch as u32);
        Self { role, dtype, elements, loads, batch, tile: None, is_implicit: I::IS_IMPLICIT, is_plain: I::IS_PLAIN }
    }
}

/// What it also knows of a kernel for [`tiles`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileSpec {
    /// The longest row.
    pub depth: u32,
    /// The shared memory of a block.
    pub shared_bytes: u32,
}

/// The argument of every kernel that gathers.
///
/// A subwarp's loads cover both depths, and the rows of all matrices suit [`Dense::vector`], except those that an
/// additive score has in place of Q and K. With vectors of several elements, all rows are under 2 GiB apart. What a launch does not use may be null.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The segments, in every head of the results.
    pub work: Subwarps,
    /// The operands that have a row for each segment's.
    pub own: [Dense; 2],
    /// The operands that have a row for each of `sources`.
    pub gathered: [Dense; 2],
    /// The gradients of the own operands.
    pub gradients: [Dense; 2],
    /// The output, which the backward pass reads.
    pub output: Dense,
    /// The bias. Its data is null if there is none.
    pub bias: Values,
    /// The weights in f32 or, backward, the bias's gradient. Its data is null if they are not wanted.
    pub by_entry: Values,
    /// Each entry's row of the gathered operands, in the segments' order.
    pub sources: Global<u32>,
    /// Each of those entries' position in the pattern, or null if that is its index or nothing depends on it.
    pub positions: Global<u32>,
    /// The segment of each slot.
    pub pieces: Global<Segment>,
    /// Rows × `all_heads`. It may be null in a forward pass without weights.
    pub log_sum_exp: Global<f32>,
    /// Forward, the normalizers' maxima and sums, as slots × heads. Backward, the log-sum-exp and dO · O, as rows × heads.
    pub statistics: Global<[f32; 2]>,
    /// The partials of each result, as slots × heads × depth, aligned to 16 bytes.
    pub partials: [Global<f32>; 2],
    /// The dropout.
    pub dropout: Dropout,
    /// The depths of the keys and of the values.
    pub depths: [u32; 2],
    /// The query heads that share a key head.
    pub group: Divisor,
    /// The factor of a dot product, or of an additive score's sum.
    pub scale: f32,
    /// Nonzero if the score is `LeakyReLU(scale · (q + k) + bias)`, where the keys' depth is 1.
    pub additive: u32,
    /// That function's slope below zero.
    pub negative_slope: f32,
    /// What a kernel with implicit indexing has in place of lists of entries.
    pub structure: Structure,
    /// The query heads before the launch's first, which have other patterns. Only dropout and `log_sum_exp` count them.
    pub first_head: u32,
    /// The query heads of all patterns.
    pub all_heads: u32,
}

impl Params {
    /// Itself in a plain run, with constants for what that lacks, so that the compiler drops their code and registers.
    fn as_plain(&self) -> Self {
        let (null, dropout) = (Values::zeroed(), Dropout::zeroed());
        Self { bias: null, by_entry: null, positions: Global::zeroed(), dropout, additive: 0, ..*self }
    }

    /// The log-sum-exp of a row in one of the launch's heads.
    fn log_sum_exp_at(&self, row: u32, head: u32) -> Global<f32> {
        self.log_sum_exp.offset(u64::from(row) * u64::from(self.all_heads) + u64::from(self.first_head + head))
    }
}
