//! What every microbenchmark shares: finding the GPU, making operands, and timing with device events.

use std::process::ExitCode;
use std::time::Duration;

use criterion::{Bencher, Criterion};
use warpweft::{Buffer, Device, Element, Result, Stream};

/// Runs `benchmarks` on the first GPU. Without one it says so and does nothing: the emulator's times would mislead.
pub fn main(benchmarks: fn(&mut Criterion, &Stream)) -> ExitCode {
    if Device::cuda_count() == Ok(0) {
        eprintln!("These benchmarks are timed with a GPU's events. There is no NVIDIA GPU, so none was run.");
        return ExitCode::SUCCESS;
    }
    let stream = match Device::cuda(0).and_then(|device| device.stream()) {
        Ok(stream) => stream,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    eprintln!("Timing with device events on {}, with operands cold in L2", stream.device().name());
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(800))
        .sample_size(20)
        .configure_from_args();
    benchmarks(&mut criterion, &stream);
    criterion.final_summary();
    ExitCode::SUCCESS
}

/// Random values, because zeros draw less power and so run at a higher clock.
pub fn random<T: Element>(stream: &Stream, len: usize) -> Result<Buffer<T>> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    stream.upload(&(0..len).map(|_| T::from_f64(rng.f64() * 2.0 - 1.0)).collect::<Vec<_>>())
}

/// Enough sets of operands that L2 has forgotten one when its turn comes again.
pub struct Rotation<S> {
    stream: Stream,
    sets: Vec<S>,
    turn: usize,
}

impl<S> Rotation<S> {
    pub fn new(stream: &Stream, bytes_per_set: usize, mut make: impl FnMut() -> Result<S>) -> Result<Self> {
        let count = (2 * stream.device().l2_bytes()).div_ceil(bytes_per_set).max(2);
        Ok(Self { stream: stream.clone(), sets: (0..count).map(|_| make()).collect::<Result<_>>()?, turn: 0 })
    }

    /// Times runs that are enqueued back to back. One that is quicker than a launch shows the launch's time.
    pub fn bench(&mut self, bencher: &mut Bencher<'_>, mut run: impl FnMut(&mut S) -> Result<()>) {
        let Self { stream, sets, turn } = self;
        let mut next = || {
            *turn = (*turn + 1) % sets.len();
            run(&mut sets[*turn])
        };
        bencher.iter_custom(|runs| stream.time(|| (0..runs).try_for_each(|_| next())).expect("a run failed"));
    }
}
