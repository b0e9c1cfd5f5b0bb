//! How well a table explains timings.

use rayon::prelude::*;
use warpweft::calibration::Calibration;

use crate::timings::{Timed, Timings};

/// The quality of a table on some cases. Errors and regrets are fractions: 0.05 is 5%.
#[derive(Debug)]
pub struct Score {
    pub cases: usize,
    /// By how much the larger of an estimate and its time exceeds the smaller: the median, and the 90th percentile.
    pub errors: [f64; 2],
    /// By how much the planner's choice is slower than the fastest timed candidate: the geometric mean, and the worst.
    pub regrets: [f64; 2],
    /// The cases whose choice was not timed. Their regret is that of the first candidate that was.
    pub untimed_choices: usize,
    /// The cases, by falling regret.
    pub choices: Vec<Choice>,
}

/// What the planner chooses for a case, beside the fastest timed candidate.
#[derive(Debug)]
pub struct Choice {
    pub case: String,
    /// The id, the estimate and the time of each, in microseconds.
    pub candidates: [(String, Option<f64>, f64); 2],
}

impl Choice {
    fn log_regret(&self) -> f64 {
        (self.candidates[0].2 / self.candidates[1].2).ln()
    }
}

impl Score {
    /// The score on the cases that are held out, or on the others. None if there are no such.
    pub fn new(timings: &Timings, table: &Calibration, is_held_out: bool) -> Option<Self> {
        let device = timings.device(table);
        let cases = timings.cases.par_iter().filter(|timed| timed.case.is_held_out == is_held_out);
        let estimated: Vec<(&Timed, _)> = cases.map(|timed| (timed, timed.estimates(&device))).collect();
        let (mut errors, mut choices, mut untimed_choices) = (Vec::new(), Vec::new(), 0);
        for (Timed { case, times }, estimates) in estimated {
            let offered = estimates.iter().enumerate().filter_map(|(i, &estimate)| Some((i, estimate?)));
            errors.extend(offered.clone().map(|(i, estimate)| (estimate.us / times[i].1).ln().abs()));
            if let Some((first, estimate)) = offered.min_by_key(|(_, estimate)| estimate.place) {
                let fastest = (0..times.len()).min_by(|&a, &b| times[a].1.total_cmp(&times[b].1))?;
                let candidates =
                    [first, fastest].map(|i| (times[i].0.clone(), estimates[i].map(|it| it.us), times[i].1));
                choices.push(Choice { case: case.name.clone(), candidates });
                untimed_choices += usize::from(estimate.place > 0);
            }
        }
        errors.sort_by(f64::total_cmp);
        choices.sort_by(|a, b| b.log_regret().total_cmp(&a.log_regret()));
        let worst = choices.first()?.log_regret();
        Some(Self {
            cases: choices.len(),
            errors: [50, 90].map(|percent| errors[errors.len() * percent / 100].exp_m1()),
            regrets: [choices.iter().map(Choice::log_regret).sum::<f64>() / choices.len() as f64, worst]
                .map(f64::exp_m1),
            untimed_choices,
            choices,
        })
    }
}
