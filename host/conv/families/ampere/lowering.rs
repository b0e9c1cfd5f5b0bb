//! A product in the kernels' terms, whatever the tile.

use std::sync::Arc;

use warpweft_kernels::pipeline::partials::FRAGMENT_ROWS;

use crate::Pass;
use crate::conv::families::gemm::{Gathering, Product, RUN_BYTES, Runs, View};
use crate::conv::problem::{CHANNEL, OUTER};
use crate::device::arch::Target;

#[derive(Debug)]
pub(super) struct Lowering {
    /// With its operands in whole runs.
    pub product: Arc<Product>,
    pub gathering: Gathering,
}

impl Lowering {
    pub fn new(product: &Product, target: &Target) -> Result<Self, String> {
        let run = RUN_BYTES / product.windowed.element_bytes;
        // A run that went past the end of an axis would bring in whatever lies there.
        let is_whole_runs = |view: &View, axis: usize| view.sizes[axis].is_multiple_of(run);
        let in_place = |view: &View| view.has_runs_along(CHANNEL) && is_whole_runs(view, CHANNEL);
        let transposed = product.pass != Pass::Filter
            && product.dense.has_runs_along(OUTER)
            && [OUTER, CHANNEL].iter().all(|&axis| is_whole_runs(&product.dense, axis));
        let stays = [in_place(&product.windowed), transposed || in_place(&product.dense)];
        let product = product.staged(stays.map(|stays| (!stays).then_some(Runs::Channels(RUN_BYTES))), target)?;
        let gathering = Gathering::new(&product, run, FRAGMENT_ROWS.into(), transposed)?;
        Ok(Self { product: Arc::new(product), gathering })
    }
}
