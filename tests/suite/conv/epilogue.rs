//! Descriptions that name their epilogue, the bias's alignment, and the epilogue of transposed layers.

use std::collections::BTreeSet;

use warpweft::{Activation, Conv, DType, Device, Element, EpilogueKind, Layout, Pass, Tier, bf16};

use super::case::{Case, Fusion, Residual};
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;

on_both_back_ends!(
    a_plan_runs_the_named_epilogue_and_any_other,
    every_form_of_a_transposed_layer_runs_an_epilogue,
    a_bias_needs_only_the_alignment_of_its_elements,
    a_named_residual_is_in_the_estimate
);

/// Dense, pointwise, depthwise, grouped, thin and transposed layers.
fn layers() -> impl Iterator<Item = Conv> {
    let layers = [
        Conv::new([1, 32, 6, 8], [40, 32, 3, 3]).padding(1),
        Conv::new([2, 64, 4, 8], [64, 64, 1, 1]),
        Conv::new([1, 16, 8, 8], [16, 1, 3, 3]).padding(1).groups(16),
        Conv::new([1, 32, 8, 8], [32, 8, 3, 3]).padding(1).groups(4),
        Conv::new([1, 3, 16, 16], [16, 3, 5, 5]).stride(2),
        Conv::new([1, 32, 4, 8], [32, 16, 2, 2]).stride(2).transposed(),
    ];
    layers.into_iter().flat_map(|conv| [Layout::ChannelsFirst, Layout::ChannelsLast].map(|it| conv.clone().layout(it)))
}

fn a_plan_runs_the_named_epilogue_and_any_other(device: &Device) {
    let random = &mut fastrand::Rng::with_seed(1);
    for conv in layers() {
        let [fused, other] = [(); 2].map(|()| Fusion::random(random));
        for (named, run) in [(fused, fused), (fused, other), (fused, Fusion::NONE), (Fusion::NONE, fused)] {
            let case = Case::<bf16>::random(conv.clone(), Fill::Integers, run, random);
            case.naming(named.kind()).check_two(device, random);
        }
    }
}

/// Phases that are folded into columns, or interleaved afterwards, still meet their own channel's bias and residual.
fn every_form_of_a_transposed_layer_runs_an_epilogue(device: &Device) {
    const FORMS: [&str; 5] = ["conv_hopper", "conv_fma", "width folded", "phases interleaved", "windows as rows"];
    let random = &mut fastrand::Rng::with_seed(2);
    let layers = [
        // Windows overlap, tile the output, leave pixels without taps, and cover the whole output.
        Conv::new([2, 16, 9], [16, 10, 8]).stride(4).padding(2),
        Conv::new([2, 16, 3, 4], [16, 3, 4, 8]).stride([4, 8]),
        Conv::new([1, 16, 5, 6], [16, 20, 1, 2]).stride([2, 3]),
        Conv::new([3, 16, 1, 1], [16, 5, 2, 4]),
    ];
    let mut seen = BTreeSet::new();
    for (conv, layout) in layers.iter().flat_map(|it| [(it, Layout::ChannelsFirst), (it, Layout::ChannelsLast)]) {
        for (beta, residual) in [(0.0, Residual::None), (2.0, Residual::Separate), (-1.0, Residual::InPlace)] {
            let fusion =
                Fusion { alpha: 0.5, beta, residual, bias: true, activation: Activation::Relu, ..Fusion::NONE };
            let case = Case::<bf16>::random(conv.clone().transposed().layout(layout), Fill::Integers, fusion, random);
            let (case, mut checked) = (case.naming(fusion.kind()), BTreeSet::new());
            for candidate in case.ranking(device).candidates() {
                if checked.insert(FORMS.map(|form| candidate.to_string().contains(form))) {
                    case.check(candidate);
                    seen.extend(FORMS.into_iter().filter(|form| candidate.to_string().contains(form)));
                }
            }
        }
    }
    assert!(FORMS[1..].iter().all(|form| seen.contains(form)), "{seen:?}");
}

/// Of the candidates that differ only in their numbers after the kernel's name, it runs one.
fn a_bias_needs_only_the_alignment_of_its_elements(device: &Device) {
    fn check_each_kind<T: Element>(device: &Device, conv: Conv, fusion: Fusion, seen: &mut BTreeSet<String>) {
        let case = Case::<T>::random(conv, Fill::Integers, fusion, &mut fastrand::Rng::with_seed(1));
        let case = case.naming(fusion.kind()).with_unaligned_bias();
        for candidate in case.ranking(device).candidates() {
            let description = candidate.to_string();
            let (kernel, choices) = description.split_once([':', ',']).unwrap_or((&description, ""));
            let kind = kernel.replace(|c: char| c.is_ascii_digit(), "") + &choices.replace(char::is_numeric, "");
            if seen.insert(format!("{kind} {}", T::DTYPE)) {
                case.check(candidate);
            }
        }
    }

    let bias = Fusion { bias: true, ..Fusion::NONE };
    let all = Fusion { beta: 1.0, residual: Residual::Separate, activation: Activation::Relu, ..bias };
    let mut seen = [BTreeSet::new(), BTreeSet::new()];
    for (index, conv) in layers().enumerate() {
        // A GPU has time for both epilogues on every layer.
        for fusion in [bias, all].into_iter().cycle().skip(index / 2).take(1 + usize::from(device.ordinal().is_some()))
        {
            for check in [check_each_kind::<bf16>, check_each_kind::<f32>] {
                check(device, conv.clone(), fusion, &mut seen[index % 2]);
            }
        }
    }
    // Slices of three channels each have their own part of the bias.
    let grouped = Conv::new([1, 256, 8, 8], [12, 64, 3, 3]).groups(4).workspace_limit(8192);
    check_each_kind::<bf16>(device, grouped, all, &mut seen[0]);
    assert!(seen[0].iter().any(|kind| kind.contains("groups in")), "{seen:#?}");
}

/// These layers are bound by memory, so no family may estimate as if the residual were free.
fn a_named_residual_is_in_the_estimate(device: &Device) {
    let layers = [
        Conv::new([256, 64, 56, 56], [256, 64, 1, 1]),
        Conv::new([256, 128, 56, 56], [128, 1, 3, 3]).padding(1).groups(128),
        Conv::new([256, 128, 56, 56], [128, 4, 3, 3]).padding(1).groups(32),
        Conv::new([256, 64, 28, 28], [64, 64, 2, 2]).stride(2).transposed(),
    ];
    for (conv, tier) in layers.iter().flat_map(|conv| [Tier::Sm80, Tier::Sm90a].map(|it| (conv, it))) {
        let [plain, fused] = [EpilogueKind::new().bias(), EpilogueKind::new().bias().residual()].map(|kind| {
            let (conv, device) = (conv.clone().layout(Layout::ChannelsLast), device.clone().with_max_tier(tier));
            conv.epilogue(kind).plan_untyped(Pass::Forward, DType::Bf16, DType::Bf16, &device).unwrap()
        });
        assert!(fused.candidate().estimated_time() > plain.candidate().estimated_time(), "{fused} for {conv:?}");
    }
}
