//! Memory, which is the host's.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::devices::{MEMORY_BYTES, current};
use crate::objects::{check, create};
use crate::{INVALID_VALUE, ensure, status};

const OUT_OF_MEMORY: u32 = 2;

/// The context and the size of the allocation at each address.
static LIVE: Mutex<BTreeMap<usize, (usize, usize)>> = Mutex::new(BTreeMap::new());

/// The sizes of a context's allocations.
pub fn allocations(context: usize) -> Vec<usize> {
    LIVE.lock().unwrap().values().filter(|live| live.0 == context).map(|live| live.1).collect()
}

fn used_bytes() -> Result<usize, u32> {
    Ok(allocations(current()?).iter().sum())
}

/// Checks that so many bytes lie in one allocation of the current context.
pub fn check_range(start: *const u8, bytes: usize) -> Result<(), u32> {
    let live = LIVE.lock().unwrap();
    let (first, &(context, size)) = live.range(..=start.addr()).next_back().ok_or(INVALID_VALUE)?;
    ensure(context == current()? && start.addr() + bytes <= first + size, INVALID_VALUE)
}

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, 256).expect("it is within the GPU's memory")
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemAlloc_v2(memory: &mut *mut u8, bytes: usize) -> u32 {
    status(|| {
        ensure(bytes <= MEMORY_BYTES - used_bytes()?, OUT_OF_MEMORY)?;
        *memory = alloc::alloc_zeroed(layout(bytes));
        LIVE.lock().unwrap().insert(memory.addr(), (current()?, bytes));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemFree_v2(memory: *mut u8) -> u32 {
    status(|| {
        check_range(memory, 1)?;
        let (_, bytes) = LIVE.lock().unwrap().remove(&memory.addr()).ok_or(INVALID_VALUE)?;
        alloc::dealloc(memory, layout(bytes));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemHostAlloc(memory: &mut *mut u8, bytes: usize, _flags: u32) -> u32 {
    cuMemAlloc_v2(memory, bytes)
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemFreeHost(memory: *mut u8) -> u32 {
    cuMemFree_v2(memory)
}

#[unsafe(no_mangle)]
pub extern "system" fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> u32 {
    status(|| used_bytes().map(|used| (*free, *total) = (MEMORY_BYTES - used, MEMORY_BYTES)))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemsetD8Async(to: *mut u8, value: u8, bytes: usize, stream: usize) -> u32 {
    status(|| check(&[stream]).and(check_range(to, bytes)).map(|()| to.write_bytes(value, bytes)))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemcpyHtoDAsync_v2(to: *mut u8, from: *const u8, bytes: usize, stream: usize) -> u32 {
    status(|| check(&[stream]).and(check_range(to, bytes)).map(|()| to.copy_from(from, bytes)))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: *const u8, bytes: usize, stream: usize) -> u32 {
    status(|| check(&[stream]).and(check_range(from, bytes)).map(|()| to.copy_from(from, bytes)))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemcpyDtoDAsync_v2(to: *mut u8, from: *const u8, bytes: usize, stream: usize) -> u32 {
    check_range(from, bytes).err().unwrap_or_else(|| cuMemcpyHtoDAsync_v2(to, from, bytes, stream))
}

pub extern "system" fn create_pool(pool: &mut usize, _properties: *const u8) -> u32 {
    status(|| create(pool))
}

/// Each is the bytes in use, as the pool keeps nothing.
pub extern "system" fn get_pool_attribute(pool: usize, _attribute: u32, value: &mut usize) -> u32 {
    status(|| check(&[pool]).and(used_bytes()).map(|used| *value = used))
}

pub extern "system" fn set_pool_attribute(pool: usize, _attribute: u32, _value: *const u64) -> u32 {
    status(|| check(&[pool]))
}

pub extern "system" fn trim_pool(pool: usize, _kept_bytes: usize) -> u32 {
    status(|| check(&[pool]))
}

pub unsafe extern "system" fn allocate_from_pool(
    memory: &mut *mut u8,
    bytes: usize,
    pool: usize,
    stream: usize,
) -> u32 {
    check(&[pool, stream]).err().unwrap_or_else(|| cuMemAlloc_v2(memory, bytes))
}

pub unsafe extern "system" fn free_to_pool(memory: *mut u8, stream: usize) -> u32 {
    check(&[stream]).err().unwrap_or_else(|| cuMemFree_v2(memory))
}
