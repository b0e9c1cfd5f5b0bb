//! Fused attention and its gradients.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::time::Duration;

use fastrand::Rng;
use warpweft::AttentionOperand::{self, *};
use warpweft::AttentionPass::{Backward, Forward};
use warpweft::reference::{Expected, SparseAttention, norm_tolerance};
use warpweft::{Algorithm, Attention, AttentionExtras, DType, Device, Element, Mask, Pattern, bf16, f16};

use super::case::{Placement, Positions};
use crate::tensor::{Fill, Placed};
use crate::testing::on_both_back_ends;
use crate::{judge, kernel_names, message, seeds};

on_both_back_ends!(
    both_passes_match_the_reference,
    every_candidate_of_every_kernel_is_right,
    a_hub_is_right_within_any_limit,
    tiles_and_the_entries_beside_them_match_the_reference,
    tiles_keep_longer_rows_whole_in_bf16,
    heads_take_turns_where_their_pieces_pass_the_limit,
    masks_get_tiles_and_graphs_do_not,
    empty_problems_give_zeros,
    nan_outside_the_pattern_stays_out,
    dropout_keeps_its_share_and_follows_the_seed,
    the_references_gradients_are_its_outputs_slopes,
    both_passes_can_be_tuned,
    illegal_calls_name_their_cause,
);

const OPERANDS: [AttentionOperand; 8] =
    [Query, Key, Value, Output, QueryGradient, KeyGradient, ValueGradient, OutputGradient];

/// All that attention has besides its pattern and its types.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setup {
    pub heads: [usize; 2],
    pub depths: [usize; 2],
    pub negative_slope: Option<f64>,
    pub dropout: f64,
    pub has_bias: bool,
    /// Whether some operands are neither aligned nor contiguous along the depth.
    pub is_ragged: bool,
    pub limit: usize,
    /// The most candidates of each pass to check.
    pub candidates: usize,
    pub algorithm: Algorithm,
}

pub(super) const PLAIN: Setup = Setup {
    heads: [2, 2],
    depths: [16, 16],
    negative_slope: None,
    dropout: 0.0,
    has_bias: false,
    is_ragged: false,
    limit: 1 << 20,
    candidates: 1,
    algorithm: Algorithm::Gather,
};

/// A directed graph with a hub's row, another's column, and empty rows and columns.
fn graph(shape: [usize; 2], random: &mut Rng) -> Positions {
    Positions::of(shape, |row, column| {
        row % 5 != 4 && column % 9 != 8 && (row == 0 || column == 1 || random.f64() < 0.04)
    })
}

fn check<T: Element, V: Element>(
    device: &Device,
    positions: &Positions,
    setup: Setup,
    random: &mut Rng,
) -> Vec<String> {
    check_on::<T, V>(&positions.upload(device), std::slice::from_ref(positions), setup, random)
}

/// Checks every result of both passes on a `pattern`, twice for the same bits, against the reference on lists of the
/// entries of its `parts`. Returns the plans' descriptions.
pub(super) fn check_on<T: Element, V: Element>(
    pattern: &Pattern,
    parts: &[Positions],
    setup: Setup,
    random: &mut Rng,
) -> Vec<String> {
    let device = pattern.device();
    let listed = Pattern::stack(&parts.iter().map(|part| part.upload(device)).collect::<Vec<_>>()).unwrap();
    let positions =
        Positions { shape: pattern.shape(), entries: parts.iter().flat_map(|part| part.entries.clone()).collect() };
    let part_heads = setup.heads[0] / parts.len();
    let Setup { heads: [heads, key_heads], depths: [depth, value_depth], negative_slope, dropout, .. } = setup;
    let (stream, [rows, columns], entries) = (&device.stream().unwrap(), positions.shape, positions.entries.len());
    let depth = if negative_slope.is_some() { 1 } else { depth };
    let shapes = [
        [heads, rows, depth],
        [key_heads, columns, depth],
        [key_heads, columns, value_depth],
        [heads, rows, value_depth],
    ];
    let places: [Placement; 8] = std::array::from_fn(|i| match (shapes[i % 4], setup.is_ragged, random.bool()) {
        (shape, true, _) => Placement::random(shape, random),
        (shape, false, true) => Placement::packed(shape),
        (shape @ [heads, _, depth], ..) => Placement { strides: [depth, heads * depth, 1], ..Placement::packed(shape) },
    });
    let [bias_strides, weight_strides] = [(); 2].map(|()| random.choice([[entries, 1], [1, part_heads]]).unwrap());
    // A run with a result for each entry takes no tiles, which round the weights as well as the sums.
    let by_entry = setup.algorithm == Algorithm::Gather || setup.has_bias;
    let tolerance = norm_tolerance(T::DTYPE) * if by_entry { 1.0 } else { 2.0 };
    // The default scale leaves weights so even that a wrong score might pass.
    let scale = random.bool().then(|| -6.0 / (depth as f64).sqrt());
    let [attention, listed] = [pattern, &listed].map(|pattern| {
        let attention = Attention::new(pattern, depth).value_depth(value_depth).heads(heads).key_heads(key_heads);
        let attention = attention.dropout(dropout).workspace_limit(setup.limit).algorithm(setup.algorithm);
        let attention = negative_slope.into_iter().fold(attention, Attention::additive);
        let attention = (0..8).fold(attention, |it, i| it.storage(OPERANDS[i], places[i].storage()));
        scale.into_iter().fold(attention.bias_strides(bias_strides).weight_strides(weight_strides), Attention::scale)
    });

    let [q, k, v, of_output] = [0, 1, 2, 7].map(|i| places[i].values::<T>(Fill::Noise, random));
    let mut bias = Fill::Noise.values::<V>(part_heads * entries, random);
    let is_masked = |[row, column]: [usize; 2]| row == 2 || (row + column) % 13 == 0 || (row == 0 && column < 20);
    (0..bias.len())
        .filter(|i| is_masked(positions.entries[i % entries]))
        .for_each(|i| bias[i] = V::from_f64(f64::NEG_INFINITY));
    let seed = random.u64(..);
    let reference = SparseAttention::new(&listed, [&q, &k, &v]).unwrap().bias(setup.has_bias.then_some(&bias[..]));
    let reference = reference.seed(seed).output_gradient(&of_output);

    let inputs = [(0, &q), (1, &k), (2, &v)].map(|(i, values)| places[i].place(stream, values));
    let (inputs, of_output) = (inputs.each_ref().map(Placed::view), places[7].place(stream, &of_output));
    let (bias, seed) =
        (Placed::new(stream, &bias, &[part_heads, entries], &bias_strides, 2), stream.upload(&[seed]).unwrap());
    let extras = || {
        let extras = AttentionExtras::new().seed(&seed);
        if setup.has_bias { extras.bias(bias.view()) } else { extras }
    };
    let result = |i: usize| unwritten::<T>(stream, &places[i].shape, &places[i].strides, places[i].alignment);
    let judged = |results: &[f64], expected: &dyn Fn(usize) -> Expected, tolerance: f64, context: String| {
        let expected: Vec<_> = (0..results.len()).map(expected).collect();
        judge::<T>(results, &expected, false, tolerance, &format!("{context} on {setup:?} and {places:?}"));
    };
    let plans = |pass| {
        let ranking = attention.rank(pass, T::DTYPE, V::DTYPE, device).unwrap();
        let plans =
            ranking.candidates().iter().take(setup.candidates).map(|it| it.plan().unwrap().typed_mixed::<T, V>());
        plans.map(Result::unwrap).collect::<Vec<_>>()
    };

    let (mut output, mut log_sum_exp) = (result(3), unwritten::<f32>(stream, &[rows * heads], &[1], 4));
    let (forward, backward) = (plans(Forward), plans(Backward));
    for plan in &forward {
        assert!(plan.workspace_bytes() <= setup.limit, "{plan}");
        let (mut alone, mut weights) =
            (result(3), unwritten::<f32>(stream, &[part_heads, entries], &weight_strides, 4));
        let all = extras().log_sum_exp(log_sum_exp.view_mut());
        let all = if by_entry { all.weights(weights.view_mut()) } else { all };
        plan.run(stream, inputs, output.view_mut(), all).unwrap();
        plan.run(stream, inputs, alone.view_mut(), extras()).unwrap();
        judged(&output.values(stream), &|i| reference.output(i), tolerance, format!("output of {plan}"));
        if by_entry {
            judged(&weights.values(stream), &|i| reference.weight(i), 1e-5, format!("weights of {plan}"));
        }
        assert_eq!(alone.values(stream), output.values(stream), "{plan}");
        for (i, result) in log_sum_exp.values(stream).into_iter().enumerate() {
            let expected = reference.log_sum_exp(i);
            assert!(result == expected.value() || (expected.value().is_finite() && expected.admits(result)), "{plan}");
        }
    }
    for plan in &backward {
        assert!(plan.workspace_bytes() <= setup.limit + 8 * rows * heads, "{plan}");
        let [results, again, alone] = [by_entry, by_entry, false].map(|by_entry| {
            let (mut gradients, mut of_bias) =
                ([4, 5, 6].map(result), unwritten(stream, &[part_heads, entries], &weight_strides, 2));
            let (to, extras) = (
                gradients.each_mut().map(Placed::view_mut),
                if by_entry { extras().bias_gradient(of_bias.view_mut()) } else { extras() },
            );
            plan.run_backward(stream, inputs, (output.view(), log_sum_exp.view()), of_output.view(), to, extras)
                .unwrap();
            (
                gradients.map(|gradient| gradient.values(stream)),
                if by_entry { of_bias.values(stream) } else { Vec::new() },
            )
        });
        // A score's gradient is a difference from the rounded output, which in a short row mostly cancels.
        let (of_values, tolerance) = (tolerance, 16.0 * norm_tolerance(T::DTYPE));
        // An additive score's terms for dQ cancel, wholly if they have one slope.
        let of_queries = if negative_slope.is_some() { f64::MAX } else { tolerance };
        judged(&results.0[0], &|i| reference.query_gradient(i), of_queries, format!("dQ of {plan}"));
        judged(&results.0[1], &|i| reference.key_gradient(i), tolerance, format!("dK of {plan}"));
        judged(&results.0[2], &|i| reference.value_gradient(i), of_values, format!("dV of {plan}"));
        judged(&results.1, &|i| reference.bias_gradient(i), tolerance, format!("the bias's gradient of {plan}"));
        assert_eq!(results, again, "{plan}");
        assert_eq!(results.0, alone.0, "{plan}");
    }
    forward.iter().chain(&backward).map(ToString::to_string).collect()
}

fn unwritten<E: Element>(stream: &warpweft::Stream, shape: &[usize], strides: &[usize], alignment: usize) -> Placed<E> {
    Placed::new(stream, &vec![E::from_f64(f64::NAN); shape.iter().product()], shape, strides, alignment)
}

fn both_passes_match_the_reference(device: &Device) {
    for seed in seeds(device, 48) {
        let mut random = Rng::with_seed(seed);
        let positions = graph([random.usize(1..60), random.usize(2..60)], &mut random);
        let positions = if random.bool() { positions.scrambled(&mut random) } else { positions };
        let depth = [8, 16, 24, 64, 5, 1, 40, 128, 256, 32, 201, 136][seed as usize / 4 % 12];
        let (key_heads, group) =
            if depth > 64 { (1, random.usize(1..=2)) } else { (random.usize(1..=3), random.usize(1..=2)) };
        let setup = Setup {
            heads: [key_heads * group, key_heads],
            depths: [depth, if random.u8(..4) == 0 { 8 * random.usize(1..6) } else { depth }],
            negative_slope: random.choice([None, None, None, Some(0.2), Some(0.0)]).unwrap(),
            dropout: random.choice([0.0, 0.3]).unwrap(),
            has_bias: random.bool(),
            is_ragged: random.u8(..4) == 0,
            ..PLAIN
        };
        let check = [check::<bf16, bf16>, check::<f16, f16>, check::<f32, f32>, check::<bf16, f32>][seed as usize % 4];
        check(device, &positions, setup, &mut random);
    }
}

fn every_candidate_of_every_kernel_is_right(device: &Device) {
    let (mut random, mut used) = (Rng::with_seed(1), BTreeSet::new());
    let positions = graph([50, 45], &mut random).scrambled(&mut random);
    let small = device.clone().with_max_multiprocessors(NonZeroU32::MIN);
    for check in [check::<bf16, bf16>, check::<f16, f16>, check::<f32, f32>] {
        let plain = Setup { heads: [2, 1], depths: [16, 24], candidates: 99, ..PLAIN };
        let biased = Setup { depths: PLAIN.depths, has_bias: true, dropout: 0.2, ..plain };
        let (additive, in_waves) =
            (Setup { negative_slope: Some(0.2), ..biased }, Setup { heads: [6, 6], depths: [64, 40], ..PLAIN });
        for (device, setup) in [(device, plain), (device, biased), (device, additive), (&small, in_waves)] {
            for plan in check(device, &positions, setup, &mut random) {
                used.extend(plan.split(':').next().unwrap().split(", ").map(str::to_owned));
            }
        }
    }
    let is_other = |name: &String| ["merge", "weights", "tiles", "implicit"].iter().any(|word| name.contains(word));
    assert_eq!(used, kernel_names(&["attention"]).into_iter().filter(|name| !is_other(name)).collect());
}

fn a_hub_is_right_within_any_limit(device: &Device) {
    let positions =
        Positions { shape: [3, 2], entries: (0..1500).map(|i| [usize::from(i % 50 == 0), i % 3 / 2]).collect() };
    for (limit, cut) in [(0, "whole rows"), (2000, "segments of 160"), (1 << 20, "rows in segments of 20")] {
        let setup = Setup { limit, has_bias: false, dropout: 0.1, ..PLAIN };
        let plans = check::<f32, f32>(device, &positions, setup, &mut Rng::with_seed(1));
        assert!(plans[0].ends_with(cut), "{plans:?}");
    }
}

fn tiles_and_the_entries_beside_them_match_the_reference(device: &Device) {
    for seed in seeds(device, 8) {
        let (mut random, turn) = (Rng::with_seed(seed), seed as usize % 8);
        let positions = match turn {
            // Full tiles, and tails along both sides.
            0 | 3 => {
                Positions::of([random.usize(70..100), random.usize(70..100)], |row, column| row < 64 || row >= column)
            }
            // Rows of more tiles than a segment has, and then such columns.
            1 => Positions::of([9, 700], |row, column| row != 4 && (row + column) % 4 > 0),
            2 => Positions::of([700, 9], |row, column| column != 4 && (row + column) % 4 > 0),
            // A band beside scattered entries, and rows without any tile.
            _ => Positions::of([random.usize(130..200), random.usize(70..200)], |row, column| {
                row % 7 != 3 && ((row < 100 && row.abs_diff(column) < 9) || row == 129 || random.f64() < 0.004)
            }),
        };
        let positions = if turn > 4 { positions.scrambled(&mut random) } else { positions };
        let setup = Setup {
            heads: [[1, 1], [1, 1], [2, 1], [1, 1], [2, 2], [2, 1], [1, 1], [1, 1]][turn],
            depths: [[64, 64], [8, 16], [16, 8], [128, 128], [24, 72], [32, 32], [104, 8], [16, 16]][turn],
            has_bias: turn == 7,
            algorithm: Algorithm::Tiles,
            ..PLAIN
        };
        let check = [check::<bf16, bf16>, check::<f16, f16>][(turn + seed as usize / 8) % 2];
        for tier in [warpweft::Tier::Sm90a, warpweft::Tier::Sm80] {
            check(&device.clone().with_max_tier(tier), &positions, setup, &mut random);
        }
    }
}

fn tiles_keep_longer_rows_whole_in_bf16(device: &Device) {
    let positions = Positions::of([5, 260 * 64], |_, _| true);
    let setup =
        Setup { heads: [1, 1], depths: [8, 8], has_bias: false, limit: 64, algorithm: Algorithm::Tiles, ..PLAIN };
    let plans = check::<bf16, bf16>(device, &positions, setup, &mut Rng::with_seed(1));
    assert!(plans[0].ends_with("whole rows"), "{plans:?}");
    let attention = Attention::new(&positions.upload(device), 8).workspace_limit(setup.limit);
    assert_eq!(attention.forward::<f16>(device).unwrap().algorithm(), Algorithm::Gather);
}

fn heads_take_turns_where_their_pieces_pass_the_limit(device: &Device) {
    let positions = Positions::of([5, 260 * 64], |_, _| true);
    // Two query heads' rows, each in two pieces, take 800 bytes.
    let setup = Setup { heads: [4, 2], depths: [8, 8], limit: 1000, algorithm: Algorithm::Tiles, ..PLAIN };
    check::<f16, f16>(device, &positions, setup, &mut Rng::with_seed(1));

    let causal = Pattern::mask(device, [1 << 15; 2], Mask::new().causal()).unwrap();
    let ranking = Attention::new(&causal, 128).heads(32).rank(Backward, DType::F16, DType::F16, device).unwrap();
    assert_eq!(ranking.best().unwrap().algorithm(), Algorithm::Tiles);
}

fn masks_get_tiles_and_graphs_do_not(device: &Device) {
    let window = Positions::of([512; 2], |row, column| row.abs_diff(column) < 128).upload(device);
    let scattered = Positions::of([512; 2], |row, column| (row * 31 + column) % 29 == 0).upload(device);
    let algorithm = |attention: Attention, device| attention.heads(64).forward::<bf16>(device).unwrap().algorithm();
    assert_eq!(algorithm(Attention::new(&window, 64), device), Algorithm::Tiles);
    let turing = &device.clone().with_max_tier(warpweft::Tier::Sm75);
    for (pattern, depth, dropout, device) in [
        (&scattered, 64, 0.0, device),
        (&window, 256, 0.0, device),
        (&window, 64, 0.1, device),
        (&window, 64, 0.0, turing),
    ] {
        assert_eq!(algorithm(Attention::new(pattern, depth).dropout(dropout), device), Algorithm::Gather);
    }
}

fn empty_problems_give_zeros(device: &Device) {
    for (shape, heads) in [([0, 0], 2), ([3, 0], 2), ([0, 3], 2), ([3, 4], 2), ([3, 4], 0)] {
        let (positions, setup) = (Positions::of(shape, |_, _| heads == 0), Setup { heads: [heads; 2], ..PLAIN });
        check::<f16, f16>(device, &positions, Setup { has_bias: true, ..setup }, &mut Rng::with_seed(1));
    }
    let (positions, setup) = (Positions::of([3, 4], |_, _| true), Setup { dropout: 1.0, ..PLAIN });
    check::<f32, f32>(device, &positions, setup, &mut Rng::with_seed(1));
}

/// Row 0 and column 0 have no entries, and share a warp with those that have.
fn nan_outside_the_pattern_stays_out(device: &Device) {
    let (stream, pattern) =
        (device.stream().unwrap(), Positions::of([4, 4], |row, column| row * column > 0).upload(device));
    let x = stream.upload(&(0..32).map(|i| if i < 8 { f32::NAN } else { 1.0 }).collect::<Vec<_>>()).unwrap();
    let [mut y, mut dq, mut dk, mut dv, mut log_sum_exp] = [(); 5].map(|()| stream.upload(&[f32::NAN; 32]).unwrap());
    let (attention, extras) = (Attention::new(&pattern, 8), AttentionExtras::new().log_sum_exp(&mut log_sum_exp));
    attention.forward::<f32>(device).unwrap().run(&stream, [&x; 3], &mut y, extras).unwrap();
    let (backward, gradients) = (attention.backward::<f32>(device).unwrap(), [&mut dq, &mut dk, &mut dv]);
    backward.run_backward(&stream, [&x; 3], (&y, &log_sum_exp), &x, gradients, AttentionExtras::new()).unwrap();
    for result in [y, dq, dk, dv].map(|result| stream.download(&result).unwrap()) {
        assert!(result[..8] == [0.0; 8] && result.iter().all(|value| value.is_finite()), "{result:?}");
    }
}

fn dropout_keeps_its_share_and_follows_the_seed(device: &Device) {
    let (stream, pattern) = (device.stream().unwrap(), Positions::of([64, 64], |_, _| true).upload(device));
    let plan = Attention::new(&pattern, 4).heads(2).dropout(0.25).forward::<f32>(device).unwrap();
    let [x, mut y, mut log_sum_exp, mut weights] = [(); 4].map(|()| stream.zeros(2 * 4096).unwrap());
    let [first, again, second] = [1, 1, 2].map(|seed| {
        let seed = stream.upload(&[seed]).unwrap();
        let extras = AttentionExtras::new().seed(&seed).log_sum_exp(&mut log_sum_exp).weights(&mut weights);
        plan.run(&stream, [&x; 3], &mut y, extras).unwrap();
        stream.download(&weights).unwrap().into_iter().map(|weight| weight == 0.0).collect::<Vec<_>>()
    });
    assert_eq!(first, again);
    // With itself a mask agrees on a quarter of the entries, and with an independent one on a sixteenth.
    let both = |a: &[bool], b: &[bool]| a.iter().zip(b).filter(|&(&a, &b)| a && b).count() as f64 / b.len() as f64;
    assert!((both(&first, &first) - 0.25).abs() < 0.02);
    for other in [&second[..], &first[4096..], &first[1..], &first[64..]] {
        assert!((both(&first, other) - 0.0625).abs() < 0.015);
    }
}

/// Finite differences would catch a mistake in calculus that the kernels and the reference share.
fn the_references_gradients_are_its_outputs_slopes(device: &Device) {
    let mut random = Rng::with_seed(1);
    let positions = graph([5, 6], &mut random).scrambled(&mut random);
    let dot = Attention::new(&positions.upload(device), 3).heads(2).key_heads(1).dropout(0.3);
    for (attention, depth) in [(dot.clone(), 3), (dot.additive(0.2), 1)] {
        let lens = [10 * depth, 6 * depth, 18, 2 * positions.entries.len(), 30];
        let [operands @ .., of_output] = lens.map(|len| Fill::Noise.values::<f64>(len, &mut random));
        let with = |[q, k, v, bias]: &[Vec<f64>; 4], result: &dyn Fn(SparseAttention<'_, f64>) -> f64| {
            result(
                SparseAttention::new(&attention, [q, k, v]).unwrap().bias(Some(&bias[..])).output_gradient(&of_output),
            )
        };
        for (operand, index) in (0..4).flat_map(|operand| (0..lens[operand]).map(move |index| (operand, index))) {
            let [above, below] = [1e-6, -1e-6].map(|step| {
                let mut moved = operands.clone();
                moved[operand][index] += step;
                with(&moved, &|it| (0..30).map(|i| it.output(i).value() * of_output[i]).sum())
            });
            let gradient = with(&operands, &|it| match operand {
                0 => it.query_gradient(index).value(),
                1 => it.key_gradient(index).value(),
                2 => it.value_gradient(index).value(),
                _ => it.bias_gradient(index).value(),
            });
            assert!(((above - below) / 2e-6 - gradient).abs() < 1e-7, "element {index} of operand {operand}");
        }
    }
}

/// On a GPU, other tests' buffers would count in the same figure.
#[test]
#[cfg(feature = "emulator")]
fn plans_on_a_pattern_share_its_tables() {
    let device = &Device::emulated(warpweft::Arch::Sm90);
    // The hubs are long enough to decide the length of segments, which is then the same for both operations.
    let pattern = graph([1100, 1000], &mut Rng::with_seed(1)).scrambled(&mut Rng::with_seed(1)).upload(device);
    let used = || device.memory_usage().unwrap().used_bytes;
    let (before, attention) = (used(), Attention::new(&pattern, 16));
    let backward = attention.backward::<f32>(device).unwrap();
    let others = (attention.forward::<f32>(device), warpweft::Spmm::new(&pattern, 16).transposed().plan::<f32>(device));
    // No run reads where each row and each column starts.
    assert_eq!(used(), before + backward.table_bytes() + 4 * (1101 + 1001));
    drop((backward, others.0.unwrap(), others.1.unwrap()));
    assert_eq!(used(), before);
}

fn both_passes_can_be_tuned(device: &Device) {
    let attention = Attention::new(&graph([60, 60], &mut Rng::with_seed(1)).upload(device), 8).dropout(0.5);
    for pass in [Forward, Backward] {
        let mut ranking = attention.rank(pass, DType::Bf16, DType::Bf16, device).unwrap();
        ranking.tune_with(None, Duration::from_millis(20), |_, _| ()).unwrap();
        assert!(ranking.best().unwrap().measured_time().is_some());
    }
}

fn illegal_calls_name_their_cause(device: &Device) {
    let (stream, pattern) = (device.stream().unwrap(), Positions::of([2, 3], |_, _| true).upload(device));
    let new = || Attention::new(&pattern, 4).heads(2);
    for (attention, refusal) in [
        (Attention::new(&pattern, 257), "the depth is 257, but must be from 1 to 256"),
        (new().value_depth(0), "the values' depth is 0, but must be from 1 to 256"),
        (new().key_heads(3), "there are 3 key heads, but their number must divide the 2 heads"),
        (new().scale(1e39), "the scale is 1e39, but must be finite in f32"),
        (new().additive(f64::NAN), "the negative slope is NaN, but must be finite in f32"),
        (new().dropout(1.5), "the probability of dropout is 1.5, but must be from 0 to 1"),
        (new().heads(usize::MAX), "heads, but there may be at most 2147483647"),
        (new().storage(Key, warpweft::Storage::row_major().batch_stride(0)), "the key's gradient of [2, 3, 4]"),
        (new().algorithm(Algorithm::Tiles), "the tiles algorithm cannot take this problem"),
    ] {
        let found = message(attention.backward::<f32>(device));
        assert!(found.contains(refusal), "{found}");
    }
    assert_eq!(message(new().forward::<f64>(device)), "the operands are f64, but attention takes bf16, f16 or f32");
    let mixed = new().plan_untyped(Forward, DType::F32, DType::F16, device);
    assert_eq!(message(mixed), "the bias is f16, but with f32 operands it must be f32");

    let [x, mut y, mut other] = [(); 3].map(|()| stream.zeros::<f32>(24).unwrap());
    let plan = new().forward::<f32>(device).unwrap();
    let short = message(plan.run(&stream, [x.view(..16).unwrap(); 3], &mut y, AttentionExtras::new()));
    assert_eq!(short, "the key has 16 elements, but the plan needs 24");
    let weights = message(plan.run(&stream, [&x; 3], &mut y, AttentionExtras::new().weights(&mut other)));
    assert_eq!(weights, "a run that stores the weights must also store the log-sum-exp");
    let gradient = message(plan.run(&stream, [&x; 3], &mut y, AttentionExtras::new().bias_gradient(&mut other)));
    assert_eq!(gradient, "the forward pass takes no bias's gradient");
    let unseeded = message(new().dropout(0.5).forward::<f32>(device).unwrap().run(
        &stream,
        [&x; 3],
        &mut y,
        AttentionExtras::new(),
    ));
    assert_eq!(unseeded, "the plan has dropout, so it needs a seed");
    let pass =
        message(new().backward::<f32>(device).unwrap().run(&stream, [&x; 3], &mut other, AttentionExtras::new()));
    assert_eq!(pass, "the plan is of the backward pass, but the call is for the forward one");
}
