//! SDDMM's two families, and the recipes that divide a pattern between a tile kernel and the gather kernel.

mod cost;
pub(super) mod gather;
mod tiles;

use std::collections::hash_map::{Entry, HashMap};

use warpweft_kernels::table;

use self::gather::Gather;
use self::tiles::TileKernel;
use super::problem::Problem;
use crate::Algorithm;
use crate::families::search::{Cost, Search};
use crate::prelude::*;
use crate::sparse::families::repack::MaybeRepacked;
use crate::sparse::problem::census::{CELL, Census, Count, SPARSEST_CELL};

/// The name under which the tile kernels decline together.
const TILES: &str = "sddmm_tiles";

/// The launches of a run.
#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    pub operands: MaybeRepacked<2>,
    pub tiled: Option<Tiled>,
    pub gather: Gather,
    /// The entries that no tile takes, or 0 if there are no values.
    pub gathered: u64,
}

/// The part of a pattern that a tile kernel takes: the tiles with at least `least` entries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiled {
    pub kernel: TileKernel,
    pub least: u32,
    tiles: u64,
    entries: u64,
}

pub(super) fn search(problem: &Problem, device: &Device, search: &mut Search<Recipe>) -> Result<()> {
    let (&Problem { operands: [a, b], values, .. }, target) = (problem, &device.target);
    let (has_work, has_depth) = (values.expected.elements > 0, a.sizes[2] > 0);
    let in_vectors = (has_work && has_depth).then(|| MaybeRepacked::in_vectors([a, b], target)).flatten();

    if !has_work || search.admits("sddmm_gather", Algorithm::Gather) {
        let repacked = in_vectors.clone().filter(|_| !(a.is_in_vectors() && b.is_in_vectors()));
        let gathered = if has_work { problem.pattern.len() as u64 } else { 0 };
        for operands in [MaybeRepacked::in_place([a, b])].into_iter().chain(repacked) {
            for gather in Gather::all(problem, &operands, target) {
                Recipe { operands: operands.clone(), tiled: None, gather, gathered }.offer(problem, search);
            }
        }
    }
    if has_work && search.admits(TILES, Algorithm::Tiles) {
        match in_vectors {
            Some(operands) => search_tiles(problem, operands, target, search)?,
            None if has_depth => search.refuse(TILES, "the operands are too large to repack"),
            None => search.refuse(TILES, "the depth is 0"),
        }
    }
    Ok(())
}

fn search_tiles(
    problem: &Problem,
    operands: MaybeRepacked<2>,
    target: &Target,
    search: &mut Search<Recipe>,
) -> Result<()> {
    let Problem { pattern, batches, dtype, .. } = problem;
    if let Err(reason) = pattern.admit_tiles() {
        search.refuse(TILES, reason);
        return Ok(());
    }
    let (entries, kernels) = (pattern.len() as u64, TileKernel::all(problem, operands.matrices, target).into_iter());
    let kernels: Vec<_> =
        kernels.filter_map(|it| it.map_err(|(name, reason)| search.refuse(name, reason)).ok()).collect();
    if kernels.is_empty() {
        search.refuse(TILES, format_args!("none of its kernels takes {dtype} here"));
        return Ok(());
    }
    let census = Census::of(pattern)?;
    if census.is_scattered {
        search.refuse(TILES, "three quarters of the entries are too scattered for any tile");
        return Ok(());
    }

    let gathers = || Gather::all(problem, &operands, target);
    let us_per_entry = gathers().map(|gather| gather.us_per_entry()).fold(f64::MAX, f64::min) / *batches as f64;
    let mut tiles_by_shape = HashMap::new();
    for kernel in kernels {
        let tiles = match tiles_by_shape.entry(kernel.shape) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(census.tiles(kernel.shape, 1)?),
        };
        // Either each tile pays for itself, or all are taken to save the second launch.
        let worthwhile = Tiled::new(kernel, tiles, (kernel.us_per_tile(0.0) / us_per_entry) as u32 + 1);
        let all = Tiled::new(kernel, tiles, 1);
        let cells = all.tiles * u64::from(kernel.shape[0] / CELL * (kernel.shape[1] / CELL));
        let all =
            Some(all).filter(|all| all.tiles > worthwhile.tiles && cells * u64::from(SPARSEST_CELL) <= 4 * entries);
        let is_legal = |tiled: &Tiled| tiled.tiles > 0 && kernel.can_count(tiled.tiles.saturating_mul(*batches));
        let mut legal = [worthwhile].into_iter().chain(all).filter(is_legal).peekable();
        if legal.peek().is_none() {
            search.refuse(&kernel.to_string(), "its tiles are too sparse, or too many to count");
        }
        for tiled in legal {
            let gathered = entries - tiled.entries;
            let estimate = |gather: &Gather| gather.estimate_us(gathered.max(1));
            let gather = gathers().min_by(|a, b| estimate(a).total_cmp(&estimate(b))).expect("some subwarp size suits");
            Recipe { operands: operands.clone(), tiled: Some(tiled), gather, gathered }.offer(problem, search);
        }
    }
    Ok(())
}

impl Tiled {
    fn new(kernel: TileKernel, tiles: &[Count], least: u32) -> Self {
        let chosen = tiles.iter().filter(|tile| tile.entries >= least);
        let (tiles, entries) =
            chosen.fold((0, 0), |(tiles, entries), tile| (tiles + 1, entries + u64::from(tile.entries)));
        Self { kernel, least, tiles, entries }
    }
}

impl Recipe {
    pub fn kernels(&self) -> Vec<&'static table::Entry> {
        let products = [self.tiled.map(|tiled| tiled.kernel.entry), (self.gathered > 0).then_some(self.gather.entry)];
        products.into_iter().flatten().chain(self.operands.repack.kernel()).collect()
    }

    fn offer(self, problem: &Problem, search: &mut Search<Self>) {
        let tiles_us = self.tiled.map_or(0.0, |Tiled { kernel, tiles, entries, .. }| {
            kernel.estimate_us(tiles * problem.batches, entries as f64 / tiles as f64)
        });
        let gather_us = self.gather.estimate_us(self.gathered);
        search.offer(self.operands.repack.cost + Cost::of_us(tiles_us) + Cost::of_us(gather_us), self);
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { gather, gathered, .. } = self;
        match (self.tiled, gathered) {
            (None, 0) => f.write_str("no launch, as there are no values")?,
            (None, _) => write!(f, "{gather}")?,
            (Some(Tiled { kernel, tiles, .. }), 0) => write!(f, "{kernel}, {tiles} of them")?,
            (Some(Tiled { kernel, tiles, .. }), _) => {
                write!(f, "{kernel}, {tiles} of them, and {gathered} entries by {gather}")?;
            }
        }
        self.operands.repack.fmt(f)
    }
}
