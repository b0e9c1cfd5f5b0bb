//! Probes of arithmetic, and of the ways in which threads work together.

use super::{Params, THREADS, grid_thread, probe};
use crate::instr::mbarrier::{self, Mbarrier};
use crate::instr::thread::{block_idx_x, grid_dim_x, sync_threads, thread_idx_x};
use crate::instr::{cluster, wgmma::WARPGROUP};
use crate::prelude::*;

/// Given a value and an operand a thread, reports its place, each exchange among lanes, and the value of the thread 64
/// before it, which a named barrier hands over. Takes a word of shared memory a thread.
pub struct Lanes;

impl Kernel for Lanes {
    probe!(Tier::Sm70);

    unsafe fn run(p: Arguments<'_, Params>) {
        let ([value, operand], thread) = (p.record(), thread_idx_x());
        (Shared::base() + 4 * thread).store(value);
        warp::sync_warp();
        let neighbour = (Shared::base() + 4 * (thread ^ 1)).load();
        let handed = if thread < 64 {
            thread::barrier_arrive(1, THREADS);
            0
        } else {
            thread::barrier_sync(1, THREADS);
            (Shared::base() + 4 * (thread - 64)).load()
        };
        p.report([
            block_idx_x(),
            grid_dim_x(),
            warp::warp_id(),
            warp::shuffle(value, operand),
            warp::shuffle_xor(value, operand),
            warp::ballot(value % 2 == 1),
            neighbour,
            handed,
        ]);
    }
}

/// Given a value a thread, leaves five words: the greatest, the least, the sum, a bit for each value modulo 31, and the sum
/// again by compare-and-swap. Each block's sum follows those. Takes a word of shared memory.
pub struct Atomics;

impl Kernel for Atomics {
    probe!(Tier::Sm70);

    unsafe fn run(p: Arguments<'_, Params>) {
        let ([value], block_sum) = (p.record(), Shared::base());
        p.output.atomic_max(value);
        p.output.offset(1).atomic_min(value);
        p.output.offset(2).atomic_add(value);
        p.output.offset(3).atomic_or(1 << (value % 31));
        let mut expected = 0u32;
        loop {
            match p.output.offset(4).atomic_compare_and_swap(expected, expected.wrapping_add(value)) {
                found if found == expected => break,
                found => expected = found,
            }
        }
        if thread_idx_x() == 0 {
            block_sum.store(0u32);
        }
        sync_threads();
        block_sum.atomic_add(value);
        sync_threads();
        if thread_idx_x() == 0 {
            p.output.offset((5 + block_idx_x()).into()).store(block_sum.load());
        }
    }
}

/// Given three f32 a thread, reports each floating-point instruction's result.
pub struct Floats;

impl Kernel for Floats {
    probe!(Tier::Sm80);

    unsafe fn run(p: Arguments<'_, Params>) {
        let [a, b, c] = p.record();
        let (a, b, c) = (f32::from_bits(a), f32::from_bits(b), f32::from_bits(c));
        let wide = float::fma_f64(f64::from(a) / 3.0, b.into(), c.into()).to_bits();
        p.report([
            float::exp2_approx(a).to_bits(),
            float::log2_approx(a.abs()).to_bits(),
            float::reciprocal_approx(a).to_bits(),
            float::fma_f32(a, b, c).to_bits(),
            wide as u32,
            (wide >> 32) as u32,
            float::f16_to_f32(float::f32_to_f16(a)).to_bits(),
            float::pack_f16(a, b),
            float::pack_bf16(a, b),
            float::sqrt_f32(a * a + 1.0).to_bits(),
            float::sqrt_f64(f64::from(b * b + 1.0)).to_bits() as u32,
            float::round_tf32(a),
        ]);
    }
}

/// Three warpgroups in clusters of two, which may overlap the kernel before. The second and third take the first's
/// registers, and each of their warps elects a lane to arrive in the other block, over three phases. The first then
/// reports its input, the rank that the other block left in its shared memory, and how many lanes were elected.
/// Takes 16 bytes of shared memory.
pub struct Handoff;

impl Kernel for Handoff {
    probe!(Tier::Sm90a, 3 * WARPGROUP, None);
    const PDL: bool = true;

    unsafe fn run(p: Arguments<'_, Params>) {
        const PHASES: u32 = 3;
        let (barrier, elected, rank) = (Mbarrier(Shared::base()), Shared::base() + 8, cluster::block_rank());
        if thread_idx_x() == 0 {
            barrier.init(2 * WARPGROUP / warp::LANES + 1);
            elected.store([0, rank]);
            mbarrier::fence_init();
        }
        cluster::sync_cluster();
        thread::launch_dependents_and_wait();

        if warp::warp_id() < WARPGROUP / warp::LANES {
            thread::shrink_registers::<40>();
            for phase in 0..PHASES {
                if thread_idx_x() == 0 {
                    barrier.arrive();
                }
                barrier.wait(phase % 2);
                cluster::sync_cluster();
            }
            p.input.offset(grid_thread()).prefetch();
            let [value] = p.record();
            p.report([value, cluster::load_from_block(rank ^ 1, elected + 4), elected.load()]);
            cluster::sync_cluster_relaxed();
        } else {
            thread::grow_registers::<232>();
            for _ in 0..PHASES {
                if warp::elect_one() {
                    elected.atomic_add(1);
                    barrier.arrive_in_block(rank ^ 1);
                }
                warp::sync_warp();
                cluster::sync_cluster();
            }
        }
    }
}
