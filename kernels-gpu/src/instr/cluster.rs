//! Clusters: blocks that run at the same time and can reach each other's shared memory (`sm_90`).

/// The block's index in its cluster.
///
/// # Safety
///
/// Called from a running kernel.
#[inline(always)]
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
pub unsafe fn sync_cluster() {
    collective! {
        gpu: asm!("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"),
        emulator: isa::sync_cluster(),
    }
}
