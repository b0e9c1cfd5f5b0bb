//! Copies through tensor maps.

use crate::{
    fault::require,
    machine::{Access, BoxCopy, BoxRow, CHUNK_BYTES, Machine, linger, require_capability, with},
    tensor_map::{Map, corner_bits},
};

/// A position in a tensor, innermost axis first.
type Position = [i64; 5];

/// `prefetch.tensormap`.
pub fn prefetch_tensor_map(map: u64) {
    require_capability("prefetch.tensormap", 90);
    with(|machine| machine.global.tensor_map(map));
}

/// `cp.async.bulk.tensor` to shared memory in tiled mode.
pub fn tma_load_tiled(map: u64, to: u32, barrier: u32, at: &[i32]) {
    with_map(map, Map::TILED, at, |machine, map, start| {
        let copy = resolve(machine, map, to, tiled_rows(map, start), Access::Read);
        load(machine, copy, barrier);
    });
}

/// `cp.async.bulk.tensor` to shared memory in im2col mode.
pub fn tma_load_im2col(map: u64, to: u32, barrier: u32, at: &[i32], tap: &[u16]) {
    with_map(map, Map::IM2COL, at, |machine, map, start| {
        let copy = resolve(machine, map, to, im2col_rows(map, start, tap), Access::Read);
        load(machine, copy, barrier);
    });
}

/// `cp.async.bulk.tensor` to global memory in im2col mode. It drops channels and images past the tensor's last.
pub fn tma_store_im2col(map: u64, from: u32, at: &[i32]) {
    with_map(map, Map::IM2COL, at, |machine, map, start| {
        require!(at.iter().all(|&index| index >= 0), InvalidOperand, "a tensor store starts at {at:?}, below zero");
        let inside = map.lower.iter().all(|&corner| corner >= 0) && map.upper.iter().all(|&corner| corner <= 0);
        require!(inside, InvalidOperand, "stores through a map whose corners leave the tensor, which PTX forbids");
        let whole = (map.sizes[0] * map.byte_strides[0]).is_multiple_of(16);
        require!(whole, InvalidOperand, "stores to rows that end within 16 bytes, which the hardware writes past");
        let copy = resolve(machine, map, from, im2col_rows(map, start, &[]), Access::Write);
        machine.begin_store(copy);
    });
}

/// `cp.async.bulk.commit_group`.
pub fn tma_commit_stores() {
    require_capability("cp.async.bulk", 90);
    with(|machine| machine.thread().stores.commit());
}

/// `cp.async.bulk.wait_group.read`.
pub fn tma_wait_stores_read(pending: u32) {
    require_capability("cp.async.bulk", 90);
    let due = with(|machine| machine.thread().stores.retire(pending));
    if !due.is_empty() {
        linger();
        with(|machine| due.iter().for_each(|copy| machine.end_store(copy)));
    }
}

/// Checks that the map at `address` suits an instruction, and acts on it and on the box's first position.
fn with_map(address: u64, mode: u64, at: &[i32], action: impl FnOnce(&mut Machine, &Map, Position)) {
    require_capability("cp.async.bulk.tensor", 90);
    with(|machine| {
        let map = machine.global.tensor_map(address);
        let (rank, given) = (usize::from(map.rank), at.len());
        require!(map.mode == mode, InvalidOperand, "the tensor map is encoded for the other of tiled and im2col");
        require!(rank == given, InvalidOperand, "gives {given} coordinates to a tensor map of rank {rank}");
        let start: Position = std::array::from_fn(|axis| at.get(axis).map_or(0, |&index| index.into()));
        let byte = start[0] * map.byte_strides[0] as i64;
        require!(
            byte % 16 == 0,
            Misaligned,
            "a box starts {byte} bytes along the innermost axis, not a multiple of 16"
        );
        action(machine, &map, start);
    });
}

/// Where each row of a tiled box starts.
fn tiled_rows(map: &Map, start: Position) -> impl Iterator<Item = Position> {
    let sizes = map.box_sizes.map(i64::from);
    (0..sizes[1..].iter().product()).map(move |mut row: i64| {
        let mut position = start;
        for axis in 1..position.len() {
            position[axis] += row % sizes[axis];
            row /= sizes[axis];
        }
        position
    })
}

/// Where each pixel of a box starts. They traverse the bounding box, width first, and go on into the next image.
fn im2col_rows(map: &Map, start: Position, tap: &[u16]) -> impl Iterator<Item = Position> {
    let axes = usize::from(map.rank) - 2;
    let bounds = |axis: usize| i64::from(map.lower[axis])..map.sizes[axis + 1] as i64 + i64::from(map.upper[axis]);
    for axis in 0..axes {
        let (first, bounds) = (start[axis + 1], bounds(axis));
        let inside = bounds.contains(&first);
        require!(inside, InvalidOperand, "a run starts at {first} on spatial axis {axis}, outside {bounds:?}");
    }
    let bits = corner_bits(axes);
    require!(tap.iter().all(|&t| u32::from(t) >> bits == 0), InvalidOperand, "tap {tap:?} needs over {bits} bits");

    let next = move |&pixel: &Position| {
        let mut next = pixel;
        for axis in 0..axes {
            next[axis + 1] += i64::from(map.traversal_strides[axis]);
            if next[axis + 1] < bounds(axis).end {
                return Some(next);
            }
            next[axis + 1] = bounds(axis).start;
        }
        next[axes + 1] += 1;
        Some(next)
    };
    std::iter::successors(Some(start), next).take(map.box_sizes[1].into()).map(move |mut pixel| {
        pixel[1..].iter_mut().zip(tap).for_each(|(index, &tap)| *index += i64::from(tap));
        pixel
    })
}

/// Clips each row to the tensor, and checks what is left against the launch's regions.
fn resolve(
    machine: &mut Machine,
    map: &Map,
    address: u32,
    rows: impl Iterator<Item = Position>,
    access: Access,
) -> BoxCopy {
    let (element_bytes, width) = (map.byte_strides[0] as u32, i64::from(map.box_sizes[0]));
    let (row_bytes, swizzle_bytes) = (width as u32 * element_bytes, u32::from(map.swizzle_bytes));
    let modelled = swizzle_bytes == 0 || swizzle_bytes == row_bytes;
    require!(modelled, Unsupported, "rows of {row_bytes} bytes under a swizzle of {swizzle_bytes} are not modelled");
    let row = |mut position: Position| {
        let (first, end) = ((-position[0]).max(0), (map.sizes[0] as i64 - position[0]).min(width));
        position[0] += first;
        if first >= end || position.iter().zip(map.sizes).any(|(&index, size)| index as u64 >= size) {
            return BoxRow::OUTSIDE;
        }
        let offsets = position.iter().zip(map.byte_strides).map(|(&index, stride)| stride.wrapping_mul(index as u64));
        let inside = first as u32 * element_bytes..end as u32 * element_bytes;
        let start = offsets.fold(map.address, u64::wrapping_add);
        BoxRow { global: machine.global.pointer(start, inside.len() as u64, CHUNK_BYTES.into(), access), inside }
    };
    let rows: Vec<_> = rows.map(row).collect();
    let offset = machine.block().shared.offset(address, row_bytes.saturating_mul(rows.len() as u32), 128);
    BoxCopy { offset, row_bytes, swizzle_bytes, rounds_to_tf32: map.rounds_to_tf32 != 0, rows }
}

fn load(machine: &mut Machine, copy: BoxCopy, barrier: u32) {
    let barrier = machine.mbarrier_offset(barrier);
    machine.begin_load(copy, barrier);
}
