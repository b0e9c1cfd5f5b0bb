//! SDDMMs that only a GPU has the time, or the second device, for.

use fastrand::Rng;
use warpweft::reference::Expected;
use warpweft::{Device, Element, Precision, Sddmm, f16};

use super::case::{Case, Positions, Setup};
use crate::tensor::{Fill, repeated};

#[test]
#[ignore = "needs a GPU with 16 GiB and the `cuda` feature"]
fn offsets_past_32_bits_are_right() {
    /// A prime, so that an offset that wraps at a power of two meets other values.
    const PERIOD: usize = 1_000_003;
    let (device, mut random) = (Device::cuda(0).unwrap(), Rng::with_seed(1));
    let (stream, side, depth) = (device.stream().unwrap(), 9 << 20, 512);
    let mut positions = Positions::of([100, 100], |row, column| (row + column) % 2 == 0);
    positions.entries.iter_mut().for_each(|entry| *entry = entry.map(|index| side - 100 + index));
    positions.entries.extend((0..100).map(|_| [random.usize(..side), random.usize(..side)]));
    positions.shape = [side; 2];
    let pattern = Fill::Noise.values::<f16>(PERIOD, &mut random);
    let operand = repeated(&stream, &pattern, side * depth);
    let dot = |entry: &[usize; 2]| {
        let pair = |k: usize| entry.map(|row| pattern[(row * depth + k) % PERIOD].to_f64()).into();
        Expected::dot(f16::DTYPE, Precision::Full, (0..depth).map(pair))
    };
    let expected: Vec<_> = positions.entries.iter().map(dot).collect();

    for candidate in
        Sddmm::new(&positions.upload(&device), depth).rank(f16::DTYPE, f16::DTYPE, &device).unwrap().candidates()
    {
        let mut values = stream.zeros(expected.len()).unwrap();
        candidate.plan().unwrap().typed::<f16>().unwrap().run(&stream, &operand, &operand, &mut values).unwrap();
        let values = stream.download(&values).unwrap();
        assert!(values.iter().zip(&expected).all(|(value, expected)| expected.admits(value.to_f64())), "{candidate}");
    }
}

#[test]
#[ignore = "needs a GPU and the `cuda` feature"]
fn the_last_gpu_runs_its_own_pattern() {
    let first = Device::cuda(0).unwrap();
    let last = Device::cuda(Device::cuda_count().unwrap() - 1).unwrap();
    let positions = Positions::of([2, 2], |_, _| true);
    // The first is opened and used before, so that a launch in the wrong context would show.
    for device in [first, last] {
        let (setup, ones) = (Setup::plain(&positions, 1, 4), [vec![1.0; 8], vec![1.0; 8]]);
        let case = Case::<f32>::new(&positions.upload(&device), &positions, setup, ones, &mut Rng::with_seed(1));
        assert_eq!(case.check_best(&device), [4.0; 4]);
    }
}
