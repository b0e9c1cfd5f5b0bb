//! The second launch of a split reduction: adds the parts, always in the same order, and runs the epilogue.

use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use crate::instr::{entry::Arguments, thread};
use crate::kernel::{Kernel, Tier};
use crate::pipeline::destination::{Column, Destination, Partials};
use crate::pipeline::epilogue::VECTOR;
use crate::tile::divisor::Divisor;
use crate::tile::element::{DType, Half};

/// The argument of [`SplitSum`]. The grid has a thread for each vector of a part, of which there are fewer than 2³¹.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The output.
    pub destination: Destination,
    /// The parts' sums.
    pub partials: Partials,
    /// [`Partials::row_vectors`].
    pub row_vectors: Divisor,
    /// [`Partials::group_vectors`].
    pub group_vectors: Divisor,
    /// The number of parts.
    pub parts: u64,
}

/// The kernel. Its [`Kernel::Spec`] is the output's type.
#[derive(Debug)]
pub struct SplitSum<T>(PhantomData<T>);

impl<T: Half> Kernel for SplitSum<T> {
    type Params = Params;
    type Spec = DType;
    const SPEC: DType = T::DTYPE;
    const TIER: Tier = Tier::Sm90a;
    const THREADS: u32 = 128;

    #[inline(always)]
    unsafe fn run(p: Arguments<'_, Params>) {
        /// Parts whose loads are in flight together.
        const BATCH: usize = 4;
        let index = thread::block_idx_x() * Self::THREADS + thread::thread_idx_x();
        let (row, in_row) = p.row_vectors.div_rem(index);
        let (group, vector) = p.group_vectors.div_rem(in_row);
        let (offset, column) = (p.destination.row_offset(row), Column { group, index: vector * VECTOR as u32 });
        thread::launch_dependents();
        thread::wait_for_predecessor();
        if !offset.is_kept() {
            return;
        }

        let addends = p.destination.addends::<T>(offset, column);
        let mut sums = [0.0; VECTOR];
        let mut part = 0;
        while part < p.parts as u32 {
            let mut batch = [[[0.0; 4]; 2]; BATCH];
            for i in 0..BATCH {
                if part + (i as u32) < p.parts as u32 {
                    let vector = p.partials.vector(part + i as u32, index.into());
                    batch[i] = [vector.load(), vector.offset(1).load()];
                }
            }
            for i in 0..BATCH {
                for j in 0..VECTOR {
                    sums[j] += batch[i][j / 4][j % 4];
                }
            }
            part += BATCH as u32;
        }
        p.destination.finish::<T>(sums, addends, offset, column);
    }
}
