//! The hardware features that a device has and that a kernel needs.
//!
//! GPUs are in no total order: compute capability 12.x has TMA but no `wgmma`, and Turing has `ldmatrix` but no
//! `cp.async`. A kernel's [`Tier`] is its PTX target, and stands for the set that it may use.

use std::fmt;

use crate::{Arch, Tier};

bitflags::bitflags! {
    /// A set of hardware features.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Capabilities: u16 {
        const LDMATRIX = 1 << 0;
        /// With Ampere's shapes and types.
        const MMA_SYNC = 1 << 1;
        const CP_ASYNC = 1 << 2;
        const WGMMA = 1 << 3;
        const TMA = 1 << 4;
        const CLUSTERS = 1 << 5;
        /// No tier needs it: a kernel that can use it also runs without.
        const PDL = 1 << 6;
        /// Turing's `mma.sync`, for f16 and for integers.
        const MMA_M16N8K8 = 1 << 7;
        /// `wgmma` of signed bytes by unsigned ones, which came with CUDA 12.4. No tier needs it, and only INT8 uses it.
        const MIXED_INTEGER_WGMMA = 1 << 8;
        /// `mma.sync` of FP8, and conversions to it. No tier needs it, and a limit to `sm_80` or less rules it out.
        const FP8_MMA = 1 << 9;
    }
}

impl Capabilities {
    /// Each feature, its name, and the first and last compute capabilities that have it.
    const ALL: [(Self, &str, [u32; 2]); 10] = [
        (Self::LDMATRIX, "ldmatrix", [75, u32::MAX]),
        (Self::MMA_M16N8K8, "mma.sync.m16n8k8", [75, u32::MAX]),
        (Self::MMA_SYNC, "mma.sync.m16n8k16", [80, u32::MAX]),
        (Self::CP_ASYNC, "cp.async", [80, u32::MAX]),
        (Self::WGMMA, "wgmma", [90, 90]),
        (Self::TMA, "TMA", [90, u32::MAX]),
        (Self::CLUSTERS, "clusters", [90, u32::MAX]),
        (Self::PDL, "PDL", [90, u32::MAX]),
        (Self::MIXED_INTEGER_WGMMA, "wgmma of mixed integers", [90, 90]),
        (Self::FP8_MMA, "mma.sync of FP8", [89, u32::MAX]),
    ];

    pub fn of(arch: Arch) -> Self {
        let present = Self::ALL.iter().filter(|(.., [first, last])| (first..=last).contains(&&arch.number()));
        present.map(|&(one, ..)| one).collect()
    }

    /// What the kernels of a tier may use.
    pub fn needed_by(tier: Tier) -> Self {
        let turing = Self::LDMATRIX | Self::MMA_M16N8K8;
        let ampere = turing | Self::MMA_SYNC | Self::CP_ASYNC;
        match tier {
            Tier::Sm70 => Self::empty(),
            Tier::Sm75 => turing,
            Tier::Sm80 => ampere,
            Tier::Sm90a => ampere | Self::WGMMA | Self::TMA | Self::CLUSTERS,
            _ => unreachable!("{tier} has no capabilities listed"),
        }
    }

    /// Only what the kernels of a tier can use.
    pub fn limited_to(self, tier: Tier) -> Self {
        let of_ada = if tier > Tier::Sm80 { Self::FP8_MMA } else { Self::empty() };
        self & (Self::needed_by(tier) | Self::PDL | Self::MIXED_INTEGER_WGMMA | of_ada)
    }

    /// The tiers whose kernels they suffice for, newest first. There is always one.
    pub fn tiers(self) -> impl Iterator<Item = Tier> {
        [Tier::Sm90a, Tier::Sm80, Tier::Sm75, Tier::Sm70]
            .into_iter()
            .filter(move |&tier| self.contains(Self::needed_by(tier)))
    }
}

/// Prints `wgmma, TMA and clusters`.
impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> =
            Self::ALL.iter().filter(|&&(one, ..)| self.contains(one)).map(|&(_, name, _)| name).collect();
        match names.split_last() {
            Some((last, others)) if !others.is_empty() => write!(f, "{} and {last}", others.join(", ")),
            _ => f.write_str(&names.concat()),
        }
    }
}
