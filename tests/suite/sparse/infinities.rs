//! Every way of multiplying f32 treats infinities and NaN as plain f32 does, and a factor of 0 keeps them out.

use warpweft::{DType, Device, Precision, Sddmm, SddmmEpilogue, Spmm, f16};

use super::case::Positions;
use crate::testing::on_both_back_ends;

on_both_back_ends!(
    an_infinite_operand_gives_an_infinite_result,
    rounding_to_tf32_keeps_the_largest_operands_finite,
    an_alpha_of_zero_ignores_the_product
);

fn an_infinite_operand_gives_an_infinite_result(device: &Device) {
    const DEPTH: usize = 40;
    let (stream, positions) =
        (device.stream().unwrap(), Positions::of([150, 140], |row, column| (row + column) % 3 > 0));
    let of = |rows: usize| (0..2 * rows * DEPTH).map(|i| (i % 7) as f32 - 3.0).collect::<Vec<_>>();
    let (mut a, mut b) = (of(150), of(140));
    (a[(150 + 147) * DEPTH + 39], a[90 * DEPTH], b[77 * DEPTH + 5]) = (f32::INFINITY, f32::NAN, f32::NEG_INFINITY);
    let dot = |batch: usize, [row, column]: [usize; 2]| {
        (0..DEPTH).map(|k| a[(150 * batch + row) * DEPTH + k] * b[(140 * batch + column) * DEPTH + k]).sum::<f32>()
    };
    let expected: Vec<_> =
        (0..2).flat_map(|batch| positions.entries.iter().map(move |&entry| dot(batch, entry))).collect();
    assert!(expected.contains(&f32::INFINITY) && expected.contains(&f32::NEG_INFINITY));

    let (a, b) = (stream.upload(&a).unwrap(), stream.upload(&b).unwrap());
    let ranking = Sddmm::new(&positions.upload(device), DEPTH).batches(2).rank(DType::F32, DType::F32, device).unwrap();
    assert!(ranking.candidates().iter().any(|candidate| candidate.to_string().contains("tf32x3")));
    for candidate in ranking.candidates() {
        let mut values = stream.zeros(expected.len()).unwrap();
        candidate.plan().unwrap().typed::<f32>().unwrap().run(&stream, &a, &b, &mut values).unwrap();
        for (value, expected) in stream.download(&values).unwrap().into_iter().zip(&expected) {
            assert!(
                value == *expected || (value.is_nan() && expected.is_nan()),
                "{candidate}: {value}, not {expected}"
            );
        }
    }
}

/// Hopper's kernels are left out, as their copy engine rounds such operands to infinities.
fn rounding_to_tf32_keeps_the_largest_operands_finite(device: &Device) {
    const SIDE: usize = 64;
    let (stream, pattern) = (device.stream().unwrap(), Positions::of([SIDE; 2], |_, _| true).upload(device));
    let mut large = [1.0; SIDE * 8];
    (large[0], large[43 * 8 + 5]) = (f32::MIN, f32::MAX);
    let (large, small) = (stream.upload(&large).unwrap(), stream.upload(&[1e-8; SIDE * 8]).unwrap());
    let ranking = Sddmm::new(&pattern, 8).precision(Precision::Tf32).rank(DType::F32, DType::F32, device).unwrap();
    assert!(ranking.candidates().iter().any(|candidate| candidate.to_string().contains("sddmm_hopper_tf32_")));
    for candidate in ranking.candidates() {
        let (plan, mut values) =
            (candidate.plan().unwrap().typed::<f32>().unwrap(), stream.zeros(SIDE * SIDE).unwrap());
        for (a, b, step) in [(&large, &small, [SIDE, 1]), (&small, &large, [1, SIDE])] {
            plan.run(&stream, a, b, &mut values).unwrap();
            let values = stream.download(&values).unwrap();
            assert!(values.iter().all(|value| value.is_finite()), "{candidate}");
            for (row, sign) in [(0, -1.0), (43, 1.0)] {
                let is_right =
                    |other: usize| (3.39e30..3.41e30).contains(&(sign * values[row * step[0] + other * step[1]]));
                assert!((0..SIDE).all(is_right), "{candidate} is wrong beside row {row} of the large operand");
            }
        }
    }
}

fn an_alpha_of_zero_ignores_the_product(device: &Device) {
    let (stream, positions) = (device.stream().unwrap(), Positions::of([66, 70], |row, column| row != column));
    let (pattern, nan) = (positions.upload(device), stream.upload(&[f16::NAN; 2 * 66 * 70]).unwrap());
    let check = |name: String, len: usize, run: &dyn Fn(&mut warpweft::Buffer<f16>, f64)| {
        for (beta, old, expected) in [(0.0, f16::NAN, 0.0), (-2.0, f16::ONE, -2.0)] {
            let mut results = stream.upload(&vec![old; len]).unwrap();
            run(&mut results, beta);
            let results = stream.download(&results).unwrap();
            assert!(results.iter().all(|result| result.to_f32() == expected), "{name} with β = {beta}");
        }
    };

    // Some candidates for a depth of 9 copy the operands.
    let ranking = Sddmm::new(&pattern, 9).batches(2).rank(DType::F16, DType::F16, device).unwrap();
    assert!(ranking.candidates().iter().any(|candidate| candidate.algorithm() == warpweft::Algorithm::Tiles));
    for candidate in ranking.candidates() {
        let plan = candidate.plan().unwrap().typed::<f16>().unwrap();
        check(plan.to_string(), plan.values_len(), &|values, beta| {
            let epilogue = SddmmEpilogue::new().alpha(0.0).accumulate(beta).factors(&nan);
            plan.run_fused(&stream, &nan, &nan, values, epilogue).unwrap();
        });
    }
    for candidate in Spmm::new(&pattern, 8).batches(2).rank(DType::F16, DType::F16, device).unwrap().candidates() {
        let plan = candidate.plan().unwrap().typed::<f16>().unwrap();
        check(plan.to_string(), plan.output_len(), &|output, beta| {
            plan.run_scaled(&stream, &nan, &nan, output, [0.0, beta]).unwrap();
        });
    }
}
