//! Probes: small kernels that show what each instruction does.
//!
//! Tests run them on a GPU and on the emulator against the same expectations, which keeps the model true. No plan
//! launches them.

mod bytes;
mod copies;
mod lanes;
mod tensor_cores;

use bytemuck::{Pod, Zeroable};

pub use self::bytes::{Bytes, Fp8Conversions, IntegerMma};
pub use self::copies::{BoxLoad, BoxStore, CpAsync, HeldBarrier, LoadMode, Widths};
pub use self::lanes::{Atomics, Floats, Handoff, Lanes};
pub use self::tensor_cores::{Dmma, Fragments, Layout, Lines, Mma, MmaK8, Wgmma, WgmmaFragment, WgmmaSpec};
use crate::instr::thread::{block_idx_x, sync_threads, thread_idx_x};
use crate::instr::{global::Global, shared::Shared, tma::TensorMap};

/// Threads in a block of any probe but [`Handoff`].
pub const THREADS: u32 = 128;

/// The argument of every probe. The buffers and the block's shared memory hold all that the probe says it touches.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// Encoded only for the probes that copy boxes.
    pub map: TensorMap,
    /// What the probe reads.
    pub input: Global<u32>,
    /// Where it reports.
    pub output: Global<u32>,
    /// Each probe says what these mean.
    pub args: [u32; 12],
}

impl Params {
    /// This thread's record among the input's.
    ///
    /// # Safety
    ///
    /// The input holds `N` words for each thread of the grid.
    unsafe fn record<const N: usize>(&self) -> [u32; N] {
        core::array::from_fn(|i| self.input.offset(grid_thread() * N as u64 + i as u64).load())
    }

    /// Writes this thread's record among the output's.
    ///
    /// # Safety
    ///
    /// The output holds `N` words for each thread of the grid.
    unsafe fn report<const N: usize>(&self, words: [u32; N]) {
        for i in 0..N {
            self.output.offset(grid_thread() * N as u64 + i as u64).store(words[i]);
        }
    }

    /// Copies the first `bytes` of the input to shared memory, without a barrier.
    ///
    /// # Safety
    ///
    /// Both hold that much.
    unsafe fn fill(&self, to: Shared, bytes: u32) {
        for word in (thread_idx_x()..bytes / 4).step_by(THREADS as usize) {
            (to + 4 * word).store(self.input.offset(word.into()).load());
        }
    }

    /// After a barrier, copies `bytes` of shared memory to this block's part of the output.
    ///
    /// # Safety
    ///
    /// Collective over the block. The output holds that much for each block.
    unsafe fn dump(&self, from: Shared, bytes: u32) {
        sync_threads();
        for word in (thread_idx_x()..bytes / 4).step_by(THREADS as usize) {
            self.output.offset((block_idx_x() * bytes / 4 + word).into()).store((from + 4 * word).load());
        }
    }
}

fn grid_thread() -> u64 {
    (block_idx_x() * THREADS + thread_idx_x()).into()
}

/// Stamps the items of a [`Kernel`](crate::kernel::Kernel) that probes have in common.
macro_rules! probe {
    ($tier:expr) => {
        $crate::ops::conformance::probe!($tier, $crate::ops::conformance::THREADS, None);
    };
    ($tier:expr, $threads:expr, $spec:expr) => {
        type Params = $crate::ops::conformance::Params;
        type Spec = Option<$crate::ops::conformance::WgmmaSpec>;

        const SPEC: Self::Spec = $spec;
        const TIER: $crate::kernel::Tier = $tier;
        const THREADS: u32 = $threads;
    };
}
use probe;
