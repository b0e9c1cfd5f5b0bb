//! Padding that repeats the input's own elements.

use std::ops::Range;

use warpweft_kernels::ops::border as kernel;

use crate::conv::problem::geometry::Axis;
use crate::prelude::*;

/// What the padding holds. The examples pad `a b c d` by 2 on each side.
///
/// ```
/// use warpweft::{Conv, PaddingMode, Pass, reference::Convolution};
///
/// let conv = Conv::new([1, 1, 3], [1, 1, 1]).padding(1).padding_mode(PaddingMode::Reflect);
/// let padded = Convolution::new(&conv, Pass::Forward, [&[1.0f32, 2.0, 3.0], &[1.0]])?;
/// assert_eq!([0, 1, 2, 3, 4].map(|index| padded.at(index).value()), [2.0, 1.0, 2.0, 3.0, 2.0]);
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, derive_more::Display)]
#[display(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PaddingMode {
    /// `0 0 a b c d 0 0`.
    #[default]
    Zeros,
    /// `c b a b c d c b`. Each side must be narrower than the input.
    Reflect,
    /// `a a a b c d d d`. The input must not be empty.
    Replicate,
    /// `c d a b c d a b`. Neither side may be wider than the input.
    Circular,
}

impl PaddingMode {
    /// Checks that an input of this `size` along a spatial `axis` can fill so much `padding` on a side.
    pub(super) fn check(self, axis: usize, size: u64, padding: u128) -> Result<()> {
        let (is_legal, rule) = match self {
            Self::Zeros => return Ok(()),
            Self::Reflect => (padding < size.into(), "must be less than"),
            Self::Replicate => (size > 0, "has nothing to repeat, given"),
            Self::Circular => (padding <= size.into(), "must not be more than"),
        };
        require!(
            is_legal || padding == 0,
            "the {self} padding along spatial axis {axis} is {padding}, but {rule} the input's size of {size}"
        );
        Ok(())
    }
}

/// The padding of an axis, where it is not zeros and some window reaches it.
///
/// A pass *divides* the output's pixels among its threads or, in a data gradient, the input's. A slice may have only
/// some of those, but has all of the other tensor along this axis. *Positions* count from the whole input's first pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Border {
    pub mode: PaddingMode,
    /// The axis before any slicing.
    pub whole: Axis,
    /// The first of the divided pixels that the problem has.
    pub first: u64,
}

impl Border {
    pub fn new(mode: PaddingMode, whole: Axis) -> Option<Self> {
        let border = Self { mode, whole, first: 0 };
        (mode != PaddingMode::Zeros && whole.output > 0 && border.widths() != [0, 0]).then_some(border)
    }

    /// The padding before the input, and as much of that after it as a window reaches.
    pub fn widths(&self) -> [u64; 2] {
        let Axis { input, before, output, .. } = self.whole;
        [before, self.whole.reach(output).saturating_sub(before + input)]
    }

    /// The divided pixels that the padding plays no part in: the outputs whose windows lie within the input or, in a data
    /// gradient, the inputs that the padding does not repeat. It may be empty.
    pub fn interior(&self, is_data: bool) -> Range<u64> {
        let (Axis { input, stride, .. }, [before, after]) = (self.whole, self.widths());
        if !is_data {
            let last_start = (before + input).checked_sub(self.whole.reach(1));
            return before.div_ceil(stride)..last_start.map_or(0, |start| (start / stride + 1).min(self.whole.output));
        }
        let [start, end] = match self.mode {
            PaddingMode::Reflect => [before, after].map(|width| if width > 0 { width + 1 } else { 0 }),
            PaddingMode::Circular => [after, before],
            _ => [before, after].map(|width| width.min(1)),
        };
        start..input - end
    }

    /// An upper bound on the positions that hold one input.
    pub fn most_copies(&self) -> u64 {
        let is_run = self.mode == PaddingMode::Replicate;
        1 + self.widths().map(|width| if is_run { width } else { width.min(1) }).iter().sum::<u64>()
    }

    /// The position at which the first window of a forward pass or a filter gradient starts.
    pub fn first_window(&self) -> i64 {
        (self.first * self.whole.stride) as i64 - self.whole.before as i64
    }

    /// A range of positions that has every copy of the `count` inputs of a data gradient.
    pub fn copies_of(&self, count: u64) -> Range<i64> {
        let (interior, [before, after], end) = (self.interior(true), self.widths(), self.first + count);
        let mut is_repeated = [self.first < interior.start, end > interior.end];
        if self.mode == PaddingMode::Circular {
            is_repeated.reverse();
        }
        let start = if is_repeated[0] { -(before as i64) } else { self.first as i64 };
        let end = if is_repeated[1] { self.whole.input + after } else { end };
        start..end as i64
    }

    /// The kernels' form, for a launch whose index 0 is at the position `origin`.
    pub fn for_kernel(&self, origin: i64) -> kernel::Border<i64> {
        let size = self.whole.input as i64;
        let (slope, intercepts) = match self.mode {
            PaddingMode::Reflect => (-1, [0, 2 * (size - 1)]),
            PaddingMode::Circular => (1, [size, -size]),
            _ => (0, [0, size - 1]),
        };
        kernel::Border { size, widths: self.widths().map(|width| width as i64), slope, intercepts, origin }
    }

    /// The same in 32 bits, unless sums of two positions could overflow those.
    pub fn for_narrow_kernel(&self, origin: i64) -> Option<kernel::Border<i32>> {
        let kernel::Border { size, widths, slope, intercepts, origin } = self.for_kernel(origin);
        let [widths, intercepts] = [widths, intercepts].map(|pair| pair.map(|value| value as i32));
        let narrow =
            kernel::Border { size: size as i32, widths, slope: slope as i32, intercepts, origin: origin as i32 };
        (self.whole.input + self.widths().iter().sum::<u64>() < 1 << 30).then_some(narrow)
    }
}
