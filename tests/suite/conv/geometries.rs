//! Seeded random problems, and the general kernel on them.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::{Algorithm, Conv, Device, Element, Layout, Operand, Padding, Pass, bf16, f16};

use super::case::Case;
use crate::testing::on_both_back_ends;
use crate::{kernel_names, seeds};

on_both_back_ends!(any_problem_runs_on_each_direct_row);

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

/// The general kernels for reflect, replicate and circular padding, or those for zeros.
pub fn general_rows(has_borders: bool) -> BTreeSet<String> {
    kernel_names(&["conv_direct"]).into_iter().filter(|row| row.contains("borders") == has_borders).collect()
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
        let case =
            Case::<T>::any(conv.algorithm(Algorithm::Direct), Pass::Forward, random).aligned_to(1 << random.u8(1..5));
        let ranking = case.ranking(device);
        let general = ranking.candidates().iter().filter(|candidate| candidate.to_string().starts_with("conv_direct"));
        general.inspect(|candidate| drop(case.check(candidate))).map(ToString::to_string).collect()
    }

    let runs = [run::<bf16>, run::<f16>, run::<f32>, run::<f64>];
    let used = seeds(device, 120).flat_map(|seed| runs[seed as usize % 4](device, &mut Rng::with_seed(seed)));
    let rows = general_rows(false).into_iter().filter(|row| !row.contains("wgrad"));
    assert_eq!(used.collect::<BTreeSet<_>>(), rows.collect());
}
