//! What 8-bit operands promise beyond random problems: their limits, their accuracy in long sums, and their refusals.

use warpweft::reference::{Convolution, FP8_NORM_TOLERANCE};
use warpweft::{
    Activation, Conv, ConvCandidate, ConvEpilogue, DType, Device, Element, F8E4M3, F8E5M2, Layout, Norm, Operand, Pass,
    Precision,
};

use crate::message;
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;

on_both_back_ends!(
    the_longest_sum_of_integers_is_exact,
    fp8_stays_accurate_in_long_sums,
    results_saturate_and_keep_nan
);
on_both_back_ends!(a_pre_activation_and_a_bias_per_image, illegal_descriptions_are_refused, illegal_runs_are_refused);

/// The best candidate of each family.
fn one_of_each<T: Element, V: Element>(conv: &Conv, device: &Device) -> Vec<ConvCandidate> {
    let ranking = conv.rank(Pass::Forward, T::DTYPE, V::DTYPE, device).unwrap();
    let best =
        |family| ranking.candidates().iter().find(|it| it.to_string().starts_with(&format!("quantized_{family}")));
    let candidates =
        Vec::from_iter(["hopper", "mma", "thin", "depthwise", "direct"].into_iter().filter_map(best).cloned());
    assert!(candidates.len() >= 3, "{:#?}", ranking.refusals());
    candidates
}

fn run<T: Element, V: Element>(
    candidate: &ConvCandidate,
    input: &[T],
    filter: &[T],
    epilogue: ConvEpilogue<V>,
) -> Vec<f64> {
    let plan = candidate.plan().unwrap().typed_mixed::<T, V>().unwrap();
    let stream = plan.device().stream().unwrap();
    let (input, filter) = (stream.upload(input).unwrap(), stream.upload(filter).unwrap());
    let mut output = stream.zeros(plan.output_len()).unwrap();
    plan.run_fused(&stream, &input, &filter, &mut output, epilogue).unwrap();
    stream.download(&output).unwrap().into_iter().map(V::to_f64).collect()
}

/// With zero points, the tensor cores' own sums wrap on the way.
fn the_longest_sum_of_integers_is_exact(device: &Device) {
    let conv = |terms| Conv::new([1, terms, 1], [1, terms, 1]).layout(Layout::ChannelsLast);
    for candidate in one_of_each::<u8, i32>(&conv(33_025), device) {
        assert_eq!(
            run::<u8, i32>(&candidate, &[255; 33_025], &[255; 33_025], ConvEpilogue::new()),
            [33_025.0 * 255.0 * 255.0]
        );
    }
    assert!(message(conv(33_026).forward_mixed::<u8, i32>(device)).contains("at most 33025"));

    let (centred, full) =
        (conv(40_000).zero_point(Operand::Input, 128).zero_point(Operand::Filter, 128), vec![255; 40_000]);
    for candidate in one_of_each::<u8, i32>(&centred, device) {
        assert_eq!(
            run::<u8, i32>(&candidate, &full, &full, ConvEpilogue::new()),
            [40_000.0 * 127.0 * 127.0],
            "{candidate}"
        );
    }
}

/// The inputs are those of a layer after a ReLU. Without promotion, Hopper would miss the tolerance.
fn fp8_stays_accurate_in_long_sums(device: &Device) {
    let (conv, random) =
        (Conv::new([1, 2048, 6, 6], [16, 2048, 3, 3]).layout(Layout::ChannelsFirst), &mut fastrand::Rng::with_seed(1));
    let input = Vec::from_iter((0..2048 * 36).map(|_| F8E4M3::from_f64((random.f64() * 896.0 - 448.0).max(0.0))));
    let filter = Fill::Noise.values::<F8E4M3>(16 * 2048 * 9, random);
    let reference = Convolution::quantized(&conv, &input, &filter, &[]).unwrap();
    let expected = Vec::from_iter((0..reference.len()).map(|index| reference.at(index)));
    for candidate in one_of_each::<F8E4M3, f32>(&conv, device) {
        let results = run::<_, f32>(&candidate, &input, &filter, ConvEpilogue::new());
        crate::judge::<f32>(&results, &expected, false, FP8_NORM_TOLERANCE, &candidate.to_string());
    }
    let strict = conv.precision(Precision::Strict).forward_mixed::<F8E4M3, f32>(device).unwrap();
    assert!(!strict.candidate().to_string().contains("hopper"), "{}", strict.candidate());
}

fn results_saturate_and_keep_nan(device: &Device) {
    let conv = Conv::new([4, 16, 1], [16, 16, 1]).layout(Layout::ChannelsLast);
    let input = [50_000.0, -50_000.0, f64::INFINITY, f64::NAN].map(|value| [F8E5M2::from_f64(value); 16]);
    for candidate in one_of_each::<F8E5M2, F8E4M3>(&conv, device) {
        let results = run::<_, F8E4M3>(&candidate, input.as_flattened(), &[F8E5M2::ONE; 256], ConvEpilogue::new());
        let (images, _) = results.as_chunks::<16>();
        assert_eq!(images[..2], [[448.0; 16], [-448.0; 16]], "{candidate}");
        // A kernel that multiplies the infinity by padding gives NaN.
        assert!(images[2].iter().all(|&result| result == 448.0 || result.is_nan()), "{candidate}");
        assert!(images[3].iter().all(|result| result.is_nan()), "{candidate}");
    }
}

fn a_pre_activation_and_a_bias_per_image(device: &Device) {
    let (conv, stream) = (Conv::new([2, 16, 3], [16, 16, 1]).layout(Layout::ChannelsLast), &device.stream().unwrap());
    let bias = Vec::from_iter((0..32).map(|index| index as f32 * 2.0 - 60.0));
    let before = Vec::from_iter((0..96).map(|index| ((16.0 + bias[index / 48 * 16 + index % 16]) / 2.0) as i8));
    let (input, filter, bias) =
        (stream.upload(&[1i8; 96]).unwrap(), stream.upload(&[1; 256]).unwrap(), stream.upload(&bias).unwrap());
    for candidate in one_of_each::<i8, i8>(&conv, device) {
        let (plan, [mut output, mut saved]) =
            (candidate.plan().unwrap().typed().unwrap(), [96; 2].map(|len| stream.zeros(len).unwrap()));
        let epilogue =
            ConvEpilogue::new().bias_f32(&bias).bias_per_image().activation(Activation::Relu).output_scale(2.0);
        plan.run_saving(stream, &input, &filter, &mut output, &mut saved, epilogue).unwrap();
        assert_eq!(stream.download(&saved).unwrap(), before, "{candidate}");
        assert_eq!(
            stream.download(&output).unwrap(),
            Vec::from_iter(before.iter().map(|&value| value.max(0))),
            "{candidate}"
        );
    }
}

fn illegal_descriptions_are_refused(device: &Device) {
    use DType::*;
    let conv = || Conv::new([1, 4, 5], [4, 4, 3]);
    for (conv, pass, [dtype, result], cause) in [
        (conv(), Pass::Data, [I8, I8], "only the forward pass"),
        (conv(), Pass::Filter, [E4m3, F32], "only the forward pass"),
        (conv(), Pass::Forward, [I32, I32], "the operands are i32"),
        (conv(), Pass::Forward, [I8, E4m3], "must be i8, u8, i32"),
        (conv(), Pass::Forward, [E5m2, I32], "must be e4m3, e5m2"),
        (conv(), Pass::Forward, [F16, I8], "the result"),
        (conv().filter_dtype(E4m3), Pass::Forward, [U8, U8], "the filter is e4m3 and the input u8"),
        (conv().filter_dtype(F16), Pass::Forward, [Bf16, Bf16], "the filter is f16 and the input bf16"),
        (conv().zero_point(Operand::Input, 128), Pass::Forward, [I8, I8], "holds only -128 to 127"),
        (conv().zero_point(Operand::Output, 1), Pass::Forward, [I8, F32], "only i8 and u8 have one"),
        (conv().filter_zero_points(), Pass::Forward, [E4m3, E4m3], "only i8 and u8 have one"),
        (conv().filter_zero_points().zero_point(Operand::Filter, 1), Pass::Forward, [U8, U8], "and also one for each"),
    ] {
        let message = message(conv.plan_untyped(pass, dtype, result, device));
        assert!(message.contains(cause), "{message}");
    }
    assert!(message(Norm::group([2, 8, 7], 2).forward::<i8>(device)).contains("a normalisation takes bf16"));
    assert!(message(conv().bias_gradient::<F8E4M3>(device)).contains("a bias gradient takes bf16"));
}

fn illegal_runs_are_refused(device: &Device) {
    fn refusal<T: Element, V: Element>(conv: &Conv, device: &Device, epilogue: ConvEpilogue<V>) -> String {
        let (plan, stream) = (conv.forward_mixed::<T, V>(device).unwrap(), device.stream().unwrap());
        let (input, filter) = (stream.zeros::<T>(plan.input_len()).unwrap(), stream.zeros(plan.filter_len()).unwrap());
        message(plan.run_fused(&stream, &input, &filter, &mut stream.zeros(plan.output_len()).unwrap(), epilogue))
    }

    let (conv, stream) = (&Conv::new([1, 4, 5], [4, 4, 3]), device.stream().unwrap());
    let (bytes, integers, by_channel) =
        (stream.zeros::<i8>(4).unwrap(), stream.zeros(4).unwrap(), &conv.clone().filter_zero_points());
    let short = bytes.view(..3).unwrap();
    for (message, cause) in [
        (refusal::<i8, i32>(conv, device, ConvEpilogue::new().alpha(2.0)), "may have only a bias of i32"),
        (refusal::<i8, i8>(conv, device, ConvEpilogue::new().output_scale(0.0)), "must be positive"),
        (refusal::<i8, i8>(conv, device, ConvEpilogue::new().bias(&bytes)), "the bias is i8"),
        (refusal::<F8E4M3, f32>(conv, device, ConvEpilogue::new().bias_i32(&integers)), "the bias is i32"),
        (refusal::<f32, f32>(conv, device, ConvEpilogue::new().bias_i32(&integers)), "i32"),
        (refusal::<f32, f32>(conv, device, ConvEpilogue::new().output_scale(2.0)), "only those of 8 bits"),
        (
            refusal::<u8, u8>(&conv.clone().filter_dtype(DType::I8), device, ConvEpilogue::new()),
            "the plan is for one of i8",
        ),
        (refusal::<i8, i8>(conv, device, ConvEpilogue::new().filter_zero_points(&bytes)), "does not say so"),
        (refusal::<i8, i8>(by_channel, device, ConvEpilogue::new()), "zero points"),
        (refusal::<i8, i8>(by_channel, device, ConvEpilogue::new().filter_zero_points(short)), "zero points"),
        (
            refusal::<u8, u8>(by_channel, device, ConvEpilogue::new().filter_zero_points(&bytes)),
            "are i8, but the filter is u8",
        ),
    ] {
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
#[cfg(feature = "emulator")]
fn each_card_runs_common_layers_on_its_tuned_kernels() {
    let layer = |channels, group_inputs, outputs| {
        let conv = Conv::new([32, channels, 56, 56], [outputs, group_inputs, 3, 3]);
        conv.groups(channels / group_inputs).padding(1).layout(Layout::ChannelsLast)
    };
    for (card, dense) in [("h100", "hopper"), ("a100", "mma"), ("rtx4090", "mma"), ("t4", "mma")] {
        let device = Device::emulated_card(card.parse().unwrap());
        for (conv, family) in
            [(layer(128, 128, 128), dense), (layer(3, 3, 64), "thin"), (layer(96, 1, 96), "depthwise")]
        {
            let plan = conv.forward::<i8>(&device).unwrap();
            assert!(
                plan.candidate().to_string().starts_with(&format!("quantized_{family}")),
                "{card} runs {}",
                plan.candidate()
            );
        }
    }
}
