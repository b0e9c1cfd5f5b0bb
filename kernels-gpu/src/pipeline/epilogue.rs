//! The one epilogue: `output = activation(α sum + β residual + bias)`.

use bytemuck::{Pod, Zeroable};

use super::activation::activate;
use crate::instr::global::Global;
use crate::tile::element::{Element, Half};
use crate::tile::real::{Real, Scalar};

/// The 16-bit elements in one 16-byte access.
pub const VECTOR: usize = 8;

/// Where results go, and what happens to them on the way.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Epilogue {
    /// The output tensor.
    pub output: Global<u8>,
    /// A tensor with the output's strides, which may be the output itself, or null.
    pub residual: Global<u8>,
    /// One element per channel, or null.
    pub bias: Global<u8>,
    /// The factor of the sum.
    pub alpha: Scalar,
    /// The factor of the residual.
    pub beta: Scalar,
    /// The discriminant of an [`Activation`](super::activation::Activation).
    pub activation: u64,
}

/// One element's place in the output.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// Elements from the start of the tensor.
    pub offset: u64,
    /// Its channel.
    pub channel: u64,
}

/// The residual and the bias of a vector, loaded early so that their latency passes under other work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Addends {
    residual: [u32; 4],
    bias: [u32; 4],
}

impl Epilogue {
    #[inline(always)]
    fn apply<R: Real, const N: usize>(&self, mut sums: [R; N], residual: [R; N], bias: [R; N]) -> [R; N] {
        let (alpha, beta) = (R::from_scalar(self.alpha), R::from_scalar(self.beta));
        for i in 0..N {
            sums[i] = alpha.fma(sums[i], beta.fma(residual[i], bias[i]));
        }
        activate(self.activation as u32, &mut sums);
        sums
    }

    /// Finishes and stores one element.
    ///
    /// # Safety
    ///
    /// The operands hold `T`, `place` is in bounds, and no other thread finishes it.
    #[inline(always)]
    pub unsafe fn finish<T: Element>(&self, sum: T::Sum, place: Place) {
        let residual: T = load_or_zero::<T, T>(self.residual, place.offset);
        let bias: T = load_or_zero::<T, T>(self.bias, place.channel);
        let [result] = self.apply([sum], [residual.widen()], [bias.widen()]);
        self.output.cast::<T>().offset(place.offset).store(T::narrow(result));
    }

    /// Loads what [`Self::finish_vector`] adds at `place`.
    ///
    /// # Safety
    ///
    /// As [`Self::finish_vector`].
    #[inline(always)]
    pub unsafe fn addends<T: Half>(&self, place: Place) -> Addends {
        Addends {
            residual: load_or_zero::<T, _>(self.residual, place.offset),
            bias: load_or_zero::<T, _>(self.bias, place.channel),
        }
    }

    /// Finishes and stores [`VECTOR`] neighbouring channels from `offset` on.
    ///
    /// # Safety
    ///
    /// As [`Self::finish`] for each of them. They are contiguous, and start at a multiple of 16 bytes in every operand.
    #[inline(always)]
    pub unsafe fn finish_vector<T: Half>(&self, sums: [f32; VECTOR], addends: Addends, offset: u64) {
        let results = self.apply(sums, unpack::<T>(addends.residual), unpack::<T>(addends.bias));
        let mut words = [0; 4];
        for i in 0..4 {
            words[i] = T::pack(results[2 * i], results[2 * i + 1]);
        }
        self.output.cast::<T>().offset(offset).cast::<[u32; 4]>().store(words);
    }
}

/// The `V` that starts `offset` elements into an optional operand of `T`.
///
/// # Safety
///
/// Unless `operand` is null, as [`Global::load`].
#[inline(always)]
unsafe fn load_or_zero<T: Pod, V: Pod>(operand: Global<u8>, offset: u64) -> V {
    if operand.is_null() { V::zeroed() } else { operand.cast::<T>().offset(offset).cast::<V>().load() }
}

#[inline(always)]
fn unpack<T: Half>(words: [u32; 4]) -> [f32; VECTOR] {
    let mut values = [0.0; VECTOR];
    for i in 0..VECTOR {
        values[i] = bytemuck::cast::<u16, T>((words[i / 2] >> (i % 2 * 16)) as u16).widen();
    }
    values
}
