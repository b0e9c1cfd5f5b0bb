//! Recipes for the implicit GEMM on `mma.sync`: from Ampere on, and in f16 and 8-bit integers on Turing.

mod cost;
mod lowering;
mod tiling;

use warpweft_kernels::ops::conv::ampere::{Params, Spec};
use warpweft_kernels::table::{Row, conv_ampere, conv_turing, quantized_mma};

use self::cost::Profile;
use self::lowering::Lowering;
use self::tiling::Tiling;
use crate::conv::families::gemm::{self, OutputPath, Run, tile_count};
use crate::conv::families::prelude::*;

const TOO_MANY_TILES: &str = "its tiles pass its 32-bit counts, or the result's taps have three strides";
/// FP8 has no split-K to shorten its chains. In one of this length, it drifts no more than it does on Hopper.
const MAX_FP8_TERMS: u64 = 1 << 17;

pub(super) fn search(request @ &Request { problem, target, .. }: &Request, search: &mut Search) -> Result<(), String> {
    let rows = match target.mma_tier(problem.dtype)? {
        _ if problem.is_quantized() => quantized_mma::ROWS,
        Tier::Sm75 => conv_turing::ROWS,
        _ => conv_ampere::ROWS,
    };
    let arithmetic = problem.tensor_core_arithmetic()?;
    if arithmetic == Arithmetic::Fp8 {
        let terms = request.gemm().map(|gemm| gemm.channels().saturating_mul(gemm.taps()))?;
        decline_unless!(
            terms <= MAX_FP8_TERMS,
            "a sum has {terms} products, and it adds at most {MAX_FP8_TERMS} of FP8"
        );
    }
    gemm::search(request, search, |gemm, search| search_gemm(gemm, rows, arithmetic, target, search))
}

fn search_gemm(
    gemm: &Gemm,
    rows: &'static [Row<Spec>],
    arithmetic: Arithmetic,
    target: &Target,
    search: &mut Search,
) -> Result<(), String> {
    let kind = (gemm.format(), arithmetic, target.has_fp8_mma(arithmetic), gemm.pass == Pass::Filter);
    let suits = |spec: &Spec| (spec.shape.format, spec.shape.arithmetic, spec.shape.has_fp8_mma, spec.is_wgrad) == kind;
    let rows = target.rows(rows).filter(|row| suits(&row.spec) && target.has(row.entry.tier));
    let narrowest = rows.clone().map(|row| row.spec.shape.tile[1]).min().unwrap_or(0);
    let detours_us = gemm.least_repacking_us(target) + gemm.least_interleaving_us(target);
    if !search.wants(Cost::of_us(cost::floor_us(gemm, arithmetic, narrowest, target) + detours_us)) {
        return Ok(());
    }

    let lowering = Lowering::new(gemm, target)?;
    let Lowering { gemm, gathering } = &lowering;
    let (simplest, repacking) =
        (OutputPath::simplest(gemm, gathering.line, target).ok_or(TOO_MANY_TILES)?, gemm.repacking.cost);
    let profiled = rows.filter_map(|row| {
        let tiles = tile_count(gemm, gathering, row.spec.shape.tile)?;
        let profile = Profile::new(&row.spec.shape, &lowering, &simplest.destination, target);
        let output_costs = [1, 2].map(|splits| simplest.output_cost(gemm, row.spec.shape.tile[0], splits, target));
        let floor = repacking + profile.floor(tiles, output_costs);
        Some((floor, (row, tiles, profile, floor)))
    });
    let mut tilings = search.draft();
    tilings.screen(profiled, usize::MAX, 1.0, |tilings, (row, tiles, profile, floor)| {
        Tiling::each(row, tiles, &lowering, target, |tiling| {
            let Some(output) = simplest.output_cost(gemm, row.spec.shape.tile[0], tiling.splits, target) else {
                return;
            };
            let cost = repacking + Cost::of_us(profile.estimate_us(&tiling, output)) + output.cost;
            debug_assert!(cost.us >= 0.999 * floor.us && cost.bytes >= floor.bytes, "{tiling:?} beats its floor");
            tilings.offer(cost, tiling);
        });
    });
    let is_built = search.adopt(tilings, |tiling| {
        let Tiling { row, stages, splits, blocks, .. } = tiling;
        let output_path = OutputPath::new(gemm, gathering.line, row.spec.shape.tile[0], splits, target)?;
        let (gather, b_strides, schedule) = (gathering.a, gathering.b, tiling.schedule(&lowering, target)?);
        let name =
            format!("{}: {stages} stages{}", row.entry.name, if tiling.is_persistent() { ", persistent" } else { "" });
        let grid = Grid { shared_bytes: stages * row.spec.shape.stage_bytes(), ..Grid::of(blocks) };
        Some(gemm::recipe(Algorithm::ImplicitGemm, &name, gemm, output_path, (&row.entry, grid), move |_, run| {
            let (Run { destination, partials, .. }, [a, b]) = (run, [run.a, run.b].map(Global::new));
            Ok(Params { destination, partials, a, b, gather, b_strides, schedule, stages, ..Params::zeroed() })
        }))
    });
    decline_unless!(is_built, "{TOO_MANY_TILES}");
    Ok(())
}
