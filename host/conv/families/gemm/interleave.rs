//! The second launch that interleaves a strided dgrad's phases into the result.

use warpweft_kernels::gemm::epilogue::destination::{Destination, Vectors};
use warpweft_kernels::ops::conv::interleave::{CHANNELS, Params};
use warpweft_kernels::table::interleave::ROWS;

use super::fold::Unfolded;
use crate::conv::families::prelude::*;
use crate::conv::problem::operands::ImageAxis;

#[derive(Clone, Copy, Debug)]
pub(super) struct Interleave {
    pub entry: &'static Entry,
    /// Without the addresses.
    params: Params,
    blocks: u64,
    /// The size of the matrix.
    pub workspace_bytes: u64,
    dtype: DType,
    /// The matrix's rows from one of the GEMM's phases to the next.
    phase_rows: u32,
    /// Its launches in a run with the named epilogue: one for each output, or two with a residual.
    launches: f64,
    /// How many times each sector of the result is written.
    visits: u64,
}

impl Interleave {
    /// For a main launch that would otherwise write to `straight`. Also returns the matrix that it writes instead.
    pub fn new(gemm: &Gemm, straight: &Destination, target: &Target) -> Option<(Self, Destination)> {
        let (result, pixels) = (gemm.unfolded.map_or(gemm.result, |it| it.result), &straight.pixels);
        let entry = target.entry_for(ROWS, |&size| size as u64 == result.element_bytes);
        let count = Some(result.elements() / result.sizes[CHANNEL]).filter(|&count| count <= MAX_COUNT)? as u32;
        let (channels, pixel_blocks) = ((gemm.groups * result.sizes[CHANNEL]) as u32, count.div_ceil(entry.threads));
        let blocks = u64::from(pixel_blocks) * u64::from(channels.div_ceil(CHANNELS));
        let ([line, height, depth], phases) = (pixels.extents.map(Divisor::get), pixels.phases.map(Divisor::get));
        let phase_rows = pixels.phase_rows.get();
        let mut params = Params {
            pixel_strides: [WIDTH, WIDTH + 1, WIDTH + 2, OUTER].map(|axis| result.strides[axis]),
            channel_stride: result.stride_across_groups(CHANNEL),
            sizes: SPATIAL.map(|axis| Divisor::new(result.sizes[axis] as u32)),
            strides: gemm.dims.map(|dim| Divisor::new(dim.phases as u32)),
            phases,
            phase_rows: [1, phases[0], phases[0] * phases[1]].map(|phases| phases * phase_rows),
            position_rows: [1, line, line * height, line * height * depth],
            rows: gemm.phases() as u32 * phase_rows,
            pixels: count,
            channels,
            chunks: Divisor::new(channels.div_ceil(CHANNELS)),
            dtype: gemm.result_dtype as u32,
            ..Params::zeroed()
        };
        let matrix =
            Destination { channel_stride: params.rows.into(), vectors: Vectors::OF_ROWS, is_matrix: 1, ..*straight };
        let values = u64::from(params.rows) * gemm.groups * gemm.columns();
        if let Some(Unfolded { phases, column_strides, .. }) = gemm.unfolded {
            (values <= MAX_COUNT).then_some(())?;
            let [width, height, depth, channel] = column_strides.map(|columns| columns as u32 * params.rows);
            (params.strides, params.phases) = (phases.map(divisor), phases.map(|phases| phases as u32));
            (params.phase_rows, params.rows) = ([width, height, depth], channel);
        }
        // Neighbouring lanes have pixels, so each channel of a channels-last result is a store of its own.
        let visits = if result.is_channels_last() { channels.min(CHANNELS).into() } else { 1 };
        let launches =
            f64::from(1 << (u8::from(gemm.epilogue.has_residual) + u8::from(gemm.epilogue.has_pre_activation)));
        let (dtype, workspace_bytes) = (gemm.result_dtype, values.saturating_mul(result.element_bytes));
        let interleave = Self { entry, params, blocks, workspace_bytes, dtype, phase_rows, launches, visits };
        (blocks <= Grid::MAX_BLOCKS.into()).then_some((interleave, matrix))
    }

    /// The time and workspace of the launch. `growth` scales the rows of the matrix that it reads.
    pub fn cost(&self, growth: f64, target: &Target) -> Cost {
        let fit = &target.calibration.interleave;
        let read = growth * self.workspace_bytes as f64;
        let elements = f64::from(self.params.pixels) * f64::from(self.params.channels);
        let written = elements * (self.dtype.size() as u64 * self.visits) as f64;
        let threads = self.blocks as f64 * f64::from(self.entry.threads);
        let memory_us = (read + written) / (fit.memory_share * target.bytes_per_us);
        let us = fit.launch_us + memory_us.max(threads / fit.threads_per_cycle / target.device_cycles_per_us());
        Cost { us: self.launches * us, bytes: read.round() as u64 }
    }

    /// The operands with which the GEMM finishes a run's result in the `matrix`.
    pub fn in_matrix(&self, matrix: u64, operands: &ConvOperands) -> ConvOperands {
        let (period, stride) = (self.phase_rows.into(), self.params.position_rows[3].into());
        let images = operands.images.map(|images| ImageAxis { period, stride, ..images });
        ConvOperands { output: matrix, residual: matrix, images, ..*operands }
    }

    /// Copies the `matrix` into the result or, if `is_reversed`, the run's residual into the matrix.
    ///
    /// # Safety
    ///
    /// The operands are the run's. Unless `is_reversed`, the launch before writes the matrix.
    pub unsafe fn enqueue(
        &self,
        queue: &Queue<'_>,
        matrix: u64,
        operands: &ConvOperands,
        is_reversed: bool,
    ) -> Result<()> {
        let params = Params {
            epilogue: operands.epilogue(self.dtype),
            matrix: Global::new(matrix),
            plain: operands.is_plain().into(),
            is_reversed: is_reversed.into(),
            ..self.params
        };
        // SAFETY: the caller's contract.
        unsafe { queue.launch(self.entry, Grid::capped(self.blocks), &params) }
    }
}
