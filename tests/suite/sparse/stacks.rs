//! Attention with one pattern for each batch or head.

use fastrand::Rng;
use warpweft::reference::SparseAttention;
use warpweft::{Algorithm, Attention, Device, Mask, Pattern, Sddmm, Softmax, Spmm, bf16, f16};

use super::attention::{PLAIN, Setup, check_on};
use super::case::Positions;
use super::masks::{blocks, mask};
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;
use crate::{message, seeds};

on_both_back_ends!(
    stacks_match_the_reference,
    the_reference_treats_each_pattern_as_if_alone,
    illegal_stacks_name_their_cause,
);

/// A graph with a hub, a mask, no entries at all and blocks, in any order.
fn stack(device: &Device, counts: [usize; 2], block: [usize; 2], random: &mut Rng) -> (Pattern, Vec<Positions>) {
    let shape = [counts[0] * block[0], counts[1] * block[1]];
    let graph = Positions::of(shape, |row, column| row == 0 || column == 1 || random.f64() < 0.02).scrambled(random);
    let [graph, empty] = [graph, Positions::of(shape, |_, _| false)].map(|it| (it.upload(device), it));
    let mut parts = [graph, mask(device, shape, shape[0] / 3, random), empty, blocks(device, counts, block, random)];
    random.shuffle(&mut parts);
    let (patterns, positions): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
    (Pattern::stack(&patterns).unwrap(), positions)
}

fn stacks_match_the_reference(device: &Device) {
    for seed in seeds(device, 9) {
        let (mut random, turn) = (Rng::with_seed(seed), seed as usize % 9);
        let plain = Setup { heads: [[4, 4], [8, 4], [8, 8]][turn % 3], depths: [8, 16], ..PLAIN };
        let (block, setup) = match turn {
            0..2 => ([24, 16], Setup { algorithm: Algorithm::Tiles, ..plain }),
            2 => ([7, 5], Setup { negative_slope: Some(0.2), ..plain }),
            _ => ([7, 5], Setup { dropout: 0.3, has_bias: turn > 3, is_ragged: turn > 6, ..plain }),
        };
        let (pattern, parts) = stack(device, [3, 5], block, &mut random);
        let check = [check_on::<bf16, f32>, check_on::<f16, f16>, check_on::<f32, f32>];
        check[if turn < 2 { turn } else { random.usize(..3) }](&pattern, &parts, setup, &mut random);
    }
}

fn the_reference_treats_each_pattern_as_if_alone(device: &Device) {
    let mut random = Rng::with_seed(1);
    let (pattern, parts) = stack(device, [3, 3], [2, 2], &mut random);
    let [q, k, bias] = [8 * 18, 4 * 18, 2 * pattern.len()].map(|len| Fill::Noise.values::<f64>(len, &mut random));
    let all = SparseAttention::new(&Attention::new(&pattern, 3).heads(8).key_heads(4), [&q, &k, &k]).unwrap();
    let (all, mut first) = (all.bias(Some(&bias[..])).output_gradient(&q), 0);
    for (index, part) in parts.iter().enumerate() {
        let (q, k, entries) = (&q[36 * index..][..36], &k[18 * index..][..18], part.entries.len());
        let own: Vec<_> = (0..2).flat_map(|head| (0..entries).map(move |entry| (head, entry))).collect();
        let own: Vec<_> = own.into_iter().map(|(head, entry)| head * pattern.len() + first + entry).collect();
        let bias: Vec<_> = own.iter().map(|&at| bias[at]).collect();
        let alone = SparseAttention::new(&Attention::new(&part.upload(device), 3).heads(2).key_heads(1), [q, k, k]);
        let alone = alone.unwrap().bias(Some(&bias[..])).output_gradient(q);
        (0..36).for_each(|i| assert_eq!(all.output(36 * index + i).value(), alone.output(i).value()));
        (0..18).for_each(|i| assert_eq!(all.key_gradient(18 * index + i).value(), alone.key_gradient(i).value()));
        (0..).zip(own).for_each(|(i, at)| assert_eq!(all.bias_gradient(at).value(), alone.bias_gradient(i).value()));
        first += entries;
    }
}

fn illegal_stacks_name_their_cause(device: &Device) {
    let [small, wide] = [[2, 3], [2, 4]].map(|shape| Pattern::mask(device, shape, Mask::new()).unwrap());
    let stack = Pattern::stack(&[small.clone(), small.clone()]).unwrap();
    assert_eq!((stack.shape(), stack.len()), ([2, 3], 12));
    let only_attention = "the pattern is a stack of 2, which only attention takes";
    for (found, expected) in [
        (message(Pattern::stack(&[])), "a stack has no pattern, but must have at least one"),
        (message(Pattern::stack(&[small.clone(), wide])), "pattern 1 of the stack is [2, 4], but the first is [2, 3]"),
        (message(Pattern::stack(&[small, stack.clone()])), "pattern 1 of the stack is itself a stack"),
        (
            message(Attention::new(&stack, 8).heads(6).key_heads(3).forward::<f32>(device)),
            "the stack has 2 patterns, but their number must divide the 3 key heads",
        ),
        (message(Sddmm::new(&stack, 8).plan::<f32>(device)), only_attention),
        (message(Spmm::new(&stack, 8).plan::<f32>(device)), only_attention),
        (message(Softmax::new(&stack).plan::<f32>(device)), only_attention),
    ] {
        assert_eq!(found, expected);
    }
}
