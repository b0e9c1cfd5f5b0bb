//! The expected time of a tile kernel. Each term is a limit of the hardware.

use warpweft_kernels::gemm::epilogue::sample::{K_TILE_BYTES, SUBTILE_COLUMNS, SUBTILE_ROWS, TileSpec};
use warpweft_kernels::gemm::mainloop::wgmma::{K_BLOCK_BYTES, K_BLOCKS, WARPGROUP_WARPS, WGMMA_ROWS};
use warpweft_kernels::ops::sparse::sddmm_tiles::staged::{BLOCK_QUADS, QUAD};

use super::tiles::TileKernel;
use crate::device::rates::Rates;
use crate::families::overlap::soft_max;
use crate::prelude::*;

impl TileKernel {
    /// The time that one more tile with so many entries adds to a long list of them, in microseconds.
    pub fn us_per_tile(&self, entries: f64) -> f64 {
        self.period_cycles(entries) / (self.fit.clock_share * self.cycles_per_us) / f64::from(self.multiprocessors)
    }

    /// The expected time of `items` tiles with so many entries each, in microseconds.
    pub fn estimate_us(&self, items: u64, entries: f64) -> f64 {
        let waves = items.div_ceil(self.multiprocessors.into()) as f64;
        if self.spec.skips_zeros {
            let cycles = waves * self.staged_cycles(entries) + self.fit.subtile_cycles;
            return self.fit.launch_us + cycles / (self.fit.clock_share * self.cycles_per_us);
        }
        // A block of fewer than four warps leaves tensor cores idle, unless others are there to use them.
        let waves = waves.max(f64::from(WARPGROUP_WARPS) / self.sampling_warps());
        let last = self.multiply_cycles(self.is_ping_pong()) + self.sample_cycles(entries);
        self.fit.launch_us
            + ((waves - 1.0) * self.period_cycles(entries) + last) / (self.fit.clock_share * self.cycles_per_us)
    }

    /// From one tile's end to the next one's, on one multiprocessor.
    fn period_cycles(&self, entries: f64) -> f64 {
        if self.spec.skips_zeros {
            return self.staged_cycles(entries);
        }
        // In 3xTF32, ping-pong consumers multiply together for as many k-tiles as the pipeline holds.
        let together = self.layout.map_or(0, |layout| layout.stages.count() - 1).min(self.k_tiles);
        let alone = if self.is_ping_pong() { 1.0 - f64::from(together) / f64::from(self.k_tiles) } else { 0.0 };
        let multiply = alone * self.multiply_cycles(true) + (1.0 - alone) * self.multiply_cycles(false);
        let (multiply, sample) = (multiply + self.fit.gap_cycles, self.sample_cycles(entries));
        // Two ping-pong consumers, or several small blocks, sample one tile while they multiply another.
        if self.sampling_warps() <= f64::from(WARPGROUP_WARPS) {
            soft_max(self.fit.sharpness, [multiply, self.store_cycles(entries)]).max((multiply + sample) / 2.0)
        } else {
            multiply + sample
        }
    }

    /// The time of a tile in the kernel that multiplies only its entries, which shared memory bounds.
    fn staged_cycles(&self, entries: f64) -> f64 {
        let ([rows, columns], quad) = (self.shape.map(f64::from), QUAD as f64);
        // A row's last quad is part empty.
        let quads = entries.min((entries + rows * (quad - 1.0) / 2.0) / quad);
        let copied = (quads / f64::from(BLOCK_QUADS)).ceil().max(1.0) * (rows + columns) * f64::from(K_TILE_BYTES);
        let shared = (copied + quads * (quad + 1.0) * f64::from(K_TILE_BYTES)) / self.fit.shared_bytes_per_cycle;
        let k_tile = soft_max(self.fit.sharpness, [shared, copied / self.fit.copy_bytes_per_cycle]);
        // A multiprocessor has two blocks, each of which hides most of the other's wait at its barrier.
        f64::from(self.k_tiles) * (k_tile + self.fit.gap_cycles / 4.0) + self.fit.subtile_cycles
    }

    /// The time of a tile's mainloop, if its consumer `is_alone` on the tensor cores or not.
    fn multiply_cycles(&self, is_alone: bool) -> f64 {
        let [rows, columns] = self.shape.map(f64::from);
        let copied = (rows + columns) * f64::from(K_TILE_BYTES);
        // A `wgmma` takes the tensor cores a cycle for two columns.
        let products = rows / f64::from(WGMMA_ROWS) * f64::from(K_BLOCKS);
        let tensor = products * columns / 2.0;
        let read =
            products * (f64::from(WGMMA_ROWS) + columns) * f64::from(K_BLOCK_BYTES) / self.fit.shared_bytes_per_cycle;
        let work = match (self.spec.arithmetic, self.layout.is_some()) {
            (Arithmetic::Half | Arithmetic::Tf32, true) => tensor.max(
                read + copied / self.fit.shared_bytes_per_cycle
                    * self.fit.copy_conflict_factor[usize::from(self.is_ping_pong())],
            ),
            (Arithmetic::Tf32x3, true) => {
                let rest = self.fit.tf32x3_cycles[usize::from(is_alone)];
                let tiles = if self.is_ping_pong() && !is_alone { 2.0 } else { 1.0 };
                (3.0 * tensor + rest / tiles).max(columns * self.fit.tf32x3_b_cycles)
            }
            (Arithmetic::Half, false) => self.on_this_card(self.fit.mainloop_factor[0] * tensor),
            (Arithmetic::Tf32, false) => self.on_this_card(self.fit.mainloop_factor[1] * tensor),
            (Arithmetic::Tf32x3, false) => self.on_this_card(self.fit.mainloop_factor[2] * tensor),
            (Arithmetic::Fma, _) => self.on_this_card(self.fit.mainloop_factor[3] * tensor),
            (Arithmetic::Int8 | Arithmetic::Fp8, _) => unreachable!("an SDDMM has no 8-bit types"),
        };
        f64::from(self.k_tiles) * soft_max(8.0, [work, copied / self.fit.copy_bytes_per_cycle])
    }

    /// The cycles of a k-tile without `wgmma`, given those at Hopper's rates. Only its products take longer or less long.
    fn on_this_card(&self, hopper_cycles: f64) -> f64 {
        let TileSpec { arithmetic, dtype, .. } = self.spec;
        let products = f64::from(self.shape[0] * self.shape[1] * K_TILE_BYTES) / dtype.size() as f64;
        let [floor, on_hopper] = [self.rates, Rates::HOPPER].map(|it| products * it.product_cycles(arithmetic, dtype));
        (hopper_cycles + (floor - on_hopper)).max(floor)
    }

    /// The warps that sample one tile.
    fn sampling_warps(&self) -> f64 {
        let warps = match self.layout {
            Some(_) => WARPGROUP_WARPS * self.shape[0] / self.spec.rows,
            None => self.entry.threads / LANES,
        };
        warps.into()
    }

    fn subtiles(&self) -> f64 {
        (self.shape[0] / SUBTILE_ROWS * (self.shape[1] / SUBTILE_COLUMNS)).into()
    }

    fn store_cycles(&self, entries: f64) -> f64 {
        self.subtiles() * self.fit.store_cycles[0]
            + entries / f64::from(SUBTILE_ROWS * SUBTILE_COLUMNS) * self.fit.store_cycles[1]
    }

    fn sample_cycles(&self, entries: f64) -> f64 {
        self.store_cycles(entries).max(self.subtiles() / self.sampling_warps() * self.fit.subtile_cycles)
    }
}
