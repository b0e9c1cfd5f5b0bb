//! One convolution with its operands and right answers, against which any number of candidates are checked.

use warpweft::reference::{Convolution, Expected, norm_tolerance};
use warpweft::{Activation, Candidate, Conv, Device, Element, Epilogue, Operand, Ranking};

use crate::tensor::{Fill, Placed};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Residual {
    #[default]
    None,
    Separate,
    InPlace,
}

/// What is fused into the output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fusion {
    pub alpha: f64,
    pub beta: f64,
    pub residual: Residual,
    pub bias: bool,
    pub activation: Activation,
}

impl Fusion {
    pub const NONE: Self =
        Self { alpha: 1.0, beta: 0.0, residual: Residual::None, bias: false, activation: Activation::Identity };

    pub fn random(random: &mut fastrand::Rng) -> Self {
        use Activation::{Gelu, Identity, Relu, Silu};
        let residual = random.choice([Residual::None, Residual::Separate, Residual::InPlace]).unwrap();
        Self {
            alpha: random.choice([1.0, -0.5, 0.125]).unwrap(),
            beta: if residual == Residual::None { 0.0 } else { random.choice([1.0, -2.0]).unwrap() },
            residual,
            bias: random.bool(),
            activation: random.choice([Identity, Relu, Silu, Gelu]).unwrap(),
        }
    }
}

pub struct Case<T> {
    conv: Conv,
    /// Indexed by [`Operand`].
    alignments: [usize; 3],
    fusion: Fusion,
    /// Whether every result must be the nearest value to the right one.
    exact: bool,
    input: Vec<T>,
    filter: Vec<T>,
    residual: Vec<T>,
    bias: Vec<T>,
    expected: Vec<Expected>,
}

impl<T: Element> Case<T> {
    pub fn random(conv: Conv, fill: Fill, fusion: Fusion, random: &mut fastrand::Rng) -> Self {
        let mut values = |operand| fill.values(conv.shape_of(operand).unwrap().iter().product(), random);
        let (input, filter) = (values(Operand::Input), values(Operand::Filter));
        Self::new(conv, input, filter, fill, fusion, random)
    }

    /// Operands in logical order, with a residual and a bias of `fill`.
    pub fn new(
        conv: Conv,
        input: Vec<T>,
        filter: Vec<T>,
        fill: Fill,
        fusion: Fusion,
        random: &mut fastrand::Rng,
    ) -> Self {
        let shape = conv.shape_of(Operand::Output).unwrap();
        let (channels, pixels) = (shape[1], shape[2..].iter().product::<usize>());
        let reference = Convolution::forward(&conv, &input, &filter).unwrap();
        let (residual, bias) = (fill.values::<T>(reference.len(), random), fill.values::<T>(channels, random));
        let expected = (0..reference.len()).map(|i| {
            let bias = if fusion.bias { bias[i / pixels % channels].to_f64() } else { 0.0 };
            let sum = reference.at(i).scaled(fusion.alpha);
            sum.plus(fusion.beta * residual[i].to_f64()).plus(bias).activated(fusion.activation)
        });
        let expected = expected.collect();
        let exact = fill == Fill::Integers && matches!(fusion.activation, Activation::Identity | Activation::Relu);
        Self { conv, alignments: [16; 3], fusion, exact, input, filter, residual, bias, expected }
    }

    /// Plans for, and places, every operand at this alignment.
    pub fn aligned_to(self, alignment: usize) -> Self {
        let operands = [Operand::Input, Operand::Filter, Operand::Output];
        operands.into_iter().fold(self, |case, operand| case.with_alignment(operand, alignment))
    }

    /// Plans for, and places, one operand at this alignment.
    pub fn with_alignment(mut self, operand: Operand, alignment: usize) -> Self {
        self.alignments[operand as usize] = alignment;
        Self { conv: self.conv.alignment(operand, alignment), ..self }
    }

    pub fn ranking(&self, device: &Device) -> Ranking {
        self.conv.rank(warpweft::Pass::Forward, T::DTYPE, T::DTYPE, device).unwrap()
    }

    /// Checks the planner's choice.
    pub fn check_best(&self, device: &Device) -> Vec<f64> {
        self.check(self.ranking(device).best().unwrap())
    }

    /// Runs a candidate, checks every output and their norm, and returns them.
    pub fn check(&self, candidate: &Candidate) -> Vec<f64> {
        let context = format!("{candidate} on {:?}, {:?}", self.conv, self.fusion);
        let results = self.run(candidate).unwrap_or_else(|error| panic!("{error}\n{context}"));
        crate::judge::<T>(&results, &self.expected, self.exact, norm_tolerance(T::DTYPE), &context);
        results
    }

    fn run(&self, candidate: &Candidate) -> warpweft::Result<Vec<f64>> {
        let plan = candidate.plan()?.typed::<T>()?;
        let stream = plan.device().stream()?;
        let place = |operand, values: &[T]| {
            let (shape, strides) = (self.conv.shape_of(operand).unwrap(), self.conv.strides_of(operand).unwrap());
            Placed::new(&stream, values, &shape, &strides, self.alignments[operand as usize])
        };
        let Fusion { alpha, beta, residual, bias, activation } = self.fusion;
        let (input, filter) = (place(Operand::Input, &self.input), place(Operand::Filter, &self.filter));
        let unwritten = vec![T::from_f64(f64::NAN); self.residual.len()];
        let mut output =
            place(Operand::Output, if residual == Residual::InPlace { &self.residual } else { &unwritten });
        let separate = place(Operand::Output, &self.residual);
        let biases =
            Placed::new(&stream, &self.bias, &[self.bias.len()], &[1], self.alignments[Operand::Output as usize]);

        let epilogue = Epilogue::new().alpha(alpha).activation(activation);
        let epilogue = if bias { epilogue.bias(biases.view()) } else { epilogue };
        let epilogue = match residual {
            Residual::Separate => epilogue.residual(beta, separate.view()),
            Residual::InPlace | Residual::None => epilogue.accumulate(beta),
        };
        plan.run_fused(&stream, input.view(), filter.view(), output.view_mut(), epilogue)?;
        Ok(output.values(&stream))
    }
}
