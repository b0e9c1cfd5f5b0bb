//! The sparse-times-dense product on the tensor cores.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use fastrand::Rng;
use warpweft::{Algorithm, DType, Device, Element, Mask, Pattern, Precision, Spmm, SpmmPlan, Tier, bf16, f16};

use super::case::{Placement, Positions, Setup};
use super::gradients::check_plan;
use crate::testing::on_both_back_ends;
use crate::{TIERS, kernel_names, message, seeds};

on_both_back_ends!(
    each_kernel_matches_the_reference,
    only_entries_pass_on_what_is_not_finite,
    masks_get_tiles_and_graphs_do_not,
    a_dense_gemm_matches_the_reference,
    pruned_weights_get_a_dense_gemm,
    a_dense_gemm_takes_blocks_and_accumulates_by_tiles
);

/// Two rows of tiles, the first with more than one segment of them: full, partial and ragged ones, and scattered entries.
fn tiled(random: &mut Rng) -> Positions {
    Positions::of([100, 700], |row, column| match (row / 64, column / 64) {
        (0, 1) => true,
        (0, 0 | 3..) | (1, 10) => row % 9 != 4 && random.f64() < 0.2,
        _ => row % 2 == 0 && random.f64() < 0.03,
    })
}

fn each_kernel_matches_the_reference(device: &Device) {
    fn run<T: Element>(device: &Device, turn: usize, random: &mut Rng) -> Vec<String> {
        let positions = if turn.is_multiple_of(2) { tiled(random) } else { tiled(random).scrambled(random) };
        let (side, depth) = (turn / 2 % 2, [72, 8, 136][turn % 3]);
        let mut setup = match turn {
            0..2 => Setup::plain(&positions, 1, depth),
            _ => Setup::random(&positions, if depth == 8 { 3 } else { 1 }, depth, random),
        };
        if side == 1 && setup.b.strides[0] == 0 {
            setup.b = Placement::packed(setup.b.shape);
        }
        let sddmm = setup.describe(&positions.upload(device));
        let spmm = if side == 0 { sddmm.gradient_of_a() } else { sddmm.gradient_of_b() };
        let ranking = spmm.algorithm(Algorithm::Tiles).rank(T::DTYPE, T::DTYPE, device).unwrap();
        let plans = ranking.candidates().iter().map(|candidate| candidate.plan().unwrap().typed::<T>().unwrap());
        plans.map(|plan| check_plan(&plan, &positions, setup, side, random)).collect()
    }

    let mut used = BTreeSet::new();
    for seed in seeds(device, 8) {
        let plans = [run::<bf16>, run::<f16>][seed as usize / 3 % 2](device, seed as usize, &mut Rng::with_seed(seed));
        used.extend(plans.iter().flat_map(|plan| plan.split(", ")).map(str::to_owned));
    }
    assert!(kernel_names(&["spmm"]).iter().all(|name| !name.contains("tiles") || used.contains(name)), "{used:?}");
}

/// The zeros of a tile, or of a whole matrix, must not multiply a NaN or an infinity, though a value that is zero does.
fn only_entries_pass_on_what_is_not_finite(device: &Device) {
    let (stream, mut random) = (device.stream().unwrap(), Rng::with_seed(0));
    let sorted = Positions::of([90, 90], |_, _| random.f64() < 0.3);
    for (positions, algorithm) in
        [(sorted.clone().scrambled(&mut random), Algorithm::Tiles), (sorted, Algorithm::ImplicitGemm)]
    {
        let mut integers = |len| Vec::from_iter((0..len).map(|_| f16::from(random.i8(-2..=2))));
        let (mut values, mut dense) = (integers(positions.entries.len()), integers(90 * 16));
        (dense[5 * 16 + 1], dense[70 * 16 + 9], dense[89 * 16]) = (f16::NAN, f16::INFINITY, f16::NEG_INFINITY);
        values[7] = f16::INFINITY;
        let [values, dense] = [values, dense].map(|elements| stream.upload(&elements).unwrap());
        let spmm = Spmm::new(&positions.upload(device), 16);
        for (spmm, alpha) in [(spmm.clone(), 1.0), (spmm.clone().transposed(), 1.0), (spmm, 0.0)] {
            let [gathered, tiled] = [Algorithm::Gather, algorithm].map(|algorithm| {
                let (plan, mut output) =
                    (spmm.clone().algorithm(algorithm).plan::<f16>(device), stream.zeros(90 * 16).unwrap());
                plan.unwrap().run_scaled(&stream, &values, &dense, &mut output, [alpha, 0.0]).unwrap();
                Vec::from_iter(stream.download(&output).unwrap().into_iter().map(|it| (!it.is_nan()).then_some(it)))
            });
            assert!(gathered == tiled && gathered.iter().flatten().count() > 90 * 14);
            assert_eq!(gathered.contains(&None), alpha != 0.0);
        }
    }
}

fn a_dense_gemm_matches_the_reference(device: &Device) {
    fn run<T: Element>(device: &Device, turn: usize, random: &mut Rng) {
        // The last has rows of more entries than a block takes at once. Each has an empty row.
        let shape = [[70, 45], [1, 9], [130, 64], [5, 1100]][turn % 4];
        let mut positions = Positions::of(shape, |row, column| row != 3 && (column == 0 || random.f64() < 0.6));
        if turn % 5 == 4 {
            positions.entries.sort_by_key(|&[row, column]| [column, row]);
        }
        let (side, depth) = (turn / 2 % 2, [40, 1, 13, 8, 72][turn % 5]);
        let setup =
            if turn < 6 { Setup::plain(&positions, 1, depth) } else { Setup::random(&positions, 1, depth, random) };
        let setup = if turn % 4 == 1 { setup } else { Setup { beta: 0.0, ..setup } };
        let sddmm = setup.describe(&positions.upload(device)).workspace_limit(1 << 24);
        let spmm = if side == 0 { sddmm.gradient_of_a() } else { sddmm.gradient_of_b() };
        let plan = spmm.algorithm(Algorithm::ImplicitGemm).plan::<T>(device).unwrap();
        assert!(check_plan(&plan, &positions, setup, side, random).starts_with("spmm_densify"));
    }

    for seed in seeds(device, 24) {
        let (turn, mut random) = (seed as usize, Rng::with_seed(seed));
        [run::<bf16>, run::<f16>, run::<f32>][turn % 3](
            &device.clone().with_max_tier(TIERS[turn / 8 % 3]),
            turn,
            &mut random,
        );
    }
}

fn a_dense_gemm_takes_blocks_and_accumulates_by_tiles(device: &Device) {
    let (stream, mut random) = (device.stream().unwrap(), Rng::with_seed(0));
    let pattern = Pattern::blocks(&stream, [64, 128], [32, 32], &[0, 3, 5], &[0, 1, 2, 1, 3]).unwrap();
    let mut integers = |len| stream.upload(&Vec::from_iter((0..len).map(|_| f16::from(random.i8(-2..=2))))).unwrap();
    let (values, dense) = (integers(pattern.len()), integers(128 * 512));
    let narrow = device.clone().with_max_multiprocessors(NonZeroU32::MIN);
    let ranking = Spmm::new(&pattern, 512).rank(DType::F16, DType::F16, &narrow).unwrap();
    let [gathered, multiplied] = [Algorithm::Gather, Algorithm::ImplicitGemm].map(|algorithm| {
        let candidate = ranking.candidates().iter().find(|it| it.algorithm() == algorithm).unwrap();
        let (plan, mut output) = (candidate.plan().unwrap().typed::<f16>().unwrap(), stream.zeros(64 * 512).unwrap());
        assert_eq!(plan.to_string().contains("spmm_tiles"), algorithm == Algorithm::ImplicitGemm, "{plan}");
        [0.0, 1.0].map(|beta| {
            plan.run_scaled(&stream, &values, &dense, &mut output, [1.0, beta]).unwrap();
            stream.download(&output).unwrap()
        })
    });
    assert!(gathered == multiplied && gathered[0] != gathered[1]);
}

fn pruned_weights_get_a_dense_gemm(device: &Device) {
    let mut random = Rng::with_seed(0);
    let sorted = Positions::of([512; 2], |_, _| random.f64() < 0.2);
    let mut repeated = sorted.clone();
    repeated.entries.insert(7, repeated.entries[7]);
    let graph = Positions::of([1000; 2], |_, _| random.f64() < 0.005).upload(device);
    let (weights, new) = (sorted.upload(device), |pattern: &Pattern| Spmm::new(pattern, 8192));
    for spmm in [new(&weights), new(&weights).transposed()] {
        assert_eq!(spmm.plan::<bf16>(device).unwrap().algorithm(), Algorithm::ImplicitGemm);
    }
    let plan = |precision| new(&weights).precision(precision).algorithm(Algorithm::ImplicitGemm).plan::<f32>(device);
    assert!(plan(Precision::Full).unwrap().to_string().contains("tf32x3"));
    assert!(!plan(Precision::Strict).unwrap().to_string().contains("tf32"));

    for (spmm, reason) in [
        (new(&repeated.upload(device)), "the entries are repeated"),
        (new(&graph), "too sparse"),
        (new(&weights).batches(2), "only one batch"),
        (new(&weights).workspace_limit(1000), "needs 524288 bytes of workspace"),
    ] {
        let refusal = message(spmm.algorithm(Algorithm::ImplicitGemm).plan::<bf16>(device));
        assert!(refusal.contains(reason), "{refusal}");
    }
}

fn masks_get_tiles_and_graphs_do_not(device: &Device) {
    let mut random = Rng::with_seed(0);
    let window = Pattern::mask(device, [1024; 2], Mask::new().window(128, 128)).unwrap();
    let graph = Positions::of([1000; 2], |_, _| random.f64() < 0.01).upload(device);
    let new = |pattern: &Pattern| Spmm::new(pattern, 64).batches(16);
    let chosen = |spmm: Spmm| spmm.plan::<bf16>(device).as_ref().map(SpmmPlan::algorithm).unwrap();
    let spmms = [new(&window), new(&window).transposed(), new(&window).workspace_limit(0), new(&graph)];
    assert_eq!(spmms.map(chosen), [Algorithm::Tiles, Algorithm::Tiles, Algorithm::Tiles, Algorithm::Gather]);

    let turing = &device.clone().with_max_tier(Tier::Sm75);
    for (spmm, [dtype, values], device, reason) in [
        (new(&graph), [DType::F16; 2], device, "too scattered"),
        (new(&window), [DType::F32; 2], device, "one 16-bit type"),
        (new(&window), [DType::F16, DType::F32], device, "one 16-bit type"),
        (Spmm::new(&window, 12), [DType::F16; 2], device, "no multiple of 8"),
        (new(&window), [DType::F16; 2], turing, "limited to sm_75"),
    ] {
        let refusal = message(spmm.algorithm(Algorithm::Tiles).plan_untyped(dtype, values, device));
        assert!(refusal.contains(reason), "{refusal}");
    }
}
