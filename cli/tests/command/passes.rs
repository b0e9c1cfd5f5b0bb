//! Gradients and transposed convolution.

use serde_json::json;

use crate::support::{Bench, npy_f32, on_both_devices};

on_both_devices!(
    gradients_worked_by_hand_come_out,
    a_transposed_convolution_scatters_each_input,
    every_pass_passes_its_check,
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

fn a_transposed_convolution_scatters_each_input(bench: &Bench) {
    bench.write("x.npy", npy_f32("1, 1, 2", &[1.0, 10.0]));
    bench.write("w.npy", npy_f32("1, 1, 3", &[1.0, 2.0, 3.0]));
    bench.write("b.npy", npy_f32("1,", &[-2.0]));
    let result = |flags| bench.result(&format!("--transposed --input x.npy --filter w.npy --stride 2 {flags}"));
    assert_eq!(result(""), (vec![1, 1, 5], vec![1.0, 2.0, 13.0, 20.0, 30.0]));
    assert_eq!(result("--padding 1 --output-padding 1").1, [2.0, 13.0, 20.0, 30.0]);
    assert_eq!(result("--bias b.npy --activation relu").1, [0.0, 0.0, 11.0, 18.0, 28.0]);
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
