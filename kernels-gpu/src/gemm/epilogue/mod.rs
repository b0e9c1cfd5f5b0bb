//! The path from a tile's accumulators to global memory.
//!
//! A kernel on the `wgmma` or `mma.sync` mainloop hands its [`Accumulators`](visitor::Accumulators) to one of these, which
//! transposes them a subtile at a time in a [staging buffer](staging). Sampling and the store of elements are
//! [`Visitor`](visitor::Visitor)s of one rolled loop. The store of vectors is straight-line code, and [`store`] says why.
//!
//! | Epilogue | Does |
//! |---|---|
//! | [`store`] | Writes a dense result through the [affine] stage, [`Epilogue::combine`](fusion::Epilogue::combine) and an [activation] or a [user's function](crate::tile::custom), or split-K partials |
//! | [`statistics`] | Goes with the store of vectors, in kernels of its own, and finds the moments of each channel |
//! | [`store::quantized`] | Writes the result of 8-bit operands, through the [quantized] epilogue |
//! | [`sample`] | Writes the entries of a sparse pattern, for SDDMM |

pub mod activation;
pub mod affine;
pub mod batches;
pub mod destination;
pub mod fusion;
pub mod quantized;
pub mod sample;
pub mod staging;
pub mod statistics;
pub mod store;
pub mod values;
pub mod visitor;
