//! Recipes for the implicit GEMM on FMA units, or on the f64 tensor cores.

mod cost;

use warpweft_kernels::gemm::epilogue::destination::Vectors;
use warpweft_kernels::gemm::mainloop::fma::Shape;
use warpweft_kernels::ops::conv::fma::{Params, shared_bytes};
use warpweft_kernels::table::{Row, conv_fma::ROWS};

use self::cost::{estimate_us, floor_us, fmas_per_cycle};
use crate::conv::families::gemm::{
    self, Gathering, OutputPath, SplitK, destination, schedule, split_counts, tile_count,
};
use crate::conv::families::prelude::*;

/// The most products that a thread adds in one chain.
const MAX_CHAIN: u32 = 1 << 14;

pub(super) fn search(request @ &Request { problem, target, .. }: &Request, search: &mut Search) -> Result<(), String> {
    let rows = target.rows(ROWS).filter(|row| row.spec.dtype == problem.dtype);
    let rows = rows.filter_map(|row| Some((row, fmas_per_cycle(row, target)?)));
    let narrowest = rows.clone().map(|(row, _)| row.spec.tile[1]).min().unwrap_or(0);
    let floor_us = floor_us(problem, narrowest, rows.clone().map(|(_, rate)| rate).fold(0.0, f64::max), target);
    if !search.wants(Cost::of_us(floor_us)) {
        return Ok(());
    }

    let gemm = request.gemm()?;
    gemm.check_rows()?;
    let gathering = Gathering::new(gemm, 1, 1, false)?;
    let max_chain = MAX_CHAIN / gemm.chain_divisor;
    let k_tiles = |shape: &Shape| [gathering.max_k.div_ceil(shape.k_tile.into()), (max_chain / shape.k_tile).into()];
    let fewest_splits =
        rows.clone().map(|(row, _)| k_tiles(&row.spec)).map(|[all, most]| all.div_ceil(most)).min().unwrap_or(1);
    let mut tilings = search.draft();
    if SplitK::packed_cost_if_needed(gemm, fewest_splits, target).is_none() {
        let partials = fewest_splits as f64 * problem.operands()[2].elements() as f64;
        search.ask_for_slices(partials * sum_type(problem.dtype).size() as f64, floor_us);
    }
    for (row, rate) in rows {
        let resident = target.resident_blocks(&row.entry, shared_bytes(&row.spec).into());
        let Some(tiles) = tile_count(gemm, &gathering, row.spec.tile) else { continue };
        let cost = |splits: u64| {
            let tiles = tiles.checked_mul(splits).filter(|&tiles| tiles <= MAX_COUNT)? as u32;
            let k_tiles = (gathering.mean_k / splits as f64 / f64::from(row.spec.k_tile)).ceil();
            let reduction = SplitK::packed_cost_if_needed(gemm, splits, target)?;
            Some(reduction + Cost::of_us(estimate_us((&row.spec, rate), gemm, [tiles, resident], k_tiles, target)))
        };
        for splits in split_counts(k_tiles(&row.spec), tiles, target.multiprocessors.into(), resident.into()) {
            cost(splits).inspect(|&cost| tilings.offer(cost, (row, splits, cost.us)));
        }
    }
    let is_built = search.adopt(tilings, |(row, splits, us)| recipe(row, gemm, &gathering, (splits, us), target));
    decline_unless!(is_built, "its tiles or splits pass its 32-bit counts, or the result's taps have three strides");
    Ok(())
}

fn recipe(
    row: &'static Row<Shape>,
    gemm: &Arc<Gemm>,
    gathering: &Gathering,
    (splits, estimated_us): (u64, f64),
    target: &Target,
) -> Option<Recipe> {
    let (tile, is_wgrad) = (row.spec.tile, gemm.pass == Pass::Filter);
    let resident = target.resident_blocks(&row.entry, shared_bytes(&row.spec).into());
    let split_length = gathering.max_k.div_ceil(splits).next_multiple_of(row.spec.k_tile.into());
    let schedule = schedule(gemm, gathering, tile, target.multiprocessors * resident, [splits, split_length])?;

    let has_partials = gemm.has_partials(splits);
    let by_channels = match gemm.pass {
        Pass::Filter => gemm.with_taps_in_channels().is_none(),
        _ => gemm.result.is_channels_last(),
    };
    let order = axes_of(if by_channels { Layout::ChannelsLast } else { Layout::ChannelsFirst });
    let (written, split_k) = match has_partials {
        true => (&gemm.with_packed_result(order), Some(SplitK::packed(gemm, order, splits, target)?)),
        false => (&**gemm, None),
    };

    // Lanes follow memory: along K if an operand's elements are closest along K.
    let (a, b) = (&gemm.a, &gemm.b);
    let is_k_major = match gemm.pass {
        Pass::Filter => [!a.is_channels_last(), !b.is_channels_last()],
        _ => [a.is_channels_last(), !has_columns_closest(b)],
    };
    let taps_innermost = if is_wgrad { !by_channels } else { !a.is_channels_last() };
    let destination = match (is_wgrad && taps_innermost).then(|| written.with_taps_in_channels()).flatten() {
        Some(flat) => destination(&flat, flat.channels(), tile[0]),
        None => destination(written, gathering.line, tile[0]),
    }?;
    let stores_along_m = match destination.vectors {
        Vectors::NONE => is_wgrad || !by_channels,
        vectors => vectors == Vectors::OF_ROWS,
    };
    let params = Params {
        destination,
        gather: gathering.a,
        b_strides: gathering.b,
        schedule,
        channel_stride: a.strides[CHANNEL] as u32,
        is_wgrad: is_wgrad.into(),
        taps_innermost: taps_innermost.into(),
        is_k_major: is_k_major.map(u32::from),
        stores_along_m: stores_along_m.into(),
        split_stride: if has_partials { (gemm.result.elements() * gemm.groups) as u32 } else { 0 },
        ..Params::zeroed()
    };
    let grid = Grid::of(schedule.tiles).in_one_wave(estimated_us);
    let launch = (&row.entry, Grid { shared_bytes: shared_bytes(&row.spec), ..grid });
    let output_path = OutputPath::packed(gemm, split_k);
    Some(gemm::recipe(Algorithm::ImplicitGemm, row.entry.name, gemm, output_path, launch, move |_, run| {
        let mut params = Params { a: Global::new(run.a), b: Global::new(run.b), ..params };
        (params.destination.epilogue, params.destination.plain) = (run.destination.epilogue, run.destination.plain);
        Ok(params)
    }))
}

/// Whether a filter's columns lie closer together than its taps and its channels.
fn has_columns_closest(filter: &View) -> bool {
    let mut others = SPATIAL.into_iter().chain([CHANNEL]).filter(|&axis| filter.sizes[axis] > 1);
    others.all(|axis| filter.strides[OUTER] < filter.strides[axis])
}
