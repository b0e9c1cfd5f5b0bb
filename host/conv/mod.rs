//! Convolution: a description is validated into a problem, the planner searches the families' recipes for it, and a plan
//! runs one.

pub(crate) mod causal;
mod families;
mod plan;
mod planner;
mod problem;

pub use self::plan::ConvPlan;
pub use self::plan::bias::activation::{ActivationOperands, ActivationPlan, Derivative};
pub use self::plan::bias::pre_activation::PreActivationPlan;
pub use self::plan::bias::{BiasOperands, BiasPlan};
pub use self::planner::ConvCandidate;
pub(crate) use self::problem::Problem;
pub use self::problem::border::PaddingMode;
pub use self::problem::description::{Conv, Operand, Pass};
pub(crate) use self::problem::epilogue::Carried;
pub use self::problem::epilogue::EpilogueKind;
pub(crate) use self::problem::geometry::Axis;
pub use self::problem::geometry::{Padding, PerAxis};
pub use self::problem::operands::{ConvEpilogue, ConvOperands};
