//! The kernel for small pointwise layers.

use fastrand::Rng;
use warpweft::{Conv, Device, Element, Layout, bf16, f16};

use super::case::Case;
use super::gradients::PASSES;
use crate::testing::on_both_back_ends;

on_both_back_ends!(every_sharing_of_the_threads_is_right);

fn every_sharing_of_the_threads_is_right(device: &Device) {
    fn run<T: Element>(device: &Device, conv: &Conv, random: &mut Rng) {
        for pass in PASSES {
            let case = Case::<T>::any(conv.clone(), pass, random);
            let ranking = case.ranking(device);
            let own = ranking.candidates().iter().filter(|candidate| candidate.to_string().starts_with("conv_gemv"));
            assert!(own.inspect(|candidate| _ = case.check(candidate)).count() > 0, "{conv:?} has no {pass:?} pass");
        }
    }

    let random = &mut Rng::with_seed(1);
    run::<bf16>(device, &Conv::new([1, 301, 1, 1], [7, 301, 1, 1]), random);
    run::<f16>(device, &Conv::new([2, 5, 3, 3], [37, 5, 1, 1]).layout(Layout::ChannelsLast), random);
    run::<f32>(device, &Conv::new([1, 9, 70], [3, 9, 1]), random);
    run::<f64>(device, &Conv::new([11, 6, 1, 1], [6, 19, 1, 1]).transposed(), random);
}

#[test]
#[cfg(feature = "emulator")]
fn squeeze_and_excitation_takes_one_launch_of_it() {
    for (inputs, outputs) in [(240, 10), (10, 240)] {
        let conv = Conv::new([1, inputs, 1, 1], [outputs, inputs, 1, 1]);
        let plan = conv.forward::<bf16>(&Device::emulated(warpweft::Arch::Sm90)).unwrap();
        assert!(plan.to_string().starts_with("conv_gemv") && plan.workspace_bytes() == 0, "{plan}");
    }
}
