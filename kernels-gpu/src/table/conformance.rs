//! The probes that keep the emulator true to the hardware.

use crate::instr::wgmma::{Columns, Descriptor};
use crate::ops::conformance::*;
use crate::tile::math::{Fp8, Int8, Pair, TuringInt8};

rows! { Option<WgmmaSpec>;
    probe_lanes = Lanes;
    probe_atomics = Atomics;
    probe_widths = Widths;
    probe_floats = Floats;
    probe_cp_async = CpAsync;
    probe_ldmatrix = Fragments<false>;
    probe_mma_k8 = MmaK8;
    probe_mma = Mma;
    probe_mma_integers = IntegerMma<Int8>;
    probe_mma_m8_integers = IntegerMma<TuringInt8>;
    probe_bytes = Bytes;
    probe_fp8_conversions = Fp8Conversions;
    probe_dmma8 = Dmma<8>;
    probe_dmma16 = Dmma<16>;
    probe_stmatrix = Fragments<true>;
    probe_handoff = Handoff;
    probe_held_barrier = HeldBarrier;
    probe_box_load = BoxLoad;
    probe_box_store = BoxStore;
    probe_wgmma_bf16 = Wgmma<bf16, Columns<256>, Descriptor, Descriptor>;
    probe_wgmma_f16_narrow = Wgmma<f16, Columns<32>, Descriptor<64>, Descriptor<32>>;
    probe_wgmma_tf32 = Wgmma<Tf32, Columns<64>, Descriptor, Descriptor>;
    probe_wgmma_bf16_transposed_b = Wgmma<bf16, Columns<128>, Descriptor, Descriptor<128, true>>;
    probe_wgmma_bf16_part_of_a_box = Wgmma<bf16, Columns<160>, Descriptor<128, true>, Descriptor<128, true>>;
    probe_wgmma_fragment_tf32 = WgmmaFragment<Tf32, Descriptor>;
    probe_wgmma_fragment_bf16 = WgmmaFragment<bf16, Descriptor>;
    probe_wgmma_fragment_f16_transposed = WgmmaFragment<f16, Descriptor<128, true>>;
    probe_wgmma_f16_transposed_narrow = Wgmma<f16, Columns<96>, Descriptor<32, true>, Descriptor<64, true>>;
    probe_wgmma_i8_i8 = Wgmma<Pair<Int8, false, false>, Columns<256>, Descriptor, Descriptor>;
    probe_wgmma_i8_u8 = Wgmma<Pair<Int8, false, true>, Columns<32>, Descriptor, Descriptor>;
    probe_wgmma_u8_i8 = Wgmma<Pair<Int8, true, false>, Columns<96>, Descriptor, Descriptor>;
    probe_wgmma_u8_u8 = Wgmma<Pair<Int8, true, true>, Columns<32>, Descriptor, Descriptor>;
    probe_wgmma_e4m3_e4m3 = Wgmma<Pair<Fp8, false, false>, Columns<32>, Descriptor, Descriptor>;
    probe_wgmma_e4m3_e5m2 = Wgmma<Pair<Fp8, false, true>, Columns<64>, Descriptor, Descriptor>;
    probe_wgmma_e5m2_e4m3 = Wgmma<Pair<Fp8, true, false>, Columns<32>, Descriptor, Descriptor>;
    probe_wgmma_e5m2_e5m2 = Wgmma<Pair<Fp8, true, true>, Columns<32>, Descriptor, Descriptor>;
}
