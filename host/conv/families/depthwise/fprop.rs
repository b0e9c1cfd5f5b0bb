//! fprop and dgrad.

use warpweft_kernels::ops::conv::depthwise::{THREADS, fprop::Params};

use super::cost::Work;
use super::tiling::{Tiling, a_strides};
use crate::conv::families::gemm::{self, OutputPath};
use crate::conv::families::prelude::*;

/// More images for each thread spread the work of finding its tile, and fewer fill the device.
const THREAD_IMAGES: [u64; 3] = [1, 2, 4];

/// Offers a tiling with each number of images a thread, and the threads that it then takes.
pub(super) fn offer(tiling: &Tiling, problem: &Problem, target: &Target, options: &mut Search<(Tiling, [u32; 2])>) {
    let (gemm, work) = (&tiling.gemm, Work::new(tiling, problem.residual_bytes()));
    let filter_bytes = gemm.b.span(gemm.groups) * gemm.b.element_bytes;
    let each = (tiling.lanes * tiling.channel_ranges()).saturating_mul(tiling.thread_tiles());
    for images in THREAD_IMAGES.into_iter().filter(|&images| images <= gemm.images() && filter_bytes <= MAX_COUNT) {
        let threads = each.saturating_mul(gemm.images().div_ceil(images));
        if threads <= MAX_COUNT {
            let cost = gemm.repacking.cost + Cost::of_us(work.fprop_us(threads, images, target));
            options.offer(cost, (tiling.clone(), [images as u32, threads as u32]));
        }
    }
}

pub(super) fn recipe(tiling: &Tiling, [thread_images, threads]: [u32; 2]) -> Recipe {
    let gemm @ Gemm { b, result, .. } = &*tiling.gemm;
    let params = Params {
        a_strides: a_strides(&gemm.a),
        filter_strides: [b.group_stride, b.strides[OUTER], b.strides[CHANNEL]]
            .map(|stride| (stride * b.element_bytes) as u32),
        result_strides: [result.strides[OUTER], result.stride_across_groups(CHANNEL)],
        map: tiling.map,
        lanes: Divisor::new(tiling.lanes as u32),
        channel_ranges: Divisor::new(tiling.channel_ranges() as u32),
        group_outputs: Divisor::new(gemm.columns() as u32),
        group_inputs: gemm.channels() as u32,
        channels: tiling.channels() as u32,
        images: gemm.images() as u32,
        thread_images,
        threads,
        ..Params::zeroed()
    };
    let images = if thread_images > 1 { format!(", {thread_images} images a thread") } else { String::new() };
    let (description, first_tap) = (format!("{tiling}{images}"), gemm.tap_strides().0 * b.element_bytes);
    let (launch, output_path) =
        ((&tiling.row.entry, Grid::of(threads.div_ceil(THREADS))), OutputPath::packed(gemm, None));
    let is_narrow = u32::from(gemm.result_dtype == gemm.dtype);
    gemm::recipe(Algorithm::Direct, &description, &tiling.gemm, output_path, launch, move |_, run| {
        let [a, filter] = [run.a, run.b + first_tap].map(Global::new);
        Ok(Params { epilogue: run.destination.epilogue, plain: run.destination.plain & is_narrow, a, filter, ..params })
    })
}
