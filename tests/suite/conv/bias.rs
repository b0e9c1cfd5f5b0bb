//! The bias gradient.

use fastrand::Rng;
use warpweft::reference::{Expected, norm_tolerance};
use warpweft::{Conv, DType, Device, Element, Layout, Operand, Precision, bf16, f16};

use crate::tensor::{Fill, Placed, repeated};
use crate::testing::on_both_back_ends;
use crate::{TIERS, judge, message, narrowed, seeds};

on_both_back_ends!(
    any_strides_and_alignment_are_summed,
    packed_layouts_are_summed_in_splits,
    empty_sums_leave_the_old_gradient_scaled,
    millions_of_like_terms_meet_the_tolerance,
    bad_types_and_short_buffers_are_named,
);

const LAYOUTS: [Layout; 2] = [Layout::ChannelsFirst, Layout::ChannelsLast];
/// Checks a gradient of some alignment, and returns the plan's workspace.
type Check = fn(&Device, &Conv, usize, &mut Rng) -> usize;
const CHECKS: [Check; 6] = [
    check::<bf16, bf16>,
    check::<bf16, f32>,
    check::<f16, f16>,
    check::<f16, f32>,
    check::<f32, f32>,
    check::<f64, f64>,
];

/// A convolution with an output of this shape. It is transposed if that has an odd number of images.
pub fn yielding(shape: &[usize]) -> Conv {
    let (mut input, mut filter) = (shape.to_vec(), vec![1; shape.len()]);
    let transposed = shape[0] % 2 == 1;
    filter[usize::from(transposed)] = std::mem::replace(&mut input[1], 1);
    if transposed { Conv::new(input, filter).transposed() } else { Conv::new(input, filter) }
}

fn check<T: Element, V: Element>(device: &Device, conv: &Conv, alignment: usize, random: &mut Rng) -> usize {
    let (stream, conv) = (device.stream().unwrap(), conv.clone().alignment(Operand::Output, alignment));
    let (shape, strides) = (conv.shape_of(Operand::Output).unwrap(), conv.strides_of(Operand::Output).unwrap());
    let (channels, pixels) = (shape[1], shape[2..].iter().product::<usize>());
    let fill = random.choice([Fill::Noise, Fill::Integers]).unwrap();
    let gradient = Placed::new(&stream, &fill.values::<T>(shape.iter().product(), random), &shape, &strides, alignment);
    let [alpha, beta] = random.choice([[1.0, 0.0], [0.5, 2.0]]).unwrap();
    let old = if beta == 0.0 { vec![V::from_f64(f64::NAN); channels] } else { fill.values::<V>(channels, random) };

    // Where strides overlap, the last value that was placed counts.
    let terms = gradient.stored(&stream);
    let expected = (0..channels).map(|channel| {
        let own = terms.chunks(pixels).skip(channel).step_by(channels).flatten().map(|&term| (1.0, term));
        let sum_dtype = if T::DTYPE == DType::F64 { DType::F64 } else { DType::F32 };
        let sum = Expected::dot(sum_dtype, Precision::Strict, own).stored_as(V::DTYPE).scaled(alpha);
        if beta == 0.0 { sum } else { sum.plus(beta * old[channel].to_f64()) }
    });
    let plan = conv.bias_gradient_mixed::<T, V>(device).unwrap();
    let [sums, again] = [(); 2].map(|()| {
        let mut bias = Placed::new(&stream, &old, &[channels], &[1], size_of::<V>());
        plan.run_scaled(&stream, gradient.view(), bias.view_mut(), [alpha, beta]).unwrap();
        bias.values(&stream)
    });
    let context = format!("{} to {}: {conv:?}", T::DTYPE, V::DTYPE);
    judge::<V>(&sums, &expected.collect::<Vec<_>>(), fill == Fill::Integers, norm_tolerance(V::DTYPE), &context);
    assert_eq!(sums, again, "{context}");
    plan.workspace_bytes()
}

fn any_strides_and_alignment_are_summed(device: &Device) {
    for seed in seeds(device, 150) {
        let mut random = Rng::with_seed(seed);
        let (unit, mut room) = (random.choice([1, 8]).unwrap(), 60_000);
        let mut size = || {
            let most = random.choice([2, 12, 40, 600]).unwrap();
            let size = random.usize(1..=most).next_multiple_of(unit).min(room);
            room /= size;
            size
        };
        let mut shape: Vec<usize> = (0..3 + seed % 3).map(|_| size()).collect();
        random.shuffle(&mut shape);

        let (mut order, mut strides, mut step) = (Vec::from_iter(0..shape.len()), vec![0; shape.len()], 1);
        random.shuffle(&mut order);
        for axis in order {
            strides[axis] = if random.u32(..10) == 0 { random.usize(..3) } else { step };
            step = step * shape[axis] + random.choice([0, 0, unit]).unwrap();
        }
        let conv = yielding(&shape).memory_strides(Operand::Output, strides);
        let device = narrowed(device, random.choice([1, 3, 100]).unwrap()).with_max_tier(random.choice(TIERS).unwrap());
        random.choice(CHECKS).unwrap()(&device, &conv, random.choice([1, 8, 16, 16]).unwrap(), &mut random);
    }
}

fn packed_layouts_are_summed_in_splits(device: &Device) {
    let (device, mut random) = (narrowed(device, 4), Rng::with_seed(1));
    let [first, last] = LAYOUTS;
    let whole_vectors = [([12, 3, 96, 104], first), ([11, 40, 28, 28], last)];
    // These are read in vectors that straddle channels or pixels, or else by the element.
    let odd = [([40, 48, 7, 7], first), ([4, 3, 80, 81], last), ([3, 3, 91, 91], first), ([3, 3, 91, 91], last)];
    for (shape, layout) in whole_vectors.into_iter().chain(odd) {
        for check in CHECKS {
            assert!(check(&device, &yielding(&shape).layout(layout), 16, &mut random) > 0, "{shape:?}");
        }
    }
}

fn empty_sums_leave_the_old_gradient_scaled(device: &Device) {
    let mut random = Rng::with_seed(1);
    for shape in [[0, 5, 3, 3], [0, 16, 4, 4], [2, 0, 3, 3]] {
        for (check, layout) in CHECKS.into_iter().zip(LAYOUTS.into_iter().cycle()) {
            assert_eq!(check(device, &yielding(&shape).layout(layout), 16, &mut random), 0);
        }
    }
}

/// A running sum of like terms rounds the same way every time.
fn millions_of_like_terms_meet_the_tolerance(device: &Device) {
    let (device, shape, term) = (narrowed(device, 1), [4, 4, 1 << 10, 1 << 9], 0.1f32);
    let stream = device.stream().unwrap();
    let (gradient, mut bias) = (repeated(&stream, &[term], shape.iter().product()), stream.zeros(4).unwrap());
    for layout in LAYOUTS {
        let plan = yielding(&shape).layout(layout).bias_gradient::<f32>(&device).unwrap();
        plan.run(&stream, &gradient, &mut bias).unwrap();
        for sum in stream.download(&bias).unwrap() {
            let error = f64::from(sum) / (f64::from(term) * f64::from(1 << 21)) - 1.0;
            assert!(error.abs() < norm_tolerance(DType::F32), "{error:e} in {layout:?}");
        }
    }
}

fn bad_types_and_short_buffers_are_named(device: &Device) {
    let (stream, conv) = (device.stream().unwrap(), yielding(&[2, 3, 4]));
    assert!(message(conv.bias_gradient_mixed::<f32, f64>(device)).contains("only a 16-bit bias gradient"));
    let untyped = conv.bias_gradient_untyped(DType::F16, DType::F32, device).unwrap();
    assert_eq!(message(untyped.clone().typed::<f16>()), "the plan writes f32, not f16");
    let plan = untyped.typed_mixed::<f16, f32>().unwrap();
    assert_eq!((plan.gradient_len(), plan.bias_len()), (24, 3));
    let run =
        |gradient, bias| message(plan.run(&stream, &stream.zeros(gradient).unwrap(), &mut stream.zeros(bias).unwrap()));
    assert_eq!(run(23, 3), "the output's gradient has 23 elements, but the plan needs 24");
    assert_eq!(run(24, 2), "the bias's gradient has 2 elements, but the plan needs 3");
}
