//! The gradients, and transposed convolution.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::{Algorithm, Conv, DType, Device, Element, Layout, Operand, Pass, Stream, bf16, f16};

use super::case::Case;
use super::geometries::{Sizes, general_rows, geometry, with_gaps};
use crate::tensor::{Fill, Placed};
use crate::testing::on_both_back_ends;
use crate::{message, seeds};

on_both_back_ends!(
    each_pass_matches_the_reference,
    the_gradients_are_adjoints,
    wide_images_and_far_taps_have_gradients,
    empty_sums_leave_the_old_gradient_scaled,
    a_million_pixels_meet_the_tolerance,
    only_a_result_must_not_overlap_itself,
);

pub const PASSES: [Pass; 3] = [Pass::Forward, Pass::Data, Pass::Filter];

fn len(conv: &Conv, operand: Operand) -> usize {
    conv.shape_of(operand).unwrap().iter().product()
}

fn place<T: Element>(stream: &Stream, conv: &Conv, operand: Operand, values: &[T]) -> Placed<T> {
    Placed::new(stream, values, &conv.shape_of(operand).unwrap(), &conv.strides_of(operand).unwrap(), 16)
}

/// An ordinary or a transposed convolution, in either layout, sometimes with gaps.
fn any_conv(random: &mut Rng) -> Conv {
    let grain = random.choice([1, 1, 8]).unwrap();
    let mut channels = || grain * random.usize(1..=9 / grain);
    let sizes = Sizes { group_inputs: channels(), group_outputs: channels(), groups: random.usize(1..3), pixels: 36 };
    let mut conv = geometry(&sizes, random);
    if random.bool() {
        let (input, filter) = (conv.shape_of(Operand::Output).unwrap(), conv.shape_of(Operand::Filter).unwrap());
        let (stride, dilation) = (random.usize(1..4), random.usize(1..3));
        conv = Conv::new(input, filter).transposed().groups(sizes.groups).stride(stride).dilation(dilation);
        conv = conv.output_padding(random.usize(..stride.max(dilation)));
        let padded = conv.clone().padding(random.choice([1.into(), warpweft::Padding::Same]).unwrap());
        conv = if random.bool() && padded.shape_of(Operand::Output).is_ok() { padded } else { conv };
    }
    conv = conv.layout(random.choice([Layout::ChannelsFirst, Layout::ChannelsLast]).unwrap());
    let operand = random.choice(Pass::Forward.operands()).unwrap();
    let mut order: Vec<_> = (0..conv.shape_of(operand).unwrap().len()).collect();
    random.shuffle(&mut order);
    if random.u8(..3) == 0 && len(&conv, operand) > 0 { with_gaps(conv, operand, &order, 1, random) } else { conv }
}

/// Checks the planner's choice, and one of the general kernels, whose name it returns.
fn check<T: Element, V: Element>(device: &Device, conv: &Conv, pass: Pass, random: &mut Rng) -> String {
    let case = Case::<T, V>::any(conv.clone(), pass, random);
    case.check_best(device);
    let ranking = case.ranking(device);
    let general: Vec<_> =
        ranking.candidates().iter().filter(|candidate| !candidate.to_string().contains(':')).collect();
    let candidate = random.choice(general).unwrap();
    case.check(candidate);
    candidate.to_string()
}

fn each_pass_matches_the_reference(device: &Device) {
    let checks = [check::<bf16, bf16>, check::<f16, f16>, check::<f32, f32>, check::<f64, f64>];
    let widening = [check::<bf16, f32>, check::<f16, f32>];
    let mut used = BTreeSet::new();
    for seed in seeds(device, 80) {
        let mut random = Rng::with_seed(seed);
        let conv = any_conv(&mut random);
        let conv = if seed % 3 == 0 { conv } else { conv.algorithm(Algorithm::Direct) };
        used.extend(PASSES.map(|pass| checks[seed as usize % 4](device, &conv, pass, &mut random)));
        if let Some(check) = widening.get(seed as usize % 8) {
            used.insert(check(device, &conv, Pass::Filter, &mut random));
        }
    }
    assert!(general_rows(false).is_subset(&used), "{used:?}");
}

/// ⟨conv(x, w), dy⟩ = ⟨x, dx⟩ = ⟨w, dw⟩ would catch a mistake that the kernels and the reference share.
fn the_gradients_are_adjoints(device: &Device) {
    let stream = device.stream().unwrap();
    for seed in seeds(device, 30) {
        let mut random = Rng::with_seed(seed);
        let conv = any_conv(&mut random);
        let tensors =
            Pass::Forward.operands().map(|operand| Fill::Integers.values::<f32>(len(&conv, operand), &mut random));
        let products = PASSES.map(|pass| {
            let [a, b, mut result] =
                pass.operands().map(|operand| place(&stream, &conv, operand, &tensors[operand as usize]));
            let plan = conv.rank(pass, DType::F32, DType::F32, device).unwrap().best().unwrap().plan().unwrap();
            plan.typed::<f32>().unwrap().run(&stream, a.view(), b.view(), result.view_mut()).unwrap();
            let own = &tensors[pass.operands()[2] as usize];
            result.values(&stream).into_iter().zip(own).map(|(result, &own)| result * f64::from(own)).sum::<f64>()
        });
        assert_eq!(products, [products[0]; 3], "{conv:?}");
    }
}

fn wide_images_and_far_taps_have_gradients(device: &Device) {
    let mut random = Rng::with_seed(1);
    let wide = Conv::new([1, 4, 128, 256], [16, 4, 3, 3]).padding(1);
    let far = Conv::new([1, 8, 4, 140], [8, 8, 3, 3]).padding(130).dilation(130).layout(Layout::ChannelsLast);
    for pass in [Pass::Data, Pass::Filter] {
        check::<f32, f32>(device, &wide, pass, &mut random);
        check::<bf16, bf16>(device, &far, pass, &mut random);
    }
}

fn empty_sums_leave_the_old_gradient_scaled(device: &Device) {
    for conv in [
        Conv::new([0, 4, 5], [4, 4, 3]),
        Conv::new([2, 4, 5], [0, 4, 3]),
        Conv::new([2, 0, 5], [4, 0, 3]),
        Conv::new([2, 4, 0], [4, 4, 3]).padding(2),
        Conv::new([2, 4, 0], [4, 4, 3]).padding(warpweft::Padding::Same),
        Conv::new([2, 4, 2], [4, 4, 1]).transposed().padding(1),
    ] {
        for (pass, seed) in PASSES.into_iter().flat_map(|pass| (0..3).map(move |seed| (pass, seed))) {
            check::<f32, f32>(device, &conv, pass, &mut Rng::with_seed(seed));
        }
    }
}

fn a_million_pixels_meet_the_tolerance(device: &Device) {
    let (stream, mut random) = (device.stream().unwrap(), Rng::with_seed(1));
    let values: Vec<_> = (0..1 << 20).map(|_| random.f32()).collect();
    let plan = Conv::new([16, 1, 1 << 16], [1, 1, 1]).filter_gradient::<f32>(device).unwrap();
    let (both, mut weight) = (stream.upload(&values).unwrap(), stream.zeros(1).unwrap());
    plan.run(&stream, &both, &both, &mut weight).unwrap();
    let exact: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
    assert!((f64::from(stream.download(&weight).unwrap()[0]) / exact - 1.0).abs() < 1e-5);
}

fn only_a_result_must_not_overlap_itself(device: &Device) {
    // The gradient of a sum is one value, broadcast.
    let conv = Conv::new([1, 1, 4], [1, 1, 2]).memory_strides(Operand::Output, [0, 0, 0]);
    assert!(
        message(conv.forward::<f32>(device))
            .contains("the output [1, 1, 3] with memory strides [0, 0, 0] may overlap itself")
    );
    let (stream, plan) = (device.stream().unwrap(), conv.data_gradient::<f32>(device).unwrap());
    let (one, filter, mut dx) =
        (stream.upload(&[1.0]).unwrap(), stream.upload(&[1.0, 10.0]).unwrap(), stream.zeros(4).unwrap());
    plan.run(&stream, &one, &filter, &mut dx).unwrap();
    assert_eq!(stream.download(&dx).unwrap(), [1.0, 11.0, 11.0, 10.0]);
    let short = message(plan.run(&stream, &one, &filter, dx.view_mut(..3).unwrap()));
    assert_eq!(short, "the input's gradient has 3 elements, but the plan needs 4");
    assert!(message(conv.rank(Pass::Data, DType::F32, DType::F64, device)).contains("only 16-bit operands"));
}
