//! How a filter moves along each spatial axis.

use std::ops::Range;

use crate::prelude::*;
use crate::{Conv, PaddingMode};

/// One number for all spatial axes, or one for each, outermost first: `2`, `[2, 1]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::From)]
#[from(&[usize], Vec<usize>)]
pub struct PerAxis(Vec<usize>);

impl From<usize> for PerAxis {
    fn from(value: usize) -> Self {
        Self(vec![value])
    }
}

impl<const N: usize> From<[usize; N]> for PerAxis {
    fn from(values: [usize; N]) -> Self {
        Self(values.into())
    }
}

impl PerAxis {
    /// The value for `axis` of `rank`. `what` names the argument in the error.
    fn along(&self, axis: usize, rank: usize, what: &str) -> Result<u64> {
        let count = self.0.len();
        require!(count == 1 || count == rank, "the {what} has {count} values, but the input has {rank} spatial axes");
        Ok(self.0[axis % count] as u64)
    }
}

/// The amount of padding around the input, which is zeros unless [`Conv::padding_mode`] says otherwise. Anything that makes a [`PerAxis`] converts into the same padding on both sides.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Padding {
    /// So many zeros on each side, as [`Padding::asymmetric`] makes them.
    #[non_exhaustive]
    Explicit {
        /// Zeros before the first element.
        before: PerAxis,
        /// Zeros after the last.
        after: PerAxis,
    },
    /// As many as make the output's size ⌈input / stride⌉. An odd one goes after, as in PyTorch and TensorFlow. A
    /// transposed convolution's output is then input × stride.
    Same,
}

impl Padding {
    /// Padding that may differ between the two sides.
    pub fn asymmetric(before: impl Into<PerAxis>, after: impl Into<PerAxis>) -> Self {
        Self::Explicit { before: before.into(), after: after.into() }
    }
}

impl<T: Into<PerAxis>> From<T> for Padding {
    fn from(both: T) -> Self {
        let both = both.into();
        Self::asymmetric(both.clone(), both)
    }
}

/// One validated spatial axis. The padded input's size fits an `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub input: u64,
    pub taps: u64,
    pub stride: u64,
    pub dilation: u64,
    pub before: u64,
    pub output: u64,
}

impl Axis {
    /// An axis that a problem of lower rank lacks.
    pub const UNIT: Self = Self { input: 1, taps: 1, stride: 1, dilation: 1, before: 0, output: 1 };

    /// An axis along which each of so many outputs has its own input.
    pub fn pointwise(size: u64) -> Self {
        Self { input: size, output: size, ..Self::UNIT }
    }

    /// The padded inputs from the start of the first window to the end of the last, for at least one of the `outputs`.
    pub fn reach(&self, outputs: u64) -> u64 {
        (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    /// The inputs under the windows of these outputs.
    pub fn inputs_under(&self, &Range { start, end }: &Range<u64>) -> Range<u64> {
        let (first, past) = (start * self.stride, self.reach(end));
        first.saturating_sub(self.before)..past.saturating_sub(self.before).min(self.input)
    }

    /// The outputs whose windows reach these inputs.
    pub fn outputs_over(&self, &Range { start, end }: &Range<u64>) -> Range<u64> {
        let first = (start + self.before).saturating_sub((self.taps - 1) * self.dilation) / self.stride;
        first..((end - 1 + self.before) / self.stride + 1).min(self.output)
    }

    /// This axis with only these `inputs` and `outputs`, unless either is empty. The first window starts no
    /// later than the first input.
    pub fn within(&self, inputs: &Range<u64>, outputs: &Range<u64>) -> Option<Self> {
        (!inputs.is_empty() && !outputs.is_empty()).then(|| Self {
            input: inputs.end - inputs.start,
            before: inputs.start + self.before - outputs.start * self.stride,
            output: outputs.end - outputs.start,
            ..*self
        })
    }

    /// Sets the stride and the dilation to 1 where they have no effect, so that they never rule a kernel out.
    fn normalised(self) -> Self {
        let stride = if self.output > 1 { self.stride } else { 1 };
        let dilation = if self.taps > 1 { self.dilation } else { 1 };
        Self { stride, dilation, ..self }
    }
}

impl Conv {
    /// Validates the crop along spatial axis `axis` of `rank`, along which the input has this `size`.
    pub(super) fn crop_along(&self, axis: usize, rank: usize, size: u64) -> Result<[u64; 2]> {
        let [before, after] = [self.crop[0].along(axis, rank, "crop")?, self.crop[1].along(axis, rank, "crop")?];
        require!(
            !self.transposed || [before, after] == [0, 0],
            "the crop (negative padding) along spatial axis {axis} is {before} and {after}, but a transposed \
             convolution takes none"
        );
        require!(
            before.checked_add(after).is_some_and(|both| both <= size),
            "the crop (negative padding) of {before} and {after} along spatial axis {axis} removes more than the \
             input's {size} elements"
        );
        Ok([before, after])
    }

    /// Validates spatial axis `axis` of `rank`, along which the cropped input and the filter have these sizes.
    ///
    /// A transposed convolution gets the axis of the ordinary one, whose output has this input's size.
    pub(super) fn axis(&self, axis: usize, rank: usize, input: u64, taps: u64) -> Result<Axis> {
        let stride = self.stride.along(axis, rank, "stride")?;
        let dilation = self.dilation.along(axis, rank, "dilation")?;
        require!(stride > 0, "the stride along spatial axis {axis} is 0, but must be at least 1");
        require!(dilation > 0, "the dilation along spatial axis {axis} is 0, but must be at least 1");
        require!(taps > 0, "the filter's size along spatial axis {axis} is 0, but must be at least 1");

        let window = u128::from(taps - 1) * u128::from(dilation) + 1;
        let extra = self.output_padding.along(axis, rank, "output padding")?;
        if self.transposed {
            let mode = self.padding_mode;
            require!(
                mode == PaddingMode::Zeros,
                "the padding mode is {mode}, but a transposed convolution takes only zeros"
            );
            let given = Axis { output: input, taps, stride, dilation, ..Axis::UNIT };
            return self.transposed_axis(axis, rank, given, window, extra);
        }
        require!(extra == 0, "the output padding is {extra}, but only a transposed convolution has any");
        let [before, after] = match &self.padding {
            Padding::Explicit { before, after } => {
                [before.along(axis, rank, "padding")?, after.along(axis, rank, "padding")?].map(u128::from)
            }
            Padding::Same => {
                let last_start = input.saturating_sub(1) / stride * stride;
                let total = (window + u128::from(last_start)).saturating_sub(input.into());
                [total / 2, total.div_ceil(2)]
            }
        };
        self.padding_mode.check(axis, input, before.max(after))?;
        let padded = before + u128::from(input) + after;
        require!(
            padded <= i64::MAX as u128,
            "the padded input's size along spatial axis {axis} is {padded}, which overflows 63 bits"
        );
        require!(
            window <= padded,
            "the filter is larger than the padded input along spatial axis {axis}: {taps} taps at dilation {dilation} \
             span {window}, but {input} elements padded by {before} and {after} span {padded}"
        );
        let stays_empty = input == 0 && self.padding == Padding::Same;
        let output = if stays_empty { 0 } else { (padded - window) as u64 / stride + 1 };
        Ok(Axis { input, taps, stride, dilation, before: before as u64, output }.normalised())
    }

    /// Completes an axis that lacks its input and its padding.
    fn transposed_axis(&self, axis: usize, rank: usize, given: Axis, window: u128, extra: u64) -> Result<Axis> {
        let Axis { output, stride, dilation, .. } = given;
        require!(
            output > 0,
            "the input's size along spatial axis {axis} is 0, but a transposed convolution needs at least 1"
        );
        require!(
            extra < stride.max(dilation),
            "the output padding along spatial axis {axis} is {extra}, but must be less than the stride or the dilation"
        );
        let full = (u128::from(output - 1) * u128::from(stride)).saturating_add(window).saturating_add(extra.into());
        let (before, size) = match &self.padding {
            Padding::Explicit { before, after } => {
                let [before, after] = [before.along(axis, rank, "padding")?, after.along(axis, rank, "padding")?];
                let size = full.checked_sub(u128::from(before) + u128::from(after));
                require!(
                    size.is_some(),
                    "the padding of {before} and {after} along spatial axis {axis} removes more than the \
                     output's {full} elements"
                );
                (before.into(), size.unwrap_or(0))
            }
            Padding::Same => {
                (window.saturating_sub(stride.into()) / 2, u128::from(output) * u128::from(stride) + u128::from(extra))
            }
        };
        require!(
            full.max(before.saturating_add(size)) <= i64::MAX as u128,
            "the output's size along spatial axis {axis} overflows 63 bits"
        );
        Ok(Axis { input: size as u64, before: before as u64, ..given }.normalised())
    }
}
