//! SpMM's recipes. They differ in how they cut long rows, in whether they repack the dense operand, and in whether dense
//! tiles, or the whole matrix, go to the tensor cores.

mod densified;

use std::iter::successors;

use warpweft_kernels::ops::sparse::spmm::Role;
use warpweft_kernels::ops::sparse::tile::SIDE;
use warpweft_kernels::table::spmm::ROWS;

use self::densified::Densified;
use super::problem::Problem;
use crate::Algorithm;
use crate::families::search::{Cost, Search};
use crate::prelude::*;
use crate::sparse::families::balance::{
    MAX_CHAIN, MIN_SEGMENT, SECOND_LAUNCH_ENTRIES, balanced_length, length_for_serial_merge,
};
use crate::sparse::families::repack::MaybeRepacked;
use crate::sparse::families::row_sums::row_elements;
use crate::sparse::families::tile_work::{MOST_TILES, Tiles};
use crate::sparse::problem::census::Census;
use crate::sparse::problem::rows::Rows;
use crate::sparse::problem::tiling::Contents;

/// The name under which the tile kernels decline together.
const TILES: &str = "spmm_tiles";
const THREADS_A_MULTIPROCESSOR: f64 = 1024.0;
/// How much longer a vector of 16-bit elements takes than one of f32, as it has twice the products and must be widened.
const WIDENING_FACTOR: f64 = 1.25;
/// A tile's time in a block that is alone, on an H200. It has one stage, and its values' loads wait for its bitmap's.
const TILE_LATENCY_US: f64 = 2.1;

/// The launches of a run.
#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    /// Its copy comes first in the workspace, and the partials after it.
    pub dense: MaybeRepacked<1>,
    pub split: Split,
    /// The entries by the row of the output that they add to, unless the output is empty.
    pub rows: Option<Arc<Rows>>,
    /// The tiles of those rows, and the elements in a slice of the depth. The split is then that of the other entries.
    pub tiles: Option<(Tiles, u32)>,
    /// What the runs that it takes launch instead of all that.
    pub densified: Option<Densified>,
}

/// How rows are cut into segments of at most `longest` entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Split {
    /// One launch sums all segments. Those of cut rows leave partials of so many `bytes`, which a second launch adds up.
    Partials { longest: u32, bytes: u64 },
    /// Each launch adds one more segment of the long rows to the output, which needs no workspace.
    Rounds { longest: u32 },
}

/// What the recipes for an output that is not empty are made from.
struct Family<'a> {
    problem: &'a Problem,
    target: &'a Target,
    rows: Arc<Rows>,
    /// The size of one slot's partials.
    slot_bytes: u64,
}

pub(super) fn search(problem: &Problem, device: &Device, search: &mut Search<Recipe>) -> Result<()> {
    let Problem { pattern, transposed, dense, output, .. } = problem;
    if output.expected.elements == 0 {
        let (dense, split) = (MaybeRepacked::in_place([*dense]), Split::Partials { longest: 0, bytes: 0 });
        search.offer(Cost::default(), Recipe { dense, split, rows: None, tiles: None, densified: None });
        return Ok(());
    }
    let (rows, slot_bytes) = (Rows::of(pattern, *transposed)?, row_elements(output, dense.expected.size.max(4))?);
    let family = Family { problem, target: &device.target, rows, slot_bytes };
    let gather = family.default_gather(search.limit_bytes())?;
    if search.admits("spmm", Algorithm::Gather) {
        family.offer(gather.clone(), search);
        if search.is_thorough() {
            family.search_other_gathers(&gather, search)?;
        }
    }
    if search.admits(TILES, Algorithm::Tiles) {
        match family.operand_for_tiles().map(|dense| family.search_tiles(dense, search)) {
            Err(reason) => search.refuse(TILES, reason),
            Ok(Err(error @ Error::OutOfMemory { .. })) => {
                search.refuse(TILES, format_args!("finding them failed: {error}"))
            }
            Ok(result) => result?,
        }
    }
    if search.admits(densified::NAME, Algorithm::ImplicitGemm) {
        match Densified::new(problem, device, search.limit_bytes()) {
            Err(reason) => search.refuse(densified::NAME, reason),
            // That spares most plans the wait for the device.
            Ok(densified) if !search.wants(densified.cost) => {}
            Ok(densified) if pattern.is_strictly_sorted()? => {
                let otherwise = search.best().map_or(gather, |best| best.recipe.clone());
                family.offer(Recipe { densified: Some(densified), ..otherwise }, search);
            }
            Ok(_) => {
                search.refuse(densified::NAME, "the entries are repeated, or in order neither of row nor of column")
            }
        }
    }
    Ok(())
}

impl Family<'_> {
    fn default_gather(&self, limit_bytes: u64) -> Result<Recipe> {
        let (&Problem { dtype, dense, .. }, rows, entries) = (self.problem, &self.rows, self.problem.pattern.len());
        // A copy pays where rows are scattered in memory, and each is read more than once.
        let pays = |copy: &MaybeRepacked<1>| entries as u64 > dense.sizes[1] && copy.repack.cost.bytes <= limit_bytes;
        let chosen = self.repacked().filter(pays).unwrap_or_else(|| MaybeRepacked::in_place([dense]));
        let length = length_for_serial_merge(rows, self.share(entries, &chosen)).max(rows.least_length());
        for length in doubling(length) {
            let recipe = self.gather(&chosen, self.partials(length)?);
            if recipe.workspace_bytes() <= limit_bytes {
                return Ok(recipe);
            }
        }
        // Rounding a 16-bit output after each round would lose more than one long chain does.
        Ok(self.gather(&chosen, Split::Rounds { longest: if dtype.size() == 2 { u32::MAX } else { MAX_CHAIN } }))
    }

    fn search_other_gathers(&self, default: &Recipe, search: &mut Search<Recipe>) -> Result<()> {
        let mut splits = doubling(MIN_SEGMENT).map(|length| self.partials(length)).collect::<Result<Vec<_>>>()?;
        splits.dedup();
        for dense in [MaybeRepacked::in_place([self.problem.dense])].into_iter().chain(self.repacked()) {
            let is_default =
                |split| dense.repack.cost.bytes == default.dense.repack.cost.bytes && split == default.split;
            for &split in splits.iter().filter(|&&split| !is_default(split)) {
                self.offer(self.gather(&dense, split), search);
            }
        }
        Ok(())
    }

    fn gather(&self, dense: &MaybeRepacked<1>, split: Split) -> Recipe {
        Recipe { dense: dense.clone(), split, rows: Some(self.rows.clone()), tiles: None, densified: None }
    }

    fn partials(&self, longest: u32) -> Result<Split> {
        let bytes = self.rows.slots(longest)?.saturating_mul(self.slot_bytes);
        Ok(Split::Partials { longest: longest.min(self.rows.longest.max(MIN_SEGMENT)), bytes })
    }

    /// A copy of a dense operand whose rows are not contiguous.
    fn repacked(&self) -> Option<MaybeRepacked<1>> {
        self.in_vectors().filter(|_| self.problem.dense.strides[2] > 1)
    }

    /// The dense operand in vectors, if its depth is a whole number of them.
    fn in_vectors(&self) -> Option<MaybeRepacked<1>> {
        let dense = self.problem.dense;
        let is_whole = dense.sizes[2].is_multiple_of(dense.vector_len()) && dense.expected.elements > 0;
        is_whole.then(|| MaybeRepacked::in_vectors([dense], self.target)).flatten()
    }

    /// The dense operand as the tile kernels would read it, or why they decline.
    fn operand_for_tiles(&self) -> Result<MaybeRepacked<1>, String> {
        let Problem { pattern, dtype, values, .. } = self.problem;
        if dtype.size() != 2 || values.dtypes[1] != *dtype {
            return Err("it takes only operands and values of one 16-bit type".into());
        }
        self.target.admit(Tier::Sm80)?;
        pattern.admit_tiles()?;
        let is_near = |it: &MaybeRepacked<1>| {
            [it.matrices[0].strides[1], it.matrices[0].sizes[2], values.strides[1]].iter().all(|&step| step < 1 << 30)
        };
        self.in_vectors()
            .filter(is_near)
            .ok_or_else(|| "the depth is no multiple of 8, or a stride is 2³⁰ or more".into())
    }

    fn search_tiles(&self, dense: MaybeRepacked<1>, search: &mut Search<Recipe>) -> Result<()> {
        let is_scattered = Census::of(&self.problem.pattern)?.is_scattered;
        let Some(tiling) = (if is_scattered { None } else { self.rows.tiling(Contents::Values)? }) else {
            search.refuse(TILES, "the entries are too scattered for any tile");
            return Ok(());
        };
        let ([batches, _, depth], gathered) = (self.problem.output.sizes, tiling.counts()[1]);
        let longest = balanced_length(self.rows.longest.min(gathered), self.share(gathered as usize, &dense));
        let kernels =
            ROWS.iter().filter(|row| row.spec.role == Role::Tiles && row.spec.vector.dtype == self.problem.dtype);
        for (entry, slice) in kernels.map(|row| (&row.entry, row.spec.vector.elements)) {
            let Some(tiles) = Tiles::new(entry, tiling.clone(), batches * depth.div_ceil(slice.into()), self.target)
            else {
                search.refuse(entry.name, "its tiles are too many for one launch");
                continue;
            };
            let bytes = |slots: u64| slots.saturating_mul(self.slot_bytes);
            let fits = |slots| dense.repack.cost.bytes.saturating_add(bytes(slots)) <= search.limit_bytes();
            let (tiles, longest, slots) = tiles.fitted(longest, MOST_TILES, fits)?;
            let others = self.gather(&dense, Split::Partials { longest, bytes: bytes(slots) });
            self.offer(Recipe { tiles: Some((tiles, slice)), ..others }, search);
        }
        Ok(())
    }

    /// The part of so many `entries` that each of the device's threads would sum if all had the same number.
    fn share(&self, entries: usize, dense: &MaybeRepacked<1>) -> f64 {
        let [batches, _, depth] = self.problem.output.sizes;
        let terms = entries as f64 * (batches * depth / dense.elements_a_load()) as f64;
        terms / (THREADS_A_MULTIPROCESSOR * f64::from(self.target.multiprocessors))
    }

    fn offer(&self, recipe: Recipe, search: &mut Search<Recipe>) {
        let us = recipe.densified.as_ref().map_or_else(|| self.estimate_us(&recipe), |densified| densified.cost.us);
        search.offer(Cost { us, bytes: recipe.workspace_bytes() }, recipe);
    }

    /// A rough time. It is not fitted: it borrows the rates of SDDMM's gather kernel, and takes a lone thread to be twice as
    /// fast as one of many, as [`balanced_length`] does.
    fn estimate_us(&self, Recipe { dense, split, tiles, .. }: &Recipe) -> f64 {
        let (target, fit) = (self.target, &self.target.calibration.sddmm_gather);
        let load_us = THREADS_A_MULTIPROCESSOR * 16.0 / (fit.bytes_per_cycle * target.cycles_per_us) / 2.0;
        let entry_us = load_us * if self.problem.dtype.size() == 2 { WIDENING_FACTOR } else { 1.0 };
        let gathered = tiles.as_ref().map_or(self.problem.pattern.len() as u32, |(tiles, _)| tiles.tiling.counts()[1]);
        let longest_row = self.rows.longest.min(gathered);
        let (longest, later_entries, partials_bytes) = match *split {
            Split::Partials { longest, bytes: 0 } => (longest, 0.0, 0),
            Split::Partials { longest, bytes } => {
                (longest, SECOND_LAUNCH_ENTRIES + f64::from(longest_row / longest), bytes)
            }
            Split::Rounds { longest } => (longest_row, SECOND_LAUNCH_ENTRIES * f64::from(longest_row / longest), 0),
        };
        let entries =
            f64::from(longest.min(longest_row)).max(2.0 * self.share(gathered as usize, dense)) + later_entries;
        let tiles_us = tiles.as_ref().map_or(0.0, |(tiles, slice)| {
            let later_us = if gathered > 0 { fit.launch_us } else { 0.0 };
            let segment_us = TILE_LATENCY_US * f64::from(tiles.length.min(tiles.tiling.counts()[0]));
            tiles.busy_us(tile_cycles(*slice), target).max(segment_us)
                + later_us
                + 2.0 * partials_bytes as f64 / target.bytes_per_us
        });
        dense.repack.cost.us + fit.launch_us + entry_us * entries + tiles_us
    }
}

/// The lengths of segments from `first` up.
fn doubling(first: u32) -> impl Iterator<Item = u32> {
    successors(Some(first), |length| Some(2 * length).filter(|&length| length <= MAX_CHAIN))
}

/// The cycles of a tile in a `slice` of so many elements. Shared memory bounds it, and moves one line in each.
fn tile_cycles(slice: u32) -> f64 {
    const SHARE_OF_PEAK: f64 = 0.5;
    // A row of values has two shuffles, two loads, a store and its share of the fragments. A dense row is written once, and
    // read by four warps.
    f64::from(SIDE * (6 + 5 * 2 * slice / LINE_BYTES as u32)) / SHARE_OF_PEAK
}

impl Recipe {
    pub fn workspace_bytes(&self) -> u64 {
        let partials = if let Split::Partials { bytes, .. } = self.split { bytes } else { 0 };
        let densified = self.densified.as_ref().map_or(0, |densified| densified.cost.bytes);
        self.dense.repack.cost.bytes.saturating_add(partials).max(densified)
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(densified) = &self.densified {
            return densified.fmt(f);
        } else if let Some((Tiles { entry, tiling, length, .. }, _)) = &self.tiles {
            let [count, entries] = tiling.counts();
            write!(f, "{}: {count} tiles in segments of {length}, and {entries} entries by ", entry.name)?;
        }
        match self.split {
            Split::Partials { longest: 0, .. } => f.write_str("no launch, as the output is empty"),
            Split::Partials { bytes: 0, .. } | Split::Rounds { longest: u32::MAX } => f.write_str("spmm: whole rows"),
            Split::Partials { longest, .. } => write!(f, "spmm: rows in segments of {longest}"),
            Split::Rounds { longest } => write!(f, "spmm: rows in segments of {longest}, a launch for each"),
        }?;
        f.write_str(if self.dense.repack.cost.bytes > 0 { ", repacked" } else { "" })
    }
}
