//! ONNX models, with the idioms that PyTorch's exporters write.

use serde_json::{Value, json};

use super::each;
use super::graph::{Graph, function};
use crate::support::{Bench, assert_failed, npy_f32, zip};

const BLOCK: &str = "
    input x n,8,h,w
    weight w 8,8,3,3
    weight b 8
    a = Conv x w b pads=1,1,1,1
    r = Relu a
    c = Conv r w pads=1,1,1,1
    n = BatchNormalization c b b b b
    d = Conv x w pads=1,1,1,1
    s = Add n d
    y = Relu s
    output y";

/// Each step but the first needs a rule that is not the inference library's, or a value that the graph computes.
const SHAPES: &str = "
    input x 1,4,9,10,11
    weight w 4,4,1,1,1
    pooled = MaxPool x kernel_shape=2,2,2 strides=2,2,2 ceil_mode=1
    c1 = Conv pooled w
    floats scales 1,1,2,0.5,1.5
    resized = Resize c1 _ scales
    c2 = Conv resized w
    ints torch_pads 1,2,0,3,0,0,0,0,0,0
    ints pairs -1,2
    ints last -1
    ints before_first -9223372036854775807
    ints zero 0
    p1 = Reshape torch_pads pairs
    p2 = Slice p1 last before_first zero last
    p3 = Transpose p2 perm=1,0
    p4 = Reshape p3 last
    padded = Pad c2 p4 mode=reflect
    c3 = Conv padded w
    size = Shape c3 start=-1
    real = Cast size to=1
    floats five 5
    fifth = Div real five
    rounded = Ceil fifth
    end = Cast rounded to=7
    cut = Slice c3 zero end last
    c4 = Conv cut w
    left,right = Split c4 axis=2
    joined = Concat left right right axis=2
    c5 = Conv joined w";

fn plan(graph: Graph, flags: &str) -> Value {
    let bench = Bench::emulated();
    bench.write("m.onnx", graph.bytes());
    bench.json(&format!("model m.onnx --dry-run {flags}"))
}

/// The epilogue of the first convolution, if these nodes follow it.
fn epilogue(nodes: &str) -> Value {
    let start = "input x 1,4,6\ninput other 1,4,6\nweight w 4,4,1\nweight b 4,1\nfloats k 1\nc = Conv x w";
    let layer = &plan(Graph::parse(&format!("{start}\n{}\noutput y", nodes.replace(';', "\n"))), "")["layers"][0];
    json!([layer["bias"], layer["residual"], layer["activation"]])
}

#[test]
fn the_later_of_two_branches_has_the_residual() {
    let report = plan(Graph::parse(BLOCK), "--input-shape 2x8x5x6");
    assert_eq!(each(&report, "names"), json!([["a"], ["c"], ["d"]]));
    assert_eq!(each(&report, "bias"), json!([true, true, false]));
    assert_eq!(each(&report, "residual"), json!([false, false, true]));
    assert_eq!(each(&report, "activation"), json!(["relu", null, "relu"]));
}

#[test]
fn only_what_nothing_else_reads_is_fused() {
    for (nodes, expected) in [
        ("s = Add b c; t = Add s other; y = Gelu t", json!([true, true, "gelu"])),
        ("g = Sigmoid c; y = Mul c g", json!([false, false, "silu"])),
        ("d = Div c k; e = Erf d; a = Add e k; m = Mul c a; y = Mul m k", json!([false, false, "gelu"])),
        ("d = Div c k; e = Erf d; a = Add e k; h = Mul k a; y = Mul c h", json!([false, false, "gelu"])),
        ("g = Sigmoid c; m = Mul c other; y = Add g m", json!([false, false, null])),
        ("y = Gelu c approximate=tanh", json!([false, false, null])),
        ("y = Relu c; output c", json!([false, false, null])),
        ("r = Relu c; y = Add r other", json!([false, false, "relu"])),
        ("input time 1,4,1; y = Add c time", json!([false, false, null])),
        ("y = Add c c", json!([false, false, null])),
        ("weight row 6; y = Add c row", json!([false, false, null])),
    ] {
        assert_eq!(epilogue(nodes), expected, "{nodes}");
    }
}

#[test]
fn shapes_follow_from_the_inputs_alone() {
    let inputs = json!([[1, 4, 5, 5, 6], [1, 4, 10, 2, 9], [1, 4, 10, 5, 12], [1, 4, 10, 5, 3], [1, 4, 15, 5, 3]]);
    assert_eq!(each(&plan(Graph::parse(SHAPES), ""), "input"), inputs);
}

#[test]
fn a_pad_node_becomes_the_layers_padding_where_it_can() {
    for (nodes, width, mode, [before, after]) in [
        ("ints n 0,0,2,0,0,1; p = Pad x n mode=reflect; y = Conv p w", 8, "reflect", [2, 1]),
        ("ints n -2,1; ints a -1; p = Pad x n _ a mode=edge; y = Conv p w", 8, "replicate", [-2, 1]),
        ("ints n 0,0,0,0,0,0; p = Pad x n mode=reflect; y = Conv p w pads=1,1", 8, "zeros", [1, 1]),
        ("p = Pad x pads=0,0,1,0,0,1 mode=wrap; y = Conv p w", 8, "circular", [1, 1]),
        ("ints n 0,0,2,0,0,0; floats v 0; p = Pad x n v; y = Conv p w pads=1,1", 8, "zeros", [3, 1]),
        ("ints n 0,0,2,0,0,0; floats v 1; p = Pad x n v; y = Conv p w", 10, "zeros", [0, 0]),
        ("ints n 0,0,1,0,0,1; p = Pad x n mode=reflect; y = Conv p w pads=1,1", 10, "zeros", [1, 1]),
        ("ints n 0,0,1,0,0,1; p = Pad x n mode=reflect; y = Conv p w; output p", 10, "zeros", [0, 0]),
        ("ints n 1,0,1,0,0,1; p = Pad x n; y = Conv p w", 10, "zeros", [0, 0]),
    ] {
        let text = format!("input x 1,2,8\nweight w 2,2,3\n{}", nodes.replace(';', "\n"));
        let layer = &plan(Graph::parse(&text), "")["layers"][0];
        let expected = json!([width, mode, {"before": [before], "after": [after]}]);
        assert_eq!(json!([layer["input"][2], layer["padding_mode"], layer["padding"]]), expected, "{nodes}");
    }
}

#[test]
fn automatic_padding_becomes_explicit() {
    for (node, before, after, length) in [
        ("Conv x w auto_pad=SAME_UPPER strides=2,", 0, 1, 4),
        ("Conv x w auto_pad=SAME_LOWER strides=2,", 1, 0, 4),
        ("Conv x w auto_pad=VALID dilations=2,", 0, 0, 4),
        ("ConvTranspose x w auto_pad=SAME_UPPER strides=2,", 0, 1, 16),
        ("ConvTranspose x w strides=2, output_shape=18,", 0, 0, 18),
        ("ConvTranspose x w strides=2, pads=1,2 output_padding=1,", 1, 2, 15),
    ] {
        let layer = &plan(Graph::parse(&format!("input x 1,2,8\nweight w 2,2,3\ny = {node}")), "")["layers"][0];
        let expected = json!([{"before": [before], "after": [after]}, length]);
        assert_eq!(json!([layer["padding"], layer["output"][2]]), expected, "{node}");
    }
}

#[test]
fn a_batch_reaches_layers_behind_a_reshape_that_has_the_old_one_built_in() {
    let text = "input x 1,3,2,4\nweight w 2,2,1\nints frames 3,2,4\nf = Reshape x frames\ny = Conv f w";
    assert_eq!(each(&plan(Graph::parse(text), "--batch 5"), "input"), json!([[15, 2, 4]]));

    let symbolic = || Graph::parse(&BLOCK.replace("h,w", "5,6"));
    assert_eq!(plan(symbolic(), "--batch 5")["layers"][0]["input"], json!([5, 8, 5, 6]));
    assert!(plan(symbolic(), "")["notes"][0].as_str().unwrap().contains("taken to be 1"));
}

#[test]
fn the_batch_is_not_taken_from_another_axis() {
    for (inputs, flags, expected) in [
        ("input h 2,b,16\ninput x b,2,8", "", [1, 2, 8]),
        ("input x s0,2,8\ninput cache 2,s0,4,8", "--batch 3", [3, 2, 8]),
        ("input t time,batch,2\nx = Transpose t perm=1,2,0", "--input-shape 8x1x2 --batch 3", [3, 2, 8]),
        ("input t 2,1,8\nints one 1,2,8\nx = Reshape t one", "--batch 2", [1, 2, 8]),
    ] {
        let graph = Graph::parse(&format!("{inputs}\nweight w 2,2,3\ny = Conv x w"));
        assert_eq!(each(&plan(graph, flags), "input"), json!([expected]), "{inputs}");
    }
}

/// A model whose functions nest, take attributes, have a branch, and name their tensors as the graph does.
fn with_functions() -> [Vec<u8>; 2] {
    let graph = "input x 1,2,32\nweight w 2,2,3\nweight b 2\nints yes 1
        c = local.Layer x w b step=4,\nr = Relu c\ny = local.Pair r w yes gap=2,\noutput y";
    let layer = Graph::parse("c = Conv x w b strides=@step dilations=@gap pads=1,1\ny = Identity c");
    let pair = Graph::parse("c = local.Layer x w gap=@gap\ny = If wanted");
    let pair = pair.with_body("y", "then_branch", "r = Conv c w strides=@gap\noutput r");
    let functions = [function("y = Layer x w b step=1,", layer), function("y = Pair x w wanted", pair)];
    [Graph::parse(graph).bytes(), functions.concat()]
}

#[test]
fn a_models_own_functions_are_read_as_their_bodies() {
    let bench = Bench::emulated();
    bench.write("m.onnx", with_functions().concat());
    let report = bench.json("model m.onnx --dry-run");
    assert_eq!(each(&report, "names"), json!([["c/c"], ["y/c/c"], ["y/r"]]));
    assert_eq!(each(&report, "input"), json!([[1, 2, 32], [1, 2, 8], [1, 2, 6]]));
    assert_eq!(each(&report, "stride"), json!([[4], [1], [2]]));
    assert_eq!(each(&report, "dilation"), json!([[1], [2], [1]]));
    assert_eq!(each(&report, "bias"), json!([true, false, false]));
    assert_eq!(each(&report, "activation"), json!(["relu", null, null]));
    assert!(!report["notes"].to_string().contains("not seen"), "{report}");
}

#[test]
fn functions_that_never_end_are_refused() {
    let (bench, model) = (Bench::emulated(), Graph::parse("input x 1,2,8\ny = local.F0 x").bytes());
    bench.write("recursive.onnx", [model.clone(), function("y = F0 x", Graph::parse("y = local.F0 x"))].concat());
    assert_failed(bench.command("model recursive.onnx"), 1, "its function local.F0 is recursive");

    // Each calls the next twice. Their names are long so that the limit comes soon.
    let doubling = (0..40).flat_map(|level| {
        let (next, unused) = (level + 1, "u".repeat(1 << 16));
        let body = Graph::parse(&format!("t = local.F{next} x\ny = local.F{next} t"));
        function(&format!("y = F{level} x {unused}"), body)
    });
    bench.write("doubling.onnx", model.into_iter().chain(doubling).collect::<Vec<_>>());
    assert_failed(bench.command("model doubling.onnx"), 1, "expand to more than the limit of 1.0 GiB");
}

#[test]
fn no_damage_to_a_function_crashes_it() {
    let (bench, mut random, mut refused) = (Bench::emulated(), fastrand::Rng::with_seed(0), 0);
    for round in 0..100 {
        let [model, mut functions] = with_functions();
        *random.choice(&mut functions).unwrap() = random.u8(..);
        bench.write("m.onnx", [model, functions].concat());
        let output = bench.command("model m.onnx --dry-run").output().unwrap();
        assert!(matches!(output.status.code(), Some(0 | 1)), "round {round}: {output:?}");
        refused += usize::from(!output.status.success());
    }
    assert!((10..100).contains(&refused), "{refused}");
}

#[test]
fn no_convolution_is_passed_over_in_silence() {
    let text = "input x 1,2,8\nweight w 2,2,3\na = Conv x w\nb = vendor.Conv x w\nc = local.Block x";
    let report = plan(Graph::parse(text), "");
    assert_eq!(report["skipped"], json!([{"name": "b", "reason": "vendor.Conv is not supported"}]));
    assert!(report["notes"][0].as_str().unwrap().contains("within local.Block"), "{report}");
}

#[test]
fn a_layer_without_a_shape_is_named_and_the_rest_go_on() {
    let text = "input x 1,2,8\ninput sizes 3\nweight w 2,2,3\nints yes 1
        first = Conv x w
        strange = Custom x\nlost = Conv strange w\nr = Relu lost\nlost_too = Conv r w
        stored = Custom x\ndeclare stored 1,2,20\nfound = Conv stored w
        reshaped = Reshape x sizes\ndynamic = Conv reshaped w
        places = NonZero x\nscattered = ScatterND x places places\nspared = Conv scattered w
        integer = ConvInteger x w
        chosen = If yes\nafter = Conv chosen w
        repeated = Loop";
    let graph = Graph::parse(text).with_body("chosen", "then_branch", "taken = Conv first w\noutput taken");
    let graph = graph.with_body("chosen", "else_branch", "untaken = Conv x w\noutput untaken");
    let report = plan(graph.with_body("repeated", "body", "inner = Conv x w"), "");
    assert_eq!(each(&report, "names"), json!([["first", "spared"], ["found"], ["taken"], ["after"]]));

    let skipped = report["skipped"].as_array().unwrap();
    let expected = [
        ("lost", "at the Custom node strange"),
        ("lost_too", "at the Custom node strange"),
        ("dynamic", "its shape cannot be known without running the model"),
        ("integer", "ConvInteger is not supported"),
        ("inner", "at the Loop node repeated"),
    ];
    assert_eq!(skipped.len(), expected.len(), "{report}");
    for (skipped, (name, cause)) in skipped.iter().zip(expected) {
        assert!(skipped["name"] == name && skipped["reason"].as_str().unwrap().contains(cause), "{skipped}");
    }
}

#[test]
fn an_input_that_is_not_pinned_down_is_refused_with_the_flag_to_give() {
    let (bench, bytes) = (Bench::emulated(), Graph::parse(BLOCK).bytes());
    bench.write("m.onnx", &bytes);
    bench.write("empty.onnx", "");
    bench.write("checkpoint.onnx", zip(&[("model/data.pkl", vec![0x80, 2])]));
    bench.write("gzipped.onnx", b"\x1f\x8b\x08\0");
    bench.write("array.onnx", npy_f32("1,", &[0.0]));
    bench.write("pointer.onnx", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
    for (flags, status, cause) in [
        ("m.onnx", 1, "input x [n, 8, h, w] has unknown sizes: give --input-shape x=SHAPE"),
        ("m.onnx --input-shape image=1x8x4x4", 2, "They are x [n, 8, h, w]"),
        ("m.onnx --input-shape 8x4x4", 2, "has 3 axes"),
        ("m.onnx --input-shape 1x8x4x4 --input-shape x=1x8x4x4", 2, "given twice"),
        ("m.onnx --input-shape 1x3x4x4", 1, "at the Conv node a"),
        ("checkpoint.onnx", 1, "as a PyTorch .pt file is"),
        ("gzipped.onnx", 1, "unpack it first"),
        ("array.onnx", 1, "tensors but no graph"),
        ("empty.onnx", 1, "the file is empty"),
        ("pointer.onnx", 1, "git lfs pull"),
    ] {
        assert_failed(bench.command(&format!("model {flags}")), status, cause);
    }
}

#[test]
fn a_model_that_is_cut_anywhere_in_its_graph_is_refused() {
    let (bench, bytes) = (Bench::emulated(), Graph::parse("input x 1,2,8\nweight w 2,2,3\ny = Conv x w").bytes());
    // The last four are the operator set's.
    for len in 1..=bytes.len() - 4 {
        bench.write("cut.onnx", &bytes[..len]);
        assert_failed(bench.command("model cut.onnx"), 1, "truncated or damaged");
    }
}

/// It changes bytes, and also whole numbers and operators, which leaves a file that parses.
#[test]
fn no_damage_crashes_it() {
    let (bench, mut random, mut planned) = (Bench::emulated(), fastrand::Rng::with_seed(0), 0);
    let numbers = [0, -1, -2, 1, 7, i32::MAX.into(), i32::MIN.into(), i64::MAX, i64::MIN];
    let operators =
        ["Range", "Gather", "Expand", "Tile", "ConstantOfShape", "Flatten", "Where", "ConvTranspose", "Size"];
    for round in 0..300 {
        let mut graph = Graph::parse(SHAPES);
        let attributes = graph.0.node.iter_mut().flat_map(|node| &mut node.attribute);
        let tensors = graph.0.initializer.iter_mut().flat_map(|it| it.dims.iter_mut().chain(&mut it.int64_data));
        for number in attributes.flat_map(|it| it.ints.iter_mut().chain(&mut it.i)).chain(tensors) {
            *number = if random.u8(..30) == 0 { random.choice(numbers).unwrap() } else { *number };
        }
        if round % 3 == 1 {
            random.choice(&mut graph.0.node).unwrap().op_type = random.choice(operators).map(Into::into);
        }
        let mut bytes = graph.bytes();
        if round % 3 == 2 {
            *random.choice(&mut bytes).unwrap() = random.u8(..);
        }
        bench.write("m.onnx", bytes);
        let output = bench.command("model m.onnx --dry-run").output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            matches!(output.status.code(), Some(0 | 1)) && !message.contains("panicked"),
            "round {round}: {message}"
        );
        planned += usize::from(output.status.success());
    }
    assert!((100..290).contains(&planned), "{planned}");
}
