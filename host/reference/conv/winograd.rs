//! What Winograd's error is relative to: a bound on the sum of the products' magnitudes, however the elements that
//! share tiles with a result are paired.

use super::Convolution;
use crate::conv::Axis;
use crate::{Element, Operand};

impl<T: Element> Convolution<'_, T> {
    /// The bound on the products' magnitudes, for the result with this index.
    pub(super) fn tile_magnitude(&self, index: usize) -> f64 {
        let [depth, height, width] = self.sizes(self.result);
        let (pixel, plane) = ([index / width % height, index % width], index / width / height);
        let Axis { input, taps, stride, dilation, before, output } = self.axes[0];
        // The depths in the input, the filter and the output of each product.
        let depths = (0..output * taps).filter_map(|i| {
            let at = (i / taps * stride + i % taps * dilation).checked_sub(before).filter(|&at| at < input)?;
            Some([at, i % taps, i / taps].map(|z| z as usize))
        });
        let own = depths.filter(|depths| depths[self.result as usize] == plane % depth);
        own.map(|depths| match self.result {
            Operand::Filter => self.over_images(plane / depth, depths),
            _ => self.over_channels(plane / depth, pixel, depths),
        })
        .sum()
    }

    /// The bound for the taps of one pair of channels, by Cauchy and Schwarz.
    fn over_images(&self, pair: usize, depths: [usize; 3]) -> f64 {
        let Self { groups, group_inputs: cs, group_outputs: ks, .. } = *self;
        let (k, c) = (pair / cs, pair / cs / ks * cs + pair % cs);
        let of_image = |n: usize| {
            norm(self.plane(Operand::Input, n * groups * cs + c, depths))
                * norm(self.plane(Operand::Output, n * groups * ks + k, depths))
        };
        (0..self.images).map(of_image).sum()
    }

    /// The bound for a pixel of one channel of one image: all weights, each times the largest pixel that is near.
    fn over_channels(&self, channel: usize, pixel: [usize; 2], depths: [usize; 3]) -> f64 {
        let (cs, ks, is_forward) = (self.group_inputs, self.group_outputs, self.result == Operand::Output);
        let (source, own, others) = if is_forward { (Operand::Input, ks, cs) } else { (Operand::Output, cs, ks) };
        let ([rows, columns], [.., width]) = ([1, 2].map(|axis| self.near(axis, pixel[axis - 1])), self.sizes(source));
        let of_channel = |other: usize| {
            let (k, c) = if is_forward { (channel % ks, other) } else { (other, channel % cs) };
            let weights = self.plane(Operand::Filter, (channel / own % self.groups * ks + k) * cs + c, depths);
            let pixels = self.plane(source, channel / own * others + other, depths);
            let near = rows.iter().flat_map(|row| columns.iter().map(move |column| &pixels[row * width + column]));
            weights.iter().map(magnitude).sum::<f64>() * largest(near)
        };
        (0..others).map(of_channel).sum()
    }

    /// The coordinates, in the operand that the window slides over, of all tiles that may hold a result `at` one.
    fn near(&self, axis: usize, at: usize) -> Vec<usize> {
        let Axis { input, dilation, before, output, .. } = self.axes[axis];
        let (size, sign) = if self.result == Operand::Output { (input, 1) } else { (output, -1) };
        let pixels = (-3..6).map(|tap: i128| at as i128 + sign * (tap * i128::from(dilation) - i128::from(before)));
        pixels.filter(|pixel| (0..size.into()).contains(pixel)).map(|pixel| pixel as usize).collect()
    }

    /// An operand's depth, height and width.
    fn sizes(&self, operand: Operand) -> [usize; 3] {
        self.axes.map(|axis| [axis.input, axis.taps, axis.output][operand as usize] as usize)
    }

    /// An operand's height and width, given the index along its first two axes together.
    fn plane(&self, operand: Operand, outer: usize, depths: [usize; 3]) -> &[T] {
        let [depth, height, width] = self.sizes(operand);
        &self.tensor(operand)[(outer * depth + depths[operand as usize]) * height * width..][..height * width]
    }
}

fn magnitude<T: Element>(value: &T) -> f64 {
    value.to_f64().abs()
}

/// The largest magnitude. Unlike `f64::max`, it keeps a NaN.
fn largest<'a, T: Element>(values: impl Iterator<Item = &'a T>) -> f64 {
    values.map(magnitude).max_by(f64::total_cmp).unwrap_or(0.0)
}

/// The Euclidean norm. It is scaled, as squares of f64 data could overflow or vanish.
fn norm<T: Element>(values: &[T]) -> f64 {
    let scale = largest(values.iter()).max(f64::MIN_POSITIVE);
    scale * values.iter().map(|value| (value.to_f64() / scale).powi(2)).sum::<f64>().sqrt()
}
