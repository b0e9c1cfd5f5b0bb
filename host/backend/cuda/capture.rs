//! Stream capture, by which a caller records our launches in a CUDA graph.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{mem, ptr};

use super::api::CUstream;
use crate::Result;
use crate::backend::driver::function_table;

const STATUS_NONE: u32 = 0;
const MODE_RELAXED: u32 = 2;
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE_REFERENCES: u32 = 1;

type CUgraph = *mut c_void;
type CUuserObject = *mut c_void;
type Retained = Box<dyn Send>;

function_table! {
    /// Capture, as it has been since CUDA 10.1.
    struct CaptureApi {
        fn cuStreamGetCaptureInfo(stream: CUstream, status: *mut u32, id: *mut u64);
        fn cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    }
}

function_table! {
    /// What lets a graph own something, since CUDA 11.3.
    struct OwnershipApi {
        fn cuStreamGetCaptureInfo_v2(
            stream: CUstream,
            status: *mut u32,
            id: *mut u64,
            graph: *mut CUgraph,
            dependencies: *mut *const c_void,
            count: *mut usize
        );
        fn cuUserObjectCreate(
            object: *mut CUuserObject,
            value: *mut c_void,
            destroy: unsafe extern "system" fn(*mut c_void),
            references: u32,
            flags: u32
        );
        fn cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, references: u32, flags: u32);
    }
}

static API: LazyLock<Option<CaptureApi>> = LazyLock::new(|| CaptureApi::load().ok());
static OWNERSHIP: LazyLock<Option<OwnershipApi>> = LazyLock::new(|| OwnershipApi::load().ok());
/// What graphs have let go of. The driver says so in a callback, which may not call it to free memory.
static UNUSED: Mutex<Vec<Retained>> = Mutex::new(Vec::new());

/// The ID of a capture that has begun on `stream` and not ended. It may be 0 once an error has invalidated that.
///
/// # Safety
///
/// The stream is live, and its context is current.
pub(super) unsafe fn id(stream: CUstream) -> Result<Option<u64>> {
    let Some(api) = &*API else { return Ok(None) };
    let (mut status, mut id) = (STATUS_NONE, 0);
    // SAFETY: the caller's contract, and the driver writes two integers.
    unsafe { api.cuStreamGetCaptureInfo(stream, &raw mut status, &raw mut id) }?;
    Ok((status != STATUS_NONE).then_some(id))
}

/// Has the graph that is capturing a `stream` keep a `value`. If the driver cannot, or fails, it is kept for good.
///
/// # Safety
///
/// The stream is live and being captured, and its context is current.
pub(super) unsafe fn retain(stream: CUstream, value: Retained) -> Result<()> {
    /// # Safety
    ///
    /// The pointer is one that `retain` made, and this is the only call with it.
    unsafe extern "system" fn let_go(value: *mut c_void) {
        // SAFETY: the caller's contract.
        let value = *unsafe { Box::from_raw(value.cast::<Retained>()) };
        UNUSED.lock().unwrap_or_else(PoisonError::into_inner).push(value);
    }

    let value = Box::into_raw(Box::new(value)).cast();
    let Some(api) = &*OWNERSHIP else { return Ok(()) };
    let (mut graph, mut object) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the caller's contract. The driver writes a status and two handles, and calls `let_go` once.
    unsafe {
        api.cuStreamGetCaptureInfo_v2(
            stream,
            &mut 0,
            ptr::null_mut(),
            &raw mut graph,
            ptr::null_mut(),
            ptr::null_mut(),
        )?;
        api.cuUserObjectCreate(&raw mut object, value, let_go, 1, NO_DESTRUCTOR_SYNC)?;
        api.cuGraphRetainUserObject(graph, object, 1, MOVE_REFERENCES)
    }
}

pub(in crate::backend) fn release_retained() {
    let unused = mem::take(&mut *UNUSED.lock().unwrap_or_else(PoisonError::into_inner));
    // Another thread may be capturing.
    let _relaxed = if unused.is_empty() { None } else { Relaxed::begin() };
    drop(unused);
}

/// While it lives, this thread may allocate and free although a stream is being captured.
///
/// By default such a call invalidates the capture, since the graph would not repeat it. That is no loss for what a
/// process sets up once.
#[must_use]
pub(in crate::backend) struct Relaxed {
    api: &'static CaptureApi,
    earlier_mode: u32,
    thread_bound: PhantomData<*const ()>,
}

impl Relaxed {
    /// None if the driver has no capture modes.
    pub fn begin() -> Option<Self> {
        let (api, mut mode) = (API.as_ref()?, MODE_RELAXED);
        // SAFETY: the driver swaps one integer.
        unsafe { api.cuThreadExchangeStreamCaptureMode(&raw mut mode) }.ok()?;
        Some(Self { api, earlier_mode: mode, thread_bound: PhantomData })
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the driver swaps one integer.
        let _ = unsafe { self.api.cuThreadExchangeStreamCaptureMode(&raw mut self.earlier_mode) };
    }
}
