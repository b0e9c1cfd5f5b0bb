//! A block's shared memory, and what is known about each byte of it.
//!
//! Instructions take *addresses*, which start at [`SharedMemory::base`]. [`SharedMemory::offset`] checks one and turns
//! it into an *offset* from that start, which the rest of the emulator uses. No instruction's access straddles two chunks.
//! Dynamic shared memory comes first, and each static array follows when a thread first names it.

use std::slice;

use super::{Access, Machine, Space, Touch};
use crate::fault::require;

/// The unit that swizzles move, and the widest access.
pub(crate) const CHUNK_BYTES: u32 = 16;

/// Where the byte at `offset` lies under a swizzle of `span` bytes (0 for none): bits 7 up flip bits 4 up.
pub(crate) fn swizzled(offset: u32, span: u32) -> u32 {
    offset ^ (offset >> 3 & span.saturating_sub(CHUNK_BYTES))
}

/// The most bytes that a kernel's static arrays may have.
const STATIC_BYTES: u32 = 48 << 10;

/// The parts of so many `bytes` at `address` that lie in one chunk each: their starts, and their masks in the chunks.
pub(super) fn pieces(address: u64, bytes: u32) -> impl Iterator<Item = (u64, u16)> {
    let (size, end) = (u64::from(CHUNK_BYTES), address + u64::from(bytes));
    (address / size..end.div_ceil(size)).map(move |chunk| {
        let (start, end) = (address.max(chunk * size), end.min((chunk + 1) * size));
        (start, (((1u32 << (end - start)) - 1) << (start % size)) as u16)
    })
}

/// What is known of a chunk. Masks have one bit a byte.
#[derive(Clone, Copy, Default)]
struct Chunk {
    written: u16,
    /// Bytes that an asynchronous copy is on its way to.
    incoming: u16,
    /// Bytes that hold an `mbarrier`.
    reserved: u16,
    /// The `wgmma` and tensor stores in flight that read it.
    readers: u32,
    writer: Writer,
}

/// What last wrote a chunk and, if the asynchronous proxy needs a fence to see that, the clock at the time.
#[derive(Clone, Copy, Default)]
pub(super) enum Writer {
    #[default]
    CopyEngine,
    /// It must run the fence, or else the reader.
    Thread(u32, u64),
    /// A `cp.async` that held an `mbarrier`. Any thread of the block may run the fence.
    HeldCopy(u64),
}

impl Chunk {
    fn require_landed(&self, offset: u32, mask: u16, verb: &str) {
        let landed = self.incoming & mask == 0;
        require!(landed, MissingWait, "{verb} shared byte {offset} while an asynchronous copy to it is in flight");
    }

    fn require_readable(&self, offset: u32, mask: u16) {
        self.require_landed(offset, mask, "reads");
        let is_written = self.written & mask == mask;
        require!(is_written, Unwritten, "reads shared byte {offset}, which nothing has written: is a barrier missing?");
    }

    fn require_writable(&self, offset: u32, mask: u16) {
        self.require_landed(offset, mask, "writes");
        require!(self.readers == 0, MissingWait, "writes shared byte {offset} while a wgmma or tensor store reads it");
        require!(self.reserved & mask == 0, InvalidOperand, "writes shared byte {offset}, over an mbarrier");
    }

    fn write(&mut self, offset: u32, mask: u16, writer: Writer) {
        self.require_writable(offset, mask);
        self.written |= mask;
        self.writer = writer;
    }
}

pub(crate) struct SharedMemory {
    base: u32,
    bytes: u32,
    dynamic_bytes: u32,
    /// The key and the size of each static array, and its offset.
    arrays: Vec<((u64, u32), u32)>,
    chunks: Vec<Chunk>,
    /// The chunks' bytes. Kernels hold pointers into it, so it has room for static arrays from the start.
    data: Vec<u128>,
    /// The clock at the last proxy fence of any thread.
    fenced_at: u64,
}

impl SharedMemory {
    /// As on Hopper, the system keeps the first KiB.
    pub const RESERVED_BYTES: u32 = 1024;

    pub(super) fn new(rank: u32, bytes: u32) -> Self {
        let (base, room) = (rank << 24 | Self::RESERVED_BYTES, bytes.next_multiple_of(1024) + STATIC_BYTES);
        let (arrays, chunks, data) = (Vec::new(), Vec::new(), Vec::with_capacity((room / CHUNK_BYTES) as usize));
        let mut memory = Self { base, bytes: 0, dynamic_bytes: bytes, arrays, chunks, data, fenced_at: 0 };
        memory.grow(bytes);
        memory
    }

    /// Grows to so many `bytes`. All ones is a NaN in every type, so a read through a raw pointer gives itself away.
    fn grow(&mut self, bytes: u32) {
        let chunks = bytes.div_ceil(CHUNK_BYTES) as usize;
        require!(chunks <= self.data.capacity(), Unsupported, "its static shared arrays pass {STATIC_BYTES} bytes");
        self.chunks.resize(chunks, Chunk::default());
        self.data.resize(chunks, u128::MAX);
        self.bytes = bytes;
    }

    /// The size of the dynamic part.
    pub fn dynamic_bytes(&self) -> u32 {
        self.dynamic_bytes
    }

    /// The address of the static array that has this `key` and size.
    pub fn array(&mut self, key: u64, bytes: u32) -> u32 {
        if let Some((_, offset)) = self.arrays.iter().find(|array| array.0 == (key, bytes)) {
            return self.base + offset;
        }
        // The PTX builder aligns it so.
        let offset = self.bytes.next_multiple_of(if bytes < 1024 { 128 } else { 1024 });
        self.grow(offset.saturating_add(bytes));
        self.arrays.push(((key, bytes), offset));
        self.base + offset
    }

    /// The host's pointer to the byte at `offset`.
    pub fn pointer(&mut self, offset: u32) -> *mut u8 {
        self.data.as_mut_ptr().cast::<u8>().wrapping_add(offset as usize)
    }

    /// The offset that a host's `pointer` has, if it points here or just past the end.
    pub fn offset_of(&mut self, pointer: *const u8) -> Option<u32> {
        u32::try_from(pointer.addr().wrapping_sub(self.pointer(0).addr())).ok().filter(|&offset| offset <= self.bytes)
    }

    /// Bytes of one chunk, which [`Self::locate`] has found.
    fn data(&mut self, offset: u32, bytes: usize) -> &mut [u8] {
        // SAFETY: the chunk exists. No reference to the other chunks is made, so kernels' pointers stay valid.
        unsafe { slice::from_raw_parts_mut(self.pointer(offset), bytes) }
    }

    /// The address of the first byte. As on Hopper, its top byte is the block's rank.
    pub fn base(&self) -> u32 {
        self.base
    }

    /// Checks the bounds and the alignment of `bytes` at `address`.
    pub fn offset(&self, address: u32, bytes: u32, alignment: u32) -> u32 {
        let offset = address.wrapping_sub(self.base);
        self.check_bounds(offset, bytes);
        require!(offset.is_multiple_of(alignment), Misaligned, "shared byte {offset} is not aligned to {alignment}");
        offset
    }

    pub fn check_bounds(&self, offset: u32, bytes: u32) {
        let (size, start) = (self.bytes, offset.cast_signed());
        let inside = offset < size && bytes <= size - offset;
        require!(inside, OutOfBounds, "accesses {bytes} bytes out of bounds, at shared byte {start} of {size}");
    }

    pub fn read(&mut self, offset: u32, bytes: u32) -> &[u8] {
        let (chunk, mask) = self.locate(offset, bytes);
        chunk.require_readable(offset, mask);
        self.data(offset, bytes as usize)
    }

    fn write(&mut self, offset: u32, data: &[u8], writer: Writer) {
        let (chunk, mask) = self.locate(offset, data.len() as u32);
        chunk.write(offset, mask, writer);
        self.data(offset, data.len()).copy_from_slice(data);
    }

    /// Takes bytes to have been written, by accesses that the emulator cannot see.
    pub fn count_as_written(&mut self, offset: u32, bytes: u32) {
        for (start, mask) in pieces(offset.into(), bytes) {
            self.chunks[start as usize / CHUNK_BYTES as usize].written |= mask;
        }
    }

    /// Sets bytes aside for an `mbarrier`.
    pub(super) fn reserve(&mut self, offset: u32, bytes: u32) {
        let (chunk, mask) = self.locate(offset, bytes);
        chunk.require_writable(offset, mask & !chunk.reserved);
        chunk.reserved |= mask;
        chunk.written &= !mask;
    }

    /// Starts an asynchronous write. Until it ends, any access to these bytes is a fault.
    pub fn begin_write(&mut self, offset: u32, bytes: u32) {
        let (chunk, mask) = self.locate(offset, bytes);
        chunk.require_writable(offset, mask);
        chunk.incoming |= mask;
    }

    /// Ends an asynchronous write.
    pub(super) fn end_write(&mut self, offset: u32, data: &[u8], writer: Writer) {
        let (chunk, mask) = self.locate(offset, data.len() as u32);
        chunk.incoming &= !mask;
        self.write(offset, data, writer);
    }

    /// Ends what [`Machine::begin_async_read`] started.
    pub fn end_async_read(&mut self, offset: u32) {
        self.locate(offset, CHUNK_BYTES).0.readers -= 1;
    }

    /// The chunk that holds these bytes, and their mask in it.
    fn locate(&mut self, offset: u32, bytes: u32) -> (&mut Chunk, u16) {
        let mask = ((1u32 << bytes) - 1) << (offset % CHUNK_BYTES);
        (&mut self.chunks[(offset / CHUNK_BYTES) as usize], mask as u16)
    }
}

impl Machine {
    /// Reads the shared memory of block `rank`, as the running thread.
    pub fn read_shared(&mut self, rank: usize, offset: u32, bytes: u32) -> &[u8] {
        if rank == self.rank {
            self.check_for_race(Space::Shared, offset.into(), bytes, Touch::READ);
        }
        self.blocks[rank].shared.read(offset, bytes)
    }

    /// Writes the running block's shared memory, as the running thread.
    pub fn write_shared(&mut self, offset: u32, data: &[u8]) {
        self.check_for_race(Space::Shared, offset.into(), data.len() as u32, Touch::WRITE);
        let writer = self.as_writer();
        self.block().shared.write(offset, data, writer);
    }

    /// Checks an access of any size that the running thread makes through a pointer, but not for races.
    pub fn check_shared(&mut self, offset: u32, bytes: u32, access: Access) {
        let (writer, shared) = (self.as_writer(), &mut self.block().shared);
        shared.check_bounds(offset, bytes);
        for (start, mask) in pieces(offset.into(), bytes) {
            let chunk = &mut shared.chunks[start as usize / CHUNK_BYTES as usize];
            match access {
                Access::Read => chunk.require_readable(start as u32, mask),
                Access::Write => chunk.write(start as u32, mask, writer),
            }
        }
    }

    /// The running thread, as what writes a chunk now.
    pub(super) fn as_writer(&self) -> Writer {
        Writer::Thread(self.current as u32, self.clock)
    }

    /// Shows the asynchronous proxy what the running thread has written, or has seen written.
    pub fn fence_async_proxy(&mut self) {
        self.clock += 1;
        self.thread().fenced_at = self.clock;
        self.block().shared.fenced_at = self.clock;
    }

    /// Starts reading a chunk through the asynchronous proxy. Until that ends, a write to it is a fault.
    ///
    /// Returns its bytes, and the mask of those that have been written.
    pub fn begin_async_read(&mut self, offset: u32) -> ([u8; CHUNK_BYTES as usize], u16) {
        let shared = &mut self.blocks[self.rank].shared;
        let (block_fenced_at, (chunk, mask)) = (shared.fenced_at, shared.locate(offset, CHUNK_BYTES));
        chunk.require_landed(offset, mask, "reads");
        let fenced = match chunk.writer {
            Writer::CopyEngine => true,
            Writer::Thread(writer, at) => {
                [writer as usize, self.current].iter().any(|&t| self.threads[t].fenced_at > at)
            }
            Writer::HeldCopy(at) => block_fenced_at > at,
        };
        require!(
            fenced,
            MissingFence,
            "reads shared byte {offset} asynchronously, with no proxy fence since its write"
        );
        chunk.readers += 1;
        let written = chunk.written;
        (bytemuck::pod_read_unaligned(shared.data(offset, CHUNK_BYTES as usize)), written)
    }
}
