//! Reading and writing `.npy`, `.npz` and safetensors files, and listing their tensors.

use safetensors::{Dtype, tensor::TensorView};
use serde_json::json;
use warpweft::{bf16, f16};

use crate::support::{Bench, npy, npy_f32, npy_with, zip};

/// A bench with a filter, `one.npy`, that copies an input of one channel.
fn bench() -> Bench {
    let bench = Bench::emulated();
    bench.write("one.npy", npy_f32("1, 1, 1", &[1.0]));
    bench
}

/// The values that the command finds in an operand of one channel.
#[track_caller]
fn values_of(bench: &Bench, operand: &str) -> Vec<f32> {
    bench.result(&format!("--input {operand} --filter one.npy")).1
}

/// One type's NumPy code and safetensors name, three values, and their little-endian bytes.
type Sample = (Option<&'static str>, Dtype, [f32; 3], Vec<u8>);

fn samples() -> Vec<Sample> {
    fn bytes<T: bytemuck::Pod>(values: [f32; 3], convert: fn(f32) -> T) -> Vec<u8> {
        bytemuck::cast_slice(&values.map(convert)).into()
    }
    let (real, signed, unsigned) = ([1.5, -0.25, 96.0], [1.0, -128.0, 127.0], [1.0, 0.0, 255.0]);
    vec![
        (Some("b1"), Dtype::BOOL, [1.0, 0.0, 1.0], vec![1, 0, 1]),
        (Some("i1"), Dtype::I8, signed, bytes(signed, |value| value as i8)),
        (Some("i2"), Dtype::I16, signed, bytes(signed, |value| value as i16)),
        (Some("i4"), Dtype::I32, signed, bytes(signed, |value| value as i32)),
        (Some("i8"), Dtype::I64, signed, bytes(signed, |value| value as i64)),
        (Some("u1"), Dtype::U8, unsigned, bytes(unsigned, |value| value as u8)),
        (Some("u2"), Dtype::U16, unsigned, bytes(unsigned, |value| value as u16)),
        (Some("u4"), Dtype::U32, unsigned, bytes(unsigned, |value| value as u32)),
        (Some("u8"), Dtype::U64, unsigned, bytes(unsigned, |value| value as u64)),
        (None, Dtype::F8_E4M3, real, real.map(|value| warpweft::F8E4M3::from_f32(value).to_bits()).into()),
        (None, Dtype::F8_E5M2, real, real.map(|value| warpweft::F8E5M2::from_f32(value).to_bits()).into()),
        (None, Dtype::BF16, real, bytes(real, bf16::from_f32)),
        (Some("f2"), Dtype::F16, real, bytes(real, f16::from_f32)),
        (Some("f4"), Dtype::F32, real, bytes(real, f32::from)),
        (Some("f8"), Dtype::F64, real, bytes(real, f64::from)),
    ]
}

/// A safetensors file with each sample, under its type's name, and one tensor of bare exponents.
fn checkpoint() -> Vec<u8> {
    let mut samples = samples();
    samples.push((None, Dtype::F8_E8M0, [0.0; 3], vec![0; 3]));
    let tensors = (samples.iter())
        .map(|(_, dtype, _, bytes)| (dtype.to_string(), TensorView::new(*dtype, vec![1, 1, 3], bytes).unwrap()));
    safetensors::serialize(tensors, Some([("format".into(), "pt".into())].into())).unwrap()
}

#[test]
fn every_numpy_type_is_read_in_both_byte_orders() {
    let bench = bench();
    for (code, _, values, little) in samples() {
        let (Some(code), size) = (code, little.len() / 3) else { continue };
        let big: Vec<_> = little.chunks(size).flat_map(|element| element.iter().rev().copied()).collect();
        for (order, data) in if size == 1 { vec![('|', little)] } else { vec![('<', little), ('>', big)] } {
            bench.write("x.npy", npy(&format!("{order}{code}"), "1, 1, 3", &data));
            assert_eq!(values_of(&bench, "x.npy"), values, "{order}{code}");
        }
    }
}

#[test]
fn every_safetensors_type_is_read_by_name() {
    let bench = bench();
    bench.write("m.safetensors", checkpoint());
    for (_, dtype, values, _) in samples() {
        assert_eq!(values_of(&bench, &format!("m.safetensors:{dtype}")), values, "{dtype}");
    }
}

/// A `.npz` file with each sample that NumPy has, under its code, and two arrays that are not of numbers.
fn archive() -> Vec<u8> {
    let named = |(code, _, _, bytes): Sample| Some((format!("{}.npy", code?), npy(code?, "1, 1, 3", &bytes)));
    let mut members: Vec<_> = samples().into_iter().filter_map(named).collect();
    members.extend([("text.npy".into(), npy("|S2", "", b"hi")), ("cut.npy".into(), b"\x93NUM".into())]);
    zip(&members.iter().map(|(name, bytes)| (name.as_str(), bytes.clone())).collect::<Vec<_>>())
}

#[test]
fn every_type_of_an_npz_file_is_read_by_name() {
    let bench = bench();
    bench.write("m.npz", archive());
    for (code, _, values, _) in samples() {
        let Some(code) = code else { continue };
        assert_eq!(values_of(&bench, &format!("m.npz:{code}")), values, "{code}");
    }
    for (name, cause) in [
        ("", "name a tensor, as in FILE.npz:NAME: the file has b1, cut"),
        (":u", "there is no such tensor: the file has u1, u2"),
        (":text", "it holds |S2"),
        (":cut", "the file is truncated"),
    ] {
        bench.refuses(&format!("--input m.npz{name} --filter one.npy"), 1, cause);
    }
    bench.refuses("--input one.npy.npz:x --filter one.npy", 1, "cannot read the input from one.npy.npz:x");
}

#[test]
fn list_shows_each_tensor_and_why_one_is_not_usable() {
    let bench = bench();
    bench.write("m.npz", archive());
    bench.write("m.safetensors", checkpoint());
    for (file, count, first, unusable) in
        [("m.npz", 14, ["b1", "bool"], "|S2"), ("m.safetensors", 16, ["BF16", "bf16"], "F8_E8M0")]
    {
        let tensors = bench.json(&format!("list {file}"))["tensors"].take();
        assert_eq!(tensors[0], json!({"name": first[0], "dtype": first[1], "shape": [1, 1, 3], "refusal": null}));
        let text = bench.text(&format!("list {file}"));
        assert_eq!([tensors.as_array().unwrap().len(), text.lines().count()], [count; 2]);
        assert!(text.split_whitespace().take(4).eq(["tensors", first[0], first[1], "1x1x3"]), "{text}");
        assert!(text.contains(&format!("not usable: it holds {unusable}")), "{text}");
    }
    crate::support::assert_failed(bench.command("list one.npy"), 1, "cannot list one.npy: it is a .npy file");
}

#[test]
fn a_header_is_read_in_every_spelling_that_numpy_reads() {
    let (bench, values) = (bench(), [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let plain = "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 1, 3), }";
    let mut headers = ["=f4", "f4", "|f4", "<f", "float32"].map(|descr| plain.replace("<f4", descr)).to_vec();
    headers.push(plain.replace("(2, 1, 3)", "(2L, 1L, 3L)"));
    headers.push(plain.replace('\'', "\""));
    headers.push("{u'shape':(2L,1L,3L,),u'fortran_order':False,u'descr':u'<f4'}".into());
    for header in headers {
        bench.write("x.npy", npy_with(1, &header, bytemuck::cast_slice(&values)));
        assert_eq!(values_of(&bench, "x.npy"), values, "{header}");
    }
}

#[test]
fn fortran_order_is_read_in_every_version() {
    let bench = bench();
    for version in 1..=3 {
        let header = "{'descr': '|u1', 'fortran_order': True, 'shape': (2, 1, 3), }";
        bench.write("x.npy", npy_with(version, header, &[1, 4, 2, 5, 3, 6]));
        assert_eq!(values_of(&bench, "x.npy"), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    }
}

#[test]
#[cfg(unix)]
fn a_pipe_is_read_and_its_truncation_noticed() {
    use std::io::Write;

    let (bench, file) = (bench(), npy_f32("1, 1, 2", &[3.0, 4.0]));
    let fed = |bytes| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(bytes).unwrap();
        let mut command = bench.command("conv --input /dev/stdin --filter one.npy --out y.npy");
        command.stdin(reader);
        command
    };
    assert!(fed(&file).output().unwrap().status.success());
    crate::support::assert_failed(fed(&file[..file.len() - 1]), 1, "truncated");
    assert_eq!(bench.load::<f32>("y.npy").1, [3.0, 4.0]);
}

#[test]
fn a_result_is_written_in_its_own_type_and_may_replace_its_input() {
    let bench = bench();
    let copy = |dtype| {
        bench.write("x.npy", npy("<f8", "1, 1, 1", &0.1f64.to_le_bytes()));
        bench.text(&format!("conv --input x.npy --filter one.npy --dtype {dtype} --out x.npy"));
    };
    copy("f64");
    assert_eq!(bench.load::<f64>("x.npy").1, [0.1]);
    copy("f16");
    assert_eq!(bench.load::<f16>("x.npy").1, [f16::from_f32(0.1)]);
    copy("bf16");
    assert_eq!(bench.load::<f32>("x.npy").1, [bf16::from_f32(0.1).to_f32()]);
}

#[test]
fn values_that_overflow_their_type_are_mentioned_and_nan_passes_through() {
    let bench = bench();
    bench.write("x.npy", npy_f32("1, 1, 4", &[1e6, f32::INFINITY, f32::NAN, 2.0]));
    let report = bench.json("conv --input x.npy --filter one.npy --dtype f16");
    assert!(report["notes"][0].as_str().unwrap().starts_with("1 of the input's values"), "{report}");
    assert!(report["check"]["passed"] == true && report["check"]["norm_error"] == 0.0, "{report}");
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let bench = bench();
    let files = [("x.npy", "", npy_f32("1, 1, 4", &[1.0; 4])), ("m.safetensors", ":F32", checkpoint())];
    for (name, tensor, bytes) in files {
        for length in [1, 5, 7, 9, 40, bytes.len() - 16, bytes.len() - 1] {
            bench.write(name, &bytes[..length]);
            bench.refuses(&format!("--input {name}{tensor} --filter one.npy"), 1, "the file is truncated");
        }
    }
}

#[test]
fn a_bad_npy_file_is_explained() {
    let bench = bench();
    let records = "{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': (1,), }";
    for (bytes, cause) in [
        (vec![], "the file is empty"),
        (b"1,2,3\n4,5,6\n".into(), "it is not a .npy file"),
        (b"PK\x03\x04".into(), "it is a zip archive"),
        (b"\x93NUMPY\x04\x00".into(), "it has version 4.0"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".into(), "its header claims 4294967295 bytes"),
        (npy_with(1, &"{".repeat(5000), &[]), "its header does not describe an array"),
        (npy_with(1, "{'shape': (1,)}", &[]), "its header does not describe an array"),
        (npy_with(1, records, &[0; 4]), "it holds records"),
        (npy("<c8", "1, 1, 1", &[0; 8]), "it holds complex numbers"),
        (npy("<V2", "1, 1, 1", &[0; 2]), "it holds untyped bytes"),
        (npy("|O", "1, 1, 1", &[0; 8]), "it holds |O"),
        (npy("<f4", "1, 1, 1", &[0; 5]), "the file is damaged"),
        (npy("<f4", "1, 1, 1099511627776", &[]), "the file is truncated: its header describes 4398046511104 bytes"),
        (npy("|u1", "4294967296, 1, 4294967296", &[]), "the size of its shape, 4294967296x1x4294967296, overflows"),
    ] {
        bench.write("x.npy", bytes);
        bench.refuses("--input x.npy --filter one.npy", 1, &format!("cannot read the input from x.npy: {cause}"));
    }
    bench.refuses("--input 1x1x1 --filter absent.npy", 1, "cannot read the filter from absent.npy");
}

#[test]
fn a_bad_safetensors_operand_is_explained() {
    let bench = bench();
    let lying = br#"{"w":{"dtype":"F32","shape":[1,1,1099511627776],"data_offsets":[0,4]}}"#;
    for (bytes, tensor, cause) in [
        (checkpoint(), "", "name a tensor, as in FILE.safetensors:NAME: the file has BF16, BOOL"),
        (checkpoint(), ":U", "there is no such tensor: the file has U16, U32"),
        (checkpoint(), ":F8_E8M0", "it holds F8_E8M0"),
        ([&(lying.len() as u64).to_le_bytes(), &lying[..], &[0; 4]].concat(), ":w", "its header is damaged"),
        (npy_f32("1,", &[1.0]), ":w", "it is not a safetensors file"),
        (b"version 1\noid sha256:0\n".into(), ":w", "it is a Git LFS pointer"),
    ] {
        bench.write("m.safetensors", bytes);
        bench.refuses(&format!("--input m.safetensors{tensor} --filter one.npy"), 1, cause);
    }
}
