//! Copies a batch of matrices of any strides into packed rows, which it fills up with zeros.
//!
//! A block moves a square through shared memory, so that reads coalesce along whichever axis is closer in memory.

use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use crate::instr::{entry::Arguments, global::Global, shared::Shared, thread};
use crate::kernel::{Kernel, Tier};
use crate::tile::{dense::Dense, divisor::Divisor};

/// The side of a square.
pub const SIDE: u32 = 64;

/// The shared memory of a block, for elements of this size.
pub const fn shared_bytes(element_bytes: u32) -> u32 {
    SIDE * line_bytes(element_bytes)
}

/// One word more than a line holds, so that a column covers all banks.
const fn line_bytes(element_bytes: u32) -> u32 {
    SIDE * element_bytes + if element_bytes > 4 { element_bytes } else { 4 }
}

/// The argument of [`Repack`]. The grid has a block for each square of the destination, with [`shared_bytes`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The source.
    pub from: Dense,
    /// The destination: batch × row × `padded_depth`.
    pub to: Global<u8>,
    /// The squares along the depth, and down the rows.
    pub squares: [Divisor; 2],
    /// The rows of a matrix.
    pub rows: u64,
    /// The elements in a row of the source.
    pub depth: u32,
    /// The elements in a row of the destination.
    pub padded_depth: u32,
}

/// The kernel for elements of `T`'s size, which is its [`Kernel::Spec`].
#[derive(Debug)]
pub struct Repack<T>(PhantomData<T>);

impl<T: Pod> Kernel for Repack<T> {
    type Params = Params;
    type Spec = usize;
    const SPEC: usize = size_of::<T>();
    const TIER: Tier = Tier::Sm70;
    const THREADS: u32 = 256;

    #[inline(always)]
    unsafe fn run(p: Arguments<'_, Params>) {
        const TURNS: usize = 16;
        let size = size_of::<T>() as u32;
        let cell = |row: u32, column: u32| Shared::base() + row * line_bytes(size) + column * size;
        let (rest, across) = p.squares[0].div_rem(thread::block_idx_x());
        let (batch, down) = p.squares[1].div_rem(rest);
        let (top, left) = (down * SIDE, across * SIDE);
        let place = |turn: usize| {
            (thread::thread_idx_x() / SIDE + turn as u32 * (Self::THREADS / SIDE), thread::thread_idx_x() % SIDE)
        };
        let source =
            |turn| if p.from.row_step < p.from.depth_step { (place(turn).1, place(turn).0) } else { place(turn) };

        let mut values = [T::zeroed(); TURNS];
        for turn in 0..TURNS {
            let (row, column) = source(turn);
            if u64::from(top + row) < p.rows && left + column < p.depth {
                let from =
                    p.from.row::<T>(batch.into(), top + row).offset(u64::from(left + column) * p.from.depth_step);
                values[turn] = from.load_constant();
            }
        }
        for turn in 0..TURNS {
            cell(source(turn).0, source(turn).1).store(values[turn]);
        }
        thread::sync_threads();
        for turn in 0..TURNS {
            let (row, column) = place(turn);
            if u64::from(top + row) < p.rows && left + column < p.padded_depth {
                let line = u64::from(batch) * p.rows + u64::from(top + row);
                let to = p.to.cast::<T>().offset(line * u64::from(p.padded_depth) + u64::from(left + column));
                to.store(cell(row, column).load());
            }
        }
    }
}
