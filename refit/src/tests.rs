use std::time::Duration;

use warpweft::calibration::Calibration;
use warpweft::{Arch, Conv, DType, Device, Layout, Precision};
use warpweft_fit::cases::{Case, passes};
use warpweft_fit::score::Score;
use warpweft_fit::timings::{Timed, Timings, shortlist};
use warpweft_fit::{fit, table};

use crate::{cases, rows, timings};

fn all_cases() -> impl Iterator<Item = Case> {
    cases::to_time(&Device::emulated(Arch::Sm90)).unwrap().into_iter()
}

/// Timings of a GPU whose true constants are `truth`, with 1% of noise. One in fifty doubles, unless it is
/// held out.
fn synthetic(cases: impl Iterator<Item = Case>, arch: Arch, truth: &Calibration) -> Timings {
    let (device, mut random) = (Device::emulated(arch), fastrand::Rng::with_seed(1));
    let mut timings = Timings { model: device.clone(), cases: Vec::new() };
    let gpu = timings.device(truth);
    for case in cases {
        let times = case.problem.rank(&device).filter(shortlist()).map(|it| (it.id, 0.0)).collect();
        let untimed = Timed { case, times };
        let times = untimed.estimates(&gpu).into_iter().zip(untimed.times).filter_map(|(estimate, (id, _))| {
            let disturbance = if !untimed.case.is_held_out && random.u8(..50) == 0 { 2.0 } else { 1.0 };
            Some((id, estimate?.us * (0.99 + 0.02 * random.f64()) * disturbance))
        });
        timings.cases.push(Timed { times: times.collect(), case: untimed.case });
    }
    timings
}

#[test]
fn the_fit_recovers_a_perturbed_table() {
    let (arch, mut random) = (Arch::Sm80, fastrand::Rng::with_seed(2));
    let present = Calibration::of(arch);
    let truth = table::map(present, |_, value| value * (0.6 * random.f64() - 0.3).exp());
    let timings = synthetic(all_cases().take(1200), arch, &truth);
    let fitted = fit::fit(&timings, present, &[], 2, &|_| ());

    let [before, after] = [present, &fitted].map(|table| Score::new(&timings, table, true).unwrap());
    println!("{before:?}\n{after:?}");
    assert!(before.errors[0] > 0.05 && after.errors[0] < 0.015, "{before:?} became {after:?}");
    assert!(after.regrets[0] < before.regrets[0], "{before:?} became {after:?}");
    // Most constants trade off against others. These have an effect of their own on many cases.
    let telling = |table: &Calibration| [table.ampere.read_share, table.ampere.tf32x3_factor, table.ampere.sharpness];
    for (fitted, truth) in telling(&fitted).into_iter().zip(telling(&truth)) {
        assert!((fitted / truth - 1.0).abs() < 0.05, "{fitted} should be {truth}");
    }
    // This architecture cannot run Hopper's kernels, so its timings say nothing of them.
    assert_eq!(fitted.hopper, present.hopper);
}

#[test]
fn kept_constants_stay() {
    let present = Calibration::of(Arch::Sm80);
    let timings = synthetic(all_cases().take(40), Arch::Sm80, &table::map(present, |_, value| 1.3 * value));
    let [before, after] = [*present, fit::fit(&timings, present, &["_share".into()], 1, &|_| ())].map(|it| it.ampere);
    assert!(after != before && after.read_share == before.read_share, "{after:?}");
}

#[test]
fn held_out_cases_move_no_constant() {
    let present = Calibration::of(Arch::Sm80);
    let held_out = all_cases().filter(|case| case.is_held_out).take(20);
    let timings = synthetic(held_out, Arch::Sm80, &table::map(present, |_, value| 1.3 * value));
    assert_eq!(fit::fit(&timings, present, &[], 1, &|_| ()), *present);
}

#[test]
fn recorded_timings_are_read_back_and_find_their_candidates() {
    let mode = ("f64", DType::F64, Precision::Full, Layout::ChannelsFirst);
    let cases = passes("tiny", &Conv::new([1, 2, 6], [2, 2, 3]), mode).to_vec();
    let record = |budget| {
        let mut file = Vec::new();
        timings::record(&cases, &Device::emulated(Arch::Sm80), budget, &mut file).unwrap();
        String::from_utf8(file).unwrap()
    };
    let text = record(Duration::MAX);
    let (_, timings) = timings::parse(&text, cases.clone()).unwrap();
    assert_eq!((timings.model.arch(), timings.cases.len()), (Arch::Sm80, cases.len()));
    for timed in &timings.cases {
        let estimates = timed.estimates(&timings.device(Calibration::of(Arch::Sm80)));
        assert!(!estimates.is_empty() && estimates.iter().all(Option::is_some), "{}", timed.case.name);
    }

    let check = |text: &str| {
        timings::require_current(&timings::parse(text, cases.clone()).unwrap().1, Calibration::of(Arch::Sm80))
    };
    assert!(check(&text).is_ok());
    let error = check(&text.replace("conv_", "renamed_")).unwrap_err().to_string();
    assert!(error.ends_with("fit with the commit that timed them"), "{error}");

    assert!(timings::parse(&record(Duration::ZERO), cases.clone()).unwrap().1.cases.is_empty());
    let error = timings::parse(&text[..text.len() - 5], cases).err().unwrap();
    assert_eq!(error.to_string(), "line 5 is damaged");
}

#[test]
fn each_case_has_a_name_of_its_own() {
    let mut names: Vec<_> = all_cases().map(|case| case.name).collect();
    names.sort_unstable();
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
}

#[test]
fn a_table_is_written_as_the_library_includes_it() {
    let tokens = |text: &str| text.split_once('\n').unwrap().1.replace([' ', '\n', ','], "");
    let written = crate::table::source(Calibration::of(Arch::Sm90), "");
    assert_eq!(tokens(&written), tokens(include_str!("../../host/calibration/sm_90.rs")));
}

#[test]
fn a_row_is_spare_unless_some_case_needs_it() {
    let mode = ("f64", DType::F64, Precision::Full, Layout::ChannelsFirst);
    let cases = passes("dense", &Conv::new([8, 256, 32, 32], [256, 256, 1, 1]), mode);
    let wins = rows::wins(&cases);
    let (row, best) = wins.iter().find(|(row, _)| row.starts_with("conv_fma")).unwrap();
    assert!(best.iter().all(|win| win.margin.is_finite()), "other kernels can stand in for {row}");

    // Any one tile size may go, but not all of a type's, and nothing here is in f32.
    let family = warpweft_kernels::table::conv_fma::ROWS;
    let spare = rows::spare(family.iter().map(|row| row.entry.name), &wins);
    let kept: Vec<_> = family.iter().filter(|row| !spare.contains(&row.entry.name)).map(|row| row.spec).collect();
    assert!(!kept.is_empty() && kept.iter().all(|spec| spec.dtype == DType::F64), "{kept:?}");
}
