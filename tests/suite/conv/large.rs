//! Problems past the limits of 16-bit grids and 32-bit offsets. They are planned everywhere, and run on a GPU.

use std::time::{Duration, Instant};

use warpweft::reference::Convolution;
use warpweft::{Conv, DType, Device, Element, Layout, Operand, Pass, Ranking, Tier, bf16, f16};

use crate::tensor::{Fill, repeated};

struct Large {
    input: &'static [usize],
    filter: &'static [usize],
    stride: usize,
    padding: usize,
    layout: Layout,
}

const LAST: Layout = Layout::ChannelsLast;
const MANY_TILES: Large =
    Large { input: &[1, 512, 256, 256], filter: &[512, 512, 3, 3], stride: 1, padding: 1, layout: LAST };
const MANY_BYTES: Large =
    Large { input: &[1, 16, 124, 1282, 722], filter: &[16, 16, 1, 3, 3], stride: 1, padding: 0, layout: LAST };
const ONE_HUGE_IMAGE: Large = Large {
    input: &[1, 514, 2048, 2048],
    filter: &[1, 514, 3, 3],
    stride: 1,
    padding: 1,
    layout: Layout::ChannelsFirst,
};
const HUGE_BATCH: Large =
    Large { input: &[64, 128, 513, 513], filter: &[128, 128, 3, 3], stride: 2, padding: 0, layout: LAST };

/// A prime, so that an offset that wraps at a power of two meets other values.
const PERIOD: usize = 1_000_003;

impl Large {
    fn conv(&self) -> Conv {
        let conv = Conv::new(self.input, self.filter).groups(self.input[1] / self.filter[1]);
        conv.stride(self.stride).padding(self.padding).layout(self.layout)
    }

    /// Runs on an input whose memory repeats a pattern, and checks the first, the last and some random outputs.
    fn check<T: Element>(&self, device: &Device) -> Duration {
        let (conv, stream, mut random) = (self.conv(), device.stream().unwrap(), fastrand::Rng::with_seed(1));
        let plan = conv.forward::<T>(device).unwrap();
        let (pattern, filter) =
            (Fill::Noise.values::<T>(PERIOD, &mut random), Fill::Noise.values(plan.filter_len(), &mut random));
        let (x, w) = (repeated(&stream, &pattern, plan.input_len()), stream.upload(&filter).unwrap());
        let mut y = repeated(&stream, &[T::from_f64(f64::NAN)], plan.output_len());
        let time = (0..3).map(|_| stream.time(|| plan.run(&stream, &x, &w, &mut y)).unwrap()).min().unwrap();

        let shape = plan.output_shape();
        let mut samples = vec![vec![0; shape.len()], shape.iter().map(|size| size - 1).collect()];
        samples.extend((0..200).map(|_| shape.iter().map(|&size| random.usize(..size)).collect()));
        for at in samples {
            let offset = offset_of(&at, &conv.strides_of(Operand::Output).unwrap());
            let result = stream.download(y.view(offset..=offset).unwrap()).unwrap()[0].to_f64();
            let (window, weights) = self.window(&at, &pattern, &filter);
            let one = [&[1], &self.filter[1..]].concat();
            let expected = Convolution::forward(&Conv::new(&one, &one), &window, &weights).unwrap().at(0);
            assert!(expected.admits(result), "output {at:?} is {result}, not {}", expected.value());
        }
        time
    }

    /// The input under one output, and its weights, in logical order.
    fn window<T: Element>(&self, output: &[usize], pattern: &[T], filter: &[T]) -> (Vec<T>, Vec<T>) {
        let strides = [Operand::Input, Operand::Filter].map(|operand| self.conv().strides_of(operand).unwrap());
        let term = |mut index: usize| {
            let mut tap = vec![output[1]; output.len()];
            for axis in (1..output.len()).rev() {
                (tap[axis], index) = (index % self.filter[axis], index / self.filter[axis]);
            }
            let spatial =
                (2..output.len()).map(|axis| (output[axis] * self.stride + tap[axis]).wrapping_sub(self.padding));
            let group = output[1] / (self.filter[0] * self.filter[1] / self.input[1]);
            let pixel: Vec<_> = [output[0], group * self.filter[1] + tap[1]].into_iter().chain(spatial).collect();
            let inside = pixel.iter().zip(self.input).all(|(position, size)| position < size);
            let value = if inside { pattern[offset_of(&pixel, &strides[0]) % PERIOD] } else { T::zeroed() };
            (value, filter[offset_of(&tap, &strides[1])])
        };
        (0..self.filter[1..].iter().product()).map(term).unzip()
    }
}

fn offset_of(index: &[usize], strides: &[usize]) -> usize {
    index.iter().zip(strides).map(|(index, stride)| index * stride).sum()
}

fn tensor_core_tiers() -> [Device; 2] {
    [Tier::Sm80, Tier::Sm90a].map(|tier| Device::cuda(0).unwrap().with_max_tier(tier))
}

#[test]
#[cfg(feature = "emulator")]
fn size_alone_never_rules_the_tensor_cores_out() {
    for large in [MANY_TILES, MANY_BYTES, HUGE_BATCH] {
        let plan = large.conv().forward::<bf16>(&Device::emulated(warpweft::Arch::Sm90)).unwrap();
        assert!(!plan.candidate().to_string().starts_with("conv_direct"));
    }
    let plan = ONE_HUGE_IMAGE.conv().forward::<f16>(&Device::emulated(warpweft::Arch::Sm90)).unwrap();
    assert_eq!(plan.input_len(), 514 << 22);
}

#[test]
#[ignore = "needs a GPU with 16 GiB and the `cuda` feature"]
fn offsets_past_32_bits_are_right() {
    for device in tensor_core_tiers() {
        MANY_TILES.check::<bf16>(&device);
        MANY_BYTES.check::<bf16>(&device);
        ONE_HUGE_IMAGE.check::<f16>(&device);
        for (filter, layout) in [
            (&[128, 1, 3, 3], LAST),
            (&[128, 1, 3, 3], Layout::ChannelsFirst),
            (&[128, 8, 3, 3], Layout::ChannelsFirst),
        ] {
            Large { filter, layout, ..HUGE_BATCH }.check::<bf16>(&device);
        }
    }
}

#[test]
#[ignore = "needs an otherwise idle GPU with 16 GiB and the `cuda` feature"]
fn there_is_no_cliff_at_two_to_the_31_elements() {
    for device in tensor_core_tiers() {
        let below = Large { input: &[63, 128, 513, 513], ..HUGE_BATCH }.check::<bf16>(&device);
        let above = HUGE_BATCH.check::<bf16>(&device);
        assert!(above.div_duration_f64(below) < 1.15, "63 images take {below:?}, and 64 take {above:?}");
    }
}

/// Only ten of its taps reach any one output, and a kernel that tries them all takes long.
fn sparse_taps(dtype: DType, device: &Device) -> Ranking {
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
