//! A forward pass of 8-bit operands with its right answers, against which any number of candidates are checked.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::reference::{Convolution, Expected, FP8_NORM_TOLERANCE};
use warpweft::{
    Activation, Conv, ConvCandidate, ConvEpilogue, DType, Device, Element, F8E4M3, F8E5M2, Operand, Pass, Stream, bf16,
    f16,
};

use crate::conv::case::{ACTIVATIONS, Residual};
use crate::tensor::{Fill, Placed, poison};

/// A problem, and which of its candidates to check.
pub struct Trial<'a> {
    pub conv: Conv,
    pub alignment: usize,
    pub device: &'a Device,
    /// Those of this family's kernels are tried: the best, and one at random. The empty name stands for all.
    pub family: &'a str,
    /// The descriptions of the candidates that have been checked. Candidates with a new kernel go first.
    pub checked: &'a mut BTreeSet<String>,
}

type Run = fn(Trial, &mut Rng);

/// Each pair of operand types, and each type of result.
pub const INTEGERS: [Run; 8] = [
    run::<i8, i8, i8>,
    run::<u8, i8, u8>,
    run::<u8, u8, i8>,
    run::<i8, u8, u8>,
    run::<u8, i8, i32>,
    run::<i8, i8, bf16>,
    run::<u8, u8, f16>,
    run::<i8, u8, f32>,
];
pub const FP8: [Run; 6] = [
    run::<F8E4M3, F8E4M3, F8E4M3>,
    run::<F8E5M2, F8E4M3, F8E5M2>,
    run::<F8E4M3, F8E5M2, F8E4M3>,
    run::<F8E5M2, F8E5M2, bf16>,
    run::<F8E4M3, F8E4M3, f16>,
    run::<F8E4M3, F8E4M3, f32>,
];

fn run<T: Element, W: Element, V: Element>(
    Trial { conv, alignment, device, family, checked }: Trial,
    random: &mut Rng,
) {
    let case = Case::<T, W, V>::random(conv, alignment, random);
    let ranking = case.conv.rank(Pass::Forward, T::DTYPE, V::DTYPE, device).unwrap();
    let candidates = Vec::from_iter(ranking.candidates().iter().filter(|it| it.to_string().starts_with(family)));
    assert!(!candidates.is_empty(), "{:#?}\n{:?}", ranking.refusals(), case.conv);
    let is_new = |it: &&ConvCandidate| !checked.iter().any(|old| kernel(old) == kernel(&it.to_string()));
    let other = candidates.iter().copied().skip(1).find(is_new).or(random.choice(candidates.iter().copied()));
    for candidate in [candidates[0], other.unwrap()] {
        case.check(candidate);
        checked.insert(candidate.to_string());
    }
}

/// The kernel that a candidate's description starts with.
pub fn kernel(description: &str) -> &str {
    description.split([':', ',', ' ']).next().unwrap()
}

fn is_integer<T: Element>() -> bool {
    T::Sum::DTYPE == DType::I32
}

/// Any value of an 8-bit integer, and otherwise one of the `fill`.
fn values<T: Element>(len: usize, fill: Fill, random: &mut Rng) -> Vec<T> {
    match T::DTYPE {
        DType::I8 => (0..len).map(|_| T::from_f64(random.i8(..).into())).collect(),
        DType::U8 => (0..len).map(|_| T::from_f64(random.u8(..).into())).collect(),
        _ => fill.values(len, random),
    }
}

/// Half of the time, 0.
fn zero_point<T: Element>(random: &mut Rng) -> i32 {
    let has_one = is_integer::<T>() && size_of::<T>() == 1 && random.bool();
    if has_one { values::<T>(1, Fill::Noise, random)[0].to_f64() as i32 } else { 0 }
}

/// The terms of an epilogue. Empty vectors stand for none.
#[derive(Debug, Default)]
struct Terms {
    alpha: f32,
    scale: Vec<f32>,
    bias: Vec<f32>,
    integer_bias: Vec<i32>,
    residual: Residual,
    beta: f32,
    is_residual_last: bool,
    activation: Activation,
    output_scale: f64,
    output_zero_point: i32,
    has_amax: bool,
}

impl Terms {
    /// Terms under which sums of about this `size` fill the range of a `V`, and a few pass it.
    fn random<T: Element, V: Element>(channels: usize, size: f64, random: &mut Rng) -> Self {
        let [has_bias, is_bias_integer, has_scale, has_amax] = [3, 2, 4, 2].map(|odds| random.u8(..odds) > 0);
        let mut terms = Self { alpha: 1.0, output_scale: 1.0, ..Self::default() };
        if has_bias && is_integer::<T>() && (is_bias_integer || V::DTYPE == DType::I32) {
            terms.integer_bias = (0..channels).map(|_| random.i32(-size as i32..=size as i32)).collect();
        } else if has_bias {
            terms.bias = Fill::Noise.values(channels, random);
        }
        if V::DTYPE == DType::I32 {
            return terms;
        }
        let output_scale = match V::DTYPE {
            DType::I8 | DType::U8 => 0.017,
            DType::E4m3 => 0.005,
            DType::E5m2 => 4e-5,
            _ => random.choice([1.0, 0.3]).unwrap(),
        };
        let residual = random.choice([Residual::None, Residual::None, Residual::Separate, Residual::InPlace]).unwrap();
        let common = [Activation::Identity, Activation::Relu, Activation::Relu6, random.choice(ACTIVATIONS).unwrap()];
        Self {
            alpha: size.recip() as f32,
            scale: (0..if has_scale { channels } else { 0 }).map(|_| random.f32() + 0.5).collect(),
            residual,
            beta: if residual == Residual::None { 0.0 } else { 0.7 * output_scale as f32 },
            is_residual_last: random.u8(..4) == 0,
            activation: random.choice(common).unwrap(),
            output_scale,
            output_zero_point: zero_point::<V>(random),
            has_amax,
            ..terms
        }
    }

    /// The result before the output's scale, from an exact sum, in the documented steps of f32. There is none if the
    /// activation is approximate.
    fn stepwise(&self, sum: f64, channel: usize, residual: f64) -> Option<f32> {
        let sum = (sum + f64::from(*self.integer_bias.get(channel).unwrap_or(&0))) as f32;
        let value =
            sum.mul_add(self.alpha * self.scale.get(channel).unwrap_or(&1.0), *self.bias.get(channel).unwrap_or(&0.0));
        let add_residual = |value, is_last| {
            if is_last == self.is_residual_last { self.beta.mul_add(residual as f32, value) } else { value }
        };
        let value = add_residual(value, false);
        let activated = match self.activation {
            Activation::Identity => value,
            Activation::Relu => value.max(0.0),
            Activation::Relu6 => value.clamp(0.0, 6.0),
            _ => return None,
        };
        Some(add_residual(activated, true))
    }

    /// The same by the reference.
    fn expected(&self, sum: Expected, channel: usize, residual: f64) -> Expected {
        let term = |terms: &[f32], none| terms.get(channel).map_or(none, |&term| f64::from(term));
        let residual = f64::from(self.beta) * residual;
        let [before, after] = if self.is_residual_last { [0.0, residual] } else { [residual, 0.0] };
        let sum = sum.plus(self.integer_bias.get(channel).map_or(0.0, |&bias| bias.into()));
        let scaled = sum.scaled(f64::from(self.alpha) * term(&self.scale, 1.0));
        scaled.plus(term(&self.bias, 0.0)).plus(before).activated(self.activation).plus(after)
    }
}

struct Case<T, W, V> {
    conv: Conv,
    alignment: usize,
    input: Vec<T>,
    filter: Vec<W>,
    filter_zero_points: Vec<W>,
    residual: Vec<V>,
    terms: Terms,
    sums: Vec<Expected>,
    has_exact_sums: bool,
}

impl<T: Element, W: Element, V: Element> Case<T, W, V> {
    fn random(conv: Conv, alignment: usize, random: &mut Rng) -> Self {
        let fill = if random.bool() { Fill::Noise } else { Fill::Integers };
        let len = |operand| conv.shape_of(operand).unwrap().iter().product();
        let (input, filter) = (values(len(Operand::Input), fill, random), values(len(Operand::Filter), fill, random));
        let (residual, channels) =
            (values(len(Operand::Output), fill, random), conv.shape_of(Operand::Output).unwrap()[1]);

        let conv = Pass::Forward.operands().into_iter().fold(conv, |conv, operand| conv.alignment(operand, alignment));
        let conv = conv.filter_dtype(W::DTYPE).zero_point(Operand::Input, zero_point::<T>(random));
        let (conv, filter_zero_points) = match random.u8(..4) {
            0 if is_integer::<W>() => (conv.filter_zero_points(), values(channels, fill, random)),
            _ => (conv.zero_point(Operand::Filter, zero_point::<W>(random)), Vec::new()),
        };
        let reference = Convolution::quantized(&conv, &input, &filter, &filter_zero_points).unwrap();
        let sums = Vec::from_iter((0..reference.len()).map(|index| reference.at(index)));
        let size = (sums.iter().map(|sum| sum.value().powi(2)).sum::<f64>() / sums.len() as f64).sqrt().max(1.0);
        let terms = Terms::random::<T, V>(channels, size, random);
        let conv = conv.zero_point(Operand::Output, terms.output_zero_point);
        let has_exact_sums = is_integer::<T>() || fill == Fill::Integers;
        Self { conv, alignment, input, filter, filter_zero_points, residual, terms, sums, has_exact_sums }
    }

    fn place<E: Element>(&self, stream: &Stream, operand: Operand, values: &[E]) -> Placed<E> {
        let (shape, strides) = (self.conv.shape_of(operand).unwrap(), self.conv.strides_of(operand).unwrap());
        Placed::new(stream, values, &shape, &strides, self.alignment)
    }

    /// The outputs, and their largest magnitude.
    fn run(&self, candidate: &ConvCandidate) -> warpweft::Result<(Vec<f64>, f32)> {
        let (plan, terms) = (candidate.plan()?.typed_mixed::<T, V>()?, &self.terms);
        let stream = &plan.device().stream()?;
        let (input, filter) =
            (self.place(stream, Operand::Input, &self.input), self.place(stream, Operand::Filter, &self.filter));
        let unwritten = vec![poison(); self.residual.len()];
        let mut output = self.place(
            stream,
            Operand::Output,
            if terms.residual == Residual::InPlace { &self.residual } else { &unwritten },
        );
        let residual = self.place(stream, Operand::Output, &self.residual);
        let (scale, bias, mut amax) = (stream.upload(&terms.scale)?, stream.upload(&terms.bias)?, stream.zeros(1)?);
        let (integer_bias, zero_points) =
            (stream.upload(&terms.integer_bias)?, stream.upload(&self.filter_zero_points)?);

        let mut epilogue =
            ConvEpilogue::new().alpha(terms.alpha.into()).activation(terms.activation).output_scale(terms.output_scale);
        epilogue = if scale.is_empty() { epilogue } else { epilogue.scale_f32(&scale) };
        epilogue = if bias.is_empty() { epilogue } else { epilogue.bias_f32(&bias) };
        epilogue = if integer_bias.is_empty() { epilogue } else { epilogue.bias_i32(&integer_bias) };
        epilogue = if zero_points.is_empty() { epilogue } else { epilogue.filter_zero_points(&zero_points) };
        epilogue = if terms.is_residual_last { epilogue.residual_last() } else { epilogue };
        epilogue = match terms.residual {
            Residual::Separate => epilogue.residual(terms.beta.into(), residual.view()),
            Residual::InPlace | Residual::None => epilogue.accumulate(terms.beta.into()),
        };
        let largest = terms.has_amax.then(|| (&mut amax).into());
        plan.run_quantized(stream, input.view(), filter.view(), output.view_mut(), largest, epilogue)?;
        Ok((output.values(stream), stream.download(&amax)?[0]))
    }

    /// Holds every output to the reference and, where the sums are exact, to the bit.
    fn check(&self, candidate: &ConvCandidate) {
        let (terms, shape) = (&self.terms, self.conv.shape_of(Operand::Output).unwrap());
        let context = format!("{candidate} from {} to {} on {:?}, {terms:?}", T::DTYPE, V::DTYPE, self.conv);
        let (results, amax) = self.run(candidate).unwrap_or_else(|error| panic!("{error}\n{context}"));
        let (pixels, zero_point) = (shape[2..].iter().product::<usize>(), f64::from(terms.output_zero_point));
        let (mut error, mut norm, mut amax_range) = (0.0, 0.0, [0f64; 2]);
        for (index, (&result, &sum)) in results.iter().zip(&self.sums).enumerate() {
            let (channel, residual) = (index / pixels % shape[1], self.residual[index].to_f64() - zero_point);
            let real = terms.expected(sum.stored_as(DType::F32), channel, residual);
            amax_range = [
                amax_range[0].max(real.value().abs() - real.bound()),
                amax_range[1].max(real.value().abs() + real.bound()),
            ];
            (error, norm) = (error + (result * terms.output_scale - real.value()).powi(2), norm + real.value().powi(2));

            let expected = terms
                .expected(sum.stored_as(V::DTYPE), channel, residual)
                .scaled(terms.output_scale.recip())
                .plus(zero_point);
            assert!(expected.admits(result), "output {index} is {result}, not {}\n{context}", expected.value());
            if let Some(value) = terms.stepwise(sum.value(), channel, residual).filter(|_| self.has_exact_sums) {
                let scaled = f64::from(value * terms.output_scale.recip() as f32);
                let exact = match V::DTYPE {
                    DType::I32 => expected.value(),
                    DType::I8 | DType::U8 => scaled.round_ties_even() + zero_point,
                    _ => scaled,
                };
                assert_eq!(result, V::from_f64(exact).to_f64(), "output {index}\n{context}");
            }
        }
        let is_in_range = (amax_range[0]..=amax_range[1]).contains(&amax.into());
        assert!(!terms.has_amax || is_in_range, "the largest magnitude is {amax}, outside {amax_range:?}\n{context}");
        let is_close = V::DTYPE != DType::F32 || results.len() < 200 || error <= norm * FP8_NORM_TOLERANCE.powi(2);
        assert!(is_close, "the error's norm is {:e}\n{context}", (error / norm).sqrt());
    }
}
