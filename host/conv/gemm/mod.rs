//! What the implicit matrix products of all tiers share: a pass as a [`Product`], copies of the operands that a kernel
//! cannot read in place, and the way from its sums to the result.

mod bundle;
mod destination;
mod fold;
mod gather;
mod product;
mod schedule;
mod sink;
mod slide;
mod split;
mod staging;
mod view;
mod weave;

use std::fmt::{self, Debug, Display};
use std::sync::Arc;

use warpweft_kernels::pipeline::{destination::Destination, partials::Partials};
use warpweft_kernels::table::Entry;
use warpweft_kernels::tile::divisor::Divisor;

use self::bundle::Bundling;
pub(super) use self::destination::destination;
pub(super) use self::gather::Gathering;
pub(super) use self::product::Product;
pub(super) use self::schedule::{part_counts, schedule};
pub(super) use self::sink::Sink;
pub(super) use self::slide::{Slide, greatest_common_divisor};
pub(super) use self::staging::Runs;
pub(super) use self::view::{RUN_BYTES, SPATIAL, View};
use super::problem::Problem;
use super::recipe::{Offer, Recipe};
use crate::arch::Target;
use crate::launch::Queue;
use crate::{RawOperands, Result};

/// The most that a kernel's 32-bit counts may reach, leaving room for a last tile to overhang.
pub(super) const MAX_COUNT: u64 = Divisor::MAX as u64 - (1 << 16);

/// The most pixels along a padded axis of a direct kernel, whose coordinates and their differences are `i32`s.
pub(super) const MAX_REACH: u64 = 1 << 29;

/// The kernels' form of a count from 1 to [`Divisor::MAX`].
pub(super) fn divisor(count: u64) -> Divisor {
    Divisor::new(count.try_into().expect("the count was checked"))
}

/// The launch that multiplies. It prints as the kernel's name and the choices made for it.
pub(super) trait MainLaunch: Debug + Display + Send + Sync + 'static {
    fn entry(&self) -> &'static Entry;

    /// The expected time of this launch alone, in microseconds.
    fn estimate_us(&self) -> f64;

    /// # Safety
    ///
    /// The run's addresses hold the product's operands, its result and its partial sums.
    unsafe fn enqueue(&self, queue: Queue<'_>, run: &Run) -> Result<()>;
}

/// What changes from one run of a [`MainLaunch`] to the next.
pub(super) struct Run {
    /// The address of [`Product::windowed`].
    pub windowed: u64,
    /// The address of [`Product::dense`].
    pub dense: u64,
    pub destination: Destination,
    pub partials: Partials,
}

/// A family's offers for a problem, given those that it makes for any one product.
pub(super) fn offers(
    problem: &Problem,
    target: &Target,
    of_product: impl Fn(&Product) -> Result<Vec<Offer>, String>,
) -> Result<Vec<Offer>, String> {
    let mut offers = offers_as_grouped(problem, &of_product)?;
    for (bundling, bundles) in Bundling::all(problem, target) {
        let products = offers_as_grouped(&bundles, &of_product).unwrap_or_default();
        offers.extend(products.iter().filter_map(Offer::recipe).map(|product| bundling.around(product)));
    }
    Ok(offers)
}

fn offers_as_grouped(
    problem: &Problem,
    of_product: impl Fn(&Product) -> Result<Vec<Offer>, String>,
) -> Result<Vec<Offer>, String> {
    let product = Product::new(problem)?;
    product.check_rows()?;
    let mut offers = product.offers_in_each_form(&of_product)?;
    let straight = offers.iter().filter_map(Offer::recipe).min_by(|a, b| a.estimate_us().total_cmp(&b.estimate_us()));
    let Some(fused) = straight.cloned() else { return Ok(offers) };
    for form in [product.woven(), product.with_folded_phases(), product.with_woven_columns()].into_iter().flatten() {
        let either = |plain: &Arc<dyn Recipe>| Either { plain: plain.clone(), fused: fused.clone() };
        let plain = of_product(&form).unwrap_or_default();
        offers.extend(plain.iter().filter_map(Offer::recipe).map(|plain| Offer::Recipe(Arc::new(either(plain)))));
    }
    Ok(offers)
}

/// The recipe that stages the product's operands, runs `main`, and adds up its parts.
pub(super) fn offer(product: &Arc<Product>, sink: Sink, main: impl MainLaunch) -> Offer {
    let estimate_us = product.staging.estimate_us() + main.estimate_us() + sink.estimate_us();
    Offer::Recipe(Arc::new(Gemm { product: product.clone(), sink, main, estimate_us }))
}

#[derive(Debug)]
struct Gemm<M> {
    product: Arc<Product>,
    sink: Sink,
    main: M,
    estimate_us: f64,
}

impl<M: MainLaunch> Display for Gemm<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}{}", self.main, self.product.form(), self.sink, self.product.staging)
    }
}

impl<M: MainLaunch> Recipe for Gemm<M> {
    fn kernels(&self) -> Vec<&'static Entry> {
        self.product.staging.kernels().into_iter().chain([self.main.entry()]).chain(self.sink.kernel()).collect()
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
    }

    fn workspace_bytes(&self) -> u64 {
        self.product.staging.workspace_bytes() + self.sink.workspace_bytes()
    }

    unsafe fn enqueue(&self, queue: Queue<'_>, operands: &RawOperands) -> Result<()> {
        let staging = &self.product.staging;
        let (destination, partials) = self.sink.targets(operands, operands.workspace + staging.workspace_bytes());
        // SAFETY: the caller vouches for the operands and the workspace, and each launch writes what the next reads.
        unsafe {
            let [windowed, dense] = staging.enqueue(queue, self.product.addresses(operands), operands.workspace)?;
            let run = Run { windowed, dense, destination, partials };
            self.main.enqueue(queue, &run)?;
            self.sink.enqueue(queue, &run, operands.output)
        }
    }
}

/// A woven product is rounded before it reaches the result, and one with folded phases has other channels than the
/// bias. So a run with an epilogue goes the straight way instead.
#[derive(Debug)]
struct Either {
    plain: Arc<dyn Recipe>,
    fused: Arc<dyn Recipe>,
}

impl Display for Either {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.plain, f)
    }
}

impl Recipe for Either {
    fn kernels(&self) -> Vec<&'static Entry> {
        [self.plain.kernels(), self.fused.kernels()].concat()
    }

    fn estimate_us(&self) -> f64 {
        self.plain.estimate_us()
    }

    fn workspace_bytes(&self) -> u64 {
        self.plain.workspace_bytes().max(self.fused.workspace_bytes())
    }

    unsafe fn enqueue(&self, queue: Queue<'_>, operands: &RawOperands) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { if operands.is_plain() { &self.plain } else { &self.fused }.enqueue(queue, operands) }
    }
}
