//! What a run fuses into its values, for safe calls and for raw ones.

use crate::View;

/// Turns a run into `value = α · product · factor + β · value`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SddmmEpilogue<'a, V> {
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) factors: Option<View<'a, V>>,
}

impl<V> Default for SddmmEpilogue<'_, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, V> SddmmEpilogue<'a, V> {
    /// The plain products.
    pub fn new() -> Self {
        Self { alpha: 1.0, beta: 0.0, factors: None }
    }

    /// Scales every product. If `alpha` is 0, neither A, B nor the factors are read.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adds `beta` times the old value, as cuSPARSE does. If `beta` is 0 it is not read.
    pub fn accumulate(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// Scales each product by its own factor, as graph libraries do. Factors lie in memory as the values do.
    pub fn factors(self, factors: impl Into<View<'a, V>>) -> Self {
        Self { factors: Some(factors.into()), ..self }
    }
}

/// The device addresses and factors of one run, for [`SddmmPlan::run_raw`](crate::SddmmPlan::run_raw).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SddmmOperands {
    /// A's first element.
    pub a: u64,
    /// B's first element.
    pub b: u64,
    /// The first value.
    pub values: u64,
    /// Scratch memory of the plan's [`workspace_bytes`](crate::SddmmPlan::workspace_bytes), aligned to 16. It may hold
    /// garbage.
    pub workspace: u64,
    /// A factor for each product, laid out as the values, or 0 for none. They may be the values themselves.
    pub factors: u64,
    /// The factor of every product. If it is 0, neither A, B nor the factors are read.
    pub alpha: f64,
    /// The factor of the old values, which are read only if it is not 0.
    pub beta: f64,
}

impl SddmmOperands {
    /// Plain products without workspace. Set the other fields as needed.
    pub fn new(a: u64, b: u64, values: u64) -> Self {
        Self { a, b, values, workspace: 0, factors: 0, alpha: 1.0, beta: 0.0 }
    }
}
