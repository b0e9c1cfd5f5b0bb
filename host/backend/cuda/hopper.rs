//! What only newer drivers have, and only Hopper kernels need: tensor maps and launch attributes.

use std::ffi::{c_int, c_void};
use std::ptr;

use warpweft_kernels::instr::tma::TensorMap;

use super::api::{CUfunction, CUstream};
use crate::Result;
use crate::backend::driver::function_table;
use crate::backend::launch::{Launch, MapCopy, MapLayout};

/// `CUtensorMap`.
#[repr(C, align(128))]
struct Encoded([u64; 16]);

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

impl LaunchAttribute {
    const CLUSTER_DIMENSIONS: u32 = 4;
    const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

    fn new(id: u32, words: &[u32]) -> Self {
        let mut value = [0; 16];
        value[..words.len()].copy_from_slice(words);
        Self { id, padding: 0, value }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: CUstream,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

function_table! {
    struct HopperApi {
        fn cuLaunchKernelEx(
            config: *const LaunchConfig,
            function: CUfunction,
            params: *mut *mut c_void,
            extra: *mut *mut c_void,
        );
        fn cuTensorMapEncodeTiled(
            map: *mut Encoded,
            data_type: u32,
            rank: u32,
            address: u64,
            sizes: *const u64,
            byte_strides: *const u64,
            box_sizes: *const u32,
            traversal_strides: *const u32,
            interleave: u32,
            swizzle: u32,
            l2_promotion: u32,
            fill: u32,
        );
        fn cuTensorMapEncodeIm2col(
            map: *mut Encoded,
            data_type: u32,
            rank: u32,
            address: u64,
            sizes: *const u64,
            byte_strides: *const u64,
            lower: *const c_int,
            upper: *const c_int,
            channels: u32,
            pixels: u32,
            traversal_strides: *const u32,
            interleave: u32,
            swizzle: u32,
            l2_promotion: u32,
            fill: u32,
        );
    }
}

/// The part of the driver that came with CUDA 12.0.
#[derive(Debug)]
pub(super) struct Hopper {
    api: HopperApi,
    driver_version: (u32, u32),
}

impl Hopper {
    /// It fails with the name of a function that the driver lacks.
    pub fn load(driver_version: (u32, u32)) -> Result<Self, &'static str> {
        HopperApi::load().map(|api| Self { api, driver_version })
    }

    /// Launches with the grid's clusters, and with programmatic dependent launch if `pdl`.
    ///
    /// # Safety
    ///
    /// The launch meets its kernel's contract, and its regions stay valid until it has run. `function` is that kernel,
    /// loaded with its PDL instructions if `pdl`. `params` point to its parameters. The stream is live, and the function's
    /// context is current.
    pub unsafe fn launch(
        &self,
        function: CUfunction,
        launch: &Launch<'_>,
        params: &mut [*mut c_void],
        pdl: bool,
        stream: CUstream,
    ) -> Result<()> {
        let attributes = [
            LaunchAttribute::new(LaunchAttribute::PROGRAMMATIC_STREAM_SERIALIZATION, &[pdl.into()]),
            LaunchAttribute::new(LaunchAttribute::CLUSTER_DIMENSIONS, &[launch.cluster, 1, 1]),
        ];
        let config = LaunchConfig {
            grid: launch.blocks,
            block: launch.threads,
            shared_bytes: launch.shared_bytes,
            stream,
            attributes: attributes.as_ptr(),
            attribute_count: if launch.cluster > 1 { 2 } else { 1 },
        };
        // SAFETY: the caller's contract. The driver copies the argument before it returns.
        unsafe { self.api.cuLaunchKernelEx(&config, function, params.as_mut_ptr(), ptr::null_mut()) }
    }

    /// Encodes a map, with the device's context current.
    pub fn tensor_map(&self, layout: &MapLayout, address: u64) -> Result<TensorMap> {
        const UNSIGNED: [u32; 4] = [0, 1, 2, 4];
        const TF32: u32 = 11;
        const NO_INTERLEAVE: u32 = 0;
        const PROMOTE_TO_128_BYTES: u32 = 2;
        const FILL_WITH_ZEROS: u32 = 0;

        let rank = layout.sizes.len();
        assert!(rank <= 5 && layout.byte_strides.len() == rank - 1);
        // Where copies convert nothing, an unsigned integer stands for every type of its size.
        let data_type = if layout.rounds_to_tf32 { TF32 } else { UNSIGNED[layout.element_bytes.ilog2() as usize] };
        let swizzle = (layout.swizzle_bytes / 16).checked_ilog2().unwrap_or(0);
        let (sizes, byte_strides) = (layout.sizes.as_ptr(), layout.byte_strides.as_ptr());
        let mut traversal = [1; 5];
        let mut map = Encoded([0; 16]);
        match &layout.copy {
            MapCopy::Tiled(box_sizes) => {
                assert_eq!(box_sizes.len(), rank);
                // SAFETY: the arrays have the lengths that the rank implies, and the driver checks their values.
                #[rustfmt::skip]
                unsafe { self.api.cuTensorMapEncodeTiled(
                    &raw mut map, data_type, rank as u32, address, sizes, byte_strides, box_sizes.as_ptr(),
                    traversal.as_ptr(), NO_INTERLEAVE, swizzle, PROMOTE_TO_128_BYTES, FILL_WITH_ZEROS,
                ) }?;
            }
            MapCopy::Im2col { lower, upper, strides, channels, pixels } => {
                assert_eq!([lower.len(), upper.len()], [rank - 2; 2]);
                traversal[1..rank - 1].copy_from_slice(strides);
                // SAFETY: as above.
                #[rustfmt::skip]
                unsafe { self.api.cuTensorMapEncodeIm2col(
                    &raw mut map, data_type, rank as u32, address, sizes, byte_strides, lower.as_ptr(), upper.as_ptr(),
                    *channels, *pixels, traversal.as_ptr(), NO_INTERLEAVE, swizzle, PROMOTE_TO_128_BYTES, FILL_WITH_ZEROS,
                ) }?;
            }
        }
        // Drivers up to 13.1 set this bit wrongly for tensors under 128 KiB. CUTLASS clears it too.
        if self.driver_version <= (13, 1) && span_bytes(layout) < 128 << 10 {
            map.0[1] &= !(1 << 21);
        }
        Ok(TensorMap(map.0))
    }
}

fn span_bytes(layout: &MapLayout) -> u64 {
    let outer = layout.sizes[1..].iter().zip(&layout.byte_strides).map(|(size, stride)| (size - 1) * stride);
    layout.sizes[0] * u64::from(layout.element_bytes) + outer.sum::<u64>()
}
