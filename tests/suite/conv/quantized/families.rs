//! Each family of kernels on seeded random problems, with any types, zero points and epilogue.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::{Conv, Device, Layout, Operand, Padding, PaddingMode, Tier};

use super::case::{FP8, INTEGERS, Trial, kernel};
use crate::conv::geometries::{Sizes, geometry, with_gaps};
use crate::testing::on_both_back_ends;
use crate::{as_turing, kernel_names, narrowed, seeds};

on_both_back_ends!(any_problem_runs_on_any_card, general, hopper, split_k, mma, thin, depthwise, narrow_groups, sliced);

/// Checks `count` problems of a `family`, on each of the `devices` in turn, and returns the candidates' descriptions. Those
/// devices that are marked take FP8 too.
fn trials(
    family: &str,
    devices: &[(Device, bool)],
    count: u64,
    problem: impl Fn(&mut Rng) -> (Conv, usize),
) -> BTreeSet<String> {
    let mut checked = BTreeSet::new();
    for seed in seeds(&devices[0].0, count) {
        let (random, (device, has_fp8)) = (&mut Rng::with_seed(seed), &devices[seed as usize % devices.len()]);
        let ((conv, alignment), device) = (problem(random), &narrowed(device, random.u32(1..=4)));
        let run = random.choice(if *has_fp8 && random.clone().bool() { &FP8[..] } else { &INTEGERS[..] }).unwrap();
        run(Trial { conv, alignment, device, family, checked: &mut checked }, random);
    }
    checked
}

/// Asserts that the candidates had each of the family's kernels, but for its `helpers`, and each of the `features`.
#[track_caller]
fn require_all(checked: &BTreeSet<String>, family: &str, helpers: &[&str], features: &[&str]) {
    let used = checked.iter().map(|description| kernel(description)).chain(helpers.iter().copied());
    assert_eq!(used.map(str::to_owned).collect::<BTreeSet<_>>(), kernel_names(&[family]));
    require_features(checked, features);
}

#[track_caller]
fn require_features(checked: &BTreeSet<String>, features: &[&str]) {
    for feature in features {
        assert!(checked.iter().any(|description| description.contains(feature)), "none is {feature}: {checked:#?}");
    }
}

/// Hopper, Ampere, Turing and Volta, and whether their tensor cores take FP8.
fn cards(device: &Device) -> [(Device, bool); 4] {
    let limited = |tier| device.clone().with_max_tier(tier);
    [(device.clone(), true), (limited(Tier::Sm80), true), (as_turing(device), false), (limited(Tier::Sm70), false)]
}

/// A layer of these sizes, which now and then is transposed or has another padding than zeros.
fn layer(sizes: &Sizes, random: &mut Rng) -> Conv {
    let conv = geometry(sizes, random);
    let (input, filter) = (conv.shape_of(Operand::Input).unwrap(), conv.shape_of(Operand::Filter).unwrap());
    let small =
        Vec::from_iter(input.iter().enumerate().map(|(axis, &size)| if axis < 2 { size } else { size.clamp(3, 6) }));
    match random.u8(..8) {
        0 | 1 => Conv::new(small, [&[input[1], sizes.group_outputs], &filter[2..]].concat())
            .transposed()
            .groups(sizes.groups)
            .stride(random.usize(1..=if input.len() < 5 { 3 } else { 2 }))
            .dilation(random.choice([1, 1, 2]).unwrap())
            .padding(random.usize(..2)),
        2 => Conv::new(small, filter).groups(sizes.groups).padding(Padding::Same).padding_mode(
            random.choice([PaddingMode::Reflect, PaddingMode::Replicate, PaddingMode::Circular]).unwrap(),
        ),
        _ => conv,
    }
}

/// Any layout and alignment.
fn scattered(conv: Conv, random: &mut Rng) -> (Conv, usize) {
    let mut conv = conv.layout(random.choice([Layout::ChannelsFirst, Layout::ChannelsLast]).unwrap());
    for operand in [Operand::Input, Operand::Filter, Operand::Output] {
        if random.u8(..4) == 0 {
            let mut order = Vec::from_iter(0..conv.shape_of(operand).unwrap().len());
            random.shuffle(&mut order);
            conv = with_gaps(conv, operand, &order, random.choice([1, 4, 16]).unwrap(), random);
        }
    }
    (conv, random.choice([4, 8, 16, 16]).unwrap())
}

/// Mostly the layout that the kernels are made for.
fn placed(conv: Conv, random: &mut Rng) -> (Conv, usize) {
    if random.u8(..3) == 0 { scattered(conv, random) } else { (conv.layout(Layout::ChannelsLast), 16) }
}

fn odd_problem(random: &mut Rng) -> (Conv, usize) {
    let (group_inputs, group_outputs, groups) = (random.usize(1..20), random.usize(1..20), random.usize(1..4));
    scattered(layer(&Sizes { group_inputs, group_outputs, groups, pixels: 64 }, random), random)
}

fn dense_problem(random: &mut Rng) -> (Conv, usize) {
    let group_inputs = random.choice([16, 32, 48, 64, 144, 20]).unwrap();
    let (group_outputs, groups) =
        (random.choice([16, 32, 64, 80, 144, 272, 20, 7]).unwrap(), random.choice([1, 1, 1, 2]).unwrap());
    placed(layer(&Sizes { group_inputs, group_outputs, groups, pixels: 200 }, random), random)
}

fn any_problem_runs_on_any_card(device: &Device) {
    trials("", &cards(device).map(|(device, _)| (device, true)), 120, odd_problem);
}

fn general(device: &Device) {
    let checked = trials("quantized_direct", &[(device.clone(), true)], 60, odd_problem);
    require_all(&checked, "quantized_direct", &["quantized_window_sums"], &[]);
}

fn hopper(device: &Device) {
    let checked = trials("quantized_hopper", &cards(device)[..1], 120, dense_problem);
    require_all(&checked, "quantized_hopper", &[], &["corrected for zero points"]);
}

/// With few outputs and long sums, clusters split K.
fn split_k(device: &Device) {
    let mut checked = BTreeSet::new();
    for seed in seeds(device, 16) {
        let random = &mut Rng::with_seed(seed);
        let (inputs, outputs) = (random.choice([208, 512, 2048]).unwrap(), random.choice([16, 64, 80]).unwrap());
        let conv = Conv::new([1, inputs, random.usize(3..12), 7], [outputs, inputs, 3, 3]).padding(1);
        let (conv, alignment) = placed(conv, random);
        let run = random.choice(FP8.iter().chain(&INTEGERS).collect::<Vec<_>>()).unwrap();
        run(Trial { conv, alignment, device, family: "quantized_hopper", checked: &mut checked }, random);
    }
    require_features(&checked, &["4 splits in a cluster", "8 splits in a cluster"]);
}

fn mma(device: &Device) {
    let checked = trials("quantized_mma", &cards(device)[..3], 75, dense_problem);
    require_all(&checked, "quantized_mma", &[], &["corrected for zero points"]);
}

fn thin(device: &Device) {
    let checked = trials("quantized_thin", &cards(device)[..3], 75, |random| {
        let (group_inputs, group_outputs) =
            (random.choice([1, 3, 3, 4, 7, 16]).unwrap(), random.choice([5, 16, 32, 64, 80]).unwrap());
        placed(geometry(&Sizes { group_inputs, group_outputs, groups: 1, pixels: 600 }, random), random)
    });
    require_all(&checked, "quantized_thin", &[], &["corrected for zero points"]);
}

fn depthwise(device: &Device) {
    let checked = trials("quantized_depthwise", &cards(device).map(|(device, _)| (device, false)), 80, |random| {
        let sizes = Sizes { group_inputs: 1, group_outputs: 1, groups: 4 * random.usize(1..10), pixels: 400 };
        (geometry(&sizes, random).layout(Layout::ChannelsLast), 16)
    });
    require_all(&checked, "quantized_depthwise", &["quantized_depthwise_pack"], &["in 2 parts", "in 3 parts"]);
}

fn narrow_groups(device: &Device) {
    let problem = |random: &mut Rng| {
        let channels = random.choice([1, 4, 8]).unwrap();
        placed(
            layer(&Sizes { group_inputs: channels, group_outputs: channels, groups: 32, pixels: 64 }, random),
            random,
        )
    };
    for family in ["quantized_hopper", "quantized_mma"] {
        require_features(&trials(family, &cards(device)[..1], 16, problem), &["merged"]);
    }
}

/// With little workspace, what must be repacked runs in slices.
fn sliced(device: &Device) {
    let checked = trials("", &cards(device)[..2], 24, |random| {
        let conv = Conv::new([6, 64, 12, 12], [32, 32, 3, 3]).groups(2).padding(1);
        (conv.workspace_limit(random.usize(12_000..48_000)), 16)
    });
    require_features(&checked, &["slices"]);
}
