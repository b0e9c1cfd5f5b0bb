//! A convolution as the user describes it.

use crate::conv::problem::Problem;
use crate::conv::problem::geometry::Axis;
use crate::conv::problem::quantization::Quantization;
use crate::problem::constraints::Constraints;
use crate::{Algorithm, DType, EpilogueKind, Layout, Padding, PaddingMode, PerAxis, Precision, Result};

/// One of a convolution's three tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{}", self.name())]
#[non_exhaustive]
pub enum Operand {
    /// N×C×spatial.
    Input,
    /// K×C/groups×spatial.
    Filter,
    /// N×K×spatial. A residual has the same strides and alignment. A bias needs only the alignment of its elements.
    Output,
}

impl Operand {
    pub(in crate::conv) fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Filter => "filter",
            Self::Output => "output",
        }
    }

    /// The operand of the ordinary convolution that this is, in one that may be `transposed`.
    pub(crate) fn ordinary(self, transposed: bool) -> Self {
        match self {
            Self::Input if transposed => Self::Output,
            Self::Output if transposed => Self::Input,
            same => same,
        }
    }
}

/// What a plan computes. In a gradient's pass, the output's gradient takes the place of the operand whose gradient it
/// is.
///
/// A gradient has the shape, strides and alignment of its tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pass {
    /// The output, from the input and the filter.
    Forward,
    /// The input's gradient, from the output's gradient and the filter.
    Data,
    /// The filter's gradient, from the input and the output's gradient.
    Filter,
}

impl Pass {
    /// The tensors that lie in a run's `input`, `filter` and `output`.
    pub fn operands(self) -> [Operand; 3] {
        match self {
            Self::Forward => [Operand::Input, Operand::Filter, Operand::Output],
            Self::Data => [Operand::Output, Operand::Filter, Operand::Input],
            Self::Filter => [Operand::Input, Operand::Output, Operand::Filter],
        }
    }

    /// What messages call those tensors.
    pub(in crate::conv) fn operand_names(self) -> [&'static str; 3] {
        match self {
            Self::Forward => ["input", "filter", "output"],
            Self::Data => ["output's gradient", "filter", "input's gradient"],
            Self::Filter => ["input", "output's gradient", "filter's gradient"],
        }
    }
}

/// A convolution with one to three spatial axes. As in PyTorch and ONNX, it is a cross-correlation.
///
/// Shapes and strides are in logical order, whatever the layout in memory. Nothing is checked until it is planned.
///
/// ```
/// use warpweft::{Conv, Operand};
///
/// let conv = Conv::new([8, 64, 56, 56], [128, 32, 3, 3]).stride(2).padding(1).groups(2);
/// assert_eq!(conv.shape_of(Operand::Output)?, [8, 128, 28, 28]);
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Conv {
    pub(in crate::conv) input: Vec<usize>,
    pub(in crate::conv) filter: Vec<usize>,
    pub(super) stride: PerAxis,
    pub(super) dilation: PerAxis,
    pub(super) padding: Padding,
    pub(crate) padding_mode: PaddingMode,
    /// Before the input and after it.
    pub(super) crop: [PerAxis; 2],
    pub(super) transposed: bool,
    pub(super) output_padding: PerAxis,
    pub(in crate::conv) groups: usize,
    pub(in crate::conv) layout: Layout,
    /// Indexed by [`Operand`], as are the alignments.
    pub(in crate::conv) strides: [Option<Vec<usize>>; 3],
    pub(in crate::conv) alignments: [usize; 3],
    pub(crate) precision: Precision,
    pub(crate) constraints: Constraints,
    pub(in crate::conv) has_transformed_filter: bool,
    pub(in crate::conv) epilogue: Option<EpilogueKind>,
    pub(crate) quantization: Quantization,
}

impl Conv {
    /// Convolves an `input` of N×C×spatial with a `filter` of K×C/groups×spatial.
    pub fn new(input: impl AsRef<[usize]>, filter: impl AsRef<[usize]>) -> Self {
        Self {
            input: input.as_ref().into(),
            filter: filter.as_ref().into(),
            stride: 1.into(),
            dilation: 1.into(),
            padding: 0.into(),
            padding_mode: PaddingMode::Zeros,
            crop: [0.into(), 0.into()],
            transposed: false,
            output_padding: 0.into(),
            groups: 1,
            layout: Layout::default(),
            strides: [None, None, None],
            alignments: [16; 3],
            precision: Precision::default(),
            constraints: Constraints::default(),
            has_transformed_filter: false,
            epilogue: None,
            quantization: Quantization::default(),
        }
    }

    /// Sets the step from one window to the next. The default is 1.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// Sets the step from one tap to the next. The default is 1.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Sets the amount of padding around the input. The default is none.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Sets what the padding holds. The default is zeros, and a transposed convolution takes no other.
    pub fn padding_mode(self, padding_mode: PaddingMode) -> Self {
        Self { padding_mode, ..self }
    }

    /// Sets negative padding: the elements that are left out at the start and at the end of the input. The default is
    /// none, and a transposed convolution takes no other.
    ///
    /// Any padding goes around what is kept. The input's gradient has the whole input's shape, and is zero where that is
    /// cropped.
    ///
    /// ```
    /// use warpweft::{Conv, Operand, Padding};
    ///
    /// // PyTorch's `pad(x, (-2, 1))`.
    /// let conv = Conv::new([1, 1, 10], [1, 1, 3]).crop(2, 0).padding(Padding::asymmetric(0, 1));
    /// assert_eq!(conv.shape_of(Operand::Output)?, [1, 1, 7]);
    /// # Ok::<(), warpweft::Error>(())
    /// ```
    pub fn crop(self, before: impl Into<PerAxis>, after: impl Into<PerAxis>) -> Self {
        Self { crop: [before.into(), after.into()], ..self }
    }

    /// Makes it a transposed convolution, whose filter is C×K/groups×spatial and whose padding trims the output.
    pub fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// Sets the elements added at the end of a transposed convolution's output. The default is none.
    pub fn output_padding(self, padding: impl Into<PerAxis>) -> Self {
        Self { output_padding: padding.into(), ..self }
    }

    /// Splits the channels into groups that are convolved apart. The default is 1.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Sets the layout of each operand that has no [`Self::memory_strides`].
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Sets the elements from one index to the next along each of an operand's axes.
    ///
    /// Inputs may overlap themselves. Each stride of a pass's result must step over all axes with smaller ones.
    pub fn memory_strides(mut self, operand: Operand, strides: impl AsRef<[usize]>) -> Self {
        self.strides[operand as usize] = Some(strides.as_ref().into());
        self
    }

    /// Sets the least alignment, in bytes, of the addresses that an operand will have. The default is 16, and more than
    /// 256 counts as 256.
    pub fn alignment(mut self, operand: Operand, bytes: usize) -> Self {
        self.alignments[operand as usize] = bytes;
        self
    }

    /// Sets how products may be computed.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Allows one algorithm only. Planning fails, with the reason, if it cannot take the problem.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { constraints: Constraints { algorithm: Some(algorithm), ..self.constraints }, ..self }
    }

    /// Sets the most workspace, in bytes, that a plan may need. Every problem has a plan with a limit of 0. The default
    /// is [`DEFAULT_WORKSPACE_LIMIT`](crate::DEFAULT_WORKSPACE_LIMIT).
    pub fn workspace_limit(self, bytes: usize) -> Self {
        Self { constraints: Constraints { workspace_limit: bytes, ..self.constraints }, ..self }
    }

    /// Plans for a filter that stays the same: runs take what [`transform_filter`](crate::ConvPlan::transform_filter)
    /// has made of it once.
    ///
    /// That saves Winograd a launch and some workspace. A filter's gradient is not affected.
    pub fn transformed_filter(self) -> Self {
        Self { has_transformed_filter: true, ..self }
    }

    /// Names the epilogue that runs will have, so that kernels are chosen, estimated and tuned with it. By default they
    /// are chosen for plain runs. Either way a plan takes the same epilogues: only its speed depends on this. Do name a
    /// residual that comes last: a plan that sums slices in its result would run it on the general kernel.
    ///
    /// It holds for each pass that is planned from this description. A filter's gradient ignores the bias.
    pub fn epilogue(self, kind: EpilogueKind) -> Self {
        Self { epilogue: Some(kind), ..self }
    }

    /// Gives an 8-bit filter another type than the input's: i8 beside u8 or e4m3 beside e5m2, either way round. Safe runs
    /// then go through [`run_quantized`](crate::ConvPlan::run_quantized).
    pub fn filter_dtype(self, dtype: DType) -> Self {
        Self { quantization: Quantization { filter_dtype: Some(dtype), ..self.quantization }, ..self }
    }

    /// Sets the value that stands for zero in an operand of i8 or u8. The default is 0.
    ///
    /// As in ONNX, the input's and the filter's are subtracted before they are multiplied, padding holds the input's, and
    /// the output's is added after rounding. A residual has the output's.
    ///
    /// ```
    /// use warpweft::{Conv, Device, Operand};
    ///
    /// let device = Device::best()?;
    /// let stream = device.stream()?;
    /// let conv = Conv::new([1, 1, 3], [1, 1, 2]).padding(1).zero_point(Operand::Input, 100);
    /// let (x, w, mut y) = (stream.upload(&[101, 102, 90])?, stream.upload(&[1, 10])?, stream.zeros(4)?);
    /// conv.forward_mixed::<u8, i32>(&device)?.run(&stream, &x, &w, &mut y)?;
    /// assert_eq!(stream.download(&y)?, [10, 21, -98, -10]);
    /// # Ok::<(), warpweft::Error>(())
    /// ```
    pub fn zero_point(mut self, operand: Operand, value: i32) -> Self {
        self.quantization.zero_points[operand as usize] = value;
        self
    }

    /// Plans for a filter of i8 or u8 with a zero point for each output channel, which each run
    /// [gives](crate::ConvEpilogue::filter_zero_points).
    pub fn filter_zero_points(self) -> Self {
        Self { quantization: Quantization { has_channel_zero_points: true, ..self.quantization }, ..self }
    }

    /// An operand's shape.
    ///
    /// # Errors
    ///
    /// If the description is illegal.
    pub fn shape_of(&self, operand: Operand) -> Result<Vec<usize>> {
        let problem = self.validate_untyped()?;
        Ok(problem.logical(problem.tensor(operand).sizes))
    }

    /// An operand's strides in memory, in elements.
    ///
    /// # Errors
    ///
    /// If the description is illegal.
    pub fn strides_of(&self, operand: Operand) -> Result<Vec<usize>> {
        let problem = self.validate_untyped()?;
        Ok(problem.logical(problem.tensor(operand).strides))
    }

    /// The spatial axes of the ordinary convolution, outermost first, the group count, and whether it is transposed.
    /// They are the depth, the height and the width, whatever the rank, and their input is the cropped one.
    pub(crate) fn ordinary_geometry(&self) -> Result<([Axis; 3], usize, bool)> {
        let Problem { axes: [width, height, depth], transposed, .. } = self.validate_untyped()?;
        Ok(([depth, height, width], self.groups, transposed))
    }

    /// What is cropped on each side of the depth, the height and the width.
    pub(crate) fn crops(&self) -> Result<[[u64; 2]; 3]> {
        self.validate_untyped().map(|Problem { crop: [width, height, depth], .. }| [depth, height, width])
    }

    /// Validates for a 16-bit type. Sizes that only bytes would allow are far beyond any device.
    fn validate_untyped(&self) -> Result<Problem> {
        Problem::of_shapes(self, |_| DType::Bf16)
    }
}
