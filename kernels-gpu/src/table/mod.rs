//! The kernel table: one row per compiled kernel, in one file per family.
//!
//! A row yields the PTX entry point, the emulated one, and what the planner reads. A family `f` is the file
//! `table/f.rs`, whose rows name kernels in `ops`. The PTX builder compiles each alone, so none may use another.

use crate::kernel::{Kernel, Tier};

/// What a back end needs to launch a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// The name of the PTX entry point and of its module.
    pub name: &'static str,
    /// The hardware that it needs.
    pub tier: Tier,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks that its registers let a multiprocessor hold, at least.
    pub resident_blocks: u32,
    /// Whether to launch it with PDL, where the device has that. See [`Kernel::PDL`].
    pub pdl: bool,
    /// The size of its argument.
    pub params_bytes: usize,
    /// One thread's work on the emulator, given the argument's bytes, aligned to 64.
    #[cfg(feature = "emulator")]
    pub emulate: unsafe fn(&[u8]),
}

/// One kernel, with its family's description `S`.
#[derive(Debug)]
pub struct Row<S> {
    /// How to launch it.
    pub entry: Entry,
    /// What it computes, and in what shape.
    pub spec: S,
}

impl<S> Row<S> {
    const fn of<K: Kernel<Spec = S>>(name: &'static str) -> Self {
        let entry = Entry {
            name,
            tier: K::TIER,
            threads: K::THREADS,
            resident_blocks: K::RESIDENT_BLOCKS,
            pdl: K::PDL,
            params_bytes: size_of::<K::Params>(),
            #[cfg(feature = "emulator")]
            emulate: crate::instr::entry::emulate::<K>,
        };
        Self { entry, spec: K::SPEC }
    }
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
macro_rules! rows {
    (@ $spec:ty; [$($done:tt)*] $name:ident = $kernel:ty; $($rest:tt)*) => {
        rows!(@ $spec; [$($done)* (stringify!($name), $kernel)] $($rest)*);
    };
    (@ $spec:ty; [$($done:tt)*] $start:ident {$($ty:ident),+} $end:ident = $kernel:ty; $($rest:tt)*) => {
        rows!(@ $spec; [$($done)* $((concat!(stringify!($start), stringify!($ty), stringify!($end)), $kernel, $ty))+]
            $($rest)*);
    };
    (@ $spec:ty; [$($done:tt)*] $start:ident {$($ty:ident),+} = $kernel:ty; $($rest:tt)*) => {
        rows!(@ $spec; [$($done)* $((concat!(stringify!($start), stringify!($ty)), $kernel, $ty))+] $($rest)*);
    };
    (@ $spec:ty; [$(($name:expr, $kernel:ty $(, $ty:ty)?))*]) => {
        #[allow(unused_imports, reason = "few families have every type")]
        use {half::{bf16, f16}, $crate::instr::mma::{Tf32, Tf32 as tf32}, $crate::tile::math::Tf32x3};

        /// The kernels of this family.
        pub static ROWS: &[$crate::table::Row<$spec>] = &[$({
            $(type T = $ty;)?
            $crate::instr::entry::entry_point!($name, $kernel);
            $crate::table::Row::of::<$kernel>($name)
        }),*];
    };
    ($spec:ty; $($rows:tt)*) => { rows!(@ $spec; [] $($rows)*); };
}

/// Declares the families. With `--cfg one_family --cfg family="f"`, all but `f` are left out.
macro_rules! families {
    ($($family:ident = $name:literal,)*) => {
        $(
            #[cfg(any(not(one_family), family = $name))]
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
    attention = "attention",
    block_diagonal = "block_diagonal",
    channel_sum = "channel_sum",
    col2im = "col2im",
    conformance = "conformance",
    conv_ampere = "conv_ampere",
    conv_causal = "conv_causal",
    conv_depthwise = "conv_depthwise",
    conv_direct = "conv_direct",
    conv_fma = "conv_fma",
    conv_gemv = "conv_gemv",
    conv_hopper = "conv_hopper",
    conv_halo = "conv_halo",
    conv_turing = "conv_turing",
    im2col = "im2col",
    import = "import",
    interleave = "interleave",
    norm = "norm",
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
