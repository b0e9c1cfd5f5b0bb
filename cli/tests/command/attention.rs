//! `warpweft attention` and `warpweft spmm`.

use crate::support::{Bench, npy, npy_f32, on_both_devices};

on_both_devices!(
    a_row_attends_to_its_entries,
    every_result_of_both_passes_is_checked,
    a_mask_runs_on_tiles,
    flags_describe_a_mask,
    each_batch_may_have_its_own_pattern,
    spmm_multiplies_by_the_files_values
);

/// A star of 80 nodes whose edges go both ways, and one more edge, so that it is not its own transpose.
fn write_star(bench: &Bench) {
    bench.write("star.txt", (1..80).map(|node| format!("0 {node}\n{node} 0\n")).collect::<String>() + "3 5\n");
}

fn a_row_attends_to_its_entries(bench: &Bench) {
    bench.write("edges.txt", "0 1\n0 2\n0 2\n2 0\n");
    bench.write("k.npy", npy_f32("3, 4", &[[0.0; 4], [2f32.ln() / 2.0; 4], [0.0; 4]].concat()));
    bench.write("q.npy", npy_f32("3, 4", &[1.0; 12]));
    bench.write("v.npy", npy_f32("3, 1", &[1.0, 12.0, 120.0]));
    // At the default scale of 1/2, the first edge weighs as much as the two repeated ones.
    for (flags, expected) in
        [("", [66.0, 0.0, 1.0]), ("--scale 0", [84.0, 0.0, 1.0]), ("--transpose-pattern", [120.0, 1.0, 1.0])]
    {
        bench.text(&format!("attention --pattern edges.txt --q q.npy --k k.npy --v v.npy {flags} --out y.npy"));
        let (shape, results) = bench.load::<f32>("y.npy");
        assert_eq!(shape, [3, 1]);
        assert!(results.iter().zip(expected).all(|(result, expected)| (result - expected).abs() < 1e-3), "{results:?}");
    }
}

fn every_result_of_both_passes_is_checked(bench: &Bench) {
    write_star(bench);
    for operands in [
        "--q 4x80x16 --k 2x80x16 --v 2x80x8 --bias 159 --dtype bf16",
        "--q 80x2x5 --k 80x5 --v 80x5 --bias 159x2 --heads-axis 1 --dropout 0.5 --seed 7",
        "--q 80x2x1 --k 80x2x1 --v 80x2x8 --bias 159 --heads-axis 1 --negative-slope 0.2 --dtype f16",
    ] {
        for (pass, others) in [("forward", &[][..]), ("backward", &["bias_gradient", "key_gradient", "value_gradient"])]
        {
            let report = bench.json(&format!("attention --pattern star.txt {operands} --pass {pass}"));
            let checks = report["other_checks"].as_object().unwrap();
            assert_eq!(checks.keys().collect::<Vec<_>>(), others);
            assert!(checks.values().chain([&report["check"]]).all(|check| check["passed"] == true));
        }
    }
}

fn a_mask_runs_on_tiles(bench: &Bench) {
    let causal: Vec<_> = (0..70 * 70).map(|place| u8::from(place % 70 <= place / 70)).collect();
    bench.write("mask.npy", npy("|b1", "70, 70", &causal));
    let operands = "--pattern mask.npy --q 70x2x32 --k 70x32 --v 70x32 --heads-axis 1 --algorithm tiles";
    for pass in ["forward", "backward"] {
        let report = bench.json(&format!("attention {operands} --dtype bf16 --pass {pass}"));
        assert_eq!((&report["plan"]["algorithm"], &report["check"]["passed"]), (&"tiles".into(), &true.into()));
    }
    bench.fails("attention", operands, 1, "none of its kernels takes f32");
}

fn flags_describe_a_mask(bench: &Bench) {
    bench.write("v.npy", npy_f32("6, 1", &[1.0, 3.0, 5.0, 7.0, 21.0, 99.0]));
    for (flags, expected) in [
        ("--causal", [1.0, 2.0]),
        ("--window 1", [2.0, 3.0]),
        ("--causal --window 0,9 --global-tokens 1 --query-offset 3", [4.0, 11.0]),
        ("--window 0,1 --query-offset -1", [1.0, 2.0]),
    ] {
        bench.text(&format!("attention {flags} --q 2x4 --k 6x4 --v v.npy --scale 0 --out y.npy"));
        let results = bench.load::<f32>("y.npy").1;
        assert!(results.iter().zip(expected).all(|(result, expected)| (result - expected).abs() < 1e-3), "{results:?}");
    }
    let operands = "--q 2x70x16 --k 90x16 --v 90x16 --dtype bf16";
    for flags in ["--causal --algorithm tiles", "--window 3 --global-tokens 1,2 --dropout 0.5"] {
        assert_eq!(bench.json(&format!("attention {flags} {operands} --pass backward"))["check"]["passed"], true);
    }
    for (flags, cause) in [
        ("", "--pattern"),
        ("--causal --pattern v.npy", "cannot be used with"),
        ("--causal --global-tokens 1", "--window"),
        ("--window 1,2,3", "give one count, or two"),
    ] {
        bench.fails("attention", &format!("{flags} {operands}"), 2, cause);
    }
}

fn each_batch_may_have_its_own_pattern(bench: &Bench) {
    bench.write("a.txt", "0 1\n1 0\n1 1\n");
    bench.write("b.txt", "0 0\n1 1\n");
    bench.write("v.npy", npy_f32("2, 2, 1", &[1.0, 3.0, 10.0, 30.0]));
    let both = "--pattern a.txt --pattern b.txt";
    bench.text(&format!("attention {both} --q 2x2x4 --k 2x2x4 --v v.npy --scale 0 --out y.npy"));
    let results = bench.load::<f32>("y.npy").1;
    assert!(
        results.iter().zip([3.0, 2.0, 10.0, 30.0]).all(|(result, mean)| (result - mean).abs() < 1e-3),
        "{results:?}"
    );
    for operands in ["--q 6x2x8 --bias 5", "--q 6x2x8 --bias 3x5 --dropout 0.5", "--q 2x6x8 --bias 5x3 --heads-axis 1"]
    {
        let report = bench.json(&format!("attention {both} {operands} --k 2x2x8 --v 2x2x8 --pass backward"));
        assert_eq!((&report["problem"]["patterns"], &report["check"]["passed"]), (&2.into(), &true.into()));
    }
    bench.fails("attention", &format!("{both} --q 2x2x8 --k 2x8 --v 2x8"), 2, "must divide the 1 key heads");
    bench.fails("spmm", &format!("{both} --dense 2x8"), 2, "cannot be used multiple times");
}

fn spmm_multiplies_by_the_files_values(bench: &Bench) {
    bench.write("m.mtx", "%%MatrixMarket matrix coordinate real general\n2 3 3\n1 1 10\n1 3 1\n1 3 1\n");
    bench.write("x.npy", npy_f32("3, 2, 1", &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    bench.text("spmm --pattern m.mtx --dense x.npy --heads-axis 1 --out y.npy");
    assert_eq!(bench.load::<f32>("y.npy"), (vec![2, 2, 1], vec![20.0, 32.0, 0.0, 0.0]));
    write_star(bench);
    for dense in ["80x24 --dtype f16", "3x80x5 --dtype f64"] {
        assert_eq!(bench.json(&format!("spmm --pattern star.txt --dense {dense}"))["check"]["passed"], true);
    }
    let report = bench.json("spmm --pattern m.mtx --dense 3x8 --algorithm implicit-gemm --strict");
    assert!(report["check"]["passed"] == true && report["plan"].to_string().contains("spmm_densify_f32"), "{report}");
}

#[test]
fn a_dry_run_only_plans_and_refusals_name_their_cause() {
    let bench = Bench::emulated();
    write_star(&bench);
    for command in ["attention --q 80x8 --k 80x8 --v 80x8", "spmm --dense 80x8"] {
        let report = bench.json(&format!("{command} --pattern star.txt --dry-run"));
        assert!(report["check"].is_null() && report["plan"]["candidates"].as_array().unwrap().len() > 1);
    }
    bench.fails("spmm", "--pattern star.txt --dense 81x8", 2, "--dense has the shape 81x8, but must be 80 x depth");
    for (flags, cause) in [
        ("--q 80x8 --k 80x4 --v 80x8", "is 8 in Q but 4 in K"),
        ("--q 80x2x8 --k 80x8 --v 80x8", "try --heads-axis 1"),
        ("--q 3x80x8 --k 2x80x8 --v 2x80x8", "must divide the 3 heads"),
        ("--q 2x80x8 --k 2x80x8 --v 80x8", "K has 2 heads and V has 1"),
        ("--q 80x8 --k 80x8 --v 80x300", "the values' depth is 300"),
        ("--q 80x8 --k 80x8 --v 80x8 --bias 80", "the bias is 80, but must be 159 or 1x159"),
        ("--q 80x8 --k 80x8 --v 80x8 --negative-slope 0.2", "it must be 1"),
        ("--q 80x8 --k 80x8 --v 80x8 --scale nan", "the scale is NaN"),
        ("--q 80x8 --k 80x8 --v 80x8 --dtype f64", "takes bf16, f16 or f32"),
        ("--q 80x8 --k 80x8 --v 80x8 --algorithm implicit-gemm", "is for spmm only"),
        ("--q 80x8 --k 80x8 --v 80x8 --grad 80x8", "--grad needs --pass backward"),
        ("--q 80x8 --k 80x8 --v 80x8 --grad 80x4 --pass backward", "must have the output's, 80x8"),
    ] {
        bench.fails("attention", &format!("--pattern star.txt {flags}"), 2, cause);
    }
}
