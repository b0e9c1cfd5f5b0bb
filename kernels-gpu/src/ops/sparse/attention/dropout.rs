//! Dropout of the weights by a counter-based generator, so that every pass finds the same mask without storing it.

use crate::prelude::*;

/// The step of SplitMix64's state.
const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// Drops entry `e` of head `h` if the upper half of SplitMix64's output number `2³² h + e` is below a threshold.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Dropout {
    /// The generator's seed, or null for no dropout.
    pub seed: Global<u64>,
    /// The probability of dropping a weight, times 2³².
    pub threshold: u32,
    /// The factor of the weights that are kept.
    pub factor: f32,
}

impl Dropout {
    /// The function from the positions of some entries to the factors of their weights, in one head.
    ///
    /// # Safety
    ///
    /// The seed is null or lies in an operand, and the kernel before has ended.
    pub(super) unsafe fn in_head<const N: usize>(&self, head: u32) -> impl Fn([u32; N]) -> [f32; N] {
        let first =
            self.seed.load_if(!self.seed.is_null()).wrapping_add((u64::from(head) << 32 | 1).wrapping_mul(GAMMA));
        move |positions| {
            if self.seed.is_null() {
                return [1.0; N];
            }
            array::from_fn(|i| {
                let random = mix(first.wrapping_add(u64::from(positions[i]).wrapping_mul(GAMMA)));
                if ((random >> 32) as u32) < self.threshold { 0.0 } else { self.factor }
            })
        }
    }
}

fn mix(state: u64) -> u64 {
    let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ state >> 31
}
