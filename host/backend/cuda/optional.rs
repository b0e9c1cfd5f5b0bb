//! Restores the statements that the PTX builder comments out, as a kernel's own target lacks them and can do without.
//!
//! `build.rs` and `xtask` compile this file too, so that ptxas sees the same text ahead of time as the driver does.

/// What starts each such comment, and the header that its statement needs.
const KINDS: [(&str, [&str; 2]); 2] =
    [("//sm_80 ", [".version 7.0", ".target sm_80"]), ("//pdl ", [".version 8.0", ".target sm_90"])];

/// `ptx` for compute capability 8.0 and later or, `with_pdl`, for 9.0 and later. PTX without such comments is unchanged.
pub fn restore(ptx: &str, with_pdl: bool) -> String {
    let kinds = &KINDS[..1 + usize::from(with_pdl)];
    let Some((_, [version, target])) = kinds.iter().rfind(|(mark, _)| ptx.contains(mark)) else {
        return ptx.to_owned();
    };
    let restored = ptx.lines().map(|line| match line.split_once(' ') {
        Some((".version", _)) => line.max(version),
        Some((".target", _)) => line.max(target),
        _ => kinds.iter().find_map(|(mark, _)| line.trim_start().strip_prefix(mark)).unwrap_or(line),
    });
    restored.flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::restore;

    #[test]
    fn the_header_rises_to_that_of_the_statements_and_never_falls() {
        let old = ".version 6.0\n.target sm_70\n//sm_80 cvt;\n//pdl wait;\n";
        assert_eq!(restore(old, false), ".version 7.0\n.target sm_80\ncvt;\n//pdl wait;\n");
        assert_eq!(restore(old, true), ".version 8.0\n.target sm_90\ncvt;\nwait;\n");
        let new = ".version 8.0\n.target sm_90a\n";
        assert_eq!(restore(&format!("{new}\t//sm_80 cvt;\n"), true), format!("{new}cvt;\n"));
    }
}
