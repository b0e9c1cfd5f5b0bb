//! Asynchronous matrix products by a warpgroup: four warps, the first of which has an index divisible by 4 (`sm_90a`).

use core::ops::IndexMut;

use half::{bf16, f16};

use super::shared::Shared;

/// Threads in a warpgroup.
pub const WARPGROUP: u32 = 128;

/// An element type that `wgmma` multiplies, 16 along the reduction at a time.
pub trait Operand {
    /// True for bf16, false for f16.
    const BRAIN: bool;
}

impl Operand for bf16 {
    const BRAIN: bool = true;
}

impl Operand for f16 {
    const BRAIN: bool = false;
}

/// Where an operand lies in shared memory, and how it is laid out.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor {
    /// The start address and the leading offset. The other half is constant, so advancing is one 32-bit addition.
    low: u32,
}

impl Descriptor {
    /// The 128-byte swizzle, and 1024 bytes from one group of eight rows to the next.
    const HIGH: u64 = 1 << 62 | (1024 >> 4) << 32;

    /// Rows of 128 bytes along the reduction, one after another, under the 128-byte swizzle.
    ///
    /// The swizzle is a function of the address, so `start` may be any row of a tile aligned to 1024 bytes.
    #[inline(always)]
    pub fn swizzled_rows(start: Shared) -> Self {
        Self { low: (start.0 & 0x3ffff) >> 4 | 1 << 16 }
    }

    /// The same layout, starting a multiple of 16 `bytes` later.
    #[inline(always)]
    #[must_use]
    pub fn advanced(self, bytes: u32) -> Self {
        Self { low: self.low + (bytes >> 4) }
    }

    #[inline(always)]
    fn bits(self) -> u64 {
        Self::HIGH | u64::from(self.low)
    }
}

/// Names the width of a product.
#[derive(Debug)]
pub struct Columns<const N: u32>;

/// A width that `wgmma` is stamped for.
pub trait Width {
    /// Columns of the product.
    const COLUMNS: u32;
    /// One thread's share of 64 rows: `COLUMNS / 2` sums.
    type Registers: bytemuck::Pod + IndexMut<usize, Output = f32> + AsMut<[f32]>;

    /// The instruction itself.
    ///
    /// # Safety
    ///
    /// As [`Accumulator::multiply_add`].
    #[cfg(target_arch = "nvptx64")]
    unsafe fn issue<T: Operand>(sums: &mut Self::Registers, a: u64, b: u64, keep: u32);
}

#[cfg(target_arch = "nvptx64")]
macro_rules! issue {
    ($columns:literal, $registers:literal, $type:literal, $sums:ident, $a:ident, $b:ident, $keep:ident) => {
        seq_macro::seq!(I in 1..$registers {
            core::arch::asm!(
                concat!("{{ .reg .pred p; setp.ne.b32 p, {keep}, 0; wgmma.mma_async.sync.aligned.m64n", $columns,
                    "k16.f32.", $type, ".", $type, " {{{0}", #(",{", I, "}",)* "}}, {a}, {b}, p, 1, 1, 0, 0; }}"),
                inout(reg32) $sums[0], #(inout(reg32) $sums[I],)*
                a = in(reg64) $a, b = in(reg64) $b, keep = in(reg32) $keep,
            )
        })
    };
}

macro_rules! widths {
    ($($columns:literal: $registers:literal),*) => {$(
        impl Width for Columns<$columns> {
            const COLUMNS: u32 = $columns;
            type Registers = [f32; $registers];

            #[cfg(target_arch = "nvptx64")]
            #[inline(always)]
            unsafe fn issue<T: Operand>(sums: &mut Self::Registers, a: u64, b: u64, keep: u32) {
                if T::BRAIN {
                    issue!($columns, $registers, "bf16", sums, a, b, keep);
                } else {
                    issue!($columns, $registers, "f16", sums, a, b, keep);
                }
            }
        }
    )*};
}
widths!(32: 16, 64: 32, 96: 48, 128: 64, 160: 80, 192: 96, 256: 128);

/// One thread's share of a 64 × `W::COLUMNS` matrix of sums.
///
/// Warp `w` of the warpgroup holds rows `16 * w` on. In lane `l`, register `4 * j + 2 * h + e` is row `l / 4 + 8 * h`
/// of those, and column `8 * j + 2 * (l % 4) + e`.
pub struct Accumulator<W: Width> {
    sums: W::Registers,
    /// Names the last product issued, so that the emulator can refuse a read before it is waited for.
    #[cfg(feature = "emulator")]
    ticket: u64,
}

impl<W: Width> Accumulator<W> {
    /// All zeros.
    pub const ZERO: Self = Self {
        // SAFETY: the registers are plain floats.
        sums: unsafe { core::mem::zeroed() },
        #[cfg(feature = "emulator")]
        ticket: 0,
    };

    /// Starts adding the product of `a` (64 × 16) and the transpose of `b` (`W::COLUMNS` × 16). Unless `keep`, the old
    /// sums count as zero.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, after a [`fence`]. Both operands are in bounds, written and visible to the
    /// asynchronous proxy, and stay unchanged until a [`wait`] covers this product.
    #[inline(always)]
    pub unsafe fn multiply_add<T: Operand>(&mut self, a: Descriptor, b: Descriptor, keep: bool) {
        instruction! {
            gpu: W::issue::<T>(&mut self.sums, a.bits(), b.bits(), keep.into()),
            emulator: {
                let format = if T::BRAIN { isa::Format::Bf16 } else { isa::Format::F16 };
                self.ticket = isa::wgmma(format, self.sums.as_mut(), a.bits(), b.bits(), keep);
            },
        }
    }

    /// The sums. No use of them can be moved above this call.
    ///
    /// # Safety
    ///
    /// A [`wait`] has covered every product into this accumulator.
    #[inline(always)]
    pub unsafe fn read(&mut self) -> &W::Registers {
        instruction! {
            gpu: for i in 0..W::COLUMNS as usize / 2 {
                asm!("// {}", inout(reg32) self.sums[i]);
            },
            emulator: isa::wgmma_check_complete(self.ticket),
        };
        &self.sums
    }
}

/// Orders earlier accesses to accumulators before the products that follow.
///
/// # Safety
///
/// Collective over the warpgroup.
#[inline(always)]
pub unsafe fn fence() {
    instruction! { gpu: asm!("wgmma.fence.sync.aligned;"), emulator: isa::wgmma_fence() }
}

/// Closes a group of products.
///
/// # Safety
///
/// Collective over the warpgroup.
#[inline(always)]
pub unsafe fn commit() {
    instruction! { gpu: asm!("wgmma.commit_group.sync.aligned;"), emulator: isa::wgmma_commit() }
}

/// Waits until all but the last `PENDING` groups have completed, as far as this warp takes part in them.
///
/// # Safety
///
/// Collective over the warpgroup.
#[inline(always)]
pub unsafe fn wait<const PENDING: u32>() {
    instruction! { gpu: asm!("wgmma.wait_group.sync.aligned {};", const PENDING), emulator: isa::wgmma_wait(PENDING) }
}
