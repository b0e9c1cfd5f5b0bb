//! The way from a product's sums to the result: straight, or through the workspace and a second launch.

use std::fmt;

use bytemuck::Zeroable;
use warpweft_kernels::pipeline::{destination::Destination, partials::FRAGMENT_ROWS, partials::Partials};
use warpweft_kernels::table::Entry;

use super::destination::destination;
use super::split::Split;
use super::weave::Weave;
use super::{MAX_COUNT, Product, Run};
use crate::conv::planner::search::Cost;
use crate::device::arch::Target;
use crate::plan::launch::Queue;
use crate::{ConvOperands, DType, Result};

/// Where a main launch's sums go. It prints as a clause that names the second launch, if there is one.
#[derive(Clone, Copy, Debug)]
pub(in crate::conv) struct Sink {
    /// Without its operands.
    destination: Destination,
    dtype: DType,
    then: Then,
}

#[derive(Clone, Copy, Debug)]
enum Then {
    Nothing,
    Add(Split),
    Weave(Weave),
}

impl Sink {
    /// For a kernel with rows as in [`Product::rows`], in tiles of `tile_rows`, whose reduction has so many `parts`.
    ///
    /// A kernel writes only its operands' type, so a wider result has partial sums even if there is one part. So has a
    /// filter gradient whose taps are closest in memory, which the second launch writes in whole sectors. A filter
    /// gradient's `line` and all tiles are whole fragments. None if a count passes 32 bits, a filter's taps have three
    /// strides, or a woven product has parts.
    pub fn new(product: &Product, line: u64, tile_rows: u32, parts: u32, target: &Target) -> Option<Self> {
        let straight = destination(product, line, tile_rows)?;
        let widens = product.result.element_bytes != product.windowed.element_bytes;
        let (then, destination) = if product.is_woven {
            let (weave, matrix) = Weave::new(product, &straight, target).filter(|_| parts == 1)?;
            (Then::Weave(weave), matrix)
        } else if parts > 1 || widens || product.has_taps_closest() {
            (Then::Add(Split::new(product, &straight.pixels, parts, target)?), straight)
        } else {
            (Then::Nothing, straight)
        };
        Some(Self { destination, dtype: product.result_dtype, then })
    }

    pub(super) fn kernel(&self) -> Option<&'static Entry> {
        match self.then {
            Then::Nothing => None,
            Then::Add(Split { entry, .. }) | Then::Weave(Weave { entry, .. }) => Some(entry),
        }
    }

    /// What the main launch writes to the workspace instead of the result, or 0.
    pub(super) fn workspace_bytes(&self) -> u64 {
        match &self.then {
            Then::Nothing => 0,
            Then::Add(split) => split.workspace_bytes(),
            Then::Weave(weave) => weave.workspace_bytes(),
        }
    }

    /// Where the main launch writes in a run on `operands`, whose workspace for this sink is at `workspace`.
    pub(super) fn targets(&self, operands: &ConvOperands, workspace: u64) -> (Destination, Partials) {
        let output = if matches!(self.then, Then::Weave(_)) { workspace } else { operands.output };
        let epilogue = ConvOperands { output, ..*operands }.epilogue(self.dtype);
        let partials = if let Then::Add(split) = &self.then { split.partials(workspace) } else { Partials::zeroed() };
        (Destination { epilogue, plain: operands.is_plain().into(), ..self.destination }, partials)
    }

    /// Enqueues the second launch, if there is one.
    ///
    /// # Safety
    ///
    /// The launch before is the main one of this `run`, and the result is at `result`. A woven product's run is plain.
    pub(super) unsafe fn enqueue(&self, queue: &Queue<'_>, run: &Run, result: u64) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            match &self.then {
                Then::Nothing => Ok(()),
                Then::Add(split) => split.enqueue(queue, run),
                Then::Weave(weave) => weave.enqueue(queue, run.destination.epilogue.output.address(), result),
            }
        }
    }
}

impl fmt::Display for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.then {
            Then::Nothing => Ok(()),
            Then::Add(split) if split.parts() == 1 => f.write_str(", stored afterwards"),
            Then::Add(split) => write!(f, ", {} parts", split.parts()),
            Then::Weave(_) => f.write_str(", woven afterwards"),
        }
    }
}

/// What the sinks of all tilings of a product share, so that each one's cost takes only a few operations to find.
pub(in crate::conv) struct Outlet {
    /// That of one part, in the smallest tiles.
    sink: Sink,
}

/// What a cost model needs of a [`Sink`].
#[derive(Clone, Copy)]
pub(in crate::conv) struct Outline {
    /// Whether the main launch writes partial sums.
    pub is_split: bool,
    /// That of the second launch. Its workspace is what the main launch writes instead of the result.
    pub cost: Cost,
}

impl Outlet {
    /// As [`Sink::new`].
    pub fn new(product: &Product, line: u64, target: &Target) -> Option<Self> {
        Sink::new(product, line, FRAGMENT_ROWS, 1, target).map(|sink| Self { sink })
    }

    /// Where a main launch writes that has no parts.
    pub fn destination(&self) -> &Destination {
        &self.sink.destination
    }

    /// Whether even one part goes through the workspace.
    pub fn is_always_split(&self) -> bool {
        matches!(self.sink.then, Then::Add(_))
    }

    /// As [`Sink::new`].
    pub fn outline(&self, product: &Product, tile_rows: u32, parts: u32, target: &Target) -> Option<Outline> {
        let pixels = &self.sink.destination.pixels;
        let phase_rows = || {
            Some(pixels.rows.next_multiple_of(tile_rows))
                .filter(|&rows| u64::from(rows) * product.phases() <= MAX_COUNT)
        };
        let (is_split, cost) = match (&self.sink.then, parts) {
            (Then::Nothing, 1) => (false, Cost::default()),
            (Then::Weave(weave), 1) => {
                (false, weave.cost(f64::from(phase_rows()?) / f64::from(pixels.phase_rows.get()), target))
            }
            (Then::Weave(_), _) => return None,
            _ => (true, Split::cost(product, [pixels.rows, phase_rows()?], parts, target)),
        };
        Some(Outline { is_split, cost })
    }
}
