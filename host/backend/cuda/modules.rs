//! The kernels that the driver has compiled for one GPU.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{panic, ptr, thread};

use warpweft_kernels::table::{self, Entry};
use xxhash_rust::xxh3::xxh3_128;

use super::api::{CUfunction, FUNCTION_MAX_DYNAMIC_SHARED_BYTES};
use super::capture::Relaxed;
use super::context::Context;
use super::{images, optional};
use crate::backend::launch::Loaded;
use crate::device::arch::Target;
use crate::device::capabilities::Capabilities;
use crate::{Error, Result, Tier};

/// The driver's compiler runs on the stack of the thread that calls it, and sets no bound on what it needs.
const COMPILER_STACK_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug)]
struct Function(CUfunction);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

#[derive(Debug, Default)]
struct Slot {
    function: OnceLock<Function>,
    /// Held while it is compiled, so that other threads wait for the result.
    compiling: Mutex<()>,
}

#[derive(Debug)]
pub(super) struct Modules {
    slots: HashMap<&'static str, Slot>,
    /// Users' kernels, by a hash of their PTX.
    users: Mutex<HashMap<u128, Function>>,
    target: Target,
}

impl Modules {
    pub fn new(target: Target) -> Self {
        Self {
            slots: table::entries().map(|(_, entry)| (entry.name, Slot::default())).collect(),
            users: Mutex::default(),
            target,
        }
    }

    /// Whether a kernel is loaded with its PDL instructions, and so may be launched with PDL.
    pub fn uses_pdl(&self, entry: &Entry) -> bool {
        entry.pdl && self.target.capabilities.contains(Capabilities::PDL)
    }

    /// A kernel's handle, compiling it on first use.
    pub fn function(&self, entry: &Entry, context: &Context) -> Result<CUfunction> {
        let function = &self.slots[entry.name].function;
        if function.get().is_none() {
            self.load(&[entry], context)?;
        }
        Ok(function.get().expect("it has been loaded").0)
    }

    /// Compiles the kernels that are new, one at a time, as the driver does anyway.
    pub fn load(&self, entries: &[&Entry], context: &Context) -> Result<()> {
        if entries.iter().all(|entry| self.slots[entry.name].function.get().is_some()) {
            return Ok(());
        }
        on_compiler_thread(|| entries.iter().try_for_each(|entry| self.compile_ours(entry, context)))
    }

    /// The handle of a user's kernel, compiling its module of `ptx` if that is new.
    pub fn load_ptx(
        &self,
        Loaded { entry, max_shared_bytes, .. }: &Loaded,
        ptx: &str,
        context: &Context,
    ) -> Result<CUfunction> {
        let (mut users, hash) = (self.users.lock().unwrap_or_else(PoisonError::into_inner), xxh3_128(ptx.as_bytes()));
        if let Some(function) = users.get(&hash) {
            return Ok(function.0);
        }
        let source = || {
            let ptx =
                if self.target.has(Tier::Sm80) { optional::restore(ptx, self.uses_pdl(entry)) } else { ptx.into() };
            CString::new(ptx).expect("it holds no NUL")
        };
        let function = on_compiler_thread(|| compile(entry.name, None, source, *max_shared_bytes, context))?;
        users.insert(hash, function);
        Ok(function.0)
    }

    fn compile_ours(&self, entry: &Entry, context: &Context) -> Result<()> {
        let slot = &self.slots[entry.name];
        let _compiling = slot.compiling.lock().unwrap_or_else(PoisonError::into_inner);
        if slot.function.get().is_none() {
            let cubin = images::cubin(entry.name, self.target.arch);
            let source = || images::source(entry.name, self.uses_pdl(entry)).expect("every row of the table has PTX");
            let function = compile(entry.name, cubin, source, self.target.shared_bytes, context)?;
            slot.function.get_or_init(|| function);
        }
        Ok(())
    }
}

/// Runs `work` on a thread whose stack suffices for the driver's compiler.
fn on_compiler_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("warpweft-ptx".into()).stack_size(COMPILER_STACK_BYTES);
        match builder.spawn_scoped(scope, work) {
            Ok(thread) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
            Err(error) => Err(Error::Unsupported(format!("cannot start a thread to compile a kernel: {error}"))),
        }
    })
}

/// Loads a kernel from its `cubin` or else its PTX `source`, and lets it have so many bytes of dynamic shared memory.
fn compile(
    name: &str,
    cubin: Option<Vec<u8>>,
    source: impl FnOnce() -> CString,
    shared_bytes: u32,
    context: &Context,
) -> Result<Function> {
    // A capture in global mode restricts every thread, and so this one too.
    let (api, _entered, _relaxed) = (context.api, context.enter()?, Relaxed::begin());
    let name = CString::new(name).expect("a kernel's name holds no NUL");
    let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: a cubin states its size, both strings end in NUL, and the driver writes one handle each time.
    unsafe {
        // A driver that is older than the toolkit refuses its machine code.
        if cubin.is_none_or(|cubin| api.cuModuleLoadData(&raw mut module, cubin.as_ptr().cast()).is_err()) {
            api.cuModuleLoadData(&raw mut module, source().as_ptr().cast())?;
        }
        api.cuModuleGetFunction(&raw mut function, module, name.as_ptr())?;
        api.cuFuncSetAttribute(function, FUNCTION_MAX_DYNAMIC_SHARED_BYTES, shared_bytes as i32)?;
    }
    Ok(Function(function))
}
