//! Launches of the general kernels, which take every legal problem, and the ends of the sequences for any other.
//! The kernel for one position is like them, but for its filter.

use warpweft_kernels::ops::conv::causal::general::MARGINS;
use warpweft_kernels::ops::conv::causal::{Role, TAPS, THREADS, step};
use warpweft_kernels::table::conv_causal::ROWS;

use super::{LOAD_US, Launch, Scope, memory_us, resident_threads, thread_map};
use crate::CausalPass;
use crate::conv::causal::problem::Problem;
use crate::prelude::*;

/// The positions of a thread, where pieces are free to choose.
const THREAD_POSITIONS: u64 = 8;
/// With channels innermost, a block keeps at least so many side by side.
const LEAST_BLOCK_CHANNELS: u64 = 16;
/// About what a thread runs to find its place, and for each batch of taps at each position.
const SETUP_INSTRUCTIONS: f64 = 150.0;
const BATCH_INSTRUCTIONS: f64 = 130.0;
/// The instructions of single threads that a multiprocessor runs in a cycle.
const INSTRUCTIONS_PER_CYCLE: f64 = 96.0;

/// The launches of each recipe. One of them needs at most `limit_bytes` of workspace.
pub(super) fn recipes(problem: &Problem, target: &Target, limit_bytes: u64) -> Vec<Vec<Launch>> {
    let (general, length) = (General { problem, target }, problem.length());
    if problem.pass == CausalPass::Forward {
        let whole = vec![general.positions(Role::Fprop, Scope::Sequences, length, false)];
        let in_pieces = [vec![general.positions(Role::Fprop, Scope::Rows, length, true)], ends(problem, target)];
        // Up to that length, the launch for the ends computes every output.
        let other = if length <= problem.history().max(1) {
            general.step().map(|it| vec![it])
        } else {
            Some(in_pieces.concat())
        };
        return [whole].into_iter().chain(other).collect();
    }

    // Any packed sequence may be as long as the row, so pieces of each would mostly be empty.
    let mut dgrad = if problem.is_packed {
        vec![general.positions(Role::Dgrad, Scope::Rows, length, true)]
    } else {
        let state = if problem.has_states { problem.history() } else { 0 };
        vec![general.positions(Role::Dgrad, Scope::Sequences, state + length, true)]
    };
    dgrad.extend(ends(problem, target).first().filter(|_| problem.is_packed));
    let split_bytes =
        (problem.channels() * (problem.width() + 1)).saturating_mul(sum_type(problem.dtypes[0]).size() as u64);
    let mut wgrads = [limit_bytes / split_bytes, 1].map(|most| general.wgrad(Scope::Sequences, length, most)).to_vec();
    wgrads.dedup_by_key(|launch| launch.splits);
    wgrads.into_iter().map(|wgrad| [&dgrad[..], &[wgrad]].concat()).collect()
}

/// The launches that follow one over rows.
pub(super) fn ends(problem: &Problem, target: &Target) -> Vec<Launch> {
    let (general, history) = (General { problem, target }, problem.history());
    let head = history.min(problem.length());
    match problem.pass {
        _ if history == 0 || !(problem.has_states || problem.is_packed) => Vec::new(),
        CausalPass::Forward => vec![general.positions(Role::Fprop, Scope::Ends, head, false)],
        CausalPass::Backward => vec![
            general.positions(Role::Dgrad, Scope::Ends, history + problem.length().min(2 * history), false),
            general.wgrad(Scope::Ends, head, u64::MAX),
        ],
    }
}

struct General<'a> {
    problem: &'a Problem,
    target: &'a Target,
}

impl General<'_> {
    /// A launch that computes so many `positions` of each row or sequence, `in_pieces` or in one.
    fn positions(&self, role: Role, scope: Scope, positions: u64, in_pieces: bool) -> Launch {
        let (problem, entry) = (self.problem, self.entry(role));
        let outer = if scope == Scope::Rows { problem.input.sizes[0] } else { self.sequences() };
        let moves_states = role == Role::Fprop && scope != Scope::Rows && problem.has_states;
        let turns = positions.max(if moves_states { problem.history().div_ceil(TAPS as u64) } else { 0 });

        let wanted = resident_threads(entry, self.target).div_ceil(outer.saturating_mul(problem.channels()).max(1));
        let lanes = match (self.is_time_innermost(), in_pieces) {
            (true, true) => LANES.into(),
            (true, false) => wanted.clamp(LANES.into(), THREADS.into()),
            (false, true) => 1,
            (false, false) => wanted.min(u64::from(THREADS) / LEAST_BLOCK_CHANNELS.min(problem.channels())),
        };
        let lanes = lanes.min(turns).next_power_of_two();
        let span = if in_pieces { lanes * THREAD_POSITIONS } else { positions };
        let pieces = if in_pieces { positions.div_ceil(span) } else { u64::from(turns > 0) };
        let map = thread_map([outer, problem.channels(), pieces], span, lanes, self.is_time_innermost());

        let taps = self.tap_batches() as f64;
        let batches = taps * if role == Role::Dgrad && problem.silu { 1.0 + TAPS as f64 * taps } else { 1.0 };
        let rows = if scope == Scope::Ends { outer } else { problem.input.sizes[0] };
        let work = rows as f64 * problem.channels() as f64 * positions as f64;
        let us = self.time_us(
            scope,
            map.units as f64 * lanes as f64,
            [work, span.min(turns).div_ceil(lanes) as f64],
            batches,
        );
        Launch { entry, map, scope, splits: 0, sequence_splits: 0, us }
    }

    /// The launch of the kernel for one position, if that takes the problem.
    fn step(&self) -> Option<Launch> {
        let (problem, kind) = (self.problem, (self.problem.dtypes[0], Role::Step));
        let suits = problem.length() == 1 && !problem.is_packed && problem.history() < problem.width().min(TAPS as u64);
        let row = ROWS
            .iter()
            .find(|row| suits && (row.spec.dtype, row.spec.role) == kind && self.target.has(row.entry.tier))?;
        let map = thread_map([problem.sequences.div_ceil(step::ROWS as u64), problem.channels(), 1], 1, 1, false);
        // It has no loop over the taps, which halves the work at a position.
        let us = self.time_us(
            Scope::Sequences,
            map.units as f64,
            [(problem.sequences * problem.channels()) as f64, 1.0],
            0.5,
        );
        Some(Launch { entry: &row.entry, map, scope: Scope::Sequences, splits: 0, sequence_splits: 0, us })
    }

    /// A launch that sums over the first so many `positions` of each sequence, in at most so many splits, or one.
    fn wgrad(&self, scope: Scope, positions: u64, most_splits: u64) -> Launch {
        let (problem, entry, sequences) = (self.problem, self.entry(Role::Wgrad), self.sequences().max(1));
        let sums = problem.channels() * self.tap_batches();
        let mut splits = (2 * resident_threads(entry, self.target)).div_ceil(sums);
        if self.is_time_innermost() {
            splits = splits.max(LANES.into());
        }
        splits = splits.min(most_splits).max(1);
        let typical = if problem.is_packed { positions.min(problem.length() / sequences) } else { positions };
        let turns = splits.min(typical.div_ceil(THREAD_POSITIONS)).max(1);
        let lanes = if self.is_time_innermost() { 1 << turns.min(LANES.into()).ilog2() } else { 1 };
        let (pieces, sequence_splits) = (turns / lanes, (splits / turns).min(sequences));
        let units = [sequence_splits * self.tap_batches(), problem.channels(), pieces];
        let map = thread_map(units, positions, lanes, self.is_time_innermost());

        let splits = sequence_splits * pieces * lanes;
        let terms = sequences as f64 * typical as f64;
        let batches = 1.0 + if problem.silu { self.tap_batches() as f64 } else { 0.0 };
        let us = self.time_us(scope, (sums * splits) as f64, [terms * sums as f64, terms / splits as f64], batches);
        Launch { entry, map, scope, splits, sequence_splits, us }
    }

    /// The time of so many `threads`, given the positions of all and of one, and the `batches` of loads at each.
    fn time_us(&self, scope: Scope, threads: f64, [all, each]: [f64; 2], batches: f64) -> f64 {
        let instructions = threads * SETUP_INSTRUCTIONS + all * batches * BATCH_INSTRUCTIONS;
        let issue_us = instructions / (INSTRUCTIONS_PER_CYCLE * self.target.device_cycles_per_us());
        let memory_us = if scope == Scope::Ends { 0.0 } else { memory_us(self.problem, self.target) };
        issue_us.max(memory_us).max(each * batches * LOAD_US / 2.0)
    }

    fn entry(&self, role: Role) -> &'static Entry {
        entry_for(ROWS, |spec| (spec.dtype, spec.role, spec.vectors_along) == (self.problem.dtypes[0], role, None))
    }

    fn sequences(&self) -> u64 {
        self.problem.sequences + if self.problem.is_packed { MARGINS } else { 0 }
    }

    fn tap_batches(&self) -> u64 {
        self.problem.width().div_ceil(TAPS as u64)
    }

    /// Whether positions lie closer together than channels do, in the input or, for a single step, in the state.
    fn is_time_innermost(&self) -> bool {
        let tensor = if self.problem.length() > 1 { &self.problem.input } else { &self.problem.state };
        let [_, channel, position] = tensor.used_strides();
        position > 0 && (channel == 0 || position < channel)
    }
}
