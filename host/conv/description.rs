//! A convolution as the user describes it.

use std::fmt;

use super::geometry::{Axis, Geometry};
use super::problem::Problem;
use crate::{Algorithm, ConvPlan, DType, Device, Element, Padding, PerAxis, Ranking, Result};

/// The order of a packed tensor's axes in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// The logical order: NCHW, with the filter K×C/groups×spatial.
    #[default]
    ChannelsFirst,
    /// Channels innermost: NHWC, with the filter K×spatial×C/groups.
    ChannelsLast,
}

/// One of a convolution's three tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operand {
    /// N×C×spatial.
    Input,
    /// K×C/groups×spatial.
    Filter,
    /// N×K×spatial. A residual has the same strides, and both it and a bias have the same alignment.
    Output,
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Input => "input",
            Self::Filter => "filter",
            Self::Output => "output",
        })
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
    pub(super) input: Vec<usize>,
    pub(super) filter: Vec<usize>,
    pub(super) geometry: Geometry,
    pub(super) groups: usize,
    pub(super) layout: Layout,
    /// Indexed by [`Operand`], as are the alignments.
    pub(super) strides: [Option<Vec<usize>>; 3],
    pub(super) alignments: [usize; 3],
    pub(super) algorithm: Option<Algorithm>,
}

impl Conv {
    /// Convolves an `input` of N×C×spatial with a `filter` of K×C/groups×spatial.
    pub fn new(input: impl AsRef<[usize]>, filter: impl AsRef<[usize]>) -> Self {
        Self {
            input: input.as_ref().into(),
            filter: filter.as_ref().into(),
            geometry: Geometry { stride: 1.into(), dilation: 1.into(), padding: 0.into() },
            groups: 1,
            layout: Layout::default(),
            strides: [None, None, None],
            alignments: [16; 3],
            algorithm: None,
        }
    }

    /// Sets the step from one window to the next. The default is 1.
    pub fn stride(mut self, stride: impl Into<PerAxis>) -> Self {
        self.geometry.stride = stride.into();
        self
    }

    /// Sets the step from one tap to the next. The default is 1.
    pub fn dilation(mut self, dilation: impl Into<PerAxis>) -> Self {
        self.geometry.dilation = dilation.into();
        self
    }

    /// Sets the zeros around the input. The default is none.
    pub fn padding(mut self, padding: impl Into<Padding>) -> Self {
        self.geometry.padding = padding.into();
        self
    }

    /// Splits the channels into groups that are convolved apart. The default is 1.
    pub fn groups(mut self, groups: usize) -> Self {
        self.groups = groups;
        self
    }

    /// Sets the layout of each operand that has no [`Self::memory_strides`].
    pub fn layout(mut self, layout: Layout) -> Self {
        self.layout = layout;
        self
    }

    /// Sets the elements from one index to the next along each of an operand's axes.
    ///
    /// Inputs may overlap themselves. Each stride of the output must step over all axes with smaller ones.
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

    /// Allows one algorithm only. Planning fails, with the reason, if it cannot take the problem.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.algorithm = Some(algorithm);
        self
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

    /// Plans the forward pass with the kernel that is expected to be fastest, and loads it.
    ///
    /// # Errors
    ///
    /// If the description is illegal, a forced algorithm cannot take it, or the driver fails.
    pub fn forward<T: Element>(&self, device: &Device) -> Result<ConvPlan<T>> {
        self.rank_forward(T::DTYPE, device)?.best()?.plan()?.typed()
    }

    /// Lists the ways to run the forward pass, and the kernels that decline it. It does not touch the device.
    ///
    /// # Errors
    ///
    /// If the description is illegal.
    pub fn rank_forward(&self, dtype: DType, device: &Device) -> Result<Ranking> {
        Ok(Ranking::new(Problem::new(self, dtype)?, self.algorithm, device))
    }

    /// The group count and the spatial axes, outermost first.
    pub(crate) fn groups_and_axes(&self) -> Result<(usize, Vec<Axis>)> {
        let problem = self.validate_untyped()?;
        Ok((self.groups, problem.axes[..problem.rank].iter().rev().copied().collect()))
    }

    /// Validates for the smallest type, which every legal description admits.
    fn validate_untyped(&self) -> Result<Problem> {
        Problem::new(self, DType::Bf16)
    }
}
