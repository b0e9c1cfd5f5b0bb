//! Loads, stores and atomics.

use std::mem::transmute_copy;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use bytemuck::{Pod, bytes_of, bytes_of_mut};

use crate::{
    fault::{fault, require},
    machine::{Access, Space, Touch, require_capability, with},
};

/// The size of a `T`, which fails to compile unless one instruction can move it.
const fn access_bytes<T>() -> u32 {
    const { assert!(matches!(size_of::<T>(), 1 | 2 | 4 | 8 | 16), "one access moves 1, 2, 4, 8 or 16 bytes") };
    size_of::<T>() as u32
}

// Generic functions are compiled with their callers, perhaps unoptimised, so they leave the work to plain ones.
fn global_pointer(address: u64, bytes: u32, access: Access) -> *mut u8 {
    with(|machine| machine.global.pointer(address, bytes.into(), bytes.into(), access))
}

fn constant_pointer(address: u64, bytes: u32) -> *const u8 {
    with(|machine| {
        let hoistable = machine.global.pdl;
        require!(!hoistable, MissingWait, "uses ld.global.nc, which may be moved above the wait for the kernel before");
        machine.global.pointer(address, bytes.into(), bytes.into(), Access::Read)
    })
}

/// `ld.global`.
///
/// Loads and stores of single elements are atomic on the host. Blocks whose indices come from a user, such as two
/// sequences with one slot, may then race as they do on a GPU: for some value, without undefined behaviour.
#[inline]
pub fn load_global<T: Pod>(address: u64) -> T {
    let from = global_pointer(address, access_bytes::<T>(), Access::Read);
    // SAFETY: the pointer is checked, and each arm has the size of a `T`.
    unsafe {
        match const { size_of::<T>() } {
            1 => transmute_copy(&AtomicU8::from_ptr(from).load(Ordering::Relaxed)),
            2 => transmute_copy(&AtomicU16::from_ptr(from.cast()).load(Ordering::Relaxed)),
            4 => transmute_copy(&AtomicU32::from_ptr(from.cast()).load(Ordering::Relaxed)),
            8 => transmute_copy(&AtomicU64::from_ptr(from.cast()).load(Ordering::Relaxed)),
            _ => from.cast::<T>().read(),
        }
    }
}

/// `ld.global.nc`.
#[inline]
pub fn load_global_constant<T: Pod>(address: u64) -> T {
    // SAFETY: the pointer is checked.
    unsafe { constant_pointer(address, access_bytes::<T>()).cast::<T>().read() }
}

/// `st.global`.
#[inline]
pub fn store_global<T: Pod>(address: u64, value: T) {
    let to = global_pointer(address, access_bytes::<T>(), Access::Write);
    // SAFETY: the pointer is checked, and each arm has the size of a `T`.
    unsafe {
        match const { size_of::<T>() } {
            1 => AtomicU8::from_ptr(to).store(transmute_copy(&value), Ordering::Relaxed),
            2 => AtomicU16::from_ptr(to.cast()).store(transmute_copy(&value), Ordering::Relaxed),
            4 => AtomicU32::from_ptr(to.cast()).store(transmute_copy(&value), Ordering::Relaxed),
            8 => AtomicU64::from_ptr(to.cast()).store(transmute_copy(&value), Ordering::Relaxed),
            _ => to.cast::<T>().write(value),
        }
    }
}

/// `atom.global`: replaces the word with `update(word)`, and returns what it was.
pub fn atomic_global(address: u64, update: impl Fn(u32) -> u32) -> u32 {
    // SAFETY: the pointer is checked, and a kernel that also used it otherwise would race.
    let word = unsafe { AtomicU32::from_ptr(global_pointer(address, 4, Access::Write).cast()) };
    word.update(Ordering::Relaxed, Ordering::Relaxed, update)
}

/// `prefetch.global.L2`.
pub fn prefetch_global(address: u64) {
    with(|machine| machine.global.check_bounds(address, 1, Access::Read));
}

/// The address of the block's dynamic shared memory.
pub fn shared_base() -> u32 {
    with(|machine| machine.block().shared.base())
}

/// `%dynamic_smem_size`.
pub fn dynamic_shared_bytes() -> u32 {
    with(|machine| machine.block().shared.dynamic_bytes())
}

/// The address of a `.shared` array, which is the same one for the same `key` and size.
pub fn shared_array(key: u64, bytes: u32) -> u32 {
    with(|machine| machine.block().shared.array(key, bytes))
}

/// `cvta.shared`.
pub fn shared_to_generic(address: u32) -> *mut u8 {
    with(|machine| {
        let shared = &mut machine.block().shared;
        shared.pointer(address.wrapping_sub(shared.base()))
    })
}

/// `cvta.to.shared`.
pub fn generic_to_shared(pointer: *const u8) -> u32 {
    with(|machine| {
        let shared = &mut machine.block().shared;
        let offset = shared.offset_of(pointer);
        shared.base() + offset.unwrap_or_else(|| fault!(InvalidOperand, "takes a pointer for one to shared memory"))
    })
}

/// What a kernel does with a pointer to shared memory or to an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// It reads there.
    Read {
        /// Atomic accesses do not race with each other.
        is_atomic: bool,
    },
    /// It writes there.
    Write {
        /// Likewise.
        is_atomic: bool,
    },
    /// It keeps the pointer, for accesses that the emulator cannot see. The memory then counts as written.
    Escape,
}

/// Checks what a kernel is about to do with so many `bytes` at a generic `pointer`, which are in bounds.
pub fn use_generic(pointer: *const u8, bytes: usize, what: Use) {
    with(|machine| {
        let (bytes, offset) = (bytes as u32, machine.block().shared.offset_of(pointer));
        let (access, is_atomic) = match what {
            Use::Read { is_atomic } => (Access::Read, is_atomic),
            Use::Write { is_atomic } => (Access::Write, is_atomic),
            Use::Escape => return offset.into_iter().for_each(|it| machine.block().shared.count_as_written(it, bytes)),
        };
        let (space, address) = offset.map_or((Space::Global, pointer.addr() as u64), |it| (Space::Shared, it.into()));
        machine.check_for_race(space, address, bytes, Touch { access, is_atomic });
        if let Some(offset) = offset.filter(|_| bytes > 0) {
            machine.check_shared(offset, bytes, access);
        }
    });
}

/// `ld.shared`.
#[inline]
pub fn load_shared<T: Pod>(address: u32) -> T {
    let mut value = T::zeroed();
    read_shared(address, access_bytes::<T>(), bytes_of_mut(&mut value));
    value
}

/// `mapa`, then `ld.shared::cluster`.
pub fn load_shared_in_block<T: Pod>(address: u32, rank: u32) -> T {
    require_capability("ld.shared::cluster", 90);
    with(|machine| {
        let (bytes, rank) = (access_bytes::<T>(), machine.peer(rank));
        let offset = machine.block().shared.offset(address, bytes, bytes);
        bytemuck::pod_read_unaligned(machine.read_shared(rank, offset, bytes))
    })
}

/// `st.shared`.
#[inline]
pub fn store_shared<T: Pod>(address: u32, value: T) {
    write_shared(address, access_bytes::<T>(), bytes_of(&value));
}

/// `atom.shared.add`. No other thread of the block can run between its read and its write.
pub fn atomic_add_shared(address: u32, value: u32) -> u32 {
    with(|machine| {
        let offset = machine.block().shared.offset(address, 4, 4);
        machine.check_shared(offset, 4, Access::Read);
        machine.check_shared(offset, 4, Access::Write);
        // SAFETY: the word is in bounds and aligned.
        unsafe { AtomicU32::from_ptr(machine.block().shared.pointer(offset).cast()) }
            .fetch_add(value, Ordering::Relaxed)
    })
}

fn read_shared(address: u32, bytes: u32, data: &mut [u8]) {
    with(|machine| {
        let offset = machine.block().shared.offset(address, bytes, bytes);
        data.copy_from_slice(machine.read_shared(machine.rank, offset, bytes));
    });
}

fn write_shared(address: u32, bytes: u32, data: &[u8]) {
    with(|machine| {
        let offset = machine.block().shared.offset(address, bytes, bytes);
        machine.write_shared(offset, data);
    });
}

/// `fence.proxy.async.shared::cta`.
pub fn fence_async_proxy() {
    require_capability("fence.proxy.async", 90);
    with(|machine| {
        machine.fence_async_proxy();
        machine.publish_mbarriers();
    });
}
