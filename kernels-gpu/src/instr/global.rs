//! Loads and stores in global memory.

use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

/// The device address of a `T`. One access moves a whole `T`, which must be 2, 4, 8 or 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Global<T> {
    address: u64,
    element: PhantomData<T>,
}

/// Stamps a load of a `$ty` in one instruction, chosen by its size.
#[cfg(target_arch = "nvptx64")]
macro_rules! load_by_size {
    ($ty:ty, $op:literal, $class:ident, $address:expr $(, $option:ident)*) => {{
        use core::mem::transmute_copy;
        let mut w = [0u32; 4];
        match const { $crate::instr::global::access_bytes::<$ty>() } {
            2 => transmute_copy(&asm_value!(reg16: u16, concat!($op, ".b16 {out}, [{a}];"),
                a = in($class) $address, options($($option),*))),
            4 => transmute_copy(&asm_value!(reg32: u32, concat!($op, ".b32 {out}, [{a}];"),
                a = in($class) $address, options($($option),*))),
            8 => {
                asm!(concat!($op, ".v2.b32 {{{}, {}}}, [{}];"),
                    out(reg32) w[0], out(reg32) w[1], in($class) $address, options($($option),*));
                transmute_copy(&w)
            }
            _ => {
                asm!(concat!($op, ".v4.b32 {{{}, {}, {}, {}}}, [{}];"),
                    out(reg32) w[0], out(reg32) w[1], out(reg32) w[2], out(reg32) w[3], in($class) $address,
                    options($($option),*));
                transmute_copy(&w)
            }
        }
    }};
}
#[cfg(target_arch = "nvptx64")]
pub(super) use load_by_size;

/// Stamps a store of a `$ty` in one instruction, chosen by its size.
#[cfg(target_arch = "nvptx64")]
macro_rules! store_by_size {
    ($ty:ty, $op:literal, $class:ident, $address:expr, $value:expr) => {{
        use core::mem::transmute_copy;
        match const { $crate::instr::global::access_bytes::<$ty>() } {
            2 => asm!(concat!($op, ".b16 [{}], {};"), in($class) $address, in(reg16) transmute_copy::<$ty, u16>(&$value)),
            4 => asm!(concat!($op, ".b32 [{}], {};"), in($class) $address, in(reg32) transmute_copy::<$ty, u32>(&$value)),
            8 => {
                let w: [u32; 2] = transmute_copy(&$value);
                asm!(concat!($op, ".v2.b32 [{}], {{{}, {}}};"), in($class) $address, in(reg32) w[0], in(reg32) w[1]);
            }
            _ => {
                let w: [u32; 4] = transmute_copy(&$value);
                asm!(concat!($op, ".v4.b32 [{}], {{{}, {}, {}, {}}};"),
                    in($class) $address, in(reg32) w[0], in(reg32) w[1], in(reg32) w[2], in(reg32) w[3]);
            }
        }
    }};
}
#[cfg(target_arch = "nvptx64")]
pub(super) use store_by_size;

/// The size of a `T`, which fails to compile unless one instruction can move it.
#[cfg(target_arch = "nvptx64")]
pub(super) const fn access_bytes<T>() -> usize {
    assert!(matches!(size_of::<T>(), 2 | 4 | 8 | 16), "one access moves 2, 4, 8 or 16 bytes");
    size_of::<T>()
}

impl<T: Pod> Global<T> {
    /// Points at a byte address.
    #[inline(always)]
    pub const fn new(address: u64) -> Self {
        Self { address, element: PhantomData }
    }

    /// The byte address.
    #[inline(always)]
    pub const fn address(self) -> u64 {
        self.address
    }

    /// Whether this is address zero, which stands for an absent operand.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn is_null(self) -> bool {
        self.address == 0
    }

    /// The address `count` elements on. It wraps, so it may leave the operand as long as it is not accessed there.
    #[inline(always)]
    #[must_use]
    pub const fn offset(self, count: u64) -> Self {
        Self::new(self.address.wrapping_add(count.wrapping_mul(size_of::<T>() as u64)))
    }

    /// The address `count` strides of so many `bytes` on. It wraps like [`Self::offset`].
    ///
    /// ptxas makes it one instruction, which it does not of `mad.wide`. Written with operators, each multiple of a
    /// stride would be held in two registers.
    #[doc(hidden)]
    #[inline(always)]
    #[must_use]
    pub fn strided(self, count: i32, bytes: i32) -> Self {
        Self::new(cfg_select! {
            // SAFETY: arithmetic on registers.
            target_arch = "nvptx64" => unsafe {
                asm_value!(reg64: u64, "{{ .reg .b64 t; mul.wide.s32 t, {b}, {c}; add.s64 {out}, {a}, t; }}",
                    a = in(reg64) self.address, b = in(reg32) bytes, c = in(reg32) count, options(pure, nomem))
            },
            _ => self.address.wrapping_add_signed(i64::from(count) * i64::from(bytes)),
        })
    }

    /// The same address, as one of a `U`.
    #[inline(always)]
    pub const fn cast<U: Pod>(self) -> Global<U> {
        Global::new(self.address)
    }

    /// Reads the value.
    ///
    /// # Safety
    ///
    /// The address lies in an operand of the launch and is a multiple of `T`'s size. No other thread is writing it.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn load(self) -> T {
        instruction! { gpu: load_by_size!(T, "ld.global", reg64, self.address), emulator: isa::load_global(self.address) }
    }

    /// Reads the value through the read-only cache. The compiler may move or merge such loads.
    ///
    /// # Safety
    ///
    /// The address lies in an operand of the launch and is a multiple of `T`'s size. Nothing writes the value while the
    /// kernel runs, and the kernel does not use PDL.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn load_constant(self) -> T {
        instruction! {
            gpu: load_by_size!(T, "ld.global.nc", reg64, self.address, pure, readonly),
            emulator: isa::load_global_constant(self.address),
        }
    }

    /// Reads a value of up to 8 bytes if `wanted`, and otherwise yields zero. Unlike a branch, this lets loads overlap.
    ///
    /// # Safety
    ///
    /// If `wanted`, the address lies in an operand and is a multiple of `T`'s size, and no other thread is writing it.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn load_if(self, wanted: bool) -> T {
        const { assert!(matches!(size_of::<T>(), 2 | 4 | 8), "a predicated load moves 2, 4 or 8 bytes") };
        instruction! {
            gpu: if size_of::<T>() == 2 {
                core::mem::transmute_copy(&asm_value!(reg16: u16,
                    "{{ .reg .pred p; setp.ne.b32 p, {w}, 0; mov.b16 {out}, 0; @p ld.global.b16 {out}, [{a}]; }}",
                    w = in(reg32) u32::from(wanted), a = in(reg64) self.address))
            } else if size_of::<T>() == 8 {
                core::mem::transmute_copy(&asm_value!(reg64: u64,
                    "{{ .reg .pred p; setp.ne.b32 p, {w}, 0; mov.b64 {out}, 0; @p ld.global.b64 {out}, [{a}]; }}",
                    w = in(reg32) u32::from(wanted), a = in(reg64) self.address))
            } else {
                core::mem::transmute_copy(&asm_value!(reg32: u32,
                    "{{ .reg .pred p; setp.ne.b32 p, {w}, 0; mov.b32 {out}, 0; @p ld.global.b32 {out}, [{a}]; }}",
                    w = in(reg32) u32::from(wanted), a = in(reg64) self.address))
            },
            emulator: if wanted { isa::load_global(self.address) } else { T::zeroed() },
        }
    }

    /// If `wanted` has a bit set, reads `count` values in one access, into as many of `words` as they need. One or two
    /// bytes are extended with zeros.
    ///
    /// # Safety
    ///
    /// Together they have 1, 2, 4, 8 or 16 bytes. If `wanted`, they lie in an operand at a multiple of that size, and no
    /// other thread is writing them.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn load_words_if(self, wanted: u32, count: usize, words: &mut [u32; 4]) {
        macro_rules! load {
            ($ty:ty, $instruction:literal, $($i:literal),+) => {
                instruction! {
                    gpu: asm!(concat!("{{ .reg .pred p; setp.ne.b32 p, {w}, 0; @p ld.global.", $instruction, ", [{a}]; }}"),
                        $(inout(reg32) words[$i],)+ w = in(reg32) wanted, a = in(reg64) self.address),
                    emulator: if wanted != 0 {
                        let value: $ty = isa::load_global(self.address);
                        $(words[$i] = value[$i].into();)+
                    },
                }
            };
        }
        match count * size_of::<T>() {
            1 => load!([u8; 1], "u8 {}", 0),
            2 => load!([u16; 1], "u16 {}", 0),
            4 => load!([u32; 1], "b32 {}", 0),
            8 => load!([u32; 2], "v2.b32 {{{}, {}}}", 0, 1),
            _ => load!([u32; 4], "v4.b32 {{{}, {}, {}, {}}}", 0, 1, 2, 3),
        }
    }

    /// Writes the value.
    ///
    /// # Safety
    ///
    /// The address lies in an output of the launch and is a multiple of `T`'s size. No other thread is accessing it.
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn store(self, value: T) {
        instruction! {
            gpu: store_by_size!(T, "st.global", reg64, self.address, value),
            emulator: isa::store_global(self.address, value),
        }
    }

    /// Writes a value of up to 8 bytes if `wanted`. Unlike a branch, this lets the work for many stores overlap.
    ///
    /// # Safety
    ///
    /// If `wanted`, the address lies in an output and is a multiple of `T`'s size, and no other thread is accessing it.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn store_if(self, wanted: bool, value: T) {
        const { assert!(matches!(size_of::<T>(), 2 | 4 | 8), "a predicated store moves 2, 4 or 8 bytes") };
        instruction! {
            gpu: if size_of::<T>() == 2 {
                asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.b16 [{}], {}; }}", in(reg32) u32::from(wanted),
                    in(reg64) self.address, in(reg16) core::mem::transmute_copy::<T, u16>(&value))
            } else if size_of::<T>() == 8 {
                asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.b64 [{}], {}; }}", in(reg32) u32::from(wanted),
                    in(reg64) self.address, in(reg64) core::mem::transmute_copy::<T, u64>(&value))
            } else {
                asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.b32 [{}], {}; }}", in(reg32) u32::from(wanted),
                    in(reg64) self.address, in(reg32) core::mem::transmute_copy::<T, u32>(&value))
            },
            emulator: if wanted { isa::store_global(self.address, value) },
        }
    }

    /// If `wanted`, writes `count` values in one access, from as many of `words` as they fill.
    ///
    /// # Safety
    ///
    /// Together they have 1, 2, 4, 8 or 16 bytes. If `wanted`, they lie in an output at a multiple of that size, and no
    /// other thread is accessing them.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn store_words_if(self, wanted: bool, count: usize, words: [u32; 4]) {
        macro_rules! store {
            ($ty:ty, $width:literal, $values:literal, $($i:literal),+) => {
                instruction! {
                    gpu: asm!(concat!("{{ .reg .pred p; setp.ne.b32 p, {w}, 0; @p st.global.", $width, " [{a}], ", $values, "; }}"),
                        $(in(reg32) words[$i],)+ w = in(reg32) u32::from(wanted), a = in(reg64) self.address),
                    emulator: if wanted { isa::store_global(self.address, [$(words[$i] as $ty),+]) },
                }
            };
        }
        match count * size_of::<T>() {
            1 => store!(u8, "b8", "{}", 0),
            2 => store!(u16, "b16", "{}", 0),
            4 => store!(u32, "b32", "{}", 0),
            8 => store!(u32, "v2.b32", "{{{}, {}}}", 0, 1),
            _ => store!(u32, "v4.b32", "{{{}, {}, {}, {}}}", 0, 1, 2, 3),
        }
    }

    /// Starts fetching the value's cache line into L2.
    ///
    /// # Safety
    ///
    /// The address lies in an operand of the launch.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn prefetch(self) {
        instruction! {
            gpu: asm!("prefetch.global.L2 [{}];", in(reg64) self.address),
            emulator: isa::prefetch_global(self.address),
        }
    }

    /// Starts fetching the value's cache line into L2 if `wanted`. Unlike a branch, this keeps the warp converged.
    ///
    /// # Safety
    ///
    /// If `wanted`, the address lies in an operand of the launch.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn prefetch_if(self, wanted: bool) {
        instruction! {
            gpu: asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p prefetch.global.L2 [{}]; }}", in(reg32) u32::from(wanted),
                in(reg64) self.address),
            emulator: if wanted { isa::prefetch_global(self.address) },
        }
    }
}

impl Global<u8> {
    /// Reads the byte.
    ///
    /// # Safety
    ///
    /// It lies in an operand of the launch, and no other thread is writing it.
    #[doc(hidden)]
    #[inline(always)]
    #[cfg_attr(feature = "emulator", track_caller)]
    pub unsafe fn load_byte(self) -> u8 {
        let mut words = [0; 4];
        self.load_words_if(1, 1, &mut words);
        words[0] as u8
    }
}
