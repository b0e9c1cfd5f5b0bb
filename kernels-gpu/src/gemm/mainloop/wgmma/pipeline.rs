//! The circular buffer of stages that the producer fills and consumers empty, with two `mbarrier`s to a stage.

use crate::instr::mbarrier::Mbarrier;
use crate::prelude::*;

/// The shared memory that one stage's barriers take.
pub const BARRIER_BYTES: u32 = 2 * Mbarrier::BYTES;

/// A position in the pipeline: a stage, and the parity of the times that it has been used.
#[derive(Clone, Copy, Debug)]
pub struct Pipeline {
    barriers: Shared,
    stage: Slot,
    parity: u32,
}

impl Pipeline {
    /// Readies a `stage`, which is full after `fills` arrivals and empty again after `releases`.
    ///
    /// # Safety
    ///
    /// One thread calls this for each stage, whose [`BARRIER_BYTES`] are unused. A fence and a block-wide barrier come
    /// before their first use.
    pub unsafe fn init(barriers: Shared, stage: u32, fills: u32, releases: u32) {
        Mbarrier(barriers + stage * BARRIER_BYTES).init(fills);
        Mbarrier(barriers + stage * BARRIER_BYTES + Mbarrier::BYTES).init(releases);
    }

    /// The position of the block's k-tile number `index`.
    pub fn at(barriers: Shared, stages: Slots, index: u32) -> Self {
        Self { barriers, stage: stages.at(index), parity: stages.count.div_rem(index).0 & 1 }
    }

    /// The same position in another pipeline of as many stages, whose barriers start there.
    #[must_use]
    pub fn beside(self, barriers: Shared) -> Self {
        Self { barriers, ..self }
    }

    /// Moves to the next k-tile.
    pub fn advance(&mut self) {
        self.parity ^= u32::from(self.stage.advance());
    }

    /// The barrier that the stage's copies complete on.
    pub fn full(self) -> Mbarrier {
        Mbarrier(self.barriers + self.stage.offset)
    }

    /// The barrier at which consumers release the stage.
    pub fn empty(self) -> Mbarrier {
        Mbarrier(self.barriers + self.stage.offset + Mbarrier::BYTES)
    }

    /// Waits until the stage's last contents are released. One arrival at [`Self::full`] must then announce its copies.
    ///
    /// # Safety
    ///
    /// The producer calls this for every k-tile, in order.
    pub unsafe fn wait_empty(self) {
        self.empty().wait(self.parity ^ 1);
    }

    /// Waits until the stage's copies have landed.
    ///
    /// # Safety
    ///
    /// The stage's previous k-tile is known to have landed, and this one has not been released by the caller's warp.
    pub unsafe fn wait_full(self) {
        self.full().wait(self.parity);
    }
}

/// Arrives at a barrier once for the whole warp.
///
/// # Safety
///
/// The barrier is initialised and expects this arrival, and all lanes are done with what it guards.
pub unsafe fn arrive_as_warp(barrier: Mbarrier) {
    if warp::lane_id() == 0 {
        barrier.arrive();
    }
}

/// Equal buffers that are used in rotation.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Slots {
    count: Divisor,
    size: u32,
    /// The size of all. In a kernel's argument it takes no register.
    end: u32,
}

impl Slots {
    /// So many buffers of `size` bytes.
    pub fn new(count: u32, size: u32) -> Self {
        Self { count: Divisor::new(count), size, end: count * size }
    }

    /// Their number.
    pub fn count(self) -> u32 {
        self.count.get()
    }

    /// The bytes of each.
    pub fn size(self) -> u32 {
        self.size
    }

    /// The buffer for use number `index`.
    pub fn at(self, index: u32) -> Slot {
        Slot { offset: self.count.div_rem(index).1 * self.size, size: self.size, end: self.end }
    }
}

/// One of some [`Slots`].
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// Bytes from the first buffer.
    pub offset: u32,
    size: u32,
    end: u32,
}

impl Slot {
    /// Moves to the next buffer, and tells whether that is the first again.
    pub fn advance(&mut self) -> bool {
        let next = self.offset + self.size;
        self.offset = if next == self.end { 0 } else { next };
        next == self.end
    }
}
