//! Rust's own pointers, which are generic addresses: each may point into global or shared memory.
//!
//! The emulator cannot see an access through one. So code announces it, which costs nothing on a GPU.

use bytemuck::Pod;

use super::{global::Global, shared::Shared};

macro_rules! announcements {
    ($($(#[$doc:meta])* $name:ident: $what:expr;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        #[cfg_attr(feature = "emulator", track_caller)]
        pub fn $name<T: ?Sized>(pointer: *const T, bytes: usize) {
            instruction! { gpu: _ = (pointer, bytes), emulator: isa::use_generic(pointer.cast(), bytes, { use isa::Use::*; $what }) }
        }
    )*};
}

announcements! {
    /// Announces a read of so many `bytes`.
    will_read: Read { is_atomic: false };
    /// Announces a write of so many `bytes`.
    will_write: Write { is_atomic: false };
    /// Announces an atomic read of so many `bytes`.
    will_load_atomically: Read { is_atomic: true };
    /// Announces an atomic write of so many `bytes`.
    will_store_atomically: Write { is_atomic: true };
    /// Announces that so many `bytes` will be accessed without further notice.
    will_escape: Escape;
}

impl<T: Pod> Global<T> {
    /// The address of what `pointer` points to, which lies in global memory. There, the two are the same number.
    #[inline(always)]
    pub fn from_ptr(pointer: *const T) -> Self {
        Self::new(pointer.expose_provenance() as u64)
    }
}

impl Shared {
    /// The address of what `pointer` points to, which lies in shared memory.
    #[inline(always)]
    pub fn from_ptr<T>(pointer: *const T) -> Self {
        Self(pure! {
            gpu: reg32, "{{ .reg .b64 t; cvta.to.shared.u64 t, {p}; cvt.u32.u64 {out}, t; }}", p = in(reg64) pointer.expose_provenance();
            emulator: isa::generic_to_shared(pointer.cast())
        })
    }

    /// A pointer to this address.
    #[doc(hidden)]
    #[inline(always)]
    pub fn as_ptr<T>(self) -> *mut T {
        pure! {
            gpu: reg64, "cvta.shared.u64 {out}, {a};", a = in(reg64) u64::from(self.0);
            emulator: isa::shared_to_generic(self.0).cast()
        }
    }
}
