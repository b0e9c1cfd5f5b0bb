//! Attention's gather kernels, by type, indexing, elements in a load, loads of a row in each lane, and entries in
//! flight. Its tile kernels are by engine, type and steps of 16 along the depth. Backward ones add the
//! steps of a tile that they take at once, and their number of gradients.

use crate::instr::wgmma::Columns;
use crate::ops::sparse::attention::Spec;
use crate::ops::sparse::attention::backward::Backward;
use crate::ops::sparse::attention::forward::{Forward, Merge, Weights};
use crate::ops::sparse::attention::indexing::{Implicit, Listed, Plain};
use crate::ops::sparse::attention::tiles::ampere::Ampere;
use crate::ops::sparse::attention::tiles::hopper::Hopper;
use crate::ops::sparse::attention::tiles::passes as tiles;

rows! { Spec;
    attention_{bf16,f16}_x8 = Forward<T, Listed, 8, 1, 4>;
    attention_f32_x4 = Forward<f32, Listed, 4, 1, 4>;
    attention_f32_2x4 = Forward<f32, Listed, 4, 2, 2>;
    attention_{bf16,f16,f32}_8x1 = Forward<T, Listed, 1, 8, 1>;
    attention_merge_{bf16,f16,f32} = Merge<T>;
    attention_weights = Weights<Listed>;
    attention_dq_{bf16,f16}_x8 = Backward<T, Listed, 8, 1, 4, false>;
    attention_dq_f32_x4 = Backward<f32, Listed, 4, 1, 4, false>;
    attention_dq_f32_2x4 = Backward<f32, Listed, 4, 2, 2, false>;
    attention_dq_{bf16,f16,f32}_8x1 = Backward<T, Listed, 1, 8, 1, false>;
    attention_dkv_{bf16,f16}_x8 = Backward<T, Listed, 8, 1, 4, true>;
    attention_dkv_f32_x4 = Backward<f32, Listed, 4, 1, 4, true>;
    attention_dkv_f32_2x4 = Backward<f32, Listed, 4, 2, 2, true>;
    attention_dkv_{bf16,f16,f32}_8x1 = Backward<T, Listed, 1, 8, 1, true>;
    attention_plain_{bf16,f16}_x8 = Forward<T, Plain, 8, 1, 4>;
    attention_plain_f32_x4 = Forward<f32, Plain, 4, 1, 4>;
    attention_plain_dq_{bf16,f16}_x8 = Backward<T, Plain, 8, 1, 4, false>;
    attention_plain_dq_{bf16,f16}_x8_by_2 = Backward<T, Plain, 8, 1, 2, false>;
    attention_plain_dq_f32_x4 = Backward<f32, Plain, 4, 1, 4, false>;
    attention_plain_dkv_bf16_x8 = Backward<bf16, Plain, 8, 1, 4, true>;
    attention_plain_dkv_f16_x8_by_3 = Backward<f16, Plain, 8, 1, 3, true>;
    attention_plain_dkv_{bf16,f16}_x8_by_2 = Backward<T, Plain, 8, 1, 2, true>;
    attention_plain_dkv_f32_x4 = Backward<f32, Plain, 4, 1, 4, true>;
    attention_implicit_{bf16,f16}_x8 = Forward<T, Implicit, 8, 1, 4>;
    attention_implicit_f32_x4 = Forward<f32, Implicit, 4, 1, 4>;
    attention_implicit_f32_2x4 = Forward<f32, Implicit, 4, 2, 2>;
    attention_implicit_{bf16,f16,f32}_8x1 = Forward<T, Implicit, 1, 8, 1>;
    attention_implicit_weights = Weights<Implicit>;
    attention_implicit_dq_{bf16,f16}_x8 = Backward<T, Implicit, 8, 1, 4, false>;
    attention_implicit_dq_f32_x4 = Backward<f32, Implicit, 4, 1, 4, false>;
    attention_implicit_dq_f32_2x4 = Backward<f32, Implicit, 4, 2, 2, false>;
    attention_implicit_dq_{bf16,f16,f32}_8x1 = Backward<T, Implicit, 1, 8, 1, false>;
    attention_implicit_dkv_{bf16,f16}_x8 = Backward<T, Implicit, 8, 1, 4, true>;
    attention_implicit_dkv_f32_x4 = Backward<f32, Implicit, 4, 1, 4, true>;
    attention_implicit_dkv_f32_2x4 = Backward<f32, Implicit, 4, 2, 2, true>;
    attention_implicit_dkv_{bf16,f16,f32}_8x1 = Backward<T, Implicit, 1, 8, 1, true>;
    attention_tiles_{bf16,f16}_64 = tiles::Forward<Ampere, T, 4>;
    attention_tiles_{bf16,f16}_128 = tiles::Forward<Ampere, T, 8>;
    attention_tiles_dq_{bf16,f16}_64 = tiles::Backward<Ampere, T, 4, 2, 1>;
    attention_tiles_dq_{bf16,f16}_128 = tiles::Backward<Ampere, T, 8, 2, 1>;
    attention_tiles_dkv_{bf16,f16}_64 = tiles::Backward<Ampere, T, 4, 2, 2>;
    attention_tiles_dkv_{bf16,f16}_128 = tiles::Backward<Ampere, T, 8, 1, 2>;
    attention_tiles_hopper_{bf16,f16}_64 = tiles::Forward<Hopper<Columns<64>, false>, T, 4>;
    attention_tiles_hopper_{bf16,f16}_128 = tiles::Forward<Hopper<Columns<128>, false>, T, 8>;
    attention_tiles_hopper_dq_{bf16,f16}_64 = tiles::Backward<Hopper<Columns<64>, false>, T, 4, 4, 1>;
    attention_tiles_hopper_dq_{bf16,f16}_128 = tiles::Backward<Hopper<Columns<128>, false>, T, 8, 4, 1>;
    attention_tiles_hopper_dkv_{bf16,f16}_64 = tiles::Backward<Hopper<Columns<64>, false>, T, 4, 4, 2>;
    attention_tiles_hopper_dkv_{bf16,f16}_128 = tiles::Backward<Hopper<Columns<128>, true>, T, 8, 4, 2>;
}
