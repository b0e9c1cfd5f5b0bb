//! Runs an inner cargo on the kernel crate, for the GPU.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result};
use fs_err as fs;

use crate::recipe::{PROFILE, RUSTFLAGS, TARGET, family_flags};
use crate::{Module, Sources, Stamp, Store, split, toolchain};

/// Prefixes of the variables through which an outer build would steer the inner one.
const OUTER_SETTINGS: &[&str] = &["CARGO_PROFILE_", "CARGO_INCREMENTAL", "CARGO_CFG_", "CARGO_FEATURE_", "CLIPPY_"];

/// Stable rustc, set up to compile the kernel crate to PTX.
#[derive(Debug)]
pub struct Compiler<'a> {
    sources: &'a Sources,
    target_dir: PathBuf,
    rust_source: PathBuf,
    release: String,
}

impl<'a> Compiler<'a> {
    /// `target_dir` must not be that of a running cargo, which holds a lock on it.
    pub fn new(sources: &'a Sources, target_dir: &Path) -> Result<Self> {
        let rust_source = toolchain::rust_source()?
            .context("compiling kernels needs the standard library's source: run `cargo xtask setup`")?;
        fs::create_dir_all(target_dir)?;
        let target_dir = std::path::absolute(target_dir)?;
        Ok(Self { sources, target_dir, rust_source, release: toolchain::rustc_release()? })
    }

    /// Compiles one family, into modules in order of name.
    pub fn compile(&self, family: &str) -> Result<Vec<Module>> {
        // Cargo's own lock ends before its output has been read.
        let lock = std::fs::File::create(self.target_dir.join("lock"))?;
        lock.lock()?;

        let assembly = self.target_dir.join(format!("{family}.ptx"));
        let mut cargo = self.cargo("rustc");
        cargo.args(["--crate-type=cdylib", "--", "-Zno-link", "--cfg=one_family"]).args(family_flags(family));
        cargo.arg(format!("--cfg=family=\"{family}\"")).arg(format!("--emit=asm={}", assembly.display()));
        toolchain::run(&mut cargo).with_context(|| format!("cannot compile the family {family}"))?;
        split(&fs::read_to_string(&assembly)?).with_context(|| format!("cannot use {}", assembly.display()))
    }

    /// Compiles one family into `store`, which a failed compilation leaves as it was.
    pub fn compile_into(&self, family: &str, store: &Store) -> Result<()> {
        // Taken first, so that an edit made during the compilation leaves the family stale.
        let stamp = Stamp { fingerprint: self.sources.fingerprint(family)?, rustc: self.release.clone() };
        store.write(family, &stamp, &self.compile(family)?)
    }

    /// Lints every family as the GPU sees it, with warnings denied.
    pub fn clippy(&self) -> Result<()> {
        toolchain::run(self.cargo("clippy").args(["--", "-Dwarnings"]))
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = toolchain::cargo();
        cargo.arg(subcommand).arg("--manifest-path").arg(self.sources.manifest());
        cargo.args(["--lib", "--target", TARGET, "-Zbuild-std=core", "--profile=ptx"]);
        cargo.args(PROFILE.iter().map(|setting| format!("--config=profile.ptx.{setting}")));
        for (name, _) in env::vars_os() {
            if OUTER_SETTINGS.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
                cargo.env_remove(name);
            }
        }
        // Each of these outranks the outer build's variables and the user's configuration files.
        cargo.env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"));
        cargo.env("RUSTC_WRAPPER", "").env("RUSTC_WORKSPACE_WRAPPER", "");
        cargo.env("CARGO_TARGET_DIR", &self.target_dir).env("CARGO_BUILD_BUILD_DIR", &self.target_dir);
        // The second is cargo's only way to find rust-src outside the sysroot.
        cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.rust_source);
        // A build script's standard output is read as instructions.
        cargo.stdout(io::stderr());
        cargo
    }
}
