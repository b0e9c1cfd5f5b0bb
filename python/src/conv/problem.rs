//! One pass of a layer on given operands: all that a plan depends on.

use std::cell::OnceCell;
use std::fmt;

use warpweft::{Conv, DType, EpilogueKind, Operand, Pass, Precision};

use super::layer::Layer;
use super::layout::Axes;
use crate::activation::Fused;
use crate::error::{Result, require};
use crate::torch::cxx::Flags;
use crate::torch::tensor::Tensor;

/// What a plan computes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Task {
    Pass(Pass, EpilogueKind, Fused),
    BiasGradient,
}

impl Task {
    pub fn plain(pass: Pass) -> Self {
        Self::Pass(pass, EpilogueKind::new(), Fused::default())
    }

    /// The tensors that it reads. The bias's gradient has one, which stands for both.
    pub fn sources(self) -> [Operand; 2] {
        match self {
            Self::Pass(pass, ..) => [pass.operands()[0], pass.operands()[1]],
            Self::BiasGradient => [Operand::Output; 2],
        }
    }
}

/// A tensor that a call reads, and its packed copy once a pass has needed that.
pub struct Source<'a> {
    pub given: &'a Tensor,
    copy: OnceCell<Tensor>,
}

impl<'a> Source<'a> {
    pub fn new(given: &'a Tensor) -> Self {
        Self { given, copy: OnceCell::new() }
    }

    /// The address of the tensor or, if it `is_copied`, of a copy in the layer's layout.
    pub fn address(&self, layer: &Layer, is_copied: bool) -> Result<u64> {
        if !is_copied {
            return Ok(self.given.address());
        }
        if let Some(copy) = self.copy.get() {
            return Ok(copy.address());
        }
        let copy = self.given.with_strides(&layer.packed_strides(self.given.shape()))?;
        Ok(self.copy.get_or_init(|| copy).address())
    }
}

/// How an operand lies in memory, if it is not packed in the layer's layout and aligned.
#[derive(Clone, PartialEq, Eq, Hash)]
struct View {
    strides: Axes,
    alignment: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Problem {
    pub layer: Layer,
    pub task: Task,
    /// Those of the task's sources that are read where they lie.
    views: [Option<View>; 2],
    /// Which sources are copied into the layer's layout first.
    pub copies: [bool; 2],
    precision: Precision,
    pub is_tuned: bool,
}

impl Problem {
    pub fn new(layer: &Layer, task: Task, sources: [&Source<'_>; 2], flags: Flags) -> Result<Self> {
        let (mut views, mut copies) = ([None, None], [false; 2]);
        for (i, (&Source { given, .. }, operand)) in sources.into_iter().zip(task.sources()).enumerate() {
            require!(given.shape().len() <= 5, "an operand is {:?}, but has at most 5 axes", given.shape());
            if !layer.is_packed(given) {
                // Other kernels repack what they must, faster than PyTorch copies. The depthwise ones read in place, and
                // are several times slower if neighbouring results do not have neighbouring pixels.
                let has_pixels = task != Task::BiasGradient && operand != Operand::Filter;
                copies[i] = has_pixels && layer.is_depthwise() && is_scattered(given, layer);
                let strides = given.strides().iter().copied().collect();
                views[i] = (!copies[i]).then(|| View { strides, alignment: given.alignment() });
            }
        }
        let is_tf32 = layer.dtype == DType::F32 && flags.cudnn_enabled && flags.allow_tf32;
        let precision = if is_tf32 { Precision::Tf32 } else { Precision::Full };
        Ok(Self { layer: layer.clone(), task, views, copies, precision, is_tuned: flags.benchmark })
    }

    pub fn description(&self) -> Conv {
        let mut conv = self.layer.description().precision(self.precision);
        if let Task::Pass(_, epilogue, _) = self.task
            && epilogue != EpilogueKind::new()
        {
            conv = conv.epilogue(epilogue);
        }
        for (operand, view) in self.task.sources().into_iter().zip(&self.views) {
            if let Some(View { strides, alignment }) = view {
                conv = conv.memory_strides(operand, strides).alignment(operand, *alignment);
            }
        }
        conv
    }
}

/// Whether a tensor's elements are apart along the axis that is innermost in the layer's layout.
fn is_scattered(tensor: &Tensor, layer: &Layer) -> bool {
    let (shape, packed) = (tensor.shape(), layer.packed_strides(tensor.shape()));
    (0..shape.len()).any(|axis| shape[axis] > 1 && packed[axis] == 1 && tensor.strides()[axis] != 1)
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let task = match self.task {
            Task::Pass(Pass::Data, ..) => "input's gradient",
            Task::Pass(Pass::Filter, ..) => "weight's gradient",
            Task::Pass(..) => "forward",
            Task::BiasGradient => "bias's gradient",
        };
        write!(f, "{task} of {}{}", self.layer, if self.precision == Precision::Tf32 { ", TF32" } else { "" })?;
        if let Task::Pass(.., fused) = self.task { fused.fmt(f) } else { Ok(()) }
    }
}
