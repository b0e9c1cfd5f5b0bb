//! What [`SliceMut::atomic`](crate::SliceMut::atomic) gives: Rust's own atomic integers, and atomic floats.
//!
//! Floats that are added atomically are added in no fixed order, so the sum's last bits vary from run to run.

pub use core::sync::atomic::{AtomicI32, AtomicI64, AtomicU32, AtomicU64, Ordering};

use warpweft_kernels::instr::atomic as instr;

use crate::handle::Sealed;

/// An element that has an atomic type.
pub trait HasAtomic: Sealed {
    /// That type.
    type Atomic;
}

macro_rules! has_atomic {
    ($($element:ty: $atomic:ty),*) => {$(
        impl HasAtomic for $element {
            type Atomic = $atomic;
        }
    )*};
}
has_atomic!(u32: AtomicU32, i32: AtomicI32, u64: AtomicU64, i64: AtomicI64, f32: AtomicF32, f64: AtomicF64);

macro_rules! atomic_floats {
    ($($name:ident: $float:ident in $bits:ty, $add:path;)*) => {$(
        #[doc = concat!("An ", stringify!($float), " that many threads may update at once.")]
        #[derive(Debug)]
        #[repr(transparent)]
        pub struct $name($bits);

        impl $name {
            /// The value.
            pub fn load(&self, order: Ordering) -> $float {
                $float::from_bits(self.0.load(order))
            }

            /// Replaces the value.
            pub fn store(&self, value: $float, order: Ordering) {
                self.0.store(value.to_bits(), order);
            }

            /// Adds to the value, and returns what it was. In global memory, a GPU takes a subnormal f32 for zero.
            pub fn fetch_add(&self, value: $float, order: Ordering) -> $float {
                ordered(order, || $add(&self.0, value))
            }
        }
    )*};
}

atomic_floats! {
    AtomicF32: f32 in AtomicU32, instr::add_f32;
    AtomicF64: f64 in AtomicU64, instr::add_f64;
}

/// Gives a relaxed `update` this `order`, or a stronger one.
fn ordered<T>(order: Ordering, update: impl FnOnce() -> T) -> T {
    let fence = || (order != Ordering::Relaxed).then(|| core::sync::atomic::fence(Ordering::SeqCst));
    fence();
    let old = update();
    fence();
    old
}
