//! With the `cuda` feature, embeds the PTX of every kernel, compressed, for `host/ptx.rs`.
//!
//! It comes from `ptx/`. In a checkout whose kernels have changed since, the stale families are recompiled into
//! `OUT_DIR`. A packaged crate has no `kernels-gpu/`, so it never compiles kernels.

#[cfg(not(feature = "cuda"))]
fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}

#[cfg(feature = "cuda")]
fn main() -> anyhow::Result<()> {
    embed::run()
}

#[cfg(feature = "cuda")]
mod embed {
    use std::collections::BTreeMap;
    use std::path::{Path, PathBuf};
    use std::{env, fs};

    use anyhow::{Context, Result, ensure};
    use warpweft_ptx_builder::{Compiler, Module, Sources, Store};

    /// A dependent runs this script unoptimised, where higher levels take several times as long and gain little.
    const COMPRESSION_LEVEL: u8 = 2;

    pub fn run() -> Result<()> {
        let root = folder("CARGO_MANIFEST_DIR")?;
        let out_dir = folder("OUT_DIR")?;

        let mut deflated = BTreeMap::new();
        for Module { kernel, ptx } in modules(&root, &out_dir)? {
            ensure!(!deflated.contains_key(&kernel), "two families have a kernel named {kernel}");
            deflated.insert(kernel, miniz_oxide::deflate::compress_to_vec_zlib(ptx.as_bytes(), COMPRESSION_LEVEL));
        }
        ensure!(!deflated.is_empty(), "{} holds no kernels", root.join("ptx").display());

        let (mut index, mut archive) = (String::new(), Vec::new());
        for (kernel, bytes) in deflated {
            index += &format!("({kernel:?}, {}..{}),\n", archive.len(), archive.len() + bytes.len());
            archive.extend(bytes);
        }
        fs::write(out_dir.join("ptx_index.rs"), format!("&[\n{index}]\n"))?;
        Ok(fs::write(out_dir.join("ptx_archive.bin"), archive)?)
    }

    /// The up-to-date module of every kernel.
    fn modules(root: &Path, out_dir: &Path) -> Result<Vec<Module>> {
        println!("cargo::rerun-if-changed=ptx");
        let committed = Store::new(root.join("ptx"));
        let mut modules = Vec::new();
        if !root.join("kernels-gpu/Cargo.toml").exists() {
            for family in committed.families()? {
                modules.extend(committed.read(&family)?);
            }
            return Ok(modules);
        }

        println!("cargo::rerun-if-changed=kernels-gpu/Cargo.toml");
        println!("cargo::rerun-if-changed=kernels-gpu/src");
        let sources = Sources::open(&root.join("kernels-gpu"))?;
        let recompiled = Store::new(out_dir.join("ptx"));
        for family in sources.families() {
            if committed.is_fresh(family, &sources)? {
                modules.extend(committed.read(family)?);
                continue;
            }
            if !recompiled.is_fresh(family, &sources)? {
                Compiler::new(&sources, &out_dir.join("target"))?.compile_into(family, &recompiled)?;
            }
            modules.extend(recompiled.read(family)?);
        }
        Ok(modules)
    }

    fn folder(variable: &str) -> Result<PathBuf> {
        env::var_os(variable).map(PathBuf::from).with_context(|| format!("cargo did not set {variable}"))
    }
}
