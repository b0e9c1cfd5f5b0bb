//! Recipes for the vector kernels, which differ in the length of a piece.

use warpweft_kernels::ops::conv::causal::{Axis, MAX_VECTOR_LENGTH, Role, Spec, TAPS};
use warpweft_kernels::table::Row;
use warpweft_kernels::table::conv_causal::ROWS;

use super::{LOAD_US, Launch, Scope, general, memory_us, resident_threads, thread_map};
use crate::CausalPass;
use crate::conv::causal::problem::Problem;
use crate::prelude::*;

/// The numbers of batches that a thread may have. The last keeps a sum of the backward pass to a few thousand terms.
const BATCHES: [u64; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];
/// The positions that a thread could stream in the time that it spends on its filter and its halo.
const SETUP_POSITIONS: f64 = 2.0;
/// The same in a forward pass along channels, which loads both beside its first batch.
const OVERLAPPED_SETUP_POSITIONS: f64 = 0.25;

/// The launches of each recipe, or the reason why there is none.
pub(super) fn recipes(problem: &Problem, target: &Target) -> Result<Vec<Vec<Launch>>, String> {
    let Row { entry, spec } = row_for(problem, target)?;
    let ([rows, channels, length], is_backward) = (problem.input.sizes, spec.role == Role::Backward);
    let (vector, batch, along_time) =
        (u64::from(spec.vector), u64::from(spec.batch), spec.vectors_along == Some(Axis::Time));
    // A row that starts within a vector may reach one more.
    let is_ragged = along_time && problem.input.used_strides()[..2].iter().any(|stride| stride % vector != 0);
    let extent = length + if is_ragged { vector - 1 } else { 0 };
    let lanes = if along_time { extent.div_ceil(batch).next_power_of_two().min(LANES.into()) } else { 1 };
    // The backward pass along channels walks past its piece, within its last batch.
    let overlap = if is_backward && !along_time { TAPS as u64 - 1 } else { 0 };
    let setup = if is_backward || along_time { SETUP_POSITIONS } else { OVERLAPPED_SETUP_POSITIONS };

    let (mut recipes, ends) = (Vec::new(), general::ends(problem, target));
    for batches in BATCHES.into_iter().filter(|batches| batches * batch - overlap >= TAPS as u64) {
        let span = batches * batch * lanes - overlap;
        let pieces = extent.div_ceil(span);
        let map =
            thread_map([rows, if along_time { channels } else { channels / vector }, pieces], span, lanes, along_time);
        let positions = (span.min(extent) / lanes).max(1) as f64;
        let streaming_us = memory_us(problem, target) * (1.0 + (setup + overlap as f64) / positions);
        // Memory idles while the last threads end, for about half of one's time.
        let thread_us = batches as f64 * LOAD_US;
        let waves = (map.units as f64 * lanes as f64 / resident_threads(entry, target) as f64).max(1.0);
        let us = (streaming_us + thread_us / 2.0).max(waves * thread_us);
        let splits = if is_backward { rows * pieces } else { 0 };
        let launch = Launch { entry, map, scope: Scope::Rows, splits, sequence_splits: 0, us };
        recipes.push([&[launch], &ends[..]].concat());
        if pieces == 1 {
            break;
        }
    }
    Ok(recipes)
}

fn row_for(problem: &Problem, target: &Target) -> Result<&'static Row<Spec>, String> {
    let ([_, channels, length], dtype) = (problem.input.sizes, problem.dtypes[0]);
    let require = |holds: bool, reason: &str| holds.then_some(()).ok_or_else(|| reason.to_owned());
    require(problem.width() <= TAPS as u64, &format!("it takes at most {TAPS} taps"))?;
    require(problem.history() < problem.width(), "it takes no dilation")?;
    require(problem.input.span > 0 && length > problem.history().max(1), "the sequences are too short to need it")?;
    require(length <= MAX_VECTOR_LENGTH, &format!("it takes a length of at most {MAX_VECTOR_LENGTH}"))?;

    let strides: Vec<_> = problem.streamed().iter().map(|tensor| tensor.used_strides()).collect();
    let axis = match [1, 2].map(|axis| strides.iter().all(|strides| strides[axis] == 1)) {
        [_, true] => Axis::Time,
        [true, _] => Axis::Channel,
        _ => {
            return Err(
                "it needs a stride of 1 along the same axis of the input, the output and their gradients".into()
            );
        }
    };
    let role = if problem.pass == CausalPass::Forward { Role::Fprop } else { Role::Backward };
    let row =
        ROWS.iter().find(|Row { spec, .. }| (spec.dtype, spec.role, spec.vectors_along) == (dtype, role, Some(axis)));
    let row = row.ok_or_else(|| format!("it has no kernel for {dtype}"))?;
    target.admit(row.entry.tier)?;

    let (vector, size) = (u64::from(row.spec.vector), dtype.size() as u64);
    require(problem.alignment >= vector * size, &format!("it needs an alignment of {} bytes", vector * size))?;
    if axis == Axis::Time {
        let agree = strides.iter().all(|own| (0..2).all(|axis| own[axis] % vector == strides[0][axis] % vector));
        require(agree, &format!("the tensors' strides must differ by multiples of {vector}"))?;
    } else {
        let mut counts = strides.iter().flat_map(|&[row, _, position]| [row, position]).chain([channels]);
        require(counts.all(|it| it % vector == 0), &format!("the channels and strides must be multiples of {vector}"))?;
        require(strides.iter().all(|own| own[2] * size <= i32::MAX as u64), "positions must be under 2 GiB apart")?;
    }
    Ok(row)
}
