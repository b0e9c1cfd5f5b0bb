//! An f32 result, scale or bias beside 16-bit operands.

use crate::support::{Bench, npy_f32, on_both_devices};

on_both_devices!(
    f32_keeps_the_bits_that_bf16_rounds_away,
    every_pass_may_write_f32,
    another_librarys_result_is_compared_at_the_operands_tolerance,
);

/// bf16 rounds this to 1.
const FINE: f32 = 1.0 + 1.0 / 1024.0;

fn f32_keeps_the_bits_that_bf16_rounds_away(bench: &Bench) {
    bench.write("one.npy", npy_f32("1, 1, 1", &[1.0]));
    bench.write("minus_one.npy", npy_f32("1, 1, 1", &[-1.0]));
    bench.write("fine.npy", npy_f32("1, 1, 1", &[FINE]));
    let result = |flags: &str| bench.result(&format!("--input one.npy --filter one.npy --dtype bf16 {flags}")).1[0];

    assert_eq!(result("--scale fine.npy --bias minus_one.npy"), 0.0);
    assert_eq!(result("--scale fine.npy --bias minus_one.npy --scale-dtype f32"), FINE - 1.0);
    assert_eq!(result("--scale minus_one.npy --bias fine.npy --scale-dtype f32"), 0.0);
    assert_eq!(result("--scale minus_one.npy --bias fine.npy --bias-dtype f32"), FINE - 1.0);
    assert_eq!(result("--residual fine.npy"), 2.0);
    assert_eq!(result("--scale fine.npy --bias fine.npy --residual fine.npy --out-dtype f32"), 3.0 * FINE);
}

fn every_pass_may_write_f32(bench: &Bench) {
    let layer = "conv --input 2x8x6x6 --filter 8x8x3x3 --layout nhwc --out-dtype f32";
    for (dtype, flags) in [
        ("bf16", "--scale 8 --bias 2x8 --residual 2x8x4x4 --activation silu"),
        ("f16", "--pass data"),
        ("bf16", "--pass filter"),
        ("f16", "--pass bias"),
    ] {
        let report = bench.json(&format!("{layer} --dtype {dtype} {flags}"));
        assert_eq!([&report["problem"]["dtype"], &report["problem"]["out_dtype"]], [dtype, "f32"]);
        assert!(report["check"]["norm_error"].as_f64().unwrap() < 1e-5, "{flags}: {}", report["check"]);
    }
}

fn another_librarys_result_is_compared_at_the_operands_tolerance(bench: &Bench) {
    let layer = "conv --input 1x8x6x6 --filter 8x8x3x3";
    bench.text(&format!("{layer} --out theirs.npy"));
    let report = bench.json(&format!("{layer} --dtype bf16 --out-dtype f32 --expect theirs.npy"));
    assert!(report["expect"]["norm_difference"].as_f64().unwrap() > 1e-3, "{}", report["expect"]);
}

#[test]
fn the_report_names_each_type_that_differs() {
    let (bench, layer) = (Bench::emulated(), "conv --input 1x2x4 --filter 2x2x1 --dtype f16 --bias 2 --dry-run");
    assert!(bench.text(&format!("{layer} --out-dtype f32")).contains("1x2x4, f16, f32 result, nchw"));
    assert!(bench.text(&format!("{layer} --scale 2 --bias-dtype f32")).contains("1x2x4, f16, f32 bias, nchw"));
    let problem = &bench.json(&format!("{layer} --bias-dtype f32"))["problem"];
    assert_eq!([&problem["out_dtype"], &problem["bias_dtype"]], ["f16", "f32"]);
    assert!(problem["scale_dtype"].is_null());
}

#[test]
fn other_mixtures_are_refused() {
    for (flags, cause) in [
        ("--dtype f16 --out-dtype bf16", "--out-dtype is bf16, but the operands are f16, so it must be f16 or f32"),
        ("--dtype f64 --out-dtype f32", "--out-dtype is f32, but the operands are f64, so it must be f64"),
        ("--dtype f16 --out-dtype f32 --bias 2 --bias-dtype f16", "--bias-dtype is f16, but the result is f32"),
        ("--scale-dtype f32", "--scale <OPERAND>"),
    ] {
        Bench::emulated().refuses(&format!("--input 1x2x4 --filter 2x2x1 {flags}"), 2, cause);
    }
}
