//! Gradients of gradients, against those of candle's own operations.

use std::env;
use std::process::Command;

use candle_core::{DType, Device, Result, Tensor, Var};
use warpweft_candle::{Activation, ConvConfig, PaddingMode, Pattern, conv};

use crate::epilogue::{Block, operands};
use crate::support::{ACTIVATIONS, Function, assert_same, channels_last, on_both_devices, per_plane, reals};

on_both_devices!(match_candles);

/// Unless this variable is set, candle cuts each gradient off from its history.
const KEEP_HISTORY: &str = "CANDLE_GRAD_DO_NOT_DETACH";

fn match_candles(device: &Device) -> Result<()> {
    if env::var_os(KEEP_HISTORY).is_some_and(|value| value == "1") {
        convolutions(device)?;
        epilogues(device)?;
        return sparse_products(device);
    }
    let (x, w) = (Var::ones((1, 1, 2), DType::F32, device)?, Var::ones((1, 1, 1), DType::F32, device)?);
    let of_input = conv(&x, &w, None, &ConvConfig::new())?.backward()?.remove(&x).unwrap();
    let refusal = of_input.backward().unwrap_err().to_string();
    assert!(refusal.contains(KEEP_HISTORY), "{refusal}");

    // Setting a variable is unsound while other tests run, so this one runs again in a process of its own.
    let name = format!("second_derivatives::match_candles::{}", if device.is_cpu() { "emulator" } else { "gpu" });
    let run = Command::new(env::current_exe()?)
        .args([&name, "--exact", "--include-ignored"])
        .env(KEEP_HISTORY, "1")
        .output()?;
    let report = String::from_utf8_lossy(&run.stdout);
    assert!(run.status.success() && report.contains(" 1 passed"), "{report}");
    Ok(())
}

/// Checks that the gradients of two functions' sums of squares agree, and so do the gradients of those.
#[track_caller]
fn assert_same_twice<const N: usize>(tensors: [&Tensor; N], [ours, theirs]: [Function<'_, N>; 2]) -> Result<()> {
    let gradients = |function: Function<'_, N>, variables: [&Tensor; N]| {
        let all = function(variables)?.sqr()?.sum_all()?.backward()?;
        Tensor::cat(&variables.map(|variable| all.get(variable).unwrap().flatten_all().unwrap()), 0)
    };
    assert_same(tensors, [&|variables| gradients(ours, variables), &|variables| gradients(theirs, variables)])
}

fn convolutions(device: &Device) -> Result<()> {
    let (x, w, bias) = (reals(&[2, 4, 5, 5], 1, device)?, reals(&[6, 2, 3, 3], 2, device)?, reals(&[6], 3, device)?);
    let config = ConvConfig::new().stride(2).padding(1).groups(2).padding_mode(PaddingMode::Replicate);
    let theirs = |[x, w, bias]: [&Tensor; 3]| {
        x.pad_with_same(2, 1, 1)?.pad_with_same(3, 1, 1)?.conv2d(w, 0, 2, 1, 2)?.broadcast_add(&per_plane(bias)?)
    };
    assert_same_twice([&x, &w, &bias], [&|[x, w, bias]| conv(x, w, Some(bias), &config), &theirs])?;
    assert_same_twice([&x, &w, &bias], [&|[x, w, bias]| conv(&channels_last(x)?, w, Some(bias), &config), &theirs])?;

    let (w, config) = (reals(&[4, 3, 2, 2], 4, device)?, ConvConfig::new().transposed());
    assert_same_twice([&x, &w], [&|[x, w]| conv(x, w, None, &config), &|[x, w]| x.conv_transpose2d(w, 0, 0, 1, 1)])
}

fn epilogues(device: &Device) -> Result<()> {
    let operands = operands(device)?;
    for block in ACTIVATIONS.map(|(activation, slope)| Block(activation, slope, false)) {
        assert_same_twice(operands.each_ref(), [&|all| block.fused(all), &|all| block.separate(all)])?;
    }
    let ([x, w, scale, bias, residual], block) = (&operands, Block(Activation::Sigmoid, None, true));
    let last =
        |[x, w, scale, bias, residual]: [&Tensor; 5]| block.fused([&channels_last(x)?, w, scale, bias, residual]);
    for bias in [bias, &reals(&[2, 4], 6, device)?] {
        assert_same_twice([x, w, scale, bias, residual], [&last, &|all| block.separate(all)])?;
    }
    Ok(())
}

fn sparse_products(device: &Device) -> Result<()> {
    let (rows, columns) = (Tensor::new(&[0u32, 0, 2, 2], device)?, Tensor::new(&[3u32, 1, 0, 3], device)?);
    let pattern = Pattern::coo([3, 4], &rows, &columns)?;
    let mask = Tensor::new(&[[0.0, 1.0, 0.0, 1.0], [0.0; 4], [1.0, 0.0, 0.0, 1.0]], device)?.to_dtype(DType::F32)?;
    let [a, b] = [3, 4].map(|rows| reals(&[rows, 4], 1, device).unwrap().to_dtype(mask.dtype()).unwrap());
    assert_same_twice(
        [&a, &b],
        [&|[a, b]| pattern.spmm(&pattern.sddmm(a, b)?, b), &|[a, b]| (a.matmul(&b.t()?)? * &mask)?.matmul(b)],
    )
}
