//! Masks and blocks, which attention takes without listing their entries.

use std::collections::BTreeSet;

use fastrand::Rng;
use warpweft::reference::SparseAttention;
use warpweft::{Algorithm, Attention, AttentionExtras, Device, Mask, Pattern, Sddmm, Softmax, Spmm, bf16, f16};

use super::attention::{PLAIN, Setup, check_on};
use super::case::Positions;
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;
use crate::{kernel_names, message, seeds};

on_both_back_ends!(
    gathered_masks_and_blocks_match_the_reference,
    every_implicit_kernel_is_right,
    tiled_masks_and_blocks_match_the_reference,
    every_operation_gives_the_bits_of_the_listed_pattern,
    parameters_may_be_extreme,
    too_many_entries_are_refused_only_what_needs_a_value_for_each,
    tiles_decline_what_is_sparse_or_too_long,
);

/// A mask with random parameters, and its entries by the definition.
pub(super) fn mask(device: &Device, shape: [usize; 2], reach: usize, random: &mut Rng) -> (Pattern, Positions) {
    let [before, after] =
        [(); 2].map(|()| if random.u8(..5) == 0 { usize::MAX } else { random.usize(reach / 2..=reach) });
    let [queries, keys] = [(); 2].map(|()| if random.bool() { random.usize(1..6) } else { 0 });
    let offset = random.choice([0, shape[1] as isize - shape[0] as isize, -7, 11]).unwrap();
    let (is_causal, mask) = (random.bool(), Mask::new().window(before, after).global(queries, keys).offset(offset));
    let positions = Positions::of(shape, |row, column| {
        let ahead = column as isize - (row as isize + offset);
        let in_window = ahead.unsigned_abs() <= if ahead < 0 { before } else { after };
        let is_global = queries > 0 && row as isize + offset < queries as isize;
        (in_window || is_global || column < keys) && !(is_causal && ahead > 0)
    });
    (Pattern::mask(device, shape, if is_causal { mask.causal() } else { mask }).unwrap(), positions)
}

fn full(device: &Device, shape: [usize; 2]) -> (Pattern, Positions) {
    (Pattern::mask(device, shape, Mask::new()).unwrap(), Positions::of(shape, |_, _| true))
}

/// Blocks in no order and with repeats, beside an empty row of them.
pub(super) fn blocks(device: &Device, counts: [usize; 2], block: [usize; 2], random: &mut Rng) -> (Pattern, Positions) {
    let (mut offsets, mut columns, mut entries) = (vec![0], Vec::new(), Vec::new());
    for row in 0..counts[0] {
        for _ in 0..if row == 1 { 0 } else { random.usize(1..=counts[1]) } {
            let column = random.usize(..counts[1]);
            columns.push(column);
            let entry = |i| [row * block[0] + i / block[1], column * block[1] + i % block[1]];
            entries.extend((0..block[0] * block[1]).map(entry));
        }
        offsets.push(columns.len());
    }
    let shape = [counts[0] * block[0], counts[1] * block[1]];
    (
        Pattern::blocks(&device.stream().unwrap(), shape, block, &offsets, &columns).unwrap(),
        Positions { shape, entries },
    )
}

/// A small mask or, for every third `turn`, small blocks.
fn small(device: &Device, turn: u64, random: &mut Rng) -> (Pattern, Positions) {
    match turn % 3 {
        2 => blocks(device, [random.usize(4..9), random.usize(4..9)], [random.usize(1..6), random.usize(2..6)], random),
        _ => mask(device, [random.usize(12..45), random.usize(12..45)], 8, random),
    }
}

fn gathered_masks_and_blocks_match_the_reference(device: &Device) {
    for seed in seeds(device, 24) {
        let mut random = Rng::with_seed(seed);
        let (pattern, positions) = small(device, seed, &mut random);
        let depth = [8, 5, 64, 24, 256, 16, 137][seed as usize % 7];
        let setup = Setup {
            heads: if depth > 64 { [1, 1] } else { random.choice([[2, 1], [2, 2]]).unwrap() },
            depths: [depth; 2],
            negative_slope: (random.u8(..5) == 0).then_some(0.2),
            dropout: random.choice([0.0, 0.3]).unwrap(),
            has_bias: random.bool(),
            is_ragged: random.u8(..4) == 0,
            limit: random.choice([0, 1 << 20]).unwrap(),
            ..PLAIN
        };
        let check = [check_on::<bf16, bf16>, check_on::<f16, f16>, check_on::<f32, f32>, check_on::<bf16, f32>];
        check[seed as usize % 4](&pattern, &[positions], setup, &mut random);
    }
}

fn every_implicit_kernel_is_right(device: &Device) {
    let (mut random, mut used) = (Rng::with_seed(1), BTreeSet::new());
    for check in [check_on::<bf16, bf16>, check_on::<f16, f16>, check_on::<f32, f32>] {
        for (pattern, positions) in
            [mask(device, [21, 26], 4, &mut random), blocks(device, [4, 5], [3, 5], &mut random)]
        {
            let setup = Setup { heads: [2, 1], has_bias: true, dropout: 0.2, candidates: 99, ..PLAIN };
            for plan in check(&pattern, &[positions], setup, &mut random) {
                used.extend(plan.split(':').next().unwrap().split(", ").map(str::to_owned));
            }
        }
    }
    let is_listed_in_plans = |name: &String| name.contains("implicit") && !name.contains("weights");
    assert_eq!(used, kernel_names(&["attention"]).into_iter().filter(is_listed_in_plans).collect());
}

fn tiled_masks_and_blocks_match_the_reference(device: &Device) {
    for seed in seeds(device, 10) {
        let mut random = Rng::with_seed(seed);
        let (pattern, positions) = match seed % 10 {
            0 => blocks(device, [3, 2], [64, 64], &mut random),
            1 => blocks(device, [6, 4], [24, 40], &mut random),
            2 => blocks(device, [3, 9], [70, 9], &mut random),
            // Rows of more tiles than a segment has, and then such columns.
            3 => full(device, [20, 700]),
            4 => full(device, [700, 20]),
            _ => mask(
                device,
                [random.usize(130..230), random.usize(130..230)],
                [40, 150][seed as usize % 2],
                &mut random,
            ),
        };
        let setup = Setup { heads: [1 + seed as usize % 2, 1], depths: [8, 16], algorithm: Algorithm::Tiles, ..PLAIN };
        [check_on::<bf16, bf16>, check_on::<f16, f16>][seed as usize / 2 % 2](
            &pattern,
            &[positions],
            setup,
            &mut random,
        );
    }
}

/// With whole rows, both kinds of kernel add the same terms in the same order.
fn every_operation_gives_the_bits_of_the_listed_pattern(device: &Device) {
    let stream = &device.stream().unwrap();
    for seed in seeds(device, 12) {
        let mut random = Rng::with_seed(seed);
        let (pattern, positions) = small(device, seed, &mut random);
        let ([rows, columns], entries) = (positions.shape, positions.entries.len());
        assert_eq!(pattern.len(), entries);
        let values = [rows, columns, columns].map(|count| Fill::Noise.values::<f32>(4 * count, &mut random));
        let ([q, k, v], seed) =
            (values.each_ref().map(|it| stream.upload(it).unwrap()), stream.upload(&[seed]).unwrap());
        let results = |pattern: &Pattern| {
            let lens = [4 * rows, rows, 4 * rows, 4 * columns, 4 * columns, entries, entries, 4 * rows];
            let mut all = lens.map(|len| stream.upload(&vec![f32::NAN; len]).unwrap());
            let [y, sums, dq, dk, dv, scores, weights, product] = &mut all;
            let attention = Attention::new(pattern, 4).dropout(0.25).workspace_limit(0);
            let (forward, backward) = (attention.forward(device).unwrap(), attention.backward(device).unwrap());
            let extras = || AttentionExtras::new().seed(&seed);
            forward.run(stream, [&q, &k, &v], &mut *y, extras().log_sum_exp(&mut *sums)).unwrap();
            backward.run_backward(stream, [&q, &k, &v], (&*y, &*sums), &q, [dq, dk, dv], extras()).unwrap();
            Sddmm::new(pattern, 4).plan::<f32>(device).unwrap().run(stream, &q, &k, &mut *scores).unwrap();
            Softmax::new(pattern).plan::<f32>(device).unwrap().run(stream, &*scores, &mut *weights).unwrap();
            Spmm::new(pattern, 4).plan::<f32>(device).unwrap().run(stream, &*weights, &v, product).unwrap();

            let reference = SparseAttention::<f32>::new(&attention, values.each_ref().map(|it| &it[..])).unwrap();
            let reference = reference.output_gradient(&values[0]);
            let exact: Vec<_> = (0..4 * columns).map(|index| reference.key_gradient(index).value()).collect();
            (all.map(|result| stream.download(&result).unwrap()), exact)
        };
        assert_eq!(results(&pattern), results(&positions.upload(device)));
    }
}

fn parameters_may_be_extreme(device: &Device) {
    let new = Mask::new;
    for (shape, mask, entries) in [
        ([3, 4], new(), 12),
        ([0, 4], new(), 0),
        ([3, 0], new().causal(), 0),
        ([3, 4], new().window(0, 0), 3),
        ([3, 4], new().window(0, 0).global(usize::MAX, 0), 12),
        ([3, 4], new().causal().offset(isize::MAX), 12),
        ([3, 4], new().causal().offset(isize::MIN).global(9, 9), 0),
        ([3, 4], new().window(isize::MAX as usize, 0).offset(isize::MAX), 9),
        ([3, 4], new().window(0, usize::MAX).offset(isize::MIN), 12),
    ] {
        let pattern = Pattern::mask(device, shape, mask).unwrap();
        assert_eq!(pattern.len(), entries, "{mask:?}");
        let positions = Positions::of(shape, |row, column| match entries {
            3 => column == row,
            9 => column >= row,
            _ => entries > 0,
        });
        check_on::<f16, f16>(&pattern, &[positions], PLAIN, &mut Rng::with_seed(1));
    }
    assert!(message(Pattern::mask(device, [1, 1 << 31], new())).ends_with("a side is at most 2147483647"));
}

fn too_many_entries_are_refused_only_what_needs_a_value_for_each(device: &Device) {
    let (stream, side) = (&device.stream().unwrap(), 1 << 16);
    let one_block = Pattern::blocks(stream, [side; 2], [side; 2], &[0, 1], &[0]).unwrap();
    for pattern in [Pattern::mask(device, [side; 2], Mask::new()).unwrap(), one_block] {
        let refusal = |user| format!("the pattern has 4294967296 entries, but {user} may have at most 4294967040");
        for found in [
            message(Sddmm::new(&pattern, 8).plan::<f32>(device)),
            message(Spmm::new(&pattern, 8).plan::<f32>(device)),
            message(Softmax::new(&pattern).plan::<f32>(device)),
        ] {
            assert_eq!(found, refusal("an operation with a value for each"));
        }
        let plan = Attention::new(&pattern, 1).workspace_limit(0).forward::<f32>(device).unwrap();
        let [x, mut y, mut weights] = [(); 3].map(|()| stream.zeros::<f32>(side).unwrap());
        let mut run = |extras| message(plan.run(stream, [&x; 3], &mut y, extras));
        assert_eq!(run(AttentionExtras::new().bias(&x)), refusal("a bias"));
        let found = message(plan.run(stream, [&x; 3], &mut y, AttentionExtras::new().weights(&mut weights)));
        assert_eq!(found, refusal("the weights"));
    }
}

fn tiles_decline_what_is_sparse_or_too_long(device: &Device) {
    for (side, mask, reason) in
        [(1000, Mask::new().window(1, 1), "too scattered"), (1 << 18, Mask::new().causal(), "long rows need at least")]
    {
        let attention = Attention::new(&Pattern::mask(device, [side; 2], mask).unwrap(), 64);
        assert_eq!(attention.forward::<f16>(device).unwrap().algorithm(), Algorithm::Gather);
        let found = message(attention.algorithm(Algorithm::Tiles).forward::<f16>(device));
        assert!(found.contains(reason), "{found}");
    }
}
