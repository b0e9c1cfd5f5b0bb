//! The PTX of every kernel, which `build.rs` embeds compressed.

use std::ffi::CString;
use std::ops::Range;

/// One zlib stream per kernel, end to end.
static ARCHIVE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ptx_archive.bin"));
/// Each kernel's name and its part of [`ARCHIVE`], in order of name.
static INDEX: &[(&str, Range<usize>)] = include!(concat!(env!("OUT_DIR"), "/ptx_index.rs"));

/// The module whose one entry point is `kernel`, as the driver takes it. Each call inflates it anew.
pub(crate) fn source(kernel: &str) -> Option<CString> {
    let (_, range) = &INDEX[INDEX.binary_search_by_key(&kernel, |&(name, _)| name).ok()?];
    let ptx = miniz_oxide::inflate::decompress_to_vec_zlib(&ARCHIVE[range.clone()]).expect("build.rs deflated this");
    Some(CString::new(ptx).expect("PTX holds no NUL"))
}

#[cfg(test)]
mod tests {
    use warpweft_kernels::table;

    use super::*;

    #[test]
    fn every_row_has_a_module_that_agrees_with_it() {
        assert_eq!(INDEX.len(), table::entries().count());
        for (_, entry) in table::entries() {
            let ptx = source(entry.name).expect(entry.name).into_string().unwrap();
            for expected in [
                format!(".target {}\n", entry.tier),
                format!(".entry {}(", entry.name),
                format!("params[{}])\n.maxntid {}\n", entry.params_bytes, entry.threads),
            ] {
                assert!(ptx.contains(&expected), "{} lacks {expected:?}", entry.name);
            }
        }
    }

    #[test]
    fn an_unknown_kernel_has_none() {
        assert_eq!(source("no_such_kernel"), None);
    }
}
