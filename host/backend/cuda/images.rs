//! The PTX of every kernel, and any machine code, which `build.rs` embeds compressed.

use std::ffi::CString;
use std::ops::Range;
use std::sync::LazyLock;

use super::optional;
use crate::{Arch, Tier};

/// One zlib stream per image, end to end.
static ARCHIVE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ptx_archive.bin"));
/// Each image's kernel, the compute capability that it is for unless it is PTX, and its part of [`ARCHIVE`], in order.
static INDEX: &[(&str, Option<u32>, Range<usize>)] = include!(concat!(env!("OUT_DIR"), "/ptx_index.rs"));

/// The module whose one entry point is `kernel`, as the driver takes it. Each call inflates it anew.
pub(crate) fn source(kernel: &str, with_pdl: bool) -> Option<CString> {
    let ptx = String::from_utf8(image(kernel, None)?).expect("PTX is text");
    Some(CString::new(if with_pdl { optional::restore(&ptx, true) } else { ptx }).expect("PTX holds no NUL"))
}

/// A kernel's machine code for `arch` or an earlier one of its major version, if any. From `sm_90` on, it has PDL enabled.
pub(crate) fn cubin(kernel: &str, arch: Arch) -> Option<Vec<u8>> {
    (arch.number() / 10 * 10..=arch.number()).rev().find_map(|capability| image(kernel, Some(capability)))
}

fn image(kernel: &str, capability: Option<u32>) -> Option<Vec<u8>> {
    let (.., range) = &INDEX[INDEX.binary_search_by_key(&(kernel, capability), |image| (image.0, image.1)).ok()?];
    Some(miniz_oxide::inflate::decompress_to_vec_zlib(&ARCHIVE[range.clone()]).expect("build.rs deflated this"))
}

/// The first CUDA version whose driver reads the PTX of a tier.
pub(crate) fn least_driver(tier: Tier) -> (u32, u32) {
    match tier {
        Tier::Sm70 => (9, 0),
        Tier::Sm75 => (10, 2),
        Tier::Sm80 => (11, 0),
        _ => (12, 0),
    }
}

/// The first CUDA version whose driver reads the PTX of Hopper's kernels for 8-bit integers, and of Ada's for FP8.
pub(crate) const BYTE_INSTRUCTIONS_DRIVER: (u32, u32) = (12, 4);

/// A hash of every module.
pub(crate) fn fingerprint() -> u64 {
    static HASH: LazyLock<u64> = LazyLock::new(|| xxhash_rust::xxh3::xxh3_64(ARCHIVE));
    *HASH
}

#[cfg(test)]
mod tests {
    use warpweft_kernels::table;

    use super::*;

    #[test]
    fn every_row_has_a_module_that_agrees_with_it() {
        assert_eq!(INDEX.iter().filter(|image| image.1.is_none()).count(), table::entries().count());
        for (_, entry) in table::entries() {
            let ptx = source(entry.name, false).expect(entry.name).into_string().unwrap();
            let mixes_integers = ["quantized_hopper_int8", "probe_wgmma_i8_u8", "probe_wgmma_u8_i8"]
                .iter()
                .any(|start| entry.name.starts_with(start));
            let has_fp8_mma = entry.name.contains("_ada_fp8_");
            let isa =
                match if mixes_integers || has_fp8_mma { BYTE_INSTRUCTIONS_DRIVER } else { least_driver(entry.tier) } {
                    (9, 0) => "6.0",
                    (10, 2) => "6.5",
                    (11, 0) => "7.0",
                    (12, 0) => "8.0",
                    (12, 4) => "8.4",
                    other => panic!("which PTX came with CUDA {other:?}?"),
                };
            for expected in [
                format!(".version {isa}\n"),
                if has_fp8_mma { ".target sm_89\n".into() } else { format!(".target {}\n", entry.tier) },
                format!(".entry {}(", entry.name),
                format!("params[{}])\n.maxntid {}\n", entry.params_bytes, entry.threads),
            ] {
                assert!(ptx.contains(&expected), "{} lacks {expected:?}", entry.name);
            }
        }
    }

    #[test]
    fn exactly_the_kernels_with_pdl_wait_and_none_of_their_loads_can_pass_the_wait() {
        for (_, entry) in table::entries() {
            let [plain, enabled] = [false, true].map(|pdl| source(entry.name, pdl).unwrap().into_string().unwrap());
            let waits = |ptx: &str| ptx.contains("\ngriddepcontrol.wait;");
            assert_eq!(waits(&plain), entry.pdl && entry.tier == Tier::Sm90a, "{}", entry.name);
            assert_eq!(waits(&enabled), entry.pdl, "{}", entry.name);
            let has_header = enabled.contains("\n.version 8.") && enabled.contains("\n.target sm_90");
            let is_sound = has_header && !enabled.contains("ld.global.nc");
            assert!(is_sound || !entry.pdl, "{}", entry.name);
        }
    }

    #[test]
    fn an_unknown_kernel_has_none() {
        assert_eq!(source("no_such_kernel", false), None);
    }
}
