//! The library as users call it. Most tests run twice: on the emulator and, with `--include-ignored`, on a GPU.

mod conv;
mod memory;
mod tensor;
#[path = "../../host/testing.rs"]
mod testing;

#[allow(unused_imports, reason = "only the emulator's tests name an architecture")]
use warpweft::{Arch, Device};

/// The message of a call that must fail.
#[track_caller]
fn message<T: std::fmt::Debug>(result: warpweft::Result<T>) -> String {
    result.unwrap_err().to_string()
}
