//! Fprop and dgrad: a launch that packs the filter, and one that multiplies.

use warpweft_kernels::ops::conv::halo::epilogue::{ENTRY_BYTES, TILE_OFFSET_BYTES, staging_bytes};
use warpweft_kernels::ops::conv::halo::{FRAGMENT_COLUMNS, Spec, VECTOR_BYTES, WARPS};
use warpweft_kernels::ops::conv::halo::{columns::Columns, fprop::Params, pack};
use warpweft_kernels::table::conv_halo::ROWS;

use super::Trial;
use super::cost::{self, Work};
use super::layout::{self, Layout};
use super::output::Stores;
use super::tiling::{Schedule, Window, evened};
use crate::conv::families::distinct;
use crate::conv::families::prelude::*;

/// The most warp tiles along N in a channel tile that has only some of a merged group's columns.
const CHANNEL_TILE_WIDTHS: [u64; 3] = [1, 2, WARPS as u64];
/// How many times over the blocks fill the device, at most.
const WAVES: [u64; 3] = [1, 4, u64::MAX];

/// Calls `visit` with the cost of each configuration of a trial that fits the device.
pub(super) fn configure(
    trial @ Trial { gemm, tiling, target, .. }: &Trial,
    visit: &mut dyn FnMut(Cost, Config),
) -> Option<()> {
    let (halo, phases, channels) = (Layout::a(tiling, gemm), gemm.phases_by_axis(), tiling.merged_channels(gemm)[1]);
    let extents = std::array::from_fn(|i| tiling.tile[i] * phases.get(i).unwrap_or(&1));
    let halo_bytes = halo.bytes().filter(|&bytes| bytes < target.shared_bytes.into())?;
    layout::is_compact(&gemm.result, extents, tiling.merged_groups * channels).then_some(())?;

    let warp_tiles = (channels * gemm.phases()).div_ceil(tiling.shape.columns.into());
    let widths = CHANNEL_TILE_WIDTHS.into_iter().filter(|&most| most < warp_tiles && tiling.merged_groups == 1);
    for most in [warp_tiles].into_iter().chain(widths) {
        Config::each(trial, &halo, halo_bytes, [warp_tiles.div_ceil(most), evened(warp_tiles, most)], visit);
    }
    Some(())
}

/// What a trial leaves open: the columns of a channel tile, and the number of blocks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Config {
    schedule: Schedule,
    /// The channel tiles along a merged group's columns, and the warp tiles along N in each.
    column_cut: [u64; 2],
    /// The warp tiles of a tile.
    warp_tiles: u64,
    /// The size of the packed filter.
    filter_bytes: u64,
    /// Where the tables of windows, rows, columns and biases, the staging buffers, the B tile and the halo tile start.
    starts: [u64; 7],
    shared_bytes: u64,
}

impl Config {
    /// If such channel tiles fit, calls `visit` with the cost and the configuration for each number of blocks.
    fn each(
        trial: &Trial,
        halo: &Layout,
        halo_bytes: u64,
        column_cut: [u64; 2],
        visit: &mut dyn FnMut(Cost, Self),
    ) -> Option<()> {
        let Trial { entry, gemm, tiling, target, .. } = trial;
        let (shape, k_tiles) = (tiling.shape, tiling.k_tiles(gemm));
        let (k_blocks, row_tiles) = (tiling.k_vectors().div_ceil(2), tiling.positions().div_ceil(shape.rows.into()));
        let (rows, column_tiles) = (row_tiles * u64::from(shape.rows), tiling.merged_groups * column_cut[1]);
        let (columns, entries) = (column_tiles * u64::from(shape.columns), u64::from(ENTRY_BYTES));
        let (staging, b_tile) =
            (WARPS * staging_bytes(shape.columns), columns * k_blocks * u64::from(2 * VECTOR_BYTES));
        let windows = rows * 4 + u64::from(TILE_OFFSET_BYTES);
        let sizes =
            [2 * (k_blocks + 1) * 4, windows, rows * entries, columns * entries, columns * 4, staging.into(), b_tile];
        let mut start = 0;
        let starts = sizes.map(|bytes| {
            start += bytes.next_multiple_of(layout::TILE_ALIGNMENT);
            start
        });
        let shared_bytes = start + halo_bytes;
        let resident = Some(target.resident_blocks(entry, shared_bytes)).filter(|&blocks| blocks > 0)?;

        let channel_tiles = tiling.channel_tiles(gemm) * column_cut[0];
        let filter_bytes = (b_tile * k_tiles).checked_mul(channel_tiles).filter(|&bytes| bytes <= MAX_COUNT)?;
        let tiles = tiling.counts(gemm).into_iter().product::<u64>();
        tiles.checked_mul(2 * channel_tiles).filter(|&blocks| blocks <= MAX_COUNT)?;

        let (warp_tiles, stores, wave) =
            (row_tiles * column_tiles, Stores::new(tiling, gemm), target.multiprocessors * resident);
        for blocks in distinct(WAVES.map(|waves| (u64::from(wave).saturating_mul(waves) / channel_tiles).min(tiles))) {
            let (schedule, k_blocks) = (tiling.schedule(gemm, blocks), k_tiles * k_blocks);
            let work = Work { blocks: channel_tiles * schedule.blocks, resident, schedule, warp_tiles, k_blocks };
            let us = target.calibration.halo.pack_us + cost::fprop_us(trial, &work, halo, b_tile, stores);
            let config = Self { schedule, column_cut, warp_tiles, filter_bytes, starts, shared_bytes };
            visit(Cost { us, bytes: filter_bytes }, config);
        }
        Some(())
    }

    /// The argument of the launch that packs the filter, without its addresses.
    fn packing(&self, trial @ Trial { gemm, tiling, .. }: &Trial) -> pack::Params {
        let (filter, size, n_fragments) = (&gemm.b, gemm.b.element_bytes, tiling.shape.columns / FRAGMENT_COLUMNS);
        let axis = |i: usize| {
            let dim = &gemm.dims[i];
            pack::Axis {
                spacing: (Window::of(dim).spacing * if i == 0 { tiling.fold } else { 1 } * dim.phases) as u32,
                skew: dim.skew as u32,
                dilation: divisor(dim.dilation),
                taps: dim.taps as u32,
                stride: (gemm.tap_strides().1[i] * size as i64) as i32,
            }
        };
        pack::Params {
            count: (self.filter_bytes / 4) as u32,
            radices: [n_fragments.into(), tiling.k_vectors().div_ceil(2), self.column_cut.iter().product()]
                .map(divisor),
            columns: columns(trial),
            taps: tiling.windows.map(|window| divisor(window.taps)),
            merged_groups: divisor(tiling.channel_tiles(gemm) * tiling.merged_groups),
            fold: tiling.fold as u32,
            axes: [0, 1, 2].map(axis),
            merged_planes: tiling.planes as u32,
            group_inputs: divisor(gemm.channels()),
            group_outputs: divisor(gemm.columns()),
            merge: tiling.merge as u32,
            groups: gemm.groups as u32,
            strides: [filter.group_stride, filter.strides[OUTER], filter.strides[CHANNEL]]
                .map(|stride| (stride * size) as i32),
            element_bytes: size as u32,
            permutes_columns: (Stores::new(tiling, gemm).is_row_major && tiling.shape.has_lane_vectors()).into(),
            rounds_to_tf32: (tiling.shape.arithmetic == Arithmetic::Tf32).into(),
            ..Zeroable::zeroed()
        }
    }

    /// The argument of the launch that multiplies, without its operands.
    fn params(&self, trial @ Trial { gemm, tiling, .. }: &Trial) -> Params {
        let [window_table, tables @ .., b_tile, halo] = self.starts.map(|start| start as u32);
        let layout = Layout::a(tiling, gemm);
        let block_columns = tiling.merged_groups * self.column_cut[1] * u64::from(tiling.shape.columns);
        Params {
            output: Stores::new(tiling, gemm).output(tiling, gemm, block_columns, tables),
            source: layout.source(),
            filter: Global::new(0),
            b_tile,
            halo: layout.halo_tile(halo.into()),
            tiles: layout::tiles(tiling, self.schedule, gemm),
            columns: columns(trial),
            channel_tiles: divisor(self.column_cut[0] * tiling.channel_tiles(gemm)),
            group_channel_tiles: divisor(self.column_cut[0]),
            channel_tile: [self.column_cut[1], tiling.merged_groups].map(divisor),
            merged_groups: tiling.merged_group_count(gemm) as u32,
            warp_tiles: self.warp_tiles as u32,
            rows: tiling.positions().next_multiple_of(tiling.shape.rows.into()) as u32,
            window_table,
            k_tiles: tiling.k_tiles(gemm) as u32,
            k_blocks: tiling.k_vectors().div_ceil(2) as u32,
            b_tile_vectors: (halo - b_tile) / VECTOR_BYTES,
        }
    }
}

fn columns(Trial { gemm, tiling, .. }: &Trial) -> Columns {
    let mut phases = gemm.phases_by_axis();
    let inner_phases = if gemm.result.is_channels_last() { 1 } else { std::mem::replace(&mut phases[0], 1) };
    let channels = divisor(tiling.merged_channels(gemm)[1]);
    Columns { inner_phases: divisor(inner_phases), channels, phases: phases.map(divisor) }
}

pub(super) fn recipe(trial @ &Trial { entry, gemm, tiling, .. }: &Trial, config: Config) -> Recipe {
    let (pack, packing, params) =
        (trial.target.entry_for(ROWS, |spec| matches!(spec, Spec::Pack)), config.packing(trial), config.params(trial));
    let (columns, tiles) = (config.column_cut[1] * u64::from(tiling.shape.columns), config.schedule.tiles_per_block);
    let description = format!("{}: {tiling}, {columns} columns, {tiles} tiles a block{}", entry.name, gemm.form());
    let (gemm, blocks) = (gemm.clone(), config.schedule.blocks * u64::from(params.channel_tiles.get()));
    let grid = Grid { shared_bytes: config.shared_bytes as u32, ..Grid::of(blocks as u32) };
    Recipe::new(Algorithm::Direct, description, [pack, entry], config.filter_bytes, move |queue, operands| {
        let ([a, filter], mut params) = (operands.sources(gemm.is_swapped), params);
        let filter = Global::new(filter + gemm.tap_strides().0 * gemm.b.element_bytes);
        let packing = pack::Params { filter, words: Global::new(operands.workspace), ..packing };
        (params.source.data, params.filter) = (Global::new(a), packing.words.cast());
        params.output.epilogue = operands.epilogue(gemm.result_dtype);
        params.output.is_plain = (operands.is_plain() && gemm.result_dtype == gemm.dtype).into();
        // SAFETY: the configuration meets both kernels' contracts, and the caller vouches for the rest.
        unsafe {
            queue.launch(pack, Grid::of(packing.count.div_ceil(pack.threads)), &packing)?;
            queue.launch(entry, grid, &params)
        }
    })
}
