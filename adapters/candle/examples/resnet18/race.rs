//! Times warpweft's layers beside candle's own.

use std::time::{Duration, Instant};

use candle_core::{Module, Result, Tensor};
use candle_nn::{Conv2d, Conv2dConfig, VarBuilder};

use crate::model::ResNet18;

const ROUNDS: usize = 9;

/// Races the model on so many copies of an image, and one of MobileNetV2's depthwise layers at that batch size.
pub fn run(weights: &VarBuilder<'_>, image: &Tensor, batch: usize) -> Result<()> {
    let models = (ResNet18::<Conv2d>::load(weights)?, ResNet18::<warpweft_candle::Conv2d>::load(weights)?);
    race("ResNet-18", [&models.0, &models.1], &image.repeat((batch, 1, 1, 1))?)?;

    let (channels, random) = (144, |shape: &[usize]| Tensor::randn(0f32, 1.0, shape, image.device()));
    let config = Conv2dConfig { padding: 1, groups: channels, ..Default::default() };
    let layer = Conv2d::new(random(&[channels, 1, 3, 3])?, None, config);
    race(
        "depthwise 3x3, 144x56x56",
        [&layer, &warpweft_candle::Conv2d::from(layer.clone())],
        &random(&[batch, channels, 56, 56])?,
    )
}

/// Prints the median wall times of candle's and of ours, which take turns, from an idle device until it is idle again.
fn race(name: &str, contenders: [&dyn Module; 2], input: &Tensor) -> Result<()> {
    let mut times = [[Duration::ZERO; ROUNDS]; 2];
    for round in 0..ROUNDS {
        for (times, contender) in times.iter_mut().zip(contenders) {
            input.device().synchronize()?;
            let start = Instant::now();
            contender.forward(input)?.device().synchronize()?;
            times[round] = start.elapsed();
        }
    }
    let [candle, ours] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
    println!("{name}: candle {candle:.2?}, warpweft {ours:.2?}, {:.1}x", candle.div_duration_f64(ours));
    Ok(())
}
