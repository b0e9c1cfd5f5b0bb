//! Fused attention at a pattern's entries, and its gradients.

mod families;
mod plan;
mod planner;
mod problem;

pub use self::plan::AttentionPlan;
pub use self::plan::operands::{AttentionExtras, AttentionOperands};
pub use self::planner::AttentionCandidate;
pub(crate) use self::problem::Definition;
pub use self::problem::{Attention, AttentionOperand, AttentionPass};
