//! A convolution whose sizes have been validated, in the one form that planners and kernels work with.

pub(super) mod border;
pub(super) mod description;
pub(super) mod epilogue;
pub(super) mod geometry;
pub(super) mod operands;
pub(super) mod quantization;

use std::ops::Range;

use crate::conv::problem::border::Border;
use crate::conv::problem::epilogue::Carried;
use crate::conv::problem::geometry::Axis;
use crate::conv::problem::quantization::Quantization;
use crate::prelude::*;
use crate::problem::strides::{count_fits, fits, may_overlap, span};
use crate::{Conv, EpilogueKind, Layout, Operand, Pass, Precision};

/// The index of images, or of a filter's output channels, in a [`Tensor`].
pub(in crate::conv) const OUTER: usize = 0;
/// The index of channels.
pub(in crate::conv) const CHANNEL: usize = 1;
/// The index of the width. Height and depth follow it.
pub(in crate::conv) const WIDTH: usize = 2;

/// An operand with three spatial axes. Its count of elements and its span in bytes both fit an `i64`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tensor {
    pub sizes: [u64; 5],
    /// In elements. Along an axis of size 1 a stride means nothing.
    pub strides: [u64; 5],
    /// The elements from the first to the last, inclusive.
    pub span: u64,
    /// The least alignment of its address, in bytes.
    pub alignment: u64,
}

/// A pass of a legal convolution. A transposed one is held as the ordinary one whose data gradient it is.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    /// The pass that the user asked for.
    pub pass: Pass,
    pub transposed: bool,
    pub dtype: DType,
    pub result_dtype: DType,
    pub quantization: Quantization,
    pub precision: Precision,
    /// How many times shorter than usual a chain of additions must be, as its rounding errors are magnified afterwards.
    pub chain_divisor: u32,
    /// Whether a run's filter is what the plan has transformed.
    pub has_transformed_filter: bool,
    /// The epilogue to estimate for, if the description names one. It decides only speed: every recipe runs any.
    pub epilogue: Option<EpilogueKind>,
    /// With this, there are only recipes whose kernel [has statistics](warpweft_kernels::gemm::epilogue::statistics). They
    /// take no activation, no scale, and only a plain bias.
    pub carried: Option<Carried>,
    /// The inner channels and the taps by which the GEMM of a dgrad's windows maps its result's columns to the bias. Those
    /// columns go by inner channels, by taps and, outermost, by outer channels. Both are 1 for any other problem.
    pub taps_in_channels: [u64; 2],
    /// The spatial axes that the user gave.
    pub rank: usize,
    /// Width, height and depth.
    pub axes: [Axis; 3],
    /// What is left out on each side of the input along those axes, whose own input is the rest. Families never see any.
    pub crop: [[u64; 2]; 3],
    /// The padding along each of them that is not zeros. Of the families, only the general kernels see any.
    pub borders: [Option<Border>; 3],
    pub groups: u64,
    pub input: Tensor,
    pub filter: Tensor,
    pub output: Tensor,
}

impl Problem {
    /// `dtypes` are those of the two operands that are read, and of the result.
    pub fn new(conv: &Conv, pass: Pass, [dtype, result_dtype]: [DType; 2]) -> Result<Self> {
        let quantization = conv.quantization.checked(pass, [dtype, result_dtype])?;
        require!(
            result_dtype == dtype || dtype.size() == 1 || (dtype.size() == 2 && result_dtype == DType::F32),
            "the result is {result_dtype} and the operands {dtype}, but only 16-bit operands may have a result of \
             another type, which is f32"
        );
        let result = pass.operands()[2];
        let problem = Self::of_shapes(conv, |operand| if operand == result { result_dtype } else { dtype })?;
        let Tensor { sizes, strides, .. } = problem.tensor(result);
        require!(
            !may_overlap(sizes, strides),
            "the {result} {:?} with memory strides {:?} may overlap itself: each stride must step over all axes with \
             smaller ones",
            problem.logical(*sizes),
            problem.logical(*strides)
        );
        let has_transformed_filter = conv.has_transformed_filter && pass != Pass::Filter;
        let epilogue = conv.epilogue.map(|kind| if pass == Pass::Filter { kind.of_filter_gradient() } else { kind });
        let problem = Self { pass, dtype, result_dtype, quantization, has_transformed_filter, epilogue, ..problem };
        problem.check_sums().map(|()| problem)
    }

    /// Validates what all passes share, given each operand's type.
    pub fn of_shapes(conv: &Conv, dtype_of: impl Fn(Operand) -> DType) -> Result<Self> {
        let Conv { input, filter, groups, .. } = conv;
        require!(
            (3..=5).contains(&input.len()),
            "the input {input:?} has {} axes, but must have 3 to 5: images, channels and the spatial ones",
            input.len()
        );
        require!(
            filter.len() == input.len(),
            "the filter {filter:?} has {} axes, but the input {input:?} has {}",
            filter.len(),
            input.len()
        );
        require!(*groups > 0, "the group count is 0, but must be at least 1");
        let transposed = conv.transposed;
        let outputs = if transposed {
            transposed_channels(input, filter, *groups)?
        } else {
            check_channels(input, filter, *groups).map(|()| filter[OUTER])?
        };

        let rank = input.len() - 2;
        let (mut axes, mut crop) = ([Axis::UNIT; 3], [[0; 2]; 3]);
        let mut output = vec![input[OUTER], outputs];
        for i in 0..rank {
            let [before, after] = conv.crop_along(i, rank, input[2 + i] as u64)?;
            let axis = conv.axis(i, rank, input[2 + i] as u64 - before - after, filter[2 + i] as u64)?;
            output.push(if transposed { axis.input } else { axis.output } as usize);
            (axes[rank - 1 - i], crop[rank - 1 - i]) = (axis, [before, after]);
        }
        let tensor = |operand, shape| Tensor::new(conv, operand, shape, dtype_of(operand));
        let (input, filter, output) =
            (tensor(Operand::Input, input)?, tensor(Operand::Filter, filter)?, tensor(Operand::Output, &output)?);
        let (input, output) = if transposed { (output, input) } else { (input, output) };
        let dtype = dtype_of(Operand::Input);
        Ok(Self {
            pass: Pass::Forward,
            transposed,
            dtype,
            result_dtype: dtype,
            quantization: Quantization::default(),
            precision: conv.precision,
            chain_divisor: 1,
            has_transformed_filter: false,
            epilogue: None,
            carried: None,
            taps_in_channels: [1, 1],
            rank,
            axes,
            crop,
            borders: axes.map(|axis| Border::new(conv.padding_mode, axis)),
            groups: *groups as u64,
            input,
            filter,
            output,
        })
    }

    /// The tensor that is this operand of the user's description.
    pub fn tensor(&self, operand: Operand) -> &Tensor {
        [&self.input, &self.filter, &self.output][operand.ordinary(self.transposed) as usize]
    }

    /// The two tensors that a run reads, and the one that it writes.
    pub fn operands(&self) -> [&Tensor; 3] {
        self.pass.operands().map(|operand| self.tensor(operand))
    }

    /// Which of the ordinary convolution's input (0), filter (1) and output (2) each of a run's operands is.
    pub fn ordinary_places(&self) -> [usize; 3] {
        self.pass.operands().map(|operand| operand.ordinary(self.transposed) as usize)
    }

    /// The input, the filter and the output of the ordinary convolution.
    pub fn ordinary_tensors_mut(&mut self) -> [&mut Tensor; 3] {
        [&mut self.input, &mut self.filter, &mut self.output]
    }

    /// The pass of the ordinary convolution that computes this one.
    pub fn ordinary_pass(&self) -> Pass {
        match (self.pass, self.transposed) {
            (Pass::Forward, true) => Pass::Data,
            (Pass::Data, true) => Pass::Forward,
            (pass, _) => pass,
        }
    }

    /// Whether the ordinary pass reads a run's `input` and `filter` the other way round. A transposed convolution's
    /// input is the output of the ordinary one.
    pub fn swaps_operands(&self) -> bool {
        self.pass == Pass::Filter && self.transposed
    }

    pub fn is_cropped(&self) -> bool {
        self.crop != [[0; 2]; 3]
    }

    pub fn has_borders(&self) -> bool {
        self.borders.iter().any(Option::is_some)
    }

    pub fn has_empty_operand(&self) -> bool {
        self.operands().iter().any(|tensor| tensor.span == 0)
    }

    /// A tensor's sizes or strides, in the user's order and rank.
    pub fn logical(&self, values: [u64; 5]) -> Vec<usize> {
        values[..WIDTH].iter().chain(values[WIDTH..][..self.rank].iter().rev()).map(|&value| value as usize).collect()
    }

    pub fn element_bytes(&self) -> u64 {
        self.dtype.size() as u64
    }

    /// The fastest arithmetic that the precision allows the tensor cores, or why there is none.
    pub fn tensor_core_arithmetic(&self) -> Result<Arithmetic, String> {
        match (self.dtype, self.precision) {
            (DType::F32, Precision::Tf32) => Ok(Arithmetic::Tf32),
            (DType::F32, Precision::Full) => Ok(Arithmetic::Tf32x3),
            (DType::F32, _) => Err("it needs 3xTF32, which the precision does not allow".into()),
            (DType::F64, _) => Err("it does not take f64".into()),
            (DType::I8 | DType::U8, _) => Ok(Arithmetic::Int8),
            (DType::E4m3 | DType::E5m2, _) => Ok(Arithmetic::Fp8),
            _ => Ok(Arithmetic::Half),
        }
    }

    pub fn images(&self) -> u64 {
        self.input.sizes[OUTER]
    }

    pub fn output_channels(&self) -> u64 {
        self.output.sizes[CHANNEL]
    }

    pub fn group_inputs(&self) -> u64 {
        self.input.sizes[CHANNEL] / self.groups
    }

    pub fn group_outputs(&self) -> u64 {
        self.output_channels() / self.groups
    }

    /// Output pixels, over all images.
    pub fn pixels(&self) -> u64 {
        self.images() * self.axes.iter().map(|axis| axis.output).product::<u64>()
    }

    /// The taps of a window.
    pub fn taps(&self) -> u64 {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    /// The products that the definition has, padding included.
    pub fn products(&self) -> f64 {
        self.output.elements() as f64
            * self.group_inputs() as f64
            * self.axes.iter().map(|axis| axis.taps as f64).product::<f64>()
    }

    /// The bytes of the residual that the named epilogue reads, or 0.
    pub fn residual_bytes(&self) -> f64 {
        let has_residual = self.epilogue.is_some_and(|kind| kind.has_residual);
        if has_residual { self.operands()[2].elements() as f64 * self.result_dtype.size() as f64 } else { 0.0 }
    }

    /// The time of a launch that streams so many `tensors` of the result's size. It is taken to be that of the one that
    /// interleaves a result.
    pub fn pass_over_result_us(&self, tensors: f64, target: &Target) -> f64 {
        let (fit, bytes) =
            (&target.calibration.interleave, self.operands()[2].elements() as f64 * self.element_bytes() as f64);
        fit.launch_us + tensors * bytes / (fit.memory_share * target.bytes_per_us)
    }

    /// The least that a pass moves through memory: its result, any residual, and as much of each operand as it has
    /// products.
    pub fn bytes_touched(&self) -> f64 {
        let [first, second, result] = self.operands().map(|tensor| tensor.elements().min(tensor.span) as f64);
        let elements = first.min(self.products()) + second.min(self.products()) + result;
        elements * self.element_bytes() as f64 + self.residual_bytes()
    }
}

impl Tensor {
    fn new(conv: &Conv, operand: Operand, shape: &[usize], dtype: DType) -> Result<Self> {
        let sizes = reorder(shape, 1);
        require!(
            count_fits(&sizes, dtype.size()),
            "the {operand} {shape:?} is too large: its size in bytes overflows 63 bits"
        );

        let given = conv.strides[operand as usize].as_deref();
        let (rank, count) = (shape.len(), given.unwrap_or(shape).len());
        require!(count == rank, "the {operand} {shape:?} has {rank} axes, but {count} memory strides");
        let strides = given.map_or_else(|| packed_strides(sizes, axes_of(conv.layout)), |given| reorder(given, 0));
        let (span, given) = (span(&sizes, &strides), given.unwrap_or_default());
        require!(
            fits(span, dtype.size()),
            "the {operand} {shape:?} with memory strides {given:?} spans more than 2^63 bytes"
        );

        let alignment = conv.alignments[operand as usize];
        require!(alignment.is_power_of_two(), "the {operand}'s alignment is {alignment}, but must be a power of two");
        // No kernel gains from more than a buffer has, and tuning runs on buffers.
        let alignment = alignment.clamp(dtype.size(), memory::ALIGNMENT) as u64;
        Ok(Self { sizes, strides, span: span.unwrap_or(0), alignment })
    }

    /// A packed tensor that is not empty, as it lies in a workspace.
    pub fn packed(sizes: [u64; 5], layout: Layout) -> Self {
        Self::packed_in_order(sizes, axes_of(layout))
    }

    /// A packed tensor in a workspace, with its axes in this `order`, innermost first.
    pub fn packed_in_order(sizes: [u64; 5], order: [usize; 5]) -> Self {
        Self { sizes, strides: packed_strides(sizes, order), span: sizes.iter().product(), alignment: VECTOR_BYTES }
    }

    /// As [`Self::packed`], but each row starts at a multiple of 16 bytes. A row is the channels of a pixel or, if
    /// channels come first, the pixels of a channel.
    pub fn in_aligned_rows(sizes: [u64; 5], layout: Layout, element_bytes: u64) -> Self {
        let (mut strides, mut stride) = ([0; 5], 1);
        for axis in axes_of(layout) {
            if axis == if layout == Layout::ChannelsLast { WIDTH } else { CHANNEL } {
                stride = u64::next_multiple_of(stride, VECTOR_BYTES / element_bytes);
            }
            (strides[axis], stride) = (stride, stride * sizes[axis]);
        }
        Self { sizes, strides, span: stride, alignment: VECTOR_BYTES }
    }

    pub fn elements(&self) -> u64 {
        self.sizes.iter().product()
    }

    /// Keeps only a `range` of indices along an `axis`, and returns the bytes from the old start to the new one.
    pub fn narrow(&mut self, axis: usize, range: Range<u64>, element_bytes: u64) -> u64 {
        let offset = if range.is_empty() { 0 } else { range.start * self.used_stride(axis) * element_bytes };
        self.sizes[axis] = range.end - range.start;
        self.span = span(&self.sizes, &self.strides).expect("a part spans no more than the whole");
        self.alignment = 1 << (self.alignment | offset).trailing_zeros();
        offset
    }

    /// A stride, or 0 where it is never taken and so may be anything.
    pub fn used_stride(&self, axis: usize) -> u64 {
        if self.sizes[axis] > 1 && self.span > 0 { self.strides[axis] } else { 0 }
    }
}

/// Checks that the channels of two shapes of one rank agree with each other and with the group count.
fn check_channels(input: &[usize], filter: &[usize], groups: usize) -> Result<()> {
    let (inputs, outputs, group_inputs) = (input[CHANNEL], filter[OUTER], filter[CHANNEL]);
    // The usual mistake is to give the shapes in the order of a channels-last layout.
    let last = input.len() - 1;
    let fits_last_axis = |channels: usize| channels.checked_mul(groups) == Some(input[last]);
    let hint = if fits_last_axis(group_inputs) || fits_last_axis(filter[last]) {
        ": shapes are in logical order, whatever the layout, so the channels come second"
    } else {
        ""
    };
    require!(inputs % groups == 0, "the input's {inputs} channels do not divide into {groups} groups{hint}");
    require!(outputs % groups == 0, "the filter's {outputs} output channels do not divide into {groups} groups");
    require!(
        inputs / groups == group_inputs,
        "the filter {filter:?} takes {group_inputs} channels, but the input {input:?} has {}{}{hint}",
        inputs / groups,
        if groups > 1 { format!(" in each of {groups} groups") } else { String::new() }
    );
    Ok(())
}

/// The output channels of a transposed convolution, whose filter is C×K/groups×spatial.
fn transposed_channels(input: &[usize], filter: &[usize], groups: usize) -> Result<usize> {
    let inputs = input[CHANNEL];
    require!(inputs.is_multiple_of(groups), "the input's {inputs} channels do not divide into {groups} groups");
    require!(
        filter[OUTER] == inputs,
        "the filter {filter:?} takes {} channels, but the input {input:?} has {inputs}: a transposed \
         convolution's filter has its input channels first",
        filter[OUTER]
    );
    // If that saturates, the output is refused as too large.
    Ok(filter[CHANNEL].saturating_mul(groups))
}

/// Values in logical order, in the order of a [`Tensor`]. Missing axes get `absent`.
fn reorder(logical: &[usize], absent: u64) -> [u64; 5] {
    let mut values = logical[..WIDTH].iter().chain(logical[WIDTH..].iter().rev());
    std::array::from_fn(|_| values.next().map_or(absent, |&value| value as u64))
}

/// A layout's axes, innermost first.
pub(in crate::conv) fn axes_of(layout: Layout) -> [usize; 5] {
    match layout {
        Layout::ChannelsFirst => [WIDTH, WIDTH + 1, WIDTH + 2, CHANNEL, OUTER],
        Layout::ChannelsLast => [CHANNEL, WIDTH, WIDTH + 1, WIDTH + 2, OUTER],
    }
}

fn packed_strides(sizes: [u64; 5], innermost_first: [usize; 5]) -> [u64; 5] {
    let (mut strides, mut stride) = ([0; 5], 1);
    for axis in innermost_first {
        strides[axis] = stride;
        stride *= sizes[axis].max(1);
    }
    strides
}
