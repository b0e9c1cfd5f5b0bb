//! Bringing dense operands into whole 16-byte vectors, through the workspace if they are not so already.

use warpweft_kernels::ops::sparse::dense::Dense;

use crate::families::repack::{Axis, Job, Repack, Row};
use crate::prelude::*;
use crate::problem::expectation::Expectation;
use crate::sparse::problem::storage::Matrices;

/// One or two operands as the kernels read them.
#[derive(Clone, Debug)]
pub(crate) struct MaybeRepacked<const N: usize> {
    /// What the kernels see.
    pub matrices: [Matrices; N],
    /// The copies that make them.
    pub repack: Repack,
}

impl<const N: usize> MaybeRepacked<N> {
    /// The operands where they are.
    pub fn in_place(matrices: [Matrices; N]) -> Self {
        Self { matrices, repack: Repack::default() }
    }

    /// Operands that are not empty, in vectors. None if one is too large.
    pub fn in_vectors(mut matrices: [Matrices; N], target: &Target) -> Option<Self> {
        let mut repack = Repack::default();
        for (i, source) in matrices.iter_mut().enumerate() {
            let ([batches, rows, depth], [batch_stride, row_stride, stride]) = (source.sizes, source.strides);
            let Expectation { size, alignment, .. } = source.expected;
            if source.is_in_vectors() && source.is_mappable() {
                continue;
            }
            let (padded, distinct) = (depth.next_multiple_of(source.vector_len()), source.distinct_batches());
            let matrix = rows.checked_mul(padded).filter(|&matrix| matrix < (1 << 40) / size)?;
            let outer = [
                Axis { size: rows, from: row_stride, to: padded },
                Axis { size: distinct, from: batch_stride, to: matrix },
            ];
            let job = Job::new(size as u32, alignment, Row { length: depth, stride, padded }, &outer)?;
            (padded * size <= u32::MAX.into())
                .then(|| repack.add(i, ["A", "B"][i], job, distinct * matrix * size, target))?;
            *source = Matrices {
                sizes: [batches, rows, padded],
                strides: [if distinct > 1 { matrix } else { 0 }, padded, 1],
                expected: Expectation { elements: distinct * matrix, alignment: 16, ..source.expected },
            };
        }
        Some(Self { matrices, repack })
    }

    /// The neighbouring elements that a kernel loads at once.
    pub fn elements_a_load(&self) -> u64 {
        if self.matrices.iter().all(Matrices::is_in_vectors) { self.matrices[0].vector_len() } else { 1 }
    }

    /// Enqueues the copies, and returns what the kernels read.
    ///
    /// # Safety
    ///
    /// The operands lie at `addresses` as described, the workspace has room for the copies, and all stay valid until the
    /// launch has run.
    pub unsafe fn enqueue(&self, queue: &Queue<'_>, addresses: [u64; N], workspace: u64) -> Result<[Dense; N]> {
        // SAFETY: the caller's contract.
        let addresses = unsafe { self.repack.enqueue(queue, addresses, workspace) }?;
        Ok(std::array::from_fn(|i| self.matrices[i].at(addresses[i])))
    }
}
