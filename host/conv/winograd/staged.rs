//! Winograd in three stages: spread, multiply with an implicit GEMM, and collect.
//!
//! The product is itself a convolution, with a group for each point and a pixel for each tile. So it also takes care of
//! any depth. To bound the workspace, tiles go through the stages in equal *slabs*.

use std::fmt;
use std::sync::Arc;

use warpweft_kernels::table::Entry;

use super::form::Form;
use super::layer::Layer;
use super::transform::{Lattice, Transform};
use crate::arch::Target;
use crate::conv::gemm::SPATIAL;
use crate::conv::geometry::Axis;
use crate::conv::problem::{CHANNEL, OUTER, Problem, Tensor, WIDTH, axes_of};
use crate::conv::recipe::{Offer, Recipe, shortlist};
use crate::conv::{ampere, fma, hopper};
use crate::element::sum_type;
use crate::launch::Queue;
use crate::{DType, Layout, Operand, Pass, Precision, RawOperands, Result, buffer};

const DEPTH: usize = SPATIAL[2];
/// Tiles and channels are padded to a multiple of this, so that every kernel reads them in place.
const GRAIN: u64 = 8;
/// The products that are offered for each size of slab.
const PRODUCTS: usize = 4;

pub(super) fn recipes(layer: &Layer, target: &Target) -> Vec<Arc<dyn Recipe>> {
    let mut slabs = [1 << 30, 192 << 20, target.l2_bytes * 2 / 3].map(|bytes| slab_tiles(layer, bytes)).to_vec();
    slabs.dedup();
    slabs.into_iter().filter_map(|tiles| recipes_for(layer, tiles, target)).flatten().collect()
}

/// The tiles of a slab whose values take about so many `bytes` at most.
fn slab_tiles(layer: &Layer, bytes: u64) -> u64 {
    let values = |operand| padded(layer, operand, 1).iter().map(|&size| size as f64).product::<f64>();
    let tile_bytes = (values(Operand::Input) + values(Operand::Output)) * sum_type(layer.problem.dtype).size() as f64;
    let slabs = layer.tile_count().div_ceil(((bytes as f64 / tile_bytes) as u64).max(GRAIN));
    layer.tile_count().div_ceil(slabs).next_multiple_of(GRAIN)
}

/// The sizes of an operand at the points, for a slab of so many `tiles`.
fn padded(layer: &Layer, operand: Operand, tiles: u64) -> [u64; 5] {
    let (sizes, groups) = (layer.view(operand).sizes, layer.form.side().pow(2) as u64 * layer.problem.groups);
    let [columns, channels] = [OUTER, CHANNEL].map(|axis| sizes[axis].next_multiple_of(GRAIN));
    match operand {
        Operand::Filter => [groups * columns, channels, 1, 1, sizes[DEPTH]],
        _ => [1, groups * channels, tiles, 1, sizes[DEPTH]],
    }
}

/// An operand at the points, and the launch between it and the caller's tensor.
fn stage(layer: &Layer, operand: Operand, tiles: u64, target: &Target) -> Option<(Tensor, Transform)> {
    let (sizes, groups) = (padded(layer, operand, tiles), layer.problem.groups);
    sizes.into_iter().try_fold(1, u64::checked_mul)?;
    // A filter has the channels of the sum innermost. The others keep their order, so that both sides are coalesced.
    let order = match operand {
        Operand::Filter if layer.pass == Pass::Data => [OUTER, WIDTH, WIDTH + 1, DEPTH, CHANNEL],
        _ if operand == Operand::Filter || layer.view(operand).is_channels_last() => axes_of(Layout::ChannelsLast),
        _ => axes_of(Layout::ChannelsFirst),
    };
    let tensor = Tensor::packed_in_order(sizes, order);
    let [tile_axis, group_axis] = if operand == Operand::Filter { [OUTER, OUTER] } else { [WIDTH, CHANNEL] };
    let (mut counts, strides) = (sizes, tensor.strides);
    counts[group_axis] /= layer.form.side().pow(2) as u64 * groups;
    let group_step = counts[group_axis] * strides[group_axis];
    let lattice = Lattice {
        counts: [counts[tile_axis], counts[CHANNEL]],
        steps: [strides[tile_axis], strides[CHANNEL], group_step, strides[DEPTH], groups * group_step],
    };
    let (form, role) = (layer.form, layer.role(operand));
    let matrix = if operand == layer.pass.operands()[2] { form.collecting(role) } else { form.spreading(role) };
    Some((tensor, Transform::new(layer, operand, matrix, lattice, target)?))
}

fn recipes_for(layer: &Layer, tiles: u64, target: &Target) -> Option<Vec<Arc<dyn Recipe>>> {
    let (&Layer { problem, form, pass, .. }, dtype) = (layer, sum_type(layer.problem.dtype));
    let [input, filter, output] = Pass::Forward.operands().map(|operand| stage(layer, operand, tiles, target));
    let stages = [input?, filter?, output?];
    // The larger form would magnify TF32's rounding beyond its tolerance.
    let may_round = form == Form::TWO && problem.dtype == DType::F32;
    let points = Problem {
        pass,
        transposed: false,
        dtype,
        result_dtype: dtype,
        precision: if may_round { problem.precision } else { Precision::Full },
        chain_divisor: form.chain_divisor,
        has_transformed_filter: false,
        rank: 3,
        axes: [Axis { input: tiles, output: tiles, ..Axis::UNIT }, Axis::UNIT, problem.axes[2]],
        groups: form.side().pow(2) as u64 * problem.groups,
        input: stages[0].0,
        filter: stages[1].0,
        output: stages[2].0,
    };
    let products = [hopper::FAMILY, ampere::FAMILY, fma::FAMILY].iter().find_map(|family| {
        let offers = (family.offers)(&points, target).ok()?;
        Some(offers.iter().filter_map(Offer::recipe).cloned().collect::<Vec<_>>()).filter(|it| !it.is_empty())
    })?;
    let products = shortlist(products, |product| product.estimate_us());

    let recipe = |product| Staged {
        form,
        transforms: pass.operands().map(|operand| stages[operand as usize].1),
        product,
        slabs: layer.tile_count().div_ceil(tiles) as u32,
        slab_tiles: tiles as u32,
        is_filter_gradient: pass == Pass::Filter,
        is_swapped: problem.swaps_operands(),
        has_transformed_filter: problem.has_transformed_filter,
    };
    Some(products.into_iter().take(PRODUCTS).map(|product| Arc::new(recipe(product)) as _).collect())
}

#[derive(Debug)]
struct Staged {
    form: Form,
    /// Those of the product's input, filter and output.
    transforms: [Transform; 3],
    product: Arc<dyn Recipe>,
    slabs: u32,
    slab_tiles: u32,
    is_filter_gradient: bool,
    /// As [`Problem::swaps_operands`].
    is_swapped: bool,
    has_transformed_filter: bool,
}

impl Staged {
    /// The workspace holds the product's input, filter and output, and then its own.
    fn room(&self, slot: usize) -> u64 {
        let is_given = slot == 1 && self.has_transformed_filter;
        if is_given { 0 } else { self.transforms[slot].bytes.next_multiple_of(buffer::ALIGNMENT as u64) }
    }
}

impl fmt::Display for Staged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.slabs {
            1 => write!(f, "winograd {} around {}", self.form, self.product),
            slabs => write!(f, "winograd {} in {slabs} slabs around {}", self.form, self.product),
        }
    }
}

impl Recipe for Staged {
    fn kernels(&self) -> Vec<&'static Entry> {
        self.transforms.iter().map(|transform| transform.entry).chain(self.product.kernels()).collect()
    }

    fn estimate_us(&self) -> f64 {
        let [input, filter, output] = self.transforms.map(|transform| transform.estimate_us());
        let (each_slab, once) = if self.is_filter_gradient { (filter, output) } else { (output, filter) };
        let once = if self.has_transformed_filter { 0.0 } else { once };
        once + f64::from(self.slabs) * (input + self.product.estimate_us() + each_slab)
    }

    fn workspace_bytes(&self) -> u64 {
        (0..3).map(|slot| self.room(slot)).sum::<u64>() + self.product.workspace_bytes()
    }

    fn filter_transform(&self) -> Option<&Transform> {
        self.has_transformed_filter.then_some(&self.transforms[1])
    }

    unsafe fn enqueue(&self, queue: Queue<'_>, operands: &RawOperands) -> Result<()> {
        let start = |slot: usize| operands.workspace + (0..slot).map(|before| self.room(before)).sum::<u64>();
        let filter = if self.has_transformed_filter { operands.filter } else { start(1) };
        let points =
            RawOperands { workspace: start(3), residual: start(2), ..RawOperands::new(start(0), filter, start(2)) };
        let sources =
            if self.is_swapped { [operands.filter, operands.input] } else { [operands.input, operands.filter] };
        let [first, second, result] = &self.transforms;
        // SAFETY: the caller vouches for the operands and the workspace, and each launch writes what the next reads.
        unsafe {
            if !self.is_filter_gradient && !self.has_transformed_filter {
                second.spread(queue, sources[1], points.filter, 0)?;
            }
            for tile in (0..self.slabs).map(|slab| slab * self.slab_tiles) {
                first.spread(queue, sources[0], points.input, tile)?;
                if self.is_filter_gradient {
                    second.spread(queue, sources[1], points.filter, tile)?;
                    self.product.enqueue(queue, &RawOperands { beta: (tile > 0).into(), ..points })?;
                } else {
                    self.product.enqueue(queue, &points)?;
                    result.enqueue(queue, operands, points.output, tile)?;
                }
            }
            if self.is_filter_gradient { result.enqueue(queue, operands, points.output, 0) } else { Ok(()) }
        }
    }
}
