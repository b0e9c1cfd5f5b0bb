//! Asynchronous copies of a few bytes a thread.

use std::ptr;

use crate::{
    fault::require,
    machine::{Access, SmallCopy, linger, require_capability, with},
};

/// `cp.async` of `size` bytes, of which the first `bytes` are read and the rest are zeros.
pub fn cp_async(to: u32, from: u64, size: u32, bytes: u32) {
    require_capability("cp.async", 80);
    require!(matches!(size, 4 | 8 | 16) && bytes <= size, InvalidOperand, "a cp.async reads {bytes} of {size} bytes");
    require!(from.is_multiple_of(size.into()), Misaligned, "the source of a cp.async is not aligned to {size}");
    with(|machine| {
        let offset = machine.block().shared.offset(to, size, size);
        let global = if bytes == 0 { ptr::null() } else { machine.global.pointer(from, bytes.into(), 1, Access::Read) };
        machine.begin_small_copy(SmallCopy { offset, size, global, bytes });
    });
}

/// `cp.async.commit_group`.
pub fn cp_async_commit() {
    require_capability("cp.async", 80);
    with(|machine| machine.thread().copies.commit());
}

/// `cp.async.mbarrier.arrive`. From then on only the barrier covers the copies, though on a GPU a wait does too.
pub fn cp_async_mbarrier_arrive(barrier: u32) {
    require_capability("mbarrier", 90);
    with(|machine| {
        let barrier = machine.mbarrier_offset(barrier);
        machine.hold_for_small_copies(barrier);
    });
}

/// `cp.async.wait_group`.
pub fn cp_async_wait(pending: u32) {
    require_capability("cp.async", 80);
    let due = with(|machine| machine.thread().copies.retire(pending));
    linger();
    with(|machine| due.iter().for_each(|copy| machine.end_small_copy(copy)));
}
