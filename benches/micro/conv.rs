//! Forward convolution. Throughput counts a multiplication and an addition as two elements, so it reads as FLOP/s.

mod harness;

use std::process::ExitCode;

use criterion::{Criterion, SamplingMode, Throughput};
use warpweft::{Activation, Buffer, Conv, ConvPlan, Element, Epilogue, Layout, Operand, Result, Stream, bf16, f16};

use self::harness::{Rotation, random};

fn main() -> ExitCode {
    harness::main(|criterion, stream| benchmarks(criterion, stream).expect("cannot plan a layer"))
}

fn benchmarks(criterion: &mut Criterion, stream: &Stream) -> Result<()> {
    let nhwc = |conv: Conv| conv.layout(Layout::ChannelsLast);
    let square = Conv::new([64, 256, 28, 28], [256, 256, 3, 3]).padding(1);
    // Each is limited by something else.
    for (name, conv) in [
        ("tensor_cores", square.clone()),
        ("bandwidth", Conv::new([64, 64, 56, 56], [256, 64, 1, 1])),
        ("strided", Conv::new([64, 128, 56, 56], [256, 128, 3, 3]).stride(2).padding(1)),
        ("channel_tails", Conv::new([64, 72, 40, 40], [200, 72, 3, 3]).padding(1)),
        ("few_tiles", Conv::new([1, 1024, 8, 8], [1024, 1024, 3, 3]).padding(1)),
        ("volume", Conv::new([4, 64, 16, 32, 32], [128, 64, 3, 3, 3]).padding(1)),
        ("depthwise", Conv::new([64, 256, 28, 28], [256, 1, 3, 3]).padding(1).groups(256)),
    ] {
        layer::<bf16>(criterion, stream, &format!("bf16-nhwc/{name}"), &nhwc(conv))?;
    }
    layer::<f16>(criterion, stream, "f16-nhwc/tensor_cores", &nhwc(square))?;
    layer::<f32>(criterion, stream, "f32-nchw/fma", &Conv::new([16, 64, 28, 28], [64, 64, 3, 3]).padding(1))
}

/// Times one layer, plain and with all that an epilogue can do.
fn layer<T: Element>(criterion: &mut Criterion, stream: &Stream, name: &str, conv: &Conv) -> Result<()> {
    let plan = conv.forward::<T>(stream.device())?;
    let products = plan.output_len() * conv.shape_of(Operand::Filter)?[1..].iter().product::<usize>();
    let bytes = (plan.input_len() + plan.filter_len() + plan.output_len()) * size_of::<T>();
    // Made on first use, so that a layer that is filtered out costs nothing.
    let mut rotation = None;
    let allocate = || Rotation::new(stream, bytes, || Operands::random(stream, &plan)).expect("cannot make operands");

    let mut group = criterion.benchmark_group(format!("forward/{name}"));
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(2 * products as u64));
    group.bench_function("plain", |bencher| {
        let rotation = rotation.get_or_insert_with(allocate);
        rotation.bench(bencher, |set| plan.run(stream, &set.input, &set.filter, &mut set.output));
    });
    group.bench_function("fused", |bencher| {
        rotation.get_or_insert_with(allocate).bench(bencher, |set| {
            let epilogue = Epilogue::new().residual(1.0, &set.residual).bias(&set.bias).activation(Activation::Silu);
            plan.run_fused(stream, &set.input, &set.filter, &mut set.output, epilogue)
        });
    });
    group.finish();
    Ok(())
}

struct Operands<T> {
    input: Buffer<T>,
    filter: Buffer<T>,
    residual: Buffer<T>,
    bias: Buffer<T>,
    output: Buffer<T>,
}

impl<T: Element> Operands<T> {
    fn random(stream: &Stream, plan: &ConvPlan<T>) -> Result<Self> {
        Ok(Self {
            input: random(stream, plan.input_len())?,
            filter: random(stream, plan.filter_len())?,
            residual: random(stream, plan.output_len())?,
            bias: random(stream, plan.output_shape()[1])?,
            output: stream.zeros(plan.output_len())?,
        })
    }
}
