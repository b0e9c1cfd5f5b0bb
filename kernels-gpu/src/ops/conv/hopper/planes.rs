//! Channels-first operands that TMA cannot copy, which the producer's threads gather with `cp.async`.
//!
//! TMA needs every line to start at a multiple of 16 bytes, and cannot run a box on from one image into the next.
//! Threads can do both. Each lane has one position, or a few in a row, and copies that pixel of many channels.

use crate::gemm::mainloop::wgmma::{ROW_BYTES, swizzled};
use crate::prelude::*;

/// The channels of a *slab*, which is what a warp gathers at once. Each is a row of shared memory.
pub const SLAB_CHANNELS: u32 = 32;
/// The size of a slab.
pub const SLAB_BYTES: u32 = SLAB_CHANNELS * ROW_BYTES;

/// A gathered operand. Strides are in bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Planes {
    /// Its first element.
    pub data: Global<u8>,
    /// From one image to the next.
    pub image_stride: u64,
    /// From one group to the next.
    pub group_stride: u64,
    /// Along the width, height and depth.
    pub pixel_strides: [i32; 3],
    /// From one channel to the next.
    pub channel_stride: i32,
    /// The width, height, depth and images.
    pub sizes: [u32; 4],
    /// The channels of a group.
    pub channels: u32,
    /// What one copy moves: 4, 8 or 16 bytes, or 0 if the operand is not gathered. Each is aligned. If it has several
    /// elements, they are the pixels of as many consecutive positions of one line.
    pub copy_bytes: u32,
}

impl Planes {
    /// The position of this lane's copies, among the `row_elements` of a row.
    pub(super) fn lane_position(&self, row_elements: u32) -> u32 {
        warp::lane_id() * self.copy_bytes % ROW_BYTES / (ROW_BYTES / row_elements)
    }

    /// Starts copying a slab, from this `channel` of a `group` on. The lane's `pixel` is along the width, height, depth
    /// and images. What lies outside the operand arrives as zeros.
    ///
    /// # Safety
    ///
    /// Collective over the warp. `to` is a multiple of 1024 and has room for a slab, which nothing accesses until the
    /// copies have landed.
    pub(super) unsafe fn gather(&self, to: Shared, pixel: [i32; 4], group: u32, channel: u32) {
        let (from, is_inside) = self.locate(pixel, group);
        match self.copy_bytes {
            4 => self.copy_channels::<u32>(to, from.cast(), channel, is_inside),
            8 => self.copy_channels::<[u32; 2]>(to, from.cast(), channel, is_inside),
            _ => self.copy_channels::<[u32; 4]>(to, from.cast(), channel, is_inside),
        }
    }

    /// One `channel` of a pixel that has been [located](Self::locate), or zero outside the operand.
    ///
    /// # Safety
    ///
    /// The operand holds f32 and has that pixel's group, and the kernel may access global memory.
    pub(super) unsafe fn load(&self, (first, is_inside): (Global<u8>, bool), channel: u32) -> f32 {
        first.strided(channel as i32, self.channel_stride).cast().load_if(is_inside & (channel < self.channels))
    }

    /// The address of a `pixel` in a `group`'s first channel, and whether the operand has it.
    pub(super) fn locate(&self, pixel: [i32; 4], group: u32) -> (Global<u8>, bool) {
        let image = u64::from(pixel[3] as u32).wrapping_mul(self.image_stride);
        let mut from = self.data.offset(image).offset(u64::from(group).wrapping_mul(self.group_stride));
        let mut is_inside = (pixel[3] as u32) < self.sizes[3];
        for i in 0..3 {
            is_inside &= (pixel[i] as u32) < self.sizes[i];
            from = from.strided(pixel[i], self.pixel_strides[i]);
        }
        (from, is_inside)
    }

    /// # Safety
    ///
    /// As [`Self::gather`]. A `V` is one copy, and `pixel` is the lane's in the group's first channel if it `is_inside`.
    unsafe fn copy_channels<V: Pod>(&self, to: Shared, pixel: Global<V>, channel: u32, is_inside: bool) {
        /// The rows after which the swizzle repeats.
        const PERIOD: u32 = 8;
        let (size, warp_rows) = (size_of::<V>() as u32, size_of::<V>() as u32 * LANES / ROW_BYTES);
        let (own, channel) = (warp::lane_id() * size, channel + warp::lane_id() * size / ROW_BYTES);
        let (mut to, mut from) = (to + swizzled(own), pixel.strided(channel as i32, self.channel_stride));
        let mut left = if is_inside { self.channels as i32 - channel as i32 } else { 0 };
        for _ in 0..opaque(SLAB_CHANNELS / PERIOD) {
            for i in 0..PERIOD / warp_rows {
                let row = i * warp_rows;
                let bytes = if (row as i32) < left { size } else { 0 };
                let from = from.strided(row as i32, self.channel_stride);
                cp_async::copy(Shared(to.0 ^ (16 * row)) + row * ROW_BYTES, from, bytes);
            }
            (to, from) = (to + PERIOD * ROW_BYTES, from.strided(PERIOD as i32, self.channel_stride));
            left -= PERIOD as i32;
        }
    }
}
