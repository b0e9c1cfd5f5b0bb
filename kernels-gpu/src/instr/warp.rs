//! Exchanges among the 32 lanes of a warp.

/// Threads in a warp.
pub const LANES: u32 = 32;

/// The thread's index in its warp.
#[inline(always)]
pub fn lane_id() -> u32 {
    super::thread::thread_idx_x() % LANES
}

/// The warp's index in its block, in a form that ptxas knows to be the same in all lanes.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn warp_id() -> u32 {
    shuffle(super::thread::thread_idx_x() / LANES, 0)
}

/// Waits for the other lanes, and orders memory accesses among them.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn sync_warp() {
    collective! { gpu: asm!("bar.warp.sync -1;"), emulator: isa::sync_warp() }
}

macro_rules! shuffles {
    ($($(#[$doc:meta])* $name:ident($lane:ident): $mode:literal;)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        ///
        /// Collective over the warp.
        #[inline(always)]
        #[cfg_attr(feature = "emulator", track_caller)]
        pub unsafe fn $name(value: u32, $lane: u32) -> u32 {
            collective! {
                gpu: asm_value!(reg32: u32, concat!("shfl.sync.", $mode, ".b32 {out}, {v}, {s}, 31, -1;"),
                    v = in(reg32) value, s = in(reg32) $lane),
                emulator: isa::$name(value, $lane),
            }
        }
    )*};
}

shuffles! {
    /// The `value` of lane `source % 32`.
    shuffle(source): "idx";
    /// The `value` of the lane whose index differs from this one's in the bits of `mask % 32`.
    shuffle_xor(mask): "bfly";
}

/// The 64-bit `value` of lane `source % 32`.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn shuffle_wide(value: u64, source: u32) -> u64 {
    u64::from(shuffle((value >> 32) as u32, source)) << 32 | u64::from(shuffle(value as u32, source))
}

/// Each lane's `vote`, lane 0 in the lowest bit.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn ballot(vote: bool) -> u32 {
    collective! {
        gpu: asm_value!(reg32: u32, "{{ .reg .pred p; setp.ne.b32 p, {v}, 0; vote.sync.ballot.b32 {out}, p, -1; }}",
            v = in(reg32) u32::from(vote)),
        emulator: isa::ballot(vote),
    }
}

/// True in exactly one lane. Unlike a test of the lane's index, it tells ptxas that only one runs on (`sm_90`).
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn elect_one() -> bool {
    collective! {
        gpu: asm_value!(reg32: u32, "{{ .reg .pred p; elect.sync _|p, -1; selp.b32 {out}, 1, 0, p; }}") != 0,
        emulator: isa::elect_one(),
    }
}
