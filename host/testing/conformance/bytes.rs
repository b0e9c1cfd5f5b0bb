//! The instructions on 8-bit values.

use half::f16;

use super::{Probe, THREADS, noise};
use crate::Device;
use crate::testing::on_both_back_ends;

on_both_back_ends!(integers, fp8_conversions);

fn integers(device: &Device) {
    let (mut input, mut expected) = (Vec::new(), Vec::new());
    let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3e9, -3e9, -0.0];
    for (thread, [a, b, c]) in noise::<[u32; 3]>(THREADS).into_iter().enumerate() {
        // They have each tie at the ends of both ranges.
        let values =
            [thread as f32 * 0.5 - 160.0, thread as f32 * 0.25 + 112.0, thread as f32 * 2.5 - 50.0, odd[thread % 6]];
        input.extend([a, b, c].into_iter().chain(values.map(f32::to_bits)));

        let bytes = [a.to_le_bytes(), b.to_le_bytes()];
        let permuted = [0, 4, 8, 12].map(|shift| bytes.as_flattened()[c as usize >> shift & 7]);
        let dot = |of_a: fn(u8) -> i32| {
            c.wrapping_add_signed((0..4).map(|k| of_a(bytes[0][k]) * i32::from(bytes[1][k].cast_signed())).sum())
        };
        expected.extend([u32::from_le_bytes(permuted), dot(|byte| byte.cast_signed().into()), dot(i32::from)]);
        expected.push(u32::from_le_bytes(values.map(|value| (value.round_ties_even() as i8).cast_unsigned())));
        expected.push(u32::from_le_bytes(values.map(|value| value.round_ties_even() as u8)));
        expected.push(a.swap_bytes());
    }
    Probe::new("probe_bytes", 0).check(device, &input, &expected);
}

/// The value of an FP8 with so many `fraction_bits`: 3 for E4M3, and 2 for E5M2.
fn value(fraction_bits: i32, bits: u8) -> f32 {
    let (exponent, fraction) = (i32::from(bits & 0x7f) >> fraction_bits, i32::from(bits) % (1 << fraction_bits));
    let significand = fraction + if exponent == 0 { 0 } else { 1 << fraction_bits };
    let magnitude = match (fraction_bits, bits & 0x7f) {
        (3, 0x7f) | (2, 0x7d..) => f32::NAN,
        (2, 0x7c) => f32::INFINITY,
        _ => significand as f32 * 2f32.powi(exponent.max(1) - ((64 >> fraction_bits) - 1) - fraction_bits),
    };
    if bits < 0x80 { magnitude } else { -magnitude }
}

/// The bits of the nearest finite FP8, ties to even.
fn nearest(fraction_bits: i32, x: f32) -> u8 {
    // Far past the largest value, an f32 could not tell the distances apart.
    let distance = |bits| (f64::from(value(fraction_bits, bits)) - f64::from(x.abs().min(1e6))).abs();
    let finite = (0..0x80).filter(|&bits| value(fraction_bits, bits).is_finite());
    let best = finite.min_by(|&a, &b| distance(a).total_cmp(&distance(b)).then((a % 2).cmp(&(b % 2)))).unwrap();
    if x.is_nan() { 0x7f } else { best | u8::from(x.is_sign_negative()) << 7 }
}

/// Rounds every value, the tie above it and that tie's neighbours, and widens every value.
fn fp8_conversions(device: &Device) {
    let mut cases = vec![[f32::INFINITY, f32::NEG_INFINITY], [f32::MAX, 1e-40], [f32::NAN, 0.0], [464.0, 61440.0]];
    for (fraction_bits, bits) in [3, 2].into_iter().flat_map(|format| (0..0x7f).map(move |bits| (format, bits))) {
        let (exact, tie) =
            (value(fraction_bits, bits), value(fraction_bits, bits).midpoint(value(fraction_bits, bits + 1)));
        if tie.is_finite() {
            cases.extend([[-exact, tie], [-tie.next_down(), tie.next_up()]]);
        }
    }
    cases.resize(4 * THREADS, [0.0; 2]);

    let pair = |thread: usize| [thread as u8, !(thread as u8)];
    let records = cases
        .iter()
        .enumerate()
        .map(|(i, case)| [case[0].to_bits(), case[1].to_bits(), u16::from_le_bytes(pair(i)).into()]);
    let probe = Probe::new("probe_fp8_conversions", 0).blocks(4, 1);
    let reports: Vec<[u32; 4]> = probe.reports(device, &Vec::from_iter(records), cases.len());
    for (thread, (case, report)) in cases.iter().zip(reports).enumerate() {
        for (format, fraction_bits) in [3, 2].into_iter().enumerate() {
            let [low, high] = case.map(|x| nearest(fraction_bits, x));
            assert_eq!(
                report[format].to_le_bytes(),
                [low, high, high, low],
                "{case:?} with {fraction_bits} bits of fraction"
            );
            for (found, bits) in bytemuck::cast::<_, [f16; 2]>(report[2 + format]).into_iter().zip(pair(thread)) {
                let (found, expected) = (found.to_f32(), value(fraction_bits, bits));
                assert!(
                    found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan()),
                    "{bits:#x} is {found}"
                );
            }
        }
    }
}
