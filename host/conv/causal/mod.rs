//! Causal depthwise convolution along one axis, with states and packed sequences.

mod families;
mod plan;
mod planner;
mod problem;

pub use self::plan::CausalPlan;
pub use self::plan::operands::{CausalExtras, CausalOperands};
pub use self::planner::CausalCandidate;
pub use self::problem::description::{CausalConv, CausalOperand, CausalPass};
