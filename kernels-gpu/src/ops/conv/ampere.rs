//! Convolution from Ampere on, and in f16 on Turing: an implicit GEMM on the [`mma.sync` mainloop](crate::gemm::mainloop::mma).
//!
//! All threads [gather](crate::ops::conv::gather) both operands in vectors of 16 bytes, and padding arrives as zeros. A
//! block takes tiles in turn, and a tile's first copies start before the epilogue of the tile before.

mod loader;
#[cfg(any(not(one_family), family = "quantized_mma"))]
pub mod quantized;

use self::loader::{FpropLoader, Operands, WgradLoader};
use crate::gemm::epilogue::destination::Destination;
use crate::gemm::epilogue::staging::WARP_BYTES;
use crate::gemm::epilogue::store::{Store, Team};
use crate::gemm::mainloop::mma::layout::Vector;
use crate::gemm::mainloop::mma::{Config, Element, Mma, Shape, ThreadIndex, WarpTile, mainloop, prologue};
use crate::gemm::scheduler::{Schedule, Tile};
use crate::gemm::split_k::Partials;
use crate::ops::conv::gather::{BStrides, Gather};
use crate::prelude::*;
use crate::tile::custom::{Custom, Customizable, Then};
use crate::tile::element;

/// The argument of [`Ampere`]. The grid has at most a block for each tile, with shared memory for its stages.
///
/// Offsets and strides in the operands count vectors, modulo 2³². No operand spans more, and its channels are whole
/// vectors.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result.
    pub destination: Destination,
    /// Where the accumulators go instead, under split-K.
    pub partials: Partials,
    /// The tensor that the window slides over.
    pub a: Global<Vector>,
    /// The filter or, in wgrad, the output's gradient.
    pub b: Global<Vector>,
    /// A's geometry.
    pub gather: Gather,
    /// B's strides.
    pub b_strides: BStrides,
    /// The tiles. A split's length counts vectors or, in wgrad, positions.
    pub schedule: Schedule,
    /// The stages of the pipeline.
    pub stages: u32,
    /// Fills the size up to the alignment.
    pub unused: u32,
}

/// What the planner knows of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// The mainloop.
    pub shape: Shape,
    /// Whether it computes wgrad, and not fprop and dgrad.
    pub is_wgrad: bool,
}

/// The blocks that fit a multiprocessor's registers, given accumulators, two k-blocks of fragments, addresses and, on
/// Turing, a k-tile in flight.
const fn resident_blocks(shape: &Shape) -> u32 {
    const FOR_ADDRESSES: u32 = 56;
    const FOR_THE_EPILOGUE: u32 = 160;
    let [rows, columns] = shape.warp_tile();
    let copies = if matches!(shape.arithmetic, Arithmetic::Tf32x3) { 2 } else { 1 };
    let for_rounding = if matches!(shape.arithmetic, Arithmetic::Tf32) { 8 } else { 0 };
    let fragments = 2 * (rows + columns) * shape.k_block_bytes() / 4 / LANES;
    let in_flight = if shape.is_turing() { shape.stage_bytes() / 4 / (shape.warp_count() * LANES) } else { 0 };
    let wanted = copies * (rows * columns / LANES + fragments) + for_rounding + in_flight + FOR_ADDRESSES;
    REGISTERS / (shape.warp_count() * LANES) / if wanted > FOR_THE_EPILOGUE { wanted } else { FOR_THE_EPILOGUE }
}

/// The kernel on the mainloop `C`.
pub struct Ampere<C, const IS_WGRAD: bool>(PhantomData<C>);

/// The kernel for fprop and dgrad.
pub type Fprop<C> = Ampere<C, false>;
/// The kernel for wgrad.
pub type Wgrad<C> = Ampere<C, true>;

impl<C: Config, const IS_WGRAD: bool> Kernel for Ampere<C, IS_WGRAD> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec { shape: C::SHAPE, is_wgrad: IS_WGRAD };
    const TIER: Tier = C::SHAPE.tier;
    const THREADS: u32 = C::SHAPE.warp_count() * LANES;
    const RESIDENT_BLOCKS: u32 = resident_blocks(&C::SHAPE);
    const PDL: bool = true;

    unsafe fn run(p: Arguments<'_, Params>) {
        thread::launch_dependents_and_wait();
        let tile_at = |index| p.schedule.tile(index, C::SHAPE.tile, &p.destination.pixels, !IS_WGRAD);
        let (mut index, mut acc) = (thread::block_idx_x(), WarpTile::ZEROS);
        loop {
            let (thread, mut next) = (ThreadIndex::current(), None);
            if index < p.schedule.tiles {
                let tile = tile_at(index);
                let operands = Operands::<C>::new(&p, &tile, thread, IS_WGRAD);
                let offsets = operands.offsets(IS_WGRAD);
                match (IS_WGRAD, p.b_strides.is_mn_major != 0) {
                    (true, _) => prologue(&WgradLoader(&p, &operands, &offsets), p.stages, thread),
                    (false, true) => prologue(&FpropLoader::<C, true>(&p, &operands, &offsets), p.stages, thread),
                    (false, false) => prologue(&FpropLoader::<C, false>(&p, &operands, &offsets), p.stages, thread),
                }
                next = Some((tile, operands));
            }
            if index >= thread::grid_dim_x() {
                // Working out the finished tile again frees registers during the mainloop.
                let tile = tile_at(index - thread::grid_dim_x());
                store(&p, &tile, thread).of_filter_gradient(IS_WGRAD).run(&acc, &p.partials, tile.split);
            }
            let Some((tile, operands)) = next else { return };
            if !IS_WGRAD {
                store::<C>(&p, &tile, thread).prefetch();
            }
            let offsets = operands.offsets(IS_WGRAD);
            acc = match (IS_WGRAD, p.b_strides.is_mn_major != 0) {
                (true, _) => mainloop(&WgradLoader(&p, &operands, &offsets), p.stages, thread),
                (false, true) => mainloop(&FpropLoader::<C, true>(&p, &operands, &offsets), p.stages, thread),
                (false, false) => mainloop(&FpropLoader::<C, false>(&p, &operands, &offsets), p.stages, thread),
            };
            index += thread::grid_dim_x();
        }
    }
}

/// A warp's epilogue.
fn store<'a, C: Config>(p: &'a Params, tile: &Tile, thread: ThreadIndex) -> Store<'a, Element<C>, WarpTile<C>> {
    let (shape, team) = (C::SHAPE, team::<C>(p, thread));
    Store::new(&p.destination, team, tile.row, tile.column).skipping(thread.warp_origin(&shape)[1])
}

/// A warp's team. Its staging buffer lies in the last stage, the only one that the next tile's prologue leaves free.
fn team<C: Config>(p: &Params, thread: ThreadIndex) -> Team {
    const { assert!(C::SHAPE.warp_count() * WARP_BYTES <= C::SHAPE.stage_bytes()) };
    let (shape, [warp_m, warp_n]) = (C::SHAPE, thread.warp_index(&C::SHAPE));
    let staging = thread.shared + (p.stages - 1) * shape.stage_bytes() + warp_n * shape.warps[0] * WARP_BYTES;
    Team { staging, barrier: 1 + warp_n, warp: warp_m }
}

impl<T: Math, const M: u32, const N: u32, const K: u32, const WARPS_M: u32, const WARPS_N: u32, const IS_WGRAD: bool>
    Customizable for Ampere<Mma<T, M, N, K, WARPS_M, WARPS_N>, IS_WGRAD>
{
    const DTYPE: Option<DType> = if IS_WGRAD { None } else { Some(<T::Element as element::Element>::DTYPE) };
    type With<F: Custom> = Ampere<Mma<Then<T, F>, M, N, K, WARPS_M, WARPS_N>, IS_WGRAD>;
}
