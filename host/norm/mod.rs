//! Batch and group normalisation, with an activation and a residual.

mod families;
mod plan;
mod planner;
mod problem;

pub use self::plan::NormPlan;
pub use self::plan::extras::NormExtras;
pub use self::plan::operands::NormOperands;
pub use self::planner::NormCandidate;
pub(crate) use self::problem::Problem;
pub use self::problem::description::{Norm, NormOperand, NormPass};
