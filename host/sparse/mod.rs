//! Operations on a sparse pattern: SDDMM, the sparse-times-dense product that its gradients are, softmax and attention.

mod attention;
mod families;
mod plan;
mod problem;
mod sddmm;
mod softmax;
mod spmm;

pub(crate) use self::attention::Definition;
pub use self::attention::{
    Attention, AttentionCandidate, AttentionExtras, AttentionOperand, AttentionOperands, AttentionPass, AttentionPlan,
};
pub use self::problem::indices::{Index, Indices};
pub(crate) use self::problem::mask::Band;
pub use self::problem::{mask::Mask, pattern::Pattern, storage::Storage};
pub use self::sddmm::{Sddmm, SddmmCandidate, SddmmEpilogue, SddmmOperands, SddmmPlan};
pub use self::softmax::{Softmax, SoftmaxOperands, SoftmaxPlan};
pub use self::spmm::{Spmm, SpmmCandidate, SpmmOperands, SpmmPlan};
