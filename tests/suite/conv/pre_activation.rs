//! The data gradient through the activation before, whether its epilogue carries that or a pass of its own follows.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::calibration::{Calibration, hooks};
use warpweft::reference::{Convolution, Expected};
use warpweft::{
    Activation, Algorithm, Conv, DType, Derivative, Device, Element, Layout, Operand, Pass, Precision, bf16, f16,
};

use super::case::{ACTIVATIONS, slope_for};
use super::geometries::{Sizes, geometry};
use crate::tensor::{Fill, Placed};
use crate::testing::on_both_back_ends;
use crate::{judge, message, narrowed, seeds};

on_both_back_ends!(
    the_epilogue_carries_it_in_both_layouts,
    seeded_layers_match_the_reference,
    illegal_calls_are_explained
);

/// Checks a run with a bias and one without, and tells whether the epilogue carried the derivative.
///
/// The operands are small integers, so the data gradient is exact, and is rounded to the same value either way.
fn check<T: Element, V: Element>(conv: &Conv, activation: Activation, device: &Device, random: &mut Rng) -> bool {
    let plan = conv.pre_activation_gradient_untyped(activation, T::DTYPE, V::DTYPE, device).unwrap();
    let (plan, stream) = (plan.typed_mixed::<T, V>().unwrap(), &device.stream().unwrap());
    let (context, slope) = (format!("{plan} for {activation:?} and {conv:?}"), slope_for(activation));
    let operands = [Operand::Output, Operand::Filter, Operand::Input];
    let place = |i: usize, values: &[T]| {
        Placed::new(stream, values, &conv.shape_of(operands[i]).unwrap(), &conv.strides_of(operands[i]).unwrap(), 16)
    };
    let mut values = operands.map(|it| Fill::Integers.values::<T>(conv.shape_of(it).unwrap().iter().product(), random));
    // They lie on both sides of each kink, and on it.
    values[2].iter_mut().for_each(|saved| *saved = T::from_f64(random.i8(-3..8).into()));
    let [gradient, filter, saved] = [0, 1, 2].map(|i| place(i, &values[i]));

    let reference = Convolution::new(conv, Pass::Data, [&values[0], &values[1]]).unwrap();
    let exact = |i: usize| {
        let argument = Expected::dot(T::DTYPE, Precision::Full, [(values[2][i].to_f64(), 1.0)]);
        argument.activation_gradient(activation, slope, reference.at(i).value())
    };
    let (expected, shape) = (Vec::from_iter((0..reference.len()).map(exact)), conv.shape_of(Operand::Input).unwrap());
    let is_carried = plan.to_string().ends_with("with the derivative");
    for has_bias in [true, false] {
        let mut result = place(2, &vec![T::from_f64(f64::NAN); expected.len()]);
        let mut bias = stream.upload(&vec![V::from_f64(f64::NAN); shape[1]]).unwrap();
        let derivative = slope.into_iter().fold(Derivative::at_input(activation, saved.view()), Derivative::slope);
        let wanted = has_bias.then(|| (&mut bias).into());
        plan.run(stream, gradient.view(), filter.view(), derivative, result.view_mut(), wanted).unwrap();
        let (results, pixels) = (result.values(stream), shape[2..].iter().product::<usize>());
        judge::<T>(&results, &expected, false, f64::INFINITY, &context);
        if has_bias {
            // The epilogue sums what it has stored, and the pass what it is about to round.
            let summed = if is_carried { results } else { expected.iter().map(|it| it.value()).collect() };
            let terms =
                |channel| summed.chunks(pixels).skip(channel).step_by(shape[1]).flatten().map(|&term| (term, 1.0));
            let sums = (0..shape[1]).map(|it| Expected::dot(T::DTYPE, Precision::Full, terms(it)).stored_as(V::DTYPE));
            let found = Vec::from_iter(stream.download(&bias).unwrap().into_iter().map(V::to_f64));
            judge::<V>(&found, &Vec::from_iter(sums), false, f64::INFINITY, &format!("in the bias of {context}"));
        }
    }
    is_carried
}

/// The same device with few multiprocessors, which carries every derivative that it can, as a pass seems to take a second.
fn eager_to_carry(device: &Device, multiprocessors: u32) -> Device {
    let mut table = *Calibration::of(device.arch());
    table.interleave.launch_us = 1e6;
    hooks::with_table(narrowed(device, multiprocessors), Box::leak(Box::new(table)))
}

fn the_epilogue_carries_it_in_both_layouts(device: &Device) {
    let layers = [
        Conv::new([2, 72, 9, 12], [16, 72, 3, 3]).padding(1).layout(Layout::ChannelsLast),
        Conv::new([2, 24, 5, 7], [8, 24, 3, 3]).stride(2).layout(Layout::ChannelsLast),
        Conv::new([5, 72, 8, 8], [16, 72, 1, 1]),
    ];
    let (device, random) = (&eager_to_carry(device, 1), &mut Rng::with_seed(1));
    for conv in layers.map(|conv| conv.precision(Precision::Tf32).algorithm(Algorithm::ImplicitGemm)) {
        let are_carried = [
            check::<bf16, f32>(&conv, Activation::Relu, device, random),
            check::<f16, f16>(&conv, Activation::LeakyRelu, device, random),
            check::<f32, f32>(&conv, Activation::Relu6, device, random),
        ];
        assert_eq!(are_carried, [true; 3], "{conv:?}");
    }
}

fn seeded_layers_match_the_reference(device: &Device) {
    let checks = [check::<bf16, bf16>, check::<f16, f32>, check::<f32, f32>, check::<f64, f64>];
    let kinds = seeds(device, 16).map(|seed| {
        let random = &mut Rng::with_seed(seed);
        let (group_inputs, group_outputs) = (random.choice([3, 8, 40]).unwrap(), random.usize(1..6));
        let conv = geometry(&Sizes { group_inputs, group_outputs, groups: random.usize(1..3), pixels: 80 }, random);
        let layout = if random.u8(..3) == 0 { Layout::ChannelsFirst } else { Layout::ChannelsLast };
        let activation = if random.bool() { Activation::Relu } else { random.choice(ACTIVATIONS).unwrap() };
        // Winograd is not exact on integers.
        let conv =
            conv.layout(layout).algorithm(if seed % 5 == 0 { Algorithm::Direct } else { Algorithm::ImplicitGemm });
        checks[seed as usize % checks.len()](&conv, activation, &eager_to_carry(device, random.u32(1..4)), random)
    });
    assert_eq!(kinds.collect::<BTreeSet<_>>().len(), 2);
}

fn illegal_calls_are_explained(device: &Device) {
    let (conv, stream) = (Conv::new([1, 2, 3], [2, 2, 1]), device.stream().unwrap());
    assert!(
        message(conv.pre_activation_gradient_untyped(Activation::Relu, DType::F32, DType::F16, device))
            .contains("16-bit")
    );
    let (plan, x) =
        (conv.pre_activation_gradient::<f32>(Activation::Silu, device).unwrap(), stream.upload(&[1.0; 6]).unwrap());
    let mut result = stream.zeros(6).unwrap();
    let mut run = |derivative| message(plan.run(&stream, &x, &x, derivative, &mut result, None));
    assert!(
        run(Derivative::at_input(Activation::Relu, &x)).contains("the activation is Relu, but the plan is for Silu")
    );
    assert!(run(Derivative::at_output(Activation::Silu, &x)).contains("does not follow from its output"));
    assert!(run(Derivative::at_input(Activation::Silu, x.view(..5).unwrap())).contains("saved tensor has 5 elements"));
    assert_eq!(stream.download(&result).unwrap(), [0.0; 6], "a refused run has launched something");
}
