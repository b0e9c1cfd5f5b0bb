//! A kernel's entry point and its view of the launch's argument.

use core::ops::Deref;

use bytemuck::Pod;

use super::tma::TensorMapRef;

#[cfg(target_arch = "nvptx64")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: ending the kernel is always allowed.
    unsafe { core::arch::nvptx::trap() }
}

/// A kernel's argument, with the address at which the launch put it: CUDA's `__grid_constant__`.
#[derive(Debug)]
pub struct Arguments<'a, P> {
    params: &'a P,
    address: u64,
}

impl<'a, P> Arguments<'a, P> {
    /// Pairs `params` with their generic address.
    #[inline(always)]
    pub fn new(params: &'a P, address: u64) -> Self {
        Self { params, address }
    }

    /// The tensor map `offset` bytes into the argument. The copy engine must read it there, and not from a copy.
    #[inline(always)]
    pub fn tensor_map(&self, offset: usize) -> TensorMapRef {
        TensorMapRef(self.address + offset as u64)
    }
}

impl<P> Deref for Arguments<'_, P> {
    type Target = P;

    #[inline(always)]
    fn deref(&self) -> &P {
        self.params
    }
}

/// Where the emulator keeps a parameter of so many `bytes`, if the one before has this `end`.
pub fn packed_offset(end: usize, bytes: usize) -> usize {
    end.next_multiple_of(bytes.next_power_of_two().min(64))
}

/// Reads the emulator's parameter after the one that has this `end`, and moves that on. Also returns its address.
pub fn unpack<P: Pod>(packed: &[u8], end: &mut usize) -> (P, u64) {
    let start = packed_offset(*end, size_of::<P>());
    *end = start + size_of::<P>();
    (bytemuck::pod_read_unaligned(&packed[start..*end]), packed[start..].as_ptr().expose_provenance() as u64)
}

/// Stamps a kernel's PTX entry point and its emulated one, and yields its [`Entry`](crate::table::Entry).
///
/// Each `$parameter` comes with a name for its generic address and with its index. The `$body` is one thread's work.
///
/// Rust has no attribute for launch bounds, and rustc crashes on an argument aligned above 16 bytes. So the entry
/// holds a comment, from which the PTX builder writes the module's header and the entry's directives.
#[doc(hidden)]
#[macro_export]
#[cfg_attr(target_arch = "nvptx64", allow_internal_unstable(abi_ptx, asm_experimental_arch))]
macro_rules! entry_point {
    ($name:expr, $bounds:expr, |$($parameter:ident @ $address:ident[$index:literal]: $ty:ty),*| $body:expr) => {{
        const BOUNDS: $crate::table::Bounds = $bounds;

        /// # Safety
        ///
        /// The launch meets the kernel's contract.
        #[cfg(target_arch = "nvptx64")]
        #[unsafe(export_name = $name)]
        #[allow(improper_ctypes_definitions, unused_variables, unused_unsafe)]
        unsafe extern "ptx-kernel" fn entry($($parameter: $ty),*) {
            // SAFETY: a comment, addresses, and the caller's contract.
            unsafe {
                core::arch::asm!(
                    "// warpweft: target={target} threads={threads} resident_blocks={blocks} signature={signature}",
                    target = const $crate::kernel::target_number(BOUNDS.tier),
                    threads = const BOUNDS.threads,
                    blocks = const BOUNDS.resident_blocks,
                    signature = const BOUNDS.signature,
                );
                $(
                    // `pure`, so that it vanishes from kernels without tensor maps, whose PTX version lacks `cvta.param`.
                    let $address: u64;
                    core::arch::asm!(
                        concat!("mov.b64 {0}, ", $name, "_param_", $index, "; cvta.param.u64 {0}, {0};"),
                        out(reg64) $address,
                        options(pure, nomem),
                    );
                )*
                $body
            }
        }

        $crate::table::Entry::new($name, BOUNDS, 0 $(+ size_of::<$ty>())*, $crate::emulated!(|$($parameter @ $address: $ty),*| $body))
    }};
}

/// The function that runs an [`entry_point!`]'s body on the emulator, given the packed parameters.
#[cfg(feature = "emulator")]
#[doc(hidden)]
#[macro_export]
macro_rules! emulated {
    (|$($parameter:ident @ $address:ident: $ty:ty),*| $body:expr) => {{
        /// # Safety
        ///
        /// The emulator calls this in every thread of a launch that meets the kernel's contract.
        #[allow(unused_variables, unused_unsafe, clippy::macro_metavars_in_unsafe)]
        unsafe fn emulate(packed: &[u8]) {
            let end = &mut 0;
            $(let ($parameter, $address): ($ty, u64) = $crate::instr::entry::unpack(packed, end);)*
            // SAFETY: the caller's contract.
            unsafe { $body }
        }
        emulate
    }};
}

/// Without the emulator, the host compiles no kernel's body.
#[cfg(not(feature = "emulator"))]
#[doc(hidden)]
#[macro_export]
macro_rules! emulated {
    ($($ignored:tt)*) => {
        |_| ()
    };
}
