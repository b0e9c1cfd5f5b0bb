//! Applies a [user's function](crate::tile::custom) to a result where it lies, for the plans whose kernels it is
//! not compiled into. Only a user's crate has such a kernel.

use crate::prelude::*;
use crate::tile::custom::{BuiltIn, Custom, Customizable};

/// The elements whose loads a thread has in flight together.
pub const BATCH: usize = 4;

/// The argument of [`Pointwise`]. Any grid covers the result.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result.
    pub output: Global<u8>,
    /// Another tensor with its strides, which is added afterwards, or null.
    pub residual: Global<u8>,
    /// The function's parameters.
    pub parameters: Global<f32>,
    /// The factor of the residual.
    pub beta: Scalar,
    /// The result's elements.
    pub elements: u64,
    /// Its sizes, from the axis with the least stride on. Axes that need not be told apart are merged.
    pub sizes: [WideDivisor; 4],
    /// The strides of those axes and of the outermost.
    pub strides: [u64; 5],
    /// The axes but the outermost.
    pub inner_axes: u32,
    /// Which of all the axes has the channels.
    pub channel_axis: u32,
}

impl Params {
    /// The offset and the channel of an element.
    fn place(&self, mut index: u64) -> [u64; 2] {
        let (mut offset, mut channel) = (0, 0);
        for axis in 0..5 {
            let is_inner = axis < 4 && (axis as u32) < self.inner_axes;
            let (rest, coordinate) = if is_inner { self.sizes[axis].div_rem(index) } else { (0, index) };
            (index, offset) = (rest, offset + coordinate * self.strides[axis]);
            if axis as u32 == self.channel_axis {
                channel = coordinate;
            }
        }
        [offset, channel]
    }
}

/// The kernel for a result of `T`, and the function `F`.
pub struct Pointwise<T, F = BuiltIn>(PhantomData<(T, F)>);

impl<T: Packed> Customizable for Pointwise<T> {
    const DTYPE: Option<DType> = Some(T::DTYPE);
    type With<F: Custom> = Pointwise<T, F>;
}

impl<T: Packed, F: Custom> Kernel for Pointwise<T, F> {
    type Params = Params;
    type Spec = ();
    const SPEC: () = ();
    const THREADS: u32 = 256;
    const PDL: bool = true;

    unsafe fn run(p: Arguments<'_, Params>) {
        thread::launch_dependents_and_wait();
        let (output, residual, threads) = (p.output.cast::<T>(), p.residual.cast::<T>(), u64::from(Self::THREADS));
        let per_block = threads * BATCH as u64;
        let mut first = u64::from(thread::block_idx_x()) * per_block + u64::from(thread::thread_idx_x());
        while first < p.elements {
            let loaded: [_; BATCH] = array::from_fn(|i| {
                let index = first + i as u64 * threads;
                let ([offset, channel], exists) = (p.place(index.min(p.elements - 1)), index < p.elements);
                let addend = residual.offset(offset).load_if(exists & !residual.is_null());
                (offset, exists, output.offset(offset).load_if(exists), addend, F::load(p.parameters, channel, exists))
            });
            for i in 0..BATCH {
                let (offset, exists, x, addend, parameters) = loaded[i];
                let y = f32::from_scalar(p.beta).fma(addend.widen(), F::apply(x.widen(), parameters));
                output.offset(offset).store_if(exists, T::narrow(y));
            }
            first += u64::from(thread::grid_dim_x()) * per_block;
        }
    }
}
