//! What the planner chooses and refuses, and tuning.

use std::time::Duration;

use warpweft::{Algorithm, Conv, DType, Device, Layout, Operand, Pass, bf16};

use super::case::{Case, Fusion};
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;

on_both_back_ends!(tuning_ranks_by_measured_time, operands_that_are_aligned_to_pages_can_be_tuned);

fn tuning_ranks_by_measured_time(device: &Device) {
    let conv = Conv::new([1, 16, 6, 6], [16, 16, 3, 3]).layout(Layout::ChannelsLast).algorithm(Algorithm::Direct);
    let case = Case::<bf16>::random(conv, Fill::Noise, Fusion::NONE, &mut fastrand::Rng::with_seed(1));
    let mut ranking = case.ranking(device);
    ranking.tune(Duration::ZERO, |_, _| panic!("nothing fits no time")).unwrap();

    let mut last = (0, 1);
    ranking.tune(Duration::from_secs(60), |done, all| last = (done, all)).unwrap();
    assert_eq!(last.0, last.1);
    let times: Vec<_> = ranking.candidates().iter().map(|candidate| candidate.measured_time().unwrap()).collect();
    assert!(times.len() > 1 && times.is_sorted());
    case.check(ranking.best().unwrap());
}

/// Tuning runs on buffers of its own, which are less aligned than that.
fn operands_that_are_aligned_to_pages_can_be_tuned(device: &Device) {
    let conv = Conv::new([1, 4, 6], [4, 4, 3]).alignment(Operand::Input, 2 << 20).alignment(Operand::Output, 2 << 20);
    let mut ranking = conv.rank(Pass::Forward, DType::F32, DType::F32, device).unwrap();
    ranking.tune(Duration::from_secs(60), |_, _| ()).unwrap();
    assert!(ranking.best().unwrap().measured_time().is_some());
}

#[cfg(feature = "emulator")]
mod on_paper {
    use warpweft::{Arch, Padding, Tier};

    use super::*;

    fn layer() -> Conv {
        Conv::new([8, 64, 56, 56], [64, 64, 3, 3]).padding(1).layout(Layout::ChannelsLast)
    }

    #[test]
    fn hopper_gets_the_tensor_cores_and_the_same_ranking_every_time() {
        let rank = || layer().rank(Pass::Forward, DType::Bf16, DType::Bf16, &Device::emulated(Arch::Sm90)).unwrap();
        let names = || rank().candidates().iter().map(ToString::to_string).collect::<Vec<_>>();
        assert_eq!(rank().best().unwrap().algorithm(), Algorithm::ImplicitGemm);
        assert!(rank().candidates().is_sorted_by_key(|candidate| candidate.estimated_time()));
        assert_eq!(names(), names());
    }

    #[test]
    fn a_declined_problem_falls_to_the_fma_units_with_a_reason() {
        let hopper = Device::emulated(Arch::Sm90);
        let layer = || layer().precision(warpweft::Precision::Strict);
        for (dtype, device, reason) in [
            (DType::F32, &hopper, "it splits f32 into TF32, which the precision does not allow"),
            (DType::F64, &hopper, "it does not take f64"),
            (DType::F16, &Device::emulated(Arch::Sm75), "it needs sm_90a, which sm_75 lacks"),
            (DType::F16, &hopper.clone().with_max_tier(Tier::Sm70), "the device is limited to sm_70"),
        ] {
            let ranking = layer().rank(Pass::Forward, dtype, dtype, device).unwrap();
            assert!(ranking.best().unwrap().to_string().starts_with("conv_fma"));
            assert!(ranking.refusals().iter().any(|refusal| refusal.reason.contains(reason)), "{ranking:?}");
        }
    }

    #[test]
    fn short_sums_and_odd_channels_avoid_the_kernels_that_store_slowly() {
        let last = Layout::ChannelsLast;
        for (conv, dtype, pass, slow) in [
            (Conv::new([64, 512, 2048], [512, 1, 2]).groups(512), DType::F32, Pass::Forward, "conv_direct"),
            (Conv::new([64, 64, 56, 56], [64, 1, 1, 1]).groups(64), DType::F32, Pass::Data, "conv_direct"),
            (
                Conv::new([64, 3, 224, 224], [95, 3, 4, 4]).stride(4).layout(last),
                DType::Bf16,
                Pass::Forward,
                "conv_hopper",
            ),
        ] {
            let ranking = conv.rank(pass, dtype, dtype, &Device::emulated(Arch::Sm90)).unwrap();
            let best = ranking.best().unwrap().to_string();
            assert!(!best.starts_with(slow), "{best} on {conv:?}");
        }
    }

    #[test]
    fn hopper_declines_windows_that_tma_cannot_walk() {
        for (conv, reason) in [
            (layer().stride(9), "the stride along a spatial axis is 9"),
            (layer().padding(128).dilation(128), "the filter reaches 256 pixels"),
        ] {
            let ranking = conv.rank(Pass::Forward, DType::F16, DType::F16, &Device::emulated(Arch::Sm90)).unwrap();
            assert!(ranking.refusals().iter().any(|refusal| refusal.reason.contains(reason)), "{ranking:?}");
        }
    }

    /// Overflow checks are on in tests, so any arithmetic that wraps shows as a panic.
    #[test]
    fn sizes_of_every_magnitude_are_planned_or_refused() {
        let (device, mut random) = (Device::emulated(Arch::Sm90), fastrand::Rng::with_seed(1));
        let mut planned = 0;
        for round in 0..6_000 {
            let mut size = |usual: usize| match random.u8(..12) {
                0 => usize::MAX >> random.u8(..64),
                1 => 1 << random.u8(..64),
                2 => random.usize(..3),
                _ => usual,
            };
            let (channels, groups) = (size(16), size(1));
            let input = [size(1), channels.wrapping_mul(groups), size(9), size(9)];
            let conv = Conv::new(input, [size(8).wrapping_mul(groups), channels, size(3), size(3)])
                .groups(groups)
                .stride([size(1), size(1)])
                .dilation([size(1), size(1)])
                .padding(Padding::asymmetric([size(1), size(1)], [size(1), size(1)]))
                .layout([Layout::ChannelsFirst, Layout::ChannelsLast][round % 2])
                .precision(warpweft::Precision::Tf32);
            let (pass, dtype) = (crate::conv::gradients::PASSES[round % 3], [DType::Bf16, DType::F32][round / 6 % 2]);
            if let Ok(ranking) = conv.rank(pass, dtype, dtype, &device) {
                assert!(ranking.best().is_ok() && ranking.candidates().iter().all(|c| c.workspace_bytes() < 1 << 63));
                planned += 1;
            }
        }
        assert!(planned > 1_500);
    }
}
