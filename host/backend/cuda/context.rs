//! A GPU's primary context, which is current only for the length of a call.

use std::ptr;

use super::driver::{CUcontext, call};
use crate::Result;

/// A reference to a primary context. It is never released, because the last release resets the context under any other
/// library in the process that holds none of its own.
#[derive(Debug)]
pub(super) struct Context(CUcontext);

/// Restores the caller's context when dropped.
#[must_use]
pub(super) struct Entered(());

impl Context {
    pub fn retain(device: cust::device::Device) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the driver has started, and writes one handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&raw mut context, device.as_raw())) }?;
        Ok(Self(context))
    }

    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(self.0)) }.map(Entered)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: undoes this thread's push. That cannot fail short of the driver shutting down.
        let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
    }
}
