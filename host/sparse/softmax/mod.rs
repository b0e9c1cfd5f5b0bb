//! Softmax over a pattern's rows. It has one kernel and follows rules, so it has no candidates to rank.

mod plan;
mod problem;

pub use self::plan::{SoftmaxOperands, SoftmaxPlan};
pub use self::problem::Softmax;
