//! Seeded random problems against the reference, through every row of the kernel table.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::{Algorithm, Conv, Device, Element, Layout, Operand, Padding, bf16, f16};
use warpweft_kernels::table;

use super::case::{Case, Fusion};
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;
use crate::{kernel_names, narrowed, seeds};

on_both_back_ends!(
    any_problem_runs_on_each_direct_row,
    aligned_problems_run_on_tensor_cores,
    odd_problems_run_on_tensor_cores,
    each_hopper_row_runs_in_each_mode,
);

/// The sizes that a random problem is drawn around.
pub struct Sizes {
    pub group_inputs: usize,
    pub group_outputs: usize,
    pub groups: usize,
    /// Input pixels in an image, at most.
    pub pixels: usize,
}

pub fn geometry(sizes: &Sizes, random: &mut Rng) -> Conv {
    let rank = random.usize(1..=3);
    let side = (sizes.pixels as f64).powf(1.0 / rank as f64) as usize;
    let mut input = vec![random.usize(1..=3), sizes.groups * sizes.group_inputs];
    let mut filter = vec![sizes.groups * sizes.group_outputs, sizes.group_inputs];
    let [mut stride, mut dilation, mut before, mut after] = [(); 4].map(|()| Vec::new());
    let pointwise = random.u8(..6) == 0;
    for _ in 0..rank {
        let mut pick = |choices: &[usize]| if pointwise { choices[0] } else { *random.choice(choices).unwrap() };
        let (taps, step, spacing) = (pick(&[1, 2, 3, 3, 6 - rank]), pick(&[1, 1, 1, 2, 3]), pick(&[1, 1, 2, 3]));
        let padding = [pick(&[0, 1, 1, 4]), pick(&[0, 1, 1, 3])];
        let least = ((taps - 1) * spacing + 1).saturating_sub(padding[0] + padding[1]).max(1);
        input.push(random.usize(1..=side).max(least));
        filter.push(taps);
        stride.push(step);
        dilation.push(spacing);
        before.push(padding[0]);
        after.push(padding[1]);
    }
    let padding = if random.u8(..5) == 0 { Padding::Same } else { Padding::asymmetric(before, after) };
    Conv::new(input, filter).stride(stride).dilation(dilation).padding(padding).groups(sizes.groups)
}

/// Lays an operand's axes out in this order, innermost first, with each stride rounded up to a multiple of `grain` and
/// some of them `grain` longer still.
pub fn with_gaps(conv: Conv, operand: Operand, order: &[usize], grain: usize, random: &mut Rng) -> Conv {
    let shape = conv.shape_of(operand).unwrap();
    let (mut strides, mut stride) = (vec![0; shape.len()], 1);
    for &axis in order {
        strides[axis] = stride;
        stride = (stride * shape[axis]).next_multiple_of(grain) + grain * usize::from(random.u8(..3) == 0);
    }
    conv.memory_strides(operand, strides)
}

fn case<T: Element>(conv: Conv, random: &mut Rng) -> Case<T> {
    let fill = if random.bool() { Fill::Noise } else { Fill::Integers };
    let fusion = if random.bool() { Fusion::NONE } else { Fusion::random(random) };
    Case::random(conv, fill, fusion, random)
}

fn any_problem_runs_on_each_direct_row(device: &Device) {
    fn run<T: Element>(device: &Device, random: &mut Rng) -> Vec<String> {
        let (group_inputs, group_outputs, groups) = (random.usize(1..10), random.usize(1..20), random.usize(1..4));
        let layout = random.choice([Layout::ChannelsFirst, Layout::ChannelsLast]).unwrap();
        let mut conv = geometry(&Sizes { group_inputs, group_outputs, groups, pixels: 64 }, random).layout(layout);
        for operand in [Operand::Input, Operand::Filter, Operand::Output] {
            if random.u8(..3) == 0 {
                let mut order: Vec<_> = (0..conv.shape_of(operand).unwrap().len()).collect();
                random.shuffle(&mut order);
                conv = with_gaps(conv, operand, &order, 1, random);
            }
        }
        let case = case::<T>(conv.algorithm(Algorithm::Direct), random).aligned_to(1 << random.u8(1..5));
        let ranking = case.ranking(device);
        ranking.candidates().iter().inspect(|candidate| drop(case.check(candidate))).map(ToString::to_string).collect()
    }

    let runs = [run::<bf16>, run::<f16>, run::<f32>, run::<f64>];
    let used = seeds(device, 120).flat_map(|seed| runs[seed as usize % 4](device, &mut Rng::with_seed(seed)));
    assert_eq!(used.collect::<BTreeSet<_>>(), kernel_names(&["conv_direct"]));
}

fn aligned_problems_run_on_tensor_cores(device: &Device) {
    fn run<T: Element>(device: &Device, random: &mut Rng) {
        let groups = random.choice([1, 1, 1, 2, 3]).unwrap();
        let grain = if groups > 1 { 16 } else { 8 };
        let group_inputs = grain * random.usize(1..=144 / grain / groups);
        let group_outputs = if random.u8(..4) == 0 { random.usize(1..40) } else { 8 * random.usize(1..=20 / groups) };
        let mut conv = geometry(&Sizes { group_inputs, group_outputs, groups, pixels: 216 }, random);
        conv = conv.layout(Layout::ChannelsLast).algorithm(Algorithm::ImplicitGemm);
        let axes = conv.shape_of(Operand::Input).unwrap().len();
        let mut order: Vec<_> = [1].into_iter().chain((2..axes).rev()).chain([0]).collect();
        for operand in [Operand::Input, Operand::Output] {
            if random.u8(..3) == 0 {
                // Pixels may lie in any order, and an output's channels anywhere.
                let first_shuffled = usize::from(operand == Operand::Input || random.bool());
                random.shuffle(&mut order[first_shuffled..]);
                conv = with_gaps(conv, operand, &order, 8, random);
            }
        }
        let case = case::<T>(conv, random);
        let ranking = case.ranking(&narrowed(device, random.choice([1, 2, 5, 16]).unwrap()));
        case.check(ranking.best().unwrap());
        case.check(random.choice(ranking.candidates()).unwrap());
    }

    for seed in seeds(device, 100) {
        [run::<bf16>, run::<f16>][seed as usize % 2](device, &mut Rng::with_seed(seed));
    }
}

/// What no network has: long filters, windows that lie wholly in the padding, any number of channels in padded pixels,
/// and an output that is barely aligned.
fn odd_problems_run_on_tensor_cores(device: &Device) {
    fn run<T: Element>(device: &Device, random: &mut Rng) {
        let rank = random.usize(1..=3);
        let (reach, side) = [(300, 300), (40, 12), (15, 4)][rank - 1];
        let channels = if random.bool() { random.usize(1..10) } else { random.usize(1..80) };
        let (mut input, mut filter) = (vec![random.usize(1..=3), channels], vec![random.usize(1..18), channels]);
        let [mut stride, mut dilation, mut before, mut after] = [(); 4].map(|()| Vec::new());
        for _ in 0..rank {
            let mut up_to = |most: usize| if random.bool() { random.usize(..=most) } else { random.usize(..=1) };
            let taps = 1 + up_to(side / 8 + 2);
            let spacing = 1 + up_to(reach / taps - 1);
            let padding = [up_to(reach / rank), up_to(reach / rank)];
            let least = ((taps - 1) * spacing + 1).saturating_sub(padding[0] + padding[1]);
            input.push(least.max(1) + up_to(side));
            filter.push(taps);
            stride.push(1 + up_to(7) * up_to(1));
            dilation.push(spacing);
            before.push(padding[0]);
            after.push(padding[1]);
        }
        let conv = Conv::new(input, &filter).stride(stride).dilation(dilation);
        let conv = conv.padding(Padding::asymmetric(before, after)).algorithm(Algorithm::ImplicitGemm);
        let order: Vec<_> = [1].into_iter().chain((2..rank + 2).rev()).chain([0]).collect();
        let conv = with_gaps(conv, Operand::Input, &order, 8, random);
        // Taps must be evenly spaced, so only they are padded.
        filter[1] = channels.next_multiple_of(8);
        let padded = Conv::new(&filter, &filter).layout(Layout::ChannelsLast).strides_of(Operand::Filter).unwrap();
        let conv = conv.memory_strides(Operand::Filter, padded);
        let conv = conv.layout(random.choice([Layout::ChannelsFirst, Layout::ChannelsLast]).unwrap());

        let case = case::<T>(conv, random).with_alignment(Operand::Output, 1 << random.u8(1..5));
        let ranking = case.ranking(&narrowed(device, random.choice([1, 3, 132]).unwrap()));
        case.check(ranking.best().unwrap());
        case.check(random.choice(ranking.candidates()).unwrap());
    }

    for seed in seeds(device, 100) {
        [run::<bf16>, run::<f16>][seed as usize % 2](device, &mut Rng::with_seed(seed));
    }
}

fn each_hopper_row_runs_in_each_mode(device: &Device) {
    /// A tiling of each kind, by a phrase of its description.
    const MODES: [&str; 6] = ["shared", "in turns", "streamed", "resident", "parts", "taps a strip"];

    fn run<T: Element>(device: &Device, backward: bool, random: &mut Rng) {
        // A transposed convolution's forward pass is a data gradient.
        let conv = |input, [k, c, h, w]: [usize; 4]| {
            if backward { Conv::new(input, [c, k, h, w]).transposed() } else { Conv::new(input, [k, c, h, w]) }
        };
        // Every tile size has a ragged edge in both directions here, and the channels a tail.
        let wide = conv([3, 24, 17, 20], [264, 24, 1, 3]).padding([0, 1]);
        let deep = conv([1, 136, 5, 7], [40, 136, 3, 3]).padding(1);
        let mut cases = Vec::new();
        for (conv, multiprocessors) in [(wide.clone(), 2), (wide, 9), (deep, 8)] {
            for fusion in [Fusion::NONE, Fusion { bias: true, ..Fusion::random(random) }] {
                let case = Case::<T>::random(conv.clone().layout(Layout::ChannelsLast), Fill::Noise, fusion, random);
                cases.push((case.ranking(&narrowed(device, multiprocessors)), case));
            }
        }
        for row in table::conv_hopper::ROWS
            .iter()
            .filter(|row| row.spec.dtype == T::DTYPE && (row.spec.copy_columns > 0) == backward)
        {
            for (index, mode) in MODES.into_iter().enumerate() {
                let prefix = format!("{}:", row.entry.name);
                let suits = |text: String| text.starts_with(&prefix) && text.contains(mode);
                let suitable: Vec<_> = (cases.iter().skip(index % 2).step_by(2))
                    .flat_map(|(ranking, case)| ranking.candidates().iter().map(move |candidate| (candidate, case)))
                    .filter(|(candidate, _)| suits(candidate.to_string()))
                    .collect();
                let (candidate, case) = random.choice(suitable).unwrap_or_else(|| panic!("{prefix} is never {mode}"));
                case.check(candidate);
            }
        }
    }

    for (seed, backward) in seeds(device, 1).flat_map(|seed| [(seed, false), (seed, true)]) {
        run::<bf16>(device, backward, &mut Rng::with_seed(seed));
        run::<f16>(device, backward, &mut Rng::with_seed(seed));
    }
}
