//! The tensor cores, and the instructions that load their operands. Those are small integers, so every sum is exact.

use std::array;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use warpweft_kernels::instr::mma::Format;
use warpweft_kernels::ops::conformance::{Lines, WgmmaSpec};
use warpweft_kernels::table::conformance::ROWS;

use super::{Probe, THREADS, noise, swizzle};
use crate::Device;
use crate::testing::on_both_back_ends;

on_both_back_ends!(ldmatrix, stmatrix, mma_k8, mma, dmma, wgmma, wgmma_from_any_line, wgmma_from_registers);
on_both_back_ends!(mma_of_integers, wgmma_of_fp8_keeps_14_bits);

/// Two elements of the 8×8 matrix `matrix` of the warp of `thread`, among rows that its lanes point at backwards.
fn fragment(rows: &[[u16; 8]], thread: usize, matrix: usize, transposed: bool) -> [u16; 2] {
    array::from_fn(|element| {
        let (row, column) = (thread % 32 / 4, 2 * (thread % 4) + element);
        let (row, column) = if transposed { (column, row) } else { (row, column) };
        rows[THREADS - 1 - (thread / 32 * 32 + 8 * matrix + row)][column]
    })
}

fn ldmatrix(device: &Device) {
    let rows = noise(THREADS);
    let mut expected = Vec::new();
    for thread in 0..THREADS {
        for transposed in [false, true] {
            expected.extend([0, 0, 1, 0, 1, 2, 3].map(|matrix| fragment(&rows, thread, matrix, transposed)));
        }
    }
    Probe::new("probe_ldmatrix", 16 * THREADS).check(device, &rows, &expected);
}

fn stmatrix(device: &Device) {
    let rows = noise(THREADS);
    for transposed in [false, true] {
        let input = Vec::from_iter((0..4 * THREADS).map(|word| fragment(&rows, word / 4, word % 4, transposed)));
        Probe { args: &[transposed.into()], ..Probe::new("probe_stmatrix", 16 * THREADS) }.check(device, &input, &rows);
    }
}

/// Random rows along K.
struct Operand {
    values: Vec<Vec<f32>>,
    /// The same rows, encoded.
    bytes: Vec<Vec<u8>>,
}

impl Operand {
    fn new(random: &mut fastrand::Rng, format: Format, rows: usize, row_bytes: usize) -> Self {
        let mut value = || match format {
            Format::I8 => f32::from(random.i8(..)),
            Format::U8 => f32::from(random.u8(..)),
            Format::E5m2 => f32::from(random.i8(-8..=8)),
            _ => f32::from(random.i8(-9..=9)),
        };
        let depth = row_bytes / format.bytes() as usize;
        Self::of(format, Vec::from_iter((0..rows).map(|_| Vec::from_iter((0..depth).map(|_| value())))))
    }

    fn of(format: Format, values: Vec<Vec<f32>>) -> Self {
        let encode = |&value: &f32| match format {
            Format::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Format::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            // The low bits must be ignored, not rounded.
            Format::Tf32 => (value.to_bits() | 0x1fff).to_le_bytes().to_vec(),
            Format::E4m3 => vec![F8E4M3::from_f32(value).to_bits()],
            Format::E5m2 => vec![F8E5M2::from_f32(value).to_bits()],
            Format::I8 | Format::U8 => vec![value as i32 as u8],
        };
        Self { bytes: values.iter().map(|row| row.iter().flat_map(encode).collect()).collect(), values }
    }

    fn word(&self, row: usize, word: usize) -> u32 {
        u32::from_le_bytes(self.bytes[row].as_chunks().0[word])
    }

    /// A thread's words of the first 32 bytes, where warp `w` has rows `16 * w` on.
    fn fragment(&self, thread: usize) -> [u32; 4] {
        let (row, member) = (thread / 32 * 16 + thread % 32 / 4, thread % 4);
        [(0, 0), (8, 0), (0, 4), (8, 4)].map(|(down, on)| self.word(row + down, member + on))
    }

    /// Appends the operand to an image of shared memory, `shift` lines into a tile whose other bytes are all ones.
    ///
    /// Returns its offset, the bytes of a box, and the bytes from its first k-block to the next.
    fn lay_out(&self, image: &mut Vec<u8>, Lines { span, transposed }: Lines, shift: usize) -> [u32; 3] {
        let column = |k: usize| self.bytes.iter().flat_map(|row| [row[2 * k], row[2 * k + 1]]).collect();
        let lines = if transposed { (0..self.values[0].len()).map(column).collect() } else { self.bytes.clone() };
        let (span, tile) = (span as usize, image.len());
        let (start, box_bytes) = (tile + shift * span, (lines.len() + 8) * span);
        image.resize((tile + lines[0].len().div_ceil(span) * box_bytes).next_multiple_of(1024), 0xff);
        for (index, line) in lines.iter().enumerate() {
            for (byte_index, &byte) in line.iter().enumerate() {
                image[swizzle(start + byte_index / span * box_bytes + index * span + byte_index % span, span)] = byte;
            }
        }
        let k_block_bytes = if transposed { 16 * span } else { 32 / span * box_bytes + 32 % span };
        [start, box_bytes, k_block_bytes].map(|bytes| bytes as u32)
    }
}

/// The sum that a thread's accumulator `register` holds, where warp `w` has rows `16 * w` on of `a`.
fn sum(a: &Operand, b: &Operand, thread: usize, register: usize) -> f32 {
    let (warp, group, member) = (thread / 32, thread % 32 / 4, thread % 4);
    let row = 16 * warp + group + if register % 4 < 2 { 0 } else { 8 };
    let column = register / 4 * 8 + 2 * member + register % 2;
    a.values[row].iter().zip(&b.values[column]).map(|(a, b)| a * b).sum()
}

fn mma_k8(device: &Device) {
    let mut random = fastrand::Rng::with_seed(0);
    let [a, b] = [64, 8].map(|rows| Operand::new(&mut random, Format::F16, rows, 16));
    let (mut input, mut expected) = (Vec::new(), Vec::new());
    for thread in 0..THREADS {
        let (first_row, group, member) = (thread / 32 * 16, thread % 32 / 4, thread % 4);
        input.extend([a.word(first_row + group, member), a.word(first_row + group + 8, member), b.word(group, member)]);
        for register in 0..4 {
            let before = f32::from(random.i8(..));
            input.push(before.to_bits());
            expected.push(before + sum(&a, &b, thread, register));
        }
    }
    Probe::new("probe_mma_k8", 0).check(device, &input, &expected);
}

fn mma(device: &Device) {
    let mut random = fastrand::Rng::with_seed(0);
    for format in [Format::Bf16, Format::F16, Format::Tf32] {
        let [a, b] = [64, 8].map(|rows| Operand::new(&mut random, format, rows, 32));
        let (mut input, mut expected) = (Vec::new(), Vec::new());
        for thread in 0..THREADS {
            let (group, member) = (thread % 32 / 4, thread % 4);
            input.extend(a.fragment(thread));
            input.extend([0, 4].map(|on| b.word(group, member + on)));
            for register in 0..4 {
                let before = f32::from(random.i8(..));
                input.push(before.to_bits());
                expected.push(before + sum(&a, &b, thread, register));
            }
        }
        Probe { args: &[format as u32], ..Probe::new("probe_mma", 0) }.check(device, &input, &expected);
    }
}

/// The accumulators start anywhere, so some sums wrap.
fn mma_of_integers(device: &Device) {
    let mut random = fastrand::Rng::with_seed(0);
    for args in [[0, 0], [0, 1], [1, 0], [1, 1]] {
        let mut operand =
            |i: usize| Operand::new(&mut random, [Format::I8, Format::U8][args[i] as usize], [64, 8][i], 32);
        let (a, b, mut input, mut expected) = (operand(0), operand(1), Vec::new(), Vec::new());
        for thread in 0..THREADS {
            input.extend(a.fragment(thread));
            input.extend([0, 4].map(|on| b.word(thread % 32 / 4, thread % 4 + on)));
            for register in 0..4 {
                let before = [random.i32(..), i32::MAX, i32::MIN, 0][register];
                input.push(before.cast_unsigned());
                expected.push(before.wrapping_add(sum(&a, &b, thread, register) as i32));
            }
        }
        for name in ["probe_mma_integers", "probe_mma_m8_integers"] {
            Probe { args: &args, ..Probe::new(name, 0) }.check(device, &input, &expected);
        }
    }
}

/// These operands are no integers, so the bits also show that each sum is a chain of FMAs, in the order of k.
fn dmma(device: &Device) {
    let mut random = fastrand::Rng::with_seed(0);
    let [a, b] = [64, 8].map(|rows| Vec::from_iter((0..rows).map(|_| [(); 4].map(|()| random.f64() - 0.5))));
    let (mut input, mut expected) = (Vec::new(), Vec::new());
    for thread in 0..THREADS {
        let (group, member) = (thread % 32 / 4, thread % 4);
        let rows = [0, 8].map(|down| a[thread / 32 * 16 + group + down]);
        input.extend([rows[0][member], rows[1][member], b[group][member]]);
        for register in 0..4 {
            let (before, row, column) = (random.f64(), rows[register / 2], b[2 * member + register % 2]);
            input.push(before);
            expected.push(row.iter().zip(column).fold(before, |sum, (a, b)| a.mul_add(b, sum)));
        }
    }
    for name in ["probe_dmma8", "probe_dmma16"] {
        Probe::new(name, 0).check(device, &input, &expected);
    }
}

/// Checks every `wgmma` probe, on operands that start `shifts` lines into their tiles.
fn check_wgmma(device: &Device, shifts: [usize; 2]) {
    let mut random = fastrand::Rng::with_seed(0);
    for row in ROWS {
        let Some(spec @ WgmmaSpec { formats, columns, .. }) = row.spec else { continue };
        let [a, b] = [0, 1].map(|i| Operand::new(&mut random, formats[i], [64, columns as usize][i], 64));
        let (registers, is_integer) = (columns as usize / 2, matches!(formats[0], Format::I8 | Format::U8));
        for (index, bits) in run_wgmma(device, (row.entry.name, spec), [&a, &b], shifts).into_iter().enumerate() {
            let found = if is_integer { bits.cast_signed() as f32 } else { f32::from_bits(bits) };
            assert_eq!(found, sum(&a, &b, index / registers, index % registers), "value {index} of {}", row.entry.name);
        }
    }
}

/// The bits of each thread's accumulators.
fn run_wgmma(
    device: &Device,
    (name, spec): (&str, WgmmaSpec),
    operands: [&Operand; 2],
    shifts: [usize; 2],
) -> Vec<u32> {
    let mut image = Vec::new();
    let places = [0, 1].map(|i| operands[i].lay_out(&mut image, spec.operands[i], shifts[i]));
    let args = &[&[image.len() as u32], places.as_flattened()].concat();
    Probe { args, ..Probe::new(name, image.len()) }.reports(device, &image, THREADS * spec.columns as usize / 2)
}

/// Adds a power of two to 2^8: in one instruction, and to the accumulator in the next. How often FP8 must be promoted
/// follows from the least that counts.
fn wgmma_of_fp8_keeps_14_bits(device: &Device) {
    let name = "probe_wgmma_e4m3_e4m3";
    let spec = ROWS.iter().find(|row| row.entry.name == name).and_then(|row| row.spec).unwrap();
    let small = |row: usize| 0.5f32.powi(row as i32 % 10);
    for place in [1, 32] {
        let row = |first, second| {
            let mut row = vec![0.0; 64];
            (row[0], row[place]) = (first, second);
            row
        };
        let a = Operand::of(Format::E4m3, Vec::from_iter((0..64).map(|index| row(256.0, small(index)))));
        let b = Operand::of(Format::E4m3, vec![row(1.0, 1.0); spec.columns as usize]);
        let registers = spec.columns as usize / 2;
        for (index, bits) in run_wgmma(device, (name, spec), [&a, &b], [0, 0]).into_iter().enumerate() {
            let exact = sum(&a, &b, index / registers, index % registers);
            let expected = if exact - 256.0 >= 256.0 / 8192.0 { exact } else { 256.0 };
            assert_eq!(f32::from_bits(bits), expected, "the exact sum is {exact}, with its second term at {place}");
        }
    }
}

fn wgmma(device: &Device) {
    check_wgmma(device, [0, 0]);
}

fn wgmma_from_any_line(device: &Device) {
    (1..8).for_each(|shift| check_wgmma(device, [shift, 8 - shift]));
}

fn wgmma_from_registers(device: &Device) {
    let mut random = fastrand::Rng::with_seed(0);
    let probes = [
        ("probe_wgmma_fragment_tf32", Format::Tf32, false),
        ("probe_wgmma_fragment_bf16", Format::Bf16, false),
        ("probe_wgmma_fragment_f16_transposed", Format::F16, true),
    ];
    for (name, format, transposed) in probes {
        let [a, b] = [64, 32].map(|rows| Operand::new(&mut random, format, rows, 32));
        let mut image = Vec::from_iter((0..THREADS).flat_map(|thread| a.fragment(thread)).flat_map(u32::to_le_bytes));
        let bytes = image.len() + 32 * 128;
        b.lay_out(&mut image, Lines { span: 128, transposed }, 0);
        image.resize(bytes, 0);
        let expected = Vec::from_iter((0..THREADS * 16).map(|index| sum(&a, &b, index / 16, index % 16)));
        Probe::new(name, image.len()).check(device, &image, &expected);
    }
}
