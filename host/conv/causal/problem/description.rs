//! A causal convolution as the user describes it.

use super::{Tensor, history};
use crate::problem::constraints::Constraints;
use crate::{Activation, DType, Layout, Result};

/// A depthwise convolution along one axis, in which an output depends on no later input.
///
/// `y[t] = activation(bias + Σ filter[k] · x[t − (width − 1 − k) · dilation])` for each channel of each sequence. Before a
/// sequence's start, `x` is its initial state, or zeros.
///
/// ```
/// use warpweft::{CausalConv, CausalExtras, Device};
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// let plan = CausalConv::new([1, 1, 3], 2).states(1).forward::<f32>(&device)?;
///
/// let (x, w) = (stream.upload(&[1.0, 2.0, 3.0])?, stream.upload(&[10.0, 1.0])?);
/// let (mut state, mut y) = (stream.upload(&[7.0])?, stream.zeros(3)?);
/// plan.run(&stream, &x, &w, &mut y, CausalExtras::new().state(&mut state))?;
/// assert_eq!(stream.download(&y)?, [71.0, 12.0, 23.0]);
/// assert_eq!(stream.download(&state)?, [3.0]);
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct CausalConv {
    pub(crate) input: [usize; 3],
    pub(crate) width: usize,
    pub(crate) dilation: usize,
    pub(crate) activation: Activation,
    pub(crate) packed: Option<usize>,
    pub(super) slots: Option<usize>,
    pub(super) layout: Layout,
    /// By [`CausalOperand`].
    pub(super) strides: [Option<[usize; 3]>; 5],
    pub(super) alignment: usize,
    pub(in crate::conv::causal) constraints: Constraints,
}

/// A tensor of a causal convolution whose strides can be set. Any other gradient has the strides of its tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[non_exhaustive]
pub enum CausalOperand {
    /// Batch × channels × length.
    #[display("input")]
    Input,
    /// Channels × 1 × width. It is packed in that order by default, whatever the layout.
    #[display("filter")]
    Filter,
    /// Batch × channels × length.
    #[display("output")]
    Output,
    /// The initial and the final state: slots × channels × (width − 1) · dilation, oldest first.
    #[display("state")]
    State,
    /// Batch × channels × length. By default it has the input's strides.
    #[display("input's gradient")]
    InputGradient,
}

/// What a causal convolution's plan computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[non_exhaustive]
pub enum CausalPass {
    /// The output and the final state.
    #[display("forward")]
    Forward,
    /// The gradients of the input, the filter, the bias and the initial state.
    #[display("backward")]
    Backward,
}

impl CausalConv {
    /// For an `input` of batch × channels × length, whatever its layout in memory, and a filter of so many taps.
    pub fn new(input: [usize; 3], width: usize) -> Self {
        Self {
            input,
            width,
            dilation: 1,
            activation: Activation::Identity,
            packed: None,
            slots: None,
            layout: Layout::default(),
            strides: [None; 5],
            alignment: 16,
            constraints: Constraints::default(),
        }
    }

    /// Sets the positions from one tap to the next. The default is 1.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// Sets the function that is applied last: `Identity`, which is the default, or `Silu`.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Says that the batch is one row, which holds so many sequences end to end. Each run gives their offsets.
    pub fn packed(self, sequences: usize) -> Self {
        Self { packed: Some(sequences), ..self }
    }

    /// Lets runs take an initial and a final state, each of so many slots. A backward pass needs one for each sequence.
    pub fn states(self, slots: usize) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// Sets how the input, the output and the states are packed. The default is channels first.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Sets an operand's strides, in elements and in logical order. One that is only read may overlap itself.
    pub fn memory_strides(mut self, operand: CausalOperand, strides: [usize; 3]) -> Self {
        self.strides[operand as usize] = Some(strides);
        self
    }

    /// Sets the least alignment, in bytes, that the input, the output and their gradients will have. The default is 16.
    /// Other operands need only that of their elements.
    pub fn alignment(self, bytes: usize) -> Self {
        Self { alignment: bytes, ..self }
    }

    /// Sets the most workspace, in bytes, that a plan may need. Only a backward pass needs any, and is slow without. The
    /// default is [`DEFAULT_WORKSPACE_LIMIT`](crate::DEFAULT_WORKSPACE_LIMIT).
    pub fn workspace_limit(self, bytes: usize) -> Self {
        Self { constraints: Constraints { workspace_limit: bytes, ..self.constraints }, ..self }
    }

    /// An operand's shape, in logical order.
    ///
    /// # Errors
    ///
    /// If the width or the dilation is illegal.
    pub fn shape_of(&self, operand: CausalOperand) -> Result<[usize; 3]> {
        let history = history(self)?;
        Ok(match operand {
            CausalOperand::Filter => [self.input[1], 1, self.width],
            CausalOperand::State => [self.slots.unwrap_or(0), self.input[1], history],
            _ => self.input,
        })
    }

    /// An operand's strides, in elements and in logical order.
    ///
    /// # Errors
    ///
    /// If the width or the dilation is illegal, or the operand is too large.
    pub fn strides_of(&self, operand: CausalOperand) -> Result<[usize; 3]> {
        Ok(Tensor::new(self, operand, DType::F16)?.strides.map(|stride| stride as usize))
    }
}
