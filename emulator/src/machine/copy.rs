//! Asynchronous copies between global and shared memory. They are checked when they start, and move data when they end.

use std::{ops::Range, ptr};

use super::shared::Writer;
use super::{CHUNK_BYTES, Machine, Space, Touch, swizzled};
use crate::fault::require;

/// The innermost axis of a box.
#[derive(Clone)]
pub(crate) struct BoxRow {
    /// The bytes of the row that lie in the tensor. They start at a whole chunk.
    pub inside: Range<u32>,
    /// The first of those in global memory. They have been checked for the copy's kind of access.
    pub global: *mut u8,
}

impl BoxRow {
    pub const OUTSIDE: Self = Self { inside: 0..0, global: ptr::null_mut() };
}

/// A box of a tensor, and its place in shared memory.
#[derive(Clone)]
pub(crate) struct BoxCopy {
    pub offset: u32,
    pub row_bytes: u32,
    pub swizzle_bytes: u32,
    pub rounds_to_tf32: bool,
    pub rows: Vec<BoxRow>,
}

impl BoxCopy {
    pub fn bytes(&self) -> u32 {
        self.row_bytes * self.rows.len() as u32
    }

    /// For each chunk: its offset in shared memory, its global address, and how many of its bytes lie in the tensor.
    fn chunks(&self) -> impl Iterator<Item = (u32, *mut u8, usize)> {
        self.rows.iter().zip(0..).flat_map(move |(BoxRow { inside, global }, row)| {
            (0..self.row_bytes).step_by(CHUNK_BYTES as usize).map(move |byte| {
                let offset = swizzled(self.offset + row * self.row_bytes + byte, self.swizzle_bytes);
                if inside.contains(&byte) {
                    let global = global.wrapping_add((byte - inside.start) as usize);
                    (offset, global, (inside.end - byte).min(CHUNK_BYTES) as usize)
                } else {
                    (offset, ptr::null_mut(), 0)
                }
            })
        })
    }
}

/// Copies on their way to one block, which an `mbarrier` tracks.
pub(super) struct Load {
    copies: Copies,
    pub rank: usize,
    /// The barrier's offset.
    barrier: u32,
    /// The first thread that started any.
    pub issuer: usize,
}

enum Copies {
    Box(BoxCopy),
    /// Those of all threads that hold the barrier. They count as one byte.
    Small(Vec<SmallCopy>),
}

/// A `cp.async`.
pub(crate) struct SmallCopy {
    pub offset: u32,
    /// The bytes that it writes.
    pub size: u32,
    pub global: *const u8,
    /// The bytes that it reads, which have been checked.
    pub bytes: u32,
}

/// A chunk that starts with `bytes` from global memory, and goes on with zeros.
///
/// # Safety
///
/// `bytes` is zero, or at most a chunk that [`GlobalMemory::pointer`](super::GlobalMemory::pointer) has checked.
unsafe fn fetch(global: *const u8, bytes: usize) -> [u8; CHUNK_BYTES as usize] {
    let mut data = [0; _];
    // SAFETY: the caller's contract. Any pointer is valid for zero bytes.
    unsafe { global.copy_to_nonoverlapping(data.as_mut_ptr(), bytes) };
    data
}

/// The copy engine's rounding of an f32's bits.
fn nearest_even_tf32(bits: u32) -> u32 {
    if f32::from_bits(bits).is_nan() { 0x7fff_e000 } else { (bits + 0xfff + (bits >> 13 & 1)) & !0x1fff }
}

impl Machine {
    pub fn begin_small_copy(&mut self, copy: SmallCopy) {
        self.block().shared.begin_write(copy.offset, copy.size);
        self.thread().copies.push(copy);
    }

    pub fn end_small_copy(&mut self, copy: &SmallCopy) {
        self.check_for_race(Space::Shared, copy.offset.into(), copy.size, Touch::WRITE);
        self.land_small_copy(copy, self.rank, self.as_writer());
    }

    fn land_small_copy(&mut self, copy: &SmallCopy, rank: usize, writer: Writer) {
        // SAFETY: the bytes were checked.
        let data = unsafe { fetch(copy.global, copy.bytes as usize) };
        self.blocks[rank].shared.end_write(copy.offset, &data[..copy.size as usize], writer);
    }

    /// Keeps the running block's `barrier` in its phase until the running thread's `cp.async`s have landed.
    pub fn hold_for_small_copies(&mut self, barrier: u32) {
        self.thread().copies.commit();
        let (rank, own) = (self.rank, self.thread().copies.retire(0));
        let held = self.loads.iter_mut().find_map(|load| match &mut load.copies {
            Copies::Small(copies) if (load.rank, load.barrier) == (rank, barrier) => Some(copies),
            _ => None,
        });
        if let Some(copies) = held {
            copies.extend(own);
        } else {
            self.add_missing_bytes(rank, barrier, 1);
            self.loads.push(Load { copies: Copies::Small(own), rank, barrier, issuer: self.current });
        }
    }

    /// Starts a tensor load into the running block, whose bytes its `barrier` counts.
    pub fn begin_load(&mut self, copy: BoxCopy, barrier: u32) {
        self.require_published(self.rank, barrier);
        let shared = &mut self.block().shared;
        for (offset, ..) in copy.chunks() {
            shared.check_bounds(offset, CHUNK_BYTES);
            shared.begin_write(offset, CHUNK_BYTES);
        }
        self.loads.push(Load { copies: Copies::Box(copy), rank: self.rank, barrier, issuer: self.current });
    }

    pub(super) fn is_awaited(&self, load: &Load) -> bool {
        self.mbarrier(load.rank, load.barrier).awaited
    }

    pub(super) fn land(&mut self, load: &Load) {
        let bytes = match &load.copies {
            Copies::Box(copy) => {
                self.land_box(copy, load.rank);
                copy.bytes()
            }
            Copies::Small(copies) => {
                copies.iter().for_each(|copy| self.land_small_copy(copy, load.rank, Writer::HeldCopy(self.clock)));
                1
            }
        };
        self.add_missing_bytes(load.rank, load.barrier, -i64::from(bytes));
    }

    fn land_box(&mut self, copy: &BoxCopy, rank: usize) {
        for (offset, global, bytes) in copy.chunks() {
            // SAFETY: the rows were checked.
            let mut words: [u32; 4] = bytemuck::cast(unsafe { fetch(global, bytes) });
            if copy.rounds_to_tf32 {
                words = words.map(nearest_even_tf32);
            }
            self.blocks[rank].shared.end_write(offset, bytemuck::bytes_of(&words), Writer::CopyEngine);
        }
    }

    pub fn begin_store(&mut self, copy: BoxCopy) {
        for (offset, _, bytes) in copy.chunks() {
            self.block().shared.check_bounds(offset, CHUNK_BYTES);
            let (_, written) = self.begin_async_read(offset);
            let whole = written.trailing_ones() as usize >= bytes;
            require!(whole, Unwritten, "a tensor store reads shared byte {offset}, which nothing has written");
        }
        self.thread().stores.push(copy);
    }

    pub fn end_store(&mut self, copy: &BoxCopy) {
        let shared = &mut self.block().shared;
        for (offset, global, bytes) in copy.chunks() {
            // SAFETY: the rows were checked. Any pointer is valid for zero bytes.
            unsafe { global.copy_from_nonoverlapping(shared.read(offset, bytes as u32).as_ptr(), bytes) };
            shared.end_async_read(offset);
        }
    }
}
