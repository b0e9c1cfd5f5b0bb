//! Recipes for the depthwise kernels.

mod cost;
mod filter;
mod forward;
mod stripes;

use std::sync::Arc;

use warpweft_kernels::ops::conv_depthwise::Spec;
use warpweft_kernels::table::{Row, conv_depthwise::ROWS};

use self::stripes::Stripes;
use crate::conv::families::gemm::{Product, RUN_BYTES, Runs};
use crate::conv::planner::recipe::{Brief, Family, SHORTLIST, decline_unless};
use crate::conv::planner::search::{Cost, Search};
use crate::device::arch::MAX_CHAIN_TERMS;
use crate::{Algorithm, DType, Pass};

/// The most products that a thread adds in one chain, where the result may be f32.
const MAX_CHAIN: u64 = 4096;
/// With more channels than this on both sides of a group, loads would be shared too little.
const MAX_NARROW_CHANNELS: u64 = 32;

/// A climb seldom gains this factor.
const PATIENCE: f64 = 2.5;

pub(in crate::conv) const FAMILY: Family = Family {
    name: "conv_depthwise",
    algorithm: Algorithm::Direct,
    passes: &[Pass::Forward, Pass::Data, Pass::Filter],
    search,
};

fn search(brief @ &Brief { problem, target, .. }: &Brief, search: &mut Search) -> Result<(), String> {
    decline_unless!(problem.dtype != DType::F64, "it does not take f64");
    let (narrow, is_filter) = (problem.group_inputs().min(problem.group_outputs()), problem.pass == Pass::Filter);
    decline_unless!(narrow <= MAX_NARROW_CHANNELS, "a group has over {MAX_NARROW_CHANNELS} channels on each side");
    let product = brief.product()?;
    let terms = product.channels().saturating_mul(product.taps());
    let most = if product.dtype == DType::F32 { MAX_CHAIN } else { MAX_CHAIN_TERMS.into() };
    decline_unless!(is_filter || terms <= most, "a sum has {terms} terms, and it takes {most}");

    let admitted = ROWS.iter().filter(|row| {
        row.spec.dtype == product.dtype && (row.spec.chunks > 0) == is_filter && row.entry.tier <= target.tier
    });
    let is_newest =
        |row: &&Row<Spec>| admitted.clone().all(|other| other.spec != row.spec || other.entry.tier <= row.entry.tier);
    let mut rows: Vec<_> = admitted.clone().filter(is_newest).collect();
    decline_unless!(!rows.is_empty(), "it rounds to bf16 with an instruction of sm_80");
    rows.retain(|row| search.wants(Cost::of_us(cost::floor_us(&row.spec, product, target))));

    // Lanes that run along the groups want their weights side by side too.
    let repacks =
        !is_filter && product.groups > 1 && product.result.is_channels_last() && product.dense.group_step != 1;
    let repacked = repacks.then(|| product.staged([None, Some(Runs::Groups(RUN_BYTES))], target)).and_then(Result::ok);
    let products: Vec<_> = repacked.into_iter().map(Arc::new).chain([product.clone()]).collect();
    let pairs = products.iter().flat_map(|product| rows.iter().map(move |&row| (row, product)));
    let pairs: Vec<_> = pairs.filter(|(row, product)| Stripes::suit(&row.spec, product)).collect();
    let is_built = if is_filter {
        let ways = explore(&pairs, search.draft(), |stripes, ways| filter::offer(stripes, target, ways));
        search
            .adopt(ways.shortlist(SHORTLIST, |way| way.stripes.row.entry.name), |way| filter::Filter::new(way, target))
    } else {
        let ways = explore(&pairs, search.draft(), |stripes, ways| forward::offer(stripes, target, ways));
        search.adopt(ways.shortlist(SHORTLIST, |way| way.stripes.row.entry.name), Some)
    };
    decline_unless!(is_built, "a stride passes 2 GiB, a padded axis 2^29 pixels, or its threads 2^31");
    Ok(())
}

/// Explores the stripes of each pair of a kernel and a product that it suits.
fn explore<T>(
    pairs: &[(&'static Row<Spec>, &Arc<Product>)],
    mut ways: Search<T>,
    visit: impl Fn(&Stripes, &mut Search<T>),
) -> Search<T> {
    let [places, spacings, lanes] = Stripes::CHOICES;
    // The last kernel for the first product has the most channels. Where there are few, each has a climb of its own.
    let widest = pairs.iter().rposition(|(_, product)| Arc::ptr_eq(product, pairs[0].1)).unwrap_or(0);
    let starts = [[0, 0, 0, widest], [0; 4]];
    let starts = &starts[..if pairs.len() == 2 { 2 } else { 1 }];
    ways.explore([places, spacings, lanes, pairs.len()], starts, PATIENCE, |ways, [place, spacing, lanes, pair]| {
        let (row, product) = pairs[pair];
        Stripes::new(row, product, [place, spacing, lanes]).inspect(|stripes| visit(stripes, ways));
    });
    ways
}
