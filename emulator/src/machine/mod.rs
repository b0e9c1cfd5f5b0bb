//! The state of the one cluster that a host thread is running.

mod barrier;
mod collective;
mod copy;
mod global;
mod groups;
mod mbarrier;
mod races;
mod schedule;
mod shared;
mod threads;

use std::{cell::RefCell, ptr};

use corosensei::Yielder;

use self::{barrier::Barrier, collective::Exchange, global::GlobalMemory, groups::Groups, mbarrier::Mbarrier};
pub(crate) use self::{
    collective::{collective, uniform},
    copy::{BoxCopy, BoxRow, SmallCopy},
    global::Access,
    races::{Space, Touch},
    schedule::{Wait, linger, wait_until},
    shared::{CHUNK_BYTES, SharedMemory, swizzled},
    threads::run_cluster,
};
use crate::source::{self, Line};
use crate::{Gpu, Launch, adder::Factors, fault::require, launch::count};

/// Threads in a warp.
pub(crate) const LANES: usize = 32;
/// Warps in a warpgroup.
pub(crate) const WARPGROUP: usize = 4;
/// Registers in a multiprocessor.
const REGISTERS: u32 = 65536;

thread_local! {
    static MACHINE: RefCell<Option<Machine>> = const { RefCell::new(None) };
}

/// Acts on the running cluster. `action` must not suspend the thread.
#[inline]
pub(crate) fn with<R>(action: impl FnOnce(&mut Machine) -> R) -> R {
    MACHINE.with_borrow_mut(|machine| action(machine.as_mut().expect("a GPU instruction ran outside a kernel")))
}

/// Faults if a running kernel's GPU or target is older than `capability`. Host code may use arithmetic instructions freely.
pub(crate) fn require_capability(instruction: &str, capability: u32) {
    require_of_gpu_and_target(instruction, capability, capability);
}

/// The same for Ada's instructions for FP8. The PTX builder raises a target of `sm_80` for those.
pub(crate) fn require_fp8(instruction: &str) {
    require_of_gpu_and_target(instruction, 89, 80);
}

fn require_of_gpu_and_target(instruction: &str, capability: u32, target: u32) {
    MACHINE.with_borrow(|machine| {
        if let Some(machine @ Machine { capability: found, .. }) = machine {
            require!(*found >= capability, Unsupported, "{instruction} needs sm_{capability}, but this is sm_{found}");
            machine.require_target(instruction, target);
        }
    });
}

/// A cluster. Its warps and threads are numbered through all of its blocks, each warp taking 32 numbers.
pub(crate) struct Machine {
    pub capability: u32,
    target: u32,
    pub grid_dim: [u32; 3],
    pub block_dim: [u32; 3],
    pub global: GlobalMemory,
    pub blocks: Vec<Block>,
    pub warps: Vec<Warp>,
    pub threads: Vec<Thread>,
    /// The running thread.
    pub current: usize,
    /// The rank of the running thread's block.
    pub rank: usize,
    first_block: u32,
    warps_per_block: usize,
    cluster_barrier: Barrier,
    /// The copies that an `mbarrier` tracks, and that have not landed.
    loads: Vec<copy::Load>,
    /// Counts proxy fences, which orders them with writes to shared memory.
    clock: u64,
    random: fastrand::Rng,
    /// Lanes take turns upwards from this one, or downwards if `lanes_descend`.
    first_lane: u32,
    lanes_descend: bool,
}

pub(crate) struct Block {
    pub shared: SharedMemory,
    /// Registers a thread that warps have returned to the block's pool, summed over those warps.
    pub spare_registers: u32,
    barriers: [Barrier; 16],
    mbarriers: Vec<Mbarrier>,
    live_warps: u32,
    /// None unless the launch looks for races.
    accesses: Option<races::Accesses>,
}

/// Masks have one bit a lane.
#[derive(Default)]
pub(crate) struct Warp {
    /// Lanes that have not exited.
    pub live: u32,
    /// Registers a thread.
    pub registers: u32,
    pub wgmma: WgmmaState,
    /// How many warpgroup instructions it has run.
    pub warpgroup_steps: u64,
    /// How often it has passed its own barrier.
    pub syncs: u64,
    /// Lanes that can run.
    ready: u32,
    /// Lanes that wait for their own asynchronous work.
    lingering: u32,
    exchange: Exchange,
}

/// A warp's `wgmma` instructions.
#[derive(Default)]
pub(crate) struct WgmmaState {
    /// For each one in flight, the chunks of shared memory that it holds.
    pub in_flight: Groups<Vec<u32>>,
    pub issued: u64,
    pub completed: u64,
    /// Whether a `wgmma.fence` has run since an accumulator was last read.
    pub fenced: bool,
    /// The operands of the last one, from which each lane computes its share: the warp's rows of A, and B's columns.
    pub operands: [Vec<Factors>; 2],
}

pub(crate) struct Thread {
    /// Tensor stores that have not read their shared memory.
    pub stores: Groups<BoxCopy>,
    /// `cp.async` copies that have not landed.
    pub copies: Groups<SmallCopy>,
    /// The clock after its last proxy fence.
    fenced_at: u64,
    wait: Option<Wait>,
    /// Where it stands, while another thread runs.
    line: Line,
    yielder: *const Yielder<(), ()>,
}

impl Machine {
    fn new(gpu: &Gpu, launch: &Launch<'_>, cluster: u32) -> Self {
        let threads = count(launch.threads);
        let warps_per_block = threads.div_ceil(LANES as u32);
        // The most that ptxas can give a kernel with this many threads.
        let registers = (REGISTERS / (warps_per_block * LANES as u32) / 8 * 8).min(256);
        let block = |rank| Block {
            shared: SharedMemory::new(rank, launch.shared_bytes),
            spare_registers: 0,
            barriers: Default::default(),
            mbarriers: Vec::new(),
            live_warps: warps_per_block,
            accesses: launch.is_thorough.then(races::Accesses::new),
        };
        let warp = |index: u32| {
            let lanes = (threads - index % warps_per_block * LANES as u32).min(LANES as u32);
            let live = u32::MAX >> (LANES as u32 - lanes);
            Warp { live, ready: live, registers, ..Warp::default() }
        };
        let thread = |_| Thread {
            stores: Groups::default(),
            copies: Groups::default(),
            fenced_at: 0,
            wait: None,
            line: None,
            yielder: ptr::null(),
        };
        let warps = launch.cluster * warps_per_block;
        let mut random = fastrand::Rng::with_seed(gpu.seed ^ u64::from(cluster) << 32);
        Self {
            capability: gpu.capability,
            target: launch.target,
            grid_dim: launch.blocks,
            block_dim: launch.threads,
            global: GlobalMemory::new(launch),
            blocks: (0..launch.cluster).map(block).collect(),
            warps: (0..warps).map(warp).collect(),
            threads: (0..warps as usize * LANES).map(thread).collect(),
            current: 0,
            rank: 0,
            first_block: cluster * launch.cluster,
            warps_per_block: warps_per_block as usize,
            cluster_barrier: Barrier::default(),
            loads: Vec::new(),
            clock: 0,
            first_lane: random.u32(..LANES as u32),
            lanes_descend: random.bool(),
            random,
        }
    }

    pub fn block(&mut self) -> &mut Block {
        &mut self.blocks[self.rank]
    }

    pub fn warp(&mut self) -> &mut Warp {
        &mut self.warps[self.current / LANES]
    }

    pub fn thread(&mut self) -> &mut Thread {
        &mut self.threads[self.current]
    }

    pub fn lane(&self) -> usize {
        self.current % LANES
    }

    /// The running block's index in the grid, counted along x, then y, then z.
    pub fn block_in_grid(&self) -> u32 {
        self.first_block + self.rank as u32
    }

    /// The running thread's index in its block, counted along x, then y, then z.
    pub fn thread_in_block(&self) -> u32 {
        (self.current - self.rank * self.warps_per_block * LANES) as u32
    }

    /// Faults unless the kernel is compiled for this `capability` or a later one, as the driver would refuse its PTX.
    pub fn require_target(&self, instruction: &str, capability: u32) {
        let (target, suffix) = (self.target, if capability == 90 { "a" } else { "" });
        require!(
            target >= capability,
            Unsupported,
            "runs {instruction} in a kernel for sm_{target}: declare it with `arch = \"sm_{capability}{suffix}\"`"
        );
    }

    /// Checks that block `rank` of the cluster is there to be reached.
    pub fn peer(&self, rank: u32) -> usize {
        let blocks = self.blocks.len();
        require!((rank as usize) < blocks, InvalidOperand, "reaches for rank {rank} in a cluster of {blocks}");
        require!(self.blocks[rank as usize].live_warps > 0, MissingWait, "reaches for rank {rank}, which has exited");
        rank as usize
    }

    /// Makes `thread` the running one, and so the one that a fault names.
    pub fn switch_to(&mut self, thread: usize) {
        self.thread().line = source::line();
        source::move_to(self.threads[thread].line);
        self.current = thread;
        self.rank = thread / LANES / self.warps_per_block;
    }

    /// Makes `lane` of the running warp the one that a fault names, while `action` does that lane's share.
    pub fn as_lane<R>(&mut self, lane: usize, action: impl FnOnce(&mut Self) -> R) -> R {
        let current = self.current;
        self.current = current - self.lane() + lane;
        let result = action(self);
        self.current = current;
        result
    }

    /// The numbers of the warps in block `rank`.
    fn warps_of(&self, rank: usize) -> std::ops::Range<usize> {
        rank * self.warps_per_block..(rank + 1) * self.warps_per_block
    }

    /// The numbers of the threads in block `rank`.
    fn threads_of(&self, rank: usize) -> std::ops::Range<usize> {
        let warps = self.warps_of(rank);
        warps.start * LANES..warps.end * LANES
    }
}
