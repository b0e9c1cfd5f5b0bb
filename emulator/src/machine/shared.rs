//! A block's shared memory, and what is known about each byte of it.
//!
//! Instructions take *addresses*, which start at [`SharedMemory::base`]. [`SharedMemory::offset`] checks one and turns
//! it into an *offset* from that start, which the rest of the emulator uses. No access straddles two chunks.

use super::Machine;
use crate::fault::require;

/// The unit that swizzles move, and the widest access.
pub(crate) const CHUNK_BYTES: u32 = 16;

/// Where the byte at `offset` lies under a swizzle of `span` bytes (0 for none): bits 7 up flip bits 4 up.
pub(crate) fn swizzled(offset: u32, span: u32) -> u32 {
    offset ^ (offset >> 3 & span.saturating_sub(CHUNK_BYTES))
}

/// Masks have one bit a byte.
#[derive(Clone, Copy, Default)]
struct Chunk {
    data: [u8; CHUNK_BYTES as usize],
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

    fn require_writable(&self, offset: u32, mask: u16) {
        self.require_landed(offset, mask, "writes");
        require!(self.readers == 0, MissingWait, "writes shared byte {offset} while a wgmma or tensor store reads it");
        require!(self.reserved & mask == 0, InvalidOperand, "writes shared byte {offset}, over an mbarrier");
    }
}

pub(crate) struct SharedMemory {
    base: u32,
    bytes: u32,
    chunks: Vec<Chunk>,
    /// The clock at the last proxy fence of any thread.
    fenced_at: u64,
}

impl SharedMemory {
    /// As on Hopper, the system keeps the first KiB.
    pub const RESERVED_BYTES: u32 = 1024;

    pub(super) fn new(rank: u32, bytes: u32) -> Self {
        let chunks = vec![Chunk::default(); bytes.div_ceil(CHUNK_BYTES) as usize];
        Self { base: rank << 24 | Self::RESERVED_BYTES, bytes, chunks, fenced_at: 0 }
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
        chunk.require_landed(offset, mask, "reads");
        require!(chunk.written & mask == mask, Unwritten, "reads shared byte {offset}, which nothing has written");
        &chunk.data[(offset % CHUNK_BYTES) as usize..][..bytes as usize]
    }

    fn write(&mut self, offset: u32, data: &[u8], writer: Writer) {
        let (chunk, mask) = self.locate(offset, data.len() as u32);
        chunk.require_writable(offset, mask);
        chunk.data[(offset % CHUNK_BYTES) as usize..][..data.len()].copy_from_slice(data);
        chunk.written |= mask;
        chunk.writer = writer;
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
    /// Reads the shared memory of block `rank`.
    pub fn read_shared(&mut self, rank: usize, offset: u32, bytes: u32) -> &[u8] {
        self.blocks[rank].shared.read(offset, bytes)
    }

    /// Writes the shared memory of block `rank`, as the running thread.
    pub fn write_shared(&mut self, rank: usize, offset: u32, data: &[u8]) {
        let writer = Writer::Thread(self.current as u32, self.clock);
        self.blocks[rank].shared.write(offset, data, writer);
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
        (chunk.data, chunk.written)
    }
}
