//! Warpgroup matrix products.
//!
//! Each warp computes its 16 rows when it issues a product. Until a wait covers that product, a write to its operands
//! and a read of its sums are faults, so nobody can tell that it was early.

use super::Format;
use crate::{
    fault::require,
    machine::{CHUNK_BYTES, LANES, Machine, SharedMemory, WARPGROUP, linger, swizzled, uniform, with},
};

/// Rows of the product that one warp holds.
const ROWS: usize = 16;
/// The length of one product's reduction.
const DEPTH_BYTES: usize = 32;
const CHUNK: usize = CHUNK_BYTES as usize;

/// A decoded matrix descriptor.
struct Operand {
    start: u32,
    leading_bytes: u32,
    stride_bytes: u32,
    swizzle_bytes: u32,
}

impl Operand {
    fn decode(descriptor: u64) -> Self {
        let field = |bit: u32| ((descriptor >> bit) as u32 & 0x3fff) << 4;
        require!(descriptor >> 49 & 7 == 0, Unsupported, "a matrix descriptor's base offset is not modelled");
        Self {
            start: field(0).wrapping_sub(SharedMemory::RESERVED_BYTES),
            leading_bytes: field(16),
            stride_bytes: field(32),
            swizzle_bytes: [0, 128, 64, 32][(descriptor >> 62) as usize],
        }
    }

    /// The offset of a row's first or second chunk along the reduction.
    fn chunk(&self, row: u32, half: u32) -> u32 {
        let (row_bytes, half_bytes) = match self.swizzle_bytes {
            0 => (CHUNK_BYTES, self.leading_bytes),
            span => (span, CHUNK_BYTES),
        };
        let offset = row / 8 * self.stride_bytes + row % 8 * row_bytes + half * half_bytes;
        swizzled(self.start.wrapping_add(offset), self.swizzle_bytes)
    }

    /// The values of `rows` rows from `first` on, reduction outermost. Adds the chunks that it reads to `held`.
    ///
    /// What nothing has written reads as NaN: a kernel may read past its tile, if it discards the sums that result.
    fn read(&self, machine: &mut Machine, format: Format, first: usize, rows: usize, held: &mut Vec<u32>) -> Vec<f32> {
        let (bytes, elements) = (format.bytes(), CHUNK / format.bytes());
        let mut values = vec![f32::NAN; DEPTH_BYTES / bytes * rows];
        for row in 0..rows {
            for half in 0..DEPTH_BYTES / CHUNK {
                let offset = self.chunk((first + row) as u32, half as u32);
                machine.block().shared.check_bounds(offset, CHUNK_BYTES);
                let (data, written) = machine.begin_async_read(offset);
                held.push(offset);
                for index in (0..elements).filter(|index| !written >> (index * bytes) & ((1 << bytes) - 1) == 0) {
                    values[(half * elements + index) * rows + row] = format.element(&data, index);
                }
            }
        }
        values
    }
}

/// `wgmma.mma_async` with both operands in shared memory, and as many columns as `sums` has room for.
///
/// Returns a ticket for [`wgmma_check_complete`].
pub fn wgmma(format: Format, sums: &mut [f32], a: u64, b: u64, keep: bool) -> u64 {
    let columns = 2 * sums.len();
    let operands = [a, b, format as u64, columns as u64, keep.into()];
    let ticket = uniform("wgmma.mma_async", operands, |machine| {
        issue(machine, format, &Operand::decode(a), &Operand::decode(b), columns)
    });
    with(|machine| {
        let lane = machine.lane();
        let product = &machine.warp().products.last;
        for (register, sum) in sums.iter_mut().enumerate() {
            let (row, column) = (lane / 4 + 8 * (register / 2 % 2), 8 * (register / 4) + 2 * (lane % 4) + register % 2);
            *sum = product[row * columns + column] + if keep { *sum } else { 0.0 };
        }
    });
    ticket
}

fn issue(machine: &mut Machine, format: Format, a: &Operand, b: &Operand, columns: usize) -> u64 {
    machine.warpgroup_step("wgmma");
    let legal = (8..=256).contains(&columns) && columns.is_multiple_of(8);
    require!(legal, InvalidOperand, "a wgmma has {columns} columns, not a multiple of 8 up to 256");
    let fenced = machine.warp().products.fenced;
    require!(fenced, MissingFence, "issues a wgmma with no wgmma.fence since its accumulators were last used");

    let mut held = Vec::with_capacity((ROWS + columns) * DEPTH_BYTES / CHUNK);
    let first_row = machine.thread_idx() as usize / LANES % WARPGROUP * ROWS;
    let a = a.read(machine, format, first_row, ROWS, &mut held);
    let b = b.read(machine, format, 0, columns, &mut held);

    let products = &mut machine.warp().products;
    products.last.clear();
    products.last.resize(ROWS * columns, 0.0);
    for (row, sums) in products.last.chunks_exact_mut(columns).enumerate() {
        for (a, b) in a.chunks_exact(ROWS).zip(b.chunks_exact(columns)) {
            let a = a[row];
            sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
        }
    }
    products.in_flight.push(held);
    products.issued += 1;
    products.issued
}

/// Stands for a read of an accumulator whose last product has this ticket.
pub fn wgmma_check_complete(ticket: u64) {
    with(|machine| {
        let products = &mut machine.warp().products;
        require!(ticket <= products.completed, MissingWait, "reads an accumulator while a wgmma into it is in flight");
        products.fenced = false;
    });
}

/// `wgmma.fence`.
pub fn wgmma_fence() {
    uniform("wgmma.fence", (), |machine| {
        machine.warpgroup_step("wgmma");
        machine.warp().products.fenced = true;
    });
}

/// `wgmma.commit_group`.
pub fn wgmma_commit() {
    uniform("wgmma.commit_group", (), |machine| {
        machine.warpgroup_step("wgmma");
        machine.warp().products.in_flight.commit();
    });
}

/// `wgmma.wait_group`.
pub fn wgmma_wait(pending: u32) {
    uniform("wgmma.wait_group", pending, |machine| machine.warpgroup_step("wgmma"));
    linger();
    with(|machine| {
        for held in machine.warp().products.in_flight.retire(pending) {
            held.into_iter().for_each(|offset| machine.block().shared.end_async_read(offset));
            machine.warp().products.completed += 1;
        }
    });
}
