//! How cost models add up activities that run at the same time.

/// The time of activities that overlap: the longest, and the more of the others the less sharp the overlap is.
pub(crate) fn soft_max<const N: usize>(sharpness: f64, times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powf(sharpness)).sum::<f64>().powf(sharpness.recip())
}
