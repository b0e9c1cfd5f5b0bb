//! Lays a depthwise filter out in groups of lines, for `dp4a`. A thread makes one word.
//!
//! Less its zero point, a weight may need 9 bits. It is then the sum of two or three *parts* that each fit an i8, and every
//! line comes once for each part.

use super::{GROUP_LINES, Line, Spec};
use crate::gemm::epilogue::quantized::Quantized;
use crate::gemm::epilogue::quantized::zero_points::integer;
use crate::prelude::*;

/// A filter as the depthwise kernel reads it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PackedFilter {
    /// By group, tap and channel, a word with an i8 for each line. There are under 2³¹.
    pub weights: Global<[u32; 4]>,
    /// The lines of all groups.
    pub lines: Global<Line>,
    /// The number of groups.
    pub groups: u32,
    /// The lines of a group.
    pub group_lines: u32,
}

/// The argument of [`Pack`]. The grid has a thread for each word.
///
/// Lines go by *phase*, by *piece*, by height, by depth and, outermost, by part. Along the width, a phase is the taps that
/// lie `period` apart, and its pieces each have a line's taps.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The filter as the user gave it.
    pub filter: Global<u8>,
    /// Where it goes.
    pub packed: PackedFilter,
    /// Its strides along the width, height, depth and channels.
    pub strides: [u64; 4],
    /// The pixels from one tap to the next along the width, height and depth.
    pub dilations: [u32; 3],
    /// The input's strides along those.
    pub input_strides: [i32; 3],
    /// The number of phases.
    pub phases: Divisor,
    /// The pieces of a phase, and the filter's height and depth.
    pub extents: [Divisor; 3],
    /// The number of channels.
    pub channels: Divisor,
    /// The taps of a line.
    pub line_taps: Divisor,
    /// The filter's width.
    pub width: u32,
    /// The taps from one of a phase's to its next.
    pub period: u32,
    /// The number of parts.
    pub parts: u32,
    /// Fills the size up to the alignment.
    pub unused: u32,
}

/// The kernel. Its [`Kernel::Spec`] says that it multiplies nothing.
pub struct Pack;

impl Kernel for Pack {
    type Params = Quantized<Params>;
    type Spec = Option<Spec>;
    const SPEC: Self::Spec = None;
    const THREADS: u32 = 128;
    const PDL: bool = true;

    unsafe fn run(arguments: Arguments<'_, Self::Params>) {
        let (p, quantization) = arguments.parts();
        let index = thread::block_idx_x() * Self::THREADS + thread::thread_idx_x();
        let (rest, channel) = p.channels.div_rem(index);
        let (group, tap) = p.line_taps.div_rem(rest);
        thread::launch_dependents_and_wait();
        if group >= p.packed.groups {
            return;
        }
        let (is_unsigned, mut word) = (quantization.pair()[1], 0);
        let zero_point = quantization.zero_points.of_filter(is_unsigned, channel.into());
        for i in 0..GROUP_LINES as u32 {
            let line = group * p.packed.group_lines + i;
            let (rest, phase) = p.phases.div_rem(line);
            let [piece, y, z, part] = digits(&p.extents, rest);
            let place = [phase + (piece * p.line_taps.get() + tap) * p.period, y, z, channel];
            let exists = (i < p.packed.group_lines) & (part < p.parts) & (place[0] < p.width);
            let (mut from, mut bytes) = (p.filter, [zero_point as u32; 4]);
            for axis in 0..4 {
                from = from.offset(u64::from(place[axis]).wrapping_mul(p.strides[axis]));
            }
            from.load_words_if(exists.into(), 1, &mut bytes);
            word |= u32::from(part_of(integer(is_unsigned, bytes[0] as u8) - zero_point, part) as u8) << (8 * i);
            if (tap, channel) == (0, 0) && i < p.packed.group_lines {
                p.packed.lines.offset(line.into()).store(if exists { start_of(p, place) } else { [0, i32::MIN, 0, 0] });
            }
        }
        p.packed.weights.cast::<u32>().offset(index.into()).store(word);
    }
}

/// Each part takes as much of what is left of a weight as fits an i8.
fn part_of(weight: i32, part: u32) -> i32 {
    let in_first = |parts: i32| weight.max(-128 * parts).min(127 * parts);
    in_first(part as i32 + 1) - in_first(part as i32)
}

/// The line whose first tap has this index along the width, height and depth.
fn start_of(p: &Params, tap: [u32; 4]) -> Line {
    let [x, y, z] = [0, 1, 2].map(|i| (tap[i] * p.dilations[i]) as i32);
    [x, y, z, x * p.input_strides[0] + y * p.input_strides[1] + z * p.input_strides[2]]
}
