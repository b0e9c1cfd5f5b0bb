//! The settings that decide what rustc emits. They are part of every fingerprint.

pub(crate) const TARGET: &str = "nvptx64-nvidia-cuda";

/// Flags for every crate, `core` included.
pub(crate) const RUSTFLAGS: &[&str] = &[
    // Newer instructions are inside `asm!`, which LLVM does not read, so one build of `core` serves every tier.
    "-Ctarget-cpu=sm_70",
    // A kernel is one function. Said in the source, that would bind the emulator too, and slow its build tenfold.
    "-Cllvm-args=-force-attribute=alwaysinline",
    // An array stays in registers only if every loop over it is unrolled.
    "-Cllvm-args=-unroll-threshold=12000",
    // Other loops stay as written. Unrolling them costs registers that kernels have already spent.
    "-Cllvm-args=-unroll-runtime=false",
    // MIR knows nothing of convergence, so its jump threading would copy barriers and shuffles into branch arms.
    "-Zmir-enable-passes=-JumpThreading",
    // Two rows that compile alike must both remain entry points.
    "-Zmerge-functions=disabled",
    // A panic is one `trap`, with no message to keep in memory.
    "-Zunstable-options",
    "-Cpanic=immediate-abort",
];

/// Two passes of LLVM move all that they can out of a loop, however many registers that holds. Kernels with none to spare
/// leave that to ptxas, which counts them.
const NO_LICM: [&str; 2] = ["-Cllvm-args=-opt-disable=licm", "-Cllvm-args=-disable-machine-licm"];

/// Further flags for the kernel crate, when it is compiled for one family.
pub(crate) fn family_flags(family: &str) -> &'static [&'static str] {
    match family {
        "conv_ampere" | "conv_depthwise" | "conv_direct" | "conv_fma" | "conv_halo" | "conv_hopper" | "conv_turing"
        | "norm" | "winograd" => &NO_LICM,
        "quantized_depthwise" | "quantized_direct" | "quantized_hopper" | "quantized_mma" | "quantized_thin" => {
            &NO_LICM
        }
        // Strength reduction would also keep a 64-bit address for each tap of each tensor.
        "conv_causal" => &[NO_LICM[0], NO_LICM[1], "-Cllvm-args=-disable-lsr"],
        "sddmm_gather" => &[NO_LICM[1]],
        _ => &[],
    }
}

/// The families that a user's epilogue is compiled into.
pub const CUSTOMIZABLE_FAMILIES: [&str; 3] = ["conv_ampere", "conv_hopper", "conv_turing"];

/// Further flags for every crate of a user's build. They leave our own kernels out.
pub const USER_RUSTFLAGS: &[&str] = &["--cfg=one_family", "--cfg=custom_epilogues"];

/// Further flags for a user's own crate: it has no `std` whether it says so or not, may use `asm!`, and has the flags of the families above.
pub const USER_CRATE_FLAGS: &[&str] = &[
    "-Zcrate-attr=no_std",
    "-Aunused_attributes",
    "-Zcrate-attr=feature(asm_experimental_arch)",
    NO_LICM[0],
    NO_LICM[1],
];

/// The Cargo profile, in full, so that the workspace's release profile has no say.
pub(crate) const PROFILE: &[&str] = &[
    "inherits='release'",
    "opt-level=3",
    // With fat LTO, the final crate's assembly is the whole program, and no linker is needed.
    "lto='fat'",
    "codegen-units=1",
    "incremental=false",
    "debug=false",
    "debug-assertions=false",
    "overflow-checks=false",
];
