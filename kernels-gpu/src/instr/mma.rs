//! Matrix products by one warp, in registers, and the types that tensor cores multiply.

use half::{bf16, f16};

/// An [`Operand`], as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// f32 of which only the top 19 bits count.
    Tf32,
    /// FP8 with 4 bits of exponent and 3 of fraction.
    E4m3,
    /// FP8 with 5 bits of exponent and 2 of fraction.
    E5m2,
    /// A signed byte. Its accumulators hold the bits of an i32.
    I8,
    /// An unsigned byte, likewise.
    U8,
}

impl Format {
    /// The size of an element.
    pub const fn bytes(self) -> u32 {
        match self {
            Self::Tf32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::E4m3 | Self::E5m2 | Self::I8 | Self::U8 => 1,
        }
    }
}

#[cfg(feature = "emulator")]
impl From<Format> for warpweft_emulator::isa::Format {
    fn from(format: Format) -> Self {
        match format {
            Format::Bf16 => Self::Bf16,
            Format::F16 => Self::F16,
            Format::Tf32 => Self::Tf32,
            Format::E4m3 => Self::E4m3,
            Format::E5m2 => Self::E5m2,
            Format::I8 => Self::I8,
            Format::U8 => Self::U8,
        }
    }
}

/// An element type that tensor cores multiply, 32 bytes along the reduction at a time. Only warpweft implements it.
pub trait Operand {
    /// This type, as a value.
    #[doc(hidden)]
    const FORMAT: Format;
    /// That of B, which only 8-bit operands may have of their own.
    #[doc(hidden)]
    const B_FORMAT: Format = Self::FORMAT;
}

/// Names f32 operands of which only the top 19 bits count. [`round_tf32`](super::float::round_tf32) rounds to those.
#[derive(Clone, Copy, Debug)]
pub struct Tf32;

impl Operand for bf16 {
    const FORMAT: Format = Format::Bf16;
}

impl Operand for f16 {
    const FORMAT: Format = Format::F16;
}

impl Operand for Tf32 {
    const FORMAT: Format = Format::Tf32;
}

#[cfg(target_arch = "nvptx64")]
macro_rules! mma {
    ($depth:literal, $types:literal, $acc:ident, $a:ident, $b:ident) => {
        asm!(
            concat!("mma.sync.aligned.m16n8k", $depth, ".row.col.", $types, " ",
                "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};"),
            inout(reg32) $acc[0], inout(reg32) $acc[1], inout(reg32) $acc[2], inout(reg32) $acc[3],
            in(reg32) $a[0], in(reg32) $a[1], in(reg32) $a[2], in(reg32) $a[3], in(reg32) $b[0], in(reg32) $b[1],
        )
    };
}

/// Adds the product of `a` (16 rows of 32 bytes) and the transpose of `b` (8 rows of 32 bytes) to `acc` (16 × 8), from `sm_80` on.
/// FP8 needs `sm_89`.
///
/// A row is eight words. In lane `l`, `a[2 * k + h]` is word `l % 4 + 4 * k` of row `l / 4 + 8 * h`, and `b[k]` is that
/// word of row `l / 4`: what [`load_matrices`](super::shared::Shared::load_matrices) yields. `acc[2 * h + e]` is row
/// `l / 4 + 8 * h`, column `2 * (l % 4) + e`.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn multiply_add<T: Operand>(acc: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
    collective! {
        gpu: match (T::FORMAT, T::B_FORMAT) {
            (Format::Bf16, _) => mma!(16, "f32.bf16.bf16.f32", acc, a, b),
            (Format::F16, _) => mma!(16, "f32.f16.f16.f32", acc, a, b),
            (Format::Tf32, _) => mma!(8, "f32.tf32.tf32.f32", acc, a, b),
            (Format::I8, Format::I8) => mma!(32, "s32.s8.s8.s32", acc, a, b),
            (Format::I8, _) => mma!(32, "s32.s8.u8.s32", acc, a, b),
            (Format::U8, Format::I8) => mma!(32, "s32.u8.s8.s32", acc, a, b),
            (Format::U8, _) => mma!(32, "s32.u8.u8.s32", acc, a, b),
            (Format::E4m3, Format::E4m3) => mma!(32, "f32.e4m3.e4m3.f32", acc, a, b),
            (Format::E4m3, _) => mma!(32, "f32.e4m3.e5m2.f32", acc, a, b),
            (Format::E5m2, Format::E4m3) => mma!(32, "f32.e5m2.e4m3.f32", acc, a, b),
            (Format::E5m2, _) => mma!(32, "f32.e5m2.e5m2.f32", acc, a, b),
        },
        emulator: *acc = isa::mma([T::FORMAT.into(), T::B_FORMAT.into()], *acc, a, b),
    }
}

/// Half of an f16 [`multiply_add`], from `sm_75` on: rows have 16 bytes, so `a` and `b` are the words of one `k`.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn multiply_add_k8(acc: &mut [f32; 4], a: [u32; 2], b: u32) {
    collective! {
        gpu: asm!(
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {{{0}, {1}, {2}, {3}}}, {{{4}, {5}}}, {{{6}}}, \
                {{{0}, {1}, {2}, {3}}};",
            inout(reg32) acc[0], inout(reg32) acc[1], inout(reg32) acc[2], inout(reg32) acc[3],
            in(reg32) a[0], in(reg32) a[1], in(reg32) b,
        ),
        emulator: *acc = isa::mma_k8(*acc, a, b),
    }
}

/// A quarter of an integer [`multiply_add`], from `sm_75` on: `a` is 8 rows of 16 bytes, as `b` is.
///
/// # Safety
///
/// Collective over the warp.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn multiply_add_m8<T: Operand>(mut acc: [f32; 2], a: u32, b: u32) -> [f32; 2] {
    #[cfg(target_arch = "nvptx64")]
    macro_rules! mma {
        ($types:literal) => {
            core::arch::asm!(
                concat!("mma.sync.aligned.m8n8k16.row.col.s32.", $types, ".s32 {{{0}, {1}}}, {{{2}}}, {{{3}}}, {{{0}, {1}}};"),
                inout(reg32) acc[0], inout(reg32) acc[1], in(reg32) a, in(reg32) b,
            )
        };
    }
    collective! {
        gpu: match (T::FORMAT, T::B_FORMAT) {
            (Format::I8, Format::I8) => mma!("s8.s8"),
            (Format::I8, _) => mma!("s8.u8"),
            (_, Format::I8) => mma!("u8.s8"),
            _ => mma!("u8.u8"),
        },
        emulator: acc = isa::mma_m8([T::FORMAT.into(), T::B_FORMAT.into()], acc, a, b),
    }
    acc
}
