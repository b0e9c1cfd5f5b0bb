//! Wgrad: a split-K launch that leaves partials, and one that reduces them.

use warpweft_kernels::ops::conv::halo::{WARPS, wgrad::Params};

use super::Trial;
use super::cost::{self, Work};
use super::layout::{self, Layout};
use super::tiling::{Schedule, evened};
use crate::conv::families::gemm::{self, OutputPath, SplitK};
use crate::conv::families::prelude::*;

/// The least time of the reduction: that for one split.
pub(super) fn least_reduction_us(gemm: &Gemm, target: &Target) -> f64 {
    SplitK::packed_cost(gemm, 1, target).map_or(0.0, |cost| cost.us)
}

/// Calls `visit` with the cost of a trial's one configuration, if it fits the device.
pub(super) fn configure(trial: &Trial, visit: &mut dyn FnMut(Cost, Config)) -> Option<()> {
    let Trial { entry, gemm, tiling, target, .. } = trial;
    let (shape, warps, vector) = (tiling.shape, u64::from(WARPS), u64::from(tiling.shape.vector_channels()));
    let row_tiles = (tiling.k_vectors() * vector).div_ceil(shape.rows.into());
    // A block takes as many warp tiles along N as it has warps for.
    let all_column_tiles = tiling.merged_channels(gemm)[1].div_ceil(shape.columns.into());
    let column_tiles = evened(all_column_tiles, warps / (row_tiles * tiling.merged_groups));
    let gradient = Layout::gradient(tiling, gemm, column_tiles * u64::from(shape.columns) / vector);
    let halos = [Layout::a(tiling, gemm), gradient];
    let table = (gradient.pixels * size_of::<u32>() as u64).next_multiple_of(layout::TILE_ALIGNMENT);
    let second = table + halos[0].bytes()?.next_multiple_of(layout::TILE_ALIGNMENT);
    let bounds = [table, second, second + gradient.bytes()?];
    let resident = Some(target.resident_blocks(entry, bounds[2])).filter(|&blocks| blocks > 0)?;

    let warp_tiles = row_tiles * column_tiles * tiling.merged_groups;
    let (sharing_blocks, k_warps) = (warp_tiles.div_ceil(warps), (warps / warp_tiles).max(1));
    let block_radices =
        [tiling.channel_tiles(gemm), tiling.k_tiles(gemm), all_column_tiles.div_ceil(column_tiles), sharing_blocks];
    let blocks_per_tile = block_radices.into_iter().fold(1, u64::saturating_mul);
    let tiles = tiling.counts(gemm).iter().product::<u64>();
    // Half of the longest chain leaves a margin for blocks that get more tiles than the average.
    let fewest = tiles.div_ceil(u64::from(target.max_chain_terms()) / gradient.pixels / 2);
    let schedule = tiling.schedule(gemm, (u64::from(target.multiprocessors * resident) / blocks_per_tile).max(fewest));
    let blocks = blocks_per_tile.checked_mul(schedule.blocks).filter(|&blocks| blocks.max(2 * tiles) <= MAX_COUNT)?;

    let k_blocks = (gradient.pixels / (2 * vector)).div_ceil(k_warps);
    let work = Work { blocks, resident, schedule, warp_tiles: warp_tiles.div_ceil(sharing_blocks) * k_warps, k_blocks };
    let reduction = SplitK::packed_cost(gemm, schedule.blocks * k_warps, target)?;
    let us = cost::wgrad_us(trial, &work, &halos);
    let warp_tile_radices = [row_tiles, column_tiles, tiling.merged_groups];
    visit(
        reduction + Cost::of_us(us),
        Config { halos, bounds, block_radices, warp_tile_radices, k_warps, schedule, us },
    );
    Some(())
}

/// What follows from a trial. [`Params`] explains the radices and `k_warps`.
#[derive(Clone, Copy)]
pub(super) struct Config {
    halos: [Layout; 2],
    /// Where each halo tile starts in shared memory, after the table of windows, and where the second ends.
    bounds: [u64; 3],
    block_radices: [u64; 4],
    warp_tile_radices: [u64; 3],
    k_warps: u64,
    schedule: Schedule,
    /// The main launch's estimate.
    us: f64,
}

pub(super) fn recipe(&Trial { entry, gemm, tiling, target, .. }: &Trial, config: Config) -> Option<Recipe> {
    let Config { halos, bounds, block_radices, k_warps, schedule, .. } = config;
    let reducer = SplitK::packed(gemm, axes_of(crate::Layout::ChannelsLast), schedule.blocks * k_warps, target)?;
    let params = Params {
        sources: halos.map(|halo| halo.source()),
        halos: [0, 1].map(|i| halos[i].halo_tile(bounds[i])),
        tiles: layout::tiles(&tiling, schedule, gemm),
        block_radices: block_radices.map(divisor),
        warp_tile_radices: config.warp_tile_radices.map(divisor),
        k_warps: divisor(k_warps),
        group_channels: [gemm.channels(), gemm.columns()].map(divisor),
        taps: divisor(tiling.k_vectors() / tiling.planes),
        filter_taps: [gemm.dims[0].taps as u32, gemm.taps() as u32],
        ..Params::zeroed()
    };
    let blocks = block_radices.iter().product::<u64>() * schedule.blocks;
    let grid = Grid { shared_bytes: bounds[2] as u32, ..Grid::of(blocks as u32).in_one_wave(config.us) };
    let (description, output_path) = (format!("{}: {tiling}", entry.name), OutputPath::packed(gemm, Some(reducer)));
    Some(gemm::recipe(Algorithm::Direct, &description, gemm, output_path, (entry, grid), move |_, run| {
        let mut params = Params { partials: run.destination.epilogue.output.cast(), ..params };
        [params.sources[0].data, params.sources[1].data] = [run.a, run.b].map(Global::new);
        Ok(params)
    }))
}
