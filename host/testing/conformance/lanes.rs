//! Arithmetic, and the ways in which threads work together.

use half::{bf16, f16};

use super::{Probe, THREADS, noise};
use crate::Device;
use crate::testing::on_both_back_ends;

on_both_back_ends!(exchanges, atomics, arithmetic, cluster_handoff);

fn exchanges(device: &Device) {
    let input: Vec<[u32; 2]> = noise(3 * THREADS);
    let expected = input.iter().enumerate().map(|(index, &[_, operand])| {
        let (thread, lane, operand) = (index % THREADS, index % 32, operand as usize % 32);
        let warp = &input[index - lane..][..32];
        let of_lane = |lane: usize| warp[lane][0];
        [
            (index / THREADS) as u32,
            3,
            thread as u32 / 32,
            of_lane(operand),
            of_lane(lane ^ operand),
            (0..32).map(|lane| (of_lane(lane) % 2) << lane).sum(),
            of_lane(lane ^ 1),
            if thread < 64 { 0 } else { input[index - 64][0] },
        ]
    });
    Probe::new("probe_lanes", 4 * THREADS).blocks(3, 1).check(device, &input, &Vec::from_iter(expected));
}

fn atomics(device: &Device) {
    const BLOCKS: usize = 40;
    let input: Vec<u32> = noise(BLOCKS * THREADS);
    let sum = |values: &[u32]| values.iter().copied().fold(0, u32::wrapping_add);
    let (most, least) = (*input.iter().max().unwrap(), *input.iter().min().unwrap());
    let bits = input.iter().fold(0, |bits, value| bits | 1 << (value % 31));
    let mut start = [0; 5 + BLOCKS];
    start[1] = u32::MAX;
    let found = Probe::new("probe_atomics", 4).blocks(BLOCKS as u32, 1).run(device, &input, &start);
    assert_eq!(found[..5], [most, least, sum(&input), bits, sum(&input)]);
    assert_eq!(found[5..], Vec::from_iter(input.chunks(THREADS).map(sum)));
}

fn arithmetic(device: &Device) {
    let mut random = fastrand::Rng::with_seed(0);
    let mut input = vec![[0f32; 3]; THREADS];
    input.as_flattened_mut().fill_with(|| 20.0 * random.f32() - 10.0);
    // A tie in each format, results that are subnormal or overflow, and zeros.
    let ties = [1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, 1.0 + 1.0 / 2048.0, -1.0 - 3.0 / 2048.0];
    for (operands, edge) in input.iter_mut().zip(ties.into_iter().chain([-140.0, 1e-6, 1e-40, 7e4, 2e38, 0.0, -0.0])) {
        operands[0] = edge;
    }

    let found: Vec<[u32; 12]> = Probe::new("probe_floats", 0).reports(device, &input, THREADS);
    for ([a, b, c], [exp2, log2, reciprocal, exact @ .., tf32]) in input.into_iter().zip(found) {
        let flush = |x: f32| if x.is_subnormal() { 0.0 * x } else { x };
        assert!(exp2.abs_diff(flush(f64::from(a).exp2() as f32).to_bits()) <= 2, "2 to the power {a}");
        let (log2, right) = (f64::from(f32::from_bits(log2)), f64::from(flush(a).abs()).log2());
        let is_near = right.is_finite() && (log2 - right).abs() <= right.abs().max(1.0) / f64::from(1 << 22);
        assert!(log2 == right || is_near, "the logarithm of {a}");
        assert!(reciprocal.abs_diff(flush(1.0 / flush(a)).to_bits()) <= 1, "the reciprocal of {a}");

        let [low, high]: [u32; 2] = bytemuck::cast((f64::from(a) / 3.0).mul_add(b.into(), c.into()));
        let expected = [
            a.mul_add(b, c).to_bits(),
            low,
            high,
            f16::from_f32(a).to_f32().to_bits(),
            bytemuck::cast([a, b].map(f16::from_f32)),
            bytemuck::cast([a, b].map(bf16::from_f32)),
            (a * a + 1.0).sqrt().to_bits(),
            f64::from(b * b + 1.0).sqrt().to_bits() as u32,
        ];
        assert_eq!(exact, expected, "given {a}, {b} and {c}");
        let (truncated, rounds_away) = (a.to_bits() >> 13, a.to_bits() >> 12 & 1);
        assert_eq!(tf32 >> 13, truncated + rounds_away, "the top 19 bits of {a} as TF32");
    }
}

fn cluster_handoff(device: &Device) {
    let input: Vec<u32> = noise(4 * THREADS);
    // Eight warps elect a lane in each of three phases.
    let expected = input.iter().enumerate().map(|(index, &value)| [value, (index / THREADS % 2) as u32 ^ 1, 24]);
    Probe::new("probe_handoff", 16).blocks(4, 2).check(device, &input, &Vec::from_iter(expected));
}
