//! The scale, the bias of each image, the residual after the activation, the pre-activation and f32 results, on each path
//! that a result can take.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::{
    Activation, Conv, ConvCandidate, ConvEpilogue, Device, Element, Layout, Operand, PaddingMode, Pass, Tier, bf16, f16,
};

use super::case::{ACTIVATIONS, Case, Extras, Fusion, Residual};
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;
use crate::{as_turing, message};

on_both_back_ends!(
    in_dense_layers,
    in_thin_and_grouped_layers,
    in_transposed_layers,
    in_padded_and_cropped_gradients,
    in_slices,
    with_images_that_are_not_outermost,
    each_activation_meets_its_reference,
    bad_terms_are_named,
);

const COMMON: Fusion = Fusion {
    alpha: 0.5,
    beta: -2.0,
    residual: Residual::Separate,
    bias: true,
    activation: Activation::Relu,
    ..Fusion::NONE
};
const FUSIONS: [Fusion; 3] = [
    Fusion { residual: Residual::InPlace, activation: Activation::LeakyRelu, extras: Extras::ALL, ..COMMON },
    // These stay in the straight-line store of the tensor cores' kernels: a frozen batch norm, and an embedding of time.
    Fusion { extras: Extras { scale: true, in_f32: [true; 2], ..Extras::NONE }, ..COMMON },
    Fusion { extras: Extras { bias_per_image: true, in_f32: [false, true], ..Extras::NONE }, ..COMMON },
];
const WITH_RESIDUAL_FIRST: Fusion = Fusion { extras: Extras { residual_last: false, ..Extras::ALL }, ..COMMON };

/// The words of a candidate's description that tell the way of its result.
fn kind(candidate: &ConvCandidate) -> String {
    const WORDS: &str = "conv_hopper|conv_ampere|conv_turing|conv_fma|conv_halo|conv_depthwise|conv_direct|winograd|fused|\
                         split|cluster|width folded|phases interleaved|windows as rows|col2im|unpadded|cropped";
    let description = candidate.to_string();
    // After a transform or before a last launch, the GEMM's own epilogue is plain.
    let is_wrapped = ["winograd", "col2im"].iter().any(|word| description.starts_with(word));
    let words = WORDS
        .split('|')
        .filter(|word| if is_wrapped { description[..16].contains(word) } else { description.contains(word) });
    words.collect::<Vec<_>>().join(", ")
}

/// Checks one candidate of each kind that `seen` lacks, with the first of the fusions and, in turn, one of the others.
fn check<T: Element, V: Element>(device: &Device, conv: &Conv, pass: Pass, seen: &mut BTreeSet<String>) {
    let case = |fusion| {
        Case::<T, V>::of_pass(conv.clone(), pass, Fill::Integers, fusion, &mut Rng::with_seed(1)).with_unaligned_bias()
    };
    let cases = [FUSIONS[0], FUSIONS[1], FUSIONS[2], WITH_RESIDUAL_FIRST].map(case);
    let layout = conv.strides_of(Operand::Output).unwrap()[1] == 1;
    // Slices have a test of their own.
    for candidate in cases[0].ranking(device).candidates().iter().filter(|it| !it.to_string().contains("slices")) {
        if seen.insert(format!("{} to {} {layout}", kind(candidate), V::DTYPE)) {
            // A GPU has time for all.
            let is_checked = |i: usize| i == 0 || i == 1 + seen.len() % 3 || device.ordinal().is_some();
            (0..cases.len()).filter(|&i| is_checked(i)).for_each(|i| drop(cases[i].check(candidate)));
        }
    }
}

/// Checks each layer in both layouts, with results of 16 bits and of f32, and requires candidates with these `clauses`.
fn check_layers(device: &Device, layers: &[Conv], pass: Pass, clauses: &[&str]) {
    let mut seen = BTreeSet::new();
    for conv in layers {
        for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
            check::<bf16, bf16>(device, &conv.clone().layout(layout), pass, &mut seen);
            check::<f16, f32>(device, &conv.clone().layout(layout), pass, &mut seen);
        }
    }
    for clause in clauses {
        assert!(seen.iter().any(|kind| kind.contains(clause)), "no `{clause}` in {seen:#?}");
    }
}

fn in_dense_layers(device: &Device) {
    // Tiles have rows of several images. Only the first two layers' results have vectors.
    let layers = [
        Conv::new([5, 16, 3, 8], [40, 16, 1, 1]),
        Conv::new([3, 16, 4, 6], [16, 16, 3, 3]).padding(1),
        Conv::new([3, 512, 3], [5, 512, 1]),
    ];
    check_layers(device, &layers, Pass::Forward, &["conv_fma", "conv_ampere", "winograd", "split"]);
    for conv in layers[..2].iter().map(|conv| conv.clone().layout(Layout::ChannelsLast)) {
        check::<f16, f16>(&as_turing(device), &conv, Pass::Forward, &mut BTreeSet::new());
    }
    let seen = &mut BTreeSet::new();
    check::<f32, f32>(device, &layers[0], Pass::Forward, seen);
    check::<f64, f64>(device, &layers[1], Pass::Forward, seen);
}

fn in_thin_and_grouped_layers(device: &Device) {
    let layers = [
        // With one position in each image, a depthwise kernel's tile runs along the images.
        Conv::new([19, 8, 3], [8, 1, 3]).groups(8),
        Conv::new([2, 8, 3, 17], [8, 1, 3, 3]).groups(8).padding(1),
        Conv::new([3, 8, 3, 9], [48, 4, 1, 2]).groups(2),
        Conv::new([3, 6, 3, 9], [21, 2, 1, 2]).groups(3),
    ];
    for conv in layers {
        check_layers(&device.clone().with_max_tier(Tier::Sm80), &[conv], Pass::Forward, &["conv_direct"]);
    }
}

fn in_transposed_layers(device: &Device) {
    let layers = [
        Conv::new([2, 16, 9], [16, 10, 8]).stride(4).padding(2),
        Conv::new([2, 16, 3, 4], [16, 3, 4, 8]).stride([4, 8]),
        Conv::new([2, 16, 5, 6], [16, 20, 1, 2]).stride([2, 3]),
        Conv::new([3, 16, 1, 1], [16, 5, 2, 4]),
    ];
    let clauses = ["width folded", "phases interleaved", "windows as rows", "col2im", "conv_halo"];
    check_layers(device, &layers.map(Conv::transposed), Pass::Forward, &clauses);
}

fn in_padded_and_cropped_gradients(device: &Device) {
    let conv = Conv::new([2, 6, 4, 7], [6, 2, 3, 3]).groups(3).padding(1);
    let layers = [conv.clone().padding_mode(PaddingMode::Reflect), conv.crop([1, 2], [0, 1])];
    check_layers(device, &layers[..1], Pass::Data, &["unpadded", "conv_depthwise", "conv_halo"]);
    check_layers(device, &layers[1..], Pass::Data, &["cropped"]);
}

fn in_slices(device: &Device) {
    let layers = [
        (Conv::new([2, 256, 4, 4], [12, 64, 3, 3]).groups(4).workspace_limit(8192), "groups in"),
        (Conv::new([6, 64, 13, 13], [64, 64, 1, 3]).workspace_limit(1 << 17), "batch in"),
        (Conv::new([2, 512, 4, 4], [8, 512, 3, 3]).workspace_limit(1 << 15), "channels in"),
    ];
    for (conv, clause) in layers {
        for fusion in [FUSIONS[0], WITH_RESIDUAL_FIRST] {
            // Slices of a sum in f32 add up in the result, unless the description names a residual last.
            for named in [Fusion::NONE, fusion] {
                let random = &mut Rng::with_seed(1);
                let case = Case::<bf16, f32>::random(conv.clone(), Fill::Integers, fusion, random).naming(named.kind());
                let ranking = case.ranking(device);
                let sliced = ranking.candidates().iter().find(|candidate| candidate.to_string().contains(clause));
                case.check(sliced.unwrap_or_else(|| panic!("no `{clause}` in {:#?}", ranking.candidates())));
            }
        }
    }
}

fn with_images_that_are_not_outermost(device: &Device) {
    let conv = Conv::new([3, 16, 4, 8], [16, 16, 1, 1]);
    let layers =
        [[32, 96, 8, 1], [16, 1, 384, 48]].map(|strides| conv.clone().memory_strides(Operand::Output, strides));
    for conv in layers {
        check::<bf16, bf16>(device, &conv, Pass::Forward, &mut BTreeSet::new());
    }
}

fn each_activation_meets_its_reference(device: &Device) {
    let conv = Conv::new([2, 16, 4, 6], [16, 16, 1, 1]).layout(Layout::ChannelsLast);
    for activation in ACTIVATIONS {
        // The sums then reach past ReLU6's and hardswish's kinks.
        let (fusion, random) = (Fusion { alpha: 4.0, activation, ..COMMON }, &mut Rng::with_seed(1));
        Case::<bf16>::random(conv.clone(), Fill::Noise, fusion, random).check_two(device, random);
        Case::<f32>::random(conv.clone(), Fill::Noise, fusion, random).check_two(device, random);
        Case::<f64>::random(conv.clone(), Fill::Noise, fusion, random).check_two(device, random);
    }
}

fn bad_terms_are_named(device: &Device) {
    let (conv, stream) = (Conv::new([2, 1, 3], [2, 1, 1]), device.stream().unwrap());
    let (values, singles) = (stream.zeros::<f64>(64).unwrap(), stream.zeros::<f32>(2).unwrap());
    let refusal = |conv: &Conv, pass, epilogue: ConvEpilogue<'_, f64>| {
        let plan = conv.plan_untyped(pass, f64::DTYPE, f64::DTYPE, device).unwrap().typed::<f64>().unwrap();
        message(plan.run_fused(&stream, &values, &values, &mut stream.zeros(64).unwrap(), epilogue))
    };
    let (plain, part) = (ConvEpilogue::new(), |len: usize| values.view(..len).unwrap());
    for (epilogue, cause) in [
        (plain.scale(part(1)), "the scale has 1 elements, but the plan needs 2"),
        (plain.bias(part(2)).bias_per_image(), "the bias has 2 elements, but the plan needs 4"),
        (plain.bias_f32(&singles), "the bias is f32 and the output f64"),
        (plain.activation(Activation::Relu).slope(0.5), "the slope is 0.5, but the activation is Relu"),
        (plain.activation(Activation::Elu).slope(f64::NAN), "the slope is NaN, but must be finite"),
    ] {
        assert!(refusal(&conv, Pass::Forward, epilogue).contains(cause), "{cause}");
    }
    assert!(refusal(&conv, Pass::Filter, plain.scale(&values)).contains("a filter gradient has no scale"));
    let uneven = conv.memory_strides(Operand::Output, [1, 7, 2]);
    assert!(refusal(&uneven, Pass::Forward, plain.bias(&values).bias_per_image()).contains("strides [1, 7, 2]"));
}
