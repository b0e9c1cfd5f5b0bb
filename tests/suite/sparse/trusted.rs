//! Patterns whose indices the caller vouches for, and whose tables are sized without asking the device.

use fastrand::Rng;
use warpweft::{Algorithm, Attention, DType, Device, Indices, Pattern, Sddmm, Softmax, Spmm, Stream, bf16};

use super::attention::{PLAIN, Setup, check_on};
use super::case::Positions;
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;
use crate::{message, seeds};

on_both_back_ends!(
    products_are_those_of_checked_indices,
    attention_matches_the_reference,
    wrong_indices_stay_inside_every_array,
    what_would_wait_is_refused,
);

fn trusted(indices: &[usize]) -> Indices<'_> {
    Indices::from(indices).trusted()
}

fn coo(stream: &Stream, positions: &Positions) -> Pattern {
    let [rows, columns] = [0, 1].map(|side| Vec::from_iter(positions.entries.iter().map(|entry| entry[side])));
    Pattern::coo(stream, positions.shape, trusted(&rows), trusted(&columns)).unwrap()
}

/// The offsets and the columns of entries that are in order of row.
fn compressed(Positions { shape, entries }: &Positions) -> [Vec<usize>; 2] {
    let offsets = (0..=shape[0]).map(|row| entries.partition_point(|entry| entry[0] < row));
    [offsets.collect(), entries.iter().map(|entry| entry[1]).collect()]
}

/// SDDMM, and SpMM both ways, on small integers, and then the softmax. They run on a stream of their own.
fn results(pattern: &Pattern, limit: usize) -> [Vec<f32>; 4] {
    let (device, mut random) = (pattern.device(), Rng::with_seed(0));
    let (stream, [rows, columns]) = (device.stream().unwrap(), pattern.shape());
    let [a, b, values] = [4 * rows, 4 * columns, pattern.len()]
        .map(|len| stream.upload(&Fill::Integers.values::<f32>(len, &mut random)).unwrap());
    let mut results = [pattern.len(), a.len(), b.len(), pattern.len()].map(|len| stream.zeros(len).unwrap());
    let [scores, of_a, of_b, weights] = &mut results;
    let spmm = Spmm::new(pattern, 4).workspace_limit(limit);
    Sddmm::new(pattern, 4).plan::<f32>(device).unwrap().run(&stream, &a, &b, scores).unwrap();
    spmm.plan::<f32>(device).unwrap().run(&stream, &values, &b, of_a).unwrap();
    spmm.transposed().plan::<f32>(device).unwrap().run(&stream, &values, &a, of_b).unwrap();
    Softmax::new(pattern).workspace_limit(limit).plan::<f32>(device).unwrap().run(&stream, &values, weights).unwrap();
    results.each_ref().map(|result| stream.download(result).unwrap())
}

fn products_are_those_of_checked_indices(device: &Device) {
    for seed in seeds(device, 9) {
        let (stream, mut random) = (device.stream().unwrap(), Rng::with_seed(seed));
        let positions = Positions::mixed([random.usize(1..90), random.usize(1..200)], &mut random);
        let ([offsets, columns], block) = (compressed(&positions), [1 + seed as usize % 3, 2]);
        let shape = [0, 1].map(|side| positions.shape[side] * block[side]);
        let (checked, vouched) = match seed / 3 % 3 {
            0 => Some(positions.scrambled(&mut random)).map(|it| (it.upload(device), coo(&stream, &it))).unwrap(),
            1 => {
                let vouched = Pattern::csr(&stream, positions.shape, trusted(&offsets), trusted(&columns));
                (positions.upload(device), vouched.unwrap())
            }
            _ => (
                Pattern::blocks(&stream, shape, block, &offsets, &columns).unwrap(),
                Pattern::blocks(&stream, shape, block, trusted(&offsets), trusted(&columns)).unwrap(),
            ),
        };
        let limit = [1 << 20, 200, 0][seed as usize % 3];
        let (expected, found) = (results(&checked, limit), results(&vouched, limit));
        assert!(expected[..3] == found[..3], "seed {seed}");
        assert!(expected[3].iter().zip(&found[3]).all(|(a, b)| (a - b).abs() <= 1e-5 * a), "seed {seed}");
    }
}

fn attention_matches_the_reference(device: &Device) {
    let (stream, mut random) = (device.stream().unwrap(), Rng::with_seed(0));
    let hubs = Positions::of([150, 170], |row, column| row == 3 || column == 1 || random.f64() < 0.02);
    let graph = hubs.clone().scrambled(&mut random);
    check_on::<f32, f32>(
        &coo(&stream, &graph),
        &[graph],
        Setup { has_bias: true, candidates: 2, ..PLAIN },
        &mut random,
    );

    let [offsets, columns] = compressed(&hubs);
    let pattern = Pattern::blocks(&stream, [300, 170], [2, 1], trusted(&offsets), trusted(&columns)).unwrap();
    let entries = hubs.entries.iter().flat_map(|&[row, column]| [[2 * row, column], [2 * row + 1, column]]).collect();
    check_on::<bf16, f32>(&pattern, &[Positions { shape: [300, 170], entries }], PLAIN, &mut random);
}

/// The emulator stops a kernel that leaves an array.
fn wrong_indices_stay_inside_every_array(device: &Device) {
    for seed in seeds(device, 6) {
        let (stream, mut random) = (device.stream().unwrap(), Rng::with_seed(seed));
        let mut noise =
            |len, most| Vec::from_iter((0..len).map(|_| [random.usize(..most), usize::MAX][random.usize(..40) / 39]));
        let (offsets, rows, columns) = (noise(11, 500), noise(400, 12), noise(400, 12));
        let pattern = match seed % 3 {
            0 => Pattern::coo(&stream, [10, 10], trusted(&rows), trusted(&columns)),
            1 => Pattern::csr(&stream, [10, 10], trusted(&offsets), trusted(&columns)),
            _ => Pattern::blocks(&stream, [20, 30], [2, 3], trusted(&offsets), trusted(&columns)),
        };
        let pattern = pattern.unwrap();
        assert_eq!(pattern.len(), if seed % 3 == 2 { 2400 } else { 400 });
        assert!(results(&pattern, 1 << 20).concat().iter().all(|value| value.is_finite()));
    }
}

fn what_would_wait_is_refused(device: &Device) {
    let stream = device.stream().unwrap();
    let dense = coo(&stream, &Positions::of([64, 64], |_, _| true));
    let sddmm = Sddmm::new(&dense, 64).algorithm(Algorithm::Tiles).plan_untyped(DType::F16, DType::F16, device);
    let attention = Attention::new(&dense, 64).algorithm(Algorithm::Tiles).forward::<bf16>(device);
    assert!(message(sddmm).contains("finding tiles waits for the device"));
    assert!(message(attention).contains("finding tiles waits for the device"));
    assert!(message(Pattern::coo(&stream, [1, 1], trusted(&[0]), &[0])).contains("both or neither"));
    assert!(message(Pattern::coo(&stream, [1, 0], trusted(&[0]), trusted(&[0]))).contains("has no room"));
}
