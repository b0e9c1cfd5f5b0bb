//! The C interface of warpweft. `cargo xtask header` turns these sources into `include/warpweft.h`, so their
//! documentation is written for C. `docs/c-api.md` is the manual.
//!
//! What keeps the interface stable as it grows:
//!
//! - Objects are opaque handles, and a description is built by setters.
//! - The few open structs begin with their own size.
//! - Enumerations are integers, checked on entry.
//! - Whatever can fail returns a status, leaves a message on the thread, and lets no panic out.
#![allow(non_camel_case_types, reason = "types have the names that C sees")]

mod activation;
mod attention;
mod bias;
mod boundary;
mod causal;
mod codes;
mod conv;
mod conv_norm;
mod description;
mod device;
mod epilogue;
mod norm;
mod pattern;
mod plan;
mod ranking;
mod sddmm;
mod softmax;
mod spmm;
mod status;
mod storage;
#[cfg(all(test, feature = "emulator"))]
mod tests;

use std::ffi::c_char;

/// The library's version, as in "1.2.3". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn ww_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
