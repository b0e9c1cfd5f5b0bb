//! The way from a product's sums to the result: straight, or as parts that a second launch adds up.

use std::fmt;

use bytemuck::Zeroable;
use warpweft_kernels::instr::{global::Global, warp::LANES};
use warpweft_kernels::ops::split_sum::{self, ITEM_FRAGMENTS, WARPS};
use warpweft_kernels::pipeline::destination::{Destination, Pixels, Vectors};
use warpweft_kernels::pipeline::epilogue::VECTOR;
use warpweft_kernels::pipeline::partials::{CHUNK_COLUMNS, FRAGMENT_BYTES, FRAGMENT_ROWS, Partials};
use warpweft_kernels::table::{self, Entry};
use warpweft_kernels::tile::divisor::Divisor;

use super::view::{RUN_BYTES, SPATIAL};
use super::{MAX_COUNT, Product, Run};
use crate::arch::Target;
use crate::conv::problem::{CHANNEL, OUTER, WIDTH};
use crate::launch::{Grid, Queue};
use crate::{DType, Pass, RawOperands, Result, Tier};

/// Where a main launch's sums go. It prints as a clause that counts the parts, if there are any.
#[derive(Clone, Copy, Debug)]
pub(in crate::conv) struct Sink {
    /// Without its operands.
    pub destination: Destination,
    dtype: DType,
    second_launch: Option<SecondLaunch>,
}

#[derive(Clone, Copy, Debug)]
struct SecondLaunch {
    entry: &'static Entry,
    /// Without the destination and the workspace.
    params: split_sum::Params,
}

impl Sink {
    /// For a kernel with rows as in [`Product::rows`], in tiles of `tile_rows`, whose reduction has so many `parts`.
    ///
    /// A kernel writes only its operands' type, so a wider result has partial sums even if there is one part. A filter
    /// gradient's `line` and all tiles are whole fragments. None if a count passes 32 bits, or a filter's taps have
    /// three strides.
    pub fn new(product: &Product, line: u64, tile_rows: u32, parts: u32, target: &Target) -> Option<Self> {
        let destination = destination(product, line, tile_rows)?;
        let straight = parts == 1 && product.result.element_bytes == product.windowed.element_bytes;
        let second_launch =
            if straight { None } else { Some(SecondLaunch::new(product, &destination.pixels, parts, target)?) };
        Some(Self { destination, dtype: product.result_dtype, second_launch })
    }

    /// Whether the main launch writes partial sums.
    pub fn is_split(&self) -> bool {
        self.second_launch.is_some()
    }

    pub(super) fn kernel(&self) -> Option<&'static Entry> {
        self.second_launch.map(|second| second.entry)
    }

    /// The size of the partial sums.
    pub fn workspace_bytes(&self) -> u64 {
        self.second_launch.map_or(0, |SecondLaunch { params, .. }| {
            u64::from(params.parts) * u64::from(params.partials.part_fragments) * u64::from(FRAGMENT_BYTES)
        })
    }

    /// The expected time of the second launch in microseconds. The constants were measured on an H100.
    pub(super) fn estimate_us(&self) -> f64 {
        const LAUNCH_US: f64 = 1.5;
        const READ_BYTES_PER_US: f64 = 3.5e6;
        const STORED_SUMS_PER_US: f64 = 1.0e6;
        self.second_launch.map_or(0.0, |second| {
            let bytes = self.workspace_bytes() as f64;
            let sums = bytes / 4.0 / f64::from(second.params.parts);
            LAUNCH_US + bytes / READ_BYTES_PER_US + sums / STORED_SUMS_PER_US
        })
    }

    pub(super) fn destination(&self, operands: &RawOperands) -> Destination {
        Destination { epilogue: operands.epilogue(self.dtype), plain: operands.is_plain().into(), ..self.destination }
    }

    pub(super) fn partials(&self, address: u64) -> Partials {
        let at = |second: SecondLaunch| Partials { sums: Global::new(address), ..second.params.partials };
        self.second_launch.map_or(Partials::zeroed(), at)
    }

    /// Enqueues the second launch, if there is one.
    ///
    /// # Safety
    ///
    /// The run's addresses are valid, and the launch before writes every kept sum of every part.
    pub(super) unsafe fn enqueue(&self, queue: Queue<'_>, run: &Run) -> Result<()> {
        let Some(SecondLaunch { entry, params }) = self.second_launch else { return Ok(()) };
        let grid = Grid {
            shared_bytes: split_sum::SHARED_BYTES,
            overlaps_predecessor: entry.tier == Tier::Sm90a,
            ..Grid::of((params.items * params.sharers.get()).div_ceil(entry.threads))
        };
        let params = split_sum::Params { destination: run.destination, partials: run.partials, ..params };
        // SAFETY: the caller's contract.
        unsafe { queue.launch(entry, grid, &params) }
    }
}

impl fmt::Display for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.second_launch.map(|second| second.params.parts) {
            None => Ok(()),
            Some(1) => f.write_str(", widened afterwards"),
            Some(parts) => write!(f, ", {parts} parts"),
        }
    }
}

impl SecondLaunch {
    fn new(product: &Product, pixels: &Pixels, parts: u32, target: &Target) -> Option<Self> {
        /// With fewer threads than this on each multiprocessor, the loads' latency shows.
        const BUSY_THREADS: u64 = 384;
        let rows = (product.phases() as u32 - 1) * pixels.phase_rows.get() + pixels.rows;
        let down = rows.div_ceil(FRAGMENT_ROWS);
        let group_fragments = (product.columns() as u32).div_ceil(CHUNK_COLUMNS) * ITEM_FRAGMENTS;
        let row_fragments = u64::from(group_fragments) * product.groups;
        let lanes =
            row_fragments.checked_mul(u64::from(down) * u64::from(LANES)).filter(|&lanes| lanes <= MAX_COUNT)?;

        let wanted = BUSY_THREADS * u64::from(target.multiprocessors);
        let sharers = if lanes / u64::from(ITEM_FRAGMENTS) >= wanted {
            1
        } else {
            1 << (wanted.div_ceil(lanes) as u32).next_power_of_two().max(2).min(parts).min(WARPS).ilog2()
        };
        let item_fragments = if sharers == 1 { ITEM_FRAGMENTS } else { 1 };
        let taps_are_closest = product.pass == Pass::Filter && product.result.strides[CHANNEL] > 1;
        let (taps, band_fragments) =
            if taps_are_closest { (product.taps() as u32, pixels.image_width / FRAGMENT_ROWS) } else { (1, 1) };
        let params = split_sum::Params {
            partials: Partials {
                sums: Global::new(0),
                part_fragments: lanes as u32 / LANES,
                rows: down * FRAGMENT_ROWS,
                row_fragments: row_fragments as u32,
                group_fragments,
            },
            parts,
            items: lanes as u32 / item_fragments,
            sharers: Divisor::new(sharers),
            taps: Divisor::new(taps),
            band_fragments: Divisor::new(band_fragments),
            bands: Divisor::new(down / taps / band_fragments),
            group_items: Divisor::new(group_fragments / item_fragments),
            ..Zeroable::zeroed()
        };
        let rows = table::split_sum::ROWS.iter().filter(|row| row.spec == product.result_dtype);
        let row = rows.filter(|row| target.admit(row.entry.tier).is_ok()).max_by_key(|row| row.entry.tier)?;
        Some(Self { entry: &row.entry, params })
    }
}

fn destination(product: &Product, line: u64, tile_rows: u32) -> Option<Destination> {
    let rows = Some(product.rows(line)).filter(|&rows| rows <= MAX_COUNT)?;
    let phase_rows = Some(rows.next_multiple_of(tile_rows.into())).filter(|rows| rows * product.phases() < 1 << 31)?;
    let ([_, height, depth], is_filter) = (SPATIAL, product.pass == Pass::Filter);
    let result = if is_filter { product.result.merged(&[height, depth])? } else { product.result };
    let (axes, columns) = if is_filter { ([CHANNEL, WIDTH, height], OUTER) } else { (SPATIAL, CHANNEL) };
    let (sizes, [line_step, height_step, depth_step]) =
        (axes.map(|i| result.sizes[i]), axes.map(|i| result.strides[i]));
    let (extents, image_width, image_step) = if is_filter {
        ([line, sizes[1], sizes[2]], line, line.wrapping_mul(line_step))
    } else {
        ([line, product.slides[1].positions, product.slides[2].positions], 0, result.strides[OUTER])
    };
    let divisors = |counts: [u64; 3]| counts.map(|count| Divisor::new(count as u32));
    let destination = Destination {
        pixel_steps: [line_step, height_step, depth_step, image_step],
        channel_step: if product.columns() > 1 { result.strides[columns] } else { result.group_step },
        pixels: Pixels {
            extents: divisors(extents),
            phases: divisors(product.phases_by_axis()),
            phase_rows: Divisor::new(phase_rows as u32),
            rows: rows as u32,
            sizes: sizes.map(|size| size as u32),
            image_width: image_width as u32,
        },
        group_outputs: product.columns() as u32,
        ..Zeroable::zeroed()
    };
    let aligned = result.alignment >= RUN_BYTES;
    let vectors = if aligned { vectors(&destination, RUN_BYTES / result.element_bytes) } else { Vectors::NONE };
    Some(Destination { vectors, ..destination })
}

/// The direction in which an aligned result has vectors, given the elements in 16 bytes.
fn vectors(destination: &Destination, run: u64) -> Vectors {
    let Destination { pixel_steps: steps, channel_step, pixels, group_outputs, .. } = destination;
    let whole = |count: &u64| count.is_multiple_of(run);
    if *channel_step == 1 && group_outputs.is_multiple_of(VECTOR as u32) && steps.iter().all(whole) {
        return Vectors::OF_COLUMNS;
    }
    // A run may go on into the next line, or plane, if that follows at once both in the product and in memory.
    let (mut walked, mut kept, mut next) = (u64::from(pixels.extents[0].get()), u64::from(pixels.sizes[0]), 1);
    while next < 3 && walked == kept && pixels.image_width == 0 && (pixels.sizes[next] == 1 || steps[next] == kept) {
        kept *= u64::from(pixels.sizes[next]);
        (walked, next) = (kept, next + 1);
    }
    let one_phase = pixels.phases.iter().all(|phases| phases.get() == 1);
    let in_runs = [walked, kept, *channel_step].iter().chain(&steps[next..]).all(whole);
    if steps[0] == 1 && one_phase && in_runs { Vectors::OF_ROWS } else { Vectors::NONE }
}
