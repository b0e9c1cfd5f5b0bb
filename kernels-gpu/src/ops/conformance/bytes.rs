//! Probes of the instructions on 8-bit values.

use super::{Params, THREADS, grid_thread, probe};
use crate::instr::{bytes, mma};
use crate::prelude::*;
use crate::tile::math::with_pair;

/// Given three words and four f32 a thread, reports each integer instruction's result. Its last word has the first's
/// bytes in reverse, moved one by one.
pub struct Bytes;

impl Kernel for Bytes {
    probe!(Tier::Sm75);

    unsafe fn run(p: Arguments<'_, Params>) {
        let [a, b, c, values @ ..] = p.record::<7>();
        let dot = |is_unsigned| bytes::dot(is_unsigned, a, b, c as i32) as u32;
        let pack = |is_unsigned| bytes::pack_integers(is_unsigned, values.map(f32::from_bits));
        p.report([bytes::permute(a, b, c & 0x7777), dot(false), dot(true), pack(false), pack(true), 0]);

        let (from, to) =
            (p.input.offset(7 * grid_thread()).cast::<u8>(), p.output.offset(6 * grid_thread() + 5).cast::<u8>());
        let mut words = [0; 4];
        from.offset(3).load_words_if(1, 1, &mut words);
        to.store_words_if(true, 1, words);
        to.offset(1).store_words_if(true, 1, [from.offset(2).load_byte().into(); 4]);
        words[0] = u32::from(from.offset(1).load_byte()) | u32::from(from.load_byte()) << 8;
        to.offset(2).store_words_if(true, 2, words);
    }
}

/// Given two f32 and a pair of FP8 a thread, reports the first rounded, in both orders, and the second widened, as E4M3 and as E5M2.
pub struct Fp8Conversions;

impl Kernel for Fp8Conversions {
    probe!(Tier::Sm90a);

    unsafe fn run(p: Arguments<'_, Params>) {
        let [low, high, pair] = p.record();
        let pack = |is_e5m2| bytes::pack_fp8(is_e5m2, [low, high, high, low].map(f32::from_bits));
        p.report([pack(false), pack(true), bytes::widen_fp8(false, pair as u16), bytes::widen_fp8(true, pair as u16)]);
    }
}

/// Given the registers of A, B and the accumulators, reports the new accumulators: by `m16n8k32` or, on Turing, by four
/// `m8n8k16`. The first two arguments say which operands are unsigned.
pub struct IntegerMma<M>(PhantomData<M>);

impl<M: Math> Kernel for IntegerMma<M> {
    probe!(M::MMA_TIER, THREADS, None);

    unsafe fn run(p: Arguments<'_, Params>) {
        let acc = with_pair!(M, [p.args[0] != 0, p.args[1] != 0], Self::multiply(p.record()));
        p.report::<4>(bytemuck::cast(acc));
    }
}

impl<M: Math> IntegerMma<M> {
    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn multiply<P: Math>([a0, a1, a2, a3, b0, b1, acc @ ..]: [u32; 10]) -> [f32; 4] {
        let mut acc = acc.map(f32::from_bits);
        if const { is_before_ampere(M::MMA_TIER) } {
            let quarter = |acc, a, b| mma::multiply_add_m8::<P::Operand>(acc, a, b);
            let upper = quarter(quarter([acc[0], acc[1]], a0, b0), a2, b1);
            return bytemuck::cast([upper, quarter(quarter([acc[2], acc[3]], a1, b0), a3, b1)]);
        }
        mma::multiply_add::<P::Operand>(&mut acc, [a0, a1, a2, a3], [b0, b1]);
        acc
    }
}
