//! Trains a small residual network to tell horizontal stripes from vertical ones. It needs no GPU.
//!
//! ```text
//! images → stem → first → second → head → scores
//!               ╰────────────╯ residual
//! ```
//!
//! The stem, the first and the second are each a convolution, and then batch normalisation fused with ReLU and any
//! residual. Epilogues do the rest: they sum the gradients where the two paths meet, and take each filter's step.

use warpweft::{
    Activation, Buffer, Conv, ConvEpilogue, ConvNorm, ConvNormPlan, ConvPlan, Device, Norm, NormExtras, NormPlan,
    Result, Stream,
};

const IMAGES: usize = 8;
const SIDE: usize = 6;
const CHANNELS: usize = 4;
const STEPS: usize = 30;
const RATE: f32 = 0.05;

/// A linear congruential generator.
struct Random(u32);

impl Random {
    /// The next number between -1 and 1.
    fn uniform(&mut self) -> f32 {
        self.0 = self.0.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        self.0.cast_signed() as f32 / i32::MAX as f32
    }
}

/// A convolution without a bias, and its filter.
struct Convolution {
    forward: ConvPlan<f32>,
    data_gradient: ConvPlan<f32>,
    filter_gradient: ConvPlan<f32>,
    filter: Buffer<f32>,
}

impl Convolution {
    fn new(stream: &Stream, conv: &Conv, random: &mut Random) -> Result<Self> {
        let (device, forward) = (stream.device(), conv.forward(stream.device())?);
        let bound = (forward.output_shape()[1] as f32 / forward.filter_len() as f32).sqrt();
        let filter = Vec::from_iter((0..forward.filter_len()).map(|_| bound * random.uniform()));
        Ok(Self {
            forward,
            data_gradient: conv.data_gradient(device)?,
            filter_gradient: conv.filter_gradient(device)?,
            filter: stream.upload(&filter)?,
        })
    }

    fn forward(&self, stream: &Stream, x: &Buffer<f32>) -> Result<Buffer<f32>> {
        let mut y = stream.zeros(self.forward.output_len())?;
        self.forward.run(stream, x, &self.filter, &mut y)?;
        Ok(y)
    }

    /// Adds the input's gradient to any `dx`, and then takes the filter's step.
    fn backward(
        &mut self,
        stream: &Stream,
        x: &Buffer<f32>,
        dy: &Buffer<f32>,
        dx: Option<&mut Buffer<f32>>,
    ) -> Result<()> {
        let add = ConvEpilogue::new().accumulate(1.0);
        if let Some(dx) = dx {
            self.data_gradient.run_fused(stream, dy, &self.filter, dx, add)?;
        }
        self.filter_gradient.run_fused(stream, x, dy, &mut self.filter, add.alpha((-RATE).into()))
    }
}

/// `relu(batch_norm(convolution(x)) + residual)`, with what its last forward pass left for the backward one.
struct Block {
    convolution: Convolution,
    forward: ConvNormPlan<f32>,
    backward: NormPlan<f32>,
    weight: Buffer<f32>,
    bias: Buffer<f32>,
    convolved: Buffer<f32>,
    mean: Buffer<f32>,
    inverse_deviation: Buffer<f32>,
    output: Buffer<f32>,
}

impl Block {
    fn new(stream: &Stream, inputs: usize, norm: &Norm, random: &mut Random) -> Result<Self> {
        let conv = Conv::new([IMAGES, inputs, SIDE, SIDE], [CHANNELS, inputs, 3, 3]).padding(1);
        Ok(Self {
            convolution: Convolution::new(stream, &conv, random)?,
            forward: ConvNorm::new(conv, norm.clone()).forward(stream.device())?,
            backward: norm.backward(stream.device())?,
            weight: stream.upload(&[1.0; CHANNELS])?,
            bias: stream.zeros(CHANNELS)?,
            convolved: features(stream)?,
            mean: stream.zeros(CHANNELS)?,
            inverse_deviation: stream.zeros(CHANNELS)?,
            output: features(stream)?,
        })
    }

    fn forward(&mut self, stream: &Stream, x: &Buffer<f32>, residual: Option<&Buffer<f32>>) -> Result<()> {
        let mut extras = NormExtras::new().weight(&self.weight).bias(&self.bias);
        if let Some(residual) = residual {
            extras = extras.residual(residual);
        }
        let extras = extras.save_statistics(&mut self.mean, &mut self.inverse_deviation);
        let convolved = (&mut self.convolved, ConvEpilogue::new());
        self.forward.run(stream, x, &self.convolution.filter, convolved, (&mut self.output, extras))
    }

    /// As [`Convolution::backward`]. If the block has a residual, it also stores that one's gradient.
    fn backward(
        &mut self,
        stream: &Stream,
        x: &Buffer<f32>,
        dy: &Buffer<f32>,
        dx: Option<&mut Buffer<f32>>,
        d_residual: Option<&mut Buffer<f32>>,
    ) -> Result<()> {
        let (mut d_convolved, mut d_weight, mut d_bias) =
            (features(stream)?, stream.zeros(CHANNELS)?, stream.zeros(CHANNELS)?);
        let mut extras = NormExtras::new()
            .weight(&self.weight)
            .bias(&self.bias)
            .saved_statistics(&self.mean, &self.inverse_deviation)
            .weight_gradient(&mut d_weight)
            .bias_gradient(&mut d_bias);
        if let Some(d_residual) = d_residual {
            extras = extras.output(&self.output).residual_gradient(d_residual);
        }
        self.backward.run_backward(stream, &self.convolved, dy, &mut d_convolved, extras)?;
        descend(stream, &mut self.weight, &d_weight)?;
        descend(stream, &mut self.bias, &d_bias)?;
        self.convolution.backward(stream, x, &d_convolved, dx)
    }
}

/// Zeros in the shape of a block's output.
fn features(stream: &Stream) -> Result<Buffer<f32>> {
    stream.zeros(IMAGES * CHANNELS * SIDE * SIDE)
}

/// One step of gradient descent for a few parameters, on the host.
fn descend(stream: &Stream, parameters: &mut Buffer<f32>, gradient: &Buffer<f32>) -> Result<()> {
    let pairs = stream.download(&*parameters)?.into_iter().zip(stream.download(gradient)?);
    stream.upload_into(&Vec::from_iter(pairs.map(|(value, gradient)| value - RATE * gradient)), parameters)
}

/// Noisy stripes of any phase, and their labels: 1 for horizontal, and -1 for vertical.
fn stripes(random: &mut Random) -> (Vec<f32>, Vec<f32>) {
    let labels = Vec::from_iter([1.0, -1.0].into_iter().cycle().take(IMAGES));
    let mut pixels = Vec::new();
    for &label in &labels {
        let phase = std::f32::consts::PI * random.uniform();
        let across = (0..SIDE * SIDE).map(|pixel| if label > 0.0 { pixel / SIDE } else { pixel % SIDE });
        pixels.extend(across.map(|position| (2.0 * position as f32 + phase).sin() + 0.25 * random.uniform()));
    }
    (pixels, labels)
}

/// The mean logistic loss, and its gradient.
fn logistic_loss(scores: &[f32], labels: &[f32]) -> (f32, Vec<f32>) {
    let (pairs, count) = (scores.iter().zip(labels), scores.len() as f32);
    let loss = pairs.clone().map(|(score, label)| (-score * label).exp().ln_1p() / count).sum();
    (loss, pairs.map(|(score, label)| -label / (1.0 + (score * label).exp()) / count).collect())
}

fn main() -> Result<()> {
    let stream = &Device::best()?.stream()?;
    let random = &mut Random(1);
    let norm = Norm::batch([IMAGES, CHANNELS, SIDE, SIDE]).activation(Activation::Relu);
    let mut stem = Block::new(stream, 1, &norm, random)?;
    let mut first = Block::new(stream, CHANNELS, &norm, random)?;
    let mut second = Block::new(stream, CHANNELS, &norm.residual(), random)?;
    // A filter as large as its input is a linear layer.
    let linear = Conv::new([IMAGES, CHANNELS, SIDE, SIDE], [1, CHANNELS, SIDE, SIDE]);
    let mut head = Convolution::new(stream, &linear, random)?;

    let mut losses = Vec::new();
    for step in 1..=STEPS {
        // Each batch is new, so the loss is that on images which the network has not seen.
        let (pixels, labels) = stripes(random);
        let images = stream.upload(&pixels)?;
        stem.forward(stream, &images, None)?;
        first.forward(stream, &stem.output, None)?;
        second.forward(stream, &first.output, Some(&stem.output))?;
        let (loss, d_scores) = logistic_loss(&stream.download(&head.forward(stream, &second.output)?)?, &labels);
        println!("step {step:2}: loss {loss:.3}");
        losses.push(loss);

        let (mut d_second, mut d_first, mut d_stem) = (features(stream)?, features(stream)?, features(stream)?);
        head.backward(stream, &second.output, &stream.upload(&d_scores)?, Some(&mut d_second))?;
        second.backward(stream, &first.output, &d_second, Some(&mut d_first), Some(&mut d_stem))?;
        first.backward(stream, &stem.output, &d_first, Some(&mut d_stem), None)?;
        stem.backward(stream, &images, &d_stem, None, None)?;
    }
    assert!(losses[STEPS - 1] < losses[0] / 4.0, "the loss did not fall to a quarter: {losses:?}");
    Ok(())
}
