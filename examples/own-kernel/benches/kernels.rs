//! Times each kernel on the GPU, with the device's clock. The tensors are larger than any L2 cache.

use criterion::{Criterion, Throughput};
use own_kernel::Kernels;
use warpweft::{Activation, Buffer, Conv, ConvEpilogue, Device, EpilogueKind, Layout, Result, Stream, bf16};

struct Timer {
    criterion: Criterion,
    stream: Stream,
}

impl Timer {
    /// Times what `run` enqueues.
    fn time(&mut self, name: &str, throughput: Throughput, mut run: impl FnMut() -> Result<()>) {
        let mut group = self.criterion.benchmark_group("own-kernel");
        group.throughput(throughput).bench_function(name, |bencher| {
            bencher.iter_custom(|runs| self.stream.time(|| (0..runs).try_for_each(|_| run())).unwrap());
        });
    }
}

/// Values from -1 to 1. Zeros would draw less power, and so run faster than real data.
fn filled(stream: &Stream, len: usize) -> Result<Buffer<bf16>> {
    stream.upload(&(0..len).map(|i| bf16::from_f32((i * 7919 % 255) as f32 / 127.0 - 1.0)).collect::<Vec<_>>())
}

fn main() -> Result<()> {
    if Device::cuda_count()? == 0 {
        eprintln!("skipped, as there is no GPU");
        return Ok(());
    }
    let device = Device::cuda(0)?;
    let (stream, kernels) = (&device.stream()?, Kernels::new(&device)?);
    let mut timer = Timer { criterion: Criterion::default().configure_from_args(), stream: stream.clone() };
    println!("{}, whose memory peaks at {:.0} GB/s", device.name(), device.peak_bandwidth() / 1e9);

    let len = 1 << 26;
    let (a, b, mut sum) = (stream.zeros(len)?, stream.zeros(len)?, stream.zeros(len)?);
    timer.time("add", Throughput::BytesDecimal(3 * 4 * len as u64), || kernels.add(stream, &a, &b, &mut sum));

    let (x, weight, mut y) = (filled(stream, 2 * len)?, filled(stream, 4096)?, stream.zeros(2 * len)?);
    timer.time("rms_norm", Throughput::BytesDecimal(2 * 4 * len as u64), || {
        kernels.rms_norm(stream, &x, &weight, &mut y)
    });

    let side = 4096;
    let (a, b, mut c) = (filled(stream, side * side)?, filled(stream, side * side)?, stream.zeros(side * side)?);
    let operations = Throughput::Elements(2 * side.pow(3) as u64);
    timer.time("gemm", operations, || kernels.gemm(stream, [side; 3], [&a, &b], &mut c));

    // The residual units of an audio codec's decoder, with Snake and with warpweft's own SiLU.
    for (channels, length) in [(768, 4096), (384, 32_768), (192, 131_072), (96, 262_144)] {
        let conv = Conv::new([4, channels, length], [channels, channels, 7]).padding(3).layout(Layout::ChannelsLast);
        let conv = conv.epilogue(EpilogueKind::new().bias().activation(Activation::Silu));
        let (snake, silu) = (kernels.snake_conv(&conv)?, conv.forward::<bf16>(&device)?);
        let (x, w, bias) =
            (filled(stream, silu.input_len())?, filled(stream, silu.filter_len())?, filled(stream, channels)?);
        let (alpha, mut y) = (stream.upload(&vec![0.5; channels])?, stream.zeros(silu.output_len())?);
        let biased = ConvEpilogue::new().bias(&bias);
        for (name, plan, epilogue) in
            [("snake", snake, biased.parameters(&alpha)), ("silu", silu, biased.activation(Activation::Silu))]
        {
            let operations = Throughput::Elements((2 * 7 * channels * y.len()) as u64);
            timer.time(&format!("{name}/{channels}"), operations, || plan.run_fused(stream, &x, &w, &mut y, epilogue));
        }
    }
    timer.criterion.final_summary();
    Ok(())
}
