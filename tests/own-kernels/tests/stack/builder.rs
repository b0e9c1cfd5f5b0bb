//! The builder on a small crate that is edited step by step, and ptxas on what it makes of the test kernels.
//!
//! These need `cargo xtask setup`.

use std::fs;
use std::path::Path;

use warpweft_builder::{CudaBuilder, NvvmArch};
use warpweft_own_kernels::PTX;
use warpweft_ptx_builder::{Assembler, Module};

use crate::assert_says;

#[path = "../../../../host/backend/cuda/optional.rs"]
mod optional;

const TWO_KERNELS: &str = r#"
    #[kernel] pub fn anywhere(mut y: SliceMut<u32>) { y[0] = numbers::ANSWER; }
    #[kernel(arch = "sm_80")] pub fn ampere() {}
"#;

/// Makes a crate of kernels that has a path dependency, in a folder whose name has a space.
fn make_crate(kernels: &Path) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let package = |name: &str| format!("[package]\nname = '{name}'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n");
    let dependencies = format!("numbers.path = 'numbers'\nwarpweft-std.path = '{}'", root.join("std").display());
    fs::create_dir_all(kernels.join("numbers")).unwrap();
    fs::copy(root.join("Cargo.lock"), kernels.join("Cargo.lock")).unwrap();
    fs::write(kernels.join("Cargo.toml"), format!("{}[workspace]\n[dependencies]\n{dependencies}", package("edited")))
        .unwrap();
    fs::write(kernels.join("numbers/Cargo.toml"), package("numbers") + "[features]\nother = []").unwrap();
    fs::write(
        kernels.join("numbers/lib.rs"),
        "#![no_std] pub const ANSWER: u32 = if cfg!(feature = \"other\") { 5151 } else { 4242 };",
    )
    .unwrap();
}

#[test]
fn a_crate_is_built_kept_and_refused() {
    // In a folder that stays the same, a second run reuses the compiled `core`.
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("builder");
    let _may_be_absent = fs::remove_dir_all(&scratch);
    let (kernels, committed) = (&scratch.join("edited kernels"), &scratch.join("ptx/kernels.ptx"));
    let edit =
        |source: &str| fs::write(kernels.join("lib.rs"), format!("use warpweft_std::prelude::*;\n{source}\n")).unwrap();
    let build = |builder: CudaBuilder| builder.build().map(|path| fs::read_to_string(path).unwrap());
    let (plain, kept) = (|| CudaBuilder::new(kernels), || CudaBuilder::new(kernels).committed(committed));
    assert_says(build(plain()).unwrap_err(), &["there is no crate of kernels in"]);

    make_crate(kernels);
    edit(TWO_KERNELS);
    assert_says(
        build(plain()).unwrap(),
        &[".target sm_80\n", "kernel anywhere target=sm_70", "kernel ampere target=sm_80"],
    );
    let for_turing = build(plain().arch(NvvmArch::Compute75)).unwrap();
    assert!(for_turing.contains("kernel anywhere target=sm_75") && !for_turing.contains("ampere"), "{for_turing}");

    // Cargo finds the first configuration fresh when it comes back.
    let with_feature = plain().build_args(&["--features=numbers/other"]);
    for (builder, answer) in [(with_feature, "5151"), (plain(), "4242")] {
        assert_says(build(builder).unwrap(), &[answer]);
    }

    // A mark in the committed file lasts exactly as long as nothing is compiled.
    let is_kept = |builder: CudaBuilder| {
        fs::write(committed, fs::read_to_string(committed).unwrap() + "// mark\n").unwrap();
        build(builder).unwrap().ends_with("// mark\n")
    };
    assert_says(build(kept()).unwrap(), &["4242"]);
    assert!(is_kept(kept()));
    fs::write(kernels.join("lib.rs"), fs::read_to_string(kernels.join("lib.rs")).unwrap().replace('\n', "\r\n"))
        .unwrap();
    assert!(is_kept(kept()));
    fs::write(kernels.join("numbers/lib.rs"), "#![no_std] pub const ANSWER: u32 = 4343;").unwrap();
    assert!(!is_kept(kept()));
    assert_says(fs::read_to_string(committed).unwrap(), &["4343"]);
    assert!(!is_kept(kept().arch(NvvmArch::Compute80)));

    for (source, words) in [
        (
            "#[kernel] pub fn k() { let x: u32 = 1.5; }",
            &["do not compile for the GPU", "lib.rs:2:", "mismatched types"][..],
        ),
        ("#[kernel] pub fn k() { std::process::abort() }", &["may use `std` or allocate"]),
        ("pub fn no_kernel(_: SliceMut<u8>) {}", &["mark a function with #[kernel]"]),
        ("#[kernel] pub fn k(y: &mut [f32]) {}", &["take a `SliceMut<T>`"]),
        ("#[kernel] pub fn k<T>(x: T) {}", &["an entry point cannot be generic"]),
        ("#[kernel] pub fn k() -> u32 { 1 }", &["a kernel returns nothing"]),
        ("#[kernel] pub fn k(flag: bool) {}", &["Pod"]),
        ("#[kernel(arch = \"sm_86\")] pub fn k() {}", &["expected sm_70, sm_75, sm_80 or sm_90a"]),
        ("#[kernel(launch_bounds(2048))] pub fn k() {}", &["launch bounds allow 1 to 1024 threads"]),
        (
            "#[kernel] pub fn k() { shared_array![f32; 12_289][0] = 1.0; }",
            &["k has 50176 bytes", "dynamic_shared_slice"],
        ),
        (
            "unsafe extern \"C\" { safe fn puts(); } #[kernel] pub fn k() { puts() }",
            &["it calls puts, which a GPU lacks"],
        ),
        ("#[epilogue(f64)] pub fn e(x: f32) -> f32 { x }", &["expected the convolution's type"]),
    ] {
        edit(source);
        assert_says(build(kept()).unwrap_err(), words);
    }

    // A packaged crate has only the file, which no failure has touched.
    fs::remove_dir_all(kernels).unwrap();
    assert_says(build(kept()).unwrap(), &["4343"]);
}

#[test]
fn an_ordered_atomic_has_its_fences() {
    let histogram = PTX.split("\n// kernel ").find(|section| section.starts_with("histogram ")).unwrap();
    let (before, after) = histogram.split_once(".min.s64").unwrap();
    assert!(before.contains("fence.") && after.contains("fence."), "{histogram}");
}

#[test]
fn the_loader_restores_the_native_rounding_to_bf16() {
    let section = PTX.split("\n// kernel ").find(|section| section.starts_with("narrowed ")).unwrap();
    let definition = section.split_once('\n').unwrap().1;
    let portable = format!(".version 6.0\n.target sm_70\n.address_size 64\n{definition}");
    let ptx = optional::restore(&portable, false);
    assert_eq!([&portable, &ptx].map(|ptx| ptx.contains("\ncvt.rn.bf16.f32 ")), [false, true], "{ptx}");
    let scratch = tempfile::tempdir().unwrap();
    let cubin = Assembler::new(scratch.path()).unwrap().assemble(&Module { kernel: "narrowed".into(), ptx }, 80);
    assert!(cubin.unwrap().is_some());
}

#[test]
fn ptxas_takes_the_whole_file_and_each_kernel_under_its_own_target() {
    let scratch = tempfile::tempdir().unwrap();
    let assembler = Assembler::new(scratch.path()).unwrap();
    let assemble = |kernel: &str, ptx: String| {
        assembler.assemble(&Module { kernel: kernel.into(), ptx }, 90).map(|cubin| cubin.unwrap())
    };
    assemble("all", PTX.into()).unwrap();

    let mut sections = PTX.split("\n// kernel ");
    let (_, declarations) = sections.next().unwrap().split_once(".address_size").unwrap();
    for (line, definition) in
        sections.map(|section| section.split_once('\n').unwrap()).filter(|it| !it.0.contains("hopper_f16"))
    {
        let [name, "target", target, "version", version, ..] = line.split([' ', '=']).collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let outcome =
            assemble(name, format!(".version {version}\n.target {target}\n.address_size{declarations}\n{definition}"));
        assert_eq!(outcome.is_err(), name == "lacks_its_arch", "{name}: {:?}", outcome.err());
    }
}
