//! Products over a sparse pattern: SDDMM, and the sparse-times-dense product that its gradients are.

mod grouping;
mod indices;
mod operands;
mod pattern;
mod sddmm;
mod spmm;
mod staging;
mod storage;

pub use self::indices::{Index, Indices};
pub use self::pattern::Pattern;
pub use self::sddmm::{Sddmm, SddmmCandidate, SddmmEpilogue, SddmmOperands, SddmmPlan};
pub use self::spmm::{Spmm, SpmmOperands, SpmmPlan};
pub use self::storage::Storage;
