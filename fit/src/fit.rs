//! The fit: Gauss-Newton steps on the logarithms of the constants, which keeps them positive.
//!
//! It minimises the Huber loss of `ln(estimate / time)`, plus a pull towards the present constants. The estimates come
//! from the real planner, so no model is written twice. That makes their Jacobian cost a hundred evaluations of the
//! loss, and it serves for several steps, which the optimisers of the usual crates do not allow.

use std::sync::atomic::{AtomicUsize, Ordering};

use nalgebra::{DMatrix, DVector};
use rayon::prelude::*;
use warpweft::Device;
use warpweft::calibration::Calibration;

use crate::table;
use crate::timings::{Timed, Timings};

/// The share of a case's mean error that counts. An error that all its candidates have in common changes no choice.
const COMMON_ERROR_WEIGHT: f64 = 0.4;
/// Errors beyond this count linearly, so that a disturbed timing or a term that the model lacks cannot dominate.
const HUBER_WIDTH: f64 = 0.05;
/// How much a constant's squared change counts, against one candidate's squared error.
const PULL: f64 = 0.1;
/// A constant is left alone unless it moves the estimates of this many cases,
const LEAST_CASES: usize = 5;
/// by at least this fraction of its own change.
const LEAST_SENSITIVITY: f64 = 0.02;
/// The change from which derivatives are taken. Estimates are whole nanoseconds, so it cannot be much smaller.
const NUDGE: f64 = 0.02;
const STEPS_A_ROUND: usize = 8;

/// The table that best explains the cases which are not held out, starting from `present`. A constant whose name holds
/// any of `kept` is left alone. `progress` is told the share of the work that is done.
pub fn fit(
    timings: &Timings,
    present: &Calibration,
    kept: &[String],
    rounds: usize,
    progress: &(dyn Fn(f64) + Sync),
) -> Calibration {
    let cases: Vec<_> = timings.cases.iter().filter(|timed| !timed.case.is_held_out).collect();
    let fit = Fit { timings, present, kept, cases };
    let mut point = fit.evaluate(DVector::zeros(table::constants(present).len()));
    // The derivatives take nearly all the time.
    let (done, all) = (AtomicUsize::new(0), rounds * fit.cases.len());
    let count_case = || progress(done.fetch_add(1, Ordering::Relaxed) as f64 / all as f64);
    for _ in 0..rounds {
        let (jacobians, mut length) = (fit.jacobians(&point, &count_case), 1.0);
        let is_free = has_evidence(&jacobians, point.changes.len());
        for _ in 0..STEPS_A_ROUND {
            let next = fit.evaluate(&point.changes + length * fit.step(&point, &jacobians, &is_free));
            let [before, after] = [&point, &next].map(|at| fit.loss(at, [&point, &next]));
            if after < before {
                point = next;
            } else {
                length /= 2.0;
            }
        }
    }
    let four_digits = |value: f64| format!("{value:.3e}").parse().expect("it is a number");
    table::map(&fit.table(&point.changes), |_, value| four_digits(value))
}

struct Fit<'a> {
    timings: &'a Timings,
    present: &'a Calibration,
    kept: &'a [String],
    cases: Vec<&'a Timed>,
}

/// `ln(estimate / time)` of each timed candidate of a case, if the planner offers it.
type Errors = Vec<Option<f64>>;

struct Point {
    /// `ln(value / present value)` of each constant.
    changes: DVector<f64>,
    errors: Vec<Errors>,
}

/// The derivatives of one case's [`Errors`], by the constants that it depends on.
type Jacobian = Vec<(usize, DVector<f64>)>;

impl Fit<'_> {
    fn table(&self, changes: &DVector<f64>) -> Calibration {
        table::map(self.present, |i, value| value * changes[i].exp())
    }

    fn evaluate(&self, changes: DVector<f64>) -> Point {
        let device = self.timings.device(&self.table(&changes));
        Point { errors: self.cases.par_iter().map(|timed| errors(timed, &device)).collect(), changes }
    }

    /// The loss at a point, over the candidates that are offered at both of those that are `compared`. Otherwise a step
    /// could gain by losing a candidate.
    fn loss(&self, point: &Point, compared: [&Point; 2]) -> f64 {
        let huber = |error: f64| {
            if error.abs() < HUBER_WIDTH { error * error } else { HUBER_WIDTH * (2.0 * error.abs() - HUBER_WIDTH) }
        };
        let of_case = |(i, timed): (usize, &&Timed)| {
            let weights = weights(timed, |j| compared.iter().all(|point| point.errors[i][j].is_some()));
            centred(&or_zero(&point.errors[i]), &weights).map(huber).dot(&weights)
        };
        self.cases.iter().enumerate().map(of_case).sum::<f64>() + PULL * point.changes.norm_squared()
    }

    /// Takes finite differences. Nudging a whole model first spares a case the constants of those that it does not use.
    fn jacobians(&self, point: &Point, count_case: &(dyn Fn() + Sync)) -> Vec<Jacobian> {
        let (table, constants) = (self.table(&point.changes), table::constants(self.present));
        let device =
            |nudge: &dyn Fn(usize) -> f64| self.timings.device(&table::map(&table, |i, value| value * nudge(i).exp()));
        let is_kept = |i: usize| self.kept.iter().any(|text| constants[i].name.contains(text));
        let indices: Vec<_> = (0..constants.len()).filter(|&i| !is_kept(i)).collect();
        let models = indices.chunk_by(|&a, &b| constants[a].model == constants[b].model).map(|model| {
            // The nudges differ, or a rate's could cancel a cost's.
            let all = device(&|i| if model.contains(&i) { NUDGE * (i as f64 + 1.0).sin() } else { 0.0 });
            (all, model.iter().map(|&i| (i, device(&|j| if j == i { NUDGE } else { 0.0 }))).collect::<Vec<_>>())
        });
        let models: Vec<_> = models.collect();
        let of_case = |(timed, before): (&&Timed, &Errors)| {
            let derivative = |device| {
                let slope = |(after, &before): (Option<f64>, &Option<f64>)| Some((after? - before?) / NUDGE);
                Some(or_zero(&errors(timed, device).into_iter().zip(before).map(slope).collect()))
                    .filter(|slopes| slopes.amax() > 0.0)
            };
            let used = models.iter().filter(|(all, _)| derivative(all).is_some()).flat_map(|(_, each)| each);
            used.filter_map(|(i, device)| Some((*i, derivative(device)?))).collect()
        };
        self.cases.par_iter().zip(&point.errors).map(of_case).inspect(|_| count_case()).collect()
    }

    /// Solves the normal equations, with the weights that turn squares into the Huber loss at this point.
    fn step(&self, point: &Point, jacobians: &[Jacobian], is_free: &[bool]) -> DVector<f64> {
        let count = is_free.len();
        let mut hessian = DMatrix::from_diagonal_element(count, count, PULL);
        let mut gradient = PULL * &point.changes;
        for ((timed, errors), jacobian) in self.cases.iter().zip(&point.errors).zip(jacobians) {
            let weights = weights(timed, |j| errors[j].is_some());
            let errors = centred(&or_zero(errors), &weights);
            let robust = weights.zip_map(&errors, |weight, error| weight * (HUBER_WIDTH / error.abs()).min(1.0));
            let free = jacobian.iter().filter(|&&(i, _)| is_free[i]);
            let columns: Vec<_> = free.map(|(i, column)| (*i, centred(column, &weights))).collect();
            for (i, column) in &columns {
                let weighted = column.component_mul(&robust);
                gradient[*i] += weighted.dot(&errors);
                columns.iter().for_each(|(j, other)| hessian[(*i, *j)] += weighted.dot(other));
            }
        }
        -hessian.cholesky().expect("the pull makes it positive definite").solve(&gradient)
    }
}

fn errors(timed: &Timed, device: &Device) -> Errors {
    timed
        .estimates(device)
        .into_iter()
        .zip(&timed.times)
        .map(|(estimate, (_, us))| Some((estimate?.us / us).ln()))
        .collect()
}

fn or_zero(values: &Errors) -> DVector<f64> {
    DVector::from_iterator(values.len(), values.iter().map(|value| value.unwrap_or(0.0)))
}

/// How much each candidate counts. The fastest count most, as the choice is among them.
fn weights(timed: &Timed, is_offered: impl Fn(usize) -> bool) -> DVector<f64> {
    let fastest = timed.fastest_us();
    DVector::from_fn(timed.times.len(), |j, _| if is_offered(j) { (fastest / timed.times[j].1).powi(2) } else { 0.0 })
}

/// A case's errors, or their derivatives, without most of what they have in common.
fn centred(values: &DVector<f64>, weights: &DVector<f64>) -> DVector<f64> {
    let mean = values.dot(weights) / weights.sum().max(f64::MIN_POSITIVE);
    values.add_scalar(-(1.0 - COMMON_ERROR_WEIGHT) * mean)
}

/// For each of `count` constants, whether enough cases depend on it.
fn has_evidence(jacobians: &[Jacobian], count: usize) -> Vec<bool> {
    let mut cases = vec![0; count];
    for (i, column) in jacobians.iter().flatten() {
        cases[*i] += usize::from(column.amax() >= LEAST_SENSITIVITY);
    }
    cases.into_iter().map(|cases| cases >= LEAST_CASES).collect()
}
