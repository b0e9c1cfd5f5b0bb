//! The shape of a launch of a user's kernel, and its limits.

use warpweft_std::thread::Dim3;

use crate::backend::launch::Loaded;
use crate::prelude::*;

/// The most blocks of a grid, and threads of a block, along each axis. They are the same on every GPU from Volta on.
const MAX_BLOCKS: [u32; 3] = [Grid::MAX_BLOCKS, 65_535, 65_535];
const MAX_THREADS: [u32; 3] = [1024, 1024, 64];

/// The grid, the blocks and the dynamic shared memory of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct LaunchConfig {
    pub(super) blocks: [u32; 3],
    pub(super) threads: [u32; 3],
    pub(super) shared_bytes: u32,
}

impl LaunchConfig {
    /// A grid of so many `blocks`, of so many `threads` each. Either is a `u32`, or a pair or a triple of them.
    pub fn new(blocks: impl Into<Dim3>, threads: impl Into<Dim3>) -> Self {
        let [blocks, threads] = [blocks.into(), threads.into()].map(|Dim3 { x, y, z }| [x, y, z]);
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// Gives each block so much dynamic shared memory, besides the kernel's static arrays.
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Refuses what the driver would, which says only that some value is invalid.
    pub(super) fn check(&self, Loaded { entry, max_shared_bytes, .. }: &Loaded, device: &Device) -> Result<()> {
        let Entry { name, threads: bound, .. } = *entry;
        let (threads, shared_bytes): (u128, _) = (self.threads.map(u128::from).iter().product(), self.shared_bytes);
        require!(
            (1..=bound.into()).contains(&threads),
            "the block of {name} has {threads} threads, but its launch bounds allow 1 to {bound}"
        );
        let shapes = [("grid", "blocks", self.blocks, MAX_BLOCKS), ("block", "threads", self.threads, MAX_THREADS)];
        for (whole, parts, sizes, limits) in shapes {
            for ((size, most), axis) in sizes.into_iter().zip(limits).zip(['x', 'y', 'z']) {
                require!(
                    (1..=most).contains(&size),
                    "the {whole} of {name} has {size} {parts} along {axis}, but must have 1 to {most}"
                );
            }
        }
        require!(
            shared_bytes <= *max_shared_bytes,
            "{name} is given {shared_bytes} bytes of dynamic shared memory, but {device} has {max_shared_bytes} for a block, \
             besides its static arrays"
        );
        Ok(())
    }
}
