//! A cropped input is a view of what is kept, which every kernel reads or writes where it lies.

use crate::conv::families::direct;
use crate::conv::families::recipe::{Offer, Recipe, Search};
use crate::conv::problem::{CHANNEL, Problem, Tensor, WIDTH};
use crate::prelude::*;
use crate::{ConvOperands, Pass};

/// Searches a problem with a crop, given how to search one without. The `search` must have no offers yet.
pub(super) fn search(
    problem: &Problem,
    target: &Target,
    search: &mut Search,
    uncropped: impl FnOnce(&Problem, &mut Search),
) {
    let (mut kept, mut offset) = (Problem { crop: [[0; 2]; 3], ..problem.clone() }, 0);
    // A data gradient must also write what is cropped, which is one box on each side of each axis.
    let (is_data, mut fills, mut fills_us) = (problem.pass == Pass::Data, Vec::new(), 0.0);
    let (dtype, element_bytes) =
        (problem.dtype, if is_data { problem.result_dtype } else { problem.dtype }.size() as u64);
    for (i, [before, after]) in problem.crop.into_iter().enumerate().rev() {
        let (axis, size) = (WIDTH + i, kept.input.sizes[WIDTH + i]);
        for range in [0..before, size - after..size] {
            let mut cropped = kept.input;
            let start = offset + cropped.narrow(axis, range, element_bytes);
            if is_data && cropped.span > 0 {
                let Offer { cost, recipe } = fill(problem, cropped, target);
                fills.push((start, recipe));
                fills_us += cost.us;
            }
        }
        offset += kept.input.narrow(axis, before..size - after, element_bytes);
    }

    uncropped(&kept, search);
    let fills = Arc::<[(u64, Arc<Recipe>)]>::from(fills);
    search.wrap_offers(fills_us, |recipe| {
        let (kernels, fills) = (fills.iter().flat_map(|(_, fill)| fill.kernels.clone()), fills.clone());
        Arc::new(Recipe::around(recipe.clone(), ", input cropped", kernels, 0, move |queue, operands, kept| {
            let moved = |bytes: u64| match is_data {
                true => operands.of_part(bytes, [0, 0], dtype),
                false => ConvOperands { input: operands.input.wrapping_add(bytes), ..*operands },
            };
            // SAFETY: each box lies within the caller's input or its gradient, with the alignment that it was planned for.
            unsafe {
                fills.iter().try_for_each(|(start, fill)| fill.enqueue(queue, &moved(*start)))?;
                kept.enqueue(queue, &moved(offset))
            }
        }))
    });
}

/// The recipe that runs the epilogue on zeros for a box of a data gradient: that of a layer with no output channels.
fn fill(problem: &Problem, cropped: Tensor, target: &Target) -> Offer {
    let mut empty = Problem { input: cropped, borders: [None; 3], ..problem.clone() };
    empty.output.narrow(CHANNEL, 0..0, problem.element_bytes());
    direct::fastest(&empty, target)
}
