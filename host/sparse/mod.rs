//! Products over a sparse pattern: SDDMM, and the sparse-times-dense product that its gradients are.

mod grouping;
mod indices;
mod pattern;
mod scratch;
mod sddmm;
mod spmm;
mod staging;
mod storage;
mod tables;

pub use self::indices::{Index, Indices};
pub use self::pattern::Pattern;
pub use self::sddmm::{Sddmm, SddmmCandidate, SddmmEpilogue, SddmmOperands, SddmmPlan};
pub use self::spmm::{Spmm, SpmmOperands, SpmmPlan};
pub use self::storage::Storage;
