//! What the plans of all operations share: checking operands, copying them, and launching.

pub(crate) mod expectation;
pub(crate) mod launch;
pub(crate) mod repack;
pub(crate) mod workspace;
