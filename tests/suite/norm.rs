//! Batch and group normalisation: the candidates of seeded layers against the reference, then accuracy, plans and errors.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::Activation::{self, *};
use warpweft::NormOperand::{self, Input, InputGradient, Output, OutputGradient, Residual};
use warpweft::reference::{Expected, Normalization, norm_tolerance};
use warpweft::{DType, Device, Element, Layout, Norm, NormExtras, NormPass, NormPlan, Stream, Tier, bf16, f16};

use crate::tensor::Placed;
use crate::testing::on_both_back_ends;
use crate::{TIERS, as_turing, judge, kernel_names, message, narrowed, seeds};

on_both_back_ends!(
    seeded_layers_match_the_reference,
    long_columns_pass_through_the_ring,
    a_mean_of_a_thousand_deviations_keeps_the_variance,
    a_nan_stays_in_its_group,
    an_empty_input_has_gradients_of_zero,
    tuning_runs_both_passes,
    illegal_calls_are_explained,
);

const LAYOUTS: [Layout; 2] = [Layout::ChannelsFirst, Layout::ChannelsLast];
const PASSES: [NormPass; 2] = [NormPass::Forward, NormPass::Backward];
const ACTIVATIONS: [Activation; 11] =
    [Identity, Relu, Silu, Gelu, LeakyRelu, Elu, Relu6, Hardswish, GeluTanh, Sigmoid, Tanh];
const EPSILON: f64 = 1e-3;
const MOMENTUM: f64 = 0.25;

/// A description, what it was made from, and which optional operands its runs have.
#[derive(Clone, Debug)]
struct Case {
    norm: Norm,
    shape: Vec<usize>,
    groups: Option<usize>,
    is_inference: bool,
    alignment: usize,
    slope: Option<f64>,
    /// The weight, the bias, and the running statistics in training.
    has: [bool; 3],
    /// The input's mean, beside a deviation of about 1.
    mean: f64,
    /// One in so many candidates is run besides the first, and twice as many on a GPU.
    sampling: usize,
    seed: u64,
}

impl Case {
    fn of(shape: &[usize], groups: Option<usize>, layout: Layout) -> Self {
        let norm = groups.map_or(Norm::batch(shape), |groups| Norm::group(shape, groups)).layout(layout);
        let (shape, has) = (shape.into(), [true; 3]);
        Self {
            norm,
            shape,
            groups,
            is_inference: false,
            alignment: 16,
            slope: None,
            has,
            mean: 0.5,
            sampling: 1,
            seed: 0,
        }
    }

    /// Three in four are in one layout and aligned.
    fn seeded(seed: u64) -> Self {
        const PLANES: [&[usize]; 9] =
            [&[], &[1, 1], &[7, 7], &[4, 4], &[6, 6], &[5, 8], &[2, 3, 4], &[2, 1, 3, 2], &[301]];
        let mut random = Rng::with_seed(seed);
        let (is_regular, layout, plane) = (random.u8(..4) > 0, LAYOUTS[random.usize(..2)], PLANES[random.usize(..9)]);
        let most_channels = if plane.iter().product::<usize>() < 20 { 11 } else { 7 };
        let channels = [1, 3, 6, 8, 12, 16, 24, 40, 20, 264, 520][random.usize(..most_channels)];
        let shape = [&[random.usize(1..if channels < 100 { 10 } else { 3 }), channels], plane].concat();
        let divisors: Vec<_> = (1..=channels).filter(|groups| channels.is_multiple_of(*groups)).collect();
        let groups = random.bool().then(|| divisors[random.usize(..divisors.len())]);
        let mut case =
            Self { has: [(); 3].map(|()| random.u8(..4) > 0), sampling: 5, seed, ..Self::of(&shape, groups, layout) };

        let activation = if random.bool() { Relu } else { ACTIVATIONS[random.usize(..ACTIVATIONS.len())] };
        case.slope = matches!(activation, LeakyRelu | Elu).then_some(0.2);
        case.is_inference = groups.is_none() && random.u8(..3) == 0;
        case.alignment = if is_regular || random.bool() { 16 } else { 2 };
        let mut norm = case.norm.activation(activation).alignment(case.alignment);
        norm = if case.is_inference { norm.inference() } else { norm };
        norm = [|norm| norm, Norm::residual, Norm::residual_last][random.usize(..3)](norm);
        for operand in [Input, Output, Residual, OutputGradient, InputGradient] {
            // A regular tensor may be some of the channels of a wider one, as a concatenation's gradient is.
            let (mut wider, layout) = (shape.clone(), if is_regular { layout } else { LAYOUTS[random.usize(..2)] });
            wider[1] += if random.u8(..6) == 0 { 8 } else { 0 };
            wider.iter_mut().rev().take(2).for_each(|size| *size += usize::from(!is_regular && random.bool()));
            let layout = if shape.len() > 5 { Layout::ChannelsFirst } else { layout };
            norm = norm.memory_strides(operand, Norm::batch(wider).layout(layout).strides_of(operand).unwrap());
        }
        Self { norm, ..case }
    }

    fn place<T: Element>(&self, stream: &Stream, operand: NormOperand, values: &[T]) -> Placed<T> {
        Placed::new(stream, values, &self.shape, &self.norm.strides_of(operand).unwrap(), self.alignment)
    }

    /// The plans of a pass that are to be run.
    fn plans<T: Element, V: Element>(&self, pass: NormPass, device: &Device) -> Vec<NormPlan<T, V>> {
        let ranking = self.norm.rank(pass, T::DTYPE, V::DTYPE, device).unwrap();
        let sampling = if device.ordinal().is_some() { self.sampling.div_ceil(2) } else { self.sampling };
        let is_run = |index: usize| index == 0 || (index + self.seed as usize).is_multiple_of(sampling);
        let candidates = ranking.candidates().iter().enumerate().filter(|&(index, _)| is_run(index));
        candidates.map(|(_, candidate)| candidate.plan().unwrap().typed_mixed().unwrap()).collect()
    }

    /// Checks the results of both passes, and returns the plans' descriptions.
    fn check<T: Element, V: Element>(&self, device: &Device) -> Vec<String> {
        let (stream, mut random) = (&device.stream().unwrap(), Rng::with_seed(self.seed));
        let (len, channels) = (self.shape.iter().product::<usize>(), self.shape[1]);
        let groups = self.groups.map_or(channels, |groups| groups * self.shape[0]);
        let [x, residual, dy] = [self.mean, 0.0, 0.3].map(|mean| around::<T>(mean, 1.7, len, &mut random));
        let [weight, bias, mean, variance] = [(0.5, 1.5), (0.0, 1.0), (0.5, 0.3), (1.0, 0.5)]
            .map(|(mean, reach)| around::<V>(mean, reach, channels, &mut random));
        let [has_weight, has_bias, is_updated] = self.has;
        let is_updated = is_updated && self.groups.is_none() && !self.is_inference && len > channels;
        let [forward, backward] = PASSES.map(|pass| self.plans::<T, V>(pass, device));
        let exact = Normalization::new(&self.norm, &x).unwrap().epsilon(EPSILON).slope(self.slope);
        let exact = exact
            .parameters(has_weight.then_some(&weight), has_bias.then_some(&bias))
            .residual(forward[0].uses(Residual).then_some(&residual))
            .running_statistics(Some([&mean, &variance]))
            .output_gradient(Some(&dy));

        let placed = [(Input, &x), (Residual, &residual), (OutputGradient, &dy)];
        let [placed_x, placed_residual, placed_dy] =
            placed.map(|(operand, values)| self.place(stream, operand, values));
        let parameters = [&weight, &bias, &mean, &variance].map(|values| vector(stream, values));
        let shared_extras = |plan: &NormPlan<T, V>| {
            let mut extras = self.slope.into_iter().fold(NormExtras::new().epsilon(EPSILON), NormExtras::slope);
            extras = if has_weight { extras.weight(parameters[0].view()) } else { extras };
            extras = if has_bias { extras.bias(parameters[1].view()) } else { extras };
            extras = if plan.uses(Residual) { extras.residual(placed_residual.view()) } else { extras };
            if self.is_inference {
                extras.running_statistics(parameters[2].view(), parameters[3].view())
            } else {
                extras
            }
        };
        // A few values can cancel, and a large mean leaves the others few bits.
        let tolerance =
            if len / groups < 8 { f64::INFINITY } else { norm_tolerance(T::DTYPE) * self.mean.max(50.0) / 50.0 };
        let check = |plan: &NormPlan<T, V>, name: &str, results: Vec<f64>, expected: &dyn Fn(usize) -> Expected| {
            let expected: Vec<_> = (0..results.len()).map(expected).collect();
            let context = format!("in the {name} of {plan}, with parameters of {}, for {self:?}", V::DTYPE);
            judge::<T>(&results, &expected, false, tolerance, &context);
        };

        let mut kept = None;
        for plan in &forward {
            let mut y = self.place(stream, Output, &poison::<T>(len));
            let [mut saved_mean, mut saved_inverse] = [(); 2].map(|()| vector(stream, &poison::<T::Sum>(groups)));
            let [mut new_mean, mut new_variance] = [&mean, &variance].map(|values| vector(stream, values));
            let mut extras = shared_extras(plan).save_statistics(saved_mean.view_mut(), saved_inverse.view_mut());
            if is_updated {
                extras = extras.update_running_statistics(new_mean.view_mut(), new_variance.view_mut(), MOMENTUM);
            }
            plan.run(stream, placed_x.view(), y.view_mut(), extras).unwrap();
            check(plan, "output", y.values(stream), &|i| exact.output(i));
            for (which, (saved, updated)) in
                [(&saved_mean, new_mean), (&saved_inverse, new_variance)].iter().enumerate()
            {
                check(plan, "saved statistics", saved.values(stream), &|i| exact.saved_statistics(i)[which]);
                if is_updated {
                    check(plan, "update", updated.values(stream), &|i| exact.updated_statistics(i, MOMENTUM)[which]);
                }
            }
            kept = Some((y, saved_mean, saved_inverse));
        }

        let (y, saved_mean, saved_inverse) = kept.unwrap();
        for plan in &backward {
            let [mut dx, mut dr] = [(); 2].map(|()| self.place(stream, InputGradient, &poison::<T>(len)));
            let [mut dw, mut db] = [(); 2].map(|()| vector(stream, &poison::<V>(channels)));
            let (mut extras, has_residual_gradient) = (shared_extras(plan), plan.uses(Output) || plan.uses(Residual));
            extras = if self.is_inference {
                extras
            } else {
                extras.saved_statistics(saved_mean.view(), saved_inverse.view())
            };
            extras = if plan.uses(Output) { extras.output(y.view()) } else { extras };
            extras = if has_residual_gradient { extras.residual_gradient(dr.view_mut()) } else { extras };
            extras = if has_weight { extras.weight_gradient(dw.view_mut()) } else { extras };
            extras = if has_bias { extras.bias_gradient(db.view_mut()) } else { extras };
            plan.run_backward(stream, placed_x.view(), placed_dy.view(), dx.view_mut(), extras).unwrap();
            check(plan, "input's gradient", dx.values(stream), &|i| exact.input_gradient(i));
            has_residual_gradient
                .then(|| check(plan, "residual's", dr.values(stream), &|i| exact.residual_gradient(i)));
            has_weight.then(|| check(plan, "weight's gradient", dw.values(stream), &|i| exact.weight_gradient(i)));
            has_bias.then(|| check(plan, "bias's gradient", db.values(stream), &|i| exact.bias_gradient(i)));
        }
        forward.iter().chain(&backward).map(NormPlan::to_string).collect()
    }
}

/// Uniform values, up to `reach` from their `mean`.
fn around<E: Element>(mean: f64, reach: f64, len: usize, random: &mut Rng) -> Vec<E> {
    (0..len).map(|_| E::from_f64(mean + reach * (2.0 * random.f64() - 1.0))).collect()
}

fn poison<E: Element>(len: usize) -> Vec<E> {
    vec![E::from_f64(f64::NAN); len]
}

fn vector<E: Element>(stream: &Stream, values: &[E]) -> Placed<E> {
    Placed::new(stream, values, &[values.len()], &[1], 1)
}

fn seeded_layers_match_the_reference(device: &Device) {
    let mut descriptions = Vec::new();
    for seed in seeds(device, 210) {
        let device = &narrowed(device, [1, 3, 16][seed as usize % 3]);
        let device = &match seed % 5 {
            0 => narrowed(&as_turing(device), 2),
            1 => device.clone().with_max_tier(Tier::Sm80),
            _ => device.clone(),
        };
        let case = Case::seeded(seed);
        descriptions.extend(match seed % 7 {
            0 => case.check::<bf16, bf16>(device),
            1 | 2 => case.check::<bf16, f32>(device),
            3 => case.check::<f16, f16>(device),
            4 | 5 => case.check::<f32, f32>(device),
            _ => case.check::<f64, f64>(device),
        });
    }
    // The seeds may miss a type on a tier.
    for tier in TIERS {
        let case = Case::of(&[2, 16, 4, 4], Some(2), Layout::ChannelsLast);
        let device = &device.clone().with_max_tier(tier);
        let checks = [Case::check::<bf16, f32>, Case::check::<f16, f32>, Case::check::<f32, f32>];
        descriptions.extend(checks.into_iter().flat_map(|check| check(&case, device)));
    }
    let words: BTreeSet<_> = descriptions.iter().flat_map(|it| it.split(' ')).map(str::to_owned).collect();
    assert_eq!(kernel_names(&["norm"]).difference(&words).collect::<Vec<_>>(), [""; 0]);
}

/// A thread has more rows than its ring holds, and a cluster has several blocks.
fn long_columns_pass_through_the_ring(device: &Device) {
    for (shape, groups, layout, tier) in [
        ([3, 16, 60, 40], None, Layout::ChannelsLast, Tier::Sm90a),
        ([2, 4, 120, 120], Some(1), Layout::ChannelsFirst, Tier::Sm90a),
        ([130, 8, 7, 7], None, Layout::ChannelsFirst, Tier::Sm90a),
        ([3, 16, 50, 40], None, Layout::ChannelsLast, Tier::Sm70),
    ] {
        let case = Case { sampling: 3, ..Case::of(&shape, groups, layout) };
        let case = Case { norm: case.norm.activation(Relu).residual(), ..case };
        case.check::<f16, f32>(&narrowed(device, 8).with_max_tier(tier));
    }
}

/// Squares of the raw values would leave the variance no correct digit.
fn a_mean_of_a_thousand_deviations_keeps_the_variance(device: &Device) {
    for (groups, layout) in [None, Some(2)].into_iter().flat_map(|groups| LAYOUTS.map(|layout| (groups, layout))) {
        Case { mean: 1000.0, sampling: 2, ..Case::of(&[4, 8, 30, 30], groups, layout) }
            .check::<f32, f32>(&narrowed(device, 4));
    }
}

fn a_nan_stays_in_its_group(device: &Device) {
    let (stream, device) = (&device.stream().unwrap(), &narrowed(device, 2));
    for (groups, layout) in [None, Some(4)].into_iter().flat_map(|groups| LAYOUTS.map(|layout| (groups, layout))) {
        let (case, mut x) = (Case::of(&[2, 8, 7, 7], groups, layout), vec![1f32; 784]);
        // The last value of channel 2, which shares a vector with the next.
        x[3 * 49 - 1] = f32::NAN;
        let is_spoiled = |i: usize| if groups.is_some() { i / 98 == 1 } else { i / 49 % 8 == 2 };
        for plan in case.plans::<f32, f32>(NormPass::Forward, device) {
            let mut y = case.place(stream, Output, &[7.0; 784]);
            plan.run(stream, case.place(stream, Input, &x).view(), y.view_mut(), NormExtras::new()).unwrap();
            let is_right = |(i, y): (usize, &f64)| if is_spoiled(i) { y.is_nan() } else { *y == 0.0 };
            assert!(y.values(stream).iter().enumerate().all(is_right), "{plan}");
        }
    }
}

fn an_empty_input_has_gradients_of_zero(device: &Device) {
    let stream = &device.stream().unwrap();
    let ones = |len| stream.upload(&vec![1f32; len]).unwrap();
    for norm in [Norm::batch([0, 3, 5]), Norm::group([0, 3, 5], 3), Norm::group([1, 3, 0], 1), Norm::batch([2, 0])] {
        norm.forward(device).unwrap().run(stream, &ones(0), &mut ones(0), NormExtras::new()).unwrap();
        let (saved, mut dw, plan) = (ones(3), ones(3), norm.backward(device).unwrap());
        let (none, mut dx) = (ones(0), ones(0));
        let extras = NormExtras::new().saved_statistics(&saved, &saved).weight_gradient(&mut dw);
        plan.run_backward(stream, &none, &none, &mut dx, extras).unwrap();
        assert_eq!(stream.download(&dw).unwrap(), [if norm == Norm::batch([2, 0]) { 1.0 } else { 0.0 }; 3]);
    }
}

fn tuning_runs_both_passes(device: &Device) {
    for pass in PASSES {
        let norm = Norm::group([2, 8, 16], 2).activation(Relu).residual();
        let mut ranking = norm.rank(pass, DType::F16, DType::F32, device).unwrap();
        ranking.tune_with(None, std::time::Duration::from_secs(10), |_, _| ()).unwrap();
        assert!(ranking.best().unwrap().measured_time().is_some());
    }
}

fn illegal_calls_are_explained(device: &Device) {
    let (stream, batch) = (&device.stream().unwrap(), || Norm::batch([2, 3, 5]));
    for (illegal, expected) in [
        (Norm::batch([5]), "the input is [5], but must have a batch and channels"),
        (Norm::group([2, 3, 5], 2), "there are 2 groups, but their number must divide the 3 channels"),
        (Norm::group([2, 3, 5], 0), "there are 0 groups"),
        (Norm::group([2, 3, 5], 3).inference(), "group normalisation has no running statistics"),
        (Norm::batch([1 << 31; 3]), "is too large"),
        (Norm::batch([1, 1 << 31]), "must be under 2^31"),
        (batch().alignment(3), "the alignment is 3"),
        (batch().memory_strides(Input, [5, 1]), "the input has the memory strides [5, 1], but has 3 axes"),
        (batch().memory_strides(Input, [usize::MAX, 5, 1]), "spans more than 2^63 bytes"),
        (batch().memory_strides(Output, [0, 5, 1]), "the output [2, 3, 5] has memory strides [0, 5, 1]"),
        (Norm::batch([2; 6]).memory_strides(Input, [1; 6]), "leave 5 separate axes to reduce over"),
    ] {
        let message = message(illegal.forward::<f32>(device));
        assert!(message.contains(expected), "{message}");
    }
    assert!(message(batch().plan_untyped(NormPass::Forward, DType::F32, DType::F16, device)).contains("are f16"));

    let [x, short, mut mean, mut variance] = [30, 2, 3, 3].map(|len| stream.zeros::<f32>(len).unwrap());
    let run = |plan: warpweft::Result<NormPlan<f32>>, extras: NormExtras<'_, f32>| {
        message(plan.unwrap().run(stream, &x, &mut stream.zeros(30).unwrap(), extras))
    };
    let (none, forward) = (NormExtras::new, |norm: Norm| norm.forward(device));
    let update = NormExtras::new().update_running_statistics(&mut mean, &mut variance, 0.1);
    for (message, expected) in [
        (
            run(batch().backward(device), none()),
            "the plan is of the backward pass, but the call is for the forward one",
        ),
        (run(forward(batch()), none().residual(&x)), "the residual is given, but the description has no residual"),
        (run(forward(batch().residual()), none()), "the residual is null"),
        (run(forward(batch().inference()), none()), "the running mean is null"),
        (run(forward(batch()), none().running_statistics(&x, &x)), "is given to be read, but this plan writes it"),
        (run(forward(batch()), none().weight(&short)), "the weight has 2 elements, but the plan needs 3"),
        (run(forward(batch()), none().epsilon(-1.0)), "epsilon is -1"),
        (run(forward(batch()), none().slope(0.5)), "the slope is 0.5, but Identity has none"),
        (run(forward(Norm::batch([1, 3])), update), "a running variance needs at least two"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

/// On every generation, packed layers get a kernel with vectors, and an estimate within a few passes over their bytes.
#[test]
#[cfg(feature = "emulator")]
fn models_layers_get_vectors() {
    use warpweft::Arch;
    let resnet = [
        (64, 112),
        (64, 56),
        (256, 56),
        (128, 28),
        (512, 28),
        (256, 14),
        (1024, 14),
        (512, 7),
        (2048, 7),
        (58, 28),
        (96, 35),
    ];
    let resnet = resnet.map(|(channels, side)| Norm::batch([128, channels, side, side]).activation(Relu));
    let unet = [(8, 320, 64), (8, 640, 32), (8, 1280, 16), (8, 2560, 8), (2, 128, 512), (64, 128, 1024)];
    let unet = unet.map(|(batch, channels, side)| Norm::group([batch, channels, side, side], 32).activation(Silu));
    for arch in [Arch::Sm70, Arch::Sm75, Arch::Sm80, Arch::Sm90, Arch::Sm120] {
        let device = Device::emulated(arch);
        for norm in resnet.iter().chain(&unet).flat_map(|norm| LAYOUTS.map(|layout| norm.clone().layout(layout))) {
            for (norm, pass) in
                PASSES.into_iter().flat_map(|pass| [(norm.clone(), pass), (norm.clone().residual(), pass)])
            {
                let ranking = norm.rank(pass, DType::Bf16, DType::F32, &device).unwrap();
                let best = ranking.best().unwrap();
                let bytes = 2.0 * best.plan().unwrap().len_of(Input) as f64;
                let passes = (best.estimated_time().as_secs_f64() - 10e-6) * device.peak_bandwidth() / bytes;
                let has_vectors =
                    ["norm_hopper", "norm_ampere", "norm_volta"].iter().any(|name| best.to_string().starts_with(name));
                assert!(has_vectors && passes < 13.0, "{best} takes {passes} passes on {arch} for {norm:?}");
            }
        }
    }
}
