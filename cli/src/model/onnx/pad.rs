//! A Pad node before a convolution, as that layer's own padding.

use super::Values;
use super::node::Node;
use crate::conv::layer::{Layer, Padding, PaddingMode};

/// The layer that reads the `pad` node's input in place of its output, if there is such a layer.
pub fn absorbed(pad: Node, layer: &Layer, values: &Values) -> Option<Layer> {
    let given = |index: usize| pad.0.input.get(index).filter(|name| !name.is_empty());
    let input = |index: usize| values.get(given(index)?)?.as_ref().ok();
    // Old operator sets have attributes where the present ones have inputs.
    let amounts: Vec<isize> = match pad.attribute("pads") {
        Some(attribute) => attribute.ints.iter().map(|&amount| amount as isize).collect(),
        None => input(1)?.values.as_ref()?.iter().map(|&amount| amount as isize).collect(),
    };
    let fills_zeros = pad.attribute("value").is_none_or(|it| it.f.unwrap_or(0.0) == 0.0)
        && (given(2).is_none() || input(2).is_some_and(|value| value.values.as_deref() == Some(&[0.0])));
    let padding_mode = match pad.text("mode").unwrap_or("constant") {
        "constant" if fills_zeros => PaddingMode::Zeros,
        // Exporters keep a Pad that adds nothing, whose mode must not tell two layers apart.
        _ if amounts.iter().all(|&amount| amount <= 0) => PaddingMode::Zeros,
        "reflect" => PaddingMode::Reflect,
        "edge" => PaddingMode::Replicate,
        "wrap" => PaddingMode::Circular,
        _ => return None,
    };

    let rank = layer.input.len() as isize;
    let axes: Vec<isize> = match given(3) {
        Some(_) => input(3)?.values.as_ref()?.iter().map(|&axis| (axis as isize).rem_euclid(rank)).collect(),
        None => (0..rank).collect(),
    };
    let Padding::Explicit { mut before, mut after } = layer.padding.clone() else { return None };
    let has_own = before.iter().chain(&after).any(|&amount| amount != 0);
    // The layer's own zeros can only add to more zeros.
    let conflicts = has_own && (padding_mode != PaddingMode::Zeros || amounts.iter().any(|&amount| amount < 0));
    if layer.transposed || conflicts || amounts.len() != 2 * axes.len() {
        return None;
    }
    for (side, amounts) in [&mut before, &mut after].into_iter().zip(amounts.chunks(axes.len().max(1))) {
        for (&axis, &amount) in axes.iter().zip(amounts).filter(|&(_, &amount)| amount != 0) {
            let own = side.get_mut((axis as usize).checked_sub(2)?)?;
            *own = own.checked_add(amount)?;
        }
    }
    let padding = Padding::Explicit { before, after };
    let whole = Layer { input: input(0)?.shape.clone(), padding, padding_mode, ..layer.clone() };
    whole.conv().shape_of(warpweft::Operand::Output).is_ok().then_some(whole)
}
