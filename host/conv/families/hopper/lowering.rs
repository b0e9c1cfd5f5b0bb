//! A GEMM as the kernel reads it, whatever the tile.

use warpweft_kernels::gemm::mainloop::wgmma::{K_BLOCK_BYTES, ROW_BYTES, SPLITTING_WARPS, WARPGROUP_WARPS};
use warpweft_kernels::ops::conv::hopper::{KLoop, Operands, Spec};

use super::{maps, planes};
use crate::conv::families::gemm::check_counts;
use crate::conv::families::prelude::*;

/// Its rows, its positions and its k-tiles each number at most [`MAX_COUNT`].
#[derive(Clone, Debug)]
pub(super) struct Lowering {
    /// Its operands can be mapped, or gathered, as `mn_major` says.
    pub gemm: Arc<Gemm>,
    /// Whether the A tiles are MN-major, and whether the B tiles are.
    pub mn_major: [bool; 2],
    /// The bytes of each copy of A and of B if threads gather it, and otherwise 0.
    pub gathered: [u32; 2],
    /// The positions that the kernel visits for each line of the output, including those that pad it.
    pub line: u64,
    /// The taps along the width that one copy of A serves.
    pub shared_taps: u32,
    pub counts: Counts,
}

/// A lowering's counts, which every tiling needs.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    /// The rows of one phase.
    pub rows: u32,
    pub phases: u32,
    /// The k-tiles of all of K, over all phases.
    pub k_tiles: u32,
    /// The k-tiles of the longest phase, at most.
    pub phase_k_tiles: u32,
    /// The A tiles of the longest phase, at most.
    pub phase_a_tiles: u32,
    /// The fewest splits that keep each chain of additions short enough.
    pub least_splits: u32,
}

/// The ranges of K that each start a new k-tile.
#[derive(Clone, Copy, Debug)]
pub(super) struct Segments {
    pub count: u64,
    /// The channels or positions in each.
    pub length: u64,
}

impl Lowering {
    /// The lowering with one copy for each tap.
    pub fn new(gemm: Gemm, mn_major: [bool; 2], gathered: [u32; 2]) -> Result<Self, String> {
        let (line, counts) = (gemm.dims[0].positions, Counts::default());
        let mut lowering = Self { gemm: Arc::new(gemm), mn_major, gathered, line, shared_taps: 1, counts };
        if !lowering.is_wgrad() && mn_major[0] && !lowering.is_gathered() {
            lowering.line = line.next_multiple_of(lowering.k_tile().into());
        }
        decline_unless!(
            !lowering.rounds_to_tf32() || lowering.views().iter().all(planes::is_addressable),
            "a stride within an image passes 2^31 bytes, and in TF32 its threads must be able to read any element"
        );
        lowering.counted()
    }

    /// Whether its tensor maps round the operands.
    pub fn rounds_to_tf32(&self) -> bool {
        (self.gemm.dtype, self.gemm.precision) == (DType::F32, Precision::Tf32)
    }

    /// A and B, with the axes merged that B's map has merged.
    pub fn views(&self) -> [View; 2] {
        let Gemm { a, b, .. } = *self.gemm;
        let merged = match self.is_wgrad() {
            false => b.flattened(),
            true if self.has_tiled_gradient() => b.merged(&[WIDTH + 1, WIDTH + 2]),
            true => Some(b),
        };
        [a, merged.expect("its taps or its lines are evenly spaced, or it is a packed copy")]
    }

    /// The lowering in which a copy serves all taps along the width, if there is one.
    pub fn with_shared_taps(&self) -> Option<Self> {
        let (gemm, width) = (&self.gemm, self.gemm.dims[0]);
        let k_tiles_cross_lines = self.has_tiled_gradient() && gemm.b.sizes[WIDTH] != width.positions;
        let has_shifted_taps = width.stride * width.phases == 1 && width.taps > 1 && width.positions > 1;
        if !has_shifted_taps || k_tiles_cross_lines || self.is_gathered() {
            return None;
        }
        // A window that runs off the end of a line lands in the next line's leading zeros, which serve as its padding.
        let whole = width.positions + width.reach();
        let wrapping = width.pixels.saturating_add_signed(-width.lower).max(whole.saturating_add_signed(width.lower));
        let line = wrapping.clamp(width.positions, whole);
        let lowering = Self { line, shared_taps: width.taps as u32, ..self.clone() };
        maps::check_window(gemm, line).and_then(|()| lowering.counted()).ok()
    }

    /// The same lowering with its counts, unless one passes 32 bits.
    fn counted(self) -> Result<Self, String> {
        let (gemm, Segments { count, length }) = (&self.gemm, self.segments());
        let taps = if self.is_wgrad() { 1 } else { gemm.taps() };
        let group_strides = [gemm.a.group_stride, gemm.b.group_stride];
        let across_groups = (0..2).filter(|&i| self.has_im2col_map(i)).map(|i| group_strides[i] * gemm.groups).max();
        check_counts([
            ("positions", self.positions()),
            ("rows", gemm.rows(self.row_line())),
            ("k-tiles in a sum", (count * length.div_ceil(self.k_tile().into())).saturating_mul(taps)),
            ("channels, once groups are padded", across_groups.unwrap_or(0)),
        ])?;

        let k_tiles = count as u32 * self.segment_chunks() * taps as u32;
        let phase_taps = gemm.dims.iter().map(|dim| dim.taps.div_ceil(dim.period()) as u32);
        let phase_k_tiles = if self.is_wgrad() { k_tiles } else { self.segment_chunks() * phase_taps.product::<u32>() };
        let phase_a_tiles = phase_k_tiles / self.k_tiles_per_a_tile();
        let chain_a_tiles = (MAX_CHAIN_TERMS / gemm.chain_divisor / self.k_tile() / self.k_tiles_per_a_tile()).max(1);
        let counts = Counts {
            rows: gemm.rows(self.row_line()) as u32,
            phases: gemm.phases() as u32,
            k_tiles,
            phase_k_tiles,
            phase_a_tiles,
            // Integers are exact, and FP8 is promoted.
            least_splits: if gemm.is_quantized() { 1 } else { phase_a_tiles.div_ceil(chain_a_tiles) },
        };
        Ok(Self { counts, ..self })
    }

    pub fn is_wgrad(&self) -> bool {
        self.gemm.pass == Pass::Filter
    }

    fn has_tiled_gradient(&self) -> bool {
        self.is_wgrad() && !self.mn_major[1] && !self.is_gathered()
    }

    /// Whether threads gather A.
    pub fn is_gathered(&self) -> bool {
        self.gathered[0] > 0
    }

    /// Whether the producer transposes B tiles.
    pub fn transposes_b(&self) -> bool {
        self.mn_major[1] && self.gemm.b.element_bytes > 2
    }

    /// The producer's warps that prepare k-tiles. In wgrad through TMA, they leave a power of two.
    pub fn preparing_warps(&self, spec: &Spec) -> u32 {
        /// A k-tile of so few columns is multiplied sooner than one warp can issue the next.
        const NARROW_COLUMNS: u32 = 64;
        let needs_two_loaders = self.is_gathered() || self.is_wgrad() || spec.columns <= NARROW_COLUMNS;
        match spec.arithmetic {
            Arithmetic::Tf32x3 => SPLITTING_WARPS,
            _ if self.transposes_b() => WARPGROUP_WARPS - if needs_two_loaders { 2 } else { 1 },
            // It only runs the fence.
            Arithmetic::Half if self.is_gathered() => 1,
            _ => 0,
        }
    }

    /// The producer's warps that load: all the others.
    pub fn loading_warps(&self, spec: &Spec) -> u32 {
        WARPGROUP_WARPS - self.preparing_warps(spec)
    }

    /// Whether A (0) or B (1) is copied through an im2col map: it has its channels innermost, and is no filter.
    pub fn has_im2col_map(&self, operand: usize) -> bool {
        if self.is_wgrad() { self.mn_major[operand] } else { operand == 0 && !self.mn_major[0] }
    }

    /// A k-tile's length: the elements in a row of shared memory.
    pub fn k_tile(&self) -> u32 {
        ROW_BYTES >> self.gemm.a.element_bytes.ilog2()
    }

    /// The `line` of [`Gemm::rows`].
    pub fn row_line(&self) -> u64 {
        if self.is_wgrad() { self.k_tile().into() } else { self.line }
    }

    /// The positions that the kernel visits, including those that pad each line.
    fn positions(&self) -> u64 {
        (self.gemm.positions() / self.gemm.dims[0].positions).saturating_mul(self.line)
    }

    pub fn segments(&self) -> Segments {
        let gemm = &self.gemm;
        if self.has_tiled_gradient() {
            let length = gemm.b.sizes[WIDTH];
            Segments { count: gemm.positions() / length, length }
        } else {
            Segments { count: 1, length: if self.is_wgrad() { self.positions() } else { gemm.channels() } }
        }
    }

    /// The extra rows that a copy of A has for the taps that share it.
    pub fn halo_rows(&self) -> u32 {
        (self.shared_taps - 1) * self.gemm.dims[0].dilation as u32
    }

    fn segment_chunks(&self) -> u32 {
        self.segments().length.div_ceil(self.k_tile().into()) as u32
    }

    /// The k-tiles that an A tile serves.
    pub fn k_tiles_per_a_tile(&self) -> u32 {
        if self.is_wgrad() { 1 } else { self.shared_taps }
    }

    /// The k-blocks in the last k-tile of a segment.
    fn last_k_blocks(&self) -> u32 {
        let elements = (self.segments().length - 1) % u64::from(self.k_tile()) + 1;
        (elements * self.gemm.a.element_bytes).div_ceil(K_BLOCK_BYTES.into()) as u32
    }

    /// The k-blocks that a k-tile multiplies, on average.
    pub fn mean_k_blocks(&self) -> f64 {
        let (k_blocks, chunks) = (ROW_BYTES / K_BLOCK_BYTES, self.segment_chunks());
        let skips = !self.mn_major[0] || self.gemm.a.element_bytes > 2;
        let skipped = if skips { k_blocks - self.last_k_blocks() } else { 0 };
        f64::from(k_blocks) - f64::from(skipped) / f64::from(chunks)
    }

    pub fn operands(&self) -> Operands {
        let (gemm, dims) = (&self.gemm, self.gemm.dims);
        let views = [gemm.a, gemm.b];
        let Segments { count, length } = self.segments();
        Operands {
            is_wgrad: self.is_wgrad().into(),
            mn_major: self.mn_major.map(u32::from),
            group_channels: [0, 1]
                .map(|i| if self.has_im2col_map(i) { views[i].group_stride } else { views[i].sizes[CHANNEL] } as u32),
            rank: gemm.rank() as u32,
            positions: [self.line, dims[1].positions, dims[2].positions].map(divisor),
            shared_taps: Divisor::new(self.shared_taps),
            copies: [dims[0].taps / u64::from(self.shared_taps), dims[1].taps, dims[2].taps].map(divisor),
            segment_positions: if length == dims[0].positions { self.line } else { length } as u32,
            image_segments: Divisor::new(count.div_ceil(gemm.images()) as u32),
            ..Operands::zeroed()
        }
    }

    pub fn k_loop(&self, splits: u32) -> KLoop {
        let (Segments { count, .. }, chunks) = (self.segments(), self.segment_chunks());
        KLoop {
            chunks: count as u32 * chunks,
            chunk_a_tiles: if self.is_wgrad() { 1 } else { self.gemm.taps() as u32 / self.shared_taps },
            k_tiles_per_a_tile: self.k_tiles_per_a_tile(),
            splits: Divisor::new(splits),
            segment_a_tiles: Divisor::new(if self.is_wgrad() { chunks } else { Divisor::MAX }),
            last_chunk: chunks - 1,
            last_k_blocks: self.last_k_blocks(),
        }
    }
}

/// Clauses for a recipe's description.
impl fmt::Display for Lowering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.shared_taps > 1 {
            write!(f, ", {} taps per A tile", self.shared_taps)?;
        }
        if self.is_gathered() {
            write!(f, ", planes gathered by {} bytes", self.gathered[0])?;
        }
        if self.transposes_b() { f.write_str(", B tiles transposed") } else { Ok(()) }
    }
}
