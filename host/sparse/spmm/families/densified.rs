//! SpMM as a dense GEMM, which suits pruned weights: their entries lie all over the matrix, and every tile has some.

use warpweft_kernels::ops::sparse::dense::Dense;
use warpweft_kernels::ops::sparse::spmm::densified::REPAIRED_ROWS;
use warpweft_kernels::ops::sparse::spmm::{Params, Role};
use warpweft_kernels::table::spmm::ROWS;

use crate::families::matmul::{Matmul, MatmulRecipe, PlansMatmul};
use crate::families::search::Cost;
use crate::prelude::*;
use crate::sparse::spmm::problem::Problem;

/// Its name in a refusal.
pub(super) const NAME: &str = "spmm_densify";
/// The most places that a matrix may have for each entry. No GEMM is so many times as fast as gathering.
const MOST_PLACES_AN_ENTRY: u64 = 128;

/// The launches of a run that neither accumulates nor ignores the product.
#[derive(Clone, Debug)]
pub(crate) struct Densified {
    /// The elements from row to row of the matrix, which comes first in the workspace.
    pitch: u64,
    matrix_bytes: u64,
    /// The kernels before the GEMM and after it.
    entries: [&'static Entry; 2],
    matmul: Arc<dyn MatmulRecipe>,
    pub cost: Cost,
}

impl Densified {
    /// The recipe for an output that is not empty, or why there is none. The caller must still rule repeated entries out.
    pub(super) fn new(problem: &Problem, device: &Device, limit_bytes: u64) -> Result<Self, String> {
        let &Problem { ref pattern, dtype, precision, values, dense, output, .. } = problem;
        let ([batches, rows, depth], columns) = (output.sizes, dense.sizes[1]);
        let kernel = |role| ROWS.iter().find(|row| (row.spec.role, row.spec.vector.dtype) == (role, dtype));
        let (Some(densify), Some(repair)) = (kernel(Role::Densify), kernel(Role::Repair)) else {
            return Err(format!("it does not take {dtype}"));
        };
        pattern
            .admit_tiles()
            .map_err(|_| "finding repeated entries waits for the device, which trusted indices rule out")?;
        if batches > 1 || values.dtypes[1] != dtype {
            return Err("it takes only one batch, with values of the operands' type".into());
        } else if pattern.is_empty() || rows * columns / MOST_PLACES_AN_ENTRY > pattern.len() as u64 {
            return Err("the matrix is too sparse".into());
        } else if rows > Grid::MAX_BLOCKS.into() {
            return Err(format!("it takes at most {} rows", Grid::MAX_BLOCKS));
        }
        let pitch = columns.next_multiple_of(dense.vector_len());
        let matrix_bytes = (rows * pitch * dense.expected.size).next_multiple_of(memory::ALIGNMENT as u64);
        let spare = limit_bytes.checked_sub(matrix_bytes).ok_or_else(|| {
            format!("the matrix needs {matrix_bytes} bytes of workspace, and the limit is {limit_bytes}")
        })?;

        let matmul = Matmul {
            sizes: [rows, columns, depth],
            strides: [[pitch, 1], [dense.strides[1], dense.strides[2]], [output.strides[1], output.strides[2]]],
            alignments: [VECTOR_BYTES, dense.expected.alignment, output.expected.alignment],
            dtype,
            precision,
        };
        let (cost, matmul) = device.plan_matmul(&matmul, spare).map_err(|error| error.to_string())?;
        // It is not fitted. Each of two launches waits for two loads in a row, and the first moves the matrix and the entries.
        let (target, read_bytes) = (&device.target, pattern.len() as u64 * (4 + dense.expected.size));
        let fit = &target.calibration.sddmm_gather;
        let us = 2.0 * (fit.launch_us + 2.0 * fit.load_us) + (matrix_bytes + read_bytes) as f64 / target.bytes_per_us;
        let cost = cost + Cost { us, bytes: matrix_bytes };
        Ok(Self { pitch, matrix_bytes, entries: [&densify.entry, &repair.entry], matmul, cost })
    }

    /// In the order of their launches.
    pub fn kernels(&self) -> impl Iterator<Item = &'static Entry> {
        [self.entries[0]].into_iter().chain(self.matmul.kernels().iter().copied()).chain([self.entries[1]])
    }

    /// # Safety
    ///
    /// `params` have the `problem`'s operands where they lie, this `alpha` and no β, and a segment for each whole row. Those
    /// and the `workspace` meet the contract of a raw run.
    pub unsafe fn enqueue(
        &self,
        queue: &Queue<'_>,
        problem: &Problem,
        params: &Params,
        (workspace, alpha): (u64, f64),
    ) -> Result<()> {
        let ([_, rows, depth], [densify, repair]) = (problem.output.sizes, self.entries);
        let matrix = Dense { data: Global::new(workspace), batch_stride: 0, row_stride: self.pitch, depth_stride: 1 };
        let vectors = WideDivisor::new(self.pitch / problem.dense.vector_len());
        let addresses = [workspace, params.dense.data.address(), params.output.data.address()];
        let threads = rows.div_ceil(REPAIRED_ROWS.into()) * depth;
        // SAFETY: the caller's contract, and the workspace has room for the matrix and then for the GEMM's.
        unsafe {
            queue.launch(densify, Grid::of(rows as u32), &Params { output: matrix, vectors, ..*params })?;
            self.matmul.launch(queue, addresses, workspace + self.matrix_bytes, alpha)?;
            // No memory holds an output with more blocks than a grid.
            let grid = Grid::capped(threads.div_ceil(repair.threads.into()));
            queue.launch(repair, grid, &Params { vectors: WideDivisor::new(depth), segment_count: rows, ..*params })
        }
    }
}

impl fmt::Display for Densified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} before {}", self.entries[0].name, self.matmul)
    }
}
