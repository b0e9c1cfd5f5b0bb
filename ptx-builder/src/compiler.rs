//! Compiles our own kernels, a family at a time.

use std::path::Path;

use anyhow::{Context, Result};

use crate::recipe::family_flags;
use crate::{InnerCargo, Module, Sources, Stamp, Store, split, toolchain};

/// Stable rustc, set up to compile the kernel crate to PTX.
#[derive(Debug)]
pub struct Compiler<'a> {
    sources: &'a Sources,
    cargo: InnerCargo,
    release: String,
}

impl<'a> Compiler<'a> {
    /// `target_dir` must not be that of a running cargo, which holds a lock on it.
    pub fn new(sources: &'a Sources, target_dir: &Path) -> Result<Self> {
        let cargo = InnerCargo::new(&sources.manifest(), target_dir, &[])?;
        Ok(Self { sources, cargo, release: toolchain::rustc_release()? })
    }

    /// Compiles one family, into modules in order of name.
    pub fn compile(&self, family: &str) -> Result<Vec<Module>> {
        let selection = format!("--cfg=family=\"{family}\"");
        let flags = [&["--cfg=one_family", &selection], family_flags(family)].concat();
        let modules = self.cargo.assembly(&[], &flags).and_then(|assembly| split(&assembly));
        modules.with_context(|| format!("cannot compile the family {family}"))
    }

    /// Compiles one family into `store`, which a failed compilation leaves as it was.
    pub fn compile_into(&self, family: &str, store: &Store) -> Result<()> {
        // Taken first, so that an edit made during the compilation leaves the family stale.
        let stamp = Stamp { fingerprint: self.sources.fingerprint(family)?, rustc: self.release.clone() };
        store.write(family, &stamp, &self.compile(family)?)
    }

    /// Lints every family as the GPU sees it, with warnings denied.
    pub fn clippy(&self) -> Result<()> {
        self.cargo.clippy()
    }
}
