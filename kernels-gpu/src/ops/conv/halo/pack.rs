//! The launch that lays a filter out as the B fragments that [`Fprop`](super::fprop::Fprop) multiplies.
//!
//! Only this kernel knows which products are real. It writes zeros between merged groups, for the taps that a phase
//! lacks, and to pad vectors and warp tiles.

use super::columns::Columns;
use super::{FRAGMENT_COLUMNS, Spec, VECTOR_BYTES};
use crate::prelude::*;

/// One spatial axis. In phase `r`, tap `u` of the halo tile's window is tap `(u × spacing + skew − r) / dilation` of the
/// filter, if that is a whole number.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Axis {
    /// The pixels from one of the window's taps to the next, times the phases.
    pub spacing: u32,
    /// The phase that has the first tap.
    pub skew: u32,
    /// The convolution's dilation.
    pub dilation: Divisor,
    /// The filter's taps.
    pub taps: u32,
    /// The bytes from one of the filter's taps to the next, which are negative if the taps are reversed.
    pub stride: i32,
}

/// The argument of [`Pack`]. The grid has a thread for each word, in whole blocks.
///
/// Words go by k-tiles, merged groups, warp tiles along N, k-blocks, fragments, lanes, and a k-block's two k-vectors.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The filter's first tap in the window's order.
    pub filter: Global<u8>,
    /// Where the fragments go.
    pub words: Global<u32>,
    /// The words to write, fewer than 2³¹.
    pub count: u32,
    /// Along N, the fragments of a warp tile; the k-blocks of a k-tile; along N, the warp tiles of a merged group.
    pub radices: [Divisor; 3],
    /// The columns of a merged group.
    pub columns: Columns,
    /// The taps of the halo tile's window.
    pub taps: [Divisor; 3],
    /// How the window's taps relate to the filter's.
    pub axes: [Axis; 3],
    /// A merged group's planes in a k-tile.
    pub merged_planes: u32,
    /// A's channels in a group.
    pub group_inputs: Divisor,
    /// The result's channels in a group.
    pub group_outputs: Divisor,
    /// The merged groups, rounded up to whole channel tiles.
    pub merged_groups: Divisor,
    /// The taps along the width that share a vector.
    pub fold: u32,
    /// The groups in a merged group.
    pub merge: u32,
    /// The groups in all.
    pub groups: u32,
    /// The filter's strides in bytes: along the groups, the result's channels, and A's channels.
    pub strides: [i32; 3],
    /// The size of an element.
    pub element_bytes: u32,
    /// Nonzero if f32 is rounded to TF32.
    pub rounds_to_tf32: u32,
    /// Nonzero if a warp tile's columns are permuted, so that each lane accumulates neighbouring ones.
    pub permutes_columns: u32,
}

/// The kernel, from Ampere on or else `FOR_TURING`, which has no TF32.
pub struct Pack<const FOR_TURING: bool = false>;

impl<const FOR_TURING: bool> Kernel for Pack<FOR_TURING> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec::Pack;
    const TIER: Tier = if FOR_TURING { Tier::Sm75 } else { Tier::Sm80 };
    const PDL: bool = true;
    const THREADS: u32 = 128;

    unsafe fn run(p: Arguments<'_, Params>) {
        thread::launch_dependents_and_wait();
        let index = thread::block_idx_x() * Self::THREADS + thread::thread_idx_x();
        if index >= p.count {
            return;
        }
        let (half, lane) = (index % 2, index / 2 % LANES);
        let [fragment, k_block, warp_tile, rest] = digits(&p.radices, index / 2 / LANES);
        let (k_tile, merged_group) = p.merged_groups.div_rem(rest);
        let (n_fragments, own) = (p.radices[0].get(), lane / 4);
        let own = if p.permutes_columns != 0 {
            (own / 2 * n_fragments + fragment) * 2 + own % 2
        } else {
            fragment * FRAGMENT_COLUMNS + own
        };
        let column = p.columns.get(warp_tile * n_fragments * FRAGMENT_COLUMNS + own);
        let (own_group, output) = p.group_outputs.div_rem(column.channel);
        let group = merged_group * p.merge + own_group;
        let k_vector = digits(&p.taps, 2 * k_block + half);

        let mut from = p.filter.strided(group as i32, p.strides[0]).strided(output as i32, p.strides[1]);
        let mut exists = column.exists & (group < p.groups) & (k_vector[3] < p.merged_planes);
        let mut taps_left = 0;
        for i in (0..3).rev() {
            let Axis { spacing, skew, dilation, taps, stride } = p.axes[i];
            let distance = (k_vector[i] * spacing + skew) as i32 - column.phase[i] as i32;
            let (tap, excess) = dilation.div_rem(distance.max(0) as u32);
            exists &= (distance >= 0) & (excess == 0) & (tap < taps);
            (from, taps_left) = (from.strided(tap as i32, stride), taps.saturating_sub(tap));
        }
        let first_byte = (k_tile * p.merged_planes + k_vector[3]) * VECTOR_BYTES + lane % 4 * 4;
        let weight = |channel: u32| {
            let (input_group, input) = p.group_inputs.div_rem(channel);
            let from = from.strided(input as i32, p.strides[2]);
            if p.fold > 1 {
                (from.strided(input_group as i32, p.axes[0].stride), exists & (input_group < p.fold.min(taps_left)))
            } else {
                (from, exists & (input_group == own_group))
            }
        };
        let word = if p.element_bytes == 2 {
            let load = |(from, exists): (Global<u8>, bool)| u32::from(from.cast::<u16>().load_if(exists));
            load(weight(first_byte / 2)) | load(weight(first_byte / 2 + 1)) << 16
        } else {
            let (from, exists) = weight(first_byte / 4);
            let value = from.cast::<f32>().load_if(exists);
            if !FOR_TURING && p.rounds_to_tf32 != 0 { float::round_tf32(value) } else { value.to_bits() }
        };
        p.words.offset(index.into()).store(word);
    }
}
