//! Asynchronous matrix products by a warpgroup: four warps, the first of which has an index divisible by 4 (`sm_90a`).

use core::ops::IndexMut;

use super::mma::{Format, Operand};
use super::shared::Shared;

/// Threads in a warpgroup.
pub const WARPGROUP: u32 = 128;

/// Where an operand lies in shared memory: in lines of `SPAN` bytes (32, 64 or 128), under the swizzle of that span.
///
/// A line runs along K (K-major) or, if `TRANSPOSED`, along M or N (MN-major). The swizzle is a function of
/// the address, so an operand may start at any line of a tile aligned to eight lines.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor<const SPAN: u32 = 128, const TRANSPOSED: bool = false> {
    /// The start address and the leading offset. The other half is constant, so advancing is one 32-bit addition.
    low: u32,
}

impl<const SPAN: u32> Descriptor<SPAN> {
    /// Rows of `SPAN` bytes along K, one after another.
    #[inline(always)]
    pub fn rows(start: Shared) -> Self {
        Self::new(start, 16)
    }
}

impl<const SPAN: u32> Descriptor<SPAN, true> {
    /// MN-major boxes of `SPAN / 2` rows, `box_bytes` apart. A box has one line for each index along K, one after
    /// another, and a `wgmma` may use only some rows of the last box. Only 16-bit types can be laid out so.
    #[inline(always)]
    pub fn boxes(start: Shared, box_bytes: u32) -> Self {
        Self::new(start, box_bytes)
    }
}

impl<const SPAN: u32, const TRANSPOSED: bool> Descriptor<SPAN, TRANSPOSED> {
    #[inline(always)]
    fn new(start: Shared, leading_bytes: u32) -> Self {
        Self { low: (start.0 & 0x3ffff) >> 4 | (leading_bytes >> 4) << 16 }
    }
}

/// Any [`Descriptor`]. Only warpweft implements it.
pub trait Matrix: Copy {
    /// Whether the operand is MN-major.
    const TRANSPOSED: bool;

    /// The same layout, starting a multiple of 16 `bytes` later.
    #[must_use]
    fn advanced(self, bytes: u32) -> Self;

    /// What the instruction takes.
    #[doc(hidden)]
    fn bits(self) -> u64;
}

impl<const SPAN: u32, const TRANSPOSED: bool> Matrix for Descriptor<SPAN, TRANSPOSED> {
    const TRANSPOSED: bool = TRANSPOSED;

    #[inline(always)]
    fn advanced(self, bytes: u32) -> Self {
        Self { low: self.low + (bytes >> 4) }
    }

    #[inline(always)]
    fn bits(self) -> u64 {
        let swizzle: u64 = const {
            match SPAN {
                128 => 1,
                64 => 2,
                32 => 3,
                _ => panic!("a swizzle spans 32, 64 or 128 bytes"),
            }
        };
        let eight_lines = u64::from(8 * SPAN);
        swizzle << 62 | (eight_lines >> 4) << 32 | u64::from(self.low)
    }
}

/// Names the N of a `wgmma`.
#[derive(Debug)]
pub struct Columns<const N: u32>;

/// A width that `wgmma` is stamped for: 32, 64, 96, 128, 160, 192 or 256 [`Columns`]. Only warpweft implements it.
pub trait Width {
    /// The N of the instruction.
    const COLUMNS: u32;
    /// One thread's share of 64 rows: `COLUMNS / 2` accumulators.
    type Registers: bytemuck::Pod + IndexMut<usize, Output = f32> + AsRef<[f32]> + AsMut<[f32]>;

    /// The `wgmma` that reads both operands from shared memory.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, after a [`fence`]. Both operands are in bounds, written and visible to the
    /// asynchronous proxy, and stay unchanged until a [`wait`] covers this instruction.
    #[doc(hidden)]
    #[cfg(target_arch = "nvptx64")]
    unsafe fn issue<T: Operand, A: Matrix, B: Matrix>(acc: &mut Self::Registers, a: A, b: B, keep: u32);

    /// The instruction that takes its rows from registers.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, after a [`fence`] that follows the load of `a`. `b` is in bounds, written and
    /// visible to the asynchronous proxy, and stays unchanged until a [`wait`] covers this instruction.
    #[doc(hidden)]
    #[cfg(target_arch = "nvptx64")]
    unsafe fn issue_fragment<T: Operand, B: Matrix>(acc: &mut Self::Registers, a: [u32; 4], b: B, keep: u32);
}

#[cfg(target_arch = "nvptx64")]
macro_rules! issue {
    ($columns:literal, $registers:literal, $types:literal $signs:literal, $acc:ident, $a:ident, $b:ident, $keep:ident
        $(, $name:ident = $transposed:expr)* $(; $($field:ident = $bits:expr),*)?) => {
        seq_macro::seq!(I in 1..$registers {
            core::arch::asm!(
                concat!("{{ .reg .pred p; setp.ne.b32 p, {keep}, 0; wgmma.mma_async.sync.aligned.m64n", $columns, $types,
                    " {{{0}", #(",{", I, "}",)* "}}, {a}, {b}, p", $signs, $(", {", stringify!($name), "}",)* "; }}"),
                inout(reg32) $acc[0], #(inout(reg32) $acc[I],)*
                a = in(reg64) $a.bits(), b = in(reg64) $b.bits(), keep = in(reg32) $keep,
                $($name = const $transposed as u32,)* $($($field = const $bits,)*)?
            )
        })
    };
}

#[cfg(target_arch = "nvptx64")]
macro_rules! issue_fragment {
    ($columns:literal, $registers:literal, $types:literal, $acc:ident, $a:ident, $b:ident, $keep:ident
        $(, $name:ident = $transposed:expr)?) => {
        seq_macro::seq!(I in 1..$registers {
            core::arch::asm!(
                concat!("{{ .reg .pred p; setp.ne.b32 p, {keep}, 0; wgmma.mma_async.sync.aligned.m64n", $columns, $types,
                    " {{{0}", #(",{", I, "}",)* "}}, {{{a0}, {a1}, {a2}, {a3}}}, {b}, p, 1, 1",
                    $(", {", stringify!($name), "}",)? "; }}"),
                inout(reg32) $acc[0], #(inout(reg32) $acc[I],)*
                a0 = in(reg32) $a[0], a1 = in(reg32) $a[1], a2 = in(reg32) $a[2], a3 = in(reg32) $a[3],
                b = in(reg64) $b.bits(), keep = in(reg32) $keep,
                $($name = const $transposed as u32,)?
            )
        })
    };
}

/// Those of an FP8 format, as its name has them.
#[cfg(target_arch = "nvptx64")]
const fn exponent_bits(format: Format) -> u32 {
    if matches!(format, Format::E5m2) { 5 } else { 4 }
}

macro_rules! widths {
    ($($columns:literal: $registers:literal),*) => {$(
        impl Width for Columns<$columns> {
            const COLUMNS: u32 = $columns;
            type Registers = [f32; $registers];

            #[cfg(target_arch = "nvptx64")]
            #[inline(always)]
            unsafe fn issue<T: Operand, A: Matrix, B: Matrix>(acc: &mut Self::Registers, a: A, b: B, keep: u32) {
                match (T::FORMAT, T::B_FORMAT) {
                    (Format::Bf16, _) => issue!($columns, $registers, "k16.f32.bf16.bf16" ", 1, 1", acc, a, b, keep,
                        ta = A::TRANSPOSED, tb = B::TRANSPOSED),
                    (Format::F16, _) => issue!($columns, $registers, "k16.f32.f16.f16" ", 1, 1", acc, a, b, keep,
                        ta = A::TRANSPOSED, tb = B::TRANSPOSED),
                    (Format::Tf32, _) => issue!($columns, $registers, "k8.f32.tf32.tf32" ", 1, 1", acc, a, b, keep),
                    (Format::E4m3 | Format::E5m2, _) => issue!($columns, $registers,
                        "k32.f32.e{ea}m{ma}.e{eb}m{mb}" ", 1, 1", acc, a, b, keep;
                        ea = exponent_bits(T::FORMAT), ma = 7 - exponent_bits(T::FORMAT),
                        eb = exponent_bits(T::B_FORMAT), mb = 7 - exponent_bits(T::B_FORMAT)),
                    (Format::I8, Format::I8) => issue!($columns, $registers, "k32.s32.s8.s8" "", acc, a, b, keep),
                    (Format::I8, _) => issue!($columns, $registers, "k32.s32.s8.u8" "", acc, a, b, keep),
                    (Format::U8, Format::I8) => issue!($columns, $registers, "k32.s32.u8.s8" "", acc, a, b, keep),
                    (Format::U8, _) => issue!($columns, $registers, "k32.s32.u8.u8" "", acc, a, b, keep),
                }
            }

            #[cfg(target_arch = "nvptx64")]
            #[inline(always)]
            unsafe fn issue_fragment<T: Operand, B: Matrix>(acc: &mut Self::Registers, a: [u32; 4], b: B, keep: u32) {
                match T::FORMAT {
                    Format::Bf16 => issue_fragment!($columns, $registers, "k16.f32.bf16.bf16", acc, a, b, keep,
                        tb = B::TRANSPOSED),
                    Format::F16 => issue_fragment!($columns, $registers, "k16.f32.f16.f16", acc, a, b, keep,
                        tb = B::TRANSPOSED),
                    Format::Tf32 => issue_fragment!($columns, $registers, "k8.f32.tf32.tf32", acc, a, b, keep),
                    _ => unreachable!("8-bit operands come from shared memory"),
                }
            }
        }
    )*};
}
widths!(32: 16, 64: 32, 96: 48, 128: 64, 160: 80, 192: 96, 256: 128);

/// One thread's share of a 64 × `W::COLUMNS` matrix of accumulators.
///
/// Warp `w` of the warpgroup holds rows `16 * w` on. In lane `l`, register `4 * j + 2 * h + e` is row `l / 4 + 8 * h`
/// of those, and column `8 * j + 2 * (l % 4) + e`.
pub struct Accumulator<W: Width> {
    acc: W::Registers,
    /// Names the last `wgmma` issued, so that the emulator can refuse a read before it is waited for.
    #[cfg(feature = "emulator")]
    ticket: u64,
}

impl<W: Width> Accumulator<W> {
    /// All zeros.
    pub const ZERO: Self = Self {
        // SAFETY: the registers are plain floats.
        acc: unsafe { core::mem::zeroed() },
        #[cfg(feature = "emulator")]
        ticket: 0,
    };

    /// Arbitrary values, for a first `wgmma` that does not keep them. Unlike zeros, they cost no instruction.
    #[doc(hidden)]
    #[inline(always)]
    pub fn arbitrary() -> Self {
        let mut this = Self::ZERO;
        for register in this.acc.as_mut() {
            // SAFETY: a comment, and any bits are an f32.
            *register = instruction! { gpu: unsafe { asm_value!(reg32: f32, "// {out}") }, emulator: f32::NAN };
        }
        this
    }

    /// Each register's `value`. The work that yields those cannot be moved below the [`fence`] that follows.
    #[doc(hidden)]
    #[inline(always)]
    pub fn of(value: impl Fn(usize) -> f32) -> Self {
        let mut this = Self::ZERO;
        for i in 0..W::COLUMNS as usize / 2 {
            this.acc[i] = value(i);
            // SAFETY: a comment.
            instruction! { gpu: unsafe { asm!("// {}", inout(reg32) this.acc[i]) }, emulator: () }
        }
        this
    }

    /// Starts adding the product of `a` (64 rows) and the transpose of `b` (`W::COLUMNS` rows), over one k-block
    /// of 32 bytes. Unless `keep`, the old values count as zero.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, after a [`fence`]. Both operands are in bounds, written and visible to the
    /// asynchronous proxy, and stay unchanged until a [`wait`] covers this instruction.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn multiply_add<T: Operand, A: Matrix, B: Matrix>(&mut self, a: A, b: B, keep: bool) {
        let transposed = A::TRANSPOSED || B::TRANSPOSED;
        assert!(!transposed || T::FORMAT.bytes() == 2, "only 16-bit operands can be transposed");
        collective! {
            gpu: W::issue::<T, A, B>(&mut self.acc, a, b, keep.into()),
            emulator: {
                let a = isa::Matrix { descriptor: a.bits(), transposed: A::TRANSPOSED };
                let b = isa::Matrix { descriptor: b.bits(), transposed: B::TRANSPOSED };
                self.ticket = isa::wgmma([T::FORMAT.into(), T::B_FORMAT.into()], self.acc.as_mut(), a, b, keep);
            },
        }
    }

    /// Starts adding a product whose A is in registers: 16 rows a warp, as for [`mma`](super::mma::multiply_add).
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, after a [`fence`] that follows the load of `a`. `b` is in bounds, written and
    /// visible to the asynchronous proxy, and stays unchanged until a [`wait`] covers this instruction.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn multiply_add_fragment<T: Operand, B: Matrix>(&mut self, a: [u32; 4], b: B, keep: bool) {
        assert!(!(B::TRANSPOSED && matches!(T::FORMAT, Format::Tf32)), "only 16-bit operands can be transposed");
        collective! {
            gpu: W::issue_fragment::<T, B>(&mut self.acc, a, b, keep.into()),
            emulator: {
                let b = isa::Matrix { descriptor: b.bits(), transposed: B::TRANSPOSED };
                self.ticket = isa::wgmma_fragment(T::FORMAT.into(), self.acc.as_mut(), a, b, keep);
            },
        }
    }

    /// The accumulators. No use of them can be moved above this call.
    ///
    /// # Safety
    ///
    /// A [`wait`] has covered every `wgmma` into this accumulator.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn read(&mut self) -> &W::Registers {
        instruction! {
            gpu: for i in 0..W::COLUMNS as usize / 2 {
                asm!("// {}", inout(reg32) self.acc[i]);
            },
            emulator: isa::wgmma_check_complete(self.ticket),
        };
        &self.acc
    }
}

/// Keeps the work that yields a fragment from being moved below the [`fence`] that follows.
#[inline(always)]
pub fn settle(mut fragment: [u32; 4]) -> [u32; 4] {
    for word in &mut fragment {
        instruction! {
            // SAFETY: a comment.
            gpu: unsafe { asm!("// {}", inout(reg32) *word) },
            emulator: _ = word,
        }
    }
    fragment
}

/// Orders earlier accesses to accumulators before the `wgmma` that follow.
///
/// # Safety
///
/// Collective over the warpgroup.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn fence() {
    collective! { gpu: asm!("wgmma.fence.sync.aligned;"), emulator: isa::wgmma_fence() }
}

/// Closes a group of `wgmma`.
///
/// # Safety
///
/// Collective over the warpgroup.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn commit() {
    collective! { gpu: asm!("wgmma.commit_group.sync.aligned;"), emulator: isa::wgmma_commit() }
}

/// Waits until all but the last `PENDING` groups have completed, as far as this warp takes part in them.
///
/// # Safety
///
/// Collective over the warpgroup.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn wait<const PENDING: u32>() {
    collective! { gpu: asm!("wgmma.wait_group.sync.aligned {};", const PENDING), emulator: isa::wgmma_wait(PENDING) }
}
