//! Layers of kinds that are easily planned badly, on paper. `benches/peers/cliff_shapes.csv` races them on a GPU.
#![cfg(feature = "emulator")]

use warpweft::{Arch, Conv, DEFAULT_WORKSPACE_LIMIT, DType, Device, Layout, Pass};

use crate::PASSES;

/// Checks, in every pass and layout, for a 16-bit and a 32-bit type and on each tier, that a `layer` has no warning and is
/// expected to take at most `factor` times as long as the same pass of a `like` one.
#[track_caller]
fn check(layer: &Conv, factor: f64, like: &Conv) {
    for device in [Arch::Sm75, Arch::Sm80, Arch::Sm90].map(Device::emulated) {
        for (pass, dtype) in PASSES.into_iter().flat_map(|pass| [(pass, DType::Bf16), (pass, DType::F32)]) {
            for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
                let [plan, other] = [layer, like]
                    .map(|conv| conv.clone().layout(layout).plan_untyped(pass, dtype, dtype, &device).unwrap());
                let times = [&plan, &other].map(|plan| plan.candidate().estimated_time());
                let context = format!("{pass:?} in {dtype} {layout:?} on {device}: {times:.1?}\n{plan}\n{other}");
                assert!(times[0].div_duration_f64(times[1]) <= factor, "{context}");
                assert!(plan.workspace_bytes() <= DEFAULT_WORKSPACE_LIMIT && plan.warning().is_none(), "{context}");
            }
        }
    }
}

#[track_caller]
fn check_limit(layer: Conv, factor: f64) {
    check(&layer, factor, &layer.clone().workspace_limit(usize::MAX));
}

#[test]
fn a_wide_filter_is_cut_along_its_channels() {
    check_limit(Conv::new([29, 2048, 32, 32], [2048, 2048, 3, 3]).padding(1), 1.7);
    check_limit(Conv::new([29, 4096, 1024], [4096, 4096, 5]).padding(2), 1.7);
    check_limit(Conv::new([8, 1536, 12, 12, 12], [1536, 1536, 3, 3, 3]).padding(1), 1.7);
}

#[test]
fn a_clip_whose_frames_pass_the_workspace_is_cut_along_its_rows() {
    check_limit(Conv::new([1, 128, 9, 720, 1280], [128, 128, 3, 3, 3]).padding(1), 1.3);
    check_limit(Conv::new([1, 128, 17, 720, 1280], [128, 128, 3, 3, 3]).stride([1, 2, 2]).padding(1), 1.3);
}

#[test]
fn one_window_over_the_input_is_a_plain_product() {
    check(&Conv::new([4096, 3, 14, 14], [1280, 3, 14, 14]).stride(14), 1.2, &Conv::new([4096, 588, 1], [1280, 588, 1]));
}

#[test]
fn long_strides_on_one_channel_are_a_product_and_an_overlap_add() {
    let inverse_stft = Conv::new([1, 1026, 5000], [1026, 1, 1024]).stride(256).transposed();
    check(&inverse_stft, 3.0, &Conv::new([1, 1026, 5000], [1024, 1026, 1]));
    let filter_bank = Conv::new([25, 1, 240_640], [256, 1, 769]).stride(64).padding(384);
    check(&filter_bank, 6.0, &Conv::new([25, 769, 3760], [256, 769, 1]));
}

#[test]
fn there_is_no_step_at_4096_taps() {
    for (channels, groups) in [(32, 32), (64, 1)] {
        let layer =
            |taps: usize| Conv::new([10, channels, 8759 + taps], [channels, channels / groups, taps]).groups(groups);
        check(&layer(4097), 1.6, &layer(4096));
        check(&layer(8760), 1.6 * 8760.0 / 4096.0, &layer(4096));
    }
}

#[test]
fn a_small_layer_of_one_channel_fills_the_device() {
    let layer = Conv::new([1, 1, 80, 1008], [1, 1, 3, 32]).stride([1, 16]).padding([1, 8]);
    let plan = layer.plan_untyped(Pass::Forward, DType::Bf16, DType::Bf16, &Device::emulated(Arch::Sm90)).unwrap();
    assert!(plan.candidate().estimated_time().as_micros() < 8, "{plan}");
}
