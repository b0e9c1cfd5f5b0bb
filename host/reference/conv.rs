//! Each pass of a convolution, one result at a time.

mod padding;
mod quantized;
mod winograd;

use std::collections::BTreeSet;

use self::padding::Padding;
use super::{Expected, Total};
use crate::conv::Axis;
use crate::error::require;
use crate::{Algorithm, Conv, DType, Element, Operand, Pass, Precision, Result};

/// One pass of a convolution, computed one result at a time.
#[derive(Debug)]
pub struct Convolution<'a, T> {
    /// The input, the filter and the output of the ordinary convolution, or their gradients. The result is empty.
    tensors: [Values<'a, T>; 3],
    /// The operands' type, whose bounds it has.
    dtype: DType,
    /// The crop and any padding but zeros. The other fields then describe the convolution of what those leave.
    padding: Option<Padding<T>>,
    /// Which of those is the result.
    result: Operand,
    /// Depth, height and width.
    axes: [Axis; 3],
    images: usize,
    groups: usize,
    group_inputs: usize,
    group_outputs: usize,
    len: usize,
    precision: Precision,
    is_winograd: bool,
    /// For the input and the output.
    non_finite: [NonFinite; 2],
}

/// A caller's tensor, or a copy. Unlike a `Cow`, it asks nothing of `T`.
#[derive(Debug)]
enum Values<'a, T> {
    Borrowed(&'a [T]),
    Owned(Vec<T>),
}

impl<T> Values<'_, T> {
    fn as_slice(&self) -> &[T] {
        match self {
            Self::Borrowed(values) => values,
            Self::Owned(values) => values,
        }
    }
}

/// The images and the channels of a tensor that hold an infinity or a NaN.
#[derive(Debug, Default)]
struct NonFinite {
    images: BTreeSet<usize>,
    channels: BTreeSet<usize>,
}

impl NonFinite {
    fn of<T: Element>(values: &[T], shape: &[usize]) -> Self {
        let mut found = Self::default();
        for (index, plane) in values.chunks(shape[2..].iter().product::<usize>().max(1)).enumerate() {
            if plane.iter().any(|value| !value.to_f64().is_finite()) {
                found.images.insert(index / shape[1]);
                found.channels.insert(index % shape[1]);
            }
        }
        found
    }
}

impl<'a, T: Element> Convolution<'a, T> {
    /// Any pass, from the two tensors that [`Pass::operands`] names first. They are packed in logical order, whatever
    /// layout and strides `conv` has.
    ///
    /// # Errors
    ///
    /// If the description is illegal or needs [`Convolution::quantized`], or an operand has the wrong length.
    pub fn new(conv: &Conv, pass: Pass, given: [&'a [T]; 2]) -> Result<Self> {
        require!(
            conv.quantization == Default::default(),
            "the description has zero points or a filter's type, which only `Convolution::quantized` takes"
        );
        Self::of_values(conv, pass, given.map(Values::Borrowed), T::DTYPE)
    }

    fn of_values(conv: &Conv, pass: Pass, given: [Values<'a, T>; 2], dtype: DType) -> Result<Self> {
        let (mut axes, groups, transposed) = conv.ordinary_geometry()?;
        let (mut tensors, mut non_finite) = ([const { Values::Borrowed(&[]) }; 3], <[NonFinite; 2]>::default());
        for (operand, values) in pass.operands().into_iter().zip(given) {
            let (shape, len) = (conv.shape_of(operand)?, values.as_slice().len());
            require!(len == shape.iter().product(), "the {operand} has {len} elements, but its shape is {shape:?}");
            if operand != Operand::Filter {
                non_finite[usize::from(operand.ordinary(transposed) == Operand::Output)] =
                    NonFinite::of(values.as_slice(), &shape);
            }
            tensors[operand.ordinary(transposed) as usize] = values;
        }
        let padding = Padding::new(conv, &mut axes, tensors[Operand::Input as usize].as_slice())?;
        let (filter, result) = (conv.shape_of(Operand::Filter)?, pass.operands()[2]);
        Ok(Self {
            non_finite,
            tensors,
            dtype,
            padding,
            result: result.ordinary(transposed),
            axes,
            images: conv.shape_of(Operand::Input)?[0],
            groups,
            group_inputs: filter[1],
            group_outputs: filter[0] / groups,
            len: conv.shape_of(result)?.iter().product(),
            precision: conv.precision,
            is_winograd: conv.constraints.algorithm == Some(Algorithm::Winograd),
        })
    }

    /// With the bounds for a plan of this algorithm. Winograd's are wider, as it mixes the elements of a tile.
    #[must_use]
    pub fn computed_by(self, algorithm: Algorithm) -> Self {
        Self { is_winograd: algorithm == Algorithm::Winograd, ..self }
    }

    /// The number of results.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no results.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The result with this index in logical order.
    ///
    /// # Panics
    ///
    /// If there is no such result.
    pub fn at(&self, index: usize) -> Expected {
        assert!(index < self.len, "there is no result {index} among {}", self.len);
        let indices = match &self.padding {
            Some(padding) if self.result == Operand::Input => padding.copies(index),
            _ => vec![index],
        };
        let mut total = Total::default();
        indices.iter().for_each(|&index| self.add_terms(index, &mut total));
        if self.is_winograd {
            total.widen_for_winograd(indices.iter().map(|&index| self.tile_magnitude(index)).sum());
        }
        Expected::sum(self.dtype, self.precision, &total)
    }

    /// One of [`Self::tensors`], which for the input is the padded one.
    fn tensor(&self, operand: Operand) -> &[T] {
        match &self.padding {
            Some(padding) if operand == Operand::Input => &padding.input,
            _ => self.tensors[operand as usize].as_slice(),
        }
    }

    /// Adds the terms of the result with this index, which in a data gradient is one of the padded input's.
    fn add_terms(&self, index: usize, total: &mut Total) {
        let product = |size: fn(&Axis) -> u64| self.axes.iter().map(size).product::<u64>() as usize;
        let (inputs, taps, outputs) = (product(|a| a.input), product(|a| a.taps), product(|a| a.output));
        let Self { groups, group_inputs: cs, group_outputs: ks, .. } = *self;
        let [input, filter, output] = Pass::Forward.operands().map(|operand| self.tensor(operand));
        let x = |n: usize, g: usize, c: usize, pixel: Option<usize>| {
            pixel.map(|p| input[((n * groups + g) * cs + c) * inputs + p].to_f64())
        };
        let y =
            |n: usize, g: usize, k: usize, pixel: usize| output[((n * groups + g) * ks + k) * outputs + pixel].to_f64();
        let w = |g: usize, k: usize, c: usize, tap: usize| filter[((g * ks + k) * cs + c) * taps + tap].to_f64();

        // Kernels that multiply by zeros carry an infinity or a NaN to other groups and pixels of its image.
        let spreads = self.precision != Precision::Strict;
        let split = |outer: usize, inner: usize| (outer / inner / groups, outer / inner % groups, outer % inner);
        match self.result {
            Operand::Output => {
                let (n, g, k) = split(index / outputs, ks);
                for tap in 0..if cs == 0 { 0 } else { taps } {
                    let pixel = self.input_under(index % outputs, tap);
                    (0..cs).for_each(|c| total.add_padded(w(g, k, c, tap), x(n, g, c, pixel)));
                }
                total.may_be_spoiled |= spreads && self.non_finite[0].images.contains(&n);
            }
            Operand::Input => {
                let (n, g, c) = split(index / inputs, cs);
                for tap in 0..if ks == 0 { 0 } else { taps } {
                    let pixel = self.output_over(index % inputs, tap);
                    (0..ks).for_each(|k| total.add_padded(w(g, k, c, tap), pixel.map(|pixel| y(n, g, k, pixel))));
                }
                total.may_be_spoiled |= spreads && self.non_finite[1].images.contains(&n);
            }
            Operand::Filter => {
                let ((_, g, k), c) = (split(index / taps / cs, ks), index / taps % cs);
                for pixel in 0..if self.images == 0 { 0 } else { outputs } {
                    let under = self.input_under(pixel, index % taps);
                    (0..self.images).for_each(|n| total.add_padded(y(n, g, k, pixel), x(n, g, c, under)));
                }
                let own = [g * cs + c, g * ks + k];
                total.may_be_spoiled |= (0..2).any(|side| self.non_finite[side].channels.contains(&own[side]));
            }
        }
    }

    /// The input pixel that `tap` of the window of `output` meets, unless it is padding.
    fn input_under(&self, output: usize, tap: usize) -> Option<usize> {
        let (mut output, mut tap, mut pixel, mut pitch) = (output as u64, tap as u64, 0, 1);
        for axis in self.axes.iter().rev() {
            let padded = output % axis.output * axis.stride + tap % axis.taps * axis.dilation;
            pixel += pitch * padded.checked_sub(axis.before).filter(|&position| position < axis.input)?;
            (output, tap, pitch) = (output / axis.output, tap / axis.taps, pitch * axis.input);
        }
        Some(pixel as usize)
    }

    /// The output pixel whose window meets `input` at `tap`, if there is one.
    fn output_over(&self, input: usize, tap: usize) -> Option<usize> {
        let (mut input, mut tap, mut pixel, mut pitch) = (input as u64, tap as u64, 0, 1);
        for axis in self.axes.iter().rev() {
            let start = (input % axis.input + axis.before).checked_sub(tap % axis.taps * axis.dilation)?;
            pixel += pitch * Some(start / axis.stride).filter(|&at| at * axis.stride == start && at < axis.output)?;
            (input, tap, pitch) = (input / axis.input, tap / axis.taps, pitch * axis.output);
        }
        Some(pixel as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Padding, PaddingMode};

    fn values(conv: &Conv, input: &[f64], filter: &[f64]) -> Vec<f64> {
        let reference = Convolution::new(conv, Pass::Forward, [input, filter]).unwrap();
        (0..reference.len()).map(|index| reference.at(index).value()).collect()
    }

    #[test]
    fn it_agrees_with_sums_worked_by_hand() {
        let image = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
        let conv = Conv::new([1, 1, 2, 3], [1, 1, 2, 2]).padding(Padding::asymmetric([0, 1], 0));
        assert_eq!(values(&conv, &image, &[1000.0, 100.0, 10.0, 1.0]), [104.0, 1245.0, 2356.0]);
        let conv = Conv::new([1, 1, 6], [1, 1, 2]).stride(2).dilation(3);
        assert_eq!(values(&conv, &image, &[10.0, 1.0]), [14.0, 36.0]);
        let conv = Conv::new([1, 2, 3], [2, 1, 2]).groups(2).padding(Padding::Same);
        assert_eq!(values(&conv, &image, &[10.0, 1.0, 1.0, 10.0]), [12.0, 23.0, 30.0, 54.0, 65.0, 6.0]);
    }

    #[test]
    fn padding_goes_around_what_the_crop_keeps() {
        let conv = Conv::new([1, 1, 6], [1, 1, 1]).crop(2, 1).padding(Padding::asymmetric(2, 1));
        for (mode, padded, gradient) in [
            (PaddingMode::Zeros, [0, 0, 3, 4, 5, 0], [0, 0, 4, 8, 16, 0]),
            (PaddingMode::Reflect, [5, 4, 3, 4, 5, 4], [0, 0, 4, 2 + 8 + 32, 1 + 16, 0]),
            (PaddingMode::Replicate, [3, 3, 3, 4, 5, 5], [0, 0, 1 + 2 + 4, 8, 16 + 32, 0]),
            (PaddingMode::Circular, [4, 5, 3, 4, 5, 3], [0, 0, 4 + 32, 1 + 8, 2 + 16, 0]),
        ] {
            let conv = conv.clone().padding_mode(mode);
            assert_eq!(values(&conv, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[1.0]), padded.map(f64::from));
            let of_input = Convolution::new(&conv, Pass::Data, [&[1.0, 2.0, 4.0, 8.0, 16.0, 32.0], &[1.0f64]]).unwrap();
            assert_eq!(std::array::from_fn(|index| of_input.at(index).value()), gradient.map(f64::from));
        }
    }

    #[test]
    fn a_nan_is_admitted_only_where_it_may_spread() {
        let admitted = |precision| {
            let conv = Conv::new([2, 2, 1], [2, 1, 1]).groups(2).precision(precision);
            let reference = Convolution::new(&conv, Pass::Forward, [&[f32::NAN, 1.0, 1.0, 1.0], &[1.0; 2]]).unwrap();
            assert!(reference.at(1).admits(1.0) && !reference.at(1).admits(2.0));
            [0, 1, 2, 3].map(|index| reference.at(index).admits(f64::NAN))
        };
        assert_eq!(admitted(Precision::Full), [true, true, false, false]);
        assert_eq!(admitted(Precision::Strict), [true, false, false, false]);
    }

    #[test]
    fn an_infinity_that_meets_only_padding_may_be_skipped() {
        let conv = Conv::new([1, 1, 2], [1, 1, 3]).padding(1).precision(Precision::Strict);
        let reference = Convolution::new(&conv, Pass::Forward, [&[1.0f32, 2.0], &[f32::INFINITY, 1.0, 1.0]]).unwrap();
        assert_eq!([3.0, f64::NAN, 4.0].map(|result| reference.at(0).admits(result)), [true, true, false]);
    }

    #[test]
    fn only_tf32_admits_rounded_operands() {
        let admits = |precision| {
            let conv = Conv::new([1, 1, 1], [1, 1, 1]).precision(precision);
            Convolution::new(&conv, Pass::Forward, [&[1.0004f32], &[1.0004]]).unwrap().at(0).admits(1.0)
        };
        assert_eq!([Precision::Full, Precision::Strict, Precision::Tf32].map(admits), [false, false, true]);
    }

    #[test]
    fn a_transposed_convolution_scatters_each_input() {
        let conv = Conv::new([1, 1, 2], [1, 1, 3]).transposed().stride(2);
        let values = |conv: Conv| values(&conv, &[1.0, 10.0], &[1.0, 2.0, 3.0]);
        assert_eq!(values(conv.clone()), [1.0, 2.0, 13.0, 20.0, 30.0]);
        assert_eq!(values(conv.clone().padding(1).output_padding(1)), [2.0, 13.0, 20.0, 30.0]);
        assert_eq!(values(conv.padding(Padding::Same)), [1.0, 2.0, 13.0, 20.0]);
    }
}
