//! Fused attention at a pattern's entries.

use std::sync::Arc;

use candle_core::{DType, Error, Result, Shape, Tensor, bail};
use warpweft::AttentionOperand::{self, *};
use warpweft::{AttentionOperands, AttentionPass, AttentionPlan, RawStream, Storage, Untyped};

use super::{Pattern, batch_and_depth};
use crate::operation::{Backward, Call, Gradients, Operands, Operation, alignment, apply, apply_each};

const DENSE: [AttentionOperand; 8] =
    [Query, Key, Value, Output, QueryGradient, KeyGradient, ValueGradient, OutputGradient];
/// What each part of a workspace is aligned to.
const WORKSPACE_ALIGNMENT: usize = 16;

/// The options of [`Pattern::attention`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct AttentionConfig {
    /// The bits of each number.
    scale: Option<u64>,
    negative_slope: Option<u64>,
}

impl AttentionConfig {
    /// Dot products, scaled by 1 / √depth.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the factor of the dot products.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale.to_bits()), ..self }
    }

    /// Uses GAT's score, LeakyReLU(scale · (q + k) + bias), on a query and a key of depth 1.
    pub fn additive(self, negative_slope: f64) -> Self {
        Self { negative_slope: Some(negative_slope.to_bits()), ..self }
    }
}

impl Pattern {
    /// softmax(scale · `query` · `key`ᵀ + `bias`) · `value` at the entries, keeping nothing for any of them.
    ///
    /// The query is rows×depth, and the key and the value are columns×depth. Each may have a leading axis of heads, of
    /// which the key and the value may have fewer. The bias is broadcast to the query's heads, or to those of one
    /// pattern of a [stack](Self::stack), and the entries.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit the pattern, a depth is over 256, or the tensors are not all bf16, f16 or f32 on its
    /// device.
    pub fn attention(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        bias: Option<&Tensor>,
        config: &AttentionConfig,
    ) -> Result<Tensor> {
        let ((heads, depth), (key_heads, value_depth)) =
            (batch_and_depth("the query", query)?, batch_and_depth("the value", value)?);
        let [rows, columns] = self.shape();
        self.require("the query", query, &[heads, &[rows, depth]].concat())?;
        self.require("the key", key, &[key_heads, &[columns, depth]].concat())?;
        self.require("the value", value, &[key_heads, &[columns, value_depth]].concat())?;
        if config.negative_slope.is_some() && depth != 1 {
            bail!("the query's depth is {depth}, but must be 1 for an additive score");
        }
        let by_entry: Vec<_> = heads.iter().map(|heads| heads / self.0.parts).chain([self.len()]).collect();
        let bias = bias.map(|bias| bias.broadcast_as(by_entry)?.contiguous()).transpose()?;
        let attention = Attention {
            pattern: self.clone(),
            sizes: Sizes {
                config: *config,
                heads: [heads, key_heads].map(|axis| axis.iter().product()),
                depths: [depth, value_depth],
            },
            pass: AttentionPass::Forward,
            shape: [heads, &[rows, value_depth]].concat().into(),
        };
        let (query, key, value) = (query.contiguous()?, key.contiguous()?, value.contiguous()?);
        apply(attention, [Some(&query), Some(&key), Some(&value), bias.as_ref()])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sizes {
    config: AttentionConfig,
    /// Of the query, and of the key and the value.
    heads: [usize; 2],
    /// Of the query and the key, and of the value.
    depths: [usize; 2],
}

/// All that a plan depends on, besides its pattern and its type. The last is the least alignment of any dense operand.
pub(super) type Description = (Sizes, AttentionPass, usize);
pub(super) type Plan = Arc<AttentionPlan<Untyped>>;

/// The forward pass takes Q, K, V and any bias, all contiguous. The backward pass takes the output's gradient after those,
/// runs the forward pass again into its workspace, and gives the gradients of Q, K, V and the bias.
#[derive(Clone)]
struct Attention {
    pattern: Pattern,
    sizes: Sizes,
    pass: AttentionPass,
    /// That of the output.
    shape: Shape,
}

impl Attention {
    /// The addresses of a call, except those in its workspace.
    fn operands(&self, call: &Call<'_>) -> AttentionOperands {
        let mut to = AttentionOperands::default();
        [to.query, to.key, to.value, to.bias, to.output_gradient] = std::array::from_fn(|index| call.operand(index));
        if self.pass == AttentionPass::Forward {
            to.output = call.result(0);
        } else {
            [to.query_gradient, to.key_gradient, to.value_gradient, to.bias_gradient] =
                std::array::from_fn(|index| call.result(index));
        }
        to
    }

    fn plan_pass(&self, pass: AttentionPass, call: &Call<'_>) -> warpweft::Result<Plan> {
        let (shared, at) = (&self.pattern.0, self.operands(call));
        let gradients = at.query_gradient | at.key_gradient | at.value_gradient | at.output_gradient;
        let description = (self.sizes, pass, alignment(at.query | at.key | at.value | at.output | gradients));
        shared.attention.get(description, call, |&(Sizes { config, heads, depths }, pass, alignment)| {
            let it = warpweft::Attention::new(&shared.pattern, depths[0]).value_depth(depths[1]);
            let it = config.scale.into_iter().fold(it.heads(heads[0]), |it, bits| it.scale(f64::from_bits(bits)));
            let it = config.negative_slope.into_iter().fold(it, |it, bits| it.additive(f64::from_bits(bits)));
            let storage = Storage::row_major().alignment(alignment);
            let it = DENSE.into_iter().fold(it.key_heads(heads[1]), |it, operand| it.storage(operand, storage));
            it.plan_untyped(pass, call.dtype, call.dtype, &call.device).map(Arc::new)
        })
    }
}

/// The room that a backward pass gives the forward pass's output and log-sum-exp, at the start of its workspace.
fn result_bytes(forward: &Plan) -> [usize; 2] {
    let bytes = [forward.len_of(Output) * forward.dtype().size(), forward.log_sum_exp_len() * size_of::<f32>()];
    bytes.map(|bytes| bytes.next_multiple_of(WORKSPACE_ALIGNMENT))
}

impl Operation for Attention {
    const NAME: &str = "warpweft-attention";
    /// The forward pass, and any backward one.
    type Plan = (Plan, Option<Plan>);

    fn results(&self, operands: &Operands) -> Vec<(Shape, DType)> {
        if self.pass == AttentionPass::Forward {
            vec![(self.shape.clone(), operands.dtype())]
        } else {
            operands.like(0..4)
        }
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)> {
        let forward = self.plan_pass(AttentionPass::Forward, call)?;
        if self.pass == AttentionPass::Forward {
            return Ok(((forward.clone(), None), forward.workspace_bytes()));
        }
        let (backward, [output, log_sum_exp]) = (self.plan_pass(self.pass, call)?, result_bytes(&forward));
        let bytes = output + log_sum_exp + forward.workspace_bytes().max(backward.workspace_bytes());
        Ok(((forward, Some(backward)), bytes))
    }

    unsafe fn run(
        &self,
        plans @ (forward, backward): &Self::Plan,
        call: &Call<'_>,
        workspace: u64,
        stream: RawStream,
    ) -> warpweft::Result<()> {
        let (mut all, mut inputs) = (self.operands(call), AttentionOperands::default());
        all.workspace = workspace;
        if backward.is_some() {
            let [output, log_sum_exp] = result_bytes(forward).map(|bytes| bytes as u64);
            (all.output, all.log_sum_exp, all.workspace) =
                (workspace, workspace + output, workspace + output + log_sum_exp);
        }
        (inputs.query, inputs.key, inputs.value, inputs.bias) = (all.query, all.key, all.value, all.bias);
        (inputs.output, inputs.log_sum_exp, inputs.workspace) = (all.output, all.log_sum_exp, all.workspace);
        // SAFETY: the caller's contract, and the parts of the workspace do not overlap. The pattern keeps
        // the plans' tables for the runs.
        unsafe {
            self.pattern.0.pattern.track_raw(stream, plans, || {
                forward.run_raw(stream, &inputs)?;
                backward.iter().try_for_each(|backward| backward.run_raw(stream, &all))
            })
        }
    }

    fn gradients(&self, &Backward { operands, gradient, .. }: &Backward<'_>) -> Result<Gradients> {
        if self.pass == AttentionPass::Backward {
            return Err(Error::BackwardNotSupported { op: "a gradient of warpweft-attention" });
        }
        let operands: Operands = operands.iter().chain([Some(&gradient.contiguous()?)]).collect();
        Ok(apply_each(Self { pass: AttentionPass::Backward, ..self.clone() }, operands)?
            .into_iter()
            .map(Some)
            .collect())
    }
}
