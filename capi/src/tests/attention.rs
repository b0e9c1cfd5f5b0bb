//! Softmax and attention, on the pattern whose entries are (0, 2), (1, 0) and (1, 2).

use super::sparse::{NULL, small};
use super::*;
use crate::{attention::*, pattern::*, softmax::*};

#[test]
fn one_plan_runs_both_passes_of_a_softmax() {
    let device = emulated();
    let mut softmax = made(|out| ww_softmax_create(Some(&small(&device)), out));
    ok(ww_softmax_set_batches(Some(&mut softmax), 2));
    ok(ww_softmax_set_value_strides(Some(&mut softmax), 1, 2));
    ok(ww_softmax_set_workspace_limit(Some(&mut softmax), 0));
    let plan = made(|out| ww_softmax_plan(Some(&softmax), WW_DTYPE_F32, Some(&device), out));
    let (x, mut y, mut dx) = ([1f32, 1.0, 4.0, f32::NEG_INFINITY, 4.0, 0.0], [f32::NAN; 6], [f32::NAN; 6]);
    ok(unsafe { ww_softmax_run(Some(&plan), x.as_ptr().cast(), y.as_mut_ptr().cast(), NULL, 0, NULL) });
    assert_eq!(y, [1.0, 1.0, 0.5, 0.0, 0.5, 1.0]);

    let mut backward = |dy: *const f32| unsafe {
        ww_softmax_run_backward(Some(&plan), y.as_ptr().cast(), dy.cast(), dx.as_mut_ptr().cast(), NULL, 0, NULL)
    };
    invalid(backward(ptr::null()), "`weights_gradient` is null");
    ok(backward([1.0, 1.0, 4.0, 4.0, 0.0, 0.0].as_ptr()));
    assert_eq!(dx, [0.0, 0.0, 1.0, 0.0, -1.0, 0.0]);
}

/// The output where all scores are equal, which is the mean of each row's `values`.
fn means<const N: usize>(attention: &ww_attention, device: &ww_device, values: &[f32]) -> [f32; N] {
    let plan =
        made(|out| ww_attention_plan(Some(attention), WW_PASS_FORWARD, WW_DTYPE_F32, WW_DTYPE_F32, Some(device), out));
    let (zeros, mut output) = ([0f32; 16], [f32::NAN; N]);
    let operands = ww_attention_operands {
        struct_size: size_of::<ww_attention_operands>() as u32,
        query: zeros.as_ptr().cast(),
        key: zeros.as_ptr().cast(),
        value: values.as_ptr().cast(),
        output: output.as_mut_ptr().cast(),
        ..unsafe { std::mem::zeroed() }
    };
    ok(unsafe { ww_attention_run(Some(&plan), &raw const operands, NULL, 0, NULL) });
    output
}

/// Attention of depth 1 on operands that lie anywhere.
fn unaligned(pattern: &ww_pattern) -> Box<ww_attention> {
    let mut attention = made(|out| ww_attention_create(Some(pattern), 1, out));
    (0..4).for_each(|operand| ok(ww_attention_set_alignment(Some(&mut attention), operand, 4)));
    attention
}

#[test]
fn a_mask_is_made_from_its_parameters() {
    let (device, struct_size) = (emulated(), size_of::<ww_mask>() as u32);
    let mask = ww_mask { struct_size, causal: 1, before: 0, after: 9, global_queries: 1, global_keys: 1, offset: 3 };
    let pattern = made(|out| unsafe { ww_pattern_create_mask(Some(&device), 2, 6, &raw const mask, out) });
    assert_eq!(means(&unaligned(&pattern), &device, &[1.0, 3.0, 5.0, 7.0, 21.0, 99.0]), [4.0, 11.0]);
    invalid(refused(|out| unsafe { ww_pattern_create_mask(Some(&device), 2, 6, ptr::null(), out) }), "`mask` is null");
}

#[test]
fn each_head_has_its_pattern_of_a_stack() {
    let (device, struct_size) = (emulated(), size_of::<ww_mask>() as u32);
    let mask = ww_mask { struct_size, causal: 1, before: 9, ..unsafe { std::mem::zeroed() } };
    let (causal, listed) =
        (made(|out| unsafe { ww_pattern_create_mask(Some(&device), 2, 3, &raw const mask, out) }), small(&device));
    let parts = [&raw const *causal, &raw const *listed, ptr::null()];
    let mut attention = unaligned(&made(|out| unsafe { ww_pattern_create_stack(parts.as_ptr(), 2, out) }));
    ok(ww_attention_set_heads(Some(&mut attention), 2, 2));
    assert_eq!(means(&attention, &device, &[1.0, 3.0, 5.0, 10.0, 30.0, 50.0]), [1.0, 2.0, 50.0, 30.0]);
    invalid(refused(|out| unsafe { ww_pattern_create_stack(parts.as_ptr(), 3, out) }), "`patterns[2]` is null");
}

#[test]
fn attention_gives_every_result_of_both_passes() {
    let device = emulated();
    let mut attention = made(|out| ww_attention_create(Some(&small(&device)), 8, out));
    ok(ww_attention_set_additive(Some(&mut attention), 0.5));
    ok(ww_attention_set_value_depth(Some(&mut attention), 1));
    ok(ww_attention_set_heads(Some(&mut attention), 2, 1));
    ok(ww_attention_set_scale(Some(&mut attention), 2.0));
    (0..4).for_each(|operand| ok(ww_attention_set_alignment(Some(&mut attention), operand, 4)));
    let mut set_strides = |operand, strides: &[usize]| unsafe {
        ww_attention_set_memory_strides(Some(&mut attention), operand, strides.as_ptr(), strides.len())
    };
    ok(set_strides(WW_ATTENTION_BIAS, &[0, 1]));
    ok(set_strides(WW_ATTENTION_WEIGHTS, &[1, 2]));
    ok(set_strides(WW_ATTENTION_OUTPUT, &[1, 2, 1]));
    invalid(set_strides(WW_ATTENTION_KEY, &[1, 2]), "there are 2 strides, but the operand has 3 axes");
    invalid(set_strides(10, &[1, 2, 1]), "10 is not a dense ww_attention_operand");

    // The bias evens out the two scores of row 1.
    let (q, k, v, bias, dy) = ([1f32; 4], [2f32, 0.0, 1.0], [8f32, 0.0, 16.0], [0f32, 0.0, 2.0], [1f32; 4]);
    let [mut y, mut log_sum_exp, mut weights, mut dq, mut dk, mut dv, mut db] = [[f32::NAN; 6]; 7];
    let inputs = ww_attention_operands {
        struct_size: size_of::<ww_attention_operands>() as u32,
        query: q.as_ptr().cast(),
        key: k.as_ptr().cast(),
        value: v.as_ptr().cast(),
        bias: bias.as_ptr().cast(),
        output: y.as_mut_ptr().cast(),
        log_sum_exp: log_sum_exp.as_mut_ptr(),
        ..unsafe { std::mem::zeroed() }
    };
    let run = |plan: &ww_plan, operands: ww_attention_operands| unsafe {
        ww_attention_run(Some(plan), &raw const operands, [u128::MAX; 2].as_mut_ptr().cast(), 32, NULL)
    };
    let (dtype, on) = (WW_DTYPE_F32, Some(&*device));
    let forward = made(|out| ww_attention_plan(Some(&attention), WW_PASS_FORWARD, dtype, dtype, on, out));
    ok(run(&forward, ww_attention_operands { weights: weights.as_mut_ptr(), ..inputs }));
    let ranking = made(|out| ww_attention_rank(Some(&attention), WW_PASS_BACKWARD, dtype, dtype, on, out));
    let gradients = ww_attention_operands {
        output_gradient: dy.as_ptr().cast(),
        query_gradient: dq.as_mut_ptr().cast(),
        key_gradient: dk.as_mut_ptr().cast(),
        value_gradient: dv.as_mut_ptr().cast(),
        bias_gradient: db.as_mut_ptr().cast(),
        ..inputs
    };
    ok(run(&made(|out| ww_ranking_plan(Some(&ranking), 0, out)), gradients));
    for (results, expected) in [
        (y, &[16.0, 16.0, 12.0, 12.0][..]),
        (weights, &[1.0, 1.0, 0.5, 0.5, 0.5, 0.5]),
        (dq, &[0.0; 4]),
        (dk, &[-8.0, 0.0, 8.0]),
        (dv, &[1.0, 0.0, 3.0]),
        (db, &[0.0, 0.0, -2.0, -2.0, 2.0, 2.0]),
    ] {
        assert!(results.iter().zip(expected).all(|(result, expected)| (result - expected).abs() < 1e-4), "{results:?}");
    }

    invalid(run(&forward, gradients), "the forward pass takes no query's gradient");
    ok(ww_attention_set_dropout(Some(&mut attention), 0.5));
    ok(ww_attention_set_workspace_limit(Some(&mut attention), 0));
    let dropping = made(|out| ww_attention_plan(Some(&attention), WW_PASS_FORWARD, dtype, dtype, on, out));
    invalid(run(&dropping, inputs), "needs a seed");
    ok(run(&dropping, ww_attention_operands { seed: &7, ..inputs }));
    ok(ww_attention_set_algorithm(Some(&mut attention), WW_ALGORITHM_TILES));
    let status = refused(|out| ww_attention_plan(Some(&attention), WW_PASS_FORWARD, dtype, dtype, on, out));
    fails(status, WW_UNSUPPORTED, "none of its kernels takes f32");
}
