//! Rolled loops over values in registers, which keep long code small.
//!
//! Registers cannot be indexed, so each iteration takes the first few values, and rotates the array.

/// Lets `change` change the values up to `BATCH` at a time. It also gets the index of the first.
///
/// `one` is 1. If it is [`opaque`], LLVM leaves the loop rolled. If it comes from the kernel's parameters, so does ptxas.
///
/// [`opaque`]: crate::instr::hint::opaque
pub fn in_batches<R: Copy, const N: usize, const BATCH: usize>(
    mut values: [R; N],
    one: u32,
    change: impl Fn(u32, &mut [R]),
) -> [R; N] {
    let at_once = const {
        let mut divisor = if BATCH < N { BATCH } else { N };
        while !N.is_multiple_of(divisor) {
            divisor -= 1;
        }
        divisor
    };
    for batch in 0..if at_once == N { 1 } else { (N / at_once) as u32 * one } {
        change(batch * at_once as u32, &mut values[..at_once]);
        values = rotated(values, at_once);
    }
    values
}

/// The values from the one at `first` on, and then those before it. If those were dropped instead, LLVM would peel a loop
/// until no place changes any more.
pub fn rotated<V: Copy, const N: usize>(values: [V; N], first: usize) -> [V; N] {
    let mut rotated = values;
    for i in 0..N {
        rotated[i] = values[(i + first) % N];
    }
    rotated
}
