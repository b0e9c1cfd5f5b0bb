//! The kernel that streams the tensors. A launch reduces, applies, or does both with a merge between.

use super::cursor::{Sweep, Tensor};
use super::layer::{self, Channel, Layer};
use super::team::Team;
use super::tile::{Tile, Tiling};
use super::{Pass, Pipeline, Scratch, THREADS};
use crate::gemm::epilogue::activation::Function;
use crate::instr::cluster;
use crate::prelude::*;

/// The most tensors that a pass reads.
pub const INPUTS: usize = 3;
/// The partials that a lane has in flight from shared memory.
const BATCH: usize = 4;

/// What the planner knows of a kernel of this kind.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// The elements in a vector.
    pub vector: u32,
    /// The rows that a thread has in flight.
    pub rows_ahead: u32,
    /// The fewest rows that its ring may hold, unless it holds all of a thread's.
    pub least_ring_rows: u32,
    /// The shared memory besides the ring, in a launch that does not reduce and in one that does.
    pub scratch_bytes: [u32; 2],
    /// Whether it can merge within a cluster.
    pub has_clusters: bool,
}

/// What the last of a pass's inputs is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    /// The pass has only the input and, if it is backward, the output's gradient.
    Absent,
    /// A residual that is added before the activation.
    Residual,
    /// In the forward pass, a residual that is added after the activation.
    LateResidual,
    /// In the backward pass, the output of a ReLU, whose sign is that of its argument.
    Output,
}

/// The argument of [`Tiled`]. Shared memory has the scratch, and then a vector for each thread, input and row of the ring.
///
/// If the launch both reduces and applies, each tile has whole groups, each in one piece, and its splits are a cluster.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The input, then for the backward pass the output's gradient, and then any [`Extra`].
    pub inputs: [Tensor; INPUTS],
    /// The output, or the input's gradient. A launch that applies writes it.
    pub result: Tensor,
    /// A backward launch that reduces writes it, if it is present.
    pub residual_gradient: Tensor,
    /// A launch that only applies reads its summaries, unless that is null.
    pub layer: Layer,
    /// The division of the tensors.
    pub tiling: Tiling,
    /// The function of the normalised values.
    pub activation: Function,
    /// The rows that the ring holds. See [`Spec::least_ring_rows`].
    pub ring_rows: Divisor,
    /// How many of the `inputs` are present.
    pub used_inputs: u32,
    /// An [`Extra`].
    pub extra: u32,
    /// Whether it reduces.
    pub reduces: u32,
    /// Whether it applies.
    pub applies: u32,
    /// Unused.
    pub padding: u32,
}

impl Params {
    pub(super) fn has(&self, extra: Extra) -> bool {
        self.extra == extra as u32
    }
}

/// The tier with this number, as a tier itself cannot be a generic argument.
pub(super) const fn tier(number: u32) -> Tier {
    match number {
        90 => Tier::Sm90a,
        80 => Tier::Sm80,
        _ => Tier::Sm70,
    }
}

const fn has_clusters(number: u32) -> bool {
    matches!(tier(number), Tier::Sm90a)
}

/// The kernel, for the pass `P` over vectors of `V` elements of `T`. `SM` is the number of its tier.
pub struct Tiled<T, P, const V: usize, const SM: u32>(PhantomData<(T, P)>);

impl<T: Element, P: Pass<T>, const V: usize, const SM: u32> Kernel for Tiled<T, P, V, SM> {
    type Params = Params;
    type Spec = super::Spec;
    const SPEC: super::Spec = super::Spec::of::<T, P>(Some(Spec {
        vector: V as u32,
        rows_ahead: Pipeline::<T, P, V, SM>::ROWS_AHEAD,
        least_ring_rows: Pipeline::<T, P, V, SM>::ROWS_AHEAD + Pipeline::<T, P, V, SM>::IS_ASYNC as u32,
        scratch_bytes: [Scratch::<T, P, V>::bytes(false), Scratch::<T, P, V>::bytes(true)],
        has_clusters: has_clusters(SM),
    }));
    const TIER: Tier = tier(SM);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = match (V, P::IS_BACKWARD) {
        (1, false) if size_of::<T>() < 8 => 3,
        // Volta and Turing have the shared memory for only one such block anyway.
        (2.., true) if is_before_ampere(tier(SM)) => 1,
        _ => 2,
    };

    unsafe fn run(p: Arguments<'_, Params>) {
        let (p, layer, reduces) = (&*p, &p.layer, p.reduces != 0);
        // A launch that only applies starts with the tiles that were reduced last.
        let block = if reduces { thread::block_idx_x() } else { thread::grid_dim_x() - 1 - thread::block_idx_x() };
        let tile = &Tile::new(&p.tiling, block);
        // Each run has a thread that loads its coefficients.
        let (has_run, own_run) = (thread::thread_idx_x() < tile.runs, thread::thread_idx_x().min(tile.runs - 1));
        let (own_channel, piece) = tile.piece_of(own_run, &layer.channels);
        let load_channel =
            || if has_run { layer.channel::<T>(tile.image, own_channel, P::IS_BACKWARD) } else { Channel::NONE };
        let start = |sweep| Pipeline::<T, P, V, SM>::start(p, tile, sweep);
        thread::launch_dependents_and_wait();

        // Each sweep starts as early as it can, so that its first loads overlap other work.
        let (pipeline, channel, summary) = if reduces {
            let (down, channel) = (start(Sweep::Down), load_channel());
            let partials = P::reduce(down, &channel);
            if p.applies == 0 {
                return merge_runs::<T, P, V>(p, tile, partials);
            }
            let up = start(Sweep::Up);
            merge_runs::<T, P, V>(p, tile, partials);
            merge_groups::<T, P, V, SM>(layer, tile);
            (up, channel, Scratch::<T, P, V>::summary(layer.group_channels.div_rem(own_run).0).load())
        } else {
            let (up, has_summaries) = (start(Sweep::Up), !layer.summaries.is_null());
            let group = layer.group_of(tile.image, own_channel);
            let merged = if has_summaries { layer::load(layer.summaries, group) } else { [T::Acc::ZERO; 2] };
            let channel = load_channel();
            if !P::IS_BACKWARD && !has_summaries && has_run && tile.split == 0 && piece == 0 {
                layer.saved[0].store::<T>(group, channel.statistics[0]);
                layer.saved[1].store::<T>(group, channel.statistics[1]);
            }
            (up, channel, if has_summaries { merged } else { channel.statistics })
        };
        P::apply(pipeline, &channel, summary);

        if has_clusters(SM) && reduces && p.tiling.splits.get() > 1 {
            // A block's shared memory ends with it, and other blocks may still be reading.
            warp::sync_warp();
            cluster::sync_cluster_relaxed();
        }
    }
}

/// Merges the threads' `partials` into one for each run of the tile, and leaves those in shared memory. They go to
/// global memory too, if the layer has room for them.
///
/// # Safety
///
/// Collective over the block. The contract of [`Params`] holds, and the launch reduces.
unsafe fn merge_runs<T: Element, P: Pass<T>, const V: usize>(
    p: &Params,
    tile: &Tile<'_>,
    mut partials: [P::Partial; V],
) {
    let (layer, tiling, thread) = (&p.layer, tile.tiling, thread::thread_idx_x());
    for i in 1..V {
        if tiling.cells_log2 == 0 {
            partials[0] = P::merge(partials[0], partials[i]);
        } else {
            Scratch::<T, P, V>::cell(thread, i as u32).store(partials[i]);
        }
    }
    Scratch::<T, P, V>::cell(thread, 0).store(partials[0]);
    thread::sync_threads();

    let ranks = &tiling.ranks;
    let team = Team::for_totals(tile.runs, tiling.run.get().min(LANES) * ranks.get());
    let run = team.index.min(tile.runs - 1);
    let (first_cell, cells) = tile.cells_of(run);
    let total = team.merge::<T, P, BATCH>(team.index == run, cells * ranks.get(), |term| {
        let (cell, rank) = ranks.div_rem(term);
        let (column, cell) = ((first_cell + cell) >> tiling.cells_log2, (first_cell + cell) % (1 << tiling.cells_log2));
        Scratch::<T, P, V>::cell(tile.thread_at(column, rank), cell).load()
    });
    let Some(total) = total else { return };
    Scratch::<T, P, V>::run(run).store(total);
    if !layer.partials.is_null() {
        let (channel, piece) = tile.piece_of(run, &layer.channels);
        let first = layer.partial(tile.image, channel, tile.split * tiling.pieces);
        layer::store(layer.partials, first + u64::from(piece), total);
        // Depending on where it starts, a run lies in all the tiles that one can, or in one less.
        if tile.ends(run) && piece + 1 < tiling.pieces {
            layer::store(layer.partials, first + u64::from(piece) + 1, P::Partial::zeroed());
        }
    }
}

/// Merges the runs of all splits into a summary for each group of the tile, and leaves those in shared memory. It ends in
/// a barrier.
///
/// # Safety
///
/// Collective over the cluster, after [`merge_runs`]. The contract of [`Params`] holds, and the launch does all steps.
unsafe fn merge_groups<T: Element, P: Pass<T>, const V: usize, const SM: u32>(layer: &Layer, tile: &Tile<'_>) {
    let (splits, size) = (&tile.tiling.splits, &layer.group_channels);
    if has_clusters(SM) && splits.get() > 1 {
        warp::sync_warp();
        cluster::sync_cluster();
    } else {
        thread::sync_threads();
    }
    let (groups, terms) = (size.div_rem(tile.runs).0, size.get() * splits.get());
    let team = Team::for_totals(groups, terms);
    let total = team.merge::<T, P, BATCH>(team.index < groups, terms, |term| {
        let (channel, split) = splits.div_rem(term);
        let run = team.index * size.get() + channel;
        let slot = Scratch::<T, P, V>::run(run);
        P::contribution(
            layer,
            tile.first_run + run,
            if has_clusters(SM) { slot.load_from_block(split) } else { slot.load() },
        )
    });
    if let Some(total) = total {
        let group = layer.group_of(tile.image, tile.first_run) + u64::from(team.index);
        Scratch::<T, P, V>::summary(team.index).store(P::summarize(layer, group, total, tile.split == 0));
    }
    thread::sync_threads();
}
