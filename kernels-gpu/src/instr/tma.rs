//! The tensor memory accelerator: asynchronous copies of boxes between global and shared memory (`sm_90`).
//!
//! Coordinates go from the innermost axis out. Loads fill what lies outside the tensor with zeros; stores drop it.

use bytemuck::{Pod, Zeroable};

use super::{mbarrier::Mbarrier, shared::Shared};

/// An encoded tensor map. It must lie a multiple of 64 bytes into a kernel's argument.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct TensorMap(pub [u64; 16]);

/// The address of a tensor map among the kernel's parameters.
#[derive(Clone, Copy, Debug)]
pub struct TensorMapRef(pub(super) u64);

/// Stamps a load of a box. Its `$operands` are the instruction's text from the coordinates on.
#[cfg(target_arch = "nvptx64")]
macro_rules! load {
    ($rank:literal, $mode:literal, $operands:literal, $map:ident, $to:ident, $done:ident,
        $at:ident[$($i:literal),+] $(, $tap:ident[$($j:literal),+])?) => {
        asm!(concat!("cp.async.bulk.tensor.", $rank, "d.shared::cluster.global", $mode,
                ".mbarrier::complete_tx::bytes [{to}], [{map}, ", $operands),
            $(in(reg32) $at[$i],)+ $($(in(reg16) $tap[$j],)+)?
            to = in(reg32) $to.0, map = in(reg64) $map.0, done = in(reg32) $done.0.0)
    };
}

impl TensorMapRef {
    /// Starts fetching the map into the copy engine's cache.
    ///
    /// # Safety
    ///
    /// The map is encoded.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn prefetch(self) {
        instruction! { gpu: asm!("prefetch.tensormap [{}];", in(reg64) self.0), emulator: isa::prefetch_tensor_map(self.0) }
    }

    /// Loads the box at `at`, and counts its bytes on `done`.
    ///
    /// # Safety
    ///
    /// The map is a tiled one of this `RANK`.
    /// The box is in bounds at a multiple of 128 bytes, and nothing accesses it until `done` has counted its bytes.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn load<const RANK: usize>(self, to: Shared, done: Mbarrier, at: [i32; RANK]) {
        const { assert!(matches!(RANK, 1..=5), "a tiled load has a rank from 1 to 5") };
        instruction! {
            gpu: match RANK {
                1 => load!(1, "", "{{{}}}], [{done}];", self, to, done, at[0]),
                2 => load!(2, "", "{{{}, {}}}], [{done}];", self, to, done, at[0, 1]),
                3 => load!(3, "", "{{{}, {}, {}}}], [{done}];", self, to, done, at[0, 1, 2]),
                4 => load!(4, "", "{{{}, {}, {}, {}}}], [{done}];", self, to, done, at[0, 1, 2, 3]),
                _ => load!(5, "", "{{{}, {}, {}, {}, {}}}], [{done}];", self, to, done, at[0, 1, 2, 3, 4]),
            },
            emulator: isa::tma_load_tiled(self.0, to.0, done.0.0, &at),
        }
    }

    /// Loads consecutive pixels, and counts their bytes on `done`.
    ///
    /// They start at `[channel, w, .., image]` and traverse the map's bounding box; each is read `tap` further on.
    ///
    /// # Safety
    ///
    /// The map is an im2col one with these spatial `AXES`, and the start lies in its bounding box.
    /// The box is in bounds at a multiple of 128 bytes, and nothing accesses it until `done` has counted its bytes.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn load_im2col<const RANK: usize, const AXES: usize>(
        self,
        to: Shared,
        done: Mbarrier,
        at: [i32; RANK],
        tap: [u16; AXES],
    ) {
        const { assert!(matches!(AXES, 1..=3) && RANK == AXES + 2, "an im2col map has 1 to 3 spatial axes") };
        instruction! {
            gpu: match AXES {
                1 => load!(3, ".im2col", "{{{}, {}, {}}}], [{done}], {{{}}};", self, to, done, at[0, 1, 2], tap[0]),
                2 => load!(4, ".im2col", "{{{}, {}, {}, {}}}], [{done}], {{{}, {}}};",
                    self, to, done, at[0, 1, 2, 3], tap[0, 1]),
                _ => load!(5, ".im2col", "{{{}, {}, {}, {}, {}}}], [{done}], {{{}, {}, {}}};",
                    self, to, done, at[0, 1, 2, 3, 4], tap[0, 1, 2]),
            },
            emulator: isa::tma_load_im2col(self.0, to.0, done.0.0, &at, &tap),
        }
    }

    /// Stores consecutive pixels through an im2col map with one spatial axis, from `[channel, w, image]` on.
    ///
    /// # Safety
    ///
    /// The map is an im2col one of rank 3, and the start lies in its bounding box. The box is in bounds at a multiple
    /// of 128 bytes, and nothing writes it until [`wait_stores_read`] covers this store.
    /// The map's corners lie within the tensor, and its rows are a multiple of 16 bytes long, as stores are clipped no
    /// finer than that. The writers of the box have run
    /// [`fence_async_proxy`](super::shared::fence_async_proxy) and then synchronised with this thread.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn store_im2col_3d(self, from: Shared, at: [i32; 3]) {
        instruction! {
            gpu: asm!("cp.async.bulk.tensor.3d.global.shared::cta.im2col_no_offs.bulk_group [{}, {{{}, {}, {}}}], [{}];",
                in(reg64) self.0, in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) from.0),
            emulator: isa::tma_store_im2col(self.0, from.0, &at),
        }
    }
}

/// Closes a group of this thread's stores.
///
/// # Safety
///
/// Called from a running kernel.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn commit_stores() {
    instruction! { gpu: asm!("cp.async.bulk.commit_group;"), emulator: isa::tma_commit_stores() }
}

/// Waits until all but the last `PENDING` groups of this thread's stores have read their shared memory.
///
/// # Safety
///
/// Called from a running kernel. A block must not exit while a store still reads its memory.
#[inline(always)]
#[cfg_attr(feature = "emulator", track_caller)]
pub unsafe fn wait_stores_read<const PENDING: u32>() {
    instruction! {
        gpu: asm!("cp.async.bulk.wait_group.read {};", const PENDING),
        emulator: isa::tma_wait_stores_read(PENDING),
    }
}
