//! File formats. No header is trusted: what it promises is compared with the file's length before anything is
//! allocated.

pub mod delimiter;
pub mod input;
mod lines;
pub mod mtx;
pub mod names;
pub mod npy;
pub mod npz;
mod number;
pub mod safetensors;
pub mod sparse;
mod stored;

pub use self::stored::Stored;
