//! Copies rows of any strides into whole vectors of 16 bytes, which it fills up with zeros.
//!
//! A thread moves [`THREAD_VECTORS`] vectors, and issues all of its loads before it uses one. Lanes follow the source:
//!
//! - Where a row's elements lie closest, the copy is *direct*: lanes take consecutive vectors and store them as they
//!   are.
//! - Where the rows do, it is a *transpose*: lanes take consecutive *row groups* of 1 or [`THREAD_VECTORS`] rows, and
//!   the block transposes its tile in shared memory, so that stores are whole cache lines too.
//!
//! The kind of copy and the width of the loads are run-time values that all threads of a block share. So one kernel
//! serves every type of 16 bits or more, and one launch two different copies. Bytes take twice the registers, and so a
//! kernel of their own.
//!
//! [`PaddingRepack`] also pads the first of them, by reading some elements more than once.

use crate::ops::border::Border;
use crate::prelude::*;

/// Threads in a block.
pub const THREADS: u32 = 256;
/// The vectors that a thread moves.
pub const THREAD_VECTORS: usize = 4;
/// The most axes that index the rows.
pub const AXES: usize = 5;
/// The size of a vector.
pub const VECTOR_BYTES: u32 = 16;

type Vector = [u32; 4];

/// The argument of [`Repack`]. The grid has the second job's blocks, then the first's.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// What to copy. No destination overlaps a source or the other destination.
    pub jobs: [Job; 2],
    /// The first block of each.
    pub first_blocks: [u32; 2],
}

/// The argument of [`PaddingRepack`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PaddingParams {
    /// The copies. The first job's sizes are those of its padded destination.
    pub copies: Params,
    /// The first job's padding.
    pub borders: Borders,
}

/// Which element of the source each index of the destination holds.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Borders {
    /// Along each of the axes that index the row groups. One along which a group has several rows has none.
    pub axes: [Border<i32>; AXES],
    /// Along a row. If it has one, the copy is direct, a load is one element, and [`Job::load_stride`] is under 2³¹.
    pub row: Border<i32>,
}

/// One copy. Strides are in bytes, and every access that they lead to is aligned.
///
/// A direct copy has a block for each `THREADS * THREAD_VECTORS` vectors, and a transpose one for each tile.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    /// The source.
    pub from: Global<u8>,
    /// The destination.
    pub to: Global<u8>,
    /// For each axis, the strides in the source and in the destination.
    pub strides: [[u64; 2]; AXES],
    /// From one load of a row to the next, in the source.
    pub load_stride: u64,
    /// In a transpose, from one of a thread's vectors to its next, in the destination.
    pub iteration_stride: u64,
    /// [`Self::vectors`], as a divisor of 64-bit numbers.
    pub wide_vectors: WideDivisor,
    /// The sizes of the axes that index the row groups, innermost first, and then ones.
    pub sizes: [Divisor; AXES],
    /// The number of row groups, which is the product of the sizes.
    pub row_groups: u32,
    /// The rows in a row group: 1, or [`THREAD_VECTORS`] that are contiguous in the source. 0 for a direct copy.
    pub group_rows: u32,
    /// What one load takes of a row: an element or, in a direct copy, several contiguous ones.
    pub load_bytes: u32,
    /// The loads that fill a vector.
    pub vector_loads: u32,
    /// The loads in a row of the source.
    pub loads: u32,
    /// The vectors in a row of the destination, at most 2³⁰.
    pub vectors: Divisor,
    /// The tile of a transpose.
    pub tile: Tile,
}

/// A block's share of a transpose, as a grid of at most [`THREADS`] threads.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    /// The threads down the tile, one for each row group.
    pub height: Divisor,
    /// The tiles that cover a row.
    pub tiles_per_row: Divisor,
    /// The threads along a row group. Each has one vector of every row, or [`THREAD_VECTORS`] vectors of the only row.
    pub width: Divisor,
}

impl Tile {
    /// The shared memory of a block.
    pub const fn shared_bytes(self) -> u32 {
        self.height.get() * self.cells_per_group() * VECTOR_BYTES
    }

    /// The 16-byte cells of a row group. The first holds its destination, which makes the count odd, so that a column
    /// covers all banks.
    const fn cells_per_group(self) -> u32 {
        1 + THREAD_VECTORS as u32 * self.width.get()
    }

    fn head(self, group: u32) -> Shared {
        Shared::base() + group * self.cells_per_group() * VECTOR_BYTES
    }

    fn cell(self, group: u32, i: u32, column: u32) -> Shared {
        self.head(group) + (1 + i * self.width.get() + column) * VECTOR_BYTES
    }
}

/// What one load reads.
trait Load: Pod {
    /// # Safety
    ///
    /// As [`Global::load`].
    unsafe fn load(from: Global<u8>) -> Self {
        from.cast().load()
    }
}

impl Load for u16 {}
impl Load for u32 {}
impl<T, const N: usize> Load for [T; N] where Self: Pod {}
impl Load for u8 {
    unsafe fn load(from: Global<u8>) -> Self {
        from.load_byte()
    }
}

/// What the planner knows of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    /// Whether it also pads.
    pub pads: bool,
    /// Whether it is for elements of 8 bits.
    pub is_for_bytes: bool,
}

/// The kernel.
pub struct Repack<const BYTES: bool>;

impl<const BYTES: bool> Kernel for Repack<BYTES> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec { pads: false, is_for_bytes: BYTES };
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = if BYTES { 2 } else { 4 };

    unsafe fn run(p: Arguments<'_, Params>) {
        Self::copy_both(&p, None);
    }
}

/// The kernel that also pads. It is a row of its own, so that plain copies pay nothing for that.
pub struct PaddingRepack<const BYTES: bool>;

impl<const BYTES: bool> Kernel for PaddingRepack<BYTES> {
    type Params = PaddingParams;
    type Spec = Spec;
    const SPEC: Spec = Spec { pads: true, is_for_bytes: BYTES };
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    /// With as many as [`Repack`], the borders would spill.
    const RESIDENT_BLOCKS: u32 = if BYTES { 2 } else { 3 };

    unsafe fn run(p: Arguments<'_, PaddingParams>) {
        Repack::<BYTES>::copy_both(&p.copies, Some(&p.borders));
    }
}

impl<const BYTES: bool> Repack<BYTES> {
    /// # Safety
    ///
    /// As [`Kernel::run`]. Any `borders` are those of the first job.
    unsafe fn copy_both(p: &Params, borders: Option<&Borders>) {
        // Backwards, so that what the next kernel reads first is still in L2.
        let block = thread::grid_dim_x() - 1 - thread::block_idx_x();
        // Each job has code of its own, as an argument that is indexed at run time would move to local memory.
        if block < p.first_blocks[1] {
            Self::copy(&p.jobs[0], borders, block - p.first_blocks[0]);
        } else {
            Self::copy(&p.jobs[1], None, block - p.first_blocks[1]);
        }
    }

    /// # Safety
    ///
    /// Collective over the block. The job is one of the launch's, whose operands hold what it describes,
    /// and `block` is one of its blocks.
    unsafe fn copy(job: &Job, borders: Option<&Borders>, block: u32) {
        if job.group_rows == 0 {
            Self::copy_directly(job, borders, block)
        } else {
            Self::transpose(job, borders, block)
        }
    }

    /// # Safety
    ///
    /// The job is one of the launch's, whose operands hold what it describes, and `block` is one of its blocks.
    unsafe fn copy_directly(job: &Job, borders: Option<&Borders>, block: u32) {
        let (top, left) = job.wide_vectors.div_rem(u64::from(block) * u64::from(THREADS) * THREAD_VECTORS as u64);
        let (mut sources, mut targets) = ([Source::NONE; THREAD_VECTORS], [Global::<Vector>::new(0); THREAD_VECTORS]);
        for i in 0..THREAD_VECTORS {
            let (below, vector) = job.vectors.div_rem(left as u32 + i as u32 * THREADS + thread::thread_idx_x());
            if top as u32 + below < job.row_groups {
                let [from, to] = job.locate(top as u32 + below, borders);
                (sources[i], targets[i]) = (job.source(from, vector), to.cast().offset(vector.into()));
            }
        }
        thread::launch_dependents_and_wait();
        let read = |border| match job.load_bytes {
            1 if BYTES => job.read_vectors::<u8, 16>(sources, border),
            2 if !BYTES => job.read_vectors::<u16, 8>(sources, border),
            4 => job.read_vectors::<u32, 4>(sources, border),
            8 => job.read_vectors::<[u32; 2], 2>(sources, border),
            _ => job.read_vectors::<Vector, 1>(sources, None),
        };
        let vectors = match borders {
            Some(Borders { row, .. }) if row.is_some() => read(Some(row)),
            _ => read(None),
        };
        for i in 0..THREAD_VECTORS {
            if !targets[i].is_null() {
                targets[i].store(vectors[i]);
            }
        }
    }

    /// # Safety
    ///
    /// Collective over the block, which has [`Tile::shared_bytes`].
    /// The job is one of the launch's, whose operands hold what it describes, and `block` is one of its blocks.
    unsafe fn transpose(job: &Job, borders: Option<&Borders>, block: u32) {
        let (tile, width) = (job.tile, job.tile.width.get());
        let (tile_row, tile_column) = tile.tiles_per_row.div_rem(block);
        // The vectors from one of a thread's to its next.
        let spread = if job.group_rows == 1 { width } else { 0 };
        let (top, left) = (tile_row * tile.height.get(), tile_column * (width + (THREAD_VECTORS as u32 - 1) * spread));
        let row_groups = tile.height.get().min(job.row_groups - top);

        let (column, group) = tile.height.div_rem(thread::thread_idx_x());
        let [from, to] = job.locate(top + group.min(row_groups - 1), borders);
        let sources = core::array::from_fn(|i| job.source(from, left + column + i as u32 * spread));
        thread::launch_dependents_and_wait();
        if column < width && group < row_groups {
            let vectors = match (job.group_rows, job.load_bytes) {
                (1, _) if BYTES => job.read_vectors::<u8, 16>(sources, None),
                _ if BYTES => job.read_group::<u8, 16>(sources[0]),
                (1, 2) => job.read_vectors::<u16, 8>(sources, None),
                (1, 4) => job.read_vectors::<u32, 4>(sources, None),
                (1, _) => job.read_vectors::<[u32; 2], 2>(sources, None),
                (_, 2) => job.read_group::<u16, 8>(sources[0]),
                _ => job.read_group::<u32, 4>(sources[0]),
            };
            for i in 0..THREAD_VECTORS {
                tile.cell(group, i as u32, column).store(vectors[i]);
            }
            if column == 0 {
                tile.head(group).store(to);
            }
        }
        thread::sync_threads();

        for round in 0..THREAD_VECTORS as u32 {
            let (line, column) = tile.width.div_rem(round * THREADS + thread::thread_idx_x());
            let (group, i) = (line / THREAD_VECTORS as u32, line % THREAD_VECTORS as u32);
            if group < row_groups && left + column + i * spread < job.vectors.get() {
                let to = tile.head(group).load::<Global<u8>>().offset(u64::from(i) * job.iteration_stride);
                to.cast::<Vector>().offset((left + column).into()).store(tile.cell(group, i, column).load());
            }
        }
    }
}

/// Where one vector is loaded from.
#[derive(Clone, Copy)]
struct Source {
    first: Global<u8>,
    /// The loads that the row has from there on.
    left: u32,
}

impl Source {
    const NONE: Self = Self { first: Global::new(0), left: 0 };
}

impl Job {
    /// Where a row group starts, in the source and in the destination.
    fn locate(&self, group: u32, borders: Option<&Borders>) -> [Global<u8>; 2] {
        /// Most copies have no more axes.
        const USUAL: usize = 2;
        let (mut rest, mut from, mut to) = (group, self.from, self.to);
        for axis in 0..AXES {
            // An axis with a border may have one index, and still lie between longer ones.
            if axis == USUAL && borders.is_none() && self.sizes[axis].get() == 1 {
                break;
            }
            let (outer, index) = self.sizes[axis].div_rem(rest);
            let source = borders.map_or(index, |borders| borders.axes[axis].source(index as i32) as u32);
            from = from.offset(u64::from(source) * self.strides[axis][0]);
            to = to.offset(u64::from(index) * self.strides[axis][1]);
            rest = outer;
        }
        [from, to]
    }

    fn source(&self, row: Global<u8>, vector: u32) -> Source {
        let load = vector * self.vector_loads;
        Source {
            first: row.offset(u64::from(load).wrapping_mul(self.load_stride)),
            left: self.loads.saturating_sub(load),
        }
    }

    /// Makes the `N` loads of a vector, along a row that may have a `border`, or gives zeros past the row's end.
    ///
    /// # Safety
    ///
    /// `at` comes from [`Self::source`] for a row group of this job, and the kernel before has ended.
    /// An `M` is [`Self::load_bytes`] of each row of the group.
    unsafe fn read<M: Load, const N: usize>(&self, at: Source, border: Option<&Border<i32>>) -> [M; N] {
        let (mut loads, mut from) = ([M::zeroed(); N], at.first);
        for i in 0..N {
            if (i as u32) < at.left {
                let first = (self.loads - at.left) as i32;
                let padded = |border: &Border<i32>| border.source(first + i as i32) - first;
                let from = border.map_or(from, |border| at.first.strided(padded(border), self.load_stride as i32));
                loads[i] = M::load(from);
            }
            from = from.offset(self.load_stride);
        }
        loads
    }

    /// A vector from each source.
    ///
    /// # Safety
    ///
    /// The sources come from [`Self::source`], the kernel before has ended, and an `M` has [`Self::load_bytes`].
    unsafe fn read_vectors<M: Load, const N: usize>(
        &self,
        sources: [Source; THREAD_VECTORS],
        border: Option<&Border<i32>>,
    ) -> [Vector; THREAD_VECTORS] {
        let mut vectors = [[M::zeroed(); N]; THREAD_VECTORS];
        for i in 0..THREAD_VECTORS {
            vectors[i] = self.read(sources[i], border);
        }
        bytemuck::cast(vectors)
    }

    /// The same vector of each row of a row group, whose elements are `T`.
    ///
    /// # Safety
    ///
    /// `source` comes from [`Self::source`] for a row group of this job, and the kernel before has ended.
    unsafe fn read_group<T: Pod, const N: usize>(&self, source: Source) -> [Vector; THREAD_VECTORS] {
        let columns: [[T; THREAD_VECTORS]; N] = self.read(source, None);
        let mut rows = [[T::zeroed(); N]; THREAD_VECTORS];
        for row in 0..THREAD_VECTORS {
            for i in 0..N {
                rows[row][i] = columns[i][row];
            }
        }
        bytemuck::cast(rows)
    }
}
