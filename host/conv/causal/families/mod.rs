//! The recipes of a causal convolution: on a vector kernel, or on the general ones alone.
//!
//! Estimates are rough. They are not fitted, and borrow the launch time and the share of memory of the repacking kernel,
//! which also streams.

mod general;
mod vector;

use warpweft_kernels::ops::conv::causal::{Role, THREADS, ThreadMap};
use warpweft_kernels::table::conv_causal::ROWS;

use super::problem::Problem;
use crate::conv::families::gemm::SplitK;
use crate::families::search::{Cost, Search};
use crate::prelude::*;

/// How long a thread waits for a batch of loads while memory is busy.
const LOAD_US: f64 = 1.0;

/// The launches of a run. It prints as their kernels and their pieces.
#[derive(Clone, Debug, Default)]
pub(crate) struct Recipe {
    pub(super) launches: Vec<Launch>,
    /// For the filter's gradient and for the bias's, whose partial sums lie in the workspace in that order. Without them
    /// there is one split, which is the result.
    pub(super) reducers: Option<[SplitK; 2]>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Launch {
    pub entry: &'static Entry,
    pub map: ThreadMap,
    pub scope: Scope,
    /// The splits of the partial sums that it writes, after those of earlier launches.
    pub splits: u64,
    /// How many of them differ in their sequences.
    pub sequence_splits: u64,
    us: f64,
}

/// The positions that a launch computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    /// All, as if each row were a sequence without states.
    Rows,
    /// All of each sequence.
    Sequences,
    /// Those at the ends of each sequence, which a launch over rows got wrong.
    Ends,
}

pub(super) fn search(problem: &Problem, target: &Target, search: &mut Search<Recipe>) -> Result<()> {
    if problem.channels() == 0 {
        search.offer(Cost::default(), Recipe::default());
        return Ok(());
    }
    let mut offers = general::recipes(problem, target, search.limit_bytes());
    match vector::recipes(problem, target) {
        Ok(recipes) => offers.extend(recipes),
        Err(reason) => search.refuse("conv_causal in vectors", reason),
    }
    for (cost, recipe) in offers.into_iter().filter_map(|launches| Recipe::of(launches, problem, target)) {
        search.offer(cost, recipe);
    }
    let (input, sequences) = (problem.input.sizes, problem.sequences);
    require!(search.best().is_some(), "the input {input:?} of {sequences} sequences is too large for one launch");
    Ok(())
}

impl Recipe {
    /// None if a grid or the partial sums are too large.
    fn of(mut launches: Vec<Launch>, problem: &Problem, target: &Target) -> Option<(Cost, Self)> {
        launches.retain(|launch| launch.map.units > 0);
        launches.iter().all(|launch| launch.blocks() <= Grid::MAX_BLOCKS.into()).then_some(())?;
        let mut cost = Cost::of_us(launches.iter().map(|it| target.calibration.repack.launch_us + it.us).sum());
        let splits = launches.iter().map(|launch| launch.splits).sum();
        // A vector kernel cannot round its sums to the filter's type.
        if splits == 0 || (splits == 1 && launches.iter().all(|it| it.splits == 0 || it.scope == Scope::Sequences)) {
            return Some((cost, Self { launches, reducers: None }));
        }
        let (channels, [channel_stride, _, tap_stride]) = (problem.channels(), problem.filter.used_strides());
        let reducer = |axes| SplitK::of_matrix(axes, problem.dtypes[1], splits, target);
        let (filter, filter_cost) = reducer([(channels, channel_stride), (problem.width(), tap_stride)])?;
        let (bias, bias_cost) = reducer([(channels, 1), (1, 0)])?;
        cost = cost + filter_cost + bias_cost;
        Some((cost, Self { launches, reducers: Some([filter, bias]) }))
    }

    /// Whether it has neither a vector kernel nor the one for a single position.
    pub(super) fn is_general(&self) -> bool {
        let mut tuned = ROWS.iter().filter(|row| row.spec.vectors_along.is_some() || row.spec.role == Role::Step);
        !tuned.any(|row| self.launches.iter().any(|launch| launch.entry.name == row.entry.name))
    }

    pub(super) fn kernels(&self) -> Vec<&'static Entry> {
        self.launches.iter().map(|launch| launch.entry).chain(self.reducers.map(|[filter, _]| filter.entry)).collect()
    }
}

impl Launch {
    pub fn blocks(&self) -> u64 {
        self.map.units.div_ceil((THREADS / self.map.lanes).into())
    }
}

/// Units of so many rows or sequences, channels and pieces, each of `span` positions.
fn thread_map([outer, channels, pieces]: [u64; 3], span: u64, lanes: u64, time_innermost: bool) -> ThreadMap {
    let radices = if time_innermost { [pieces, channels] } else { [channels, pieces] };
    ThreadMap {
        radices: radices.map(|radix| WideDivisor::new(radix.max(1))),
        units: outer.saturating_mul(channels).saturating_mul(pieces),
        pieces,
        span,
        lanes: lanes as u32,
        time_innermost: time_innermost.into(),
    }
}

/// The time that memory takes over the tensors that a pass streams.
fn memory_us(problem: &Problem, target: &Target) -> f64 {
    problem.streamed_bytes() / (target.calibration.repack.memory_share[0] * target.bytes_per_us)
}

/// The threads of a kernel that the device holds at once.
fn resident_threads(entry: &Entry, target: &Target) -> u64 {
    u64::from(target.multiprocessors * entry.resident_blocks * THREADS)
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let launches = self.launches.iter().map(|Launch { entry, map, scope, splits, .. }| match scope {
            Scope::Ends => format!("{} at the ends", entry.name),
            Scope::Sequences if *splits > 0 => format!("{} in {splits} splits", entry.name),
            _ => format!("{} in pieces of {}", entry.name, map.span),
        });
        let launches: Vec<_> = launches.collect();
        if launches.is_empty() {
            f.write_str("no launch, as nothing is written")
        } else {
            f.write_str(&launches.join(", "))
        }
    }
}
