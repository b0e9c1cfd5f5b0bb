//! Loads, stores and asynchronous copies.

use warpweft_kernels::instr::mbarrier::Mbarrier;
use warpweft_kernels::ops::conformance::LoadMode;

use super::{Probe, THREADS, noise, swizzle};
use crate::Device;
use crate::backend::launch::{MapCopy, MapLayout};
use crate::testing::on_both_back_ends;

on_both_back_ends!(access_widths, cp_async, tiled_loads, im2col_loads, im2col_stores, loads_round_to_tf32);

const SWIZZLES: [usize; 4] = [0, 32, 64, 128];
const CASES: usize = 24;

/// Cuts `bytes` into an array of a value a thread for each of `sizes`, and each array into its values.
fn arrays<'a>(mut bytes: &'a [u8], sizes: &[usize]) -> impl Iterator<Item = std::slice::Chunks<'a, u8>> {
    sizes.iter().map(move |&size| bytes.split_off(..size * THREADS).unwrap().chunks(size))
}

fn access_widths(device: &Device) {
    let input: Vec<u8> = noise(30 * THREADS);
    let expected: Vec<u8> = arrays(&input, &[16, 8, 4, 2]).flat_map(Iterator::rev).flatten().copied().collect();
    Probe::new("probe_widths", input.len()).check(device, &input, &expected);
}

fn cp_async(device: &Device) {
    let input: Vec<u8> = noise(28 * THREADS);
    let mut expected = Vec::new();
    for (thread, value) in arrays(&input, &[16, 8, 4]).flat_map(Iterator::enumerate) {
        let read = thread % (value.len() + 1);
        expected.extend(value[..read].iter().copied().chain(std::iter::repeat_n(0, value.len() - read)));
    }
    Probe::new("probe_cp_async", input.len()).check(device, &input, &expected);
    Probe::new("probe_held_barrier", input.len() + Mbarrier::BYTES as usize).check(device, &input, &expected);
}

/// A random tensor of 16-bit elements, and the place of a box of it in shared memory.
struct Case {
    random: fastrand::Rng,
    /// Innermost first. The innermost is often no multiple of 8, and so is followed by padding.
    sizes: Vec<i32>,
    /// In elements. The last is the length of the whole.
    strides: Vec<usize>,
    span: usize,
    /// The elements in a row of the box.
    width: i32,
    /// A multiple of 128 bytes, so a box may start anywhere in the swizzle's cycle.
    offset: usize,
}

impl Case {
    fn all(rank: usize) -> impl Iterator<Item = Self> {
        (0..CASES).map(move |index| {
            let mut random = fastrand::Rng::with_seed((rank * CASES + index) as u64);
            let span = SWIZZLES[index % SWIZZLES.len()];
            let width = if span == 0 { 8 * random.i32(1..6) } else { span as i32 / 2 };
            let sizes: Vec<_> = (0..rank).map(|axis| random.i32(if axis == 0 { 9..100 } else { 3..8 })).collect();
            let mut strides = vec![1];
            for axis in 0..rank {
                strides.push((strides[axis] * sizes[axis] as usize).next_multiple_of(8));
            }
            Self { offset: 128 * random.usize(..8), random, sizes, strides, span, width }
        })
    }

    fn len(&self) -> usize {
        self.strides[self.sizes.len()]
    }

    fn layout(&self, copy: MapCopy) -> MapLayout {
        MapLayout {
            element_bytes: 2,
            sizes: self.sizes.iter().map(|&size| size as u64).collect(),
            byte_strides: self.strides[1..self.sizes.len()].iter().map(|&stride| 2 * stride as u64).collect(),
            swizzle_bytes: self.span as u32,
            rounds_to_tf32: false,
            copy,
        }
    }

    /// For each element of a box whose rows start at `rows`, as shared memory orders them, its index in the tensor.
    fn places(&self, rows: &[Vec<i32>]) -> Vec<Option<usize>> {
        let mut places = vec![None; rows.len() * self.width as usize];
        let elements =
            rows.iter().flat_map(|row| (0..self.width).map(|column| [&[row[0] + column], &row[1..]].concat()));
        for (index, position) in elements.enumerate() {
            let axes = position.iter().zip(&self.sizes).zip(&self.strides);
            places[(swizzle(self.offset + 2 * index, self.span) - self.offset) / 2] =
                axes.map(|((at, &size), stride)| (0..size).contains(at).then(|| *at as usize * stride)).sum();
        }
        places
    }

    /// Asserts that a load from `at` brings the rows that start at `rows`.
    fn check_load(&self, device: &Device, copy: MapCopy, mode: LoadMode, at: &[i32], tap: &[i32], rows: &[Vec<i32>]) {
        let input: Vec<u16> = noise(self.len());
        let expected: Vec<_> = self.places(rows).iter().map(|place| place.map_or(0, |index| input[index])).collect();
        let bytes = 2 * expected.len();
        let mut args = [0; 11];
        args[..3].copy_from_slice(&[self.offset as i32, bytes as i32, mode as i32]);
        args[3..][..at.len()].copy_from_slice(at);
        args[8..][..tap.len()].copy_from_slice(tap);
        let probe = Probe::new("probe_box_load", self.offset + bytes + 8);
        let (args, layout) = (&args.map(i32::cast_unsigned), self.layout(copy));
        Probe { args, input_map: Some(&layout), ..probe }.check(device, &input, &expected);
    }

    /// An im2col map with these corners, and the pixels of one copy through it, from a random one of its windows on.
    fn im2col(&mut self, lower: Vec<i32>, upper: Vec<i32>, strides: Vec<u32>) -> (MapCopy, Vec<Vec<i32>>) {
        let (pixels, images) = (self.random.usize(1..=80), self.sizes[self.sizes.len() - 1]);
        let mut windows = vec![vec![8 * self.random.i32(0..=self.sizes[0] / 8)]];
        for axis in 0..lower.len() {
            let end = self.sizes[axis + 1] + upper[axis];
            windows = extended(&windows, (lower[axis]..end).step_by(strides[axis] as usize));
        }
        let first = self.random.usize(..windows.len() * images as usize);
        let rows = extended(&windows, 0..images + pixels.div_ceil(windows.len()) as i32)[first..][..pixels].to_vec();
        (MapCopy::Im2col { lower, upper, strides, channels: self.width as u32, pixels: pixels as u32 }, rows)
    }
}

/// All of `positions` at each index of a further, outer axis.
fn extended(positions: &[Vec<i32>], indices: impl Iterator<Item = i32>) -> Vec<Vec<i32>> {
    indices.flat_map(|index| positions.iter().map(move |position| [position, &[index][..]].concat())).collect()
}

fn tiled_loads(device: &Device) {
    for mut case in Case::all(3) {
        let (height, depth) = (case.random.i32(1..12), case.random.i32(1..4));
        let at = [8 * case.random.i32(-1..=case.sizes[0] / 8), case.random.i32(-2..3), case.random.i32(-1..3)];
        let rows = extended(&extended(&[vec![at[0]]], at[1]..at[1] + height), at[2]..at[2] + depth);
        let copy = MapCopy::Tiled(vec![case.width as u32, height as u32, depth as u32]);
        case.check_load(device, copy, LoadMode::Tiled, &at, &[], &rows);
    }
}

fn im2col_loads(device: &Device) {
    for (axes, mode) in [(1, LoadMode::Im2col3), (2, LoadMode::Im2col4), (3, LoadMode::Im2col5)] {
        for mut case in Case::all(axes + 2) {
            let mut draw = |least, most| Vec::from_iter((0..axes).map(|_| case.random.i32(least..=most)));
            let (lower, upper, strides, tap) = (draw(-2, 0), draw(-2, 2), draw(1, 3), draw(0, 3));
            let (copy, mut rows) = case.im2col(lower, upper, strides.into_iter().map(i32::cast_unsigned).collect());
            let at = rows[0].clone();
            for row in &mut rows {
                row[1..].iter_mut().zip(&tap).for_each(|(index, tap)| *index += tap);
            }
            case.check_load(device, copy, mode, &at, &tap, &rows);
        }
    }
}

fn im2col_stores(device: &Device) {
    for mut case in Case::all(3) {
        // A store is clipped only to whole 16 bytes.
        case.sizes[0] = case.sizes[0] / 8 * 8;
        let (copy, rows) = case.im2col(vec![0], vec![0], vec![1]);
        let places = case.places(&rows);
        let (input, before): (Vec<u16>, _) = (noise(places.len()), vec![0u16; case.len()]);
        let mut expected = before.clone();
        for (place, &value) in places.iter().zip(&input) {
            place.inspect(|&index| expected[index] = value);
        }

        let (bytes, layout) = (2 * input.len(), case.layout(copy));
        let args = &[case.offset as i32, bytes as i32, rows[0][0], rows[0][1], rows[0][2]].map(i32::cast_unsigned);
        let probe = Probe { args, output_map: Some(&layout), ..Probe::new("probe_box_store", case.offset + bytes) };
        let wrong = probe.run(device, &input, &before).iter().zip(&expected).position(|(found, right)| found != right);
        assert_eq!(wrong, None, "the first wrong element, given {args:?} and {layout:?}");
    }
}

fn loads_round_to_tf32(device: &Device) {
    // Around a tie that goes down, a tie that goes up, a carry, a subnormal, overflow, an infinity and NaNs.
    let (input, expected): (Vec<u32>, Vec<u32>) = [
        (0x3f80_0fff, 0x3f80_0000),
        (0x3f80_1000, 0x3f80_0000),
        (0x3f80_1001, 0x3f80_2000),
        (0xbf80_3000, 0xbf80_4000),
        (0x3fff_ffff, 0x4000_0000),
        (0x0000_3fff, 0x0000_4000),
        (0x7f7f_ffff, 0x7f80_0000),
        (0xff80_0000, 0xff80_0000),
        (0x7fc0_0000, 0x7fff_e000),
        (0x7f80_0001, 0x7fff_e000),
        (0xffff_ffff, 0x7fff_e000),
        (0x8000_0000, 0x8000_0000),
    ]
    .into_iter()
    .unzip();
    let bytes = size_of_val(&input[..]);
    let layout = MapLayout {
        element_bytes: 4,
        sizes: vec![input.len() as u64, 1, 1],
        byte_strides: vec![bytes as u64; 2],
        swizzle_bytes: 0,
        rounds_to_tf32: true,
        copy: MapCopy::Tiled(vec![input.len() as u32, 1, 1]),
    };
    let (args, probe) = (&[0, bytes as u32, LoadMode::Tiled as u32], Probe::new("probe_box_load", bytes + 8));
    Probe { args, input_map: Some(&layout), ..probe }.check(device, &input, &expected);
}
