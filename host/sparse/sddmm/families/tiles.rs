//! Choosing, costing and launching the tile kernels.

use warpweft_kernels::gemm::epilogue::sample::{K_TILE_BYTES, TileSpec, Tiles};
use warpweft_kernels::gemm::epilogue::values::Results;
use warpweft_kernels::gemm::mainloop::wgmma::SharedLayout;
use warpweft_kernels::ops::sparse::dense::Dense;
use warpweft_kernels::ops::sparse::sddmm_hopper::{self, CONSUMERS};
use warpweft_kernels::ops::sparse::sddmm_tiles;
use warpweft_kernels::table;

use crate::Precision;
use crate::backend::launch::MapLayout;
use crate::device::rates::Rates;
use crate::prelude::*;
use crate::sparse::problem::storage::Matrices;
use crate::sparse::sddmm::problem::Problem;

/// More k-tiles in flight hide no more latency.
const MAX_STAGES: u32 = 12;

/// A tile kernel, and the choices made for it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TileKernel {
    pub entry: &'static Entry,
    pub spec: TileSpec,
    /// The rows and columns of a tile.
    pub shape: [u32; 2],
    /// For Hopper's kernel, its shared memory.
    pub layout: Option<SharedLayout>,
    pub k_tiles: u32,
    pub multiprocessors: u32,
    pub cycles_per_us: f64,
    pub rates: Rates,
    pub fit: &'static calibration::SddmmTiles,
    /// A and B, in whole vectors.
    operands: [Matrices; 2],
}

impl TileKernel {
    /// Each kernel of the problem's type, ping-pong and cooperative where it has both, or why it declines.
    pub fn all(
        problem: &Problem,
        operands: [Matrices; 2],
        target: &Target,
    ) -> Vec<Result<Self, (&'static str, String)>> {
        let depth = operands[0].sizes[2];
        let k_tiles = (depth * operands[0].expected.size).div_ceil(K_TILE_BYTES.into()) as u32;
        let rows = target.rows(table::sddmm_hopper::ROWS).chain(target.rows(table::sddmm_tiles::ROWS));
        let mut kernels = Vec::new();
        for row in rows.filter(|row| row.spec.dtype == problem.dtype) {
            let (entry, spec, &Target { multiprocessors, cycles_per_us, .. }) = (&row.entry, row.spec, target);
            let kernel = Self {
                entry,
                spec,
                shape: [spec.rows, spec.columns],
                layout: None,
                k_tiles,
                multiprocessors,
                cycles_per_us,
                rates: target.rates,
                fit: &target.calibration.sddmm_tiles,
                operands,
            };
            match target.admit(entry.tier).and_then(|()| admit_arithmetic(&spec, problem.precision, depth, target)) {
                Err(reason) => kernels.push(Err((entry.name, reason))),
                Ok(()) if entry.tier == Tier::Sm90a => {
                    kernels.extend([spec.rows, CONSUMERS * spec.rows].into_iter().filter_map(|rows| {
                        let fits = |layout: &SharedLayout| layout.bytes <= target.shared_bytes;
                        let layout = (3..=MAX_STAGES)
                            .map(|count| sddmm_hopper::layout(&spec, rows, count))
                            .take_while(fits)
                            .last()?;
                        Some(Ok(Self { shape: [rows, spec.columns], layout: Some(layout), ..kernel }))
                    }));
                }
                Ok(()) => kernels.push(Ok(kernel)),
            }
        }
        kernels
    }

    pub fn is_ping_pong(&self) -> bool {
        self.shape[0] == self.spec.rows
    }

    /// Whether the kernel's 32-bit counts reach so many items.
    pub fn can_count(&self, items: u64) -> bool {
        let most = u64::from(Divisor::MAX / 2);
        items <= most && items.div_ceil(self.multiprocessors.into()) * u64::from(self.k_tiles) <= most
    }

    /// # Safety
    ///
    /// The operands have the sizes, strides and alignment that it was chosen for. The tiles have its shape, and the
    /// position of each of their entries lies within `results`. All of that memory stays valid until the launch has run.
    pub unsafe fn enqueue(
        &self,
        queue: &Queue<'_>,
        tiles: Tiles,
        operands: [Dense; 2],
        results: Results,
    ) -> Result<()> {
        let last_rows = self.operands.map(|operand| operand.sizes[1] as u32 - 1);
        let Some(layout) = self.layout else {
            let params = sddmm_tiles::Params {
                operands,
                results,
                tiles,
                last_rows,
                vectors: (self.operands[0].sizes[2] / self.operands[0].vector_len()) as u32,
                unused: 0,
            };
            let shared_bytes = sddmm_tiles::shared_bytes(&self.spec, self.entry.tier);
            // SAFETY: the caller's contract.
            return unsafe { queue.launch(self.entry, Grid { shared_bytes, ..Grid::of(tiles.items) }, &params) };
        };
        let map = |i: usize| {
            let rounds_to_tf32 = self.spec.arithmetic == Arithmetic::Tf32;
            let map = MapLayout { rounds_to_tf32, ..self.operands[i].map(self.shape[i]) };
            queue.tensor_map(&map, operands[i].data.address())
        };
        let params = sddmm_hopper::Params {
            a: map(0)?,
            b: map(1)?,
            results,
            tiles,
            layout,
            batched: self.operands.map(|operand| (operand.distinct_batches() > 1).into()),
            k_tiles: self.k_tiles,
            depth: self.operands[0].sizes[2] as u32,
            operands,
            last_rows,
            ..Zeroable::zeroed()
        };
        let blocks = tiles.items.min(self.multiprocessors);
        let grid = Grid { shared_bytes: layout.bytes, ..Grid::of(blocks) };
        // SAFETY: the caller's contract.
        unsafe { queue.launch(self.entry, grid, &params) }
    }
}

fn admit_arithmetic(spec: &TileSpec, precision: Precision, depth: u64, target: &Target) -> Result<(), String> {
    let most = target.max_chain_terms();
    match (spec.arithmetic, precision) {
        (Arithmetic::Tf32, Precision::Full | Precision::Strict) => {
            Err("it rounds to TF32, which is not allowed".into())
        }
        (Arithmetic::Tf32x3, Precision::Strict) => Err("it needs 3xTF32, which is not allowed".into()),
        _ if !spec.two_level && depth > most.into() => Err(format!("it sums at most {most} terms")),
        _ => Ok(()),
    }
}

impl fmt::Display for TileKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}x{} tiles", self.entry.name, self.shape[0], self.shape[1])?;
        match self.layout {
            Some(_) => f.write_str(if self.is_ping_pong() { ", ping-pong" } else { ", cooperative" }),
            None => Ok(()),
        }
    }
}
