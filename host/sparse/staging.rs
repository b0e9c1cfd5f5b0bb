//! Bringing a dense operand into whole runs of 16 bytes, through the workspace if it is not so already.

use warpweft_kernels::instr::global::Global;
use warpweft_kernels::ops::repack::{self, Params, SIDE};
use warpweft_kernels::table::{Entry, repack::ROWS};
use warpweft_kernels::tile::{dense::Dense, divisor::Divisor};

use super::storage::Matrices;
use crate::Result;
use crate::expectation::Expectation;
use crate::launch::{Grid, Queue};

/// An operand as a kernel reads it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Staged {
    /// What the kernel sees.
    pub matrices: Matrices,
    /// The caller's operand, and the offset of its copy in the workspace.
    copy: Option<(Matrices, u64)>,
}

impl Staged {
    /// The operand where it is.
    pub fn in_place(matrices: Matrices) -> Self {
        Self { matrices, copy: None }
    }

    /// An operand that is not empty, in runs. A copy goes `offset` bytes into the workspace. None if it is too large.
    pub fn in_runs(source: Matrices, offset: u64) -> Option<Self> {
        let [batches, rows, depth] = source.sizes;
        let size = source.expected.size;
        // A tensor map takes neither repeated rows nor strides of a terabyte.
        let mappable =
            (rows == 1 || source.strides[1] > 0) && source.strides.iter().all(|stride| stride * size < 1 << 40);
        if source.is_in_runs() && mappable {
            return Some(Self::in_place(source));
        }
        let (depth, distinct) = (depth.next_multiple_of(source.run()), source.distinct_batches());
        let squares = squares(rows, depth).into_iter().try_fold(distinct, u64::checked_mul)?;
        (squares <= Grid::MAX_BLOCKS.into() && depth * size <= u32::MAX.into() && rows * depth * size < 1 << 40).then(
            || Self {
                matrices: Matrices {
                    sizes: [batches, rows, depth],
                    strides: [if distinct > 1 { rows * depth } else { 0 }, depth, 1],
                    expected: Expectation { elements: distinct * rows * depth, alignment: 16, ..source.expected },
                },
                copy: Some((source, offset)),
            },
        )
    }

    pub fn workspace_bytes(&self) -> u64 {
        self.copy.map_or(0, |_| self.matrices.expected.elements * self.matrices.expected.size)
    }

    /// The kernel that copies it, if one does.
    pub fn kernel(&self) -> Option<&'static Entry> {
        let row = ROWS.iter().find(|row| row.spec as u64 == self.matrices.expected.size);
        self.copy.map(|_| &row.expect("each size has a row").entry)
    }

    /// The expected time of the copy in microseconds.
    pub fn estimate_us(&self) -> f64 {
        const LAUNCH_US: f64 = 2.5;
        const COPIED_BYTES_PER_US: f64 = 1.2e6;
        self.copy.map_or(0.0, |_| LAUNCH_US + self.workspace_bytes() as f64 / COPIED_BYTES_PER_US)
    }

    /// Enqueues the copy, if there is one, and returns what the kernel reads.
    ///
    /// # Safety
    ///
    /// The caller's operand is at `address`, and the workspace is as long as planned.
    pub unsafe fn enqueue(&self, queue: Queue<'_>, address: u64, workspace: u64) -> Result<Dense> {
        let Some(((source, offset), entry)) = self.copy.zip(self.kernel()) else {
            return Ok(self.matrices.at(address));
        };
        let [_, rows, padded_depth] = self.matrices.sizes;
        let squares = squares(rows, padded_depth);
        let params = Params {
            from: source.at(address),
            to: Global::new(workspace + offset),
            squares: squares.map(|count| Divisor::new(count as u32)),
            rows,
            depth: source.sizes[2] as u32,
            padded_depth: padded_depth as u32,
        };
        let blocks = (source.distinct_batches() * squares[0] * squares[1]) as u32;
        let grid = Grid { shared_bytes: repack::shared_bytes(source.expected.size as u32), ..Grid::of(blocks) };
        // SAFETY: the caller's contract.
        unsafe { queue.launch(entry, grid, &params) }.map(|()| self.matrices.at(workspace + offset))
    }
}

fn squares(rows: u64, depth: u64) -> [u64; 2] {
    [depth, rows].map(|side| side.div_ceil(SIDE.into()))
}
