//! PyTorch's own kernels of batch and group normalisation, whatever overrides them. They throw C++ exceptions.

use std::sync::OnceLock;

use super::{Mask, Optional, Returned, TensorImpl, adopt, optional};
use crate::torch::stable::{Handle, has_cuda};
use crate::torch::stack::arguments;
use crate::torch::symbols::Symbols;
use crate::torch::tensor::{Location, Tensor};

type Maybe<'a> = &'a Optional<TensorImpl>;

/// Those of one kind of device.
struct Kernels {
    batch: unsafe extern "C-unwind" fn(Handle, Maybe, Maybe, Maybe, Maybe, bool, f64, f64) -> Returned,
    batch_backward:
        unsafe extern "C-unwind" fn(Handle, Handle, Maybe, Maybe, Maybe, Maybe, Maybe, bool, f64, Mask) -> Returned,
    group: unsafe extern "C-unwind" fn(Handle, Maybe, Maybe, i64, i64, i64, i64, f64) -> Returned,
    group_backward:
        unsafe extern "C-unwind" fn(Handle, Handle, Handle, Handle, Maybe, i64, i64, i64, i64, Mask) -> Returned,
}

/// Those for the CPU and, in a build for CUDA, those for GPUs.
static KERNELS: OnceLock<(Kernels, Option<Kernels>)> = OnceLock::new();

pub(super) fn load(symbols: &Symbols) -> Result<(), String> {
    let kernels = |namespace: &str| -> Result<_, String> {
        let name = |function: &str, rest: &str| {
            format!("_ZN2at{}{namespace}{}{function}ERKNS_6TensorE{rest}", namespace.len(), function.len())
        };
        // SAFETY: each name spells out its field's signature.
        unsafe {
            Ok(Kernels {
                batch: symbols.function(&name("native_batch_norm", "RKSt8optionalIS1_ES7_S7_S7_bdd"))?,
                batch_backward: symbols.function(&name(
                    "native_batch_norm_backward",
                    "S3_RKSt8optionalIS1_ES7_S7_S7_S7_bdSt5arrayIbLm3EE",
                ))?,
                group: symbols.function(&name("native_group_norm", "RKSt8optionalIS1_ES7_lllld"))?,
                group_backward: symbols
                    .function(&name("native_group_norm_backward", "S3_S3_S3_RKSt8optionalIS1_EllllSt5arrayIbLm3EE"))?,
            })
        }
    };
    let both = (kernels("cpu")?, has_cuda().then(|| kernels("cuda")).transpose()?);
    KERNELS.get_or_init(|| both);
    Ok(())
}

/// The kernels that the dispatcher would choose for a call with these `tensors`.
fn kernels<'a>(mut tensors: impl Iterator<Item = &'a Tensor>) -> &'static Kernels {
    let (cpu, cuda) = KERNELS.get().expect("importing the package loads PyTorch's functions");
    cuda.as_ref().filter(|_| tensors.any(|tensor| matches!(tensor.location(), Ok(Location::Cuda(_))))).unwrap_or(cpu)
}

/// # Safety
///
/// It is a tuple of three tensors that a function has just returned.
unsafe fn adopt_all(Returned([third, second, first]): Returned) -> [Tensor; 3] {
    // SAFETY: the caller's contract.
    [first, second, third].map(|tensor| unsafe { adopt(tensor) })
}

arguments! {
    /// The sizes that PyTorch's operators of group normalisation take, unchecked.
    pub struct GroupSizes {
        pub batch: i64,
        pub channels: i64,
        pub plane: i64,
        pub groups: i64,
    }
}

/// `aten::native_batch_norm`. The `others` are the weight, the bias and the running statistics.
pub fn batch(input: &Tensor, others: [Option<&Tensor>; 4], training: bool, momentum: f64, epsilon: f64) -> [Tensor; 3] {
    let kernel = kernels(others.into_iter().flatten().chain([input])).batch;
    let [weight, bias, mean, variance] = &others.map(optional);
    // SAFETY: the tensors outlive the call, which only borrows them, and returns three new ones.
    unsafe { adopt_all(kernel(input.handle(), weight, bias, mean, variance, training, momentum, epsilon)) }
}

/// `aten::native_batch_norm_backward`. The `others` are the weight, and the running and the saved statistics.
pub fn batch_backward(
    [gradient, input]: [&Tensor; 2],
    others: [Option<&Tensor>; 5],
    training: bool,
    epsilon: f64,
    wanted: [bool; 3],
) -> [Tensor; 3] {
    let kernel = kernels(others.into_iter().flatten().chain([gradient, input])).batch_backward;
    let ([gradient, input], [a, b, c, d, e]) = ([gradient, input].map(Tensor::handle), &others.map(optional));
    // SAFETY: as in `batch`.
    unsafe { adopt_all(kernel(gradient, input, a, b, c, d, e, training, epsilon, Mask(wanted))) }
}

/// `aten::native_group_norm`. The `parameters` are the weight and the bias.
pub fn group(input: &Tensor, parameters: [Option<&Tensor>; 2], sizes: &GroupSizes, epsilon: f64) -> [Tensor; 3] {
    let kernel = kernels(parameters.into_iter().flatten().chain([input])).group;
    let ([weight, bias], &GroupSizes { batch, channels, plane, groups }) = (&parameters.map(optional), sizes);
    // SAFETY: as in `batch`.
    unsafe { adopt_all(kernel(input.handle(), weight, bias, batch, channels, plane, groups, epsilon)) }
}

/// `aten::native_group_norm_backward`. The `tensors` are the output's gradient, the input and the saved statistics.
pub fn group_backward(
    tensors: [&Tensor; 4],
    weight: Option<&Tensor>,
    &GroupSizes { batch, channels, plane, groups }: &GroupSizes,
    wanted: [bool; 3],
) -> [Tensor; 3] {
    let kernel = kernels(tensors.into_iter().chain(weight)).group_backward;
    let [a, b, c, d] = tensors.map(Tensor::handle);
    // SAFETY: as in `batch`.
    unsafe { adopt_all(kernel(a, b, c, d, &optional(weight), batch, channels, plane, groups, Mask(wanted))) }
}
