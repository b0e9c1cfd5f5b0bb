//! ResNet-18 for inference, with the weight names of timm and torchvision, on any kind of convolution layer `C`.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::{Conv2d, Conv2dConfig, Linear, VarBuilder, batch_norm, conv2d_no_bias, linear};

pub struct ResNet18<C> {
    stem: C,
    blocks: Vec<Block<C>>,
    head: Linear,
}

struct Block<C> {
    first: C,
    second: C,
    shortcut: Option<C>,
}

/// A convolution with the batch norm after it folded in.
fn folded<C: From<Conv2d>>(
    [inputs, outputs]: [usize; 2],
    taps: usize,
    stride: usize,
    [conv, norm]: [VarBuilder<'_>; 2],
) -> Result<C> {
    let config = Conv2dConfig { stride, padding: taps / 2, ..Default::default() };
    conv2d_no_bias(inputs, outputs, taps, config, conv)?.absorb_bn(&batch_norm(outputs, 1e-5, norm)?).map(C::from)
}

impl<C: From<Conv2d>> ResNet18<C> {
    pub fn load(weights: &VarBuilder<'_>) -> Result<Self> {
        let (mut blocks, mut inputs) = (Vec::new(), 64);
        for (stage, index) in (0..4).flat_map(|stage| [(stage, 0), (stage, 1)]) {
            let named = |names: [&str; 2]| names.map(|name| weights.pp(format!("layer{}.{index}.{name}", stage + 1)));
            let outputs = 64 << stage;
            let stride = outputs / inputs;
            blocks.push(Block {
                first: folded([inputs, outputs], 3, stride, named(["conv1", "bn1"]))?,
                second: folded([outputs, outputs], 3, 1, named(["conv2", "bn2"]))?,
                shortcut: (stride > 1)
                    .then(|| folded([inputs, outputs], 1, stride, named(["downsample.0", "downsample.1"])))
                    .transpose()?,
            });
            inputs = outputs;
        }
        let stem = folded([3, 64], 7, 2, ["conv1", "bn1"].map(|name| weights.pp(name)))?;
        Ok(Self { stem, blocks, head: linear(inputs, 1000, weights.pp("fc"))? })
    }
}

impl<C: Module> Module for ResNet18<C> {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        // After a ReLU, zeros are as good a padding for a maximum as any.
        let padded = self.stem.forward(images)?.relu()?.pad_with_zeros(2, 1, 1)?.pad_with_zeros(3, 1, 1)?;
        let mut features = padded.max_pool2d_with_stride(3, 2)?;
        for Block { first, second, shortcut } in &self.blocks {
            let residual = shortcut.as_ref().map_or(Ok(features.clone()), |layer| layer.forward(&features))?;
            features = (second.forward(&first.forward(&features)?.relu()?)? + residual)?.relu()?;
        }
        self.head.forward(&features.flatten_from(2)?.mean(D::Minus1)?)
    }
}
