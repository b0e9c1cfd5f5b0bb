//! SpMM, by type and elements in a load. Its tile kernels are by type and steps of 16 along the depth.

use crate::ops::sparse::spmm::densified::{Densify, Repair};
use crate::ops::sparse::spmm::tiles::Tiles;
use crate::ops::sparse::spmm::{AddPartials, Multiply, Spec};

rows! { Spec;
    spmm_{bf16,f16,f32,f64}_x1 = Multiply<T, 1>;
    spmm_{bf16,f16}_x8 = Multiply<T, 8>;
    spmm_f32_x4 = Multiply<f32, 4>;
    spmm_f64_x2 = Multiply<f64, 2>;
    spmm_add_{bf16,f16,f32,f64} = AddPartials<T, 1>;
    spmm_add_two_{bf16,f16,f32} = AddPartials<T, 2>;
    spmm_tiles_{bf16,f16}_64 = Tiles<T, 4>;
    spmm_tiles_{bf16,f16}_128 = Tiles<T, 8>;
    spmm_densify_{bf16,f16,f32} = Densify<T>;
    spmm_repair_{bf16,f16,f32} = Repair<T>;
}
