//! Memory, which is the host's.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::Mutex;
use std::{ptr, slice};

use crate::capture::{enqueue, potentially_unsafe_call, uncaptured_call};
use crate::contexts::current;
use crate::devices::MEMORY_BYTES;
use crate::objects::{check, unique_number};
use crate::{INVALID_VALUE, SUCCESS, ensure, injected, status};

const OUT_OF_MEMORY: u32 = 2;
const POINTER_BUFFER_ID: u32 = 7;

#[derive(Clone, Copy)]
struct Allocation {
    context: usize,
    bytes: usize,
    id: usize,
    /// Whether it came from a pool, and so outlives a reset.
    is_pooled: bool,
}

/// The allocation at each address.
static LIVE: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());
/// The context of each pool's GPU. A reset leaves pools alone.
static POOLS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// The addresses of each of a context's allocations.
pub fn allocations(context: usize) -> Vec<Range<usize>> {
    let live = LIVE.lock().unwrap();
    live.iter().filter(|(_, it)| it.context == context).map(|(&start, it)| start..start + it.bytes).collect()
}

pub fn pool_count(context: usize) -> usize {
    POOLS.lock().unwrap().values().filter(|&&owner| owner == context).count()
}

fn used_bytes() -> Result<usize, u32> {
    Ok(allocations(current()?).iter().map(Range::len).sum())
}

/// The allocation of the current context in which so many bytes lie.
fn find(start: *const u8, bytes: usize) -> Result<Allocation, u32> {
    let (context, live) = (current()?, LIVE.lock().unwrap());
    let (first, &allocation) = live.range(..=start.addr()).next_back().ok_or(INVALID_VALUE)?;
    ensure(allocation.context == context && start.addr() + bytes <= first + allocation.bytes, INVALID_VALUE)?;
    Ok(allocation)
}

pub fn check_range(start: *const u8, bytes: usize) -> Result<(), u32> {
    find(start, bytes).map(drop)
}

fn check_pool(pool: usize) -> Result<(), u32> {
    let owner = *POOLS.lock().unwrap().get(&pool).expect("a destroyed pool is used");
    ensure(owner == current()?, INVALID_VALUE)
}

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, 256).expect("it is within the GPU's memory")
}

unsafe fn allocate(memory: &mut *mut u8, bytes: usize, is_pooled: bool) -> Result<(), u32> {
    ensure(bytes <= MEMORY_BYTES - used_bytes()?, OUT_OF_MEMORY)?;
    let allocation = Allocation { context: current()?, bytes, id: unique_number(), is_pooled };
    *memory = alloc::alloc_zeroed(layout(bytes));
    LIVE.lock().unwrap().insert(memory.expose_provenance(), allocation);
    Ok(())
}

unsafe fn free(memory: *mut u8) -> Result<(), u32> {
    let context = current()?;
    let allocation = LIVE.lock().unwrap().remove(&memory.addr()).expect("memory is freed twice");
    assert_eq!(allocation.context, context, "memory is freed in another GPU's context");
    alloc::dealloc(memory, layout(allocation.bytes));
    Ok(())
}

/// What a reset does to a context's memory.
pub fn free_all_but_pooled(context: usize) {
    for (address, allocation) in LIVE.lock().unwrap().extract_if(.., |_, it| it.context == context && !it.is_pooled) {
        // SAFETY: `allocate` made it with this size, and it has just left the list.
        unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(address), layout(allocation.bytes)) };
    }
}

/// Checks the stream and the ranges on the device, then copies.
unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize, stream: usize, on_device: &[*const u8]) -> u32 {
    status(|| {
        check(&[stream]).and(uncaptured_call(stream))?;
        on_device.iter().try_for_each(|&start| check_range(start, bytes)).map(|()| to.copy_from(from, bytes))
    })
}

/// Checks the stream and the range, then sets each element.
unsafe fn fill<T: Copy + 'static>(to: *mut T, value: T, len: usize, stream: usize) -> u32 {
    let checked = check(&[stream]).and(check_range(to.cast(), len * size_of::<T>()));
    status(|| checked.map(|()| enqueue(stream, move || slice::from_raw_parts_mut(to, len).fill(value))))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemAlloc_v2(memory: &mut *mut u8, bytes: usize) -> u32 {
    status(|| potentially_unsafe_call().and_then(|()| allocate(memory, bytes, false)))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemFree_v2(memory: *mut u8) -> u32 {
    status(|| free(memory))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemHostAlloc(memory: &mut *mut u8, bytes: usize, _flags: u32) -> u32 {
    status(|| allocate(memory, bytes, false))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemFreeHost(memory: *mut u8) -> u32 {
    status(|| free(memory))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> u32 {
    status(|| used_bytes().map(|used| (*free, *total) = (MEMORY_BYTES - used, MEMORY_BYTES)))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuPointerGetAttribute(value: &mut usize, attribute: u32, memory: *const u8) -> u32 {
    status(|| ensure(attribute == POINTER_BUFFER_ID, INVALID_VALUE).and(find(memory, 1)).map(|it| *value = it.id))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemsetD8Async(to: *mut u8, value: u8, len: usize, stream: usize) -> u32 {
    fill(to, value, len, stream)
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemsetD32Async(to: *mut u32, value: u32, len: usize, stream: usize) -> u32 {
    fill(to, value, len, stream)
}

/// Stamps a direction's copy on a stream, and on the default stream. The last list names its sides on the device.
macro_rules! copies {
    ($($on_stream:ident, $blocking:ident: |$to:ident, $from:ident| $on_device:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "system" fn $on_stream($to: *mut u8, $from: *const u8, bytes: usize, stream: usize) -> u32 {
            copy($to, $from, bytes, stream, &$on_device)
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "system" fn $blocking($to: *mut u8, $from: *const u8, bytes: usize) -> u32 {
            copy($to, $from, bytes, 0, &$on_device)
        }
    )*};
}
copies! {
    cuMemcpyHtoDAsync_v2, cuMemcpyHtoD_v2: |to, from| [to.cast_const()];
    cuMemcpyDtoHAsync_v2, cuMemcpyDtoH_v2: |to, from| [from];
    cuMemcpyDtoDAsync_v2, cuMemcpyDtoD_v2: |to, from| [to.cast_const(), from];
}

/// The start of a `CUmemPoolProps`.
#[repr(C)]
pub struct PoolProperties {
    types: [u32; 3],
    device: c_int,
}

#[unsafe(no_mangle)]
pub extern "system" fn cuMemPoolCreate(pool: &mut usize, properties: &PoolProperties) -> u32 {
    status(|| {
        potentially_unsafe_call()?;
        injected("cuMemPoolCreate")?;
        *pool = unique_number();
        POOLS.lock().unwrap().insert(*pool, properties.device as usize + 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "system" fn cuMemPoolDestroy(pool: usize) -> u32 {
    POOLS.lock().unwrap().remove(&pool).expect("a pool is destroyed twice");
    SUCCESS
}

/// Each is the bytes in use, as the pool keeps nothing.
#[unsafe(no_mangle)]
pub extern "system" fn cuMemPoolGetAttribute(pool: usize, _attribute: u32, value: &mut usize) -> u32 {
    status(|| check_pool(pool).and(used_bytes()).map(|used| *value = used))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuMemPoolSetAttribute(pool: usize, _attribute: u32, _value: *const u64) -> u32 {
    status(|| check_pool(pool))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuMemPoolTrimTo(pool: usize, _kept_bytes: usize) -> u32 {
    status(|| check_pool(pool))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemAllocFromPoolAsync(
    memory: &mut *mut u8,
    bytes: usize,
    pool: usize,
    stream: usize,
) -> u32 {
    status(|| {
        check_pool(pool).and(check(&[stream])).and(uncaptured_call(stream)).and_then(|()| allocate(memory, bytes, true))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuMemFreeAsync(memory: *mut u8, stream: usize) -> u32 {
    status(|| check(&[stream]).and(uncaptured_call(stream)).and_then(|()| free(memory)))
}
