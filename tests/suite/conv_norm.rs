//! A convolution with a normalisation: each kernel with statistics in each mode, seeded layers, accuracy and errors.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use warpweft::reference::{Convolution, Expected, Normalization};
use warpweft::{Activation, Conv, ConvEpilogue, ConvNorm, ConvNormCandidate, DType, Device, Element, Layout, Norm};
use warpweft::{NormExtras, NormOperand, Operand, Pass, Precision, Stream, bf16, f16};

use crate::conv::geometries::{Sizes, geometry};
use crate::tensor::{Fill, Placed};
use crate::testing::on_both_back_ends;
use crate::{judge, kernel_names, message, narrowed, seeds};

on_both_back_ends!(
    each_bf16_row_finds_the_statistics,
    each_f16_row_finds_the_statistics,
    each_tf32_row_finds_the_statistics,
    seeded_layers_match_the_reference,
    large_images_of_a_group_normalisation_take_a_launch_each,
    a_mean_of_a_thousand_deviations_keeps_the_variance,
    tuning_runs_both_kinds_of_candidate,
    illegal_calls_are_explained,
);

const STATISTICS: &str = "conv_hopper_stats";

/// A layer, and what its runs have.
#[derive(Clone, Debug)]
struct Case {
    conv: Conv,
    /// None for batch normalisation.
    groups: Option<usize>,
    /// With it comes a residual, and an α.
    bias_mean: Option<f64>,
}

impl Case {
    fn norm(&self) -> Norm {
        let (shape, strides) =
            (self.conv.shape_of(Operand::Output).unwrap(), self.conv.strides_of(Operand::Output).unwrap());
        let norm = self.groups.map_or(Norm::batch(&shape), |groups| Norm::group(&shape, groups));
        norm.memory_strides(NormOperand::Input, &strides)
            .memory_strides(NormOperand::Output, &strides)
            .activation(Activation::Relu)
    }

    fn candidates<T: Element>(&self, device: &Device) -> Vec<ConvNormCandidate> {
        ConvNorm::new(self.conv.clone(), self.norm()).rank(T::DTYPE, T::DTYPE, device).unwrap().candidates().to_vec()
    }

    fn place<T: Element>(&self, stream: &Stream, operand: Operand, values: &[T]) -> Placed<T> {
        Placed::new(stream, values, &self.conv.shape_of(operand).unwrap(), &self.conv.strides_of(operand).unwrap(), 16)
    }

    /// Checks the convolution, and then the normalisation of the values that it stored.
    fn check<T: Element>(&self, candidate: &ConvNormCandidate, random: &mut Rng) {
        let (plan, context) = (candidate.plan().unwrap().typed::<T>().unwrap(), format!("{candidate} for {self:?}"));
        let (stream, shape) = (&plan.device().stream().unwrap(), self.conv.shape_of(Operand::Output).unwrap());
        let operands = [Operand::Input, Operand::Filter, Operand::Output];
        let values =
            operands.map(|it| Fill::Noise.values::<T>(self.conv.shape_of(it).unwrap().iter().product(), random));
        let [x, w, residual] = [0, 1, 2].map(|i| self.place(stream, operands[i], &values[i]));
        let biases: Vec<_> = (0..shape[1]).map(|_| T::from_f64(self.bias_mean.unwrap_or(0.0) + random.f64())).collect();
        let (bias, groups) =
            (stream.upload(&biases).unwrap(), self.groups.map_or(shape[1], |groups| groups * shape[0]));
        let [mut convolved, mut y] =
            [(); 2].map(|()| self.place(stream, Operand::Output, &vec![T::from_f64(f64::NAN); values[2].len()]));
        let [mut mean, mut inverse] = [(); 2].map(|()| stream.zeros::<T::Sum>(groups).unwrap());

        let fused = ConvEpilogue::new().alpha(0.5).bias(&bias).residual(1.0, residual.view());
        let epilogue = if self.bias_mean.is_some() { fused } else { ConvEpilogue::new() };
        let extras = NormExtras::new().save_statistics(&mut mean, &mut inverse);
        plan.run(stream, x.view(), w.view(), (convolved.view_mut(), epilogue), (y.view_mut(), extras)).unwrap();

        let reference = Convolution::new(&self.conv, Pass::Forward, [&values[0], &values[1]]).unwrap();
        let (reference, pixels) = (reference.computed_by(candidate.algorithm()), shape[2..].iter().product::<usize>());
        let check = |name: &str, results: &[f64], expected: &dyn Fn(usize) -> Expected| {
            let expected: Vec<_> = (0..results.len()).map(expected).collect();
            judge::<T>(results, &expected, false, f64::INFINITY, &format!("in the {name} of {context}"));
        };
        let stored = convolved.values(stream);
        check("convolution", &stored, &|i| match self.bias_mean {
            Some(_) => {
                reference.at(i).scaled(0.5).plus(values[2][i].to_f64()).plus(biases[i / pixels % shape[1]].to_f64())
            }
            None => reference.at(i),
        });
        let stored: Vec<_> = stored.into_iter().map(T::from_f64).collect();
        let exact = Normalization::<T, T>::new(&self.norm(), &stored).unwrap();
        check("output", &y.values(stream), &|i| exact.output(i));
        for (which, saved) in [mean, inverse].iter().enumerate() {
            let saved: Vec<_> = stream.download(saved).unwrap().into_iter().map(Element::to_f64).collect();
            check("saved statistics", &saved, &|group| exact.saved_statistics(group)[which]);
        }
    }
}

fn each_bf16_row_finds_the_statistics(device: &Device) {
    each_row_finds_the_statistics::<bf16>(device, "bf16");
}

fn each_f16_row_finds_the_statistics(device: &Device) {
    each_row_finds_the_statistics::<f16>(device, "f16");
}

fn each_tf32_row_finds_the_statistics(device: &Device) {
    each_row_finds_the_statistics::<f32>(device, "tf32");
}

fn each_row_finds_the_statistics<T: Element>(device: &Device, name: &str) {
    let last = |conv: Conv| conv.layout(Layout::ChannelsLast);
    // Each with the multiprocessors, and a phrase of the candidate's description.
    let modes = [
        // Rows that pad each line are dropped, and so are the last columns.
        (last(Conv::new([3, 16, 9, 20], [40, 16, 1, 3]).padding([0, 1])), 1, "taps per A tile"),
        // Each block keeps to its own columns.
        (last(Conv::new([2, 8, 14, 11], [264, 8, 1, 1])), 6, "ping-pong"),
        (Conv::new([5, 16, 5, 24], [72, 16, 1, 1]), 2, "cooperative"),
        (Conv::new([9, 8, 8, 8], [24, 8, 1, 1]), 1, "resident"),
        (last(Conv::new([2, 16, 5, 7], [16, 24, 3, 3]).transposed().stride(2).groups(2)), 3, "phases together"),
    ];
    let (rows, prefix) = (kernel_names(&["conv_hopper"]), format!("{STATISTICS}_{name}_"));
    let rows: Vec<_> = rows.iter().filter(|row| row.starts_with(&prefix)).collect();
    assert!(!rows.is_empty());
    for mut random in seeds(device, 1).map(Rng::with_seed) {
        for (index, (conv, multiprocessors, phrase)) in modes.iter().enumerate() {
            let case = Case { conv: conv.clone().precision(Precision::Tf32), groups: None, bias_mean: None };
            let candidates = case.candidates::<T>(&narrowed(device, *multiprocessors));
            // The emulator is slow, so there the two 16-bit types share out each tile's modes.
            let stride = if device.ordinal().is_some() || size_of::<T>() == 4 { 1 } else { 2 };
            for row in rows.iter().skip((index + T::DTYPE as usize) % stride).step_by(stride) {
                // Shared memory has too few stages for tiles of 512 rows.
                let phrase = if *phrase == "cooperative" && row.contains("2x256") { "ping-pong" } else { phrase };
                let suits = |text: String| text.starts_with(&format!("{row}:")) && text.contains(phrase);
                let candidate = candidates.iter().find(|it| suits(it.to_string()));
                let case = Case { bias_mean: random.bool().then_some(3.0), ..case.clone() };
                case.check::<T>(candidate.unwrap_or_else(|| panic!("{row} has no `{phrase}`")), &mut random);
            }
        }
    }
}

fn seeded_layers_match_the_reference(device: &Device) {
    fn run<T: Element>(device: &Device, random: &mut Rng) -> bool {
        let (group_inputs, group_outputs) = (random.usize(1..20), random.choice([3, 8, 16, 24]).unwrap());
        let sizes = Sizes { group_inputs, group_outputs, groups: random.usize(1..3), pixels: 100 };
        let layout = if random.u8(..3) == 0 { Layout::ChannelsFirst } else { Layout::ChannelsLast };
        let conv = geometry(&sizes, random).layout(layout).precision(Precision::Tf32);
        let case = Case { conv, groups: random.bool().then_some(1), bias_mean: random.bool().then_some(1.0) };
        let candidates = case.candidates::<T>(&narrowed(device, random.u32(1..5)));
        let carrying =
            random.choice(Vec::from_iter(candidates.iter().filter(|it| it.to_string().starts_with(STATISTICS))));
        carrying.into_iter().chain(&candidates[..1]).for_each(|candidate| case.check::<T>(candidate, random));
        carrying.is_some()
    }

    let runs = [run::<bf16>, run::<f16>, run::<f32>, run::<bf16>, run::<f64>];
    let kinds = seeds(device, 20).map(|seed| runs[seed as usize % runs.len()](device, &mut Rng::with_seed(seed)));
    assert_eq!(kinds.collect::<BTreeSet<_>>().len(), 2);
}

fn large_images_of_a_group_normalisation_take_a_launch_each(device: &Device) {
    let conv = Conv::new([2, 8, 70, 72], [16, 8, 1, 1]).layout(Layout::ChannelsLast);
    let case = Case { conv, groups: Some(4), bias_mean: Some(2.0) };
    let candidates = case.candidates::<f16>(&narrowed(device, 1));
    let by_image = candidates.iter().find(|it| it.to_string().contains("image by image"));
    case.check::<f16>(by_image.unwrap(), &mut Rng::with_seed(1));
}

fn a_mean_of_a_thousand_deviations_keeps_the_variance(device: &Device) {
    let conv = Conv::new([4, 8, 16, 16], [16, 8, 1, 1]).precision(Precision::Tf32);
    for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
        let case = Case { conv: conv.clone().layout(layout), groups: None, bias_mean: Some(1000.0) };
        let candidates = case.candidates::<f32>(&narrowed(device, 2));
        case.check::<f32>(
            candidates.iter().find(|it| it.to_string().starts_with(STATISTICS)).unwrap(),
            &mut Rng::with_seed(1),
        );
    }
}

fn tuning_runs_both_kinds_of_candidate(device: &Device) {
    let conv = Conv::new([1, 8, 4, 4], [8, 8, 1, 1]).layout(Layout::ChannelsLast);
    let both = ConvNorm::new(conv, Norm::batch([1, 8, 4, 4]).layout(Layout::ChannelsLast).residual());
    let (mut ranking, mut seen) = (both.rank(DType::F16, DType::F32, device).unwrap(), BTreeSet::new());
    ranking.retain(|it| seen.insert(it.to_string().starts_with(STATISTICS)));
    ranking.tune_with(None, Duration::from_secs(100), |_, _| ()).unwrap();
    assert_eq!(Vec::from_iter(ranking.candidates().iter().map(|it| it.measured_time().is_some())), [true; 2]);
}

fn illegal_calls_are_explained(device: &Device) {
    let (conv, stream) = (Conv::new([1, 2, 3], [2, 2, 2]), device.stream().unwrap());
    let plan = |conv: &Conv, norm: Norm| ConvNorm::new(conv.clone(), norm).forward::<f32>(device);
    assert!(
        message(plan(&conv, Norm::batch([1, 2, 3])))
            .contains("output is [1, 2, 2], but the normalisation's input [1, 2, 3]")
    );
    assert!(message(plan(&conv, Norm::batch([1, 2, 2]).layout(Layout::ChannelsLast))).contains("one layout"));
    assert!(message(plan(&conv.clone().transformed_filter(), Norm::batch([1, 2, 2]))).contains("transformed filter"));
    assert!(
        message(plan(&conv.clone().algorithm(warpweft::Algorithm::Winograd), Norm::batch([1, 2, 2])))
            .contains("cannot take")
    );

    let (plan, x) = (plan(&conv, Norm::batch([1, 2, 2])).unwrap(), stream.upload(&[1.0; 8]).unwrap());
    let [mut convolved, mut y] = [(); 2].map(|()| stream.zeros(4).unwrap());
    let mut run = |epilogue, epsilon| {
        message(plan.run(&stream, &x, &x, (&mut convolved, epilogue), (&mut y, NormExtras::new().epsilon(epsilon))))
    };
    assert!(run(ConvEpilogue::new().activation(Activation::Relu), 0.0).contains("may have only α"));
    assert!(run(ConvEpilogue::new(), -1.0).contains("epsilon is -1"));
    assert_eq!(stream.download(&convolved).unwrap(), [0.0; 4], "a refused run has launched something");
}
