//! What the host holds of a kernel or an epilogue, and the code that the attributes leave to macros.

use core::marker::PhantomData;

use warpweft_kernels::kernel::Tier;
use warpweft_kernels::table::{Bounds, Entry};
use warpweft_kernels::tile::{custom::Customizable, element::Element};

/// Keeps a trait to the types that this crate implements it for.
pub trait Sealed {}

macro_rules! sealed {
    ($($ty:ty),*) => {$(impl Sealed for $ty {})*};
}
sealed!(u32, i32, u64, i64, f32, f64, half::f16, half::bf16);

/// What a [`#[kernel]`](crate::kernel) function is on the host. `P` is a tuple with the type of each parameter.
#[derive(Debug)]
pub struct Kernel<P> {
    /// This is no public API.
    #[doc(hidden)]
    pub entry: Entry,
    /// This is no public API.
    #[doc(hidden)]
    pub parameter_names: &'static [&'static str],
    /// This is no public API.
    #[doc(hidden)]
    pub parameters: PhantomData<fn(P)>,
}

/// Stands for a parameter that is passed by value, among those of a [`Kernel`].
#[derive(Debug)]
pub struct Value<T>(PhantomData<T>);

/// What an [`#[epilogue]`](crate::epilogue) function is on the host. It is for convolutions of `T`.
#[derive(Debug)]
pub struct Epilogue<T> {
    /// This is no public API.
    #[doc(hidden)]
    pub name: &'static str,
    /// Its parameters for each channel. This is no public API.
    #[doc(hidden)]
    pub parameters: usize,
    /// The kernel that applies it in a pass of its own. This is no public API.
    #[doc(hidden)]
    pub pointwise: Entry,
    /// Our GEMM kernels with it, each named after both. Those for other types allow no thread. This is no public API.
    #[doc(hidden)]
    pub gemms: [&'static [Entry]; 3],
    /// This is no public API.
    #[doc(hidden)]
    pub element: PhantomData<T>,
}

/// The 32-bit FNV-1a hash of `bytes`, after those that gave this `hash`. Users commit PTX that holds such hashes.
const fn hash(mut hash: u32, bytes: &[u8]) -> u32 {
    let mut i = 0;
    while i < bytes.len() {
        (hash, i) = ((hash ^ bytes[i] as u32).wrapping_mul(0x0100_0193), i + 1);
    }
    hash
}
const EMPTY_HASH: u32 = 0x811c_9dc5;

/// What tells a `shared_array!` from all others: its `module`, and a `number` that no other in its crate has.
pub const fn array_key(module: &str, number: u32) -> u64 {
    (hash(EMPTY_HASH, module.as_bytes()) as u64) << 32 | number as u64
}

/// What the signature has of a parameter: a letter for its `kind`, and the size of its value or of its elements.
pub const fn parameter<T: bytemuck::Pod>(kind: u8) -> (u8, usize) {
    assert!(size_of::<T>() > 0, "a kernel's parameter cannot be empty");
    (kind, size_of::<T>())
}

/// The bounds of a user's kernel that has these `parameters`.
pub const fn bounds(tier: Tier, [threads, resident_blocks]: [u32; 2], parameters: &[(u8, usize)]) -> Bounds {
    assert!(
        threads >= 1 && threads <= 1024 && resident_blocks >= 1,
        "launch bounds allow 1 to 1024 threads, and at least 1 block"
    );
    let (mut signature, mut i) = (EMPTY_HASH, 0);
    while i < parameters.len() {
        let (kind, size) = parameters[i];
        (signature, i) = (hash(hash(signature, &[kind]), &(size as u32).to_le_bytes()), i + 1);
    }
    Bounds { tier, threads, resident_blocks, pdl: false, signature }
}

/// The bounds of our kernel `K` with a user's function of so many `parameters`. They allow no thread unless it is for `T`.
///
/// The host fills such a kernel's argument as it does ours, so the signature changes whenever our kernels do.
pub const fn custom_bounds<K: Customizable, T: Element>(parameters: u8) -> Bounds {
    let is_wanted = matches!(K::DTYPE, Some(dtype) if dtype as u32 == T::DTYPE as u32);
    let signature =
        hash(hash(EMPTY_HASH, include_bytes!("gemm.fingerprint").trim_ascii()), &[parameters, T::DTYPE as u8]);
    Bounds { threads: if is_wanted { K::THREADS } else { 0 }, signature, ..Bounds::of::<K>() }
}

/// The [`Epilogue`] of the function `$function`, a `Custom`, for `$element`s.
#[doc(hidden)]
#[macro_export]
macro_rules! __epilogue {
    ($name:expr, $function:ty, $element:ty) => {
        $crate::Epilogue {
            name: $name,
            parameters: <$function as $crate::__private::tile::custom::Custom>::PARAMETERS,
            pointwise: $crate::__epilogue!(@ $name, $function, $element; "pointwise",
                $crate::__private::ops::conv::pointwise::Pointwise<$element>),
            gemms: [
                $crate::__epilogue!(@ $name, $function, $element; conv_hopper: conv_hopper_rows),
                $crate::__epilogue!(@ $name, $function, $element; conv_ampere: conv_ampere_rows),
                $crate::__epilogue!(@ $name, $function, $element; conv_turing: conv_turing_rows),
            ],
            element: ::core::marker::PhantomData,
        }
    };
    (@ $name:expr, $function:ty, $element:ty; $family:ident: $rows:ident) => {
        const {
            #[allow(unused_imports)]
            use $crate::__private::table::{types::*, $family::*};
            $crate::__private::$rows!([($crate::__epilogue) @ $name, $function, $element])
        }
    };
    (@ $name:expr, $function:ty, $element:ty; [$(($row:expr, $kernel:ty $(, $ty:ty)?))*]) => {
        &[$({
            $(type T = $ty;)?
            $crate::__epilogue!(@ $name, $function, $element; $row, $kernel)
        }),*]
    };
    (@ $name:expr, $function:ty, $element:ty; $row:expr, $kernel:ty) => {
        $crate::__private::row_entry!(
            concat!($name, "_", $row),
            <$kernel as $crate::__private::tile::custom::Customizable>::With<$function>,
            $crate::__private::custom_bounds::<$kernel, $element>(
                <$function as $crate::__private::tile::custom::Custom>::PARAMETERS as u8
            )
        )
    };
}
