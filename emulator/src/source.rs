//! The line of a kernel's source that the running thread has reached.

use std::cell::Cell;
use std::panic::{self, Location};
use std::sync::Once;

/// Where a thread last ran an instruction, if it has run any.
pub(crate) type Line = Option<&'static Location<'static>>;

thread_local! {
    static LINE: Cell<Line> = const { Cell::new(None) };
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
    /// Where the panic that was caught began.
    static PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// The running thread's line.
pub(crate) fn line() -> Line {
    LINE.get()
}

/// Moves to a `line`, and returns the one before.
#[inline]
pub(crate) fn move_to(line: Line) -> Line {
    LINE.replace(line)
}

/// A clause that names a `line`, if there is one.
pub(crate) fn at(line: Line) -> String {
    line.map(|line| format!(" at {line}")).unwrap_or_default()
}

/// Runs `work`, whose panic prints nothing, and also returns where that began.
///
/// Only a panic hook learns the place, so the first call installs one. It passes other panics on to the hook before it.
pub(crate) fn locating_panics<R>(work: impl FnOnce() -> R) -> (R, Option<String>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |panic| match IS_CATCHING.get() {
            true => PANIC.set(panic.location().map(Location::to_string)),
            false => previous(panic),
        }));
    });
    IS_CATCHING.set(true);
    let result = work();
    IS_CATCHING.set(false);
    (result, PANIC.take())
}
