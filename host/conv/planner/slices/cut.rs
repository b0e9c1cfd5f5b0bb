//! Cutting a problem into slices: runs of images or, if those are too large, bands of one image's outermost axis.

use std::ops::Range;

use crate::conv::problem::geometry::Axis;
use crate::conv::problem::{OUTER, Problem, Tensor, WIDTH};
use crate::problem::strides::span;
use crate::{Operand, Pass};

/// With more, launching them would take longer than any workspace is worth.
const MAX_SLICES: u64 = 4096;
/// With more shapes of band, as in very wide padding, planning would take too long.
const MAX_KINDS: usize = 6;

pub(super) struct Cut {
    /// The problems that the slices are, each with the number of those.
    pub kinds: Vec<(Problem, u64)>,
    pub slices: Vec<Slice>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slice {
    pub kind: usize,
    /// Where it starts in a run's input, filter and output, in bytes.
    pub offsets: [u64; 3],
}

/// A stretch of an axis, and where it starts in the ordinary input and output.
struct Band {
    axis: Axis,
    starts: [u64; 2],
}

impl Cut {
    /// At least `count` slices, unless there would be too many, or one would lie wholly in the padding.
    pub fn new(problem: &Problem, count: u64) -> Option<Self> {
        (count <= MAX_SLICES && problem.operands().iter().all(|tensor| tensor.span > 0)).then_some(())?;
        let (images, is_data) = (problem.images(), problem.ordinary_pass() == Pass::Data);
        let length = |axis: &Axis| if is_data { axis.input } else { axis.output };
        let outermost = problem.axes.iter().rposition(|axis| length(axis) > 1).unwrap_or(0);
        let axis = problem.axes[outermost];
        let bands = match count.div_ceil(images) {
            1 => vec![Band { axis, starts: [0; 2] }],
            bands => {
                let band = |range| if is_data { Band::of_inputs(&axis, range) } else { Band::of_outputs(&axis, range) };
                pieces(length(&axis), bands)?.map(band).collect::<Option<_>>()?
            }
        };

        let (mut cut, mut offset_bits) = (Self { kinds: Vec::new(), slices: Vec::new() }, [0; 2]);
        for images in pieces(images, count.min(images))? {
            for band in &bands {
                let offsets =
                    [(&problem.input, band.starts[0]), (&problem.output, band.starts[1])].map(|(tensor, start)| {
                        (images.start * tensor.step(OUTER) + start * tensor.step(WIDTH + outermost))
                            * problem.element_bytes()
                    });
                offset_bits = [0, 1].map(|i| offset_bits[i] | offsets[i]);
                let kind = cut.count_kind(problem, images.end - images.start, outermost, band.axis)?;
                let offsets = problem.pass.operands().map(|operand| match operand {
                    Operand::Filter => 0,
                    _ => offsets[usize::from((operand == Operand::Output) != problem.transposed)],
                });
                cut.slices.push(Slice { kind, offsets });
            }
        }
        for (kind, _) in &mut cut.kinds {
            for (tensor, bits) in [&mut kind.input, &mut kind.output].into_iter().zip(offset_bits) {
                tensor.alignment = 1 << (tensor.alignment | bits).trailing_zeros();
            }
        }
        Some(cut)
    }

    /// Counts one more slice of so many `images`, with this `axis` as its `outermost`, and returns its kind.
    fn count_kind(&mut self, problem: &Problem, images: u64, outermost: usize, axis: Axis) -> Option<usize> {
        let known = self.kinds.iter().position(|(kind, _)| (kind.images(), kind.axes[outermost]) == (images, axis));
        let index = Some(known.unwrap_or(self.kinds.len())).filter(|&index| index < MAX_KINDS)?;
        if known.is_none() {
            let part = |mut tensor: Tensor, length| {
                (tensor.sizes[OUTER], tensor.sizes[WIDTH + outermost]) = (images, length);
                Some(Tensor { span: span(&tensor.sizes, &tensor.strides)?, ..tensor })
            };
            let mut kind = Problem {
                input: part(problem.input, axis.input)?,
                output: part(problem.output, axis.output)?,
                ..problem.clone()
            };
            kind.axes[outermost] = axis;
            self.kinds.push((kind, 0));
        }
        self.kinds[index].1 += 1;
        Some(index)
    }
}

/// At least `count` pieces of a `length`, all but the last equally long.
fn pieces(length: u64, count: u64) -> Option<impl Iterator<Item = Range<u64>>> {
    let longest = Some(length / count).filter(|&longest| longest > 0)?;
    let each = length.div_ceil(length.div_ceil(longest));
    Some((0..length.div_ceil(each)).map(move |index| index * each..length.min((index + 1) * each)))
}

impl Band {
    /// These outputs, and the inputs under their windows.
    fn of_outputs(axis: &Axis, Range { start, end }: Range<u64>) -> Option<Self> {
        let (first, past) = (start * axis.stride, (end - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1);
        let inputs = first.saturating_sub(axis.before)..past.saturating_sub(axis.before).min(axis.input);
        Self::new(axis, inputs, start..end)
    }

    /// These inputs, and the outputs whose windows reach them.
    fn of_inputs(axis: &Axis, Range { start, end }: Range<u64>) -> Option<Self> {
        let first = (start + axis.before).saturating_sub((axis.taps - 1) * axis.dilation) / axis.stride;
        Self::new(axis, start..end, first..((end - 1 + axis.before) / axis.stride + 1).min(axis.output))
    }

    /// The first window starts no later than the first input.
    fn new(axis: &Axis, inputs: Range<u64>, outputs: Range<u64>) -> Option<Self> {
        (!inputs.is_empty() && !outputs.is_empty()).then(|| Self {
            axis: Axis {
                input: inputs.end - inputs.start,
                before: inputs.start + axis.before - outputs.start * axis.stride,
                output: outputs.end - outputs.start,
                ..*axis
            },
            starts: [inputs.start, outputs.start],
        })
    }
}
