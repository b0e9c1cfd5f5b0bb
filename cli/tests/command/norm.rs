//! `warpweft norm`.

use crate::support::{Bench, npy_f32, on_both_devices};

on_both_devices!(a_file_is_normalised, every_result_of_both_passes_is_checked);

fn a_file_is_normalised(bench: &Bench) {
    bench.write("x.npy", npy_f32("2, 1, 2", &[3.0, 7.0, 7.0, 3.0]));
    bench.text(
        "norm --input x.npy --epsilon 0 --activation leaky-relu:0.5 --residual x.npy --residual-last --out y.npy",
    );
    assert_eq!(bench.load::<f32>("y.npy"), (vec![2, 1, 2], vec![2.5, 8.0, 8.0, 2.5]));
}

fn every_result_of_both_passes_is_checked(bench: &Bench) {
    let layer = "norm --input 3x8x7x7 --weight 8 --bias 8 --residual 3x8x7x7 --dtype bf16";
    let (running, gradients) =
        ("--running-mean 8 --running-variance 8", ["bias_gradient", "residual_gradient", "weight_gradient"]);
    for (flags, others) in [
        (format!("{running} --layout nhwc"), &["inverse_deviation", "mean", "running_mean", "running_variance"][..]),
        (format!("{running} --inference --pass backward --activation relu"), &gradients),
        ("--groups 2 --pass backward --activation silu".into(), &gradients),
        ("--filter 8x8x3x3 --padding 1 --layout nhwc".into(), &["convolution", "inverse_deviation", "mean"]),
        (format!("{running} --inference --filter 8x8x1x1"), &["convolution", "inverse_deviation", "mean"]),
    ] {
        let report = bench.json(&format!("{layer} {flags}"));
        let checks = report["other_checks"].as_object().unwrap();
        assert_eq!(checks.keys().collect::<Vec<_>>(), others);
        assert!(checks.values().chain([&report["check"]]).all(|check| check["passed"] == true));
    }
}

#[test]
fn bad_requests_are_refused() {
    for (flags, cause) in [
        ("--input 6", "must have a batch and channels"),
        ("--input 2x0x5", "--input is 2x0x5, which has no values"),
        ("--input 2x6x5 --groups 4", "there are 4 groups, but their number must divide the 6 channels"),
        ("--input 2x6x5 --weight 5", "the weight is 5, but must be 6"),
        ("--input 2x6x5 --inference", "--running-mean"),
        ("--input 2x6x5 --epsilon=-1", "--epsilon is -1"),
        ("--input 2x6x5 --stride 2", "--filter"),
        ("--input 2x6x5 --filter 4x5x1", "takes 5 channels"),
        ("--input 2x6x5 --filter 4x6x1 --weight 6", "the weight is 6, but must be 4"),
        ("--input 2x6x5 --filter 4x6x1 --pass backward", "only --pass forward takes it"),
        ("--input 2x6x5 --grad 2x6x5", "only --pass backward takes it"),
        ("--input 2x6x5 --groups 2 --pass backward --workspace-limit 0", "--workspace-limit is 0 bytes"),
    ] {
        Bench::emulated().fails("norm", flags, 2, cause);
    }
}
