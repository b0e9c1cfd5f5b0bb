//! Each kernel against plain Rust: on the GPU if there is one, and otherwise on the emulator.

use own_kernel::Kernels;
use warpweft::{Conv, ConvEpilogue, Device, Layout, Result, Stream, Tier, bf16};

fn set_up() -> Result<(Stream, Kernels)> {
    let device = Device::best()?;
    Ok((device.stream()?, Kernels::new(&device)?))
}

/// Values from -1 to 1 that bf16 holds exactly.
fn values(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|i| ((i * i + 7 * i + seed) % 33) as f32 / 16.0 - 1.0).collect()
}

fn narrow(values: &[f32]) -> Vec<bf16> {
    values.iter().map(|&value| bf16::from_f32(value)).collect()
}

/// Allows for two roundings to bf16.
#[track_caller]
fn assert_close(found: &[bf16], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    for (i, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found.to_f32() - expected).abs() <= expected.abs() / 128.0 + 1e-3, "{found} for {expected} at {i}");
    }
}

#[test]
fn add() -> Result<()> {
    let (stream, kernels) = set_up()?;
    let (a, b, mut sum) = (values(1000, 1), values(1000, 2), stream.zeros(1000)?);
    kernels.add(&stream, &stream.upload(&a)?, &stream.upload(&b)?, &mut sum)?;
    assert_eq!(stream.download(&sum)?, a.iter().zip(&b).map(|(a, b)| a + b).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn rms_norm() -> Result<()> {
    let (stream, kernels) = set_up()?;
    for width in [8, 520, 4096, 32_768] {
        let (x, weight, mut y) = (values(3 * width, 1), values(width, 2), stream.zeros(3 * width)?);
        kernels.rms_norm(&stream, &stream.upload(&narrow(&x))?, &stream.upload(&narrow(&weight))?, &mut y)?;
        let expected = x.chunks(width).flat_map(|row| {
            let root = (row.iter().map(|x| x * x).sum::<f32>() / width as f32 + 1e-6).sqrt();
            row.iter().zip(&weight).map(move |(x, weight)| x / root * weight)
        });
        assert_close(&stream.download(&y)?, &expected.collect::<Vec<_>>());
    }
    Ok(())
}

#[test]
fn gemm() -> Result<()> {
    // The emulator stands in for a GPU that is older than Ampere.
    let device =
        Some(Device::best()?).filter(|it| it.tier() >= Tier::Sm80).unwrap_or(Device::emulated("sm_80".parse()?));
    let (stream, kernels, [m, n, k]) = (device.stream()?, Kernels::new(&device)?, [128, 192, 96]);
    let (a, b, mut c) = (values(m * k, 1), values(n * k, 2), stream.zeros(m * n)?);
    kernels.gemm(&stream, [m, n, k], [&stream.upload(&narrow(&a))?, &stream.upload(&narrow(&b))?], &mut c)?;
    let dot = |i: usize| (0..k).map(|j| a[i / n * k + j] * b[i % n * k + j]).sum();
    assert_eq!(stream.download(&c)?, (0..m * n).map(dot).collect::<Vec<f32>>());
    Ok(())
}

#[test]
fn snake() -> Result<()> {
    let (stream, kernels) = set_up()?;
    let (length, inputs, outputs, taps) = (300, 64, 96, 3);
    let plan =
        kernels.snake_conv(&Conv::new([1, inputs, length], [outputs, inputs, taps]).layout(Layout::ChannelsLast))?;
    let (x, w) = (values(length * inputs, 1), values(outputs * taps * inputs, 2));
    let alpha: Vec<_> = (0..outputs).map(|channel| 0.25 + channel as f32 / 128.0).collect();
    let (parameters, mut y) = (stream.upload(&alpha)?, stream.zeros(plan.output_len())?);
    let epilogue = ConvEpilogue::new().alpha(0.125).parameters(&parameters);
    plan.run_fused(&stream, &stream.upload(&narrow(&x))?, &stream.upload(&narrow(&w))?, &mut y, epilogue)?;

    // With channels last, a window and a filter are each one run of elements.
    let expected = (0..plan.output_len()).map(|i| {
        let (window, filter) = (&x[i / outputs * inputs..], &w[i % outputs * taps * inputs..][..taps * inputs]);
        let (sum, alpha) = (0.125 * window.iter().zip(filter).map(|(x, w)| x * w).sum::<f32>(), alpha[i % outputs]);
        sum + (alpha * sum).sin().powi(2) / alpha
    });
    assert_close(&stream.download(&y)?, &expected.collect::<Vec<_>>());
    Ok(())
}
