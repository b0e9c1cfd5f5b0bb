//! What [`SliceMut::atomic`](crate::SliceMut::atomic) gives: numbers that many threads may update at once.
//!
//! They have the methods of `core`'s atomics. Use these instead of those, whose updates the compiler makes relaxed on a GPU
//! whatever their order, and which the emulator cannot see. An order other than `Relaxed` costs two fences.
//!
//! Floats that are added atomically are added in no fixed order, so the sum's last bits vary from run to run.

use core::sync::atomic;
pub use core::sync::atomic::Ordering;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use warpweft_kernels::instr::{atomic as instr, generic};

use crate::handle::Sealed;

/// An element that has an atomic type. It is sealed.
pub trait HasAtomic: Sealed {
    /// That type.
    type Atomic;
}

/// Stamps each atomic type over `core`'s of the same bits, with the updates that are listed.
macro_rules! atomics {
    ($($name:ident($number:ident in $bits:ident) $updates:tt)*) => {$(
        #[doc = concat!("An atomic `", stringify!($number), "`.")]
        #[derive(Debug)]
        #[repr(transparent)]
        pub struct $name(atomic::$bits);

        impl HasAtomic for $number {
            type Atomic = $name;
        }

        impl $name {
            /// The value.
            #[track_caller]
            pub fn load(&self, order: Ordering) -> $number {
                generic::will_load_atomically(self, size_of::<Self>());
                bytemuck::cast(ordered(order, || self.0.load(Relaxed)))
            }

            /// Replaces the value.
            #[track_caller]
            pub fn store(&self, value: $number, order: Ordering) {
                generic::will_store_atomically(self, size_of::<Self>());
                ordered(order, || self.0.store(bytemuck::cast(value), Relaxed));
            }

            /// Replaces the value, and returns what it was.
            #[track_caller]
            pub fn swap(&self, value: $number, order: Ordering) -> $number {
                bytemuck::cast(update(&self.0, order, |bits| bits.swap(bytemuck::cast(value), Relaxed)))
            }

            /// Replaces the value by `new` if it has the bits of `current`.
            ///
            /// # Errors
            ///
            /// If it has not. Either way, the result holds what it was.
            #[track_caller]
            pub fn compare_exchange(&self, current: $number, new: $number, success: Ordering, failure: Ordering) -> Result<$number, $number> {
                let (current, new) = (bytemuck::cast(current), bytemuck::cast(new));
                let order = if success == Relaxed { failure } else { success };
                let old = update(&self.0, order, |bits| bits.compare_exchange(current, new, Relaxed, Relaxed));
                old.map(bytemuck::cast).map_err(bytemuck::cast)
            }

            atomics!(@ $number $updates);
        }
    )*};
    (@ $number:ident [$add:path]) => {
        /// Adds to the value, and returns what it was. In global memory, a GPU takes a subnormal f32 for zero.
        #[track_caller]
        pub fn fetch_add(&self, value: $number, order: Ordering) -> $number {
            update(&self.0, order, |bits| $add(bits, value))
        }
    };
    (@ $number:ident {}) => { atomics!(@ $number (fetch_add fetch_sub fetch_min fetch_max fetch_and fetch_or fetch_xor)); };
    (@ $number:ident ($($update:ident)*)) => {$(
        /// Combines the value with another as the name says, and returns what it was.
        #[track_caller]
        pub fn $update(&self, value: $number, order: Ordering) -> $number {
            update(&self.0, order, |number| number.$update(value, Relaxed))
        }
    )*};
}

atomics! {
    AtomicU32(u32 in AtomicU32) {}
    AtomicI32(i32 in AtomicI32) {}
    AtomicU64(u64 in AtomicU64) {}
    AtomicI64(i64 in AtomicI64) {}
    AtomicF32(f32 in AtomicU32) [instr::add_f32]
    AtomicF64(f64 in AtomicU64) [instr::add_f64]
}

/// Announces a relaxed update that reads and writes an `atomic`, and runs it with this `order`.
#[track_caller]
fn update<A, T>(atomic: &A, order: Ordering, relaxed: impl FnOnce(&A) -> T) -> T {
    generic::will_load_atomically(atomic, size_of::<A>());
    generic::will_store_atomically(atomic, size_of::<A>());
    ordered(order, || relaxed(atomic))
}

/// Gives a `relaxed` access this `order`, or a stronger one.
fn ordered<T>(order: Ordering, relaxed: impl FnOnce() -> T) -> T {
    let fence = || (order != Relaxed).then(|| atomic::fence(SeqCst));
    fence();
    let result = relaxed();
    fence();
    result
}
