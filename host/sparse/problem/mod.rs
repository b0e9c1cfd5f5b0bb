//! What the sparse operations are stated in: a pattern and its analyses, and how the operands lie in memory.

pub(super) mod analysis;
pub(super) mod bitmaps;
pub(super) mod census;
mod cover;
pub(super) mod home;
pub(super) mod import;
pub(super) mod indices;
pub(super) mod mask;
pub(super) mod pattern;
pub(super) mod rows;
pub(super) mod scratch;
pub(super) mod segments;
mod sort;
pub(super) mod storage;
pub(super) mod tables;
pub(super) mod tiling;
