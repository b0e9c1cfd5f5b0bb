//! Patterns, SDDMM and the sparse-times-dense product.

use std::ffi::c_void;

use warpweft::{Buffer, Element, Stream, f16};

use super::*;
use crate::{pattern::*, sddmm::*, spmm::*};

pub(super) const NULL: *mut c_void = ptr::null_mut();
/// Rows of depth 2 for [`small`], whose entries are (0, 2), (1, 0) and (1, 2).
const A: [f32; 4] = [1.0, 2.0, 3.0, 4.0];
const B: [f32; 6] = [1.0, 1.0, 0.0, 0.0, 10.0, 1.0];
const PRODUCTS: [f32; 3] = [12.0, 7.0, 34.0];

type Out<'a, T> = Option<&'a mut MaybeUninit<*mut T>>;

/// A 2 x 3 pattern, from CSR.
fn csr<I>(offsets: [I; 3], columns: &[I], [index_type, memory]: [i32; 2], on: &ww_device, out: Out<ww_pattern>) -> i32 {
    let (offsets, count, columns) = (offsets.as_ptr().cast(), columns.len(), columns.as_ptr().cast());
    unsafe { ww_pattern_create_csr(Some(on), 2, 3, offsets, columns, count, index_type, memory, NULL, out) }
}

pub(super) fn small(device: &ww_device) -> Box<ww_pattern> {
    made(|out| csr([0, 1, 3], &[2, 0, 2], [WW_INDEX_I32, WW_MEMORY_HOST], device, out))
}

fn entries(pattern: &ww_pattern) -> usize {
    let mut count = MaybeUninit::uninit();
    ok(ww_pattern_get_count(Some(pattern), Some(&mut count)));
    unsafe { count.assume_init() }
}

fn workspace_bytes(plan: &ww_plan) -> usize {
    let mut bytes = MaybeUninit::uninit();
    ok(ww_plan_get_workspace_bytes(Some(plan), Some(&mut bytes)));
    unsafe { bytes.assume_init() }
}

/// An SDDMM of depth 2, on any arrays of f32.
fn sddmm(pattern: &ww_pattern) -> Box<ww_sddmm> {
    let mut sddmm = made(|out| ww_sddmm_create(Some(pattern), 2, out));
    for operand in [WW_OPERAND_A, WW_OPERAND_B] {
        ok(ww_sddmm_set_alignment(Some(&mut sddmm), operand, 4));
    }
    sddmm
}

fn set_strides(sddmm: &mut ww_sddmm, operand: ww_operand, strides: &[usize]) -> ww_status {
    unsafe { ww_sddmm_set_memory_strides(Some(sddmm), operand, strides.as_ptr(), strides.len()) }
}

fn rank_f32(sddmm: &ww_sddmm, device: &ww_device, out: Out<ww_ranking>) -> ww_status {
    ww_sddmm_rank(Some(sddmm), WW_DTYPE_F32, WW_DTYPE_F32, Some(device), out)
}

/// The best plan that needs no workspace.
fn plan_sddmm(sddmm: &mut ww_sddmm, device: &ww_device) -> Box<ww_plan> {
    ok(ww_sddmm_set_workspace_limit(Some(sddmm), 0));
    let ranking = made(|out| rank_f32(sddmm, device, out));
    made(|out| ww_ranking_plan(Some(&ranking), 0, out))
}

fn plan_spmm(spmm: &ww_spmm, device: &ww_device) -> Box<ww_plan> {
    made(|out| ww_spmm_plan(Some(spmm), WW_DTYPE_F32, WW_DTYPE_F32, Some(device), out))
}

#[track_caller]
fn products<const N: usize>(plan: &ww_plan, a: &[f32], b: &[f32]) -> [f32; N] {
    let (a, b, mut values) = (a.as_ptr().cast(), b.as_ptr().cast(), [f32::NAN; N]);
    ok(unsafe { ww_sddmm_run(Some(plan), a, b, values.as_mut_ptr().cast(), NULL, 1.0, 0.0, NULL, 0, NULL) });
    values
}

/// Runs a sparse-times-dense product into an output that held ones.
#[track_caller]
fn multiply<const N: usize>(plan: &ww_plan, values: &[f32], dense: &[f32], [alpha, beta]: [f64; 2]) -> [f32; N] {
    let (values, dense, mut output) = (values.as_ptr().cast(), dense.as_ptr().cast(), [1.0; N]);
    ok(unsafe { ww_spmm_run(Some(plan), values, dense, output.as_mut_ptr().cast(), alpha, beta, NULL, 0, NULL) });
    output
}

fn pointer<T: Element>(buffer: &Buffer<T>) -> *mut c_void {
    ptr::with_exposed_provenance_mut(buffer.address() as usize)
}

/// Gives `run` a workspace of garbage, first said to be too short, and returns what it writes to `len` NaNs.
fn result_of<T: Element>(
    plan: &ww_plan,
    stream: &Stream,
    len: usize,
    run: impl Fn(*mut c_void, *mut c_void, usize) -> ww_status,
) -> Vec<T> {
    let bytes = workspace_bytes(plan);
    let result = stream.upload(&vec![T::from_f64(f64::NAN); len]).unwrap();
    let workspace = stream.upload(&vec![f32::NAN; bytes.div_ceil(4)]).unwrap();
    if bytes > 0 {
        invalid(run(pointer(&result), pointer(&workspace), bytes - 1), &format!("but the plan needs {bytes}"));
    }
    ok(run(pointer(&result), pointer(&workspace), bytes));
    stream.download(&result).unwrap()
}

/// Runs each candidate and both gradients of a dense pattern, with indices, a stream and workspaces that the caller
/// owns.
fn a_layer_trains(device: &ww_device, memory: &Device) {
    const SIDE: usize = 96;
    const DEPTH: usize = 16;
    let stream = memory.stream().unwrap();
    let queue = stream.as_raw().as_ptr();
    let list = |index: fn(usize) -> usize| stream.upload(&(0..SIDE * SIDE).map(index).collect::<Vec<_>>()).unwrap();
    let lists = [list(|entry| entry / SIDE), list(|entry| entry % SIDE)];
    let [rows, columns] = lists.each_ref().map(|list| ptr::with_exposed_provenance(list.address() as usize));
    let (count, place) = (SIDE * SIDE, WW_MEMORY_DEVICE);
    let pattern = made(|out| unsafe {
        ww_pattern_create_coo(Some(device), SIDE, SIDE, rows, columns, count, WW_INDEX_U64, place, queue, out)
    });
    drop(lists);

    // Row i of A is full of i, and column-major B's row j of j % 3.
    let matrix =
        |element: fn(usize) -> usize| (0..SIDE * DEPTH).map(element).map(|x| f16::from_f32(x as f32)).collect();
    let elements: [Vec<_>; 2] = [matrix(|at| at / DEPTH), matrix(|at| at % SIDE % 3)];
    let operands = elements.map(|elements| stream.upload(&elements).unwrap());
    let [a, b] = operands.each_ref().map(pointer);
    let mut sddmm = made(|out| ww_sddmm_create(Some(&pattern), DEPTH, out));
    ok(set_strides(&mut sddmm, WW_OPERAND_B, &[0, 1, SIDE]));
    let ranking = made(|out| ww_sddmm_rank(Some(&sddmm), WW_DTYPE_F16, WW_DTYPE_F32, Some(device), out));
    let candidates = candidates(&ranking);
    for algorithm in [WW_ALGORITHM_GATHER, WW_ALGORITHM_TILES] {
        assert!(candidates.iter().any(|candidate| candidate.algorithm == algorithm));
    }
    let expected: Vec<_> = (0..count).map(|entry| (entry / SIDE * (entry % SIDE % 3) * DEPTH) as f32).collect();
    for (index, candidate) in candidates.iter().enumerate() {
        let plan = made(|out| ww_ranking_plan(Some(&ranking), index, out));
        assert_eq!(workspace_bytes(&plan), candidate.workspace_bytes);
        let values = result_of::<f32>(&plan, &stream, count, |values, workspace, bytes| unsafe {
            ww_sddmm_run(Some(&plan), a, b, values, NULL, 1.0, 0.0, workspace, bytes, queue)
        });
        assert_eq!(values, expected, "{:?}", unsafe { CStr::from_ptr(candidate.description) });
    }

    let ones = stream.upload(&vec![1f32; count]).unwrap();
    for (operand, other, sum) in [(WW_OPERAND_A, b, SIDE), (WW_OPERAND_B, a, SIDE * (SIDE - 1) / 2)] {
        let spmm = made(|out| ww_sddmm_create_gradient(Some(&sddmm), operand, out));
        let plan = made(|out| ww_spmm_plan(Some(&spmm), WW_DTYPE_F16, WW_DTYPE_F32, Some(device), out));
        let gradient = result_of::<f16>(&plan, &stream, SIDE * DEPTH, |output, workspace, bytes| unsafe {
            ww_spmm_run(Some(&plan), pointer(&ones), other, output, 1.0, 0.0, workspace, bytes, queue)
        });
        assert_eq!(gradient, [f16::from_f32(sum as f32); SIDE * DEPTH]);
    }
}

#[test]
fn a_layer_trains_on_the_emulator() {
    a_layer_trains(&emulated(), &Device::emulated(Arch::Sm90));
}

#[test]
#[ignore = "needs a GPU and the `cuda` feature"]
fn a_layer_trains_on_the_gpu() {
    a_layer_trains(&made(|out| ww_device_create_cuda(0, out)), &Device::cuda(0).unwrap());
}

#[test]
fn indices_of_every_type_come_from_either_memory() {
    let device = emulated();
    for memory in [WW_MEMORY_HOST, WW_MEMORY_DEVICE] {
        for pattern in [
            made(|out| csr([0i32, 1, 3], &[2, 0, 2], [WW_INDEX_I32, memory], &device, out)),
            made(|out| csr([0u32, 1, 3], &[2, 0, 2], [WW_INDEX_U32, memory], &device, out)),
            made(|out| csr([0i64, 1, 3], &[2, 0, 2], [WW_INDEX_I64, memory], &device, out)),
            made(|out| csr([0u64, 1, 3], &[2, 0, 2, 99], [WW_INDEX_U64, memory], &device, out)),
        ] {
            assert_eq!(entries(&pattern), 3);
            assert_eq!(products(&plan_sddmm(&mut sddmm(&pattern), &device), &A, &B), PRODUCTS);
        }
    }
}

#[test]
fn blocks_list_their_entries_row_by_row() {
    let (device, offsets, columns) = (emulated(), [0, 2], [2, 0]);
    let (offsets, columns) = (offsets.as_ptr().cast(), columns.as_ptr().cast());
    let blocks = |[height, width]: [usize; 2], out: Out<ww_pattern>| unsafe {
        let (device, place) = (Some(&*device), WW_MEMORY_HOST);
        ww_pattern_create_blocks(device, 2, 3, height, width, offsets, columns, 2, WW_INDEX_I32, place, NULL, out)
    };
    let pattern = made(|out| blocks([2, 1], out));
    assert_eq!(products(&plan_sddmm(&mut sddmm(&pattern), &device), &A, &B), [12.0, 34.0, 3.0, 7.0]);
    for block in [[0, 1], [2, 0], [2, 2], [usize::MAX, 1]] {
        invalid(refused(|out| blocks(block, out)), "do not divide a matrix of [2, 3]");
    }
}

#[test]
fn trusted_indices_are_not_checked() {
    let (device, source) = (emulated(), [WW_INDEX_I32, WW_MEMORY_DEVICE_TRUSTED]);
    let pattern = made(|out| csr([0i32, 1, 3], &[2, 0, 2], source, &device, out));
    assert_eq!(products(&plan_sddmm(&mut sddmm(&pattern), &device), &A, &B), PRODUCTS);
    assert_eq!(entries(&made(|out| csr([0i32, 2, 1], &[2, 9, 2], source, &device, out))), 3);
}

#[test]
fn an_empty_pattern_needs_no_arrays() {
    let device = emulated();
    for memory in [WW_MEMORY_HOST, WW_MEMORY_DEVICE, WW_MEMORY_DEVICE_TRUSTED] {
        let pattern = made(|out| unsafe {
            ww_pattern_create_coo(Some(&device), 2, 3, NULL, NULL, 0, WW_INDEX_I64, memory, NULL, out)
        });
        assert_eq!(entries(&pattern), 0);
        let plan = plan_sddmm(&mut sddmm(&pattern), &device);
        ok(unsafe { ww_sddmm_run(Some(&plan), NULL, NULL, NULL, NULL, 1.0, 0.0, NULL, 0, NULL) });
    }
}

#[test]
fn a_plan_outlives_its_makers_and_applies_an_epilogue() {
    let plan = {
        let device = emulated();
        plan_sddmm(&mut sddmm(&small(&device)), &device)
    };
    let (factors, mut values) = ([1f32, -1.0, 0.5], [1f32, 2.0, 3.0]);
    let [a, b, factors] = [&A[..], &B, &factors].map(|array| array.as_ptr().cast());
    ok(unsafe { ww_sddmm_run(Some(&plan), a, b, values.as_mut_ptr().cast(), factors, 2.0, 100.0, NULL, 0, NULL) });
    assert_eq!(values, [124.0, 186.0, 334.0]);
}

#[test]
fn strides_and_batches_reach_the_product_and_its_gradients() {
    let device = emulated();
    let mut sddmm = sddmm(&small(&device));
    // Two heads of depth 2: side by side in A, one after the other in B, and alternating in the values.
    ok(set_strides(&mut sddmm, WW_OPERAND_A, &[2, 4, 1]));
    ok(set_strides(&mut sddmm, WW_OPERAND_VALUES, &[1, 2]));
    ok(ww_sddmm_set_batches(Some(&mut sddmm), 2));
    let (a, b) = ([1.0, 2.0, 1.0, 0.0, 3.0, 4.0, 0.0, 1.0], [B, B.map(|x| -x)].concat());
    assert_eq!(products(&plan_sddmm(&mut sddmm, &device), &a, &b), [12.0, -10.0, 7.0, -1.0, 34.0, -1.0]);

    let gradient = |operand| plan_spmm(&made(|out| ww_sddmm_create_gradient(Some(&sddmm), operand, out)), &device);
    let g = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    assert_eq!(
        multiply(&gradient(WW_OPERAND_A), &g, &b, [1.0, 0.0]),
        [10.0, 1.0, -20.0, -2.0, 53.0, 8.0, -64.0, -10.0]
    );
    let of_b = multiply::<12>(&gradient(WW_OPERAND_B), &g, &a, [1.0, 0.0]);
    assert_eq!(of_b, [9.0, 12.0, 0.0, 0.0, 16.0, 22.0, 0.0, 4.0, 0.0, 0.0, 2.0, 6.0]);
}

#[test]
fn each_setter_reaches_a_sparse_times_dense_product() {
    let device = emulated();
    let mut spmm = made(|out| ww_spmm_create(Some(&small(&device)), 1, out));
    for operand in [WW_OPERAND_DENSE, WW_OPERAND_OUTPUT] {
        ok(ww_spmm_set_alignment(Some(&mut spmm), operand, 4));
    }
    let (values, dense) = ([1.0, 2.0, 3.0], [1.0, 10.0, 100.0, 1000.0]);
    assert_eq!(multiply(&plan_spmm(&spmm, &device), &values, &dense, [2.0, 5.0]), [205.0, 609.0]);

    ok(ww_spmm_transpose(Some(&mut spmm)));
    ok(ww_spmm_set_batches(Some(&mut spmm), 2));
    ok(unsafe { ww_spmm_set_memory_strides(Some(&mut spmm), WW_OPERAND_VALUES, [0, 1].as_ptr(), 2) });
    ok(unsafe { ww_spmm_set_memory_strides(Some(&mut spmm), WW_OPERAND_OUTPUT, [1, 2, 1].as_ptr(), 3) });
    assert_eq!(
        multiply(&plan_spmm(&spmm, &device), &values, &dense, [1.0, 0.0]),
        [20.0, 2000.0, 0.0, 0.0, 31.0, 3100.0]
    );
}

#[test]
fn precision_and_algorithm_narrow_a_ranking() {
    const SIDE: usize = 128;
    let (device, offsets, columns) = (emulated(), [0, 1], [0]);
    let (offsets, columns, place) = (offsets.as_ptr().cast(), columns.as_ptr().cast(), WW_MEMORY_HOST);
    let pattern = made(|out| unsafe {
        ww_pattern_create_blocks(
            Some(&device),
            SIDE,
            SIDE,
            SIDE,
            SIDE,
            offsets,
            columns,
            1,
            WW_INDEX_I32,
            place,
            NULL,
            out,
        )
    });
    let mut sddmm = made(|out| ww_sddmm_create(Some(&pattern), 64, out));
    let listed = |sddmm: &ww_sddmm| candidates(&made(|out| rank_f32(sddmm, &device, out)));

    let counts = [WW_PRECISION_STRICT, WW_PRECISION_TF32].map(|precision| {
        ok(ww_sddmm_set_precision(Some(&mut sddmm), precision));
        listed(&sddmm).len()
    });
    assert!(counts[0] < counts[1], "{counts:?}");
    for algorithm in [WW_ALGORITHM_GATHER, WW_ALGORITHM_TILES] {
        ok(ww_sddmm_set_algorithm(Some(&mut sddmm), algorithm));
        let listed = listed(&sddmm);
        assert!(!listed.is_empty() && listed.iter().all(|candidate| candidate.algorithm == algorithm));
    }
    ok(ww_sddmm_set_algorithm(Some(&mut sddmm), WW_ALGORITHM_DIRECT));
    let ranking = made(|out| rank_f32(&sddmm, &device, out));
    fails(refused(|out| ww_ranking_plan(Some(&ranking), 0, out)), WW_UNSUPPORTED, "it is for another operation");

    let spmm = made(|out| ww_spmm_create(Some(&pattern), 4, out));
    let sddmm = made(|out| ww_sddmm_create(Some(&pattern), 1, out));
    let of_spmm = made(|out| ww_spmm_rank(Some(&spmm), WW_DTYPE_F32, WW_DTYPE_F32, Some(&device), out));
    for mut ranking in [of_spmm, made(|out| rank_f32(&sddmm, &device, out))] {
        ok(ww_ranking_tune(Some(&mut ranking), 1e-3));
        assert!(candidates(&ranking)[0].measured_us > 0.0);
        made(|out| ww_ranking_plan(Some(&ranking), 0, out));
    }
}

#[test]
fn bad_patterns_are_named() {
    let (device, host) = (emulated(), [WW_INDEX_I32, WW_MEMORY_HOST]);
    for (offsets, columns, source, cause) in [
        ([1, 1, 3], [2, 0, 2], host, "the first offset is 1"),
        ([0, 2, 1], [2, 0, 2], host, "offset 2 is 1, less than"),
        ([0, 1, 4], [2, 0, 2], host, "there are only 3 column indices"),
        ([0, 1, 3], [2, 3, 2], host, "entry 1 has column 3"),
        ([0, 1, 3], [2, 0, -1], [WW_INDEX_I32, WW_MEMORY_DEVICE], "entry 2 has column -1"),
        ([0, 1, 3], [2, 0, -1], [WW_INDEX_U32, WW_MEMORY_HOST], "entry 2 has column 4294967295"),
        ([0, 1, 3], [2, 0, 2], [0, WW_MEMORY_HOST], "0 is not a ww_index_type"),
        ([0, 1, 3], [2, 0, 2], [WW_INDEX_I32, 0], "0 is not a ww_memory"),
    ] {
        invalid(refused(|out| csr(offsets, &columns, source, &device, out)), cause);
    }

    let zeros = [0i32; 2];
    let (zero, on) = (zeros.as_ptr().cast::<c_void>(), Some(&*device));
    for (device, height, rows, count, cause) in [
        (None, 1, zero, 1, "`device` is null"),
        (on, 1, ptr::null(), 1, "`rows` is null"),
        (on, 1, zero.wrapping_byte_add(1), 1, "`rows` is not aligned to 4 bytes"),
        (on, 1, zero, usize::MAX, "more than any pattern has"),
        (on, usize::MAX, zero, 1, "a side is at most"),
        (on, 0, zero, 1, "entry 0 has row 0"),
    ] {
        let coo = |out: Out<_>| unsafe {
            ww_pattern_create_coo(device, height, 1, rows, zero, count, host[0], host[1], NULL, out)
        };
        invalid(refused(coo), cause);
    }
    let tall =
        |out: Out<_>| unsafe { ww_pattern_create_csr(on, usize::MAX, 1, zero, zero, 0, host[0], host[1], NULL, out) };
    invalid(refused(tall), "`offsets` would have");
}

#[test]
fn bad_descriptions_are_named() {
    let device = emulated();
    let mut sddmm = sddmm(&small(&device));
    invalid(refused(|out| ww_sddmm_create(None, 2, out)), "`pattern` is null");
    invalid(refused(|out| ww_spmm_create(None, 2, out)), "`pattern` is null");
    invalid(ww_sddmm_set_batches(None, 1), "`sddmm` is null");
    invalid(ww_spmm_transpose(None), "`spmm` is null");
    invalid(ww_sddmm_set_precision(Some(&mut sddmm), 3), "3 is not a ww_precision");
    invalid(ww_sddmm_set_alignment(Some(&mut sddmm), WW_OPERAND_VALUES, 4), "5 is not a dense ww_operand");
    invalid(set_strides(&mut sddmm, WW_OPERAND_FILTER, &[1; 3]), "1 is not a dense ww_operand");
    invalid(set_strides(&mut sddmm, WW_OPERAND_A, &[1; 2]), "there are 2 strides, but the operand has 3 axes");
    invalid(set_strides(&mut sddmm, WW_OPERAND_VALUES, &[1; 3]), "there are 3 strides, but the operand has 2 axes");
    invalid(refused(|out| ww_sddmm_create_gradient(Some(&sddmm), WW_OPERAND_VALUES, out)), "5 is not a dense");
    let mixed = |out: Out<_>| ww_sddmm_rank(Some(&sddmm), WW_DTYPE_F32, WW_DTYPE_F16, Some(&device), out);
    invalid(refused(mixed), "the values are f16");
    invalid(ww_conv_set_alignment(Some(&mut conv([1; 3], [1; 3])), WW_OPERAND_A, 4), "ww_operand of a convolution");

    // None of that has harmed the handle.
    assert_eq!(products(&plan_sddmm(&mut sddmm, &device), &A, &B), PRODUCTS);
    ok(set_strides(&mut sddmm, WW_OPERAND_VALUES, &[0, 0]));
    invalid(refused(|out| rank_f32(&sddmm, &device, out)), "may overlap itself");
}

#[test]
fn a_bad_run_leaves_the_values_as_they_were() {
    let device = emulated();
    let mut sddmm = sddmm(&small(&device));
    let (forward, convolution) = (plan_sddmm(&mut sddmm, &device), plan(&conv([1; 3], [1; 3]), &device));
    let gradient = plan_spmm(&made(|out| ww_sddmm_create_gradient(Some(&sddmm), WW_OPERAND_A, out)), &device);
    let mut old = [9f32; 4];
    let (a, b, values) = (A.as_ptr().cast::<c_void>(), B.as_ptr().cast(), old.as_mut_ptr().cast::<c_void>());
    for (plan, a, cause) in [
        (None, a, "`plan` is null"),
        (Some(&*convolution), a, "run it with `ww_conv_run`"),
        (Some(&*gradient), a, "run it with `ww_spmm_run`"),
        (Some(&*forward), ptr::null(), "matrix A is null"),
        (Some(&*forward), a.wrapping_byte_add(2), "align"),
        (Some(&*forward), values, "matrix A"),
    ] {
        invalid(unsafe { ww_sddmm_run(plan, a, b, values, NULL, 1.0, 0.0, NULL, 0, NULL) }, cause);
    }
    invalid(unsafe { ww_spmm_run(Some(&gradient), a, NULL, values, 1.0, 0.0, NULL, 0, NULL) }, "dense operand is null");
    invalid(unsafe { ww_spmm_run(Some(&forward), a, b, values, 1.0, 0.0, NULL, 0, NULL) }, "with `ww_sddmm_run`");
    invalid(unsafe { ww_conv_run(Some(&forward), a, b, values, ptr::null(), NULL, 0, NULL) }, "with `ww_sddmm_run`");
    assert_eq!(old, [9.0; 4]);
}
