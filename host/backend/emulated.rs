//! The emulated back end. Device addresses are host addresses, and every call has finished when it returns.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::{Duration, Instant};

use warpweft_emulator as emulator;
use warpweft_kernels::instr::tma::TensorMap;
use warpweft_kernels::kernel::target_number;
use warpweft_kernels::table::Entry;

use super::{Backend, Entered, Identity};
use crate::backend::launch::{Launch, Loaded, MapCopy, MapLayout, Region};
use crate::device::arch::Target;
use crate::device::capabilities::Capabilities;
use crate::device::memory::{self, Ledger};
use crate::{Card, Error, RawStream, Result};

#[derive(Debug)]
pub(crate) struct Emulated {
    identity: Identity,
    gpu: emulator::Gpu,
    ledger: Arc<Ledger>,
}

impl Emulated {
    pub fn new(card: Card) -> Self {
        let target @ Target { arch, .. } = card.target();
        Self {
            identity: Identity {
                name: format!("emulated {card}"),
                ordinal: None,
                memory_bytes: None,
                target,
                driver_version: None,
                limitations: Vec::new(),
            },
            ledger: Arc::default(),
            gpu: emulator::Gpu { capability: arch.number(), shared_bytes_per_block: target.shared_bytes, seed: 0 },
        }
    }
}

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes, memory::ALIGNMENT).ok()
}

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Backend for Emulated {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn kernel_fingerprint(&self) -> u64 {
        0
    }

    fn was_reset(&self) -> bool {
        false
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream::DEFAULT)
    }

    #[cfg(feature = "cust")]
    unsafe fn has_stream(&self, _: RawStream) -> Result<bool> {
        Ok(false)
    }

    unsafe fn destroy_stream(&self, _: RawStream) {}

    unsafe fn synchronize(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn capture_id(&self, _: RawStream) -> Result<Option<u64>> {
        Ok(None)
    }

    unsafe fn retain(&self, _: RawStream, _: Box<dyn Send>) -> Result<()> {
        unreachable!("the emulator captures nothing")
    }

    fn enter_beside_capture(&self) -> Result<Entered> {
        self.enter()
    }

    unsafe fn order(&self, _: RawStream, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn time(&self, _: RawStream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        work().map(|()| start.elapsed())
    }

    unsafe fn allocate(&self, bytes: usize, _: RawStream) -> Result<u64> {
        let memory = self.pin(bytes)?;
        // All ones is a NaN in every type, so a kernel that relies on fresh memory gives itself away.
        // SAFETY: the memory was just allocated.
        unsafe { memory.write_bytes(0xff, bytes) };
        Ok(memory.as_ptr().expose_provenance() as u64)
    }

    unsafe fn free(&self, address: u64, bytes: usize, _: RawStream) {
        // SAFETY: `allocate` had this address from `pin`, for this size.
        unsafe { self.unpin(NonNull::new_unchecked(pointer(address)), bytes) }
    }

    unsafe fn zero(&self, address: u64, bytes: usize, _: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { pointer(address).write_bytes(0, bytes) };
        Ok(())
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, _: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { pointer(to).copy_from_nonoverlapping(pointer(from), bytes) };
        Ok(())
    }

    unsafe fn start_upload(&self, to: u64, from: *const u8, bytes: usize, stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { self.copy(to, from.expose_provenance() as u64, bytes, stream) }
    }

    unsafe fn start_download(&self, to: *mut u8, from: u64, bytes: usize, stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { self.copy(to.expose_provenance() as u64, from, bytes, stream) }
    }

    fn pin(&self, bytes: usize) -> Result<NonNull<u8>> {
        // SAFETY: `bytes` is not zero.
        let memory = layout(bytes).and_then(|layout| NonNull::new(unsafe { alloc::alloc(layout) }));
        memory.ok_or_else(|| Error::host_out_of_memory(bytes))
    }

    unsafe fn unpin(&self, memory: NonNull<u8>, bytes: usize) {
        // SAFETY: `pin` returned it for this size.
        unsafe { alloc::dealloc(memory.as_ptr(), layout(bytes).expect("it was allocated")) }
    }

    fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    fn pooled_bytes(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    fn free_bytes(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    fn trim_pool(&self) -> Result<()> {
        Ok(())
    }

    fn load(&self, _: &[&'static Entry]) -> Result<()> {
        Ok(())
    }

    fn load_ptx(&self, _: &Loaded, _: &str) -> Result<usize> {
        Ok(0)
    }

    fn enter(&self) -> Result<Entered> {
        Ok(Entered::default())
    }

    fn tensor_map(&self, layout: &MapLayout, address: u64) -> Result<TensorMap> {
        let &MapLayout { element_bytes, ref sizes, ref byte_strides, swizzle_bytes, rounds_to_tf32, ref copy } = layout;
        let tensor =
            emulator::tensor_map::Tensor { address, element_bytes, sizes, byte_strides, swizzle_bytes, rounds_to_tf32 };
        let words = match copy {
            MapCopy::Tiled(box_sizes) => emulator::tensor_map::tiled(&tensor, box_sizes),
            MapCopy::Im2col { lower, upper, strides, channels, pixels } => {
                emulator::tensor_map::im2col(&tensor, lower, upper, strides, *channels, *pixels)
            }
        };
        words.map(TensorMap).map_err(|rule| Error::KernelFault(format!("cannot encode a tensor map: {rule}")))
    }

    unsafe fn launch(&self, launch: &Launch<'_>, _: RawStream) -> Result<()> {
        let &Launch { entry, loaded, params, blocks, threads, cluster, shared_bytes, regions, .. } = launch;
        let regions: Vec<_> = (regions.iter())
            .map(|&Region { name, address, bytes, writable }| emulator::Region { name, address, bytes, writable })
            .collect();
        let launch = emulator::Launch {
            name: entry.name,
            kernel: entry.emulate,
            target: target_number(entry.tier),
            params,
            blocks,
            threads,
            cluster,
            shared_bytes,
            pdl: entry.pdl && self.identity.target.capabilities.contains(Capabilities::PDL),
            regions: &regions,
            // Those that use PDL are ours, with a user's epilogue.
            is_thorough: loaded.is_some() && !entry.pdl,
        };
        // SAFETY: the trait's contract.
        unsafe { self.gpu.launch(&launch) }.map_err(|fault| Error::KernelFault(fault.to_string()))
    }
}
