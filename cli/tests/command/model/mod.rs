//! `warpweft model`: its table and its files, from lists of layers. [`onnx`] has the models.

mod graph;
mod onnx;

use serde_json::{Value, json};

use crate::support::{Bench, assert_failed, on_both_devices};

on_both_devices!(each_distinct_layer_and_pass_is_checked);

const LAYERS: &str = "name,n,c,k,input,filter,stride,padding,groups,transposed,bias,residual,activation,count
stem,2,3,8,9x9,3x3,2x2,1x1,1,,yes,,relu,1
block,2,8,8,5x5,3x3,1x1,1x1,8,,,yes,,2
up,2,8,4,5,4,2,1,2,yes,,,,1
again,2,8,8,5x5,3,1,1,8,no,no,yes,none,1
";

fn with_layers(bench: Bench) -> Bench {
    bench.write("layers.csv", LAYERS);
    bench
}

/// One key of each item of the report's `layers`.
fn each(report: &Value, key: &str) -> Value {
    report["layers"].as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

fn each_distinct_layer_and_pass_is_checked(bench: &Bench) {
    bench.write("layers.csv", LAYERS);
    let report = bench.json("model layers.csv --pass all --dtype bf16 --layout nhwc");
    assert_eq!(each(&report, "layer"), json!([1, 1, 1, 2, 2, 2, 3, 3, 3]));
    assert_eq!(each(&report, "count"), json!([1, 1, 1, 3, 3, 3, 1, 1, 1]));
    let rows = report["layers"].as_array().unwrap();
    assert!(rows.iter().all(|row| row["check"]["passed"] == true), "{report}");
    assert_eq!((&rows[3]["names"], &rows[3]["residual"]), (&json!(["block", "again"]), &json!(true)));
    assert_eq!((&rows[6]["filter"], &rows[6]["output"]), (&json!([8, 2, 4]), &json!([2, 4, 10])));

    let is_gpu = bench.device.starts_with("cuda");
    assert!(report["measured"] == is_gpu && rows.iter().all(|row| row["speed"].is_object() == is_gpu), "{report}");
    let total: f64 = rows.iter().map(|row| row["time_us"].as_f64().unwrap() * row["count"].as_f64().unwrap()).sum();
    assert!((report["total"]["time_us"].as_f64().unwrap() / total - 1.0).abs() < 1e-9, "{report}");
    assert_eq!(each(&bench.json("model layers.csv --pass bias"), "names"), json!([["stem"]]));
}

#[test]
fn the_limit_is_the_slower_of_the_cards_arithmetic_and_its_memory() {
    let bench = Bench::on("emulated:t4");
    bench.write("layers.csv", "n,c,k,input,filter,stride\n8,512,512,34x34,3,1\n8,8,8,512x512,1,2\n");
    let report = bench.json("model layers.csv --dry-run --dtype f16");
    // NVIDIA gives a T4 65 TFLOP/s and 320 GB/s. A 1×1 filter of stride 2 reads a quarter of its input.
    let expected = [2.0 * 8192.0 * 512.0 * 4608.0 / 65.1e6, 2.0 * 2.0 * 64.0 * 65536.0 / 320e3];
    assert_eq!(each(&report, "limited_by"), json!(["compute", "memory"]));
    for (row, expected) in expected.into_iter().enumerate() {
        assert!((report["layers"][row]["limit_us"].as_f64().unwrap() / expected - 1.0).abs() < 0.01, "{report}");
    }
}

#[test]
fn a_list_as_people_save_it_gives_the_same_layers() {
    let bench = with_layers(Bench::emulated());
    let clean = bench.json("model layers.csv --dry-run")["layers"].clone();
    let tabbed = format!("\u{feff}{}", LAYERS.replace(',', "\t"));
    for saved in [
        format!("\u{feff}{}", LAYERS.replace('\n', "\r\n")).into_bytes(),
        format!("sep=;\n{}\n;;;\n", LAYERS.replace(',', ";")).into_bytes(),
        format!("My layers\n\n{}# the end", LAYERS.replace(',', " , ").replace("yes", "TRUE")).into_bytes(),
        LAYERS.replace("name,n,c,k", "Name,N,C,K").replace('\n', "\r").into_bytes(),
        LAYERS.replace(",1\n", ",1.0\n").into_bytes(),
        LAYERS.replace("up,", "# off,1,4,8,8x8,3,\"unclosed\rup,").into_bytes(),
        tabbed.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        bench.write("saved.csv", saved);
        assert_eq!(bench.json("model saved.csv --dry-run")["layers"], clean);
    }
    assert_eq!(bench.json("model layers.csv --dry-run --batch 7")["layers"][0]["input"], json!([7, 3, 9, 9]));
}

#[test]
fn a_bad_file_or_flag_is_refused_with_its_cause() {
    let bench = with_layers(Bench::emulated());
    for (from, to, cause) in [
        ("name,n,", "name,batch,", "its header lacks n:"),
        ("stride", "filter", "two columns named filter"),
        ("9x9", "9xq", "line 2: the column input: `q` is not a whole number"),
        ("9x9", "9,9", "line 2: it has 15 cells"),
        ("1,2,yes", "1,3,yes", "line 4: 3 groups do not divide 4 channels"),
        ("relu", "mish", "`mish` is not one of relu, silu, gelu"),
        ("5x5,3x3", "5x5,9x9", "line 3:"),
        (&LAYERS[LAYERS.find("stem").unwrap()..], "", "has no convolution"),
    ] {
        bench.write("bad.csv", LAYERS.replace(from, to));
        assert_failed(bench.command("model bad.csv"), 1, cause);
    }
    bench.write("plain.csv", "n,c,k,input,filter\n1,2,2,8,3");
    for (flags, status, cause) in [
        ("plain.csv --pass bias", 2, "no layer has a bias"),
        ("model.pt", 2, "torch.onnx.export"),
        ("absent.onnx", 1, "cannot read the model from absent.onnx"),
        ("layers.csv --input-shape 1x3x8x8", 2, "--input-shape is for ONNX"),
        ("layers.csv --plot chart.png", 2, "--plot is chart.png, but must end in .svg"),
        ("layers.csv --plot absent/chart.svg", 1, "there is no folder"),
        ("layers.csv --out layers.csv", 2, "--out would replace the model"),
    ] {
        assert_failed(bench.command(&format!("model {flags}")), status, cause);
    }
}

#[test]
fn a_row_that_fails_spares_the_others_and_the_files() {
    let bench = with_layers(Bench::emulated());
    let output =
        bench.command("model layers.csv --algorithm winograd --json --out o.csv --plot p.svg").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let passed =
        each(&report, "check").as_array().unwrap().iter().map(|check| check["passed"] == true).collect::<Vec<_>>();
    assert_eq!((passed, output.status.code()), (vec![false, true, false], Some(1)));
    assert!(String::from_utf8_lossy(&output.stderr).contains("2 of the 3 rows failed. The first is layer 1, forward"));
    assert_eq!(std::fs::read_dir(bench.folder()).unwrap().count(), 1);
}

#[test]
fn the_files_keep_a_users_text_as_text() {
    let bench = Bench::emulated();
    bench.write("<a&b>.csv", LAYERS.replace("stem", "\"=SUM(A1,\u{1b}[2J)\""));
    let table = bench.text("model <a&b>.csv --out table.csv --plot chart.svg");
    assert!(!table.contains('\u{1b}') && table.contains("s2 p1 bias relu"), "{table}");

    let [csv, svg] = ["table.csv", "chart.svg"].map(|name| String::from_utf8(bench.read(name)).unwrap());
    assert!(csv.lines().nth(1).unwrap().starts_with("\"'=SUM(A1,\u{fffd}[2J)\",2,3,8,9x9,3x3,"), "{csv}");
    assert!(svg.contains("&lt;a&amp;b&gt;.csv") && svg.matches("<circle").count() == 3 + 1, "{svg}");
    // The table is itself a list of layers.
    let [first, second] = ["<a&b>.csv", "table.csv"].map(|name| bench.json(&format!("model {name} --dry-run")));
    assert!(["plan", "count", "output"].iter().all(|key| each(&first, key) == each(&second, key)));
}
