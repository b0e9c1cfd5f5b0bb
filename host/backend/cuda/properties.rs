//! What a GPU is, and which of its kernels the installed driver can run.

use std::ffi::{CStr, c_int};

use super::driver::{Attribute, call};
use crate::backend::cuda::images::least_driver;
use crate::device::arch::Target;
use crate::{Arch, Result, Tier};

pub(super) fn attribute(device: c_int, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the driver writes one integer.
    unsafe { call!(cuDeviceGetAttribute(&raw mut value, attribute, device)) }.map(|()| value as u32)
}

/// The CUDA version that the driver supports, as `(major, minor)`.
pub(super) fn driver_version() -> Result<(u32, u32)> {
    let mut version = 0;
    // SAFETY: the driver writes one integer.
    unsafe { call!(cuDriverGetVersion(&raw mut version)) }?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// With the best tier of the architecture. A rate that the driver does not report is that of a typical card.
pub(super) fn target(device: c_int) -> Result<Target> {
    let get = |which| attribute(device, which);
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
        ..typical
    })
}

/// The highest tier up to `best` that the driver can run, if any, and why it cannot run those above.
///
/// `missing` names a function that Hopper's kernels need and the driver lacks.
pub(super) fn usable_tier(best: Tier, version: (u32, u32), missing: Option<&CStr>) -> (Option<Tier>, Vec<String>) {
    let mut limitations = Vec::new();
    let usable = [Tier::Sm90a, Tier::Sm80, Tier::Sm70].into_iter().filter(|&tier| tier <= best).find(|&tier| {
        let (least @ (major, minor), (has_major, has_minor)) = (least_driver(tier), version);
        let reason = match missing {
            _ if version < least => {
                format!("they need a driver for CUDA {major}.{minor}, and this one is for {has_major}.{has_minor}")
            }
            Some(function) if tier == Tier::Sm90a => format!("the driver lacks {}", function.to_string_lossy()),
            _ => return true,
        };
        limitations.push(format!("the {tier} kernels are disabled, as {reason}"));
        false
    });
    (usable, limitations)
}
