//! Probes of the tensor cores, and of the instructions that load their operands.

use super::{Params, THREADS, probe};
use crate::instr::mma::{self, Format, Operand};
use crate::instr::thread::{sync_threads, thread_idx_x};
use crate::instr::wgmma::{self, Accumulator, Columns, Descriptor, Matrix, Width};
use crate::instr::{dmma, shared};
use crate::prelude::*;

/// Copies 128 rows of 16 bytes to shared memory, of which thread `t` points at row `127 - t`.
///
/// Reports its words of 1, 2 and 4 matrices, and then of as many transposed. If `STORE`, it instead stores its four
/// input words as matrices, transposed if the first argument is nonzero, and dumps shared memory.
pub struct Fragments<const STORE: bool>;

impl<const STORE: bool> Kernel for Fragments<STORE> {
    probe!(if STORE { Tier::Sm90a } else { Tier::Sm80 });

    unsafe fn run(p: Arguments<'_, Params>) {
        let row = Shared::base() + 16 * (THREADS - 1 - thread_idx_x());
        if STORE {
            row.store_matrices(p.record(), p.args[0] != 0);
            return p.dump(Shared::base(), 16 * THREADS);
        }
        p.fill(Shared::base(), 16 * THREADS);
        sync_threads();
        let ([a], [b, c], [d, e, f, g]) = (row.load_matrices(), row.load_matrices(), row.load_matrices());
        let ([h], [i, j]) = (row.load_matrices_transposed(), row.load_matrices_transposed());
        let [k, l, m, n] = row.load_matrices_transposed();
        p.report([a, b, c, d, e, f, g, h, i, j, k, l, m, n]);
    }
}

/// Given the registers of A, B and the accumulators, reports the new accumulators. The first argument is a [`Format`].
pub struct Mma;

impl Kernel for Mma {
    probe!(Tier::Sm80);

    unsafe fn run(p: Arguments<'_, Params>) {
        let [a0, a1, a2, a3, b0, b1, c0, c1, c2, c3] = p.record();
        let (a, b, mut acc) = ([a0, a1, a2, a3], [b0, b1], bytemuck::cast([c0, c1, c2, c3]));
        if p.args[0] == Format::Bf16 as u32 {
            mma::multiply_add::<half::bf16>(&mut acc, a, b);
        } else if p.args[0] == Format::F16 as u32 {
            mma::multiply_add::<half::f16>(&mut acc, a, b);
        } else {
            mma::multiply_add::<mma::Tf32>(&mut acc, a, b);
        }
        p.report::<4>(bytemuck::cast(acc));
    }
}

/// Given the registers of an f16 A, B and the accumulators for `m16n8k8`, reports the new accumulators.
pub struct MmaK8;

impl Kernel for MmaK8 {
    probe!(Tier::Sm75);

    unsafe fn run(p: Arguments<'_, Params>) {
        let [a0, a1, b, c0, c1, c2, c3] = p.record();
        let mut acc = bytemuck::cast([c0, c1, c2, c3]);
        mma::multiply_add_k8(&mut acc, [a0, a1], b);
        p.report::<4>(bytemuck::cast(acc));
    }
}

/// Given the f64 registers of A, B and the accumulators, reports the new accumulators.
pub struct Dmma<const ROWS: u32>;

impl<const ROWS: u32> Kernel for Dmma<ROWS> {
    probe!(if ROWS == 16 { Tier::Sm90a } else { Tier::Sm80 });

    unsafe fn run(p: Arguments<'_, Params>) {
        let [a0, a1, b, c0, c1, c2, c3]: [f64; 7] = bytemuck::cast(p.record::<14>());
        let mut acc = [[c0, c1], [c2, c3]];
        dmma::multiply_add::<ROWS>(&mut acc, [a0, a1], b);
        p.report::<8>(bytemuck::cast(acc));
    }
}

/// The layout of a [`Descriptor`], as a value.
#[derive(Clone, Copy, Debug)]
pub struct Lines {
    /// The bytes in a line.
    pub span: u32,
    /// Whether the operand is MN-major.
    pub transposed: bool,
}

/// What a [`Wgmma`] probe multiplies.
#[derive(Clone, Copy, Debug)]
pub struct WgmmaSpec {
    /// The types of A and B.
    pub formats: [Format; 2],
    /// The N of the instruction.
    pub columns: u32,
    /// The layouts of A and B.
    pub operands: [Lines; 2],
}

/// Makes either kind of [`Descriptor`].
pub trait Layout: Matrix {
    /// This layout, as a value.
    const LINES: Lines;

    /// The operand that lies `advance` bytes after the one at `start`.
    fn at(start: Shared, box_bytes: u32, advance: u32) -> Self;
}

impl<const SPAN: u32> Layout for Descriptor<SPAN> {
    const LINES: Lines = Lines { span: SPAN, transposed: false };

    fn at(start: Shared, _: u32, advance: u32) -> Self {
        Self::rows(start).advanced(advance)
    }
}

impl<const SPAN: u32> Layout for Descriptor<SPAN, true> {
    const LINES: Lines = Lines { span: SPAN, transposed: true };

    fn at(start: Shared, box_bytes: u32, advance: u32) -> Self {
        Self::boxes(start, box_bytes).advanced(advance)
    }
}

/// Copies the input to shared memory, issues a `wgmma` that the next discards, adds up two more, and reports them.
///
/// Arguments: the input's bytes, then for A and for B its offset, a box's bytes, and those to its second k-block.
pub struct Wgmma<T, W, A, B>(PhantomData<(T, W, A, B)>);

impl<T: Operand, W: Width, A: Layout, B: Layout> Kernel for Wgmma<T, W, A, B> {
    probe!(
        Tier::Sm90a,
        THREADS,
        Some(WgmmaSpec { formats: [T::FORMAT, T::B_FORMAT], columns: W::COLUMNS, operands: [A::LINES, B::LINES] })
    );

    unsafe fn run(p: Arguments<'_, Params>) {
        let [bytes, a_offset, a_box, a_stride, b_offset, b_box, b_stride, ..] = p.args;
        p.fill(Shared::base(), bytes);
        shared::fence_async_proxy();
        sync_threads();

        let a = |k_block: u32| A::at(Shared::base() + a_offset, a_box, k_block * a_stride);
        let b = |k_block: u32| B::at(Shared::base() + b_offset, b_box, k_block * b_stride);
        let mut acc = Accumulator::<W>::ZERO;
        wgmma::fence();
        acc.multiply_add::<T, _, _>(a(1), b(0), false);
        acc.multiply_add::<T, _, _>(a(0), b(0), false);
        acc.multiply_add::<T, _, _>(a(1), b(1), true);
        wgmma::commit();
        wgmma::wait::<0>();

        let (acc, count) = (acc.read(), W::COLUMNS / 2);
        let to = p.output.cast::<f32>().offset((thread_idx_x() * count).into());
        for i in 0..count as usize {
            to.offset(i as u64).store(acc[i]);
        }
    }
}

/// Given the registers of A, multiplies them by a B of 32 rows that follows in the input, and reports the result.
pub struct WgmmaFragment<T, B>(PhantomData<(T, B)>);

impl<T: Operand, B: Layout> Kernel for WgmmaFragment<T, B> {
    probe!(Tier::Sm90a);

    unsafe fn run(p: Arguments<'_, Params>) {
        const A_BYTES: u32 = 16 * THREADS;
        p.fill(Shared::base(), A_BYTES + 32 * 128);
        shared::fence_async_proxy();
        sync_threads();

        let (mut acc, a) = (Accumulator::<Columns<32>>::arbitrary(), wgmma::settle(p.record()));
        wgmma::fence();
        acc.multiply_add_fragment::<T, B>(a, B::at(Shared::base() + A_BYTES, 0, 0), false);
        wgmma::commit();
        wgmma::wait::<0>();
        p.report::<16>(bytemuck::cast(*acc.read()));
    }
}
