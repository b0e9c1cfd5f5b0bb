//! Planning and tuning problems that are too large for some kernels.

use std::time::{Duration, Instant};

use warpweft::{Conv, ConvCandidate, DType, Device, Pass, Ranking};

/// Only ten of its taps reach any one output, and a kernel that tries them all takes long.
fn sparse_taps(dtype: DType, device: &Device) -> Ranking<ConvCandidate> {
    let conv = Conv::new([16, 1000, 100], [1000, 1, 10_000]).transposed().stride(1000);
    conv.rank(Pass::Forward, dtype, dtype, device).unwrap()
}

#[test]
#[cfg(feature = "emulator")]
fn a_huge_stride_is_planned_by_the_taps_that_count() {
    let ranking = sparse_taps(DType::Bf16, &Device::emulated(warpweft::Arch::Sm90));
    assert!(ranking.best().unwrap().estimated_time() < Duration::from_millis(100), "{ranking:?}");
}

#[test]
#[ignore = "needs a GPU and the `cuda` feature"]
fn tuning_keeps_to_its_budget() {
    const BUDGET: Duration = Duration::from_secs(1);
    /// The last candidate to start may have to be compiled by the driver.
    const GRACE: Duration = Duration::from_secs(10);
    for dtype in [DType::Bf16, DType::F32] {
        let (mut ranking, start) = (sparse_taps(dtype, &Device::cuda(0).unwrap()), Instant::now());
        ranking.tune(BUDGET, |_, _| ()).unwrap();
        assert!(start.elapsed() < BUDGET + GRACE, "tuning {dtype} took {:?}", start.elapsed());
    }
}

#[test]
#[cfg(feature = "emulator")]
fn a_thin_layer_has_no_cliff_at_two_to_the_31_pixels() {
    let device = Device::emulated(warpweft::Arch::Sm90);
    for pass in super::gradients::PASSES {
        let [below, above] = [2047, 2049].map(|images| {
            let conv = Conv::new([images, 1, 1024, 1024], [8, 1, 3, 3]).padding(1);
            conv.rank(pass, DType::Bf16, DType::Bf16, &device).unwrap().best().unwrap().estimated_time()
        });
        assert!(above.div_duration_f64(below) < 1.15, "{pass:?} takes {below:?}, and then {above:?}");
    }
}
