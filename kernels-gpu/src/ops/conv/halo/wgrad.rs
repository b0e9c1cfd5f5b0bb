//! The kernel of wgrad. It is split-K over the positions, and the next launch reduces its partials.
//!
//! A warp has one warp tile for its whole life: some k-vectors of one merged group as rows, and some of its output
//! channels as columns. For each of its tiles of positions, the block copies the input's halo tile and the output's
//! gradient. If it has fewer warp tiles than warps, several warps share each one's k-blocks, as splits of their own.

use super::copy::wait_for_loads;
use super::halo_tile::{HaloTile, Origin, Source};
use super::tiles::Tiles;
use super::{FRAGMENT_COLUMNS, FRAGMENT_ROWS, Shape, Spec, THREADS, WARPS, fill_table};
use crate::gemm::mainloop::mma::accumulators::Accumulators;
use crate::prelude::*;

/// The argument of [`Wgrad`].
///
/// Shared memory starts with a table of windows: a word for each vector in a plane of the gradient's tile, which has
/// whole k-blocks.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The input and the output's gradient.
    pub sources: [Source; 2],
    /// The partials: split × output channel × tap × input channel of a group. There are fewer than 2³¹.
    pub partials: Global<f32>,
    /// The planes of each source that a block holds. The gradient's tile has no halo.
    pub halos: [HaloTile; 2],
    /// The tiles of positions.
    pub tiles: Tiles,
    /// The radices of a block's index, innermost first: channel tiles, the pieces that the input's planes are cut into,
    /// the gradient's pieces, and the blocks that share those planes' warp tiles. The rest is the block's first tile,
    /// which exists.
    pub block_radices: [Divisor; 4],
    /// The radices of a warp tile's index: warp tiles along M and along N, and a channel tile's merged groups.
    pub warp_tile_radices: [Divisor; 3],
    /// The warps that share a warp tile's k-blocks.
    pub k_warps: Divisor,
    /// The channels in a group, of the input and of the gradient.
    pub group_channels: [Divisor; 2],
    /// The taps of the halo tile's window.
    pub taps: Divisor,
    /// The filter's taps, along the width and in all.
    pub filter_taps: [u32; 2],
}

/// The kernel whose warp tile has `MF` × `NF` fragments.
pub struct Wgrad<M, const MF: usize, const NF: usize>(PhantomData<M>);

#[derive(Clone, Copy)]
struct WarpTile {
    merged_group: u32,
    /// The first row and column, counted from the block's first planes.
    origin: [u32; 2],
    /// The warp's index among those that share the k-blocks.
    k_warp: u32,
}

impl<M: Math, const MF: usize, const NF: usize> Kernel for Wgrad<M, MF, NF> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec::Wgrad(Self::SHAPE);
    const TIER: Tier = M::MMA_TIER;
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = Self::SHAPE.resident_blocks(80);

    unsafe fn run(p: Arguments<'_, Params>) {
        let [channel_tiles, input_pieces, gradient_pieces, sharing_blocks] = p.block_radices;
        let [channel_tile, input_piece, gradient_piece, rest] =
            digits(&[channel_tiles, input_pieces, gradient_pieces], thread::block_idx_x());
        let (first_tile, sharing_block) = sharing_blocks.div_rem(rest);
        let (index, k_warp) = p.k_warps.div_rem(sharing_block * WARPS + warp::warp_id());
        let [m, n, merged_group, beyond] = digits(&p.warp_tile_radices, index);
        let warp_tile = WarpTile { merged_group, origin: [m * Self::SHAPE.rows, n * Self::SHAPE.columns], k_warp };
        let (first_merged_group, [input, gradient]) = (channel_tile * p.warp_tile_radices[2].get(), &p.halos);

        fill_table(Shared::base(), gradient.pixels.get(), |position| p.tiles.window_offset(input, position));
        let (mut accumulators, mut tile) = (Accumulators::<M, MF, NF>::ZEROS, first_tile);
        thread::launch_dependents_and_wait();
        while tile < p.tiles.count {
            let origin @ [x, y, z, image] = p.tiles.origin(tile);
            let origins = [p.tiles.halo_origin(origin), Origin { pixel: [x as i32, y as i32, z as i32], image }];
            if tile == first_tile || p.tiles.refills_tables != 0 {
                input.fill_pixel_table(&p.sources[0], origins[0]);
                gradient.fill_pixel_table(&p.sources[1], origins[1]);
            }
            thread::sync_threads();
            input.load::<M>(&p.sources[0], origins[0], first_merged_group, input_piece);
            gradient.load::<M>(&p.sources[1], origins[1], first_merged_group, gradient_piece);
            wait_for_loads::<M>();
            if beyond == 0 {
                Self::multiply(&p, warp_tile, &mut accumulators);
            }
            tile += p.tiles.blocks;
        }
        if beyond == 0 {
            let planes = [input_piece * input.merged_planes.get(), gradient_piece * gradient.merged_planes.get()];
            let warp_tile = WarpTile { merged_group: first_merged_group + merged_group, ..warp_tile };
            Self::store(&p, &accumulators, warp_tile, planes, first_tile * p.k_warps.get() + k_warp);
        }
    }
}

impl<M: Math, const MF: usize, const NF: usize> Wgrad<M, MF, NF> {
    const SHAPE: Shape = Shape::of::<M>(MF, NF);
    const VECTOR_CHANNELS: u32 = Self::SHAPE.vector_channels();
    const IS_F32: bool = Self::VECTOR_CHANNELS == 4;

    /// Accumulates this warp's k-blocks of a tile. The warp tile's merged group is counted within the channel tile.
    ///
    /// Both operands are MN-major. `ldmatrix` transposes 16-bit elements, and f32 are loaded one by one.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The table of windows and both operands are complete in shared memory.
    unsafe fn multiply(p: &Params, warp_tile: WarpTile, accumulators: &mut Accumulators<M, MF, NF>) {
        // Hidden, so that the addresses that follow from it are not held in registers while the operands are copied.
        let lane = opaque(warp::lane_id());
        let ([input, gradient], WarpTile { merged_group, origin, k_warp }) = (&p.halos, warp_tile);
        let within = |channel: u32| channel % Self::VECTOR_CHANNELS * size_of::<M::Element>() as u32;
        let row = |row: u32| {
            let k_vector = p.tiles.k_vector_offset(input, (origin[0] + row) / Self::VECTOR_CHANNELS);
            input.plane(merged_group, 0) + k_vector + within(row)
        };
        let own_channel = if Self::IS_F32 { lane / 4 } else { 0 };
        let mut rows = [[Shared(0); 2]; MF];
        for i in 0..MF {
            let first = i as u32 * FRAGMENT_ROWS + if Self::IS_F32 { own_channel } else { lane & 8 };
            rows[i] = [row(first), row(first + 8)];
        }
        let columns =
            gradient.plane(merged_group, (origin[1] + own_channel) / Self::VECTOR_CHANNELS) + within(own_channel);
        let fragment_pitch = FRAGMENT_COLUMNS / Self::VECTOR_CHANNELS * gradient.plane_pitch;
        let windows_from = |first: u32| {
            let window = |position: u32| (Shared::base() + (first + position) * 4).load::<u32>();
            if Self::IS_F32 { [window(lane % 4), window(lane % 4 + 4)] } else { [window(lane / 16 * 8 + lane % 8); 2] }
        };

        let (k_block, end) = (2 * Self::VECTOR_CHANNELS, gradient.pixels.get());
        let mut first = k_warp * k_block;
        let mut next = windows_from(first.min(end - k_block));
        while first < end {
            let (mut b, own) = ([[0; 2]; NF], first + if Self::IS_F32 { lane % 4 } else { lane % 16 });
            first += p.k_warps.get() * k_block;
            let windows = core::mem::replace(&mut next, windows_from(first.min(end - k_block)));
            for j in 0..NF {
                let at = columns + j as u32 * fragment_pitch + own * gradient.vector_pitch;
                b[j] = if Self::IS_F32 {
                    [at.load(), (at + 4 * gradient.vector_pitch).load()]
                } else {
                    at.load_matrices_transposed()
                };
            }
            for i in 0..MF {
                let at = |word: usize| rows[i][word % 2] + windows[word / 2];
                let a = if Self::IS_F32 {
                    [at(0).load(), at(1).load(), at(2).load(), at(3).load()]
                } else {
                    at(0).load_matrices_transposed()
                };
                accumulators.add_row(i, a, &b);
            }
        }
    }

    /// Stores the accumulators whose row and column are in the same group. The warp tile's merged group is counted
    /// among all, and `planes` are the block's first of the input and of the gradient.
    ///
    /// The shared epilogue would store whole rows, most of whose elements lie between the groups here.
    ///
    /// # Safety
    ///
    /// The partials have this split, and no other warp stores this warp tile of it.
    unsafe fn store(
        p: &Params,
        accumulators: &Accumulators<M, MF, NF>,
        warp_tile: WarpTile,
        planes: [u32; 2],
        split: u32,
    ) {
        /// The group of a column that only pads the warp tile. No row is in it.
        const NO_GROUP: u32 = u32::MAX;
        let (lane, [group_inputs, group_outputs], gradient) = (warp::lane_id(), p.group_channels, &p.sources[1]);
        let (WarpTile { merged_group, origin, .. }, mut columns) = (warp_tile, [[(NO_GROUP, 0); 2]; NF]);
        for j in 0..2 * NF {
            let own = planes[1] * Self::VECTOR_CHANNELS + origin[1] + (j / 2 * 8 + j % 2) as u32 + lane % 4 * 2;
            let channel = merged_group * gradient.merged_channels + own;
            if (own < gradient.merged_channels) & (channel < gradient.channels) {
                let offset = (split * gradient.channels + channel) * p.filter_taps[1] * group_inputs.get();
                columns[j / 2][j % 2] = (group_outputs.div_rem(own).0, offset);
            }
        }
        for i in 0..2 * MF {
            let row = origin[0] + 8 * i as u32 + lane / 4;
            let (plane, tap) = p.taps.div_rem(row / Self::VECTOR_CHANNELS);
            let (group, input) =
                group_inputs.div_rem((planes[0] + plane) * Self::VECTOR_CHANNELS + row % Self::VECTOR_CHANNELS);
            // A folded vector holds taps where another holds groups.
            let (own, group) = if p.sources[0].fold > 1 { (group, 0) } else { (0, group) };
            let (line, x) = p.tiles.taps[0].div_rem(tap);
            let x = x * p.sources[0].fold + own;
            let exists = (plane < p.halos[0].merged_planes.get()) & (own < p.sources[0].fold) & (x < p.filter_taps[0]);
            let to = p.partials.offset(((line * p.filter_taps[0] + x) * group_inputs.get() + input).into());
            for j in 0..2 * NF {
                let (column_group, offset) = columns[j / 2][j % 2];
                let value = accumulators.get(i / 2, j / 2, i % 2 * 2 + j % 2);
                to.offset(offset.into()).store_if(exists & (column_group == group), value);
            }
        }
    }
}
