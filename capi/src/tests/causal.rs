//! Causal convolution.

use super::*;
use crate::causal::*;

fn no_operands() -> ww_causal_operands {
    ww_causal_operands { struct_size: size_of::<ww_causal_operands>() as u32, ..unsafe { std::mem::zeroed() } }
}

/// The sequences [1, 2] and [3, 4, 5] under the filter [10, 1].
fn run(pass: ww_pass, slots: usize, operands: ww_causal_operands) -> ww_status {
    let mut causal = made(|out| ww_causal_create(1, 1, 5, 2, out));
    ok(ww_causal_set_packed(Some(&mut causal), 2));
    ok(ww_causal_set_states(Some(&mut causal), slots));
    ok(ww_causal_set_alignment(Some(&mut causal), 4));
    ok(unsafe { ww_causal_set_memory_strides(Some(&mut causal), WW_OPERAND_INPUT, [0, 0, 2].as_ptr(), 3) });
    ok(unsafe { ww_causal_set_memory_strides(Some(&mut causal), WW_OPERAND_INPUT_GRADIENT, [0, 0, 1].as_ptr(), 3) });
    let plan = made(|out| ww_causal_plan(Some(&causal), pass, WW_DTYPE_F32, WW_DTYPE_F32, Some(&emulated()), out));
    let (x, w, offsets) = ([1f32, 0.0, 2.0, 0.0, 3.0, 0.0, 4.0, 0.0, 5.0], [10f32, 1.0], [0, 2, 5]);
    let (input, filter, mut workspace) = (x.as_ptr().cast(), w.as_ptr().cast(), [u128::MAX; 64]);
    let operands = ww_causal_operands { input, filter, offsets: offsets.as_ptr(), ..operands };
    unsafe { ww_causal_run(Some(&plan), &raw const operands, workspace.as_mut_ptr().cast(), 1024, ptr::null_mut()) }
}

#[test]
fn states_are_updated_in_their_slots() {
    let (mut y, mut state, from, to) = ([f32::NAN; 5], [7f32, 8.0, 9.0], [2, -1], [2, 0]);
    let (output, final_state) = (y.as_mut_ptr().cast(), state.as_mut_ptr().cast());
    let operands = ww_causal_operands { output, final_state, initial_state: final_state, ..no_operands() };
    ok(run(
        WW_PASS_FORWARD,
        3,
        ww_causal_operands { initial_slots: from.as_ptr(), final_slots: to.as_ptr(), ..operands },
    ));
    assert_eq!((y, state), ([91.0, 12.0, 3.0, 34.0, 45.0], [5.0, 8.0, 2.0]));
    invalid(run(WW_PASS_BACKWARD, 2, operands), "the output is given, but the plan is of the backward pass");
    invalid(run(WW_PASS_FORWARD, 3, ww_causal_operands { struct_size: 0, ..operands }), "use its initialiser");
}

#[test]
fn one_run_gives_every_gradient() {
    let (dy, state, of_final) = ([1f32; 5], [7f32, 9.0], [100f32, 200.0]);
    let (mut dx, mut dw, mut db, mut of_state) = ([f32::NAN; 5], [f32::NAN; 2], [f32::NAN], [f32::NAN; 2]);
    let operands = ww_causal_operands {
        initial_state: state.as_ptr().cast(),
        output_gradient: dy.as_ptr().cast(),
        final_state_gradient: of_final.as_ptr().cast(),
        input_gradient: dx.as_mut_ptr().cast(),
        filter_gradient: dw.as_mut_ptr().cast(),
        bias_gradient: db.as_mut_ptr().cast(),
        initial_state_gradient: of_state.as_mut_ptr().cast(),
        ..no_operands()
    };
    ok(run(WW_PASS_BACKWARD, 2, operands));
    assert_eq!((dx, dw, db, of_state), ([11.0, 101.0, 11.0, 11.0, 201.0], [24.0, 15.0], [5.0], [10.0; 2]));
}
