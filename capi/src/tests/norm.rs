//! Batch and group normalisation, and the plans that join a convolution to its neighbours.

use std::ffi::c_void;

use super::*;
use crate::{activation::*, conv_norm::*, norm::*};

/// Its mean is 5, and its deviation 2.
const INPUT: [f32; 4] = [3.0, 7.0, 7.0, 3.0];

fn at<const N: usize>(values: &mut [f32; N]) -> *mut c_void {
    values.as_mut_ptr().cast()
}

fn no_operands() -> ww_norm_operands {
    ww_norm_operands { struct_size: size_of::<ww_norm_operands>() as u32, ..unsafe { std::mem::zeroed() } }
}

fn run(norm: &mut ww_norm, pass: ww_pass, operands: ww_norm_operands) -> ww_status {
    ok(ww_norm_set_alignment(Some(norm), 4));
    let plan = made(|out| ww_norm_plan(Some(norm), pass, WW_DTYPE_F32, WW_DTYPE_F32, Some(&emulated()), out));
    let (mut input, mut workspace) = (INPUT, [u128::MAX; 16]);
    let operands = ww_norm_operands { input: at(&mut input), ..operands };
    unsafe { ww_norm_run(Some(&plan), &raw const operands, workspace.as_mut_ptr().cast(), 256, ptr::null_mut()) }
}

#[test]
fn a_block_trains() {
    let mut norm = made(|out| unsafe { ww_norm_create_batch([2, 1, 2].as_ptr(), 3, out) });
    ok(ww_norm_set_activation(Some(&mut norm), WW_ACTIVATION_RELU));
    ok(ww_norm_set_residual(Some(&mut norm)));
    ok(unsafe { ww_norm_set_memory_strides(Some(&mut norm), WW_OPERAND_RESIDUAL, [0, 0, 1].as_ptr(), 3) });
    let (mut y, mut residual, mut weight, mut bias) = ([f32::NAN; 4], [0.0, 10.0], [2.0], [1.0]);
    let [mut mean, mut inverse, mut running_mean, mut running_variance] = [[1f32]; 4];
    let both = ww_norm_operands {
        output: at(&mut y),
        weight: at(&mut weight),
        bias: at(&mut bias),
        mean: at(&mut mean),
        inverse_deviation: at(&mut inverse),
        ..no_operands()
    };
    let forward = ww_norm_operands {
        residual: at(&mut residual),
        running_mean: at(&mut running_mean),
        running_variance: at(&mut running_variance),
        momentum: 0.75,
        ..both
    };
    ok(run(&mut norm, WW_PASS_FORWARD, forward));
    assert_eq!((y, mean, inverse), ([0.0, 13.0, 3.0, 9.0], [5.0], [0.5]));
    assert_eq!((running_mean, running_variance), ([4.0], [4.25]));

    let (mut dy, [mut dx, mut dr], [mut dw, mut db]) = ([4f32; 4], [[f32::NAN; 4]; 2], [[f32::NAN]; 2]);
    let backward = ww_norm_operands {
        output_gradient: at(&mut dy),
        input_gradient: at(&mut dx),
        residual_gradient: at(&mut dr),
        weight_gradient: at(&mut dw),
        bias_gradient: at(&mut db),
        ..both
    };
    ok(run(&mut norm, WW_PASS_BACKWARD, backward));
    assert_eq!((dx, dr, dw, db), ([-2.0, 0.0, 0.0, 2.0], [0.0, 4.0, 4.0, 4.0], [4.0], [12.0]));
    invalid(
        run(&mut norm, WW_PASS_FORWARD, backward),
        "the output's gradient is given, but the plan is of the forward",
    );
}

#[test]
fn each_image_has_its_own_groups() {
    let (mut norm, mut y) = (made(|out| unsafe { ww_norm_create_group([2, 2].as_ptr(), 2, 1, out) }), [f32::NAN; 4]);
    ok(ww_norm_set_residual_last(Some(&mut norm)));
    ok(ww_norm_set_activation(Some(&mut norm), WW_ACTIVATION_RELU));
    let mut residual = [-5.0; 4];
    let operands = ww_norm_operands { output: at(&mut y), residual: at(&mut residual), epsilon: 12.0, ..no_operands() };
    ok(run(&mut norm, WW_PASS_FORWARD, operands));
    assert_eq!(y, [-5.0, -4.5, -4.5, -5.0]);
    invalid(run(&mut norm, WW_PASS_FORWARD, ww_norm_operands { has_slope: 1, ..operands }), "Relu has none");

    ok(ww_norm_set_inference(Some(&mut norm)));
    let plan = |out: Option<&mut _>| ww_norm_plan(Some(&norm), 0, WW_DTYPE_F32, WW_DTYPE_F32, Some(&emulated()), out);
    invalid(refused(plan), "group normalisation has no running statistics");
}

/// Its result for [`INPUT`] and a filter of `[1, 2]` is `[17, 21, 13]`.
fn convolution() -> Box<ww_conv> {
    let mut conv = made(|out| unsafe { ww_conv_create([1, 1, 4].as_ptr(), [1, 1, 2].as_ptr(), 3, out) });
    for operand in [WW_OPERAND_INPUT, WW_OPERAND_FILTER, WW_OPERAND_OUTPUT] {
        ok(ww_conv_set_alignment(Some(&mut conv), operand, 4));
    }
    conv
}

#[test]
fn a_convolution_is_normalised() {
    let mut norm = made(|out| unsafe { ww_norm_create_group([1, 1, 3].as_ptr(), 3, 1, out) });
    ok(ww_norm_set_alignment(Some(&mut norm), 4));
    let plan = made(|out| {
        ww_conv_norm_plan(Some(&convolution()), Some(&norm), WW_DTYPE_F32, WW_DTYPE_F32, Some(&emulated()), out)
    });
    let (mut x, mut w, mut bias, [mut convolved, mut y], mut mean) =
        (INPUT, [1.0, 2.0], [1.0], [[f32::NAN; 3]; 2], [0.0]);
    let (mut workspace, epilogue) = ([u128::MAX; 64], ww_epilogue { bias: at(&mut bias), ..PLAIN });
    let operands = ww_norm_operands { output: at(&mut y), mean: at(&mut mean), epsilon: 16.0 / 3.0, ..no_operands() };
    let mut run = |operands: ww_norm_operands| unsafe {
        let (tensors, scratch) = ([at(&mut x), at(&mut w), at(&mut convolved)], workspace.as_mut_ptr().cast());
        ww_conv_norm_run(
            Some(&plan),
            tensors[0],
            tensors[1],
            tensors[2],
            &raw const epilogue,
            &raw const operands,
            scratch,
            1024,
            ptr::null_mut(),
        )
    };
    fails(run(ww_norm_operands { input: operands.output, ..operands }), WW_INVALID_ARGUMENT, "is `convolved`");
    ok(run(operands));
    assert_eq!((convolved, mean), ([18.0, 22.0, 14.0], [18.0]));
    assert!(y.iter().zip([0.0, 1.0, -1.0]).all(|(result, exact)| (result - exact).abs() < 1e-6), "{y:?}");
}

#[test]
fn a_data_gradient_goes_through_the_activation_before() {
    let (conv, device) = (convolution(), emulated());
    let plan = made(|out| {
        ww_pre_activation_gradient_plan(Some(&conv), WW_ACTIVATION_RELU, WW_DTYPE_F32, WW_DTYPE_F32, Some(&device), out)
    });
    let (mut x, mut w, mut dy, mut dx, mut db) =
        ([1.0, 0.0, 2.0, 3.0], [1.0, 2.0], [1.0, 10.0, 100.0], [f32::NAN; 4], [f32::NAN]);
    let derivative = ww_derivative {
        struct_size: size_of::<ww_derivative>() as u32,
        activation: WW_ACTIVATION_RELU,
        slope: ptr::null(),
        input: ptr::null(),
        output: at(&mut x),
    };
    let (mut workspace, [dy, w, result, bias]) = ([u128::MAX; 64], [at(&mut dy), at(&mut w), at(&mut dx), at(&mut db)]);
    ok(unsafe {
        ww_pre_activation_gradient_run(
            Some(&plan),
            &raw const derivative,
            dy,
            w,
            result,
            bias,
            workspace.as_mut_ptr().cast(),
            1024,
            ptr::null_mut(),
        )
    });
    assert_eq!((dx, db), ([1.0, 0.0, 120.0, 200.0], [321.0]));
}
