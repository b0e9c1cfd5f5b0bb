//! What a plan says when it is far slower than its problem deserves.
#![cfg(feature = "emulator")]

use warpweft::{Algorithm, Arch, CausalConv, CausalPass, Conv, DType, Device, Pass};

fn warning(conv: &Conv, pass: Pass, dtype: DType) -> Option<String> {
    conv.plan_untyped(pass, dtype, dtype, &Device::emulated(Arch::Sm90)).unwrap().warning()
}

fn layer() -> Conv {
    Conv::new([32, 256, 56, 56], [256, 256, 3, 3]).padding(1)
}

#[track_caller]
fn assert_says(warning: Option<String>, clauses: &[&str]) {
    let warning = warning.expect("there is a warning");
    assert!(clauses.iter().all(|clause| warning.contains(clause)), "{warning}");
}

#[test]
fn a_fast_plan_and_a_small_problem_have_none() {
    assert_eq!(warning(&layer(), Pass::Filter, DType::Bf16), None);
    let small = Conv::new([1, 64, 8, 8], [64, 64, 3, 3]).algorithm(Algorithm::Direct);
    assert_eq!(warning(&small, Pass::Forward, DType::Bf16), None);
}

#[test]
fn the_general_kernel_names_the_change_that_helps() {
    let general = "this plan runs on the general kernel";
    let cramped = warning(&layer().workspace_limit(0), Pass::Filter, DType::Bf16);
    assert_says(cramped, &[general, "with a workspace limit of"]);
    let forced = warning(&layer().algorithm(Algorithm::Direct), Pass::Forward, DType::Bf16);
    assert_says(forced, &[general, "with any algorithm allowed it would take"]);
    let depthwise = Conv::new([128, 96, 56, 56], [96, 1, 7, 7]).groups(96);
    assert_says(warning(&depthwise, Pass::Forward, DType::F64), &[general, "in f32 it would take"]);
}

#[test]
fn the_limit_that_a_warning_names_is_enough() {
    let text = warning(&layer().workspace_limit(0), Pass::Forward, DType::Bf16).unwrap();
    let mebibytes: usize = text.split("limit of ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert_eq!(warning(&layer().workspace_limit(mebibytes << 20), Pass::Forward, DType::Bf16), None, "{text}");
}

#[test]
fn a_candidate_that_was_picked_points_to_the_default() {
    let ranking = layer().rank(Pass::Forward, DType::F16, DType::F16, &Device::emulated(Arch::Sm90)).unwrap();
    let general = ranking.candidates().iter().find(|candidate| candidate.to_string().starts_with("conv_direct"));
    assert_says(general.unwrap().warning(), &["as the default choice it would take"]);
}

#[test]
fn where_nothing_helps_the_other_kernels_say_why() {
    let conv = Conv::new([8, 64, 1 << 20], [64, 64, 64]).stride(1 << 16);
    assert_says(warning(&conv, Pass::Data, DType::F32), &["conv_fma declines, as the stride is 65536"]);
}

#[test]
fn a_large_causal_plan_on_the_general_kernels_says_why() {
    let warning = |conv: CausalConv, pass| {
        conv.plan_untyped(pass, DType::Bf16, DType::Bf16, &Device::emulated(Arch::Sm90)).unwrap().warning()
    };
    let large = |width| CausalConv::new([64, 5120, 4096], width);
    for pass in [CausalPass::Forward, CausalPass::Backward] {
        assert_eq!(warning(large(4), pass), None);
        assert_eq!(warning(CausalConv::new([1, 64, 100], 5), pass), None);
        assert_says(warning(large(5), pass), &["runs on the general kernel", "it takes at most 4 taps"]);
        assert_says(warning(large(4).dilation(2), pass), &["it takes no dilation"]);
    }
    assert_says(warning(large(4).workspace_limit(0), CausalPass::Backward), &["with a workspace limit of"]);
}
