//! The forward pass.

use super::cursor::Sweep;
use super::tiled::Extra;
use super::{Channel, Layer, Pass, Pipeline, Scratch};
use crate::prelude::*;
use crate::tile::moments::{self, Moments, RunningMoments};

/// `y = activation((x - mean) · inverse_deviation · weight + bias)`, with any residual before or after the activation.
pub struct Forward;

impl<T: Element> Pass<T> for Forward {
    type Partial = Moments<T::Acc>;

    const IS_BACKWARD: bool = false;
    const ROWS_AHEAD: u32 = 8;
    const REDUCED_INPUTS: u32 = 1;
    const COEFFICIENTS: u32 = 3;

    unsafe fn reduce<const V: usize, const SM: u32>(
        pipeline: Pipeline<'_, T, Self, V, SM>,
        _: &Channel<T::Acc>,
    ) -> [Self::Partial; V] {
        let mut moments = RunningMoments::EMPTY;
        pipeline.for_each_row(Sweep::Down, |row| moments.add(row.load(0)));
        moments.total()
    }

    fn merge(first: Self::Partial, second: Self::Partial) -> Self::Partial {
        moments::merge(first, second)
    }

    unsafe fn contribution(_: &Layer, _: u32, partial: Self::Partial) -> Self::Partial {
        partial
    }

    unsafe fn summarize(layer: &Layer, group: u64, [_, mean, m2]: Self::Partial, owns: bool) -> [T::Acc; 2] {
        let scalar = T::Acc::from_scalar;
        let summary = [mean, layer.inverse_deviation(m2 * scalar(layer.inverse_count))];
        if owns {
            let (momentum, latest) = (scalar(layer.momentum), [mean, m2 * scalar(layer.inverse_degrees)]);
            let (kept, running) = (T::Acc::of(1.0) - momentum, &layer.running);
            let old = match kept == T::Acc::ZERO {
                true => [T::Acc::ZERO; 2],
                false => [running[0].load_or::<T>(group, 0.0), running[1].load_or::<T>(group, 0.0)],
            };
            for i in 0..2 {
                layer.saved[i].store::<T>(group, summary[i]);
                running[i].store::<T>(group, momentum.fma(latest[i], kept * old[i]));
            }
        }
        summary
    }

    unsafe fn apply<const V: usize, const SM: u32>(
        pipeline: Pipeline<'_, T, Self, V, SM>,
        channel: &Channel<T::Acc>,
        [mean, inverse_deviation]: [T::Acc; 2],
    ) {
        let (p, coefficients) = (pipeline.p, [mean, inverse_deviation * channel.weight, channel.bias]);
        let [mean, scale, bias] = Scratch::<T, Self, V>::broadcast(pipeline.tile, coefficients);
        pipeline.for_each_row(Sweep::Up, |row| {
            let with_residual = |place: Extra, values: [T::Acc; V]| {
                if !p.has(place) {
                    return values;
                }
                let residual = row.load(1);
                array::from_fn(|i| values[i] + residual[i])
            };
            let x = row.load(0);
            // Folding the mean into the bias would save an instruction, and lose the bits that the two share.
            let normalized = array::from_fn(|i| (x[i] - mean[i]).fma(scale[i], bias[i]));
            let activated = p.activation.apply(with_residual(Extra::Residual, normalized));
            row.store(with_residual(Extra::LateResidual, activated));
        });
    }
}
