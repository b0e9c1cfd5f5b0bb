//! The modelled instructions: what the kernels' instruction layer calls in place of `asm!`.
//!
//! Each checks its operands, and ends the launch with a [`Fault`](crate::Fault) if it finds them wrong. All but the
//! arithmetic ones panic outside a kernel.

mod bytes;
mod cp_async;
mod float;
mod matrix;
mod mbarrier;
mod memory;
mod thread;
mod tma;
mod warp;
mod wgmma;

pub use self::{
    bytes::*, cp_async::*, float::*, matrix::*, mbarrier::*, memory::*, thread::*, tma::*, warp::*, wgmma::*,
};
