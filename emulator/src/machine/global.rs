//! Global memory: the launch's regions, and its argument.

use std::ptr;

use bytemuck::{Pod, Zeroable};

use crate::{
    Launch, Region,
    fault::{fault, require},
    tensor_map::Map,
};

/// What an instruction does to memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

pub(crate) struct GlobalMemory {
    /// Whether the launch may start before the kernel before it has ended.
    pub pdl: bool,
    /// Whether that kernel may still be running.
    pub predecessor_runs: bool,
    regions: Vec<Region>,
    params: Vec<Line>,
    params_bytes: usize,
}

impl GlobalMemory {
    pub fn new(launch: &Launch<'_>) -> Self {
        let params_bytes = launch.params.len();
        let mut params = vec![Line::zeroed(); params_bytes.div_ceil(size_of::<Line>())];
        bytemuck::cast_slice_mut(&mut params)[..params_bytes].copy_from_slice(launch.params);
        Self { pdl: launch.pdl, predecessor_runs: launch.pdl, regions: launch.regions.to_vec(), params, params_bytes }
    }

    pub fn params(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.params)[..self.params_bytes]
    }

    /// The tensor map at `address`, which must lie in the argument.
    pub fn tensor_map(&self, address: u64) -> Map {
        let start = address.wrapping_sub(self.params.as_ptr().addr() as u64) as usize;
        let bytes = self.params().get(start..).and_then(|rest| rest.get(..size_of::<Map>()));
        let bytes = bytes.unwrap_or_else(|| fault!(OutOfBounds, "uses a tensor map outside the kernel's argument"));
        require!(start.is_multiple_of(64), Misaligned, "the tensor map at byte {start} is not aligned to 64 bytes");
        let map: Map = bytemuck::pod_read_unaligned(bytes);
        let encoded = matches!(map.mode, Map::TILED | Map::IM2COL);
        require!(encoded, InvalidOperand, "byte {start} of the argument holds no tensor map");
        map
    }

    /// Checks an access, and returns a pointer that is valid for it. `alignment` is a power of two.
    #[inline]
    pub fn pointer(&self, address: u64, bytes: u64, alignment: u64, access: Access) -> *mut u8 {
        require!(!self.predecessor_runs, MissingWait, "touches global memory while the kernel before may still run");
        self.check_bounds(address, bytes, access);
        if address & (alignment - 1) != 0 {
            let place = self.describe(address);
            fault!(Misaligned, "accesses {bytes} bytes at {place}, which is not aligned to {alignment}");
        }
        ptr::with_exposed_provenance_mut(address as usize)
    }

    #[inline]
    pub fn check_bounds(&self, address: u64, bytes: u64, access: Access) {
        let allows = |region: &Region| {
            let start = address.wrapping_sub(region.address);
            start < region.bytes && bytes <= region.bytes - start && (region.writable || access == Access::Read)
        };
        if !self.regions.iter().any(allows) {
            let verb = if access == Access::Read { "reads" } else { "writes" };
            fault!(OutOfBounds, "{verb} {bytes} bytes out of bounds, at {}", self.describe(address));
        }
    }

    /// Places an address by the nearest region.
    #[cold]
    pub(super) fn describe(&self, address: u64) -> String {
        let distance = |region: &&Region| {
            let last = region.address + region.bytes.saturating_sub(1);
            address.abs_diff(address.clamp(region.address, last))
        };
        match self.regions.iter().min_by_key(distance) {
            Some(&Region { name, address: start, bytes, writable }) => {
                let kind = if writable { "writable" } else { "read-only" };
                format!("byte {} of `{name}` ({bytes} {kind} bytes)", address.wrapping_sub(start) as i64)
            }
            None => format!("address {address:#x}"),
        }
    }
}
