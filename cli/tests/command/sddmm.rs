//! `warpweft sddmm`: its results, its files and its refusals.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use crate::support::{Bench, npy_f32, on_both_devices};

on_both_devices!(
    products_worked_by_hand_come_out_sorted,
    batches_share_the_values_and_a_single_matrix,
    a_matrix_market_result_reads_back,
    every_type_passes_its_check_on_a_graph_and_a_mask,
    no_entries_no_depth_and_no_batches_are_legal,
    tuning_is_recalled_from_its_cache,
    processes_that_tune_at_once_end_with_one_winner,
    tiny_operands_times_huge_ones_pass_the_check,
    the_report_has_the_planning_time_and_on_a_gpu_the_speed,
);

const SMALL: &str = "--pattern p.mtx --a a.npy --b b.npy";
/// Tebibytes of each operand.
const HUGE: &str = "--pattern p.mtx --a 1048576x3x1048576 --b 1048576x4x1048576";

fn mtx(kind: &str, body: &str) -> String {
    format!("%%MatrixMarket matrix coordinate {kind}\n{body}\n")
}

/// A square pattern file with the entries that `has`.
fn square(side: usize, has: impl Fn(usize, usize) -> bool) -> String {
    let all = (0..side).flat_map(|row| (0..side).map(move |column| (row, column)));
    let lines: Vec<_> = all.filter(|&(i, j)| has(i, j)).map(|(i, j)| format!("{} {}", i + 1, j + 1)).collect();
    mtx("pattern general", &format!("{side} {side} {}\n{}", lines.len(), lines.join("\n")))
}

/// Writes the files of [`SMALL`]. The pattern is unsorted, and has an empty row, a duplicate and a stored zero. Sorted,
/// its values are 2, 0, −1 and 4, and the products at them are 21, 1, 6 and 11.
fn write_small(bench: &Bench) {
    bench.write("p.mtx", mtx("real general", "3 4 5\n3 3 1.5\n1 4 0\n3 4 4\n1 1 2\n3 3 -2.5"));
    bench.write("a.npy", npy_f32("3, 2", &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    bench.write("b.npy", npy_f32("4, 2", &[1.0, 10.0, f32::NAN, f32::NAN, 0.0, 1.0, 4.0, -1.5]));
}

#[track_caller]
fn result(bench: &Bench, flags: &str) -> (Vec<u64>, Vec<f32>) {
    bench.text(&format!("sddmm {flags} --out y.npy"));
    bench.load("y.npy")
}

fn products_worked_by_hand_come_out_sorted(bench: &Bench) {
    write_small(bench);
    for (flags, values) in [
        ("", [21.0, 1.0, 6.0, 11.0]),
        ("--alpha -5e-1", [-10.5, -0.5, -3.0, -5.5]),
        ("--beta 10", [41.0, 1.0, -4.0, 51.0]),
        ("--scale-by-values", [42.0, 0.0, -6.0, 44.0]),
        ("--alpha 2 --beta -1 --scale-by-values --dtype bf16", [82.0, 0.0, -11.0, 84.0]),
    ] {
        assert_eq!(result(bench, &format!("{SMALL} {flags}")), (vec![4], values.into()), "{flags}");
    }
}

fn batches_share_the_values_and_a_single_matrix(bench: &Bench) {
    bench.write("p.mtx", mtx("integer skew-symmetric", "2 2 1\n2 1 3"));
    bench.write("two.npy", npy_f32("2, 2, 1", &[1.0, 2.0, 3.0, 5.0]));
    bench.write("one.npy", npy_f32("1, 2, 1", &[10.0, 100.0]));
    bench.write("plain.npy", npy_f32("2, 1", &[10.0, 100.0]));
    let result = |flags| result(bench, &format!("--pattern p.mtx {flags}"));
    assert_eq!(result("--a two.npy --b two.npy --beta 1"), (vec![2, 2], vec![-1.0, 5.0, 12.0, 18.0]));
    assert_eq!(result("--a two.npy --b plain.npy --scale-by-values").1, [-300.0, 60.0, -900.0, 150.0]);
    assert_eq!(result("--a one.npy --b two.npy"), (vec![2, 2], vec![20.0, 100.0, 50.0, 300.0]));
    assert_eq!(result("--a plain.npy --b one.npy"), (vec![1, 2], vec![1000.0, 1000.0]));
}

fn a_matrix_market_result_reads_back(bench: &Bench) {
    write_small(bench);
    bench.text(&format!("sddmm {SMALL} --out y.MTX"));
    assert_eq!(bench.read("y.MTX"), mtx("real general", "3 4 4\n1 1 21.0\n1 4 1.0\n3 3 6.0\n3 4 11.0").as_bytes());

    let mut zipped = GzEncoder::new(Vec::new(), Compression::fast());
    zipped.write_all(&bench.read("y.MTX")).unwrap();
    bench.write("y.mtx.gz", zipped.finish().unwrap());
    assert_eq!(result(bench, "--pattern y.mtx.gz --depth 0 --beta 1").1, [21.0, 1.0, 6.0, 11.0]);
}

fn every_type_passes_its_check_on_a_graph_and_a_mask(bench: &Bench) {
    bench.write("graph.mtx", square(300, |row, column| row == 7 || (31 * row + 17 * column) % 293 == 0));
    bench.write("mask.mtx", square(200, |row, column| column <= row));
    for dtype in ["bf16", "f16", "tf32", "f32", "f64"] {
        for flags in ["graph.mtx --depth 33", "mask.mtx --a 2x200x64 --b 200x64 --alpha 0.3 --beta 0.7"] {
            let report = bench.json(&format!("sddmm --pattern {flags} --dtype {dtype}"));
            let check = &report["check"];
            assert!(check["passed"] == true && check["checked"] == check["elements"], "{report}");
            assert_eq!(report["problem"]["dtype"], dtype);
        }
    }
}

fn no_entries_no_depth_and_no_batches_are_legal(bench: &Bench) {
    bench.write("none.mtx", mtx("real general", "0 4 0"));
    assert_eq!(result(bench, "--pattern none.mtx --depth 8 --beta 1 --scale-by-values"), (vec![0], vec![]));
    bench.write("identity.mtx", square(5, |row, column| row == column));
    assert_eq!(result(bench, "--pattern identity.mtx --depth 0 --alpha 0.6 --beta 0.2").1, [0.2; 5]);
    assert_eq!(result(bench, "--pattern identity.mtx --a 0x5x8 --b 5x8"), (vec![0, 5], vec![]));
}

fn the_report_has_the_planning_time_and_on_a_gpu_the_speed(bench: &Bench) {
    write_small(bench);
    let report = bench.json(&format!("sddmm {SMALL}"));
    for step in ["validation_us", "analysis_us", "building_us"] {
        assert!(report["plan"]["planning"][step].as_f64() > Some(0.0), "{report}");
    }
    assert_eq!(report["speed"].is_null(), report["device"]["emulated"] == true);
    let text = bench.text(&format!("sddmm {SMALL}"));
    for part in ["3x2 * 4x2 -> 4, f32", "4 entries of 3x4", "ms to build the plan", "passed, on all 4"] {
        assert!(text.contains(part), "{text}");
    }
}

fn tiny_operands_times_huge_ones_pass_the_check(bench: &Bench) {
    bench.write("p.mtx", square(32, |_, _| true));
    bench.write("a.npy", npy_f32("32, 8", &[1e-36; 256]));
    bench.write("b.npy", npy_f32("32, 8", &[1e30; 256]));
    for flags in ["gather", "tiles", "tiles --dtype tf32", "tiles --dtype bf16"] {
        let values = result(bench, &format!("{SMALL} --algorithm {flags}")).1;
        assert!(values.iter().all(|value| (7.9e-6..8.1e-6).contains(value)), "{flags}: {values:?}");
    }
}

fn processes_that_tune_at_once_end_with_one_winner(bench: &Bench) {
    write_small(bench);
    let tune = || bench.json(&format!("sddmm {SMALL} --tune --tuning-cache times"))["plan"]["candidates"].take();
    let rankings = std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(tune)).map(|it| it.join().unwrap()));
    assert!(rankings[0][0]["measured_us"].is_f64() && rankings.iter().all(|it| *it == rankings[0]), "{rankings:?}");
}

fn tuning_is_recalled_from_its_cache(bench: &Bench) {
    write_small(bench);
    let [first, second] = [(); 2].map(|()| bench.json(&format!("sddmm {SMALL} --tune --tuning-cache times")));
    assert!(first["plan"]["candidates"][0]["measured_us"].is_f64(), "{first}");
    assert_eq!(first["plan"]["candidates"], second["plan"]["candidates"]);
    assert!(second["notes"].to_string().contains("the measured times come from times"), "{second}");
}

#[test]
fn a_dry_run_lists_the_candidates_and_allocates_no_operand() {
    let bench = Bench::emulated();
    write_small(&bench);
    let report = bench.json(&format!("sddmm {HUGE} --dry-run --out y.npy"));
    assert_eq!(report["problem"]["output"], json!([1 << 20, 4]));
    assert!(report["check"].is_null() && report["plan"]["planning"]["building_us"].is_null(), "{report}");
    assert!(!bench.folder().join("y.npy").exists());
    let text = bench.text(&format!("sddmm {HUGE} --dry-run"));
    assert!(text.contains("\ncandidates ") && text.contains("\nrefusals "), "{text}");
    bench.fails("sddmm", HUGE, 1, "out of memory: the tensors and the emulator's copies need 56.0 TiB");
}

#[test]
fn values_are_refused_or_noted_only_if_they_are_used() {
    let bench = Bench::emulated();
    bench.write("complex.mtx", mtx("complex hermitian", "2 2 1\n2 1 1 -1"));
    assert_eq!(result(&bench, "--pattern complex.mtx --depth 4").0, [2]);
    for flag in ["--beta 1", "--scale-by-values"] {
        bench.fails("sddmm", &format!("--pattern complex.mtx --depth 4 {flag}"), 1, "the values are complex");
    }

    bench.write("large.mtx", mtx("real general", "1 2 2\n1 1 1e5\n1 2 1"));
    let notes = |flags| bench.json(&format!("sddmm --pattern large.mtx --depth 4 --dtype f16 {flags}"))["notes"].take();
    assert_eq!(notes(""), json!([]));
    assert_eq!(notes("--beta 1"), json!(["1 of the pattern's values are too large for f16, and are now infinite"]));
}

#[test]
fn illegal_flags_and_sizes_are_bad_usage() {
    let bench = Bench::emulated();
    write_small(&bench);
    for (flags, cause) in [
        ("", "--depth"),
        ("--a 3x2", "--b <OPERAND>"),
        ("--b 4x2", "--a <OPERAND>"),
        ("--a 3x2 --b 4x2 --depth 2", "cannot be used with"),
        ("--b 4x2 --depth 2", "cannot be used with"),
        ("--depth -1", "`-1` is not a whole number"),
        ("--depth 4294967296", "the depth is 4294967296"),
        ("--a 4x2 --b 4x2", "A has the shape 4x2, but must be 3 x depth"),
        ("--a 3x2 --b 2x4", "as the pattern has 4 columns"),
        ("--a 1x1x3x2 --b 4x2", "A has the shape 1x1x3x2"),
        ("--a 3x2 --b 4x5", "is 2 in A but 5 in B"),
        ("--a 2x3x2 --b 3x4x2", "A has 2 batches and B has 3"),
        ("--a 18446744073709551615x3x2 --b 4x2", "overflow 63 bits"),
        ("--depth 2 --alpha nan", "a factor is a finite number"),
        ("--depth 2 --beta 1e39", "--beta is 1e39, but must be 0 or in the normal range of f32"),
        ("--depth 2 --alpha 1e-50", "--alpha is 1e-50"),
        ("--depth 2 --out y.txt", "must end in .npy or .mtx"),
        ("--a 2x3x2 --b 4x2 --out y.mtx", "the result has 2 batches, but a .mtx file holds one matrix"),
    ] {
        bench.fails("sddmm", &format!("--pattern p.mtx {flags}"), 2, cause);
    }
}

#[test]
fn a_file_that_cannot_be_read_is_named() {
    let bench = Bench::emulated();
    write_small(&bench);
    bench.write("bad.mtx", mtx("pattern general", "2 2 2\n1 1\n1 3"));
    bench.fails("sddmm", "--pattern bad.mtx --depth 2", 1, "from bad.mtx: line 4: the column is 3");
    bench.fails("sddmm", "--pattern absent.mtx --depth 2", 1, "cannot read the pattern from absent.mtx");
    bench.fails("sddmm", "--pattern p.mtx --a a.npy --b absent.npy", 1, "cannot read the matrix B from absent.npy");
}
