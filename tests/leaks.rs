//! What a process holds in memory. These tests count for the whole process, so they have it to themselves, one at a time.

#[path = "../host/testing/both.rs"]
mod testing;

use std::alloc::System;
use std::sync::{Mutex, MutexGuard, PoisonError};

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
#[cfg(feature = "emulator")]
use warpweft::Arch;
use warpweft::{Conv, Device, Error, Layout, Pass, Pattern, Sddmm, f16};

use crate::testing::on_both_back_ends;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

on_both_back_ends!(cycles_of_plan_run_and_drop_leak_nothing, the_figures_follow_what_is_allocated);

fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Plans, runs and drops one of several problems, with and without workspace, on a stream and buffers of its own.
fn cycle(device: &Device, index: usize) {
    let stream = device.stream().unwrap();
    let (ones, mut output) = (stream.zeros::<f16>(1024).unwrap(), device.stream().unwrap().zeros(1024).unwrap());
    if index % 10 == 9 {
        let sddmm = Sddmm::new(&Pattern::coo(&stream, [2, 3], &[1, 0], &[0, 2]).unwrap(), 8);
        sddmm.plan::<f16>(device).unwrap().run(&stream, &ones, &ones, &mut output).unwrap();
    } else {
        let conv =
            Conv::new([1, 8, 4, 4], [8, 8, 3, 3]).layout([Layout::ChannelsFirst, Layout::ChannelsLast][index % 2]);
        let pass = [Pass::Forward, Pass::Data, Pass::Filter][index % 3];
        let plan = conv.plan_untyped(pass, warpweft::DType::F16, warpweft::DType::F16, device).unwrap();
        plan.typed::<f16>().unwrap().run(&stream, &ones, &ones, &mut output).unwrap();
    }
    if index.is_multiple_of(100) {
        stream.download_pinned(&output, &mut stream.pinned(1024).unwrap()).unwrap();
    }
    stream.synchronize().unwrap();
}

/// The bytes of this crate's heap, and the pages of the whole process, the driver included, where the system tells.
fn host_memory() -> (usize, Option<usize>) {
    let pages = std::fs::read_to_string("/proc/self/statm").ok().and_then(|text| text.split(' ').nth(1)?.parse().ok());
    (HEAP.stats().bytes_allocated - HEAP.stats().bytes_deallocated, pages)
}

/// Lists of the window's entries would take 32 GiB, and those of the blocks' twice that.
#[test]
#[cfg(feature = "emulator")]
fn attention_over_a_million_tokens_plans_in_little_memory() {
    use warpweft::{Algorithm, Attention, Mask};
    const TOKENS: usize = 1 << 20;

    let (_alone, device) = (alone(), &Device::emulated(Arch::Sm90));
    let window = Pattern::mask(device, [TOKENS; 2], Mask::new().window(2048, 2048).global(2, 2)).unwrap();
    let (offsets, diagonal): (Vec<_>, Vec<_>) = ((0..=128).collect(), (0..128).collect());
    let blocks =
        Pattern::blocks(&device.stream().unwrap(), [TOKENS; 2], [TOKENS / 128; 2], &offsets, &diagonal).unwrap();
    for (pattern, dropout, algorithm) in
        [(&window, 0.0, Algorithm::Tiles), (&window, 0.1, Algorithm::Gather), (&blocks, 0.1, Algorithm::Gather)]
    {
        let (start, before) = (std::time::Instant::now(), HEAP.stats().bytes_allocated);
        let attention = Attention::new(pattern, 64).heads(4).dropout(dropout);
        let plans = [attention.forward::<f16>(device).unwrap(), attention.backward::<f16>(device).unwrap()];
        let heap = HEAP.stats().bytes_allocated - before;
        println!("{} entries: {heap} bytes allocated, {} in tables", pattern.len(), plans[1].table_bytes());
        assert!(pattern.len() > 1 << 32 && plans.iter().all(|plan| plan.algorithm() == algorithm), "{}", plans[1]);
        // The heap's total includes what the emulator needs to run the analysis, but is less than a list of columns.
        assert!(heap < 4 * pattern.len() && plans[1].table_bytes() < 128 * TOKENS);
        assert!(device.memory_usage().unwrap().peak_bytes < 512 * TOKENS && start.elapsed().as_secs() < 60);
    }
}

fn cycles_of_plan_run_and_drop_leak_nothing(device: &Device) {
    let (_alone, cycles) = (alone(), if device.ordinal().is_some() { 100_000 } else { 2_000 });
    (0..300).for_each(|index| cycle(device, index));
    let (before, (heap, pages)) = (device.memory_usage().unwrap(), host_memory());
    (0..cycles).for_each(|index| cycle(device, index));
    let (after, (later_heap, later_pages)) = (device.memory_usage().unwrap(), host_memory());
    println!(
        "before: {before:?}, {heap} bytes, {pages:?} pages\nafter: {after:?}, {later_heap} bytes, {later_pages:?} pages"
    );

    assert_eq!((after.used_bytes, after.pinned_bytes, after.reserved_bytes), (0, 0, before.reserved_bytes));
    // The harness allocates a little as it starts other tests, but less than a byte for each cycle.
    assert!(later_heap < heap + 2_000 && later_pages <= pages.map(|pages| pages + 256));
    assert!(after.free_bytes >= before.free_bytes.map(|free| free - (4 << 20)));
}

fn the_figures_follow_what_is_allocated(device: &Device) {
    let (_alone, stream) = (alone(), device.stream().unwrap());
    let held = (stream.zeros::<f32>(1 << 24).unwrap(), stream.pinned::<u16>(50).unwrap());
    let usage = device.memory_usage().unwrap();
    assert_eq!((usage.used_bytes, usage.pinned_bytes), (64 << 20, 100));
    assert!(usage.reserved_bytes >= 64 << 20);

    drop(held);
    stream.synchronize().and_then(|()| device.release_unused_memory()).unwrap();
    let usage = device.memory_usage().unwrap();
    assert_eq!((usage.used_bytes, usage.pinned_bytes, usage.reserved_bytes), (0, 0, 0));
    assert!(usage.peak_bytes >= 64 << 20);
}

#[test]
#[ignore = "needs an otherwise idle GPU and the `cuda` feature"]
fn a_full_gpu_says_what_is_free_and_works_afterwards() {
    let (_alone, device) = (alone(), Device::cuda(0).unwrap());
    let (stream, share) = (device.stream().unwrap(), device.memory_usage().unwrap().free_bytes.unwrap() / 5 * 3);
    let held = stream.zeros::<u8>(share).unwrap();
    let error = stream.zeros::<u8>(share).unwrap_err();
    let Error::OutOfMemory { bytes, free_bytes: Some(free), .. } = error else { panic!("{error}") };
    assert!(bytes == share && (share / 2..share).contains(&free), "{error}");

    drop(held);
    let again = stream.zeros::<u8>(share).unwrap();
    assert_eq!(stream.download(again.view(share - 1..).unwrap()).unwrap(), [0]);
    drop(again);
    stream.synchronize().and_then(|()| device.release_unused_memory()).unwrap();
}
