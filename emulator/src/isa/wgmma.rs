//! Warpgroup matrix products.
//!
//! Each warp computes its 16 rows when it issues a `wgmma`. Until a wait covers that `wgmma`, a write to its operands
//! and a read of its accumulators are faults, so nobody can tell that it was early.

use super::{Format, matrix::accumulator_place};
use crate::{
    adder::{Adder, Factors},
    fault::require,
    machine::{CHUNK_BYTES, LANES, Machine, SharedMemory, WARPGROUP, collective, linger, swizzled, uniform, with},
};

/// Rows of the product that one warp holds.
const ROWS: usize = 16;
const CHUNK: usize = CHUNK_BYTES as usize;

/// An operand in shared memory.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    /// The hardware's matrix descriptor.
    pub descriptor: u64,
    /// Whether it is MN-major.
    pub transposed: bool,
}

impl Matrix {
    /// The offset of the byte that lies `byte` along line `line`.
    ///
    /// A line is a row of a K-major operand, or one index along K of an MN-major operand.
    fn offset(self, line: usize, byte: usize) -> u32 {
        let field = |bit: u32| ((self.descriptor >> bit) as u32 & 0x3fff) << 4;
        let (start, leading, stride) = (field(0).wrapping_sub(SharedMemory::RESERVED_BYTES), field(16), field(32));
        let (line, byte, span) = (line as u32, byte as u32, 256 >> (self.descriptor >> 62));
        swizzled(start.wrapping_add(line / 8 * stride + line % 8 * span + byte / span * leading + byte % span), span)
    }

    /// The values of `rows` rows from `first` on. Adds the chunks that it reads to `held`.
    ///
    /// What nothing has written reads as NaN: a kernel may read past its tile, if it discards the accumulators that
    /// result.
    fn read(
        self,
        machine: &mut Machine,
        format: Format,
        first: usize,
        rows: usize,
        held: &mut Vec<u32>,
    ) -> Vec<Factors> {
        require!(self.descriptor >> 62 != 0, Unsupported, "a wgmma operand without a swizzle is not modelled");
        require!(self.descriptor >> 49 & 7 == 0, Unsupported, "a matrix descriptor's base offset is not modelled");
        let (bytes, depth, elements) = (format.bytes(), format.depth(), CHUNK / format.bytes());
        // The rows and the indices along K that one chunk holds, and how far apart its values go.
        let (chunk_rows, chunk_depth, apart) = if self.transposed { (elements, 1, depth) } else { (1, elements, 1) };
        let mut values = vec![f32::NAN; depth * rows];
        for row in (0..rows).step_by(chunk_rows) {
            for k in (0..depth).step_by(chunk_depth) {
                let (line, in_line) = if self.transposed { (k, first + row) } else { (first + row, k) };
                let offset = self.offset(line, in_line * bytes);
                machine.block().shared.check_bounds(offset, CHUNK_BYTES);
                let (data, written) = machine.begin_async_read(offset);
                held.push(offset);
                for index in (0..elements).filter(|index| !written >> (index * bytes) & ((1 << bytes) - 1) == 0) {
                    values[row * depth + k + index * apart] = format.element(&data, index);
                }
            }
        }
        let mut factors = Vec::with_capacity(2 * rows);
        values.chunks_exact(depth).for_each(|row| factors.extend(Factors::of_row(format, |k| row[k])));
        factors
    }
}

/// `wgmma.mma_async` with both operands in shared memory, and as many columns as `acc` holds. Each operand has its format.
///
/// Returns a ticket for [`wgmma_check_complete`].
pub fn wgmma([format, b_format]: [Format; 2], acc: &mut [f32], a: Matrix, b: Matrix, keep: bool) -> u64 {
    let columns = 2 * acc.len();
    let operands = [a.descriptor, b.descriptor, format as u64, columns as u64, keep.into()];
    let ticket = uniform("wgmma.mma_async", operands, |machine| {
        let mut held = Vec::with_capacity((ROWS + columns) * Format::DEPTH_BYTES / CHUNK);
        let first_row = machine.thread_in_block() as usize / LANES % WARPGROUP * ROWS;
        let a = a.read(machine, format, first_row, ROWS, &mut held);
        issue(machine, b_format, (a, held), b, columns)
    });
    accumulate(format, acc, keep);
    ticket
}

/// As [`wgmma`], with this lane's words of the first operand, laid out as for `mma.sync`.
pub fn wgmma_fragment(format: Format, acc: &mut [f32], a: [u32; 4], b: Matrix, keep: bool) -> u64 {
    const NAME: &str = "wgmma.mma_async from registers";
    let columns = 2 * acc.len();
    let [low, high]: [u64; 2] = bytemuck::cast(a);
    let ticket = collective(NAME, [low, high, b.descriptor, columns as u64, keep.into()], |machine, operands| {
        let agree = operands.iter().all(|lane| lane[2..] == operands[0][2..]);
        require!(agree, Divergence, "lanes give {NAME} different operands");
        let value = |row: usize, k: usize| {
            let (in_word, word) = (4 / format.bytes(), k / (4 / format.bytes()));
            let index = (word / 4 * 2 + row / 8) * in_word + k % in_word;
            format.element(bytemuck::bytes_of(&operands[row % 8 * 4 + word % 4]), index)
        };
        let a = (0..ROWS).map(|row| Factors::new(format, |k| value(row, k))).collect();
        [issue(machine, format, (a, Vec::new()), b, columns); LANES]
    });
    accumulate(format, acc, keep);
    ticket
}

/// Computes this lane's share of the warp's last product.
fn accumulate(format: Format, acc: &mut [f32], keep: bool) {
    with(|machine| {
        let (lane, adder) = (machine.lane(), Adder::of(machine.capability, format));
        let [a, b] = &machine.warp().wgmma.operands;
        for (register, sum) in acc.iter_mut().enumerate() {
            *sum = adder.dot_of_rows(if keep { *sum } else { 0.0 }, [a, b], accumulator_place(lane, register));
        }
    });
}

/// `a` is the warp's rows, with the chunks of shared memory that they came from.
fn issue(
    machine: &mut Machine,
    format: Format,
    (a, mut held): (Vec<Factors>, Vec<u32>),
    b: Matrix,
    columns: usize,
) -> u64 {
    machine.warpgroup_step("wgmma");
    let legal = (8..=256).contains(&columns) && columns.is_multiple_of(8);
    require!(legal, InvalidOperand, "a wgmma has {columns} columns, not a multiple of 8 up to 256");
    let fenced = machine.warp().wgmma.fenced;
    require!(fenced, MissingFence, "issues a wgmma with no wgmma.fence since its accumulators were last used");

    let b = b.read(machine, format, 0, columns, &mut held);

    let wgmma = &mut machine.warp().wgmma;
    wgmma.operands = [a, b];
    wgmma.in_flight.push(held);
    wgmma.issued += 1;
    wgmma.issued
}

/// Stands for a read of an accumulator whose last product has this ticket.
pub fn wgmma_check_complete(ticket: u64) {
    with(|machine| {
        let wgmma = &mut machine.warp().wgmma;
        require!(ticket <= wgmma.completed, MissingWait, "reads an accumulator while a wgmma into it is in flight");
        wgmma.fenced = false;
    });
}

/// `wgmma.fence`.
pub fn wgmma_fence() {
    uniform("wgmma.fence", (), |machine| {
        machine.warpgroup_step("wgmma");
        machine.warp().wgmma.fenced = true;
    });
}

/// `wgmma.commit_group`.
pub fn wgmma_commit() {
    uniform("wgmma.commit_group", (), |machine| {
        machine.warpgroup_step("wgmma");
        machine.warp().wgmma.in_flight.commit();
    });
}

/// `wgmma.wait_group`.
pub fn wgmma_wait(pending: u32) {
    uniform("wgmma.wait_group", pending, |machine| machine.warpgroup_step("wgmma"));
    linger();
    with(|machine| {
        for held in machine.warp().wgmma.in_flight.retire(pending) {
            held.into_iter().for_each(|offset| machine.block().shared.end_async_read(offset));
            machine.warp().wgmma.completed += 1;
        }
    });
}
