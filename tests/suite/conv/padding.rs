//! Reflect, replicate and circular padding, and crops.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::{Conv, ConvCandidate, Device, Element, Layout, Operand, Padding, PaddingMode, Pass, bf16, f16};

use super::case::{Case, Fusion};
use super::geometries::{general_rows, with_gaps};
use super::gradients::PASSES;
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;
use crate::{TIERS, message, narrowed, seeds};

on_both_back_ends!(
    each_pass_matches_the_reference,
    each_family_runs_on_a_padded_copy,
    a_small_workspace_cuts_padded_layers,
    a_corner_adds_up_very_wide_padding,
    nothing_need_be_left_to_convolve,
);

const MODES: [PaddingMode; 3] = [PaddingMode::Reflect, PaddingMode::Replicate, PaddingMode::Circular];
const LAYOUTS: [Layout; 2] = [Layout::ChannelsFirst, Layout::ChannelsLast];

/// A layer in any mode, with padding up to the most that the mode allows, and sometimes a crop or gaps.
fn any_conv(random: &mut Rng) -> Conv {
    let mode = if random.u8(..5) == 0 { PaddingMode::Zeros } else { random.choice(MODES).unwrap() };
    let (rank, groups) = (random.usize(1..=3), random.choice([1, 1, 1, 2, 8]).unwrap());
    let [inputs, outputs] = [(); 2].map(|()| if groups == 8 { 1 } else { random.choice([1, 3, 8, 9, 24]).unwrap() });
    let (mut input, mut filter) = (vec![random.usize(1..=2), groups * inputs], vec![groups * outputs, inputs]);
    let [mut stride, mut dilation, mut before, mut after, mut crop_before, mut crop_after] =
        [(); 6].map(|()| Vec::new());
    let is_cropped = mode == PaddingMode::Zeros || random.u8(..3) == 0;
    for _ in 0..rank {
        let kept = random.usize(1..=[40, 9, 4][rank - 1]);
        let most = kept + 1 - usize::from(mode != PaddingMode::Replicate) - usize::from(mode == PaddingMode::Reflect);
        let padding = [(); 2].map(|()| random.choice([0, 1, 1, 2, most]).unwrap().min(most));
        let crop = [(); 2].map(|()| if is_cropped { random.usize(..3) } else { 0 });
        let spacing = random.choice([1, 1, 2]).unwrap();
        input.push(crop[0] + kept + crop[1]);
        filter.push(random.choice([1, 2, 3, 3]).unwrap().min((padding[0] + kept + padding[1]).div_ceil(spacing)));
        stride.push(random.choice([1, 1, 2, 3]).unwrap());
        dilation.push(spacing);
        before.push(padding[0]);
        after.push(padding[1]);
        crop_before.push(crop[0]);
        crop_after.push(crop[1]);
    }
    let conv = Conv::new(input, filter).groups(groups).stride(stride).dilation(dilation);
    let conv = conv.padding(Padding::asymmetric(before, after)).padding_mode(mode).crop(crop_before, crop_after);
    let (conv, mut order) = (conv.layout(random.choice(LAYOUTS).unwrap()), Vec::from_iter(0..rank + 2));
    random.shuffle(&mut order);
    if random.u8(..4) == 0 { with_gaps(conv, Operand::Input, &order, 1, random) } else { conv }
}

/// Checks the planner's choice, and a random candidate with each of these `words` in its description. Returns the
/// descriptions.
fn check<T: Element, V: Element>(case: &Case<T, V>, device: &Device, words: &[&str], random: &mut Rng) -> Vec<String> {
    let ranking = case.ranking(device);
    let with_word = |word: &&str| {
        let suited: Vec<_> = ranking.candidates().iter().filter(|it| it.to_string().contains(word)).collect();
        random.choice(suited)
    };
    let chosen = words.iter().filter_map(with_word).chain([ranking.best().unwrap()]);
    chosen.inspect(|candidate| drop(case.check(candidate))).map(ConvCandidate::to_string).collect()
}

#[track_caller]
fn assert_each_ran(words: &[&str], descriptions: &[String]) {
    let missed: Vec<_> = words.iter().filter(|word| !descriptions.iter().any(|it| it.contains(*word))).collect();
    assert!(missed.is_empty(), "nothing ran with {missed:?}");
}

fn each_pass_matches_the_reference(device: &Device) {
    const WORDS: &[&str] =
        &["_x1", "_x8", "conv_wgrad", "channels first", "channels last", "beside", "unpadded", "edges"];
    fn run<T: Element, V: Element>(device: &Device, conv: &Conv, pass: Pass, random: &mut Rng) -> Vec<String> {
        let case = Case::<T, V>::any(conv.clone(), pass, random).aligned_to(random.choice([2, 16, 16]).unwrap());
        check(&case, device, WORDS, random)
    }

    let runs = [run::<bf16, bf16>, run::<f16, f16>, run::<f32, f32>, run::<f64, f64>];
    let mut used = Vec::new();
    for seed in seeds(device, 48) {
        let random = &mut Rng::with_seed(seed);
        let (conv, device) = (any_conv(random), narrowed(device, 2).with_max_tier(TIERS[seed as usize % 3]));
        used.extend(PASSES.into_iter().flat_map(|pass| runs[seed as usize % 4](&device, &conv, pass, random)));
        if let Some(run) = [run::<bf16, f32>, run::<f16, f32>].get(seed as usize % 8) {
            used.extend(run(&device, &conv, Pass::Filter, random));
        }
    }
    assert_each_ran(WORDS, &used);
    let kernels: BTreeSet<_> = used.iter().filter_map(|it| it.split(',').next()).map(String::from).collect();
    assert_eq!(general_rows(true).difference(&kernels).next(), None);
}

fn each_family_runs_on_a_padded_copy(device: &Device) {
    const FAMILIES: &[&str] = &["conv_ampere", "conv_fma", "conv_halo", "conv_depthwise", "winograd", "im2col"];
    let (random, mut used) = (&mut Rng::with_seed(1), Vec::new());
    for (i, mode) in MODES.into_iter().enumerate() {
        let conv = Conv::new([1, 8, 7, 9], [8, 8, 3, 3]).crop([1, 0], 0).padding(1).padding_mode(mode);
        let conv = conv.layout(LAYOUTS[i % 2]);
        for pass in PASSES {
            let case = Case::<f32>::any(conv.clone(), pass, random);
            let case = if i == 0 { case.with_transformed_filter() } else { case };
            used.extend(check(&case, &narrowed(device, 2), FAMILIES, random));
        }
    }
    used.retain(|description| description.contains("padded"));
    // Older GPUs lack some of them, as they do for any f32 layer.
    let plain = Conv::new([1, 8, 8, 11], [8, 8, 3, 3]).rank(Pass::Forward, f32::DTYPE, f32::DTYPE, device).unwrap();
    let is_offered = |family: &&str| plain.candidates().iter().any(|it| it.to_string().contains(family));
    assert_each_ran(&Vec::from_iter(FAMILIES.iter().copied().filter(is_offered)), &used);
}

fn a_small_workspace_cuts_padded_layers(device: &Device) {
    const CUTS: &[&str] = &["batch in", "height in", "edges"];
    let (random, mut used) = (&mut Rng::with_seed(1), Vec::new());
    for (i, mode) in MODES.into_iter().enumerate() {
        for (input, limit) in [([4, 16, 8, 8], 16 << 10), ([1, 16, 30, 12], 12 << 10), ([1, 16, 9, 9], 0)] {
            let conv = Conv::new(input, [16, 16, 3, 3]).padding(Padding::asymmetric(2, 1)).padding_mode(mode);
            let conv = conv.stride([1 + i % 2, 1]).layout(Layout::ChannelsLast).workspace_limit(limit);
            for pass in PASSES {
                let case = Case::<f16>::any(conv.clone(), pass, random);
                used.extend(check(&case, &narrowed(device, 1), CUTS, random));
            }
        }
    }
    assert_each_ran(CUTS, &used);
}

/// One chain of additions would drift, as all terms are alike.
fn a_corner_adds_up_very_wide_padding(device: &Device) {
    let conv = Conv::new([1, 1, 3, 3], [1, 1, 1, 1]).padding(Padding::asymmetric(150, 0));
    let (conv, operands) = (conv.padding_mode(PaddingMode::Replicate), [vec![0.1; 153 * 153], vec![1.0]]);
    let case = Case::<f32>::new(conv, Pass::Data, operands, Fill::Noise, Fusion::NONE, &mut Rng::with_seed(1));
    case.check_best(device);
}

fn nothing_need_be_left_to_convolve(device: &Device) {
    let random = &mut Rng::with_seed(1);
    let reflected = |input, filter| Conv::new(input, filter).crop(1, 0).padding(1).padding_mode(PaddingMode::Reflect);
    for conv in [
        Conv::new([2, 3, 4], [2, 3, 2]).crop(3, 1).padding(1),
        reflected([0, 3, 4], [2, 3, 2]),
        reflected([2, 0, 4], [2, 0, 2]),
        reflected([2, 3, 4], [0, 3, 2]),
    ] {
        for pass in PASSES {
            let fusion = Fusion::random(random);
            Case::<f32>::of_pass(conv.clone(), pass, Fill::Integers, fusion, random).check_best(device);
        }
    }
}

#[test]
fn what_cannot_be_padded_is_refused_with_the_rule() {
    let conv = |mode| Conv::new([1, 2, 6, 4], [2, 2, 1, 1]).padding_mode(mode);
    let [reflect, replicate, circular] = MODES.map(conv);
    let zeros = conv(PaddingMode::Zeros);
    for (conv, expected) in [
        (
            reflect.clone().padding(4),
            "reflect padding along spatial axis 1 is 4, but must be less than the input's size of 4",
        ),
        (reflect.clone().padding(3).crop(0, 1), "must be less than the input's size of 3"),
        (circular.padding(5), "circular padding along spatial axis 1 is 5, but must not be more than"),
        (replicate.padding(1).crop(2, 2), "has nothing to repeat"),
        (reflect.transposed(), "the padding mode is reflect, but a transposed convolution takes only zeros"),
        (zeros.clone().crop(1, 0).transposed(), "is 1 and 0, but a transposed convolution takes none"),
        (zeros.clone().crop(2, 3), "of 2 and 3 along spatial axis 1 removes more than the input's 4 elements"),
        (zeros.clone().crop(usize::MAX, 1), "removes more than"),
        (zeros.crop([1, 1, 1], 0), "the crop has 3 values"),
    ] {
        let message = message(conv.shape_of(Operand::Output));
        assert!(message.contains(expected), "{message}");
    }
}

#[cfg(feature = "emulator")]
mod planning {
    use warpweft::{Algorithm, Arch, DType, Tuned, TuningCache};

    use super::*;

    fn best(conv: &Conv, pass: Pass, dtype: DType) -> ConvCandidate {
        conv.plan_untyped(pass, dtype, dtype, &Device::emulated(Arch::Sm90)).unwrap().candidate().clone()
    }

    #[test]
    fn padding_rides_on_the_repacking_launch() {
        let plain = Conv::new([32, 128, 56, 56], [128, 128, 3, 3]).padding(1);
        let [plain, reflected] = [plain.clone(), plain.padding_mode(PaddingMode::Reflect)]
            .map(|conv| best(&conv, Pass::Forward, DType::Bf16));
        assert!(plain.to_string().contains("input repacked"), "{plain}");
        assert_eq!(plain.kernels().len(), reflected.kernels().len(), "{reflected}");
    }

    #[test]
    fn no_padded_layer_falls_off_a_cliff() {
        for (input, filter, groups) in [
            ([32, 128, 56, 56], [128, 128, 3, 3], 1),
            ([64, 256, 56, 56], [256, 1, 7, 7], 256),
            ([16, 3, 256, 256], [64, 3, 7, 7], 1),
            // One padded image is more than the workspace.
            ([1, 128, 2048, 2048], [128, 128, 3, 3], 1),
        ] {
            for (i, pass) in PASSES.into_iter().flat_map(|pass| [(0, pass), (1, pass), (2, pass)]) {
                let plain = Conv::new(input, filter).groups(groups).padding(filter[2] / 2).layout(LAYOUTS[i % 2]);
                let [plain, padded] =
                    [plain.clone(), plain.padding_mode(MODES[i])].map(|conv| best(&conv, pass, DType::Bf16));
                let ratio = padded.estimated_time().div_duration_f64(plain.estimated_time());
                assert!(ratio < 5.0, "{ratio:.1} times the time of zeros: {pass:?} of {input:?} by {padded}");
            }
        }
    }

    #[test]
    fn tuning_tells_modes_and_crops_apart() {
        let (folder, device) = (tempfile::tempdir().unwrap(), Device::emulated(Arch::Sm90));
        let conv = Conv::new([1, 1, 6], [1, 1, 3]).padding(1).algorithm(Algorithm::Direct).workspace_limit(0);
        let tune = |conv: Conv| {
            let mut ranking = conv.rank(Pass::Forward, DType::F64, DType::F64, &device).unwrap();
            TuningCache::new(&folder).tune(&mut ranking, std::time::Duration::from_secs(1), |_, _| ()).unwrap()
        };
        let cropped = [conv.clone().crop(1, 0), conv.clone().crop(0, 1)];
        for conv in MODES.map(|mode| conv.clone().padding_mode(mode)).into_iter().chain(cropped) {
            assert_eq!([tune(conv.clone()), tune(conv)], [Tuned::Stored, Tuned::Recalled]);
        }
    }
}
