//! Stream capture. Each thread has one graph, and a capture restricts only its own thread, so that tests can run together.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;

use crate::objects::check;
use crate::{INVALID_VALUE, SUCCESS, ensure, status};

const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;
const MODE_RELAXED: u32 = 2;
/// The handle of the thread's graph.
const GRAPH: usize = 1;

/// A `CUuserObject` with one reference.
pub struct UserObject {
    value: *mut c_void,
    destroy: unsafe extern "system" fn(*mut c_void),
}

thread_local! {
    /// The stream that is being captured, and whether its capture is still valid.
    static CAPTURE: Cell<Option<(usize, bool)>> = const { Cell::new(None) };
    /// Those that have begun, which is the ID of the latest.
    static CAPTURES: Cell<u64> = const { Cell::new(0) };
    static MODE: Cell<u32> = const { Cell::new(0) };
    static NODES: RefCell<Vec<Box<dyn Fn()>>> = RefCell::default();
    static OBJECTS: RefCell<Vec<UserObject>> = RefCell::default();
}

fn is_captured(stream: usize) -> bool {
    CAPTURE.get().is_some_and(|(captured, _)| captured == stream)
}

fn invalidate_if(is_illegal: bool) -> Result<(), u32> {
    let capture = CAPTURE.get();
    CAPTURE.set(capture.map(|(stream, is_valid)| (stream, is_valid && !is_illegal)));
    ensure(capture.is_none() || !is_illegal, CAPTURE_UNSUPPORTED)
}

/// The start of a call that a graph would not repeat. It invalidates a capture, unless the thread's mode is relaxed.
pub fn potentially_unsafe_call() -> Result<(), u32> {
    invalidate_if(MODE.get() != MODE_RELAXED)
}

/// The same for a call on a stream, which no mode allows on the captured one. A real driver would capture some of them:
/// allocations, copies and events.
pub fn uncaptured_call(stream: usize) -> Result<(), u32> {
    invalidate_if(is_captured(stream)).and_then(|()| potentially_unsafe_call())
}

/// Does a stream's `work` now or, if the stream is being captured, in each launch of the graph.
pub fn enqueue(stream: usize, work: impl Fn() + 'static) {
    if is_captured(stream) { NODES.with_borrow_mut(|nodes| nodes.push(Box::new(work))) } else { work() }
}

#[unsafe(no_mangle)]
pub extern "system" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> u32 {
    *mode = MODE.replace(*mode);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamGetCaptureInfo(stream: usize, state: &mut u32, id: Option<&mut u64>) -> u32 {
    id.into_iter().for_each(|id| *id = CAPTURES.get());
    *state = match CAPTURE.get() {
        Some((captured, true)) if captured == stream => 1,
        Some((captured, false)) if captured == stream => 2,
        _ => 0,
    };
    status(|| check(&[stream]))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuStreamGetCaptureInfo_v2(
    stream: usize,
    state: &mut u32,
    id: Option<&mut u64>,
    graph: &mut usize,
    _dependencies: *mut *const c_void,
    _count: *mut usize,
) -> u32 {
    *graph = if is_captured(stream) { GRAPH } else { 0 };
    cuStreamGetCaptureInfo(stream, state, id)
}

#[unsafe(no_mangle)]
pub extern "system" fn cuUserObjectCreate(
    object: &mut *mut UserObject,
    value: *mut c_void,
    destroy: unsafe extern "system" fn(*mut c_void),
    references: u32,
    flags: u32,
) -> u32 {
    *object = Box::into_raw(Box::new(UserObject { value, destroy }));
    status(|| ensure([references, flags] == [1, 1], INVALID_VALUE))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuGraphRetainUserObject(
    graph: usize,
    object: Box<UserObject>,
    references: u32,
    flags: u32,
) -> u32 {
    OBJECTS.with_borrow_mut(|objects| objects.push(*object));
    status(|| ensure(graph == GRAPH && [references, flags] == [1, 1], INVALID_VALUE))
}

/// For tests: begins a capture on this thread.
#[unsafe(no_mangle)]
pub extern "system" fn mockBeginCapture(stream: usize) {
    CAPTURE.set(Some((stream, true)));
    CAPTURES.set(CAPTURES.get() + 1);
}

/// For tests: ends it, and returns the code of `cuStreamEndCapture`.
#[unsafe(no_mangle)]
pub extern "system" fn mockEndCapture(stream: usize) -> u32 {
    status(|| ensure(CAPTURE.take() == Some((stream, true)), CAPTURE_INVALIDATED))
}

/// For tests: runs this thread's graph so many times.
#[unsafe(no_mangle)]
pub extern "system" fn mockLaunchGraph(times: usize) {
    NODES.with_borrow(|nodes| (0..times).flat_map(|_| nodes).for_each(|node| node()));
}

/// For tests: destroys that graph. The argument is unused.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn mockDestroyGraph(_: usize) {
    NODES.take();
    OBJECTS.take().into_iter().for_each(|object| (object.destroy)(object.value));
}
