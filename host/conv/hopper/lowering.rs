//! A convolution as a matrix product that TMA can feed, or the reason why it is none.

use warpweft_kernels::ops::conv_hopper::{CHANNELS, ROW_BYTES, Reduction, SLICE_CHANNELS, Spec, Window};
use warpweft_kernels::pipeline::destination::{Destination, Pixels};
use warpweft_kernels::pipeline::epilogue::VECTOR;
use warpweft_kernels::tile::divisor::Divisor;

use crate::conv::geometry::Axis;
use crate::conv::problem::{CHANNEL, OUTER, Problem, Tensor, WIDTH};
use crate::conv::recipe::decline_unless;
use crate::launch::{MapCopy, MapLayout};
use crate::{Operand, Pass};

/// The most that a kernel's 32-bit counts may reach, leaving room for a last tile to overhang.
pub(super) const MAX_COUNT: u64 = Divisor::MAX as u64 - (1 << 16);
/// TMA's unit of addresses and strides.
const GRAIN_BYTES: u64 = 16;
const MAX_STRIDE_BYTES: u64 = (1 << 40) - GRAIN_BYTES;
const MAX_TRAVERSAL_STRIDE: u64 = 8;

/// The product's shape, and the tensors as the kernel walks them. Every count is at most [`MAX_COUNT`].
#[derive(Clone, Debug)]
pub(super) struct Lowering {
    /// The problem, with its pixels merged into one axis where that changes nothing.
    pub problem: Problem,
    /// The rows of the product for each line of the output.
    line: u64,
    /// The taps along the width that one strip serves.
    pub strip_steps: u32,
    /// The bytes from one of the filter's taps to the next.
    tap_bytes: u64,
    /// Whether it is a data gradient. The problem is then the forward pass that mirrors it, with the filter as it was.
    pub backward: bool,
}

impl Lowering {
    /// The lowering with one strip for each tap.
    pub fn new(problem: &Problem) -> Result<Self, String> {
        let backward = problem.ordinary_pass() == Pass::Data;
        let problem = &if backward { mirrored(problem)? } else { problem.clone() };
        let (dtype, channels) = (problem.dtype, problem.group_inputs());
        decline_unless!(dtype.size() == 2, "it takes bf16 and f16, not {dtype}");
        decline_unless!(problem.input.span > 0, "the input is empty");
        decline_unless!(
            problem.groups == 1 || channels.is_multiple_of(SLICE_CHANNELS.into()),
            "a group has {channels} input channels, which is not a multiple of {SLICE_CHANNELS}"
        );
        check_addressing(&problem.input, problem.pass.operands()[0])?;
        check_addressing(&problem.filter, Operand::Filter)?;
        // Outer axes that do nothing are left out, as the fewer axes a map has, the further its taps reach.
        let rank = problem.axes.iter().rposition(|axis| *axis != Axis::UNIT).map_or(1, |last| last + 1);
        let problem = merge_pixels(problem).unwrap_or(Problem { rank, ..*problem });
        let lowering =
            Self { line: problem.axes[0].output, strip_steps: 1, tap_bytes: tap_bytes(&problem)?, backward, problem };
        lowering.check_limits().map(|()| lowering)
    }

    /// The lowering in which a strip serves all taps along the width, if there is one.
    pub fn with_shared_strips(&self) -> Option<Self> {
        let width = self.problem.axes[0];
        if width.stride > 1 || width.taps == 1 || width.output == 1 {
            return None;
        }
        // A window that runs off the end of a line lands in the next line's leading zeros, which serve as its padding.
        let after = (width.output + reach(&width)).saturating_sub(width.before + width.input);
        let line = width.output.max(width.input + width.before.max(after));
        let lowering = Self { line, strip_steps: width.taps.try_into().ok()?, ..self.clone() };
        lowering.check_limits().ok().map(|()| lowering)
    }

    fn check_limits(&self) -> Result<(), String> {
        let problem = &self.problem;
        let lines = problem.pixels() / problem.axes[0].output;
        for (what, count) in [
            ("output pixels", lines.saturating_mul(self.line)),
            ("input channels", problem.input.sizes[CHANNEL]),
            ("output channels", problem.output_channels()),
            ("terms in a sum", problem.taps().saturating_mul(problem.group_inputs().next_multiple_of(CHANNELS.into()))),
            ("pixels along an axis", problem.axes.iter().map(|axis| axis.input).max().unwrap_or(0)),
        ] {
            decline_unless!(count <= MAX_COUNT, "there are {count} {what}, and it counts to {MAX_COUNT}");
        }
        // The bits of a corner or a tap are shared out among the axes.
        let (rank, bits) = (problem.rank, 16 / problem.rank);
        let (corners, farthest_tap) = (-(1 << (bits - 1))..1 << (bits - 1), (1 << bits) - 2);
        for (i, axis) in problem.axes[..rank].iter().enumerate() {
            let (stride, reach, (lower, upper)) = (axis.stride, reach(axis), self.corners(i));
            decline_unless!(
                stride <= MAX_TRAVERSAL_STRIDE,
                "the stride along a spatial axis is {stride}, and TMA allows at most {MAX_TRAVERSAL_STRIDE}"
            );
            decline_unless!(
                reach <= farthest_tap,
                "the filter reaches {reach} pixels past its first tap, and TMA allows at most {farthest_tap} in \
                 {rank}-D"
            );
            decline_unless!(
                corners.contains(&lower) && corners.contains(&upper),
                "the first and last windows start {lower} and {upper} pixels from the input's ends, and TMA allows \
                 {} to {} in {rank}-D",
                corners.start,
                corners.end - 1
            );
        }
        Ok(())
    }

    /// The bounding box of the windows' first pixels along an axis, relative to the input's two ends.
    fn corners(&self, i: usize) -> (i64, i64) {
        let axis = &self.problem.axes[i];
        let positions = if i == 0 { self.line } else { axis.output };
        let tightest = ((positions - 1) * axis.stride + 1) as i64 - (axis.before + axis.input) as i64;
        // Any end short of the next stride gives the same positions.
        (-(axis.before as i64), 0.clamp(tightest, tightest.saturating_add_unsigned(axis.stride - 1)))
    }

    /// The rows of the product.
    pub fn rows(&self) -> u32 {
        (self.problem.pixels() / self.problem.axes[0].output * self.line) as u32
    }

    /// The rows that a strip has beyond its tile's.
    pub fn halo_rows(&self) -> u32 {
        (self.strip_steps - 1) * self.problem.axes[0].dilation as u32
    }

    pub fn channel_blocks(&self) -> u32 {
        self.problem.group_inputs().div_ceil(CHANNELS.into()) as u32
    }

    /// The steps of a whole reduction.
    pub fn steps(&self) -> u32 {
        self.problem.taps() as u32 * self.channel_blocks()
    }

    /// The strips of a whole reduction.
    pub fn strips(&self) -> u32 {
        self.steps() / self.strip_steps
    }

    /// The vectors that cover a group's output channels.
    pub fn group_vectors(&self) -> u32 {
        self.problem.group_outputs().div_ceil(VECTOR as u64) as u32
    }

    pub fn window(&self) -> Window {
        let axes = self.problem.axes;
        Window {
            rank: self.problem.rank as u32,
            padding: axes.map(|axis| axis.before as u32),
            stride: axes.map(|axis| axis.stride as u32),
            dilation: axes.map(|axis| axis.dilation as u32),
            strips: [axes[0].taps as u32 / self.strip_steps, axes[1].taps as u32, axes[2].taps as u32]
                .map(Divisor::new),
        }
    }

    pub fn reduction(&self, part_strips: u32) -> Reduction {
        let group_inputs = self.problem.group_inputs() as u32;
        Reduction {
            strips: self.strips(),
            part_strips,
            strip_steps: self.strip_steps,
            group_inputs,
            first_of_last_block: self.strips() - self.strips() / self.channel_blocks(),
            last_tap: self.problem.taps() as u32 - 1,
            last_slices: ((group_inputs - 1) % CHANNELS + 1).div_ceil(SLICE_CHANNELS),
        }
    }

    /// The output, without its operands.
    pub fn destination(&self) -> Destination {
        let Problem { output, axes, .. } = &self.problem;
        let pixel_axes = [WIDTH, WIDTH + 1, WIDTH + 2, OUTER];
        let whole = |count: u64| count.is_multiple_of(VECTOR as u64);
        let vectors = output.alignment >= GRAIN_BYTES
            && output.strides[CHANNEL] == 1
            && whole(self.problem.group_outputs())
            && pixel_axes.iter().all(|&axis| whole(output.step(axis)));
        Destination {
            epilogue: bytemuck::Zeroable::zeroed(),
            pixel_steps: pixel_axes.map(|axis| output.step(axis)),
            channel_step: output.step(CHANNEL),
            pixels: Pixels {
                extents: [self.line, axes[1].output, axes[2].output].map(|extent| Divisor::new(extent as u32)),
                width: axes[0].output as u32,
                rows: self.rows(),
            },
            group_outputs: self.problem.group_outputs() as u32,
            vectors: vectors.into(),
            plain: 0,
        }
    }

    /// The map that copies a strip for a tile of so many rows.
    pub fn input_map(&self, tile_rows: u32) -> MapLayout {
        let Problem { input, rank, axes, .. } = &self.problem;
        let outer = || (WIDTH..WIDTH + rank).chain([OUTER]);
        let (lower, upper) = (0..*rank).map(|i| self.corners(i)).map(|(low, up)| (low as i32, up as i32)).unzip();
        let strides = axes[..*rank].iter().map(|axis| axis.stride as u32).collect();
        MapLayout {
            element_bytes: 2,
            sizes: [CHANNEL].into_iter().chain(outer()).map(|axis| input.sizes[axis]).collect(),
            byte_strides: outer().map(|axis| byte_stride(input, axis)).collect(),
            swizzle_bytes: ROW_BYTES,
            copy: MapCopy::Im2col { lower, upper, strides, channels: CHANNELS, pixels: tile_rows + self.halo_rows() },
        }
    }

    /// The map from which a kernel copies its panels.
    pub fn filter_map(&self, spec: &Spec) -> MapLayout {
        let filter = &self.problem.filter;
        let [inner, outer] = if self.backward { [spec.copy_columns, CHANNELS] } else { [CHANNELS, spec.columns] };
        MapLayout {
            element_bytes: 2,
            sizes: vec![filter.sizes[CHANNEL], self.problem.taps(), filter.sizes[OUTER]],
            byte_strides: vec![self.tap_bytes, byte_stride(filter, OUTER)],
            swizzle_bytes: 2 * inner,
            copy: MapCopy::Tiled(vec![inner, 1, outer]),
        }
    }
}

/// The pixels from a window's first tap to its last.
fn reach(axis: &Axis) -> u64 {
    (axis.taps - 1) * axis.dilation
}

/// The forward pass that a data gradient at stride 1 is, once its taps are reversed and its channels exchanged.
fn mirrored(problem: &Problem) -> Result<Problem, String> {
    let mut axes = problem.axes;
    for axis in &mut axes {
        decline_unless!(axis.stride == 1, "it takes data gradients at stride 1 only");
        let before = reach(axis).checked_sub(axis.before).ok_or("the padding is wider than the filter's reach")?;
        *axis = Axis { input: axis.output, output: axis.input, before, ..*axis };
    }
    Ok(Problem { axes, input: problem.output, output: problem.input, transposed: !problem.transposed, ..*problem })
}

/// A stride for a tensor map, which wants a legal one even where it is never taken.
fn byte_stride(tensor: &Tensor, axis: usize) -> u64 {
    if tensor.sizes[axis] > 1 { 2 * tensor.strides[axis] } else { GRAIN_BYTES }
}

fn check_addressing(tensor: &Tensor, operand: Operand) -> Result<(), String> {
    decline_unless!(
        tensor.sizes[CHANNEL] == 1 || tensor.strides[CHANNEL] == 1,
        "the {operand}'s channels are not innermost in memory"
    );
    decline_unless!(
        tensor.alignment >= GRAIN_BYTES,
        "the {operand} is aligned to {} bytes, and TMA needs {GRAIN_BYTES}",
        tensor.alignment
    );
    for bytes in [OUTER, WIDTH, WIDTH + 1, WIDTH + 2].map(|axis| byte_stride(tensor, axis)) {
        decline_unless!(
            bytes.is_multiple_of(GRAIN_BYTES) && (1..=MAX_STRIDE_BYTES).contains(&bytes),
            "a memory stride of the {operand} is {bytes} bytes, and TMA needs a positive multiple of {GRAIN_BYTES} \
             under 2^40"
        );
    }
    Ok(())
}

/// The one stride that walks all of these axes in turn, if there is one.
fn merged_stride(tensor: &Tensor, axes: &[usize]) -> Option<u64> {
    let mut moving = axes.iter().copied().filter(|&axis| tensor.sizes[axis] > 1).peekable();
    let first = moving.peek().map_or(GRAIN_BYTES / 2, |&axis| tensor.strides[axis]);
    moving
        .try_fold(first, |next, axis| (tensor.strides[axis] == next).then(|| next * tensor.sizes[axis]))
        .map(|_| first)
}

fn tap_bytes(problem: &Problem) -> Result<u64, String> {
    let stride = merged_stride(&problem.filter, &[WIDTH, WIDTH + 1, WIDTH + 2]);
    stride.map(|stride| 2 * stride).ok_or_else(|| "the filter's taps are not evenly spaced in memory".into())
}

/// A pointwise problem over evenly spaced pixels, as one long line.
fn merge_pixels(problem: &Problem) -> Option<Problem> {
    let pointwise = |axis: &Axis| *axis == Axis { input: axis.output, output: axis.output, ..Axis::UNIT };
    let pixels = problem.axes.iter().all(pointwise).then(|| problem.pixels())?;
    let merge = |tensor: &Tensor| {
        let stride = merged_stride(tensor, &[WIDTH, WIDTH + 1, WIDTH + 2, OUTER])?;
        let (sizes, strides) = ([1, tensor.sizes[CHANNEL], pixels, 1, 1], [0, tensor.strides[CHANNEL], stride, 0, 0]);
        Some(Tensor { sizes, strides, ..*tensor })
    };
    Some(Problem {
        rank: 1,
        axes: [Axis { input: pixels, output: pixels, ..Axis::UNIT }, Axis::UNIT, Axis::UNIT],
        input: merge(&problem.input)?,
        output: merge(&problem.output)?,
        ..*problem
    })
}
