//! Dense operands of sparse products: batches of matrices whose rows run along the depth.

use bytemuck::{Pod, Zeroable};

use super::element::DType;
use crate::instr::global::Global;

/// What the planner knows of a kernel that reads rows in runs.
#[derive(Clone, Copy, Debug)]
pub struct RunSpec {
    /// The type of the operands.
    pub dtype: DType,
    /// The elements in one load: 1, or 16 bytes of them.
    pub run: u32,
}

/// A batch of matrices. Steps are in elements.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Dense {
    /// The first element.
    pub data: Global<u8>,
    /// From one matrix to the next.
    pub batch_step: u64,
    /// From one row to the next.
    pub row_step: u64,
    /// From one element of a row to the next.
    pub depth_step: u64,
}

impl Dense {
    /// The first element of a row.
    #[inline(always)]
    pub fn row<T: Pod>(&self, batch: u64, row: u32) -> Global<T> {
        self.data.cast::<T>().offset(batch * self.batch_step).offset(u64::from(row) * self.row_step)
    }

    /// The elements from the start of a row to its run number `index`. Runs of more than one need a packed row.
    #[inline(always)]
    pub fn run_offset<const N: usize>(&self, index: u32) -> u64 {
        u64::from(index) * if N == 1 { self.depth_step } else { N as u64 }
    }
}
