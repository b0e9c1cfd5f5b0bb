//! Recipes for the kernels of thin layers with 8-bit operands.

use warpweft_kernels::ops::conv::quantized_thin::{K_BLOCK_WORDS, Params, Spec, WARPS, WORD_CHANNELS};
use warpweft_kernels::table::{Row, quantized_thin::ROWS};

use crate::conv::families::gemm::{self, OutputPath, check_counts};
use crate::conv::families::prelude::*;

/// With more input channels than this, an implicit GEMM's vectors are full enough.
const MAX_CHANNELS: u64 = 16;
/// The tiles that are tried have a warp's rows for each warp, times a power of two below this one.
const TILE_DOUBLINGS: u32 = 5;

pub(super) fn search(request @ &Request { problem, target, .. }: &Request, search: &mut Search) -> Result<(), String> {
    target.mma_tier(problem.dtype)?;
    let (gemm, arithmetic) = (request.gemm()?, problem.tensor_core_arithmetic()?);
    decline_unless!(
        gemm.channels() <= MAX_CHANNELS && gemm.groups == 1 && !problem.transposed,
        "it takes at most {MAX_CHANNELS} input channels, in one group, and no transposed layer"
    );
    decline_unless!(
        arithmetic == Arithmetic::Int8 || problem.precision != Precision::Strict,
        "it multiplies pixels by zeros, which the precision does not allow"
    );
    let halo = Halo::new(gemm)?;

    let mut tilings = search.draft();
    let suits = |spec: &Spec| (spec.arithmetic, spec.has_fp8_mma) == (arithmetic, target.has_fp8_mma(arithmetic));
    for row in target.rows(ROWS).filter(|row| suits(&row.spec) && target.has(row.entry.tier)) {
        for tile_rows in (0..TILE_DOUBLINGS).map(|doublings| (WARPS * row.spec.warp_rows) << doublings) {
            let Some(tiling) = Tiling::new(row, &halo, tile_rows, target) else { break };
            tilings.offer(Cost::of_us(tiling.estimate_us(target)), tiling);
            if tiling.tiles[0] == 1 {
                break;
            }
        }
    }
    decline_unless!(
        search.adopt(tilings, |tiling| tiling.recipe(target)),
        "its filter and its halo tiles pass shared memory"
    );
    Ok(())
}

/// The padded input, whose pixels are numbered in one sequence.
struct Halo<'a> {
    gemm: &'a Arc<Gemm>,
    /// The sizes of a padded image.
    sizes: [u64; 3],
    /// The pixels from one position to the next along each axis, and from one image to the next.
    position_steps: [u64; 4],
    tap_steps: [u64; 3],
    channel_words: u64,
    k_blocks: u64,
}

impl<'a> Halo<'a> {
    fn new(gemm: &'a Arc<Gemm>) -> Result<Self, String> {
        let sizes = gemm.dims.map(|dim| (dim.positions - 1) * dim.stride + dim.reach() + 1);
        check_counts([("padded pixels", sizes.into_iter().fold(gemm.images(), u64::saturating_mul))])?;
        let pitches = [1, sizes[0], sizes[0] * sizes[1], sizes[0] * sizes[1] * sizes[2]];
        let channel_words = gemm.channels().div_ceil(WORD_CHANNELS.into());
        Ok(Self {
            gemm,
            sizes,
            position_steps: std::array::from_fn(|i| pitches[i] * gemm.dims.get(i).map_or(1, |dim| dim.stride)),
            tap_steps: std::array::from_fn(|i| pitches[i] * gemm.dims[i].dilation),
            channel_words,
            k_blocks: (gemm.taps() * channel_words).div_ceil(K_BLOCK_WORDS.into()),
        })
    }

    /// The pixels from a window's first tap to its last, inclusive.
    fn window_pixels(&self) -> u64 {
        1 + (0..3).map(|i| (self.gemm.dims[i].taps - 1) * self.tap_steps[i]).sum::<u64>()
    }

    /// The most pixels that the windows of so many consecutive `rows` span.
    fn pixels(&self, rows: u64) -> u64 {
        let (positions, steps) = (self.gemm.positions(), self.position_steps);
        let (moves, mut period) = (rows.min(positions) - 1, 1);
        let mut pixels = self.window_pixels() + moves * steps[0];
        for (i, dim) in self.gemm.dims.iter().enumerate() {
            // Each time that the rows leave a line, a plane or an image, they skip the rest of it.
            period *= dim.positions;
            pixels += moves.div_ceil(period).min(positions / period - 1)
                * steps[i + 1].saturating_sub(dim.positions * steps[i]);
        }
        pixels
    }
}

#[derive(Clone, Copy)]
struct Tiling<'a> {
    row: &'static Row<Spec>,
    halo: &'a Halo<'a>,
    tile_rows: u32,
    halo_pixels: u32,
    shared_bytes: u32,
    /// The blocks that fit a multiprocessor together.
    resident: u32,
    /// The tiles down the rows, and across the columns.
    tiles: [u32; 2],
}

impl<'a> Tiling<'a> {
    /// None if it passes shared memory.
    fn new(row: &'static Row<Spec>, halo: &'a Halo<'a>, tile_rows: u32, target: &Target) -> Option<Self> {
        let (gemm, halo_pixels) = (halo.gemm, halo.pixels(tile_rows.into()));
        let halo_words = halo_pixels.saturating_mul(halo.channel_words);
        (halo_words.max(halo.k_blocks) <= target.shared_bytes.into()).then_some(())?;
        let shared_bytes = row.spec.shared_bytes(halo.k_blocks as u32, halo_words as u32);
        let resident = Some(target.resident_blocks(&row.entry, shared_bytes.into())).filter(|&blocks| blocks > 0)?;
        let tiles = [(gemm.positions() as u32).div_ceil(tile_rows), (gemm.columns() as u32).div_ceil(row.spec.columns)];
        Some(Self { row, halo, tile_rows, halo_pixels: halo_pixels as u32, shared_bytes, resident, tiles })
    }

    /// The blocks that share out the tiles of the same columns.
    fn row_blocks(&self, target: &Target) -> u32 {
        (target.multiprocessors * self.resident / self.tiles[1]).clamp(1, self.tiles[0])
    }

    /// It counts a block's instructions, at the rates that were fitted for the halo kernels of floats.
    fn estimate_us(&self, target: &Target) -> f64 {
        /// What it takes to find and load a word, and the words that a block loads at once.
        const COPY: [f64; 2] = [55.0, 1024.0];
        const RESULT_INSTRUCTIONS: f64 = 4.0;
        let (fit, Spec { arithmetic, warp_rows, columns, .. }, halo) =
            (&target.calibration.halo, self.row.spec, self.halo);
        let [rows, warp_rows, columns, lanes] = [self.tile_rows, warp_rows, columns, LANES].map(f64::from);
        let k_words = (halo.k_blocks * u64::from(K_BLOCK_WORDS)) as f64;
        let (halo_words, filter_words) = (f64::from(self.halo_pixels) * halo.channel_words as f64, k_words * columns);

        // An MMA has 1024 products of words, and a load a word of A or four of B for each lane.
        let loop_instructions = k_words * (warp_rows * columns / 1024.0 + (warp_rows + columns / 4.0) / lanes);
        let warp_tile =
            2.0 * fit.warp_tile_instructions + loop_instructions + warp_rows * columns / lanes * RESULT_INSTRUCTIONS;
        let issue = (halo_words / lanes * COPY[0] + rows / warp_rows * warp_tile) / fit.instructions_per_cycle;
        let multiply = rows * columns * 4.0 * k_words / target.rates.mma_operations_per_cycle(arithmetic);
        let busy = soft_max(4.0, [issue, multiply]);
        let alone = busy + (halo_words / COPY[1]).ceil() * fit.load_cycles;

        let blocks = self.row_blocks(target);
        let together = (f64::from(blocks) * f64::from(self.tiles[1]) / f64::from(target.multiprocessors)).ceil();
        let start = together * filter_words / lanes * COPY[0] / fit.instructions_per_cycle + fit.load_cycles;
        let cycles = start + f64::from(self.tiles[0].div_ceil(blocks)) * soft_max(4.0, [together * busy, alone]);
        let memory_us =
            halo.gemm.bytes_read_and_written().iter().sum::<f64>() / (fit.memory_share * target.bytes_per_us);
        fit.launch_us + soft_max(fit.sharpness, [cycles / target.cycles_per_us, memory_us])
    }

    fn recipe(&self, target: &Target) -> Option<Recipe> {
        let (halo @ &Halo { gemm, .. }, entry) = (self.halo, &self.row.entry);
        let strides = |view: &View| [WIDTH, WIDTH + 1, WIDTH + 2, OUTER, CHANNEL].map(|axis| view.strides[axis]);
        let params = Params {
            input_strides: strides(&gemm.a),
            filter_strides: strides(&gemm.b),
            padded: halo.sizes.map(divisor),
            taps: gemm.dims.map(|dim| divisor(dim.taps)),
            padding: gemm.dims.map(|dim| dim.lower.unsigned_abs() as u32),
            sizes: gemm.dims.map(|dim| dim.pixels as u32),
            position_steps: halo.position_steps.map(|step| step as u32),
            tap_steps: halo.tap_steps.map(|step| step as u32),
            window_pixels: halo.window_pixels() as u32,
            channels: gemm.channels() as u32,
            channel_words: halo.channel_words as u32,
            k_blocks: halo.k_blocks as u32,
            halo_pixels: self.halo_pixels,
            tile_rows: self.tile_rows,
            column_tiles: Divisor::new(self.tiles[1]),
            ..Params::zeroed()
        };
        let output_path = OutputPath::straight(gemm, gemm.dims[0].positions, self.tile_rows)?;
        let grid = Grid { shared_bytes: self.shared_bytes, ..Grid::of(self.row_blocks(target) * self.tiles[1]) };
        let description = format!("{}: {}x{} tiles", entry.name, self.tile_rows, self.row.spec.columns);
        Some(gemm::recipe(Algorithm::Direct, &description, gemm, output_path, (entry, grid), move |_, run| {
            Ok(Params { destination: run.destination, input: Global::new(run.a), filter: Global::new(run.b), ..params })
        }))
    }
}
