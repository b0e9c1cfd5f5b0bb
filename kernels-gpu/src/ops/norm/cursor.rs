//! Where a thread's rows lie. It counts like an odometer, as a division for each row would cost more than the row's work.

use super::tile::Tile;
use crate::prelude::*;

/// The most axes that index the rows.
pub const AXES: usize = 4;

/// An inner axis of the rows.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Axis {
    /// Its size, which is under 2³¹.
    pub size: WideDivisor,
    /// The indices from one of a thread's rows to the next: this axis's digit of the splits times the ranks.
    pub hop: u64,
}

/// A tensor of the input's shape. Strides are in bytes, and wrap if they are negative. Every vector is aligned.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tensor {
    /// Its first element, or null if it is absent.
    pub data: Global<u8>,
    /// From one image to the next.
    pub image_stride: u64,
    /// From one column to the next.
    pub column_stride: u64,
    /// Along each inner axis of the rows.
    pub inner_strides: [u64; AXES - 1],
    /// Along their outermost axis.
    pub outer_stride: u64,
    /// From one of a thread's rows to the next, unless an axis wraps.
    pub hop: u64,
    /// From the end of each inner axis back to its start, and one index along the next axis.
    pub wraps: [u64; AXES - 1],
}

/// The order in which a thread visits its rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sweep {
    /// From the first to the last, to reduce them.
    Down,
    /// From the last to the first, to apply the summaries.
    Up,
}

/// One of a thread's rows in `N` tensors, whose vectors have `V` elements.
#[derive(Clone, Copy)]
pub(super) struct Cursor<const N: usize, const V: usize> {
    pub addresses: [Global<u8>; N],
    /// Along each inner axis, from the end at which the sweep starts.
    indices: [u32; AXES - 1],
}

impl<const N: usize, const V: usize> Cursor<N, V> {
    /// At the row where a `sweep` starts.
    pub fn new(tile: &Tile<'_>, tensors: [&Tensor; N], sweep: Sweep) -> Self {
        let mut rest = tile.image_row(if sweep == Sweep::Down { 0 } else { tile.rows.saturating_sub(1) });
        let mut addresses: [_; N] = array::from_fn(|i| {
            let Tensor { data, image_stride, column_stride, .. } = tensors[i];
            data.offset(u64::from(tile.image) * image_stride + u64::from(tile.column) * column_stride)
        });
        let mut indices = [0; AXES - 1];
        for axis in 0..AXES - 1 {
            if Self::uses(tile, axis) {
                let size = &tile.tiling.axes[axis].size;
                let (outer, index) = size.div_rem(rest);
                for i in 0..N {
                    addresses[i] = addresses[i].offset(u64::from(index as u32) * tensors[i].inner_strides[axis]);
                }
                (rest, indices[axis]) =
                    (outer, if sweep == Sweep::Down { index } else { size.get() - 1 - index } as u32);
            }
        }
        Self { addresses: array::from_fn(|i| addresses[i].offset(rest.wrapping_mul(tensors[i].outer_stride))), indices }
    }

    /// Moves to the sweep's next row, which may be past its end.
    pub fn advance(&mut self, tile: &Tile<'_>, tensors: [&Tensor; N], sweep: Sweep) {
        let (mut hops, mut carry) = (array::from_fn::<_, N, _>(|i| tensors[i].hop), false);
        for axis in 0..AXES - 1 {
            if Self::uses(tile, axis) {
                let (Axis { size, hop }, index) = (&tile.tiling.axes[axis], &mut self.indices[axis]);
                *index += *hop as u32 + u32::from(carry);
                carry = *index >= size.get() as u32;
                if carry {
                    *index -= size.get() as u32;
                    hops = array::from_fn(|i| hops[i].wrapping_add(tensors[i].wraps[axis]));
                }
            }
        }
        for i in 0..N {
            self.addresses[i] =
                self.addresses[i].offset(if sweep == Sweep::Down { hops[i] } else { hops[i].wrapping_neg() });
        }
    }

    fn uses(tile: &Tile<'_>, axis: usize) -> bool {
        if V > 1 { axis == 0 } else { (axis as u32) < tile.tiling.inner_axes }
    }
}
