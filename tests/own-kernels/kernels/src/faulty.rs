//! Broken kernels. The tests find each line that a report must name by the comment at its end.

use warpweft_std::atomic::Ordering;
use warpweft_std::prelude::*;
use warpweft_std::tma::{self, Mbarrier};
use warpweft_std::{cp_async, mma};

/// Lacks the check of its index.
#[kernel]
pub fn reads_past_the_end(x: &[f32], mut y: SliceMut<f32>) {
    let i = thread::index_1d() as usize;
    let value = x[i]; // stray read
    y[i] = value; // stray write
}

/// Reads past its operand by an unchecked address.
#[kernel]
pub fn loads_past_the_end(x: &[f32], mut y: SliceMut<f32>) {
    // SAFETY: it is not.
    y[0] = unsafe { x.global_address(0).offset(x.len() as u64).load() }; // stray load
}

/// Reads a vector from an odd index.
#[kernel]
pub fn loads_misaligned(x: &[f32], mut y: SliceMut<f32>) {
    y[0] = x.load::<2>(1)[0]; // misaligned
}

/// Reverses a block's values twice. It can leave out the barrier after the first write, or that before the second.
#[kernel]
pub fn reverses(x: &[f32], mut y: SliceMut<f32>, missing: u32) {
    let (mut staged, i) = (shared_array![f32; 64], thread::thread_idx_x() as usize);
    staged[i] = x[i]; // first write
    if missing != 1 {
        thread::sync_threads();
    }
    let value = staged[63 - i]; // first read
    if missing != 2 {
        thread::sync_threads();
    }
    staged[i] = value; // second write
    if missing == 3 {
        warp::sync_warp();
    } else {
        thread::sync_threads();
    }
    y[i] = staged[63 - i]; // second read
}

/// Every thread adds to one element, which is not atomic.
#[kernel]
pub fn sums(x: &[f32], mut y: SliceMut<f32>) {
    y[0] += x[thread::index_1d() as usize]; // shared sum
}

/// Reads a count that others may still be adding to.
#[kernel]
pub fn counts(_: &[f32], mut y: SliceMut<f32>) {
    let (mut count, i) = (shared_array![f32; 1], thread::thread_idx_x() as usize);
    if i == 0 {
        count[0] = 0.0;
    }
    thread::sync_threads();
    count.atomic(0).fetch_add(1.0, Ordering::Relaxed); // atomic update
    y[i] = count[0]; // plain read
}

/// Each thread borrows the whole row to write its own part.
#[kernel]
pub fn borrows_rows(_: &[f32], _: SliceMut<f32>) {
    shared_array![[f32; 8]; 1][0][thread::thread_idx_x() as usize] = 0.0;
}

/// The halves of a block wait at different barriers.
#[kernel]
pub fn diverges(_: &[f32], mut y: SliceMut<f32>) {
    if thread::thread_idx_x() < thread::block_dim_x() / 2 {
        y[thread::thread_idx_x() as usize] = 1.0;
        thread::sync_threads(); // lower half
    } else {
        thread::sync_threads(); // upper half
    }
}

/// The first warp waits for an arrival that the second would make after the block's barrier.
#[kernel(arch = "sm_90a")]
pub fn deadlocks(_: &[f32], _: SliceMut<f32>) {
    let barrier = Mbarrier(shared_array![u64; 1].shared_address(0));
    // SAFETY: it is not.
    unsafe {
        if thread::first() {
            barrier.init(1);
            tma::fence_init();
        }
        thread::sync_threads();
        if thread::thread_idx_x() < 32 {
            barrier.wait(0); // waits for the arrival
        }
        thread::sync_threads(); // waits for the block
        if thread::thread_idx_x() == 32 {
            barrier.arrive();
        }
    }
}

/// Reads what it has not waited for.
#[kernel(arch = "sm_80")]
pub fn reads_early(x: &[f32], mut y: SliceMut<f32>) {
    let staged = shared_array![f32; 1];
    // SAFETY: it is not.
    unsafe { cp_async::copy(staged.shared_address(0), x.global_address(0), 4) };
    y[0] = staged[0]; // early read
}

/// Uses the tensor cores, but does not say so.
#[kernel]
pub fn lacks_its_arch(_: &[f32], _: SliceMut<f32>) {
    // SAFETY: it is not.
    unsafe { mma::multiply_add::<bf16>(&mut [0.0; 4], [0; 4], [0; 2]) }; // undeclared
}
