//! Every row of the table of the implicit GEMM on FMA units and f64 tensor cores, in each pass and layout.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::{Activation, Conv, Device, Element, Layout, Pass, Precision, bf16, f16};

use super::case::{Case, Fusion, Residual};
use super::gradients::PASSES;
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;
use crate::{kernel_names, narrowed};

on_both_back_ends!(
    each_row_runs_each_pass_whole_and_split,
    dmma_takes_any_number_of_k_tiles,
    each_row_fuses_in_vectors_and_element_by_element
);

fn each_row_runs_each_pass_whole_and_split(device: &Device) {
    fn run<T: Element>(device: &Device) -> BTreeSet<(String, bool)> {
        let (mut random, mut used) = (Rng::with_seed(1), BTreeSet::new());
        for (pass, layout) in
            PASSES.into_iter().flat_map(|pass| [(pass, Layout::ChannelsFirst), (pass, Layout::ChannelsLast)])
        {
            // Each tile has a ragged edge, and K outlasts one half of the loader's table.
            let conv =
                Conv::new([1, 19, 9, 15], [133, 19, 3, 3]).padding(1).layout(layout).precision(Precision::Strict);
            let (case, mut seen) = (Case::<T>::any(conv, pass, &mut random), BTreeSet::new());
            for multiprocessors in [1, 16] {
                for candidate in case.ranking(&narrowed(device, multiprocessors)).candidates() {
                    let description = candidate.to_string();
                    let kind = (description.split(',').next().unwrap().to_owned(), description.contains(" splits"));
                    if description.starts_with("conv_fma") && seen.insert(kind) {
                        case.check(candidate);
                    }
                }
            }
            used.extend(seen);
        }
        used
    }

    let used: BTreeSet<_> =
        [run::<bf16>, run::<f16>, run::<f32>, run::<f64>].iter().flat_map(|run| run(device)).collect();
    let rows = kernel_names(&["conv_fma"]).into_iter();
    assert_eq!(used, rows.flat_map(|row| [(row.clone(), false), (row, true)]).collect());
}

/// From fewer k-tiles than stages, to enough for the loader's table to wrap round while copies run ahead.
fn dmma_takes_any_number_of_k_tiles(device: &Device) {
    let mut random = Rng::with_seed(1);
    let rows: BTreeSet<_> = kernel_names(&["conv_fma"]).into_iter().filter(|row| row.contains("dmma")).collect();
    for channels in [1, 9, 17, 33, 49, 65, 128, 129, 256, 257, 530] {
        let case = Case::<f64>::any(Conv::new([1, channels, 9], [5, channels, 1]), Pass::Forward, &mut random);
        let ranking = case.ranking(&narrowed(device, 1));
        let whole = ranking.candidates().iter().filter(|candidate| rows.contains(&candidate.to_string()));
        assert_eq!(whole.inspect(|candidate| _ = case.check(candidate)).count(), rows.len(), "{channels} channels");
    }
}

#[test]
#[cfg(feature = "emulator")]
fn f64_takes_the_tensor_cores_where_they_are_faster() {
    let conv = Conv::new([32, 256, 28, 28], [128, 256, 1, 1]);
    let dmma_rows = ["sm_70", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120"].map(|arch| {
        let plan = conv.forward::<f64>(&Device::emulated(arch.parse().unwrap())).unwrap().to_string();
        [8, 16].into_iter().find(|rows| plan.starts_with(&format!("conv_fma_dmma{rows}_")))
    });
    assert_eq!(dmma_rows, [None, Some(8), None, None, Some(16), None]);
}

fn each_row_fuses_in_vectors_and_element_by_element(device: &Device) {
    fn run<T: Element>(device: &Device) -> BTreeSet<String> {
        let fusion = Fusion {
            alpha: -0.5,
            beta: 2.0,
            residual: Residual::InPlace,
            bias: true,
            activation: Activation::Relu,
            ..Fusion::NONE
        };
        let (mut random, mut used) = (Rng::with_seed(1), BTreeSet::new());
        // With 8 × 17 pixels and 136 channels both layouts have vectors. With one fewer of each, neither has.
        for (height, channels) in [(8, 136), (7, 135)] {
            for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
                let conv =
                    Conv::new([1, 3, height, 17], [channels, 3, 1, 1]).layout(layout).precision(Precision::Strict);
                let case = Case::<T>::random(conv, Fill::Integers, fusion, &mut random).with_unaligned_bias();
                for candidate in case.ranking(device).candidates() {
                    if candidate.to_string().starts_with("conv_fma") {
                        case.check(candidate);
                        used.insert(candidate.to_string());
                    }
                }
            }
        }
        used
    }

    let used: BTreeSet<_> =
        [run::<bf16>, run::<f16>, run::<f32>, run::<f64>].iter().flat_map(|run| run(device)).collect();
    assert!(used.is_superset(&kernel_names(&["conv_fma"])), "{used:?}");
}
