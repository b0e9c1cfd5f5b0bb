//! Softmax over a pattern's rows, and its backward pass.

use fastrand::Rng;
use warpweft::reference::{self, Expected, norm_tolerance};
use warpweft::{DType, Device, Element, Softmax, bf16, f16};

use super::case::Positions;
use crate::tensor::{Fill, Placed};
use crate::testing::on_both_back_ends;
use crate::{judge, message, seeds};

on_both_back_ends!(
    both_passes_match_the_reference,
    a_long_row_is_right_within_any_limit,
    extreme_scores_stay_in_their_row,
    illegal_calls_name_their_cause,
);

/// Checks both passes, twice for the same bits, on scores of which some are masked. Returns the plan's description.
fn check<T: Element>(device: &Device, positions: &Positions, batches: usize, limit: usize, random: &mut Rng) -> String {
    let (stream, entries) = (device.stream().unwrap(), positions.entries.len());
    let strides = random.choice([[entries, 1], [entries + 3, 1], [1, batches]]).unwrap();
    let softmax = Softmax::new(&positions.upload(device)).batches(batches).value_strides(strides);
    let plan = softmax.workspace_limit(limit).plan::<T>(device).unwrap();
    assert!(plan.workspace_bytes() <= limit, "{plan}");
    let mut score = |i: usize| match positions.entries[i % entries] {
        [row, column] if row == 1 || (row + column) % 11 == 10 => f64::NEG_INFINITY,
        [row, _] => 8.0 * random.f64() + [0.0, 100.0, -100.0][row % 3],
    };
    let scores: Vec<_> = (0..batches * entries).map(|i| T::from_f64(score(i))).collect();
    let gradient = Fill::Noise.values::<T>(batches * entries, random);

    let mut rows = vec![Vec::new(); batches * positions.shape[0]];
    (0..batches * entries)
        .for_each(|i| rows[i / entries * positions.shape[0] + positions.entries[i % entries][0]].push(i));
    let by_row = |of_row: &dyn Fn(&[usize]) -> Vec<Expected>| {
        let mut all: Vec<_> = rows.iter().flat_map(|row| row.iter().zip(of_row(row))).collect();
        all.sort_by_key(|&(index, _)| index);
        all.into_iter().map(|(_, expected)| expected).collect::<Vec<_>>()
    };
    let pick = |values: &[T], row: &[usize]| row.iter().map(|&i| values[i].to_f64()).collect::<Vec<_>>();
    let place = |values: &[T]| Placed::new(&stream, values, &[batches, entries], &strides, 2);
    let (context, tolerance) = (format!("{plan} with strides {strides:?}"), norm_tolerance(T::DTYPE));
    let results = |run: &dyn Fn(&mut Placed<T>), expected: Vec<Expected>| {
        let [results, again] = [(); 2].map(|()| {
            let mut placed = place(&vec![T::from_f64(f64::NAN); scores.len()]);
            run(&mut placed);
            placed.values(&stream)
        });
        // f16 holds the weights of a long row only as subnormal numbers.
        judge::<T>(&results, &expected, false, if T::DTYPE == DType::F16 { 1e-2 } else { tolerance }, &context);
        assert_eq!(results, again, "{context}");
        results.into_iter().map(T::from_f64).collect::<Vec<_>>()
    };

    let weights = results(
        &|to| plan.run(&stream, place(&scores).view(), to.view_mut()).unwrap(),
        by_row(&|row| reference::softmax(T::DTYPE, &pick(&scores, row))),
    );
    results(
        &|to| plan.run_backward(&stream, place(&weights).view(), place(&gradient).view(), to.view_mut()).unwrap(),
        by_row(&|row| reference::softmax_gradient(T::DTYPE, &pick(&weights, row), &pick(&gradient, row))),
    );
    plan.to_string()
}

fn both_passes_match_the_reference(device: &Device) {
    for seed in seeds(device, 24) {
        let mut random = Rng::with_seed(seed);
        let shape = [random.usize(1..50), random.usize(1..400)];
        let positions = if seed % 3 > 0 {
            Positions::mixed(shape, &mut random)
        } else {
            Positions::of(shape, |row, column| row == 0 || column < row % 3)
        };
        let positions = if random.bool() { positions.scrambled(&mut random) } else { positions };
        let check = [check::<bf16>, check::<f16>, check::<f32>, check::<f64>][seed as usize % 4];
        check(device, &positions, random.usize(1..=5), usize::MAX, &mut random);
    }
    for (shape, batches) in [([0, 0], 1), ([3, 0], 2), ([2, 2], 0)] {
        check::<f32>(device, &Positions::of(shape, |_, _| true), batches, 0, &mut Rng::with_seed(1));
    }
}

fn a_long_row_is_right_within_any_limit(device: &Device) {
    let positions = Positions::of([400, 3000], |row, column| column < [3000, 700, 900].get(row).copied().unwrap_or(0));
    for (limit, cut) in [(0, "whole rows"), (200, "segments of 512"), (usize::MAX, "segments of 64")] {
        for check in [check::<bf16>, check::<f32>] {
            let plan = check(device, &positions, 2, limit, &mut Rng::with_seed(1));
            assert!(plan.ends_with(cut), "{plan}");
        }
    }
}

fn extreme_scores_stay_in_their_row(device: &Device) {
    let (stream, pattern) = (device.stream().unwrap(), Positions::of([5, 2], |_, _| true).upload(device));
    let (max, infinity) = (f32::MAX, f32::INFINITY);
    let scores = stream.upload(&[max, -max, -max, -max, -infinity, -infinity, f32::NAN, 0.0, infinity, 0.0]).unwrap();
    let mut weights = stream.zeros(10).unwrap();
    Softmax::new(&pattern).plan::<f32>(device).unwrap().run(&stream, &scores, &mut weights).unwrap();
    let weights = stream.download(&weights).unwrap();
    assert_eq!(weights[..6], [1.0, 0.0, 0.5, 0.5, 0.0, 0.0]);
    assert!(weights[6..].iter().all(|weight| weight.is_nan()), "{weights:?}");
}

fn illegal_calls_name_their_cause(device: &Device) {
    let (stream, pattern) = (device.stream().unwrap(), Positions::of([2, 3], |_, _| true).upload(device));
    let softmax = Softmax::new(&pattern).batches(2);
    assert!(message(softmax.clone().value_strides([0, 1]).plan::<f32>(device)).contains("may overlap itself"));
    assert!(message(softmax.clone().batches(1 << 31).plan::<f32>(device)).starts_with("there are 2147483648 batches"));
    let untyped = softmax.plan_untyped(DType::F32, device).unwrap();
    assert_eq!(message(untyped.clone().typed::<f16>()), "the plan is for values of f32, not f16");
    let (short, mut output) = (stream.zeros(11).unwrap(), stream.zeros(12).unwrap());
    let refusal = message(untyped.typed::<f32>().unwrap().run(&stream, &short, &mut output));
    assert_eq!(refusal, "the input has 11 elements, but the plan needs 12");
}
