//! The second launch of a direct kernel's filter gradient: adds the parts, always in the same order, and runs the
//! epilogue.
//!
//! A filter may be tiny and have a thousand parts. So a block takes only a few weights, and its threads share the
//! parts.

use bytemuck::{Pod, Zeroable};

use crate::instr::{entry::Arguments, global::Global, shared::Shared, thread};
use crate::kernel::{Kernel, Tier};
use crate::pipeline::epilogue::{Epilogue, Place};
use crate::pipeline::reader::Reader;
use crate::tile::{divisor::Divisor, long_sums::LongSums};

/// Threads in a block.
pub const THREADS: u32 = 256;
/// The shared memory of a block.
pub const SHARED_BYTES: u32 = THREADS * size_of::<f32>() as u32;
/// The loads that a thread has in flight.
pub const BATCH: u32 = 8;

/// The argument of [`FilterSum`]. The grid has a block for each `width` weights, with [`SHARED_BYTES`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result.
    pub epilogue: Epilogue,
    /// The sums, part × weight. There are fewer than 2³¹.
    pub partials: Global<f32>,
    /// The result's strides along the axes of the weights, innermost first.
    pub steps: [u64; 5],
    /// The sizes of those axes.
    pub sizes: [Divisor; 5],
    /// The weights of a block, a power of two up to [`THREADS`].
    pub width: Divisor,
    /// The weights in all.
    pub weights: u32,
    /// The number of parts.
    pub parts: u32,
    /// The result's [`DType`](crate::tile::element::DType), which is not f64.
    pub dtype: u32,
    /// Fills the size up to the alignment.
    pub unused: u32,
}

/// The kernel. If `OVERLAPS`, it may start before its predecessor ends.
#[derive(Debug)]
pub struct FilterSum<const OVERLAPS: bool>;

impl<const OVERLAPS: bool> Kernel for FilterSum<OVERLAPS> {
    type Params = Params;
    type Spec = ();
    const SPEC: () = ();
    const TIER: Tier = Reader::<OVERLAPS>::TIER;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 4;

    unsafe fn run(p: Arguments<'_, Params>) {
        let ((sharer, own), sharers) = (p.width.div_rem(thread::thread_idx_x()), p.width.div_rem(THREADS).0);
        let weight = thread::block_idx_x() * p.width.get() + own;
        let (mut rest, mut offset) = (weight, 0u64);
        for axis in 0..5 {
            let (outer, index) = p.sizes[axis].div_rem(rest);
            (rest, offset) = (outer, offset + u64::from(index) * p.steps[axis]);
        }

        Reader::<OVERLAPS>::begin();
        let (mut sum, mut part) = (LongSums::<f32, 1>::ZERO, sharer);
        while part < p.parts {
            let mut batch = 0.0;
            for _ in 0..BATCH {
                let from = p.partials.offset(u64::from(part) * u64::from(p.weights) + u64::from(weight));
                batch += from.load_if((part < p.parts) & (weight < p.weights));
                part += sharers;
            }
            sum.add(1.0, [batch]);
        }
        let ([mut total], cell) = (sum.total(), Shared::base() + thread::thread_idx_x() * size_of::<f32>() as u32);
        cell.store(total);
        thread::sync_threads();
        if sharer != 0 || weight >= p.weights {
            return;
        }

        for other in 1..sharers {
            total += (cell + other * p.width.get() * size_of::<f32>() as u32).load::<f32>();
        }
        p.epilogue.finish_as(p.dtype, total, Place { offset, channel: 0 });
    }
}
