//! From a candle custom operation to a raw run: addresses, the result's memory, the workspace and the stream.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{
    CpuStorage, CustomOp1, CustomOp2, CustomOp3, DType, DeviceLocation, Error, Layout, Result, Shape, Tensor, bail,
};
use warpweft::{Device, RawStream};

/// The alignment beyond which no kernel gains.
const FULL_ALIGNMENT: usize = 16;

/// Something that warpweft computes from tensors of one type, into a new contiguous one of that type.
pub(crate) trait Operation: Send + Sync + 'static {
    const NAME: &str;
    type Plan;

    fn shape(&self) -> &Shape;

    /// A plan for the call, and the bytes of its workspace.
    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)>;

    /// # Safety
    ///
    /// The plan was made for this call, and the stream is its device's. The call's operands, its result and a workspace
    /// of the planned size stay allocated until the run has ended. Until then nothing else writes any of them, or reads
    /// the result or the workspace, which overlap nothing.
    unsafe fn run(&self, plan: &Self::Plan, call: &Call<'_>, workspace: u64, stream: RawStream)
    -> warpweft::Result<()>;

    /// The gradient of the operand at `index`, given that of the result.
    fn gradient(&self, _index: usize, _operands: &[&Tensor], _of_result: &Tensor) -> Result<Tensor> {
        Err(Error::BackwardNotSupported { op: Self::NAME })
    }

    /// The gradients of at least the operands that need one. An operation that computes them together replaces this.
    fn gradients(&self, operands: &[&Tensor], of_result: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let of = |index: usize| operands[index].track_op().then(|| self.gradient(index, operands, of_result));
        (0..operands.len()).map(|index| of(index).transpose()).collect()
    }
}

/// One application of an [`Operation`].
pub(crate) struct Call<'a> {
    pub device: Device,
    pub dtype: warpweft::DType,
    /// The address of each operand's first element, and its layout.
    pub operands: Vec<(u64, &'a Layout)>,
    pub result: u64,
}

impl<'a> Call<'a> {
    /// Given the address of each operand's storage.
    fn new(
        location: DeviceLocation,
        dtype: DType,
        storages: impl Iterator<Item = (u64, &'a Layout)>,
        result: u64,
    ) -> Result<Self> {
        let first = |(start, layout): (u64, &'a Layout)| {
            (start + (layout.start_offset() * dtype.size_in_bytes()) as u64, layout)
        };
        let dtype = match dtype {
            DType::BF16 => warpweft::DType::Bf16,
            DType::F16 => warpweft::DType::F16,
            DType::F32 => warpweft::DType::F32,
            _ => warpweft::DType::F64,
        };
        Ok(Self { device: device_at(location)?, dtype, operands: storages.map(first).collect(), result })
    }
}

/// The alignment to plan for, given a tensor's address.
pub(crate) fn alignment(address: u64) -> usize {
    1 << (address | FULL_ALIGNMENT as u64).trailing_zeros()
}

/// The device that runs tensors which lie there.
pub(crate) fn device_at(location: DeviceLocation) -> Result<Device> {
    match location {
        DeviceLocation::Cuda { gpu_id } => Device::cuda(gpu_id).map_err(Error::wrap),
        #[cfg(feature = "emulator")]
        DeviceLocation::Cpu => Ok(Device::emulated(warpweft::Arch::Sm90)),
        #[cfg(not(feature = "emulator"))]
        DeviceLocation::Cpu => bail!("warpweft cannot take CPU tensors, because its `emulator` feature is off"),
        _ => bail!("warpweft cannot take tensors on {location:?}"),
    }
}

/// Applies an operation to one, two or three tensors.
pub(crate) fn apply<O: Operation>(operation: O, operands: &[&Tensor]) -> Result<Tensor> {
    let (dtype, op) = (operands[0].dtype(), O::NAME);
    if let Some(other) = operands.iter().find(|operand| operand.dtype() != dtype) {
        return Err(Error::DTypeMismatchBinaryOp { lhs: dtype, rhs: other.dtype(), op });
    }
    let shape = operation.shape();
    if shape.dims().iter().try_fold(dtype.size_in_bytes(), |bytes, &size| bytes.checked_mul(size)).is_none() {
        bail!("the result of {op} would have the shape {shape:?}, which no memory can hold");
    }
    match operands {
        [first] => first.apply_op1(Custom(operation)),
        [first, second] => first.apply_op2(second, Custom(operation)),
        [first, second, third] => first.apply_op3(second, third, Custom(operation)),
        _ => unreachable!("candle has no custom operation of more tensors"),
    }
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

/// An [`Operation`] as candle takes it.
struct Custom<O>(O);

impl<O: Operation> Custom<O> {
    /// Those of the operands that need one.
    fn gradients<const N: usize>(&self, operands: [&Tensor; N], of_result: &Tensor) -> Result<[Option<Tensor>; N]> {
        let mut gradients = self.0.gradients(&operands, of_result)?;
        Ok(std::array::from_fn(|index| gradients[index].take().filter(|_| operands[index].track_op())))
    }
}

/// Stamps the methods of a custom operation whose operands have these storages and layouts.
macro_rules! forward_methods {
    ($($storage:ident, $layout:ident);*) => {
        fn name(&self) -> &'static str {
            O::NAME
        }

        fn cpu_fwd(&self, $($storage: &CpuStorage, $layout: &Layout),*) -> Result<(CpuStorage, Shape)> {
            Ok((cpu::run(&self.0, &[$(($storage, $layout)),*])?, self.0.shape().clone()))
        }

        #[cfg(feature = "cuda")]
        fn cuda_fwd(&self, $($storage: &candle_core::CudaStorage, $layout: &Layout),*) -> Result<(candle_core::CudaStorage, Shape)> {
            Ok((cuda::run(&self.0, &[$(($storage, $layout)),*])?, self.0.shape().clone()))
        }
    };
}

impl<O: Operation> CustomOp1 for Custom<O> {
    forward_methods!(a, a_layout);

    fn bwd(&self, a: &Tensor, _: &Tensor, of_result: &Tensor) -> Result<Option<Tensor>> {
        self.gradients([a], of_result).map(|[gradient]| gradient)
    }
}

impl<O: Operation> CustomOp2 for Custom<O> {
    forward_methods!(a, a_layout; b, b_layout);

    fn bwd(&self, a: &Tensor, b: &Tensor, _: &Tensor, of_result: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.gradients([a, b], of_result).map(Into::into)
    }
}

impl<O: Operation> CustomOp3 for Custom<O> {
    forward_methods!(a, a_layout; b, b_layout; c, c_layout);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        _: &Tensor,
        of_result: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.gradients([a, b, c], of_result).map(Into::into)
    }
}
