//! The activation functions of the epilogue. All of them pass a NaN on.

use crate::prelude::*;

/// A function applied to each output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x / (1 + exp(-x))`.
    Silu,
    /// `x Φ(x)`, where Φ is the normal distribution function: the exact form, not the one with `tanh`.
    Gelu,
}

/// The values after the [`Activation`] whose discriminant is `code`. A new activation is a variant, and an arm here.
pub fn activated<R: Real, const N: usize>(code: u32, values: [R; N]) -> [R; N] {
    match code {
        _ if code == Activation::Silu as u32 => map::<R, N, 8>(values, silu),
        _ if code == Activation::Gelu as u32 => map::<R, N, 4>(values, gelu),
        _ => with_short_activation(code, values, |values| values),
    }
}

/// Whether an activation takes so few instructions that kernels unroll it over a whole tile.
pub fn is_short(code: u32) -> bool {
    code == Activation::Identity as u32 || code == Activation::Relu as u32
}

/// Hands the values after a [short](is_short) activation to `then`. Any other leaves them as they are.
///
/// Each activation has its own copy of `then`. If that rounds the values, ptxas makes ReLU a part of the conversion.
pub fn with_short_activation<R: Real, const N: usize, U>(
    code: u32,
    values: [R; N],
    then: impl FnOnce([R; N]) -> U,
) -> U {
    if code == Activation::Relu as u32 { then(map::<R, N, N>(values, relu)) } else { then(values) }
}

/// Applies a `function` to each value, in a loop that is unrolled about `UNROLL` times, to keep the code small.
///
/// Registers cannot be indexed, so each iteration takes the first few values, and rotates the array.
fn map<R: Real, const N: usize, const UNROLL: usize>(mut values: [R; N], function: impl Fn(R) -> R) -> [R; N] {
    let at_once = const {
        let mut divisor = if UNROLL < N { UNROLL } else { N };
        while !N.is_multiple_of(divisor) {
            divisor += 1;
        }
        divisor
    };
    for _ in 0..if at_once == N { 1 } else { opaque((N / at_once) as u32) } {
        let old = values;
        for i in 0..N {
            values[i] = if i + at_once < N { old[i + at_once] } else { function(old[i + at_once - N]) };
        }
    }
    values
}

/// With `<=`, which turns -0 into 0, this is one `max.NaN` to ptxas.
fn relu<R: Real>(x: R) -> R {
    if x <= R::ZERO { R::ZERO } else { x }
}

fn silu<R: Real>(x: R) -> R {
    let negative = x < R::ZERO;
    let decay = if negative { x } else { -x }.exp_of_negative();
    (if negative { x * decay } else { x }) * (R::of(1.0) + decay).reciprocal()
}

/// The derivative of SiLU: `σ(x) + x σ(x) σ(-x)`.
pub fn silu_derivative<R: Real>(x: R) -> R {
    let negative = x < R::ZERO;
    let decay = if negative { x } else { -x }.exp_of_negative();
    let larger = (R::of(1.0) + decay).reciprocal();
    let smaller = decay * larger;
    (x * smaller).fma(larger, if negative { smaller } else { larger })
}

/// For `a ≥ 0`, `Φ(-a) = exp(-a² / 2) t P(2t - 1)` with `t = 1 / (1 + a / 4)`, where `P` is smooth on [-1, 1]. Unlike
/// `1 + erf`, this keeps its relative accuracy far into the negative tail.
fn gelu<R: Real>(x: R) -> R {
    /// The Chebyshev interpolant of `P` on 10 nodes, within 1.1e-8.
    #[rustfmt::skip]
    const SINGLE: [f64; 10] = [
        4.065408e-5, 3.2335032e-5, -3.93938e-4, -8.690491e-4, 1.8803139e-3, 1.5098829e-2, 4.6631046e-2, 9.678439e-2,
        0.15197414, 0.18882129,
    ];
    /// The Chebyshev interpolant of `P` on 24 nodes, within 1.3e-17.
    #[rustfmt::skip]
    const DOUBLE: [f64; 24] = [
        3.7341198774887576e-11, -4.214620484319719e-10, 1.0443709631083569e-10, 4.012985628570631e-9,
        -4.3547812948647285e-9, -1.9686736076177096e-8, 3.979109847948726e-8, 6.617114031617589e-8,
        -2.560592247141351e-7, -1.5622854202251649e-7, 1.480322355528757e-6, 1.7864506480482754e-7,
        -8.78624703290086e-6, -4.769171283300536e-7, 5.777374668713712e-5, 3.333605188788428e-5,
        -4.077046156947422e-4, -8.699230891126944e-4, 1.8850472417491558e-3, 1.509914372258702e-2,
        4.663046448991294e-2, 9.678435018555673e-2, 0.15197416049297302, 0.18882128260393785,
    ];

    let negative = x < R::ZERO;
    let t = if negative { -x } else { x }.fma(R::of(0.25), R::of(1.0)).reciprocal();
    let u = t.fma(R::of(2.0), R::of(-1.0));
    let p = if size_of::<R>() == 4 { u.polynomial(SINGLE) } else { u.polynomial(DOUBLE) };
    let tail = (x * x * R::of(-0.5)).exp_of_negative() * t * p;
    x * if negative { tail } else { R::of(1.0) - tail }
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;

    fn exact_silu(x: f64) -> f64 {
        x / (1.0 + libm::exp(-x))
    }

    fn exact_gelu(x: f64) -> f64 {
        0.5 * x * libm::erfc(-x * core::f64::consts::FRAC_1_SQRT_2)
    }

    #[test]
    fn relative_errors_stay_small_into_the_negative_tail() {
        for step in -12_000..=12_000 {
            let single = step as f32 / 1000.0;
            let x = f64::from(single);
            // Rounding the exponential's argument costs that many units in the last place.
            let units = 8.0 + 2.0 * x * x;
            for (exact, in_f32, in_f64) in
                [(exact_silu(x), silu(single), silu(x)), (exact_gelu(x), gelu(single), gelu(x))]
            {
                assert!((f64::from(in_f32) - exact).abs() <= units * 6e-8 * exact.abs(), "f32 at {x}");
                assert!((in_f64 - exact).abs() <= units * 1.2e-16 * exact.abs(), "f64 at {x}");
            }
        }
    }

    #[test]
    fn a_rolled_loop_leaves_each_value_in_its_place() {
        let values: [f32; 14] = core::array::from_fn(|i| i as f32);
        let maps = [map::<_, _, 1>, map::<_, _, 4>, map::<_, _, 8>, map::<_, _, 14>];
        assert_eq!(maps.map(|map| map(values, silu::<f32>)), [values.map(silu::<f32>); 4]);
    }

    #[test]
    fn extremes_saturate_and_nan_passes() {
        for function in [relu, silu, gelu] as [fn(f32) -> f32; 3] {
            assert_eq!([f32::MIN, f32::MAX, f32::INFINITY].map(function), [0.0, f32::MAX, f32::INFINITY]);
            assert!(function(f32::NAN).is_nan());
        }
        for function in [relu, silu, gelu] as [fn(f64) -> f64; 3] {
            assert_eq!([f64::MIN, f64::MAX, f64::INFINITY].map(function), [0.0, f64::MAX, f64::INFINITY]);
            assert!(function(f64::NAN).is_nan());
        }
    }
}
