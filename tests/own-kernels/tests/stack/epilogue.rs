//! A user's function in a convolution gives what it gives after the plain one, by whichever way the plan applies it.

use std::collections::HashSet;

use warpweft::{
    Activation, Algorithm, Conv, ConvCandidate, ConvEpilogue, ConvPlan, DType, Device, Layout, Module, PaddingMode,
    Pass, Result, Tier, f16,
};

use crate::{Bench, assert_says, on_both_back_ends};

on_both_back_ends!(default_plans_are_right, each_kind_of_candidate_is_right);

const FUSED: &str = "bend fused";
const OWN_PASS: &str = "bend in a pass of its own";

fn bent(conv: &Conv, module: &Module) -> Result<ConvPlan<f16>> {
    // SAFETY: the function is only arithmetic, and every module here has its PTX.
    unsafe { conv.forward_with(module, kernels::bend) }
}

fn bent_candidate(candidate: &ConvCandidate, module: &Module) -> Result<ConvPlan<f16>> {
    // SAFETY: as above.
    unsafe { candidate.plan_with(module, kernels::bend) }
}

/// Layers of each kind, in both layouts.
fn layers() -> impl Iterator<Item = Conv> {
    let layers = [
        Conv::new([2, 64, 150], [96, 64, 3]).padding(1),
        Conv::new([2, 32, 9, 11], [200, 32, 1, 1]),
        Conv::new([1, 64, 20, 20], [37, 64, 3, 3]).stride(2),
        Conv::new([2, 128, 100], [128, 64, 3]).groups(2).dilation(2),
        Conv::new([2, 64, 150], [64, 64, 3]).padding(1).padding_mode(PaddingMode::Reflect),
        Conv::new([2, 64, 96], [64, 32, 8]).transposed().stride(4).padding(2),
        Conv::new([2, 64, 16, 16], [64, 64, 3, 3]).transposed().stride(2).padding(1).output_padding(1),
        Conv::new([2, 64, 9, 9], [64, 16, 3, 3]).groups(4),
        Conv::new([2, 24, 7, 9], [24, 1, 3, 3]).groups(24),
        Conv::new([1, 3, 4, 5, 6], [1, 3, 2, 2, 2]),
        Conv::new([0, 8, 5], [8, 8, 1]),
    ];
    layers
        .into_iter()
        .flat_map(|conv| [Layout::ChannelsLast, Layout::ChannelsFirst].map(|layout| conv.clone().layout(layout)))
}

/// Checks a layer's plan on small integers, so exactly, and returns its description.
fn check(Bench { stream, module }: &Bench, conv: &Conv, plan: &ConvPlan<f16>) -> Result<String> {
    let (plain, mut random) = (conv.forward::<f16>(module.device())?, fastrand::Rng::with_seed(1));
    let (len, channels) = (plan.output_len(), plan.output_shape()[1]);
    let mut integers = |len: usize| (0..len).map(|_| f16::from(random.i8(-1..=1))).collect::<Vec<_>>();
    let (x, w) = (stream.upload(&integers(plan.input_len()))?, stream.upload(&integers(plan.filter_len()))?);
    let (bias, residual) = (stream.upload(&integers(channels))?, integers(len));
    let parameters: Vec<_> = (0..channels).flat_map(|c| [(c % 5) as f32 - 2.0, -((c % 11) as f32)]).collect();
    let (table, added) = (stream.upload(&parameters)?, stream.upload(&residual)?);
    let [mut y, mut saved, mut sums, mut channel_of] = [(); 4].map(|()| stream.upload(&vec![f16::NAN; len]).unwrap());

    // A layer of zeros whose bias counts the channels tells each element's channel, in any layout.
    let numbers = stream.upload(&(0..channels).map(|c| f16::from_f32(c as f32)).collect::<Vec<_>>())?;
    plain.run_fused(stream, &x, &w, &mut channel_of, ConvEpilogue::new().alpha(0.0).bias(&numbers))?;
    let channel_of = stream.download(&channel_of)?;

    let (biased, with_residual) =
        (ConvEpilogue::new().bias(&bias), ConvEpilogue::new().bias(&bias).residual(2.0, &added));
    for (before, epilogue, after) in [
        (ConvEpilogue::new(), ConvEpilogue::new(), 0.0),
        (with_residual.scale(&bias), with_residual.scale(&bias), 0.0),
        (biased, with_residual.residual_last(), 2.0),
    ] {
        plain.run_fused(stream, &x, &w, &mut sums, before)?;
        plan.run_saving(stream, &x, &w, &mut y, &mut saved, epilogue.parameters(&table))?;
        let sums = stream.download(&sums)?;
        let expected = (0..len).map(|i| {
            let own = &parameters[2 * channel_of[i].to_f32() as usize..];
            f16::from_f32((own[0] * sums[i].to_f32()).max(own[1]) + 1.0 + after * residual[i].to_f32())
        });
        assert!(stream.download(&y)? == expected.collect::<Vec<_>>(), "{conv:?} is wrong with {plan}");
        assert!(stream.download(&saved)? == sums, "{conv:?} saves other sums with {plan}");
    }
    Ok(plan.to_string())
}

fn default_plans_are_right(bench: &Bench) -> Result<()> {
    for (tier, fused) in
        [(Tier::Sm90a, "conv_hopper"), (Tier::Sm80, "conv_ampere"), (Tier::Sm75, "conv_turing"), (Tier::Sm70, "")]
    {
        // On few multiprocessors, small layers get the plans of large ones.
        let device = bench.module.device().clone().with_max_tier(tier).with_max_multiprocessors(2.try_into().unwrap());
        let bench = &Bench::on(&device);
        let plans = layers().map(|conv| check(bench, &conv, &bent(&conv, &bench.module)?));
        let plans = plans.collect::<Result<Vec<_>>>()?;
        assert!(has(&plans, ["conv_depthwise", OWN_PASS]), "{plans:#?}");
        assert_eq!(has(&plans, [fused, FUSED]), tier != Tier::Sm70, "{plans:#?}");
    }
    Ok(())
}

/// Checks a candidate for each kernel and each clause that descriptions have, in either way of applying the function.
fn each_kind_of_candidate_is_right(bench @ Bench { module, .. }: &Bench) -> Result<()> {
    let (mut seen, mut plans) = (HashSet::new(), Vec::new());
    for conv in layers() {
        let ranking = conv.rank(Pass::Forward, DType::F16, DType::F16, module.device())?;
        // Winograd's sums are not exact.
        for candidate in ranking.candidates().iter().filter(|it| it.algorithm() != Algorithm::Winograd) {
            let plan = bent_candidate(candidate, module)?;
            let description = plan.to_string();
            let (kernel, clauses) = description.split_once([':', ',']).unwrap();
            let is_fused = clauses.ends_with(FUSED);
            let kinds = clauses
                .split(',')
                .map(|clause| clause.replace(char::is_numeric, ""))
                .chain(is_fused.then(|| kernel.into()));
            if kinds.filter(|kind| seen.insert((is_fused, kind.clone()))).count() > 0 {
                plans.push(check(bench, &conv, &plan)?);
            }
        }
    }
    for words in
        [["input padded", FUSED], ["phases interleaved", FUSED], ["groups merged", FUSED], ["in a cluster", OWN_PASS]]
    {
        assert!(has(&plans, words), "no {words:?} in {plans:#?}");
    }
    assert!(!has(&plans, ["in a cluster", FUSED]), "{plans:#?}");
    Ok(())
}

fn has(plans: &[String], words: [&str; 2]) -> bool {
    plans.iter().any(|plan| words.iter().all(|word| plan.contains(word)))
}

#[test]
fn a_bad_run_is_refused() -> Result<()> {
    let Bench { stream, module } = &Bench::emulated("sm_90");
    let conv = Conv::new([1, 8, 5], [4, 8, 1]);
    let (plan, plain) = (bent(&conv, module)?, conv.forward::<f16>(module.device())?);
    let (x, w, mut y, table) = (stream.zeros(40)?, stream.zeros(32)?, stream.zeros(20)?, stream.zeros(8)?);
    let right = ConvEpilogue::new().parameters(&table);
    for (plan, epilogue, words) in [
        (&plan, ConvEpilogue::new(), "the table of parameters is null"),
        (&plan, ConvEpilogue::new().parameters(table.view(..4)?), "has 4 elements, but the plan needs 8"),
        (&plan, right.activation(Activation::Relu), "the activation is Relu, but the plan has bend in its place"),
        (&plan, right.accumulate(1.0).residual_last(), "cannot be the output itself"),
        (&plain, right, "only a plan from `forward_with`"),
    ] {
        assert_says(plan.run_fused(stream, &x, &w, &mut y, epilogue).unwrap_err(), &[words]);
    }
    let gradient = conv.data_gradient::<f16>(module.device())?;
    assert_says(bent_candidate(gradient.candidate(), module).unwrap_err(), &["only a forward pass"]);
    Ok(())
}

#[test]
fn ptx_for_another_version_is_refused() -> Result<()> {
    let older =
        warpweft_own_kernels::PTX.replace(&format!("signature={}", kernels::bend().pointwise.signature), "signature=1");
    let module = Module::from_ptx(&Device::emulated("sm_90".parse()?), &older)?;
    let error = bent(&Conv::new([8, 64, 500], [64, 64, 3]), &module).unwrap_err();
    assert_says(error, &["for another version of warpweft"]);
    Ok(())
}
