//! F(2×2, 3×3) in one launch on the FMA units, for fprop and dgrad.
//!
//! A block has [`TILES`] tiles by [`COLUMNS`] columns, at all 16 points, and half a warp accumulates each point. For
//! each k-tile, a thread transforms one channel of one tile into one of two stages of shared memory, while the block
//! multiplies the other. So a k-tile has one barrier. Each half warp copies its own point of the filter, and needs none
//! for that.
//!
//! It shares only the outer product with the FMA mainloop. That has one GEMM a block and double-buffers both operands,
//! which for 16 GEMMs would take 96 KiB of shared memory.

use super::Spec;
use super::tiles::{Tile, Tiles};
use crate::gemm::epilogue::fusion::{Epilogue, Place};
use crate::gemm::mainloop::fma::outer_product;
use crate::instr::float::fma_f32;
use crate::prelude::*;

/// The tiles of a block.
pub const TILES: u32 = 32;
/// The columns of a block.
pub const COLUMNS: u32 = 64;
/// The channels of a k-tile.
pub const K_TILE: u32 = 8;
/// The points of a tile.
pub const POINTS: u32 = 16;
/// The shared memory of a block, which is all that Turing has.
pub const SHARED_BYTES: u32 = 2 * STAGE_BYTES + POINTS * K_TILE * COLUMNS * 4;
/// For each point along an axis, the weight of each of the filter's taps. Halved, they cannot overflow.
pub const FILTER_MATRIX: [[f64; 3]; 4] = [[0.5, 0.0, 0.0], [0.25, 0.25, 0.25], [0.25, -0.25, 0.25], [0.0, 0.0, 0.5]];

/// What keeps a sum of four pixels from overflowing.
const PIXEL_SCALE: f32 = 0.25;
/// What undoes [`PIXEL_SCALE`], and the halving of the filter along both axes.
const RESULT_SCALE: f32 = 4.0 / PIXEL_SCALE;
const STAGE_BYTES: u32 = POINTS * K_TILE * TILES * 4;
/// The threads that accumulate one point.
const POINT_THREADS: u32 = 16;
/// The channels of the filter that are copied together.
const HALF_K_TILE: usize = K_TILE as usize / 2;
/// The columns that a thread stores.
const THREAD_COLUMNS: usize = (COLUMNS / K_TILE) as usize;

type Vector = [f32; 4];

/// The argument of [`Fused`]. Blocks go by tiles, groups and, innermost, columns, and have [`SHARED_BYTES`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result.
    pub epilogue: Epilogue,
    /// The operand that the window slides over.
    pub a: Global<u8>,
    /// The filter, transformed by [`FILTER_MATRIX`]: groups × channels × points × columns, in whole k-tiles and blocks.
    pub filter: Global<Vector>,
    /// The tiles of A, and of the result.
    pub tiles: [Tiles; 2],
    /// The blocks across a group's columns, and the groups.
    pub radices: [Divisor; 2],
    /// For A and for the result, nonzero if neighbouring lanes take its channels, and not its tiles.
    pub lanes_take_channels: [u32; 2],
    /// The k-tiles that cover a group's channels.
    pub k_tiles: u32,
    /// Nonzero if the epilogue only rounds and stores.
    pub plain: u32,
}

/// The kernel.
pub struct Fused<T>(PhantomData<T>);

impl<T: Element<Acc = f32>> Kernel for Fused<T> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec::Fused(T::DTYPE);
    const THREADS: u32 = POINTS * POINT_THREADS;

    unsafe fn run(p: Arguments<'_, Params>) {
        let stage = |k_tile: u32| Shared::base() + k_tile % 2 * STAGE_BYTES;
        let (block, mut acc) = (Block::new(&p), Accumulators::new());
        let (mut input, mut filter) = (InputLoader::<T>::new(&p, block), FilterLoader::new(&p, block));
        let first = input.load(&p);
        for half in 0..2 {
            FilterLoader::store(half, &filter.load(&p, true));
        }
        input.store(stage(0), &first);

        for k_tile in 1..p.k_tiles + 1 {
            thread::sync_threads();
            let next = input.load(&p);
            for half in 0..2 {
                let next = filter.load(&p, k_tile < p.k_tiles);
                acc.add(stage(k_tile - 1), half);
                warp::sync_warp();
                FilterLoader::store(half, &next);
            }
            input.store(stage(k_tile), &next);
        }
        acc.store::<T>(&p);
    }
}

/// What a block computes.
#[derive(Clone, Copy)]
struct Block {
    tile: u32,
    group: u32,
    column: u32,
}

impl Block {
    fn new(p: &Params) -> Self {
        let (rest, block_n) = p.radices[0].div_rem(thread::block_idx_x());
        let (block_m, group) = p.radices[1].div_rem(rest);
        Self { tile: block_m * TILES, group, column: block_n * COLUMNS }
    }
}

/// A thread's tile in its block, and its channel among [`K_TILE`], in A (0) or the result (1).
fn tile_and_channel(p: &Params, operand: usize) -> (u32, u32) {
    let own = thread::thread_idx_x();
    if p.lanes_take_channels[operand] != 0 { (own / K_TILE, own % K_TILE) } else { (own % TILES, own / TILES) }
}

/// Loads and transforms one channel of one tile of A in each k-tile.
struct InputLoader<T> {
    next: Global<T>,
    /// A bit for each pixel that is no padding.
    mask: u32,
    /// The channels from the next to the group's end.
    left: i32,
    /// The bytes to its first value in a stage: point × channel × tile, swizzled so that a column covers all banks.
    offset: u32,
}

impl<T: Element<Acc = f32>> InputLoader<T> {
    fn new(p: &Params, block: Block) -> Self {
        let (own, channel) = tile_and_channel(p, 0);
        let tile = p.tiles[0].get::<4>(block.tile + own, block.group, channel);
        Self {
            next: p.a.cast().offset(tile.offset),
            mask: tile.row_mask(0) | tile.row_mask(1) << 4 | tile.row_mask(2) << 8 | tile.row_mask(3) << 12,
            left: p.tiles[0].channels as i32 - channel as i32,
            offset: (channel * TILES + (own ^ (4 * channel))) * 4,
        }
    }

    /// Starts loading the next k-tile's pixels, which are zeros beyond the last channel.
    ///
    /// # Safety
    ///
    /// The input is live, with the sizes and strides that `p` gives, and nothing is writing it.
    unsafe fn load(&mut self, p: &Params) -> [[T; 4]; 4] {
        let (mut pixels, [width, height]) = ([[T::zeroed(); 4]; 4], &p.tiles[0].axes);
        let mask = opaque(if self.left > 0 { self.mask } else { 0 });
        for y in 0..4 {
            let row = if y == 0 { self.next } else { self.next.strided(height.pixel_bytes, y as i32) };
            for x in 0..4 {
                let pixel = if x == 0 { row } else { row.strided(width.pixel_bytes, x as i32) };
                pixels[y][x] = pixel.load_if(mask & 1 << (4 * y + x) != 0);
            }
        }
        (self.next, self.left) =
            (self.next.offset(p.tiles[0].channel_stride.wrapping_mul(K_TILE.into())), self.left - K_TILE as i32);
        pixels
    }

    /// Writes the input transform of the `pixels` to a stage.
    ///
    /// # Safety
    ///
    /// Nothing is reading the stage.
    unsafe fn store(&self, stage: Shared, pixels: &[[T; 4]; 4]) {
        let mut rows = [[0.0; 4]; 4];
        for y in 0..4 {
            let [a, b, c, d] = [pixels[y][0].widen(), pixels[y][1].widen(), pixels[y][2].widen(), pixels[y][3].widen()];
            let (b, c) = (b * PIXEL_SCALE, c * PIXEL_SCALE);
            rows[y] = [fma_f32(a, PIXEL_SCALE, -c), b + c, c - b, fma_f32(d, -PIXEL_SCALE, b)];
        }
        for x in 0..4 {
            let [a, b, c, d] = [rows[0][x], rows[1][x], rows[2][x], rows[3][x]];
            let column = [a - c, b + c, c - b, b - d];
            for y in 0..4 {
                (stage + self.offset + (4 * y + x) as u32 * K_TILE * TILES * 4).store(column[y]);
            }
        }
    }
}

/// Copies one vector of each channel of the filter, at the thread's point. It holds the next one's address.
struct FilterLoader(Global<Vector>);

impl FilterLoader {
    fn new(p: &Params, block: Block) -> Self {
        let (own, row_vectors) = (thread::thread_idx_x(), p.radices[0].get() * COLUMNS / 4);
        let first_row = block.group * p.k_tiles * K_TILE * POINTS + own / POINT_THREADS;
        Self(p.filter.offset((first_row * row_vectors + block.column / 4 + own % POINT_THREADS).into()))
    }

    /// Where a vector of the thread's point lies in shared memory, after the stages.
    fn address(channel: usize, vector: u32) -> Shared {
        let point = thread::thread_idx_x() / POINT_THREADS;
        Shared::base() + (point * K_TILE * COLUMNS * 4 + vector * 16) + (2 * STAGE_BYTES + channel as u32 * COLUMNS * 4)
    }

    /// Starts loading the next half of a k-tile, if it `exists`. Otherwise it loads the one before again.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and the half exists at the first call.
    unsafe fn load(&mut self, p: &Params, exists: bool) -> [Vector; HALF_K_TILE] {
        let channel_bytes = (p.radices[0].get() * COLUMNS * POINTS * 4) as i32;
        let first = self.0.strided(if exists { 0 } else { -(HALF_K_TILE as i32) }, channel_bytes);
        let vectors = array::from_fn(|i| first.strided(channel_bytes, i as i32).load());
        self.0 = first.strided(channel_bytes, HALF_K_TILE as i32);
        vectors
    }

    /// # Safety
    ///
    /// No lane is reading that `half` of the k-tile.
    unsafe fn store(half: usize, vectors: &[Vector; HALF_K_TILE]) {
        for i in 0..HALF_K_TILE {
            Self::address(half * HALF_K_TILE + i, thread::thread_idx_x() % POINT_THREADS).store(vectors[i]);
        }
    }
}

/// A thread's accumulators at its point: every fourth vector of the tiles, by every fourth vector of the columns.
struct Accumulators {
    /// By vectors of columns, by columns and by tiles.
    values: [[[f32; 8]; 4]; 4],
    /// Its first vector of the tiles, and of the columns.
    origin: [u32; 2],
}

impl Accumulators {
    /// The columns that pass through the staging buffer at once.
    const SUBTILE_COLUMNS: u32 = 16;
    /// The bytes from one column to the next in the staging buffer. It spreads a tile over all banks.
    const COLUMN_PITCH: u32 = (TILES + 4) * 4;

    fn new() -> Self {
        // Shared memory serves 16 lanes' vectors at once if each lane wants the same as the next, or the next but one.
        let own = thread::thread_idx_x();
        Self { values: Zeroable::zeroed(), origin: [own / 4 % 2 * 2 + own % 2, own / 8 % 2 * 2 + own / 2 % 2] }
    }

    /// Adds the products of a `half` of a k-tile.
    ///
    /// # Safety
    ///
    /// The stage is full, as is that half of the filter.
    unsafe fn add(&mut self, stage: Shared, half: usize) {
        let own = stage + thread::thread_idx_x() / POINT_THREADS * K_TILE * TILES * 4;
        for i in 0..HALF_K_TILE {
            let channel = half * HALF_K_TILE + i;
            let first = own + (self.origin[0] ^ i as u32) * 16 + channel as u32 * TILES * 4;
            let tiles: [Vector; 2] = [(first + half as u32 * 64).load(), (first + (1 - half) as u32 * 64).load()];
            for vector in 0..4 {
                let columns: Vector = (FilterLoader::address(channel, self.origin[1]) + vector as u32 * 64).load();
                outer_product(&mut self.values[vector], columns, bytemuck::cast(tiles), [4, 8]);
            }
        }
    }

    /// Passes the accumulators through a staging buffer, so that each thread has all points of a tile, and applies
    /// the output transform and the epilogue.
    ///
    /// # Safety
    ///
    /// Collective over the block, and the contract of [`Params`] holds.
    unsafe fn store<T: Element<Acc = f32>>(&self, p: &Params) {
        let address = |point: u32, column: u32, tile: u32| {
            Shared::base() + (point * Self::SUBTILE_COLUMNS + column) * Self::COLUMN_PITCH + tile * 4
        };
        let ((own_tile, own_column), results) = (tile_and_channel(p, 1), Results::new(p));
        // The block has its multiprocessor to itself, so nothing would hide a load inside the loop.
        let mut addends = results.load_addends::<T>(p);

        // The count is hidden, so that the loop stays rolled.
        for index in 0..opaque(THREAD_COLUMNS as u32) {
            // Registers can only be named by constants, so every subtile has its own stores.
            for subtile in 0..4 {
                if 2 * subtile as u32 != opaque(index) {
                    continue;
                }
                thread::sync_threads();
                let first = address(thread::thread_idx_x() / POINT_THREADS, 4 * self.origin[1], 4 * self.origin[0]);
                for i in 0..8 {
                    let vector = bytemuck::cast::<_, [Vector; 2]>(self.values[subtile][i / 2])[i % 2];
                    (first + i as u32 / 2 * Self::COLUMN_PITCH + i as u32 % 2 * 64).store(vector);
                }
                thread::sync_threads();
            }
            let first = address(0, index % 2 * K_TILE + own_column, own_tile);
            let mut pixels =
                output_transform(|point| (first + point * Self::SUBTILE_COLUMNS * Self::COLUMN_PITCH).load());
            let store = |tensor, pixels: [f32; 4]| {
                for i in 0..4 {
                    let (to, exists) = results.pixel::<T>(p, tensor, index, i);
                    to.store_if(exists, T::narrow(pixels[i]));
                }
            };
            if p.plain == 0 {
                let [a, b, c, d, bias] = addends[0];
                let residual = |_| [a.widen(), b.widen(), c.widen(), d.widen()];
                pixels = p.epilogue.affine.apply::<f32, 4, 1>(T::DTYPE as u32, pixels, |_| results.place(p, index));
                pixels = p.epilogue.apply(pixels, residual, || [bias.widen(); 4], store);
                for later in 1..THREAD_COLUMNS {
                    addends[later - 1] = addends[later];
                }
            }
            store(p.epilogue.output, pixels);
        }
    }
}

/// The results that a thread stores: one tile's four pixels, in every eighth of the block's columns.
struct Results {
    /// The tile in its first column.
    tile: Tile,
    /// Its first column, within its group.
    column: u32,
    group: u32,
}

impl Results {
    fn new(p: &Params) -> Self {
        let (block, (tile, column)) = (Block::new(p), tile_and_channel(p, 1));
        let (column, group) = (block.column + column, block.group);
        Self { tile: p.tiles[1].get::<2>(block.tile + tile, group, column), column, group }
    }

    /// The address in `tensor` of pixel `i` in the thread's column number `index`, and whether that result exists.
    fn pixel<T: Pod>(&self, p: &Params, tensor: Global<u8>, index: u32, i: usize) -> (Global<T>, bool) {
        let (tiles, [y, x]) = (&p.tiles[1], [i as u32 / 2, i as u32 % 2]);
        let offset = self.tile.offset.wrapping_add(u64::from(index * K_TILE).wrapping_mul(tiles.channel_stride));
        let row = tensor.cast::<T>().offset(offset).strided(tiles.axes[1].pixel_bytes, y as i32);
        let exists = (self.tile.row_mask(y) >> x & 1 != 0) & (self.column + index * K_TILE < tiles.channels);
        (row.strided(tiles.axes[0].pixel_bytes, x as i32), exists)
    }

    /// A place with the image and the channel of the thread's column number `index`, or else of the group's last.
    fn place(&self, p: &Params, index: u32) -> Place {
        let (column, channels) = (self.column + index * K_TILE, p.tiles[1].channels);
        Place { offset: self.tile.offset, channel: (self.group * channels + column.min(channels - 1)).into() }
    }

    /// Starts loading each column's four residuals and its bias.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and none of these results has been stored.
    unsafe fn load_addends<T: Pod>(&self, p: &Params) -> [[T; 5]; THREAD_COLUMNS] {
        let (mut addends, Epilogue { residual, bias, .. }) = ([[T::zeroed(); 5]; THREAD_COLUMNS], p.epilogue);
        if p.plain != 0 {
            return addends;
        }
        for index in 0..THREAD_COLUMNS {
            for i in 0..4 {
                let (from, exists) = self.pixel::<T>(p, residual, index as u32, i);
                addends[index][i] = from.load_if(exists & !residual.is_null());
            }
            let (column, channels) = (self.column + index as u32 * K_TILE, p.tiles[1].channels);
            let from = bias.cast::<T>().offset((self.group * channels + column).into());
            addends[index][4] = from.load_if((column < channels) & !bias.is_null());
        }
        addends
    }
}

/// A tile's four results, given its accumulator at each point.
fn output_transform(acc: impl Fn(u32) -> f32) -> [f32; 4] {
    let along = |[a, b, c, d]: [f32; 4]| [a + b + c, b - c - d];
    let row = |y: u32| along([acc(4 * y), acc(4 * y + 1), acc(4 * y + 2), acc(4 * y + 3)]);
    let rows = [row(0), row(1), row(2), row(3)];
    let column = |x: usize| along([rows[0][x], rows[1][x], rows[2][x], rows[3][x]]);
    let (left, right) = (column(0), column(1));
    [left[0] * RESULT_SCALE, right[0] * RESULT_SCALE, left[1] * RESULT_SCALE, right[1] * RESULT_SCALE]
}
