//! Cutting a problem into slices along one dimension.

use std::ops::Range;

use crate::Pass;
use crate::conv::problem::border::Border;
use crate::conv::problem::geometry::Axis;
use crate::conv::problem::{CHANNEL, OUTER, Problem, WIDTH};

/// With more slices, launching them would take longer than any workspace is worth.
pub(super) const MAX_SLICES: u64 = 4096;
/// With more shapes of slice, as in very wide padding, planning would take too long.
const MAX_KINDS: usize = 32;
/// Long ranges of channels, or of pixels along the width, are cut at multiples of this. That fills tiles, and keeps
/// every slice aligned.
const GRAIN: u64 = 64;

/// What a problem can be cut along. An index is that of the width, the height or the depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dimension {
    Groups,
    /// The channels of a single group, in the ordinary convolution's input and in its output.
    InputChannels,
    OutputChannels,
    Images,
    /// The input's pixels in a data gradient, and otherwise the output's.
    Pixels(usize),
    /// The same pixels, cut into the interior of the axis's border and what lies on either side.
    Edges(usize),
    Taps(usize),
}

pub(super) struct Cut {
    /// The distinct problems among the slices, each with the number of slices that it stands for.
    pub kinds: Vec<(Problem, u64)>,
    pub slices: Vec<Slice>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slice {
    pub kind: usize,
    /// Where it starts in a run's input, filter and output, in bytes.
    pub offsets: [u64; 3],
    /// The output's first image and channel.
    pub first: [u64; 2],
}

/// What a slice has of the ordinary input, filter and output.
struct Piece {
    /// For each tensor that is cut, the axis and the range along it.
    ranges: [Option<(usize, Range<u64>)>; 3],
    axes: [Axis; 3],
    borders: [Option<Border>; 3],
    groups: u64,
}

impl Dimension {
    pub fn length(self, problem: &Problem) -> u64 {
        let is_data = problem.ordinary_pass() == Pass::Data;
        match self {
            Self::Groups => problem.groups,
            Self::InputChannels => problem.group_inputs(),
            Self::OutputChannels => problem.group_outputs(),
            Self::Images => problem.images(),
            Self::Pixels(i) | Self::Edges(i) if is_data => problem.axes[i].input,
            Self::Pixels(i) | Self::Edges(i) => problem.axes[i].output,
            Self::Taps(i) => problem.axes[i].taps,
        }
    }

    /// Whether a pass sums over it, so that its slices all add to the same result.
    pub fn is_summed(self, pass: Pass) -> bool {
        match self {
            Self::Groups => false,
            Self::InputChannels => pass == Pass::Forward,
            Self::OutputChannels => pass == Pass::Data,
            Self::Images | Self::Pixels(_) | Self::Edges(_) => pass == Pass::Filter,
            Self::Taps(_) => pass != Pass::Filter,
        }
    }

    /// At least `count` ranges that cover it, all but the last equally long. Edges have ranges of their own.
    fn ranges(self, problem: &Problem, count: u64) -> Vec<Range<u64>> {
        let (length, is_data) = (self.length(problem), problem.ordinary_pass() == Pass::Data);
        if let Self::Edges(i) = self
            && let Some(border) = problem.borders[i]
        {
            // The interior comes first, as it has most of the work, and the first slice names the recipe.
            let Range { start, end } = border.interior(is_data);
            return [start..end, 0..start, end..length].into_iter().filter(|range| !range.is_empty()).collect();
        }
        // The slices of a data gradient are alike only if they start in the same phase.
        let phases = |i: usize| if is_data { problem.axes[i].stride } else { 1 };
        let grains = match self {
            Self::InputChannels | Self::OutputChannels => [GRAIN, 8],
            Self::Pixels(0) => [GRAIN.saturating_mul(phases(0)), phases(0)],
            Self::Pixels(i) => [phases(i); 2],
            _ => [1; 2],
        };
        let longest = (length / count).max(1);
        let grain = grains.into_iter().find(|&grain| grain <= longest).unwrap_or(1);
        let each = length.div_ceil(length.div_ceil(longest / grain * grain)).next_multiple_of(grain);
        (0..length.div_ceil(each)).map(|index| index * each..length.min((index + 1) * each)).collect()
    }

    /// None if the range lies wholly in the padding, or is of the taps along an axis with a border.
    fn piece(self, problem: &Problem, range: Range<u64>) -> Option<Piece> {
        let is_data = problem.ordinary_pass() == Pass::Data;
        let cut = |axis: usize, unit: u64| Some((axis, range.start * unit..range.end * unit));
        let &Problem { axes, borders, groups, .. } = problem;
        let mut piece = Piece { ranges: Default::default(), axes, borders, groups };
        piece.ranges = match self {
            Self::Groups => {
                let (inputs, outputs) = (problem.group_inputs(), problem.group_outputs());
                piece.groups = range.end - range.start;
                [cut(CHANNEL, inputs), cut(OUTER, outputs), cut(CHANNEL, outputs)]
            }
            Self::InputChannels => [cut(CHANNEL, 1), cut(CHANNEL, 1), None],
            Self::OutputChannels => [None, cut(OUTER, 1), cut(CHANNEL, 1)],
            Self::Images => [cut(OUTER, 1), None, cut(OUTER, 1)],
            Self::Pixels(i) | Self::Edges(i) => {
                let (inputs, outputs) = cut_pixels(&mut piece.axes[i], &mut piece.borders[i], range, is_data)?;
                [Some((WIDTH + i, inputs)), None, Some((WIDTH + i, outputs))]
            }
            Self::Taps(i) if borders[i].is_some() => return None,
            Self::Taps(i) => {
                let (axis, outputs) = (&mut piece.axes[i], 0..problem.axes[i].output);
                // Without the earlier taps, the windows start later.
                let skipped = range.start * axis.dilation;
                let first = skipped.saturating_sub(axis.before);
                let input = axis.input.checked_sub(first)?;
                *axis = Axis { input, taps: range.end - range.start, before: axis.before + first - skipped, ..*axis };
                // The first slice of a data gradient must write all of it.
                let input = if is_data && range.start == 0 { input } else { axis.inputs_under(&outputs).end };
                *axis = axis.within(&(0..input), &outputs)?;
                [Some((WIDTH + i, first..first + input)), cut(WIDTH + i, 1), None]
            }
        };
        Some(piece)
    }
}

/// Narrows an axis to a `range` of its outputs or, in a data gradient, its inputs. Returns the inputs and the outputs that
/// it then has. A range within the interior of a `border` loses that.
fn cut_pixels(
    axis: &mut Axis,
    border: &mut Option<Border>,
    range: Range<u64>,
    is_data: bool,
) -> Option<(Range<u64>, Range<u64>)> {
    let (whole, first) = border.map_or((*axis, 0), |border| (border.whole, border.first));
    let of_whole = first + range.start..first + range.end;
    let is_in = |interior: Range<u64>| interior.start <= of_whole.start && of_whole.end <= interior.end;
    *border = border.filter(|it| !is_in(it.interior(is_data))).map(|it| Border { first: of_whole.start, ..it });
    if border.is_some() {
        let (inputs, outputs) = if is_data { (range, 0..axis.output) } else { (0..axis.input, range) };
        (axis.input, axis.output) = (inputs.end - inputs.start, outputs.end - outputs.start);
        return Some((inputs, outputs));
    }
    if is_data {
        let outputs = whole.outputs_over(&of_whole);
        *axis = whole.within(&of_whole, &outputs)?;
        Some((range, outputs))
    } else {
        let inputs = whole.inputs_under(&of_whole);
        *axis = whole.within(&inputs, &of_whole)?;
        Some((inputs, range))
    }
}

impl Cut {
    /// At least `count` slices, or one for each index of a shorter dimension. None if there would be too many, or one
    /// would lie wholly in the padding.
    pub fn new(problem: &Problem, dimension: Dimension, count: u64) -> Option<Self> {
        (count.min(dimension.length(problem)) <= MAX_SLICES).then_some(())?;
        let places = problem.ordinary_places();
        let size = |i: usize| if i == places[2] { problem.result_dtype } else { problem.dtype }.size() as u64;

        let (mut cut, mut offset_bits) = (Self { kinds: Vec::new(), slices: Vec::new() }, [0; 3]);
        for range in dimension.ranges(problem, count) {
            let Piece { ranges, axes, borders, groups } = dimension.piece(problem, range)?;
            let (mut kind, mut offsets, mut first) =
                (Problem { axes, borders, groups, ..problem.clone() }, [0; 3], [0; 2]);
            for (i, (tensor, range)) in kind.ordinary_tensors_mut().into_iter().zip(ranges).enumerate() {
                let Some((axis, range)) = range else { continue };
                if i == places[2] && axis < WIDTH {
                    first[axis] = range.start;
                }
                offsets[i] = tensor.narrow(axis, range, size(i));
                offset_bits[i] |= offsets[i];
            }
            let kind = cut.count_kind(kind)?;
            cut.slices.push(Slice { kind, offsets: places.map(|i| offsets[i]), first });
        }
        for (kind, _) in &mut cut.kinds {
            for (tensor, bits) in kind.ordinary_tensors_mut().into_iter().zip(offset_bits) {
                tensor.alignment = 1 << (tensor.alignment | bits).trailing_zeros();
            }
        }
        Some(cut)
    }

    /// Counts one more slice that is this problem, and returns its kind.
    fn count_kind(&mut self, problem: Problem) -> Option<usize> {
        let key = |problem: &Problem| (problem.axes, problem.borders, problem.input.sizes, problem.output.sizes);
        let known = self.kinds.iter().position(|(kind, _)| key(kind) == key(&problem));
        let index = Some(known.unwrap_or(self.kinds.len())).filter(|&index| index < MAX_KINDS)?;
        if known.is_none() {
            self.kinds.push((problem, 0));
        }
        self.kinds[index].1 += 1;
        Some(index)
    }
}
