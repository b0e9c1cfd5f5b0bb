//! A layer's tensors, of which only those that some pass reads are loaded.

use anyhow::Result;
use warpweft::{Buffer, DType, Element, Stream};

use super::dtypes::Dtypes;
use super::flags::{Flags, Pass};
use super::problem::Problem;
use crate::operand::{Operand, Source};
use crate::require;
use crate::tensor::{Shape, Tensor};

/// Tensors whose shapes are known to fit together.
pub struct Operands {
    input: Operand,
    filter: Operand,
    gradient: Operand,
    scale: Option<Operand>,
    bias: Option<Operand>,
    residual: Option<Operand>,
}

/// For operands of `T` and a result of `V`. The filter is of `W`.
pub struct Tensors<T, V, W> {
    input: Option<Tensor<T>>,
    /// The filter, unless it has 8 bits.
    filter: Option<Tensor<T>>,
    pub quantized_filter: Option<Tensor<W>>,
    gradient: Option<Tensor<T>>,
    pub scale: Option<HostTerm<V>>,
    pub bias: Option<HostTerm<V>>,
    pub residual: Option<Tensor<V>>,
}

/// A scale or a bias, on the host or on the device.
pub enum Term<LikeResult, F32, I32> {
    LikeResult(LikeResult),
    F32(F32),
    /// A bias of the sums of integers.
    I32(I32),
}

pub type HostTerm<V> = Term<Tensor<V>, Tensor<f32>, Tensor<i32>>;
type DeviceTerm<V> = Term<Buffer<V>, Buffer<f32>, Buffer<i32>>;

impl<V: Element> HostTerm<V> {
    fn load(operand: Operand, dtype: DType, notes: &mut Vec<String>) -> Result<Self> {
        match dtype {
            DType::I32 => operand.load(notes).map(Self::I32),
            _ if dtype == V::DTYPE => operand.load(notes).map(Self::LikeResult),
            _ => operand.load(notes).map(Self::F32),
        }
    }

    pub fn upload(&self, stream: &Stream) -> warpweft::Result<DeviceTerm<V>> {
        match self {
            Self::LikeResult(tensor) => stream.upload(&tensor.values).map(Term::LikeResult),
            Self::F32(tensor) => stream.upload(&tensor.values).map(Term::F32),
            Self::I32(tensor) => stream.upload(&tensor.values).map(Term::I32),
        }
    }

    /// Its value for a plane of the output, which is counted over images and channels.
    pub fn at(&self, plane: usize) -> f64 {
        match self {
            Self::LikeResult(Tensor { values, .. }) => values[plane % values.len()].to_f64(),
            Self::F32(Tensor { values, .. }) => values[plane % values.len()].into(),
            Self::I32(Tensor { values, .. }) => values[plane % values.len()].into(),
        }
    }
}

impl Operands {
    /// Opens the others that the flags name, for a layer with this `output`.
    pub fn open(flags: &Flags, [input, filter]: [Operand; 2], output: &Shape) -> Result<Self> {
        let like_output = |flag: &str, role, source: &Source| {
            let operand = Operand::open(role, source)?;
            let shape = &operand.shape;
            require!(shape == output, "{flag} has the shape {shape}, but must have the output's, {output}");
            Ok(operand)
        };
        let gradient =
            like_output("--grad", "gradient", flags.grad.as_ref().unwrap_or(&Source::Random(output.clone())))?;
        let residual =
            flags.residual.as_ref().map(|source| like_output("--residual", "residual", source)).transpose()?;
        let term = |role, source: &Source, may_have_images: bool| {
            let operand = Operand::open(role, source)?;
            let (shape, [images, channels]) = (&operand.shape, [output[0], output[1]]);
            // Axes of size 1 are let through, as a bias is often saved in the shape that broadcasts.
            let sizes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
            let is_matrix = may_have_images && sizes(shape) == sizes(&[images, channels]);
            require!(
                is_matrix || sizes(shape) == sizes(&[channels]),
                "the {role} has the shape {shape}, but must be a vector of {channels}, one for each output channel{}",
                if may_have_images && images > 1 {
                    format!(", or {images}x{channels} for each image")
                } else {
                    String::new()
                }
            );
            Ok(operand)
        };
        let scale = flags.scale.as_ref().map(|source| term("scale", source, false)).transpose()?;
        let bias = flags.bias.as_ref().map(|source| term("bias", source, true)).transpose()?;
        Ok(Self { input, filter, gradient, scale, bias, residual })
    }

    /// Whether each image has a bias of its own.
    pub fn has_bias_per_image(&self) -> bool {
        self.bias.as_ref().is_some_and(|bias| bias.shape.elements() != self.gradient.shape[1])
    }

    /// Random numbers for all of a problem's tensors.
    pub fn random(Problem { layer, output, .. }: &Problem) -> Result<Self> {
        let random = |role, shape: &[usize]| Operand::open(role, &Source::Random(Shape(shape.into())));
        Ok(Self {
            input: random("input", &layer.input)?,
            filter: random("filter", &layer.filter)?,
            gradient: random("gradient", output)?,
            scale: layer.scale.then(|| random("scale", &output[1..2])).transpose()?,
            bias: layer.bias.then(|| random("bias", &[layer.bias_len(output)])).transpose()?,
            residual: layer.residual.then(|| random("residual", output)).transpose()?,
        })
    }

    pub fn load<T: Element, V: Element, W: Element>(
        self,
        passes: &[Pass],
        dtypes: Dtypes,
        notes: &mut Vec<String>,
    ) -> Result<Tensors<T, V, W>> {
        let is_read = |readers: &[Pass]| passes.iter().any(|pass| readers.contains(pass));
        let (filter, quantized_filter) = if dtypes.quantization.is_some() {
            (None, Some(self.filter.load(notes)?))
        } else {
            (Some(self.filter), None)
        };
        let mut load = |operand: Operand, readers| is_read(readers).then(|| operand.load(notes)).transpose();
        let [scale, bias, residual] =
            [self.scale, self.bias, self.residual].map(|term| term.filter(|_| is_read(&[Pass::Forward])));
        Ok(Tensors {
            input: load(self.input, &[Pass::Forward, Pass::Filter])?,
            filter: filter.map_or(Ok(None), |filter| load(filter, &[Pass::Forward, Pass::Data]))?,
            quantized_filter,
            gradient: load(self.gradient, &[Pass::Data, Pass::Filter, Pass::Bias])?,
            scale: scale.map(|scale| Term::load(scale, dtypes.scale, notes)).transpose()?,
            bias: bias.map(|bias| Term::load(bias, dtypes.bias, notes)).transpose()?,
            residual: residual.map(|residual| residual.load(notes)).transpose()?,
        })
    }
}

impl<T, V, W> Tensors<T, V, W> {
    /// An operand that one of the passes reads. For the output, that is its gradient.
    pub fn given(&self, operand: warpweft::Operand) -> &Tensor<T> {
        let tensor = match operand {
            warpweft::Operand::Input => &self.input,
            warpweft::Operand::Filter => &self.filter,
            _ => &self.gradient,
        };
        tensor.as_ref().expect("the operands of each pass are loaded")
    }
}
