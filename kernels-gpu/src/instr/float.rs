//! Floating-point instructions that Rust's operators do not reach.

/// `a * b + c`, rounded once. rustc never fuses the operators.
#[inline(always)]
pub fn fma_f32(a: f32, b: f32, c: f32) -> f32 {
    pure! {
        gpu: reg32, "fma.rn.f32 {out}, {a}, {b}, {c};", a = in(reg32) a, b = in(reg32) b, c = in(reg32) c;
        emulator: isa::fma_f32(a, b, c)
    }
}

/// `a * b + c`, rounded once.
#[inline(always)]
pub fn fma_f64(a: f64, b: f64, c: f64) -> f64 {
    pure! {
        gpu: reg64, "fma.rn.f64 {out}, {a}, {b}, {c};", a = in(reg64) a, b = in(reg64) b, c = in(reg64) c;
        emulator: isa::fma_f64(a, b, c)
    }
}

/// 2<sup>x</sup>, within two units in the last place. Subnormal results are zero.
#[inline(always)]
pub fn exp2_approx(x: f32) -> f32 {
    pure! { gpu: reg32, "ex2.approx.ftz.f32 {out}, {x};", x = in(reg32) x; emulator: isa::exp2_approx(x) }
}

/// log₂ x, within 2⁻²² times the greater of 1 and its magnitude. Subnormal inputs are zero.
#[inline(always)]
pub fn log2_approx(x: f32) -> f32 {
    pure! { gpu: reg32, "lg2.approx.ftz.f32 {out}, {x};", x = in(reg32) x; emulator: isa::log2_approx(x) }
}

/// 1 / x, within one unit in the last place. Subnormal inputs and results are zero.
#[inline(always)]
pub fn reciprocal_approx(x: f32) -> f32 {
    pure! { gpu: reg32, "rcp.approx.ftz.f32 {out}, {x};", x = in(reg32) x; emulator: isa::reciprocal_approx(x) }
}

/// 1 / √x, with a relative error under 2⁻²². Subnormal inputs are zero.
#[inline(always)]
pub fn rsqrt_approx(x: f32) -> f32 {
    pure! { gpu: reg32, "rsqrt.approx.ftz.f32 {out}, {x};", x = in(reg32) x; emulator: isa::rsqrt_approx(x) }
}

/// sin x, within 2⁻²⁰ for |x| up to π. Beyond that the error grows with |x|.
#[inline(always)]
pub fn sin_approx(x: f32) -> f32 {
    pure! { gpu: reg32, "sin.approx.ftz.f32 {out}, {x};", x = in(reg32) x; emulator: isa::sin_approx(x) }
}

/// cos x, within 2⁻²⁰ for |x| up to π. Beyond that the error grows with |x|.
#[inline(always)]
pub fn cos_approx(x: f32) -> f32 {
    pure! { gpu: reg32, "cos.approx.ftz.f32 {out}, {x};", x = in(reg32) x; emulator: isa::cos_approx(x) }
}

/// The nearest value to the square root.
#[inline(always)]
pub fn sqrt_f32(x: f32) -> f32 {
    pure! { gpu: reg32, "sqrt.rn.f32 {out}, {x};", x = in(reg32) x; emulator: isa::sqrt_f64(x.into()) as f32 }
}

/// The nearest value to the square root.
#[inline(always)]
pub fn sqrt_f64(x: f64) -> f64 {
    pure! { gpu: reg64, "sqrt.rn.f64 {out}, {x};", x = in(reg64) x; emulator: isa::sqrt_f64(x) }
}

/// The value of an f16, given as bits.
#[inline(always)]
pub fn f16_to_f32(bits: u16) -> f32 {
    pure! { gpu: reg32, "cvt.f32.f16 {out}, {x};", x = in(reg16) bits; emulator: half::f16::from_bits(bits).to_f32() }
}

/// The bits of the nearest f16.
#[inline(always)]
pub fn f32_to_f16(x: f32) -> u16 {
    pure! { gpu: reg16, "cvt.rn.f16.f32 {out}, {x};", x = in(reg32) x; emulator: half::f16::from_f32(x).to_bits() }
}

/// The bits of the nearest bf16, which are also `portable`'s. It works on every tier: the PTX builder comments the
/// instruction out before `sm_80`. Where it stays or is restored, ptxas drops the work behind `portable`.
#[inline(always)]
pub fn f32_to_bf16_or(x: f32, portable: u16) -> u16 {
    by_back_end! {
        gpu: {
            let mut out = portable;
            // SAFETY: it touches only registers.
            unsafe { asm!("from_sm_80 cvt.rn.bf16.f32 {}, {};", inout(reg16) out, in(reg32) x, options(pure, nomem)) };
            out
        },
        emulator: {
            debug_assert!(x.is_nan() || portable == half::bf16::from_f32(x).to_bits());
            portable
        },
    }
}

/// The nearest f16 to each value, packed into one word (`sm_80`).
#[inline(always)]
pub fn pack_f16(low: f32, high: f32) -> u32 {
    pure! {
        gpu: reg32, "cvt.rn.f16x2.f32 {out}, {h}, {l};", h = in(reg32) high, l = in(reg32) low;
        emulator: isa::pack_f16(low, high)
    }
}

/// The nearest bf16 to each value, packed into one word (`sm_80`).
#[inline(always)]
pub fn pack_bf16(low: f32, high: f32) -> u32 {
    pure! {
        gpu: reg32, "cvt.rn.bf16x2.f32 {out}, {h}, {l};", h = in(reg32) high, l = in(reg32) low;
        emulator: isa::pack_bf16(low, high)
    }
}

/// Bits whose top 19 are the nearest tf32, ties away from zero. Tensor cores ignore the rest, and so would truncate.
///
/// A finite number stays finite. `cvt.rna.tf32.f32` assembles to the same comparison and addition, but compares with
/// infinity, and so rounds the largest numbers up to it. With `.satfinite` it would make infinities finite.
#[inline(always)]
pub fn round_tf32(x: f32) -> u32 {
    const HALF_ULP: u32 = 0x1000;
    const LEAST_OVERFLOWING: f32 = f32::from_bits(f32::INFINITY.to_bits() - HALF_ULP);
    if abs(x) < LEAST_OVERFLOWING { x.to_bits() + HALF_ULP } else { x.to_bits() }
}

/// |x|, which ptxas folds into the instruction that reads it. LLVM would spend an `and` on a value that came as bits.
#[inline(always)]
fn abs(x: f32) -> f32 {
    pure! { gpu: reg32, "abs.f32 {out}, {x};", x = in(reg32) x; emulator: x.abs() }
}
