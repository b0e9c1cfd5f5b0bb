//! Learns to score a graph's edges. Each node has an embedding, which is mixed with its neighbours', and an edge's score
//! is the dot product of its two ends: an SpMM, and then an SDDMM.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{AdamW, Optimizer};
use warpweft_candle::Pattern;

const NODES: u32 = 120;
const COMMUNITIES: u32 = 4;
const DEPTH: usize = 8;
const STEPS: usize = 40;

/// Random pairs of nodes. Every other one is an edge, which joins two nodes of one community.
struct Pairs {
    all: Pattern,
    edges: Pattern,
    is_edge: Tensor,
}

impl Pairs {
    fn random(count: u32, random: &mut fastrand::Rng, device: &Device) -> Result<Self> {
        let mut pair = |index: u32| {
            let (node, shift) =
                (random.u32(..NODES), if index.is_multiple_of(2) { 0 } else { random.u32(1..COMMUNITIES) });
            (node, (node + shift + COMMUNITIES * random.u32(1..NODES / COMMUNITIES)) % NODES)
        };
        let pairs: Vec<_> = (0..count).map(&mut pair).collect();
        let pattern = |step: usize| {
            let (from, to): (Vec<_>, Vec<_>) = pairs.iter().copied().step_by(step).unzip();
            Pattern::coo([NODES as usize; 2], &Tensor::new(from, device)?, &Tensor::new(to, device)?)
        };
        let is_edge = Tensor::from_iter((0..count).map(|index| f32::from(index.is_multiple_of(2))), device)?;
        Ok(Self { all: pattern(1)?, edges: pattern(2)?, is_edge })
    }
}

/// `candle_nn`'s takes the logarithm of a sigmoid, which makes NaN of a confident score.
fn cross_entropy(logits: &Tensor, labels: &Tensor) -> candle_core::Result<Tensor> {
    let softplus = logits.relu()? + (logits.abs()?.neg()?.exp()? + 1.0)?.log()?;
    (softplus? - (logits * labels)?)?.mean_all()
}

fn main() -> Result<()> {
    let (device, mut random) = (Device::cuda_if_available(0)?, fastrand::Rng::with_seed(1));
    let (known, unseen) = (Pairs::random(1600, &mut random, &device)?, Pairs::random(400, &mut random, &device)?);
    let start: Vec<_> = (0..NODES as usize * DEPTH).map(|_| 0.2 * (random.f32() - 0.5)).collect();
    let embeddings = Var::from_vec(start, (NODES as usize, DEPTH), &device)?;
    let weights = Tensor::full(0.15f32, known.edges.len(), &device)?;
    let scores = |pairs: &Pairs| {
        let nodes = (known.edges.spmm(&weights, &embeddings)? + embeddings.as_tensor())?;
        pairs.all.sddmm(&nodes, &nodes)
    };

    let mut optimizer = AdamW::new_lr(vec![embeddings.clone()], 0.02)?;
    for step in 0..=STEPS {
        let loss = cross_entropy(&scores(&known)?, &known.is_edge)?;
        optimizer.backward_step(&loss)?;
        if step % 10 == 0 {
            println!("step {step:2}: loss {:.4}", loss.to_scalar::<f32>()?);
        }
    }
    let is_right = scores(&unseen)?.gt(0.0)?.to_dtype(DType::F32)?.eq(&unseen.is_edge)?;
    let accuracy = is_right.to_dtype(DType::F32)?.mean_all()?.to_scalar::<f32>()?;
    println!("{:.0}% of fresh pairs are judged right", 100.0 * accuracy);
    ensure!(accuracy > 0.9, "the scores are little better than chance");
    Ok(())
}
