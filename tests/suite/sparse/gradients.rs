//! The gradients of SDDMM, which are sparse-times-dense products.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use fastrand::Rng;
use warpweft::reference::{Expected, TF32_NORM_TOLERANCE, norm_tolerance};
use warpweft::{Algorithm, DType, Device, Element, Indices, Pattern, Precision, Sddmm, Spmm, SpmmPlan, bf16, f16};

use super::case::{Placement, Positions, Setup};
use crate::tensor::{Fill, Placed};
use crate::testing::on_both_back_ends;
use crate::{TIERS, judge, kernel_names, seeds};

on_both_back_ends!(
    both_gradients_match_the_reference,
    each_row_of_the_product_and_of_the_copy_runs,
    a_thread_takes_several_segments,
    the_gradients_are_the_products_adjoints,
    a_row_of_a_million_entries_is_summed_in_segments,
    only_a_row_that_is_known_to_be_long_lengthens_the_segments,
    long_rows_are_summed_within_any_limit
);

/// Checks the default plan of one gradient. `side` is 0 for A's and 1 for B's. Returns the plan's description.
fn check<T: Element, V: Element>(
    device: &Device,
    positions: &Positions,
    setup: Setup,
    side: usize,
    random: &mut Rng,
) -> String {
    let sddmm = setup.describe(&positions.upload(device));
    let plan = [Sddmm::gradient_of_a, Sddmm::gradient_of_b][side](&sddmm).plan_mixed::<T, V>(device).unwrap();
    check_plan(&plan, positions, setup, side, random)
}

/// The same for any `plan`, which runs twice for the same bits.
pub(super) fn check_plan<T: Element, V: Element>(
    plan: &SpmmPlan<T, V>,
    positions: &Positions,
    setup: Setup,
    side: usize,
    random: &mut Rng,
) -> String {
    let (output, dense): (Placement, Placement) = if side == 0 { (setup.a, setup.b) } else { (setup.b, setup.a) };
    let ([batches, rows, depth], entries) = (output.shape, positions.entries.len());
    let values = setup.fill.values::<V>(batches * entries, random);
    let (sources, old) = (dense.values::<T>(setup.fill, random), output.values::<T>(setup.fill, random));

    let mut by_row = vec![Vec::new(); rows];
    positions
        .entries
        .iter()
        .enumerate()
        .for_each(|(position, entry)| by_row[entry[side]].push((position, entry[1 - side])));
    let precision = if plan.algorithm() == Algorithm::ImplicitGemm { setup.precision } else { Precision::Strict };
    let expected = (0..batches * rows * depth).map(|i| {
        let (batch, row) = (i / depth / rows, i / depth % rows);
        let pair = |&(position, source): &(usize, usize)| {
            (values[batch * entries + position].to_f64(), dense.row(&sources, batch, source)[i % depth].to_f64())
        };
        let sum = Expected::dot(T::DTYPE, precision, by_row[row].iter().map(pair));
        sum.scaled(setup.alpha).plus(setup.beta * old[i].to_f64())
    });

    let stream = plan.device().stream().unwrap();
    let (values, sources) =
        (Placed::new(&stream, &values, &[batches, entries], &setup.value_strides, 2), dense.place(&stream, &sources));
    let run = || {
        let unwritten = vec![T::from_f64(f64::NAN); old.len()];
        let mut placed = output.place(&stream, if setup.beta == 0.0 { &unwritten } else { &old });
        plan.run_scaled(&stream, values.view(), sources.view(), placed.view_mut(), [setup.alpha, setup.beta]).unwrap();
        placed.values(&stream)
    };
    let (results, context) = (run(), format!("gradient {side} of {setup:?}"));
    let rounds = (T::DTYPE, precision) == (DType::F32, Precision::Tf32);
    let tolerance = if rounds { TF32_NORM_TOLERANCE } else { norm_tolerance(T::DTYPE) };
    judge::<T>(&results, &expected.collect::<Vec<_>>(), setup.fill == Fill::Integers, tolerance, &context);
    assert_eq!(run(), results, "{context}");
    plan.to_string()
}

fn both_gradients_match_the_reference(device: &Device) {
    let checks = [check::<bf16, bf16>, check::<f16, f16>, check::<f32, f32>, check::<f64, f64>, check::<f16, f32>];
    for seed in seeds(device, 90) {
        let mut random = Rng::with_seed(seed);
        // The hub's row is long enough to be cut, so each type and tier meets both launches, in runs and not.
        let positions = Positions::mixed([random.usize(1..90), random.usize(40..90)], &mut random);
        let positions = if random.bool() { positions.scrambled(&mut random) } else { positions };
        let (batches, depth) = (random.usize(1..=3), [8, 5, 40, 0, 16, 24][seed as usize / 15 % 6]);
        let mut setup = if seed < 30 {
            Setup::plain(&positions, batches, depth)
        } else {
            Setup::random(&positions, batches, depth, &mut random)
        };
        let device = device.clone().with_max_tier(TIERS[seed as usize % 3]);
        checks[seed as usize % 5](&device, &positions, setup, 0, &mut random);
        if setup.b.strides[0] == 0 {
            setup.b = Placement::packed(setup.b.shape);
        }
        checks[seed as usize % 5](&device, &positions, setup, 1, &mut random);
    }
}

fn each_row_of_the_product_and_of_the_copy_runs(device: &Device) {
    fn gather<T: Element>(device: &Device, positions: &Positions, setup: Setup, random: &mut Rng) -> String {
        let spmm = setup.describe(&positions.upload(device)).gradient_of_a().algorithm(Algorithm::Gather);
        check_plan(&spmm.plan::<T>(device).unwrap(), positions, setup, 0, random)
    }
    // The first row is cut, and B's rows are read often enough to be worth copying.
    let positions = Positions::of([5, 600], |row, column| row == 0 || column % 97 < row);
    let [ragged, mut column_major] = [5, 8].map(|depth| Setup::plain(&positions, 1, depth));
    column_major.b.strides = [8 * 600, 1, 600];
    let (mut used, mut random) = (BTreeSet::new(), Rng::with_seed(1));
    for check in [gather::<bf16>, gather::<f16>, gather::<f32>, gather::<f64>] {
        for (tier, setup) in TIERS.into_iter().zip([ragged, column_major, column_major]) {
            let kernels = check(&device.clone().with_max_tier(tier), &positions, setup, &mut random);
            used.extend(kernels.split(", ").map(str::to_owned));
        }
    }
    // Only a convolution's copy pads, only attention has two outputs, and the tensor cores' recipes have tests of their own.
    let is_other = |name: &String| ["two", "tiles", "densify", "repair"].iter().any(|word| name.contains(word));
    assert_eq!(
        used,
        kernel_names(&["spmm"]).into_iter().filter(|name| !is_other(name)).chain(["repack".into()]).collect()
    );
}

/// Rows are empty, short and cut. Trusted indices also leave padding among the segments.
fn a_thread_takes_several_segments(device: &Device) {
    let (device, mut random) = (&device.clone().with_max_multiprocessors(NonZeroU32::MIN), Rng::with_seed(1));
    let positions = Positions::of([150, 200], |row, column| column < if row % 3 == 0 { 50 + row } else { row % 7 });
    let [rows, columns] = [0, 1].map(|i| positions.entries.iter().map(|entry| entry[i]).collect::<Vec<_>>());
    let [rows, columns] = [&rows, &columns].map(|indices| Indices::from(indices).trusted());
    let trusted = Pattern::coo(&device.stream().unwrap(), positions.shape, rows, columns).unwrap();
    let setup = Setup::plain(&positions, 3, 80);
    for pattern in [positions.upload(device), trusted] {
        let sddmm = setup.describe(&pattern);
        for (side, spmm) in [sddmm.gradient_of_a(), sddmm.gradient_of_b()].into_iter().enumerate() {
            let ranking = spmm.algorithm(Algorithm::Gather).rank(DType::F32, DType::F32, device).unwrap();
            let most_cut = ranking.candidates().iter().max_by_key(|it| it.workspace_bytes()).unwrap();
            let plan = most_cut.plan().unwrap().typed::<f32>().unwrap();
            assert!(check_plan(&plan, &positions, setup, side, &mut random).contains("spmm_add"), "{most_cut}");
        }
    }
}

/// ⟨SDDMM(A, B), G⟩ = ⟨A, dA⟩ = ⟨B, dB⟩ would catch a mistake that the kernels and the reference share.
fn the_gradients_are_the_products_adjoints(device: &Device) {
    let (stream, mut random) = (device.stream().unwrap(), Rng::with_seed(1));
    let positions = Positions::mixed([70, 50], &mut random).scrambled(&mut random);
    let sddmm = Sddmm::new(&positions.upload(device), 12).batches(2);
    let [a, b, g] =
        [70 * 12, 50 * 12, positions.entries.len()].map(|len| Fill::Integers.values::<f32>(2 * len, &mut random));
    let [on_a, on_b, on_g] = [&a, &b, &g].map(|values| stream.upload(values).unwrap());
    let [mut da, mut db, mut products] = [&a, &b, &g].map(|values| stream.zeros(values.len()).unwrap());
    sddmm.plan::<f32>(device).unwrap().run(&stream, &on_a, &on_b, &mut products).unwrap();
    sddmm.gradient_of_a().plan::<f32>(device).unwrap().run(&stream, &on_g, &on_b, &mut da).unwrap();
    sddmm.gradient_of_b().plan::<f32>(device).unwrap().run(&stream, &on_g, &on_a, &mut db).unwrap();

    let inner = |x: &[f32], y| x.iter().zip(stream.download(y).unwrap()).map(|(x, y)| x * y).sum::<f32>();
    assert_ne!(inner(&g, &products), 0.0);
    assert_eq!([inner(&a, &da), inner(&b, &db)], [inner(&g, &products); 2]);
}

fn a_row_of_a_million_entries_is_summed_in_segments(device: &Device) {
    let positions = Positions { shape: [1, 3], entries: (0..1 << 20).map(|i| [0, i % 3]).collect() };
    let (stream, plan) =
        (device.stream().unwrap(), Spmm::new(&positions.upload(device), 1).plan::<f32>(device).unwrap());
    let (values, dense) = (stream.upload(&vec![0.1; 1 << 20]).unwrap(), stream.upload(&[1.0; 3]).unwrap());
    let mut sum = stream.zeros(1).unwrap();
    plan.run(&stream, &values, &dense, &mut sum).unwrap();
    let error = f64::from(stream.download(&sum).unwrap()[0]) / (f64::from(0.1f32) * f64::from(1 << 20)) - 1.0;
    assert!(error.abs() < 1e-5, "{error:e}");
}

fn only_a_row_that_is_known_to_be_long_lengthens_the_segments(device: &Device) {
    let (stream, indices) = (device.stream().unwrap(), vec![0; 40_000]);
    // In segments of 100, and of the 64 that trusted indices have at least.
    for (indices, partials) in [(Indices::from(&indices), 400), (Indices::from(&indices).trusted(), 625)] {
        let spmm = Spmm::new(&Pattern::coo(&stream, [1, 1], indices, indices).unwrap(), 1);
        let plan = spmm.algorithm(Algorithm::Gather).plan::<f32>(device).unwrap();
        assert_eq!(plan.workspace_bytes(), partials * size_of::<f32>());
    }
}

fn long_rows_are_summed_within_any_limit(device: &Device) {
    fn run<T: Element>(device: &Device, limit: usize) {
        let (stream, mut random) = (device.stream().unwrap(), Rng::with_seed(1));
        let positions = Positions::of([3, 20_000], |row, column| column < [20_000, 0, 5000][row]);
        let spmm = Spmm::new(&positions.upload(device), 8).dense(warpweft::Storage::column_major());
        let plan = spmm.workspace_limit(limit).plan::<T>(device).unwrap();
        assert!(plan.workspace_bytes() <= limit, "{plan}");
        let [values, dense, old] = [25_000, 160_000, 24].map(|len| Fill::Noise.values::<T>(len, &mut random));
        let [on_values, on_dense, mut output] = [&values, &dense, &old].map(|values| stream.upload(values).unwrap());
        plan.run_scaled(&stream, &on_values, &on_dense, &mut output, [0.5, -2.0]).unwrap();
        for (i, result) in stream.download(&output).unwrap().into_iter().enumerate() {
            let row = positions.entries.iter().zip(&values).filter(|(entry, _)| entry[0] == i / 8);
            let terms = row.map(|(entry, value)| (value.to_f64(), dense[i % 8 * 20_000 + entry[1]].to_f64()));
            let expected =
                Expected::dot(T::DTYPE, warpweft::Precision::Full, terms).scaled(0.5).plus(-2.0 * old[i].to_f64());
            assert!(expected.admits(result.to_f64()), "output {i} of {plan}, within {limit} bytes");
        }
    }

    for limit in [0, 100, 1000] {
        [run::<f16>, run::<f32>, run::<f64>].into_iter().for_each(|run| run(device, limit));
    }
}
