//! The launches around a dense GEMM that stands in for an SpMM of one batch, whose segments are all whole rows.
//!
//! The first writes the sparse matrix out with its zeros. Those turn an infinity or a NaN of the dense operand into NaN in
//! every row of the output, and not only where there is an entry for it. So the last works such a column out again.

use super::{Entries, Item, Multiply, Params, Role, Spec};
use crate::ops::sparse::dense::VectorSpec;
use crate::ops::sparse::segments::Segment;
use crate::prelude::*;

/// The rows in which one thread of [`Repair`] has a column.
pub const REPAIRED_ROWS: u32 = 64;

const fn spec<T: Element>(role: Role) -> Spec {
    Spec { vector: VectorSpec { dtype: T::DTYPE, elements: 1 }, role }
}

/// The first launch, with a block for each segment. No entry is repeated. Its `output` is the matrix, whose rows have
/// `vectors` aligned vectors of 16 bytes.
pub struct Densify<T>(PhantomData<T>);

impl<T: Element> Kernel for Densify<T> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<T>(Role::Densify);
    const PDL: bool = true;
    const THREADS: u32 = 128;
    const RESIDENT_BLOCKS: u32 = 8;

    unsafe fn run(p: Arguments<'_, Params>) {
        const BATCH: usize = 4;
        thread::launch_dependents_and_wait();
        let (segment, thread) = (p.segments.offset(thread::block_idx_x().into()).load(), thread::thread_idx_x());
        let (row, mut vector) = (p.output.row::<T>(0, segment.row), u64::from(thread));
        while vector < p.vectors.get() {
            row.cast().offset(vector).store([0u32; 4]);
            vector += u64::from(Self::THREADS);
        }
        thread::sync_threads();

        let mut first = u64::from(segment.start) + u64::from(thread);
        while first < segment.end.into() {
            // Past the end the last entry is loaded again, and not stored.
            let entry = |i: usize| first + i as u64 * u64::from(Self::THREADS);
            let loaded: [_; BATCH] = array::from_fn(|i| {
                let entry = entry(i).min(u64::from(segment.end - 1));
                let position = if p.positions.is_null() { entry as u32 } else { p.positions.offset(entry).load() };
                (p.sources.offset(entry).load(), p.values.data.cast::<T>().offset(p.values.index(0, position)).load())
            });
            for i in 0..BATCH {
                row.offset(loaded[i].0.into()).store_if(entry(i) < segment.end.into(), loaded[i].1);
            }
            first = entry(BATCH);
        }
    }
}

/// The last launch, whose vectors are single elements. The grid has a thread for each vector of each [`REPAIRED_ROWS`]
/// segments. It does not accumulate.
pub struct Repair<T>(PhantomData<T>);

impl<T: Element<Acc = f32>> Kernel for Repair<T> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<T>(Role::Repair);
    const PDL: bool = true;
    const THREADS: u32 = 128;

    unsafe fn run(p: Arguments<'_, Params>) {
        let own = u64::from(thread::block_idx_x()) * u64::from(Self::THREADS) + u64::from(thread::thread_idx_x());
        let (rows, vector) = p.vectors.div_rem(own);
        let mut index = rows * u64::from(REPAIRED_ROWS);
        let end = p.segment_count.min(index + u64::from(REPAIRED_ROWS));
        thread::launch_dependents_and_wait();
        if index >= end {
            return;
        }
        let top = p.output.vector::<T, 1>(0, vector as u32);
        let [first] = p.output.in_row(top, p.segments.offset(index).load().row).load();
        // One row tells for all.
        while !first.widen().is_finite() && index < end {
            let item = Item { segment: p.segments.offset(index).load(), batch: 0, vector: vector as u32 };
            let mut entries = Entries::load(&p, item.segment.start, item.segment.end);
            p.finish::<T, 1>(Multiply::<T, 1>::sum(&p, &item, &mut entries, Segment::PADDING), &item);
            index += 1;
        }
    }
}
