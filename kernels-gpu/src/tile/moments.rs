//! The mean and the variance of many values, from those of their parts.
//!
//! No sum of raw squares is ever formed, so the variance stays accurate where the mean is far larger than the deviation.

use core::array;

use super::real::Real;

/// The count of some values, their mean, and M2, the sum of their squared distances from it. Zeros stand for no values.
pub type Moments<R> = [R; 3];

/// The moments of two sets of values together (Chan, Golub and LeVeque, 1979).
pub fn merge<R: Real>([count, mean, m2]: Moments<R>, [other_count, other_mean, other_m2]: Moments<R>) -> Moments<R> {
    let (total, distance) = (count + other_count, other_mean - mean);
    let step = distance * if count == R::ZERO { R::of(1.0) } else { other_count * total.reciprocal() };
    [total, mean + step, (step * count).fma(distance, m2 + other_m2)]
}

/// The moments of `N` columns, given a row at a time.
///
/// It sums distances from the mean so far, and their squares, which takes three instructions a value. Every few rows it
/// moves the mean.
#[derive(Clone, Copy, Debug)]
pub struct RunningMoments<R, const N: usize> {
    rows: u32,
    means: [R; N],
    m2: [R; N],
    distances: [R; N],
    squares: [R; N],
}

impl<R: Real, const N: usize> RunningMoments<R, N> {
    /// No rows.
    pub const EMPTY: Self =
        Self { rows: 0, means: [R::ZERO; N], m2: [R::ZERO; N], distances: [R::ZERO; N], squares: [R::ZERO; N] };
    /// If the first row is an outlier, cancellation multiplies the rounding error of the first M2 by up to this.
    const ROWS_PER_MEAN: u32 = 16;

    /// Adds a value to each column.
    pub fn add(&mut self, row: [R; N]) {
        if self.rows.is_multiple_of(Self::ROWS_PER_MEAN) {
            if self.rows == 0 { self.means = row } else { self.move_means() }
        }
        self.rows += 1;
        for i in 0..N {
            let distance = row[i] - self.means[i];
            self.distances[i] = self.distances[i] + distance;
            self.squares[i] = distance.fma(distance, self.squares[i]);
        }
    }

    /// Each column's moments.
    pub fn total(mut self) -> [Moments<R>; N] {
        self.move_means();
        array::from_fn(|i| [R::of_count(self.rows), self.means[i], self.m2[i]])
    }

    fn move_means(&mut self) {
        let share = R::of_count(self.rows.max(1)).reciprocal();
        for i in 0..N {
            let step = self.distances[i] * share;
            self.means[i] = self.means[i] + step;
            self.m2[i] = self.m2[i] + (-step).fma(self.distances[i], self.squares[i]);
            (self.distances[i], self.squares[i]) = (R::ZERO, R::ZERO);
        }
    }
}
