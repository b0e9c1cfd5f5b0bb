//! What the implicit GEMMs of all tiers share: a pass as a [`Gemm`], copies of the operands that a kernel
//! cannot read in place, and the path from its accumulators to the result.

mod destination;
mod fold;
mod gather;
mod interleave;
mod merged_groups;
mod operands;
mod output_path;
mod repacking;
mod schedule;
mod split_k;
mod view;
mod window;

use warpweft_kernels::gemm::epilogue::destination::Destination;
use warpweft_kernels::gemm::split_k::Partials;

pub(in crate::conv) use self::destination::destination;
pub(in crate::conv) use self::gather::Gathering;
pub(in crate::conv) use self::operands::Gemm;
pub(in crate::conv) use self::output_path::{OutputCost, OutputPath};
pub(in crate::conv) use self::repacking::Packing;
pub(in crate::conv) use self::schedule::{schedule, schedule_of, split_counts, tile_count};
pub(in crate::conv) use self::split_k::SplitK;
pub(in crate::conv) use self::view::{SPATIAL, View};
pub(in crate::conv) use self::window::{WindowDim, greatest_common_divisor};
use crate::conv::families::prelude::*;
use crate::conv::problem::operands::Statistics;

/// The most that a kernel's 32-bit counts may reach, leaving room for a last tile to overhang.
pub(in crate::conv) const MAX_COUNT: u64 = Divisor::MAX as u64 - (1 << 16);

/// The most pixels along a padded axis of a direct kernel, whose coordinates and their differences are `i32`s.
pub(in crate::conv) const MAX_REACH: u64 = 1 << 29;

/// Declines unless each of the named counts is at most [`MAX_COUNT`].
pub(in crate::conv) fn check_counts<const N: usize>(counts: [(&str, u64); N]) -> Result<(), String> {
    for (what, count) in counts {
        decline_unless!(count <= MAX_COUNT, "there are {count} {what}, and it counts to {MAX_COUNT}");
    }
    Ok(())
}

/// The kernels' form of a count from 1 to [`Divisor::MAX`].
pub(in crate::conv) fn divisor(count: u64) -> Divisor {
    Divisor::new(count.try_into().expect("the count was checked"))
}

/// What changes from one run of the launch that multiplies to the next.
#[derive(Clone, Copy)]
pub(in crate::conv) struct Run {
    /// The address of [`Gemm::a`].
    pub a: u64,
    /// The address of [`Gemm::b`].
    pub b: u64,
    /// Where it writes the result, or packed partials.
    pub destination: Destination,
    /// Where it writes partials in fragments.
    pub partials: Partials,
    /// For a kernel that has those.
    pub statistics: Statistics,
}

/// Searches a family's recipes for a problem, given how to search those for any one GEMM.
pub(in crate::conv) fn search(
    request: &Request,
    search: &mut Search,
    of_gemm: impl Fn(&Gemm, &mut Search) -> Result<(), String>,
) -> Result<(), String> {
    let of_each_form = |request: &Request, search: &mut Search| {
        let gemm = request.gemm()?;
        gemm.check_rows()?;
        // An interleaved matrix has the operands' type, of 16 bits or more. Statistics need a column for each channel.
        if gemm.result_dtype == gemm.dtype && !gemm.is_quantized() && !gemm.has_statistics {
            let forms = [gemm.with_folded_phases(), gemm.with_interleaved_columns(), gemm.interleaved()];
            forms.iter().flatten().for_each(|form| drop(of_gemm(form, search)));
        }
        // The folded form is nearly always faster, so a quick search ends with it.
        let has_folded = gemm.folded().is_some_and(|folded| of_gemm(&folded, search).is_ok());
        if has_folded && !search.is_thorough() {
            return Ok(());
        }
        of_gemm(gemm, search).or_else(|reason| if has_folded { Ok(()) } else { Err(reason) })
    };
    // Merged groups come first, as they are usually faster and so rule the rest out.
    merged_groups::search(request.problem, request.target, search, |merged, search| drop(of_each_form(merged, search)));
    of_each_form(request, search)
}

/// The recipe that repacks a GEMM's operands, multiplies them in one launch of `entry`, and takes the output path.
///
/// `params` gives an argument that meets the kernel's contract, if the run's addresses hold what they should. For
/// 8-bit operands, the kernel takes that with the run's quantization. The `description` has the kernel's name and the
/// choices made for it.
pub(in crate::conv) fn recipe<P: Pod>(
    algorithm: Algorithm,
    description: &str,
    gemm: &Arc<Gemm>,
    output_path: OutputPath,
    (entry, grid): (&'static Entry, Grid),
    params: impl Fn(&Queue<'_>, Run) -> Result<P> + Send + Sync + 'static,
) -> Recipe {
    let description = format!("{description}{}{output_path}{}", gemm.form(), gemm.repacking);
    let (gemm, copies, (second, partials)) = (gemm.clone(), gemm.repacking.cost.bytes, output_path.second_launch());
    let kernels = [gemm.repacking.kernel(), Some(entry), second].into_iter().flatten();
    let finisher = output_path.is_finished_by_main().then_some(entry);
    // SAFETY: the caller vouches for the operands and the workspace, and each launch writes what the next reads.
    Recipe::new(algorithm, description, kernels, copies + partials, move |queue, operands| unsafe {
        let [a, b] = gemm.repacking.enqueue(queue, operands.sources(gemm.is_swapped), operands.workspace)?;
        output_path.enqueue(queue, operands, operands.workspace + copies, |destination, partials| {
            let params = params(queue, Run { a, b, destination, partials, statistics: operands.statistics })?;
            match gemm.is_quantized() {
                true => queue.launch(entry, grid, &operands.quantized_to(params, &destination)),
                false => queue.launch(entry, grid, &params),
            }
        })
    })
    .finished_by(finisher)
}
