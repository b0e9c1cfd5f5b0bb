//! Finding out that memory is short before it is touched. An allocation that succeeds proves nothing where the system
//! overcommits: the process is killed later.

use anyhow::{Result, anyhow, ensure};
use bytemuck::Zeroable;
use bytesize::ByteSize;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use warpweft::Device;

/// For all that is not counted: transfer buffers, the judge's sample, the emulator's stacks.
const MARGIN_BYTES: u64 = 64 << 20;

/// Checks that the host has room for `tensor_bytes`, and the device for those and its workspace.
pub fn admit(device: &Device, tensor_bytes: usize, workspace_bytes: usize) -> Result<()> {
    let device_bytes = tensor_bytes.saturating_add(workspace_bytes);
    let Some(capacity) = device.memory_bytes() else {
        return admit_on_host(tensor_bytes.saturating_add(device_bytes), "the tensors and the emulator's copies");
    };
    let [needed, capacity] = [device_bytes, capacity].map(|bytes| ByteSize(bytes as u64));
    ensure!(needed <= capacity, "out of memory: the tensors need {needed}, and {device} has {capacity}");
    admit_on_host(tensor_bytes, "the tensors")
}

/// Checks that the host has room for `bytes` more. `what` is a plural.
pub fn admit_on_host(bytes: usize, what: &str) -> Result<()> {
    let Some(available) = available_on_host() else { return Ok(()) };
    let [needed, free] = [bytes as u64, available.saturating_sub(MARGIN_BYTES)].map(ByteSize);
    ensure!(needed <= free, "out of memory: {what} need {needed}, and the host has {free} free");
    Ok(())
}

/// Zeros, or an error where a plain allocation would abort.
pub fn zeros<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    let bytes = ByteSize(len.saturating_mul(size_of::<T>()) as u64);
    bytemuck::try_zeroed_vec(len).map_err(|()| anyhow!("out of memory: cannot allocate {bytes} on the host"))
}

/// The bytes that this process can still have, within its container's limit, if the system tells.
fn available_on_host() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    // A group's own count of free memory takes its page cache for used, although that gives way.
    let in_group = system.process(pid).and_then(|process| process.cgroup_limits());
    let in_group = in_group.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.available_memory() > 0).then(|| system.available_memory().min(in_group))
}
