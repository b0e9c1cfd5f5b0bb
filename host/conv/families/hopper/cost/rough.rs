//! Quicker forms of the model, which decide what is worth estimating.

use super::*;
use crate::conv::families::hopper::tiling::{MIN_SPLIT_K_TILES, may_be_resident, most_cluster_splits};

/// A time that no tiling of a GEMM beats, if its tiles have from `narrowest` to `widest` columns.
pub fn floor_us(gemm: &Gemm, arithmetic: Arithmetic, [narrowest, widest]: [u32; 2], target: &Target) -> f64 {
    let fit = &target.calibration.hopper;
    let (size, is_wgrad) = (gemm.a.element_bytes, gemm.pass == Pass::Filter);
    let grain = if is_wgrad { ROW_BYTES } else { K_BLOCK_BYTES };
    let window_bytes = (gemm.channels() * size).next_multiple_of(grain.into()) as f64 * gemm.taps() as f64;
    let mmas = window_bytes * gemm.positions() as f64 / f64::from(WGMMA_ROWS * K_BLOCK_BYTES);
    let column_tiles = gemm.columns().div_ceil(widest.into()) as f64;
    let columns = (gemm.columns() as f64 / column_tiles).max(narrowest.into());
    let each = match arithmetic {
        Arithmetic::Tf32x3 => fit.tf32x3_column_cycles * columns + fit.tf32x3_a_cycles[0],
        _ => wgmma_cycles(columns, fit),
    };
    let cycles = gemm.groups as f64 * column_tiles * mmas * each;
    let [read, written] = gemm.bytes_read_and_written();
    let memory_us = (read / fit.read_share + written / fit.write_share) / target.bytes_per_us;
    fit.launch_us + soft_max(fit.sharpness, [cycles / (fit.clock_share * target.device_cycles_per_us()), memory_us])
}

impl Profile {
    /// About the least time of a kernel's tilings, in a tenth of the time that their estimates would take. It is the same
    /// model, with sums for its soft maxima, and an ideal split.
    pub fn rough_us(&self, spec: &Spec, is_ping_pong: bool, lowering: &Lowering, target: &Target) -> f64 {
        /// The share of the lesser of some overlapping times that is taken to show, in a k-tile and overall.
        const SHOWN: [f64; 2] = [0.06, 0.2];
        /// The share of shared memory that a resident filter may take.
        const RESIDENT_SHARE: f64 = 0.78;
        /// What a byte of partials costs, against one at memory's peak rate.
        const PARTIAL_COST: f64 = 1.4;
        let (fit, reduce_us) = (self.fit, target.calibration.split_k.launch_us);
        let (gemm, counts, slots) = (&lowering.gemm, &lowering.counts, f64::from(target.multiprocessors));
        let tile_rows = spec.consumer_rows * if is_ping_pong { 1 } else { spec.consumers };
        let column_tiles = (gemm.columns() as u32).div_ceil(spec.columns);
        let tiles = f64::from(counts.rows.div_ceil(tile_rows)) * f64::from(column_tiles) * gemm.groups as f64;
        let [rows, columns, k_tiles, phases] = [tile_rows, spec.columns, counts.k_tiles, counts.phases].map(f64::from);

        let [a_bytes, b_bytes] = [rows, columns].map(|lines| lines * f64::from(ROW_BYTES));
        let stays = may_be_resident(spec, lowering)
            && tiles > slots
            && k_tiles * b_bytes < RESIDENT_SHARE * f64::from(target.shared_bytes);
        let copied = self.copy_factors[0] * a_bytes * self.a_tiles_per_k_tile
            + if stays { 0.0 } else { self.copy_factors[1] * b_bytes };
        let multiply =
            self.multiply_cycles(spec, tile_rows, is_ping_pong, (columns / 2.0).max(fit.a_read_cycles + columns / 4.0));
        let [threads, shared] = self.thread_cycles(spec, tile_rows, lowering, !stays);
        let limits = [
            multiply + shared,
            copied * fit.copy_bytes_per_cycle.recip(),
            threads.max(fit.k_tile_cycles[usize::from(lowering.is_wgrad())] + fit.copy_issue_cycles),
        ];
        let tile = k_tiles * (overlapped(SHOWN[0], limits) + fit.contention_cycles / 100.0 * copied);

        let accumulators = f64::from(spec.consumer_rows) * gemm.columns() as f64 / f64::from(column_tiles);
        let first_a_bytes = if lowering.is_wgrad() { a_bytes * self.a_tiles_per_k_tile } else { a_bytes };
        let fill = fit.fill_k_tiles / fit.copy_bytes_per_cycle * (first_a_bytes + b_bytes);
        let memory_us = burst(lowering, tile_rows, fit) * (self.read_us + self.write_us);
        let overall_us = |cycles: f64, store: f64| {
            fit.launch_us + overlapped(SHOWN[1], [cycles * self.cycle_us, memory_us]) + (fill + store) * self.cycle_us
        };

        let store = accumulators * self.accumulator_store_cycles;
        let gap = |phase: f64| match is_ping_pong {
            true => self.gap_cycles[1].max(store / f64::from(spec.consumers) - phase),
            false => self.gap_cycles[0] + store,
        };
        let in_a_row = |count: f64, phase: f64| count * (phase + gap(phase)) - gap(phase);
        let together = in_a_row((tiles / slots).ceil() * phases, tile / phases);
        // Where tiles are few, blocks take their phases one by one, and most of those are shorter than the longest.
        let longest = tile * f64::from(counts.phase_k_tiles) / k_tiles;
        let apart =
            || longest.max(in_a_row((tiles * phases / slots).ceil(), longest) * (tile / phases / longest).min(1.0));
        let whole_us = overall_us(if phases > 1.0 && tiles < slots { together.min(apart()) } else { together }, store);

        let partial_us = PARTIAL_COST * tiles * rows * columns * size_of::<f32>() as f64 / target.bytes_per_us;
        let whole_us = if self.is_always_split { whole_us + reduce_us + partial_us } else { whole_us };
        let whole_us = match most_cluster_splits(spec, (tiles * phases) as u32, lowering, target) {
            0 => whole_us,
            1 if !self.is_always_split => whole_us,
            splits => {
                let reduction = self.cluster_cycles(spec, tile_rows, splits);
                whole_us.min(overall_us(tile / phases / f64::from(splits), reduction))
            }
        };

        // A long K is split however many tiles there are.
        let least = f64::from(counts.least_splits);
        let splits = (slots / tiles).max(2.0).min(k_tiles / f64::from(MIN_SPLIT_K_TILES)).max(least);
        if least == 1.0 && (gemm.is_quantized() || splits < 2.0 || (2.0 * tiles > slots && !lowering.is_wgrad())) {
            return whole_us;
        }
        let split_us = |splits: f64| {
            overall_us(tile * splits.recip().max(tiles / slots), accumulators * partial_store_cycles(fit))
                + splits * partial_us
        };
        whole_us.min(reduce_us + split_us(splits).min(split_us((splits / 3.0).max(2.0).max(least))))
    }
}

/// The longest of some times, and the `shown` share of the others.
fn overlapped<const N: usize>(shown: f64, times: [f64; N]) -> f64 {
    (1.0 - shown) * times.into_iter().fold(0.0, f64::max) + shown * times.iter().sum::<f64>()
}
