//! The epilogue. It is not the shared one, as FMA accumulators are not in the tensor cores' fragment layout, and may be
//! f64. Its arithmetic is [`Epilogue::apply`](crate::gemm::epilogue::fusion::Epilogue::apply).
//!
//! In a subtile, each thread has one vector of rows by one vector of columns. The block transposes it in a staging
//! buffer, and then each thread finishes as many *batches* of elements as a vector has. A batch is one access if the
//! destination has vectors. Otherwise its elements lie apart, so that those of neighbouring lanes are contiguous.
//!
//! Shared memory holds a table of the rows' offsets, one of the columns' offsets and biases, and the staging buffer. An
//! affine stage loads its own bias, and finds the column's channel in that place.
//!
//! On the f64 tensor cores, those subtiles take longer than a 1×1 layer's products. So there, a plain result in vectors goes
//! straight from the accumulators.

use super::Params;
use crate::gemm::epilogue::destination::{RowOffset, Vectors};
use crate::gemm::epilogue::fusion::Place;
use crate::gemm::mainloop::fma::{Acc, Config, Shape, ThreadTile};
use crate::gemm::scheduler::Tile;
use crate::ops::conv::gather::dot;
use crate::prelude::*;

/// The most elements of a batch.
const MAX_BATCH: usize = 4;
/// The size of an offset in the tables. It is negative if its row or column is dropped.
const OFFSET_BYTES: u32 = size_of::<u64>() as u32;

/// The rows and columns of a subtile.
const fn subtile(shape: &Shape) -> [u32; 2] {
    [shape.threads()[0] * shape.vector_elements(), shape.threads()[1] * shape.vector_elements()]
}

/// Where a column's offset lies, with its bias behind it. Columns go subtile by subtile.
const fn column_entry(shape: &Shape, column: u32) -> u32 {
    (shape.tile[0] + 2 * column) * OFFSET_BYTES
}

/// Where an element of a subtile lies. The odd pitch spreads both a row and a column over all banks.
const fn staging_offset(shape: &Shape, [row, column]: [u32; 2]) -> u32 {
    column_entry(shape, shape.tile[1]) + (column * (subtile(shape)[0] + 1) + row) * shape.acc_bytes()
}

pub(super) const fn shared_bytes(shape: &Shape) -> u32 {
    staging_offset(shape, [0, subtile(shape)[1]])
}

/// Finishes and stores a tile, or stores its partials.
///
/// # Safety
///
/// Collective over the block, and nothing is accessing its shared memory.
pub(super) unsafe fn store<C: Config>(acc: &ThreadTile<C>, p: &Params, tile: &Tile) {
    let (shape, thread, destination) = (C::SHAPE, thread::thread_idx_x(), &p.destination);
    let (vector, width) = (shape.vector_elements(), shape.vector_strides()[1]);
    let counts = shape.thread_tile.map(|side| side / vector);
    // A subtile takes `width` consecutive columns from each warp.
    let in_subtile = |column: u32| column / (counts[1] * width) * width + column % width;
    if thread < shape.tile[0] {
        (Shared::base() + thread * OFFSET_BYTES).store(destination.row_offset(tile.row + thread).0);
    }
    if thread < shape.tile[1] {
        let index = thread / width % counts[1] * subtile(&shape)[1] + in_subtile(thread);
        let (entry, bias) =
            (Shared::base() + column_entry(&shape, index), destination.epilogue.bias.cast::<C::Element>());
        let place = destination.place(RowOffset(0), tile.column.after(thread));
        entry.store(place.map_or(RowOffset::DROPPED.0, |place| place.offset));
        let channel = place.map_or(0, |place| place.channel);
        if destination.epilogue.affine.is_active != 0 {
            (entry + OFFSET_BYTES).store(channel);
        } else {
            (entry + OFFSET_BYTES).store(bias.offset(channel).load_if(place.is_some() & !bias.is_null()).widen());
        }
    }

    let [row, column] = shape.thread_origin();
    if shape.dmma_rows.is_some() && destination.plain != 0 && destination.vectors != Vectors::NONE {
        thread::sync_threads();
        let first = [row, in_subtile(column)];
        return match destination.vectors {
            Vectors::OF_ROWS => store_unstaged::<C, true>(acc, p, first, tile.split),
            _ => store_unstaged::<C, false>(acc, p, first, tile.split),
        };
    }
    let own = Shared::base() + staging_offset(&shape, [row, in_subtile(column)]);
    // The count is hidden, so that the loop stays rolled.
    for index in 0..opaque(counts[0] * counts[1]) {
        // Registers can only be named by constants, so every subtile has its own stores.
        for constant in 0..counts[0] * counts[1] {
            if constant != opaque(index) {
                continue;
            }
            for i in 0..vector * vector {
                let (row, column) = (i % vector, i / vector);
                let value = acc[(constant % counts[0] * vector + row) as usize]
                    [(constant / counts[0] * vector + column) as usize];
                (own + (staging_offset(&shape, [row, column]) - staging_offset(&shape, [0, 0]))).store(value);
            }
        }
        thread::sync_threads();
        Subtile::<C>::new(p, [index % counts[0], index / counts[0]]).store(tile.split);
        thread::sync_threads();
    }
}

/// Stores a thread's 2 × 2 elements of each subtile, which start at this `row` and `column` of it, as two vectors
/// `ALONG_M`, where a warp covers 128 bytes, or else along N, where it covers 64.
///
/// # Safety
///
/// A barrier has followed the writing of the tables. The accumulators are f64, and the destination is plain and has such
/// vectors.
unsafe fn store_unstaged<C: Config, const ALONG_M: bool>(
    acc: &ThreadTile<C>,
    p: &Params,
    [row, column]: [u32; 2],
    split: u32,
) {
    let (shape, [rows, columns]) = (C::SHAPE, subtile(&C::SHAPE));
    let output = p.destination.epilogue.output.cast::<Acc<C>>().offset((split * p.split_stride).into());
    for n in 0..shape.thread_tile[1] / 2 {
        let of_columns: [u64; 2] =
            array::from_fn(|i| (Shared::base() + column_entry(&shape, n * columns + column + i as u32)).load());
        for m in 0..shape.thread_tile[0] / 2 {
            let of_rows: [u64; 2] = (Shared::base() + (m * rows + row) * OFFSET_BYTES).load();
            let value = |[i, j]: [usize; 2]| acc[2 * m as usize + i][2 * n as usize + j];
            for i in 0..2 {
                let [first, second] = if ALONG_M { [[0, i], [1, i]] } else { [[i, 0], [i, 1]] };
                let (row, column, mut words) = (of_rows[first[0]], of_columns[first[1]], [0; 4]);
                copy_bytes(&[value(first), value(second)], &mut words);
                output.offset(row.wrapping_add(column)).store_words_if(RowOffset(row | column).is_kept(), 2, words);
            }
        }
    }
}

/// The addresses in shared memory of something for each of a thread's elements.
#[derive(Clone, Copy)]
struct Strided {
    first: Shared,
    batch_stride: u32,
    element_stride: u32,
}

impl Strided {
    fn at(self, batch: u32, element: usize) -> Shared {
        self.first + batch * self.batch_stride + element as u32 * self.element_stride
    }
}

/// A thread's elements of the subtile in the staging buffer.
struct Subtile<'a, C> {
    p: &'a Params,
    values: Strided,
    rows: Strided,
    columns: Strided,
    config: PhantomData<C>,
}

impl<'a, C: Config> Subtile<'a, C> {
    const BATCH: usize = C::SHAPE.vector_elements() as usize;

    /// The subtile with these indices along M and N.
    fn new(p: &'a Params, [m, n]: [u32; 2]) -> Self {
        let (shape, [rows, columns]) = (C::SHAPE, subtile(&C::SHAPE));
        let (threads, batch) = (shape.thread_count(), Self::BATCH as u32);
        let in_memory_order = |i| if p.stores_along_m != 0 { [i % rows, i / rows] } else { [i / columns, i % columns] };
        let (lane, element) = if p.destination.vectors == Vectors::NONE { (1, threads) } else { (batch, 1) };
        let strided = |start: u32, [row_bytes, column_bytes]: [u32; 2]| {
            let bytes = |i: u32| opaque(dot(0, in_memory_order(i), [row_bytes, column_bytes]));
            let first = Shared::base() + start + bytes(thread::thread_idx_x() * lane);
            Strided { first, batch_stride: bytes(threads * batch), element_stride: bytes(element) }
        };
        Self {
            p,
            values: strided(staging_offset(&shape, [0, 0]), [shape.acc_bytes(), (rows + 1) * shape.acc_bytes()]),
            rows: strided(m * rows * OFFSET_BYTES, [OFFSET_BYTES, 0]),
            columns: strided(column_entry(&shape, n * columns), [0, 2 * OFFSET_BYTES]),
            config: PhantomData,
        }
    }

    /// The address of an element of a batch in a tensor with the destination's strides, and whether it has one.
    ///
    /// # Safety
    ///
    /// A barrier has followed the writing of the tables.
    unsafe fn address<T: Pod>(&self, tensor: Global<T>, batch: u32, element: usize) -> (Global<T>, bool) {
        let (row, column) = (self.rows.at(batch, element).load::<u64>(), self.columns.at(batch, element).load::<u64>());
        (tensor.offset(row.wrapping_add(column)), RowOffset(row | column).is_kept())
    }

    /// Finishes and stores the elements. All loads of the residual are in flight together.
    ///
    /// # Safety
    ///
    /// A barrier has followed the writing of the tables and the subtile.
    unsafe fn store(&self, split: u32) {
        let (p, epilogue) = (self.p, &self.p.destination.epilogue);
        let mut residuals = [[Acc::<C>::ZERO; MAX_BATCH]; MAX_BATCH];
        if !epilogue.residual.is_null() {
            residuals = self.load(epilogue.residual.cast());
        }
        for batch in 0..opaque(Self::BATCH as u32) {
            let mut values = Self::read(self.values, batch);
            if p.destination.plain == 0 {
                let biases = Strided { first: self.columns.first + OFFSET_BYTES, ..self.columns };
                values = epilogue.affine.apply_in_batches::<_, MAX_BATCH, 2>(
                    C::Element::DTYPE as u32,
                    values,
                    |first, i| {
                        let i = (first as usize + i) % Self::BATCH;
                        Place { offset: self.rows.at(batch, i).load(), channel: biases.at(batch, i).load() }
                    },
                );
                let store = |tensor: Global<u8>, values: [_; MAX_BATCH]| {
                    self.store_batch(tensor.cast(), batch, values.map(C::Element::narrow));
                };
                values = epilogue.apply(values, |_| residuals[0], || Self::read(biases, batch), store);
                residuals = [residuals[1], residuals[2], residuals[3], residuals[3]];
            }
            let output = epilogue.output.cast::<Acc<C>>().offset((split * p.split_stride).into());
            if size_of::<C::Element>() == size_of::<Acc<C>>() || p.split_stride != 0 {
                self.store_batch(output, batch, values);
            } else {
                self.store_batch(output.cast(), batch, values.map(C::Element::narrow));
            }
        }
    }

    /// Reads a value from shared memory for each element of a batch.
    ///
    /// # Safety
    ///
    /// A barrier has followed the writing of those values.
    unsafe fn read(from: Strided, batch: u32) -> [Acc<C>; MAX_BATCH] {
        let mut values = [Acc::<C>::ZERO; MAX_BATCH];
        for i in 0..Self::BATCH {
            values[i] = from.at(batch, i).load();
        }
        values
    }

    /// Loads every batch from a tensor.
    ///
    /// # Safety
    ///
    /// A barrier has followed the writing of the tables, and the tensor has the destination's strides and alignment.
    unsafe fn load(&self, tensor: Global<C::Element>) -> [[Acc<C>; MAX_BATCH]; MAX_BATCH] {
        let mut values = [[Acc::<C>::ZERO; MAX_BATCH]; MAX_BATCH];
        if self.p.destination.vectors == Vectors::NONE {
            for i in 0..Self::BATCH * Self::BATCH {
                let (from, exists) = self.address(tensor, (i / Self::BATCH) as u32, i % Self::BATCH);
                values[i / Self::BATCH][i % Self::BATCH] = from.load_if(exists).widen();
            }
        } else {
            for batch in 0..Self::BATCH {
                let ((from, exists), mut words) = (self.address(tensor, batch as u32, 0), [0; 4]);
                from.load_words_if(exists.into(), Self::BATCH, &mut words);
                let mut elements = [C::Element::zeroed(); MAX_BATCH];
                copy_bytes(&words, &mut elements);
                for i in 0..Self::BATCH {
                    values[batch][i] = elements[i].widen();
                }
            }
        }
        values
    }

    /// # Safety
    ///
    /// A barrier has followed the writing of the tables, and the tensor has the destination's strides and alignment.
    unsafe fn store_batch<T: Pod>(&self, tensor: Global<T>, batch: u32, values: [T; MAX_BATCH]) {
        if self.p.destination.vectors == Vectors::NONE {
            for i in 0..Self::BATCH {
                let (to, exists) = self.address(tensor, batch, i);
                to.store_if(exists, values[i]);
            }
        } else {
            let ((to, exists), mut words) = (self.address(tensor, batch, 0), [0; 4]);
            copy_bytes(&values, &mut words);
            to.store_words_if(exists, Self::BATCH, words);
        }
    }
}

/// Copies as many bytes as the smaller of two values has.
fn copy_bytes<T: Pod, U: Pod>(from: &T, to: &mut U) {
    let count = size_of::<T>().min(size_of::<U>());
    bytemuck::bytes_of_mut(to)[..count].copy_from_slice(&bytemuck::bytes_of(from)[..count]);
}
