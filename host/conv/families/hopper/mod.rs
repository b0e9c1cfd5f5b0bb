//! Recipes for Hopper's implicit GEMM.

mod cost;
mod forms;
mod lowering;
mod maps;
mod planes;
mod shared_memory;
mod tiling;

use arrayvec::ArrayVec;
use warpweft_kernels::gemm::epilogue::destination::Vectors;
use warpweft_kernels::gemm::mainloop::wgmma::fp8::PROMOTION_TERMS;
use warpweft_kernels::ops::conv::hopper::{Operands, Params, planes::Planes};
use warpweft_kernels::table::{conv_hopper::ROWS, quantized_hopper};

use self::cost::{Profile, Work};
use self::lowering::Lowering;
use self::shared_memory::BTiles;
use self::tiling::{Tiling, ping_pong_choices};
use crate::conv::families::gemm::{self, OutputCost, OutputPath};
use crate::conv::families::prelude::*;
use crate::device::capabilities::Capabilities;

/// The kernels and lowerings whose tilings a quick search estimates, at most.
const SCREENED: usize = 10;
/// The least share of its rough time that an estimate is expected to have.
const OPTIMISM: f64 = 0.85;

pub(in crate::conv) fn search(
    request @ &Request { problem, target, .. }: &Request,
    search: &mut Search,
) -> Result<(), String> {
    target.admit(Tier::Sm90a)?;
    let arithmetic = problem.tensor_core_arithmetic()?;
    decline_unless!(
        arithmetic != Arithmetic::Int8 || target.capabilities.contains(Capabilities::MIXED_INTEGER_WGMMA),
        "its kernels for integers need a driver for CUDA 12.4"
    );
    decline_unless!(
        arithmetic != Arithmetic::Fp8 || problem.precision != Precision::Strict,
        "wgmma adds FP8 in 14 bits, which the precision does not allow"
    );
    gemm::search(request, search, |gemm, search| search_gemm(gemm, arithmetic, target, search))
}

fn search_gemm(gemm: &Gemm, arithmetic: Arithmetic, target: &Target, search: &mut Search) -> Result<(), String> {
    let rows = if gemm.is_quantized() { quantized_hopper::ROWS } else { ROWS };
    let has_short_sums = gemm.channels().saturating_mul(gemm.taps()) <= PROMOTION_TERMS.into();
    let kind = (gemm.format(), arithmetic, gemm.has_statistics);
    let rows = target.rows(rows).filter(|row| (row.spec.format, row.spec.arithmetic, row.spec.has_statistics) == kind);
    let rows = rows.filter(|row| has_short_sums || !row.spec.lacks_totals);
    decline_unless!(rows.clone().next().is_some(), "it has no kernel for this arithmetic");
    let widths = rows
        .clone()
        .fold([u32::MAX, 0], |[least, most], row| [least.min(row.spec.columns), most.max(row.spec.columns)]);
    let floor = Cost::of_us(cost::floor_us(gemm, arithmetic, widths, target));
    let repacking_us = if forms::gathered_bytes(gemm).is_some() { 0.0 } else { gemm.least_repacking_us(target) };
    if !search.wants(floor + Cost::of_us(repacking_us + gemm.least_interleaving_us(target))) {
        return Ok(());
    }

    let lowerings = forms::lowerings(gemm, target)?;
    let profiled = lowerings.iter().filter(|it| search.wants(floor + it.gemm.repacking.cost)).filter_map(|lowering| {
        let simplest = OutputPath::simplest(&lowering.gemm, lowering.row_line(), target)?;
        (!gemm.has_statistics || simplest.destination.vectors != Vectors::NONE).then_some(())?;
        Some((lowering, Profile::new(lowering, &simplest, target), simplest))
    });
    let (profiled, mut tilings): (Vec<_>, _) = (profiled.collect(), search.draft());
    // A tile that is more than two thirds empty seldom beats a narrower one.
    let widest = if search.is_thorough() { u64::MAX } else { 3 * gemm.columns().max(widths[0].into()) };
    let rows = rows.filter(|row| u64::from(row.spec.columns) <= widest);
    let kernels: ArrayVec<_, { 2 * ROWS.len() }> = rows
        .flat_map(|row| ping_pong_choices(&row.spec).iter().map(move |&is_ping_pong| (row, is_ping_pong)))
        .collect();
    let choices = profiled.iter().flat_map(|form @ (lowering, profile, _)| {
        kernels.iter().map(move |&(row, is_ping_pong)| {
            let rough = Cost::of_us(profile.rough_us(&row.spec, is_ping_pong, lowering, target));
            (lowering.gemm.repacking.cost + rough, (form, row, is_ping_pong))
        })
    });
    tilings.screen(
        choices,
        SCREENED,
        OPTIMISM,
        |tilings, (&(lowering, ref profile, ref simplest), row, is_ping_pong)| {
            Tiling::each(row, is_ping_pong, lowering, target, |tiling| {
                let output_path = match tiling.is_in_clusters {
                    true => Some(OutputCost::default()),
                    false => simplest.output_cost(&lowering.gemm, tiling.tile_rows, tiling.splits, target),
                };
                let Some(output_path) = output_path else { return };
                let main = Cost::of_us(Work { tiling, lowering, profile, output_path, target }.estimate_us());
                tilings.offer(lowering.gemm.repacking.cost + main + output_path.cost, (lowering, *tiling));
            });
        },
    );
    let is_built = search.adopt(tilings, |(lowering, tiling)| recipe(lowering, tiling, target));
    decline_unless!(
        is_built,
        "its tiles pass shared memory or its 32-bit counts, or the result's taps have three strides"
    );
    Ok(())
}

fn recipe(lowering: &Lowering, tiling: Tiling, target: &Target) -> Option<Recipe> {
    let output_path = match tiling.is_in_clusters {
        true => OutputPath::straight(&lowering.gemm, lowering.row_line(), tiling.tile_rows),
        false => OutputPath::new(&lowering.gemm, lowering.row_line(), tiling.tile_rows, tiling.splits, target),
    }?;
    let layout = tiling.bytes.layout(tiling.stages, tiling.b_tiles, tiling.is_ping_pong, lowering);
    let views = lowering.views();
    let params = Params {
        planes: [0, 1].map(|i| planes::for_kernel(&views[i], lowering.gathered[i])),
        clusters: tiling.clusters(),
        window: lowering.gemm.window(),
        operands: Operands {
            copy_bytes: tiling.bytes.copy_bytes,
            copy_pitch: tiling.bytes.copy_pitch(),
            is_b_resident: (tiling.b_tiles == BTiles::Resident).into(),
            ..lowering.operands()
        },
        k_loop: lowering.k_loop(tiling.splits),
        schedule: tiling.schedule(lowering),
        layout,
        tile_rows: tiling.tile_rows,
        blocks: tiling.blocks,
        row_step: tiling.row_step(lowering),
        loading_warps: lowering.loading_warps(&tiling.row.spec),
        prefetch_a_tiles: tiling.prefetch_a_tiles(lowering),
        ..Params::zeroed()
    };
    let maps = [
        (lowering.gathered[0] == 0).then(|| maps::a(lowering, tiling.tile_rows)),
        (lowering.gathered[1] == 0).then(|| maps::b(lowering, tiling.row.spec.columns)),
    ];
    let description = format!("{tiling}{lowering}");
    let grid = Grid { cluster: params.clusters.splits.get(), shared_bytes: layout.bytes, ..Grid::of(tiling.blocks) };
    let (launch, period) = ((&tiling.row.entry, grid), Divisor::new(tiling.period(lowering)));
    let recipe =
        gemm::recipe(Algorithm::ImplicitGemm, &description, &lowering.gemm, output_path, launch, move |queue, run| {
            let addresses = [run.a, run.b];
            let map =
                |i: usize| maps[i].as_ref().map_or(Ok(Zeroable::zeroed()), |map| queue.tensor_map(map, addresses[i]));
            Ok(Params {
                a: map(0)?,
                b: map(1)?,
                planes: [0, 1].map(|i| Planes { data: Global::new(addresses[i]), ..params.planes[i] }),
                destination: run.destination,
                prefetch_a_tiles: if run.destination.plain == 0 { params.prefetch_a_tiles } else { 0 },
                partials: run.partials,
                statistics: run.statistics.for_kernel(params.blocks, period),
                ..params
            })
        });
    let recipe = recipe.leaving(if tiling.row.spec.has_statistics { tiling.blocks / period.get() } else { 0 });
    // A cluster's reduction has an epilogue of its own, even with one split.
    Some(if tiling.is_in_clusters { recipe.finished_by(None) } else { recipe })
}
