//! The launches that sum what zero points take from the tensor cores' results, before a recipe that knows of none.

use warpweft_kernels::gemm::epilogue::quantized::zero_points::{Classes, Corrections, SLACK_ENTRIES};
use warpweft_kernels::ops::conv::direct::window_sums::Params;
use warpweft_kernels::table::quantized_direct::ROWS;

use crate::conv::families::direct;
use crate::conv::families::prelude::*;
use crate::conv::problem::geometry::Axis;

/// Searches a `family` of the tensor cores, with the launches that the problem's zero points need before its recipes.
pub(super) fn corrected(
    request @ &Request { problem, target, .. }: &Request,
    search: &mut Search,
    family: fn(&Request, &mut Search) -> Result<(), String>,
) -> Result<(), String> {
    // The input's zero point needs sums of the filter, and the filter's those of the input.
    let wanted =
        [problem.quantization.zero_points[Operand::Input as usize] != 0, problem.quantization.has_filter_zero_point()];
    if wanted == [false; 2] {
        return family(request, search);
    }
    let gemm = request.gemm()?;
    let Some(corrections) = corrections(problem) else {
        search.ask_for_slices(
            4.0 * problem.operands()[2].elements() as f64,
            problem.bytes_touched() / target.bytes_per_us,
        );
        return Err("the sums for its zero points pass their 32-bit counts".into());
    };
    let launches = [0, 1].map(|i| wanted[i].then(|| Sums::new(problem, gemm, &corrections, i == 0, target)));
    let cost = launches.iter().flatten().fold(Cost::default(), |cost, sums| cost + sums.cost);

    let mut inner = search.nested(cost, 1);
    family(request, &mut inner)?;
    for Offer { cost: inner_cost, recipe } in inner.into_offers() {
        let launches = move |queue: &Queue<'_>, operands: &ConvOperands, inner: &Recipe| {
            let (mut operands, mut sums) = (*operands, [Global::new(0); 2]);
            for (launch, sums) in launches.iter().zip(&mut sums) {
                let Some(launch) = launch else { continue };
                (*sums, operands.workspace) = (Global::new(operands.workspace), operands.workspace + launch.cost.bytes);
                // SAFETY: the caller vouches for the operands and the workspace.
                unsafe { launch.enqueue(queue, &operands, *sums) }?;
            }
            if let Some(quantization) = &mut operands.quantization {
                quantization.corrections = Corrections { filter_sums: sums[0], window_sums: sums[1], ..corrections };
            }
            // SAFETY: the same, and the launches before write the sums.
            unsafe { inner.enqueue(queue, &operands) }
        };
        let recipe = Recipe::around(recipe, ", corrected for zero points", [entry()], cost.bytes, launches);
        search.offer_recipe(cost.us + inner_cost.us, recipe);
    }
    Ok(())
}

fn entry() -> &'static Entry {
    entry_for(ROWS, Option::is_none)
}

/// The corrections without their sums, unless those would be too many.
fn corrections(problem: &Problem) -> Option<Corrections> {
    let output = problem.operands()[2];
    let channels = output.sizes[CHANNEL];
    (output.elements() / channels).checked_mul(problem.groups).filter(|&sums| sums <= MAX_COUNT)?;
    let classes = problem.axes.map(|axis| classes(&axis, problem.transposed));
    (classes.iter().map(|classes| u64::from(classes.count)).product::<u64>() * channels <= MAX_COUNT).then(|| {
        Corrections {
            sizes: SPATIAL.map(|axis| divisor(output.sizes[axis])),
            classes,
            groups: problem.groups as u32,
            channels: channels as u32,
            ..Corrections::zeroed()
        }
    })
}

/// The classes along an axis of the ordinary convolution, which for a transposed one are those of its input.
fn classes(&Axis { input, taps, stride, dilation, before, output }: &Axis, is_transposed: bool) -> Classes {
    let reach = (taps - 1) * dilation;
    let (size, start, end, phases) = if is_transposed {
        (input, reach.saturating_sub(before), ((output - 1) * stride + 1).saturating_sub(before), stride)
    } else {
        (output, before.div_ceil(stride), (before + input).saturating_sub(reach).div_ceil(stride), 1)
    };
    let end = end.min(size);
    let (start, end, phases, count) =
        if start + phases <= end { (start, end, phases, start + phases + size - end) } else { (size, size, 1, size) };
    Classes { interior: [start as u32, end as u32], phases: divisor(phases), count: count as u32 }
}

/// The launch for one of the two tables.
#[derive(Clone, Copy)]
struct Sums {
    /// It lacks its addresses.
    params: Params,
    cost: Cost,
}

impl Sums {
    /// The sums of the filter if it `is_filter`, and otherwise those of the input.
    fn new(problem: &Problem, gemm: &Gemm, corrections: &Corrections, is_filter: bool, target: &Target) -> Self {
        let mut conv = direct::params(problem, 1);
        let inner = u64::from(if is_filter { corrections.channels } else { corrections.groups });
        if is_filter {
            for (axis, classes) in conv.axes.iter_mut().zip(corrections.classes) {
                axis.output = WideDivisor::new(classes.count.into());
            }
            conv.pixels = conv.axes.iter().map(|axis| axis.output.get()).product();
        }
        (conv.items, conv.radices) = (conv.pixels * inner, [inner, conv.group_outputs].map(WideDivisor::new));

        // The GEMM's view of the input may have merged or stretched its strides.
        let input = View::of(problem.operands()[0], CHANNEL, problem.groups, 1);
        let (view, dtype) = if is_filter { (gemm.b, problem.filter_dtype()) } else { (input, problem.dtype) };
        let has_vectors = view.has_vectors_along(CHANNEL) && conv.group_inputs.is_multiple_of(VECTOR_BYTES);
        let loads = if has_vectors { conv.group_inputs / VECTOR_BYTES } else { conv.group_inputs };
        // Lanes run along an input's pixels where those lie closer together than its channels.
        let lanes =
            if is_filter || view.strides[CHANNEL] == 1 { loads.next_power_of_two().min(LANES.into()) } else { 1 };
        let params = Params {
            conv,
            classes: corrections.classes,
            is_filter: is_filter.into(),
            is_unsigned: (dtype == DType::U8).into(),
            has_vectors: has_vectors.into(),
            lane_bits: lanes.ilog2(),
            zero_point: problem.quantization.zero_points[Operand::Input as usize],
            ..Params::zeroed()
        };

        // It reads as the general kernel does.
        let (fit, taps) = (&target.calibration.direct, problem.taps() as f64);
        let together =
            conv.items as f64 * taps * loads as f64 / fit.loads_per_cycle / f64::from(target.multiprocessors);
        let alone = taps * loads.div_ceil(lanes) as f64 * (fit.term_cycles + fit.load_cycles);
        let us = target.calibration.repack.launch_us + together.max(alone) / target.cycles_per_us;
        let bytes = memory::aligned((conv.items + u64::from(SLACK_ENTRIES)) * size_of::<i32>() as u64);
        Self { params, cost: Cost { us, bytes } }
    }

    /// # Safety
    ///
    /// The operands are the run's, and `sums` has the workspace of [`Self::cost`].
    unsafe fn enqueue(&self, queue: &Queue<'_>, operands: &ConvOperands, sums: Global<i32>) -> Result<()> {
        let (mut params, entry) = (Params { sums, ..self.params }, entry());
        [params.conv.a, params.conv.b] = operands.sources(false).map(Global::new);
        let grid = Grid::capped((params.conv.items << params.lane_bits).div_ceil(entry.threads.into()));
        // SAFETY: the caller's contract.
        unsafe { queue.launch(entry, grid, &params) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_positions_of_a_class_have_the_same_taps_inside_the_input() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let [input, taps, stride, dilation, output] = [30, 6, 5, 4, 30].map(|most| random.u64(1..most));
            let (axis, is_transposed) =
                (Axis { input, taps, stride, dilation, before: random.u64(..12), output }, random.bool());
            let meets_input = |position: u32, tap: u64| match is_transposed {
                true => (0..output).any(|pixel| pixel * stride + tap * dilation == u64::from(position) + axis.before),
                false => (axis.before..axis.before + input).contains(&(u64::from(position) * stride + tap * dilation)),
            };
            let classes = classes(&axis, is_transposed);
            for position in 0..if is_transposed { input } else { output } as u32 {
                let (class, context) = (classes.of(position), (position, axis, is_transposed));
                let is_alike = |tap| meets_input(position, tap) == meets_input(classes.position(class), tap);
                assert!(class < classes.count && (0..taps).all(is_alike), "{context:?}");
            }
        }
    }
}
