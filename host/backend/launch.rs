//! What a plan hands to a back end: launches, the memory that they may touch, and tensor maps.

use bytemuck::Pod;
use warpweft_kernels::instr::tma::TensorMap;
use warpweft_kernels::table::Entry;

use crate::backend::{Backend, Entered};
use crate::{RawStream, Result};

/// The shape of a launch. Threads per block are the kernel's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    /// Blocks in a cluster.
    pub cluster: u32,
    pub shared_bytes: u32,
    /// Whether it may start before the launch before it has ended, if the kernel and the device have PDL.
    pub allows_pdl: bool,
}

impl Grid {
    /// The most blocks in a grid.
    pub const MAX_BLOCKS: u32 = i32::MAX as u32;

    /// `blocks` independent blocks without shared memory.
    pub fn of(blocks: u32) -> Self {
        Self { blocks, cluster: 1, shared_bytes: 0, allows_pdl: true }
    }

    /// The same grid, of about one wave of blocks that share multiprocessors, for a launch expected to take so long.
    ///
    /// Blocks that start beside the last kernel's are placed unevenly, which can add half to a single wave's time. So
    /// only a brief launch gains by PDL.
    pub fn in_one_wave(self, estimated_us: f64) -> Self {
        const BRIEF_US: f64 = 10.0;
        Self { allows_pdl: estimated_us < BRIEF_US, ..self }
    }

    /// As many of `blocks` as a grid holds, for a kernel that loops over the rest or has checked that they fit.
    pub fn capped(blocks: u64) -> Self {
        Self::of(blocks.min(Self::MAX_BLOCKS.into()) as u32)
    }
}

/// Device memory that launches may touch. The emulator holds them to it.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "emulator"), allow(dead_code))]
pub(crate) struct Region {
    pub name: &'static str,
    pub address: u64,
    pub bytes: u64,
    pub writable: bool,
}

/// A user's kernel that a back end has loaded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loaded {
    pub entry: Entry,
    /// The most dynamic shared memory that its static arrays leave.
    pub max_shared_bytes: u32,
    /// What [`Backend::load_ptx`] returned.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub function: usize,
}

/// One kernel launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch<'a> {
    pub entry: &'a Entry,
    /// None for one of our own kernels.
    pub loaded: Option<&'a Loaded>,
    /// The parameters, [packed](warpweft_kernels::instr::entry::packed_offset), and where each starts.
    pub params: &'a [u8],
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub offsets: &'a [usize],
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    /// These three are as in [`Grid`].
    pub cluster: u32,
    pub shared_bytes: u32,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub allows_pdl: bool,
    #[cfg_attr(not(feature = "emulator"), allow(dead_code))]
    pub regions: &'a [Region],
}

/// A tensor as TMA sees it. Axes go from the innermost out, and the innermost is packed.
#[derive(Clone, Debug)]
pub(crate) struct MapLayout {
    pub element_bytes: u32,
    pub sizes: Vec<u64>,
    /// The stride along each axis but the innermost.
    pub byte_strides: Vec<u64>,
    /// The span of the swizzle in shared memory: 32, 64, 128, or 0 for none.
    pub swizzle_bytes: u32,
    /// Whether it holds f32 that loads round to the nearest TF32, which the tensor cores would truncate.
    pub rounds_to_tf32: bool,
    pub copy: MapCopy,
}

/// What one copy through a tensor map moves.
#[derive(Clone, Debug)]
pub(crate) enum MapCopy {
    /// A box of these sizes.
    Tiled(Vec<u32>),
    /// Consecutive pixels. Along each spatial axis they go from `lower` to the axis's size plus `upper`, by `strides`.
    Im2col { lower: Vec<i32>, upper: Vec<i32>, strides: Vec<u32>, channels: u32, pixels: u32 },
}

/// Where one run's launches go. It enters the device once for all of them.
pub(crate) struct Queue<'a> {
    backend: &'a dyn Backend,
    stream: RawStream,
    regions: &'a [Region],
    /// One of our kernels, and the user's that is launched in its place.
    replacement: Option<(&'static Entry, &'a Loaded)>,
    _entered: Entered,
}

impl<'a> Queue<'a> {
    pub fn new(backend: &'a dyn Backend, stream: RawStream, regions: &'a [Region]) -> Result<Self> {
        Ok(Self { backend, stream, regions, replacement: None, _entered: backend.enter()? })
    }

    /// The same queue, which launches `theirs` in place of `ours`.
    pub fn replacing(self, ours: &'static Entry, theirs: &'a Loaded) -> Self {
        Self { replacement: Some((ours, theirs)), ..self }
    }

    /// Enqueues a kernel.
    ///
    /// # Safety
    ///
    /// `params` and `grid` meet the kernel's contract, and the regions stay valid until it has run.
    pub unsafe fn launch<P: Pod>(&self, entry: &'static Entry, grid: Grid, params: &P) -> Result<()> {
        #[cfg(test)]
        crate::testing::tour::note(entry);
        // SAFETY: the caller's contract.
        unsafe {
            match self.replacement {
                Some((ours, theirs)) if ours.name == entry.name => self.launch_loaded(theirs, grid, params),
                _ => self.launch_bytes(entry, None, grid, bytemuck::bytes_of(params)),
            }
        }
    }

    /// Enqueues one of our kernels that a user's crate has compiled.
    ///
    /// # Safety
    ///
    /// As [`Self::launch`].
    pub unsafe fn launch_loaded<P: Pod>(&self, kernel: &Loaded, grid: Grid, params: &P) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.launch_bytes(&kernel.entry, Some(kernel), grid, bytemuck::bytes_of(params)) }
    }

    /// # Safety
    ///
    /// As [`Self::launch`].
    unsafe fn launch_bytes(&self, entry: &Entry, loaded: Option<&Loaded>, grid: Grid, params: &[u8]) -> Result<()> {
        assert_eq!(params.len(), entry.params_bytes, "{} takes another argument", entry.name);
        let (Grid { blocks, cluster, shared_bytes, allows_pdl }, regions) = (grid, self.regions);
        let (blocks, threads, offsets) = ([blocks, 1, 1], [entry.threads, 1, 1], &[0]);
        let launch =
            Launch { entry, loaded, params, offsets, blocks, threads, cluster, shared_bytes, allows_pdl, regions };
        // SAFETY: the caller's contract, and the device is entered.
        unsafe { self.backend.launch(&launch, self.stream) }
    }

    /// Encodes a map of the tensor at `address`.
    pub fn tensor_map(&self, layout: &MapLayout, address: u64) -> Result<TensorMap> {
        self.backend.tensor_map(layout, address)
    }
}
