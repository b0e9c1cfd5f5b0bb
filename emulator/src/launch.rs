//! Checks a launch's shape, and spreads its clusters over the host's cores.

use std::{num::NonZero, sync::LazyLock, thread::available_parallelism};

use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use crate::{Fault, FaultKind, machine};

const MAX_BLOCKS: u32 = i32::MAX as u32;
const MAX_THREADS: u32 = 1024;
const MAX_CLUSTER: u32 = 8;
const MAX_PARAMS_BYTES: usize = 4096;
const MAX_WORKERS: usize = 8;

/// All launches share these workers, which bounds the stacks that a process maps.
static WORKERS: LazyLock<ThreadPool> = LazyLock::new(|| {
    ThreadPoolBuilder::new()
        .num_threads(available_parallelism().map_or(1, NonZero::get).min(MAX_WORKERS))
        .thread_name(|index| format!("warpweft-emulator-{index}"))
        .build()
        .expect("the emulator could not start its threads")
});

/// A kernel, its argument and its grid.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// What faults call the kernel.
    pub name: &'a str,
    /// The number in its PTX target, which limits its instructions as the GPU's capability does.
    pub target: u32,
    /// One thread's work, given a copy of `params` that is aligned to 64 bytes.
    pub kernel: unsafe fn(&[u8]),
    /// The bytes of the argument.
    pub params: &'a [u8],
    /// Blocks in the grid, along x, y and z.
    pub blocks: [u32; 3],
    /// Threads in a block, along x, y and z.
    pub threads: [u32; 3],
    /// Blocks in a cluster, along x: 1 for a launch without clusters.
    pub cluster: u32,
    /// Dynamic shared memory in a block.
    pub shared_bytes: u32,
    /// Whether the kernel may start before the one before it has ended (programmatic dependent launch).
    pub pdl: bool,
    /// All the global memory that the kernel may touch. Regions may overlap.
    pub regions: &'a [Region],
    /// Whether to look for races too, and for threads at different lines of one collective, which is slow, and for the line of a
    /// panic, which takes a panic hook.
    pub is_thorough: bool,
}

/// How many a grid or a block has of these sizes, up to `u32::MAX`.
pub(crate) fn count(sizes: [u32; 3]) -> u32 {
    sizes.into_iter().fold(1, u32::saturating_mul)
}

/// Host memory that stands for one operand in global memory.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// What faults call the operand.
    pub name: &'static str,
    /// The host address of its first byte, whose provenance is exposed.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// Whether the kernel may write it.
    pub writable: bool,
}

/// An emulated GPU.
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    /// The compute capability, times ten: 90 for Hopper.
    pub capability: u32,
    /// The most shared memory that a block may ask for.
    pub shared_bytes_per_block: u32,
    /// Chooses the order of clusters, warps, lanes and asynchronous work.
    pub seed: u64,
}

impl Gpu {
    /// Runs a kernel to its end.
    ///
    /// # Errors
    ///
    /// The launch is one that this GPU refuses, or the kernel breaks a rule. One seed always gives the same fault.
    ///
    /// # Safety
    ///
    /// Each region is valid to read, and to write if it says so, and nothing else uses it until this returns. The
    /// kernel reaches memory only through [`isa`](crate::isa), and its clusters do not race with each other.
    pub unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), Fault> {
        if let Some((kind, cause)) = self.refusal(launch) {
            return Err(Fault { kind, kernel: launch.name.to_owned(), place: None, source: None, cause });
        }
        let clusters = count(launch.blocks) / launch.cluster;
        let first = fastrand::Rng::with_seed(self.seed).u32(..clusters);
        // SAFETY: the caller's contract.
        let run = |turn| unsafe { machine::run_cluster(self, launch, (first + turn) % clusters) }.err();
        WORKERS.install(|| (0..clusters).into_par_iter().find_map_first(run)).map_or(Ok(()), Err)
    }

    /// Why the driver would refuse this launch, if it would.
    fn refusal(&self, launch: &Launch<'_>) -> Option<(FaultKind, String)> {
        use FaultKind::{InvalidLaunch, Unsupported};
        let &Launch { blocks: [width, ..], cluster, shared_bytes, pdl, .. } = launch;
        let (blocks, threads) = (count(launch.blocks), count(launch.threads));
        let &Self { capability, shared_bytes_per_block: most_shared, .. } = self;
        let params_bytes = launch.params.len();
        Some(if !(1..=MAX_BLOCKS).contains(&blocks) {
            (InvalidLaunch, format!("the grid has {blocks} blocks, but must have 1 to {MAX_BLOCKS}"))
        } else if !(1..=MAX_THREADS).contains(&threads) {
            (InvalidLaunch, format!("a block has {threads} threads, but must have 1 to {MAX_THREADS}"))
        } else if !(1..=MAX_CLUSTER).contains(&cluster) {
            (InvalidLaunch, format!("a cluster has {cluster} blocks, but must have 1 to {MAX_CLUSTER}"))
        } else if !width.is_multiple_of(cluster) {
            (InvalidLaunch, format!("{width} blocks do not make whole clusters of {cluster}"))
        } else if params_bytes > MAX_PARAMS_BYTES {
            (InvalidLaunch, format!("the argument has {params_bytes} bytes, but may have {MAX_PARAMS_BYTES}"))
        } else if shared_bytes > most_shared {
            (
                Unsupported,
                format!("a block asks for {shared_bytes} shared bytes, but sm_{capability} has {most_shared}"),
            )
        } else if cluster > 1 && capability < 90 {
            (Unsupported, format!("clusters need sm_90, but this is sm_{capability}"))
        } else if pdl && capability < 90 {
            (Unsupported, format!("programmatic dependent launch needs sm_90, but this is sm_{capability}"))
        } else {
            return None;
        })
    }
}
