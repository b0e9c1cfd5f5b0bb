//! Runs that succeed, and what they report.

use serde_json::{Value, json};

use crate::support::{Bench, npy_f32, on_both_devices};

on_both_devices!(
    sums_worked_by_hand_come_out_in_either_layout,
    every_type_layout_and_rank_passes_its_check,
    empty_tensors_are_legal,
    tuning_chooses_the_fastest_that_it_timed,
    only_a_gpu_has_a_speed,
);

/// A layer with few tiles and a long reduction, which the Hopper kernel may split through a workspace.
const DEEP_LAYER: &str = "conv --input 1x512x7x7 --filter 64x512x3x3 --padding 1 --layout nhwc --dtype bf16";

fn numbers(list: &Value, key: &str) -> Vec<f64> {
    list.as_array().unwrap().iter().filter_map(|item| item[key].as_f64()).collect()
}

fn sums_worked_by_hand_come_out_in_either_layout(bench: &Bench) {
    bench.write("x.npy", npy_f32("1, 2, 1, 3", &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    bench.write("w.npy", npy_f32("2, 2, 1, 2", &[1000.0, 100.0, 10.0, 1.0, 1.0, 0.0, 0.0, -1.0]));
    bench.write("b.npy", npy_f32("1, 2, 1, 1", &[-1300.0, 5.0]));
    bench.write("s.npy", npy_f32("2,", &[2.0, 2.0]));
    for layout in ["nchw", "nhwc"] {
        let result = |flags| bench.result(&format!("--input x.npy --filter w.npy --layout {layout} {flags}"));
        assert_eq!(result(""), (vec![1, 2, 1, 2], vec![1245.0, 2356.0, -4.0, -4.0]));
        assert_eq!(result("--bias b.npy --activation relu").1, [0.0, 1056.0, 1.0, 1.0]);
        assert_eq!(result("--scale s.npy --bias b.npy --activation leaky-relu:0.5").1, [1190.0, 3412.0, -1.5, -1.5]);
        assert_eq!(result("--padding 0x1:0 --stride 1x2").1, [104.0, 2356.0, -4.0, -4.0]);
        assert_eq!(result("--padding same").1, [1245.0, 2356.0, 3060.0, -4.0, -4.0, 3.0]);
        assert_eq!(result("--dilation 2"), (vec![1, 2, 1, 1], vec![1346.0, -5.0]));
    }
}

fn every_type_layout_and_rank_passes_its_check(bench: &Bench) {
    let problems = [
        ("--input 2x6x50 --filter 8x3x5 --groups 2 --dilation 2 --bias 8 --activation silu", json!([2, 8, 42])),
        ("--input 1x16x9x9 --filter 24x16x3x3 --padding 1 --bias 24 --activation gelu", json!([1, 24, 9, 9])),
        (
            "--input 2x4x40 --filter 6x4x3 --scale 6 --bias 2x6 --residual 2x6x38 --residual-last --activation elu",
            json!([2, 6, 38]),
        ),
        ("--input 1x3x5x9x9 --filter 8x3x2x3x3 --stride 1x2x2 --padding 0:1x1x1", json!([1, 8, 5, 5, 5])),
    ];
    for (problem, output) in problems {
        for (dtype, tolerance) in [("bf16", 2.5e-3), ("f16", 3e-4), ("f32", 1e-5), ("f64", 1e-13)] {
            for layout in ["nchw", "nhwc"] {
                let report = bench.json(&format!("conv {problem} --dtype {dtype} --layout {layout}"));
                let (check, error) = (&report["check"], report["check"]["norm_error"].as_f64().unwrap());
                assert!(report["problem"]["output"] == output && report["problem"]["dtype"] == dtype, "{report}");
                assert!(check["passed"] == true && check["checked"] == check["elements"], "{report}");
                assert!(error > 0.0 && error < tolerance, "{report}");
            }
        }
    }
}

fn empty_tensors_are_legal(bench: &Bench) {
    assert_eq!(bench.result("--input 0x3x8 --filter 4x3x3 --tune"), (vec![0, 4, 6], vec![]));
    bench.write("b.npy", npy_f32("2,", &[1.0, 2.0]));
    assert_eq!(bench.result("--input 1x0x2 --filter 2x0x1 --bias b.npy").1, [1.0, 1.0, 2.0, 2.0]);
}

fn tuning_chooses_the_fastest_that_it_timed(bench: &Bench) {
    let report = bench.json("conv --input 1x4x9x9 --filter 8x4x3x3 --tune");
    let times = numbers(&report["plan"]["candidates"], "measured_us");
    assert!(times.len() > 1 && times.is_sorted(), "{report}");
    assert_eq!(report["plan"]["kernel"], report["plan"]["candidates"][0]["kernel"]);
    assert_eq!(report["check"]["passed"], true);
}

fn only_a_gpu_has_a_speed(bench: &Bench) {
    let arguments = "conv --input 2x8x10x10 --filter 4x8x3x3";
    let (speed, on_gpu) = (&bench.json(arguments)["speed"], bench.device == "cuda:0");
    assert_eq!((speed.is_object(), bench.text(arguments).contains("TFLOP/s")), (on_gpu, on_gpu));
    if let Some(time_us) = speed["time_us"].as_f64() {
        let total = |rate: &str, unit: f64| (speed[rate].as_f64().unwrap() * unit * time_us).round();
        assert_eq!(total("tflop_per_s", 1e6), 2.0 * 512.0 * 72.0);
        assert_eq!(total("gb_per_s", 1e3), 4.0 * (1600.0 + 288.0 + 512.0));
    }
}

#[test]
fn a_report_names_the_device_the_kernel_and_the_error() {
    let text = Bench::emulated().text("conv --input 1x2x5x5 --filter 3x2x3x3 --dtype tf32 --device emulated:sm_75");
    for part in ["emulated:sm_75", "-> 1x3x3x3, tf32", "direct, chosen as", "workspace", "norm error"] {
        assert!(text.contains(part), "`{part}` is not in {text}");
    }
}

#[test]
fn random_operands_are_the_same_in_every_run_and_layout() {
    let bench = Bench::emulated();
    let result = |layout| bench.result(&format!("--input 2x3x5 --filter 3x1x1 --groups 3 --layout {layout}")).1;
    let values = result("nchw");
    assert!(values.iter().any(|&value| value < 0.0) && values.iter().any(|&value| value > 0.0));
    assert_eq!(values, result("nhwc"));
}

#[test]
fn a_dry_run_plans_what_no_memory_holds_and_writes_nothing() {
    let bench = Bench::emulated();
    let arguments = "conv --input 4096x512x1024x1024 --filter 512x512x3x3 --dry-run --out y.npy";
    let report = bench.json(arguments);
    assert!(report["check"].is_null() && !bench.folder().join("y.npy").exists());
    assert!(numbers(&report["plan"]["candidates"], "estimated_us").is_sorted());
    let (text, plan) = (bench.text(arguments), &report["plan"]);
    for part in [&plan["candidates"][0]["kernel"], &plan["refusals"][0]["reason"]] {
        assert!(text.contains(part.as_str().unwrap()), "{part} is not in {text}");
    }
}

#[test]
fn a_workspace_limit_turns_candidates_into_refusals() {
    let plan = |flags| {
        Bench::emulated().json(&format!("{DEEP_LAYER} --algorithm implicit-gemm --dry-run {flags}"))["plan"].take()
    };
    let (free, limited) = (plan(""), plan("--workspace-limit 64KiB"));
    let [free, kept] = [&free, &limited].map(|plan| plan["candidates"].as_array().unwrap());
    let (fitting, over): (Vec<_>, Vec<_>) = free.iter().partition(|one| one["workspace_bytes"].as_u64() <= Some(65536));
    assert!(!over.is_empty());
    // A limit also brings candidates of its own, which run in slices.
    assert!(fitting.iter().all(|one| kept.contains(one)));
    assert!(numbers(&limited["candidates"], "workspace_bytes").iter().all(|&bytes| bytes <= 65536.0));
    assert_eq!(limited["refusals"].to_string().matches("the limit is 65536").count(), over.len());
}

#[test]
fn a_large_layer_on_the_general_kernel_gets_a_warning() {
    let (bench, layer) =
        (Bench::emulated(), "conv --input 32x256x56x56 --filter 256x256x3x3 --pass filter --dtype bf16 --dry-run");
    assert!(bench.json(layer)["plan"]["warning"].is_null());
    let cramped = format!("{layer} --workspace-limit 0");
    let warning = bench.json(&cramped)["plan"]["warning"].as_str().unwrap().to_owned();
    assert!(warning.contains("the general kernel") && warning.contains("with a workspace limit of"), "{warning}");
    assert!(bench.text(&cramped).contains(&format!("warning    {warning}")));
}

#[test]
fn an_algorithm_can_be_forced() {
    for (flag, name) in [("direct", "direct"), ("implicit-gemm", "implicit GEMM")] {
        let report = Bench::emulated().json(&format!("{DEEP_LAYER} --algorithm {flag}"));
        assert!(report["plan"]["algorithm"] == name && report["check"]["passed"] == true, "{report}");
    }
}

#[test]
fn info_lists_the_emulator() {
    let bench = Bench::emulated();
    assert_eq!(bench.json("info")["devices"].as_array().unwrap().last().unwrap()["id"], "emulated:sm_90");
    assert!(bench.text("info").contains(env!("CARGO_PKG_VERSION")));
}

#[test]
#[ignore = "needs a GPU and the `cuda` feature"]
fn auto_is_the_gpu_and_a_large_result_is_sampled() {
    let bench = Bench::on("auto");
    assert_eq!(bench.json("info")["auto"], "cuda:0");
    let report = bench.json("conv --input 32x128x56x56 --filter 128x128x3x3 --padding 1 --layout nhwc --dtype bf16");
    assert_eq!(report["device"]["id"], "cuda:0");
    assert!(report["check"]["checked"].as_u64() < report["check"]["elements"].as_u64(), "{report}");
}
