//! Copying operands of any strides into rows of whole 16-byte vectors, which the fast kernels read.

#[cfg(test)]
mod tests;

use std::sync::OnceLock;

use warpweft_kernels::ops::border::Border;
use warpweft_kernels::ops::repack::{
    self as kernel, AXES, Borders, PaddingParams, Params, Spec, THREAD_VECTORS, THREADS, Tile,
};
use warpweft_kernels::table::repack::ROWS;

use crate::families::search::Cost;
use crate::prelude::*;

const SHORT_LINE_BYTES: u64 = 14;
/// A tile that cuts a row takes a multiple of this many vectors.
const TILE_VECTORS_UNIT: u64 = 4;

/// An axis that indexes the rows. Strides are in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    pub size: u64,
    /// The stride in the source.
    pub from: u64,
    /// The stride in the destination.
    pub to: u64,
}

impl Axis {
    const UNIT: Self = Self { size: 1, from: 0, to: 0 };

    /// Sorts axes as they lie in the source, with broadcast ones last.
    fn order(&self) -> (bool, u64, u64) {
        (self.from == 0, self.from, self.to)
    }
}

/// The axis that becomes contiguous, in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub length: u64,
    /// From one element to the next in the source.
    pub stride: u64,
    /// The length in the destination.
    pub padded: u64,
}

/// The copy of one operand.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    element_bytes: u64,
    alignment: u64,
    /// Its stride is 1 if it has one element and no border.
    row: Row,
    rows: u64,
    /// The axes in the source's order, [`merged`] unless it has borders, and then axes of size 1.
    axes: [Axis; AXES],
    /// Whether all rows of the destination start at a sector.
    writes_sectors: bool,
    /// The padding along those axes and the row, if it has any.
    borders: Option<Box<Borders>>,
}

impl Job {
    /// Copies rows, and fills them up with zeros.
    ///
    /// `outer` has at most five axes, in any order. Sizes are at least 1, and the source's strides may be anything. The
    /// padded length and the destination's strides are multiples of 16 bytes, as is its address. `alignment` is that of
    /// the source's address, in bytes.
    ///
    /// None if it has too many rows, too long ones, or too many blocks for the kernel's 32-bit counts.
    pub fn new(element_bytes: u32, alignment: u64, row: Row, outer: &[Axis]) -> Option<Self> {
        Self::of_axes(element_bytes, alignment, row, merged(outer)?, None)
    }

    /// As [`Self::new`], for a copy that pads the row and the axes that have a border. Sizes include the padding.
    ///
    /// Only a launch's first job can have a border.
    pub fn with_borders(
        element_bytes: u32,
        alignment: u64,
        (row, row_border): (Row, Border<i32>),
        mut outer: [(Axis, Border<i32>); AXES - 1],
    ) -> Option<Self> {
        if !row_border.is_some() && !outer.iter().any(|(_, border)| border.is_some()) {
            return Self::new(element_bytes, alignment, row, &outer.map(|(axis, _)| axis));
        }
        (!row_border.is_some() || row.stride * u64::from(element_bytes) <= i32::MAX as u64).then_some(())?;
        outer.sort_by_key(|(axis, _)| axis.order());
        let all: [_; AXES] = std::array::from_fn(|i| outer.get(i).copied().unwrap_or((Axis::UNIT, Border::none())));
        let borders = Borders { axes: all.map(|(_, border)| border), row: row_border };
        Self::of_axes(element_bytes, alignment, row, all.map(|(axis, _)| axis), Some(Box::new(borders)))
    }

    fn of_axes(
        element_bytes: u32,
        alignment: u64,
        row: Row,
        axes: [Axis; AXES],
        borders: Option<Box<Borders>>,
    ) -> Option<Self> {
        let (size, pads_rows) = (u64::from(element_bytes), borders.as_ref().is_some_and(|it| it.row.is_some()));
        let rows = axes.iter().try_fold(1, |rows, axis| axis.size.checked_mul(rows))?;
        if rows.max(row.padded) > Divisor::MAX.into() {
            return None;
        }
        let job = Self {
            element_bytes: size,
            alignment,
            row: Row { stride: if row.length > 1 || pads_rows { row.stride } else { 1 }, ..row },
            rows,
            axes,
            borders,
            writes_sectors: axes.iter().all(|axis| axis.size == 1 || (axis.to * size).is_multiple_of(SECTOR_BYTES)),
        };
        // Two jobs share a grid, and each block has at least a vector.
        let most = u64::from(Grid::MAX_BLOCKS / 2);
        (rows * job.vectors() <= most || job.for_kernel().1 <= most).then_some(job)
    }

    fn pads_rows(&self) -> bool {
        self.borders.as_ref().is_some_and(|borders| borders.row.is_some())
    }

    /// The vectors in a row.
    fn vectors(&self) -> u64 {
        self.row.padded * self.element_bytes / VECTOR_BYTES
    }

    /// Whether the source's address, and its strides along these `axes`, are multiples of `count` elements.
    fn is_aligned(&self, count: u64, axes: &[Axis]) -> bool {
        self.alignment >= count * self.element_bytes && axes.iter().all(|axis| axis.from.is_multiple_of(count))
    }

    /// The rows that one load takes, if the copy is a transpose: the rows lie closer together than their elements.
    fn group_rows(&self) -> Option<u64> {
        let (Axis { size: line, from, .. }, most_rows) = (self.axes[0], THREAD_VECTORS as u64);
        let has_groups = from == 1
            && !self.borders.as_ref().is_some_and(|borders| borders.axes[0].is_some())
            && most_rows * self.element_bytes <= VECTOR_BYTES
            && [line, self.row.stride].iter().all(|count| count.is_multiple_of(most_rows))
            && self.is_aligned(most_rows, &self.axes[1..]);
        ((1..self.row.stride).contains(&from) && !self.pads_rows()).then_some(if has_groups { most_rows } else { 1 })
    }

    /// The bytes that memory could move in the time of the copy.
    fn weighted_bytes(&self, target: &Target) -> f64 {
        let (&Self { element_bytes: size, row, .. }, group_rows) = (self, self.group_rows());
        // Small gaps are read in passing.
        let read_per_element =
            (if group_rows.is_some() { self.axes[0].from } else { row.stride } * size).min(SECTOR_BYTES);
        // Loads of 1 or 2 bytes in a transpose do not keep enough in flight.
        let memory_share = target.calibration.repack.memory_share[usize::from(group_rows == Some(1) && size <= 2)];
        self.rows as f64 * (row.length * read_per_element + row.padded * size) as f64 / memory_share
    }

    /// The kernel's job without its addresses, and the blocks that it takes.
    fn for_kernel(&self) -> (kernel::Job, u64) {
        let (&Self { element_bytes: size, row, rows, mut axes, .. }, vectors) = (self, self.vectors());
        let mut params = kernel::Job::zeroed();
        let (load_elements, blocks) = if let Some(group_rows) = self.group_rows() {
            let Axis { size: line, from, to } = axes[0];
            axes[0] = Axis { size: line / group_rows, from: from * group_rows, to: to * group_rows };
            // Bytes take the tiles of 16-bit elements, as a block has too few threads for a cache line of them.
            let element_bytes = size.max(2);
            let (row_groups, least_tile_vectors) =
                (rows / group_rows, least_tile_vectors(line * element_bytes, self.writes_sectors));
            let transpose =
                Transpose { row_groups, group_rows, line: axes[0].size, element_bytes, vectors, least_tile_vectors };
            let shape = transpose.best_shape();
            (params.tile, params.group_rows) = (transpose.tile(shape), group_rows as u32);
            params.iteration_stride = if group_rows > 1 { to * size } else { shape.width * VECTOR_BYTES };
            (1, transpose.blocks(shape))
        } else {
            let is_contiguous = row.stride == 1 && !self.pads_rows();
            let fits =
                |&count: &u64| is_contiguous && row.length.is_multiple_of(count) && self.is_aligned(count, &axes);
            let load_elements =
                [16, 8, 4].into_iter().filter(|&bytes| bytes > size).map(|bytes| bytes / size).find(fits);
            (load_elements.unwrap_or(1), (rows * vectors).div_ceil(u64::from(THREADS) * THREAD_VECTORS as u64))
        };

        params.sizes = axes.map(|axis| Divisor::new(axis.size as u32));
        params.strides = axes.map(|axis| [axis.from * size, axis.to * size]);
        params.row_groups = rows as u32 / params.group_rows.max(1);
        (params.loads, params.load_bytes) = ((row.length / load_elements) as u32, (load_elements * size) as u32);
        (params.load_stride, params.vector_loads) =
            (row.stride * load_elements * size, kernel::VECTOR_BYTES / params.load_bytes);
        (params.vectors, params.wide_vectors) = (Divisor::new(vectors as u32), WideDivisor::new(vectors));
        (params, blocks)
    }
}

/// The axes longer than 1, in the source's order, merged where both sides allow. None if their
/// count of rows overflows.
fn merged(outer: &[Axis]) -> Option<[Axis; AXES]> {
    outer.iter().try_fold(1, |rows, axis| axis.size.checked_mul(rows))?;
    let mut axes: Vec<Axis> = outer.iter().copied().filter(|axis| axis.size > 1).collect();
    axes.sort_by_key(Axis::order);
    axes.dedup_by(|outer, inner| {
        let continues =
            [outer.from, outer.to] == [inner.from, inner.to].map(|stride| stride.saturating_mul(inner.size));
        inner.size *= if continues { outer.size } else { 1 };
        continues
    });
    Some(std::array::from_fn(|i| axes.get(i).copied().unwrap_or(Axis::UNIT)))
}

/// The fewest vectors that a tile should take of a longer row, given the length of the source's innermost axis.
fn least_tile_vectors(line_bytes: u64, writes_sectors: bool) -> u64 {
    if line_bytes < SHORT_LINE_BYTES {
        // As in a filter with few taps. Lanes that only ran down the rows would each load from another cache line.
        128
    } else if writes_sectors {
        TILE_VECTORS_UNIT
    } else {
        // Each cut splits a sector between two blocks, which is slow to write.
        16
    }
}

/// What the tiles of a transpose must cover.
#[derive(Clone, Copy)]
struct Transpose {
    row_groups: u64,
    group_rows: u64,
    /// The row groups along the source's innermost axis.
    line: u64,
    element_bytes: u64,
    /// The vectors in a row.
    vectors: u64,
    least_tile_vectors: u64,
}

/// The threads of a [`Tile`].
#[derive(Clone, Copy)]
struct Shape {
    height: u64,
    width: u64,
}

impl Transpose {
    /// The shape with the fewest blocks and, among those, the tallest: short reads cost more than short writes.
    fn best_shape(self) -> Shape {
        let shapes = (1..=THREADS.into()).filter_map(|width| self.shape(width));
        shapes.min_by_key(|&shape| self.blocks(shape)).expect("a tile of the least width is tall enough for a line")
    }

    /// The tallest shape with so many threads in a row, if its reads and writes are long enough. One that cuts a
    /// contiguous stretch of the source takes at least a cache line of it, in multiples of half.
    fn shape(self, width: u64) -> Option<Shape> {
        let (most_height, line_groups) =
            (u64::from(THREADS) / width, LINE_BYTES / (self.group_rows * self.element_bytes));
        let unit = if most_height >= line_groups { line_groups / 2 } else { self.line };
        let shape = Shape { height: (most_height / unit * unit).min(self.row_groups), width };
        let taken = self.tile_vectors(shape);
        let is_wide =
            taken >= self.vectors || (taken >= self.least_tile_vectors && taken.is_multiple_of(TILE_VECTORS_UNIT));
        (shape.height > 0 && is_wide).then_some(shape)
    }

    /// The vectors that a tile takes of a row.
    fn tile_vectors(self, shape: Shape) -> u64 {
        shape.width * THREAD_VECTORS as u64 / self.group_rows
    }

    fn blocks(self, shape: Shape) -> u64 {
        self.row_groups.div_ceil(shape.height) * self.vectors.div_ceil(self.tile_vectors(shape))
    }

    fn tile(self, shape: Shape) -> Tile {
        let [height, width, tiles_per_row] =
            [shape.height, shape.width, self.vectors.div_ceil(self.tile_vectors(shape))]
                .map(|n| Divisor::new(n as u32));
        Tile { height, width, tiles_per_row }
    }
}

/// Copies in the workspace of none, one or both of two operands. It prints as a clause that names them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Repack {
    /// For each operand that is copied: its name, its job, and where its copy starts.
    copies: [Option<(&'static str, Job, u64)>; 2],
    /// That of the one launch. Its workspace is the copies.
    pub cost: Cost,
    /// The argument without its addresses. Choosing its tiles takes microseconds, so only a launch that runs does so.
    launch: OnceLock<Box<(Params, Grid)>>,
}

impl Repack {
    /// Also copies an `operand`, into the next so many `bytes` of the workspace. Both copies are of bytes, or neither is.
    pub fn add(&mut self, operand: usize, name: &'static str, job: Job, bytes: u64, target: &Target) {
        self.copies[operand] = Some((name, job, self.cost.bytes));
        let weighted: f64 = self.copies.iter().flatten().map(|(_, job, _)| job.weighted_bytes(target)).sum();
        let us = target.calibration.repack.launch_us + weighted / target.bytes_per_us;
        self.cost = Cost { us, bytes: self.cost.bytes + bytes };
    }

    /// The kernel that it launches, if it copies anything.
    pub fn kernel(&self) -> Option<&'static Entry> {
        let (_, first, _) = self.copies.iter().flatten().next()?;
        let wanted = Spec { pads: first.borders.is_some(), is_for_bytes: first.element_bytes == 1 };
        Some(entry_for(ROWS, |&spec| spec == wanted))
    }

    fn prepare(&self) -> (Params, Grid) {
        let (mut params, mut blocks) = (Params::zeroed(), [0; 2]);
        for (i, (_, job, _)) in self.copies.iter().flatten().enumerate() {
            (params.jobs[i], blocks[i]) = job.for_kernel();
        }
        params.first_blocks = [0, blocks[0] as u32];
        let shared_bytes = params.jobs.iter().map(|job| job.tile.shared_bytes()).fold(0, u32::max);
        (params, Grid { shared_bytes, ..Grid::capped(blocks.iter().sum()) })
    }

    /// Enqueues the copies of the operands at these `addresses`, and returns those that a kernel then reads.
    ///
    /// # Safety
    ///
    /// The operands are as the jobs describe them, and the workspace is as long as planned and overlaps neither. All stay
    /// valid until the launch has run.
    pub unsafe fn enqueue<const N: usize>(
        &self,
        queue: &Queue<'_>,
        mut addresses: [u64; N],
        workspace: u64,
    ) -> Result<[u64; N]> {
        let Some(entry) = self.kernel() else { return Ok(addresses) };
        let (mut params, grid) = **self.launch.get_or_init(|| Box::new(self.prepare()));
        let copied =
            addresses.iter_mut().zip(&self.copies).filter_map(|(address, copy)| Some((address, copy.as_ref()?.2)));
        for (job, (address, offset)) in params.jobs.iter_mut().zip(copied) {
            (job.from, job.to) = (Global::new(*address), Global::new(workspace + offset));
            *address = workspace + offset;
        }
        let borders = self.copies.iter().flatten().next().and_then(|(_, job, _)| job.borders.as_deref());
        // SAFETY: the caller's contract.
        unsafe {
            match borders {
                Some(&borders) => queue.launch(entry, grid, &PaddingParams { copies: params, borders }),
                None => queue.launch(entry, grid, &params),
            }
        }
        .map(|()| addresses)
    }
}

impl fmt::Display for Repack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.copies.iter().flatten().try_for_each(|(name, ..)| write!(f, ", {name} repacked"))
    }
}
