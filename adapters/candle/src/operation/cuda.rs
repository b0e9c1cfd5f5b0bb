//! Operations on CUDA tensors, with candle's allocator and on its stream.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cuda_backend::cudarc::driver::{DevicePtr, DevicePtrMut};
use candle_core::{CudaDevice, DType, Error, Result, Shape, Storage};
use warpweft::RawStream;

use super::{Call, Operands, Operation, with_float};

/// Runs the operation on the operands' locked `storages`, into new ones for its `results`.
pub(super) fn run<O: Operation>(
    operation: &O,
    operands: &Operands,
    storages: &[Option<&Storage>],
    results: &[(Shape, DType)],
    device: &CudaDevice,
) -> Result<Vec<Storage>> {
    let stream = device.cuda_stream();
    // Each guard records the use of its memory when it is dropped, so they all outlive the launches.
    let reads = storages.iter().map(|storage| {
        let Some(Storage::Cuda(storage)) = storage else { return Ok((0, None)) };
        let (address, guard) =
            with_float!(storage.dtype(), O::NAME, T => Ok(storage.as_cuda_slice::<T>()?.device_ptr(&stream)))?;
        Ok((address, Some(guard)))
    });
    let (reads, _reading): (_, Vec<_>) = reads.collect::<Result<_>>()?;
    // SAFETY: the run writes every element before anything reads it.
    let results = results.iter().map(|(shape, dtype)| unsafe { device.alloc_uninit(shape, *dtype) });
    let mut results = results.collect::<Result<Vec<_>>>()?;
    {
        let writes = results.iter_mut().map(|storage| {
            with_float!(storage.dtype(), O::NAME, T => Ok(storage.as_cuda_slice_mut::<T>()?.device_ptr_mut(&stream)))
        });
        let (writes, _writing): (_, Vec<_>) = writes.collect::<Result<_>>()?;
        let call = Call::new(operands, reads, writes)?;
        let (plan, bytes) = operation.plan(&call).map_err(Error::wrap)?;

        // SAFETY: a workspace may hold garbage.
        let mut workspace = (bytes > 0).then(|| unsafe { device.alloc::<u8>(bytes) }).transpose()?;
        let (workspace, _scratching) = workspace.as_mut().map(|memory| memory.device_ptr_mut(&stream)).unzip();
        // SAFETY: candle keeps each layout within its storage, and uses the primary context. The results and the
        // workspace are new and as long as planned, and all memory is freed in the order of this stream.
        unsafe { operation.run(&plan, &call, workspace.unwrap_or(0), RawStream::from_ptr(stream.cu_stream().cast())) }
            .map_err(Error::wrap)?;
    }
    Ok(results.into_iter().map(Storage::Cuda).collect())
}
