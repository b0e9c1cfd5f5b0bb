//! Every row of Hopper's table, with each feed, operand layout and drain.

use fastrand::Rng;
use warpweft::{Conv, Device, Element, Layout, Pass, Precision, bf16, f16};

use super::case::{Case, Fusion};
use super::gemm::on_tensor_cores;
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;
use crate::{kernel_names, narrowed, seeds};

on_both_back_ends!(
    each_bf16_row_runs_in_each_mode,
    each_f16_row_runs_in_each_mode,
    each_tf32_row_runs_in_each_mode,
    each_tf32x3_row_runs_in_each_mode,
    tf32_keeps_the_largest_operands_finite_in_each_mode,
);

fn each_bf16_row_runs_in_each_mode(device: &Device) {
    each_row_runs_in_each_mode::<bf16>(device, "conv_hopper_bf16");
}

fn each_f16_row_runs_in_each_mode(device: &Device) {
    each_row_runs_in_each_mode::<f16>(device, "conv_hopper_f16");
}

fn each_tf32_row_runs_in_each_mode(device: &Device) {
    each_row_runs_in_each_mode::<f32>(device, "conv_hopper_tf32_");
}

fn each_tf32x3_row_runs_in_each_mode(device: &Device) {
    each_row_runs_in_each_mode::<f32>(device, "conv_hopper_tf32x3");
}

/// A problem, and the phrases that the description of a candidate for it must and must not have.
struct Mode {
    conv: Conv,
    pass: Pass,
    fused: bool,
    multiprocessors: u32,
    with: &'static str,
    without: &'static str,
    /// The only size of element that has it.
    element_bytes: Option<usize>,
}

const CLUSTER: &str = "in a cluster";
const GATHERED: &str = "planes gathered";
const TRANSPOSED: &str = "B tiles transposed";

/// Every tile size has a ragged edge here, and K a tail.
fn modes() -> Vec<Mode> {
    let last = |conv: &Conv| conv.clone().layout(Layout::ChannelsLast);
    let wide = Conv::new([2, 24, 14, 20], [264, 24, 1, 3]).padding([0, 1]);
    let tall = Conv::new([3, 24, 17, 20], [40, 24, 1, 3]).padding([0, 1]);
    let deep = Conv::new([1, 136, 5, 8], [40, 136, 3, 3]).padding(1);
    let strided = Conv::new([2, 104, 9, 11], [24, 104, 3, 2]).stride([2, 3]).padding([1, 0]);
    let pointwise = Conv::new([3, 72, 5, 24], [168, 72, 1, 1]);
    let long = Conv::new([2, 72, 12, 24], [104, 72, 1, 3]).padding([0, 1]);
    let planes = |[height, width]: [usize; 2]| Conv::new([5, 72, height, width], [104, 72, 1, 1]);
    let temporal = Conv::new([2, 80, 9, 8], [48, 40, 3, 1]).stride([2, 1]).padding([1, 0]).groups(2);
    let mode = |conv, pass, with| Mode {
        conv,
        pass,
        fused: false,
        multiprocessors: 2,
        with,
        without: "none",
        element_bytes: None,
    };
    let only_in = |bytes, conv, pass, with| Mode { element_bytes: Some(bytes), ..mode(conv, pass, with) };
    let split = |conv, pass| Mode { multiprocessors: 16, without: CLUSTER, ..mode(conv, pass, " splits") };
    let in_clusters = |conv, pass, fused| Mode { fused, multiprocessors: 64, ..mode(conv, pass, CLUSTER) };
    vec![
        in_clusters(last(&deep), Pass::Forward, true),
        in_clusters(deep.clone(), Pass::Data, true),
        in_clusters(last(&Conv::new([1, 24, 5, 7], [136, 24, 3, 3]).stride(2)), Pass::Data, false),
        in_clusters(Conv::new([2, 24, 9, 12], [40, 24, 1, 3]), Pass::Filter, false),
        mode(last(&wide), Pass::Forward, "taps per A tile"),
        Mode { fused: true, ..mode(last(&tall), Pass::Forward, "resident") },
        Mode { fused: true, ..mode(tall.clone(), Pass::Forward, "ping-pong") },
        mode(tall, Pass::Forward, "input repacked"),
        Mode { multiprocessors: 8, ..split(last(&deep), Pass::Forward) },
        mode(last(&strided), Pass::Data, "6 phases"),
        mode(strided.clone(), Pass::Data, "interleaved"),
        Mode { fused: true, ..mode(strided, Pass::Data, "interleaved") },
        Mode { without: "input repacked", ..mode(pointwise.clone(), Pass::Forward, "") },
        Mode { without: "gradient repacked", ..mode(pointwise.clone(), Pass::Data, "") },
        Mode { without: "repacked", ..mode(pointwise, Pass::Filter, "") },
        split(last(&long), Pass::Filter),
        Mode { without: "gradient repacked", ..mode(deep, Pass::Filter, "taps per A tile") },
        mode(planes([3, 14]), Pass::Forward, GATHERED),
        Mode { fused: true, ..mode(planes([6, 6]), Pass::Data, GATHERED) },
        mode(temporal.clone(), Pass::Data, GATHERED),
        Mode {
            without: "gradient repacked",
            ..in_clusters(Conv::new([3, 40, 3, 6], [200, 40, 1, 1]), Pass::Data, false)
        },
        only_in(2, planes([6, 6]), Pass::Filter, GATHERED),
        only_in(2, temporal, Pass::Filter, "gathered by 16"),
        only_in(4, Conv::new([2, 40, 9, 11], [24, 40, 3, 1]).stride([2, 3]).padding(1), Pass::Forward, GATHERED),
        only_in(4, last(&wide), Pass::Data, TRANSPOSED),
        only_in(4, last(&wide), Pass::Filter, TRANSPOSED),
        only_in(4, Conv::new([9, 40, 8, 24], [40, 40, 1, 1]), Pass::Data, "resident, B tiles transposed"),
    ]
}

/// The copy engine rounds them to infinity, so the kernel must find its way to each term again.
fn tf32_keeps_the_largest_operands_finite_in_each_mode(device: &Device) {
    for mut random in seeds(device, 1).map(Rng::with_seed) {
        for Mode { conv, pass, multiprocessors, with, without, element_bytes, .. } in modes() {
            if element_bytes == Some(2) {
                continue;
            }
            // One operand has two such numbers, and the other is so small that all products are finite and alike.
            let (conv, masked) = (on_tensor_cores(conv).precision(Precision::Tf32), random.usize(..2));
            let mut operands = [0, 1].map(|i| {
                let len = conv.shape_of(pass.operands()[i]).unwrap().iter().product();
                let factor = if i == masked { 1e37 } else { 1e-30 };
                Vec::from_iter(Fill::Noise.values::<f32>(len, &mut random).into_iter().map(|value| factor * value))
            });
            for largest in [f32::MIN, f32::MAX] {
                let index = random.usize(..operands[masked].len());
                operands[masked][index] = largest;
            }
            let case = Case::<f32>::new(conv, pass, operands, Fill::Noise, Fusion::NONE, &mut random);
            let ranking = case.ranking(&narrowed(device, multiprocessors));
            let suits =
                |text: String| text.starts_with("conv_hopper") && text.contains(with) && !text.contains(without);
            case.check(
                random.choice(Vec::from_iter(ranking.candidates().iter().filter(|it| suits(it.to_string())))).unwrap(),
            );
        }
    }
}

fn each_row_runs_in_each_mode<T: Element>(device: &Device, prefix: &str) {
    let rows: Vec<_> = kernel_names(&["conv_hopper"]).into_iter().filter(|row| row.starts_with(prefix)).collect();
    assert!(!rows.is_empty());
    for mut random in seeds(device, 1).map(Rng::with_seed) {
        for (index, Mode { conv, pass, fused, multiprocessors, with, without, element_bytes }) in
            modes().into_iter().enumerate()
        {
            let fusion = if fused { Fusion { bias: true, ..Fusion::random(&mut random) } } else { Fusion::NONE };
            let is_tf32x3 = prefix.ends_with("tf32x3");
            if element_bytes.is_some_and(|bytes| bytes != size_of::<T>()) {
                continue;
            }
            let is_streamed = is_tf32x3 && (with.starts_with("resident") || with == "ping-pong");
            let with = if is_streamed { "cooperative" } else { with };
            let conv = on_tensor_cores(conv).precision(if is_tf32x3 { Precision::Full } else { Precision::Tf32 });
            let case = Case::<T>::of_pass(conv, pass, Fill::Noise, fusion, &mut random);
            let ranking = case.ranking(&narrowed(device, multiprocessors));
            // The emulator is slow, so there the three types share out each tile's modes.
            let stride = if device.ordinal().is_some() || is_tf32x3 { 1 } else { 3 };
            for row in rows.iter().skip((index + T::DTYPE as usize) % stride).step_by(stride) {
                // A copy holds at most 256 channels of planes that are read in place.
                if (pass, without) == (Pass::Filter, "repacked") && row.contains("tf32x3_3x128") {
                    continue;
                }
                // Only two consumers of up to 128 rows reduce in clusters.
                if with == CLUSTER && !row.contains("_2x64x") && !row.contains("_2x128x") {
                    continue;
                }
                let suits = |text: String| {
                    text.starts_with(&format!("{row}:")) && text.contains(with) && !text.contains(without)
                };
                let suitable: Vec<_> =
                    ranking.candidates().iter().filter(|candidate| suits(candidate.to_string())).collect();
                case.check(
                    random.choice(suitable).unwrap_or_else(|| panic!("{row} has no {pass:?} pass with `{with}`")),
                );
            }
        }
    }
}
