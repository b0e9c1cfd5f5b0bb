//! The emulator catches broken kernels.
//!
//! Each kernel here is right, and a test shows it. The other tests switch on one [`Flaw`] in it and expect a report.
#![cfg(feature = "emulator")]
#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "these kernels break contracts on purpose")]

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use half::bf16;
use warpweft_emulator::{Fault, FaultKind, Gpu, Launch, Region, tensor_map};
use warpweft_kernels::instr::mbarrier::{self, Mbarrier};
use warpweft_kernels::instr::shared::{self, Shared};
use warpweft_kernels::instr::thread::{self, block_idx_x, thread_idx_x};
use warpweft_kernels::instr::tma::{self, TensorMap};
use warpweft_kernels::instr::wgmma::{self, Accumulator, Columns, Descriptor, Matrix};
use warpweft_kernels::instr::{cluster, cp_async, entry::Arguments, global::Global, warp};

const HOPPER: Gpu = Gpu { capability: 90, shared_bytes_per_block: 227 << 10, seed: 0 };
const SEEDS: u64 = 8;
/// The input and the output are this many tiles of 64 × 64 bf16 values.
const TILES: u32 = 4;
const TILE_BYTES: u32 = 64 * 128;
const WORDS: usize = (TILES * TILE_BYTES / 4) as usize;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    input_map: TensorMap,
    output_map: TensorMap,
    input: Global<u32>,
    output: Global<u32>,
    flaw: u64,
    padding: u64,
}

impl Params {
    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == flaw as u64 + 1
    }

    /// `wrong` with the flaw, else `right`.
    fn pick<T>(&self, flaw: Flaw, wrong: T, right: T) -> T {
        if self.has(flaw) { wrong } else { right }
    }
}

fn arguments(bytes: &[u8]) -> Arguments<'_, Params> {
    Arguments::new(bytemuck::from_bytes(bytes), bytes.as_ptr().addr() as u64)
}

const fn launch(name: &str, kernel: unsafe fn(&[u8]), blocks: u32, threads: u32, shared_bytes: u32) -> Launch<'_> {
    let (target, blocks, threads, cluster, pdl) = (90, [blocks, 1, 1], [threads, 1, 1], 1, false);
    Launch {
        name,
        target,
        kernel,
        params: &[],
        blocks,
        threads,
        cluster,
        shared_bytes,
        pdl,
        regions: &[],
        is_thorough: false,
    }
}

/// Small integers, so that sums of their products are exact.
fn input() -> Vec<bf16> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..2 * WORDS).map(|_| bf16::from(random.i8(-1..=1))).collect()
}

/// Runs a kernel on [`input`], and returns its output.
fn run(gpu: Gpu, launch: Launch<'_>, flaw: Option<Flaw>) -> Result<Vec<bf16>, Fault> {
    let input: Vec<u128> = bytemuck::cast_slice::<_, [u8; 16]>(&input()).iter().map(|&b| bytemuck::cast(b)).collect();
    let mut output = vec![0u128; input.len()];
    let (from, to) = (input.as_ptr().expose_provenance() as u64, output.as_mut_ptr().expose_provenance() as u64);
    let bytes = u64::from(TILES * TILE_BYTES);
    let regions = &[
        Region { name: "input", address: from, bytes, writable: false },
        Region { name: "output", address: to, bytes, writable: true },
    ];
    let (sizes, byte_strides) = (&[64, 64, TILES.into()], &[128, TILE_BYTES.into()]);
    let tensor = |address| tensor_map::Tensor {
        address,
        element_bytes: 2,
        sizes,
        byte_strides,
        swizzle_bytes: 128,
        rounds_to_tf32: false,
    };
    let upper = i32::from(matches!(flaw, Some(Flaw::StoreCornerOutside)));
    let params = Params {
        input_map: TensorMap(tensor_map::tiled(&tensor(from), &[64, 64, 1]).unwrap()),
        output_map: TensorMap(tensor_map::im2col(&tensor(to), &[0], &[upper], &[1], 64, 64).unwrap()),
        input: Global::new(from),
        output: Global::new(to),
        flaw: flaw.map_or(0, |flaw| flaw as u64 + 1),
        padding: 0,
    };
    // SAFETY: the regions are the two vectors, and no two blocks write the same word.
    unsafe { gpu.launch(&Launch { params: bytemuck::bytes_of(&params), regions, ..launch }) }?;
    Ok(bytemuck::cast_slice(&output).to_vec())
}

fn gpus() -> impl Iterator<Item = Gpu> {
    (0..SEEDS).map(|seed| Gpu { seed, ..HOPPER })
}

#[track_caller]
fn assert_computes(launch: Launch<'_>, expected: &[bf16]) {
    for gpu in gpus() {
        assert!(run(gpu, launch, None).unwrap()[..expected.len()] == *expected, "wrong with seed {}", gpu.seed);
    }
}

#[track_caller]
fn assert_reports(outcome: Result<Vec<bf16>, Fault>, kind: FaultKind, words: &str) {
    let Err(fault) = outcome else { panic!("no fault was reported") };
    assert!(fault.kind == kind && fault.to_string().contains(words), "{:?}: {fault}", fault.kind);
}

/// The first `words` of the input, with each run of `run` words backwards.
fn reversed(words: usize, run: usize) -> Vec<bf16> {
    input().as_chunks::<2>().0[..words].chunks(run).flat_map(|run| run.iter().rev()).flatten().copied().collect()
}

const COPY: Launch = Launch { pdl: true, ..launch("copy", copy, WORDS as u32 / 64, 64, 0) };

/// Copies the input, a word a thread.
unsafe fn copy(bytes: &[u8]) {
    let p = arguments(bytes);
    let index = u64::from(block_idx_x() * 64 + thread_idx_x());
    assert!(!p.has(Flaw::Panics) || index != 70, "index {index} is unlucky");
    if !p.has(Flaw::NoWaitForPredecessor) {
        thread::wait_for_predecessor();
    }
    let from = p.input.offset(index + p.pick(Flaw::ReadsPastEnd, 1, 0));
    let word = if p.has(Flaw::HoistableLoad) { from.load_constant() } else { from.load() };
    let to = p.pick(Flaw::WritesInput, p.input, p.output).offset(index);
    let to = p.pick(Flaw::WritesBeforeStart, to.offset(u64::MAX), to);
    if p.has(Flaw::MisalignedGlobal) && index == 1 { to.cast().store([word; 2]) } else { to.store(word) }
}

const REVERSE: Launch = launch("reverse", reverse, 1, 256, 1024);

/// Reverses each of four runs of 256 words, through shared memory.
unsafe fn reverse(bytes: &[u8]) {
    let p = arguments(bytes);
    let (base, thread) = (Shared::base(), thread_idx_x());
    for round in 0..4 {
        let index = u64::from(256 * round + thread);
        let slot = base + 4 * thread + p.pick(Flaw::PastShared, 4, 0);
        let slot = if thread == 5 { slot + p.pick(Flaw::MisalignedShared, 2, 0) } else { slot };
        if p.has(Flaw::NoCopyWait) || round % 2 == 1 {
            cp_async::copy(slot, p.input.offset(index), 4);
            cp_async::commit();
            if !p.has(Flaw::NoCopyWait) {
                cp_async::wait::<0>();
            }
        } else if !(p.has(Flaw::SkipsSlot) && thread == 9) {
            slot.store(p.input.offset(index).load());
        }
        if p.has(Flaw::SplitWarp) && thread == 40 {
            warp::sync_warp();
        }
        if !p.has(Flaw::NoBarrier) {
            thread::sync_threads();
        }
        p.output.offset(index).store((base + 4 * (255 - thread)).load());
        if !p.has(Flaw::NoSecondBarrier) {
            thread::barrier_sync(1, p.pick(Flaw::BarrierTooLarge, 288, 256));
        }
    }
}

const SHUFFLE: Launch = launch("shuffle", shuffle, 1, 64, 0);

/// Reverses each of two runs of 32 words, with shuffles.
unsafe fn shuffle(bytes: &[u8]) {
    let p = arguments(bytes);
    let index = thread_idx_x().into();
    if !(p.has(Flaw::LaneExits) && index == 35) {
        p.output.offset(index).store(warp::shuffle_xor(p.input.offset(index).load(), 31));
        // Nobody need wait for an arrival.
        thread::barrier_arrive(2, 128);
    }
}

const SHARE: Launch = Launch { cluster: 2, ..launch("share", share, 2, 32, TILE_BYTES + 16) };

/// Both blocks load the first tile and copy half of its first row. Each tells the other before, and after.
unsafe fn share(bytes: &[u8]) {
    let p = arguments(bytes);
    let (tile, rank, lane) = (Shared::base(), cluster::block_rank(), thread_idx_x());
    let (full, done) = (Mbarrier(tile + TILE_BYTES), Mbarrier(tile + TILE_BYTES + 8));
    if lane == 0 {
        full.init(1);
        done.init(64);
        mbarrier::fence_init();
    }
    if p.has(Flaw::NoClusterBarrier) {
        thread::sync_threads()
    } else {
        cluster::sync_cluster()
    }
    done.arrive_in_block(p.pick(Flaw::NoSuchRank, 2, rank ^ 1));
    if lane == 0 {
        full.arrive_expecting(TILE_BYTES);
        p.tensor_map(0).load(tile, full, [0; 3]);
    }
    if !(p.has(Flaw::ExitsWhileLoading) && rank == 1) {
        full.wait(0);
        if lane / 16 == rank {
            p.output.offset(lane.into()).store((tile + 4 * lane).load());
        }
        done.arrive_in_block(rank ^ 1);
        if !p.has(Flaw::ExitsBeforePeer) {
            done.wait(0);
        }
    }
}

const GRAM: Launch = launch("gram", gram, 1, 256, 3 * TILE_BYTES + 32);

/// Sums each tile times its transpose, through a pipeline of two stages. The second warpgroup loads.
unsafe fn gram(bytes: &[u8]) {
    let p = arguments(bytes);
    let stage = |tile: u32| Shared::base() + tile % 2 * TILE_BYTES;
    let full = |tile: u32| Mbarrier(Shared::base() + 3 * TILE_BYTES + tile % 2 * 8);
    let empty = |tile: u32| Mbarrier(full(tile).0 + 16);
    if thread_idx_x() == 0 {
        for tile in 0..2 {
            full(tile).init(1);
            empty(tile).init(128);
        }
        if !p.has(Flaw::NoInitFence) {
            mbarrier::fence_init();
        }
    }
    thread::sync_threads();

    if thread_idx_x() >= 128 {
        for tile in (0..TILES).filter(|_| thread_idx_x() == 128) {
            if !p.has(Flaw::NoEmptyWait) {
                empty(tile).wait((tile / 2 % 2) ^ 1);
            }
            full(tile).arrive_expecting(TILE_BYTES + p.pick(Flaw::ExpectsTooMuch, 16, 0));
            let map = p.tensor_map(p.pick(Flaw::WrongMap, offset_of!(Params, output_map), 0));
            map.load(stage(tile), full(tile), [p.pick(Flaw::MisalignedBox, 1, 0), 0, tile as i32]);
        }
        return;
    }

    let mut acc = Accumulator::<Columns<64>>::ZERO;
    for tile in 0..TILES {
        if !p.has(Flaw::NoFullWait) || tile == 0 {
            full(tile).wait(tile / 2 % 2);
        }
        if !p.has(Flaw::NoWgmmaFence) {
            wgmma::fence();
        }
        for k_block in 0..4 {
            let rows = Descriptor::<128>::rows(stage(tile)).advanced(32 * k_block);
            let rows = rows.advanced(p.pick(Flaw::WgmmaPastShared, 3 * TILE_BYTES, 0));
            acc.multiply_add::<bf16, _, _>(rows, rows, true);
        }
        wgmma::commit();
        if p.has(Flaw::EarlyRelease) {
            empty(tile).arrive();
        }
        if !(p.has(Flaw::NoWgmmaWait) && tile == TILES - 1) {
            wgmma::wait::<0>();
        }
        if !p.has(Flaw::EarlyRelease) {
            empty(tile).arrive();
        }
    }
    if p.has(Flaw::WarpAlone) && thread_idx_x() / 32 == 2 {
        wgmma::commit();
    }
    store_tile(&p, acc.read(), Shared::base() + 2 * TILE_BYTES);
}

/// Stores a warpgroup's accumulators as the output's first tile.
unsafe fn store_tile(p: &Arguments<'_, Params>, acc: &[f32; 32], staging: Shared) {
    let (warp, lane) = (thread_idx_x() / 32, warp::lane_id());
    for (pair, values) in (0..).zip(acc.as_chunks::<2>().0) {
        let (row, chunk) = (16 * warp + lane / 4 + 8 * (pair % 2), pair / 2);
        (staging + 128 * row + 16 * (chunk ^ (row % 8)) + 4 * (lane % 4)).store(values.map(bf16::from_f32));
    }
    if !p.has(Flaw::NoProxyFence) {
        shared::fence_async_proxy();
    }
    thread::barrier_sync(1, 128);
    if thread_idx_x() == 0 {
        p.tensor_map(offset_of!(Params, output_map)).store_im2col_3d(staging, [0; 3]);
        tma::commit_stores();
        if p.has(Flaw::ReusesStaging) {
            staging.store(0u32);
        }
        if !p.has(Flaw::NoStoreWait) {
            tma::wait_stores_read::<0>();
        }
    }
}

const OVERRUN: Launch = launch("overrun", overrun, 1, 128, 2 * TILE_BYTES + 8);

/// Multiplies rows 3 to 67 of a tile of 64 rows by the tile's transpose, over 16 columns.
unsafe fn overrun(bytes: &[u8]) {
    let p = arguments(bytes);
    let (tile, full) = (Shared::base(), Mbarrier(Shared::base() + 2 * TILE_BYTES));
    if thread_idx_x() == 0 {
        full.init(1);
        mbarrier::fence_init();
        full.arrive_expecting(TILE_BYTES);
        p.tensor_map(0).load(tile, full, [0; 3]);
    }
    thread::sync_threads();
    full.wait(0);
    let mut acc = Accumulator::<Columns<64>>::ZERO;
    wgmma::fence();
    acc.multiply_add::<bf16, _, _>(Descriptor::<128>::rows(tile + 3 * 128), Descriptor::<128>::rows(tile), false);
    wgmma::commit();
    wgmma::wait::<0>();
    thread::sync_threads();
    store_tile(&p, acc.read(), tile);
}

const REGISTERS: Launch = launch("registers", registers, 1, 384, 0);

/// Moves registers from one warpgroup to the other two, and then copies a word a thread.
unsafe fn registers(bytes: &[u8]) {
    let p = arguments(bytes);
    match thread_idx_x() / 128 {
        0 => thread::shrink_registers::<40>(),
        _ if p.has(Flaw::TooManyRegisters) => thread::grow_registers::<240>(),
        _ => thread::grow_registers::<232>(),
    }
    let index = thread_idx_x().into();
    p.output.offset(index).store(p.input.offset(index).load());
}

/// Stamps the flaws, and for each a test that every seed reports it in these words.
macro_rules! flaws {
    ($($test:ident: $launch:ident with $flaw:ident => $kind:ident, $words:literal;)*) => {
        #[derive(Clone, Copy)]
        enum Flaw {
            $($flaw,)*
            /// May give a wrong answer, and no report.
            NoSecondBarrier,
            /// Shows under only some seeds.
            NoClusterBarrier,
        }

        $(#[test]
        fn $test() {
            for gpu in gpus() {
                assert_reports(run(gpu, $launch, Some(Flaw::$flaw)), FaultKind::$kind, $words);
            }
        })*
    };
}

flaws! {
    read_past_the_end: COPY with ReadsPastEnd => OutOfBounds, "copy, block 127, thread 63: reads 4 bytes out of bounds";
    write_before_the_start: COPY with WritesBeforeStart => OutOfBounds, "block 0, thread 0: writes 4 bytes out of";
    write_to_an_input: COPY with WritesInput => OutOfBounds, "`input` (32768 read-only bytes)";
    misaligned_store: COPY with MisalignedGlobal => Misaligned, "thread 1: accesses 8 bytes at byte 4 of `output`";
    no_wait_for_the_kernel_before: COPY with NoWaitForPredecessor => MissingWait, "the kernel before may still run";
    load_that_may_pass_that_wait: COPY with HoistableLoad => MissingWait, "ld.global.nc";
    panic_in_a_kernel: COPY with Panics => Panic, "block 1, thread 6: panicked: index 70 is unlucky";

    write_past_shared_memory: REVERSE with PastShared => OutOfBounds, "thread 255: accesses 4 bytes out of bounds";
    misaligned_shared_store: REVERSE with MisalignedShared => Misaligned, "thread 5: shared byte 22 is not aligned";
    read_of_unwritten_shared_memory: REVERSE with SkipsSlot => Unwritten, "thread 246: reads shared byte 36";
    no_barrier_before_a_read: REVERSE with NoBarrier => Unwritten, "which nothing has written";
    no_wait_for_cp_async: REVERSE with NoCopyWait => MissingWait, "while an asynchronous copy to it is in flight";
    barrier_that_cannot_fill: REVERSE with BarrierTooLarge => Deadlock, "block 0, threads 0..256 for barrier 1";
    lanes_at_different_collectives: REVERSE with SplitWarp => Divergence, "bar.warp.sync";
    shuffle_from_an_exited_lane: SHUFFLE with LaneExits => Divergence, "thread 60: shuffles from lane 3";

    arrival_outside_the_cluster: SHARE with NoSuchRank => InvalidOperand, "rank 2 in a cluster of 2";
    exit_during_a_load: SHARE with ExitsWhileLoading => MissingWait, "rank 1";
    arrival_in_an_exited_block: SHARE with ExitsBeforePeer => MissingWait, "which has exited";

    no_fence_after_mbarrier_init: GRAM with NoInitFence => MissingFence, "the initialisation of the mbarrier";
    no_wait_for_a_load: GRAM with NoFullWait => MissingWait, "while an asynchronous copy to it is in flight";
    no_wait_for_a_free_stage: GRAM with NoEmptyWait => InvalidOperand, "thread 128: one arrival too many";
    stage_freed_before_its_wgmma_ends: GRAM with EarlyRelease => MissingWait, "while a wgmma or tensor store reads";
    bytes_that_never_come: GRAM with ExpectsTooMuch => Deadlock, "phase 0 lacks 0 of 1 arrivals and 16 bytes";
    map_of_the_wrong_mode: GRAM with WrongMap => InvalidOperand, "tiled and im2col";
    misaligned_box: GRAM with MisalignedBox => Misaligned, "a box starts 2 bytes along";
    no_wgmma_fence: GRAM with NoWgmmaFence => MissingFence, "no wgmma.fence";
    no_wait_for_a_wgmma: GRAM with NoWgmmaWait => MissingWait, "reads an accumulator";
    wgmma_past_shared_memory: GRAM with WgmmaPastShared => OutOfBounds, "out of bounds, at shared byte";
    warp_without_its_group: GRAM with WarpAlone => Divergence, "thread 64: its warp ran 29 warpgroup instructions";
    no_proxy_fence: GRAM with NoProxyFence => MissingFence, "no proxy fence";
    write_under_a_store: GRAM with ReusesStaging => MissingWait, "while a wgmma or tensor store reads";
    store_corner_outside_the_tensor: GRAM with StoreCornerOutside => InvalidOperand, "corners leave the tensor";
    exit_during_a_store: GRAM with NoStoreWait => MissingWait, "thread 0: the block exits";
    more_registers_than_there_are: REGISTERS with TooManyRegisters => Deadlock, "for registers";
}

/// The sum over `tiles` tiles of the dot product of two rows' first `depth` values.
fn dot(input: &[bf16], tiles: usize, depth: usize, [a, b]: [usize; 2]) -> bf16 {
    let ks = (0..tiles).flat_map(|tile| (0..depth).map(move |k| 64 * 64 * tile + k));
    bf16::from_f32(ks.map(|k| input[64 * a + k].to_f32() * input[64 * b + k].to_f32()).sum())
}

#[test]
fn the_kernels_are_right_without_their_flaws() {
    let input = input();
    assert_computes(COPY, &input);
    assert_computes(REVERSE, &reversed(1024, 256));
    assert_computes(SHUFFLE, &reversed(64, 32));
    assert_computes(SHARE, &input[..64]);
    assert_computes(REGISTERS, &input[..768]);
    assert_computes(GRAM, &Vec::from_iter((0..64 * 64).map(|i| dot(&input, TILES as usize, 64, [i / 64, i % 64]))));
}

#[test]
fn no_barrier_before_a_write_gives_no_right_answer() {
    let right = reversed(1024, 256);
    for gpu in gpus() {
        let outcome = run(gpu, REVERSE, Some(Flaw::NoSecondBarrier));
        assert!(!outcome.is_ok_and(|output| output.starts_with(&right)), "seed {}", gpu.seed);
    }
}

#[test]
fn no_cluster_barrier_shows_whenever_a_block_arrives_before_its_peer_has_started() {
    let faults: Vec<_> = gpus().filter_map(|gpu| run(gpu, SHARE, Some(Flaw::NoClusterBarrier)).err()).collect();
    assert!(!faults.is_empty());
    faults.into_iter().for_each(|fault| assert_reports(Err(fault), FaultKind::Unwritten, "where none is initialised"));
}

#[test]
fn unwritten_rows_poison_only_their_own_accumulators() {
    let (input, output) = (input(), run(HOPPER, OVERRUN, None).unwrap());
    let (kept, discarded) = output[..64 * 64].split_at(61 * 64);
    assert!(kept.iter().copied().eq((0..61 * 64).map(|i| dot(&input, 1, 16, [i / 64 + 3, i % 64]))));
    assert!(discarded.iter().all(|sum| sum.is_nan()));
}

#[test]
fn an_architecture_refuses_what_it_lacks() {
    for (capability, launch, words) in [
        (70, REVERSE, "cp.async needs sm_80, but this is sm_70"),
        (80, GRAM, "mbarrier needs sm_90, but this is sm_80"),
        (100, GRAM, "wgmma needs sm_90a, but this is sm_100"),
        (89, SHARE, "clusters need sm_90"),
        (89, COPY, "programmatic dependent launch needs sm_90"),
        (90, Launch { shared_bytes: 228 << 10, ..REVERSE }, "233472 shared bytes, but sm_90 has 232448"),
    ] {
        assert_reports(run(Gpu { capability, ..HOPPER }, launch, None), FaultKind::Unsupported, words);
    }
}

#[test]
fn impossible_launches_are_refused() {
    for (launch, words) in [
        (Launch { blocks: [0, 1, 1], ..COPY }, "the grid has 0 blocks"),
        (Launch { blocks: [1 << 31, 1, 1], ..COPY }, "the grid has 2147483648 blocks"),
        (Launch { threads: [1025, 1, 1], ..COPY }, "a block has 1025 threads"),
        (Launch { cluster: 16, ..COPY }, "a cluster has 16 blocks"),
        (Launch { blocks: [3, 1, 1], ..SHARE }, "3 blocks do not make whole clusters of 2"),
    ] {
        assert_reports(run(HOPPER, launch, None), FaultKind::InvalidLaunch, words);
    }
}
