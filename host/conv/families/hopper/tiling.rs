//! The run-time choices for a GEMM on one kernel: its tiles, stages, splits and blocks.

use arrayvec::ArrayVec;
use warpweft_kernels::gemm::mainloop::wgmma::WGMMA_ROWS;
use warpweft_kernels::gemm::scheduler::Schedule;
use warpweft_kernels::gemm::split_k::cluster::{self, Clusters};
use warpweft_kernels::ops::conv::hopper::Spec;
use warpweft_kernels::table::Row;

use super::lowering::{Counts, Lowering};
use super::shared_memory::{BTiles, TileBytes};
use crate::conv::families::distinct;
use crate::conv::families::gemm::{OutputPath, schedule_of};
use crate::conv::families::prelude::*;

/// A split of fewer k-tiles is not worth its partials.
pub(super) const MIN_SPLIT_K_TILES: u32 = 4;
/// The same, where a cluster reduces them.
const MIN_CLUSTER_K_TILES: u32 = 2;
/// Wgrad may have more tiles than multiprocessors, and still too few to share out evenly. Its splits may
/// then fill up to so many waves.
const MAX_WAVES: u32 = 6;
const WIDE_GROUP_BYTES: u64 = 512;
/// The most row blocks that a warp adds to its statistics, whose sums have one level.
const MAX_SUMMED_ROW_BLOCKS: u32 = 4096;

/// The choices that are made at run time for one kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub row: &'static Row<Spec>,
    pub is_ping_pong: bool,
    pub tile_rows: u32,
    pub row_tiles: u32,
    pub column_tiles: u32,
    pub bytes: TileBytes,
    pub b_tiles: BTiles,
    pub stages: u32,
    /// The phases of a tile that one block computes, and the blocks that its phases take.
    pub phases: [u32; 2],
    pub splits: u32,
    /// Whether each tile has a cluster, which reduces its splits without a second launch.
    pub is_in_clusters: bool,
    pub tiles: u32,
    pub blocks: u32,
}

impl Tiling {
    /// Calls `visit` with every tiling that is legal and could be the best.
    pub fn each(
        row: &'static Row<Spec>,
        is_ping_pong: bool,
        lowering: &Lowering,
        target: &Target,
        mut visit: impl FnMut(&Self),
    ) {
        let Some(mut whole) = Self::whole(row, is_ping_pong, lowering, target) else { return };
        if row.spec.has_statistics {
            let resident = whole.with_resident_b(lowering, target);
            let tilings = [Some(whole), resident].map(|tiling| tiling?.with_statistics(lowering, target));
            return tilings.iter().flatten().for_each(visit);
        }
        visit(&whole);
        if may_be_resident(&row.spec, lowering) {
            whole.with_resident_b(lowering, target).inspect(&mut visit);
        }

        // Cutting it up further pays only while that puts idle multiprocessors to work.
        if whole.phases[0] > 1 && whole.blocks < target.multiprocessors {
            let apart = Self { phases: [1, whole.phases[0]], ..whole }.with_splits(whole.splits, lowering, target);
            whole = apart.inspect(&mut visit).unwrap_or(whole);
        }
        for splits in whole.finer_splits(lowering, target.multiprocessors) {
            whole.with_splits(splits, lowering, target).inspect(&mut visit);
        }
        let most = most_cluster_splits(&row.spec, whole.tiles / whole.splits, lowering, target);
        for splits in distinct([most, most.min(4), most.min(2), most.min(1)].map(u64::from)) {
            whole.in_clusters(splits as u32, lowering, target).inspect(&mut visit);
        }
    }

    /// With a cluster of so many `splits` for each tile, unless one would be empty. A single split stands in for the
    /// launch that stores a channels-first wgrad.
    fn in_clusters(&self, splits: u32, lowering: &Lowering, target: &Target) -> Option<Self> {
        let (gemm, a_tiles) = (&lowering.gemm, lowering.counts.phase_a_tiles);
        let least = self.splits.max(if gemm.has_taps_closest() { 1 } else { 2 });
        (splits >= least && self.phases[0] == 1).then_some(())?;
        let splits = Some(a_tiles.div_ceil(a_tiles.div_ceil(splits))).filter(|&splits| splits >= least)?;
        (self.tiles / self.splits <= target.resident_clusters(splits)).then_some(())?;
        let room = self.bytes.layout(self.stages, self.b_tiles, self.is_ping_pong, lowering).barriers;
        (self.tile_rows * self.row.spec.columns * size_of::<f32>() as u32 <= room).then_some(())?;
        Some(Self { is_in_clusters: true, ..self.with_splits(splits, lowering, target)? })
    }

    /// The kernel's form of its clusters.
    pub fn clusters(&self) -> Clusters {
        match self.is_in_clusters {
            true => Clusters { splits: Divisor::new(self.splits), count: self.tiles / self.splits },
            false => Clusters::NONE,
        }
    }

    /// The tiling with streamed B tiles, all phases together and the fewest splits.
    fn whole(row: &'static Row<Spec>, is_ping_pong: bool, lowering: &Lowering, target: &Target) -> Option<Self> {
        (lowering.k_tiles_per_a_tile() * lowering.k_tile() <= MAX_CHAIN_TERMS).then_some(())?;
        let (spec, counts) = (&row.spec, &lowering.counts);
        let tile_rows = spec.consumer_rows * if is_ping_pong { 1 } else { spec.consumers };
        let bytes = TileBytes::new(spec, lowering, tile_rows)?;
        let uncounted = Self {
            row,
            is_ping_pong,
            tile_rows,
            row_tiles: counts.rows.div_ceil(tile_rows),
            column_tiles: (lowering.gemm.columns() as u32).div_ceil(spec.columns),
            bytes,
            b_tiles: BTiles::Streamed,
            stages: bytes.stages(BTiles::Streamed, lowering, target)?,
            phases: [counts.phases, 1],
            splits: 0,
            is_in_clusters: false,
            tiles: 0,
            blocks: 0,
        };
        uncounted.with_splits(counts.least_splits, lowering, target)
    }

    fn with_splits(&self, splits: u32, lowering: &Lowering, target: &Target) -> Option<Self> {
        let factors = [lowering.gemm.groups as u32, self.row_tiles, self.phases[1], splits];
        let tiles = factors.into_iter().try_fold(self.column_tiles, u32::checked_mul)?;
        Self { splits, tiles, blocks: tiles.min(target.multiprocessors), ..*self }.if_countable(lowering)
    }

    /// The tiles from one to the next with the same columns, unless groups or phases go apart.
    pub fn period(&self, lowering: &Lowering) -> u32 {
        self.column_tiles * lowering.gemm.groups as u32
    }

    /// With blocks that each come back to the same columns, and do not split K.
    fn in_whole_periods(&self, lowering: &Lowering, target: &Target) -> Option<Self> {
        let blocks = self.tiles.min(target.multiprocessors / self.period(lowering) * self.period(lowering));
        (blocks > 0 && self.splits == 1).then_some(())?;
        Self { blocks, ..*self }.if_countable(lowering)
    }

    fn with_resident_b(&self, lowering: &Lowering, target: &Target) -> Option<Self> {
        let (b_tiles, periodic) = (BTiles::Resident, self.in_whole_periods(lowering, target)?);
        (periodic.blocks < self.tiles && lowering.gemm.has_every_tap()).then_some(())?;
        Some(Self { b_tiles, stages: self.bytes.stages(b_tiles, lowering, target)?, ..periodic })
    }

    fn with_statistics(&self, lowering: &Lowering, target: &Target) -> Option<Self> {
        let most_tiles = MAX_SUMMED_ROW_BLOCKS / (self.row.spec.consumer_rows / WGMMA_ROWS) / self.phases[0];
        self.in_whole_periods(lowering, target).filter(|it| it.tiles.div_ceil(it.blocks) <= most_tiles)
    }

    /// Itself, if its tiles and a block's k-tiles fit the kernel's counts.
    fn if_countable(self, lowering: &Lowering) -> Option<Self> {
        let tile_k_tiles =
            u64::from(lowering.counts.k_tiles) + u64::from(self.phases[0] * lowering.k_tiles_per_a_tile());
        let is_small = u64::from(self.tiles) * tile_k_tiles <= MAX_COUNT;
        let block_k_tiles = || {
            let split_k_tiles =
                lowering.counts.k_tiles.div_ceil(self.splits) + self.phases[0] * lowering.k_tiles_per_a_tile();
            u64::from(self.tiles.div_ceil(self.blocks)) * u64::from(split_k_tiles)
        };
        (is_small || block_k_tiles().max(self.tiles.into()) <= MAX_COUNT).then_some(self)
    }

    /// The larger numbers of splits that are worth trying, none of which leaves a split empty.
    fn finer_splits(&self, lowering: &Lowering, multiprocessors: u32) -> ArrayVec<u32, { 3 + MAX_WAVES as usize }> {
        let mut counts = ArrayVec::new();
        if self.tiles > multiprocessors && !lowering.is_wgrad() {
            return counts;
        }
        let (Counts { phase_k_tiles, phase_a_tiles, .. }, tiles) = (lowering.counts, self.tiles / self.splits);
        let filling =
            |waves: u32| (waves * multiprocessors / tiles).min(phase_k_tiles / MIN_SPLIT_K_TILES).max(self.splits);
        let mut consider = |splits: u32| {
            let splits = if splits > self.splits { phase_a_tiles.div_ceil(phase_a_tiles.div_ceil(splits)) } else { 0 };
            if splits > *counts.last().unwrap_or(&self.splits) {
                counts.push(splits);
            }
        };
        let one_wave = filling(1);
        [one_wave / 4, one_wave / 2, one_wave].into_iter().for_each(&mut consider);
        if lowering.is_wgrad() {
            let waves_per_split =
                |splits: u32| f64::from((tiles * splits).div_ceil(multiprocessors)) / f64::from(splits);
            let (least, mut best) = (self.tiles.div_ceil(multiprocessors), waves_per_split(one_wave));
            for splits in (least..least + MAX_WAVES).map(filling) {
                if waves_per_split(splits) < 0.97 * best {
                    best = waves_per_split(splits);
                    consider(splits);
                }
            }
        }
        counts
    }

    /// How many A tiles before a tile's end the epilogue starts loading. Much sooner, its loads would compete with those
    /// that fill the pipeline.
    pub fn prefetch_a_tiles(&self, lowering: &Lowering) -> u32 {
        /// A few latencies of memory.
        const LEAD_CYCLES: u32 = 4000;
        // The tensor cores take a cycle for 32 accumulators of a k-tile.
        let cycles = self.tile_rows * self.row.spec.columns / 32 * lowering.k_tiles_per_a_tile();
        LEAD_CYCLES.div_ceil(cycles)
    }

    /// The rows from each of a block's tiles to its next, or 0 unless there are several, with the same columns, phase and split.
    pub fn row_step(&self, lowering: &Lowering) -> u32 {
        let (period, has_outer_groups) = (self.period(lowering), self.schedule(lowering).groups[1].get() > 1);
        let is_regular =
            (self.phases, self.splits) == ([1, 1], 1) && !has_outer_groups && self.blocks.is_multiple_of(period);
        if is_regular && self.tiles > self.blocks { self.blocks / period * self.tile_rows } else { 0 }
    }

    /// The order of its tiles.
    pub fn schedule(&self, lowering: &Lowering) -> Schedule {
        // Narrow groups share cache lines, and so go together. Wide ones go apart, so that one's filter stays in L2.
        let (gemm, groups) = (&lowering.gemm, lowering.gemm.groups as u32);
        let is_wide = gemm.channels() * gemm.a.element_bytes >= WIDE_GROUP_BYTES;
        let keeps_columns = self.b_tiles == BTiles::Resident || self.row.spec.has_statistics;
        let groups = if is_wide && !keeps_columns { [1, groups] } else { [groups, 1] };
        // Phases that are apart go one after another, which spreads each of them over all blocks.
        let swath_rows = if self.phases[1] > 1 { self.row_tiles } else { 1 };
        let counts = [self.row_tiles, self.column_tiles, self.phases[1], self.splits];
        Schedule { tile_phases: self.phases[0], ..schedule_of(counts, groups, swath_rows) }
    }
}

/// The most splits with which a cluster for each of so many `tiles` runs at once, or 0 if clusters cannot be used.
pub(super) fn most_cluster_splits(spec: &Spec, tiles: u32, lowering: &Lowering, target: &Target) -> u32 {
    if !spec.has_clusters || !OutputPath::can_be_straight(&lowering.gemm) {
        return 0;
    }
    let most = cluster::MAX_SPLITS.min(lowering.counts.phase_k_tiles.div_ceil(MIN_CLUSTER_K_TILES));
    let most = most.min(target.multiprocessors / tiles);
    (1..=most).rev().find(|&splits| tiles <= target.resident_clusters(splits)).unwrap_or(0)
}

/// Cooperative (false) and ping-pong (true). 3xTF32's consumers already alternate within each k-tile.
pub(super) fn ping_pong_choices(spec: &Spec) -> &'static [bool] {
    if spec.arithmetic == Arithmetic::Tf32x3 { &[false] } else { &[false, true] }
}

/// Whether B tiles are a filter that could stay in shared memory. 3xTF32's halves of a B tile last only for their k-tile.
pub(super) fn may_be_resident(spec: &Spec, lowering: &Lowering) -> bool {
    !lowering.is_wgrad() && spec.arithmetic != Arithmetic::Tf32x3
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { row: Row { entry, spec }, tile_rows, stages, .. } = self;
        let sharing = if self.is_ping_pong { "ping-pong" } else { "cooperative" };
        write!(f, "{}: {tile_rows}x{} tiles, {sharing}, {stages} stages", entry.name, spec.columns)?;
        if self.b_tiles == BTiles::Resident {
            f.write_str(", filter resident")?;
        }
        if self.is_in_clusters {
            write!(f, ", {} {} in a cluster", self.splits, if self.splits == 1 { "split" } else { "splits" })?;
        }
        match self.phases {
            [1, 1] => Ok(()),
            [1, phases] => write!(f, ", {phases} phases apart"),
            [phases, _] => write!(f, ", {phases} phases together"),
        }
    }
}
