//! Barriers in shared memory that count both arrivals and the bytes of asynchronous copies (`sm_90`).

use super::shared::Shared;

/// The address of an `mbarrier`. A phase ends when all arrivals and all expected bytes have come.
#[derive(Clone, Copy, Debug)]
pub struct Mbarrier(pub Shared);

impl Mbarrier {
    /// The size and the alignment of one barrier.
    pub const BYTES: u32 = 8;

    /// Starts phase 0. Each phase takes `arrivals` arrivals.
    ///
    /// # Safety
    ///
    /// The address is in bounds, aligned and used for nothing else. [`fence_init`] and a barrier come before any use.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn init(self, arrivals: u32) {
        instruction! {
            gpu: asm!("mbarrier.init.shared::cta.b64 [{}], {};", in(reg32) self.0.0, in(reg32) arrivals),
            emulator: isa::mbarrier_init(self.0.0, arrivals),
        }
    }

    /// Arrives once.
    ///
    /// # Safety
    ///
    /// The barrier is initialised, and its current phase still lacks an arrival.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn arrive(self) {
        instruction! {
            gpu: asm!("mbarrier.arrive.shared::cta.b64 _, [{}];", in(reg32) self.0.0),
            emulator: isa::mbarrier_arrive(self.0.0),
        }
    }

    /// Arrives once at the barrier with this address in block `rank` of the cluster.
    ///
    /// # Safety
    ///
    /// That block has not exited. Its barrier is initialised, and still lacks an arrival before its parity flips.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn arrive_in_block(self, rank: u32) {
        instruction! {
            gpu: asm!("{{ .reg .b32 a; mapa.shared::cluster.u32 a, {}, {}; mbarrier.arrive.shared::cluster.b64 _, [a]; }}",
                in(reg32) self.0.0, in(reg32) rank),
            emulator: isa::mbarrier_arrive_in_block(self.0.0, rank),
        }
    }

    /// Arrives once, and makes the phase wait for `bytes` more bytes of copies.
    ///
    /// # Safety
    ///
    /// The barrier is initialised, and still lacks an arrival before its parity flips. `bytes` is under 2²⁰.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn arrive_expecting(self, bytes: u32) {
        instruction! {
            gpu: asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};", in(reg32) self.0.0, in(reg32) bytes),
            emulator: isa::mbarrier_arrive_expecting(self.0.0, bytes),
        }
    }

    /// Waits until the current phase's parity differs from `parity`. A new barrier passes a wait for parity 1.
    ///
    /// # Safety
    ///
    /// The barrier is initialised, and cannot get a further phase ahead before this returns.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    #[allow(named_asm_labels, reason = "the braces scope the label")]
    pub unsafe fn wait(self, parity: u32) {
        instruction! {
            gpu: asm!("{{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [{}], {}; @!p bra WAIT; }}",
                in(reg32) self.0.0, in(reg32) parity),
            emulator: isa::mbarrier_wait(self.0.0, parity),
        }
    }
}

/// Publishes this thread's [`Mbarrier::init`]s to the cluster and its copy engines, at the next barrier.
///
/// # Safety
///
/// Called from a running kernel.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn fence_init() {
    instruction! { gpu: asm!("fence.mbarrier_init.release.cluster;"), emulator: isa::fence_mbarrier_init() }
}
