//! The backward pass of a fused activation, with the bias's gradient.

use fastrand::Rng;
use warpweft::reference::{Expected, norm_tolerance};
use warpweft::{
    Activation, ActivationOperands, Conv, DType, Derivative, Device, Element, Layout, Operand, Precision, bf16, f16,
};

use super::bias::yielding;
use super::case::{ACTIVATIONS, slope_for};
use crate::tensor::{Fill, Placed};
use crate::testing::on_both_back_ends;
use crate::{judge, message, narrowed};

on_both_back_ends!(
    each_derivative_meets_its_reference,
    large_tensors_are_summed_in_splits,
    the_result_may_replace_the_gradient,
    what_cannot_be_differentiated_is_named,
);

type Check = fn(&Device, &Conv, Activation, &mut Rng) -> usize;
const CHECKS: [Check; 5] =
    [check::<bf16, bf16>, check::<f16, f32>, check::<f32, f32>, check::<f64, f64>, check::<bf16, f32>];

/// Checks the gradients from the activation's input, with the bias's and without, and from its output if that tells the
/// derivative. Returns the plan's workspace.
fn check<T: Element, V: Element>(device: &Device, conv: &Conv, activation: Activation, random: &mut Rng) -> usize {
    let (stream, plan) = (device.stream().unwrap(), conv.activation_gradient_mixed::<T, V>(device).unwrap());
    let (shape, strides) = (conv.shape_of(Operand::Output).unwrap(), conv.strides_of(Operand::Output).unwrap());
    let (len, channels, pixels) = (shape.iter().product(), shape[1], shape[2..].iter().product::<usize>());
    let (slope, place) = (slope_for(activation), |values: &[T]| Placed::new(&stream, values, &shape, &strides, 16));
    // Multiples of 1/8 hit every kink.
    let inputs: Vec<_> = (0..len).map(|_| T::from_f64(f64::from(random.i8(-56..=56)) / 8.0)).collect();
    let gradients = Fill::Noise.values::<T>(len, random);
    let exactly = |value: T| Expected::dot(T::DTYPE, Precision::Strict, [(value.to_f64(), 1.0)]);
    let expected: Vec<_> = inputs
        .iter()
        .zip(&gradients)
        .map(|(&x, dy)| exactly(x).activation_gradient(activation, slope, dy.to_f64()))
        .collect();

    let (gradient, context) = (place(&gradients), format!("{activation:?} in {} of {conv:?}", T::DTYPE));
    let run = |derivative: Derivative<'_, T>, has_bias: bool| {
        let mut result = place(&vec![T::from_f64(f64::NAN); len]);
        let mut bias = Placed::new(&stream, &vec![V::from_f64(f64::NAN); channels], &[channels], &[1], 1);
        let derivative = slope.map_or(derivative, |slope| derivative.slope(slope));
        plan.run(&stream, derivative, gradient.view(), result.view_mut(), has_bias.then(|| bias.view_mut())).unwrap();
        (result.values(&stream), bias.values(&stream))
    };
    let saved = place(&inputs);
    let (results, sums) = run(Derivative::at_input(activation, saved.view()), true);
    judge::<T>(&results, &expected, false, norm_tolerance(T::DTYPE), &context);
    let expected_sums = (0..channels).map(|channel| {
        let own = expected.chunks(pixels).skip(channel).step_by(channels).flatten();
        let sum_dtype = if T::DTYPE == DType::F64 { DType::F64 } else { DType::F32 };
        Expected::dot(sum_dtype, Precision::Strict, own.map(|term| (term.value(), 1.0))).stored_as(V::DTYPE)
    });
    judge::<V>(&sums, &expected_sums.collect::<Vec<_>>(), false, norm_tolerance(V::DTYPE), &context);
    assert_eq!(run(Derivative::at_input(activation, saved.view()), false).0, results, "{context}");

    if !matches!(activation, Activation::Silu | Activation::Gelu | Activation::GeluTanh | Activation::Hardswish) {
        let output = |&x: &T| T::from_f64(exactly(x).activated_with_slope(activation, slope).value());
        let saved = place(&inputs.iter().map(output).collect::<Vec<_>>());
        // The output is rounded, and the derivative at most twice as sensitive to it.
        let (from_output, tolerance) =
            (run(Derivative::at_output(activation, saved.view()), true).0, 5.0 * norm_tolerance(T::DTYPE));
        assert!(from_output.iter().zip(&results).all(|(a, b)| (a - b).abs() <= tolerance), "{context}");
    }
    plan.workspace_bytes()
}

fn each_derivative_meets_its_reference(device: &Device) {
    // In vectors along the pixels, in vectors along the channels, by the element with gaps, and empty.
    let layers = [
        yielding(&[2, 3, 8, 8]),
        yielding(&[3, 16, 15]).layout(Layout::ChannelsLast),
        yielding(&[2, 5, 31]).memory_strides(Operand::Output, [400, 70, 2]),
        yielding(&[0, 5, 3]),
    ];
    let mut random = Rng::with_seed(1);
    for (activation, conv) in ACTIVATIONS.into_iter().flat_map(|it| layers.iter().map(move |conv| (it, conv))) {
        CHECKS[..4].iter().for_each(|check| _ = check(device, conv, activation, &mut random));
    }
}

fn large_tensors_are_summed_in_splits(device: &Device) {
    let (device, mut random) = (narrowed(device, 4), Rng::with_seed(1));
    // The last two are read in vectors that straddle channels or pixels.
    let layers = [
        yielding(&[11, 40, 28, 28]).layout(Layout::ChannelsLast),
        yielding(&[40, 48, 7, 7]),
        yielding(&[4, 3, 80, 81]).layout(Layout::ChannelsLast),
    ];
    for (conv, check) in layers.iter().zip([CHECKS[4], CHECKS[0], CHECKS[2]]) {
        assert!(check(&device, conv, Activation::LeakyRelu, &mut random) > 0, "{conv:?}");
    }
}

fn the_result_may_replace_the_gradient(device: &Device) {
    let (stream, plan) = (device.stream().unwrap(), yielding(&[2, 1, 2]).activation_gradient::<f32>(device).unwrap());
    let [inputs, gradient, bias] = [&[1.0f32, -1.0, 0.0, 2.0][..], &[1.0, f32::INFINITY, 100.0, 1000.0], &[5.0]]
        .map(|it| stream.upload(it).unwrap());
    let mut operands =
        ActivationOperands::new(Activation::Relu, inputs.address(), gradient.address(), gradient.address());
    (operands.sums.bias, operands.sums.alpha, operands.sums.beta) = (bias.address(), 2.0, 1.0);
    // SAFETY: the buffers are as long as the plan needs, which has no workspace, and only this stream uses them.
    unsafe { plan.run_raw(stream.as_raw(), &operands) }.unwrap();
    assert_eq!(stream.download(&gradient).unwrap(), [1.0, 0.0, 0.0, 1000.0]);
    assert_eq!(stream.download(&bias).unwrap(), [2007.0]);
}

fn what_cannot_be_differentiated_is_named(device: &Device) {
    let (stream, conv) = (device.stream().unwrap(), yielding(&[2, 1, 2]));
    let (plan, values) = (conv.activation_gradient::<f32>(device).unwrap(), stream.zeros(4).unwrap());
    for (derivative, cause) in [
        (Derivative::at_output(Activation::Silu, &values), "the derivative of Silu does not follow from its output"),
        (Derivative::at_output(Activation::Elu, &values).slope(-1.0), "Elu with a negative slope"),
        (Derivative::at_input(Activation::Tanh, &values).slope(1.0), "only LeakyRelu and Elu have one"),
        (Derivative::at_input(Activation::Relu, values.view(1..).unwrap()), "the saved tensor has 3 elements"),
    ] {
        let refusal = message(plan.run(&stream, derivative, &values, &mut stream.zeros(4).unwrap(), None));
        assert!(refusal.contains(cause), "{refusal}");
    }
    let broadcast = conv.memory_strides(Operand::Output, [0, 1, 1]);
    assert!(message(broadcast.activation_gradient::<f32>(device)).contains("may overlap itself"));
}
