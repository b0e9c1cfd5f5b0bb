//! A convolution and the normalisation of its result, as one operation.

use candle_core::{DType, Error, Result, Shape, Tensor};
use warpweft::{Conv, ConvNorm, ConvNormPlan, ConvOperands, EpilogueKind, Norm, Operand, Pass, RawStream, Untyped};

use super::pass::{Convolution, placed};
use super::tuning::Tuning;
use super::{CACHED_PLANS, ConvConfig, ConvEpilogue};
use crate::layout::in_logical_order;
use crate::norm::{self, Kind, NormConfig, Normalization};
use crate::operation::{Backward, Call, Gradients, Operands, Operation, alignment, apply_saving};
use crate::plans::Plans;

/// A convolution's filter, its bias and its configuration.
pub type ConvLayer<'a> = (&'a Tensor, Option<&'a Tensor>, &'a ConvConfig);

/// [`batch_norm_training`](crate::batch_norm_training) of [`conv`](crate::conv()). Where it is faster, the convolution's
/// epilogue finds the statistics, which saves a pass over memory.
///
/// # Errors
///
/// As those two.
pub fn conv_batch_norm_training(
    input: &Tensor,
    layer: ConvLayer<'_>,
    weight: &Tensor,
    bias: &Tensor,
    residual: Option<&Tensor>,
    config: &NormConfig,
) -> Result<(Tensor, Tensor, Tensor)> {
    norm::with_batch_statistics(normalize(Kind::Training, input, layer, [weight, bias], residual, config)?)
}

/// The same for [`group_norm`](crate::group_norm).
///
/// # Errors
///
/// As that and [`conv`](crate::conv()).
pub fn conv_group_norm(
    input: &Tensor,
    layer: ConvLayer<'_>,
    groups: usize,
    weight: &Tensor,
    bias: &Tensor,
    residual: Option<&Tensor>,
    config: &NormConfig,
) -> Result<Tensor> {
    Ok(normalize(Kind::Group(groups), input, layer, [weight, bias], residual, config)?.0)
}

fn normalize(
    kind: Kind,
    input: &Tensor,
    (filter, conv_bias, conv_config): ConvLayer<'_>,
    parameters: [&Tensor; 2],
    residual: Option<&Tensor>,
    config: &NormConfig,
) -> Result<(Tensor, Vec<Tensor>)> {
    let (conv, layout) = (conv_config.describe(input.dims(), filter.dims()), conv_config.result_layout(input));
    let shape = conv.shape_of(Operand::Output).map_err(Error::wrap)?;
    // With one image, a bias for each image has the same values.
    let conv_bias = conv_bias.map(Tensor::contiguous).transpose()?;
    ConvEpilogue { bias: conv_bias.as_ref(), ..ConvEpilogue::new() }.require_channels(1, shape[1])?;
    let (norm, others) = Normalization::forward(kind, (&shape, layout, input.dtype()), parameters, residual, config)?;
    let conv = Convolution::new(conv, conv_config.clone(), Pass::Forward, layout)?;

    let of_norm = [Some(input)].into_iter().chain(others.iter()).chain(std::iter::repeat(None)).take(FILTER);
    let operands: Operands = of_norm.chain([Some(filter), conv_bias.as_ref()]).collect();
    let (output, saved) = apply_saving(Normalized { conv, norm }, operands)?;
    Ok((in_logical_order(&output, layout)?, saved))
}

// The operands are the normalisation's, with the convolution's input in place of its own, and then these.
const FILTER: usize = norm::OPERANDS;
const CONV_BIAS: usize = FILTER + 1;

/// Its results are the normalisation's, and last the convolution's.
struct Normalized {
    conv: Convolution,
    norm: Normalization,
}

impl Normalized {
    fn convolved(&self, call: &Call<'_>) -> u64 {
        call.result(self.norm.results(call.operands).len())
    }
}

impl Operation for Normalized {
    const NAME: &str = "warpweft-conv-norm";
    type Plan = ConvNormPlan<Untyped>;

    fn results(&self, operands: &Operands) -> Vec<(Shape, DType)> {
        let (mut results, convolved) = (self.norm.results(operands), (self.conv.shape.clone(), operands.dtype()));
        results[0] = convolved.clone();
        results.push(convolved);
        results
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)> {
        static PLANS: Plans<(Conv, Norm, Tuning), ConvNormPlan<Untyped>> = Plans::new(CACHED_PLANS);
        let conv = placed(placed(self.conv.conv.clone(), Operand::Input, call, 0), Operand::Filter, call, FILTER);
        let conv =
            if call.operands.get(CONV_BIAS).is_some() { conv.epilogue(EpilogueKind::new().bias()) } else { conv };
        let (convolved, at) = (self.convolved(call), self.norm.addresses(call));
        let (conv, norm) = (
            conv.alignment(Operand::Output, alignment(convolved)),
            self.norm.aligned(convolved | at.output | at.residual),
        );
        let plan = PLANS.get((conv, norm, self.conv.config.tuning.clone()), call, |(conv, norm, tuning)| {
            let (both, dtype) = (ConvNorm::new(conv.clone(), norm.clone()), call.dtype);
            match *tuning == Tuning::default() {
                true => both.plan_untyped(dtype, dtype, &call.device),
                false => tuning.fastest(both.rank(dtype, dtype, &call.device)?, call)?.plan(),
            }
        })?;
        let bytes = plan.workspace_bytes();
        Ok((plan, bytes))
    }

    unsafe fn run(
        &self,
        plan: &Self::Plan,
        call: &Call<'_>,
        workspace: u64,
        stream: RawStream,
    ) -> warpweft::Result<()> {
        let mut conv = ConvOperands::new(call.operand(0), call.operand(FILTER), self.convolved(call));
        (conv.bias, conv.workspace) = (call.operand(CONV_BIAS), workspace);
        let mut norm = self.norm.addresses(call);
        (norm.input, norm.workspace) = (conv.output, workspace);
        // SAFETY: the caller's contract. The shapes of all operands were checked against the convolution's.
        unsafe { plan.run_raw(stream, &conv, &norm) }
    }

    fn gradients(&self, backward @ &Backward { operands, saved, .. }: &Backward<'_>) -> Result<Gradients> {
        let convolved = saved.last().expect("the convolution's result is saved");
        let of_norm: Operands = [Some(convolved)].into_iter().chain(operands.iter().take(FILTER).skip(1)).collect();
        let mut gradients = self.norm.gradients(&Backward { operands: &of_norm, ..*backward })?;

        let gradient = gradients[0].take().expect("a normalisation's input gets a gradient");
        let of_conv = [operands.get(0), operands.get(FILTER), None, operands.get(CONV_BIAS)].into();
        let mut own = self.conv.gradients(&Backward {
            operands: &of_conv,
            result: convolved,
            gradient: &gradient,
            saved: &[],
        })?;
        own.resize(super::pass::BIAS + 1, None);
        gradients.resize(CONV_BIAS + 1, None);
        [gradients[0], gradients[FILTER], gradients[CONV_BIAS]] =
            [0, 1, super::pass::BIAS].map(|index| own[index].take());
        Ok(gradients)
    }
}
