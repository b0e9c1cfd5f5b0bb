//! Finds rustc, the source of its standard library, and ptxas.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Where a sysroot, or a conda prefix, keeps the standard library's source.
const LIBRARY: &str = "lib/rustlib/src/rust/library";

/// The cargo that started this process, else the one on `PATH`.
pub fn cargo() -> Command {
    Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// The folder that `cargo xtask setup` installs into.
pub fn cache_dir() -> Result<PathBuf> {
    Ok(env::home_dir().context("there is no home folder")?.join(".cache/warpweft"))
}

/// The compiler's release, such as `1.95.0`.
pub fn rustc_release() -> Result<String> {
    let version = rustc(&["--version"])?;
    Ok(version.split(' ').nth(1).with_context(|| format!("rustc's version is {version:?}"))?.to_owned())
}

/// The prefix into which `cargo xtask setup` installs this compiler's `rust-src`.
pub fn rust_source_prefix() -> Result<PathBuf> {
    Ok(cache_dir()?.join(format!("rust-src-{}", rustc_release()?)))
}

/// The `library` folder of `rust-src`: the one that `RUST_SRC` names, else the sysroot's, else the cache's.
pub fn rust_source() -> Result<Option<PathBuf>> {
    let holds_core = |library: &Path| library.join("core/Cargo.toml").is_file();
    if let Some(library) = env::var_os("RUST_SRC") {
        let library = std::path::absolute(library)?;
        ensure!(holds_core(&library), "RUST_SRC is {}, which is not rust-src's `library` folder", library.display());
        return Ok(Some(library));
    }
    let prefixes = [PathBuf::from(rustc(&["--print", "sysroot"])?), rust_source_prefix()?];
    Ok(prefixes.into_iter().map(|prefix| prefix.join(LIBRARY)).find(|library| holds_core(library)))
}

/// Where the toolkit in `cuda` keeps ptxas.
pub fn ptxas(cuda: &Path) -> PathBuf {
    cuda.join("bin/ptxas").with_extension(env::consts::EXE_EXTENSION)
}

/// Runs `command` to its end, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot start {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}

fn rustc(args: &[&str]) -> Result<String> {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    let output = rustc.args(args).stderr(Stdio::inherit()).output().context("cannot start rustc")?;
    ensure!(output.status.success(), "rustc failed ({})", output.status);
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
