//! A dense matrix product as one step of another operation's recipe. Convolution implements it, as it has the GEMMs.

use super::search::Cost;
use crate::Precision;
use crate::prelude::*;

/// `C = α A B`, where none of the matrices is empty.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matmul {
    /// The rows of A, its columns, and the columns of B.
    pub sizes: [u64; 3],
    /// For A, B and C: the elements from row to row, and from column to column.
    pub strides: [[u64; 2]; 3],
    /// The least alignment of each.
    pub alignments: [u64; 3],
    pub dtype: DType,
    pub precision: Precision,
}

/// The launches of one. It prints as its kernels and the choices made for them.
pub(crate) trait MatmulRecipe: fmt::Debug + fmt::Display + Send + Sync {
    fn kernels(&self) -> &[&'static Entry];

    /// # Safety
    ///
    /// The `addresses` are of A, B and C as they were described, and the `workspace` has the bytes of the recipe's cost.
    /// The queue's regions cover them, and they stay valid until the launches have run. Until then nothing else writes any
    /// of them, or reads C or the workspace. Those two overlap nothing.
    unsafe fn launch(&self, queue: &Queue<'_>, addresses: [u64; 3], workspace: u64, alpha: f64) -> Result<()>;
}

/// What plans one.
pub(crate) trait PlansMatmul {
    /// The default recipe within a limit on the workspace. It fails if no GEMM takes the product.
    fn plan_matmul(&self, matmul: &Matmul, limit_bytes: u64) -> Result<(Cost, Arc<dyn MatmulRecipe>)>;
}
