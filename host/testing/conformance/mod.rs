//! Holds the emulator and the hardware to the same account of each instruction.
//!
//! Expectations are written from the PTX manual, and share no code with the emulator.

mod bytes;
mod copies;
mod lanes;
mod tensor_cores;

use bytemuck::{Pod, Zeroable};
use warpweft_kernels::ops::conformance::{self, Params};
use warpweft_kernels::table::{Entry, conformance::ROWS};

use crate::Device;
use crate::backend::launch::{Grid, MapLayout, Queue};

const THREADS: usize = conformance::THREADS as usize;

/// One launch of a probe.
struct Probe<'a> {
    entry: &'static Entry,
    grid: Grid,
    args: &'a [u32],
    /// Describes the input to a probe that loads boxes.
    input_map: Option<&'a MapLayout>,
    /// Describes the output to a probe that stores them.
    output_map: Option<&'a MapLayout>,
}

impl Probe<'_> {
    /// One block of the kernel `name`.
    fn new(name: &str, shared_bytes: usize) -> Self {
        let entry = &ROWS.iter().find(|row| row.entry.name == name).expect("the probe is in the table").entry;
        let grid = Grid { shared_bytes: shared_bytes as u32, ..Grid::of(1) };
        Self { entry, grid, args: &[], input_map: None, output_map: None }
    }

    fn blocks(self, blocks: u32, cluster: u32) -> Self {
        Self { grid: Grid { blocks, cluster, ..self.grid }, ..self }
    }

    /// What an output that starts as `output` holds afterwards.
    fn run<I: Pod, O: Pod>(&self, device: &Device, input: &[I], output: &[O]) -> Vec<O> {
        let stream = device.stream().unwrap();
        let (from, to) = (stream.upload(input).unwrap(), stream.upload(output).unwrap());
        let regions = &[from.region("input", false), to.region("output", true)];
        let queue = &Queue::new(device.backend(), stream.as_raw(), regions).unwrap();

        let mut params = Params::zeroed();
        (params.input, params.output) = (bytemuck::cast(from.address()), bytemuck::cast(to.address()));
        params.args[..self.args.len()].copy_from_slice(self.args);
        if let Some((layout, address)) =
            self.input_map.zip(Some(from.address())).or(self.output_map.zip(Some(to.address())))
        {
            params.map = queue.tensor_map(layout, address).unwrap();
        }
        // SAFETY: each test sizes the buffers for its probe, and the download waits for the launch.
        unsafe { queue.launch(self.entry, self.grid, &params) }.unwrap();
        stream.download(&to).unwrap()
    }

    /// The first `len` values that it reports. Those that it does not write are all ones.
    fn reports<I: Pod, O: Pod>(&self, device: &Device, input: &[I], len: usize) -> Vec<O> {
        let mut output = vec![O::zeroed(); len];
        bytemuck::cast_slice_mut::<O, u8>(&mut output).fill(0xff);
        self.run(device, input, &output)
    }

    /// Asserts that it reports exactly `expected`.
    #[track_caller]
    fn check<I: Pod, O: Pod + PartialEq + std::fmt::Debug>(&self, device: &Device, input: &[I], expected: &[O]) {
        let found: Vec<O> = self.reports(device, input, expected.len());
        let (name, args, map) = (self.entry.name, self.args, self.input_map);
        for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
            assert_eq!(found, expected, "value {index} of {name}, given {args:?} and {map:?}");
        }
    }
}

/// Seeded random bits.
fn noise<T: Pod>(len: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    fastrand::Rng::with_seed(len as u64).fill(bytemuck::cast_slice_mut(&mut values));
    values
}

/// Where a swizzle of `span` bytes puts the byte at `offset`: each 128 bytes take the next pattern of a cycle.
fn swizzle(offset: usize, span: usize) -> usize {
    let chunks = (span / 16).max(1);
    offset ^ (offset / 128 % chunks * 16)
}
