//! The epilogue of 8-bit operands. It has the terms of [the common one](super::fusion), and a result of any type.
//!
//! Every kernel takes these steps, with the same roundings, so that all give the same bits for integers:
//!
//! 1. An integer sum takes its bias, if that is an integer too, and wraps. A result of i32 ends here.
//! 2. In f32, one FMA multiplies by `α × scale` and adds any other bias. Another adds `β × (residual − zero point)`.
//! 3. The activation follows, and then a residual that comes last. The largest magnitude is that of these values.
//! 4. They are multiplied by the reciprocal of the output's scale, and rounded, ties to even. An integer then takes its
//!    zero point, and an 8-bit result saturates.
//!
//! A [`block`] takes all of those steps for a few pixels. The tensor cores' [store](super::store::quantized) has
//! straight-line code for the common ones. Both leave [zero points](zero_points) to a stage before.

pub mod block;
pub mod zero_points;

use self::zero_points::{Corrections, ZeroPoints};
use super::store::quantized::Shortcuts;
use crate::prelude::*;

/// A kernel's argument `P`, followed by what 8-bit operands add to it.
///
/// The [`Epilogue`](super::fusion::Epilogue) in `P` has an active affine stage, whose terms have 32 bits. A
/// residual and a pre-activation have the result's type, scale and zero point.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub struct Quantized<P> {
    params: P,
    quantization: Quantization,
}

// SAFETY: it is `repr(C)`, both fields are `Pod`, and `new` admits no `P` with which it would have padding.
unsafe impl<P: Pod> Pod for Quantized<P> {}

impl<P> Quantized<P> {
    /// Joins the two.
    pub fn new(params: P, quantization: Quantization) -> Self {
        const { assert!(size_of::<Self>() == size_of::<P>() + size_of::<Quantization>()) };
        Self { params, quantization }
    }

    /// Both parts.
    pub fn parts(&self) -> (&P, &Quantization) {
        (&self.params, &self.quantization)
    }
}

/// The types of 8-bit operands, and what their epilogue has besides the common terms.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Quantization {
    /// The bits of an f32 that is raised to the largest magnitude, or null.
    pub amax: Global<u32>,
    /// Those of the input and the filter.
    pub zero_points: ZeroPoints,
    /// What they take from the tensor cores' sums.
    pub corrections: Corrections,
    /// Nonzero if the input, and if the filter, is u8 or E5M2, and not i8 or E4M3.
    pub formats: [u32; 2],
    /// The reciprocal of the output's scale.
    pub output_factor: f32,
    /// The output's zero point.
    pub output_zero_point: f32,
    /// Nonzero if the bias is i32.
    pub is_bias_integer: u32,
    /// The size of an element of the result.
    pub output_bytes: u32,
    /// How the tensor cores' store goes about it.
    pub shortcuts: Shortcuts,
}

impl Quantization {
    /// The operands' formats, as the flags of a [`Pair`](crate::tile::math::Pair).
    pub fn pair(&self) -> [bool; 2] {
        [self.formats[0] != 0, self.formats[1] != 0]
    }

    /// Raises the largest magnitude, if there is one, to each lane's. Floats of one sign are ordered as their bits are,
    /// so the order of the updates does not matter.
    ///
    /// # Safety
    ///
    /// Collective over the warp, in a kernel that may access global memory.
    pub unsafe fn record_amax(&self, mut amax: f32) {
        if self.amax.is_null() {
            return;
        }
        for bit in 0..LANES.ilog2() {
            amax = amax.max(amax.shuffle_xor(1 << bit));
        }
        // Few warps raise it, and the others would queue up at one address.
        if warp::lane_id() == 0 && amax.to_bits() > self.amax.load() {
            self.amax.atomic_max(amax.to_bits());
        }
    }
}

/// Whether `M`'s accumulators hold the bits of an i32.
pub const fn is_integer<M: Math>() -> bool {
    matches!(M::ARITHMETIC, Arithmetic::Int8)
}

/// The two types of 8 bits that results of `M` can have, as codes, in the order of a [`Pair`](crate::tile::math::Pair)'s flags.
pub const fn byte_dtypes<M: Math>() -> [u32; 2] {
    if is_integer::<M>() { [DType::I8 as u32, DType::U8 as u32] } else { [DType::E4m3 as u32, DType::E5m2 as u32] }
}

/// The sum of two i32, each held in the bits of an f32. It wraps.
pub fn add_bits(a: f32, b: f32) -> f32 {
    f32::from_bits(a.to_bits().wrapping_add(b.to_bits()))
}

/// An accumulator of `M`, as a float.
pub fn sum_value<M: Math>(acc: f32) -> f32 {
    if is_integer::<M>() { acc.to_bits().cast_signed() as f32 } else { acc }
}
