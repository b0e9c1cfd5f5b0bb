//! Large problems, most of them past the limits of 16-bit grids and 32-bit offsets. Some tests compare times, so these
//! have an executable of their own, in which they take turns on the GPU.

#[expect(dead_code, reason = "the suite uses the rest")]
#[path = "suite/tensor.rs"]
mod tensor;

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use warpweft::reference::Expected;
use warpweft::{Conv, Device, Element, Layout, Operand, Pass, Pattern, Precision, Sddmm, Tier, bf16, f16};

use self::tensor::{Fill, repeated};

const PASSES: [Pass; 3] = [Pass::Forward, Pass::Data, Pass::Filter];
static GPU: Mutex<()> = Mutex::new(());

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

/// Primes, so that an offset that wraps at a power of two meets other values.
const PERIODS: [usize; 2] = [1_000_003, 999_983];

impl Large {
    fn conv(&self) -> Conv {
        let conv = Conv::new(self.input, self.filter).groups(self.input[1] / self.filter[1]);
        conv.stride(self.stride).padding(self.padding).layout(self.layout)
    }

    /// Runs on operands whose memory repeats a pattern, and checks the first, the last and some random results.
    fn check<T: Element>(&self, pass: Pass, device: &Device) -> Duration {
        let _turn = GPU.lock().unwrap_or_else(PoisonError::into_inner);
        let (conv, stream, mut random) = (self.conv(), device.stream().unwrap(), fastrand::Rng::with_seed(1));
        let plan = conv.plan_untyped(pass, T::DTYPE, T::DTYPE, device).unwrap().typed::<T>().unwrap();
        let patterns = PERIODS.map(|period| Fill::Noise.values::<T>(period, &mut random));
        let (x, w) =
            (repeated(&stream, &patterns[0], plan.input_len()), repeated(&stream, &patterns[1], plan.filter_len()));
        let mut y = repeated(&stream, &[T::from_f64(f64::NAN)], plan.output_len());
        let time = (0..4).map(|_| stream.time(|| plan.run(&stream, &x, &w, &mut y)).unwrap()).min().unwrap();

        let (shape, strides) = (plan.output_shape(), conv.strides_of(pass.operands()[2]).unwrap());
        let mut samples = vec![vec![0; shape.len()], shape.iter().map(|size| size - 1).collect()];
        let count = if pass == Pass::Filter { 2 } else { 200 };
        samples.extend((0..count).map(|_| shape.iter().map(|&size| random.usize(..size)).collect()));
        for at in samples {
            let offset = offset_of(&at, &strides);
            let result = stream.download(y.view(offset..=offset).unwrap()).unwrap()[0].to_f64();
            let terms = self
                .terms(pass, &at)
                .map(|[a, b]| (patterns[0][a % PERIODS[0]].to_f64(), patterns[1][b % PERIODS[1]].to_f64()));
            let expected = Expected::dot(T::DTYPE, Precision::Full, terms);
            assert!(expected.admits(result), "{at:?} is {result}, not {}, by {}", expected.value(), plan.candidate());
        }
        time
    }

    /// Where the two factors of each of one result's products lie in their operands.
    fn terms(&self, pass: Pass, at: &[usize]) -> impl Iterator<Item = [usize; 2]> {
        let (conv, [inputs, outputs]) =
            (self.conv(), [self.filter[1], self.filter[0] * self.filter[1] / self.input[1]]);
        let (strides, output) =
            (Pass::Forward.operands().map(|it| conv.strides_of(it).unwrap()), conv.shape_of(Operand::Output).unwrap());
        // What is summed over: a channel or an image, and then the taps or the positions.
        let (outer, spatial) = match pass {
            Pass::Forward => (inputs, self.filter[2..].to_vec()),
            Pass::Data => (outputs, self.filter[2..].to_vec()),
            _ => (self.input[0], output[2..].to_vec()),
        };
        (0..outer * spatial.iter().product::<usize>()).filter_map(move |mut index| {
            let mut offsets = [0; 3];
            for axis in (2..at.len()).rev() {
                let free = (index % spatial[axis - 2], index /= spatial[axis - 2]).0;
                let (position, tap) = match pass {
                    Pass::Forward => (at[axis], free),
                    Pass::Data => (
                        (at[axis] + self.padding).checked_sub(free).filter(|span| span % self.stride == 0)?
                            / self.stride,
                        free,
                    ),
                    _ => (free, at[axis]),
                };
                let pixel = (position * self.stride + tap).checked_sub(self.padding)?;
                (pixel < self.input[axis] && position < output[axis]).then_some(())?;
                offsets = [0, 1, 2].map(|i| offsets[i] + [pixel, tap, position][i] * strides[i][axis]);
            }
            let (image, k, c) = match pass {
                Pass::Forward => (at[0], at[1], index),
                Pass::Data => (at[0], at[1] / inputs * outputs + index, at[1] % inputs),
                _ => (index, at[0], at[1]),
            };
            let starts = [[image, k / outputs * inputs + c], [k, c], [image, k]];
            let [first, second, _] =
                pass.operands().map(|it| it as usize).map(|i| offsets[i] + offset_of(&starts[i], &strides[i]));
            Some([first, second])
        })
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
fn the_sampled_check_agrees_with_a_small_problem() {
    let small = Large { input: &[2, 8, 7, 9], filter: &[6, 4, 3, 3], stride: 2, padding: 1, layout: LAST };
    PASSES.into_iter().for_each(|pass| _ = small.check::<f16>(pass, &Device::emulated(warpweft::Arch::Sm90)));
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
        MANY_TILES.check::<bf16>(Pass::Forward, &device);
        MANY_BYTES.check::<bf16>(Pass::Forward, &device);
        ONE_HUGE_IMAGE.check::<f16>(Pass::Forward, &device);
        for (filter, layout) in [
            (&[128, 1, 3, 3], LAST),
            (&[128, 1, 3, 3], Layout::ChannelsFirst),
            (&[128, 8, 3, 3], Layout::ChannelsFirst),
        ] {
            Large { filter, layout, ..HUGE_BATCH }.check::<bf16>(Pass::Forward, &device);
        }
    }
}

#[test]
#[ignore = "needs an otherwise idle GPU with 16 GiB and the `cuda` feature"]
fn there_is_no_cliff_at_two_to_the_31_elements() {
    for device in tensor_core_tiers() {
        let below = Large { input: &[63, 128, 513, 513], ..HUGE_BATCH }.check::<bf16>(Pass::Forward, &device);
        let above = HUGE_BATCH.check::<bf16>(Pass::Forward, &device);
        assert!(above.div_duration_f64(below) < 1.15, "63 images take {below:?}, and 64 take {above:?}");
    }
}

#[test]
#[ignore = "needs an otherwise idle GPU with 16 GiB and the `cuda` feature"]
fn every_pass_keeps_its_throughput_past_two_to_the_31_elements() {
    let (device, first) = (Device::cuda(0).unwrap(), Layout::ChannelsFirst);
    let (dense, depthwise) = (&[128, 128, 3, 3], &[128, 1, 3, 3]);
    let (batches, images) =
        ([&[7, 128, 513, 513], &[70, 128, 513, 513]], [&[1, 128, 411, 4104], &[1, 128, 4110, 4104]]);
    for (inputs, filter, layout) in [
        (batches, dense, LAST),
        (batches, dense, first),
        (batches, depthwise, LAST),
        (images, dense, LAST),
        (images, dense, first),
    ] {
        for pass in PASSES {
            let [tenth, whole] =
                inputs.map(|input| Large { input, filter, stride: 1, padding: 1, layout }.check::<bf16>(pass, &device));
            let share = 10.0 * tenth.div_duration_f64(whole);
            println!(
                "{pass:?} of {:?} and {filter:?}, {layout:?}: {whole:.2?}, {:.0}% of the throughput",
                inputs[1],
                100.0 * share
            );
            assert!(share >= 0.8, "is another process using the GPU?");
        }
    }
}

/// An SDDMM that is 30% filled, a convolution that is the dense product of its size, and the least time in which a gather
/// could read that product and write the entries.
fn nearly_dense(device: &Device) -> (Sddmm, Conv, Duration) {
    let ([batches, side, depth], mut random) = ([64, 2048, 512], fastrand::Rng::with_seed(1));
    let entries = (0..side * side).filter(|_| random.f32() < 0.3);
    let (rows, columns): (Vec<_>, Vec<_>) = entries.map(|index| (index / side, index % side)).unzip();
    let pattern = Pattern::coo(&device.stream().unwrap(), [side; 2], &rows, &columns).unwrap();
    let gathered_bytes = batches * (side * side + pattern.len()) * size_of::<f16>();
    (
        Sddmm::new(&pattern, depth).batches(batches),
        Conv::new([batches, depth, side], [side, depth, 1]).layout(LAST),
        Duration::from_secs_f64(gathered_bytes as f64 / device.peak_bandwidth()),
    )
}

#[test]
#[cfg(feature = "emulator")]
fn a_nearly_dense_pattern_is_expected_to_keep_up_with_the_dense_product() {
    let device = Device::emulated(warpweft::Arch::Sm90);
    let (sddmm, dense, gather) = nearly_dense(&device);
    let ours = sddmm.rank(f16::DTYPE, f16::DTYPE, &device).unwrap().best().unwrap().estimated_time();
    let dense = dense.forward::<f16>(&device).unwrap().candidate().estimated_time();
    assert!(ours <= dense + gather, "{ours:?}, against {dense:?} and {gather:?}");
}

#[test]
#[ignore = "needs an otherwise idle GPU and the `cuda` feature"]
fn a_nearly_dense_pattern_keeps_up_with_the_dense_product() {
    let _turn = GPU.lock().unwrap_or_else(PoisonError::into_inner);
    let device = Device::cuda(0).unwrap();
    let (stream, (sddmm, dense, gather)) = (device.stream().unwrap(), nearly_dense(&device));
    let (sddmm, dense) = (sddmm.plan::<f16>(&device).unwrap(), dense.forward::<f16>(&device).unwrap());
    let noise = Fill::Noise.values::<f16>(PERIODS[0], &mut fastrand::Rng::with_seed(1));
    let [a, b] = [(); 2].map(|()| repeated(&stream, &noise, dense.input_len()));
    let mut result = stream.zeros(dense.output_len()).unwrap();
    let ours = (0..4).map(|_| stream.time(|| sddmm.run(&stream, &a, &b, &mut result)).unwrap()).min().unwrap();
    let dense = (0..4).map(|_| stream.time(|| dense.run(&stream, &a, &b, &mut result)).unwrap()).min().unwrap();
    assert!(ours <= dense + gather, "{ours:?}, against {dense:?} and {gather:?}");
}

/// It has more than 2³² entries. With scores of 0, a row's output is the mean of its keys' values.
#[test]
#[ignore = "needs a GPU and the `cuda` feature"]
fn a_window_over_a_million_tokens_runs() {
    use warpweft::{Algorithm, Attention, AttentionExtras, Mask};
    const TOKENS: usize = 1 << 20;
    const REACH: usize = 4200;
    const DEPTH: usize = 64;

    let (_turn, device) = (GPU.lock().unwrap_or_else(PoisonError::into_inner), &Device::cuda(0).unwrap());
    let pattern = Pattern::mask(device, [TOKENS; 2], Mask::new().causal().window(REACH, 0)).unwrap();
    let (stream, value) = (&device.stream().unwrap(), |token: usize| (token / 1000 % 8) as f64);
    let values: Vec<_> = (0..TOKENS * DEPTH).map(|index| f16::from_f64(value(index / DEPTH))).collect();
    let (zeros, v) = (stream.zeros::<f16>(values.len()).unwrap(), stream.upload(&values).unwrap());
    for attention in [Attention::new(&pattern, DEPTH), Attention::new(&pattern, DEPTH).algorithm(Algorithm::Gather)] {
        let [mut y, mut dq, mut dk, mut dv] = [(); 4].map(|()| repeated(stream, &[f16::NAN], values.len()));
        let (mut sums, inputs) = (stream.zeros(TOKENS).unwrap(), [&zeros, &zeros, &v]);
        let (forward, backward) =
            (attention.forward::<f16>(device).unwrap(), attention.backward::<f16>(device).unwrap());
        forward.run(stream, inputs, &mut y, AttentionExtras::new().log_sum_exp(&mut sums)).unwrap();
        backward
            .run_backward(stream, inputs, (&y, &sums), &v, [&mut dq, &mut dk, &mut dv], AttentionExtras::new())
            .unwrap();
        let results = [y, dv].map(|result| stream.download(&result).unwrap());
        for token in (0..TOKENS).step_by(9973).chain([TOKENS - 1]) {
            let weight = |query: usize| 1.0 / (query.min(REACH) + 1) as f64;
            let output: f64 = (token.saturating_sub(REACH)..=token).map(|key| weight(token) * value(key)).sum();
            let of_value: f64 = (token..TOKENS.min(token + REACH + 1)).map(|query| weight(query) * value(query)).sum();
            for (result, expected) in results.iter().zip([output, of_value]) {
                assert!((result[token * DEPTH + 5].to_f64() - expected).abs() < 0.02, "token {token} of {forward}");
            }
        }
    }
}
