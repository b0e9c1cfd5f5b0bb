//! The algorithms, and what a description rules out.

use std::fmt;

/// A method of computing an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// A convolution that sums each output's window where it lies. It takes every legal problem.
    Direct,
    /// A convolution as a GEMM, whose operand is gathered from the input as it is loaded or, for few channels,
    /// by a launch of its own. Or an SpMM as a dense GEMM, whose sparse matrix is first written out with its zeros.
    ImplicitGemm,
    /// A 3×3 convolution of stride 1 in fewer products, by Winograd's F(2×2, 3×3) or F(4×4, 3×3). It can blur exact
    /// zeros, and spread a NaN across a tile.
    Winograd,
    /// An SDDMM, SpMM or attention that fetches the dense rows of each entry. It takes every legal problem, and an SDDMM then needs
    /// no analysis.
    Gather,
    /// An SDDMM, SpMM or attention that multiplies the pattern's denser tiles whole, and gathers the rest.
    Tiles,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::ImplicitGemm => "implicit GEMM",
            Self::Winograd => "Winograd",
            Self::Gather => "gather",
            Self::Tiles => "tiles",
        })
    }
}

/// The most workspace that a plan may need, unless its description sets another limit: 256 MiB.
pub const DEFAULT_WORKSPACE_LIMIT: usize = 256 << 20;

/// What a description rules out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Constraints {
    /// The only algorithm that is allowed.
    pub algorithm: Option<Algorithm>,
    pub workspace_limit: usize,
}

impl Constraints {
    /// Nothing is ruled out.
    pub const NONE: Self = Self { algorithm: None, workspace_limit: usize::MAX };
}

impl Default for Constraints {
    fn default() -> Self {
        Self { algorithm: None, workspace_limit: DEFAULT_WORKSPACE_LIMIT }
    }
}
