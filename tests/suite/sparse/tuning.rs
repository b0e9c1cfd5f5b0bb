//! The sparse products in the shared planner: their rankings, tuning and cache.

use std::time::Duration;

use fastrand::Rng;
use warpweft::{Candidate, DType, Device, Ranking, Sddmm, Spmm, Storage, Tuned, TuningCache, f16};

use super::case::{Case, Positions, Setup};
use crate::tensor::Fill;
use crate::testing::on_both_back_ends;

on_both_back_ends!(
    an_sddmm_is_ranked_by_measured_time,
    every_candidate_of_an_spmm_is_right_and_the_first_is_the_default,
    a_result_is_recalled_only_for_its_own_pattern_and_product,
);

const AMPLE: Duration = Duration::from_secs(60);

fn an_sddmm_is_ranked_by_measured_time(device: &Device) {
    let (positions, random) = (Positions::of([40, 40], |row, column| row >= column), &mut Rng::with_seed(1));
    let case = Case::<f16, f32>::random(device, &positions, Setup::plain(&positions, 2, 9), random);
    let mut ranking = case.ranking(device);
    assert_eq!(case.sddmm.plan_mixed::<f16, f32>(device).unwrap().to_string(), ranking.best().unwrap().to_string());
    ranking.tune_with(None, AMPLE, |_, _| ()).unwrap();
    let times: Vec<_> = ranking.candidates().iter().map_while(Candidate::measured_time).collect();
    assert!(times.len() > 1 && times.is_sorted(), "{times:?}");
    case.check(ranking.best().unwrap());
}

fn every_candidate_of_an_spmm_is_right_and_the_first_is_the_default(device: &Device) {
    let (stream, random) = (device.stream().unwrap(), &mut Rng::with_seed(1));
    let positions = Positions::of([3, 300], |row, column| column < [300, 0, 70][row]).scrambled(random);
    let [values, dense] = [positions.entries.len(), 300 * 4].map(|len| Fill::Integers.values::<f32>(len, random));
    let expected = (0..3 * 4).map(|i| {
        let row = positions.entries.iter().zip(&values).filter(|(entry, _)| entry[0] == i / 4);
        row.map(|(entry, value)| value * dense[i % 4 * 300 + entry[1]]).sum::<f32>()
    });
    let [on_values, on_dense] = [&values, &dense].map(|values| stream.upload(values).unwrap());

    // Seven lengths of segments, in place and repacked. Given room, the default has a length between two of those.
    for (limit, candidates, refusals) in [(0, 1, 15), (1 << 20, 15, 2)] {
        let spmm = Spmm::new(&positions.upload(device), 4).dense(Storage::column_major()).workspace_limit(limit);
        let ranking = spmm.rank(DType::F32, DType::F32, device).unwrap();
        // The tile kernels and the dense GEMM decline too.
        assert_eq!((ranking.candidates().len(), ranking.refusals().len()), (candidates, refusals));
        assert_eq!(spmm.plan::<f32>(device).unwrap().workspace_bytes(), ranking.best().unwrap().workspace_bytes());
        for candidate in ranking.candidates() {
            let mut output = stream.upload(&[f32::NAN; 3 * 4]).unwrap();
            candidate.plan().unwrap().typed::<f32>().unwrap().run(&stream, &on_values, &on_dense, &mut output).unwrap();
            assert_eq!(stream.download(&output).unwrap(), expected.clone().collect::<Vec<_>>(), "{candidate}");
        }
    }
}

fn a_result_is_recalled_only_for_its_own_pattern_and_product(device: &Device) {
    fn tune(ranking: warpweft::Result<Ranking<impl Candidate>>, cache: &TuningCache) -> Tuned {
        let mut ranking = ranking.unwrap();
        let outcome = ranking.tune_with(Some(cache), AMPLE, |_, _| ()).unwrap();
        assert!(ranking.best().unwrap().measured_time().is_some());
        outcome
    }

    let folder = tempfile::tempdir().unwrap();
    let cache = &TuningCache::new(&folder);
    // The patterns are made anew each time, and differ only in their entries' columns.
    for (shift, outcome) in [(0, Tuned::Stored), (1, Tuned::Stored), (0, Tuned::Recalled)] {
        let pattern = Positions::of([4, 4], |row, column| column == (row + shift) % 4).upload(device);
        let page_aligned = Storage::row_major().alignment(2 << 20);
        let sddmm = Sddmm::new(&pattern, 2).a(page_aligned);
        assert_eq!(tune(sddmm.rank(DType::F64, DType::F64, device), cache), outcome);
        for spmm in [sddmm.gradient_of_a(), sddmm.gradient_of_a().transposed()] {
            assert_eq!(tune(spmm.rank(DType::F64, DType::F64, device), cache), outcome);
        }
    }
}
