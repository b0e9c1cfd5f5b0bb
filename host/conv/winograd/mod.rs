//! Recipes for Winograd's convolution.

mod form;
mod fused;
mod layer;
mod staged;
mod transform;

use std::sync::Arc;

use self::form::Form;
use self::fused::Fused;
use self::layer::Layer;
pub(super) use self::transform::Transform;
use super::problem::Problem;
use super::recipe::{Family, Offer, decline_unless};
use crate::arch::Target;
use crate::{Algorithm, Pass, Precision};

pub(super) const FAMILY: Family = Family {
    name: "winograd",
    algorithm: Algorithm::Winograd,
    passes: &[Pass::Forward, Pass::Data, Pass::Filter],
    offers,
};

fn offers(problem: &Problem, target: &Target) -> Result<Vec<Offer>, String> {
    let layers = [Layer::new(problem, Form::TWO)?, Layer::new(problem, Form::FOUR)?];
    decline_unless!(
        problem.precision != Precision::Strict,
        "it adds before it multiplies, which the precision does not allow"
    );
    let mut offers: Vec<_> =
        layers.iter().flat_map(|layer| staged::recipes(layer, target)).map(Offer::Recipe).collect();
    if offers.is_empty() {
        let reason = "the filter or the smallest slab passes its 32-bit counts, or no product takes the depth".into();
        offers.push(Offer::Refusal { kernel: "winograd_spread", reason });
    }
    offers.push(match Fused::new(&layers[0], target) {
        Ok(fused) => Offer::Recipe(Arc::new(fused)),
        Err(reason) => Offer::Refusal { kernel: "winograd_fused", reason },
    });
    Ok(offers)
}
