//! Operations on CPU tensors, which the emulator runs in place.

use candle_core::backend::BackendStorage;
use candle_core::{DType, Error, Result, Shape, Storage, WithDType};
use warpweft::RawStream;

use super::{Call, Operands, Operation, with_float};

/// Runs the operation on the operands' locked `storages`, into new ones for its `results`.
pub(super) fn run<O: Operation>(
    operation: &O,
    operands: &Operands,
    storages: &[Option<&Storage>],
    results: &[(Shape, DType)],
) -> Result<Vec<Storage>> {
    let reads = storages.iter().map(|storage| {
        let Some(Storage::Cpu(storage)) = storage else { return Ok(0) };
        with_float!(storage.dtype(), O::NAME, T => Ok(storage.as_slice::<T>()?.as_ptr().expose_provenance() as u64))
    });
    let reads = reads.collect::<Result<_>>()?;
    let results = results.iter().map(|(shape, dtype)| with_float!(*dtype, O::NAME, T => allocate::<T>(shape)));
    let (writes, results) = results.collect::<Result<_>>()?;
    let call = Call::new(operands, reads, writes)?;
    let (plan, bytes) = operation.plan(&call).map_err(Error::wrap)?;
    let mut workspace = filled(0u128, bytes.div_ceil(size_of::<u128>()))?;
    // SAFETY: candle keeps each layout within its storage, which is locked for reading. The results and the workspace
    // are new and as long as planned, and the emulator has finished when the call returns.
    unsafe { operation.run(&plan, &call, workspace.as_mut_ptr().expose_provenance() as u64, RawStream::DEFAULT) }
        .map_err(Error::wrap)?;
    Ok(results)
}

/// New storage, and the address through which it may be written.
fn allocate<T: WithDType>(shape: &Shape) -> Result<(u64, Storage)> {
    let mut values = filled(T::zero(), shape.elem_count())?;
    Ok((values.as_mut_ptr().expose_provenance() as u64, Storage::Cpu(T::to_cpu_storage_owned(values))))
}

/// As `vec![value; len]`, with an error where that would abort.
fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(Error::wrap)?;
    values.resize(len, value);
    Ok(values)
}
