//! Depthwise convolution of 8-bit integers with channels last, on `dp4a`.
//!
//! A thread has [`POSITIONS`] positions along the width, of the four channels in a word. As in the
//! [kernel for floats](super::depthwise), they are so far apart that some taps along the width meet the same pixels,
//! shifted by one. A *line* is up to `TAPS` such taps, at one height and depth. `dp4a` adds the products of four lines at
//! once: a thread loads the same column of each, and transposes those words into one for each channel, which all the taps use.
//!
//! A launch before [packs](pack) the filter to match, less its zero point. Padding is loaded as the input's zero point.

pub mod pack;

use crate::gemm::epilogue::destination::{RowOffset, Vectors};
use crate::gemm::epilogue::fusion::Epilogue;
use crate::gemm::epilogue::quantized::Quantized;
use crate::gemm::epilogue::quantized::block::{Block, CHANNELS};
use crate::instr::bytes::{dot, permute};
use crate::prelude::*;
use crate::tile::math::Int8;

/// The positions of a thread.
pub const POSITIONS: usize = 8;
const HALF: usize = POSITIONS / 2;
/// The most lines in a *group*, whose products are added at once.
pub const GROUP_LINES: usize = 4;
/// The most taps in a line.
const MAX_TAPS: usize = 7;

/// Where a line starts: the pixels from a window's corner along the width, height and depth, and the bytes in the input.
/// One that only fills up a group has a height that lies in no input.
pub type Line = [i32; 4];

/// One spatial axis, whose padded pixels number under 2²⁹.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Axis {
    /// The output's stride in elements.
    pub output_stride: u64,
    /// The threads along it.
    pub threads: Divisor,
    /// The pixels from one window to the next.
    pub stride: u32,
    /// The pixels by which the first window starts before the input.
    pub padding: u32,
    /// The input's size.
    pub pixels: u32,
    /// The input's stride. A padded image spans under 2 GiB.
    pub input_stride: i32,
    /// Fills the size up to the alignment.
    pub unused: u32,
}

/// The argument of [`Depthwise`]. The grid has its `threads`, which are fewer than 2³¹.
///
/// The channels of the input and the output are contiguous, in aligned fours.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result, and what is fused into it.
    pub epilogue: Epilogue,
    /// The input.
    pub input: Global<u8>,
    /// The packed filter.
    pub filter: pack::PackedFilter,
    /// The strides from one image to the next, in the input and in the output.
    pub image_strides: [u64; 2],
    /// Width, height and depth.
    pub axes: [Axis; 3],
    /// The positions from one of a thread's to its next. So many neighbouring threads interleave theirs.
    pub spacing: Divisor,
    /// The output's width.
    pub width: u32,
    /// The threads along the channels, which are innermost.
    pub channel_words: Divisor,
    /// The number of threads.
    pub threads: u32,
}

/// What the planner knows of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    /// The lines of a group.
    pub lines: u32,
    /// The taps of a line.
    pub taps: u32,
}

/// The kernel for groups of `LINES` lines of `TAPS` taps.
pub struct Depthwise<const LINES: usize, const TAPS: usize>;

impl<const LINES: usize, const TAPS: usize> Kernel for Depthwise<LINES, TAPS> {
    type Params = Quantized<Params>;
    type Spec = Option<Spec>;
    const SPEC: Self::Spec = Some(Spec { lines: LINES as u32, taps: TAPS as u32 });
    const THREADS: u32 = 128;
    const RESIDENT_BLOCKS: u32 = if TAPS > 5 { 3 } else { 4 };
    const PDL: bool = true;

    unsafe fn run(arguments: Arguments<'_, Self::Params>) {
        const { assert!(matches!(LINES, 3 | GROUP_LINES) && TAPS <= MAX_TAPS) };
        let (p, quantization) = arguments.parts();
        let thread = thread::block_idx_x() * Self::THREADS + thread::thread_idx_x();
        let (rest, word) = p.channel_words.div_rem(thread.min(p.threads - 1));
        let [x, y, z, image] = digits(&[p.axes[0].threads, p.axes[1].threads, p.axes[2].threads], rest);
        let (tile, phase) = p.spacing.div_rem(x);
        let (position, channel) = ([tile * POSITIONS as u32 * p.spacing.get() + phase, y, z], CHANNELS as u32 * word);
        let corner = array::from_fn(|i| (position[i] * p.axes[i].stride).wrapping_sub(p.axes[i].padding) as i32);
        let mut input = p.input.offset(u64::from(image) * p.image_strides[0] + u64::from(channel));
        let mut offset = u64::from(image) * p.image_strides[1];
        for i in 0..3 {
            input = input.strided(corner[i], p.axes[i].input_stride);
            offset = offset.wrapping_add(u64::from(position[i]).wrapping_mul(p.axes[i].output_stride));
        }

        thread::launch_dependents_and_wait();
        let window =
            Window { input, corner, word, padding: u32::from(quantization.zero_points.input as u8) * 0x0101_0101 };
        let acc = if quantization.pair()[0] { Self::sum::<true>(p, &window) } else { Self::sum::<false>(p, &window) };

        let step = u64::from(p.spacing.get()).wrapping_mul(p.axes[0].output_stride);
        let row = |i: u32| {
            let is_kept = (thread < p.threads) & (position[0] + i * p.spacing.get() < p.width);
            if is_kept { RowOffset(offset.wrapping_add(u64::from(i).wrapping_mul(step))) } else { RowOffset::DROPPED }
        };
        // The epilogue of all positions at once would need more registers than the sums do.
        let ([mut half, second], mut first_row, mut amax) =
            (bytemuck::cast::<_, [[f32; HALF * CHANNELS]; 2]>(acc), 0, 0.0f32);
        loop {
            let (rows, channel, channels) =
                (array::from_fn(|i| row(first_row + i as u32)), channel.into(), CHANNELS as u32);
            let block = Block::<HALF> { rows, channel, channels, channel_stride: 1, vectors: Vectors::OF_FOUR_COLUMNS };
            amax = amax.max(block.finish::<Int8, _>(Self::TIER, (&p.epilogue, quantization), half));
            if first_row != 0 {
                return quantization.record_amax(amax);
            }
            (half, first_row) = (second, opaque(HALF as u32));
        }
    }
}

/// The window of a thread's first position.
struct Window {
    /// The address of the thread's channels at its corner, which may be padding.
    input: Global<u8>,
    corner: [i32; 3],
    /// The thread's index along the channels.
    word: u32,
    /// What four channels of padding hold.
    padding: u32,
}

impl<const LINES: usize, const TAPS: usize> Depthwise<LINES, TAPS> {
    /// The thread's sums, by position and channel, of an input that `IS_UNSIGNED` or not.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and the filter has been packed.
    unsafe fn sum<const IS_UNSIGNED: bool>(p: &Params, window: &Window) -> [[i32; CHANNELS]; POSITIONS] {
        // `excess` is the sum of a window of padding, which is what the input's zero point adds.
        let (mut acc, mut excess) = ([[0; CHANNELS]; POSITIONS], [0; CHANNELS]);
        for group in 0..p.filter.groups {
            let weights: [[u32; CHANNELS]; TAPS] = array::from_fn(|tap| {
                p.filter
                    .weights
                    .offset(((group * TAPS as u32 + tap as u32) * p.channel_words.get() + window.word).into())
                    .load()
            });
            let mut lines = [[0; POSITIONS + MAX_TAPS - 1]; GROUP_LINES];
            for line in 0..LINES {
                Self::load_line(
                    p,
                    window,
                    p.filter.lines.offset((group * LINES as u32 + line as u32).into()).load(),
                    &mut lines[line],
                );
            }
            for column in 0..POSITIONS + TAPS - 1 {
                let channels = transposed::<LINES>(array::from_fn(|line| lines[line][column]));
                for i in 0..TAPS * CHANNELS {
                    let (tap, c) = (i / CHANNELS, i % CHANNELS);
                    if tap <= column && column - tap < POSITIONS {
                        acc[column - tap][c] = dot(IS_UNSIGNED, channels[c], weights[tap][c], acc[column - tap][c]);
                    }
                }
            }
            for i in 0..TAPS * CHANNELS {
                excess[i % CHANNELS] =
                    dot(IS_UNSIGNED, window.padding, weights[i / CHANNELS][i % CHANNELS], excess[i % CHANNELS]);
            }
        }
        if window.padding != 0 {
            for i in 0..POSITIONS * CHANNELS {
                acc[i / CHANNELS][i % CHANNELS] = acc[i / CHANNELS][i % CHANNELS].wrapping_sub(excess[i % CHANNELS]);
            }
        }
        acc
    }

    /// Loads the `pixels` under a `line` at all of the thread's positions.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds.
    unsafe fn load_line(p: &Params, window: &Window, line: Line, pixels: &mut [u32]) {
        let [x, y, z] = [0, 1, 2].map(|i| window.corner[i].wrapping_add(line[i]) as u32);
        // A pixel before the input has wrapped, so one comparison finds both sides.
        let width = opaque(if (y < p.axes[1].pixels) & (z < p.axes[2].pixels) { p.axes[0].pixels } else { 0 });
        let (first, step) = (window.input.strided(line[3], 1).cast::<u32>(), p.spacing.get() * p.axes[0].stride);
        let bytes = (step as i32).wrapping_mul(p.axes[0].input_stride);
        for column in 0..POSITIONS + TAPS - 1 {
            let (exists, mut words) = (x.wrapping_add(column as u32 * step) < width, [window.padding; 4]);
            first.strided(column as i32, bytes).load_words_if(exists.into(), 1, &mut words);
            pixels[column] = words[0];
        }
    }
}

/// Takes a word of channels for each line to a word of lines for each channel. With three, the last byte is arbitrary.
fn transposed<const LINES: usize>([a, b, c, d]: [u32; GROUP_LINES]) -> [u32; CHANNELS] {
    let (ab_low, ab_high) = (permute(a, b, 0x5140), permute(a, b, 0x7362));
    if LINES == 3 {
        return [
            permute(ab_low, c, 0x410),
            permute(ab_low, c, 0x532),
            permute(ab_high, c, 0x610),
            permute(ab_high, c, 0x732),
        ];
    }
    let (cd_low, cd_high) = (permute(c, d, 0x5140), permute(c, d, 0x7362));
    [
        permute(ab_low, cd_low, 0x5410),
        permute(ab_low, cd_low, 0x7632),
        permute(ab_high, cd_high, 0x5410),
        permute(ab_high, cd_high, 0x7632),
    ]
}
