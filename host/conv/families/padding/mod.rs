//! A problem with [borders](crate::conv::problem::border) as a plain one, whose input is padded in the workspace.
//!
//! A forward pass or a filter gradient first [copies](pad) the input with its padding. A data gradient computes the
//! gradient of that padded input, and then [adds it up](unpad). Any family can run the plain problem.

mod pad;
mod unpad;

use crate::conv::families::prelude::*;

/// A plain problem, and the launch that makes it stand for one with borders.
pub(in crate::conv) struct Padded {
    pub plain: Problem,
    /// That of the launch. Its workspace comes before the plain problem's.
    pub cost: Cost,
    entry: &'static Entry,
    /// The clause that it adds to a description.
    clause: String,
    launches: Arc<Launches>,
}

/// Enqueues a run, given the plain problem's recipe. It may rely on the contract of [`Recipe::enqueue`].
type Launches = dyn Fn(&Queue<'_>, &ConvOperands, &Recipe) -> Result<()> + Send + Sync;

impl Padded {
    /// Each that could be the best, for a problem with no empty operand. There may be none.
    pub fn all(problem: &Problem, target: &Target) -> Vec<Self> {
        match problem.pass {
            Pass::Data => unpad::after(problem, target).into_iter().collect(),
            _ => pad::before(problem, target),
        }
    }

    /// The recipe around one for the plain problem.
    pub fn wrap(&self, plain: Arc<Recipe>) -> Recipe {
        let (launches, finisher) = (self.launches.clone(), plain.finisher.filter(|_| self.plain.pass != Pass::Data));
        Recipe::around(plain, &self.clause, [self.entry], self.cost.bytes, move |queue, operands, plain| {
            launches(queue, operands, plain)
        })
        .finished_by(finisher)
    }
}

/// The layout that a tensor is closest to.
fn layout_of(tensor: &Tensor) -> Layout {
    if View::of(tensor, CHANNEL, 1, 1).is_channels_last() { Layout::ChannelsLast } else { Layout::ChannelsFirst }
}

/// A tensor in the workspace whose innermost axis is filled up to whole vectors, and its size in bytes. None if that is far
/// more than any device has.
fn in_whole_vectors(sizes: [u64; 5], layout: Layout, element_bytes: u64) -> Option<(Tensor, u64)> {
    let (mut filled, innermost) = (sizes, axes_of(layout)[0]);
    filled[innermost] = sizes[innermost].next_multiple_of(VECTOR_BYTES / element_bytes);
    let bytes = filled.into_iter().try_fold(element_bytes, u64::checked_mul).filter(|&bytes| bytes < 1 << 56)?;
    let mut tensor = Tensor::packed(filled, layout);
    tensor.narrow(innermost, 0..sizes[innermost], element_bytes);
    Some((tensor, memory::aligned(bytes)))
}
