//! Atomic updates. They order no other access.

use core::sync::atomic::{AtomicU32, AtomicU64};

use super::{global::Global, shared::Shared};

macro_rules! global_updates {
    ($($(#[$doc:meta])* $name:ident: $operation:literal, $update:expr;)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        ///
        /// The address lies in an output of the launch and is a multiple of 4. Other threads use it only atomically.
        #[doc(hidden)]
        #[inline(always)]
        #[cfg_attr(feature = "emulator", track_caller)]
        pub unsafe fn $name(self, value: u32) -> u32 {
            instruction! {
                gpu: asm_value!(reg32: u32, concat!("atom.global.", $operation, " {out}, [{a}], {v};"),
                    a = in(reg64) self.address(), v = in(reg32) value),
                emulator: isa::atomic_global(self.address(), |old| $update(old, value)),
            }
        }
    )*};
}

impl Global<u32> {
    global_updates! {
        /// Keeps the greater value, and returns what was there.
        atomic_max: "max.u32", u32::max;
        /// Keeps the lesser value, and returns what was there.
        atomic_min: "min.u32", u32::min;
        /// Adds `value`, wrapping, and returns what was there.
        atomic_add: "add.u32", u32::wrapping_add;
        /// Sets the bits of `value`, and returns what was there.
        atomic_or: "or.b32", core::ops::BitOr::bitor;
    }

    /// Stores `value` if the word is as `expected`, and returns what was there.
    ///
    /// # Safety
    ///
    /// As [`Self::atomic_max`].
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn atomic_compare_and_swap(self, expected: u32, value: u32) -> u32 {
        instruction! {
            gpu: asm_value!(reg32: u32, "atom.global.cas.b32 {out}, [{a}], {e}, {v};",
                a = in(reg64) self.address(), e = in(reg32) expected, v = in(reg32) value),
            emulator: isa::atomic_global(self.address(), |old| if old == expected { value } else { old }),
        }
    }
}

impl Shared {
    /// Adds `value`, wrapping, and returns what was there.
    ///
    /// # Safety
    ///
    /// The address is in bounds and a multiple of 4, and other threads use it only atomically.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn atomic_add(self, value: u32) -> u32 {
        instruction! {
            gpu: asm_value!(reg32: u32, "atom.shared.add.u32 {out}, [{a}], {v};",
                a = in(reg32) self.0, v = in(reg32) value),
            emulator: isa::atomic_add_shared(self.0, value),
        }
    }
}

macro_rules! float_additions {
    ($($name:ident: $float:ident in $atomic:ty, $class:ident;)*) => {$(
        /// Adds to the float that has these `bits`, in global or shared memory, and returns what it was.
        #[inline(always)]
        pub fn $name(bits: &$atomic, value: $float) -> $float {
            by_back_end! {
                // SAFETY: the reference is to an aligned word that is only accessed atomically.
                gpu: unsafe {
                    asm_value!($class: $float, concat!("atom.add.", stringify!($float), " {out}, [{a}], {v};"),
                        a = in(reg64) bits.as_ptr(), v = in($class) value)
                },
                emulator: {
                    use core::sync::atomic::Ordering::Relaxed;
                    $float::from_bits(bits.update(Relaxed, Relaxed, |old| ($float::from_bits(old) + value).to_bits()))
                },
            }
        }
    )*};
}

float_additions! {
    add_f32: f32 in AtomicU32, reg32;
    add_f64: f64 in AtomicU64, reg64;
}
