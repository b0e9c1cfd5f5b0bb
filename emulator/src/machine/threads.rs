//! Runs a cluster's threads as coroutines.

use std::{
    any::Any,
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use corosensei::{Coroutine, CoroutineResult, stack::DefaultStack};

use super::{MACHINE, Machine, with};
use crate::{
    Fault, FaultKind, Gpu, Launch,
    fault::{Violation, fault},
    source,
};

/// Room for a panic to print its backtrace. Only the pages that a thread touches cost memory.
const STACK_BYTES: usize = 256 << 10;

thread_local! {
    /// A thread takes a stack when it first runs, so a kernel that never waits needs only one.
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// Runs one cluster of a launch to its end.
///
/// # Safety
///
/// Each region of the launch is valid as it declares, and only this launch uses it. The kernel reaches memory only
/// through [`isa`](crate::isa), and does not race with other clusters.
pub(crate) unsafe fn run_cluster(gpu: &Gpu, launch: &Launch<'_>, cluster: u32) -> Result<(), Fault> {
    MACHINE.set(Some(Machine::new(gpu, launch, cluster)));
    source::move_to(None);
    let mut coroutines = Vec::new();
    coroutines.resize_with(with(|machine| machine.threads.len()), || None);
    let run_threads = AssertUnwindSafe(|| {
        while let Some(thread) = with(Machine::next_thread) {
            // SAFETY: the caller's contract, and the coroutines are dropped before the machine.
            let coroutine = coroutines[thread].get_or_insert_with(|| unsafe { start(launch.kernel) });
            if let CoroutineResult::Return(()) = coroutine.resume(()) {
                SPARE_STACKS
                    .with_borrow_mut(|spare| spare.extend(coroutines[thread].take().map(Coroutine::into_stack)));
                with(Machine::exit_thread);
            }
        }
    });
    let run = || catch_unwind(run_threads);
    let (outcome, panic_source) = if launch.is_thorough { source::locating_panics(run) } else { (run(), None) };
    let (place, line) = (Some(with(|machine| (machine.block_in_grid(), machine.thread_in_block()))), source::line());
    drop(coroutines);
    MACHINE.set(None);
    outcome.map_err(|payload| {
        let Violation { kind, cause } = violation(payload);
        let source = if kind == FaultKind::Panic { panic_source } else { line.map(ToString::to_string) };
        Fault { kind, kernel: launch.name.to_owned(), place, source, cause }
    })
}

/// A coroutine that runs `kernel` as the current thread.
///
/// # Safety
///
/// The current machine was made for a launch of `kernel` whose regions are valid, and outlives the coroutine.
unsafe fn start(kernel: unsafe fn(&[u8])) -> Coroutine<(), (), ()> {
    let stack = SPARE_STACKS.with_borrow_mut(Vec::pop).map_or_else(|| DefaultStack::new(STACK_BYTES), Ok);
    let stack = stack.unwrap_or_else(|error| fault!(Unsupported, "the host has no room for a stack: {error}"));
    Coroutine::with_stack(stack, move |yielder, ()| {
        let params = with(|machine| {
            machine.thread().yielder = yielder;
            ptr::from_ref(machine.global.params())
        });
        // SAFETY: the caller's contract. The argument stays in place, unchanged, as long as the machine does.
        unsafe { kernel(&*params) }
    })
}

/// Returns to the scheduler, which resumes this thread once it is ready.
pub(super) fn suspend() {
    let yielder = with(|machine| machine.thread().yielder);
    // SAFETY: instructions run on the current thread's coroutine, whose yielder lives as long as it does.
    unsafe { &*yielder }.suspend(());
}

/// What an unwinding thread carried: a fault, or a panic's message.
fn violation(payload: Box<dyn Any + Send>) -> Violation {
    payload.downcast().map_or_else(
        |payload| {
            let message = payload.downcast_ref::<String>().map(String::as_str);
            let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Violation { kind: FaultKind::Panic, cause: format!("panicked: {message}") }
        },
        |violation| *violation,
    )
}
