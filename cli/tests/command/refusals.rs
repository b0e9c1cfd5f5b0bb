//! Requests that are refused. Each names its cause and leaves `--out` as it was.

use std::fs;

use crate::support::Bench;

const SMALL: &str = "--input 1x4x8x8 --filter 2x4x3x3";
/// Four tebibytes of input.
const HUGE: &str = "--input 1024x1024x1024x1024 --filter 1x1024x1x1";

#[test]
fn illegal_sizes_are_bad_usage() {
    let bench = Bench::emulated();
    for (input, filter, cause) in [
        ("1x4x8x8", "2x3x3x3", "takes 3 channels, but the input [1, 4, 8, 8] has 4"),
        ("1x4x8x8", "2x4x9x3", "the filter is larger than the padded input along spatial axis 0"),
        ("1x4x8x8", "2x4x3", "has 3 axes"),
        ("8x8", "3x3", "must have 3 to 5"),
        ("4294967296x1x4294967296", "1x1x1", "overflows 63 bits"),
        ("1x1x99999999999999999999", "1x1x1", "99999999999999999999 overflows"),
        ("1x4x8x", "2x4x3", "a number is missing"),
    ] {
        bench.refuses(&format!("--input {input} --filter {filter}"), 2, cause);
    }
}

#[test]
fn illegal_flags_are_bad_usage() {
    let bench = Bench::emulated();
    for (flags, cause) in [
        ("--stride 0", "the stride along spatial axis 0 is 0"),
        ("--stride -1", "`-1` is not a whole number"),
        ("--stride 1x1x1", "the stride has 3 values"),
        ("--dilation 1x0", "the dilation along spatial axis 1 is 0"),
        ("--padding 1:2:3", "`2:3` is not a whole number"),
        ("--padding 18446744073709551615", "overflows"),
        ("--padding=-5", "removes more than the input's 8 elements"),
        ("--padding 8 --padding-mode reflect", "must be less than the input's size of 8"),
        ("--groups 3", "do not divide into 3 groups"),
        ("--bias 3", "must be a vector of 2"),
        ("--scale 2x2", "the scale has the shape 2x2"),
        ("--activation tanh:2", "tanh takes no slope"),
        ("--activation elu:much", "the slope `much` is not a finite number"),
        ("--residual-last", "--residual <OPERAND>"),
        ("--grad 1x2x6x6", "--grad needs --pass data or --pass filter"),
        ("--pass data --grad 1x2x8x8", "--grad has the shape 1x2x8x8, but must have the output's, 1x2x6x6"),
        ("--pass filter --grad 2x6x6 --dry-run", "--grad has the shape 2x6x6"),
        ("--through relu", "--through needs --pass data"),
        ("--pass data --bias 2", "--bias is for the forward pass only, not for --pass data"),
        ("--pass filter --activation relu", "--activation is for the forward pass only, not for --pass filter"),
        ("--output-padding 0x1", "only a transposed convolution has any"),
        ("--transposed", "takes 2 channels, but the input [1, 4, 8, 8] has 4"),
        ("--workspace-limit much", "a size is a number from 0 up"),
        ("--workspace-limit -1", "a size is a number from 0 up"),
        ("--device emulated:sm_61", "too old"),
        ("--device emulated:rtx9", "or name one of v100, t4"),
        ("--device gpu", "auto, cuda:N or emulated:sm_NN"),
        ("--out y.txt", "must end in .npy"),
        ("--tune --dry-run", "cannot be used with"),
    ] {
        bench.refuses(&format!("{SMALL} {flags}"), 2, cause);
    }
}

#[test]
fn winograd_says_why_it_cannot_apply() {
    let (bench, layer) = (Bench::emulated(), "--algorithm winograd --input 1x4x9x9 --filter");
    bench.refuses(&format!("{layer} 4x4x5x3"), 1, "the filter is 5x3 along the last two axes, and it takes only 3x3");
    bench.refuses(&format!("{layer} 4x4x3x3 --stride 1x2"), 1, "the stride is 1x2 along the last two axes");
    bench.refuses(&format!("{layer} 4x4x3x3 --strict"), 1, "which the precision does not allow");
}

#[test]
fn strict_and_tf32_contradict_each_other() {
    Bench::emulated().refuses(&format!("{SMALL} --strict --dtype tf32"), 2, "--strict rules out --dtype tf32");
}

#[test]
fn a_legal_request_that_cannot_be_served_is_a_failed_run() {
    let bench = Bench::emulated();
    bench.refuses(&format!("{SMALL} --algorithm winograd --stride 2"), 1, "algorithm cannot take this problem");
    bench.refuses(&format!("{SMALL} --device cuda:99"), 1, "there is no GPU 99");
    bench.refuses(HUGE, 1, "out of memory: the tensors and the emulator's copies need 8.0 TiB");
}

#[test]
#[cfg(target_os = "linux")]
fn an_allocation_that_fails_is_an_error_and_no_abort() {
    // Each tensor has 256 MiB, so the host runs out at the input, at the device's input and at the device's output.
    for limit_mib in [200, 450, 700] {
        let mut shell = std::process::Command::new("sh");
        shell.arg("-c").arg(format!(
            "ulimit -v {} && exec \"$0\" conv --input 32x1x1048576 --filter 1x1x1 --dtype f64 --device emulated",
            limit_mib << 10
        ));
        shell.arg(crate::support::executable());
        crate::support::assert_failed(shell, 1, "out of memory");
    }
}

#[test]
fn an_unwritable_out_is_found_before_the_work() {
    let bench = Bench::emulated();
    fs::create_dir(bench.folder().join("folder.npy")).unwrap();
    bench.write("locked.npy", "");
    let locked = bench.folder().join("locked.npy");
    let mut permissions = fs::metadata(&locked).unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(locked, permissions).unwrap();

    for (out, cause) in [
        ("absent/y.npy", "there is no folder"),
        ("folder.npy", "it is not a regular file"),
        ("locked.npy", "it is read-only"),
    ] {
        bench.refuses(&format!("{HUGE} --out {out}"), 1, &format!("cannot write {out}: {cause}"));
    }
}

#[test]
#[ignore = "needs a GPU and the `cuda` feature"]
fn tensors_that_the_gpu_cannot_hold_are_refused() {
    Bench::on("cuda:0").refuses(HUGE, 1, "out of memory: the tensors need 4.0 TiB, and cuda:0 has");
}
