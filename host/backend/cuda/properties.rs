//! What a GPU is, and which of its kernels the installed driver can run.

use std::ffi::{CStr, c_int};

use super::api::{Api, Attribute};
use super::images::{BYTE_INSTRUCTIONS_DRIVER, least_driver};
use crate::device::arch::Target;
use crate::device::capabilities::Capabilities;
use crate::device::rates::Rates;
use crate::{Arch, Result, Tier};

/// What the driver says of a GPU, and of itself.
pub(super) struct Properties {
    /// The `CUdevice`.
    pub device: c_int,
    pub name: String,
    pub memory_bytes: usize,
    /// The GPU with all capabilities of its architecture, whatever the driver lacks.
    pub target: Target,
    /// The CUDA version that the driver supports, as `(major, minor)`.
    pub driver_version: (u32, u32),
    pub has_pools: bool,
}

impl Properties {
    pub fn of(api: &Api, ordinal: usize) -> Result<Self> {
        let (mut device, mut version, mut memory_bytes, mut name) = (0, 0, 0, [0u8; 256]);
        // SAFETY: the driver writes one value each time, and no more of the name than it is given room for.
        unsafe {
            api.cuDriverGetVersion(&raw mut version)?;
            api.cuDeviceGet(&raw mut device, ordinal as c_int)?;
            api.cuDeviceTotalMem_v2(&raw mut memory_bytes, device)?;
            api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device)?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the driver writes one integer.
            unsafe { api.cuDeviceGetAttribute(&raw mut value, which, device) }.map(|()| value as u32)
        };
        let name = CStr::from_bytes_until_nul(&name).expect("the last byte is NUL").to_string_lossy().into_owned();
        Ok(Self {
            device,
            target: target(&name, attribute)?,
            name,
            memory_bytes,
            driver_version: (version as u32 / 1000, version as u32 % 1000 / 10),
            // A driver from before pools refuses the question.
            has_pools: attribute(Attribute::MemoryPoolsSupported).is_ok_and(|supported| supported != 0),
        })
    }
}

/// The GPU of this `name`, whose attributes `get` reads. A clock that the driver does not report is a typical card's.
fn target(name: &str, get: impl Fn(Attribute) -> Result<u32>) -> Result<Target> {
    let arch = Arch::new(get(Attribute::CapabilityMajor)?, get(Attribute::CapabilityMinor)?)?;
    let typical = Target::typical(arch);
    let reported = |which| get(which).ok().filter(|&value| value > 0).map(f64::from);
    // Memory moves data on both edges of its clock.
    let memory = reported(Attribute::MemoryClockKilohertz).zip(reported(Attribute::MemoryBusBits));
    Ok(Target {
        multiprocessors: get(Attribute::Multiprocessors)?,
        shared_bytes: get(Attribute::SharedBytesPerBlockOptIn)?,
        l2_bytes: get(Attribute::L2Bytes)?.into(),
        cycles_per_us: reported(Attribute::ClockKilohertz).map_or(typical.cycles_per_us, |kilohertz| kilohertz / 1e3),
        bytes_per_us: memory.map_or(typical.bytes_per_us, |(kilohertz, bits)| 2.0 * kilohertz / 1e3 * bits / 8.0),
        rates: Rates::of(arch, name),
        ..typical
    })
}

/// Those of a GPU's `capabilities` that the driver can use, unless it runs no kernel at all, and why it cannot use more.
///
/// `missing` names a function that TMA, clusters or PDL need and the driver lacks.
pub(super) fn usable(
    capabilities: Capabilities,
    version: (u32, u32),
    missing: Option<&str>,
) -> (Option<Capabilities>, Vec<String>) {
    let for_bytes = Capabilities::MIXED_INTEGER_WGMMA | Capabilities::FP8_MMA;
    let capabilities = if version < BYTE_INSTRUCTIONS_DRIVER { capabilities - for_bytes } else { capabilities };
    if missing.is_none() && version >= least_driver(Tier::Sm90a) {
        return (Some(capabilities), Vec::new());
    }
    let mut limitations = Vec::new();
    let tier = capabilities.tiers().find(|&tier| {
        let (least @ (major, minor), (has_major, has_minor)) = (least_driver(tier), version);
        let reason = match missing {
            _ if version < least => {
                format!("they need a driver for CUDA {major}.{minor}, and this one is for {has_major}.{has_minor}")
            }
            Some(function) if tier == Tier::Sm90a => format!("the driver lacks {function}"),
            _ => return true,
        };
        limitations.push(format!("the {tier} kernels are disabled, as {reason}"));
        false
    });
    (tier.map(|tier| capabilities.limited_to(tier) - Capabilities::PDL), limitations)
}
