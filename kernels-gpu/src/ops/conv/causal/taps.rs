//! The arithmetic of the vector kernels. They hold [`TAPS`] taps, of which a narrower filter has the last.

use super::{Params, TAPS};
use crate::gemm::epilogue::activation::{silu_derivative, silus};
use crate::prelude::*;

/// The positions before an output that its taps reach.
pub(super) const HALO: usize = TAPS - 1;

/// The filter and the bias of `C` neighbouring channels.
pub(super) struct Taps<const C: usize> {
    weights: [[f32; C]; TAPS],
    bias: [f32; C],
    /// The first tap that the filter has.
    first: u32,
    silu: bool,
}

impl<const C: usize> Taps<C> {
    /// # Safety
    ///
    /// The input is of `T`. The `channel` is a multiple of `C`, and it and the `C - 1` after it exist.
    pub unsafe fn load<T: Packed>(p: &Params, channel: u64) -> Self {
        if size_of::<T>() == 2 && p.filter_dtype == T::DTYPE as u32 {
            Self::load_as::<T>(p, channel)
        } else {
            Self::load_as::<f32>(p, channel)
        }
    }

    /// # Safety
    ///
    /// As [`Self::load`], for a filter of `F`.
    unsafe fn load_as<F: Packed>(p: &Params, channel: u64) -> Self {
        let (first, [_, channel_stride, tap_stride]) = (TAPS as u32 - p.width as u32, p.filter.strides);
        let (mut bias, mut weights) = ([[0; 4]; C], [[0.0; C]; TAPS]);
        for c in 0..C {
            p.bias.data.cast::<F>().offset(channel + c as u64).load_words_if(p.bias.exists().into(), 1, &mut bias[c]);
        }
        let is_packed = (first == 0) & (channel_stride == TAPS as u64) & (tap_stride == 1);
        // A warp's loads of single taps would each touch up to 32 lines.
        if C > 1 && is_packed && p.filter.data.address().is_multiple_of(16) {
            let (start, vector) = (p.filter.data.cast::<F>().offset(channel * TAPS as u64), 16 / size_of::<F>());
            let mut words = [[0; 4]; C];
            for i in 0..C * TAPS / vector {
                words[i] = start.offset((i * vector) as u64).cast().load();
            }
            for i in 0..C * TAPS {
                weights[i % TAPS][i / TAPS] = F::element(&words[i / vector], i % vector);
            }
        } else {
            let (start, mut stored) =
                (p.filter.at::<F>(0, channel, u64::from(first).wrapping_neg()), [[F::zeroed(); C]; TAPS]);
            for i in 0..C * TAPS {
                let (c, tap) = (i / TAPS, i % TAPS);
                stored[tap][c] =
                    start.offset(c as u64 * channel_stride + tap as u64 * tap_stride).load_if(tap as u32 >= first);
            }
            for i in 0..C * TAPS {
                weights[i % TAPS][i / TAPS] = stored[i % TAPS][i / TAPS].widen();
            }
        }
        Self { weights, bias: array::from_fn(|c| F::element(&bias[c], 0)), first, silu: p.silu != 0 }
    }

    /// `N` outputs. Output `i` is of channel `i % C`, and `input(i, tap)` is what that tap meets.
    pub fn outputs<const N: usize>(&self, input: impl Fn(usize, usize) -> f32) -> [f32; N] {
        let sums = self.sums(|c| self.bias[c], input);
        if self.silu { silus(sums) } else { sums }
    }

    /// The gradients before the activation, given those of the [outputs](Self::outputs).
    pub fn before_activation<const N: usize>(
        &self,
        mut gradients: [f32; N],
        input: impl Fn(usize, usize) -> f32,
    ) -> [f32; N] {
        if self.silu {
            let sums: [f32; N] = self.sums(|c| self.bias[c], input);
            for i in 0..N {
                gradients[i] *= silu_derivative(sums[i]);
            }
        }
        gradients
    }

    /// The gradients of `N` inputs, given the `gradient(i, lag)` before the activation, `lag` positions after each.
    pub fn input_gradients<const N: usize>(&self, gradient: impl Fn(usize, usize) -> f32) -> [f32; N] {
        self.sums(|_| 0.0, |i, tap| gradient(i, HALO - tap))
    }

    /// A missing tap is skipped, as a weight of zero would spread a NaN. ptxas predicates its products.
    fn sums<const N: usize>(&self, start: impl Fn(usize) -> f32, value: impl Fn(usize, usize) -> f32) -> [f32; N] {
        let mut sums = [0.0; N];
        for i in 0..N {
            sums[i] = self.weights[HALO][i % C].fma(value(i, HALO), start(i % C));
        }
        for tap in 0..HALO {
            if tap as u32 >= self.first {
                for i in 0..N {
                    sums[i] = self.weights[tap][i % C].fma(value(i, tap), sums[i]);
                }
            }
        }
        sums
    }
}

/// A thread's sums towards the gradients of [`Taps`]: for each tap and, last, for the bias.
pub(super) struct TapSums<const C: usize>(pub [[f32; C]; TAPS + 1]);

impl<const C: usize> TapSums<C> {
    pub const ZERO: Self = Self([[0.0; C]; TAPS + 1]);

    /// Adds the terms of `count` outputs, given their `gradients` before the activation and their `input`.
    pub fn add(&mut self, count: usize, gradients: &[f32], input: impl Fn(usize, usize) -> f32) {
        for i in 0..count {
            for tap in 0..TAPS {
                self.0[tap][i % C] = gradients[i].fma(input(i, tap), self.0[tap][i % C]);
            }
            self.0[TAPS][i % C] += gradients[i];
        }
    }

    /// # Safety
    ///
    /// The `split` and the `C` channels exist, and no other thread stores them.
    pub unsafe fn store(&self, p: &Params, split: u64, channel: u64) {
        for c in 0..C {
            let channel = channel + c as u64;
            for tap in 0..TAPS {
                let index = (tap as u64 + p.width).wrapping_sub(TAPS as u64);
                p.filter_sums.at(split, channel, index).store_if(index < p.width, self.0[tap][c]);
            }
            p.bias_sums.at(split, channel, 0).store_if(p.bias_sums.exists(), self.0[TAPS][c]);
        }
    }
}

/// The first `N` elements in some `words`.
pub(super) fn widened<T: Packed, const N: usize>(words: &[u32; 4]) -> [f32; N] {
    let mut values = [0.0; N];
    for i in 0..N {
        values[i] = T::element(words, i);
    }
    values
}
