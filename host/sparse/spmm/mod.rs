//! The sparse-times-dense product.

mod description;
mod pieces;
mod plan;

pub use self::description::Spmm;
pub use self::plan::{SpmmOperands, SpmmPlan};
