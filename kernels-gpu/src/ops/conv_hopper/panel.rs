//! How a step's panel of the filter is copied and laid out, which is all that tells the two passes apart.

use super::params::{Params, Tile};
use super::{CHANNELS, ROW_BYTES, SLICE_CHANNELS};
use crate::instr::wgmma::{Descriptor, Matrix};
use crate::instr::{mbarrier::Mbarrier, shared::Shared, tma::TensorMapRef};
use crate::pipeline::consumers::SLICE_BYTES;

/// A step's place in the reduction.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The first channel, within the group.
    pub channel: u32,
    /// The tap, counted through the whole window.
    pub tap: u32,
}

/// A way to read the filter.
pub trait Panel {
    /// The columns that one copy moves if they are the filter's innermost axis, else 0.
    const COPY_COLUMNS: u32;

    /// Starts copying the `columns` of a tile at one step.
    ///
    /// # Safety
    ///
    /// As [`TensorMapRef::load_3d`].
    unsafe fn load(p: &Params, filter: TensorMapRef, to: (Shared, Mbarrier), tile: &Tile, columns: u32, step: Step);

    /// One slice of the panel that lies `offset` bytes after `first`.
    fn slice(first: Shared, offset: u32, slice: u32) -> impl Matrix;
}

/// The forward pass sums along the filter's innermost axis, so a panel has a row for each column of the product.
#[derive(Debug)]
pub struct Forward;

impl Panel for Forward {
    const COPY_COLUMNS: u32 = 0;

    #[inline(always)]
    unsafe fn load(p: &Params, filter: TensorMapRef, (to, done): (Shared, Mbarrier), tile: &Tile, _: u32, step: Step) {
        filter.load_3d(to, done, [step.channel as i32, step.tap as i32, p.destination.channel(tile.column) as i32]);
    }

    #[inline(always)]
    fn slice(first: Shared, offset: u32, slice: u32) -> impl Matrix {
        Descriptor::swizzled_rows(first).advanced(offset).advanced(slice * SLICE_BYTES)
    }
}

/// The data gradient walks the taps backwards and sums along the filter's outermost axis. `wgmma` transposes the panel,
/// which is copied in lines of `SPAN` bytes.
#[derive(Debug)]
pub struct Backward<const SPAN: u32 = ROW_BYTES>;

impl<const SPAN: u32> Panel for Backward<SPAN> {
    const COPY_COLUMNS: u32 = SPAN / 2;

    #[inline(always)]
    unsafe fn load(
        p: &Params,
        filter: TensorMapRef,
        (to, done): (Shared, Mbarrier),
        tile: &Tile,
        columns: u32,
        step: Step,
    ) {
        let (tap, channel) =
            (p.reduction.last_tap - step.tap, tile.column.group * p.reduction.group_inputs + step.channel);
        for copy in 0..columns / Self::COPY_COLUMNS {
            let column = tile.column.index + copy * Self::COPY_COLUMNS;
            filter.load_3d(to + copy * CHANNELS * SPAN, done, [column as i32, tap as i32, channel as i32]);
        }
    }

    #[inline(always)]
    fn slice(first: Shared, offset: u32, slice: u32) -> impl Matrix {
        Descriptor::<SPAN, true>::panels(first, CHANNELS * SPAN)
            .advanced(offset)
            .advanced(slice * SLICE_CHANNELS * SPAN)
    }
}
