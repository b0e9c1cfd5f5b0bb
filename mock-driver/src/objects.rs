//! Handles that belong to a context, among them streams and events. All work has ended when its call returns.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::devices::{INVALID_CONTEXT, current};
use crate::{ensure, status};

const INVALID_HANDLE: u32 = 400;

/// The context of each live handle.
static OWNERS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

pub fn create(handle: &mut usize) -> Result<(), u32> {
    static NEXT: AtomicUsize = AtomicUsize::new(16);
    *handle = NEXT.fetch_add(1, Ordering::Relaxed);
    OWNERS.lock().unwrap().insert(*handle, current()?);
    Ok(())
}

/// Checks that the handles are live, and of the current context.
pub fn check(handles: &[usize]) -> Result<(), u32> {
    let owners = OWNERS.lock().unwrap();
    handles
        .iter()
        .try_for_each(|handle| ensure(*owners.get(handle).ok_or(INVALID_HANDLE)? == current()?, INVALID_CONTEXT))
}

fn destroy(handle: usize) -> u32 {
    status(|| check(&[handle]).map(|()| _ = OWNERS.lock().unwrap().remove(&handle)))
}

/// For tests: the handles and allocations of a GPU.
#[unsafe(no_mangle)]
pub extern "system" fn mockLiveObjects(ordinal: usize) -> usize {
    let handles = OWNERS.lock().unwrap().values().filter(|&&context| context == ordinal + 1).count();
    handles + crate::memory::allocations(ordinal + 1).len()
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamCreate(stream: &mut usize, _flags: u32) -> u32 {
    status(|| create(stream))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamDestroy_v2(stream: usize) -> u32 {
    destroy(stream)
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamSynchronize(stream: usize) -> u32 {
    status(|| check(&[stream]))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) -> u32 {
    status(|| check(&[stream, event]))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuEventCreate(event: &mut usize, _flags: u32) -> u32 {
    status(|| create(event))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuEventDestroy_v2(event: usize) -> u32 {
    destroy(event)
}

#[unsafe(no_mangle)]
pub extern "system" fn cuEventRecord(event: usize, stream: usize) -> u32 {
    status(|| check(&[event, stream]))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuEventSynchronize(event: usize) -> u32 {
    status(|| check(&[event]))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuEventElapsedTime(milliseconds: &mut f32, start: usize, end: usize) -> u32 {
    status(|| check(&[start, end]).map(|()| *milliseconds = 0.1))
}
