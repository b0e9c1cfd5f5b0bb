//! The kernel table: one row per compiled kernel, in one file per family.
//!
//! A row yields the PTX entry point, the emulated one, and what the planner reads. A family `f` is the file
//! `table/f.rs`, whose rows name kernels in `ops`. The PTX builder compiles each alone, so none may use another.

use crate::kernel::{Kernel, Tier};

/// What a kernel declares of itself.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The hardware that it needs.
    pub tier: Tier,
    /// The most threads in a block. The PTX builder drops a kernel that has 0.
    pub threads: u32,
    /// Blocks that must fit one multiprocessor together.
    pub resident_blocks: u32,
    /// See [`Kernel::PDL`].
    pub pdl: bool,
    /// For a user's kernel, a hash of what its parameters mean. The host checks it against that in the PTX.
    pub signature: u32,
}

impl Bounds {
    /// Those of one of our own kernels.
    pub const fn of<K: Kernel>() -> Self {
        Self { tier: K::TIER, threads: K::THREADS, resident_blocks: K::RESIDENT_BLOCKS, pdl: K::PDL, signature: 0 }
    }
}

/// What a back end needs to launch a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// The name of the PTX entry point and of its module.
    pub name: &'static str,
    /// The hardware that it needs.
    pub tier: Tier,
    /// Threads in a block or, for a user's kernel, the most.
    pub threads: u32,
    /// Blocks that its registers let a multiprocessor hold, at least.
    pub resident_blocks: u32,
    /// Whether to launch it with PDL, where the device has that. See [`Kernel::PDL`].
    pub pdl: bool,
    /// See [`Bounds::signature`].
    pub signature: u32,
    /// The size of its parameters.
    pub params_bytes: usize,
    /// One thread's work on the emulator, given its [packed](crate::instr::entry::packed_offset) parameters.
    pub emulate: unsafe fn(&[u8]),
}

impl Entry {
    /// What [`entry_point!`](crate::entry_point) yields.
    pub const fn new(name: &'static str, bounds: Bounds, params_bytes: usize, emulate: unsafe fn(&[u8])) -> Self {
        let Bounds { tier, threads, resident_blocks, pdl, signature } = bounds;
        Self { name, tier, threads, resident_blocks, pdl, signature, params_bytes, emulate }
    }
}

/// One kernel, with its family's description `S`.
#[derive(Debug)]
pub struct Row<S> {
    /// How to launch it.
    pub entry: Entry,
    /// What it computes, and in what shape.
    pub spec: S,
}

/// The kernel whose description `suits`, in a family that has exactly one for each case.
///
/// # Panics
///
/// No row suits.
pub fn entry_for<S>(rows: &'static [Row<S>], suits: impl Fn(&S) -> bool) -> &'static Entry {
    &rows.iter().find(|row| suits(&row.spec)).expect("the family has a row for each case").entry
}

/// Stamps a family's entry points and its `ROWS`, with the operands' types in scope. The line
/// `a_{bf16,f16}_b = K<T>;` is a row for each of those types.
///
/// If `[($macro) $arguments]` stands in place of the description's type, that macro gets the rows instead.
#[doc(hidden)]
#[macro_export]
macro_rules! rows {
    (@ $then:tt [$($done:tt)*] $name:ident = $kernel:ty; $($rest:tt)*) => {
        $crate::rows! { @ $then [$($done)* (stringify!($name), $kernel)] $($rest)* }
    };
    (@ $then:tt [$($done:tt)*] $start:ident {$($ty:ident),+} $($end:ident)? = $kernel:ty; $($rest:tt)*) => {
        $crate::rows! { @ $then [$($done)*] ($start, ($($end)?), $kernel, $($ty)+) $($rest)* }
    };
    (@ $then:tt [$($done:tt)*] ($start:ident, $end:tt, $kernel:ty, $($ty:ident)+) $($rest:tt)*) => {
        $crate::rows! { @ $then [$($done)* $((concat!(stringify!($start), stringify!($ty), stringify! $end), $kernel, $ty))+] $($rest)* }
    };
    (@ [($($then:tt)*) $($arguments:tt)*] $rows:tt) => { $($then)*! { $($arguments)*; $rows } };
    (@ ($spec:ty) [$(($name:expr, $kernel:ty $(, $ty:ty)?))*]) => {
        #[allow(unused_imports, reason = "few families have every type")]
        use $crate::table::types::*;

        /// The kernels of this family.
        pub static ROWS: &[$crate::table::Row<$spec>] = &[$({
            $(type T = $ty;)?
            let entry = $crate::row_entry!($name, $kernel, $crate::table::Bounds::of::<$kernel>());
            $crate::table::Row { entry, spec: <$kernel as $crate::kernel::Kernel>::SPEC }
        }),*];
    };
    ([$($then:tt)*]; $($rows:tt)*) => { $crate::rows! { @ [$($then)*] [] $($rows)* } };
    ($spec:ty; $($rows:tt)*) => { $crate::rows! { @ ($spec) [] $($rows)* } };
}

/// The [`entry_point!`](crate::entry_point) of a [`Kernel`]. If its bounds allow no thread, its code is not compiled.
#[doc(hidden)]
#[macro_export]
macro_rules! row_entry {
    ($name:expr, $kernel:ty, $bounds:expr) => {
        $crate::entry_point!($name, $bounds, |params @ address[0]: <$kernel as $crate::kernel::Kernel>::Params| {
            if const { $bounds.threads > 0 } {
                <$kernel as $crate::kernel::Kernel>::run($crate::instr::entry::Arguments::new(&params, address));
            }
        })
    };
}

/// The operands' types, as rows name them.
pub mod types {
    pub use half::{bf16, f16};

    pub use crate::instr::mma::{Tf32, Tf32 as tf32};
    pub use crate::tile::math::Tf32x3;
}

/// Declares the families. With `--cfg one_family --cfg family="f"`, all but `f` are left out.
///
/// A user's crate is built with `--cfg one_family --cfg custom_epilogues`, which leaves only the lists of rows that
/// [its epilogues](crate::tile::custom) are compiled into.
macro_rules! families {
    ($($family:ident = $name:literal $(if $condition:meta)?,)*) => {
        $(
            #[cfg(any(not(one_family), family = $name $(, $condition)?))]
            pub mod $family;
        )*

        /// Every kernel, with the name of its family.
        #[cfg(not(one_family))]
        pub fn entries() -> impl Iterator<Item = (&'static str, &'static Entry)> {
            core::iter::empty()$(.chain($family::ROWS.iter().map(|row| ($name, &row.entry))))*
        }
    };
}

families! {
    analysis = "analysis",
    attention = "attention",
    block_diagonal = "block_diagonal",
    channel_sum = "channel_sum",
    col2im = "col2im",
    conformance = "conformance",
    conv_ampere = "conv_ampere" if custom_epilogues,
    conv_causal = "conv_causal",
    conv_depthwise = "conv_depthwise",
    conv_direct = "conv_direct",
    conv_fma = "conv_fma",
    conv_gemv = "conv_gemv",
    conv_hopper = "conv_hopper" if custom_epilogues,
    conv_halo = "conv_halo",
    conv_turing = "conv_turing" if custom_epilogues,
    im2col = "im2col",
    interleave = "interleave",
    norm = "norm",
    quantized_depthwise = "quantized_depthwise",
    quantized_direct = "quantized_direct",
    quantized_hopper = "quantized_hopper",
    quantized_mma = "quantized_mma",
    quantized_thin = "quantized_thin",
    repack = "repack",
    sddmm_gather = "sddmm_gather",
    sddmm_hopper = "sddmm_hopper",
    sddmm_tiles = "sddmm_tiles",
    softmax = "softmax",
    spmm = "spmm",
    split_k_reduce = "split_k_reduce",
    unpad = "unpad",
    winograd = "winograd",
}
