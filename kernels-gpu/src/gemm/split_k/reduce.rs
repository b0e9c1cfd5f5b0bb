//! The reduction of split-K partials, whatever their layout. Its order is fixed, so every run gives the same bits.

use crate::prelude::*;

/// The splits that one thread adds: `first`, and every `stride`-th after it that is below `end`.
#[derive(Clone, Copy, Debug)]
pub struct Splits {
    /// The first split.
    pub first: u32,
    /// The number of threads that share the splits.
    pub stride: u32,
    /// The split after the last.
    pub end: u32,
}

impl Splits {
    /// Adds up the partials that `load` reads from each split, with `BATCH` splits in flight together.
    pub fn sum<R: Real, const N: usize, const BATCH: usize>(self, load: impl Fn(u32) -> [R; N]) -> [R; N] {
        let (mut acc, mut split) = ([R::ZERO; N], self.first);
        while split < self.end {
            let mut batch = [[R::ZERO; N]; BATCH];
            for i in 0..BATCH {
                if split < self.end {
                    batch[i] = load(split);
                }
                split += self.stride;
            }
            for i in 1..BATCH {
                batch[0] = add(batch[0], batch[i]);
            }
            acc = add(acc, batch[0]);
        }
        acc
    }

    /// [`Self::sum`] of a lane's accumulators in `N / 4` fragments, which `load` reads given a split and a fragment.
    pub fn sum_fragments<const N: usize, const BATCH: usize>(self, load: impl Fn(u32, u32) -> [f32; 4]) -> [f32; N] {
        self.sum::<f32, N, BATCH>(|split| {
            let mut acc = [0.0; N];
            for i in 0..N / 4 {
                acc[4 * i..][..4].copy_from_slice(&load(split, i as u32));
            }
            acc
        })
    }

    /// [`Self::sum`] of one element over any number of splits, in two levels: one running f32 sum would lose too much.
    pub fn long_sum<R: Real, const BATCH: usize>(mut self, load: impl Fn(u32) -> R) -> R {
        const CHAIN_SPLITS: u32 = 1024;
        let mut total = R::ZERO;
        while self.first < self.end {
            let end = self.end.min(self.first.saturating_add(CHAIN_SPLITS * self.stride));
            total = total + Self { end, ..self }.sum::<R, 1, BATCH>(|split| [load(split)])[0];
            self.first = end;
        }
        total
    }

    /// Adds up the `acc` of the threads that share the splits, which are `spacing` apart in the block. The thread with
    /// split 0 gets the total.
    ///
    /// # Safety
    ///
    /// Collective over the block, with one `stride`. Shared memory holds each thread's `acc`, of at most 16 bytes.
    pub unsafe fn sum_across_threads<R: Real, const N: usize>(self, acc: [R; N], spacing: u32) -> Option<[R; N]> {
        if self.stride == 1 {
            return Some(acc);
        }
        let bytes = size_of::<[R; N]>() as u32;
        let own = Shared::base() + thread::thread_idx_x() * bytes;
        own.store(acc);
        thread::sync_threads();
        let threads = Self { first: 0, stride: 1, end: self.stride };
        (self.first == 0).then(|| threads.sum::<R, N, 4>(|thread| (own + thread * spacing * bytes).load()))
    }
}

fn add<R: Real, const N: usize>(a: [R; N], b: [R; N]) -> [R; N] {
    core::array::from_fn(|i| a[i] + b[i])
}
