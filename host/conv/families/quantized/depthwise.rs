//! Recipes for the depthwise kernels of 8-bit integers.

use warpweft_kernels::gemm::epilogue::quantized::block::CHANNELS;
use warpweft_kernels::ops::conv::quantized_depthwise::pack::{self, PackedFilter};
use warpweft_kernels::ops::conv::quantized_depthwise::{Axis, Line, POSITIONS, Params, Spec};
use warpweft_kernels::table::quantized_depthwise::ROWS;

use crate::conv::families::gemm::{check_counts, greatest_common_divisor};
use crate::conv::families::prelude::*;

pub(super) fn search(request @ &Request { problem, target, .. }: &Request, search: &mut Search) -> Result<(), String> {
    let Some([_, weights]) = problem.centred_ranges() else { return Err("it does not take FP8".into()) };
    decline_unless!(
        [problem.group_inputs(), problem.group_outputs()] == [1, 1] && !problem.transposed,
        "it takes one channel on each side of a group, and no transposed layer"
    );
    request.gemm()?;
    let has_words = |(tensor, dtype): (&Tensor, DType)| {
        View::of(tensor, CHANNEL, problem.groups, dtype.size() as u64).has_channel_vectors(CHANNELS as u64)
    };
    decline_unless!(
        problem.groups.is_multiple_of(CHANNELS as u64)
            && [(&problem.input, problem.dtype), (&problem.output, problem.result_dtype)].into_iter().all(has_words),
        "the channels are not contiguous in aligned fours"
    );

    let (width, parts) =
        (problem.axes[0], weights.start().unsigned_abs().div_ceil(128).max(weights.end().unsigned_abs().div_ceil(127)));
    let common = greatest_common_divisor(width.stride, width.dilation);
    let (period, spacing) = (width.stride / common, width.dilation / common);
    let mut tilings = search.draft();
    for row in target.rows(ROWS) {
        let Some(spec) = row.spec else { continue };
        let tiling = Tiling { problem, entry: &row.entry, spec, period, spacing, parts: parts.into() };
        tiling.check()?;
        tilings.offer(Cost { us: tiling.estimate_us(target), bytes: tiling.workspace().iter().sum() }, tiling);
    }
    search.adopt(tilings, |tiling| Some(tiling.recipe()));
    Ok(())
}

/// A depthwise problem on one kernel.
#[derive(Clone, Copy)]
struct Tiling<'a> {
    problem: &'a Problem,
    entry: &'static Entry,
    spec: Spec,
    /// The taps from one of a line's to its next.
    period: u64,
    /// The positions from one of a thread's to its next.
    spacing: u64,
    /// The bytes that it takes to add up to any weight less its zero point.
    parts: u64,
}

impl Tiling<'_> {
    /// The phases of the taps along the width, the lines of each, and the filter's height and depth.
    fn line_counts(&self) -> [u64; 4] {
        let [width, height, depth] = self.problem.axes.map(|axis| axis.taps);
        [width.min(self.period), width.div_ceil(self.period).div_ceil(self.spec.taps.into()), height, depth]
    }

    fn groups(&self) -> u64 {
        (self.line_counts().iter().product::<u64>() * self.parts).div_ceil(self.spec.lines.into())
    }

    /// The words of the packed filter.
    fn words(&self) -> u64 {
        (self.groups() * u64::from(self.spec.taps)).saturating_mul(self.problem.groups)
    }

    /// The bytes of the packed filter's weights, and of its lines.
    fn workspace(&self) -> [u64; 2] {
        [4 * self.words(), self.groups() * u64::from(self.spec.lines) * size_of::<Line>() as u64].map(memory::aligned)
    }

    /// The threads along the width, height and depth.
    fn axis_threads(&self) -> [u64; 3] {
        let [width, height, depth] = self.problem.axes.map(|axis| axis.output);
        [width.div_ceil(POSITIONS as u64 * self.spacing) * self.spacing, height, depth]
    }

    fn threads(&self) -> u64 {
        self.axis_threads()
            .into_iter()
            .fold(self.problem.images() * self.problem.groups / CHANNELS as u64, u64::saturating_mul)
    }

    fn check(&self) -> Result<(), String> {
        let Problem { axes, input, .. } = self.problem;
        let columns = POSITIONS as u64 + u64::from(self.spec.taps);
        let overhang = |i: usize| if i == 0 { (2 * columns * self.spacing).saturating_mul(axes[0].stride) } else { 0 };
        let reaches = [0, 1, 2].map(|i| axes[i].reach(axes[i].output).max(axes[i].input).saturating_add(overhang(i)));
        let bytes: f64 = (0..3).map(|i| reaches[i] as f64 * input.used_stride(WIDTH + i) as f64).sum();
        decline_unless!(
            reaches.iter().all(|&reach| reach < MAX_REACH) && bytes <= MAX_COUNT as f64,
            "a padded image passes 2 GiB, or a padded axis 2^29 pixels"
        );
        check_counts([("threads", self.threads()), ("packed weights", self.words())])
    }

    /// It counts a thread's instructions, at the rates that were fitted for the depthwise kernels of floats.
    fn estimate_us(&self, target: &Target) -> f64 {
        const LOAD_INSTRUCTIONS: f64 = 5.0;
        const RESULT_INSTRUCTIONS: f64 = 9.0;
        let fit = &target.calibration.depthwise;
        let [lines, taps, groups] = [self.spec.lines.into(), self.spec.taps.into(), self.groups() as f64];
        let (results, columns) = ((POSITIONS * CHANNELS) as f64, POSITIONS as f64 + taps - 1.0);
        // Transposing takes two instructions for each word, and a `dp4a` the time of two.
        let group = columns * lines * (LOAD_INSTRUCTIONS + 2.0) + 2.0 * taps * results;
        let instructions = fit.thread_tile_instructions[0] + groups * group + results * RESULT_INSTRUCTIONS;
        let warps = (self.threads() as f64 / f64::from(LANES * target.multiprocessors)).ceil();
        let cycles = (warps * instructions / fit.instructions_per_cycle).max(groups * fit.load_cycles[0]);
        let memory_us = self.problem.bytes_touched() / (fit.memory_share * target.bytes_per_us);
        2.0 * fit.launch_us + soft_max(fit.sharpness, [cycles / target.cycles_per_us, memory_us])
    }

    fn recipe(&self) -> Recipe {
        let &Self { problem: Problem { axes, input, filter, output, groups, .. }, entry, spec, .. } = self;
        let ([phases, extents @ ..], axis_threads) = (self.line_counts().map(divisor), self.axis_threads());
        let input_strides = SPATIAL.map(|axis| input.used_stride(axis) as i32);
        let packed = PackedFilter { groups: self.groups() as u32, group_lines: spec.lines, ..PackedFilter::zeroed() };
        let packing = pack::Params {
            strides: [WIDTH, WIDTH + 1, WIDTH + 2, OUTER].map(|axis| filter.used_stride(axis)),
            dilations: axes.map(|axis| axis.dilation as u32),
            input_strides,
            phases,
            extents,
            channels: divisor(*groups),
            line_taps: Divisor::new(spec.taps),
            width: axes[0].taps as u32,
            period: self.period as u32,
            parts: self.parts as u32,
            ..Zeroable::zeroed()
        };
        let params = Params {
            image_strides: [input, output].map(|tensor| tensor.used_stride(OUTER)),
            axes: std::array::from_fn(|i| Axis {
                output_stride: output.used_stride(WIDTH + i),
                threads: divisor(axis_threads[i]),
                stride: axes[i].stride as u32,
                padding: axes[i].before as u32,
                pixels: axes[i].input as u32,
                input_stride: input_strides[i],
                unused: 0,
            }),
            spacing: divisor(self.spacing),
            width: axes[0].output as u32,
            channel_words: divisor(groups / CHANNELS as u64),
            threads: self.threads() as u32,
            ..Zeroable::zeroed()
        };

        let (pack, dtype, [weight_bytes, line_bytes]) =
            (entry_for(ROWS, Option::is_none), self.problem.result_dtype, self.workspace());
        let grids =
            [(self.words() as u32).div_ceil(pack.threads), params.threads.div_ceil(entry.threads)].map(Grid::of);
        let description = format!(
            "{}{}",
            entry.name,
            if self.parts > 1 { format!(", filter in {} parts", self.parts) } else { String::new() }
        );
        Recipe::new(Algorithm::Direct, description, [pack, entry], weight_bytes + line_bytes, move |queue, operands| {
            let (weights, lines) = (Global::new(operands.workspace), Global::new(operands.workspace + weight_bytes));
            let (packed, [input, filter]) =
                (PackedFilter { weights, lines, ..packed }, operands.sources(false).map(Global::new));
            let params = Params { epilogue: operands.epilogue(dtype), input, filter: packed, ..params };
            // SAFETY: the caller vouches for the operands and the workspace, and the first launch writes what the second reads.
            unsafe {
                queue.launch(pack, grids[0], &operands.quantized(pack::Params { filter, packed, ..packing }))?;
                queue.launch(entry, grids[1], &operands.quantized(params))
            }
        })
    }
}
