//! Classifies a photograph with ResNet-18, with every convolution on warpweft.

mod model;
mod race;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{VarBuilder, ops::softmax};
use clap::Parser;
use image::imageops::FilterType;

use self::model::ResNet18;

/// The side of the model's input, and of the square that it is the middle of.
const SIDES: [u32; 2] = [224, 235];
const MEANS: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATIONS: [f32; 3] = [0.229, 0.224, 0.225];

/// Classifies a photograph with ResNet-18, with every convolution on warpweft
#[derive(Parser)]
struct Options {
    /// model.safetensors of timm/resnet18.a1_in1k
    weights: PathBuf,
    /// A JPEG or PNG file
    photograph: PathBuf,
    /// A config.json whose `id2label` names ImageNet's classes
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// Writes the model's input and its logits to this .npz file
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Also times the model and a depthwise layer at this batch size, beside candle's own convolution
    #[arg(long, value_name = "BATCH")]
    race: Option<usize>,
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// The middle of a photograph, normalised as in training, as a batch of one.
fn prepare(path: &Path, device: &Device) -> Result<Tensor> {
    let ([side, square], bytes) = (SIDES, read(path)?);
    let photograph =
        image::load_from_memory(&bytes).with_context(|| format!("{} is no JPEG or PNG", path.display()))?;
    let margin = (square - side) / 2;
    let pixels = photograph.resize_to_fill(square, square, FilterType::CatmullRom).crop_imm(margin, margin, side, side);
    let normalised = pixels.to_rgb8().into_raw().into_iter().zip((0..3).cycle());
    let normalised = normalised.map(|(value, colour)| (f32::from(value) / 255.0 - MEANS[colour]) / DEVIATIONS[colour]);
    let side = side as usize;
    Ok(Tensor::from_iter(normalised, device)?.reshape((1, side, side, 3))?.permute((0, 3, 1, 2))?.contiguous()?)
}

fn main() -> Result<()> {
    let (options, device) = (Options::parse(), Device::cuda_if_available(0)?);
    let labels: serde_json::Value = match &options.labels {
        Some(path) => {
            serde_json::from_slice(&read(path)?).with_context(|| format!("{} is not JSON", path.display()))?
        }
        None => serde_json::Value::Null,
    };
    let weights = VarBuilder::from_buffered_safetensors(read(&options.weights)?, DType::F32, &device)
        .with_context(|| format!("{} is no safetensors file", options.weights.display()))?;
    let image = prepare(&options.photograph, &device)?;
    if device.is_cpu() {
        eprintln!("Without a GPU and the `cuda` feature, this runs on the emulator, which takes a few minutes.");
    }

    let logits = ResNet18::<warpweft_candle::Conv2d>::load(&weights)?.forward(&image)?;
    let mut classes: Vec<_> = softmax(&logits, 1)?.flatten_all()?.to_vec1::<f32>()?.into_iter().enumerate().collect();
    classes.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (class, probability) in &classes[..5] {
        let name = labels["id2label"][class.to_string()].as_str().unwrap_or_default();
        println!("{:5.1}%  class {class:3}  {name}", 100.0 * probability);
    }
    if let Some(path) = &options.save {
        Tensor::write_npz(&[("image", &image), ("logits", &logits)], path)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(options.race.map_or(Ok(()), |batch| race::run(&weights, &image, batch))?)
}
