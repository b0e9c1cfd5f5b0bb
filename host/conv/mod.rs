//! Convolution: a description is validated into a problem, the planner ranks recipes for it, and a plan runs one.

mod ampere;
mod bias;
mod depthwise;
mod description;
mod direct;
mod epilogue;
mod filter;
mod fma;
mod gemm;
mod geometry;
mod hopper;
mod part_sum;
mod patch;
mod plan;
mod planner;
mod problem;
mod recipe;
mod search;
mod slices;
mod tune;
mod winograd;

pub use self::bias::{BiasOperands, BiasPlan};
pub use self::description::{Conv, Layout, Operand, Pass};
pub use self::epilogue::{Epilogue, RawOperands};
pub(crate) use self::geometry::Axis;
pub use self::geometry::{Padding, PerAxis};
pub use self::plan::ConvPlan;
pub use self::planner::Candidate;
pub use self::tune::{Tuned, TuningCache};
