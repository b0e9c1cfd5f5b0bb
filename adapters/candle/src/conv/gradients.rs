//! The gradients of a pass's operands. They are recorded operations themselves, so they can be differentiated again.

use candle_core::{Result, Tensor, bail};
use warpweft::{Operand, Pass};

use super::activation::ActivationGradient;
use super::bias::BiasGradient;
use super::pass::{BIAS, Convolution, RESIDUAL, SCALE, has_bias_per_image};
use crate::layout::{in_logical_order, layout_of};
use crate::operation::{Backward, Gradients, Operands, apply, sum_type};

/// Refuses a second derivative that would silently lack terms, because candle has cut each gradient off from its history.
pub(super) fn require_history() -> Result<()> {
    const VARIABLE: &str = "CANDLE_GRAD_DO_NOT_DETACH";
    if !std::env::var(VARIABLE).is_ok_and(|value| !value.is_empty() && value != "0") {
        bail!("backward is not supported for a gradient of warpweft-conv unless {VARIABLE}=1 keeps its history");
    }
    Ok(())
}

impl Convolution {
    /// The gradients of all operands, through the whole epilogue.
    pub fn epilogue_gradients(
        &self,
        &Backward { operands, result, gradient, saved }: &Backward<'_>,
    ) -> Result<Gradients> {
        let mut gradients = if self.differentiates_activation(operands) {
            let has_sums = operands.needs_gradient(BIAS) && !has_bias_per_image(operands);
            let bias = operands.get(BIAS).filter(|_| has_sums).map(|bias| (bias.shape().clone(), bias.dtype()));
            let backward = ActivationGradient { forward: self.clone(), bias };
            let results = backward.apply(gradient, saved.first().unwrap_or(result), operands)?;
            self.inner_gradients(operands, &results[0], results.get(1))?
        } else {
            self.inner_gradients(operands, gradient, None)?
        };
        if self.is_residual_last {
            gradients[RESIDUAL] = Some(gradient.clone());
        }
        Ok(gradients)
    }

    /// The gradients of all operands, given that of the activation's input in the order of memory, and the bias's if that
    /// is known.
    pub fn inner_gradients(
        &self,
        operands: &Operands,
        gradient: &Tensor,
        of_bias: Option<&Tensor>,
    ) -> Result<Gradients> {
        let logical = &in_logical_order(gradient, self.layout)?;
        let [of_first, of_second, of_scale] = match operands.get(SCALE) {
            Some(scale) => self.scaled_gradients(operands, scale, logical)?,
            None => {
                let of = |index| self.product_gradient(index, operands, &operands[1 - index], logical);
                [operands.if_needed(0, || of(0))?, operands.if_needed(1, || of(1))?, None]
            }
        };
        let of_bias = operands.if_needed(BIAS, || match of_bias {
            Some(known) => Ok(known.clone()),
            None if has_bias_per_image(operands) => {
                let spatial: Vec<_> = (2..logical.rank()).collect();
                logical.to_dtype(sum_type(logical.dtype()))?.sum(spatial)?.to_dtype(operands[BIAS].dtype())
            }
            None => apply(BiasGradient { conv: self.conv.clone(), dtype: operands[BIAS].dtype() }, [logical]),
        })?;
        Ok(vec![of_first, of_second, of_scale, of_bias, Some(gradient.clone())])
    }

    /// The gradient of the first or the second operand, given the `other` of those two and the result's `gradient`.
    ///
    /// Each pass is linear in both, so this is the pass that yields that operand's tensor.
    fn product_gradient(&self, index: usize, operands: &Operands, other: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let tensors = self.pass.operands();
        let pass = match tensors[index] {
            Operand::Input => Pass::Data,
            Operand::Filter => Pass::Filter,
            _ => Pass::Forward,
        };
        let sources = if pass.operands()[0] == tensors[2] { [gradient, other] } else { [other, gradient] };
        let layout = layout_of(&operands[index]);
        in_logical_order(&apply(Self::new(self.conv.clone(), self.config.clone(), pass, layout)?, sources)?, layout)
    }

    /// The gradients of the input, the filter and the scale. Scaling an output channel is scaling its weights, so this
    /// needs no pass over the output.
    fn scaled_gradients(&self, operands: &Operands, scale: &Tensor, gradient: &Tensor) -> Result<[Option<Tensor>; 3]> {
        let (input, filter, sums) = (&operands[0], &operands[1], sum_type(operands.dtype()));
        // Axes 0 and 2 of this view of the filter make up the output channel.
        let (outer, inner, taps) = (filter.dim(0)?, filter.dim(1)?, filter.dims()[2..].iter().product::<usize>());
        let groups = self.config.groups;
        let view =
            if self.config.is_transposed { (groups, outer / groups, inner, taps) } else { (outer, inner, 1, taps) };
        let by_channel = |weights: &Tensor| weights.to_dtype(sums)?.reshape(view);
        let factors = scale.to_dtype(sums)?.reshape((view.0, 1, view.2, 1))?;
        let scaled = |weights: &Tensor| {
            by_channel(weights)?.broadcast_mul(&factors)?.reshape(filter.shape())?.to_dtype(filter.dtype())
        };

        let of_input = operands.if_needed(0, || self.product_gradient(0, operands, &scaled(filter)?, gradient))?;
        if !operands.needs_gradient(1) && !operands.needs_gradient(SCALE) {
            return Ok([of_input, None, None]);
        }
        let unscaled = self.product_gradient(1, operands, input, gradient)?;
        let of_scale = operands.if_needed(SCALE, || {
            (by_channel(&unscaled)? * by_channel(filter)?)?.sum((1, 3))?.flatten_all()?.to_dtype(scale.dtype())
        })?;
        Ok([of_input, operands.if_needed(1, || scaled(&unscaled))?, of_scale])
    }
}
