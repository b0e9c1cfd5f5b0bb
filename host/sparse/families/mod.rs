//! What the kernel families of the sparse operations share.

pub(super) mod balance;
pub(super) mod repack;
pub(super) mod row_sums;
pub(super) mod tile_work;
