//! Clusters: blocks that run at the same time and can reach each other's shared memory (`sm_90`).

use bytemuck::Pod;

#[cfg(target_arch = "nvptx64")]
use super::global::load_by_size;
use super::shared::Shared;

/// The block's index in its cluster.
///
/// # Safety
///
/// Called from a running kernel.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn block_rank() -> u32 {
    instruction! {
        gpu: asm_value!(reg32: u32, "mov.u32 {out}, %cluster_ctarank;", options(pure, nomem)),
        emulator: isa::cluster_rank(),
    }
}

/// Waits for every thread of the cluster that has not exited, and orders memory accesses among them.
///
/// # Safety
///
/// Collective over the cluster.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn sync_cluster() {
    collective! {
        gpu: asm!("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"),
        emulator: isa::sync_cluster(),
    }
}

/// [`sync_cluster`] without the fence, which would wait for every store before it.
///
/// # Safety
///
/// Collective over the cluster.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn sync_cluster_relaxed() {
    collective! {
        gpu: asm!("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"),
        emulator: isa::sync_cluster(),
    }
}

/// Reads a value of 2, 4, 8 or 16 bytes from the block of this `rank`, at the place that is `at` in the caller's block.
///
/// # Safety
///
/// That block does not exit until the value has arrived. The address is in bounds and a multiple of `T`'s size, and a
/// [`sync_cluster`] orders a write to it before this read.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn load_from_block<T: Pod>(rank: u32, at: Shared) -> T {
    instruction! {
        gpu: {
            let address = asm_value!(reg32: u32, "mapa.shared::cluster.u32 {out}, {a}, {r};",
                a = in(reg32) at.0, r = in(reg32) rank, options(pure, nomem));
            load_by_size!(T, "ld.shared::cluster", reg32, address)
        },
        emulator: isa::load_shared_in_block(at.0, rank),
    }
}
