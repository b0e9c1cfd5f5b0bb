//! Kernels as they are written for rust-cuda, with only their imports changed.
#![allow(improper_ctypes_definitions, unsafe_op_in_unsafe_fn, missing_docs, clippy::missing_safety_doc)]

use warpweft_std::{prelude::*, shared::dynamic_shared_mem};

#[kernel]
#[allow(improper_ctypes_definitions, clippy::missing_safety_doc)]
pub unsafe fn hypotenuses(a: &[f32], b: &[f32], c: *mut f32) {
    let idx = thread::index_1d() as usize;
    if idx < a.len() {
        let elem = &mut *c.add(idx);
        *elem = (a[idx] * a[idx] + b[idx].powi(2)).sqrt();
    }
}

/// Reverses a block's elements through a static array, and then rotates them through dynamic shared memory.
#[kernel]
pub unsafe fn reverse_and_rotate(from: *const i32, to: *mut i32, n: usize) {
    let (fixed, dynamic) = (shared_array![i32; 64], dynamic_shared_mem::<i32>());
    let t = thread::thread_idx_x() as usize;
    *fixed.add(t) = *from.add(t);
    thread::sync_threads();
    *dynamic.add(t) = *fixed.add(n - t - 1);
    thread::sync_threads();
    *to.add(t) = *dynamic.add((t + 1) % n);
}
