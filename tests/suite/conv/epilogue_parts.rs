//! Each part of the epilogue, alone and with all the others, in each kernel that has a store path of its own.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::{Activation, Algorithm, Conv, Device, Element, Layout, Pass, Precision, Tier, bf16, f16};

use super::case::{Case, Fusion, Residual};
use super::geometries::general_rows;
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;
use crate::{as_turing, kernel_names, narrowed};

on_both_back_ends!(in_depthwise_kernels, in_halo_kernels, in_winograd_kernels, in_col2im, in_the_general_kernel);

const EVERYTHING: Fusion = Fusion {
    alpha: 0.125,
    beta: 1.0,
    residual: Residual::Separate,
    bias: true,
    activation: Activation::Relu,
    ..Fusion::NONE
};
const FUSIONS: [Fusion; 8] = [
    Fusion { alpha: -0.5, ..Fusion::NONE },
    Fusion { beta: -2.0, residual: Residual::Separate, ..Fusion::NONE },
    Fusion { beta: 1.0, residual: Residual::InPlace, ..Fusion::NONE },
    Fusion { bias: true, ..Fusion::NONE },
    Fusion { activation: Activation::Relu, ..Fusion::NONE },
    Fusion { activation: Activation::Silu, ..Fusion::NONE },
    Fusion { activation: Activation::Gelu, ..Fusion::NONE },
    EVERYTHING,
];

/// Checks every fusion on the best candidate of each kind, for each layer in every type, and returns the kinds. A
/// candidate's kind is its description up to the `delimiter`, and must start with `prefix`.
fn check(device: &Device, layers: &[Conv], prefix: &str, delimiter: &str) -> BTreeSet<String> {
    fn of_type<T: Element>(device: &Device, conv: &Conv, prefix: &str, delimiter: &str) -> BTreeSet<String> {
        let case =
            |fusion| Case::<T>::of_pass(conv.clone(), Pass::Forward, Fill::Noise, fusion, &mut Rng::with_seed(1));
        let mut kinds = BTreeSet::new();
        let cases: Vec<_> = FUSIONS.map(case).into_iter().chain([case(EVERYTHING).with_unaligned_bias()]).collect();
        for candidate in cases[0].ranking(device).candidates() {
            let description = candidate.to_string();
            if description.starts_with(prefix) && kinds.insert(description.split(delimiter).next().unwrap().into()) {
                cases.iter().for_each(|case| drop(case.check(candidate)));
            }
        }
        kinds
    }

    let checks = [of_type::<bf16>, of_type::<f16>, of_type::<f32>, of_type::<f64>];
    layers.iter().flat_map(|conv| checks.map(|check| check(device, conv, prefix, delimiter))).flatten().collect()
}

fn in_both_layouts(conv: Conv) -> [Conv; 2] {
    [Layout::ChannelsFirst, Layout::ChannelsLast].map(|layout| conv.clone().layout(layout))
}

fn in_depthwise_kernels(device: &Device) {
    // Each row and column ends in a partial thread tile, and only the long filter needs two-level accumulators.
    let [first, last] = in_both_layouts(Conv::new([2, 8, 3, 17], [8, 1, 3, 9]).groups(8).padding([1, 4]));
    let layers = [first, last, Conv::new([1, 1, 33_002], [1, 1, 33_000])].map(|conv| conv.algorithm(Algorithm::Direct));
    let rows = kernel_names(&["conv_depthwise"]).into_iter().filter(|row| !row.contains("wgrad"));
    let stand_ins = check(&as_turing(device), &layers[..2], "conv_depthwise_volta", ":");
    assert_eq!(&check(device, &layers, "conv_depthwise", ":") | &stand_ins, rows.collect());
}

fn in_halo_kernels(device: &Device) {
    // Channels first, a lane takes a row, or elements in the general pattern where there are phases. Channels last, it
    // takes vectors of the first layer's 24 channels, and single elements of the others. Every tile is partial.
    let layers = [
        Conv::new([1, 8, 5, 9], [48, 4, 1, 2]).groups(2),
        Conv::new([1, 6, 5, 9], [21, 2, 1, 2]).groups(3),
        Conv::new([1, 4, 4, 9], [4, 3, 2, 3]).transposed().stride(2),
    ];
    let layers =
        layers.into_iter().flat_map(|conv| [Precision::Full, Precision::Tf32].map(|it| conv.clone().precision(it)));
    let used: BTreeSet<_> = layers
        .map(|conv| in_both_layouts(conv.algorithm(Algorithm::Direct)))
        .flat_map(|layers| [device, &as_turing(device)].map(|device| check(device, &layers, "conv_halo", ":")))
        .flatten()
        .collect();
    let rows = kernel_names(&["conv_halo"]).into_iter().filter(|row| !row.contains("wgrad") && !row.contains("pack"));
    assert_eq!(used, rows.collect());
}

fn in_winograd_kernels(device: &Device) {
    // The output transform moves vectors in the first layout. A thread of the fused kernel has several columns.
    let conv = Conv::new([1, 4, 3, 8], [22, 2, 3, 3]).groups(2).padding(1).algorithm(Algorithm::Winograd);
    // The GEMM between the transforms has no epilogue, and is quickest to emulate on the FMA units.
    let kinds = check(&narrowed(device, 1).with_max_tier(Tier::Sm70), &in_both_layouts(conv), "winograd", ",");
    assert_eq!(kinds.len(), 5, "two sizes of tile, and three types of the fused kernel: {kinds:?}");
}

fn in_col2im(device: &Device) {
    let conv = Conv::new([2, 8, 4, 5], [8, 3, 4, 4]).transposed().stride(2).padding(1);
    assert_eq!(check(device, &in_both_layouts(conv), "col2im after", " ").len(), 1);
}

fn in_the_general_kernel(device: &Device) {
    let conv = Conv::new([2, 4, 5], [22, 2, 2]).groups(2).algorithm(Algorithm::Direct);
    let rows = general_rows(false).into_iter().filter(|row| !row.contains("wgrad"));
    assert_eq!(check(device, &in_both_layouts(conv), "conv_direct", ":"), rows.collect());
}
