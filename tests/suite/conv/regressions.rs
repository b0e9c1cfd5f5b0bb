//! Corners of the contract, and inputs of the kinds that have broken other libraries.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::{Activation, Algorithm, Conv, Device, Element, Layout, Operand, Pass, Precision, bf16, f16};

use super::case::{Case, Fusion, Residual};
use super::gemm::TENSOR_CORES;
use crate::TIERS;
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;

on_both_back_ends!(
    exact_zeros_stay_exact,
    a_pointwise_filter_keeps_its_stride,
    f32_keeps_its_precision_at_any_batch_size,
    geometry_past_the_copy_engines_limits_runs,
    geometry_at_the_copy_engines_limits_stays_on_tensor_cores,
    a_filter_may_be_a_slice_of_channels,
    an_input_may_be_broadcast,
    a_small_tf32_layer_keeps_the_most_negative_input_finite,
    rounding_to_tf32_keeps_the_largest_operands_finite,
    an_activation_applies_to_a_data_gradient_itself,
    thousands_of_groups_run,
    unaligned_channels_stay_on_tensor_cores,
    empty_tensors_are_legal,
    a_million_terms_meet_the_tolerance,
    a_nan_reaches_only_the_windows_that_hold_it,
    a_split_reduction_gives_the_same_bits_every_time,
);

const FUSED: Fusion = Fusion {
    alpha: 0.5,
    beta: -2.0,
    residual: Residual::InPlace,
    bias: true,
    activation: Activation::Relu,
    ..Fusion::NONE
};

fn noise<T: Element>(conv: Conv) -> Case<T> {
    Case::random(conv, Fill::Noise, Fusion::NONE, &mut Rng::with_seed(1))
}

fn given<T: Element>(conv: Conv, input: Vec<T>, filter: Vec<T>, fill: Fill) -> Case<T> {
    Case::new(conv, Pass::Forward, [input, filter], fill, Fusion::NONE, &mut Rng::with_seed(1))
}

fn exact_zeros_stay_exact(device: &Device) {
    let input: Vec<_> = (0..640 * 25).map(|i| f32::from(i % 5 >= 2 && i / 5 % 5 >= 2)).collect();
    let filter = input.iter().map(|value| 1.0 - value).collect();
    let case = given(Conv::new([1, 640, 5, 5], [1, 640, 5, 5]), input, filter, Fill::Integers);
    assert_eq!(case.check_best(device), [0.0]);
}

fn a_pointwise_filter_keeps_its_stride(device: &Device) {
    let conv = Conv::new([1, 64, 32, 32], [128, 64, 1, 1]).stride(2);
    noise::<f32>(conv.clone()).check_best(device);
    noise::<bf16>(conv.layout(Layout::ChannelsLast)).check_best(device);
}

fn f32_keeps_its_precision_at_any_batch_size(device: &Device) {
    for images in [1, 8] {
        noise::<f32>(Conv::new([images, 64, 16, 16], [128, 64, 1, 1])).check_best(device);
    }
}

fn geometry_past_the_copy_engines_limits_runs(device: &Device) {
    let base = Conv::new([1, 8, 4, 270], [8, 8, 1, 3]).layout(Layout::ChannelsLast);
    for conv in [base.clone().padding([0, 129]), base.clone().dilation(130), base.stride(9)] {
        noise::<f16>(conv).check_best(device);
    }
}

fn geometry_at_the_copy_engines_limits_stays_on_tensor_cores(device: &Device) {
    for conv in [
        Conv::new([2, 8, 40], [8, 8, 3]).padding(32_767).dilation(32_767),
        Conv::new([1, 8, 3, 40], [8, 8, 3, 3]).padding(127).dilation(127),
        Conv::new([1, 8, 3, 4, 20], [8, 8, 3, 3, 3]).padding(15).dilation(15),
        Conv::new([2, 8, 1, 1, 400], [8, 8, 1, 1, 2]).dilation(300),
        Conv::new([2, 8, 30, 41], [8, 8, 2, 3]).stride(8),
    ] {
        noise::<bf16>(conv.layout(Layout::ChannelsLast)).check_two_of(&["conv_hopper"], device, &mut Rng::with_seed(1));
    }
}

fn a_filter_may_be_a_slice_of_channels(device: &Device) {
    let conv = Conv::new([1, 2, 4, 4], [3, 2, 1, 1]).stride(2).memory_strides(Operand::Filter, [4, 1, 1, 1]);
    noise::<f32>(conv).aligned_to(4).check_best(device);
    // Three channels of eight, as in an image padded for the tensor cores.
    let conv = Conv::new([2, 3, 9, 9], [16, 3, 3, 3]).layout(Layout::ChannelsLast).algorithm(Algorithm::ImplicitGemm);
    let conv = conv.memory_strides(Operand::Input, [648, 1, 72, 8]).memory_strides(Operand::Filter, [72, 1, 24, 8]);
    noise::<f16>(conv).check_best(device);
}

fn an_input_may_be_broadcast(device: &Device) {
    let conv = Conv::new([3, 8, 5], [8, 8, 2]).layout(Layout::ChannelsLast).memory_strides(Operand::Input, [0, 1, 8]);
    let mut random = Rng::with_seed(1);
    let (image, filter) = (Fill::Noise.values::<bf16>(40, &mut random), Fill::Noise.values(128, &mut random));
    given(conv, image.repeat(3), filter, Fill::Noise).check_best(device);
}

fn unaligned_channels_stay_on_tensor_cores(device: &Device) {
    let [height, width] = if device.ordinal().is_some() { [256, 480] } else { [10, 18] };
    let conv = Conv::new([1, 90, height, width], [45, 90, 2, 2]).stride(2).padding(1).layout(Layout::ChannelsLast);
    let mut random = Rng::with_seed(1);
    Case::<f16>::of_pass(conv, Pass::Data, Fill::Noise, Fusion::NONE, &mut random).check_two_of(
        TENSOR_CORES,
        device,
        &mut random,
    );
}

fn thousands_of_groups_run(device: &Device) {
    let case = noise::<f32>(Conv::new([1, 2048, 19], [2048, 1, 3]).groups(2048));
    case.check_best(device);
    assert_eq!(case.ranking(device).best().unwrap().kernels().len(), 1);
}

fn a_small_tf32_layer_keeps_the_most_negative_input_finite(device: &Device) {
    let mut input = vec![1.0; 64 * 64];
    input[0] = f32::MIN;
    let conv = Conv::new([1, 64, 8, 8], [64, 64, 1, 1]).precision(Precision::Tf32);
    let results = given(conv, input, vec![1e-8; 64 * 64], Fill::Noise).check_best(device);
    assert!((-3.41e30..-3.39e30).contains(&results[0]), "{:e}", results[0]);
}

/// Hopper's kernels are left out, as their copy engine rounds such operands to infinities.
fn rounding_to_tf32_keeps_the_largest_operands_finite(device: &Device) {
    let (mut large, mut seen) = (vec![1.0; 64 * 64], BTreeSet::new());
    let least_that_would_overflow = f32::from_bits(0x7f7f_f000);
    (large[0], large[65], large[130]) = (f32::MIN, least_that_would_overflow, f32::INFINITY);
    for (outputs, is_input_large) in [(64, true), (64, false), (8, true), (8, false)] {
        let (input, filter) = match is_input_large {
            true => (large.clone(), vec![1e-8; outputs * 64]),
            false => (vec![1e-8; 64 * 64], large[..outputs * 64].to_vec()),
        };
        let conv = Conv::new([1, 64, 8, 8], [outputs, 64, 1, 1]).precision(Precision::Tf32);
        let case = given(conv, input, filter, Fill::Noise);
        for candidate in case.ranking(device).candidates() {
            let rounding = candidate.kernels().into_iter().find_map(|kernel| kernel.name.split_once("_tf32_"));
            if rounding.is_some_and(|(family, _)| seen.insert((family, is_input_large))) {
                let (results, step) = (case.run(candidate).unwrap(), if is_input_large { 1 } else { 64 });
                let [least, largest, infinite] = [0, 1, 2].map(|index| results[index * step]);
                assert!([-least, largest].iter().all(|it| (3.39e30..3.41e30).contains(it)), "{candidate}: {least:e}");
                assert_eq!(infinite, f64::INFINITY, "{candidate}");
            }
        }
    }
    assert!(
        ["conv_ampere", "conv_halo", "conv_hopper"]
            .iter()
            .all(|&it| seen.contains(&(it, true)) && seen.contains(&(it, false)))
    );
}

fn an_activation_applies_to_a_data_gradient_itself(device: &Device) {
    let (operands, relu) = ([vec![1.0, -2.0], vec![3.0]], Fusion { activation: Activation::Relu, ..Fusion::NONE });
    let conv = Conv::new([1, 1, 2], [1, 1, 1]);
    let case = Case::<f32>::new(conv, Pass::Data, operands, Fill::Integers, relu, &mut Rng::with_seed(1));
    assert_eq!(case.check_best(device), [3.0, 0.0]);
}

fn empty_tensors_are_legal(device: &Device) {
    for (conv, outputs) in [
        (Conv::new([0, 8, 5, 5], [8, 8, 3, 3]), 0),
        (Conv::new([2, 8, 5, 5], [0, 8, 3, 3]), 0),
        // Empty sums, which leave the residual and the bias.
        (Conv::new([2, 0, 5, 5], [8, 0, 3, 3]), 144),
        (Conv::new([1, 8, 0, 5], [8, 8, 3, 3]).padding(2), 112),
    ] {
        let case =
            Case::<bf16>::random(conv.layout(Layout::ChannelsLast), Fill::Integers, FUSED, &mut Rng::with_seed(1));
        assert_eq!(case.check_best(device).len(), outputs);
    }
}

/// Terms of one sign are the worst case, as their sum dwarfs each of them.
fn a_million_terms_meet_the_tolerance(device: &Device) {
    fn run<T: Element>(device: &Device, algorithm: Algorithm) {
        let mut random = Rng::with_seed(1);
        let mut values = || (0..1 << 20).map(|_| T::from_f64(random.f64() / 4.0)).collect::<Vec<_>>();
        let (input, filter) = (values(), values());
        let exact: f64 = input.iter().zip(&filter).map(|(x, w)| x.to_f64() * w.to_f64()).sum();
        let conv = Conv::new([1, 1 << 14, 64], [1, 1 << 14, 64]).layout(Layout::ChannelsLast).algorithm(algorithm);
        let result = given(conv, input, filter, Fill::Noise).check_best(device)[0];
        // One output may be off by its own rounding, on top of what the arithmetic loses.
        let rounding = (T::from_f64(exact).to_f64() - exact).abs();
        let tolerance = warpweft::reference::norm_tolerance(T::DTYPE);
        assert!((result - exact).abs() <= rounding + tolerance * exact, "{result} is not {exact}");
    }

    run::<f32>(device, Algorithm::Direct);
    run::<f16>(device, Algorithm::ImplicitGemm);
    for tier in TIERS.into_iter().filter(|_| device.ordinal().is_some()) {
        run::<f32>(&device.clone().with_max_tier(tier), Algorithm::ImplicitGemm);
    }
}

/// Tiles multiply rows and channels that are then dropped, and none of them may leak.
fn a_nan_reaches_only_the_windows_that_hold_it(device: &Device) {
    let conv = Conv::new([2, 32, 6, 6], [16, 16, 3, 3])
        .padding(1)
        .groups(2)
        .layout(Layout::ChannelsLast)
        .precision(Precision::Strict);
    let mut random = Rng::with_seed(1);
    let mut input = Fill::Noise.values::<bf16>(2 * 32 * 36, &mut random);
    input[16 * 36 + 35] = bf16::NAN;
    let case = given(conv, input, Fill::Noise.values(16 * 16 * 9, &mut random), Fill::Noise);
    for candidate in case.ranking(device).candidates().iter().step_by(17) {
        assert_eq!(case.check(candidate).iter().filter(|value| value.is_nan()).count(), 4 * 8, "{candidate}");
    }
}

fn a_split_reduction_gives_the_same_bits_every_time(device: &Device) {
    let case = noise::<bf16>(Conv::new([1, 256, 4, 4], [64, 256, 3, 3]).padding(1).layout(Layout::ChannelsLast));
    let ranking = case.ranking(device);
    let split = ranking.candidates().iter().find(|candidate| candidate.workspace_bytes() > 0).unwrap();
    let first = case.check(split);
    (0..3).for_each(|_| assert_eq!(case.check(split), first));
}
