//! Compiles warpweft's kernels from Rust to PTX. This crate is internal: depend on `warpweft` instead.
//!
//! [`Sources`] lists the kernel families and fingerprints each. A [`Compiler`] turns one family into a [`Module`] per
//! kernel. A [`Store`] is a folder of such modules, which remembers what they were compiled from. An [`Assembler`] turns
//! one into machine code. `warpweft-builder` compiles users' crates with the same [`InnerCargo`], and [`link`]s them.

mod assembler;
mod cargo;
mod compiler;
mod module;
mod program;
pub mod recipe;
mod sources;
mod store;
pub mod toolchain;

pub use assembler::Assembler;
pub use cargo::InnerCargo;
pub use compiler::Compiler;
pub use module::{Module, split};
pub use program::link;
pub use sources::{Sources, fingerprint};
pub use store::{Stamp, Store};
