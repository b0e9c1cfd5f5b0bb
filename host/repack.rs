//! Copying operands of any strides into rows of whole 16-byte vectors, which the fast kernels read.

#[cfg(test)]
mod tests;

use bytemuck::Zeroable;
use warpweft_kernels::instr::global::Global;
use warpweft_kernels::ops::repack::{self as kernel, AXES, Params, THREADS, TURNS, Tile, VECTOR_BYTES};
use warpweft_kernels::table::{Entry, repack::ROWS};
use warpweft_kernels::tile::divisor::{Divisor, WideDivisor};

use crate::Result;
use crate::arch::Target;
use crate::kernels::{grid_of, newest};
use crate::launch::{Grid, Queue};

const VECTOR: u64 = VECTOR_BYTES as u64;
/// The unit in which memory is read.
const SECTOR_BYTES: u64 = 32;
/// A tile that cuts a contiguous stretch of the source takes at least this much of it, in multiples of half.
const LINE_BYTES: u64 = 128;
const SHORT_LINE_BYTES: u64 = 14;
/// A tile that cuts a row takes a multiple of this many vectors.
const WIDTH_UNIT: u64 = 4;

/// An axis that walks the rows. Steps are in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    pub size: u64,
    /// The step in the source.
    pub from: u64,
    /// The step in the destination.
    pub to: u64,
}

/// What becomes contiguous, in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub length: u64,
    /// From one element to the next in the source.
    pub step: u64,
    /// The length in the destination.
    pub padded: u64,
}

/// The copy of one operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job {
    /// All but the addresses.
    params: kernel::Job,
    blocks: u32,
    /// Its share of a launch on an H100.
    estimate_us: f64,
}

impl Job {
    /// Copies rows, and fills them up with zeros.
    ///
    /// `outer` has at most five axes, in any order. Sizes are at least 1, and the source's steps may be anything. The
    /// padded length and the destination's steps are multiples of 16 bytes, as is its address. `alignment` is that of
    /// the source's address, in bytes.
    ///
    /// None if it has too many rows, too long ones, or too many blocks for the kernel's 32-bit counts.
    pub fn new(element_bytes: u32, alignment: u64, row: Row, outer: &[Axis]) -> Option<Self> {
        let size = u64::from(element_bytes);
        let rows = outer.iter().try_fold(1, |rows, axis| axis.size.checked_mul(rows))?;
        if rows.max(row.padded) > Divisor::MAX.into() {
            return None;
        }
        let (mut axes, vectors) = (merged(outer), row.padded * size / VECTOR);
        let step = if row.length > 1 { row.step } else { 1 };
        let aligned = |count: u64, steps: &[Axis]| {
            alignment >= count * size && steps.iter().all(|axis| axis.from.is_multiple_of(count))
        };
        let mut params = kernel::Job::zeroed();
        let down_step = axes.first().map(|axis| axis.from).filter(|from| (1..step).contains(from));

        let (piece, blocks) = if down_step.is_some() {
            let (Axis { size: line, from, to }, turns) = (axes[0], TURNS as u64);
            let has_runs = from == 1
                && turns * size <= VECTOR
                && [line, step].iter().all(|count| count.is_multiple_of(turns))
                && aligned(turns, &axes[1..]);
            let run_rows = if has_runs { turns } else { 1 };
            axes[0] = Axis { size: line / run_rows, from: from * run_rows, to: to * run_rows };
            let (runs, line, least_width) = (rows / run_rows, axes[0].size, least_width(line * size, size, outer));
            let field = Field { runs, run_rows, line, element_bytes: size, vectors, least_width };
            let shape = field.best_shape();
            (params.tile, params.run_rows) = (field.tile(shape), run_rows as u32);
            params.turn_step = if has_runs { to * size } else { shape.across * VECTOR };
            (1, field.blocks(shape))
        } else {
            let fits = |&count: &u64| step == 1 && row.length.is_multiple_of(count) && aligned(count, &axes);
            let piece = [16, 8, 4].into_iter().filter(|&bytes| bytes > size).map(|bytes| bytes / size).find(fits);
            (piece.unwrap_or(1), (rows * vectors).div_ceil(u64::from(THREADS) * TURNS as u64))
        };

        params.sizes = [Divisor::new(1); AXES];
        for (i, axis) in axes.iter().enumerate() {
            (params.sizes[i], params.steps[i]) = (Divisor::new(axis.size as u32), [axis.from * size, axis.to * size]);
        }
        params.runs = rows as u32 / params.run_rows.max(1);
        (params.pieces, params.piece_bytes) = ((row.length / piece) as u32, (piece * size) as u32);
        (params.piece_step, params.vector_pieces) = (step * piece * size, VECTOR_BYTES / params.piece_bytes);
        (params.vectors, params.wide_vectors) = (Divisor::new(vectors as u32), WideDivisor::new(vectors));

        // Small gaps are read in passing.
        let read_per_element = (down_step.unwrap_or(step) * size).min(SECTOR_BYTES);
        let traffic_bytes = rows as f64 * (row.length * read_per_element + row.padded * size) as f64;
        // Loads of 2 bytes down the rows do not keep enough in flight.
        let bytes_per_us = if (params.run_rows, size) == (1, 2) { 2.4e6 } else { 2.9e6 };
        let estimate_us = traffic_bytes / bytes_per_us;
        // Two jobs share a grid.
        (blocks <= u64::from(Grid::MAX_BLOCKS / 2)).then_some(Self { params, blocks: blocks as u32, estimate_us })
    }
}

/// The axes that are stepped, in the source's order and with those that repeat it last, merged where both sides allow.
fn merged(outer: &[Axis]) -> Vec<Axis> {
    let mut axes: Vec<Axis> = outer.iter().copied().filter(|axis| axis.size > 1).collect();
    axes.sort_by_key(|axis| (axis.from == 0, axis.from, axis.to));
    axes.dedup_by(|outer, inner| {
        let continues = [outer.from, outer.to] == [inner.from, inner.to].map(|step| step.saturating_mul(inner.size));
        inner.size *= if continues { outer.size } else { 1 };
        continues
    });
    axes
}

/// The fewest vectors that a tile should take of a longer row, given the length of the source's innermost axis.
fn least_width(line_bytes: u64, element_bytes: u64, outer: &[Axis]) -> u64 {
    if line_bytes < SHORT_LINE_BYTES {
        // As in a filter with few taps. Lanes that only ran down the rows would each load from another cache line.
        128
    } else if outer.iter().all(|axis| axis.size == 1 || (axis.to * element_bytes).is_multiple_of(SECTOR_BYTES)) {
        WIDTH_UNIT
    } else {
        // Each cut splits a sector between two blocks, which is slow to write.
        16
    }
}

/// What the tiles of a copy down the rows must cover.
#[derive(Clone, Copy)]
struct Field {
    runs: u64,
    run_rows: u64,
    /// The runs along the source's innermost axis.
    line: u64,
    element_bytes: u64,
    /// The vectors in a row.
    vectors: u64,
    least_width: u64,
}

/// The places of a [`Tile`].
#[derive(Clone, Copy)]
struct Shape {
    down: u64,
    across: u64,
}

impl Field {
    /// The shape with the fewest blocks and, among those, the tallest: short reads cost more than short writes.
    fn best_shape(self) -> Shape {
        let shapes = (1..=THREADS.into()).filter_map(|across| self.shape(across));
        shapes.min_by_key(|&shape| self.blocks(shape)).expect("the least width leaves room for a line")
    }

    /// The tallest shape with so many places across, if its reads and writes are long enough.
    fn shape(self, across: u64) -> Option<Shape> {
        let (room, line_runs) = (u64::from(THREADS) / across, LINE_BYTES / (self.run_rows * self.element_bytes));
        let unit = if room >= line_runs { line_runs / 2 } else { self.line };
        let shape = Shape { down: (room / unit * unit).min(self.runs), across };
        let width = self.width(shape);
        let is_wide = width >= self.vectors || (width >= self.least_width && width.is_multiple_of(WIDTH_UNIT));
        (shape.down > 0 && is_wide).then_some(shape)
    }

    /// The vectors that a tile takes of a row.
    fn width(self, shape: Shape) -> u64 {
        shape.across * TURNS as u64 / self.run_rows
    }

    fn blocks(self, shape: Shape) -> u64 {
        self.runs.div_ceil(shape.down) * self.vectors.div_ceil(self.width(shape))
    }

    fn tile(self, shape: Shape) -> Tile {
        let [down, across, count_across] =
            [shape.down, shape.across, self.vectors.div_ceil(self.width(shape))].map(|n| Divisor::new(n as u32));
        Tile { down, across, count_across }
    }
}

/// One launch that does one or two jobs.
#[derive(Clone, Debug)]
pub(crate) struct Repack {
    entry: &'static Entry,
    jobs: Vec<Job>,
}

impl Repack {
    pub fn new(jobs: &[Job], target: &Target) -> Self {
        assert!(matches!(jobs.len(), 1 | 2), "a launch does one or two jobs");
        Self { entry: newest(ROWS, target, |()| true), jobs: jobs.into() }
    }

    pub fn kernels(&self) -> Vec<&'static Entry> {
        vec![self.entry]
    }

    /// The expected time on an H100.
    pub fn estimate_us(&self) -> f64 {
        const LAUNCH_US: f64 = 2.0;
        LAUNCH_US + self.jobs.iter().map(|job| job.estimate_us).sum::<f64>()
    }

    /// Enqueues the launch, given the addresses of each job's source and destination.
    ///
    /// # Safety
    ///
    /// They hold what the jobs describe and are aligned as planned. No destination overlaps anything else.
    pub unsafe fn enqueue(&self, queue: Queue<'_>, addresses: &[[u64; 2]]) -> Result<()> {
        assert_eq!(addresses.len(), self.jobs.len(), "each job has a pair of addresses");
        let mut params = Params { first_blocks: [0, self.jobs[0].blocks], ..Params::zeroed() };
        for ((slot, job), &[from, to]) in params.jobs.iter_mut().zip(&self.jobs).zip(addresses) {
            *slot = kernel::Job { from: Global::new(from), to: Global::new(to), ..job.params };
        }
        let shared_bytes = params.jobs.iter().map(|job| job.tile.shared_bytes()).fold(0, u32::max);
        let grid = grid_of(self.entry, self.jobs.iter().map(|job| u64::from(job.blocks)).sum());
        // SAFETY: the caller's contract.
        unsafe { queue.launch(self.entry, Grid { shared_bytes, ..grid }, &params) }
    }
}
