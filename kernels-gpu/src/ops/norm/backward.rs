//! The backward pass.

use super::cursor::Sweep;
use super::pipeline::Row;
use super::tiled::{Extra, Params};
use super::{Channel, Layer, Pass, Pipeline, Scratch};
use crate::prelude::*;

/// The most values that go through a long activation at once. More would need too many registers.
const BATCH: usize = 4;

/// `dx = inverse_deviation · (γ g - mean(γ g) - x̂ mean(γ g x̂))`, whose means are over a group, or are 0 in inference.
pub struct Backward;

impl<T: Element> Pass<T> for Backward {
    /// The terms of the bias's gradient and of the weight's.
    type Partial = [T::Acc; 2];

    const IS_BACKWARD: bool = true;
    const ROWS_AHEAD: u32 = 4;
    const REDUCED_INPUTS: u32 = 3;
    const COEFFICIENTS: u32 = 5;

    unsafe fn reduce<const V: usize, const SM: u32>(
        pipeline: Pipeline<'_, T, Self, V, SM>,
        &Channel { weight, bias, statistics: [mean, inverse_deviation] }: &Channel<T::Acc>,
    ) -> [Self::Partial; V] {
        let (p, tile) = (pipeline.p, pipeline.tile);
        let coefficients = [inverse_deviation, mean, inverse_deviation * weight, bias];
        let [_, mean, scale, bias] = Scratch::<T, Self, V>::broadcast(tile, coefficients);
        let mut sums = [[T::Acc::ZERO; 2]; V];
        pipeline.for_each_row(Sweep::Down, |row| {
            let [centered, gradient] = centered_and_gradient(p, &row, [mean, scale, bias]);
            for i in 0..V {
                sums[i] = [sums[i][0] + gradient[i], gradient[i].fma(centered[i], sums[i][1])];
            }
            if !p.residual_gradient.data.is_null() {
                row.store(gradient);
            }
        });
        // The loop has no registers to spare for these.
        let inverse_deviation = Scratch::<T, Self, V>::coefficients(tile, 0);
        array::from_fn(|i| [sums[i][0], sums[i][1] * inverse_deviation[i]])
    }

    fn merge(first: Self::Partial, second: Self::Partial) -> Self::Partial {
        [first[0] + second[0], first[1] + second[1]]
    }

    /// A group of batch normalisation has one weight, which [`Self::apply`] brings in. So its total is also the
    /// gradients of its parameters.
    unsafe fn contribution(layer: &Layer, channel: u32, partial: Self::Partial) -> Self::Partial {
        let weight = layer.weight.load_or::<T>(channel.into(), 1.0);
        if layer.is_batch != 0 { partial } else { [partial[0] * weight, partial[1] * weight] }
    }

    unsafe fn summarize(layer: &Layer, group: u64, total: Self::Partial, owns: bool) -> [T::Acc; 2] {
        if owns && layer.is_batch != 0 {
            layer.bias_gradient.store::<T>(group, total[0]);
            layer.weight_gradient.store::<T>(group, total[1]);
        }
        let share = T::Acc::from_scalar(layer.inverse_count);
        [total[0] * share, total[1] * share]
    }

    unsafe fn apply<const V: usize, const SM: u32>(
        pipeline: Pipeline<'_, T, Self, V, SM>,
        &Channel { weight, bias, statistics: [mean, inverse_deviation] }: &Channel<T::Acc>,
        summary: [T::Acc; 2],
    ) {
        let (p, scale) = (pipeline.p, inverse_deviation * weight);
        let factor = -if p.layer.is_batch != 0 { scale } else { inverse_deviation };
        let coefficients = [mean, scale, bias, factor * summary[0], factor * summary[1] * inverse_deviation];
        let [mean, scale, bias, offset, slope] = Scratch::<T, Self, V>::broadcast(pipeline.tile, coefficients);
        pipeline.for_each_row(Sweep::Up, |row| {
            let [centered, gradient] = centered_and_gradient(p, &row, [mean, scale, bias]);
            let through_statistics: [_; V] = match p.layer.is_inference {
                0 => array::from_fn(|i| centered[i].fma(slope[i], offset[i])),
                _ => [T::Acc::ZERO; V],
            };
            row.store(array::from_fn(|i| gradient[i].fma(scale[i], through_statistics[i])));
        });
    }
}

/// The input less its mean, and the gradient of the activation's argument. That argument is computed again, exactly as
/// the forward pass did, which is cheaper than reading it.
///
/// # Safety
///
/// The row has the inputs that `p` lists.
unsafe fn centered_and_gradient<T: Element, const V: usize, const SM: u32>(
    p: &Params,
    row: &Row<T, V, SM>,
    [mean, scale, bias]: [[T::Acc; V]; 3],
) -> [[T::Acc; V]; 2] {
    let (x, of_output) = (row.load(0), row.load(1));
    let centered: [_; V] = array::from_fn(|i| x[i] - mean[i]);
    let mut argument = array::from_fn(|i| centered[i].fma(scale[i], bias[i]));
    if !p.has(Extra::Absent) {
        let extra = row.load(2);
        argument = if p.has(Extra::Output) { extra } else { array::from_fn(|i| argument[i] + extra[i]) };
    }
    if V <= BATCH || p.activation.is_short() {
        return [centered, p.activation.backward(argument, of_output)];
    }
    let mut gradient = of_output;
    for first in 0..V / BATCH {
        let part = |all: [T::Acc; V]| array::from_fn::<_, BATCH, _>(|i| all[first * BATCH + i]);
        let gradients = p.activation.backward(part(argument), part(of_output));
        for i in 0..BATCH {
            gradient[first * BATCH + i] = gradients[i];
        }
    }
    [centered, gradient]
}
