//! Ranking candidates by timing them.

use std::time::{Duration, Instant};

use super::problem::Problem;
use crate::element::with_element;
use crate::{Buffer, Candidate, ConvPlan, Element, Ranking, Result, Stream};

/// How long one timed batch of runs should last.
const BATCH: Duration = Duration::from_millis(2);
const MAX_RUNS_IN_A_BATCH: f64 = 200.0;
/// Batches for each candidate, taken in turns so that a drifting clock favours none.
const ROUNDS: usize = 3;
/// Candidates expected to be this many times slower than the first are not worth timing.
const HOPELESS: u32 = 4;
const MAX_OPERAND_SETS: f64 = 16.0;

impl Ranking {
    /// Times the promising candidates on random operands of its own, and ranks them by the result.
    ///
    /// No candidate is started once `budget` has passed, or if it alone is expected to exceed it. Those that were not
    /// timed keep their order, after the others. `progress` is told the steps done and the steps in all.
    ///
    /// The winner can differ from one process to the next, and with it the last bits of a result.
    ///
    /// # Errors
    ///
    /// If the operands do not fit in the device's memory, or a run fails. The ranking is then unchanged.
    pub fn tune(&mut self, budget: Duration, mut progress: impl FnMut(usize, usize)) -> Result<()> {
        let Some(first) = self.candidates.first() else { return Ok(()) };
        let limit = first.estimated_time().saturating_mul(HOPELESS).min(budget);
        let promising = self.candidates.iter().take_while(|candidate| candidate.estimated_time() <= limit).count();
        if promising == 0 {
            return Ok(());
        }
        let contenders = &self.candidates[..promising];
        let (dtype, result) = (first.problem.dtype, first.problem.result_dtype);
        let times = if result == dtype {
            with_element!(dtype, T => race::<T, T>(contenders, budget, &mut progress))
        } else {
            with_element!(dtype, T => race::<T, f32>(contenders, budget, &mut progress))
        }?;
        for (candidate, time) in self.candidates.iter_mut().zip(times) {
            candidate.measured = time;
        }
        self.candidates.sort_by_key(|candidate| candidate.measured.unwrap_or(Duration::MAX));
        Ok(())
    }
}

/// The least time of a run over the rounds, for each of the candidates that the budget reached.
fn race<T: Element, V: Element>(
    candidates: &[Candidate],
    budget: Duration,
    progress: &mut impl FnMut(usize, usize),
) -> Result<Vec<Option<Duration>>> {
    let start = Instant::now();
    let Candidate { device, problem, .. } = &candidates[0];
    let stream = device.stream()?;
    // Enough sets of operands that L2 has forgotten one when its turn comes again.
    let enough = (2.0 * device.l2_bytes() as f64 / problem.bytes_spanned()).ceil().clamp(1.0, MAX_OPERAND_SETS);
    let sets = if device.ordinal().is_some() { enough } else { 1.0 };
    // Noise does as well as a transformed filter.
    let filter_len =
        candidates.iter().map(|candidate| ConvPlan::new(candidate.clone()).filter_len()).max().unwrap_or(0);
    let mut sets = (0..sets as usize)
        .map(|_| Operands::<T, V>::random(problem, filter_len, &stream))
        .collect::<Result<Vec<_>>>()?;

    let mut times = vec![None::<Duration>; candidates.len()];
    let (steps, mut turn) = (ROUNDS * candidates.len(), 0);
    for step in (0..steps).take_while(|&step| step == 0 || start.elapsed() < budget) {
        let index = step % candidates.len();
        let plan = candidates[index].plan()?.typed_mixed::<T, V>()?;
        let mut run = || {
            turn = (turn + 1) % sets.len();
            let Operands { input, filter, output } = &mut sets[turn];
            plan.run(&stream, &*input, &*filter, output)
        };
        let once = stream.time(&mut run)?;
        let runs = BATCH.div_duration_f64(once).min(MAX_RUNS_IN_A_BATCH) as u32;
        let time = if runs > 1 { stream.time(|| (0..runs).try_for_each(|_| run()))? / runs } else { once };
        times[index] = Some(times[index].map_or(time, |best| best.min(time)));
        progress(step + 1, steps);
    }
    Ok(times)
}

struct Operands<T, V> {
    input: Buffer<T>,
    filter: Buffer<T>,
    output: Buffer<V>,
}

impl<T: Element, V: Element> Operands<T, V> {
    fn random(problem: &Problem, filter_len: usize, stream: &Stream) -> Result<Self> {
        let [input, _, output] = problem.operands().map(|tensor| tensor.span as usize);
        Ok(Self {
            input: noise(stream, input)?,
            filter: noise(stream, filter_len)?,
            output: Buffer::uninitialized(stream, output)?,
        })
    }
}

/// Random values, because zeros draw less power and so run at a higher clock. A short run of them is repeated.
fn noise<T: Element>(stream: &Stream, len: usize) -> Result<Buffer<T>> {
    const PERIOD: usize = 1 << 18;
    let mut random = fastrand::Rng::with_seed(len as u64);
    let values: Vec<_> = (0..len.min(PERIOD)).map(|_| T::from_f64(random.f64() * 2.0 - 1.0)).collect();
    let (pattern, mut buffer) = (stream.upload(&values)?, Buffer::uninitialized(stream, len)?);
    for start in (0..len).step_by(PERIOD) {
        let count = PERIOD.min(len - start);
        stream.copy(pattern.view(..count)?, buffer.view_mut(start..start + count)?)?;
    }
    Ok(buffer)
}
