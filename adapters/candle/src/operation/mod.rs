//! From candle's tensors to a raw run, and from its results back into candle's graph.

mod call;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod graph;

use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Shape, Storage, Tensor, bail};
use warpweft::RawStream;

pub(crate) use self::call::{Call, alignment, device_at, element_type};

/// Something that warpweft computes from tensors, into new contiguous ones.
///
/// Each operand has a fixed index. The first is always there, and sets the device and the type.
pub(crate) trait Operation: Send + Sync + 'static {
    const NAME: &str;
    /// The indices of the operands that may have the [`sum_type`] instead.
    const WIDE_OPERANDS: &[usize] = &[];
    type Plan;

    /// The shape and the type of each result. There is at least one.
    fn results(&self, operands: &Operands) -> Vec<(Shape, DType)>;

    /// A plan for the call, and the bytes of its workspace.
    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)>;

    /// # Safety
    ///
    /// The plan was made for this call, and the stream is its device's. The call's operands, its results and a workspace
    /// of the planned size stay allocated until the run has ended. Until then nothing else writes any of them, or reads
    /// the results or the workspace, which overlap nothing.
    unsafe fn run(&self, plan: &Self::Plan, call: &Call<'_>, workspace: u64, stream: RawStream)
    -> warpweft::Result<()>;

    /// The gradients of at least the operands that [need one](Operands::needs_gradient), by their indices.
    fn gradients(&self, backward: &Backward<'_>) -> Result<Gradients>;
}

pub(crate) type Gradients = Vec<Option<Tensor>>;

/// The tensors that an operation reads. Indexing gives one that is not optional.
#[derive(Clone)]
pub(crate) struct Operands(Vec<Option<Tensor>>);

impl Operands {
    pub fn get(&self, index: usize) -> Option<&Tensor> {
        self.0.get(index)?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = Option<&Tensor>> {
        self.0.iter().map(Option::as_ref)
    }

    pub fn dtype(&self) -> DType {
        self[0].dtype()
    }

    pub fn needs_gradient(&self, index: usize) -> bool {
        self.get(index).is_some_and(Tensor::track_op)
    }

    /// The `gradient` of the operand at `index`, if that needs one.
    pub fn if_needed(&self, index: usize, gradient: impl FnOnce() -> Result<Tensor>) -> Result<Option<Tensor>> {
        self.needs_gradient(index).then(gradient).transpose()
    }

    /// A result like each of these operands that is there.
    pub fn like(&self, indices: impl IntoIterator<Item = usize>) -> Vec<(Shape, DType)> {
        indices.into_iter().filter_map(|index| self.get(index)).map(|it| (it.shape().clone(), it.dtype())).collect()
    }
}

impl std::ops::Index<usize> for Operands {
    type Output = Tensor;

    fn index(&self, index: usize) -> &Tensor {
        self.get(index).expect("the operand is not optional")
    }
}

impl<'a, T: Into<Option<&'a Tensor>>> FromIterator<T> for Operands {
    fn from_iter<I: IntoIterator<Item = T>>(tensors: I) -> Self {
        Self(tensors.into_iter().map(|tensor| tensor.into().cloned()).collect())
    }
}

impl<'a, T: Into<Option<&'a Tensor>>, const N: usize> From<[T; N]> for Operands {
    fn from(tensors: [T; N]) -> Self {
        tensors.into_iter().collect()
    }
}

/// What an operation computes its operands' gradients from.
pub(crate) struct Backward<'a> {
    pub operands: &'a Operands,
    /// The result that is differentiated, without its history.
    pub result: &'a Tensor,
    /// That result's gradient.
    pub gradient: &'a Tensor,
    /// The further results of [`apply_saving`].
    pub saved: &'a [Tensor],
}

/// The type that sums of `dtype` are kept in.
pub(crate) fn sum_type(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

/// The first result of an operation.
pub(crate) fn apply<O: Operation>(operation: O, operands: impl Into<Operands>) -> Result<Tensor> {
    Ok(apply_saving(operation, operands)?.0)
}

/// The first result of an operation, and the further ones. Those have no history, and are saved for the first's backward pass.
pub(crate) fn apply_saving<O: Operation>(operation: O, operands: impl Into<Operands>) -> Result<(Tensor, Vec<Tensor>)> {
    let operands = operands.into();
    let mut results = compute(&operation, &operands)?;
    let saved: Vec<_> = results.drain(1..).map(Tensor::from).collect();
    Ok((record(Arc::new(operation), operands, results.remove(0), saved.clone())?, saved))
}

/// All results of an operation, each with its history.
pub(crate) fn apply_each<O: Operation>(operation: O, operands: impl Into<Operands>) -> Result<Vec<Tensor>> {
    let (operation, operands) = (Arc::new(operation), operands.into());
    let results = compute(&*operation, &operands)?.into_iter();
    results.map(|result| record(operation.clone(), operands.clone(), result, Vec::new())).collect()
}

fn record<O: Operation>(
    operation: Arc<O>,
    operands: Operands,
    result: (Storage, Shape),
    saved: Vec<Tensor>,
) -> Result<Tensor> {
    let tracked = operands.iter().flatten().filter(|operand| operand.track_op()).cloned().collect();
    graph::record(O::NAME, result, tracked, move |result, gradient| {
        let backward = Backward { operands: &operands, result: &result.detach(), gradient, saved: &saved };
        let gradients = operation.gradients(&backward)?.into_iter().enumerate();
        Ok(gradients.filter_map(|(index, gradient)| gradient.filter(|_| operands.needs_gradient(index))).collect())
    })
}

/// Checks that the operands go together, and runs the operation.
fn compute<O: Operation>(operation: &O, operands: &Operands) -> Result<Vec<(Storage, Shape)>> {
    let (dtype, device, op) = (operands.dtype(), operands[0].device(), O::NAME);
    for (index, other) in operands.iter().enumerate().filter_map(|(index, operand)| Some((index, operand?))) {
        if other.dtype() != dtype && !(O::WIDE_OPERANDS.contains(&index) && other.dtype() == sum_type(dtype)) {
            return Err(Error::DTypeMismatchBinaryOp { lhs: dtype, rhs: other.dtype(), op });
        }
        if other.device().location() != device.location() {
            return Err(Error::DeviceMismatchBinaryOp { lhs: device.location(), rhs: other.device().location(), op });
        }
    }
    let results = operation.results(operands);
    for (shape, dtype) in &results {
        if shape.dims().iter().try_fold(dtype.size_in_bytes(), |bytes, &size| bytes.checked_mul(size)).is_none() {
            bail!("the result of {op} would have the shape {shape:?}, which no memory can hold");
        }
    }
    let locked: Vec<_> = operands.iter().map(|operand| Some(operand?.storage_and_layout().0)).collect();
    let storages: Vec<_> = locked.iter().map(Option::as_deref).collect();
    let computed = match device {
        Device::Cpu => cpu::run(operation, operands, &storages, &results)?,
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::run(operation, operands, &storages, &results, device)?,
        #[cfg(not(feature = "cuda"))]
        Device::Cuda(_) => bail!("warpweft cannot take CUDA tensors, because its `cuda` feature is off"),
        Device::Metal(_) => bail!("warpweft cannot take tensors on {:?}", device.location()),
    };
    Ok(computed.into_iter().zip(results).map(|(storage, (shape, _))| (storage, shape)).collect())
}

/// Evaluates `$body` with `$T` standing for the element type of a candle [`DType`], or refuses that type.
macro_rules! with_float {
    ($dtype:expr, $op:expr, $T:ident => $body:expr) => {
        $crate::operation::with_float!(@arms $dtype, $op, $T, $body, BF16: warpweft::bf16, F16: warpweft::f16, F32: f32, F64: f64)
    };
    (@arms $dtype:expr, $op:expr, $T:ident, $body:expr, $($variant:ident: $ty:ty),*) => {
        match $dtype {
            $(candle_core::DType::$variant => {
                type $T = $ty;
                $body
            })*
            other => Err(candle_core::Error::UnsupportedDTypeForOp(other, $op)),
        }
    };
}
use with_float;
