//! Matrices that are spread over a warp's registers.

use std::array;

use bytemuck::{bytes_of, cast, pod_read_unaligned};

use super::{Format, dp4a};
use crate::{
    adder::{Adder, Factors},
    machine::{CHUNK_BYTES, LANES, collective, require_capability, require_fp8},
};

/// `ldmatrix` of `COUNT` matrices.
pub fn load_matrices<const COUNT: usize>(address: u32, transpose: bool) -> [u32; COUNT] {
    const { assert!(matches!(COUNT, 1 | 2 | 4), "one instruction loads 1, 2 or 4 matrices") };
    let words = load_fragments(address, COUNT, transpose);
    array::from_fn(|matrix| words[matrix])
}

fn load_fragments(address: u32, count: usize, transpose: bool) -> [u32; 4] {
    require_capability("ldmatrix", 75);
    cast(collective(if transpose { "ldmatrix.trans" } else { "ldmatrix" }, address, |machine, addresses| {
        machine.require_whole_warp("ldmatrix");
        let mut rows = [[0u16; 8]; LANES];
        for (lane, row) in rows.iter_mut().enumerate().take(8 * count) {
            *row = machine.as_lane(lane, |machine| {
                let offset = machine.block().shared.offset(addresses[lane], CHUNK_BYTES, CHUNK_BYTES);
                pod_read_unaligned(machine.read_shared(machine.rank, offset, CHUNK_BYTES))
            });
        }
        array::from_fn(|lane| -> [u16; 8] {
            array::from_fn(|index| {
                let (matrix, row, column) = (index / 2, lane / 4, 2 * (lane % 4) + index % 2);
                if transpose { rows[8 * matrix + column][row] } else { rows[8 * matrix + row][column] }
            })
        })
    }))
}

/// `stmatrix.x4`.
pub fn store_matrices(address: u32, words: [u32; 4], transpose: bool) {
    require_capability("stmatrix", 90);
    let [a, b, c, d] = words;
    collective(if transpose { "stmatrix.trans" } else { "stmatrix" }, [a, b, c, d, address], |machine, operands| {
        machine.require_whole_warp("stmatrix");
        array::from_fn(|lane| {
            let (matrix, row) = (lane / 8, lane % 8);
            let element =
                |row: usize, column: usize| (operands[4 * row + column / 2][matrix] >> (column % 2 * 16)) as u16;
            let data: [u16; 8] = array::from_fn(|i| if transpose { element(i, row) } else { element(row, i) });
            machine.as_lane(lane, |machine| {
                let offset = machine.block().shared.offset(operands[lane][4], CHUNK_BYTES, CHUNK_BYTES);
                machine.write_shared(offset, bytes_of(&data));
            });
        })
    })
}

/// `mma.sync`, given the formats of A and B: `m16n8k32` for 8-bit formats, `m16n8k16` for 16-bit ones, `m16n8k8` for tf32.
///
/// FP8 is added in 14 bits, as on Ada. Later GPUs keep more.
pub fn mma(formats: [Format; 2], acc: [f32; 4], a: [u32; 4], b: [u32; 2]) -> [f32; 4] {
    require_capability("mma.sync", 80);
    if matches!(formats[0], Format::E4m3 | Format::E5m2) {
        require_fp8("mma.sync of FP8");
    }
    let [c0, c1, c2, c3] = acc.map(f32::to_bits);
    collective("mma.sync", [a[0], a[1], a[2], a[3], b[0], b[1], c0, c1, c2, c3], |machine, registers| {
        machine.require_whole_warp("mma.sync");
        // A row is eight words: one from each of four lanes in one register, then the same in another.
        let row = |format: Format, quad: usize, halves: [usize; 2]| {
            let words: [u32; 8] = array::from_fn(|word| registers[4 * quad + word % 4][halves[word / 4]]);
            Factors::of_row(format, move |k| format.element(bytes_of(&words), k))
        };
        let (mut a, mut b) = (Vec::with_capacity(32), Vec::with_capacity(16));
        (0..16).for_each(|index| a.extend(row(formats[0], index % 8, [index / 8, 2 + index / 8])));
        (0..8).for_each(|index| b.extend(row(formats[1], index, [4, 5])));
        let adder = Adder::of(machine.capability, formats[0]);
        array::from_fn(|lane| -> [f32; 4] {
            array::from_fn(|index| {
                adder.dot_of_rows(f32::from_bits(registers[lane][6 + index]), [&a, &b], accumulator_place(lane, index))
            })
        })
    })
}

/// `mma.sync.m16n8k8` for f16.
pub fn mma_k8(acc: [f32; 4], a: [u32; 2], b: u32) -> [f32; 4] {
    const NAME: &str = "mma.sync.m16n8k8";
    const DEPTH: usize = 8;
    require_capability(NAME, 75);
    let [c0, c1, c2, c3] = acc.map(f32::to_bits);
    collective(NAME, [a[0], a[1], b, c0, c1, c2, c3], |machine, registers| {
        machine.require_whole_warp(NAME);
        // A row is four words: one from each of four lanes.
        let row = |quad: usize, register: usize| {
            let words: [u32; 4] = array::from_fn(|word| registers[4 * quad + word][register]);
            Factors::new(Format::F16, |k| if k < DEPTH { Format::F16.element(bytes_of(&words), k) } else { 0.0 })
        };
        let a: [_; 16] = array::from_fn(|index| row(index % 8, index / 8));
        let b: [_; 8] = array::from_fn(|index| row(index, 2));
        let adder = Adder::of(machine.capability, Format::F16).with_depth(DEPTH);
        array::from_fn(|lane| -> [f32; 4] {
            array::from_fn(|index| {
                let (row, column) = accumulator_place(lane, index);
                adder.dot(f32::from_bits(registers[lane][3 + index]), &a[row], &b[column])
            })
        })
    })
}

/// `mma.sync.m8n8k16` for integers.
pub fn mma_m8(formats: [Format; 2], acc: [f32; 2], a: u32, b: u32) -> [f32; 2] {
    const NAME: &str = "mma.sync.m8n8k16";
    require_capability(NAME, 75);
    collective(NAME, [a, b, acc[0].to_bits(), acc[1].to_bits()], |machine, registers| {
        machine.require_whole_warp(NAME);
        array::from_fn(|lane| -> [f32; 2] {
            array::from_fn(|index| {
                let (row, column) = accumulator_place(lane, index);
                let add = |sum, word: usize| {
                    dp4a(formats, registers[4 * row + word][0], registers[4 * column + word][1], sum)
                };
                cast((0..4).fold(registers[lane][2 + index].cast_signed(), add))
            })
        })
    })
}

/// `mma.sync` in f64: `m8n8k4` if `HALVES` is 1, and `m16n8k4` if it is 2. Each sum is a chain of fused multiply-adds.
pub fn dmma<const HALVES: usize>(acc: [[f64; 2]; HALVES], a: [f64; HALVES], b: f64) -> [[f64; 2]; HALVES] {
    let (instruction, capability) =
        if HALVES == 1 { ("mma.sync.m8n8k4.f64", 80) } else { ("mma.sync.m16n8k4.f64", 90) };
    require_capability(instruction, capability);
    let mut operands = [b; 7];
    for half in 0..HALVES {
        operands[1 + 3 * half..][..3].copy_from_slice(&[a[half], acc[half][0], acc[half][1]]);
    }
    collective(instruction, operands, |machine, registers| {
        machine.require_whole_warp(instruction);
        array::from_fn(|lane| {
            array::from_fn(|half| {
                array::from_fn(|element| {
                    let (row, column) = accumulator_place(lane, element);
                    (0..4).fold(registers[lane][2 + 3 * half + element], |sum, k| {
                        registers[4 * row + k][1 + 3 * half].mul_add(registers[4 * column + k][0], sum)
                    })
                })
            })
        })
    })
}

/// The row and the column that a lane's accumulator register holds, among a warp's 16 rows.
pub(super) fn accumulator_place(lane: usize, register: usize) -> (usize, usize) {
    (lane / 4 + 8 * (register / 2 % 2), 8 * (register / 4) + 2 * (lane % 4) + register % 2)
}
