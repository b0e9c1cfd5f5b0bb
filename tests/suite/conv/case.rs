//! One pass of a convolution with its operands and right answers, against which any number of candidates are checked.

use std::cell::OnceCell;

use warpweft::reference::{Convolution, Expected, TF32_NORM_TOLERANCE, norm_tolerance};
use warpweft::{
    Activation, Algorithm, Conv, ConvCandidate, ConvEpilogue, Device, Element, EpilogueKind, Operand, Pass, Precision,
    Ranking, Stream,
};

use crate::tensor::{Fill, Placed};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Residual {
    #[default]
    None,
    Separate,
    InPlace,
}

pub const ACTIVATIONS: [Activation; 11] = {
    use Activation::*;
    [Identity, Relu, Silu, Gelu, LeakyRelu, Elu, Relu6, Hardswish, GeluTanh, Sigmoid, Tanh]
};

/// A slope other than the default, if the activation takes one.
pub fn slope_for(activation: Activation) -> Option<f64> {
    matches!(activation, Activation::LeakyRelu | Activation::Elu).then_some(0.25)
}

/// What is fused into the output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fusion {
    pub alpha: f64,
    pub beta: f64,
    pub residual: Residual,
    pub bias: bool,
    pub activation: Activation,
    pub extras: Extras,
}

/// The parts of an epilogue that a filter's gradient cannot have, besides the bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extras {
    pub scale: bool,
    /// Whether the scale is f32, and whether the bias is, unless the result is f64.
    pub in_f32: [bool; 2],
    pub bias_per_image: bool,
    pub residual_last: bool,
    pub pre_activation: bool,
}

impl Extras {
    pub const NONE: Self =
        Self { scale: false, in_f32: [false; 2], bias_per_image: false, residual_last: false, pre_activation: false };
    pub const ALL: Self =
        Self { scale: true, in_f32: [true, false], bias_per_image: true, residual_last: true, pre_activation: true };
}

impl Fusion {
    pub const NONE: Self = Self {
        alpha: 1.0,
        beta: 0.0,
        residual: Residual::None,
        bias: false,
        activation: Activation::Identity,
        extras: Extras::NONE,
    };

    pub fn random(random: &mut fastrand::Rng) -> Self {
        let residual = random.choice([Residual::None, Residual::Separate, Residual::InPlace]).unwrap();
        let common = Self {
            alpha: random.choice([1.0, -0.5, 0.125]).unwrap(),
            beta: if residual == Residual::None { 0.0 } else { random.choice([1.0, -2.0]).unwrap() },
            residual,
            bias: random.bool(),
            activation: random.choice(&ACTIVATIONS[..4]).copied().unwrap(),
            extras: Extras::NONE,
        };
        let random = &mut aside(random);
        let [is_common, scale, scale_f32, bias_f32, bias_per_image, residual_last, pre_activation] =
            [(); 7].map(|()| random.bool());
        let extras = Extras { scale, in_f32: [scale_f32, bias_f32], bias_per_image, residual_last, pre_activation };
        let activation = random.choice([common.activation, random.clone().choice(ACTIVATIONS).unwrap()]).unwrap();
        if is_common { common } else { Self { activation, extras, ..common } }
    }

    pub fn kind(&self) -> EpilogueKind {
        type Setter = fn(EpilogueKind) -> EpilogueKind;
        let terms: [(bool, Setter); _] = [
            (self.alpha != 1.0, EpilogueKind::alpha),
            (self.beta != 0.0, EpilogueKind::residual),
            (self.beta != 0.0 && self.extras.residual_last, EpilogueKind::residual_last),
            (self.bias, EpilogueKind::bias),
            (self.bias && self.extras.bias_per_image, EpilogueKind::bias_per_image),
            (self.extras.scale, EpilogueKind::scale),
            (self.extras.pre_activation, EpilogueKind::pre_activation),
        ];
        terms
            .into_iter()
            .filter(|term| term.0)
            .fold(EpilogueKind::new().activation(self.activation), |kind, term| term.1(kind))
    }
}

/// Whether a result's strides that are larger than the images' are multiples of the least of them.
fn allows_bias_per_image(shape: &[usize], strides: &[usize]) -> bool {
    let larger = || (1..shape.len()).filter(|&i| shape[i] > 1 && strides[i] > strides[0]).map(|i| strides[i]);
    larger().min().is_none_or(|least| larger().all(|stride| stride.is_multiple_of(least)))
}

/// A second generator that leaves the first as it is, since tests rely on the geometries that their seeds give.
fn aside(random: &fastrand::Rng) -> fastrand::Rng {
    fastrand::Rng::with_seed(!random.get_seed())
}

/// A scale or a bias, which has the result's type or f32.
enum Term<A, B = Vec<f32>> {
    LikeResult(A),
    F32(B),
}

impl<V: Element> Term<Vec<V>> {
    fn new(len: usize, in_f32: bool, fill: Fill, random: &mut fastrand::Rng) -> Self {
        if in_f32 && size_of::<V>() <= 4 {
            Self::F32(fill.values(len, random))
        } else {
            Self::LikeResult(fill.values(len, random))
        }
    }

    /// The term of the result's plane with this number, counted over images and channels.
    fn of_plane(&self, plane: usize) -> f64 {
        match self {
            Self::LikeResult(values) => values[plane % values.len()].to_f64(),
            Self::F32(values) => values[plane % values.len()].into(),
        }
    }

    fn place(&self, stream: &Stream, alignment: usize) -> Term<Placed<V>, Placed<f32>> {
        match self {
            Self::LikeResult(values) => Term::LikeResult(Placed::new(stream, values, &[values.len()], &[1], alignment)),
            Self::F32(values) => Term::F32(Placed::new(stream, values, &[values.len()], &[1], alignment)),
        }
    }
}

/// Operands of `T`, and a result of `V`.
pub struct Case<T, V = T> {
    conv: Conv,
    pass: Pass,
    /// Indexed by [`Operand`].
    alignments: [usize; 3],
    bias_alignment: usize,
    fusion: Fusion,
    /// Whether every result must be the nearest value to the right one, unless it is Winograd's.
    exact: bool,
    operands: [Vec<T>; 2],
    residual: Vec<V>,
    bias: Term<Vec<V>>,
    scale: Term<Vec<V>>,
    /// The output and the pre-activation: for any other algorithm, and for Winograd.
    expected: [OnceCell<(Vec<Expected>, Vec<Expected>)>; 2],
}

impl<T: Element, V: Element> Case<T, V> {
    /// A forward pass.
    pub fn random(conv: Conv, fill: Fill, fusion: Fusion, random: &mut fastrand::Rng) -> Self {
        Self::of_pass(conv, Pass::Forward, fill, fusion, random)
    }

    /// With any fill, and half of the time with some fusion.
    pub fn any(conv: Conv, pass: Pass, random: &mut fastrand::Rng) -> Self {
        let fill = if random.bool() { Fill::Noise } else { Fill::Integers };
        let fusion = if random.bool() { Fusion::NONE } else { Fusion::random(random) };
        Self::of_pass(conv, pass, fill, fusion, random)
    }

    pub fn of_pass(conv: Conv, pass: Pass, fill: Fill, fusion: Fusion, random: &mut fastrand::Rng) -> Self {
        let mut values = |operand| fill.values(conv.shape_of(operand).unwrap().iter().product(), random);
        let operands = [values(pass.operands()[0]), values(pass.operands()[1])];
        Self::new(conv, pass, operands, fill, fusion, random)
    }

    /// Operands in logical order, with a residual and, unless it is a filter's gradient, a bias of `fill`.
    pub fn new(
        conv: Conv,
        pass: Pass,
        operands: [Vec<T>; 2],
        fill: Fill,
        fusion: Fusion,
        random: &mut fastrand::Rng,
    ) -> Self {
        let fusion = if pass == Pass::Filter { Fusion { bias: false, extras: Extras::NONE, ..fusion } } else { fusion };
        let shape = conv.shape_of(pass.operands()[2]).unwrap();
        let bias_per_image = fusion.extras.bias_per_image
            && allows_bias_per_image(&shape, &conv.strides_of(pass.operands()[2]).unwrap());
        let fusion = Fusion { extras: Extras { bias_per_image, ..fusion.extras }, ..fusion };
        let (residual, bias) = (fill.values::<V>(shape.iter().product(), random), fill.values::<V>(shape[1], random));
        let (in_f32, random) = (fusion.extras.in_f32, &mut aside(random));
        let bias = match in_f32[1] || bias_per_image {
            true => Term::new(shape[1] * if bias_per_image { shape[0] } else { 1 }, in_f32[1], fill, random),
            false => Term::LikeResult(bias),
        };
        let scale = Term::new(shape[1], in_f32[0], fill, random);
        let is_piecewise_linear = matches!(
            fusion.activation,
            Activation::Identity | Activation::Relu | Activation::Relu6 | Activation::LeakyRelu
        );
        let exact = fill == Fill::Integers && is_piecewise_linear;
        Self {
            conv,
            pass,
            alignments: [16; 3],
            bias_alignment: 16,
            fusion,
            exact,
            operands,
            residual,
            bias,
            scale,
            expected: Default::default(),
        }
    }

    fn expected(&self, algorithm: Algorithm) -> &(Vec<Expected>, Vec<Expected>) {
        let Self { conv, pass, fusion, operands, residual, bias, scale, .. } = self;
        self.expected[usize::from(algorithm == Algorithm::Winograd)].get_or_init(|| {
            let pixels: usize = conv.shape_of(pass.operands()[2]).unwrap()[2..].iter().product();
            let reference = Convolution::new(conv, *pass, [&operands[0], &operands[1]]).unwrap().computed_by(algorithm);
            let expected = (0..reference.len()).map(|i| {
                let bias = if fusion.bias { bias.of_plane(i / pixels) } else { 0.0 };
                let scale = if fusion.extras.scale { scale.of_plane(i / pixels) } else { 1.0 };
                let residual = fusion.beta * residual[i].to_f64();
                let [before, after] = if fusion.extras.residual_last { [0.0, residual] } else { [residual, 0.0] };
                let sum = reference.at(i).stored_as(V::DTYPE).scaled(fusion.alpha * scale).plus(before).plus(bias);
                (sum.activated_with_slope(fusion.activation, slope_for(fusion.activation)).plus(after), sum)
            });
            expected.collect()
        })
    }

    /// Plans for this epilogue, which need not be the one that runs.
    pub fn naming(self, kind: EpilogueKind) -> Self {
        Self { conv: self.conv.epilogue(kind), ..self }
    }

    /// Plans for a transformed filter, and transforms it before each run.
    pub fn with_transformed_filter(self) -> Self {
        Self { conv: self.conv.transformed_filter(), ..self }
    }

    /// Plans for, and places, every operand at this alignment.
    pub fn aligned_to(self, alignment: usize) -> Self {
        Pass::Forward.operands().into_iter().fold(self, |case, operand| case.with_alignment(operand, alignment))
    }

    /// Plans for, and places, one operand at this alignment.
    pub fn with_alignment(mut self, operand: Operand, alignment: usize) -> Self {
        self.alignments[operand as usize] = alignment;
        Self { conv: self.conv.alignment(operand, alignment), ..self }
    }

    /// Places the bias and the scale at an odd element.
    pub fn with_unaligned_bias(self) -> Self {
        Self { bias_alignment: 1, ..self }
    }

    pub fn ranking(&self, device: &Device) -> Ranking<ConvCandidate> {
        self.conv.rank(self.pass, T::DTYPE, V::DTYPE, device).unwrap()
    }

    /// Checks the planner's choice.
    pub fn check_best(&self, device: &Device) -> Vec<f64> {
        self.check(self.ranking(device).best().unwrap())
    }

    /// Checks the planner's choice and a random candidate, and returns their descriptions.
    pub fn check_two(&self, device: &Device, random: &mut fastrand::Rng) -> [String; 2] {
        self.check_two_of(&[""], device, random)
    }

    /// The same, among the candidates whose descriptions start with one of the `prefixes`.
    pub fn check_two_of(&self, prefixes: &[&str], device: &Device, random: &mut fastrand::Rng) -> [String; 2] {
        let ranking = self.ranking(device);
        let suits =
            |candidate: &&ConvCandidate| prefixes.iter().any(|prefix| candidate.to_string().starts_with(prefix));
        let candidates: Vec<_> = ranking.candidates().iter().filter(suits).collect();
        assert!(!candidates.is_empty(), "{:#?}\n{:?} of {:?}", ranking.refusals(), self.pass, self.conv);
        [candidates[0], random.choice(&candidates).unwrap()].map(|candidate| {
            self.check(candidate);
            candidate.to_string()
        })
    }

    /// Runs a candidate, checks every output and their norm, and returns them.
    pub fn check(&self, candidate: &ConvCandidate) -> Vec<f64> {
        let context = format!("{candidate} on {:?} of {:?}, {:?}", self.pass, self.conv, self.fusion);
        let (results, pre_activations) = self.run_both(candidate).unwrap_or_else(|error| panic!("{error}\n{context}"));
        let rounds = size_of::<T>() == 4 && self.conv == self.conv.clone().precision(Precision::Tf32);
        let tolerance = if rounds { TF32_NORM_TOLERANCE } else { norm_tolerance(T::DTYPE) };
        let exact = self.exact && candidate.algorithm() != Algorithm::Winograd;
        let expected = self.expected(candidate.algorithm());
        crate::judge::<V>(&results, &expected.0, exact, tolerance, &context);
        if let Some(values) = pre_activations {
            crate::judge::<V>(&values, &expected.1, exact, tolerance, &format!("the pre-activation of {context}"));
        }
        results
    }

    fn place<E: Element>(&self, stream: &Stream, operand: Operand, values: &[E]) -> Placed<E> {
        let (shape, strides) = (self.conv.shape_of(operand).unwrap(), self.conv.strides_of(operand).unwrap());
        Placed::new(stream, values, &shape, &strides, self.alignments[operand as usize])
    }

    /// Runs a candidate, and returns its outputs unchecked.
    pub fn run(&self, candidate: &ConvCandidate) -> warpweft::Result<Vec<f64>> {
        self.run_both(candidate).map(|(results, _)| results)
    }

    /// The same, with any pre-activation.
    fn run_both(&self, candidate: &ConvCandidate) -> warpweft::Result<(Vec<f64>, Option<Vec<f64>>)> {
        let plan = candidate.plan()?.typed_mixed::<T, V>()?;
        let (stream, [.., result]) = (plan.device().stream()?, self.pass.operands());
        let Fusion { alpha, beta, residual, bias, activation, extras } = self.fusion;
        let [first, second] = [0, 1].map(|i| self.place(&stream, self.pass.operands()[i], &self.operands[i]));
        let unwritten = vec![V::from_f64(f64::NAN); self.residual.len()];
        let mut output =
            self.place(&stream, result, if residual == Residual::InPlace { &self.residual } else { &unwritten });
        let separate = self.place(&stream, result, &self.residual);
        let biases = bias.then(|| self.bias.place(&stream, self.bias_alignment));
        let scales = extras.scale.then(|| self.scale.place(&stream, self.bias_alignment));

        let epilogue = ConvEpilogue::new().alpha(alpha).activation(activation);
        let epilogue = slope_for(activation).map_or(epilogue, |slope| epilogue.slope(slope));
        let epilogue = match &biases {
            Some(Term::LikeResult(biases)) => epilogue.bias(biases.view()),
            Some(Term::F32(biases)) => epilogue.bias_f32(biases.view()),
            None => epilogue,
        };
        let epilogue = match &scales {
            Some(Term::LikeResult(scales)) => epilogue.scale(scales.view()),
            Some(Term::F32(scales)) => epilogue.scale_f32(scales.view()),
            None => epilogue,
        };
        let epilogue = if extras.bias_per_image { epilogue.bias_per_image() } else { epilogue };
        let epilogue = if extras.residual_last { epilogue.residual_last() } else { epilogue };
        let epilogue = match residual {
            Residual::Separate => epilogue.residual(beta, separate.view()),
            Residual::InPlace | Residual::None => epilogue.accumulate(beta),
        };
        let transforms = self.pass != Pass::Filter && self.conv == self.conv.clone().transformed_filter();
        let transformed = transforms.then(|| plan.transform_filter(&stream, second.view())).transpose()?;
        let second = transformed.as_ref().map_or(second.view(), Into::into);
        let mut saved = extras.pre_activation.then(|| self.place(&stream, result, &unwritten));
        match &mut saved {
            Some(saved) => {
                plan.run_saving(&stream, first.view(), second, output.view_mut(), saved.view_mut(), epilogue)
            }
            None => plan.run_fused(&stream, first.view(), second, output.view_mut(), epilogue),
        }?;
        Ok((output.values(&stream), saved.map(|saved| saved.values(&stream))))
    }
}
