//! What Winograd's error is relative to.

use super::Convolution;
use crate::conv::Axis;
use crate::{Element, Operand};

impl<T: Element> Convolution<'_, T> {
    /// A bound on the sums of the products' magnitudes, for any pairing of the elements that share tiles with a result.
    pub(super) fn tile_magnitude(&self, index: usize) -> f64 {
        let Self { groups, group_inputs: cs, group_outputs: ks, tensors: [input, filter, output], .. } = *self;
        let [depth, height, width] =
            self.axes.map(|axis| [axis.input, axis.taps, axis.output].map(|size| size as usize));
        // The plane of a tensor at a depth, for one image or output channel, and one channel.
        let plane = |operand: Operand, outer: usize, z: usize| {
            let (i, len) = (operand as usize, height[operand as usize] * width[operand as usize]);
            &[input, filter, output][i][(outer * depth[i] + z) * len..][..len]
        };
        let size = |value: &T| value.to_f64().abs();
        let result = self.result as usize;
        let (rest, at) =
            (index / width[result] / height[result], [index / width[result] % height[result], index % width[result]]);
        let (outer, z) = (rest / depth[result], rest % depth[result]);
        // Each output and tap along the depth that meet an input there.
        let meetings =
            (0..depth[2]).flat_map(|out| (0..depth[1]).map(move |tap| (out, tap))).filter_map(|(out, tap)| {
                let padded = out as u64 * self.axes[0].stride + tap as u64 * self.axes[0].dilation;
                padded
                    .checked_sub(self.axes[0].before)
                    .filter(|&at| at < self.axes[0].input)
                    .map(|at| [at as usize, tap, out])
            });

        let mut magnitude = 0.0;
        for [x, tap, y] in meetings.filter(|meeting| meeting[result] == z) {
            if self.result == Operand::Filter {
                let (gk, c) = (outer / cs, outer % cs);
                let norm = |operand, outer, z| plane(operand, outer, z).iter().map(size).fold(0.0, f64::hypot);
                for n in 0..self.images {
                    magnitude += norm(Operand::Input, (n * groups + gk / ks) * cs + c, x)
                        * norm(Operand::Output, n * groups * ks + gk, y);
                }
                continue;
            }
            let (source, z, own, others) =
                if self.result == Operand::Output { (Operand::Input, x, ks, cs) } else { (Operand::Output, y, cs, ks) };
            let [rows, columns] = [1, 2].map(|axis| self.within_tiles(axis, at[axis - 1]));
            for other in 0..others {
                let (k, c) = if self.result == Operand::Output { (outer % ks, other) } else { (other, outer % cs) };
                let weights: f64 =
                    plane(Operand::Filter, (outer / own % groups * ks + k) * cs + c, tap).iter().map(size).sum();
                let pixels = plane(source, outer / own * others + other, z);
                let near =
                    rows.iter().flat_map(|row| columns.iter().map(move |column| row * width[source as usize] + column));
                // Not `f64::max`, which drops a NaN.
                magnitude += weights * near.map(|at| size(&pixels[at])).max_by(f64::total_cmp).unwrap_or(0.0);
            }
        }
        magnitude
    }

    /// The coordinates, in the operand that the window slides over, of all tiles that may hold a result at `at`.
    fn within_tiles(&self, axis: usize, at: usize) -> Vec<usize> {
        let Axis { input, dilation, before, output, .. } = self.axes[axis];
        let (size, sign) = if self.result == Operand::Output { (input, 1) } else { (output, -1) };
        let pixels = (-3..6).map(|tap: i128| at as i128 + sign * (tap * i128::from(dilation) - i128::from(before)));
        pixels.filter(|pixel| (0..size.into()).contains(pixel)).map(|pixel| pixel as usize).collect()
    }
}
