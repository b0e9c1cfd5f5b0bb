//! GPU architectures, and what the planner knows of a device.

use std::str::FromStr;

use warpweft_kernels::table::{Entry, Row};
use warpweft_kernels::tile::math::Arithmetic;

use crate::calibration::Calibration;
use crate::device::capabilities::Capabilities;
use crate::device::rates::Rates;
use crate::error::require;
use crate::{DType, Error, Result, Tier};

/// The most terms that kernels add in one chain on the tensor cores, which truncate as they accumulate. Longer sums are
/// kept in two levels, and the reference's bound counts on it. Some GPUs allow fewer: see [`Target::max_chain_terms`].
pub(crate) const MAX_CHAIN_TERMS: u32 = 1 << 15;

/// The unit in which memory is cached.
pub(crate) const LINE_BYTES: u64 = 128;
/// The unit in which memory is read and written.
pub(crate) const SECTOR_BYTES: u64 = 32;
/// The widest access, in which the tensor cores' operands are copied, and to which a workspace is aligned.
pub(crate) const VECTOR_BYTES: u64 = 16;

/// A compute capability, from 7.0 up. It prints and parses as `sm_90`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
#[display("sm_{_0}")]
pub struct Arch(u32);

#[allow(non_upper_case_globals, reason = "they read as the variants of an open enum")]
impl Arch {
    /// Volta: V100.
    pub const Sm70: Self = Self(70);
    /// Turing: T4, RTX 20.
    pub const Sm75: Self = Self(75);
    /// Ampere: A100.
    pub const Sm80: Self = Self(80);
    /// Ampere: A10, RTX 30.
    pub const Sm86: Self = Self(86);
    /// Ada: L4, L40, RTX 40.
    pub const Sm89: Self = Self(89);
    /// Hopper: H100, H200.
    pub const Sm90: Self = Self(90);
    /// Blackwell: B200.
    pub const Sm100: Self = Self(100);
    /// Blackwell: RTX 50.
    pub const Sm120: Self = Self(120);

    /// Compute capability `major.minor`.
    ///
    /// # Errors
    ///
    /// If it is older than 7.0, or not a compute capability.
    pub fn new(major: u32, minor: u32) -> Result<Self> {
        require!(major < 100 && minor < 10, "{major}.{minor} is not a compute capability");
        require!(major >= 7, "compute capability {major}.{minor} is too old: the least is 7.0");
        Ok(Self(major * 10 + minor))
    }

    /// The compute capability, as `(major, minor)`.
    pub fn capability(self) -> (u32, u32) {
        (self.0 / 10, self.0 % 10)
    }

    pub(crate) fn number(self) -> u32 {
        self.0
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = text.strip_prefix("sm_").and_then(|digits| digits.parse::<u32>().ok());
        let number = number
            .ok_or_else(|| Error::InvalidArgument(format!("`{text}` is not an architecture: write it as in sm_90")))?;
        Self::new(number / 10, number % 10)
    }
}

/// All that the planner knows of a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Target {
    pub arch: Arch,
    /// What plans may use: those of the architecture, less any that the driver lacks or the user has ruled out.
    pub capabilities: Capabilities,
    pub multiprocessors: u32,
    /// The most shared memory that one block may have.
    pub shared_bytes: u32,
    pub l2_bytes: u64,
    /// The peak clock of a multiprocessor. A cost model states the share of it that its kernels sustain.
    pub cycles_per_us: f64,
    /// The peak rate of memory. A cost model states its kernels' rates as shares of it, which pass 1 where L2 helps.
    pub bytes_per_us: f64,
    pub rates: Rates,
    pub calibration: &'static Calibration,
    /// The names of kernels to plan without. Only `refit` lists any, to learn what they are worth.
    pub omitted_rows: &'static [&'static str],
}

impl Target {
    /// The best-known card of an architecture.
    #[cfg(any(feature = "cuda", test))]
    pub fn typical(arch: Arch) -> Self {
        crate::Card::from(arch).target()
    }

    /// Its part of the key of a tuning result. Format 1 of the cache fixes the text.
    pub fn cache_key(&self) -> String {
        let Self { arch: Arch(arch), multiprocessors, shared_bytes, l2_bytes, cycles_per_us, bytes_per_us, .. } = self;
        format!(
            "Target {{ arch: Arch({arch}), tier: {:?}, multiprocessors: {multiprocessors}, shared_bytes: \
             {shared_bytes}, l2_bytes: {l2_bytes}, cycles_per_us: {cycles_per_us:?}, bytes_per_us: {bytes_per_us:?} }}",
            self.tier()
        )
    }

    /// The `rows` of a family that the planner may choose among. Turing's are only for want of Ampere's.
    pub fn rows<S>(&self, rows: &'static [Row<S>]) -> impl Iterator<Item = &'static Row<S>> + Clone + use<S> {
        let (omitted, superseded) = (self.omitted_rows, self.has(Tier::Sm80).then_some(Tier::Sm75));
        rows.iter().filter(move |row| Some(row.entry.tier) != superseded && !omitted.contains(&row.entry.name))
    }

    /// The first of a helper kernel's `rows` that `suits` and that this device runs. Panics if there is none.
    pub fn entry_for<S>(&self, rows: &'static [Row<S>], suits: impl Fn(&S) -> bool) -> &'static Entry {
        let row = rows.iter().find(|row| suits(&row.spec) && self.has(row.entry.tier));
        &row.expect("the family has a row for each case and tier").entry
    }

    /// This GPU's [`MAX_CHAIN_TERMS`]. Before Hopper, the adder has one guard bit, not two, and drifts twice as fast.
    pub fn max_chain_terms(&self) -> u32 {
        if self.arch < Arch::Sm90 { MAX_CHAIN_TERMS / 2 } else { MAX_CHAIN_TERMS }
    }

    /// The peak cycles of all multiprocessors together.
    pub fn device_cycles_per_us(&self) -> f64 {
        self.cycles_per_us * f64::from(self.multiprocessors)
    }

    /// The blocks of a kernel that fit a multiprocessor together, if each has so many `bytes` of shared memory.
    pub fn resident_blocks(&self, entry: &Entry, bytes: u64) -> u32 {
        // From Ampere on, the driver keeps some for each block.
        let reserved = if self.arch < Arch::Sm80 { 0 } else { 1024 };
        let fitting = (u64::from(self.shared_bytes) + reserved) / (bytes + reserved).max(1);
        entry.resident_blocks.min(fitting as u32)
    }

    /// The clusters of so many `blocks` that run together, if each block takes a whole multiprocessor.
    ///
    /// A pair fits anywhere, but a larger cluster lies within one GPC. Of the 132 multiprocessors of an H100 or an H200,
    /// 120 can be counted on: seven GPCs of 16, and one of 8. Cards with fewer are taken to have smaller GPCs.
    pub fn resident_clusters(&self, blocks: u32) -> u32 {
        let (in_gpcs, gpc) = (self.multiprocessors * 10 / 11, if self.multiprocessors >= 128 { 16 } else { 12 });
        if blocks <= 2 {
            self.multiprocessors / blocks
        } else {
            in_gpcs / gpc * (gpc / blocks) + in_gpcs % gpc / blocks
        }
    }

    /// The newest tier whose kernels plans may use.
    pub fn tier(&self) -> Tier {
        self.capabilities.tiers().next().expect("every GPU runs the oldest tier")
    }

    /// Whether plans may use the kernels of `tier`.
    pub fn has(&self, tier: Tier) -> bool {
        self.capabilities.contains(Capabilities::needed_by(tier))
    }

    /// Whether the `mma.sync` kernels of an `arithmetic` have Ada's instructions for FP8 here.
    pub fn has_fp8_mma(&self, arithmetic: Arithmetic) -> bool {
        arithmetic == Arithmetic::Fp8 && self.capabilities.contains(Capabilities::FP8_MMA)
    }

    /// The tier of the `mma.sync` kernels that multiply `dtype` here, or what the device lacks for any.
    pub fn mma_tier(&self, dtype: DType) -> Result<Tier, String> {
        let tier = if matches!(dtype, DType::F16 | DType::I8 | DType::U8) && !self.has(Tier::Sm80) {
            Tier::Sm75
        } else {
            Tier::Sm80
        };
        self.admit(tier).map(|()| tier)
    }

    /// Says what kernels of `tier` need and this device lacks, if anything.
    pub fn admit(&self, tier: Tier) -> Result<(), String> {
        let needed = Capabilities::needed_by(tier);
        match [self.capabilities, Capabilities::of(self.arch)].map(|present| needed - present) {
            [missing, _] if missing.is_empty() => Ok(()),
            [missing, absent] if absent.is_empty() => {
                Err(format!("it needs {missing}, and the device is limited to {}", self.tier()))
            }
            [_, absent] => Err(format!("it needs {absent}, which {} lacks", self.arch)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hopper_has_a_tier_of_its_own() {
        let tier = |name: &str| Target::typical(name.parse().unwrap()).tier();
        assert_eq!(["sm_70", "sm_72", "sm_75"].map(tier), [Tier::Sm70, Tier::Sm70, Tier::Sm75]);
        assert_eq!(["sm_80", "sm_89", "sm_91", "sm_100", "sm_120", "sm_250"].map(tier), [Tier::Sm80; 6]);
        assert_eq!(tier("sm_90"), Tier::Sm90a);
    }

    #[test]
    fn no_more_clusters_are_counted_on_than_an_h200_holds() {
        let by_the_driver = [132, 66, 39, 30, 22, 17, 15, 15];
        let counted: Vec<_> = (1..=8).map(|blocks| Target::typical(Arch::Sm90).resident_clusters(blocks)).collect();
        assert!(counted.iter().zip(by_the_driver).all(|(&counted, held)| (held - 2..=held).contains(&counted)));
    }

    #[test]
    fn tiers_are_ordered_by_capability_and_keep_their_discriminants() {
        let tiers = [Tier::Sm70, Tier::Sm75, Tier::Sm80, Tier::Sm90a];
        assert!(tiers.is_sorted_by(|a, b| a < b));
        assert_eq!(tiers.map(|tier| tier as u32), [0, 3, 1, 2]);
    }

    #[test]
    fn a_refusal_names_only_what_is_missing() {
        let reason = |target: Target, tier| target.admit(tier).unwrap_err();
        let [turing, hopper, blackwell] = [Arch::Sm75, Arch::Sm90, Arch::Sm120].map(Target::typical);
        assert_eq!(reason(turing, Tier::Sm80), "it needs mma.sync.m16n8k16 and cp.async, which sm_75 lacks");
        assert_eq!(reason(blackwell, Tier::Sm90a), "it needs wgmma, which sm_120 lacks");
        let limited = Target { capabilities: hopper.capabilities.limited_to(Tier::Sm80), ..hopper };
        assert_eq!(
            reason(limited, Tier::Sm90a),
            "it needs wgmma, TMA and clusters, and the device is limited to sm_80"
        );
    }

    #[test]
    fn a_bad_name_is_explained() {
        let message = |name: &str| name.parse::<Arch>().unwrap_err().to_string();
        assert_eq!(message("sm_61"), "compute capability 6.1 is too old: the least is 7.0");
        assert_eq!(message("hopper"), "`hopper` is not an architecture: write it as in sm_90");
    }
}
