//! The filter's gradient.

use std::fmt;
use std::sync::Arc;

use warpweft_kernels::instr::global::Global;
use warpweft_kernels::ops::conv_depthwise::{THREADS, filter::Params};
use warpweft_kernels::table::Entry;
use warpweft_kernels::tile::divisor::Divisor;

use super::MAX_CHAIN;
use super::cost::Work;
use super::stripes::{Stripes, windowed_steps};
use crate::arch::Target;
use crate::conv::gemm::{MAX_COUNT, SPATIAL};
use crate::conv::part_sum::PartSum;
use crate::conv::problem::{CHANNEL, OUTER};
use crate::conv::recipe::Recipe;
use crate::launch::{Grid, Queue};
use crate::{RawOperands, Result};

/// How many times over the parts may fill the device.
const WAVES: [u64; 3] = [1, 2, 4];

pub(super) fn recipes(stripes: Stripes, target: &Target) -> Vec<Arc<dyn Recipe>> {
    let (product, row, work) = (&stripes.product, stripes.row, Work::new(&stripes));
    let ([classes, chunks], taps) = (stripes.classes_and_chunks(), stripes.taps());
    let rows = (classes * taps[1]).div_ceil(row.spec.chunks);
    let radices = [stripes.tiles() as u32, chunks, rows, taps[2], product.channels() as u32];
    let kinds = radices.iter().fold(1u64, |kinds, &radix| kinds.saturating_mul(radix.into()));
    let (count, depth) = (stripes.count().saturating_mul(product.images()), u64::from(THREADS) / stripes.lanes);
    if count > MAX_COUNT / 2 || kinds > MAX_COUNT {
        return Vec::new();
    }

    let slots = u64::from(target.multiprocessors * row.entry.resident_blocks);
    let longest = MAX_CHAIN / u64::from(row.spec.length);
    let mut turns =
        WAVES.map(|waves| count.div_ceil(depth).div_ceil((waves * slots / kinds).max(1)).min(longest)).to_vec();
    turns.dedup();
    let [along, second, third] = stripes.order.map(|i| SPATIAL[i]);
    let recipe = |turns: u64| {
        let parts = count.div_ceil(turns * depth);
        let sum = PartSum::new(product, [OUTER, along, second, third, CHANNEL], parts, target)?;
        let blocks = Some(kinds * parts).filter(|&blocks| blocks <= MAX_COUNT)?;
        let estimate_us = work.filter_us(blocks, turns, target) + sum.estimate_us();
        let (blocks, part_stripes) = (blocks as u32, (turns * depth) as u32);
        Some(Arc::new(Filter { stripes: stripes.clone(), radices, blocks, part_stripes, sum, estimate_us }) as _)
    };
    turns.into_iter().filter_map(recipe).collect()
}

#[derive(Debug)]
struct Filter {
    stripes: Stripes,
    radices: [u32; 5],
    blocks: u32,
    part_stripes: u32,
    sum: PartSum,
    estimate_us: f64,
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.stripes, self.sum)
    }
}

impl Recipe for Filter {
    fn kernels(&self) -> Vec<&'static Entry> {
        vec![&self.stripes.row.entry, self.sum.entry]
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
    }

    fn workspace_bytes(&self) -> u64 {
        self.sum.workspace_bytes()
    }

    unsafe fn enqueue(&self, queue: Queue<'_>, operands: &RawOperands) -> Result<()> {
        let (Stripes { row, product, .. }, stripes) = (&self.stripes, &self.stripes);
        let [windowed, gradient] = product.addresses(operands).map(Global::new);
        let params = Params {
            windowed,
            gradient,
            partials: Global::new(operands.workspace),
            windowed_steps: windowed_steps(&product.windowed),
            gradient_steps: [product.dense.strides[OUTER], product.dense.stride_across_groups(CHANNEL)],
            walk: stripes.walk,
            radices: self.radices.map(Divisor::new),
            classes: Divisor::new(stripes.classes_and_chunks()[0]),
            group_outputs: Divisor::new(product.columns() as u32),
            lane_bits: stripes.lanes.ilog2(),
            channels: stripes.channels() as u32,
            stripes: (stripes.count() * product.images()) as u32,
            part_stripes: self.part_stripes,
            unused: 0,
        };
        let grid = Grid { shared_bytes: row.spec.shared_bytes(), ..Grid::of(self.blocks) };
        // SAFETY: the stripes meet the kernel's contract, which writes every part, and the caller vouches for the rest.
        unsafe {
            queue.launch(&row.entry, grid, &params)?;
            self.sum.enqueue(queue, operands)
        }
    }
}
