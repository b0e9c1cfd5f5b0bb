//! Runs an inner cargo on a crate of kernels, for the GPU.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;

use crate::recipe::{PROFILE, RUSTFLAGS, TARGET};
use crate::store::file_names;
use crate::toolchain;

/// Prefixes of the variables through which an outer build would steer the inner one.
const OUTER_SETTINGS: &[&str] = &["CARGO_PROFILE_", "CARGO_INCREMENTAL", "CARGO_CFG_", "CARGO_FEATURE_", "CLIPPY_"];

/// Stable cargo and rustc, set up to compile one crate to PTX.
#[derive(Debug)]
pub struct InnerCargo {
    manifest: PathBuf,
    target_dir: PathBuf,
    rust_source: PathBuf,
    /// Further flags for every crate.
    rustflags: &'static [&'static str],
}

impl InnerCargo {
    /// `target_dir` must be this crate's alone. In particular, a running cargo holds a lock on its own.
    pub fn new(manifest: &Path, target_dir: &Path, rustflags: &'static [&'static str]) -> Result<Self> {
        let release = toolchain::rustc_release()?;
        let rust_source = toolchain::rust_source().and_then(|found| found.context("found none")).with_context(|| {
            format!(
                "compiling kernels needs the source of Rust {release}'s standard library. Install the `rust-src` \
                 component (`rustup component add rust-src`, or the package of that name where your Rust came from), or \
                 set RUST_SRC to its `library` folder. In warpweft's own checkout, `cargo xtask setup` does that"
            )
        })?;
        fs::create_dir_all(target_dir)?;
        Ok(Self { manifest: manifest.into(), target_dir: std::path::absolute(target_dir)?, rust_source, rustflags })
    }

    /// LLVM's assembly of the whole crate, given more arguments for cargo and for the crate's own rustc. If they are as
    /// last time and no source has changed, nothing is compiled. The error has rustc's messages.
    pub fn assembly(&self, for_cargo: &[String], for_rustc: &[&str]) -> Result<String> {
        // Cargo's own lock ends before its output has been read.
        let lock = std::fs::File::create(self.target_dir.join("lock"))?;
        lock.lock()?;

        // Cargo writes these anew, so none is left of a crate that has since been renamed.
        let results = self.results();
        [files_in(&results, "a")?, files_in(&results, "d")?].concat().iter().try_for_each(fs::remove_file)?;
        let mut cargo = self.command("rustc");
        // A static library is optimised as a whole program too, but needs no linker.
        cargo.args(for_cargo).args(["--quiet", "--crate-type=staticlib", "--"]).args(for_rustc);
        let output = cargo.arg("--emit=asm").output().context("cannot start cargo")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());

        // Cargo keeps `libNAME-HASH.a` and `NAME-HASH.s` of each configuration, and has copied this one's library up.
        let library = fs::read(files_in(&results, "a")?.first().context("cargo wrote no library")?)?;
        for assembly in files_in(&results.join("deps"), "s")? {
            let own = assembly.with_file_name(format!("lib{}.a", assembly.file_stem().unwrap_or_default().display()));
            if fs::read(own).is_ok_and(|own| own == library) {
                return Ok(fs::read_to_string(assembly)?);
            }
        }
        bail!("found no assembly in {}: delete that folder", self.target_dir.display())
    }

    /// The files that the last assembly was made from, in this crate and its path dependencies, with their manifests.
    pub fn sources(&self) -> Result<Vec<PathBuf>> {
        let mut sources = BTreeSet::new();
        for rule in files_in(&self.results(), "d")? {
            // One rule for make, in which a backslash keeps a space within a name.
            let rule = fs::read_to_string(rule)?.replace("\\ ", "\0");
            sources.extend(rule.split_whitespace().skip(1).map(|name| PathBuf::from(name.replace('\0', " "))));
        }
        sources.retain(|source| source.is_file() && !source.starts_with(&self.target_dir));
        let manifest_of = |source: &PathBuf| source.ancestors().map(|it| it.join("Cargo.toml")).find(|it| it.is_file());
        let manifests: Vec<_> = sources.iter().filter_map(manifest_of).collect();
        sources.extend(manifests);
        Ok(sources.into_iter().collect())
    }

    /// Lints the crate as the GPU sees it, with warnings denied.
    pub fn clippy(&self) -> Result<()> {
        toolchain::run(self.command("clippy").args(["--", "-Dwarnings"]))
    }

    fn results(&self) -> PathBuf {
        self.target_dir.join(TARGET).join("ptx")
    }

    fn command(&self, subcommand: &str) -> Command {
        let mut cargo = toolchain::cargo();
        cargo.arg(subcommand).arg("--manifest-path").arg(&self.manifest);
        cargo.args(["--lib", "--target", TARGET, "-Zbuild-std=core", "--profile=ptx"]);
        cargo.args(PROFILE.iter().map(|setting| format!("--config=profile.ptx.{setting}")));
        for (name, _) in env::vars_os() {
            if OUTER_SETTINGS.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
                cargo.env_remove(name);
            }
        }
        // Each of these outranks the outer build's variables and the user's configuration files.
        cargo.env("CARGO_ENCODED_RUSTFLAGS", [RUSTFLAGS, self.rustflags].concat().join("\x1f"));
        cargo.env("RUSTC_WRAPPER", "").env("RUSTC_WORKSPACE_WRAPPER", "");
        cargo.env("CARGO_TARGET_DIR", &self.target_dir).env("CARGO_BUILD_BUILD_DIR", &self.target_dir);
        // The second is cargo's only way to find rust-src outside the sysroot.
        cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.rust_source);
        cargo
    }
}

/// The files with this `extension` in a `folder`, which need not exist.
fn files_in(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let files = file_names(folder)?.into_iter().map(|name| folder.join(name));
    Ok(files.filter(|file| file.extension().is_some_and(|own| own == extension)).collect())
}
