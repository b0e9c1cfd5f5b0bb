//! A pass of a convolution as a GEMM.

use warpweft_kernels::gemm::epilogue::destination::Channels;
use warpweft_kernels::instr::mma::Format;
use warpweft_kernels::ops::conv::window::Window;

use super::check_counts;
use super::fold::Unfolded;
use crate::EpilogueKind;
use crate::conv::families::prelude::*;
use crate::families::repack::Repack;

/// For each group, the product of A, which is gathered tap by tap, and B.
///
/// | Pass | A | B | M | K | N |
/// |---|---|---|---|---|---|
/// | fprop | input | filter | positions | taps, input channels | output channels |
/// | dgrad | output's gradient | filter | phases, positions | taps, output channels | input channels |
/// | wgrad | input | output's gradient | taps, input channels | positions | output channels |
///
/// No operand is empty, and every count along one axis of the GEMM or of a view is at most [`MAX_COUNT`].
#[derive(Clone, Debug)]
pub(in crate::conv) struct Gemm {
    /// The pass of the ordinary convolution.
    pub pass: Pass,
    /// The operands' type.
    pub dtype: DType,
    pub groups: u64,
    /// Width, height and depth. Where nothing but the order of the pixels matters, they are all along the width.
    pub dims: [WindowDim; 3],
    pub a: View,
    /// A filter has the GEMM's columns as its outer axis.
    pub b: View,
    pub result: View,
    pub result_dtype: DType,
    /// What messages call A and B.
    pub(super) names: [&'static str; 2],
    pub repacking: Repack,
    /// The factor by which chains of additions must be shorter than usual. See [`Problem::chain_divisor`].
    pub chain_divisor: u32,
    pub precision: Precision,
    /// The epilogue to estimate for.
    pub epilogue: EpilogueKind,
    /// Whether the kernel must have statistics.
    pub has_statistics: bool,
    /// Which of the result's columns is which of the bias's channels.
    pub(super) channels: Channels,
    /// Whether it computes only the phases up to the last with taps, which a second launch interleaves into the result.
    pub(super) is_interleaved: bool,
    /// The problem's result, if this GEMM's columns hold all phases.
    pub(super) unfolded: Option<Unfolded>,
    /// Whether the taps along the width count as channels.
    pub(super) is_folded: bool,
    /// Whether a run's `filter` is A.
    pub is_swapped: bool,
}

impl Gemm {
    /// The GEMM of the operands where they are.
    pub fn new(problem: &Problem) -> Result<Self, String> {
        decline_unless!(problem.operands().iter().all(|tensor| tensor.span > 0), "an operand is empty");

        let (pass, groups, size) = (problem.ordinary_pass(), problem.groups, problem.element_bytes());
        let [input, output] = [&problem.input, &problem.output].map(|tensor| View::of(tensor, CHANNEL, groups, size));
        let filter = View::of(&problem.filter, OUTER, groups, size);
        let [a, b, result] = match pass {
            Pass::Forward => [input, filter, output],
            Pass::Data => [output, filter.exchanged(OUTER, CHANNEL), input],
            Pass::Filter => [input, output, filter],
        };
        let names = problem.pass.operand_names();
        let is_swapped = problem.swaps_operands();
        let window = if pass == Pass::Data { WindowDim::backward_in_phases } else { WindowDim::forward };
        let gemm = Self {
            pass,
            dtype: problem.dtype,
            groups,
            dims: problem.axes.each_ref().map(window),
            a,
            b,
            result: View { element_bytes: problem.result_dtype.size() as u64, ..result },
            result_dtype: problem.result_dtype,
            names: if is_swapped { [names[1], names[0]] } else { [names[0], names[1]] },
            repacking: Repack::default(),
            chain_divisor: problem.chain_divisor,
            precision: problem.precision,
            epilogue: problem.epilogue.unwrap_or_default(),
            has_statistics: problem.carried.is_some(),
            channels: Channels::COLUMNS,
            is_interleaved: false,
            unfolded: None,
            is_folded: false,
            is_swapped,
        };
        gemm.check_axes()?;
        let [inner, taps] = problem.taps_in_channels.map(|count| count as u32);
        Ok(Self { channels: Channels::of_taps(inner, taps), ..gemm }.without_skipped_pixels().merged())
    }

    /// The same GEMM, with axes of B merged.
    pub fn with_b(&self, b: View) -> Self {
        Self { b, ..self.clone() }
    }

    /// Wgrad's result as that of a pointwise filter, if the taps of all its channels are evenly spaced.
    pub fn with_taps_in_channels(&self) -> Option<Self> {
        let result = self.result.merged(&[WIDTH, WIDTH + 1, WIDTH + 2, CHANNEL])?.exchanged(WIDTH, CHANNEL);
        let mut flat = Self { result, dims: [WindowDim::pointwise(1); 3], ..self.clone() };
        flat.a.sizes[CHANNEL] = result.sizes[CHANNEL];
        Some(flat)
    }

    /// The same GEMM with its images along the depth, if it has no depth and each image has only one position.
    pub fn with_images_as_depth(&self) -> Option<Self> {
        let depth = SPATIAL[2];
        let has_no_depth = self.dims[2] == WindowDim::pointwise(1);
        (has_no_depth && self.images() > 1 && self.positions() == self.images()).then(|| {
            let mut deep = Self { a: self.a.exchanged(OUTER, depth), ..self.clone() };
            let other = if self.pass == Pass::Filter { &mut deep.b } else { &mut deep.result };
            (*other, deep.dims[2]) = (other.exchanged(OUTER, depth), WindowDim::pointwise(self.images()));
            deep
        })
    }

    /// Whether its phases alternate along a line that is contiguous in the result.
    fn has_alternating_phases(&self) -> bool {
        self.dims[0].phases > 1 && self.result.strides[WIDTH] == 1
    }

    /// The same GEMM with a launch that interleaves its phases, if they alternate along a contiguous line.
    pub(super) fn interleaved(&self) -> Option<Self> {
        self.has_alternating_phases().then(|| Self { is_interleaved: true, ..self.clone() })
    }

    fn check_axes(&self) -> Result<(), String> {
        let along_axes = |count: fn(&WindowDim) -> u64| self.dims.iter().map(count).max().unwrap_or(0);
        let phases = along_axes(|dim| dim.phases);
        decline_unless!(
            phases <= WindowDim::MAX_PHASES,
            "the stride is {phases}, and it allows {}",
            WindowDim::MAX_PHASES
        );

        let span = |dim: &WindowDim| {
            let walked = dim.positions.saturating_mul(dim.stride).saturating_add(dim.taps * dim.dilation);
            walked.max(dim.pixels).saturating_add(dim.lower.unsigned_abs())
        };
        check_counts([
            ("images", self.images()),
            ("channels", self.groups * self.channels().max(self.columns())),
            ("taps", self.taps()),
            ("pixels along a padded axis", along_axes(span)),
        ])
    }

    /// Checks the counts that run over all images, as the rows of a matrix do.
    pub fn check_rows(&self) -> Result<(), String> {
        let pixels = self.a.elements() / self.channels();
        check_counts([("positions", self.positions().saturating_mul(self.phases())), ("pixels", pixels)])
    }

    /// Turns the stride of an axis with one tap into one in memory, so that no copy moves pixels that nothing reads.
    fn without_skipped_pixels(mut self) -> Self {
        for (dim, axis) in self.dims.iter_mut().zip(SPATIAL) {
            if dim.taps == 1 && dim.lower == 0 && dim.stride > 1 {
                let pixels = self.a.sizes[axis].div_ceil(dim.stride);
                self.a.strides[axis] = if pixels > 1 { self.a.strides[axis] * dim.stride } else { 0 };
                (self.a.sizes[axis], dim.pixels, dim.stride) = (pixels, pixels, 1);
            }
        }
        self
    }

    /// Puts a pointwise GEMM's pixels on one line for each image or, if they are evenly spaced, for all. Where only
    /// those of a plane are, as in a slice of a clip, each plane counts as an image.
    pub(super) fn merged(mut self) -> Self {
        if !self.dims.iter().all(WindowDim::is_pointwise) || self.unfolded.is_some() {
            return self;
        }
        let [width, height, depth] = SPATIAL;
        let by_planes =
            |view: &View| Some(view.merged(&[width, height])?.merged(&[depth, OUTER])?.exchanged(depth, OUTER));
        if self.merge(View::flattened) || self.merge(by_planes) {
            self.merge(|view| view.merged(&[width, OUTER]));
        }
        self
    }

    /// Merges axes of a pointwise GEMM's two tensors that have pixels, and says whether both allowed it.
    fn merge(&mut self, merged: impl Fn(&View) -> Option<View>) -> bool {
        let other = if self.pass == Pass::Filter { &mut self.b } else { &mut self.result };
        let a = merged(&self.a).filter(|view| view.sizes[WIDTH].max(view.sizes[OUTER]) <= MAX_COUNT);
        let Some(both) = a.zip(merged(other)) else { return false };
        (self.a, *other) = both;
        self.dims = SPATIAL.map(|axis| WindowDim::pointwise(self.a.sizes[axis]));
        true
    }

    /// A clause for a recipe's description that tells a folded GEMM from the other.
    pub fn form(&self) -> &'static str {
        if self.is_folded { ", width folded" } else { "" }
    }

    /// Whether the operands have 8 bits. Their kernels write any result but no partials, and have no MN-major tiles.
    pub fn is_quantized(&self) -> bool {
        self.dtype.size() == 1
    }

    /// What the tensor cores see. A kernel of 8-bit operands is listed under the first of its two formats.
    pub fn format(&self) -> Format {
        match self.dtype {
            DType::Bf16 => Format::Bf16,
            DType::F16 => Format::F16,
            DType::F32 | DType::F64 => Format::Tf32,
            DType::E4m3 | DType::E5m2 => Format::E4m3,
            DType::I8 | DType::U8 => Format::I8,
            other => unreachable!("{other} has no format"),
        }
    }

    /// The spatial axes up to the last that does anything.
    pub fn rank(&self) -> usize {
        self.dims.iter().rposition(|dim| *dim != WindowDim::pointwise(1)).map_or(1, |last| last + 1)
    }

    pub fn images(&self) -> u64 {
        self.a.sizes[OUTER]
    }

    /// A's channels in a group.
    pub fn channels(&self) -> u64 {
        self.a.sizes[CHANNEL]
    }

    /// The columns of a group.
    pub fn columns(&self) -> u64 {
        self.result.sizes[self.column_axis()]
    }

    /// The result's axis of columns, which the groups divide.
    pub fn column_axis(&self) -> usize {
        if self.pass == Pass::Filter { OUTER } else { CHANNEL }
    }

    /// The same GEMM, whose result is packed with its axes in this order, innermost first.
    pub fn with_packed_result(&self, order: [usize; 5]) -> Self {
        let (mut sizes, axis) = (self.result.sizes, self.column_axis());
        sizes[axis] *= self.groups;
        let result = View::of(&Tensor::packed_in_order(sizes, order), axis, self.groups, self.result.element_bytes);
        Self { result, ..self.clone() }
    }

    /// The taps of all phases.
    pub fn taps(&self) -> u64 {
        self.dims.iter().map(|dim| dim.taps).product()
    }

    /// The positions of one phase, over all images.
    pub fn positions(&self) -> u64 {
        self.images() * self.dims.iter().map(|dim| dim.positions).product::<u64>()
    }

    /// The phases that the GEMM computes along each axis. Each has pixels.
    pub fn phases_by_axis(&self) -> [u64; 3] {
        let phases = |dim: &WindowDim| if self.is_interleaved { dim.phases_with_taps() } else { dim.phases };
        std::array::from_fn(|i| phases(&self.dims[i]).min(self.result.sizes[WIDTH + i]))
    }

    /// Whether every tap belongs to a phase that the GEMM computes.
    pub fn has_every_tap(&self) -> bool {
        self.dims.iter().zip(self.phases_by_axis()).all(|(dim, phases)| dim.phases_with_taps() <= phases)
    }

    /// The share of the computed phases that have a tap.
    pub fn share_of_phases_with_taps(&self) -> f64 {
        let share = |(dim, phases): (&WindowDim, u64)| (dim.phases_with_taps() as f64 / phases as f64).min(1.0);
        self.dims.iter().zip(self.phases_by_axis()).map(share).product()
    }

    /// Whether it is a wgrad whose channels are not contiguous, as in a channels-first one of several taps.
    pub fn has_taps_closest(&self) -> bool {
        self.pass == Pass::Filter && self.result.strides[CHANNEL] > 1
    }

    /// Whether the accumulators of so many `splits` go through the workspace. A kernel of 16 bits or more writes only its
    /// operands' type.
    pub fn has_partials(&self, splits: u64) -> bool {
        splits > 1 || (self.result_dtype != self.dtype && !self.is_quantized())
    }

    /// The phases that the GEMM computes.
    pub fn phases(&self) -> u64 {
        self.phases_by_axis().iter().product()
    }

    /// The rows of one phase, if a line of positions, or a box of wgrad's channels, takes `line` of them.
    pub fn rows(&self, line: u64) -> u64 {
        let lines = match self.pass {
            Pass::Filter => self.channels().div_ceil(line) * self.taps(),
            _ => self.positions() / self.dims[0].positions,
        };
        lines.saturating_mul(line)
    }

    /// The bytes that the main launch reads, of A, B and a named residual, and those that it writes.
    pub fn bytes_read_and_written(&self) -> [f64; 2] {
        let phases: u64 = (0..3).map(|i| self.dims[i].phases.min(self.result.sizes[WIDTH + i])).product();
        let held = if self.is_interleaved { self.phases() as f64 / phases as f64 } else { 1.0 };
        let written = held * self.result.bytes(self.groups);
        let residual = if self.epilogue.has_residual { written } else { 0.0 };
        [self.a.bytes(self.groups) + self.b.bytes(self.groups) + residual, written]
    }

    /// The least time of repacking an A whose channels are not contiguous, unless the GEMM is pointwise.
    pub fn least_repacking_us(&self, target: &Target) -> f64 {
        let is_copied = !self.a.has_vectors_along(CHANNEL) && !self.dims.iter().all(WindowDim::is_pointwise);
        if is_copied { 2.0 * self.a.bytes(self.groups) / target.bytes_per_us } else { 0.0 }
    }

    /// The least time of interleaving phases, or of storing each one's pixels between the others'.
    pub fn least_interleaving_us(&self, target: &Target) -> f64 {
        if !self.is_interleaved && !self.has_alternating_phases() {
            return 0.0;
        }
        0.75 * (self.bytes_read_and_written()[1] + self.result.bytes(self.groups)) / target.bytes_per_us
    }

    /// The elements from a filter's start to its first tap in the window's order, and from each to the next.
    pub fn tap_strides(&self) -> (u64, [i64; 3]) {
        let strides = SPATIAL.map(|axis| self.b.strides[axis] as i64);
        if self.pass != Pass::Data {
            return (0, strides);
        }
        let last_tap = SPATIAL.iter().map(|&axis| (self.b.sizes[axis] - 1) * self.b.strides[axis]).sum();
        (last_tap, strides.map(|stride| -stride))
    }

    /// The kernels' form of the window. It counts a filter's taps as [`View::flattened`] does.
    pub fn window(&self) -> Window {
        let (first_tap, mut stride) = if self.pass == Pass::Data { (self.taps() as u32 - 1, -1) } else { (0, 1) };
        let axes = self.dims.map(|dim| {
            let axis = dim.for_kernel(stride);
            stride *= dim.taps as i32;
            axis
        });
        Window { axes, first_tap, has_phases: self.dims.iter().any(|dim| dim.phases > 1).into() }
    }
}
