//! SDDMM: a census of the pattern lets the planner divide it between a tile kernel and the gather kernel.

mod bitmaps;
mod census;
mod cost;
mod description;
mod epilogue;
mod gather;
mod plan;
mod planner;
mod tiles;

pub use self::description::Sddmm;
pub use self::epilogue::{SddmmEpilogue, SddmmOperands};
pub use self::plan::SddmmPlan;
pub use self::planner::SddmmCandidate;
