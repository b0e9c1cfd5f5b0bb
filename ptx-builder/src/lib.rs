//! Compiles warpweft's kernels from Rust to PTX. This crate is internal: depend on `warpweft` instead.
//!
//! [`Sources`] lists the kernel families and fingerprints each. A [`Compiler`] turns one family into a [`Module`] per
//! kernel. A [`Store`] is a folder of such modules, which remembers what they were compiled from. An [`Assembler`] turns
//! one into machine code.

mod assembler;
mod compiler;
mod module;
mod recipe;
mod sources;
mod store;
pub mod toolchain;

pub use assembler::Assembler;
pub use compiler::Compiler;
pub use module::{Module, split};
pub use sources::Sources;
pub use store::{Stamp, Store};
