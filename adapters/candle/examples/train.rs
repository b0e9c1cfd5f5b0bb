//! Trains a small network, whose convolutions and their gradients all run on warpweft, to tell the direction of stripes.

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Module, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, linear, loss};
use warpweft_candle::{Conv2dConfig, conv2d};

const SIDE: usize = 10;
const BATCH: usize = 12;
const STEPS: usize = 40;
/// How far a step down and a step to the right go across the stripes of each class.
const DIRECTIONS: [[f32; 2]; 3] = [[1.0, 0.0], [0.0, 1.0], [0.7, 0.7]];

/// Noisy images of stripes, and their classes.
fn batch(random: &mut fastrand::Rng, device: &Device) -> Result<(Tensor, Tensor)> {
    let classes: Vec<_> = (0..BATCH).map(|image| (image % DIRECTIONS.len()) as u32).collect();
    let mut pixels = Vec::new();
    for &class in &classes {
        let ([down, across], phase) = (DIRECTIONS[class as usize], 6.3 * random.f32());
        let wave = |i: usize| (phase + 1.5 * (down * (i / SIDE) as f32 + across * (i % SIDE) as f32)).sin();
        pixels.extend((0..SIDE * SIDE).map(|i| wave(i) + random.f32() - 0.5));
    }
    Ok((Tensor::from_vec(pixels, (BATCH, 1, SIDE, SIDE), device)?, Tensor::new(classes, device)?))
}

fn main() -> Result<()> {
    let (device, weights, mut random) = (Device::cuda_if_available(0)?, VarMap::new(), fastrand::Rng::with_seed(1));
    let builder = VarBuilder::from_varmap(&weights, DType::F32, &device);
    let first = conv2d(1, 8, 3, Conv2dConfig::default(), builder.pp("first"))?;
    let second = conv2d(8, 8, 3, Conv2dConfig { stride: 2, ..Default::default() }, builder.pp("second"))?;
    let head = linear(8, DIRECTIONS.len(), builder.pp("head"))?;
    let mut optimizer = AdamW::new_lr(weights.all_vars(), 0.02)?;

    let mut losses = Vec::new();
    for step in 0..=STEPS {
        let (images, classes) = batch(&mut random, &device)?;
        let features = second.forward(&first.forward(&images)?.relu()?)?.relu()?.flatten_from(2)?.mean(D::Minus1)?;
        let loss = loss::cross_entropy(&head.forward(&features)?, &classes)?;
        optimizer.backward_step(&loss)?;
        losses.push(loss.to_scalar::<f32>()?);
        if step % 10 == 0 {
            println!("step {step:2}: loss {:.4}", losses[step]);
        }
    }
    ensure!(losses[STEPS] < losses[0] / 2.0, "the loss did not halve");
    Ok(())
}
