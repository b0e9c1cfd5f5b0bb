//! Right kernels, whose results the tests know.

use warpweft_std::atomic::Ordering::{AcqRel, Relaxed};
use warpweft_std::prelude::*;
use warpweft_std::shared::dynamic_shared_slice;
use warpweft_std::tma::{self, Mbarrier, TensorMapRef};
use warpweft_std::wgmma::{self, Accumulator, Columns, Descriptor, Matrix};

/// Stores each thread's place in the grid, and its lane, at its number.
#[kernel]
pub fn places(mut places: SliceMut<[u32; 4]>) {
    let at = thread::index_3d();
    places[thread::index() as usize] = [at.x, at.y, at.z, warp::lane_id()];
}

/// Takes values of each kind of size.
#[kernel]
pub fn values(byte: u8, half: f16, triple: [u16; 3], wide: f64, large: [u64; 20], mut echo: SliceMut<f64>) {
    let found = [byte.into(), half.widen().into(), triple[2].into(), wide, large[19] as f64];
    (0..found.len()).for_each(|i| echo[i] = found[i]);
}

/// Rounds each value to both 16-bit types.
#[kernel]
pub fn narrowed(x: &[f32], mut rounded: SliceMut<[u16; 2]>) {
    let i = thread::index_1d() as usize;
    rounded[i] = [bf16::narrow(x[i]).to_bits(), f16::narrow(x[i]).to_bits()];
}

/// Has no parameter.
#[kernel(launch_bounds(64, 2))]
pub fn idle() {}

/// The length of [`functions!`](crate::functions).
pub const FUNCTIONS: usize = 33;

/// The functions of `$x` that both [`GpuFloat`] and `std` have, given the function `$of` that makes its type of an f32.
#[macro_export]
macro_rules! functions {
    ($x:ident, $of:path) => {
        $crate::functions!(@ $x; floor ceil round trunc fract sqrt cbrt exp exp2 exp_m1 ln ln_1p log2 log10 sin cos tan asin
            acos atan sinh cosh tanh asinh atanh;
            ($x + $of(1.0)).acosh(), $x.hypot($of(2.0)), $x.powf($of(1.5)), $x.powi(-3), $x.log($of(3.0)),
            $x.atan2($of(-1.0)), $x.mul_add($x, $of(1.0)), $x.sin_cos().1)
    };
    (@ $x:ident; $($unary:ident)*; $($other:expr),*) => { [$($x.$unary(),)* $($other),*] };
}

/// It is generic so that `std`'s methods cannot stand in for the trait's on the emulator.
fn functions_of<R: GpuFloat + From<f32> + core::ops::Add<Output = R>>(x: R) -> [R; FUNCTIONS] {
    functions!(x, R::from)
}

/// The accurate functions of each value in both types, and the fast ones.
#[kernel(launch_bounds(32))]
pub fn floats(
    x: &[f32],
    mut single: SliceMut<[f32; FUNCTIONS]>,
    mut double: SliceMut<[f64; FUNCTIONS]>,
    mut quick: SliceMut<[f32; 10]>,
) {
    use fast::*;
    let i = thread::index_1d() as usize;
    let x = x[i];
    (single[i], double[i]) = (functions_of(x), functions_of(f64::from(x)));
    quick[i] = [exp(x), exp2(x), ln(x), log2(x), sin(x), cos(x), tanh(x), recip(x), rsqrt(x), x.rsqrt()];
}

/// Exchanges each thread's number, as a wide value.
#[kernel]
pub fn exchanges(mut results: SliceMut<[u64; 8]>) {
    let rank = block::thread_rank();
    let own = u64::from(rank) << 32 | 1;
    results[rank as usize] = [
        warp::shuffle(own, 37),
        warp::shuffle_xor(own, 3),
        warp::shuffle_up(own, 2),
        warp::shuffle_down(own, 2),
        warp::ballot(rank.is_multiple_of(4)).into(),
        warp::reduce(own, |a, b| a + b),
        block::reduce(own, |a, b| a + b),
        block::reduce(rank as u16, u16::max).into(),
    ];
}

/// A histogram of `keys` modulo 4, in each block's shared memory and then in `counts`, and three more atomic updates.
#[kernel]
pub fn histogram(
    keys: &[u32],
    counts: SliceMut<u32>,
    least: SliceMut<i64>,
    single: SliceMut<f32>,
    double: SliceMut<f64>,
) {
    let (own, rank) = (shared_array![u32; 4], block::thread_rank() as usize);
    let key = keys[thread::index_1d() as usize];
    if rank < 4 {
        own.atomic(rank).store(0, Relaxed);
    }
    thread::sync_threads();
    own.atomic(key as usize % 4).fetch_add(1, Relaxed);
    least.atomic(0).fetch_min(-i64::from(key), AcqRel);
    let (sum, mut seen) = (single.atomic(0), 0.0);
    while let Err(other) = sum.compare_exchange(seen, seen + 1.0, Relaxed, Relaxed) {
        seen = other;
    }
    sum.fetch_add(key as f32, Relaxed);
    double.atomic(0).fetch_add(0.5, Relaxed);
    thread::sync_threads();
    if rank < 4 {
        counts.atomic(rank).fetch_add(own[rank], Relaxed);
    }
}

/// Passes vectors to the next lane through parts of dynamic shared memory, beside two static arrays of one macro.
#[kernel]
pub fn neighbours(x: &[f16], mut y: SliceMut<f16>, mut sizes: SliceMut<u32>) {
    macro_rules! two_arrays {
        () => {
            (shared_array![u32; 1], shared_array![u32; 1])
        };
    }
    let (lane, (mut first, mut second)) = (warp::lane_id() as usize, two_arrays!());
    let (_, rest) = dynamic_shared_slice::<u8>().split_at(16);
    let mut staged = rest.cast::<f16>();
    staged.store(4 * lane, x.load::<4>(4 * lane));
    if thread::first() {
        (first[0], second[0]) = (staged.len() as u32, 7);
    }
    warp::sync_warp();
    y.store(4 * lane, staged.load::<4>(4 * ((lane + 1) % 32)));
    if lane == 1 {
        sizes.store(0, [first[0], second[0]]);
    }
}

/// `c = a · bᵀ` for two 64 × 64 matrices, by TMA and `wgmma`. It needs 16 KiB of dynamic shared memory.
#[kernel(launch_bounds(128), arch = "sm_90a")]
pub fn hopper_gemm(mut c: SliceMut<f32>, a: TensorMapRef, b: TensorMapRef) {
    const TILE: usize = 64 * 64;
    let (tiles, rank) = (dynamic_shared_slice::<bf16>(), block::thread_rank() as usize);
    let (landed, at) = (Mbarrier(shared_array![u64; 1].shared_address(0)), [0, TILE].map(|i| tiles.shared_address(i)));
    let mut acc = Accumulator::<Columns<64>>::ZERO;
    // SAFETY: one thread starts the copies, all wait for them, and the block is one warpgroup.
    let acc = unsafe {
        if rank == 0 {
            landed.init(1);
            tma::fence_init();
            landed.arrive_expecting(4 * TILE as u32);
            a.load(at[0], landed, [0, 0]);
            b.load(at[1], landed, [0, 0]);
        }
        thread::sync_threads();
        landed.wait(0);
        wgmma::fence();
        for k in 0..4 {
            let [a, b] = at.map(|tile| Descriptor::<128>::rows(tile).advanced(32 * k));
            acc.multiply_add::<bf16, _, _>(a, b, true);
        }
        wgmma::commit();
        wgmma::wait::<0>();
        acc.read()
    };
    for i in 0..16 {
        let (row, column) = (rank / 32 * 16 + rank % 32 / 4 + i % 2 * 8, i / 2 * 8 + rank % 4 * 2);
        c.store(row * 64 + column, [acc[2 * i], acc[2 * i + 1]]);
    }
}
