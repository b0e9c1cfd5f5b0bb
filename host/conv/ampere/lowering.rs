//! A product in the kernels' terms, whatever the tile.

use std::sync::Arc;

use warpweft_kernels::ops::conv_ampere::DenseSteps;
use warpweft_kernels::ops::conv_ampere::gather::{Axis, Gather, HAS_TERM, Key};
use warpweft_kernels::pipeline::partials::FRAGMENT_ROWS;
use warpweft_kernels::tile::divisor::Divisor;

use crate::Pass;
use crate::arch::Target;
use crate::conv::gemm::{MAX_COUNT, Product, RUN_BYTES, Runs, View};
use crate::conv::problem::{CHANNEL, OUTER, WIDTH};
use crate::conv::recipe::decline_unless;

#[derive(Debug)]
pub(super) struct Lowering {
    /// With its operands in whole runs.
    pub product: Arc<Product>,
    /// The rows that a line of positions takes or, in a filter gradient, the one band of all channels.
    pub line: u64,
    pub gather: Gather,
    pub dense_steps: DenseSteps,
}

impl Lowering {
    pub fn new(product: &Product, target: &Target) -> Result<Self, String> {
        let in_place = |view: &View| view.has_runs_along(CHANNEL) && is_whole_runs(view, CHANNEL);
        let transposed = product.pass != Pass::Filter
            && product.dense.has_runs_along(OUTER)
            && [OUTER, CHANNEL].iter().all(|&axis| is_whole_runs(&product.dense, axis));
        let stays = [in_place(&product.windowed), transposed || in_place(&product.dense)];
        let product = product.staged(stays.map(|stays| (!stays).then_some(Runs::Channels(RUN_BYTES))), target)?;
        for view in [&product.windowed, &product.dense] {
            let bytes = view.span(product.groups) * view.element_bytes;
            decline_unless!(bytes <= RUN_BYTES << 32, "an operand spans {bytes} bytes, and it reaches 64 GiB");
        }

        let band = product.channels().next_multiple_of(FRAGMENT_ROWS.into());
        let (line, tap_channels) = match product.pass {
            Pass::Filter => (band, band),
            _ => (product.slides[0].positions, product.channels()),
        };
        let tap_terms = tap_channels.div_ceil(run_elements(&product.windowed));
        let terms = tap_terms * product.taps();
        decline_unless!(terms <= MAX_COUNT, "a window has {terms} runs of channels, and it counts to {MAX_COUNT}");
        let (gather, dense_steps) = (gather(&product, tap_terms)?, dense_steps(&product, transposed));
        Ok(Self { product: Arc::new(product), line, gather, dense_steps })
    }

    /// The products in one sum of the phase that has the most.
    pub fn longest_sum(&self) -> u64 {
        if self.product.pass == Pass::Filter {
            return self.product.positions();
        }
        self.tap_channels() * self.gather.axes.iter().map(|axis| u64::from(axis.taps[0].get())).product::<u64>()
    }

    /// The products in one sum, on average over the phases.
    pub fn mean_sum(&self) -> f64 {
        match self.product.phases() {
            1 => self.longest_sum() as f64,
            phases => (self.tap_channels() * self.product.taps()) as f64 / phases as f64,
        }
    }

    /// A group's channels, with the zeros that fill their last run.
    fn tap_channels(&self) -> u64 {
        u64::from(self.gather.runs) * run_elements(&self.product.windowed)
    }
}

fn run_elements(view: &View) -> u64 {
    RUN_BYTES / view.element_bytes
}

/// A run that went past the end of an axis would bring in whatever lies there.
fn is_whole_runs(view: &View, axis: usize) -> bool {
    view.sizes[axis].is_multiple_of(run_elements(view))
}

fn in_runs(view: &View, elements: u64) -> u32 {
    (elements / run_elements(view)) as u32
}

fn gather(product: &Product, tap_terms: u64) -> Result<Gather, String> {
    let (view, window) = (&product.windowed, product.window());
    let taps = window.axes.map(|axis| axis.taps.div_ceil(axis.period.get()));
    let field_bits = taps.map(|taps| taps.next_power_of_two().ilog2() + 1);
    decline_unless!(
        2 * field_bits.iter().sum::<u32>() <= HAS_TERM.ilog2(),
        "the filter has over 4096 taps, with each size rounded up to a power of two"
    );

    let (mut guards, mut next_unit) = (HAS_TERM, 1);
    let axes: [Axis; 3] = std::array::from_fn(|i| {
        let (dilation, step) = (window.axes[i].dilation, in_runs(view, view.strides[WIDTH + i]));
        let units = [next_unit, next_unit << field_bits[i]];
        next_unit = units[1] << field_bits[i];
        guards |= (units[1] | next_unit) / 2;
        Axis {
            positions: Divisor::new(product.slides[i].positions as u32),
            dilation: Divisor::new(dilation),
            taps: [taps[i], (taps[i] - 1).max(1)].map(Divisor::new),
            reach: (taps[i] - 1) * dilation,
            pixels: product.slides[i].pixels as u32,
            step,
            units,
            tap: Key { offset: dilation.wrapping_mul(step), bounds: units[0].wrapping_sub(units[1]) },
        }
    });
    Ok(Gather {
        window,
        axes,
        image_step: in_runs(view, view.strides[OUTER]),
        group_step: in_runs(view, view.group_step),
        positions: product.positions() as u32,
        runs: product.channels().div_ceil(run_elements(view)) as u32,
        tap_terms: Divisor::new(tap_terms as u32),
        guards,
        empty_bounds: guards - axes.iter().map(|axis| axis.units[1]).sum::<u32>(),
    })
}

fn dense_steps(product: &Product, transposed: bool) -> DenseSteps {
    let (view, window) = (&product.dense, product.window());
    let step = |axis: usize| in_runs(view, view.strides[axis]);
    let (mut origin, mut axes) = (0, std::array::from_fn(|i| step(WIDTH + i)));
    if product.pass == Pass::Data {
        origin = (0..3).map(|i| (product.slides[i].taps as u32 - 1) * axes[i]).sum();
        axes = axes.map(u32::wrapping_neg);
    }
    DenseSteps {
        origin,
        axes,
        taps: std::array::from_fn(|i| axes[i].wrapping_mul(window.axes[i].period.get())),
        run: if transposed { view.strides[CHANNEL] as u32 } else { 1 },
        image: step(OUTER),
        group: in_runs(view, view.group_step),
        row: step(if transposed { CHANNEL } else { OUTER }),
        transposed: transposed.into(),
    }
}
