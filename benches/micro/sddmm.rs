//! SDDMM, its gradients and their planning. Throughput reads as FLOP/s for runs, and as entries a second for planning.

mod harness;
#[path = "../../fit/src/patterns.rs"]
mod patterns;

use std::cell::LazyCell;
use std::process::ExitCode;

use criterion::{BatchSize, BenchmarkId, Criterion, SamplingMode, Throughput};
use warpweft::{Attention, Buffer, Element, Pattern, Result, Sddmm, SddmmEpilogue, Storage, Stream, bf16, f16};

use self::harness::{Rotation, random};
use self::patterns::{Generator, power_law, pruned, window};

const ENTRIES: usize = 2_000_000;

fn main() -> ExitCode {
    harness::main(|criterion, stream| {
        runs(criterion, stream).expect("cannot plan a product");
        planning(criterion, stream);
    })
}

fn runs(criterion: &mut Criterion, stream: &Stream) -> Result<()> {
    let (graph, weights, mask) = (power_law(stream, ENTRIES)?, pruned(stream, ENTRIES)?, window(stream, ENTRIES)?);
    // Each is limited by something else.
    for (name, pattern, shape) in [
        ("graph", &graph, Shape { heads: 1, depth: 64 }),
        ("graph_heads", &graph, Shape { heads: 8, depth: 8 }),
        ("pruned", &weights, Shape { heads: 1, depth: 1024 }),
        ("mask", &mask, Shape { heads: 4, depth: 64 }),
    ] {
        layer::<bf16>(criterion, stream, name, pattern, shape)?;
        layer::<f16>(criterion, stream, name, pattern, shape)?;
        layer::<f32>(criterion, stream, name, pattern, shape)?;
    }
    Ok(())
}

/// A row of A or B, in which the heads lie side by side.
#[derive(Clone, Copy)]
struct Shape {
    heads: usize,
    depth: usize,
}

/// Times one product, plain and with all that an epilogue can do, and its two gradients.
fn layer<T: Element>(
    criterion: &mut Criterion,
    stream: &Stream,
    name: &str,
    pattern: &Pattern,
    shape: Shape,
) -> Result<()> {
    let (Shape { heads, depth }, device) = (shape, stream.device());
    let storage = Storage::row_major().leading_dimension(heads * depth).batch_stride(depth);
    let sddmm = Sddmm::new(pattern, depth).batches(heads).a(storage).b(storage);
    let plan = sddmm.plan::<T>(device)?;
    let (dense_len, values_len) = (plan.a_len(), plan.values_len());
    // Made on first use, so that a layer that is filtered out needs no operands.
    let mut rotation = None;
    let allocate = || {
        let bytes = (2 * dense_len + values_len) * size_of::<T>();
        Rotation::new(stream, bytes, || Operands::random(stream, dense_len, values_len)).expect("cannot make operands")
    };

    let mut group = criterion.benchmark_group(format!("sddmm/{}/{name}", T::DTYPE));
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(2 * (values_len * depth) as u64));
    group.bench_function("plain", |bencher| {
        rotation.get_or_insert_with(allocate).bench(bencher, |set| plan.run(stream, &set.a, &set.b, &mut set.values));
    });
    group.bench_function("fused", |bencher| {
        rotation.get_or_insert_with(allocate).bench(bencher, |set| {
            let epilogue = SddmmEpilogue::new().alpha(0.5).accumulate(0.5).factors(&set.factors);
            plan.run_fused(stream, &set.a, &set.b, &mut set.values, epilogue)
        });
    });
    for (pass, gradient) in [("grad-a", sddmm.gradient_of_a()), ("grad-b", sddmm.gradient_of_b())] {
        let plan = LazyCell::new(|| gradient.plan::<T>(device).expect("cannot plan a gradient"));
        group.bench_function(pass, |bencher| {
            let (plan, rotation) = (&*plan, rotation.get_or_insert_with(allocate));
            rotation.bench(bencher, |set| plan.run(stream, &set.factors, &set.a, &mut set.gradient));
        });
    }
    group.finish();
    Ok(())
}

/// Times the first plan on a pattern, which analyses it, at two sizes. If that is linear, their throughputs are alike.
fn planning(criterion: &mut Criterion, stream: &Stream) {
    let device = stream.device();
    for (name, generate) in [("graph", power_law as Generator), ("pruned", pruned), ("mask", window)] {
        let mut group = criterion.benchmark_group(format!("planning/{name}"));
        group.sampling_mode(SamplingMode::Flat).sample_size(10);
        for entries in [ENTRIES, 10 * ENTRIES] {
            let mut time = |pass, plan: &dyn Fn(&Pattern) -> Result<()>| {
                group.throughput(Throughput::Elements(entries as u64));
                group.bench_function(BenchmarkId::new(pass, entries), |bencher| {
                    let fresh = || generate(stream, entries).expect("cannot make a pattern");
                    bencher.iter_batched_ref(fresh, |it| plan(it).expect("cannot plan"), BatchSize::PerIteration);
                });
            };
            time("forward", &|it| Sddmm::new(it, 64).plan::<f16>(device).map(drop));
            time("grad-a", &|it| Sddmm::new(it, 64).gradient_of_a().plan::<f16>(device).map(drop));
            time("grad-b", &|it| Sddmm::new(it, 64).gradient_of_b().plan::<f16>(device).map(drop));
            time("attention", &|it| Attention::new(it, 64).backward::<f16>(device).map(drop));
        }
        group.finish();
    }
}

/// Patterns are square, so A serves either gradient as its dense operand. The factors serve as the values' gradient.
struct Operands<T> {
    a: Buffer<T>,
    b: Buffer<T>,
    factors: Buffer<T>,
    values: Buffer<T>,
    gradient: Buffer<T>,
}

impl<T: Element> Operands<T> {
    fn random(stream: &Stream, dense_len: usize, values_len: usize) -> Result<Self> {
        Ok(Self {
            a: random(stream, dense_len)?,
            b: random(stream, dense_len)?,
            factors: random(stream, values_len)?,
            values: stream.zeros(values_len)?,
            gradient: stream.zeros(dense_len)?,
        })
    }
}
