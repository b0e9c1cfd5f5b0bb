//! The GPUs, and each thread's stack of contexts. A context's handle is its GPU's ordinal plus 1.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int};

use crate::{INVALID_VALUE, SUCCESS, status};

pub const INVALID_CONTEXT: u32 = 201;
pub const MEMORY_BYTES: usize = 1 << 30;

/// Each GPU's compute capability, as one number, and the KiB of shared memory that a block may have.
const GPUS: [(u32, u32); 12] = [
    (90, 227),
    (90, 227),
    (61, 48),
    (70, 96),
    (75, 64),
    (80, 163),
    (86, 99),
    (89, 99),
    (100, 227),
    (120, 99),
    (130, 99),
    (90, 227),
];

thread_local! {
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    static PUSHES: Cell<usize> = const { Cell::new(0) };
}

pub fn current() -> Result<usize, u32> {
    CONTEXTS.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)
}

/// The current GPU's compute capability and shared memory in bytes.
pub fn current_gpu() -> Result<(u32, u32), u32> {
    current().map(|context| (GPUS[context - 1].0, GPUS[context - 1].1 << 10))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuDeviceGetCount(count: &mut c_int) -> u32 {
    *count = GPUS.len() as c_int;
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "system" fn cuDeviceGet(device: &mut c_int, ordinal: c_int) -> u32 {
    *device = ordinal;
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuDeviceGetName(name: *mut c_char, _room: c_int, _device: c_int) -> u32 {
    name.copy_from(c"mock".as_ptr(), 5);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "system" fn cuDeviceTotalMem_v2(bytes: &mut usize, _device: c_int) -> u32 {
    *bytes = MEMORY_BYTES;
    SUCCESS
}

/// It does not know the clocks.
#[unsafe(no_mangle)]
pub extern "system" fn cuDeviceGetAttribute(value: &mut u32, attribute: u32, device: c_int) -> u32 {
    let (capability, shared_kib) = GPUS[device as usize];
    status(|| {
        *value = match attribute {
            16 => 48,
            38 => 4 << 20,
            75 => capability / 10,
            76 => capability % 10,
            97 => shared_kib << 10,
            115 if crate::version() >= 11_020 => 1,
            _ => return Err(INVALID_VALUE),
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "system" fn cuDevicePrimaryCtxRetain(context: &mut usize, device: c_int) -> u32 {
    *context = device as usize + 1;
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "system" fn cuCtxGetCurrent(context: &mut usize) -> u32 {
    *context = current().unwrap_or(0);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "system" fn cuCtxPushCurrent_v2(context: usize) -> u32 {
    CONTEXTS.with_borrow_mut(|stack| stack.push(context));
    PUSHES.set(PUSHES.get() + 1);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "system" fn cuCtxPopCurrent_v2(context: &mut usize) -> u32 {
    status(|| CONTEXTS.with_borrow_mut(Vec::pop).map(|popped| *context = popped).ok_or(INVALID_CONTEXT))
}

/// Sets the count of the contexts that this thread has pushed, and returns what it was.
#[unsafe(no_mangle)]
pub extern "system" fn mockReplacePushes(count: usize) -> usize {
    PUSHES.replace(count)
}
