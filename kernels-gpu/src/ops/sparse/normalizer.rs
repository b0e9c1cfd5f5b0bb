//! The online softmax (Milakov and Gimelshein, 2018): a sum of exponentials, kept relative to the greatest so far.

use crate::prelude::*;

/// The denominator of a softmax over some scores, which is `sum · e^max`.
#[derive(Clone, Copy, Debug)]
pub struct Normalizer<R> {
    /// The greatest score, or the lowest finite number: a score of −∞ then has the weight 0, and not NaN.
    pub max: R,
    /// The sum of the scores' [weights](Self::weight).
    pub sum: R,
}

impl<R: Real> Normalizer<R> {
    /// That of no scores.
    pub fn empty() -> Self {
        Self { max: R::of(if size_of::<R>() == 4 { f32::MIN.into() } else { f64::MIN }), sum: R::ZERO }
    }

    /// Raises the maximum to cover `scores`. Returns the factor by which that shrinks every weight so far.
    pub fn cover<const N: usize>(&mut self, scores: [R; N]) -> R {
        let before = self.max;
        for i in 0..N {
            self.max = self.max.greater(scores[i]);
        }
        let factor = self.weight(before);
        self.sum = self.sum * factor;
        factor
    }

    /// The exponential of a score that it covers, relative to that of the maximum.
    pub fn weight(&self, score: R) -> R {
        (score - self.max).exp_of_negative()
    }

    /// The factor that makes the weights add up to 1, or 0 if there are none but zeros.
    pub fn reciprocal(&self) -> R {
        if self.sum == R::ZERO { R::ZERO } else { self.sum.reciprocal() }
    }

    /// Reads the maximum and the sum that follows it if `wanted`, and otherwise yields one that adds nothing.
    ///
    /// # Safety
    ///
    /// If `wanted`, both lie in an operand, and no other thread is writing them.
    pub unsafe fn load_if(from: Global<[R; 2]>, wanted: bool) -> Self {
        let mut words = [0; 4];
        from.load_words_if(wanted.into(), 1, &mut words);
        let [max, sum] = bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&words)[..size_of::<[R; 2]>()]);
        Self { max: if wanted { max } else { Self::empty().max }, sum }
    }
}

impl Normalizer<f32> {
    /// The natural logarithm of the denominator, which is −∞ if that is 0.
    pub fn log_sum_exp(&self) -> f32 {
        float::log2_approx(self.sum).fma(core::f32::consts::LN_2, self.max)
    }

    /// The one with this logarithm, whose weights need no factor.
    pub fn of_log_sum_exp(log_sum_exp: f32) -> Self {
        if log_sum_exp == f32::NEG_INFINITY { Self::empty() } else { Self { max: log_sum_exp, sum: 1.0 } }
    }
}
