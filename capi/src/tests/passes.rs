//! Gradients and transposed convolution.

use warpweft::bf16;

use super::*;
use crate::bias::{ww_bias_plan, ww_bias_run};

/// Runs a pass on the emulator, for a result of `N` values of f32.
fn run<T, const N: usize>(conv: &mut ww_conv, pass: ww_pass, dtype: ww_dtype, input: &[T], filter: &[T]) -> [f32; N] {
    for operand in [WW_OPERAND_INPUT, WW_OPERAND_FILTER, WW_OPERAND_OUTPUT] {
        ok(ww_conv_set_alignment(Some(conv), operand, 1));
    }
    ok(ww_conv_set_workspace_limit(Some(conv), 0));
    let plan = made(|out| ww_conv_plan(Some(conv), pass, dtype, WW_DTYPE_F32, Some(&emulated()), out));
    let (mut result, null) = ([f32::NAN; N], ptr::null_mut());
    let (input, filter, output) = (input.as_ptr().cast(), filter.as_ptr().cast(), result.as_mut_ptr().cast());
    ok(unsafe { ww_conv_run(Some(&plan), input, filter, output, ptr::null(), null, 0, null) });
    result
}

#[test]
fn the_outputs_gradient_takes_the_place_of_the_operand() {
    let mut conv = conv([1, 1, 4], [1, 1, 2]);
    let (x, w, dy) = ([1f32, 2.0, 3.0, 4.0], [1f32, 2.0], [1f32, 10.0, 100.0]);
    assert_eq!(run(&mut conv, WW_PASS_DATA, WW_DTYPE_F32, &dy, &w), [1.0, 12.0, 120.0, 200.0]);
    assert_eq!(run(&mut conv, WW_PASS_FILTER, WW_DTYPE_F32, &x, &dy), [321.0, 432.0]);
}

#[test]
fn a_filter_gradient_may_be_wider_than_its_operands() {
    let (x, dy) = ([1.0, 2.0, 3.0, 4.0].map(bf16::from_f32), [1.0, 10.0, 100.0].map(bf16::from_f32));
    // 321 has more bits than a bf16.
    assert_eq!(run(&mut conv([1, 1, 4], [1, 1, 2]), WW_PASS_FILTER, WW_DTYPE_BF16, &x, &dy), [321.0, 432.0]);
}

#[test]
fn the_bias_gradient_takes_a_workspace_and_accumulates() {
    const PIXELS: usize = 20_001;
    let mut conv = conv([1, 1, PIXELS], [2, 1, 1]);
    ok(ww_conv_set_alignment(Some(&mut conv), WW_OPERAND_OUTPUT, 1));
    let plan = made(|out| ww_bias_plan(Some(&conv), WW_DTYPE_BF16, WW_DTYPE_F32, Some(&emulated()), out));
    let dy = [1.0, -3.0].map(|value| vec![bf16::from_f32(value); PIXELS]).concat();
    let (mut db, mut workspace, null) = ([1f32, 2.0], [u128::MAX; 64], ptr::null_mut());
    let (gradient, bias, scratch) = (dy.as_ptr().cast(), db.as_mut_ptr().cast(), workspace.as_mut_ptr().cast());
    let run = |bytes| unsafe { ww_bias_run(Some(&plan), gradient, bias, 2.0, 10.0, scratch, bytes, null) };
    invalid(run(0), "the workspace has 0 bytes");
    ok(run(1024));
    assert_eq!(db, [40_012.0, -119_986.0]);
    invalid(
        unsafe { ww_conv_run(Some(&plan), gradient, gradient, bias, ptr::null(), scratch, 1024, null) },
        "ww_bias_run",
    );
}

#[test]
fn a_transposed_convolution_spreads_its_input() {
    let mut conv = conv([1, 1, 2], [1, 1, 2]);
    ok(ww_conv_set_transposed(Some(&mut conv)));
    ok(unsafe { ww_conv_set_stride(Some(&mut conv), [2].as_ptr(), 1) });
    ok(unsafe { ww_conv_set_output_padding(Some(&mut conv), [1].as_ptr(), 1) });
    assert_eq!(run(&mut conv, WW_PASS_FORWARD, WW_DTYPE_F32, &[1f32, 2.0], &[1.0, 10.0]), [1.0, 10.0, 2.0, 20.0, 0.0]);
}

#[test]
fn bytes_are_convolved_less_their_zero_points_and_requantized() {
    let mut conv = conv([1, 1, 3], [1, 1, 2]);
    for (operand, zero_point) in [(WW_OPERAND_INPUT, 100), (WW_OPERAND_FILTER, 0), (WW_OPERAND_OUTPUT, 30)] {
        ok(ww_conv_set_alignment(Some(&mut conv), operand, 1));
        ok(ww_conv_set_zero_point(Some(&mut conv), operand, zero_point));
    }
    ok(ww_conv_set_filter_dtype(Some(&mut conv), WW_DTYPE_I8));
    ok(ww_conv_set_filter_zero_points(Some(&mut conv)));
    ok(ww_conv_set_workspace_limit(Some(&mut conv), 0));
    let plan = made(|out| ww_conv_plan(Some(&conv), WW_PASS_FORWARD, WW_DTYPE_U8, WW_DTYPE_U8, Some(&emulated()), out));

    let (x, w, zero_points, bias, mut y, mut amax) = ([101u8, 102, 90], [-1i8, 8], [-2i8], [4], [0u8; 2], 0f32);
    let epilogue = ww_epilogue {
        bias: bias.as_ptr().cast(),
        bias_dtype: WW_DTYPE_I32,
        output_scale: 2.0,
        amax: (&raw mut amax).cast(),
        filter_zero_points: zero_points.as_ptr().cast(),
        ..PLAIN
    };
    let (input, filter, output, null) = (x.as_ptr().cast(), w.as_ptr().cast(), y.as_mut_ptr().cast(), ptr::null_mut());
    ok(unsafe { ww_conv_run(Some(&plan), input, filter, output, &raw const epilogue, null, 0, null) });
    // The sums are 25 and -94: one is a tie, and the other saturates.
    assert_eq!((y, amax), ([42, 0], 94.0));
}

#[test]
fn padding_repeats_what_the_crop_keeps() {
    let mut conv = conv([1, 1, 4], [1, 1, 1]);
    ok(unsafe { ww_conv_set_crop(Some(&mut conv), [1].as_ptr(), [0].as_ptr(), 1) });
    ok(unsafe { ww_conv_set_padding(Some(&mut conv), [0].as_ptr(), [1].as_ptr(), 1) });
    let x = [1f32, 2.0, 3.0, 4.0];
    for (mode, last) in
        [(WW_PADDING_ZEROS, 0.0), (WW_PADDING_REFLECT, 3.0), (WW_PADDING_REPLICATE, 4.0), (WW_PADDING_CIRCULAR, 2.0)]
    {
        ok(ww_conv_set_padding_mode(Some(&mut conv), mode));
        assert_eq!(run(&mut conv, WW_PASS_FORWARD, WW_DTYPE_F32, &x, &[1.0]), [2.0, 3.0, 4.0, last]);
    }
    assert_eq!(run(&mut conv, WW_PASS_DATA, WW_DTYPE_F32, &x, &[1.0]), [0.0, 5.0, 2.0, 3.0]);
    invalid(ww_conv_set_padding_mode(Some(&mut conv), 4), "4 is not a ww_padding_mode");
}

#[test]
fn a_bad_pass_or_result_type_is_named() {
    let (conv, device) = (conv([1, 1, 4], [1, 1, 2]), emulated());
    let rank = |pass, result| refused(|out| ww_conv_rank(Some(&conv), pass, WW_DTYPE_BF16, result, Some(&device), out));
    invalid(rank(3, WW_DTYPE_BF16), "3 is not a ww_pass");
    invalid(rank(WW_PASS_FILTER, 0), "0 is not a ww_dtype");
    invalid(rank(WW_PASS_DATA, WW_DTYPE_F64), "only 16-bit operands");
}

#[test]
fn a_transformed_filter_serves_winograd_without_workspace() {
    let mut conv = made(|out| unsafe { ww_conv_create([1, 1, 3, 4].as_ptr(), [1, 1, 3, 3].as_ptr(), 4, out) });
    for operand in [WW_OPERAND_INPUT, WW_OPERAND_FILTER, WW_OPERAND_OUTPUT] {
        ok(ww_conv_set_alignment(Some(&mut conv), operand, 1));
    }
    ok(ww_conv_set_algorithm(Some(&mut conv), WW_ALGORITHM_WINOGRAD));
    ok(ww_conv_set_transformed_filter(Some(&mut conv)));
    let (f32, device) = (WW_DTYPE_F32, emulated());
    ok(ww_conv_set_workspace_limit(Some(&mut conv), 0));
    let ranking = made(|out| ww_conv_rank(Some(&conv), WW_PASS_FORWARD, f32, f32, Some(&device), out));
    let (plan, mut bytes) = (made(|out| ww_ranking_plan(Some(&ranking), 0, out)), std::mem::MaybeUninit::uninit());
    ok(ww_conv_get_filter_bytes(Some(&plan), Some(&mut bytes)));

    let mut transformed = vec![u128::MAX; unsafe { bytes.assume_init() } / 16];
    let (x, w, mut y) = (std::array::from_fn::<_, 12, _>(|i| i as f32), [1f32; 9], [f32::NAN; 2]);
    let (filter, null) = (transformed.as_mut_ptr().cast(), ptr::null_mut());
    invalid(
        unsafe { ww_conv_transform_filter(Some(&plan), w.as_ptr().cast(), null, null) },
        "transformed filter is null",
    );
    ok(unsafe { ww_conv_transform_filter(Some(&plan), w.as_ptr().cast(), filter, null) });
    ok(unsafe {
        ww_conv_run(Some(&plan), x.as_ptr().cast(), filter, y.as_mut_ptr().cast(), ptr::null(), null, 0, null)
    });
    assert_eq!(y, [45.0, 54.0]);
}
