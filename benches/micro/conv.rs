//! Convolution and its gradients. A pass's throughput counts a multiplication and an addition as two elements, so it
//! reads as FLOP/s. The bias gradient's is the bytes that it reads.

mod harness;

use std::process::ExitCode;

use criterion::{Criterion, SamplingMode, Throughput};
use warpweft::{
    Activation, Algorithm, Buffer, Conv, ConvEpilogue, ConvPlan, Element, Layout, Operand, Pass, Precision, Result,
    Stream, bf16, f16,
};

use self::harness::{Rotation, random};

const LAYOUTS: [(&str, Layout); 2] = [("nhwc", Layout::ChannelsLast), ("nchw", Layout::ChannelsFirst)];
const PASSES: [(&str, Pass); 3] = [("forward", Pass::Forward), ("data", Pass::Data), ("filter", Pass::Filter)];
const NO_OPERANDS: &str = "cannot make operands";

fn main() -> ExitCode {
    harness::main(|criterion, stream| benchmarks(criterion, stream).expect("cannot plan a layer"))
}

fn benchmarks(criterion: &mut Criterion, stream: &Stream) -> Result<()> {
    let square = Conv::new([64, 256, 28, 28], [256, 256, 3, 3]).padding(1);
    let pointwise = Conv::new([64, 64, 56, 56], [256, 64, 1, 1]);
    let odd_planes = Conv::new([128, 512, 7, 7], [2048, 512, 1, 1]);
    // Each is limited by something else.
    let layers = [
        ("tensor_cores", square.clone()),
        ("bandwidth", pointwise.clone()),
        ("odd_planes", odd_planes.clone()),
        ("strided", Conv::new([64, 128, 56, 56], [256, 128, 3, 3]).stride(2).padding(1)),
        ("channel_tails", Conv::new([64, 72, 40, 40], [200, 72, 3, 3]).padding(1)),
        ("few_tiles", Conv::new([1, 1024, 8, 8], [1024, 1024, 3, 3]).padding(1)),
        ("volume", Conv::new([4, 64, 16, 32, 32], [128, 64, 3, 3, 3]).padding(1)),
        ("depthwise", Conv::new([64, 256, 28, 28], [256, 1, 3, 3]).padding(1).groups(256)),
        ("long_depthwise", Conv::new([64, 192, 28, 28], [192, 1, 7, 7]).padding(3).groups(192)),
        ("grouped", Conv::new([64, 256, 28, 28], [256, 8, 3, 3]).padding(1).groups(32)),
        ("stem", Conv::new([32, 3, 320, 320], [48, 3, 6, 6]).stride(2).padding(2)),
        ("patches", Conv::new([64, 3, 224, 224], [1024, 3, 14, 14]).stride(14)),
        ("to_rgb", Conv::new([8, 64, 256, 256], [3, 64, 3, 3]).padding(1)),
    ];
    let thin = Conv::new([64, 64, 224, 224], [3, 64, 1, 1]);
    for (layout_name, layout) in LAYOUTS {
        let case = |dtype: &str, name: &str, conv: &Conv| Case {
            stream,
            name: format!("{dtype}-{layout_name}/{name}"),
            conv: conv.clone().layout(layout),
        };
        for (name, conv) in &layers {
            case("bf16", name, conv).passes::<bf16>(criterion)?;
        }
        case("f16", "tensor_cores", &square).passes::<f16>(criterion)?;
        for (name, conv) in [("tensor_cores", &square), ("bandwidth", &pointwise)] {
            case("tf32", name, &conv.clone().precision(Precision::Tf32)).passes::<f32>(criterion)?;
        }
        let (gemm, winograd) =
            (square.clone().algorithm(Algorithm::ImplicitGemm), square.clone().algorithm(Algorithm::Winograd));
        case("f32", "split", &gemm).passes::<f32>(criterion)?;
        case("f32", "winograd", &winograd).passes::<f32>(criterion)?;
        case("f64", "fma", &gemm).passes::<f64>(criterion)?;
        case("f32", "fma", &gemm.precision(Precision::Strict)).passes::<f32>(criterion)?;
        for (name, conv) in [("bandwidth", &pointwise), ("odd_planes", &odd_planes), ("few_channels", &thin)] {
            case("bf16", name, conv).bias::<bf16>(criterion)?;
        }
        case("f32", "bandwidth", &pointwise).bias::<f32>(criterion)?;
    }
    Ok(())
}

/// A layer in one layout. Its operands are made on first use, so that one that is filtered out costs nothing.
struct Case<'a> {
    stream: &'a Stream,
    name: String,
    conv: Conv,
}

impl Case<'_> {
    /// Times each pass, plain and with the epilogue that it would have in a network.
    fn passes<T: Element>(&self, criterion: &mut Criterion) -> Result<()> {
        let Self { stream, name, conv } = self;
        let (output, filter) = (conv.shape_of(Operand::Output)?, conv.shape_of(Operand::Filter)?);
        let products: usize = output.iter().chain(&filter[1..]).product();
        for (pass_name, pass) in PASSES {
            let plan = conv.rank(pass, T::DTYPE, T::DTYPE, stream.device())?.best()?.plan()?.typed::<T>()?;
            let bytes = (plan.input_len() + plan.filter_len() + plan.output_len()) * size_of::<T>();
            let mut rotation = None;
            let allocate = || Rotation::new(stream, bytes, || Operands::random(stream, &plan)).expect(NO_OPERANDS);

            let mut group = criterion.benchmark_group(format!("{pass_name}/{name}"));
            group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(2 * products as u64));
            group.bench_function("plain", |bencher| {
                let rotation = rotation.get_or_insert_with(allocate);
                rotation.bench(bencher, |set| plan.run(stream, &set.input, &set.filter, &mut set.output));
            });
            group.bench_function("fused", |bencher| {
                rotation.get_or_insert_with(allocate).bench(bencher, |set| {
                    let epilogue = ConvEpilogue::new().residual(1.0, &set.residual);
                    let is_forward = pass == Pass::Forward;
                    let epilogue =
                        if is_forward { epilogue.bias(&set.bias).activation(Activation::Silu) } else { epilogue };
                    plan.run_fused(stream, &set.input, &set.filter, &mut set.output, epilogue)
                });
            });
            group.finish();
        }
        Ok(())
    }

    fn bias<T: Element>(&self, criterion: &mut Criterion) -> Result<()> {
        let Self { stream, name, conv } = self;
        let plan = conv.bias_gradient::<T>(stream.device())?;
        let (bytes, mut rotation) = (plan.gradient_len() * size_of::<T>(), None);
        let operands = || Ok((random::<T>(stream, plan.gradient_len())?, stream.zeros(plan.bias_len())?));

        let mut group = criterion.benchmark_group(format!("bias/{name}"));
        group.sampling_mode(SamplingMode::Flat).throughput(Throughput::BytesDecimal(bytes as u64));
        group.bench_function("plain", |bencher| {
            let rotation = rotation.get_or_insert_with(|| Rotation::new(stream, bytes, operands).expect(NO_OPERANDS));
            rotation.bench(bencher, |(gradient, bias)| plan.run(stream, &*gradient, bias));
        });
        group.finish();
        Ok(())
    }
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
