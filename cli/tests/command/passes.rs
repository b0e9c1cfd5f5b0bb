//! Gradients and transposed convolution.

use serde_json::json;

use crate::support::{Bench, npy_f32, on_both_devices};

on_both_devices!(
    gradients_worked_by_hand_come_out,
    a_data_gradient_goes_on_through_an_activation,
    a_transposed_convolution_scatters_each_input,
    padding_has_modes_and_may_be_negative,
    every_pass_passes_its_check,
    the_biases_gradient_sums_each_channel,
    all_passes_run_on_the_same_operands,
    right_results_of_extreme_operands_pass_the_check,
    a_nan_in_a_grouped_layer_passes_the_check_and_is_written,
    a_residual_is_added_before_the_activation,
    winograd_passes_its_check_where_it_blurs_zeros,
);

/// Two grouped problems, each with the shapes of its output, its input and its filter, and with its products.
const PROBLEMS: [(&str, [[usize; 4]; 3], usize); 2] = [
    ("--input 2x4x7x6 --filter 6x2x3x2", [[2, 6, 3, 3], [2, 4, 7, 6], [6, 2, 3, 2]], 108 * 12),
    (
        "--input 2x4x3x3 --filter 4x3x3x2 --transposed --output-padding 1x0",
        [[2, 6, 8, 6], [2, 4, 3, 3], [4, 3, 3, 2]],
        72 * 18,
    ),
];

fn gradients_worked_by_hand_come_out(bench: &Bench) {
    bench.write("x.npy", npy_f32("1, 2, 3", &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    bench.write("w.npy", npy_f32("1, 2, 2", &[1.0, 2.0, 3.0, 4.0]));
    bench.write("dy.npy", npy_f32("1, 1, 2", &[10.0, 1.0]));
    for layout in ["nchw", "nhwc"] {
        let result = |flags| bench.result(&format!("{flags} --grad dy.npy --layout {layout}"));
        let data = (vec![1, 2, 3], vec![10.0, 21.0, 2.0, 30.0, 43.0, 4.0]);
        assert_eq!(result("--pass data --input 1x2x3 --filter w.npy"), data);
        assert_eq!(result("--pass data --input x.npy --filter w.npy"), data);
        assert_eq!(result("--pass filter --input x.npy --filter 1x2x2"), (vec![1, 2, 2], vec![12.0, 23.0, 45.0, 56.0]));
    }
}

fn a_data_gradient_goes_on_through_an_activation(bench: &Bench) {
    bench.write("x.npy", npy_f32("1, 1, 3", &[-1.0, 2.0, 7.0]));
    bench.write("w.npy", npy_f32("1, 1, 2", &[1.0, 2.0]));
    bench.write("dy.npy", npy_f32("1, 1, 2", &[10.0, 1.0]));
    let result = |through| bench.result(&format!("--pass data --input x.npy --filter w.npy --grad dy.npy {through}")).1;
    assert_eq!(result("--through relu6"), [0.0, 21.0, 0.0]);
    assert_eq!(result("--through leaky-relu:0.5"), [5.0, 21.0, 2.0]);
    for dtype in ["bf16", "f32"] {
        let layer = format!("--input 2x16x9x9 --filter 8x16x3x3 --layout nhwc --dtype {dtype}");
        assert_eq!(bench.json(&format!("conv {layer} --pass data --through silu"))["problem"]["through"], "silu");
    }
}

fn a_transposed_convolution_scatters_each_input(bench: &Bench) {
    bench.write("x.npy", npy_f32("1, 1, 2", &[1.0, 10.0]));
    bench.write("w.npy", npy_f32("1, 1, 3", &[1.0, 2.0, 3.0]));
    bench.write("b.npy", npy_f32("1,", &[-2.0]));
    let result = |flags| bench.result(&format!("--transposed --input x.npy --filter w.npy --stride 2 {flags}"));
    assert_eq!(result(""), (vec![1, 1, 5], vec![1.0, 2.0, 13.0, 20.0, 30.0]));
    assert_eq!(result("--padding 1 --output-padding 1").1, [2.0, 13.0, 20.0, 30.0]);
    assert_eq!(result("--bias b.npy --activation relu").1, [0.0, 0.0, 11.0, 18.0, 28.0]);
}

fn padding_has_modes_and_may_be_negative(bench: &Bench) {
    bench.write("x.npy", npy_f32("1, 1, 5", &[1.0, 2.0, 3.0, 4.0, 5.0]));
    bench.write("w.npy", npy_f32("1, 1, 1", &[1.0]));
    bench.write("dy.npy", npy_f32("1, 1, 4", &[1.0, 2.0, 4.0, 8.0]));
    let result = |flags: &str| bench.result(&format!("--input x.npy --filter w.npy --padding=-2:1 {flags}")).1;
    for (mode, last) in [("zeros", 0.0), ("reflect", 4.0), ("replicate", 5.0), ("circular", 3.0)] {
        assert_eq!(result(&format!("--padding-mode {mode}")), [3.0, 4.0, 5.0, last]);
    }
    assert_eq!(result("--padding-mode reflect --pass data --grad dy.npy"), [0.0, 0.0, 1.0, 10.0, 4.0]);

    let report =
        bench.json("conv --input 2x8x9x7 --filter 8x8x3x3 --padding=2x-1:1 --padding-mode circular --pass all");
    let problem = &report["passes"][1]["problem"];
    let expected = json!([{"before": [2, -1], "after": [2, 1]}, "circular", [2, 8, 11, 5]]);
    assert_eq!(json!([problem["padding"], problem["padding_mode"], problem["output"]]), expected);
}

fn the_biases_gradient_sums_each_channel(bench: &Bench) {
    bench.write("dy.npy", npy_f32("2, 2, 2", &[1.0, 2.0, 10.0, 20.0, 3.0, 4.0, 30.0, 40.0]));
    for layout in ["nchw", "nhwc"] {
        let flags = format!("--pass bias --input 2x3x4 --filter 2x3x3 --grad dy.npy --layout {layout}");
        assert_eq!(bench.result(&flags), (vec![2], vec![10.0, 100.0]));
    }
    assert_eq!(bench.result("--pass bias --input 0x3x4 --filter 2x3x3").1, [0.0; 2]);
}

fn right_results_of_extreme_operands_pass_the_check(bench: &Bench) {
    let mut ones = vec![1.0; 128 * 36];
    ones[5 * 36 + 21] = f32::NAN;
    bench.write("x.npy", npy_f32("1, 128, 6, 6", &ones));
    bench.write("dy.npy", npy_f32("1, 1, 4", &[f32::INFINITY, 1.0, 1.0, 1.0]));
    bench.write("tiny.npy", npy_f32("1, 16, 6, 6", &[1e-39; 16 * 36]));
    bench.write("huge.npy", npy_f32("16, 16, 3, 3", &[1e30; 256 * 9]));
    let grouped = "--filter 128x4x3x3 --groups 32 --padding 1 --dtype bf16 --layout nhwc";
    for algorithm in ["direct", "implicit-gemm", "winograd"] {
        let check = |flags: &str| bench.result(&format!("{flags} --algorithm {algorithm}")).1;
        for pass in ["--input x.npy", "--input 1x128x6x6 --grad x.npy --pass data", "--input x.npy --pass filter"] {
            assert!(check(&format!("{pass} {grouped}")).iter().any(|value| value.is_nan()));
        }
        check(&format!("--input 1x128x6x6 --grad x.npy --pass filter {grouped}"));
        for dtype in ["f32", "tf32", "bf16"] {
            let result = check(&format!("--input tiny.npy --filter huge.npy --dtype {dtype}"));
            assert!(result.iter().all(|value| (1.3e-7..1.6e-7).contains(value)), "{algorithm} {dtype}: {result:?}");
        }
    }
    assert!(!bench.result("--pass filter --input 1x1x4 --filter 1x1x3 --padding 1 --grad dy.npy").1[1].is_finite());
}

fn a_nan_in_a_grouped_layer_passes_the_check_and_is_written(bench: &Bench) {
    let side = if bench.device.starts_with("cuda") { 56 } else { 14 };
    let (mut ones, at) = (vec![1.0; 128 * side * side], (5 * side + 7) * side + 7);
    ones[at] = f32::NAN;
    bench.write("x.npy", npy_f32(&format!("1, 128, {side}, {side}"), &ones));
    let layer = "conv --input x.npy --filter 128x4x3x3 --groups 32 --padding 1 --dtype f16 --layout nhwc";
    bench.text(&format!("{layer} --out y.npy"));
    assert!(bench.load::<warpweft::f16>("y.npy").1[at].is_nan());
}

fn all_passes_run_on_the_same_operands(bench: &Bench) {
    let layer = "conv --input 2x4x7x6 --filter 6x4x3x2";
    let all = bench.json(&format!("{layer} --pass all --bias 6 --activation relu"));
    let alone =
        ["--bias 6 --activation relu", "--pass data", "--pass filter"].map(|it| bench.json(&format!("{layer} {it}")));
    assert_eq!(all["passes"].as_array().unwrap().len(), 3);
    for (index, alone) in alone.iter().enumerate() {
        assert!(["problem", "check"].iter().all(|key| all["passes"][index][key] == alone[key]), "{all}");
    }
    assert_eq!(bench.text(&format!("{layer} --pass all --dry-run")).matches("candidates ").count(), 3);
    bench.fails(layer, "--pass all", 2, "--out is for one result");
}

fn a_residual_is_added_before_the_activation(bench: &Bench) {
    bench.write("x.npy", npy_f32("1, 1, 2", &[1.0, 10.0]));
    bench.write("w.npy", npy_f32("2, 1, 1", &[1.0, -1.0]));
    bench.write("r.npy", npy_f32("1, 2, 2", &[-2.0, 1.0, 4.0, 5.0]));
    for layout in ["nchw", "nhwc"] {
        let flags = format!("--input x.npy --filter w.npy --residual r.npy --activation relu --layout {layout}");
        assert_eq!(bench.result(&flags).1, [0.0, 11.0, 3.0, 0.0]);
    }
    bench.refuses("--input x.npy --filter w.npy --residual x.npy", 2, "--residual has the shape 1x1x2");
}

#[test]
fn another_librarys_result_is_compared_element_by_element() {
    let (bench, layer) = (Bench::emulated(), "conv --input 1x16x12x12 --filter 8x16x3x3");
    bench.text(&format!("{layer} --out theirs.npy"));
    // Theirs is of operands that were not rounded to 16 bits.
    for dtype in ["f32", "f16", "bf16"] {
        assert_eq!(bench.json(&format!("{layer} --expect theirs.npy --dtype {dtype}"))["expect"]["passed"], true);
    }
    let (_, right) = bench.load::<f32>("theirs.npy");
    for wrong in [right[123] + 0.01, f32::NAN, f32::INFINITY] {
        bench.write("wrong.npy", npy_f32("1, 8, 10, 10", &[&right[..123], &[wrong], &right[124..]].concat()));
        let output = bench.command(&format!("{layer} --expect wrong.npy --out y.npy")).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains("wrong.npy: at [0, 1, 2, 3]"), "{message}");
        assert!(!bench.folder().join("y.npy").exists());
    }
    bench.fails(layer, "--expect theirs.npy --out theirs.npy", 2, "would replace the expected result");
    bench.fails(layer, "--expect theirs.npy --pass data", 2, "must have the result's, 1x16x12x12");
}

#[test]
fn a_loud_image_does_not_hide_a_quiet_ones_difference() {
    let (bench, images) =
        (Bench::emulated(), |quiet: f32| npy_f32("2, 1, 64", [[1024.0; 64], [quiet; 64]].as_flattened()));
    bench.write("x.npy", images(1.0));
    bench.write("w.npy", npy_f32("1, 1, 1", &[1.0]));
    bench.write("flipped.npy", images(-1.0));
    let status =
        |file| bench.command(&format!("conv --input x.npy --filter w.npy --dtype bf16 --expect {file}")).output();
    assert_eq!(["x.npy", "flipped.npy"].map(|file| status(file).unwrap().status.code()), [Some(0), Some(1)]);
}

#[test]
fn valid_is_no_padding_and_a_depthwise_filter_gets_a_hint() {
    let bench = Bench::emulated();
    assert_eq!(bench.result("--input 1x1x5 --filter 1x1x3 --padding valid").0, [1, 1, 3]);
    bench.refuses("--input 1x8x5x5 --filter 16x1x3x3", 2, "give --groups 8");
}

fn every_pass_passes_its_check(bench: &Bench) {
    for (problem, shapes, products) in PROBLEMS {
        for (pass, shape) in ["forward", "data", "filter"].into_iter().zip(shapes) {
            for format in ["--dtype f32", "--dtype bf16 --layout nhwc --tune"] {
                let report =
                    bench.json(&format!("conv {problem} --stride 2 --groups 2 --pass {pass} {format} --out r.npy"));
                let (check, speed) = (&report["check"], &report["speed"]);
                assert!(
                    report["problem"]["pass"] == pass && report["problem"]["output"] == json!(shapes[0]),
                    "{report}"
                );
                assert!(check["passed"] == true && check["checked"] == shape.iter().product::<usize>(), "{report}");
                assert_eq!(json!(bench.load::<f32>("r.npy").0), json!(shape));
                if let Some((rate, time)) = speed["tflop_per_s"].as_f64().zip(speed["time_us"].as_f64()) {
                    assert!((rate * time * 1e6 / (2 * products) as f64 - 1.0).abs() < 0.01, "{report}");
                }
            }
        }
    }
}

#[test]
fn without_grad_the_gradient_is_random_and_seeded() {
    let bench = Bench::emulated();
    let result = |flags| bench.result(&format!("--pass data --input 1x2x5 --filter 3x2x2 {flags}")).1;
    let gradient = result("");
    assert!(gradient.iter().all(|&value| value != 0.0), "{gradient:?}");
    assert_eq!(gradient, result("--grad 1x3x4"));
}

#[test]
fn an_empty_batch_has_a_filter_gradient_of_zeros() {
    assert_eq!(Bench::emulated().result("--pass filter --input 0x1x4 --filter 1x1x2"), (vec![1, 1, 2], vec![0.0; 2]));
}

#[test]
fn the_report_names_the_pass_and_the_transposition() {
    let text = Bench::emulated().text("conv --pass filter --transposed --input 1x2x4 --filter 2x3x2 --dry-run");
    assert!(text.contains("the filter's gradient of 1x2x4 * 2x3x2 -> 1x3x5"), "{text}");
    assert!(text.contains("transposed, output padding 0"), "{text}");
}

/// Beside a large pixel, a window of zeros comes out as rounding errors.
fn winograd_passes_its_check_where_it_blurs_zeros(bench: &Bench) {
    let pixels: Vec<_> = (0..128).map(|i| if i % 29 == 0 { 1234.567 } else { 0.0 }).collect();
    bench.write("x.npy", npy_f32("1, 2, 8, 8", &pixels));
    for (pass, shape) in [("forward", [1, 3, 8, 8]), ("data", [1, 2, 8, 8]), ("filter", [3, 2, 3, 3])] {
        let flags = format!("--algorithm winograd --pass {pass} --input x.npy --filter 3x2x3x3 --padding 1");
        assert_eq!(bench.result(&flags).0, shape);
    }
}
