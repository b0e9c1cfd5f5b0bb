//! Merges the partials in global memory: into each group's summary and, for group normalisation's backward pass, over
//! all images into each channel's gradients.

use super::layer::{self, Layer};
use super::team::Team;
use super::{Pass, Spec, THREADS};
use crate::prelude::*;

/// The partials that a lane has in flight.
pub const BATCH: usize = 8;

/// The argument of [`Merge`]. The grid has a team for each of the `groups`, and then one for each of the `channels`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// Its partials have all been written.
    pub layer: Layer,
    /// The groups to summarize: those of all images, or none.
    pub groups: u64,
    /// The channels whose gradients to store: all, or none.
    pub channels: u32,
    /// The partials of a group, and those of a channel. If the input is empty there are none.
    pub terms: [u32; 2],
    /// The logarithm of the lanes in a team, at most 5.
    pub lanes_log2: u32,
}

/// The kernel, for the pass `P` over tensors of `T`.
pub struct Merge<T, P>(PhantomData<(T, P)>);

impl<T: Element, P: Pass<T>> Kernel for Merge<T, P> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec::of::<T, P>(None);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 2;

    unsafe fn run(p: Arguments<'_, Params>) {
        let (layer, team) = (&p.layer, Team::of_size(p.lanes_log2));
        let index = u64::from(thread::block_idx_x()) * u64::from(THREADS >> p.lanes_log2) + u64::from(team.index);
        let first_channel = layer.groups.div_rem(index).1 as u32 * layer.group_channels.get();
        thread::launch_dependents_and_wait();

        let total = team.merge::<T, P, BATCH>(index < p.groups, p.terms[0], |term| {
            let partial = layer::load(layer.partials, index * u64::from(p.terms[0]) + u64::from(term));
            P::contribution(layer, first_channel + layer.parts.div_rem(term).0, partial)
        });
        if let Some(total) = total {
            let summary = P::summarize(layer, index, total, true);
            if !layer.summaries.is_null() {
                layer::store(layer.summaries, index, summary);
            }
        }

        if P::IS_BACKWARD && p.channels > 0 {
            let channel = index.wrapping_sub(p.groups);
            let total = team.merge::<T, P, BATCH>(channel < p.channels.into(), p.terms[1], |term| {
                let (image, part) = layer.parts.div_rem(term);
                layer::load(layer.partials, layer.partial(image, channel as u32, part))
            });
            if let Some(total) = total {
                layer.bias_gradient.store::<T>(channel, total.as_ref()[0]);
                layer.weight_gradient.store::<T>(channel, total.as_ref()[1]);
            }
        }
    }
}
