//! Winograd's transforms, each as a launch of its own.
//!
//! A thread has one channel of one tile. Memory bounds both kernels, so the matrix is a run-time value, and one kernel
//! serves every operand of every pass.

use super::tiles::{Tile, Tiles};
use super::{Points, Spec};
use crate::gemm::epilogue::fusion::{Epilogue, Place};
use crate::prelude::*;

/// The most points along an axis.
pub const MAX_SIDE: usize = 6;
/// The most pixels along an axis of a tile of the result.
const MAX_EXTENT: usize = MAX_SIDE - 2;
const THREADS: u32 = 128;

/// The argument of [`InputTransform`] and [`OutputTransform`]. The grid has a thread for each item, in whole blocks.
///
/// Items go by depth and groups, and then by tiles and channels, or the other way round. Their channels and tiles may
/// go beyond the tensor's. Those count as zeros in an operand, and are skipped in the result.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// Its `output` is the tensor, whether that is read or written.
    pub epilogue: Epilogue,
    /// The values at the points. There are fewer than 2³¹.
    pub points: Global<u8>,
    /// The tensor's tiles.
    pub tiles: Tiles,
    /// The tensor's stride along the depth.
    pub depth_stride: u64,
    /// For each point, the weight of each pixel.
    pub matrix: [[Scalar; MAX_SIDE]; MAX_SIDE],
    /// The radices of an item's index, innermost first.
    pub radices: [Divisor; 3],
    /// The values' strides along the axes of an item's index, and the depth.
    pub strides: [u32; 4],
    /// The values' stride from one point to the next.
    pub point_stride: u32,
    /// The number of items.
    pub items: u32,
    /// Nonzero if tiles are innermost.
    pub tiles_innermost: u32,
    /// The tile of the first item.
    pub first_tile: u32,
    /// The tensor's [`DType`].
    pub dtype: u32,
    /// Nonzero if the epilogue only rounds and stores.
    pub plain: u32,
    /// Nonzero if each row of each tile is one aligned vector of f32.
    pub has_vectors: u32,
}

/// A thread's work.
struct Item<R> {
    tile: Tile,
    /// Its channel, among those of all groups.
    channel: u32,
    /// Its value at the first point.
    first: Global<R>,
}

impl<R: Real> Item<R> {
    fn new<const N: usize>(p: &Params, index: u32) -> Self {
        let at @ [inner, outer, group, depth] = digits(&p.radices, index);
        let (tile, channel) = if p.tiles_innermost != 0 { (inner, outer) } else { (outer, inner) };
        let mut tile = p.tiles.get::<N>(p.first_tile + tile, group, channel);
        tile.offset = tile.offset.wrapping_add(u64::from(depth).wrapping_mul(p.depth_stride));
        let offset = at[0] * p.strides[0] + at[1] * p.strides[1] + at[2] * p.strides[2] + at[3] * p.strides[3];
        Self { tile, channel: group * p.tiles.channels + channel, first: p.points.cast().offset(offset.into()) }
    }

    fn point(&self, p: &Params, index: usize) -> Global<R> {
        self.first.strided(p.point_stride as i32, (index * size_of::<R>()) as i32)
    }

    /// The address of one of the tile's pixels in `tensor`, and whether it lies inside that.
    fn pixel<T: Pod>(&self, p: &Params, tensor: Global<u8>, y: usize, x: usize) -> (Global<T>, bool) {
        let (corner, [width, height]) = (tensor.cast::<T>().offset(self.tile.offset), &p.tiles.axes);
        let address = corner.strided(height.pixel_bytes, y as i32).strided(width.pixel_bytes, x as i32);
        (address, self.tile.row_mask(y as u32) >> x & 1 != 0)
    }

    /// The first `extent` rows and columns of the tile, with zeros for padding.
    ///
    /// # Safety
    ///
    /// `tensor` has the type, sizes and strides in `p`, and no other thread is writing the tile.
    unsafe fn load<const N: usize>(&self, p: &Params, tensor: Global<u8>, extent: usize) -> [[R; N]; N] {
        let mut pixels = [[R::ZERO; N]; N];
        with_summed_element!(R, p.dtype, T => for i in 0..extent * extent {
            let (from, is_inside) = self.pixel::<T>(p, tensor, i / extent, i % extent);
            pixels[i / extent][i % extent] = bytemuck::cast(from.load_if(is_inside).widen());
        });
        pixels
    }
}

/// `matrix × values × matrixᵀ`, where the matrix has `ROWS` rows.
fn transform<R: Real, const N: usize, const ROWS: usize>(
    matrix: impl Fn(usize, usize) -> Scalar,
    values: &[[R; N]; N],
) -> [[R; ROWS]; ROWS] {
    let dot = |row: usize, vector: &[R; N]| {
        let mut sum = R::from_scalar(matrix(row, 0)) * vector[0];
        for i in 1..N {
            sum = R::from_scalar(matrix(row, i)).fma(vector[i], sum);
        }
        sum
    };
    let mut results = [[R::ZERO; ROWS]; ROWS];
    for x in 0..ROWS {
        let column = array::from_fn(|y| dot(x, &values[y]));
        for y in 0..ROWS {
            results[y][x] = dot(y, &column);
        }
    }
    results
}

/// The kernel that takes either operand of the GEMM to `N` × `N` points of `R`.
pub struct InputTransform<R, const N: usize>(PhantomData<R>);

impl<R: Real, const N: usize> Kernel for InputTransform<R, N> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec::InputTransform(Points { side: N, value_bytes: size_of::<R>() });
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = resident_blocks::<R>();

    unsafe fn run(p: Arguments<'_, Params>) {
        let index = thread::block_idx_x() * THREADS + thread::thread_idx_x();
        let item = Item::<R>::new::<N>(&p, index.min(p.items - 1));
        thread::launch_dependents_and_wait();
        if index >= p.items {
            return;
        }
        let pixels = item.load::<N>(&p, p.epilogue.output, N);
        let values = transform::<R, N, N>(|point, pixel| p.matrix[point][pixel], &pixels);
        for i in 0..N * N {
            item.point(&p, i).store(values[i / N][i % N]);
        }
    }
}

/// The kernel that takes the result from `N` × `N` points of `R`, through the epilogue.
pub struct OutputTransform<R, const N: usize>(PhantomData<R>);

impl<R: Real, const N: usize> Kernel for OutputTransform<R, N> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec::OutputTransform(Points { side: N, value_bytes: size_of::<R>() });
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = resident_blocks::<R>();

    unsafe fn run(p: Arguments<'_, Params>) {
        // Backwards, as what the GEMM wrote last is still in L2.
        let index = (thread::grid_dim_x() - 1 - thread::block_idx_x()) * THREADS + thread::thread_idx_x();
        let item = Item::<R>::new::<MAX_EXTENT>(&p, index.min(p.items - 1));
        thread::launch_dependents_and_wait();
        if index >= p.items || item.tile.masks[1] == 0 {
            return;
        }
        let values = array::from_fn(|y| array::from_fn(|x| item.point(&p, y * N + x).load()));
        let mut pixels = transform::<R, N, MAX_EXTENT>(|pixel, point| p.matrix[point][pixel], &values);
        if p.plain == 0 {
            let (epilogue, channel) = (&p.epilogue, u64::from(item.channel));
            let load = |tensor| bytemuck::cast(item.load_results(&p, tensor, N));
            let bias = || {
                let value = with_summed_element!(R, p.dtype, T => {
                    bytemuck::cast(epilogue.bias.cast::<T>().offset(channel).load().widen())
                });
                [value; MAX_EXTENT * MAX_EXTENT]
            };
            let store = |tensor, values| item.store_results(&p, tensor, bytemuck::cast(values), N);
            let place = |_| Place { offset: item.tile.offset, channel };
            let acc = epilogue.affine.apply::<R, _, 1>(p.dtype, bytemuck::cast(pixels), place);
            pixels = bytemuck::cast(epilogue.apply(acc, load, bias, store));
        }
        item.store_results(&p, p.epilogue.output, pixels, N);
    }
}

/// A result's tile has `side - 2` pixels along an axis, or 3 in wgrad.
impl<R: Real> Item<R> {
    /// The tile of a tensor that has the result's strides.
    ///
    /// # Safety
    ///
    /// `tensor` has the result's type, sizes, strides and alignment, and no other thread is writing the tile.
    unsafe fn load_results(&self, p: &Params, tensor: Global<u8>, side: usize) -> [[R; MAX_EXTENT]; MAX_EXTENT] {
        if size_of::<R>() != 4 || p.has_vectors == 0 {
            return self.load(p, tensor, (side - 2).max(3));
        }
        let mut rows = [[0; 4]; MAX_EXTENT];
        for y in 0..side - 2 {
            let (from, is_inside) = self.pixel::<R>(p, tensor, y, 0);
            from.load_words_if(is_inside.into(), side - 2, &mut rows[y]);
        }
        bytemuck::cast(rows)
    }

    /// Rounds and stores the pixels that lie in the result.
    ///
    /// # Safety
    ///
    /// `tensor` has the result's type, sizes, strides and alignment, and no other thread has this item.
    unsafe fn store_results(&self, p: &Params, tensor: Global<u8>, pixels: [[R; MAX_EXTENT]; MAX_EXTENT], side: usize) {
        if size_of::<R>() == 4 && p.has_vectors != 0 {
            for y in 0..side - 2 {
                let (to, is_inside) = self.pixel::<R>(p, tensor, y, 0);
                to.store_words_if(is_inside, side - 2, bytemuck::cast(pixels[y]));
            }
            return;
        }
        let extent = (side - 2).max(3);
        with_summed_element!(R, p.dtype, T => for i in 0..extent * extent {
            let (to, is_inside) = self.pixel::<T>(p, tensor, i / extent, i % extent);
            to.store_if(is_inside, T::narrow(bytemuck::cast(pixels[i / extent][i % extent])));
        });
    }
}

const fn resident_blocks<R>() -> u32 {
    if size_of::<R>() == 4 { 6 } else { 3 }
}
