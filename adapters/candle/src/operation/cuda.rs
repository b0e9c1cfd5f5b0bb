//! Operations on CUDA tensors, with candle's allocator and on its stream.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cuda_backend::CudaDType;
use candle_core::cuda_backend::cudarc::driver::{DevicePtr, DevicePtrMut, DeviceRepr};
use candle_core::{CudaStorage, Error, Layout, Result, WithDType};
use warpweft::RawStream;

use super::{Call, Operation, with_float};

pub(super) fn run<O: Operation>(operation: &O, operands: &[(&CudaStorage, &Layout)]) -> Result<CudaStorage> {
    with_float!(operands[0].0.dtype(), O::NAME, T => run_as::<O, T>(operation, operands))
}

fn run_as<O: Operation, T: WithDType + CudaDType + DeviceRepr>(
    operation: &O,
    operands: &[(&CudaStorage, &Layout)],
) -> Result<CudaStorage> {
    let device = &operands[0].0.device;
    let stream = device.cuda_stream();
    // SAFETY: the run writes every element before anything reads it.
    let mut result = unsafe { device.alloc::<T>(operation.shape().elem_count()) }?;
    {
        // Each guard records the use of its memory when it is dropped, so they all outlive the launches.
        let reads = operands.iter().map(|(storage, _)| Ok(storage.as_cuda_slice::<T>()?.device_ptr(&stream)));
        let (reads, (address, _writing)) = (reads.collect::<Result<Vec<_>>>()?, result.device_ptr_mut(&stream));
        let storages = reads.iter().zip(operands).map(|((start, _), &(_, layout))| (*start, layout));
        let call = Call::new(device.location(), T::DTYPE, storages, address)?;
        let (plan, bytes) = operation.plan(&call).map_err(Error::wrap)?;

        // SAFETY: a workspace may hold garbage.
        let mut workspace = (bytes > 0).then(|| unsafe { device.alloc::<u8>(bytes) }).transpose()?;
        let (workspace, _scratching) = workspace.as_mut().map(|memory| memory.device_ptr_mut(&stream)).unzip();
        // SAFETY: candle keeps each layout within its storage, and uses the primary context. The result and the
        // workspace are new and as long as planned, and all memory is freed in the order of this stream.
        unsafe { operation.run(&plan, &call, workspace.unwrap_or(0), RawStream::from_ptr(stream.cu_stream().cast())) }
            .map_err(Error::wrap)?;
    }
    Ok(CudaStorage::wrap_cuda_slice(result, device.clone()))
}
