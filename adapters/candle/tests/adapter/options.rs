//! The options that a layer gets through `configure`.

use std::time::Duration;

use candle_core::{Device, Module, Result, Tensor, Var};
use candle_nn::ops::softmax_last_dim;
use warpweft_candle::{Conv2d, ConvConfig, Precision};

use crate::support::{assert_close, assert_same, channels_last, integers, on_both_devices};

on_both_devices!(a_contiguous_output_suits_all_of_candle, tf32_rounds_only_if_allowed, each_pass_is_tuned_once);

fn a_contiguous_output_suits_all_of_candle(device: &Device) -> Result<()> {
    let (x, w) = (integers(&[2, 3, 5, 5], device)?, integers(&[4, 3, 2, 2], device)?);
    let layer = |w: &Tensor| Conv2d::new(w.clone(), None, Default::default()).configure(ConvConfig::contiguous);
    let (ours, theirs) = (layer(&w).forward(&channels_last(&x)?)?, x.conv2d(&w, 0, 1, 1, 1)?);
    assert_close(&softmax_last_dim(&ours)?, &softmax_last_dim(&theirs)?);
    let picked = Tensor::new(&[3u32, 0], device)?;
    assert_same(
        [&x, &w],
        [&|[x, w]| layer(w).forward(&channels_last(x)?)?.index_select(&picked, 1), &|[x, w]| {
            x.conv2d(w, 0, 1, 1, 1)?.index_select(&picked, 1)
        }],
    )
}

fn tf32_rounds_only_if_allowed(device: &Device) -> Result<()> {
    // TF32 keeps 10 bits of fraction, so it rounds these to 1. The layer is large enough for the tensor cores to win.
    let x = channels_last(&Tensor::full(1.0 + 2f32.powi(-12), (1, 64, 34, 34), device)?)?;
    let w = channels_last(&Tensor::ones((64, 64, 3, 3), x.dtype(), device)?)?;
    let layer = Conv2d::new(w, None, Default::default());
    let sums = |each: f32| Tensor::full(each * 64.0 * 9.0, (1, 64, 32, 32), device);
    assert_close(&layer.forward(&x)?, &sums(1.0 + 2f32.powi(-12))?);
    assert_close(&layer.configure(|it| it.precision(Precision::Tf32)).forward(&x)?, &sums(1.0)?);
    Ok(())
}

fn each_pass_is_tuned_once(device: &Device) -> Result<()> {
    let (x, w, folder) = (integers(&[1, 2, 4, 4], device)?, integers(&[2, 2, 2, 2], device)?, tempfile::tempdir()?);
    let layer = |w: &Tensor, budget| {
        Conv2d::new(w.clone(), None, Default::default()).configure(|it| it.tune(budget).tuning_cache(&folder))
    };
    let stored = || std::fs::read_dir(&folder).map(Iterator::count);
    let budget = Duration::from_millis(50);

    layer(Var::from_tensor(&w)?.as_tensor(), Duration::ZERO).forward(&x)?.sum_all()?.backward()?;
    assert_eq!(stored()?, 0);
    assert_same([&x, &w], [&|[x, w]| layer(w, budget).forward(x), &|[x, w]| x.conv2d(w, 0, 1, 1, 1)])?;
    assert_eq!(stored()?, 3);

    std::fs::read_dir(&folder)?.try_for_each(|entry| std::fs::remove_file(entry?.path()))?;
    layer(&w, budget).forward(&x)?;
    assert_eq!(stored()?, 0, "the plan was kept, so nothing is timed again");
    Ok(())
}
