//! Barriers in shared memory.

use crate::machine::{Machine, Wait, require_capability, wait_until, with};

/// Acts on the barrier at `address`, given its offset.
fn with_barrier<R>(address: u32, action: impl FnOnce(&mut Machine, u32) -> R) -> R {
    require_capability("mbarrier", 90);
    with(|machine| {
        let offset = machine.mbarrier_offset(address);
        action(machine, offset)
    })
}

/// `mbarrier.init`.
pub fn mbarrier_init(address: u32, arrivals: u32) {
    with_barrier(address, |machine, offset| machine.init_mbarrier(offset, arrivals));
}

/// `fence.mbarrier_init`.
pub fn fence_mbarrier_init() {
    require_capability("fence.mbarrier_init", 90);
    with(Machine::publish_mbarriers);
}

/// `mbarrier.arrive`.
pub fn mbarrier_arrive(address: u32) {
    mbarrier_arrive_expecting(address, 0);
}

/// `mbarrier.arrive.expect_tx`.
pub fn mbarrier_arrive_expecting(address: u32, bytes: u32) {
    with_barrier(address, |machine, offset| machine.arrive_at_mbarrier(machine.rank, offset, bytes));
}

/// `mapa`, then `mbarrier.arrive.shared::cluster`.
pub fn mbarrier_arrive_in_block(address: u32, rank: u32) {
    with_barrier(address, |machine, offset| {
        let rank = machine.peer(rank);
        machine.require_published(rank, offset);
        machine.arrive_at_mbarrier(rank, offset, 0);
    });
}

/// `mbarrier.try_wait.parity`, until it succeeds.
pub fn mbarrier_wait(address: u32, parity: u32) {
    let offset = with_barrier(address, |_, offset| offset);
    wait_until(Wait::Mbarrier(offset), |machine| machine.try_wait_at_mbarrier(offset, parity));
}
