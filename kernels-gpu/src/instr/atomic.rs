//! Atomic updates. They order no other access.

use core::sync::atomic::{AtomicU32, AtomicU64};

use super::{global::Global, shared::Shared};

impl Global<u32> {
    /// Keeps the greater value, and returns what was there.
    ///
    /// # Safety
    ///
    /// The address lies in an output of the launch and is a multiple of 4. Other threads use it only atomically.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn atomic_max(self, value: u32) -> u32 {
        instruction! {
            gpu: asm_value!(reg32: u32, "atom.global.max.u32 {out}, [{a}], {v};",
                a = in(reg64) self.address(), v = in(reg32) value),
            emulator: isa::atomic_global(self.address(), value, u32::max),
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
