//! Asynchronous copies from global to shared memory, a few bytes a thread (`sm_80`).

use bytemuck::Pod;

use super::{global::Global, mbarrier::Mbarrier, shared::Shared};

/// Starts copying a `T` of 4, 8 or 16 bytes. Only its first `bytes` are read, and the rest arrive as zeros.
///
/// Copies of 16 bytes bypass L1.
///
/// # Safety
///
/// Both addresses are multiples of `T`'s size, and `bytes` is at most that. The bytes read lie in an operand of the
/// launch. The destination is in bounds, and nothing accesses it until a [`wait`] of this thread, or a barrier that
/// it has [held](hold), covers the copy.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn copy<T: Pod>(to: Shared, from: Global<T>, bytes: u32) {
    const { assert!(matches!(size_of::<T>(), 4 | 8 | 16), "one copy moves 4, 8 or 16 bytes") };
    instruction! {
        gpu: if size_of::<T>() == 16 {
            asm!("cp.async.cg.shared.global [{}], [{}], 16, {};",
                in(reg32) to.0, in(reg64) from.address(), in(reg32) bytes)
        } else {
            asm!("cp.async.ca.shared.global [{}], [{}], {}, {};",
                in(reg32) to.0, in(reg64) from.address(), const size_of::<T>(), in(reg32) bytes)
        },
        emulator: isa::cp_async(to.0, from.address(), size_of::<T>() as u32, bytes),
    }
}

/// Closes a group of this thread's copies.
///
/// # Safety
///
/// Called from a running kernel.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn commit() {
    instruction! { gpu: asm!("cp.async.commit_group;"), emulator: isa::cp_async_commit() }
}

/// Keeps a `barrier` in its current phase until this thread's copies so far have landed. It is no arrival (`sm_90`).
///
/// # Safety
///
/// The barrier is initialised, and its current phase lacks an arrival until this has returned.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn hold(barrier: Mbarrier) {
    instruction! {
        gpu: asm!("cp.async.mbarrier.arrive.shared::cta.b64 [{}];", in(reg32) barrier.0.0),
        emulator: isa::cp_async_mbarrier_arrive(barrier.0.0),
    }
}

/// Waits until all but the last `PENDING` groups of this thread's copies have landed. Others need a barrier too.
///
/// # Safety
///
/// Called from a running kernel.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn wait<const PENDING: u32>() {
    instruction! { gpu: asm!("cp.async.wait_group {};", const PENDING), emulator: isa::cp_async_wait(PENDING) }
}
