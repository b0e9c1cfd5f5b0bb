//! Recipes for the implicit GEMM on FMA units.

use std::fmt;
use std::sync::Arc;

use bytemuck::Zeroable;
use warpweft_kernels::instr::global::Global;
use warpweft_kernels::ops::conv_fma::{Params, STEP, Spec};
use warpweft_kernels::pipeline::destination::Destination;
use warpweft_kernels::table::{Entry, Row, conv_fma::ROWS};

use super::gemm::{Gathering, Product, SPATIAL, View, destination, part_counts, schedule};
use super::part_sum::PartSum;
use super::problem::{CHANNEL, OUTER, Problem, axes_of};
use super::recipe::{Family, Offer, Recipe, decline_unless};
use crate::arch::Target;
use crate::launch::{Grid, Queue};
use crate::overlap::{in_waves, soft_max};
use crate::{Algorithm, Layout, Pass, RawOperands, Result};

/// The most products that a thread adds in one chain.
const MAX_CHAIN: u32 = 1 << 14;

pub(super) const FAMILY: Family = Family {
    name: "conv_fma",
    algorithm: Algorithm::ImplicitGemm,
    passes: &[Pass::Forward, Pass::Data, Pass::Filter],
    offers,
};

fn offers(problem: &Problem, target: &Target) -> Result<Vec<Offer>, String> {
    let product = Arc::new(Product::new(problem)?);
    product.check_rows()?;
    let gathering = Gathering::new(&product, 1, 1, false)?;
    let steps = gathering.longest_sum.div_ceil(STEP.into());
    let chain_steps = u64::from(MAX_CHAIN / product.chain_divisor / STEP);

    let mut offers = Vec::new();
    for row in ROWS.iter().filter(|row| row.spec.dtype == product.dtype) {
        let resident = target.resident_blocks(&row.entry, row.spec.shared_bytes().into());
        let Some(whole) = schedule(&product, &gathering, row.spec.tile(), 1, [1, 0]) else { continue };
        let counts =
            part_counts([steps, chain_steps], whole.tiles.into(), target.multiprocessors.into(), resident.into());
        let recipes = counts.into_iter().filter_map(|parts| Fma::new(row, &product, &gathering, parts, target));
        offers.extend(recipes.map(|recipe| Offer::Recipe(Arc::new(recipe))));
    }
    decline_unless!(
        !offers.is_empty(),
        "its tiles or parts pass its 32-bit counts, or the result's taps have three strides"
    );
    Ok(offers)
}

#[derive(Debug)]
struct Fma {
    row: &'static Row<Spec>,
    product: Arc<Product>,
    /// Without the operands.
    params: Params,
    sum: Option<PartSum>,
    estimate_us: f64,
}

impl Fma {
    fn new(
        row: &'static Row<Spec>,
        product: &Arc<Product>,
        gathering: &Gathering,
        parts: u64,
        target: &Target,
    ) -> Option<Self> {
        let (tile, sums_positions) = (row.spec.tile(), product.pass == Pass::Filter);
        let resident = target.resident_blocks(&row.entry, row.spec.shared_bytes().into());
        let part_length = gathering.longest_sum.div_ceil(parts).next_multiple_of(STEP.into());
        let schedule = schedule(product, gathering, tile, target.multiprocessors * resident, [parts, part_length])?;

        // The kernel writes only its operands' type.
        let has_parts = parts > 1 || product.result_dtype != product.dtype;
        let by_channels = match product.pass {
            Pass::Filter => product.with_taps_in_channels().is_none(),
            _ => product.result.is_channels_last(),
        };
        let order = axes_of(if by_channels { Layout::ChannelsLast } else { Layout::ChannelsFirst });
        let (written, sum) = match has_parts {
            true => (&product.with_packed_result(order), Some(PartSum::new(product, order, parts, target)?)),
            false => (&**product, None),
        };

        // Lanes follow memory, along the reduction if that is closer than across it.
        let (windowed, dense) = (&product.windowed, &product.dense);
        let lanes_go_along = match product.pass {
            Pass::Filter => [!windowed.is_channels_last(), !dense.is_channels_last()],
            _ => [windowed.is_channels_last(), !has_columns_closest(dense)],
        };
        let taps_innermost = if sums_positions { !by_channels } else { !windowed.is_channels_last() };
        let destination = match (sums_positions && taps_innermost).then(|| written.with_taps_in_channels()).flatten() {
            Some(flat) => destination(&flat, flat.channels(), tile[0]),
            None => destination(written, gathering.line, tile[0]),
        };
        let params = Params {
            destination: destination?,
            gather: gathering.windowed,
            dense_steps: gathering.dense,
            schedule,
            channel_step: windowed.strides[CHANNEL] as u32,
            sums_positions: sums_positions.into(),
            taps_innermost: taps_innermost.into(),
            lanes_go_along: lanes_go_along.map(u32::from),
            lanes_go_down: (sums_positions || !by_channels).into(),
            part_step: if has_parts { (product.result.elements() * product.groups) as u32 } else { 0 },
            ..Params::zeroed()
        };
        let steps = (gathering.mean_sum / parts as f64 / f64::from(STEP)).ceil();
        let estimate_us = estimate_us(&row.spec, product, [schedule.tiles, resident], steps, target)
            + sum.map_or(0.0, |sum| sum.estimate_us());
        Some(Self { row, product: product.clone(), params, sum, estimate_us })
    }
}

/// Whether a filter's columns lie closer together than its taps and its channels.
fn has_columns_closest(filter: &View) -> bool {
    let mut others = SPATIAL.into_iter().chain([CHANNEL]).filter(|&axis| filter.sizes[axis] > 1);
    others.all(|axis| filter.strides[OUTER] < filter.strides[axis])
}

/// Blocks that share a multiprocessor take as long as their instructions occupy it or, if that is longer, as one of
/// them takes alone. The constants are fitted on an H100.
fn estimate_us(spec: &Spec, product: &Product, [tiles, resident]: [u32; 2], steps: f64, target: &Target) -> f64 {
    const LAUNCH_US: f64 = 2.5;
    const CYCLES_PER_US: f64 = 1750.0;
    /// What loading an element costs a multiprocessor, and what storing a sum does.
    const LOAD_CYCLES: f64 = 0.14;
    const STORE_CYCLES: f64 = 0.3;
    /// The latency of a step's loads, and of a tile's start and end.
    const STEP_CYCLES: f64 = 300.0;
    const TILE_CYCLES: f64 = 4000.0;
    const BYTES_PER_US: f64 = 2.5e6;
    /// How sharply blocks hide each other's waits, and the slower of memory and the multiprocessors the other.
    const OVERLAP: f64 = 4.0;
    let [rows, columns] = spec.tile().map(f64::from);
    let line = rows * columns / target.arch.fmas_per_cycle(spec.dtype) + LOAD_CYCLES * (rows + columns);
    let busy = steps * f64::from(STEP) * line + STORE_CYCLES * rows * columns;
    let alone = TILE_CYCLES + steps * STEP_CYCLES + busy;
    let together = |blocks: u32| soft_max(OVERLAP, [f64::from(blocks) * busy, alone]);
    let cycles = in_waves(tiles.div_ceil(target.multiprocessors), resident, together);
    let memory_us = product.bytes_read_and_written().iter().sum::<f64>() / BYTES_PER_US;
    LAUNCH_US + soft_max(OVERLAP, [cycles / CYCLES_PER_US, memory_us])
}

impl fmt::Display for Fma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.row.entry.name)?;
        self.sum.map_or(Ok(()), |sum| write!(f, ", {sum}"))
    }
}

impl Recipe for Fma {
    fn kernels(&self) -> Vec<&'static Entry> {
        [&self.row.entry].into_iter().chain(self.sum.map(|sum| sum.entry)).collect()
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
    }

    fn workspace_bytes(&self) -> u64 {
        self.sum.map_or(0, |sum| sum.workspace_bytes())
    }

    unsafe fn enqueue(&self, queue: Queue<'_>, operands: &RawOperands) -> Result<()> {
        let [windowed, dense] = self.product.addresses(operands).map(Global::new);
        let output = if self.sum.is_some() { operands.workspace } else { operands.output };
        let epilogue = RawOperands { output, ..*operands }.epilogue(self.product.dtype);
        let destination = Destination { epilogue, plain: operands.is_plain().into(), ..self.params.destination };
        let grid = Grid { shared_bytes: self.row.spec.shared_bytes(), ..Grid::of(self.params.schedule.tiles) };
        // SAFETY: the parameters describe the product, every part is written, and the caller vouches for the operands.
        unsafe {
            queue.launch(&self.row.entry, grid, &Params { destination, windowed, dense, ..self.params })?;
            self.sum.map_or(Ok(()), |sum| sum.enqueue(queue, operands))
        }
    }
}
