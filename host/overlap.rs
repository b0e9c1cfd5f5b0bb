//! How cost models add up activities that run at the same time.

/// The time of activities that overlap: the longest, and the more of the others the less sharp the overlap is.
pub(crate) fn soft_max<const N: usize>(sharpness: f64, times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powf(sharpness)).sum::<f64>().powf(sharpness.recip())
}

/// The time of so many `blocks` on a multiprocessor that holds `resident` at once, given that of any number `together`.
pub(crate) fn in_waves(blocks: u32, resident: u32, together: impl Fn(u32) -> f64) -> f64 {
    let last = blocks % resident;
    f64::from(blocks / resident) * together(resident) + if last > 0 { together(last) } else { 0.0 }
}
