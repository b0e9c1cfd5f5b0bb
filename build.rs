//! With the `cuda` feature, embeds the PTX of every kernel, compressed, for `host/backend/cuda/images.rs`.
//!
//! It comes from `ptx/` and `ptx-hopper/`. In a checkout whose kernels have changed since, the stale families are
//! recompiled into `OUT_DIR`. A packaged crate has no `kernels-gpu/`, so it never compiles kernels.
//!
//! If `WARPWEFT_ASSEMBLE` lists architectures, as in `sm_80,sm_90`, it also embeds machine code for those.

#[cfg(not(feature = "cuda"))]
fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}

#[cfg(feature = "cuda")]
fn main() -> anyhow::Result<()> {
    embed::run()
}

#[cfg(feature = "cuda")]
#[path = "host/backend/cuda/optional.rs"]
mod optional;

#[cfg(feature = "cuda")]
mod embed {
    use std::collections::BTreeSet;
    use std::path::{Path, PathBuf};
    use std::{env, fs};

    use anyhow::{Context, Result, bail, ensure};
    use rayon::prelude::*;
    use warpweft_ptx_builder::{Assembler, Compiler, Module, Sources, Store};

    /// A dependent runs this script unoptimised, where higher levels take several times as long and gain little.
    const COMPRESSION_LEVEL: u8 = 2;

    pub fn run() -> Result<()> {
        let root = folder("CARGO_MANIFEST_DIR")?;
        let out_dir = folder("OUT_DIR")?;

        let mut modules = modules(&root, &out_dir)?;
        modules.sort_by(|a, b| a.kernel.cmp(&b.kernel));
        ensure!(!modules.is_empty(), "{} holds no kernels", root.join("ptx").display());
        if let Some([twin, _]) = modules.array_windows().find(|[a, b]| a.kernel == b.kernel) {
            bail!("two families have a kernel named {}", twin.kernel);
        }

        let capabilities = capabilities()?;
        let assembler = (!capabilities.is_empty()).then(|| Assembler::new(&out_dir.join("cubins"))).transpose()?;
        let deflated = modules.par_iter().map(|module| {
            let mut images = vec![(None, deflate(module.ptx.as_bytes()))];
            let with_pdl = Module { kernel: module.kernel.clone(), ptx: super::optional::restore(&module.ptx, true) };
            for (assembler, &capability) in assembler.iter().cycle().zip(&capabilities) {
                let module = if capability >= 90 { &with_pdl } else { module };
                images.extend(assembler.assemble(module, capability)?.map(|cubin| (Some(capability), deflate(&cubin))));
            }
            Ok(images)
        });

        let (mut index, mut archive) = (String::new(), Vec::new());
        for (Module { kernel, .. }, images) in modules.iter().zip(deflated.collect::<Result<Vec<_>>>()?) {
            for (capability, bytes) in images {
                index +=
                    &format!("({kernel:?}, {capability:?}, {}..{}),\n", archive.len(), archive.len() + bytes.len());
                archive.extend(bytes);
            }
        }
        fs::write(out_dir.join("ptx_index.rs"), format!("&[\n{index}]\n"))?;
        Ok(fs::write(out_dir.join("ptx_archive.bin"), archive)?)
    }

    fn deflate(bytes: &[u8]) -> Vec<u8> {
        miniz_oxide::deflate::compress_to_vec_zlib(bytes, COMPRESSION_LEVEL)
    }

    /// The compute capabilities to assemble for, in order, each as one number.
    fn capabilities() -> Result<BTreeSet<u32>> {
        println!("cargo::rerun-if-env-changed=WARPWEFT_ASSEMBLE");
        let list = env::var_os("WARPWEFT_ASSEMBLE").unwrap_or_default();
        let number = |name: &str| {
            let number = name.strip_prefix("sm_").and_then(|digits| digits.trim_end_matches('a').parse().ok());
            number
                .filter(|&number| number >= 70)
                .with_context(|| format!("WARPWEFT_ASSEMBLE has `{name}`, but takes a list like sm_80,sm_90"))
        };
        list.to_string_lossy().split([',', ' ']).filter(|name| !name.is_empty()).map(number).collect()
    }

    /// The up-to-date module of every kernel.
    fn modules(root: &Path, out_dir: &Path) -> Result<Vec<Module>> {
        let is_packaged = !root.join("kernels-gpu/Cargo.toml").exists();
        // Cargo does not compile that crate's folder in again when a checkout moves.
        let committed =
            if is_packaged { Store::new(root.join("ptx"), warpweft_ptx_hopper::FOLDER) } else { Store::under(root) };
        committed.dirs().iter().for_each(|dir| println!("cargo::rerun-if-changed={}", dir.display()));
        let mut modules = Vec::new();
        if is_packaged {
            for family in committed.families()? {
                modules.extend(committed.read(&family)?);
            }
            return Ok(modules);
        }

        println!("cargo::rerun-if-changed=kernels-gpu/Cargo.toml");
        println!("cargo::rerun-if-changed=kernels-gpu/src");
        let sources = Sources::open(&root.join("kernels-gpu"))?;
        let recompiled = Store::under(out_dir);
        for family in sources.families() {
            if committed.is_fresh(family, &sources)? {
                modules.extend(committed.read(family)?);
                continue;
            }
            if !recompiled.is_fresh(family, &sources)? {
                let compiler = Compiler::new(&sources, &out_dir.join("target"));
                compiler.and_then(|compiler| compiler.compile_into(family, &recompiled)).with_context(|| {
                    format!(
                        "the kernels of {family} have changed since their PTX was generated, so the `cuda` feature must \
                         compile them. `cargo test-emulator` tests them without that"
                    )
                })?;
            }
            modules.extend(recompiled.read(family)?);
        }
        Ok(modules)
    }

    fn folder(variable: &str) -> Result<PathBuf> {
        env::var_os(variable).map(PathBuf::from).with_context(|| format!("cargo did not set {variable}"))
    }
}
