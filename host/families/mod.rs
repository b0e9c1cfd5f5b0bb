//! What the kernel families of all operations share: the search that they make offers to, and helpers for their recipes.

pub(crate) mod matmul;
pub(crate) mod overlap;
pub(crate) mod repack;
pub(crate) mod search;
