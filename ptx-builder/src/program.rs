//! Makes one PTX file of a user's kernels, which a driver can load whole, and warpweft a kernel at a time.
//!
//! After the header come the functions and data that the kernels share. Then each kernel has a line like this, from which
//! `host/kernel/ptx.rs` makes a header for that kernel alone. Users commit such files, so the line may only gain fields.
//!
//! ```text
//! // kernel add target=sm_70 version=6.0 static_shared=0 signature=2166136261
//! ```

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::module::{Assembly, comment_out_beyond, header, regex, target_of};

/// The most static shared memory that a kernel may have.
const MAX_STATIC_SHARED_BYTES: u64 = 48 << 10;

/// The file for LLVM's `assembly` of a crate. With the number of a `target`, such as 80, every kernel has that, and those
/// that need more are left out.
pub fn link(assembly: &str, target: Option<u32>) -> Result<String> {
    let Assembly { version, mut outside, mut entries } = Assembly::parse(assembly)?;
    ensure!(!entries.is_empty(), "it has no kernel: mark a function with #[kernel]");
    entries.retain(|entry| target.is_none_or(|target| entry.marker.target <= target));
    let target_of_all = entries.iter().map(|entry| entry.marker.target).chain(target).max().unwrap_or_default();
    let (name_of_all, version_of_all) = target_of(target_of_all)?;
    ensure!(!entries.is_empty(), "each of its kernels needs a later architecture than {name_of_all}");

    let missing: Vec<_> = regex!(r"\.extern \.func\s+(?:\([^)]*\)\s*)?([\w$]+)")
        .captures_iter(&outside)
        .map(|function| function[1].to_owned())
        .collect();
    ensure!(
        missing.is_empty(),
        "it calls {}, which a GPU lacks. Such calls come from `extern` functions, and from dividing 128-bit integers or \
         converting them to floats",
        missing.join(", ")
    );

    // A function that was not inlined is loaded with every kernel.
    comment_out_beyond(target.unwrap_or(70), &mut outside);
    let (mut arrays, mut kernels) = (static_arrays(&outside), String::new());
    for mut entry in entries {
        entry.marker.target = target.unwrap_or(entry.marker.target);
        let (text, (target, least)) = (entry.render()?, target_of(entry.marker.target)?);
        let (major, minor) = least.max(version);
        // A function that was not inlined may be any kernel's.
        let own = static_arrays(&[text.as_str(), &outside].concat());
        // ptxas chooses their order, so each may be padded for the most aligned.
        let widest = own.values().copied().map(alignment).max().unwrap_or(1);
        let bytes: u64 = own.values().map(|bytes| bytes.next_multiple_of(widest)).sum();
        let (name, signature) = (&entry.name, entry.marker.signature);
        ensure!(
            bytes <= MAX_STATIC_SHARED_BYTES,
            "{name} has {bytes} bytes in `shared_array!`s and their padding, but may have {MAX_STATIC_SHARED_BYTES}: use \
             `dynamic_shared_slice` for more"
        );
        arrays.extend(own);
        kernels += &format!(
            "// kernel {name} target={target} version={major}.{minor} static_shared={bytes} signature={signature}\n{text}"
        );
    }
    let arrays =
        arrays.iter().map(|(name, &bytes)| format!(".shared .align {} .b8 {name}[{bytes}];\n", alignment(bytes)));
    Ok(header(name_of_all, version_of_all.max(version)) + &arrays.collect::<String>() + &outside + &kernels)
}

/// That of a static array of so many `bytes`: what TMA needs or, if it can hold a swizzled tile, what that does.
fn alignment(bytes: u64) -> u64 {
    if bytes < 1024 { 128 } else { 1024 }
}

/// The arrays that `Shared::static_array` names in some PTX, with their bytes.
fn static_arrays(ptx: &str) -> BTreeMap<String, u64> {
    let arrays = regex!(r"static_smem_(\d+)_\d+").captures_iter(ptx);
    arrays.map(|array| (array[0].to_owned(), array[1].parse().unwrap_or(u64::from(u32::MAX)).max(1))).collect()
}
