//! Handles that belong to a context, among them streams and events. All work has ended when its call returns.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::capture::uncaptured_call;
use crate::contexts::{INVALID_CONTEXT, current};
use crate::{SUCCESS, ensure, memory, status};

/// The context of each live handle.
static OWNERS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// A number for a handle or an id, which the process has not had before.
pub fn unique_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(16);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub fn create(handle: &mut usize) -> Result<(), u32> {
    let context = current()?;
    *handle = unique_number();
    OWNERS.lock().unwrap().insert(*handle, context);
    Ok(())
}

fn owner(handle: usize) -> usize {
    *OWNERS.lock().unwrap().get(&handle).expect("a destroyed handle is used")
}

/// Checks that the handles are of the current context. Zero stands for its default stream.
pub fn check(handles: &[usize]) -> Result<(), u32> {
    let owners: Vec<_> = handles.iter().filter(|&&handle| handle != 0).map(|&handle| owner(handle)).collect();
    let context = current()?;
    ensure(owners.iter().all(|&owner| owner == context), INVALID_CONTEXT)
}

/// It needs no current context.
fn destroy(handle: usize) -> u32 {
    OWNERS.lock().unwrap().remove(&handle).expect("a handle is destroyed twice");
    SUCCESS
}

/// What a reset does to a context's handles.
pub fn destroy_all(context: usize) {
    OWNERS.lock().unwrap().retain(|_, owner| *owner != context);
}

/// For tests: the handles, pools and allocations of a GPU.
#[unsafe(no_mangle)]
pub extern "system" fn mockLiveObjects(ordinal: usize) -> usize {
    let context = ordinal + 1;
    let handles = OWNERS.lock().unwrap().values().filter(|&&owner| owner == context).count();
    handles + memory::pool_count(context) + memory::allocations(context).len()
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamCreate(stream: &mut usize, _flags: u32) -> u32 {
    status(|| create(stream))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamCreateWithPriority(stream: &mut usize, _flags: u32, _priority: i32) -> u32 {
    status(|| create(stream))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamGetCtx(stream: usize, context: &mut usize) -> u32 {
    *context = owner(stream);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamDestroy_v2(stream: usize) -> u32 {
    destroy(stream)
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamSynchronize(stream: usize) -> u32 {
    status(|| check(&[stream]).and(uncaptured_call(stream)))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) -> u32 {
    status(|| check(&[stream, event]).and(uncaptured_call(stream)))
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
    status(|| check(&[event, stream]).and(uncaptured_call(stream)))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuEventSynchronize(event: usize) -> u32 {
    status(|| check(&[event]))
}

/// It is so long that tuning times single runs, so all candidates are equally fast.
#[unsafe(no_mangle)]
pub extern "system" fn cuEventElapsedTime(milliseconds: &mut f32, start: usize, end: usize) -> u32 {
    status(|| check(&[start, end]).map(|()| *milliseconds = 5.0))
}
