//! Recipes for the general kernels, which take every legal problem.

use warpweft_kernels::gemm::epilogue::quantized::block;
use warpweft_kernels::ops::border::Border;
use warpweft_kernels::ops::conv::direct::{Axis, Params, Spec};
use warpweft_kernels::table::{Row, conv_direct, quantized_direct};

use crate::conv::families::prelude::*;
use crate::families::search::Effort;
use crate::problem::constraints::Constraints;

/// What refusals call the family.
pub(in crate::conv) const NAME: &str = "conv_direct";

pub(in crate::conv) fn search(&Request { problem, target, .. }: &Request, search: &mut Search) -> Result<(), String> {
    if problem.is_quantized() {
        search.offer_recipe(fprop_us(block::CHANNELS as u32, problem, target), quantized_recipe(problem));
        return Ok(());
    }
    let (is_wgrad, mut rows) = (problem.pass == Pass::Filter, search.draft());
    for row in conv_direct::ROWS {
        let Spec { dtype, result, has_borders, .. } = row.spec;
        // The result's type is a run-time value in all but wgrad.
        if (row.spec.is_wgrad, has_borders, dtype) == (is_wgrad, problem.has_borders(), problem.dtype)
            && (!is_wgrad || result == problem.result_dtype)
        {
            let us = if is_wgrad { wgrad_us(problem, target) } else { fprop_us(row.spec.channels, problem, target) };
            rows.offer(Cost::of_us(us), row);
        }
    }
    search.adopt(rows, |row| Some(recipe(row, problem)));
    Ok(())
}

/// The fastest of these recipes.
pub(in crate::conv) fn fastest(problem: &Problem, target: &Target) -> Offer {
    let mut offers = Search::new(Effort::Quick, Constraints::default());
    let _never_declines = search(&Request::new(problem, target), &mut offers);
    offers.into_offers().next().expect("the general kernel takes every problem")
}

/// The kernels' argument without its operands, for items of so many output `channels`.
pub(super) fn params(problem: &Problem, channels: u32) -> Params {
    let (is_dgrad, filter) = (problem.ordinary_pass() == Pass::Data, &problem.filter);
    let [input, output] = if is_dgrad { [&problem.output, &problem.input] } else { [&problem.input, &problem.output] };
    let [written, read] =
        if is_dgrad { [CHANNEL, OUTER] } else { [OUTER, CHANNEL] }.map(|axis| filter.used_stride(axis));
    let [group_inputs, group_outputs] = [input, output].map(|tensor| tensor.sizes[CHANNEL] / problem.groups);
    let axes = std::array::from_fn(|i| Axis {
        output: WideDivisor::new(output.sizes[WIDTH + i].max(1)),
        input: input.sizes[WIDTH + i],
        taps: WideDivisor::new(problem.axes[i].taps),
        stride: WideDivisor::new(problem.axes[i].stride),
        dilation: problem.axes[i].dilation,
        // In fprop and wgrad, a border's origin says where the windows start.
        padding_before: if problem.borders[i].is_some() && !is_dgrad { 0 } else { problem.axes[i].before },
        input_stride: input.used_stride(WIDTH + i),
        filter_stride: filter.used_stride(WIDTH + i),
        output_stride: output.used_stride(WIDTH + i),
    });
    let group_stride = if problem.groups > 1 { problem.group_outputs() * filter.used_stride(OUTER) } else { 0 };
    let mut params = Params {
        axes,
        input_strides: [OUTER, CHANNEL].map(|axis| input.used_stride(axis)),
        filter_strides: [written, read, group_stride],
        output_strides: [OUTER, CHANNEL].map(|axis| output.used_stride(axis)),
        group_inputs,
        group_outputs,
        pixels: output.sizes[OUTER] * output.sizes[WIDTH..].iter().product::<u64>(),
        is_dgrad: is_dgrad.into(),
        borders: problem.borders.map(|border| {
            border
                .map_or(Border::none(), |it| it.for_kernel(if is_dgrad { it.first as i64 } else { it.first_window() }))
        }),
        ..Params::zeroed()
    };
    let radices = if problem.pass == Pass::Filter {
        params.items = filter.elements();
        [group_inputs, group_outputs]
    } else {
        let group_sets = group_outputs.div_ceil(channels.into());
        // Neighbours that differ in pixel share weights, which beats coalescing unless a group is thin.
        let (sets, channels_innermost) =
            (group_sets * problem.groups, output.strides[CHANNEL] == 1 && group_inputs < 8);
        (params.items, params.channels_innermost) = (sets * params.pixels, channels_innermost.into());
        if input.span == 0 {
            // There is nothing to sum, however many taps there are.
            (params.group_inputs, params.borders) = (0, [Border::none(); 3]);
            params.axes.iter_mut().for_each(|axis| axis.taps = WideDivisor::new(1));
        }
        [if channels_innermost { sets } else { params.pixels }, group_sets]
    };
    Params { radices: radices.map(WideDivisor::new), ..params }
}

fn recipe(row: &'static Row<Spec>, problem: &Problem) -> Recipe {
    let (params, item_threads) = (params(problem, row.spec.channels), if row.spec.is_wgrad { LANES } else { 1 });
    let (entry, is_swapped, dtype) = (&row.entry, problem.swaps_operands(), problem.result_dtype);
    let grid = Grid::capped(params.items.div_ceil((entry.threads / item_threads).into()));
    let mut recipe = Recipe::new(Algorithm::Direct, entry.name.into(), [entry], 0, move |queue, operands| {
        let [a, b] = operands.sources(is_swapped).map(Global::new);
        let (epilogue, plain) = (operands.epilogue(dtype), (operands.is_plain() && dtype == row.spec.dtype).into());
        // SAFETY: the parameters describe the problem, whose operands the caller vouches for.
        unsafe { queue.launch(entry, grid, &Params { a, b, epilogue, plain, ..params }) }
    });
    recipe.is_general = true;
    recipe
}

fn quantized_recipe(problem: &Problem) -> Recipe {
    let entry = entry_for(quantized_direct::ROWS, |&arithmetic| arithmetic == problem.tensor_core_arithmetic().ok());
    let (params, dtype) = (params(problem, block::CHANNELS as u32), problem.result_dtype);
    let grid = Grid::capped(params.items.div_ceil(entry.threads.into()));
    let mut recipe = Recipe::new(Algorithm::Direct, entry.name.into(), [entry], 0, move |queue, operands| {
        let ([a, b], epilogue) = (operands.sources(false).map(Global::new), operands.epilogue(dtype));
        // SAFETY: the parameters describe the problem, whose operands the caller vouches for.
        unsafe { queue.launch(entry, grid, &operands.quantized(Params { a, b, epilogue, ..params })) }
    });
    recipe.is_general = true;
    recipe
}

/// fprop is bound by its loads or, with few items, by the latency of one thread's chain of them. With few terms,
/// most of its time goes on finding each item and storing its channels, unless memory is slower still.
fn fprop_us(channels: u32, problem: &Problem, target: &Target) -> f64 {
    let fit = &target.calibration.direct;
    let [input, _, output] = problem.operands();
    let sets = (output.sizes[CHANNEL] / problem.groups).div_ceil(channels.into()) * problem.groups;
    let items = (sets * (output.elements() / output.sizes[CHANNEL])) as f64 / f64::from(target.multiprocessors);
    let (terms, loads) = ((problem.taps() * (input.sizes[CHANNEL] / problem.groups)) as f64, f64::from(channels + 1));
    let is_padded = problem.ordinary_pass() == Pass::Data || problem.axes.iter().any(|axis| axis.before > 0);
    let tap_cycles = (problem.taps() - 1) as f64 * fit.tap_cycles * if is_padded { fit.divergence_factor } else { 1.0 };
    let alone = (terms + 1.0) * (fit.term_cycles + loads * fit.load_cycles) + tap_cycles;
    let together = (terms + 1.0) * items * loads / fit.loads_per_cycle;
    let fmas = terms * items * f64::from(channels) / target.rates.fmas_per_cycle(problem.dtype);
    let cycles = together.max(alone).max(fmas) + items * (fit.item_cycles + fit.channel_cycles * f64::from(channels));
    fit.launch_us + (cycles / target.cycles_per_us).max(problem.bytes_touched() / target.bytes_per_us)
}

/// wgrad is bound by its loads or, with few weights, by their latency.
fn wgrad_us(problem: &Problem, target: &Target) -> f64 {
    let fit = &target.calibration.wgrad;
    let weights = problem.filter.elements() as f64 / f64::from(target.multiprocessors);
    let pixel_cycles = (weights / fit.terms_per_cycle).max(fit.term_cycles / f64::from(LANES));
    fit.launch_us + (problem.pixels() as f64 * pixel_cycles + weights * fit.weight_cycles) / target.cycles_per_us
}
