//! im2col: copies the window of each output position into a row of a matrix, with zeros for padding.
//!
//! A thread has the same 16 bytes of a few neighbouring rows, so it finds its columns' taps once. Lanes go along a
//! row. They store whole cache lines, and find the pixels that neighbouring windows share in L1.

use crate::prelude::*;

/// One spatial axis. Its pixels, with their padding, number under 2³¹.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Axis {
    /// The input's stride in elements.
    pub input_stride: u64,
    /// The input's size.
    pub pixels: u32,
    /// The pixels by which the first window starts before the input, modulo 2³².
    pub padding: u32,
    /// The pixels from one window to the next.
    pub stride: u32,
    /// The pixels from one tap to the next, modulo 2³², so that a window may run backwards.
    pub dilation: u32,
}

/// The argument of [`Im2col`]. The grid has a thread for each vector of every `thread_rows` rows, under 2³¹ in all.
///
/// Arrays of three go along the width, height and depth. Columns go by *inner* channels, by taps and, outermost, by
/// *outer* channels, so that they can follow a filter of either layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The input tensor.
    pub input: Global<u8>,
    /// The matrix, whose rows are packed.
    pub matrix: Global<[u32; 4]>,
    /// The window.
    pub axes: [Axis; 3],
    /// The input's stride in elements from one image to the next.
    pub image_stride: u64,
    /// The input's strides in elements along inner and outer channels.
    pub channel_strides: [u64; 2],
    /// The output's sizes.
    pub positions: [Divisor; 3],
    /// The filter's sizes.
    pub taps: [Divisor; 3],
    /// The number of inner channels.
    pub inner_channels: Divisor,
    /// The 16-byte vectors in a row.
    pub vectors: Divisor,
    /// The output positions of all images.
    pub rows: u32,
    /// The elements of a window, over all groups. Zeros fill the rest of a row's last vector.
    pub columns: u32,
    /// The rows that one thread copies.
    pub thread_rows: u32,
    /// Fills the size up to the alignment.
    pub unused: u32,
}

/// The kernel for elements of `T`'s size, which is its [`Kernel::Spec`]. `N` of them make a vector.
pub struct Im2col<T, const N: usize>(PhantomData<T>);

impl<T: Pod, const N: usize> Kernel for Im2col<T, N> {
    type Params = Params;
    type Spec = usize;
    const SPEC: usize = size_of::<T>();
    const PDL: bool = true;
    const THREADS: u32 = 128;
    const RESIDENT_BLOCKS: u32 = 6;

    unsafe fn run(p: Arguments<'_, Params>) {
        let (batch, vector) = p.vectors.div_rem(thread::block_idx_x() * Self::THREADS + thread::thread_idx_x());
        let columns: [Point; N] = array::from_fn(|i| Point::of_column(&p, vector * N as u32 + i as u32));

        thread::launch_dependents_and_wait();
        for row in batch * p.thread_rows..p.rows.min((batch + 1) * p.thread_rows) {
            let (corner, mut values) = (Point::of_row(&p, row), [T::zeroed(); N]);
            for i in 0..N {
                let mut exists = vector * (N as u32) + (i as u32) < p.columns;
                for axis in 0..3 {
                    // A pixel before the input has wrapped, so one comparison finds both sides.
                    exists &= corner.pixel[axis].wrapping_add(columns[i].pixel[axis]) < p.axes[axis].pixels;
                }
                values[i] = p.input.cast::<T>().offset(corner.offset.wrapping_add(columns[i].offset)).load_if(exists);
            }
            let to = p.matrix.offset(u64::from(row) * u64::from(p.vectors.get()) + u64::from(vector));
            to.store(bytemuck::cast(values));
        }
    }
}

/// What a row or a column adds to the place of an element in the input. Both fields wrap.
#[derive(Clone, Copy)]
struct Point {
    pixel: [u32; 3],
    /// In elements.
    offset: u64,
}

impl Point {
    fn of_row(p: &Params, row: u32) -> Self {
        let position = digits(&p.positions, row);
        let pixel = |i: usize| (position[i] * p.axes[i].stride).wrapping_sub(p.axes[i].padding);
        Self::new(p, [pixel(0), pixel(1), pixel(2)], u64::from(position[3]) * p.image_stride)
    }

    fn of_column(p: &Params, column: u32) -> Self {
        let (rest, inner) = p.inner_channels.div_rem(column);
        let tap = digits(&p.taps, rest);
        let pixel = |i: usize| tap[i].wrapping_mul(p.axes[i].dilation);
        let channel = u64::from(tap[3]).wrapping_mul(p.channel_strides[1]);
        Self::new(p, [pixel(0), pixel(1), pixel(2)], channel.wrapping_add(u64::from(inner) * p.channel_strides[0]))
    }

    /// This `pixel` of the image or the channel that starts at `offset`.
    fn new(p: &Params, pixel: [u32; 3], mut offset: u64) -> Self {
        for i in 0..3 {
            offset = offset.wrapping_add((pixel[i] as i32 as u64).wrapping_mul(p.axes[i].input_stride));
        }
        Self { pixel, offset }
    }
}
