//! Corners of SDDMM's contract, and inputs of the kinds that have broken other libraries.

use fastrand::Rng;
use warpweft::{Algorithm, DType, Device, Element, Sddmm, SddmmEpilogue, SddmmOperands, Storage, bf16, f16};

use super::case::{Case, Positions, Setup};
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;
use crate::{TIERS, message, narrowed};

on_both_back_ends!(
    depth_zero_still_scales_the_old_values,
    no_entries_need_no_launch,
    a_diagonal_past_the_grids_limits_runs,
    memory_follows_the_entries_and_not_the_shape,
    a_nan_outside_the_pattern_does_not_leak,
    a_million_terms_meet_the_tolerance,
    column_major_operands_are_repacked_only_within_the_limit,
    a_dense_pattern_is_tiled_and_a_scattered_one_gathered,
    bad_input_is_explained,
);

fn diagonal(side: usize) -> Positions {
    Positions { shape: [side, side], entries: (0..side).map(|i| [i, i]).collect() }
}

fn plain<T: Element>(device: &Device, positions: &Positions, depth: usize) -> Case<T> {
    Case::random(device, positions, Setup::plain(positions, 1, depth), &mut Rng::with_seed(1))
}

fn depth_zero_still_scales_the_old_values(device: &Device) {
    let stream = device.stream().unwrap();
    let plan = Sddmm::new(&diagonal(5).upload(device), 0).plan::<f32>(device).unwrap();
    let (nothing, mut values) = (stream.zeros(0).unwrap(), stream.upload(&[1.0; 5]).unwrap());
    plan.run_fused(&stream, &nothing, &nothing, &mut values, SddmmEpilogue::new().alpha(0.6).accumulate(0.2)).unwrap();
    assert_eq!(stream.download(&values).unwrap(), [0.2; 5]);
}

fn no_entries_need_no_launch(device: &Device) {
    for shape in [[0, 0], [4, 0], [4, 9]] {
        let case = plain::<f16>(device, &Positions { shape, entries: Vec::new() }, 8);
        assert_eq!(case.check_best(device), []);
        assert!(case.sddmm.plan::<f16>(device).unwrap().to_string().starts_with("no launch"));
        let (stream, gradient) = (device.stream().unwrap(), case.sddmm.gradient_of_a().plan::<f32>(device).unwrap());
        let [values, dense, mut output] =
            [0, 8 * shape[1], 8 * shape[0]].map(|len| stream.upload(&vec![1.0; len]).unwrap());
        gradient.run(&stream, &values, &dense, &mut output).unwrap();
        assert_eq!(stream.download(&output).unwrap(), vec![0.0; 8 * shape[0]]);
    }
}

fn a_diagonal_past_the_grids_limits_runs(device: &Device) {
    plain::<f32>(device, &diagonal(1 << 16), 4).check_best(device);
}

fn memory_follows_the_entries_and_not_the_shape(device: &Device) {
    let mut positions = Positions { shape: [1000, 1000], entries: (0..777).map(|i| [i, i + 11]).collect() };
    plain::<f32>(device, &positions, 1).check_best(device);
    positions.shape = [1 << 28; 2];
    for candidate in Sddmm::new(&positions.upload(device), 8).rank(DType::F16, DType::F16, device).unwrap().candidates()
    {
        assert!(candidate.plan().unwrap().table_bytes() < 200 * 777, "{candidate}");
    }
}

fn a_nan_outside_the_pattern_does_not_leak(device: &Device) {
    let positions = Positions::of([70, 70], |row, column| row != 5 && column != 66);
    let (setup, mut random) = (Setup::plain(&positions, 1, 8), Rng::with_seed(1));
    let mut operands = [setup.a, setup.b].map(|operand| operand.values::<f32>(Fill::Noise, &mut random));
    (operands[0][5 * 8], operands[1][66 * 8 + 7]) = (f32::NAN, f32::INFINITY);
    let case = Case::<f32>::new(&positions.upload(device), &positions, setup, operands, &mut random);
    for candidate in case.ranking(device).candidates() {
        assert!(case.check(candidate).iter().all(|value| value.is_finite()), "{candidate}");
    }
}

/// Terms of one sign are the worst case, as their sum dwarfs each of them.
fn a_million_terms_meet_the_tolerance(device: &Device) {
    fn run<T: Element>(device: &Device, depth: usize) {
        let (positions, mut random) = (Positions::of([4, 4], |_, _| true), Rng::with_seed(1));
        let operands = [(); 2].map(|()| (0..4 * depth).map(|_| T::from_f64(random.f64())).collect::<Vec<_>>());
        let exact: f64 = operands[0][..depth].iter().zip(&operands[1]).map(|(a, b)| a.to_f64() * b.to_f64()).sum();
        let case = Case::<T, f32>::new(
            &positions.upload(device),
            &positions,
            Setup::plain(&positions, 1, depth),
            operands,
            &mut random,
        );
        // Whole tiles of a million terms take the emulator too long.
        for candidate in case.ranking(device).candidates() {
            if device.ordinal().is_some() || candidate.algorithm() == Algorithm::Gather {
                let error = (case.check(candidate)[0] / exact - 1.0).abs();
                assert!(error < warpweft::reference::norm_tolerance(T::DTYPE), "{candidate} is off by {error:e}");
            }
        }
    }

    run::<f32>(device, 1 << 20);
    run::<f16>(device, 1 << 20);
}

fn column_major_operands_are_repacked_only_within_the_limit(device: &Device) {
    fn run<T: Element>(device: &Device) {
        let positions = Positions::of([70, 130], |row, column| (row + column) % 3 == 0);
        let mut setup = Setup::plain(&positions, 2, 67);
        (setup.a.strides, setup.b.strides) = ([70 * 67, 1, 70], [140 * 67, 1, 140]);
        let mut case = Case::<T>::random(device, &positions, setup, &mut Rng::with_seed(1));
        case.sddmm = case.sddmm.a(Storage::column_major()).b(Storage::column_major().leading_dimension(140));
        let ranking = case.ranking(&narrowed(device, 1));
        assert!(ranking.best().unwrap().to_string().ends_with("A repacked, B repacked"));
        case.check(ranking.best().unwrap());
        case.sddmm = case.sddmm.workspace_limit(0);
        let ranking = case.ranking(&narrowed(device, 1));
        assert_eq!(ranking.best().unwrap().workspace_bytes(), 0);
        case.check(ranking.best().unwrap());
    }

    [run::<bf16>, run::<f32>, run::<f64>].into_iter().for_each(|run| run(device));
}

fn a_dense_pattern_is_tiled_and_a_scattered_one_gathered(device: &Device) {
    let band = Positions::of([512, 512], |row, column| row.abs_diff(column) < 128).upload(device);
    let scattered =
        Positions { shape: [9000; 2], entries: (0..9000).map(|i| [i, i * 1009 % 9000]).collect() }.upload(device);
    for tier in TIERS {
        let device = narrowed(device, 4).with_max_tier(tier);
        let best = |sddmm: Sddmm| sddmm.plan::<f32>(&device).map(|plan| plan.algorithm());
        assert_eq!(best(Sddmm::new(&band, 128)), Ok(Algorithm::Tiles));
        assert_eq!(best(Sddmm::new(&scattered, 128)), Ok(Algorithm::Gather));
        assert!(message(best(Sddmm::new(&scattered, 128).algorithm(Algorithm::Tiles))).contains("too scattered"));
    }
}

fn bad_input_is_explained(device: &Device) {
    let (stream, pattern) = (device.stream().unwrap(), diagonal(3).upload(device));
    let sddmm = || Sddmm::new(&pattern, 4).batches(2);
    for (sddmm, expected) in [
        (sddmm().value_strides([1, 1]), "the array of values of [2, 3] with strides [1, 1] may overlap itself"),
        (sddmm().a(Storage::row_major().alignment(3)), "the alignment of the matrix A is 3"),
        (sddmm().b(Storage::row_major().leading_dimension(usize::MAX)), "the matrix B of [2, 3, 4]"),
        (sddmm().batches(usize::MAX), "overflow 63 bits"),
        (Sddmm::new(&pattern, 1 << 31), "the depth is 2147483648"),
        (sddmm().algorithm(Algorithm::Direct), "it is for another operation"),
    ] {
        let message = message(sddmm.plan::<f32>(device));
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(
        message(sddmm().plan_mixed::<f32, f16>(device)),
        "the values are f16, but with f32 operands they must be f32"
    );
    let shared = sddmm().b(Storage::row_major().batch_stride(0));
    assert!(message(shared.gradient_of_b().plan::<f32>(device)).contains("may overlap itself"));

    let plan = sddmm().plan::<f32>(device).unwrap();
    let (ones, mut values) = (stream.upload(&[1.0; 24]).unwrap(), stream.upload(&[7.0; 6]).unwrap());
    let short = message(plan.run(&stream, &ones, ones.view(..23).unwrap(), &mut values));
    assert_eq!(short, "the matrix B has 23 elements, but the plan needs 24");
    // SAFETY: it is refused before anything is launched.
    let overlapping = unsafe { plan.run_raw(stream.as_raw(), &SddmmOperands::new(256, 512, 256)) };
    assert_eq!(message(overlapping), "the array of values overlaps the matrix A, and only the factors may");
    assert_eq!(stream.download(&values).unwrap(), [7.0; 6]);
}
