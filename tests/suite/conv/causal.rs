//! Causal convolution: every candidate of seeded geometries against the reference, then states, bad indices and errors.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::CausalOperand::{Filter, Input, InputGradient, Output, State};
use warpweft::reference::{CausalConvolution, Expected, norm_tolerance};
use warpweft::{
    Activation, Buffer, CausalConv, CausalExtras, CausalOperand, CausalOperands, CausalPass, CausalPlan, DType, Device,
    Element, Layout, Stream, Tier, bf16, f16,
};

use crate::testing::on_both_back_ends;
use crate::{judge, kernel_names, message, narrowed, seeds};

on_both_back_ends!(
    seeded_geometries_match_the_reference,
    steps_in_slots_continue_a_sequence,
    a_nan_stays_in_its_windows_and_its_sequence,
    any_offsets_and_slots_stay_in_bounds,
    offsets_outside_the_row_count_each_position_once,
    a_long_gradient_is_accurate_in_any_workspace,
    tuning_runs_both_passes,
    illegal_calls_are_explained,
);

const LAYOUTS: [Layout; 2] = [Layout::ChannelsFirst, Layout::ChannelsLast];

/// A description, and which optional operands its runs have.
#[derive(Debug)]
struct Case {
    conv: CausalConv,
    offsets: Vec<i32>,
    has_bias: bool,
    /// The initial one, and the final one.
    has_states: [bool; 2],
    /// The elements by which the input and the output are off the start of their buffers.
    shift: usize,
    /// Whether the operands are small integers and there is no activation, so that results are exact.
    exact: bool,
    seed: u64,
}

impl Case {
    /// Three in four are for the vector kernels.
    fn seeded(seed: u64, dtype: DType) -> Self {
        let mut random = Rng::with_seed(seed);
        let (is_plain, layout, is_packed) = (random.u8(..4) > 0, LAYOUTS[random.usize(..2)], random.u8(..3) == 0);
        let (width, dilation) =
            if is_plain { (random.usize(1..=4), 1) } else { (random.usize(1..10), random.usize(1..5)) };
        let is_step = seed.is_multiple_of(5);
        let batch = if is_packed { 1 } else { random.usize(usize::from(is_plain)..if is_step { 10 } else { 4 }) };
        let in_vectors = is_plain && layout == Layout::ChannelsLast;
        let channels = if in_vectors { 8 * random.usize(1..3) } else { random.usize(usize::from(is_plain)..6) };
        let longest = [5, 40, 100, if is_plain && !in_vectors { 1200 } else { 100 }][random.usize(..4)];
        let length = if is_step { 1 } else { random.usize(..longest) };
        let exact = random.bool();
        let activation = if exact { Activation::Identity } else { Activation::Silu };
        let mut conv = CausalConv::new([batch, channels, length], width).dilation(dilation).layout(layout);

        let mut offsets: Vec<_> = (0..random.usize(1..9)).map(|_| random.i32(0..=length as i32)).collect();
        offsets.sort_unstable();
        let sequences = if is_packed { offsets.len() - 1 } else { batch };
        if is_packed {
            conv = conv.packed(sequences)
        } else {
            offsets.clear()
        }
        let has_states = [random.bool(), random.bool()];
        if has_states != [false; 2] {
            conv = conv.states(sequences);
        }
        // Slices of wider tensors, as Mamba's projections leave them.
        for operand in [Input, Output, InputGradient] {
            let gap = if is_plain { 8 * random.usize(..3) } else { random.usize(..3) };
            let strides = match if is_plain { layout } else { LAYOUTS[random.usize(..2)] } {
                Layout::ChannelsFirst if seed.is_multiple_of(2) => [length + gap, batch * (length + gap), 1],
                Layout::ChannelsFirst => [channels * (length + gap), length + gap, 1],
                _ => [length * (channels + gap), 1, channels + gap],
            };
            conv = conv.memory_strides(operand, strides);
        }
        if random.bool() {
            conv = conv.memory_strides(Filter, [1, 0, channels + 1]);
        }
        let shift = usize::from(!is_plain && random.bool());
        let conv = conv.activation(activation).alignment(if shift == 0 { 16 } else { dtype.size() });
        Self { conv, offsets, has_bias: random.bool(), has_states, shift, exact, seed }
    }

    fn of(conv: CausalConv) -> Self {
        Self { conv, offsets: Vec::new(), has_bias: true, has_states: [false; 2], shift: 0, exact: false, seed: 0 }
    }

    /// Where each element of an operand lies in its buffer, in logical order.
    fn places(&self, operand: CausalOperand) -> Vec<usize> {
        let ([a, b, c], strides) = (self.conv.shape_of(operand).unwrap(), self.conv.strides_of(operand).unwrap());
        let place = |i| self.shift + i / c / b * strides[0] + i / c % b * strides[1] + i % c * strides[2];
        (0..a * b * c).map(place).collect()
    }

    /// Checks some candidates of both passes, and returns their descriptions.
    fn check<T: Element, V: Element>(&self, device: &Device) -> Vec<String> {
        let (stream, mut random) = (&device.stream().unwrap(), Rng::with_seed(self.seed));
        let mut draw = || if self.exact { f64::from(random.i8(-2..=2)) } else { random.f64() * 4.0 - 2.0 };
        let [x, dy, initial, of_final] =
            [Input, Output, State, State].map(|it| Tensor::<T>::new(stream, self.places(it), &mut draw));
        let channels: Vec<_> = (0..self.conv.shape_of(Input).unwrap()[1]).map(|it| it + self.shift).collect();
        let [w, bias] = [self.places(Filter), channels.clone()].map(|it| Tensor::<V>::new(stream, it, &mut draw));
        let (offsets, [has_initial, has_final]) = (stream.upload(&self.offsets).unwrap(), self.has_states);
        let reference = CausalConvolution::new(&self.conv, &x.values, &w.values, &self.offsets).unwrap();
        let reference = reference
            .bias(self.has_bias.then_some(&bias.values))
            .initial_state(has_initial.then_some(&initial.values))
            .gradients(&dy.values, has_final.then_some(&of_final.values));

        let mut descriptions = Vec::new();
        for pass in [CausalPass::Forward, CausalPass::Backward] {
            let ranking = self.conv.rank(pass, T::DTYPE, V::DTYPE, device).unwrap();
            for candidate in ranking.candidates() {
                let plan = candidate.plan().unwrap().typed_mixed::<T, V>().unwrap();
                let context = format!("{plan} in {} and {} of {self:?}", T::DTYPE, V::DTYPE);
                let result = if pass == CausalPass::Forward { Output } else { InputGradient };
                let [mut result, mut state] = [result, State].map(|it| Tensor::<T>::poisoned(stream, self.places(it)));
                let [mut dw, mut db] = [self.places(Filter), channels.clone()].map(|it| Tensor::poisoned(stream, it));
                let mut extras = CausalExtras::new();
                extras = if self.has_bias { extras.bias(bias.view()) } else { extras };
                extras = if has_initial { extras.initial_state(initial.view()) } else { extras };
                extras = if self.offsets.is_empty() { extras } else { extras.offsets(&offsets) };
                if pass == CausalPass::Forward {
                    extras = if has_final { extras.final_state(state.view_mut()) } else { extras };
                    plan.run(stream, x.view(), w.view(), result.view_mut(), extras).unwrap();
                    result.judge(stream, self.exact, &context, |i| reference.output(i));
                    has_final.then(|| state.judge(stream, true, &context, |i| reference.final_state(i)));
                } else {
                    extras = if has_final { extras.final_state_gradient(of_final.view()) } else { extras };
                    extras = if has_initial { extras.initial_state_gradient(state.view_mut()) } else { extras };
                    extras = if self.has_bias { extras.bias_gradient(db.view_mut()) } else { extras };
                    let gradients = (result.view_mut(), dw.view_mut());
                    plan.run_backward(stream, x.view(), w.view(), dy.view(), gradients, extras).unwrap();
                    result.judge(stream, self.exact, &context, |i| reference.input_gradient(i));
                    dw.judge(stream, self.exact, &context, |i| reference.filter_gradient(i));
                    self.has_bias.then(|| db.judge(stream, self.exact, &context, |i| reference.bias_gradient(i)));
                    has_initial
                        .then(|| state.judge(stream, self.exact, &context, |i| reference.initial_state_gradient(i)));
                }
                descriptions.push(plan.to_string());
            }
        }
        descriptions
    }
}

/// A tensor's values, and a buffer that ends with its last element. The gaps hold NaN.
struct Tensor<T> {
    places: Vec<usize>,
    values: Vec<T>,
    buffer: Buffer<T>,
}

impl<T: Element> Tensor<T> {
    fn new(stream: &Stream, places: Vec<usize>, mut draw: impl FnMut() -> f64) -> Self {
        let values: Vec<_> = places.iter().map(|_| T::from_f64(draw())).collect();
        let mut memory = vec![T::from_f64(f64::NAN); places.iter().max().map_or(0, |last| last + 1)];
        places.iter().zip(&values).for_each(|(&place, &value)| memory[place] = value);
        Self { buffer: stream.upload(&memory).unwrap(), places, values }
    }

    fn poisoned(stream: &Stream, places: Vec<usize>) -> Self {
        Self::new(stream, places, || f64::NAN)
    }

    fn view(&self) -> warpweft::View<'_, T> {
        self.buffer.view(self.places.first().copied().unwrap_or(0)..).unwrap()
    }

    fn view_mut(&mut self) -> warpweft::ViewMut<'_, T> {
        self.buffer.view_mut(self.places.first().copied().unwrap_or(0)..).unwrap()
    }

    #[track_caller]
    fn judge(&self, stream: &Stream, exact: bool, context: &str, expected: impl Fn(usize) -> Expected) {
        let memory: Vec<_> = stream.download(&self.buffer).unwrap().into_iter().map(T::to_f64).collect();
        let results: Vec<_> = self.places.iter().map(|&place| memory[place]).collect();
        let expected: Vec<_> = (0..results.len()).map(expected).collect();
        judge::<T>(&results, &expected, exact, norm_tolerance(T::DTYPE), context);
        assert_eq!(memory.iter().filter(|it| !it.is_nan()).count(), results.len(), "a gap was written\n{context}");
    }
}

fn seeded_geometries_match_the_reference(device: &Device) {
    let mut descriptions = Vec::new();
    for seed in seeds(device, 500) {
        let device = &if seed % 3 == 0 { narrowed(device, 1) } else { device.clone() };
        descriptions.extend(match seed % 7 {
            0 => Case::seeded(seed, DType::Bf16).check::<bf16, bf16>(device),
            1 => Case::seeded(seed, DType::Bf16).check::<bf16, f32>(device),
            2 => Case::seeded(seed, DType::F16).check::<f16, f16>(device),
            3 => Case::seeded(seed, DType::F16).check::<f16, f32>(&device.clone().with_max_tier(Tier::Sm70)),
            4 | 5 => Case::seeded(seed, DType::F32).check::<f32, f32>(device),
            _ => Case::seeded(seed, DType::F64).check::<f64, f64>(device),
        });
    }
    let words: BTreeSet<_> = descriptions.iter().flat_map(|it| it.split(' ')).map(str::to_owned).collect();
    assert_eq!(kernel_names(&["conv_causal"]).difference(&words).collect::<Vec<_>>(), [""; 0]);
}

/// A prompt and then steps of a few lengths give what one run over the whole sequence does.
fn steps_in_slots_continue_a_sequence(device: &Device) {
    const SLOTS: usize = 5;
    let (stream, slots) = (&device.stream().unwrap(), [3, -1, 0]);
    for (layout, (width, dilation)) in LAYOUTS.into_iter().flat_map(|it| [(it, (4, 1)), (it, (3, 300))]) {
        let (channels, steps) = (4, [37, 1, 1, 2, 0, 1, 700, 1]);
        let (length, mut random) = (steps.iter().sum(), Rng::with_seed(1));
        let whole = CausalConv::new([3, channels, length], width).dilation(dilation).layout(layout);
        let (case, mut draw) = (Case::of(whole), || f64::from(random.i8(-3..=3)));
        let [x, w] = [Input, Filter].map(|it| Tensor::<f32>::new(stream, case.places(it), &mut draw));
        let (mut y, strides) = (Tensor::<f32>::poisoned(stream, case.places(Output)), whole.strides_of(Input).unwrap());
        let slot_len = channels * (width - 1) * dilation;
        let mut states = stream.upload(&vec![f32::NAN; SLOTS * slot_len]).unwrap();
        let [listed, fresh] = [slots, [-1; 3]].map(|it| stream.upload(&it).unwrap());

        let mut start = 0;
        for step in steps {
            let conv = CausalConv::new([3, channels, step], width).dilation(dilation).layout(layout).states(SLOTS);
            let conv = conv.memory_strides(Input, strides).memory_strides(Output, strides).alignment(4);
            let plan = conv.forward::<f32>(device).unwrap();
            assert!(step > 1 || !plan.to_string().contains(','), "a step takes the launches {plan}");
            let extras = CausalExtras::new().state(&mut states).slots(&listed);
            let extras = if start == 0 { extras.initial_slots(&fresh) } else { extras };
            let (from, to) = (x.buffer.view(start * strides[2]..), y.buffer.view_mut(start * strides[2]..));
            plan.run(stream, from.unwrap(), w.view(), to.unwrap(), extras).unwrap();
            start += step;
        }

        // The row without a slot starts anew at each step.
        let offsets: Vec<_> = (0..=steps.len()).map(|done| steps[..done].iter().sum::<usize>() as i32).collect();
        let (row_len, apart) = (channels * length, CausalConv::new([1, channels, length], width).dilation(dilation));
        let apart =
            CausalConvolution::new(&apart.packed(steps.len()), &x.values[row_len..][..row_len], &w.values, &offsets);
        let (apart, whole) = (apart.unwrap(), CausalConvolution::new(&whole, &x.values, &w.values, &[]).unwrap());
        y.judge(stream, true, "steps", |i| if i / row_len == 1 { apart.output(i - row_len) } else { whole.output(i) });
        let states = stream.download(&states).unwrap();
        let is_untouched = states.chunks(slot_len).map(|slot| slot.iter().all(|it| it.is_nan()));
        assert_eq!(is_untouched.collect::<Vec<_>>(), [false, true, true, false, true]);
    }
}

fn a_nan_stays_in_its_windows_and_its_sequence(device: &Device) {
    let stream = &device.stream().unwrap();
    for (layout, width) in LAYOUTS.into_iter().flat_map(|it| [(it, 2), (it, 4), (it, 6)]) {
        let conv = CausalConv::new([1, 4, 64], width).layout(layout).packed(3).activation(Activation::Silu);
        let (offsets, time_stride) = (stream.upload(&[0, 20, 41, 64]).unwrap(), conv.strides_of(Input).unwrap()[2]);
        let (w, ones) = (stream.upload(&vec![1f32; 4 * width]).unwrap(), stream.upload(&[1f32; 256]).unwrap());
        let mut x = [1f32; 256];
        // Both ends of the middle sequence.
        [20, 40].iter().for_each(|position| x[position * time_stride] = f32::NAN);
        let x = stream.upload(&x).unwrap();
        for pass in [CausalPass::Forward, CausalPass::Backward] {
            for candidate in conv.rank(pass, DType::F32, DType::F32, device).unwrap().candidates() {
                let (plan, extras) =
                    (candidate.plan().unwrap().typed().unwrap(), CausalExtras::new().offsets(&offsets));
                let (mut result, mut dw) = (stream.zeros(256).unwrap(), stream.zeros(4 * width).unwrap());
                let tail = if pass == CausalPass::Forward {
                    plan.run(stream, &x, &w, &mut result, extras).map(|()| 1)
                } else {
                    plan.run_backward(stream, &x, &w, &ones, (&mut result, &mut dw), extras).map(|()| width)
                };
                let result = stream.download(&result).unwrap();
                let spoiled: Vec<_> = (0..256).filter(|&i| result[i].is_nan()).collect();
                let expected = (20..20 + width).chain(41 - tail.unwrap()..41).map(|position| position * time_stride);
                assert_eq!(spoiled, expected.collect::<Vec<_>>(), "{plan}");
            }
        }
    }
}

/// The emulator checks every access. Each output is also a sum of some ones, as no garbage is read.
fn any_offsets_and_slots_stay_in_bounds(device: &Device) {
    let (stream, mut random) = (&device.stream().unwrap(), Rng::with_seed(2));
    let ones = |len| stream.upload(&vec![1f32; len]).unwrap();
    for layout in LAYOUTS.into_iter().cycle().take(12) {
        let mut any = || [i32::MIN, -1, 0, 1, 2, 5, 6, 30, 49, 50, 51, i32::MAX][random.usize(..12)];
        let [offsets, slots] = [(); 2].map(|()| stream.upload(&[(); 7].map(|()| any())).unwrap());
        let conv = CausalConv::new([1, 4, 50], 4).layout(layout).packed(6).states(6);
        for pass in [CausalPass::Forward, CausalPass::Backward] {
            for candidate in conv.rank(pass, DType::F32, DType::F32, device).unwrap().candidates() {
                let plan = candidate.plan().unwrap().typed().unwrap();
                let (x, w, mut result, mut state, mut dw) = (ones(200), ones(16), ones(200), ones(72), ones(16));
                let extras = CausalExtras::new().offsets(&offsets);
                if pass == CausalPass::Forward {
                    plan.run(stream, &x, &w, &mut result, extras.state(&mut state).slots(&slots)).unwrap();
                } else {
                    let extras = extras.initial_state_gradient(&mut state);
                    plan.run_backward(stream, &x, &w, &x, (&mut result, &mut dw), extras).unwrap();
                }
                assert!(stream.download(&result).unwrap().iter().all(|it| (1.0..=4.0).contains(it)), "{plan}");
            }
        }
    }
}

fn offsets_outside_the_row_count_each_position_once(device: &Device) {
    let stream = &device.stream().unwrap();
    let ones = |len| stream.upload(&vec![1f32; len]).unwrap();
    for (layout, offsets) in LAYOUTS.into_iter().flat_map(|layout| [[-3, 70], [-1, 64]].map(|it| (layout, it))) {
        let (conv, offsets) =
            (CausalConv::new([1, 4, 64], 4).layout(layout).packed(1), stream.upload(&offsets).unwrap());
        for candidate in conv.rank(CausalPass::Backward, DType::F32, DType::F32, device).unwrap().candidates() {
            let plan = candidate.plan().unwrap().typed().unwrap();
            let (x, w, mut dx, mut dw) = (ones(256), ones(16), ones(256), ones(16));
            plan.run_backward(stream, &x, &w, &x, (&mut dx, &mut dw), CausalExtras::new().offsets(&offsets)).unwrap();
            assert_eq!(stream.download(&dw).unwrap(), [61.0, 62.0, 63.0, 64.0].repeat(4), "{plan}");
        }
    }
}

fn a_long_gradient_is_accurate_in_any_workspace(device: &Device) {
    let conv = CausalConv::new([2, 4, 6000], 4).activation(Activation::Silu);
    for (layout, limit) in [(Layout::ChannelsFirst, 0), (Layout::ChannelsLast, 2000)] {
        let conv = conv.layout(layout).workspace_limit(limit);
        assert!(conv.backward::<f32>(device).unwrap().workspace_bytes() <= limit);
        Case::of(conv).check::<f32, f32>(device);
    }
}

fn tuning_runs_both_passes(device: &Device) {
    for pass in [CausalPass::Forward, CausalPass::Backward] {
        let conv = CausalConv::new([1, 8, 40], 4).layout(Layout::ChannelsLast).packed(3).states(3);
        let mut ranking = conv.rank(pass, DType::F16, DType::F32, device).unwrap();
        ranking.tune_with(None, std::time::Duration::from_secs(10), |_, _| ()).unwrap();
        assert!(ranking.best().unwrap().measured_time().is_some());
    }
}

fn illegal_calls_are_explained(device: &Device) {
    let (stream, conv) = (&device.stream().unwrap(), CausalConv::new([2, 3, 5], 2));
    for (illegal, expected) in [
        (CausalConv::new([2, 3, 5], 0), "the width is 0"),
        (conv.dilation(0), "the dilation is 0"),
        (conv.dilation(usize::MAX), "their product must be under 2^58"),
        (conv.activation(Activation::Relu), "the activation is Relu"),
        (conv.alignment(3), "the alignment is 3"),
        (conv.packed(4), "the batch is 2, but packed sequences lie in one row"),
        (CausalConv::new([1, 1, 1 << 31], 2).packed(1), "offsets have 32 bits"),
        (CausalConv::new([1 << 31; 3], 2), "is too large"),
        (conv.memory_strides(Input, [usize::MAX, 5, 1]), "spans more than 2^63 bytes"),
        (conv.memory_strides(Input, [0, 5, 1]), "the input's gradient [2, 3, 5] has memory strides [0, 5, 1]"),
        (conv.states(3), "there are 3 slots, but a backward pass needs one for each of its 2 sequences"),
    ] {
        let message = message(illegal.backward::<f32>(device));
        assert!(message.contains(expected), "{message}");
    }
    assert!(message(conv.plan_untyped(CausalPass::Forward, DType::F32, DType::F16, device)).contains("filter is f16"));

    let (x, indices) = (stream.zeros::<f32>(30).unwrap(), stream.zeros::<i32>(1).unwrap());
    let run = |plan: warpweft::Result<CausalPlan<f32>>, extras: CausalExtras<'_, f32>| {
        message(plan.unwrap().run(stream, &x, &x, &mut stream.zeros(30).unwrap(), extras))
    };
    let (none, forward) = (CausalExtras::new, |conv: CausalConv| conv.forward(device));
    for (message, expected) in [
        (run(conv.backward(device), none()), "the plan is of the backward pass, but the call is for the forward one"),
        (run(forward(conv), none().initial_state(&x)), "the initial state is given, but the description has no states"),
        (run(forward(conv.states(1)), none().initial_state(&x)), "has 1 slots for 2 sequences, so it needs a list"),
        (run(forward(conv.states(2)), none().slots(&indices)), "slots has 1 elements, but the plan needs 2"),
        (run(forward(CausalConv::new([1, 3, 5], 2).packed(2)), none()), "the list of offsets is null"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
    let mut in_place = CausalOperands::default();
    (in_place.input, in_place.filter, in_place.output) = (x.address(), x.address(), x.address());
    // SAFETY: it is refused before any launch.
    let refused = unsafe { forward(conv).unwrap().run_raw(stream.as_raw(), &in_place) };
    assert_eq!(message(refused), "the output overlaps the input");
}

/// Mamba's layers, as its two versions lay them out, and their steps each run on one kernel that is made for them.
#[test]
#[cfg(feature = "emulator")]
fn mambas_layers_get_their_kernels() {
    let device = Device::emulated(warpweft::Arch::Sm90);
    for batch in [1, 256] {
        let step = CausalConv::new([batch, 5120, 1], 4).states(1000).forward::<bf16>(&device).unwrap().to_string();
        assert!(step.starts_with("conv_causal_step") && !step.contains(','), "{step}");
    }
    for (channels, length) in [(1536, 2048), (5120, 8192), (5120, 1001)] {
        let conv = CausalConv::new([8, channels, length], 4).activation(Activation::Silu);
        let (by_channel, projection) = ([length, 8 * length, 1], 2 * channels + 336);
        let first = conv.memory_strides(Input, by_channel).memory_strides(Output, by_channel);
        let second = conv.layout(Layout::ChannelsLast).memory_strides(Input, [length * projection, 1, projection]);
        for (conv, kernel) in [(first, "conv_causal_ncl"), (second, "conv_causal_nlc")] {
            for plan in [conv.forward::<bf16>(&device), conv.backward(&device)].map(|it| it.unwrap().to_string()) {
                assert!(plan.starts_with(kernel) && !plan.contains(','), "{plan}");
            }
        }
    }
}
