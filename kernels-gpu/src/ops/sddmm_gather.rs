//! SDDMM of any pattern, on any GPU: gathers the two rows of each entry through the caches.
//!
//! Work is balanced by entries, never by rows. A *team* of up to 32 lanes takes a *quad* of four neighbouring entries in
//! one batch. Each lane multiplies every so-manieth run of `N` elements, and shuffles add the lanes up. Neighbours mostly
//! share a row of A, which is then loaded once.

use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use crate::instr::{entry::Arguments, global::Global, thread, warp};
use crate::kernel::{Kernel, Tier};
use crate::pipeline::{reader::Reader, values::Results};
use crate::tile::dense::{Dense, RunSpec};
use crate::tile::divisor::WideDivisor;
use crate::tile::element::Element;
use crate::tile::real::Real;

/// The entries in a quad.
pub const QUAD: usize = 4;

/// The argument of [`Gather`]. An *item* is a quad in a batch, and the grid has `rounds` of them for each team.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// A. If runs are longer than one element, rows are packed and start at multiples of 16 bytes.
    pub a: Dense,
    /// The same of B.
    pub b: Dense,
    /// The output.
    pub results: Results,
    /// Each entry's row of A. The last quad is filled up with rows that exist.
    pub rows: Global<[u32; QUAD]>,
    /// The same of B.
    pub columns: Global<[u32; QUAD]>,
    /// Each entry's position in the output, or null if that is its index.
    pub positions: Global<u32>,
    /// The number of items, at least one.
    pub items: u64,
    /// The count of whichever neighbouring items differ in: batches if `batches_first`, else quads.
    pub inner: WideDivisor,
    /// Nonzero if neighbouring teams take neighbouring batches, as suits heads that lie side by side.
    pub batches_first: u32,
    /// The number of entries.
    pub entries: u32,
    /// The runs in a row.
    pub runs: u32,
    /// The binary logarithm of the lanes in a team.
    pub team_bits: u32,
    /// The items that each team takes.
    pub rounds: u64,
}

/// The kernel that loads runs of `N` elements.
#[derive(Debug)]
pub struct Gather<T, const N: usize, const OVERLAPS: bool>(PhantomData<T>);

/// An item, with its indices loaded.
#[derive(Clone, Copy)]
struct Quad {
    batch: u64,
    index: u32,
    rows: [u32; QUAD],
    columns: [u32; QUAD],
}

impl<T: Element, const N: usize, const OVERLAPS: bool> Kernel for Gather<T, N, OVERLAPS> {
    type Params = Params;
    type Spec = RunSpec;
    const SPEC: RunSpec = RunSpec { dtype: T::DTYPE, run: N as u32 };
    const TIER: Tier = Reader::<OVERLAPS>::TIER;
    const THREADS: u32 = 128;
    const RESIDENT_BLOCKS: u32 = if size_of::<T>() == 8 { 6 } else { 7 };

    #[inline(always)]
    unsafe fn run(p: Arguments<'_, Params>) {
        let reader = Reader::<OVERLAPS>::begin();
        let (teams, lanes) = (u64::from(Self::THREADS >> p.team_bits), 1 << p.team_bits);
        let lane = thread::thread_idx_x() & (lanes - 1);
        let first = u64::from(thread::block_idx_x()) * p.rounds * teams;
        let rounds = (((p.items - first + teams - 1) << p.team_bits) / u64::from(Self::THREADS)).min(p.rounds) as u32;
        let mut item = first + u64::from(thread::thread_idx_x() >> p.team_bits);

        let mut next = Self::quad(&p, reader, item);
        for _ in 0..rounds {
            let (quad, exists) = (next, item < p.items);
            item += teams;
            next = Self::quad(&p, reader, item);
            let (mut sums, skipped, count) = Self::add_lanes(Self::multiply(&p, reader, &quad, lane), lanes);
            let first_entry = quad.index * QUAD as u32 + skipped;
            let count = if exists && lane < QUAD as u32 { count.min(p.entries.saturating_sub(first_entry)) } else { 0 };
            // Shifting the sums down keeps them in registers, with one copy of the epilogue's code.
            for entry in first_entry..first_entry + count {
                let position =
                    if p.positions.is_null() { entry } else { reader.read(p.positions.offset(entry.into())) };
                p.results.finish::<T>(sums[0], quad.batch, position);
                sums = [sums[1], sums[2], sums[3], sums[3]];
            }
        }
    }
}

impl<T: Element, const N: usize, const OVERLAPS: bool> Gather<T, N, OVERLAPS> {
    /// An item or, past the end, the last one, so that every lane of a warp has work to take part in.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds.
    #[inline(always)]
    unsafe fn quad(p: &Params, reader: Reader<OVERLAPS>, item: u64) -> Quad {
        let item = item.min(p.items - 1);
        let (batch, index) = if p.inner.get() == 1 && p.batches_first != 0 {
            (0, item)
        } else {
            let (outer, inner) = p.inner.div_rem(item);
            if p.batches_first != 0 { (inner, outer) } else { (outer, inner) }
        };
        let (rows, columns) = (reader.read(p.rows.offset(index)), reader.read(p.columns.offset(index)));
        Quad { batch, index: index as u32, rows, columns }
    }

    /// One lane's part of each entry's sum.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds.
    #[inline(always)]
    unsafe fn multiply(p: &Params, reader: Reader<OVERLAPS>, quad: &Quad, lane: u32) -> [T::Sum; QUAD] {
        let mut sums = [T::Sum::ZERO; QUAD];
        let mut run = lane;
        while run < p.runs {
            let load = |operand: &Dense, row: u32| -> [T; N] {
                reader.read(operand.row::<T>(quad.batch, row).offset(operand.run_offset::<N>(run)).cast())
            };
            let (mut a, mut b) = ([[T::zeroed(); N]; QUAD], [[T::zeroed(); N]; QUAD]);
            for i in 0..QUAD {
                b[i] = load(&p.b, quad.columns[i]);
                if i == 0 || quad.rows[i] != quad.rows[i - 1] {
                    a[i] = load(&p.a, quad.rows[i]);
                }
            }
            // Only once every load is under way, as a copy would wait for its source.
            for i in 0..QUAD {
                if i > 0 && quad.rows[i] == quad.rows[i - 1] {
                    a[i] = a[i - 1];
                }
                let mut dot = a[i][0].widen() * b[i][0].widen();
                for k in 1..N {
                    dot = a[i][k].widen().fma(b[i][k].widen(), dot);
                }
                sums[i] = sums[i] + dot;
            }
            run += 1 << p.team_bits;
        }
        sums
    }

    /// Adds up a team's parts. The first two exchanges also share the entries out, so that less is exchanged afterwards.
    ///
    /// Returns this lane's totals, the entries of the quad before them, and their number.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    #[inline(always)]
    unsafe fn add_lanes(mut sums: [T::Sum; QUAD], lanes: u32) -> ([T::Sum; QUAD], u32, u32) {
        let (mut skipped, mut count) = (0, QUAD as u32);
        for round in 0..2 {
            let (bit, half) = (1 << round, QUAD >> (round + 1));
            if lanes > bit {
                let upper = warp::lane_id() & bit != 0;
                for i in 0..half {
                    let (kept, given) = if upper { (sums[half + i], sums[i]) } else { (sums[i], sums[half + i]) };
                    sums[i] = kept + given.shuffle_xor(bit);
                }
                (skipped, count) = (skipped + if upper { half as u32 } else { 0 }, half as u32);
            }
        }
        let mut bit = QUAD as u32;
        while bit < lanes {
            sums[0] = sums[0] + sums[0].shuffle_xor(bit);
            bit *= 2;
        }
        (sums, skipped, count)
    }
}
