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

/// Divides each row of `x` by its root mean square, and multiplies it by `weight`.
///
/// A block has one row, which is whole vectors. Its second reading of the row comes from the cache.
#[kernel]
pub fn rms_norm(x: &[bf16], weight: &[bf16], mut y: SliceMut<bf16>, epsilon: f32) {
    let (width, row) = (weight.len(), thread::block_idx_x() as usize);
    let range = row * width..(row + 1) * width;
    let (x, mut y) = (&x[range.clone()], y.slice(range));
    let (first, stride) = (thread::thread_idx_x() as usize * VECTOR, thread::block_dim_x() as usize * VECTOR);

    let mut squares = 0.0;
    for i in (first..width).step_by(stride) {
        let values = x.load::<VECTOR>(i).map(bf16::widen);
        for j in 0..VECTOR {
            squares = values[j].mul_add(values[j], squares);
        }
    }
    let scale = fast::rsqrt(block::reduce(squares, |a, b| a + b) / width as f32 + epsilon);

    for i in (first..width).step_by(stride) {
        let (values, weights) = (x.load::<VECTOR>(i), weight.load::<VECTOR>(i));
        y.store::<VECTOR>(i, core::array::from_fn(|j| bf16::narrow(values[j].widen() * scale * weights[j].widen())));
    }
}

/// Snake, the activation of audio codecs: `x + sin²(αx) / α`, where each channel has its own α.
#[epilogue(bf16)]
pub fn snake(x: f32, alpha: f32) -> f32 {
    let sine = fast::sin(alpha * x);
    (sine * sine).mul_add(fast::recip(alpha + 1e-9), x)
}
