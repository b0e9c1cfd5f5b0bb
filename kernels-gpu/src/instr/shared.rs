//! Loads and stores in the block's shared memory. Our own kernels use only the dynamic part.

use core::ops::Add;

use bytemuck::Pod;

#[cfg(target_arch = "nvptx64")]
use super::global::{load_by_size, store_by_size};

#[cfg(target_arch = "nvptx64")]
core::arch::global_asm!(".extern .shared .align 1024 .b8 dynamic_smem[];");

/// Stamps an `ldmatrix` of `$count` matrices.
#[cfg(target_arch = "nvptx64")]
macro_rules! load_matrices {
    ($count:ident, $transpose:literal, $address:expr) => {{
        const { assert!(matches!($count, 1 | 2 | 4), "one instruction loads 1, 2 or 4 matrices") };
        let mut w = [0u32; 4];
        match $count {
            1 => asm!(concat!("ldmatrix.sync.aligned.m8n8.x1", $transpose, ".shared.b16 {{{}}}, [{}];"),
                out(reg32) w[0], in(reg32) $address),
            2 => asm!(concat!("ldmatrix.sync.aligned.m8n8.x2", $transpose, ".shared.b16 {{{}, {}}}, [{}];"),
                out(reg32) w[0], out(reg32) w[1], in(reg32) $address),
            _ => asm!(concat!("ldmatrix.sync.aligned.m8n8.x4", $transpose, ".shared.b16 {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) w[0], out(reg32) w[1], out(reg32) w[2], out(reg32) w[3], in(reg32) $address),
        }
        core::mem::transmute_copy(&w)
    }};
}

/// A byte address in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shared(#[doc(hidden)] pub u32);

impl Add<u32> for Shared {
    type Output = Self;

    #[inline(always)]
    fn add(self, bytes: u32) -> Self {
        Self(self.0 + bytes)
    }
}

impl Shared {
    /// The start of the block's dynamic shared memory, a multiple of 1024.
    #[inline(always)]
    pub fn base() -> Self {
        Self(pure! { gpu: reg32, "mov.u32 {out}, dynamic_smem;"; emulator: isa::shared_base() })
    }

    /// The size of the block's dynamic shared memory.
    #[doc(hidden)]
    #[inline(always)]
    pub fn dynamic_bytes() -> u32 {
        pure! { gpu: reg32, "mov.u32 {out}, %dynamic_smem_size;"; emulator: isa::dynamic_shared_bytes() }
    }

    /// The address of the static array that has this `KEY` and the size of a `T`. It is a multiple of 128 and, if
    /// that size reaches 1024, of 1024.
    ///
    /// Rust has no statics in shared memory. So the PTX builder declares each name of this form that a kernel uses.
    #[doc(hidden)]
    #[inline(always)]
    pub fn static_array<T, const KEY: u64>() -> Self {
        Self(by_back_end! {
            // SAFETY: it touches only a register.
            gpu: unsafe {
                asm_value!(reg32: u32, "mov.u32 {out}, static_smem_{bytes}_{key};",
                    bytes = const size_of::<T>(), key = const KEY, options(pure, nomem))
            },
            emulator: isa::shared_array(KEY, size_of::<T>() as u32),
        })
    }

    /// Reads a value of 2, 4, 8 or 16 bytes.
    ///
    /// # Safety
    ///
    /// The address is in bounds and a multiple of `T`'s size, and a write to it is ordered before this read.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn load<T: Pod>(self) -> T {
        instruction! { gpu: load_by_size!(T, "ld.shared", reg32, self.0), emulator: isa::load_shared(self.0) }
    }

    /// Writes a value of 2, 4, 8 or 16 bytes.
    ///
    /// # Safety
    ///
    /// The address is in bounds and a multiple of `T`'s size, and nothing else is accessing it.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn store<T: Pod>(self, value: T) {
        instruction! { gpu: store_by_size!(T, "st.shared", reg32, self.0, value), emulator: isa::store_shared(self.0, value) }
    }

    /// Reads 1, 2 or 4 matrices of 8×8 16-bit elements, laid out as in [`Self::store_matrices`] (`ldmatrix`, `sm_75`).
    ///
    /// # Safety
    ///
    /// Collective over the warp. The first `8 * COUNT` lanes each give 16 aligned bytes in bounds, and nothing
    /// else is writing them.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn load_matrices<const COUNT: usize>(self) -> [u32; COUNT] {
        collective! { gpu: load_matrices!(COUNT, "", self.0), emulator: isa::load_matrices(self.0, false) }
    }

    /// Reads 1, 2 or 4 matrices like [`Self::load_matrices`], and transposes each.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The first `8 * COUNT` lanes each give 16 aligned bytes in bounds, and nothing
    /// else is writing them.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn load_matrices_transposed<const COUNT: usize>(self) -> [u32; COUNT] {
        collective! { gpu: load_matrices!(COUNT, ".trans", self.0), emulator: isa::load_matrices(self.0, true) }
    }

    /// Writes four 8×8 matrices of 16-bit elements, held as accumulator fragments (`stmatrix`, `sm_90`).
    ///
    /// Lane `l` gives the address of row `l % 8` of matrix `l / 8`. Its word `m` holds columns `2 * (l % 4)` and the
    /// next of row `l / 4` of matrix `m` or, if `transposed`, of its transpose.
    ///
    /// # Safety
    ///
    /// Collective over the warp. Each lane gives 16 aligned bytes in bounds, which nothing else is accessing.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn store_matrices(self, words: [u32; 4], transposed: bool) {
        collective! {
            gpu: if transposed {
                asm!("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{}], {{{}, {}, {}, {}}};",
                    in(reg32) self.0, in(reg32) words[0], in(reg32) words[1], in(reg32) words[2], in(reg32) words[3])
            } else {
                asm!("stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
                    in(reg32) self.0, in(reg32) words[0], in(reg32) words[1], in(reg32) words[2], in(reg32) words[3])
            },
            emulator: isa::store_matrices(self.0, words, transposed),
        }
    }
}

/// Makes this thread's writes to shared memory visible to the copy engine and to `wgmma` (`sm_90`).
///
/// # Safety
///
/// Called from a running kernel.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn fence_async_proxy() {
    instruction! { gpu: asm!("fence.proxy.async.shared::cta;"), emulator: isa::fence_async_proxy() }
}
