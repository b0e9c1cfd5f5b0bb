//! What can go wrong.

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument breaks a rule. Nothing was launched.
    #[error("{0}")]
    InvalidArgument(String),
    /// The request is legal, but this device or the forced algorithm cannot serve it.
    #[error("{0}")]
    Unsupported(String),
    /// The device does not exist, its driver is broken, this build cannot use it, or it has been reset.
    #[error("{0}")]
    NoDevice(String),
    /// An allocation failed. The device still works.
    #[error("out of memory: cannot allocate {bytes} bytes on {device}{}", free_clause(*.free_bytes))]
    #[non_exhaustive]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
        /// What a GPU had left, counting the memory that its pool keeps for reuse.
        free_bytes: Option<usize>,
        /// The device's name.
        device: String,
    },
    /// The NVIDIA driver refused a call.
    #[error("{call} failed: {message} (CUDA error {code})")]
    #[non_exhaustive]
    Driver {
        /// The driver's function.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
        /// The driver's description of that code.
        message: String,
    },
    /// The emulator caught a kernel misbehaving: a bug in this crate or in a user's kernel, or an unsafe call that broke
    /// its contract.
    #[error("{0}")]
    KernelFault(String),
}

impl Error {
    pub(crate) fn host_out_of_memory(bytes: usize) -> Self {
        Self::OutOfMemory { bytes, free_bytes: None, device: "the host".into() }
    }
}

fn free_clause(bytes: Option<usize>) -> String {
    bytes.map(|bytes| format!(", which has {bytes} free")).unwrap_or_default()
}

/// Returns [`Error::InvalidArgument`], with the formatted message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::InvalidArgument(format!($($message)+)));
        }
    };
}
pub(crate) use require;
