//! The search for a problem whose epilogue [carries](Carried) a part of the next operation. It may find nothing.

use warpweft_kernels::tile::moments::Moments;

use crate::conv::families::hopper;
use crate::conv::families::recipe::{Offer, Recipe, Request, Search};
use crate::conv::problem::epilogue::Carried;
use crate::conv::problem::{CHANNEL, OUTER, Problem};
use crate::prelude::*;
use crate::{Algorithm, ConvOperands};

/// Launches for each image pay only if they take longer than the host does to enqueue them.
const LEAST_IMAGE_US: f64 = 20.0;

/// Each recipe's workspace starts with the partials, as image × channel × part.
pub(super) fn search(problem: &Problem, carried: Carried, target: &Target, search: &mut Search) {
    let is_direct = !problem.is_cropped() && !problem.has_borders() && !problem.has_empty_operand();
    if !is_direct || !search.admits("conv_hopper", Algorithm::ImplicitGemm) {
        return;
    }
    // A tile's rows may lie in several images, so those take a launch each.
    let launches = if carried == Carried::MomentsOfEachImage { problem.images() } else { 1 };
    let (mut each, mut steps, dtype) = (problem.clone(), [0; 3], problem.dtype);
    for (operand, place) in problem.ordinary_places().into_iter().enumerate() {
        if launches > 1 && operand != 1 {
            steps[operand] = each.ordinary_tensors_mut()[place].narrow(OUTER, 1..2, problem.element_bytes());
        }
    }
    let partial_bytes = if carried == Carried::Derivative { size_of::<f32>() } else { size_of::<Moments<f32>>() };
    let part_bytes = problem.operands()[2].sizes[CHANNEL] * partial_bytes as u64;

    let mut gemms = search.nested(Default::default(), launches);
    let _declined = hopper::search(&Request::new(&each, target), &mut gemms);
    for Offer { cost, recipe } in gemms.into_offers().filter(|it| launches == 1 || it.cost.us >= LEAST_IMAGE_US) {
        let image_bytes = part_bytes * u64::from(recipe.statistics_parts);
        let (bytes, clause) =
            (memory::aligned(launches * image_bytes), if launches > 1 { ", image by image" } else { "" });
        let recipe = Recipe::around(recipe, clause, [], bytes, move |queue, operands, gemm| {
            (0..launches).try_for_each(|image| {
                let mut own = ConvOperands {
                    input: operands.input + image * steps[0],
                    workspace: operands.workspace + bytes,
                    ..operands.of_part(image * steps[2], [image, 0], dtype)
                };
                own.statistics.partials += image * image_bytes;
                // SAFETY: the image lies within the caller's operands, with the alignment that it was planned for.
                unsafe { gemm.enqueue(queue, &own) }
            })
        });
        search.offer_recipe(launches as f64 * cost.us, recipe);
    }
}
