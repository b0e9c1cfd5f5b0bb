//! The kernel stack as its users see it. Each test of results runs on the emulator and, with `--ignored`, on a GPU.

mod builder;
mod epilogue;
mod faults;
mod launches;
mod probes;

use warpweft::{Device, Module, Stream};

/// A stream of a device, and the test kernels for it.
struct Bench {
    stream: Stream,
    module: Module,
}

impl Bench {
    fn on(device: &Device) -> Self {
        Self { stream: device.stream().unwrap(), module: Module::from_ptx(device, warpweft_own_kernels::PTX).unwrap() }
    }

    fn emulated(arch: &str) -> Self {
        Self::on(&Device::emulated(arch.parse().unwrap()))
    }
}

/// Stamps a test on the emulator and one on a GPU, for each of some functions that take a [`Bench`].
macro_rules! on_both_back_ends {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn emulator() -> warpweft::Result<()> {
                super::$test(&crate::Bench::emulated("sm_90"))
            }

            #[test]
            #[ignore = "needs a Hopper GPU"]
            fn gpu() -> warpweft::Result<()> {
                super::$test(&crate::Bench::on(&warpweft::Device::cuda(0)?))
            }
        }
    )*};
}
use on_both_back_ends;

/// Checks that a text has each of some words.
#[track_caller]
fn assert_says(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    words.iter().for_each(|word| assert!(text.contains(word), "{text}\nlacks: {word}"));
}
