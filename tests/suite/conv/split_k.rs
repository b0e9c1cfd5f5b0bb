//! The second launch of split-K, with each layout of partials and each part of the epilogue.

use fastrand::Rng;
use warpweft::{Activation, Algorithm, Conv, Device, Element, Layout, Precision, Tier, bf16, f16};

use super::case::{Case, Fusion, Residual};
use crate::narrowed;
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;

on_both_back_ends!(fragments_reduce_through_the_epilogue, packed_partials_reduce_through_the_epilogue);

fn fragments_reduce_through_the_epilogue(device: &Device) {
    let device = &device.clone().with_max_tier(Tier::Sm80);
    for check in [check::<bf16>, check::<f16>, check::<f32>] {
        check(device, "conv_ampere");
    }
}

fn packed_partials_reduce_through_the_epilogue(device: &Device) {
    let device = &device.clone().with_max_tier(Tier::Sm70);
    for check in [check::<bf16>, check::<f16>, check::<f32>, check::<f64>] {
        check(device, "conv_fma");
    }
}

/// On 2 multiprocessors a thread adds all splits of its elements, and on 16 threads share them. 136 channels last move
/// in pairs, and 133 do not.
fn check<T: Element>(device: &Device, family: &str) {
    let random = &mut Rng::with_seed(1);
    for (multiprocessors, pixels, depth) in [(2, 90, 512), (16, 9, 1024)] {
        for (channels, layout, residual, bias) in [
            (136, Layout::ChannelsLast, Residual::Separate, true),
            (136, Layout::ChannelsLast, Residual::None, false),
            (133, Layout::ChannelsLast, Residual::InPlace, false),
            (136, Layout::ChannelsFirst, Residual::Separate, true),
        ] {
            let conv = Conv::new([1, depth, pixels], [channels, depth, 1]).layout(layout);
            let conv = conv.algorithm(Algorithm::ImplicitGemm).precision(Precision::Tf32);
            let beta = if residual == Residual::None { 0.0 } else { -2.0 };
            let fusion = Fusion { alpha: 0.125, beta, residual, bias, activation: Activation::Relu, ..Fusion::NONE };
            let case = Case::<T>::random(conv, Fill::Integers, fusion, random);
            let ranking = case.ranking(&narrowed(device, multiprocessors));
            let is_split = |text: String| text.starts_with(family) && text.contains(" splits");
            let split = ranking.candidates().iter().find(|candidate| is_split(candidate.to_string()));
            case.check(split.unwrap_or_else(|| panic!("{family} does not split on {multiprocessors} multiprocessors")));
        }
    }
}
