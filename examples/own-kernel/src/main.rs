//! Runs a kernel of our own between two convolutions, on one stream with no wait in between.

use own_kernel::Kernels;
use warpweft::{Conv, ConvEpilogue, Device, Layout, bf16};

fn main() -> warpweft::Result<()> {
    let device = Device::best()?;
    let (stream, kernels) = (device.stream()?, Kernels::new(&device)?);

    let conv = Conv::new([1, 64, 200], [64, 64, 7]).padding(3).layout(Layout::ChannelsLast);
    let (first, second) = (kernels.snake_conv(&conv)?, conv.forward::<bf16>(&device)?);
    let ones = |len| stream.upload(&vec![bf16::ONE; len]);
    let (mut x, filter, weight, alpha) =
        (ones(first.input_len())?, ones(first.filter_len())?, ones(64)?, stream.upload(&[0.5; 64])?);
    let mut y = stream.zeros(first.output_len())?;

    first.run_fused(&stream, &x, &filter, &mut y, ConvEpilogue::new().parameters(&alpha))?;
    kernels.rms_norm(&stream, &y, &weight, &mut x)?;
    second.run(&stream, &x, &filter, &mut y)?;

    // A position's channels are all equal, so the norm makes them 1, and a window in the middle sums 7 × 64 of those.
    let middle = stream.download(&y)?[100 * 64];
    println!("on {device}: {first}\nthen RMS norm\nthen {second}\ngives {middle}");
    assert_eq!(middle.to_f32(), 448.0);
    Ok(())
}
