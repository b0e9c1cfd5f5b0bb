//! What the emulator reports when a kernel breaks a rule.

use std::{error::Error, fmt};

/// The kind of rule that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// The launch's shape is one that no GPU accepts.
    InvalidLaunch,
    /// The emulated architecture lacks an instruction, clusters, or that much shared memory.
    Unsupported,
    /// An access outside the launch's regions or the block's shared memory, or a store to a read-only region.
    OutOfBounds,
    /// An address that is not a multiple of what the instruction needs.
    Misaligned,
    /// A read of shared memory that nothing has written.
    Unwritten,
    /// A use of something that asynchronous work, or the kernel before, may still be using.
    MissingWait,
    /// A use that no fence has been run for.
    MissingFence,
    /// Two threads of a block access the same byte, one of them to write it, with no barrier in between.
    Race,
    /// Threads wait, and nothing can wake them.
    Deadlock,
    /// Threads that must run an instruction together do not.
    Divergence,
    /// An operand that the instruction does not allow.
    InvalidOperand,
    /// The kernel panicked.
    Panic,
}

/// A broken rule, with the place where it was broken.
#[derive(Clone, Debug)]
pub struct Fault {
    /// The kind of rule.
    pub kind: FaultKind,
    /// The kernel's name.
    pub kernel: String,
    /// The block's index in the grid and the thread's in the block, unless the launch itself was refused. Both count
    /// along x, then y, then z.
    pub place: Option<(u32, u32)>,
    /// The file, line and column that the thread had reached, if it had run an instruction.
    pub source: Option<String>,
    /// What happened, in words.
    pub cause: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(source) = &self.source {
            write!(f, "{source}: ")?;
        }
        write!(f, "kernel {}", self.kernel)?;
        if let Some((block, thread)) = self.place {
            write!(f, ", block {block}, thread {thread}")?;
        }
        write!(f, ": {}", self.cause)
    }
}

impl Error for Fault {}

/// A fault that does not know its place yet.
#[derive(Debug)]
pub(crate) struct Violation {
    pub kind: FaultKind,
    pub cause: String,
}

impl Violation {
    /// Ends the running thread, by unwinding to the scheduler. Unlike a panic, this prints nothing.
    #[cold]
    #[inline(never)]
    pub fn raise(kind: FaultKind, cause: fmt::Arguments<'_>) -> ! {
        std::panic::resume_unwind(Box::new(Self { kind, cause: cause.to_string() }))
    }
}

/// Ends the running thread with a [`FaultKind`] and a formatted cause.
macro_rules! fault {
    ($kind:ident, $($cause:tt)*) => {
        $crate::fault::Violation::raise($crate::FaultKind::$kind, format_args!($($cause)*))
    };
}
pub(crate) use fault;

/// Faults unless a condition holds.
macro_rules! require {
    ($condition:expr, $($fault:tt)*) => {
        if !$condition {
            $crate::fault::fault!($($fault)*)
        }
    };
}
pub(crate) use require;
