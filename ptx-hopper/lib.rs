//! The generated PTX of warpweft's kernels for Hopper. This crate is internal: depend on `warpweft` instead.
//!
//! With this PTX, the `warpweft` crate would pass the 10 MB that a published crate may have.
#![no_std]

/// The folder that holds it, for the build script of `warpweft` to read.
pub const FOLDER: &str = env!("CARGO_MANIFEST_DIR");
