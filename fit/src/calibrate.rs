//! One calibration of a user's card: time some cases, fit a table to them, and judge it on others.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use warpweft::Device;
use warpweft::calibration::{Calibration, file, hooks};

use crate::cases::Case;
use crate::problem::Summary;
use crate::score::Score;
use crate::timings::{Timed, Timings, shortlist};
use crate::{fit, table};

/// The share of the budget that is kept for the held-out cases.
const HELD_OUT_SHARE: f64 = 0.25;
/// Fewer cases than this can neither move a table nor judge one, so a stage outlasts its budget to reach them.
const LEAST_CASES: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Timing,
    Fitting,
    /// Timing the held-out cases.
    Checking,
}

/// A filter for the candidates of one case, which sees them in their order.
pub type Keep<'a> = &'a mut dyn FnMut(&Summary) -> bool;

pub struct Outcome {
    pub table: Calibration,
    pub fitted_cases: usize,
    /// The scores of the built-in table and of the new one, on the held-out cases.
    pub scores: [Score; 2],
}

impl Outcome {
    /// Whether the new table's choices are as fast as the built-in one's, and its estimates as close.
    pub fn is_no_worse(&self) -> bool {
        let [before, after] = &self.scores;
        after.regrets[0] <= before.regrets[0] && after.errors[0] <= before.errors[0]
    }
}

/// Fits a table for `gpu`, which is given work for about as long as the `budget`.
///
/// `cases` makes the same cases on any device, `time` times the candidates of one that its filter keeps, and `progress` is
/// told the share of a stage that is done.
///
/// # Errors
///
/// If a run fails, or too few cases fit the GPU's memory.
pub fn calibrate(
    gpu: &Device,
    budget: Duration,
    cases: impl Fn(&Device) -> Result<Vec<Case>>,
    mut time: impl FnMut(&Case, Keep) -> warpweft::Result<Vec<Summary>>,
    progress: impl Fn(Stage, f64) + Sync,
) -> Result<Outcome> {
    // A fit plans each case hundreds of times. It does so for a model of the GPU, which needs patterns of its own.
    let (model, built_in) = (hooks::emulated_twin(gpu), Calibration::of(gpu.arch()));
    let (held_out, fitted) = cases(gpu)?.into_iter().zip(cases(&model)?).partition(|(case, _)| case.is_held_out);

    let mut time_all = |cases: Vec<(Case, Case)>, stage, share: f64, rival: Option<&Device>| {
        let (start, seconds, count) = (Instant::now(), share * budget.as_secs_f64(), cases.len());
        let mut timings = Timings { model: model.clone(), cases: Vec::new() };
        for (index, (on_gpu, case)) in cases.into_iter().enumerate() {
            let spent = start.elapsed().as_secs_f64();
            if spent >= seconds && timings.cases.len() >= LEAST_CASES {
                break;
            }
            let towards_stopping = (spent / seconds).min(timings.cases.len() as f64 / LEAST_CASES as f64);
            progress(stage, towards_stopping.max(index as f64 / count as f64));
            let (mut is_listed, rivals_choice) = (shortlist(), rival.map(|rival| case.problem.choose(rival)));
            // A case that is too long has an empty shortlist, and must stay so.
            let mut has_any = false;
            let mut keep = |it: &Summary| {
                let is_listed = is_listed(it);
                has_any |= is_listed;
                is_listed || (has_any && rivals_choice.as_ref().is_some_and(|choice| choice.id == it.id))
            };
            match time(&on_gpu, &mut keep) {
                // A small card goes without the largest cases.
                Err(warpweft::Error::OutOfMemory { .. }) => (),
                timed => {
                    let timed = timed.with_context(|| format!("cannot time {}", case.name))?;
                    timings.cases.extend(Timed::new(case, timed));
                }
            }
        }
        let timed = timings.cases.len();
        ensure!(
            timed >= LEAST_CASES,
            "only {timed} cases could be timed, and {LEAST_CASES} are needed: free some of the GPU's memory"
        );
        Ok(timings)
    };

    let fitted = time_all(fitted, Stage::Timing, 1.0 - HELD_OUT_SHARE, None)?;
    let free = fit::fit(&fitted, built_in, &[], 1, &|share| progress(Stage::Fitting, share));
    let present = table::constants(built_in);
    let table = table::map(&free, |i, value| {
        let range = file::legal_range(present[i].value);
        value.clamp(*range.start(), *range.end())
    });
    // The held-out cases come last, so that the new table's choices can be timed with the others.
    let held_out = time_all(held_out, Stage::Checking, HELD_OUT_SHARE, Some(&fitted.device(&table)))?;
    let score = |table| Score::new(&held_out, table, true).context("no held-out case has a candidate that was timed");
    Ok(Outcome { table, fitted_cases: fitted.cases.len(), scores: [score(built_in)?, score(&table)?] })
}
