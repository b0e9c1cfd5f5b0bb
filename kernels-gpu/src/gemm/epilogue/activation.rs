//! The activation functions of the epilogue, which all pass a NaN on, and their derivatives.

use super::batches::in_batches;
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
    /// `x` if that is positive, and otherwise `slope · x`. The slope is 0.01 unless it is set.
    LeakyRelu,
    /// `x` if that is positive, and otherwise `slope · (exp(x) - 1)`. The slope, often called α, is 1 unless it is set.
    Elu,
    /// `min(max(x, 0), 6)`.
    Relu6,
    /// `x · relu6(x + 3) / 6`.
    Hardswish,
    /// `x (1 + tanh(√(2 / π) (x + 0.044715 x³))) / 2`, which approximates [`Gelu`](Self::Gelu).
    GeluTanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `tanh(x)`.
    Tanh,
}

/// The slope just below zero that an activation has unless it is set, if it can be. The values are PyTorch's.
pub fn default_slope(activation: Activation) -> Option<f64> {
    match activation {
        Activation::LeakyRelu => Some(0.01),
        Activation::Elu => Some(1.0),
        _ => None,
    }
}

/// Whether an activation's output tells its derivative, so that a backward pass does not need its input.
pub fn follows_from_output(activation: Activation, slope: Option<f64>) -> bool {
    match activation {
        Activation::Silu | Activation::Gelu | Activation::GeluTanh | Activation::Hardswish => false,
        Activation::LeakyRelu | Activation::Elu => slope.is_none_or(|slope| slope >= 0.0),
        Activation::Identity | Activation::Relu | Activation::Relu6 | Activation::Sigmoid | Activation::Tanh => true,
    }
}

/// An [`Activation`] with its slope, in a kernel's parameters. All zeros are the identity.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Function {
    /// A bit for the activation, or none for the identity. Comparing numbers would compile to jump tables, which are slower.
    bit: u64,
    /// For a [user's function](crate::tile::custom), which has no slope, it holds the address of the parameters.
    slope: Scalar,
}

impl Function {
    /// For a kernel over elements of `dtype`. Without a `slope`, the activation has its [default](default_slope).
    pub fn new(activation: Activation, slope: Option<f64>, dtype: DType) -> Self {
        let slope = slope.or(default_slope(activation)).unwrap_or(0.0);
        Self { bit: bit_of(activation).into(), slope: Scalar::new(slope, dtype) }
    }

    /// Stands for a [user's function](crate::tile::custom) with this `table` of parameters, unless it is the identity.
    #[must_use]
    pub fn with_parameters(self, table: Global<f32>) -> Self {
        Self { slope: bytemuck::cast(table), ..self }
    }

    /// What [`Self::with_parameters`] was given.
    pub fn parameters(&self) -> Global<f32> {
        bytemuck::cast(self.slope)
    }

    /// Whether it is this `activation`.
    pub fn is(&self, activation: Activation) -> bool {
        if activation == Activation::Identity {
            self.bit as u32 == 0
        } else {
            self.bit as u32 & bit_of(activation) != 0
        }
    }

    /// Whether it takes so few instructions that kernels unroll it over a whole tile.
    pub fn is_short(&self) -> bool {
        self.bit as u32 & !bit_of(Activation::Relu) == 0
    }

    /// Whether it is ReLU, leaky ReLU or ReLU6, whose derivatives take few instructions.
    pub fn is_piecewise_linear(&self) -> bool {
        self.is(Activation::Relu) || self.is(Activation::LeakyRelu) || self.is(Activation::Relu6)
    }

    /// The function of each value. A new activation is a variant, and an arm here and in [`Self::backward`].
    ///
    /// The long ones share two rolled loops, as a loop's own code is as large as most of theirs.
    pub fn apply<R: Real, const N: usize>(&self, values: [R; N]) -> [R; N] {
        use Activation::*;
        let slope = R::from_scalar(self.slope);
        if self.is_short() {
            self.with_short(values, |values| values)
        } else if self.is(Silu) || self.is(LeakyRelu) || self.is(Relu6) || self.is(Hardswish) {
            in_batches::<R, N, 8>(values, opaque(1), |_, batch| match () {
                () if self.is(Silu) => map(batch, silu),
                () if self.is(Hardswish) => map(batch, hardswish),
                () if self.is(Relu6) => map(batch, relu6),
                () => map(batch, |x| leaky_relu(x, slope)),
            })
        } else {
            in_batches::<R, N, 4>(values, opaque(1), |_, batch| match () {
                () if self.is(Gelu) => map(batch, gelu),
                () if self.is(Elu) || self.is(Tanh) => map(batch, |x| tanh_or_elu(self.is(Tanh), x, slope)),
                () => map(batch, |x| if self.is(Sigmoid) { sigmoid(x) } else { gelu_tanh(x) }),
            })
        }
    }

    /// Hands the values after a [short](Self::is_short) activation to `then`. Any other leaves them as they are.
    ///
    /// Each activation has its own copy of `then`. If that rounds the values, ptxas makes ReLU a part of the conversion.
    pub fn with_short<R: Real, const N: usize, U>(&self, mut values: [R; N], then: impl FnOnce([R; N]) -> U) -> U {
        if self.is(Activation::Relu) {
            map(&mut values, relu);
            then(values)
        } else {
            then(values)
        }
    }

    /// The gradients of the function's `inputs`, given those of its outputs. Where the derivative is zero, so is the
    /// gradient, even if the output's is not finite. At a kink, the derivative is the one that PyTorch takes.
    ///
    /// The code is unrolled, so `N` should be small.
    pub fn backward<R: Real, const N: usize>(&self, inputs: [R; N], gradients: [R; N]) -> [R; N] {
        use Activation::*;
        let (slope, one, mut derivatives) = (R::from_scalar(self.slope), R::of(1.0), inputs);
        let batch = &mut derivatives;
        match () {
            () if self.is(Identity) => return gradients,
            () if self.is(Relu) || self.is(LeakyRelu) || self.is(Relu6) => self.differentiate_lines(batch),
            () if self.is(Silu) => map(batch, silu_derivative),
            () if self.is(Hardswish) => map(batch, hardswish_derivative),
            () if self.is(Gelu) => map(batch, gelu_derivative),
            () if self.is(GeluTanh) => map(batch, gelu_tanh_derivative),
            () if self.is(Elu) => {
                map(batch, |x| if x > R::ZERO { one } else { slope * minus_abs(x).exp_of_negative() })
            }
            () if self.is(Sigmoid) => map(batch, sigmoid_derivative),
            () => map(batch, |x| R::of(4.0) * sigmoid_derivative(x + x)),
        }
        chain(derivatives, gradients)
    }

    /// As [`Self::backward`], given the function's `outputs`, from which [its derivative must follow](follows_from_output).
    pub fn backward_from_outputs<R: Real, const N: usize>(&self, outputs: [R; N], gradients: [R; N]) -> [R; N] {
        use Activation::*;
        let (slope, one, mut derivatives) = (R::from_scalar(self.slope), R::of(1.0), outputs);
        let batch = &mut derivatives;
        match () {
            () if self.is(Identity) => return gradients,
            () if self.is(Sigmoid) => map(batch, |y| y * (one - y)),
            () if self.is(Tanh) => map(batch, |y| (-y).fma(y, one)),
            () if self.is(Elu) => map(batch, |y| if y > R::ZERO { one } else { y + slope }),
            () => self.differentiate_lines(batch),
        }
        chain(derivatives, gradients)
    }

    /// As [`Self::backward`] or [`Self::backward_from_outputs`], for a function that [is piecewise linear](Self::is_piecewise_linear).
    ///
    /// It selects gradients and forms no derivative, which takes a third of the instructions.
    pub fn backward_of_lines<R: Real, const N: usize>(&self, saved: [R; N], mut gradients: [R; N]) -> [R; N] {
        let slope = R::from_scalar(self.slope);
        if self.is(Activation::LeakyRelu) && slope != R::ZERO {
            for i in 0..N {
                gradients[i] = if saved[i] <= R::ZERO { slope * gradients[i] } else { gradients[i] };
            }
        } else {
            // No value reaches a NaN.
            let cap = R::of(if self.is(Activation::Relu6) { 6.0 } else { f64::NAN });
            for i in 0..N {
                gradients[i] = if (saved[i] <= R::ZERO) | (saved[i] >= cap) { R::ZERO } else { gradients[i] };
            }
        }
        gradients
    }

    /// Replaces inputs or outputs of ReLU, leaky ReLU or ReLU6 by the derivative there.
    fn differentiate_lines<R: Real>(&self, values: &mut [R]) {
        let below = if self.is(Activation::LeakyRelu) { R::from_scalar(self.slope) } else { R::ZERO };
        let is_capped = self.is(Activation::Relu6);
        map(values, |x| if (x <= R::ZERO) | (is_capped & (x >= R::of(6.0))) { below } else { R::of(1.0) });
    }
}

fn bit_of(activation: Activation) -> u32 {
    1 << activation as u32 >> 1
}

/// The chain rule.
fn chain<R: Real, const N: usize>(derivatives: [R; N], mut gradients: [R; N]) -> [R; N] {
    for i in 0..N {
        gradients[i] = if derivatives[i] == R::ZERO { R::ZERO } else { derivatives[i] * gradients[i] };
    }
    gradients
}

/// SiLU of each value, for a kernel that has no other activation.
pub fn silus<R: Real, const N: usize>(values: [R; N]) -> [R; N] {
    in_batches::<R, N, 8>(values, opaque(1), |_, batch| map(batch, silu))
}

fn map<R: Real>(values: &mut [R], function: impl Fn(R) -> R) {
    for i in 0..values.len() {
        values[i] = function(values[i]);
    }
}

fn minus_abs<R: Real>(x: R) -> R {
    if x < R::ZERO { x } else { -x }
}

/// With `<=`, which turns -0 into 0, this is one `max.NaN` to ptxas.
fn relu<R: Real>(x: R) -> R {
    if x <= R::ZERO { R::ZERO } else { x }
}

fn relu6<R: Real>(x: R) -> R {
    if x >= R::of(6.0) { R::of(6.0) } else { relu(x) }
}

fn leaky_relu<R: Real>(x: R, slope: R) -> R {
    if x < R::ZERO { x * slope } else { x }
}

fn hardswish<R: Real>(x: R) -> R {
    x * if x >= R::of(3.0) { R::of(1.0) } else { relu(x + R::of(3.0)) * R::of(1.0 / 6.0) }
}

fn hardswish_derivative<R: Real>(x: R) -> R {
    let between = x.fma(R::of(1.0 / 3.0), R::of(0.5));
    if x <= R::of(-3.0) {
        R::ZERO
    } else if x >= R::of(3.0) {
        R::of(1.0)
    } else {
        between
    }
}

/// `σ(|x|)` and `σ(-|x|)`, each with a small relative error.
fn sigmoids<R: Real>(x: R) -> [R; 2] {
    let decay = minus_abs(x).exp_of_negative();
    let larger = (R::of(1.0) + decay).reciprocal();
    [larger, decay * larger]
}

fn sigmoid<R: Real>(x: R) -> R {
    let [larger, smaller] = sigmoids(x);
    if x < R::ZERO { smaller } else { larger }
}

fn sigmoid_derivative<R: Real>(x: R) -> R {
    let [larger, smaller] = sigmoids(x);
    larger * smaller
}

fn silu<R: Real>(x: R) -> R {
    let decay = minus_abs(x).exp_of_negative();
    (if x < R::ZERO { x * decay } else { x }) * (R::of(1.0) + decay).reciprocal()
}

/// The derivative of SiLU: `σ(x) + x σ(x) σ(-x)`.
pub fn silu_derivative<R: Real>(x: R) -> R {
    let [larger, smaller] = sigmoids(x);
    (x * smaller).fma(larger, if x < R::ZERO { smaller } else { larger })
}

/// GELU's tanh form is `x σ(x (LINEAR + CUBIC x²))`, where `LINEAR` is 2 √(2 / π).
const LINEAR: f64 = core::f64::consts::FRAC_2_SQRT_PI * core::f64::consts::SQRT_2;
const CUBIC: f64 = 0.044_715 * LINEAR;

fn gelu_tanh<R: Real>(x: R) -> R {
    x * sigmoid(x * (x * x).fma(R::of(CUBIC), R::of(LINEAR)))
}

fn gelu_tanh_derivative<R: Real>(x: R) -> R {
    let [larger, smaller] = sigmoids(x * (x * x).fma(R::of(CUBIC), R::of(LINEAR)));
    // The tail comes first, so that it is zero before any power of `x` overflows.
    let tail = smaller * larger * x;
    (tail * x).fma(x * R::of(3.0 * CUBIC), tail.fma(R::of(LINEAR), if x < R::ZERO { smaller } else { larger }))
}

/// Both need `exp(a) - 1` for `a ≤ 0`, which is most of their code.
fn tanh_or_elu<R: Real>(is_tanh: bool, x: R, slope: R) -> R {
    let below = exp_minus_one(minus_abs(x) * R::of(if is_tanh { 2.0 } else { 1.0 }));
    // The function at -|x|.
    let below = below * if is_tanh { (below + R::of(2.0)).reciprocal() } else { slope };
    let above = if is_tanh { R::ZERO - below } else { x };
    if x < R::ZERO { below } else { above }
}

/// `exp(x) - 1` for `x ≤ 0`. Near zero, where the subtraction would cancel, it sums the Taylor series.
fn exp_minus_one<R: Real>(x: R) -> R {
    /// The series of `(exp(x) - 1) / x`, from the highest power down.
    const fn taylor<const N: usize>() -> [f64; N] {
        let (mut terms, mut power) = ([1.0; N], 1);
        while power < N {
            terms[N - 1 - power] = terms[N - power] / (power + 1) as f64;
            power += 1;
        }
        terms
    }
    let series = if size_of::<R>() == 4 {
        x.polynomial(const { taylor::<6>() })
    } else {
        x.polynomial(const { taylor::<12>() })
    };
    let far = x.exp_of_negative() - R::of(1.0);
    if x > R::of(-0.25) { x * series } else { far }
}

fn gelu<R: Real>(x: R) -> R {
    x * normal_distribution(x)
}

fn gelu_derivative<R: Real>(x: R) -> R {
    /// 1 / √(2π).
    const PEAK: f64 = LINEAR / 4.0;
    (x * R::of(PEAK)).fma((x * x * R::of(-0.5)).exp_of_negative(), normal_distribution(x))
}

/// For `a ≥ 0`, `Φ(-a) = exp(-a² / 2) t P(2t - 1)` with `t = 1 / (1 + a / 4)`, where `P` is smooth on [-1, 1]. Unlike
/// `1 + erf`, this keeps its relative accuracy far into the negative tail.
fn normal_distribution<R: Real>(x: R) -> R {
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
    if negative { tail } else { R::of(1.0) - tail }
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;

    const ALL: [Activation; 11] = {
        use Activation::*;
        [Identity, Relu, Silu, Gelu, LeakyRelu, Elu, Relu6, Hardswish, GeluTanh, Sigmoid, Tanh]
    };
    const SLOPE: f64 = 0.375;

    fn exact(activation: Activation, x: f64) -> f64 {
        let sigmoid = |x: f64| 1.0 / (1.0 + libm::exp(-x));
        match activation {
            Activation::Identity => x,
            Activation::Relu => x.max(0.0),
            Activation::Silu => x * sigmoid(x),
            Activation::Gelu => 0.5 * x * libm::erfc(-x * core::f64::consts::FRAC_1_SQRT_2),
            Activation::LeakyRelu => x.max(SLOPE * x),
            Activation::Elu => x.max(0.0) + SLOPE * libm::expm1(x.min(0.0)),
            Activation::Relu6 => x.clamp(0.0, 6.0),
            Activation::Hardswish => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
            Activation::GeluTanh => x * sigmoid(libm::sqrt(8.0 / core::f64::consts::PI) * (x + 0.044715 * x * x * x)),
            Activation::Sigmoid => sigmoid(x),
            Activation::Tanh => libm::tanh(x),
        }
    }

    /// The function for f32, and that for f64.
    fn functions(activation: Activation) -> [Function; 2] {
        [DType::F32, DType::F64].map(|dtype| Function::new(activation, Some(SLOPE), dtype))
    }

    #[test]
    fn relative_errors_stay_small_near_zero_and_into_the_negative_tail() {
        for activation in ALL {
            let [single, double] = functions(activation);
            for input in (-12_000..=12_000).map(|step| step as f32 / 1000.0).chain([-1e-20, 1e-20]) {
                let x = f64::from(input);
                // Rounding the exponential's argument costs that many units in the last place.
                let units = 12.0 + x * x * if activation == Activation::GeluTanh { 2.0 + x.abs() / 4.0 } else { 2.0 };
                let (exact, [in_f32], [in_f64]) = (exact(activation, x), single.apply([input]), double.apply([x]));
                let allowed = units * exact.abs();
                assert!((f64::from(in_f32) - exact).abs() <= allowed * 6e-8 + 1e-36, "{activation:?} in f32 at {x}");
                assert!((in_f64 - exact).abs() <= allowed * 1.2e-16, "{activation:?} in f64 at {x}");
            }
        }
    }

    #[test]
    fn derivatives_match_central_differences() {
        const STEP: f64 = 1e-5;
        for activation in ALL {
            let [single, double] = functions(activation);
            // None of these is a kink.
            for input in (-1000..1000).map(|step| (step as f32 + 0.5) / 100.0) {
                let x = f64::from(input);
                let gradient = (exact(activation, x + STEP) - exact(activation, x - STEP)) / STEP;
                let ([in_f32], [in_f64]) = (single.backward([input], [2.0]), double.backward([x], [2.0]));
                assert!((f64::from(in_f32) - gradient).abs() <= 2e-6, "{activation:?} in f32 at {x}");
                assert!((in_f64 - gradient).abs() <= 1e-8, "{activation:?} in f64 at {x}");
                if follows_from_output(activation, Some(SLOPE)) {
                    let [from_output] = double.backward_from_outputs([exact(activation, x)], [2.0]);
                    assert!((from_output - gradient).abs() <= 1e-8, "{activation:?} from its output at {x}");
                }
            }
        }
    }

    #[test]
    fn a_rolled_loop_leaves_each_value_in_its_place() {
        let values: [f32; 24] = core::array::from_fn(|i| i as f32 - 12.0);
        for [function, _] in ALL.map(functions) {
            assert_eq!(function.apply(values), values.map(|x| function.apply([x])[0]));
        }
    }

    #[test]
    fn extremes_saturate_and_nan_passes() {
        for activation in ALL {
            let [single, double] = functions(activation);
            let inputs = [f32::MIN, f32::MAX, f32::INFINITY];
            assert_eq!(single.apply(inputs), inputs.map(|x| exact(activation, x.into()) as f32), "{activation:?}");
            let inputs = [f64::MIN, f64::MAX / 8.0, f64::INFINITY];
            assert_eq!(double.apply(inputs), inputs.map(|x| exact(activation, x)), "{activation:?}");
            assert!(single.apply([f32::NAN])[0].is_nan() && double.apply([f64::NAN])[0].is_nan());
            assert!(single.backward([f32::MIN, f32::MAX], [1.0; 2]).iter().all(|it| it.is_finite()), "{activation:?}");
        }
    }
}
