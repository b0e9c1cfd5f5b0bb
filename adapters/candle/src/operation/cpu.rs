//! Operations on CPU tensors, which the emulator runs in place.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DeviceLocation, Error, Layout, Result, WithDType};
use warpweft::RawStream;

use super::{Call, Operation, with_float};

pub(super) fn run<O: Operation>(operation: &O, operands: &[(&CpuStorage, &Layout)]) -> Result<CpuStorage> {
    with_float!(operands[0].0.dtype(), O::NAME, T => run_as::<O, T>(operation, operands))
}

fn run_as<O: Operation, T: WithDType>(operation: &O, operands: &[(&CpuStorage, &Layout)]) -> Result<CpuStorage> {
    let address =
        |&(storage, layout)| Ok((T::cpu_storage_as_slice(storage)?.as_ptr().expose_provenance() as u64, layout));
    let storages = operands.iter().map(address).collect::<Result<Vec<_>>>()?;
    let mut result = filled(T::zero(), operation.shape().elem_count())?;
    let call =
        Call::new(DeviceLocation::Cpu, T::DTYPE, storages.into_iter(), result.as_mut_ptr().expose_provenance() as u64)?;
    let (plan, bytes) = operation.plan(&call).map_err(Error::wrap)?;
    let mut workspace = filled(0u128, bytes.div_ceil(size_of::<u128>()))?;
    // SAFETY: candle keeps each layout within its storage, which it has locked for reading. The result and the workspace
    // are new and as long as planned, and the emulator has finished when the call returns.
    unsafe { operation.run(&plan, &call, workspace.as_mut_ptr().expose_provenance() as u64, RawStream::DEFAULT) }
        .map_err(Error::wrap)?;
    Ok(T::to_cpu_storage_owned(result))
}

/// As `vec![value; len]`, with an error where that would abort.
fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(Error::wrap)?;
    values.resize(len, value);
    Ok(values)
}
