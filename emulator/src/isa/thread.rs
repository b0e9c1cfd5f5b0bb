//! A thread's place, barriers, the order of kernels, and the register pool.

use std::panic::Location;

use crate::{
    fault::require,
    machine::{Wait, linger, require_capability, uniform, wait_until, with},
    source,
};

/// Notes that the running thread has reached the caller's line, which a fault then names.
#[inline]
#[track_caller]
pub fn reach() {
    source::move_to(Some(Location::caller()));
}

/// `%tid`, along the x (0), y (1) or z (2) `axis`.
pub fn thread_idx(axis: usize) -> u32 {
    with(|machine| coordinate(machine.thread_in_block(), machine.block_dim, axis))
}

/// `%ctaid`.
pub fn block_idx(axis: usize) -> u32 {
    with(|machine| coordinate(machine.block_in_grid(), machine.grid_dim, axis))
}

/// `%ntid`.
pub fn block_dim(axis: usize) -> u32 {
    with(|machine| machine.block_dim[axis])
}

/// `%nctaid`.
pub fn grid_dim(axis: usize) -> u32 {
    with(|machine| machine.grid_dim[axis])
}

fn coordinate(index: u32, [width, height, _]: [u32; 3], axis: usize) -> u32 {
    match axis {
        0 if index < width => index,
        0 => index % width,
        1 => index / width % height,
        _ => index / width / height,
    }
}

/// `%cluster_ctarank`.
pub fn cluster_rank() -> u32 {
    require_capability("%cluster_ctarank", 90);
    with(|machine| machine.rank as u32)
}

/// `bar.sync 0`.
pub fn sync_threads() {
    wait_at_barrier(0, uniform("bar.sync 0", (), |machine| machine.arrive_at_barrier(0, None)));
}

/// `bar.sync`.
pub fn barrier_sync(id: u32, threads: u32) {
    wait_at_barrier(id, uniform("bar.sync", [id, threads], |machine| machine.arrive_at_barrier(id, Some(threads))));
}

/// `bar.arrive`.
pub fn barrier_arrive(id: u32, threads: u32) {
    uniform("bar.arrive", [id, threads], |machine| machine.arrive_at_barrier(id, Some(threads)));
}

fn wait_at_barrier(id: u32, round: u64) {
    wait_until(Wait::Barrier(id), |machine| machine.barrier_round(id) > round);
}

/// `barrier.cluster.arrive`, then `barrier.cluster.wait`.
pub fn sync_cluster() {
    require_capability("barrier.cluster", 90);
    let round = uniform("barrier.cluster", (), |machine| machine.arrive_at_cluster_barrier());
    wait_until(Wait::ClusterBarrier, |machine| machine.cluster_barrier_round() > round);
}

/// `griddepcontrol.launch_dependents`. Launches run one after another, so it has no effect.
pub fn launch_dependents() {}

/// `griddepcontrol.wait`. The kernel before counts as running until a thread of the cluster gets past this.
///
/// In a launch without PDL it has no effect, on any GPU: the PTX for older ones lacks the instruction.
pub fn wait_for_predecessor() {
    if with(|machine| machine.global.predecessor_runs) {
        linger();
        with(|machine| machine.global.predecessor_runs = false);
    }
}

/// `setmaxnreg`, in either direction. A block starts with all the registers that its size allows.
pub fn set_max_registers(count: u32) {
    uniform("setmaxnreg", count, |machine| {
        machine.warpgroup_step("setmaxnreg");
        let legal = (24..=256).contains(&count) && count.is_multiple_of(8);
        require!(legal, InvalidOperand, "asks for {count} registers, not a multiple of 8 from 24 to 256");
    });
    wait_until(Wait::Registers, |machine| {
        let held = machine.warp().registers;
        let Some(spare) = (machine.block().spare_registers + held).checked_sub(count) else { return false };
        machine.block().spare_registers = spare;
        machine.warp().registers = count;
        if count < held {
            machine.wake(machine.rank, Wait::Registers);
        }
        true
    });
}
