//! wgrad, which leaves partials for a second launch to reduce unless it has one split.

use warpweft_kernels::ops::conv::depthwise::{THREADS, wgrad::Params};

use super::MAX_CHAIN;
use super::cost::Work;
use super::tiling::{Tiling, a_strides};
use crate::conv::families::gemm::{self, OutputPath, SplitK};
use crate::conv::families::prelude::*;

/// How many times over the blocks may fill the device. 0 stands for the fewest splits.
const WAVES: [u64; 4] = [0, 1, 2, 4];

/// Offers a tiling with a few numbers of splits.
pub(super) fn offer(tiling: &Tiling, target: &Target, options: &mut Search<(Tiling, Config)>) {
    let (gemm, row, work) = (&tiling.gemm, tiling.row, Work::new(tiling, 0.0));
    let ([remainders, filter_tiles], taps) = (tiling.remainders_and_filter_tiles(), tiling.taps());
    let rows = (remainders * taps[1]).div_ceil(row.spec.filter_tiles);
    let radices = [tiling.channel_ranges() as u32, filter_tiles, rows, taps[2], gemm.channels() as u32];
    let split_blocks = radices.iter().fold(1u64, |blocks, &radix| blocks.saturating_mul(radix.into()));
    let (count, sharers) = (tiling.thread_tiles().saturating_mul(gemm.images()), u64::from(THREADS) / tiling.lanes);
    if count > MAX_COUNT / 2 || split_blocks > MAX_COUNT {
        return;
    }

    // The threads that share a channel each take one thread tile in an iteration. A split has `length` of those.
    let wave = u64::from(target.multiprocessors * row.entry.resident_blocks);
    let longest = MAX_CHAIN / u64::from(row.spec.positions);
    let iterations = count.div_ceil(sharers);
    let lengths =
        WAVES.map(|waves| iterations.div_ceil((waves * wave / split_blocks).max(iterations.div_ceil(longest))));
    for length in lengths.chunk_by(|a, b| a == b).map(|equal| equal[0]) {
        let splits = count.div_ceil(length * sharers);
        let blocks = split_blocks.saturating_mul(splits);
        if let Some(reduction) = SplitK::packed_cost_if_needed(gemm, splits, target).filter(|_| blocks <= MAX_COUNT) {
            let us = work.wgrad_us(blocks, length, target);
            let config = Config { radices, blocks: blocks as u32, splits, split_tiles: (length * sharers) as u32, us };
            options.offer(gemm.repacking.cost + reduction + Cost::of_us(us), (tiling.clone(), config));
        }
    }
}

/// What a tiling leaves open.
pub(super) struct Config {
    radices: [u32; 5],
    blocks: u32,
    splits: u64,
    split_tiles: u32,
    /// The main launch's estimate.
    us: f64,
}

/// None if the partials are too large.
pub(super) fn recipe(tiling @ Tiling { row, gemm, .. }: &Tiling, config: Config, target: &Target) -> Option<Recipe> {
    let [first, second, third] = tiling.order.map(|i| SPATIAL[i]);
    let (order, result) = ([OUTER, first, second, third, CHANNEL], &gemm.result);
    let has_partials = gemm.has_partials(config.splits);
    let reducer = if has_partials { Some(SplitK::packed(gemm, order, config.splits, target)?) } else { None };
    let params = Params {
        result_strides: order
            .map(|axis| if axis == OUTER { result.stride_across_groups(axis) } else { result.strides[axis] }),
        a_strides: a_strides(&gemm.a),
        gradient_strides: [gemm.b.strides[OUTER], gemm.b.stride_across_groups(CHANNEL)],
        map: tiling.map,
        radices: config.radices.map(Divisor::new),
        tap_remainders: Divisor::new(tiling.remainders_and_filter_tiles()[0]),
        group_outputs: Divisor::new(gemm.columns() as u32),
        lane_bits: tiling.lanes.ilog2(),
        channels: tiling.channels() as u32,
        tiles: (tiling.thread_tiles() * gemm.images()) as u32,
        split_tiles: config.split_tiles,
        ..Params::zeroed()
    };
    let grid = Grid::of(config.blocks).in_one_wave(config.us);
    let launch = (&row.entry, Grid { shared_bytes: row.spec.shared_bytes(), ..grid });
    let output_path = OutputPath::packed(gemm, reducer);
    Some(gemm::recipe(Algorithm::Direct, &tiling.to_string(), gemm, output_path, launch, move |_, run| {
        let ([a, gradient], epilogue) = ([run.a, run.b].map(Global::new), run.destination.epilogue);
        let partials = if has_partials { epilogue.output.cast() } else { Global::new(0) };
        Ok(Params { a, gradient, partials, epilogue, ..params })
    }))
}
