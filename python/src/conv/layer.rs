//! A convolution's shapes and geometry, with PyTorch's rules where they are not warpweft's.

use std::fmt;

use arrayvec::ArrayVec;
use warpweft::{Conv, DType, Layout, Operand, PaddingMode, Pass};

use super::layout::{self, Axes};
use crate::error::{Error, Result, require};
use crate::place::Place;
use crate::stats::by_axis;
use crate::torch::cxx::Geometry;
use crate::torch::stack::arguments;
use crate::torch::tensor::{Tensor, VECTOR_BYTES};

/// A value for each spatial axis.
type Spatial = ArrayVec<usize, 3>;

/// The modes, by the numbers that `_conv.py` gives them.
const PADDING_MODES: [PaddingMode; 4] =
    [PaddingMode::Zeros, PaddingMode::Reflect, PaddingMode::Replicate, PaddingMode::Circular];

arguments! {
    /// Padding that PyTorch's convolution operators cannot describe, unchecked.
    #[derive(Default)]
    pub struct Padding {
        /// Before and after each spatial axis in turn, where a negative amount crops. If it is empty, the geometry's
        /// padding holds.
        sides: Vec<i64>,
        mode: i64,
    }
}

/// What operands of 8 bits add to a layer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quantization {
    pub filter_dtype: DType,
    /// Those of the input, the filter and the output.
    pub zero_points: [i32; 3],
    /// Whether the filter has one for each output channel.
    pub has_channel_zero_points: bool,
}

/// What all passes of a call share. Planning checks that the shapes agree with each other and with the geometry.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Layer {
    pub place: Place,
    pub dtype: DType,
    /// The type of a pass's result, and of what a forward pass adds to it.
    pub result_dtype: DType,
    pub quantization: Option<Quantization>,
    /// That of the results, and of any copies of operands.
    pub layout: Layout,
    input: Axes,
    filter: Axes,
    stride: Spatial,
    /// Before and after each spatial axis. A negative amount crops.
    padding: ArrayVec<[i64; 2], 3>,
    padding_mode: PaddingMode,
    dilation: Spatial,
    /// Only a transposed layer has any.
    output_padding: Option<Spatial>,
    groups: usize,
}

impl Layer {
    /// Declines at least all that PyTorch refuses and planning would not. `layout` is asked once the ranks are right.
    pub fn new(
        input: &Tensor,
        weight: &Tensor,
        geometry: &Geometry,
        layout: impl FnOnce(DType) -> Layout,
    ) -> Result<Self> {
        Self::of_types([input.dtype()?; 2], input, weight, geometry, layout)
    }

    /// The same, given the input's type and the one that the weight must have.
    pub fn of_types(
        [dtype, filter_dtype]: [DType; 2],
        input: &Tensor,
        weight: &Tensor,
        geometry: &Geometry,
        layout: impl FnOnce(DType) -> Layout,
    ) -> Result<Self> {
        let location = input.location()?;
        weight.require_like("weight", filter_dtype, location)?;
        let (shape, filter) = (input.shape(), weight.shape());
        require!(
            (3..=5).contains(&shape.len()) && filter.len() == shape.len(),
            "the input {shape:?} and the weight {filter:?} must both have 3, 4 or 5 axes"
        );
        let groups = geometry.groups;
        require!(
            (1..=filter[0] as i64).contains(&groups),
            "the group count is {groups}, but must be from 1 to the weight's first size, {}",
            filter[0]
        );
        require!(
            shape[..2].contains(&0) || !(input.is_empty() || weight.is_empty()),
            "the input is {shape:?} and the weight {filter:?}, but only the batch or the input's channels may be empty"
        );

        let spatial = |name, values| spatial(name, values, shape.len() - 2);
        let output_padding = spatial("output padding", &geometry.output_padding)?;
        Ok(Self {
            place: Place::of(location)?,
            dtype,
            result_dtype: dtype,
            quantization: None,
            layout: layout(dtype),
            input: shape.iter().copied().collect(),
            filter: filter.iter().copied().collect(),
            stride: spatial("stride", &geometry.stride)?,
            padding: spatial("padding", &geometry.padding)?.iter().map(|&both| [both as i64; 2]).collect(),
            padding_mode: PaddingMode::Zeros,
            dilation: spatial("dilation", &geometry.dilation)?,
            output_padding: geometry.transposed.then_some(output_padding),
            groups: groups as usize,
        })
    }

    /// The same layer with other padding.
    pub fn padded(mut self, Padding { sides, mode }: &Padding) -> Result<Self> {
        let rank = self.padding.len();
        if !sides.is_empty() {
            require!(
                sides.len() == 2 * rank,
                "the padding has {} sides, but there are {rank} spatial axes",
                sides.len()
            );
            self.padding = sides.as_chunks().0.iter().copied().collect();
        }
        let unknown = || Error::Declined(format!("there is no padding mode {mode}"));
        Ok(Self { padding_mode: *PADDING_MODES.get(*mode as usize).ok_or_else(unknown)?, ..self })
    }

    /// Its description, with packed operands.
    pub fn description(&self) -> Conv {
        let mut input = self.input.clone();
        // PyTorch's output then has no channels. It is as empty as that of no images, and has the same gradients.
        if input[1] == 0 {
            input[0] = 0;
        }
        let conv = Conv::new(input, &self.filter).layout(self.layout).groups(self.groups);
        let sizes = |part: fn(i64, i64) -> i64| {
            [0, 1].map(|side| Vec::from_iter(self.padding.iter().map(|it| part(it[side], 0).unsigned_abs() as usize)))
        };
        let (added, removed) = (sizes(i64::max), sizes(i64::min));
        let conv = conv.stride(&self.stride[..]).dilation(&self.dilation[..]).crop(&removed[0][..], &removed[1][..]);
        let conv =
            conv.padding(warpweft::Padding::asymmetric(&added[0][..], &added[1][..])).padding_mode(self.padding_mode);
        let conv = self.quantization.iter().fold(
            conv,
            |conv, &Quantization { filter_dtype, zero_points, has_channel_zero_points }| {
                let conv =
                    if has_channel_zero_points { conv.filter_zero_points() } else { conv }.filter_dtype(filter_dtype);
                Pass::Forward
                    .operands()
                    .into_iter()
                    .zip(zero_points)
                    .fold(conv, |conv, (operand, value)| conv.zero_point(operand, value))
            },
        );
        match &self.output_padding {
            Some(padding) => conv.transposed().output_padding(&padding[..]),
            None => conv,
        }
    }

    /// The shapes of the input, the filter and the output, if the layer is legal.
    pub fn shapes(&self) -> Result<[Axes; 3]> {
        let mut output = Axes::from_iter(self.description().shape_of(Operand::Output)?);
        require!(!output[2..].contains(&0), "the padding leaves nothing of the output {output:?}");
        output[0] = self.input[0];
        if self.input[1] == 0 {
            output[1] = 0;
        }
        Ok([self.input.clone(), self.filter.clone(), output])
    }

    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.groups == self.input[1]
    }

    /// The length of a bias.
    pub fn output_channels(&self) -> usize {
        if self.output_padding.is_some() { self.filter[1].saturating_mul(self.groups) } else { self.filter[0] }
    }

    /// The strides of a packed tensor of this `shape`, which has at most the layer's rank.
    pub fn packed_strides(&self, shape: &[usize]) -> Axes {
        layout::packed_strides(shape, if shape.len() == self.input.len() { self.layout } else { Layout::ChannelsFirst })
    }

    /// Whether kernels can read a tensor as they would a new one: packed in the layer's layout, and aligned.
    pub fn is_packed(&self, tensor: &Tensor) -> bool {
        tensor.alignment() == VECTOR_BYTES && tensor.has_strides(&self.packed_strides(tensor.shape()))
    }

    /// Checks that a tensor, which messages call `name`, has this `shape` and the layer's type and location.
    pub fn require(&self, name: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
        self.require_as(name, tensor, self.dtype, shape)
    }

    /// The same, for another type.
    pub fn require_as(&self, name: &str, tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
        tensor.require_like(name, dtype, self.place.location())?;
        require!(tensor.shape() == shape, "the {name} is {:?}, but must be {shape:?}", tensor.shape());
        Ok(())
    }
}

/// An argument that has one value for all of the `rank` spatial axes, or one for each.
fn spatial(name: &str, values: &[i64], rank: usize) -> Result<Spatial> {
    require!(values.len() == 1 || values.len() == rank, "the {name} is {values:?}, but there are {rank} spatial axes");
    let each = values.iter().cycle().take(rank).map(|&value| usize::try_from(value));
    each.collect::<Result<_, _>>().map_err(|_| Error::Declined(format!("the {name} {values:?} is negative")))
}

/// Prints as in `bf16 8x64x56x56 * 64x64x3x3, padding 1x1, channels last`.
impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} * {}", self.dtype, by_axis(&self.input), by_axis(&self.filter))?;
        let sides = |&[before, after]: &[i64; 2]| {
            if before == after { before.to_string() } else { format!("{before}:{after}") }
        };
        let padding = Vec::from_iter(self.padding.iter().map(sides)).join("x");
        let options = [
            ("stride", by_axis(&self.stride), "1"),
            ("padding", padding, "0"),
            ("dilation", by_axis(&self.dilation), "1"),
        ];
        let output_padding = self.output_padding.as_ref().map(|padding| ("output padding", by_axis(padding), "0"));
        for (name, values, default) in options.into_iter().chain(output_padding) {
            if values.split('x').any(|value| value != default) {
                write!(f, ", {name} {values}")?;
            }
        }
        if self.padding_mode != PaddingMode::Zeros {
            write!(f, ", {}", self.padding_mode)?;
        }
        if self.quantization.is_some() {
            write!(f, ", to {}", self.result_dtype)?;
        }
        if self.groups > 1 {
            write!(f, ", {} groups", self.groups)?;
        }
        f.write_str(if self.output_padding.is_some() { ", transposed" } else { "" })?;
        f.write_str(if self.layout == Layout::ChannelsLast { ", channels last" } else { "" })
    }
}
