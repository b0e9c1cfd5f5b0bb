//! What runs on the GPU. The host links this crate too, for each kernel's handle and to run it on the emulator.
#![no_std]
#![allow(clippy::needless_range_loop, reason = "loops with constant bounds unroll, so their arrays stay in registers")]

pub mod gemm;

use warpweft_std::prelude::*;

/// `sum = a + b`, with a thread for each element.
#[kernel]
pub fn add(a: &[f32], b: &[f32], mut sum: SliceMut<f32>) {
    let i = thread::index_1d() as usize;
    if i < sum.len() {
        sum[i] = a[i] + b[i];
    }
}

/// The bf16 elements in 16 bytes, the widest access.
pub const VECTOR: usize = 8;
/// The most vectors of a row that a thread has.
pub const THREAD_VECTORS: usize = 4;

/// Divides each row of `x` by its root mean square, and multiplies it by `weight`.
///
/// A block has one row, which is whole vectors, and enough threads to keep it in registers. All of a thread's loads are in
/// flight together.
#[kernel(launch_bounds(1024))]
pub fn rms_norm(x: &[bf16], weight: &[bf16], mut y: SliceMut<bf16>, epsilon: f32) {
    let (width, row) = (weight.len(), thread::block_idx_x() as usize);
    let range = row * width..(row + 1) * width;
    let (x, mut y) = (&x[range.clone()], y.slice(range));
    let start = |i: usize| (i as u32 * thread::block_dim_x() + thread::thread_idx_x()) as usize * VECTOR;

    let mut own = [[bf16::ZERO; VECTOR]; THREAD_VECTORS];
    for i in 0..THREAD_VECTORS {
        // Past the end, it reads the last vector again and ignores that.
        own[i] = x.load(start(i).min(width - VECTOR));
    }
    let mut squares = 0.0;
    for i in 0..THREAD_VECTORS {
        let sum = own[i].map(bf16::widen).iter().fold(0.0, |sum, value| value.mul_add(*value, sum));
        squares += if start(i) < width { sum } else { 0.0 };
    }
    let scale = fast::rsqrt(block::reduce(squares, |a, b| a + b) * fast::recip(width as f32) + epsilon);

    for i in 0..THREAD_VECTORS {
        if start(i) < width {
            let weights = weight.load::<VECTOR>(start(i));
            let result = |j: usize| bf16::narrow(own[i][j].widen() * scale * weights[j].widen());
            y.store::<VECTOR>(start(i), core::array::from_fn(result));
        }
    }
}

/// Snake, the activation of audio codecs: `x + sin²(αx) / α`, where each channel has its own α.
#[epilogue(bf16)]
pub fn snake(x: f32, alpha: f32) -> f32 {
    let sine = fast::sin(alpha * x);
    (sine * sine).mul_add(fast::recip(alpha + 1e-9), x)
}
