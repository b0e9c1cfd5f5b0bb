//! Users' own kernels: loading them from PTX, and launching them on our streams and buffers.

mod arguments;
mod config;
mod ptx;
mod tensor_map;

use std::marker::PhantomData;

use warpweft_std::Kernel;

use self::arguments::Packed;
pub use self::arguments::{Argument, Arguments};
pub use self::config::LaunchConfig;
use self::ptx::Program;
pub use self::tensor_map::TensorMap;
use crate::backend::launch::{Launch, Loaded};
use crate::prelude::*;

/// The PTX of a crate of kernels, as `warpweft-builder` wrote it, for one device. Clones are cheap.
///
/// A kernel is loaded when it is first asked for, and stays loaded. So one that this device cannot run does no harm.
#[derive(Clone, Debug)]
pub struct Module {
    device: Device,
    program: Arc<Program>,
}

impl Module {
    /// Reads the file's list of kernels. It does not touch the device.
    ///
    /// # Errors
    ///
    /// If `warpweft-builder` did not write the text.
    pub fn from_ptx(device: &Device, ptx: &str) -> Result<Self> {
        Ok(Self { device: device.clone(), program: Arc::new(Program::parse(ptx)?) })
    }

    /// Loads a `#[kernel]` function, given as `kernels::add`. The first time, a GPU's driver compiles it.
    ///
    /// # Errors
    ///
    /// If the PTX lacks that kernel or has it with other parameters, the device cannot run it, or the driver fails.
    pub fn get_function<P>(&self, kernel: impl FnOnce() -> Kernel<P>) -> Result<Function<P>> {
        let Kernel { entry, parameter_names, .. } = kernel();
        Ok(Function {
            device: self.device.clone(),
            kernel: self.load(&entry)?,
            parameter_names,
            parameters: PhantomData,
        })
    }

    /// The device that its kernels run on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether it has a kernel, in a form that the device can run.
    pub(crate) fn can_load(&self, entry: &Entry) -> bool {
        self.program.find(entry.name).is_ok_and(|found| self.device.target.has(found.tier))
    }

    pub(crate) fn load(&self, entry: &Entry) -> Result<Loaded> {
        let (name, found) = (entry.name, self.program.find(entry.name)?);
        require!(
            found.signature == entry.signature,
            "the PTX of {name} was compiled with other parameters, or for another version of warpweft: compile it \
             again, deleting any committed PTX first"
        );
        let refusal = |reason| Error::Unsupported(format!("cannot run {name} on {}, as {reason}", self.device));
        self.device.target.admit(found.tier).map_err(refusal)?;
        let room = self.device.target.shared_bytes.saturating_sub(found.static_shared_bytes.next_multiple_of(1024));
        let kernel = Loaded { entry: Entry { tier: found.tier, ..*entry }, max_shared_bytes: room, function: 0 };
        Ok(Loaded { function: self.device.backend().load_ptx(&kernel, &self.program.module_of(found))?, ..kernel })
    }
}

/// A loaded kernel, whose parameters have the types in the tuple `P`. It may run on several streams at once.
#[derive(derive_more::Debug)]
#[debug("{} on {device}", kernel.entry.name)]
pub struct Function<P> {
    device: Device,
    kernel: Loaded,
    parameter_names: &'static [&'static str],
    parameters: PhantomData<fn(P)>,
}

impl<P> Clone for Function<P> {
    fn clone(&self) -> Self {
        Self { device: self.device.clone(), ..*self }
    }
}

impl<P> Function<P> {
    /// Enqueues the kernel, with a tuple of [`Argument`]s. Like a plan's run, it waits for nothing, and is ordered with the
    /// other uses of its buffers on any stream.
    ///
    /// # Errors
    ///
    /// If the device or the kernel's launch bounds do not allow the configuration, or an argument is another device's. On the
    /// emulator, [`Error::KernelFault`] if the kernel panics or breaks a rule.
    ///
    /// # Safety
    ///
    /// With these arguments and this configuration, no two threads race, all threads of each collective reach it, and the
    /// kernel's own `unsafe` code is sound. The module's PTX was compiled from the kernel's source.
    pub unsafe fn launch(&self, stream: &Stream, config: LaunchConfig, arguments: impl Arguments<P>) -> Result<()> {
        stream.device().require_same(&self.device, "kernel")?;
        config.check(&self.kernel, &self.device)?;
        let (backend, mut packed) = (self.device.backend(), Packed::new(stream, self.parameter_names));
        let _entered = backend.enter()?;
        arguments.pack(&mut packed)?;
        let launch = Launch {
            entry: &self.kernel.entry,
            loaded: Some(&self.kernel),
            params: &packed.bytes,
            offsets: &packed.offsets,
            blocks: config.blocks,
            threads: config.threads,
            cluster: 1,
            shared_bytes: config.shared_bytes,
            allows_pdl: false,
            regions: &packed.regions,
        };
        // SAFETY: the caller's contract. The device is entered, and each buffer knows of this stream.
        unsafe { backend.launch(&launch, stream.as_raw()) }
    }
}

/// [`Function::launch`] in cust's syntax: `launch!(add<<<blocks, threads, shared_bytes, stream>>>(&a, &b, &mut sum))`.
#[macro_export]
macro_rules! launch {
    ($function:ident <<<$grid:expr, $block:expr, $shared_bytes:expr, $stream:ident>>>($($argument:expr),* $(,)?)) => {
        $function.launch(
            &$stream,
            $crate::LaunchConfig::new($grid, $block).shared_bytes($shared_bytes),
            ($($argument,)*),
        )
    };
}
