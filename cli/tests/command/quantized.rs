//! Operands of 8 bits.

use crate::support::{Bench, npy, npy_f32, on_both_devices};

on_both_devices!(integers_follow_their_zero_points, every_type_passes_its_check);

fn integers_follow_their_zero_points(bench: &Bench) {
    bench.write("x.npy", npy("|u1", "1, 1, 3", &[101, 102, 90]));
    bench.write("w.npy", npy("|i1", "1, 1, 2", &[-1i8 as u8, 8]));
    bench.write("b.npy", npy_f32("1,", &[4.0]));
    let layer = "conv --input x.npy --filter w.npy --padding 1 --dtype u8 --filter-dtype i8 --input-zero-point 100 \
                 --filter-zero-point -2 --out y.npy";
    let problem = &bench.json(layer)["problem"];
    assert_eq!([&problem["out_dtype"], &problem["filter_dtype"]], ["i32", "i8"]);
    assert_eq!(bench.load::<i32>("y.npy").1, [10, 21, -98, -10]);

    let text = bench
        .text(&format!("{layer} --bias b.npy --bias-dtype i32 --out-dtype u8 --output-scale 2 --output-zero-point 30"));
    assert!(
        text.contains("u8, i8 filter, i32 bias") && text.contains("zero points 100, -2 and 30, output scale 2"),
        "{text}"
    );
    assert_eq!(bench.load::<u8>("y.npy").1, [37, 42, 0, 27]);
}

fn every_type_passes_its_check(bench: &Bench) {
    let layer = "conv --input 2x16x6x6 --filter 16x16x3x3 --layout nhwc --scale 16 --bias 16 --residual 2x16x4x4";
    for flags in [
        "--dtype e4m3",
        "--dtype e4m3 --filter-dtype e5m2 --out-dtype e4m3 --output-scale 0.01 --activation silu",
        "--dtype e5m2 --out-dtype bf16 --residual-last --activation relu",
        "--dtype i8 --out-dtype u8 --output-scale 500 --output-zero-point 7 --bias-dtype i32",
        "--dtype u8 --out-dtype f16 --output-scale 64 --input-zero-point 128 --filter-zero-point 127",
    ] {
        let check = &bench.json(&format!("{layer} {flags}"))["check"];
        assert!(check["passed"] == true && check["norm_error"].as_f64().unwrap() < 0.04, "{flags}: {check}");
    }
}

#[test]
fn values_that_do_not_fit_are_noted() {
    let bench = Bench::emulated();
    bench.write("x.npy", npy_f32("1, 1, 3", &[0.5, 7.0, 500.0]));
    let report = |dtype| bench.text(&format!("conv --input x.npy --filter 1x1x1 --dtype {dtype}"));
    assert!(report("i8").contains("2 of the input's values are no values of i8"));
    assert!(report("e4m3").contains("1 of the input's values are too large for e4m3, and were saturated"));
}

#[test]
fn what_8_bits_cannot_have_is_refused() {
    for (flags, cause) in [
        ("--dtype i8 --pass data", "only --pass forward"),
        ("--dtype i32", "only the result or the bias"),
        ("--dtype i8 --out-dtype e4m3", "so it must be i32 or i8 or u8"),
        ("--dtype e4m3 --filter-dtype u8", "so it must be e4m3 or e5m2"),
        ("--dtype i8 --activation relu", "name another with --out-dtype"),
        ("--dtype i8 --input-zero-point 200", "holds only -128 to 127"),
        ("--dtype f16 --output-scale 2", "only those of 8 bits"),
    ] {
        Bench::emulated().refuses(&format!("--input 1x2x4 --filter 2x2x1 {flags}"), 2, cause);
    }
    Bench::emulated().fails("causal", "--input 1x2x4 --filter 2x3 --dtype e4m3", 2, "only `conv` may have");
}
