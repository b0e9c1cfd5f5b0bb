//! A GPU's primary context, which is current only for the length of a call.

use std::marker::PhantomData;
use std::ptr;

use super::driver::{CUcontext, call};
use crate::Result;
use crate::backend::Entered;

/// A reference to a primary context. It is never released, because the last release resets the context under any other
/// library in the process that holds none of its own.
#[derive(Debug)]
pub(super) struct Context(CUcontext);

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(device: cust::device::Device) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the driver has started, and writes one handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&raw mut context, device.as_raw())) }?;
        Ok(Self(context))
    }

    pub fn enter(&self) -> Result<Entered> {
        let mut current = ptr::null_mut();
        // SAFETY: the driver writes one handle, and the context is retained.
        unsafe {
            call!(cuCtxGetCurrent(&raw mut current))?;
            if current != self.0 {
                call!(cuCtxPushCurrent_v2(self.0))?;
            }
        }
        Ok(Entered { leave: (current != self.0).then_some(pop), thread_bound: PhantomData })
    }
}

/// Undoes this thread's last push. That cannot fail short of the driver shutting down.
fn pop() {
    // SAFETY: the driver writes one handle.
    let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
}
