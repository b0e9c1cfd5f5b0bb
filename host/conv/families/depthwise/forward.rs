//! The forward pass and the data gradient.

use std::fmt;

use warpweft_kernels::instr::global::Global;
use warpweft_kernels::ops::conv_depthwise::{THREADS, forward::Params};
use warpweft_kernels::table::Entry;
use warpweft_kernels::tile::divisor::Divisor;

use super::cost::Work;
use super::stripes::{Stripes, windowed_steps};
use crate::conv::families::gemm::MAX_COUNT;
use crate::conv::planner::recipe::Recipe;
use crate::conv::planner::search::{Cost, Search};
use crate::conv::problem::{CHANNEL, OUTER};
use crate::device::arch::Target;
use crate::plan::launch::Queue;
use crate::planner::rows::grid_of;
use crate::{Algorithm, ConvOperands, Result};

/// More images for each thread spread the work of finding its stripe, and fewer fill the device.
const SHEAVES: [u64; 3] = [1, 2, 4];

/// Offers the ways to run the stripes.
pub(super) fn offer(stripes: &Stripes, target: &Target, ways: &mut Search<Forward>) {
    let (product, work) = (&stripes.product, Work::new(stripes));
    let filter_bytes = product.dense.span(product.groups) * product.dense.element_bytes;
    let each = (stripes.lanes * stripes.tiles()).saturating_mul(stripes.count());
    for sheaf in SHEAVES.into_iter().filter(|&sheaf| sheaf <= product.images() && filter_bytes <= MAX_COUNT) {
        let threads = each.saturating_mul(product.images().div_ceil(sheaf));
        if threads <= MAX_COUNT {
            let cost = product.staging.cost() + Cost::of_us(work.forward_us(threads, sheaf, target));
            ways.offer(cost, Forward { stripes: stripes.clone(), sheaf: sheaf as u32, threads: threads as u32 });
        }
    }
}

#[derive(Debug)]
pub(super) struct Forward {
    pub stripes: Stripes,
    sheaf: u32,
    threads: u32,
}

impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.stripes)?;
        if self.sheaf > 1 {
            write!(f, ", {} images a thread", self.sheaf)?;
        }
        write!(f, "{}", self.stripes.product.staging)
    }
}

impl Recipe for Forward {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Direct
    }

    fn kernels(&self) -> Vec<&'static Entry> {
        self.stripes.product.staging.kernels().into_iter().chain([&self.stripes.row.entry]).collect()
    }

    fn workspace_bytes(&self) -> u64 {
        self.stripes.product.staging.cost().bytes
    }

    unsafe fn enqueue(&self, queue: &Queue<'_>, operands: &ConvOperands) -> Result<()> {
        let (stripes, product) = (&self.stripes, &self.stripes.product);
        // SAFETY: the caller vouches for the operands and the workspace.
        let [windowed, filter] =
            unsafe { product.staging.enqueue(queue, product.addresses(operands), operands.workspace) }?;
        let (dense, result) = (&product.dense, &product.result);
        let params = Params {
            epilogue: operands.epilogue(product.dtype),
            windowed: Global::new(windowed),
            filter: Global::new(filter + product.tap_steps().0 * dense.element_bytes),
            windowed_steps: windowed_steps(&product.windowed),
            filter_steps: [dense.group_step, dense.strides[OUTER], dense.strides[CHANNEL]]
                .map(|step| (step * dense.element_bytes) as u32),
            plain: operands.is_plain().into(),
            result_steps: [result.strides[OUTER], result.stride_across_groups(CHANNEL)],
            walk: stripes.walk,
            lanes: Divisor::new(stripes.lanes as u32),
            tiles: Divisor::new(stripes.tiles() as u32),
            group_outputs: Divisor::new(product.columns() as u32),
            group_inputs: product.channels() as u32,
            channels: stripes.channels() as u32,
            images: product.images() as u32,
            sheaf: self.sheaf,
            threads: self.threads,
        };
        // SAFETY: the stripes meet the kernel's contract.
        unsafe {
            queue.launch(
                &stripes.row.entry,
                grid_of(&stripes.row.entry, self.threads.div_ceil(THREADS).into()),
                &params,
            )
        }
    }
}
