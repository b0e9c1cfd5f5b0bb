//! An operation's tensors as warpweft takes them: a device, types and addresses.

use candle_core::{DType, DeviceLocation, Error, Result, bail};
use warpweft::Device;

use super::Operands;

/// The alignment beyond which no kernel gains.
const FULL_ALIGNMENT: usize = 16;

/// One application of an [`Operation`](super::Operation).
pub(crate) struct Call<'a> {
    pub device: Device,
    /// That of the first operand.
    pub dtype: warpweft::DType,
    pub operands: &'a Operands,
    /// The address of each operand's storage, or 0.
    storages: Vec<u64>,
    results: Vec<u64>,
}

impl<'a> Call<'a> {
    /// Given the address of each operand's storage, and of each result. The operands have floating-point types.
    pub fn new(operands: &'a Operands, storages: Vec<u64>, results: Vec<u64>) -> Result<Self> {
        let (device, dtype) = (device_at(operands[0].device().location())?, element_type(operands.dtype()));
        Ok(Self { device, dtype, operands, storages, results })
    }

    /// The address of an operand's first element, or 0 if it is absent.
    pub fn operand(&self, index: usize) -> u64 {
        let Some(tensor) = self.operands.get(index) else { return 0 };
        self.storages[index] + (tensor.layout().start_offset() * tensor.dtype().size_in_bytes()) as u64
    }

    /// The address of a result, or 0 if there are not so many.
    pub fn result(&self, index: usize) -> u64 {
        self.results.get(index).copied().unwrap_or(0)
    }
}

/// warpweft's name for one of the four floating-point types that it takes.
pub(crate) fn element_type(dtype: DType) -> warpweft::DType {
    match dtype {
        DType::BF16 => warpweft::DType::Bf16,
        DType::F16 => warpweft::DType::F16,
        DType::F32 => warpweft::DType::F32,
        _ => warpweft::DType::F64,
    }
}

/// The alignment to plan for, given a tensor's address, or the bitwise OR of several.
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
