//! The exported functions, called as C would call them.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each call passes live values of the sizes that it states")]

mod attention;
mod causal;
mod norm;
mod passes;
mod sparse;

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::{ptr, thread};

use warpweft::{Arch, Device};

use crate::{codes::*, conv::*, device::*, epilogue::*, plan::*, ranking::*, status::*};

const PLAIN: ww_epilogue = ww_epilogue {
    struct_size: size_of::<ww_epilogue>() as u32,
    activation: WW_ACTIVATION_IDENTITY,
    alpha: 1.0,
    beta: 0.0,
    residual: ptr::null(),
    bias: ptr::null(),
    scale: ptr::null(),
    pre_activation: ptr::null_mut(),
    slope: ptr::null(),
    bias_dtype: 0,
    scale_dtype: 0,
    is_bias_per_image: 0,
    is_residual_last: 0,
    output_scale: 1.0,
    amax: ptr::null_mut(),
    filter_zero_points: ptr::null(),
};

/// A struct as a later header might declare it.
#[repr(C)]
struct Longer<T>(T, u64);

fn last_error() -> String {
    unsafe { CStr::from_ptr(ww_last_error()) }.to_str().unwrap().into()
}

#[track_caller]
fn ok(status: ww_status) {
    assert_eq!(status, WW_OK, "{}", last_error());
}

#[track_caller]
fn fails(status: ww_status, expected: ww_status, cause: &str) {
    assert_eq!(status, expected, "{}", last_error());
    assert!(last_error().contains(cause), "{:?} does not say {cause:?}", last_error());
}

#[track_caller]
fn invalid(status: ww_status, cause: &str) {
    fails(status, WW_INVALID_ARGUMENT, cause);
}

/// The handle that a constructor writes.
#[track_caller]
fn made<T>(constructor: impl FnOnce(Option<&mut MaybeUninit<*mut T>>) -> ww_status) -> Box<T> {
    let mut handle = MaybeUninit::uninit();
    ok(constructor(Some(&mut handle)));
    unsafe { Box::from_raw(handle.assume_init()) }
}

/// The status of a constructor that fails, and so must write null.
#[track_caller]
fn refused<T>(constructor: impl FnOnce(Option<&mut MaybeUninit<*mut T>>) -> ww_status) -> ww_status {
    let mut handle = MaybeUninit::new(ptr::dangling_mut());
    let status = constructor(Some(&mut handle));
    assert!(unsafe { handle.assume_init() }.is_null());
    status
}

fn emulated() -> Box<ww_device> {
    made(|out| ww_device_create_emulated(9, 0, out))
}

fn conv<const N: usize>(input: [usize; N], filter: [usize; N]) -> Box<ww_conv> {
    made(|out| unsafe { ww_conv_create(input.as_ptr(), filter.as_ptr(), N, out) })
}

fn rank(conv: &ww_conv, dtype: ww_dtype, device: &ww_device) -> Box<ww_ranking> {
    made(|out| ww_conv_rank(Some(conv), WW_PASS_FORWARD, dtype, dtype, Some(device), out))
}

fn plan(conv: &ww_conv, device: &ww_device) -> Box<ww_plan> {
    made(|out| ww_ranking_plan(Some(&rank(conv, WW_DTYPE_F32, device)), 0, out))
}

fn blank_candidate(struct_size: usize) -> ww_candidate {
    ww_candidate { struct_size: struct_size as u32, ..unsafe { std::mem::zeroed() } }
}

fn candidates(ranking: &ww_ranking) -> Vec<ww_candidate> {
    let mut count = MaybeUninit::uninit();
    ok(ww_ranking_get_count(Some(ranking), Some(&mut count)));
    let describe = |index| {
        let mut candidate = blank_candidate(size_of::<ww_candidate>());
        ok(unsafe { ww_ranking_get_candidate(Some(ranking), index, &raw mut candidate) });
        candidate
    };
    (0..unsafe { count.assume_init() }).map(describe).collect()
}

fn output_shape(conv: &ww_conv) -> [usize; 4] {
    let mut shape = [0; 4];
    ok(unsafe { ww_conv_get_shape(Some(conv), WW_OPERAND_OUTPUT, shape.as_mut_ptr(), shape.len()) });
    shape
}

/// Sums neighbours of [1, 2, 3, 4] on the emulator, into an output that held [10, 20, 30].
fn sum_neighbours(epilogue: *const ww_epilogue) -> (ww_status, [f32; 3]) {
    let mut conv = conv([1, 1, 4], [1, 1, 2]);
    for operand in [WW_OPERAND_INPUT, WW_OPERAND_FILTER, WW_OPERAND_OUTPUT] {
        ok(ww_conv_set_alignment(Some(&mut conv), operand, 4));
    }
    let plan = plan(&conv, &emulated());
    let (x, w, mut y) = ([1f32, 2.0, 3.0, 4.0], [1f32; 2], [10f32, 20.0, 30.0]);
    let (input, filter, output) = (x.as_ptr().cast(), w.as_ptr().cast(), y.as_mut_ptr().cast());
    (unsafe { ww_conv_run(Some(&plan), input, filter, output, epilogue, ptr::null_mut(), 0, ptr::null_mut()) }, y)
}

/// Runs each candidate for a tensor-core sized layer, on a stream and a workspace that the caller owns.
fn every_candidate_runs(device: &ww_device, memory: &Device) {
    use warpweft::bf16;
    const CHANNELS: usize = 64;
    let mut conv = conv([1, CHANNELS, 1, 4], [CHANNELS, CHANNELS, 1, 3]);
    ok(ww_conv_set_same_padding(Some(&mut conv)));
    ok(ww_conv_set_layout(Some(&mut conv), WW_LAYOUT_CHANNELS_LAST));
    let ranking = rank(&conv, WW_DTYPE_BF16, device);

    let stream = memory.stream().unwrap();
    let pixels = |values: [f32; 4]| values.map(|value| [bf16::from_f32(value); CHANNELS]).concat();
    let x = stream.upload(&pixels([1.0, 2.0, 3.0, 4.0])).unwrap();
    let w = stream.upload(&[bf16::ONE; CHANNELS * CHANNELS * 3]).unwrap();
    let candidates = candidates(&ranking);
    assert!(!candidates.is_empty());
    for (index, candidate) in candidates.iter().enumerate() {
        let plan = made(|out| ww_ranking_plan(Some(&ranking), index, out));
        let mut bytes = MaybeUninit::uninit();
        ok(ww_plan_get_workspace_bytes(Some(&plan), Some(&mut bytes)));
        let bytes = unsafe { bytes.assume_init() };
        assert_eq!(bytes, candidate.workspace_bytes);

        let (y, scratch) =
            (stream.upload(&pixels([f32::NAN; 4])).unwrap(), stream.upload(&vec![0xffu8; bytes]).unwrap());
        let [input, filter, output, workspace] = [x.address(), w.address(), y.address(), scratch.address()]
            .map(|address| ptr::with_exposed_provenance_mut(address as usize));
        let run = |bytes| unsafe {
            ww_conv_run(Some(&plan), input, filter, output, ptr::null(), workspace, bytes, stream.as_raw().as_ptr())
        };
        if bytes > 0 {
            invalid(run(bytes - 1), &format!("but the plan needs {bytes}"));
        }
        ok(run(bytes));
        let description = unsafe { CStr::from_ptr(candidate.description) };
        assert_eq!(stream.download(&y).unwrap(), pixels([192.0, 384.0, 576.0, 448.0]), "{description:?}");
    }
}

#[test]
fn every_candidate_runs_on_the_emulator() {
    every_candidate_runs(&emulated(), &Device::emulated(Arch::Sm90));
}

#[test]
#[ignore = "needs a GPU and the `cuda` feature"]
fn every_candidate_runs_on_the_gpu() {
    every_candidate_runs(&made(|out| ww_device_create_cuda(0, out)), &Device::cuda(0).unwrap());
}

#[test]
fn each_setter_reaches_the_description() {
    let mut conv = conv([2, 8, 20, 30], [6, 4, 3, 5]);
    ok(ww_conv_set_groups(Some(&mut conv), 2));
    assert_eq!(output_shape(&conv), [2, 6, 18, 26]);
    ok(unsafe { ww_conv_set_padding(Some(&mut conv), [1, 0].as_ptr(), [2, 4].as_ptr(), 2) });
    assert_eq!(output_shape(&conv), [2, 6, 21, 30]);
    ok(unsafe { ww_conv_set_dilation(Some(&mut conv), [2].as_ptr(), 1) });
    assert_eq!(output_shape(&conv), [2, 6, 19, 26]);
    ok(unsafe { ww_conv_set_stride(Some(&mut conv), [2, 3].as_ptr(), 2) });
    assert_eq!(output_shape(&conv), [2, 6, 10, 9]);
    ok(ww_conv_set_same_padding(Some(&mut conv)));
    assert_eq!(output_shape(&conv), [2, 6, 10, 10]);

    ok(unsafe { ww_conv_set_memory_strides(Some(&mut conv), WW_OPERAND_FILTER, [1, 2].as_ptr(), 2) });
    invalid(
        refused(|out| ww_conv_rank(Some(&conv), WW_PASS_FORWARD, WW_DTYPE_F32, WW_DTYPE_F32, Some(&emulated()), out)),
        "filter",
    );
}

#[test]
fn an_epilogue_is_applied() {
    assert_eq!(sum_neighbours(ptr::null()), (WW_OK, [3.0, 5.0, 7.0]));
    let (residual, bias) = ([1f32, 2.0, 3.0], [-12f32]);
    let epilogue = ww_epilogue {
        activation: WW_ACTIVATION_RELU,
        alpha: 2.0,
        beta: 3.0,
        residual: residual.as_ptr().cast(),
        bias: bias.as_ptr().cast(),
        ..PLAIN
    };
    assert_eq!(sum_neighbours(&raw const epilogue), (WW_OK, [0.0, 4.0, 11.0]));
}

#[test]
fn a_scaled_layer_with_its_residual_last_is_trained_through() {
    use crate::activation::*;
    let (scale, bias, residual, slope, mut saved) = ([2f32], [-10f32], [100f32; 3], 0.5, [f32::NAN; 3]);
    let epilogue = ww_epilogue {
        activation: WW_ACTIVATION_LEAKY_RELU,
        slope: &raw const slope,
        scale: scale.as_ptr().cast(),
        bias: bias.as_ptr().cast(),
        bias_dtype: WW_DTYPE_F32,
        beta: 1.0,
        residual: residual.as_ptr().cast(),
        is_residual_last: 1,
        pre_activation: saved.as_mut_ptr().cast(),
        ..PLAIN
    };
    assert_eq!(sum_neighbours(&raw const epilogue), (WW_OK, [98.0, 100.0, 104.0]));
    assert_eq!(saved, [-4.0, 0.0, 4.0]);
    // A program that was compiled before the struct grew has none of these.
    let first = ww_epilogue { struct_size: 40, activation: WW_ACTIVATION_RELU, ..epilogue };
    assert_eq!(sum_neighbours(&raw const first), (WW_OK, [93.0, 95.0, 97.0]));

    let conv = ww_conv(warpweft::Conv::new([1, 1, 4], [1, 1, 2]).alignment(warpweft::Operand::Output, 4));
    let plan = made(|out| ww_activation_gradient_plan(Some(&conv), WW_DTYPE_F32, WW_DTYPE_F32, Some(&emulated()), out));
    let (mut gradient, mut of_bias, null) = ([2f32, 20.0, 200.0], [f32::NAN], ptr::null_mut());
    let (in_place, sum, input) = (gradient.as_mut_ptr().cast(), of_bias.as_mut_ptr().cast(), saved.as_ptr().cast());
    let run = |output| {
        let ww_epilogue { activation, slope, .. } = epilogue;
        let derivative = ww_derivative { struct_size: 32, activation, slope, input, output };
        unsafe {
            ww_activation_gradient_run(Some(&plan), &raw const derivative, in_place, in_place, sum, null, 0, null)
        }
    };
    invalid(run(input), "must have only one");
    ok(run(ptr::null()));
    assert_eq!((gradient, of_bias), ([1.0, 10.0, 200.0], [211.0]));
}

#[test]
fn a_description_names_its_epilogue() {
    let plain = warpweft::Conv::new([1, 1, 4], [1, 1, 2]);
    let (mut conv, none) = (ww_conv(plain.clone()), warpweft::EpilogueKind::new());
    for (terms, kind) in
        [(WW_EPILOGUE_ALPHA | WW_EPILOGUE_BIAS, none.alpha().bias()), (WW_EPILOGUE_RESIDUAL, none.residual())]
    {
        ok(ww_conv_set_epilogue(Some(&mut conv), terms, WW_ACTIVATION_GELU));
        assert_eq!(conv.0, plain.clone().epilogue(kind.activation(warpweft::Activation::Gelu)));
    }
    invalid(ww_conv_set_epilogue(Some(&mut conv), 128, WW_ACTIVATION_RELU), "128 is not a ww_epilogue_terms");
    invalid(ww_conv_set_epilogue(Some(&mut conv), 0, 99), "99 is not a ww_activation");
}

#[test]
fn a_bad_epilogue_leaves_the_output_as_it_was() {
    for (epilogue, cause) in [
        (ww_epilogue { struct_size: 0, ..PLAIN }, "`epilogue->struct_size` is 0"),
        (ww_epilogue { struct_size: u32::MAX, ..PLAIN }, "`epilogue->struct_size` is 4294967295"),
        (ww_epilogue { activation: 99, ..PLAIN }, "99 is not a ww_activation"),
        (ww_epilogue { beta: 1.0, ..PLAIN }, "the residual is null"),
    ] {
        let (status, output) = sum_neighbours(&raw const epilogue);
        invalid(status, cause);
        assert_eq!(output, [10.0, 20.0, 30.0]);
    }
}

#[test]
fn structs_from_a_later_header_work_unless_they_ask_for_more() {
    let mut epilogue = Longer(ww_epilogue { struct_size: size_of::<Longer<ww_epilogue>>() as u32, ..PLAIN }, 0);
    assert_eq!(sum_neighbours((&raw const epilogue).cast()), (WW_OK, [3.0, 5.0, 7.0]));
    epilogue.1 = 1;
    fails(sum_neighbours((&raw const epilogue).cast()).0, WW_UNSUPPORTED, "newer than this library");

    let ranking = rank(&conv([1, 1, 4], [1, 1, 2]), WW_DTYPE_F64, &emulated());
    let size = size_of::<Longer<ww_candidate>>();
    let mut candidate = Longer(blank_candidate(size), u64::MAX);
    ok(unsafe { ww_ranking_get_candidate(Some(&ranking), 0, (&raw mut candidate).cast()) });
    let algorithm = candidates(&ranking)[0].algorithm;
    assert_eq!((candidate.0.struct_size as usize, candidate.0.algorithm, candidate.1), (size, algorithm, 0));
}

#[test]
fn tuning_measures_and_reorders() {
    let mut ranking = rank(&conv([1, 2, 16], [2, 2, 3]), WW_DTYPE_F32, &emulated());
    assert!(candidates(&ranking).iter().all(|candidate| candidate.measured_us.is_nan()));
    assert!(candidates(&ranking).is_sorted_by_key(|candidate| candidate.estimated_us));

    for budget in [-1.0, f64::NAN] {
        invalid(ww_ranking_tune(Some(&mut ranking), budget), "must be 0 or more");
    }
    ok(ww_ranking_tune(Some(&mut ranking), f64::INFINITY));
    let times: Vec<_> = candidates(&ranking).iter().map(|candidate| candidate.measured_us).collect();
    assert!(times[0] > 0.0 && times.iter().filter(|time| !time.is_nan()).is_sorted(), "{times:?}");
}

#[test]
fn a_workspace_limit_drops_only_those_above_it() {
    // Few outputs and a long sum, which is worth splitting.
    let mut conv = conv([1, 2048, 7, 7], [128, 2048, 3, 3]);
    ok(ww_conv_set_layout(Some(&mut conv), WW_LAYOUT_CHANNELS_LAST));
    ok(ww_conv_set_algorithm(Some(&mut conv), WW_ALGORITHM_IMPLICIT_GEMM));
    let ranking = rank(&conv, WW_DTYPE_BF16, &emulated());
    let sizes = |ranking: &ww_ranking| candidates(ranking).iter().map(|one| one.workspace_bytes).collect::<Vec<_>>();
    let mut expected = sizes(&ranking);
    let limit = expected.iter().max().unwrap().checked_sub(1).expect("a candidate needs workspace");
    expected.retain(|&bytes| bytes <= limit);

    ok(ww_conv_set_workspace_limit(Some(&mut conv), limit));
    assert_eq!(sizes(&rank(&conv, WW_DTYPE_BF16, &emulated())), expected);
}

#[test]
fn a_large_plan_on_the_general_kernel_has_a_warning() {
    let warning = |conv: &ww_conv| {
        let (plan, mut text) = (plan(conv, &emulated()), MaybeUninit::uninit());
        ok(ww_plan_get_warning(Some(&plan), Some(&mut text)));
        let text = unsafe { text.assume_init() };
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str().unwrap().to_owned())
    };
    let mut conv = conv([32, 256, 56, 56], [256, 256, 3, 3]);
    assert_eq!(warning(&conv), None);
    ok(ww_conv_set_algorithm(Some(&mut conv), WW_ALGORITHM_DIRECT));
    let text = warning(&conv).unwrap();
    assert!(text.contains("the general kernel") && text.contains("with any algorithm allowed"), "{text}");
}

#[test]
fn tuning_results_come_back_from_a_folder() {
    let (conv, folder) = (conv([1, 2, 4, 4], [2, 2, 3, 3]), tempfile::tempdir().unwrap());
    let name = std::ffi::CString::new(folder.path().to_str().unwrap()).unwrap();
    let [measured, recalled] = [f64::INFINITY, 0.0].map(|budget| {
        let mut ranking = rank(&conv, WW_DTYPE_F64, &emulated());
        ok(unsafe { ww_ranking_tune_cached(Some(&mut ranking), budget, name.as_ptr()) });
        candidates(&ranking)[0].measured_us
    });
    assert_eq!(measured, recalled);
}

#[test]
fn a_forced_algorithm_that_declines_says_why() {
    let (mut conv, device) = (conv([1, 64, 8, 8], [64, 64, 1, 1]), emulated());
    ok(ww_conv_set_algorithm(Some(&mut conv), WW_ALGORITHM_WINOGRAD));
    let ranking = rank(&conv, WW_DTYPE_BF16, &device);
    assert!(candidates(&ranking).is_empty());
    fails(refused(|out| ww_ranking_plan(Some(&ranking), 0, out)), WW_UNSUPPORTED, "it takes only 3x3");
}

#[test]
fn bad_values_are_named() {
    let (mut conv, mut device) = (conv([1, 3, 8, 8], [4, 3, 3, 3]), emulated());
    invalid(ww_conv_set_layout(Some(&mut conv), 7), "7 is not a ww_layout");
    invalid(ww_conv_set_precision(Some(&mut conv), 3), "3 is not a ww_precision");
    invalid(ww_conv_set_algorithm(Some(&mut conv), 0), "0 is not a ww_algorithm");
    invalid(ww_conv_set_alignment(Some(&mut conv), -1, 4), "-1 is not a ww_operand");
    invalid(unsafe { ww_conv_set_stride(Some(&mut conv), [1].as_ptr(), usize::MAX) }, "more than any tensor has axes");
    invalid(unsafe { ww_conv_get_shape(Some(&conv), WW_OPERAND_INPUT, [0; 3].as_mut_ptr(), 3) }, "room for 3 values");
    ok(ww_device_limit_tier(Some(&mut device), WW_TIER_SM75));
    invalid(ww_device_limit_tier(Some(&mut device), 76), "76 is not a ww_tier");
    invalid(ww_device_limit_multiprocessors(Some(&mut device), 0), "must be at least 1");
    invalid(refused(|out| ww_device_create_emulated(6, 1, out)), "too old");
    let card = |name: &CStr, out: Option<&mut _>| unsafe { ww_device_create_emulated_card(name.as_ptr(), out) };
    invalid(refused(|out| card(c"rtx9", out)), "`rtx9` is not an architecture or a card");
    assert_eq!(made(|out| card(c"l4", out)).device.multiprocessors(), 58);
    fails(refused(|out| ww_device_create_cuda(usize::MAX, out)), WW_NO_DEVICE, "there is no GPU");
    invalid(refused(|out| ww_conv_rank(Some(&conv), WW_PASS_FORWARD, 0, 0, Some(&device), out)), "0 is not a ww_dtype");

    // None of that has harmed the handles.
    let ranking = rank(&conv, WW_DTYPE_F16, &device);
    invalid(refused(|out| ww_ranking_plan(Some(&ranking), 9999, out)), "`index` is 9999");
    invalid(unsafe { ww_ranking_get_candidate(Some(&ranking), 0, &mut blank_candidate(8)) }, "struct_size` is 8");
    ok(unsafe { ww_conv_set_stride(Some(&mut conv), [0].as_ptr(), 1) });
    invalid(
        refused(|out| ww_conv_rank(Some(&conv), WW_PASS_FORWARD, WW_DTYPE_F16, WW_DTYPE_F16, Some(&device), out)),
        "stride",
    );
}

#[test]
fn a_calibration_changes_later_estimates_unless_it_is_refused() {
    use warpweft::calibration::{Calibration, file};

    let mut table = *Calibration::of(Arch::Sm90);
    table.fields().into_iter().filter(|field| field.name == "launch_us").for_each(|field| field.values[0] *= 10.0);
    let (conv, mut device, stored) = (conv([1, 1, 4], [1, 1, 2]), emulated(), tempfile::NamedTempFile::new().unwrap());
    let path = crate::boundary::c_string(stored.path().display());
    let mut load_one_for = |arch| {
        std::fs::write(&stored, file::text(&table, &Device::emulated(arch))).unwrap();
        let status = unsafe { ww_device_load_calibration(Some(&mut device), path.as_ptr()) };
        let message = last_error();
        let mut best = blank_candidate(size_of::<ww_candidate>());
        ok(unsafe { ww_ranking_get_candidate(Some(&rank(&conv, WW_DTYPE_F32, &device)), 0, &mut best) });
        (status, message, best.estimated_us)
    };
    let [(refused, message, before), (loaded, _, after)] = [Arch::Sm80, Arch::Sm90].map(&mut load_one_for);
    assert_eq!([refused, loaded], [WW_UNSUPPORTED, WW_OK]);
    assert!(message.contains("it is for emulated sm_80") && after > 3.0 * before, "{message}: {before}, {after}");
    invalid(unsafe { ww_device_load_calibration(Some(&mut device), ptr::null()) }, "`path` is null");
}

#[test]
fn null_pointers_are_named() {
    let (mut conv, device, null) = (conv([1, 1, 4], [1, 1, 2]), emulated(), ptr::null_mut());
    invalid(ww_device_create_emulated(9, 0, None), "`device` is null");
    invalid(refused(|out| unsafe { ww_conv_create([1; 3].as_ptr(), ptr::null(), 3, out) }), "`filter_shape` is null");
    invalid(ww_conv_set_groups(None, 1), "`conv` is null");
    invalid(unsafe { ww_conv_set_padding(Some(&mut conv), [1].as_ptr(), ptr::null(), 1) }, "`after` is null");
    invalid(unsafe { ww_conv_get_shape(Some(&conv), WW_OPERAND_INPUT, ptr::null_mut(), 3) }, "`shape` is null");
    invalid(
        refused(|out| ww_conv_rank(Some(&conv), WW_PASS_FORWARD, WW_DTYPE_F32, WW_DTYPE_F32, None, out)),
        "`device` is null",
    );
    invalid(ww_ranking_tune(None, 1.0), "`ranking` is null");

    let (ranking, plan) = (rank(&conv, WW_DTYPE_F32, &device), plan(&conv, &device));
    invalid(ww_ranking_get_count(Some(&ranking), None), "`count` is null");
    invalid(unsafe { ww_ranking_get_candidate(Some(&ranking), 0, ptr::null_mut()) }, "`candidate` is null");
    invalid(unsafe { ww_conv_run(None, null, null, null, ptr::null(), null, 0, null) }, "`plan` is null");
    invalid(unsafe { ww_conv_run(Some(&plan), null, null, null, ptr::null(), null, 0, null) }, "output is null");
    ww_plan_destroy(None);
}

#[test]
fn a_panic_becomes_a_status() {
    fails(guard(|| panic!("a literal")), WW_INTERNAL_ERROR, "a bug in warpweft: a literal");
    fails(guard(|| panic!("a NUL{}", char::from(0))), WW_INTERNAL_ERROR, "a NUL\\0");
}

#[test]
fn each_thread_keeps_its_own_message_until_its_next_failure() {
    invalid(ww_conv_set_groups(None, 1), "`conv` is null");
    let other = thread::spawn(|| {
        assert_eq!(last_error(), "");
        invalid(ww_ranking_tune(None, 1.0), "`ranking` is null");
    });
    other.join().unwrap();
    ww_device_destroy(Some(emulated()));
    assert_eq!(last_error(), "`conv` is null");
}
