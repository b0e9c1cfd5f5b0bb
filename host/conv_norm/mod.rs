//! A convolution and the normalisation of its result, planned together, so that the first's epilogue can find the
//! second's statistics. It only joins those two operations, and has no kernels of its own.

mod plan;
mod planner;
mod problem;

pub use self::plan::ConvNormPlan;
pub use self::planner::ConvNormCandidate;
pub use self::problem::ConvNorm;
