//! The kernels that take the place of PyTorch's own, and hand back what they cannot take.
//!
//! On a GPU, `batch_norm` reaches `aten::cudnn_batch_norm` or `aten::native_batch_norm`, depending on its arguments, and
//! `group_norm` reaches `aten::native_group_norm`. Both kinds of batch normalisation save the mean and the inverse deviation,
//! so either backward pass can follow either forward one, and both fall back to the native kernels.

use std::ffi::CStr;

use warpweft::NormPass;

use super::call::{Call, Layer, defined, describe};
use super::layout::Order;
use crate::error::{Result, require};
use crate::stats;
use crate::torch::cxx::OutputMask;
use crate::torch::cxx::norm::{self as native, GroupSizes};
use crate::torch::library::{Library, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;

/// Adds the overrides to a `library` of kernels for `aten`.
pub fn register(library: Library) -> Result<Library> {
    let library = library.implement::<Batch>()?.implement::<BatchBackward>()?;
    let library = library.implement::<Cudnn>()?.implement::<CudnnBackward>()?;
    library.implement::<Group>()?.implement::<GroupBackward>()
}

arguments! {
    pub struct Batch {
        input: Tensor,
        weight: Option<Tensor>,
        bias: Option<Tensor>,
        running_mean: Option<Tensor>,
        running_variance: Option<Tensor>,
        training: bool,
        momentum: f64,
        epsilon: f64,
    }
}

// SAFETY: the fields are the arguments of `aten::native_batch_norm`, which returns three tensors.
unsafe impl Operator for Batch {
    const NAME: &CStr = c"native_batch_norm";
    type Results = [Tensor; 3];

    fn run(&self) -> Result<[Tensor; 3]> {
        let others = [&self.weight, &self.bias, &self.running_mean, &self.running_variance].map(defined);
        forward(batch_layer(&self.input, others, self.training, self.epsilon), self.momentum)
    }

    fn fall_back(&self, reason: String) -> Result<[Tensor; 3]> {
        let others = [&self.weight, &self.bias, &self.running_mean, &self.running_variance].map(defined);
        let results = native::batch(&self.input, others, self.training, self.momentum, self.epsilon);
        stats::count_fallback(describe(NormPass::Forward, None, &self.input), reason);
        Ok(results)
    }
}

arguments! {
    pub struct Cudnn {
        input: Tensor,
        weight: Tensor,
        bias: Option<Tensor>,
        running_mean: Option<Tensor>,
        running_variance: Option<Tensor>,
        training: bool,
        momentum: f64,
        epsilon: f64,
    }
}

impl Cudnn {
    fn others(&self) -> [Option<&Tensor>; 4] {
        let [bias, mean, variance] = [&self.bias, &self.running_mean, &self.running_variance].map(defined);
        [Some(&self.weight).filter(|weight| weight.is_defined()), bias, mean, variance]
    }

    /// The native operator's results as cuDNN's, which has a reserve and saves nothing in inference.
    fn results(&self, [output, mean, inverse_deviation]: [Tensor; 3]) -> Result<[Tensor; 4]> {
        let location = output.location()?;
        let saved = |it: Tensor| if self.training { Ok(it) } else { Tensor::empty(&[0], &[1], it.dtype()?, location) };
        Ok([output, saved(mean)?, saved(inverse_deviation)?, Tensor::no_bytes(location)?])
    }
}

// SAFETY: the fields are the arguments of `aten::cudnn_batch_norm`, which returns four tensors.
unsafe impl Operator for Cudnn {
    const NAME: &CStr = c"cudnn_batch_norm";
    type Results = [Tensor; 4];

    fn run(&self) -> Result<[Tensor; 4]> {
        self.results(forward(batch_layer(&self.input, self.others(), self.training, self.epsilon), self.momentum)?)
    }

    fn fall_back(&self, reason: String) -> Result<[Tensor; 4]> {
        let results = native::batch(&self.input, self.others(), self.training, self.momentum, self.epsilon);
        stats::count_fallback(describe(NormPass::Forward, None, &self.input), reason);
        self.results(results)
    }
}

arguments! {
    /// The running statistics and the saved ones, as both backward operators of batch normalisation take them.
    pub struct Statistics {
        running_mean: Option<Tensor>,
        running_variance: Option<Tensor>,
        mean: Option<Tensor>,
        inverse_deviation: Option<Tensor>,
    }
}

/// A backward call of either kind of batch normalisation.
struct BatchGradients<'a> {
    gradient: &'a Tensor,
    input: &'a Tensor,
    weight: Option<&'a Tensor>,
    statistics: &'a Statistics,
    training: bool,
    epsilon: f64,
    wanted: [bool; 3],
}

impl BatchGradients<'_> {
    fn statistics(&self) -> [Option<&Tensor>; 4] {
        let Statistics { running_mean, running_variance, mean, inverse_deviation } = self.statistics;
        [running_mean, running_variance, mean, inverse_deviation].map(defined)
    }

    fn run(&self) -> Result<[Tensor; 3]> {
        let [running_mean, running_variance, saved @ ..] = self.statistics();
        let others = [self.weight, None, running_mean, running_variance];
        backward(batch_layer(self.input, others, self.training, self.epsilon), self.gradient, saved, self.wanted)
    }

    fn fall_back(&self, reason: String) -> [Tensor; 3] {
        let (&Self { gradient, input, weight, training, epsilon, wanted, .. }, [a, b, c, d]) =
            (self, self.statistics());
        let gradients = native::batch_backward([gradient, input], [weight, a, b, c, d], training, epsilon, wanted);
        stats::count_fallback(describe(NormPass::Backward, None, input), reason);
        gradients
    }
}

arguments! {
    pub struct BatchBackward {
        gradient: Tensor,
        input: Tensor,
        weight: Option<Tensor>,
        statistics: Statistics,
        training: bool,
        epsilon: f64,
        output_mask: OutputMask,
    }
}

impl BatchBackward {
    fn call(&self) -> Result<BatchGradients<'_>> {
        let &Self { ref gradient, ref input, ref statistics, training, epsilon, .. } = self;
        let (weight, wanted) = (defined(&self.weight), self.output_mask.wanted()?);
        Ok(BatchGradients { gradient, input, weight, statistics, training, epsilon, wanted })
    }
}

// SAFETY: the fields are the arguments of `aten::native_batch_norm_backward`, which returns three tensors.
unsafe impl Operator for BatchBackward {
    const NAME: &CStr = c"native_batch_norm_backward";
    type Results = [Tensor; 3];

    fn run(&self) -> Result<[Tensor; 3]> {
        self.call()?.run()
    }

    fn fall_back(&self, reason: String) -> Result<[Tensor; 3]> {
        Ok(self.call()?.fall_back(reason))
    }
}

arguments! {
    pub struct CudnnBackward {
        input: Tensor,
        gradient: Tensor,
        weight: Tensor,
        statistics: Statistics,
        epsilon: f64,
        _reserve: Tensor,
    }
}

impl CudnnBackward {
    fn call(&self) -> BatchGradients<'_> {
        let &Self { ref gradient, ref input, ref statistics, epsilon, .. } = self;
        let weight = Some(&self.weight).filter(|weight| weight.is_defined());
        BatchGradients { gradient, input, weight, statistics, training: true, epsilon, wanted: [true; 3] }
    }
}

// SAFETY: the fields are the arguments of `aten::cudnn_batch_norm_backward`, which returns three tensors.
unsafe impl Operator for CudnnBackward {
    const NAME: &CStr = c"cudnn_batch_norm_backward";
    type Results = [Tensor; 3];

    fn run(&self) -> Result<[Tensor; 3]> {
        self.call().run()
    }

    fn fall_back(&self, reason: String) -> Result<[Tensor; 3]> {
        Ok(self.call().fall_back(reason))
    }
}

arguments! {
    pub struct Group {
        input: Tensor,
        weight: Option<Tensor>,
        bias: Option<Tensor>,
        sizes: GroupSizes,
        epsilon: f64,
    }
}

// SAFETY: the fields are the arguments of `aten::native_group_norm`, which returns three tensors.
unsafe impl Operator for Group {
    const NAME: &CStr = c"native_group_norm";
    type Results = [Tensor; 3];

    fn run(&self) -> Result<[Tensor; 3]> {
        forward(group_layer(&self.input, [&self.weight, &self.bias].map(defined), &self.sizes, self.epsilon)?, 0.0)
    }

    fn fall_back(&self, reason: String) -> Result<[Tensor; 3]> {
        let results = native::group(&self.input, [&self.weight, &self.bias].map(defined), &self.sizes, self.epsilon);
        stats::count_fallback(describe(NormPass::Forward, Some(self.sizes.groups), &self.input), reason);
        Ok(results)
    }
}

arguments! {
    pub struct GroupBackward {
        gradient: Tensor,
        input: Tensor,
        mean: Tensor,
        inverse_deviation: Tensor,
        weight: Option<Tensor>,
        sizes: GroupSizes,
        output_mask: OutputMask,
    }
}

// SAFETY: the fields are the arguments of `aten::native_group_norm_backward`, which returns three tensors.
unsafe impl Operator for GroupBackward {
    const NAME: &CStr = c"native_group_norm_backward";
    type Results = [Tensor; 3];

    fn run(&self) -> Result<[Tensor; 3]> {
        let layer = group_layer(&self.input, [defined(&self.weight), None], &self.sizes, 0.0)?;
        backward(layer, &self.gradient, [&self.mean, &self.inverse_deviation].map(Some), self.output_mask.wanted()?)
    }

    fn fall_back(&self, reason: String) -> Result<[Tensor; 3]> {
        let Self { gradient, input, mean, inverse_deviation, weight, sizes, output_mask } = self;
        let tensors = [gradient, input, mean, inverse_deviation];
        let gradients = native::group_backward(tensors, defined(weight), sizes, output_mask.wanted()?);
        stats::count_fallback(describe(NormPass::Backward, Some(sizes.groups), input), reason);
        Ok(gradients)
    }
}

/// The `others` are the weight, the bias and the running statistics.
fn batch_layer<'a>(input: &'a Tensor, others: [Option<&'a Tensor>; 4], is_training: bool, epsilon: f64) -> Layer<'a> {
    let [weight, bias, running @ ..] = others;
    Layer { input, weight, bias, running, groups: None, is_training, epsilon, order: Order::of(input) }
}

/// On a GPU, PyTorch's group normalisation has contiguous results, whatever the input's strides.
fn group_layer<'a>(
    input: &'a Tensor,
    [weight, bias]: [Option<&'a Tensor>; 2],
    &GroupSizes { batch, channels, plane, groups }: &GroupSizes,
    epsilon: f64,
) -> Result<Layer<'a>> {
    let (shape, sizes) = (input.shape(), [batch, channels, plane].map(|size| size as usize));
    require!(
        shape.len() >= 2 && sizes == [shape[0], shape[1], shape[2..].iter().product()],
        "the input is {shape:?}, but its sizes are given as {sizes:?}"
    );
    let order = Order::channels_first(shape.len());
    Ok(Layer { input, weight, bias, running: [None; 2], groups: Some(groups), is_training: true, epsilon, order })
}

/// The output and the saved statistics.
fn forward(layer: Layer<'_>, momentum: f64) -> Result<[Tensor; 3]> {
    require!(!layer.input.is_empty(), "the input is empty");
    let (is_group, mut call) = (layer.groups.is_some(), Call::new(layer, NormPass::Forward)?);
    let (output, [mean, inverse_deviation]) = (call.result()?, call.save_statistics(is_group && call.has_one_type())?);
    (call.operands.output, call.operands.momentum) = (output.address(), momentum);
    // SAFETY: the call has checked or made each tensor, and PyTorch's kernel would write the running statistics too.
    unsafe { call.run() }.map(|()| [output, mean, inverse_deviation])
}

fn backward<'a>(
    layer: Layer<'a>,
    gradient: &'a Tensor,
    saved: [Option<&Tensor>; 2],
    [wants_input, wants_parameters @ ..]: [bool; 3],
) -> Result<[Tensor; 3]> {
    require!(!layer.input.is_empty(), "the input is empty");
    let mut call = Call::new(layer, NormPass::Backward)?;
    call.take_statistics(saved)?;
    let (of_input, [of_weight, of_bias]) = call.gradients(gradient, wants_parameters)?;
    // SAFETY: the call has checked or made each tensor, and the gradients are new.
    unsafe { call.run() }?;
    Ok([wants_input.then_some(of_input), of_weight, of_bias].map(|it| it.unwrap_or_else(Tensor::undefined)))
}
