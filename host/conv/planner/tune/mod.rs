//! Ranking candidates by timing them.

mod cache;
mod stopwatch;

use std::time::{Duration, Instant};

pub use self::cache::{Tuned, TuningCache};
use self::stopwatch::Stopwatch;
use crate::{ConvCandidate, Ranking, Result};

/// Candidates expected to be this many times slower than the first are not worth timing.
const HOPELESS: u32 = 4;
/// How long a batch of runs should last when every candidate has one, and in the final.
const BATCHES: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(1)];
/// The fastest so many go on to the final.
const FINALISTS: usize = 6;
/// They take turns, so that a drifting clock favours none.
const FINAL_ROUNDS: usize = 3;

impl Ranking<ConvCandidate> {
    /// Times the promising candidates on random operands of its own, and ranks them by the result.
    ///
    /// No candidate is started once `budget` has passed, or if it alone is expected to exceed it. Those that were not
    /// timed keep their order, after the others. `progress` is told the steps done and the steps in all.
    ///
    /// The winner can differ from one process to the next, and with it the last bits of a result. A [`TuningCache`]
    /// keeps it.
    ///
    /// # Errors
    ///
    /// If the operands do not fit in the device's memory, or a run fails. The ranking is then unchanged.
    pub fn tune(&mut self, budget: Duration, progress: impl FnMut(usize, usize)) -> Result<()> {
        let race = race(&self.candidates, budget, progress)?;
        self.reorder(race.times);
        Ok(())
    }

    /// Sorts by these `times`, one for each candidate.
    fn reorder(&mut self, times: Vec<Option<Duration>>) {
        self.candidates.iter_mut().zip(times).for_each(|(candidate, time)| candidate.measured = time);
        self.candidates.sort_by_key(|candidate| candidate.measured.unwrap_or(Duration::MAX));
    }
}

struct Race {
    /// One for each candidate that was timed, in their order.
    times: Vec<Option<Duration>>,
    /// Whether more time would have changed nothing.
    is_complete: bool,
}

fn race(candidates: &[ConvCandidate], budget: Duration, mut progress: impl FnMut(usize, usize)) -> Result<Race> {
    let (start, mut times) = (Instant::now(), vec![None; candidates.len()]);
    let hopeless = candidates.first().map_or(Duration::ZERO, |first| first.estimated_time().saturating_mul(HOPELESS));
    let mut field: Vec<_> = (0..candidates.len()).filter(|&i| candidates[i].estimated_time() <= hopeless).collect();
    let is_whole_field = field.extract_if(.., |&mut i| candidates[i].estimated_time() > budget).count() == 0;
    if field.is_empty() {
        return Ok(Race { times, is_complete: is_whole_field });
    }

    let mut stopwatch = Stopwatch::new(field.iter().map(|&i| &candidates[i]))?;
    let (heats, finalists) = (field.len(), field.len().min(FINALISTS));
    let (steps, mut finals) = (heats + FINAL_ROUNDS * finalists, vec![Vec::new(); finalists]);
    let mut done = 0;
    while done < steps && (done == 0 || start.elapsed() < budget) {
        if done < heats {
            times[field[done]] = Some(stopwatch.time(&candidates[field[done]], BATCHES[0])?);
        } else {
            if done == heats {
                field.sort_by_key(|&i| times[i]);
            }
            let place = (done - heats) % finalists;
            finals[place].push(stopwatch.time(&candidates[field[place]], BATCHES[1])?);
        }
        done += 1;
        progress(done, steps);
    }

    stopwatch.release()?;
    if done == steps {
        field.iter().zip(finals).for_each(|(&i, rounds)| times[i] = rounds.into_iter().min());
    }
    Ok(Race { times, is_complete: is_whole_field && done == steps })
}
