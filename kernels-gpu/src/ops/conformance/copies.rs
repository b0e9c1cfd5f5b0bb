//! Probes of the instructions that move data.

use super::{Params, THREADS, probe};
use crate::instr::mbarrier::{self, Mbarrier};
use crate::instr::thread::{sync_threads, thread_idx_x};
use crate::instr::{shared, tma};
use crate::prelude::*;

/// Reverses 128 values of 16 bytes, then as many of 8, 4 and 2, each through its place in shared memory.
pub struct Widths;

impl Kernel for Widths {
    probe!(Tier::Sm70);

    unsafe fn run(p: Arguments<'_, Params>) {
        reverse::<[u32; 4]>(&p, 0);
        reverse::<[u32; 2]>(&p, 16 * THREADS);
        reverse::<u32>(&p, 24 * THREADS);
        reverse::<u16>(&p, 28 * THREADS);
    }
}

/// # Safety
///
/// Collective over the block. Both buffers and shared memory hold a `T` a thread from byte `start` on.
unsafe fn reverse<T: Pod>(p: &Params, start: u32) {
    let (thread, size) = (thread_idx_x(), size_of::<T>() as u32);
    let index = u64::from(start / size + thread);
    let from = p.input.cast::<T>().offset(index);
    (Shared::base() + start + size * thread).store(if thread % 2 == 0 { from.load() } else { from.load_constant() });
    sync_threads();
    p.output.cast::<T>().offset(index).store((Shared::base() + start + size * (THREADS - 1 - thread)).load());
}

/// Copies 128 values of 16 bytes, then as many of 8 and 4, over shared memory that is all ones, and dumps it.
/// Of a value of `n` bytes, thread `t` reads `t % (n + 1)`.
pub struct CpAsync;

impl Kernel for CpAsync {
    probe!(Tier::Sm80);

    unsafe fn run(p: Arguments<'_, Params>) {
        copy_prefix::<[u32; 4]>(&p, 0, [!0; 4]);
        copy_prefix::<[u32; 2]>(&p, 16 * THREADS, [!0; 2]);
        copy_prefix::<u32>(&p, 24 * THREADS, !0);
        // The first group has landed, and can be used while the others are in flight.
        cp_async::wait::<2>();
        let first = Shared::base() + 16 * thread_idx_x();
        first.store(first.load::<[u32; 4]>());
        cp_async::wait::<0>();
        p.dump(Shared::base(), 28 * THREADS);
    }
}

/// # Safety
///
/// Collective over the block. The input and shared memory hold a `T` a thread from byte `start` on.
unsafe fn copy_prefix<T: Pod>(p: &Params, start: u32, ones: T) {
    let (thread, size) = (thread_idx_x(), size_of::<T>() as u32);
    let to = Shared::base() + start + size * thread;
    to.store(ones);
    sync_threads();
    cp_async::copy(to, p.input.cast::<T>().offset((start / size + thread).into()), thread % (size + 1));
    cp_async::commit();
}

/// Copies like [`CpAsync`], but waits at an `mbarrier` that the copies hold. It follows them in shared memory.
pub struct HeldBarrier;

impl Kernel for HeldBarrier {
    probe!(Tier::Sm90a);

    unsafe fn run(p: Arguments<'_, Params>) {
        let done = Mbarrier(Shared::base() + 28 * THREADS);
        if thread_idx_x() == 0 {
            done.init(THREADS);
        }
        copy_prefix::<[u32; 4]>(&p, 0, [!0; 4]);
        copy_prefix::<[u32; 2]>(&p, 16 * THREADS, [!0; 2]);
        copy_prefix::<u32>(&p, 24 * THREADS, !0);
        cp_async::hold(done);
        done.arrive();
        done.wait(0);
        p.dump(Shared::base(), 28 * THREADS);
    }
}

/// The instruction that [`BoxLoad`] uses.
#[derive(Clone, Copy, Debug)]
pub enum LoadMode {
    /// A tiled load of rank 3.
    Tiled,
    /// An im2col load with one spatial axis.
    Im2col3,
    /// An im2col load with two spatial axes.
    Im2col4,
    /// An im2col load with three spatial axes.
    Im2col5,
}

/// Loads a box and dumps it. An `mbarrier` follows the box in shared memory.
///
/// Arguments: the box's offset in shared memory, its bytes, a [`LoadMode`], five coordinates and three taps.
pub struct BoxLoad;

impl Kernel for BoxLoad {
    probe!(Tier::Sm90a);

    unsafe fn run(p: Arguments<'_, Params>) {
        let [offset, bytes, mode, a, b, c, d, e, w, h, depth, _] = p.args;
        let (a, b, c, d, e) = (a as i32, b as i32, c as i32, d as i32, e as i32);
        let (w, h, depth) = (w as u16, h as u16, depth as u16);
        let (map, to) = (p.tensor_map(0), Shared::base() + offset);
        let done = Mbarrier(to + bytes);
        if thread_idx_x() == 0 {
            map.prefetch();
            done.init(1);
            mbarrier::fence_init();
        }
        sync_threads();
        if thread_idx_x() == 0 {
            done.arrive_expecting(bytes);
            if mode == LoadMode::Tiled as u32 {
                map.load(to, done, [a, b, c]);
            } else if mode == LoadMode::Im2col3 as u32 {
                map.load_im2col(to, done, [a, b, c], [w]);
            } else if mode == LoadMode::Im2col4 as u32 {
                map.load_im2col(to, done, [a, b, c, d], [w, h]);
            } else {
                map.load_im2col(to, done, [a, b, c, d, e], [w, h, depth]);
            }
        }
        done.wait(0);
        p.dump(to, bytes);
    }
}

/// Copies the input to shared memory, and stores it from there through an im2col map of rank 3.
///
/// Arguments: the box's offset in shared memory, its bytes, and three coordinates.
pub struct BoxStore;

impl Kernel for BoxStore {
    probe!(Tier::Sm90a);

    unsafe fn run(p: Arguments<'_, Params>) {
        let [offset, bytes, channel, w, image, ..] = p.args;
        p.fill(Shared::base() + offset, bytes);
        shared::fence_async_proxy();
        sync_threads();
        if thread_idx_x() == 0 {
            p.tensor_map(0).store_im2col_3d(Shared::base() + offset, [channel as i32, w as i32, image as i32]);
            tma::commit_stores();
            tma::wait_stores_read::<0>();
        }
    }
}
