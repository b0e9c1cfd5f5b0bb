//! Fprop and dgrad of 8-bit operands, on the same loader and mainloop.
//!
//! The filter is K-major, as `ldmatrix` transposes no bytes, and there is one split. The operands' formats are run-time
//! values, each pair with a mainloop of its own.

use super::loader::{FpropLoader, Operands};
use super::{Params, Spec, team};
use crate::gemm::epilogue::quantized::Quantized;
use crate::gemm::epilogue::store::quantized::QuantizedStore;
use crate::gemm::mainloop::mma::layout::{Major, TileCopy};
use crate::gemm::mainloop::mma::{Config, Loader, Shape, ThreadIndex, WarpTile, mainloop, prologue};
use crate::gemm::scheduler::Tile;
use crate::prelude::*;
use crate::tile::math::with_pair;

/// The kernel on the mainloop `C`.
pub struct Fprop<C>(PhantomData<C>);

impl<C: Config> Kernel for Fprop<C> {
    type Params = Quantized<Params>;
    type Spec = Spec;
    const SPEC: Spec = Spec { shape: C::SHAPE, is_wgrad: false };
    const TIER: Tier = C::SHAPE.tier;
    const THREADS: u32 = C::SHAPE.warp_count() * LANES;
    // On Turing, or beside more than 32 accumulators, the epilogue needs all the registers that a thread can have.
    const RESIDENT_BLOCKS: u32 =
        if C::SHAPE.is_turing() || C::SHAPE.tile[0] * C::SHAPE.tile[1] > 32 * Self::THREADS { 2 } else { 3 };
    const PDL: bool = true;

    unsafe fn run(arguments: Arguments<'_, Self::Params>) {
        let (p, quantization) = arguments.parts();
        let tile_at = |index| p.schedule.tile(index, C::SHAPE.tile, &p.destination.pixels, true);
        let store = |tile: &Tile, thread: ThreadIndex| {
            QuantizedStore::<C::Math, _>::new(
                (&p.destination, quantization),
                team::<C>(p, thread),
                tile.row,
                tile.column,
            )
            .skipping(thread.warp_origin(&C::SHAPE)[1])
        };
        let (mut index, mut acc) = (thread::block_idx_x(), WarpTile::<C>::ZEROS);
        thread::launch_dependents_and_wait();
        loop {
            let thread = ThreadIndex::current();
            if index < p.schedule.tiles {
                let operands = Operands::<C>::new(p, &tile_at(index), thread, false);
                prologue(&FpropLoader::<C, false>(p, &operands, &operands.offsets(false)), p.stages, thread);
            }
            if index >= thread::grid_dim_x() {
                let store = store(&tile_at(index - thread::grid_dim_x()), thread);
                store.prepare();
                quantization.record_amax(store.run(&acc));
            }
            if index >= p.schedule.tiles {
                return;
            }
            // Working out the tile again frees registers during the epilogue.
            let (thread, tile) = (ThreadIndex::current(), tile_at(warp::shuffle(index, 0)));
            let operands = Operands::<C>::new(p, &tile, thread, false);
            store(&tile, thread).prefetch(0);
            let loader = &FpropLoader(p, &operands, &operands.offsets(false));
            acc = with_pair!(C::Math, quantization.pair(), Self::multiply(loader, p.stages, thread));
            index += thread::grid_dim_x();
        }
    }
}

impl<C: Config> Fprop<C> {
    /// The [`mainloop`] on the formats of the pair `P`.
    ///
    /// # Safety
    ///
    /// As for that.
    unsafe fn multiply<P: Math>(loader: &FpropLoader<'_, C, false>, stages: u32, thread: ThreadIndex) -> WarpTile<C> {
        mainloop(&As(loader, PhantomData::<P>), stages, thread).cast()
    }
}

/// A loader whose k-tiles are multiplied as `P`. It is its own [`Config`].
struct As<'a, L, P>(&'a L, PhantomData<P>);

impl<L: Loader, P: Math> Config for As<'_, L, P> {
    type Math = P;
    const SHAPE: Shape = L::Config::SHAPE;
}

impl<L: Loader, P: Math> Loader for As<'_, L, P> {
    type Config = Self;
    type KTile = L::KTile;
    const MAJORS: [Major; 2] = L::MAJORS;

    fn k_tiles(&self) -> u32 {
        self.0.k_tiles()
    }

    fn k_tile(&self, index: u32) -> L::KTile {
        self.0.k_tile(index)
    }

    unsafe fn copy_a(&self, k_tile: &L::KTile, to: TileCopy) {
        self.0.copy_a(k_tile, to);
    }

    unsafe fn copy_b(&self, k_tile: &L::KTile, to: TileCopy) {
        self.0.copy_b(k_tile, to);
    }
}
