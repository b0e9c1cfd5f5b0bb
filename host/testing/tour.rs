//! Launches every row of the kernel table from a real plan, on buffers with no room to spare.
//!
//! That shows that no row is dead, and gives compute-sanitizer a short run that covers them all. Other tests judge the
//! results. The instruction tests and those of the copies have rows of their own.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::num::NonZeroU32;

use warpweft_kernels::table::{self, Entry};

use crate::problem::element::with_element;
use crate::testing::on_both_back_ends;
use crate::{
    Activation, Attention, AttentionExtras, Buffer, CausalConv, CausalExtras, CausalPass, Conv, ConvNorm, ConvOperands,
    DType, Device, Element, Layout, Norm, Operand, PaddingMode, Pass, Pattern, Precision, Sddmm, Storage, Stream, Tier,
};

on_both_back_ends!(hopper, ampere, turing, fma, halo, depthwise, winograd, explicit, general_and_helpers, sparse);
on_both_back_ends!(causal, gemv, norm, attention, thin);

thread_local! {
    static LAUNCHED: RefCell<BTreeSet<&'static str>> = RefCell::default();
}

pub(crate) fn note(entry: &'static Entry) {
    LAUNCHED.with_borrow_mut(|names| names.insert(entry.name));
}

const TIERS: [Tier; 4] = [Tier::Sm90a, Tier::Sm80, Tier::Sm75, Tier::Sm70];
const TYPES: [(DType, Precision); 5] = [
    (DType::Bf16, Precision::Full),
    (DType::F16, Precision::Full),
    (DType::F32, Precision::Full),
    (DType::F32, Precision::Tf32),
    (DType::F64, Precision::Full),
];
/// Only a convolution's forward pass has these.
const EIGHT_BITS: [(DType, Precision); 2] = [(DType::I8, Precision::Full), (DType::E4m3, Precision::Full)];

fn rows(families: &[&str]) -> BTreeSet<&'static str> {
    table::entries().filter(|(family, _)| families.contains(family)).map(|(_, entry)| entry.name).collect()
}

fn require_launched(families: &[&str]) {
    let missed: Vec<_> = LAUNCHED.with_borrow(|launched| rows(families).difference(launched).copied().collect());
    assert!(missed.is_empty(), "no plan launched {missed:?}");
}

fn noise<T: Element>(stream: &Stream, len: usize) -> Buffer<T> {
    let mut random = fastrand::Rng::with_seed(1);
    stream.upload(&(0..len).map(|_| T::from_f64(random.f64() - 0.5)).collect::<Vec<_>>()).unwrap()
}

/// Runs the first candidate of these layers that has each kernel of the `families`. A GPU has time to do so in each
/// pass and layout, and once fused.
fn convolutions(device: &Device, families: &[&str], layers: &[Conv]) {
    let (wanted, mut seen, is_gpu) = (rows(families), BTreeSet::new(), device.ordinal().is_some());
    let modes = [Pass::Forward, Pass::Data, Pass::Filter]
        .map(|pass| [(pass, Layout::ChannelsLast), (pass, Layout::ChannelsFirst)]);
    let types = |tier| TYPES.into_iter().chain(EIGHT_BITS).map(move |kind| (tier, kind));
    for (tier, (dtype, precision)) in TIERS.into_iter().flat_map(types) {
        // With one multiprocessor, each block has several tiles.
        let device = device.clone().with_max_tier(tier).with_max_multiprocessors(NonZeroU32::MIN);
        for (conv, mode @ (pass, layout)) in
            layers.iter().flat_map(|conv| modes.as_flattened().iter().map(move |&mode| (conv, mode)))
        {
            if dtype.size() == 1 && pass != Pass::Forward {
                continue;
            }
            let conv = conv.clone().zero_point(Operand::Input, (dtype == DType::I8).into());
            let result =
                if dtype.size() == 2 && mode == (Pass::Filter, Layout::ChannelsFirst) { DType::F32 } else { dtype };
            let ranking = conv.layout(layout).precision(precision).rank(pass, dtype, result, &device).unwrap();
            for candidate in ranking.candidates() {
                let keys = candidate.kernels().into_iter().filter(|entry| wanted.contains(entry.name));
                if keys.filter(|entry| seen.insert((entry.name, is_gpu.then(|| format!("{mode:?}"))))).count() > 0 {
                    run(&candidate.plan().unwrap(), result, is_gpu && mode == modes[0][0]);
                }
            }
        }
    }
    require_launched(families);
}

fn run(plan: &crate::ConvPlan<crate::Untyped>, result: DType, also_fused: bool) {
    let stream = plan.device().stream().unwrap();
    let bytes = |dtype: DType, len: usize| {
        let (source, mut bytes) = (&stream, stream.zeros::<u8>(len * dtype.size()).unwrap());
        with_element!(dtype, T => source.copy(noise::<T>(source, len).view(..).unwrap().as_bytes(), &mut bytes))
            .unwrap();
        bytes
    };
    let (input, filter) = (bytes(plan.dtype(), plan.input_len()), bytes(plan.dtype(), plan.filter_len()));
    let (output, workspace) = (bytes(result, plan.output_len()), stream.zeros::<u8>(plan.workspace_bytes()).unwrap());
    let plain = ConvOperands {
        workspace: workspace.address(),
        ..ConvOperands::new(input.address(), filter.address(), output.address())
    };
    let fused = ConvOperands { beta: 0.5, residual: plain.output, activation: Activation::Silu, ..plain };
    for operands in [plain, fused].iter().take(1 + usize::from(also_fused)) {
        // SAFETY: the buffers are distinct and as long as the plan needs, and only this stream uses them.
        unsafe { plan.run_raw(stream.as_raw(), operands) }.unwrap();
    }
    stream.synchronize().unwrap();
}

/// It has several tiles and k-tiles, and a tail along every axis, unless emulating that would be slow.
fn dense(device: &Device) -> Conv {
    let (side, channels) = if device.ordinal().is_some() { (13, 72) } else { (5, 8) };
    Conv::new([3, channels, side, side], [40, channels, 3, 3]).padding(1)
}

fn hopper(device: &Device) {
    fn with_statistics<T: Element>(conv: Conv, device: &Device) {
        let (stream, mut seen) = (&device.stream().unwrap(), BTreeSet::new());
        let norm = Norm::batch(conv.shape_of(Operand::Output).unwrap()).layout(Layout::ChannelsLast);
        let both = ConvNorm::new(conv.layout(Layout::ChannelsLast).precision(Precision::Tf32), norm);
        for candidate in both.rank(T::DTYPE, T::DTYPE, device).unwrap().candidates() {
            let kernel = candidate.to_string().split(':').next().unwrap().to_owned();
            if kernel.contains("_stats_") && seen.insert(kernel) {
                let plan = candidate.plan().unwrap().typed::<T>().unwrap();
                let [x, w, mut convolved, mut y] = plan.lens().map(|len| noise::<T>(stream, len));
                plan.run(stream, &x, &w, (&mut convolved, Default::default()), (&mut y, Default::default())).unwrap();
            }
        }
        stream.synchronize().unwrap();
    }

    for dtype in [DType::Bf16, DType::F16, DType::F32] {
        with_element!(dtype, T => with_statistics::<T>(dense(device), &device.clone().with_max_multiprocessors(NonZeroU32::MIN)));
    }
    // One kernel of FP8 takes only short sums.
    convolutions(
        device,
        &["conv_hopper", "quantized_hopper"],
        &[dense(device), Conv::new([3, 16, 9, 9], [40, 16, 1, 1])],
    );
}

fn ampere(device: &Device) {
    convolutions(device, &["conv_ampere", "quantized_mma"], &[dense(device)]);
}

fn turing(device: &Device) {
    convolutions(device, &["conv_turing"], &[dense(device)]);
}

fn fma(device: &Device) {
    convolutions(device, &["conv_fma"], &[dense(device)]);
}

fn halo(device: &Device) {
    convolutions(device, &["conv_halo"], &[Conv::new([2, 24, 13, 19], [24, 8, 3, 3]).groups(3).padding(1)]);
}

fn depthwise(device: &Device) {
    let layers =
        [Conv::new([2, 12, 17, 19], [12, 1, 5, 5]).groups(12).padding(2), Conv::new([1, 1, 33_010], [1, 1, 33_000])];
    convolutions(device, &["conv_depthwise", "quantized_depthwise"], &layers);
}

fn thin(device: &Device) {
    convolutions(device, &["quantized_thin"], &[Conv::new([2, 3, 13, 19], [40, 3, 3, 3]).padding(1)]);
}

fn gemv(device: &Device) {
    convolutions(device, &["conv_gemv"], &[Conv::new([3, 70, 1, 1], [13, 70, 1, 1])]);
}

fn winograd(device: &Device) {
    convolutions(device, &["winograd"], &[dense(device)]);
}

fn explicit(device: &Device) {
    convolutions(device, &["col2im", "im2col"], &[Conv::new([2, 3, 13, 19], [10, 3, 5, 3]).stride(2).padding(1)]);
}

fn general_and_helpers(device: &Device) {
    for tier in TIERS {
        let (stream, conv) = (device.stream().unwrap(), Conv::new([9, 1, 37, 37], [5, 1, 1, 1]));
        let plan = conv.bias_gradient::<f32>(&device.clone().with_max_tier(tier)).unwrap();
        plan.run(&stream, &noise(&stream, plan.gradient_len()), &mut stream.zeros(5).unwrap()).unwrap();
        let plan = conv.activation_gradient::<f32>(plan.device()).unwrap();
        let [saved, gradient, mut result] = [(); 3].map(|()| noise(&stream, plan.gradient_len()));
        plan.run(&stream, crate::Derivative::at_input(Activation::Silu, &saved), &gradient, &mut result, None).unwrap();
    }
    let layers = [
        Conv::new([2, 16, 23, 21], [16, 8, 3, 3]).groups(2).stride(2),
        Conv::new([1, 256, 3, 3], [8, 256, 3, 3]).padding(1),
        Conv::new([2, 8, 5, 7], [8, 8, 3, 3]).padding(1).padding_mode(PaddingMode::Reflect),
    ];
    let helpers = ["block_diagonal", "channel_sum", "interleave", "repack", "split_k_reduce", "unpad"];
    convolutions(device, &[&["conv_direct", "quantized_direct"], &helpers[..]].concat(), &layers);
}

fn causal(device: &Device) {
    fn run<T: Element>(conv: CausalConv, device: &Device) {
        let stream = &device.stream().unwrap();
        let [x, w, mut y, mut dx, mut dw, mut state] =
            [8 * 77, 32, 8 * 77, 8 * 77, 32, 48].map(|len| noise(stream, len));
        let offsets = stream.upload(&[0, 30, 77]).unwrap();
        let extras = || CausalExtras::<T>::new().offsets(&offsets);
        for pass in [CausalPass::Forward, CausalPass::Backward] {
            for candidate in conv.rank(pass, T::DTYPE, T::DTYPE, device).unwrap().candidates() {
                let plan = candidate.plan().unwrap().typed().unwrap();
                match pass {
                    CausalPass::Forward => plan.run(stream, &x, &w, &mut y, extras().state(&mut state)),
                    _ => plan.run_backward(stream, &x, &w, &y, (&mut dx, &mut dw), extras().initial_state(&state)),
                }
                .unwrap();
            }
        }
        let step = CausalConv::new([77, 8, 1], 4).states(2).forward::<T>(device).unwrap();
        let slots = stream.upload(&(0..77).collect::<Vec<_>>()).unwrap();
        step.run(stream, &x, &w, &mut y, CausalExtras::new().state(&mut state).slots(&slots)).unwrap();
        stream.synchronize().unwrap();
    }

    let conv = CausalConv::new([1, 8, 77], 4).packed(2).states(2).activation(Activation::Silu);
    for (dtype, _) in TYPES {
        for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
            with_element!(dtype, T => run::<T>(conv.layout(layout), device));
        }
    }
    require_launched(&["conv_causal"]);
}

fn norm(device: &Device) {
    use crate::{NormExtras, NormPass};

    fn run<T: Element>(norm: &Norm, device: &Device) {
        let stream = &device.stream().unwrap();
        let [x, mut y, mut dx, mut dr] = [(); 4].map(|()| noise::<T>(stream, 2 * 8 * 49));
        let ([mut mean, mut inverse], mut dw) = ([(); 2].map(|()| noise::<T::Sum>(stream, 4)), noise(stream, 8));
        for pass in [NormPass::Forward, NormPass::Backward] {
            for candidate in norm.rank(pass, T::DTYPE, T::DTYPE, device).unwrap().candidates() {
                let (plan, extras) = (candidate.plan().unwrap().typed::<T>().unwrap(), NormExtras::new());
                if pass == NormPass::Forward {
                    plan.run(stream, &x, &mut y, extras.residual(&x).save_statistics(&mut mean, &mut inverse)).unwrap();
                } else {
                    let extras = extras.output(&y).saved_statistics(&mean, &inverse).weight_gradient(&mut dw);
                    plan.run_backward(stream, &x, &x, &mut dx, extras.residual_gradient(&mut dr)).unwrap();
                }
            }
        }
        stream.synchronize().unwrap();
    }

    let norm = Norm::group([2, 8, 7, 7], 2).activation(Activation::Relu).residual();
    for (tier, layout) in TIERS.into_iter().zip([Layout::ChannelsFirst, Layout::ChannelsLast, Layout::ChannelsLast]) {
        for (dtype, _) in TYPES {
            with_element!(dtype, T => run::<T>(&norm.clone().layout(layout), &device.clone().with_max_tier(tier)));
        }
    }
    require_launched(&["norm"]);
}

fn sparse(device: &Device) {
    fn run<T: Element>(sddmm: &Sddmm, device: &Device, seen: &mut BTreeSet<String>) {
        let stream = device.stream().unwrap();
        for candidate in sddmm.rank(T::DTYPE, T::DTYPE, device).unwrap().candidates() {
            if seen.insert(format!("{candidate} {}", T::DTYPE)) {
                let plan = candidate.plan().unwrap().typed::<T>().unwrap();
                let (a, b) = (noise(&stream, plan.a_len()), noise(&stream, plan.b_len()));
                plan.run(&stream, &a, &b, &mut stream.zeros(plan.values_len()).unwrap()).unwrap();
            }
        }
        let ranking = sddmm.gradient_of_a().rank(T::DTYPE, T::DTYPE, device).unwrap();
        let is_new =
            |it: &&crate::SpmmCandidate| it.algorithm() != crate::Algorithm::Gather && seen.insert(it.to_string());
        for candidate in ranking.candidates().iter().filter(is_new).chain(ranking.best()) {
            let plan = candidate.plan().unwrap().typed::<T>().unwrap();
            let (values, dense) = (noise(&stream, plan.values_len()), noise(&stream, plan.dense_len()));
            plan.run(&stream, &values, &dense, &mut stream.zeros(plan.output_len()).unwrap()).unwrap();
        }
        stream.synchronize().unwrap();
    }

    // A row that is long enough to be cut, and dense tiles beside it.
    let shape = [if device.ordinal().is_some() { 300 } else { 20 }, 530];
    let entries = (0..shape[0]).flat_map(|row| (0..shape[1]).map(move |column| (row, column)));
    let (rows, columns): (Vec<_>, Vec<_>) =
        entries.filter(|&(row, column)| row == 0 || (column < 128 && (row + column) % 3 > 0)).unzip();
    let (pattern, mut seen) =
        (Pattern::coo(&device.stream().unwrap(), shape, &rows, &columns).unwrap(), BTreeSet::new());
    for (tier, (dtype, precision)) in TIERS.into_iter().flat_map(|tier| TYPES.map(|kind| (tier, kind))) {
        let device = device.clone().with_max_tier(tier).with_max_multiprocessors(NonZeroU32::new(2).unwrap());
        for sddmm in
            [Sddmm::new(&pattern, 72), Sddmm::new(&pattern, 5).a(Storage::column_major()).workspace_limit(4096)]
        {
            with_element!(dtype, T => run::<T>(&sddmm.precision(precision), &device, &mut seen));
        }
    }
    // Attention's tiles have steps of the analysis to themselves.
    let attention = Attention::new(&pattern, 8).algorithm(crate::Algorithm::Tiles);
    attention.backward::<crate::f16>(device).unwrap();
    // And it alone adds the partials of two outputs at once.
    plain_attention_on_a_star(device);
    require_launched(&["analysis", "sddmm_gather", "sddmm_hopper", "sddmm_tiles", "spmm"]);
}

/// Both passes of attention in one head, with no optional operand.
fn run_plain<T: Element>(attention: &Attention, [rows, depth]: [usize; 2], device: &Device) {
    let stream = &device.stream().unwrap();
    let ([x, mut y, mut dq, mut dk, mut dv], mut sums) =
        ([rows * depth; 5].map(|len| noise::<T>(stream, len)), noise(stream, rows));
    let (forward, backward) = (attention.forward::<T>(device).unwrap(), attention.backward::<T>(device).unwrap());
    forward.run(stream, [&x; 3], &mut y, AttentionExtras::new().log_sum_exp(&mut sums)).unwrap();
    backward
        .run_backward(stream, [&x; 3], (&y, &sums), &x, [&mut dq, &mut dk, &mut dv], AttentionExtras::new())
        .unwrap();
    stream.synchronize().unwrap();
}

/// Runs both passes in each type on a star, whose hub's row and column are long enough to be cut. Returns the star.
fn plain_attention_on_a_star(device: &Device) -> Pattern {
    let (rows, columns): (Vec<_>, Vec<_>) = (0..70).flat_map(|node| [(0, node), (node, 0)]).unzip();
    let pattern = Pattern::coo(&device.stream().unwrap(), [70; 2], &rows, &columns).unwrap();
    // With one multiprocessor, the greater depth makes many waves of threads.
    let device = &device.clone().with_max_multiprocessors(NonZeroU32::MIN);
    for (dtype, depth) in [DType::Bf16, DType::F16, DType::F32].into_iter().flat_map(|it| [(it, 8), (it, 136)]) {
        with_element!(dtype, T => run_plain::<T>(&Attention::new(&pattern, depth), [70, depth], device));
    }
    pattern
}

fn attention(device: &Device) {
    use crate::{Mask, Softmax};

    fn run<T: Element>(pattern: &Pattern, device: &Device) {
        let (stream, entries) = (&device.stream().unwrap(), 2 * pattern.len());
        let ([bias, mut of_bias], seed) =
            ([entries; 2].map(|len| noise::<T>(stream, len)), stream.upload(&[1]).unwrap());
        Softmax::new(pattern).batches(2).plan::<T>(device).unwrap().run(stream, &bias, &mut of_bias).unwrap();
        for depth in [5, 24, 136].into_iter().filter(|_| T::DTYPE != DType::F64) {
            let attention = Attention::new(pattern, depth).heads(2).dropout(0.5);
            let [x, mut y, mut dq, mut dk, mut dv] = [2 * 70 * depth; 5].map(|len| noise::<T>(stream, len));
            let [mut weights, mut log_sum_exp] = [entries, 2 * 70].map(|len| noise::<f32>(stream, len));
            let extras = || AttentionExtras::new().bias(&bias).seed(&seed);
            let (forward, backward) =
                (attention.forward::<T>(device).unwrap(), attention.backward::<T>(device).unwrap());
            forward.run(stream, [&x; 3], &mut y, extras().weights(&mut weights).log_sum_exp(&mut log_sum_exp)).unwrap();
            let (gradients, extras) = ([&mut dq, &mut dk, &mut dv], extras().bias_gradient(&mut of_bias));
            backward.run_backward(stream, [&x; 3], (&y, &log_sum_exp), &x, gradients, extras).unwrap();
        }
        stream.synchronize().unwrap();
    }

    let pattern = plain_attention_on_a_star(device);
    let mask = Pattern::mask(device, [9, 20], Mask::new().window(1, 0).global(1, 1)).unwrap();
    for dtype in [DType::Bf16, DType::F16, DType::F32, DType::F64] {
        with_element!(dtype, T => run::<T>(&pattern, device));
        with_element!(dtype, T => run::<T>(&mask, device));
    }
    // The last rows and columns have only part of a tile, and too few entries for it.
    let (rows, columns): (Vec<_>, Vec<_>) = (0..66 * 66).map(|entry| (entry / 66, entry % 66)).unzip();
    let pattern = Pattern::coo(&device.stream().unwrap(), [66; 2], &rows, &columns).unwrap();
    for (dtype, depth) in [(DType::Bf16, 40), (DType::Bf16, 128), (DType::F16, 64), (DType::F16, 72)] {
        let attention = Attention::new(&pattern, depth).algorithm(crate::Algorithm::Tiles);
        for tier in [Tier::Sm90a, Tier::Sm80] {
            with_element!(dtype, T => run_plain::<T>(&attention, [66, depth], &device.clone().with_max_tier(tier)));
        }
    }
    require_launched(&["attention", "softmax"]);
}
