//! The library as users call it. Most tests run twice: on the emulator and, with `--include-ignored`, on a GPU.

#[cfg(feature = "emulator")]
mod architectures;
#[cfg(feature = "emulator")]
mod cards;
mod conv;
mod conv_norm;
mod layers;
mod memory;
mod norm;
mod sparse;
mod tensor;
#[path = "../../host/testing/both.rs"]
mod testing;
mod threads;

use std::collections::BTreeSet;
use std::num::NonZeroU32;

#[cfg(feature = "emulator")]
use warpweft::Arch;
use warpweft::{Device, Element, Tier, reference::Expected};

const TIERS: [Tier; 3] = [Tier::Sm70, Tier::Sm80, Tier::Sm90a];

/// The message of a call that must fail.
#[track_caller]
fn message<T: std::fmt::Debug>(result: warpweft::Result<T>) -> String {
    result.unwrap_err().to_string()
}

/// A GPU has time for more cases. Its first ones are the emulator's.
fn seeds(device: &Device, on_emulator: u64) -> std::ops::Range<u64> {
    0..if device.ordinal().is_some() { 3 * on_emulator } else { on_emulator }
}

/// The same device with few multiprocessors, so that each block of a small problem has several tiles.
fn narrowed(device: &Device, multiprocessors: u32) -> Device {
    device.clone().with_max_multiprocessors(NonZeroU32::new(multiprocessors).unwrap())
}

/// A Turing where the device is emulated, as the emulator then refuses what Turing lacks. A GPU is limited to its tier.
fn as_turing(device: &Device) -> Device {
    #[cfg(feature = "emulator")]
    if device.ordinal().is_none() {
        return Device::emulated(Arch::Sm75);
    }
    device.clone().with_max_tier(Tier::Sm75)
}

/// The rows of these families in the kernel table.
fn kernel_names(families: &[&str]) -> BTreeSet<String> {
    let rows = warpweft_kernels::table::entries().filter(|(family, _)| families.contains(family));
    rows.map(|(_, entry)| entry.name.to_owned()).collect()
}

/// Checks every result and their norm. If `exact`, each must be the `T` that is nearest to the right value.
fn judge<T: Element>(results: &[f64], expected: &[Expected], exact: bool, tolerance: f64, context: &str) {
    assert_eq!(results.len(), expected.len());
    let (mut error, mut norm) = (0.0, 0.0);
    for (index, (&result, expected)) in results.iter().zip(expected).enumerate() {
        let value = expected.value();
        let right = if exact { result == T::from_f64(value).to_f64() } else { expected.admits(result) };
        assert!(right, "output {index} is {result}, not {value}\n{context}");
        (error, norm) = (error + (result - value).powi(2), norm + value.powi(2));
    }
    // The tolerance is for a few hundred outputs of like size, which activations do not leave.
    let typical = expected.iter().filter(|expected| expected.value().powi(2) * results.len() as f64 > norm);
    if typical.count() >= 200 {
        let error = (error / norm).sqrt();
        assert!(error <= tolerance, "the error's norm is {error:e}\n{context}");
    }
}
