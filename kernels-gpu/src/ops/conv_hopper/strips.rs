//! The three ways in which a consumer's rows of a strip reach the tensor cores.

use super::main_loop::{Across, Along, Lines};
use super::params::Params;
use crate::instr::wgmma::{self, Accumulator, Matrix, Width};
use crate::instr::{shared::Shared, warp};
use crate::pipeline::consumers::{GROUP_WARPS, ROW_BYTES, SLICE_BYTES, SLICES};
use crate::pipeline::drain::{BLOCK_ROWS, WARP_ROWS};
use crate::tile::product::Product;

/// A consumer's `BLOCKS` × 64 rows of each strip of a tile.
pub(super) trait Strips<const BLOCKS: usize> {
    /// Whether a step's products may run on while the next step's are issued.
    const STAYS_IN_FLIGHT: bool = true;
    /// Whether a strip may serve several steps.
    const SERVES_STEPS: bool = false;
    /// Whether a short step leaves its last slices out.
    const SKIPS_SLICES: bool = true;

    /// Issues and commits the products of the first `USED` slices of the strip and the panel at these offsets. Unless
    /// `keep`, the sums start anew.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup. Both have landed, and stay until a wait covers the products.
    unsafe fn multiply<P: Product, W: Width, L: Lines, const USED: u32>(
        &self,
        sums: &mut [Accumulator<W>; BLOCKS],
        strip: u32,
        panel: u32,
        keep: bool,
    );
}

/// Issues one group of products, whose rows lie `offset(block)` bytes into shared memory.
///
/// # Safety
///
/// As [`Strips::multiply`].
unsafe fn multiply_in_place<P: Product, W: Width, A: Lines, B: Lines, const USED: u32>(
    sums: &mut [Accumulator<W>],
    rows: impl Fn(usize) -> A::Matrix,
    panel: u32,
    keep: bool,
) {
    let panel = B::at(Shared::base()).advanced(panel);
    wgmma::fence();
    for slice in 0..USED {
        for block in 0..sums.len() {
            let (a, b) = (rows(block).advanced(slice * A::SLICE_STEP), panel.advanced(slice * B::SLICE_STEP));
            sums[block].multiply_add::<P::Operand>(a, b, keep || slice > 0);
        }
    }
    wgmma::commit();
}

/// A strip with a line for each row.
pub(super) struct Rows(<Along as Lines>::Matrix);

impl Rows {
    /// From row `first` of the tile on.
    pub fn new(first: u32) -> Self {
        Self(Along::at(Shared::base() + first * ROW_BYTES))
    }
}

impl<const BLOCKS: usize> Strips<BLOCKS> for Rows {
    const SERVES_STEPS: bool = true;

    unsafe fn multiply<P: Product, W: Width, L: Lines, const USED: u32>(
        &self,
        sums: &mut [Accumulator<W>; BLOCKS],
        strip: u32,
        panel: u32,
        keep: bool,
    ) {
        let rows = |block| self.0.advanced(strip).advanced(block as u32 * BLOCK_ROWS * ROW_BYTES);
        multiply_in_place::<P, W, Along, L, USED>(sums, rows, panel, keep);
    }
}

/// Where the band that holds row `row` of the tile at `tile_row` starts in a transposed strip.
fn band_offset(p: &Params, tile_row: u32, row: u32, band_rows: u32) -> u32 {
    let taps = p.sources.shared_taps;
    let (copy, tap) = taps.div_rem((tile_row + row) / band_rows);
    (copy - taps.div_rem(tile_row / band_rows).0) * p.buffers.copy_pitch + tap * p.window.axes[0].dilation * ROW_BYTES
}

/// A transposed strip of 16-bit elements, in which each accumulator has one band.
pub(super) struct Bands<const BLOCKS: usize>([<Across as Lines>::Matrix; BLOCKS]);

impl<const BLOCKS: usize> Bands<BLOCKS> {
    /// From row `first` on of the tile at `tile_row`.
    pub fn new(p: &Params, tile_row: u32, first: u32) -> Self {
        let mut bands = [Across::at(Shared::base()); BLOCKS];
        for block in 0..BLOCKS {
            bands[block] =
                bands[block].advanced(band_offset(p, tile_row, first + block as u32 * BLOCK_ROWS, BLOCK_ROWS));
        }
        Self(bands)
    }
}

impl<const BLOCKS: usize> Strips<BLOCKS> for Bands<BLOCKS> {
    const SKIPS_SLICES: bool = false;

    unsafe fn multiply<P: Product, W: Width, L: Lines, const USED: u32>(
        &self,
        sums: &mut [Accumulator<W>; BLOCKS],
        strip: u32,
        panel: u32,
        keep: bool,
    ) {
        multiply_in_place::<P, W, Across, L, USED>(sums, |block| self.0[block].advanced(strip), panel, keep);
    }
}

/// A transposed strip of TF32, from which each lane loads its own words. Another consumer multiplies meanwhile.
///
/// A lane needs two rows, eight apart, on two lines, four apart. The swizzle puts the same banks on an even line and
/// the next, so where a warp would read both, the lanes on the odd one take their two lines in the other order.
pub(super) struct Fragments<const BLOCKS: usize> {
    /// For each accumulator, the offsets of the lane's first row on the two lines, in the order of loading.
    words: [[u32; 2]; BLOCKS],
}

impl<const BLOCKS: usize> Fragments<BLOCKS> {
    const BAND_ROWS: u32 = ROW_BYTES / 4;

    /// From row `first` on of the tile at `tile_row`, for warp number `warp` of the block.
    pub fn new(p: &Params, tile_row: u32, first: u32, warp: u32) -> Self {
        let (row, line) = (warp % GROUP_WARPS * WARP_ROWS + warp::lane_id() / 4, warp::lane_id() % 4);
        let swizzled = |offset: u32| offset ^ (offset / ROW_BYTES % 8 * 16);
        let mut words = [[0; 2]; BLOCKS];
        for block in 0..BLOCKS {
            let band = band_offset(p, tile_row, first + block as u32 * BLOCK_ROWS + row, Self::BAND_ROWS);
            let near = band + line * ROW_BYTES + row % Self::BAND_ROWS * 4;
            let (exchanged, [near, far]) =
                (line > 0 && near / ROW_BYTES % 2 == 1, [swizzled(near), swizzled(near + 4 * ROW_BYTES)]);
            words[block] = if exchanged { [far, near] } else { [near, far] };
        }
        Self { words }
    }
}

impl<const BLOCKS: usize> Strips<BLOCKS> for Fragments<BLOCKS> {
    const STAYS_IN_FLIGHT: bool = false;

    unsafe fn multiply<P: Product, W: Width, L: Lines, const USED: u32>(
        &self,
        sums: &mut [Accumulator<W>; BLOCKS],
        strip: u32,
        panel: u32,
        keep: bool,
    ) {
        const EIGHT_ROWS: u32 = 32;
        const SLICE_STEP: u32 = SLICE_BYTES / 4 * ROW_BYTES;
        let panel = Along::at(Shared::base()).advanced(panel);
        for block in 0..BLOCKS {
            let [first, second] = self.words[block];
            let mut fragments = [[0; 4]; SLICES as usize];
            for slice in 0..USED {
                let load = |word: u32| (Shared::base() + strip + word + slice * SLICE_STEP).load::<u32>();
                let [a, b, c, d] = [load(first), load(first ^ EIGHT_ROWS), load(second), load(second ^ EIGHT_ROWS)];
                fragments[slice as usize] = wgmma::settle(if first < second { [a, b, c, d] } else { [c, d, a, b] });
            }
            wgmma::fence();
            for slice in 0..USED {
                let b = panel.advanced(slice * SLICE_BYTES);
                sums[block].multiply_add_fragment(fragments[slice as usize], b, keep || slice > 0);
            }
            wgmma::commit();
            if block > 0 && block + 1 < BLOCKS {
                // Frees the registers of the fragments before these.
                wgmma::wait::<1>();
            }
        }
    }
}
