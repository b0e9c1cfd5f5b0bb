//! The emulator names the thread, and the line of the user's source, of each kind of fault.

use kernels::faulty;
use warpweft::{Error, LaunchConfig};
use warpweft_std::{Kernel, SliceMut};

use crate::{Bench, assert_says};

/// The place of the line that ends in this comment, as a report has it.
fn line(comment: &str) -> String {
    let mut lines = include_str!("../../kernels/src/faulty.rs").lines();
    format!("faulty.rs:{}:", 1 + lines.position(|line| line.ends_with(&format!("// {comment}"))).unwrap())
}

type Copies = Kernel<(&'static [f32], SliceMut<'static, f32>)>;

/// The report on a kernel in so many blocks and threads, whose input and output have these lengths.
fn report(kernel: fn() -> Copies, [blocks, threads]: [u32; 2], [inputs, outputs]: [usize; 2]) -> String {
    let Bench { stream, module } = &Bench::emulated("sm_90");
    let arguments = (&stream.zeros(inputs).unwrap(), &mut stream.zeros(outputs).unwrap());
    // SAFETY: the emulator stops the kernel before it does harm.
    match unsafe { module.get_function(kernel).unwrap().launch(stream, LaunchConfig::new(blocks, threads), arguments) }
    {
        Err(Error::KernelFault(report)) => report,
        other => panic!("expected a fault, but got {other:?}"),
    }
}

#[test]
fn a_stray_access() {
    let place = "kernel reads_past_the_end, block 3, thread 31: ";
    for (lens, comment) in [([127, 128], "stray read"), ([128, 127], "stray write")] {
        let words = [&line(comment), place, "the len is 127 but the index is 127"];
        assert_says(report(faulty::reads_past_the_end, [4, 32], lens), &words);
    }
    let words = [&line("stray load"), "thread 0: reads 4 bytes out of bounds, at byte 32 of `x` (32 read-only bytes)"];
    assert_says(report(faulty::loads_past_the_end, [1, 1], [8, 1]), &words);
    assert_says(report(faulty::loads_misaligned, [1, 1], [8, 1]), &[&line("misaligned"), "is not aligned to 8"]);
}

#[test]
fn a_missing_barrier() {
    let Bench { stream, module } = &Bench::emulated("sm_90");
    let (x, mut y) = (stream.zeros(64).unwrap(), stream.zeros(64).unwrap());
    let reverses = module.get_function(faulty::reverses).unwrap();
    // SAFETY: the emulator stops the kernel before it does harm.
    let mut run = |missing| unsafe { reverses.launch(stream, LaunchConfig::new(1, 64), (&x, &mut y, missing)) };
    assert_eq!(run(0), Ok(()));
    assert_says(run(1).unwrap_err(), &[&line("first read"), "block 0, thread ", "is a barrier missing?"]);
    assert_says(run(2).unwrap_err(), &[&line("first read"), &line("second write"), "with no barrier in between"]);
    // A warp's own barrier does not order it with the other warp.
    assert_says(run(3).unwrap_err(), &[&line("second write"), &line("second read"), "with no barrier in between"]);
}

#[test]
fn a_race_in_global_memory() {
    let words = [&line("shared sum"), "writes byte 0 of `y`", "which thread ", " wrote at "];
    assert_says(report(faulty::sums, [1, 2], [2, 1]), &words);
}

#[test]
fn a_missing_barrier_after_atomics() {
    assert_says(report(faulty::counts, [1, 2], [1, 2]), &[&line("atomic update"), &line("plain read"), "no barrier"]);
}

#[test]
fn a_row_that_two_threads_borrow() {
    assert_says(report(faulty::borrows_rows, [1, 2], [1, 1]), &["index a flat array"]);
}

#[test]
fn a_divergent_barrier() {
    for (threads, words) in [(32, "while other lanes of its warp run"), (64, "while other warps wait at")] {
        assert_says(
            report(faulty::diverges, [1, threads], [1, 32]),
            &[&line("lower half"), &line("upper half"), words],
        );
    }
}

#[test]
fn a_deadlock() {
    let report = report(faulty::deadlocks, [1, 64], [1, 1]);
    let (first, second) = report.split_once("; ").unwrap();
    assert_says(
        first,
        &["deadlock", "threads 0..32 for the mbarrier", "lacks 1 of 1 arrivals", &line("waits for the arrival")],
    );
    assert_says(second, &["threads 32..64 for barrier 0", &line("waits for the block")]);
}

#[test]
fn a_missing_wait() {
    assert_says(report(faulty::reads_early, [1, 1], [1, 1]), &[&line("early read"), "copy to it is in flight"]);
}

#[test]
fn an_instruction_beyond_the_declared_architecture() {
    assert_says(
        report(faulty::lacks_its_arch, [1, 32], [1, 1]),
        &[&line("undeclared"), "declare it with `arch = \"sm_80\"`"],
    );
}
