//! `warpweft causal`.

use crate::support::{Bench, npy_f32, on_both_devices};

on_both_devices!(packed_sequences_start_from_their_states, every_result_of_both_passes_is_checked);

fn packed_sequences_start_from_their_states(bench: &Bench) {
    bench.write("x.npy", npy_f32("1, 1, 5", &[1.0, 2.0, 3.0, 4.0, 5.0]));
    bench.write("w.npy", npy_f32("1, 2", &[10.0, 1.0]));
    bench.write("s.npy", npy_f32("2, 1, 1", &[7.0, 9.0]));
    bench.text("causal --input x.npy --filter w.npy --state s.npy --offsets 0,2,5 --out y.npy");
    assert_eq!(bench.load::<f32>("y.npy"), (vec![1, 1, 5], vec![71.0, 12.0, 93.0, 34.0, 45.0]));
}

fn every_result_of_both_passes_is_checked(bench: &Bench) {
    let layer = "causal --input 2x16x50 --filter 16x1x4 --bias 16 --state 2x16x3 --activation silu --dtype bf16";
    for (flags, others) in [
        ("--layout nhwc --input-strides 2000x1x40", &["final_state"][..]),
        ("--pass backward --input-strides 50x100x1", &["bias_gradient", "filter_gradient", "state_gradient"]),
    ] {
        let report = bench.json(&format!("{layer} {flags}"));
        let checks = report["other_checks"].as_object().unwrap();
        assert_eq!(checks.keys().collect::<Vec<_>>(), others);
        assert!(checks.values().chain([&report["check"]]).all(|check| check["passed"] == true));
        assert_eq!(report["bandwidth_share"].is_number(), report["device"]["emulated"] == false);
    }
}

#[test]
fn a_large_layer_on_the_general_kernels_gets_a_warning() {
    let report = Bench::emulated().json("causal --input 64x5120x4096 --filter 5120x9 --dtype bf16 --dry-run");
    assert!(report["plan"]["warning"].as_str().unwrap().contains("it takes at most 4 taps"), "{report}");
}

#[test]
fn bad_requests_are_refused() {
    for (flags, cause) in [
        ("--input 2x3 --filter 3x2", "--input is 2x3, but must have 3 axes"),
        ("--input 2x3x5 --filter 4x2", "--filter is 4x2, but must be 3xWIDTH"),
        ("--input 2x3x5 --filter 3x2 --state 2x3x2", "the state is 2x3x2, but must be 2x3x1"),
        ("--input 1x3x5 --filter 3x2 --offsets 0,4,2", "the offsets are [0, 4, 2], but must rise"),
        ("--input 2x3x5 --filter 3x2 --offsets 0,5", "the batch is 2"),
        ("--input 2x3x5 --filter 3x2 --input-strides 1x1x1", "--input-strides overlap"),
        ("--input 2x3x5 --filter 3x2 --grad 2x3x5", "--grad needs --pass backward"),
    ] {
        Bench::emulated().fails("causal", flags, 2, cause);
    }
}
