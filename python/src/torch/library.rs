//! Registering kernels with the dispatcher, and the boundary at which it calls them.

use std::ffi::{CStr, CString};
use std::panic::{self, AssertUnwindSafe};

use super::stable::{Handle, VERSION, functions, output};
use super::stack::{Argument, Results};
use crate::error::{Error, Result};

/// What PyTorch's messages give as the origin of a registration or an error.
const ORIGIN: &CStr = c"warpweft";

/// The arguments of an operator, and its kernel.
///
/// # Safety
///
/// The types of the arguments and of the results are those of the operator's schema.
pub unsafe trait Operator: Argument {
    /// The operator's name within its namespace.
    const NAME: &CStr;
    type Results: Results;

    fn run(&self) -> Result<Self::Results>;

    /// Answers a call that [`Self::run`] has declined. Only here may C++ exceptions pass.
    fn fall_back(&self, reason: String) -> Result<Self::Results> {
        Err(Error::Declined(reason))
    }
}

/// An operator in warpweft's own namespace.
///
/// # Safety
///
/// [`Operator`]'s contract holds for [`Self::SCHEMA`], which starts with [`Operator::NAME`].
pub unsafe trait CustomOperator: Operator {
    const SCHEMA: &CStr;
}

/// Registrations, which last until it is dropped.
pub struct Library(Handle);

// SAFETY: the dispatcher takes a lock to register and to deregister, on whichever thread.
unsafe impl Send for Library {}

impl Library {
    /// Claims a `namespace` for new operators.
    fn of_definitions(namespace: &CStr) -> Result<Self> {
        // SAFETY: the strings are copied or static, and the function writes a new handle.
        let handle = unsafe { output(|to| (functions().new_definitions)(namespace.as_ptr(), ORIGIN.as_ptr(), 0, to)) };
        handle.map(Self).ok_or_else(|| refused(namespace))
    }

    /// For kernels of operators in a `namespace`, under a dispatch `key`.
    pub fn of_kernels(namespace: &CStr, key: &CStr) -> Result<Self> {
        let new = functions().new_kernels;
        // SAFETY: the strings are copied or static, and the function writes a new handle.
        let handle = unsafe { output(|to| new(namespace.as_ptr(), key.as_ptr(), ORIGIN.as_ptr(), 0, to)) };
        handle.map(Self).ok_or_else(|| refused(namespace))
    }

    fn define<O: CustomOperator>(self) -> Result<Self> {
        // SAFETY: the handle is live, and the string is static.
        let status = unsafe { (functions().define)(self.0, O::SCHEMA.as_ptr()) };
        status.is_ok().then_some(self).ok_or_else(|| refused(O::NAME))
    }

    pub fn implement<O: Operator>(self) -> Result<Self> {
        // SAFETY: the handle is live, the string is static, and the kernel agrees with the operator's schema.
        let status = unsafe { (functions().implement)(self.0, O::NAME.as_ptr(), kernel::<O>, VERSION) };
        status.is_ok().then_some(self).ok_or_else(|| refused(O::NAME))
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and owned.
        let _ = unsafe { (functions().delete_library)(self.0) };
    }
}

/// New operators, whose kernels take CPU and CUDA tensors alike.
pub struct Namespace {
    definitions: Library,
    kernels: [Library; 2],
}

impl Namespace {
    pub fn new(name: &CStr) -> Result<Self> {
        let definitions = Library::of_definitions(name)?;
        Ok(Self { definitions, kernels: [Library::of_kernels(name, c"CPU")?, Library::of_kernels(name, c"CUDA")?] })
    }

    pub fn add<O: CustomOperator>(self) -> Result<Self> {
        let (definitions, [cpu, cuda]) = (self.definitions.define::<O>()?, self.kernels);
        Ok(Self { definitions, kernels: [cpu.implement::<O>()?, cuda.implement::<O>()?] })
    }
}

fn refused(name: &CStr) -> Error {
    Error::Failed(format!("PyTorch refused to register {name:?}, and has logged why"))
}

/// The boxed kernel of an operator. Errors and panics leave it as C++ exceptions, which become `RuntimeError`.
///
/// # Safety
///
/// `stack` holds the operator's `arguments`, which the kernel takes, and has room for its `results`.
unsafe extern "C-unwind" fn kernel<O: Operator>(stack: *mut u64, arguments: u64, results: u64) {
    if [arguments, results] != [O::WORDS as u64, O::Results::WORDS as u64] {
        throw(&Error::Failed(format!("this release of PyTorch has changed the schema of {:?}", O::NAME)));
    }
    // SAFETY: the caller's contract.
    let stack = unsafe { std::slice::from_raw_parts_mut(stack, O::WORDS.max(O::Results::WORDS)) };
    // SAFETY: the words have the schema's types, which are `O`'s.
    let call = unsafe { O::take(stack) };

    // `catch_unwind` would abort on a C++ exception, so falling back and throwing happen outside it.
    let outcome = match panic::catch_unwind(AssertUnwindSafe(|| call.run())) {
        Ok(Err(Error::Declined(reason))) => call.fall_back(reason),
        Ok(outcome) => outcome,
        Err(_) => Err(Error::Failed("a bug made it panic, with the message that is on stderr".into())),
    };
    match outcome {
        Ok(results) => results.put(stack),
        Err(error) => throw(&error),
    }
}

fn throw(error: &Error) -> ! {
    let message = CString::new(format!("warpweft: {error}")).unwrap_or_default();
    // SAFETY: the message is copied and the other strings are static. Every frame up to the dispatcher may unwind.
    unsafe { (functions().check)(false, ORIGIN.as_ptr(), ORIGIN.as_ptr(), 0, message.as_ptr()) };
    unreachable!("a failed check throws")
}
