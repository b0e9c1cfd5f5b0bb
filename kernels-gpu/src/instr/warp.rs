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
pub unsafe fn warp_id() -> u32 {
    shuffle(super::thread::thread_idx_x() / LANES, 0)
}

/// Waits for the other lanes, and orders memory accesses among them.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
pub unsafe fn sync_warp() {
    collective! { gpu: asm!("bar.warp.sync -1;"), emulator: isa::sync_warp() }
}

/// The `value` of lane `source % 32`.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
pub unsafe fn shuffle(value: u32, source: u32) -> u32 {
    collective! {
        gpu: asm_value!(reg32: u32, "shfl.sync.idx.b32 {out}, {v}, {s}, 31, -1;", v = in(reg32) value, s = in(reg32) source),
        emulator: isa::shuffle(value, source),
    }
}

/// As [`shuffle`], for 64 bits.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
pub unsafe fn shuffle_wide(value: u64, source: u32) -> u64 {
    u64::from(shuffle((value >> 32) as u32, source)) << 32 | u64::from(shuffle(value as u32, source))
}

/// The `value` of the lane whose index differs from this one's in the bits of `mask % 32`.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
pub unsafe fn shuffle_xor(value: u32, mask: u32) -> u32 {
    collective! {
        gpu: asm_value!(reg32: u32, "shfl.sync.bfly.b32 {out}, {v}, {s}, 31, -1;",
            v = in(reg32) value, s = in(reg32) mask),
        emulator: isa::shuffle_xor(value, mask),
    }
}

/// The `value` of the lane `delta % 32` below, or this lane's own if there is none.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
pub unsafe fn shuffle_up(value: u32, delta: u32) -> u32 {
    collective! {
        gpu: asm_value!(reg32: u32, "shfl.sync.up.b32 {out}, {v}, {s}, 0, -1;",
            v = in(reg32) value, s = in(reg32) delta),
        emulator: isa::shuffle_up(value, delta),
    }
}

/// The `value` of the lane `delta % 32` above, or this lane's own if there is none.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
pub unsafe fn shuffle_down(value: u32, delta: u32) -> u32 {
    collective! {
        gpu: asm_value!(reg32: u32, "shfl.sync.down.b32 {out}, {v}, {s}, 31, -1;",
            v = in(reg32) value, s = in(reg32) delta),
        emulator: isa::shuffle_down(value, delta),
    }
}

/// Each lane's `vote`, lane 0 in the lowest bit.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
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
pub unsafe fn elect_one() -> bool {
    collective! {
        gpu: asm_value!(reg32: u32, "{{ .reg .pred p; elect.sync _|p, -1; selp.b32 {out}, 1, 0, p; }}") != 0,
        emulator: isa::elect_one(),
    }
}
