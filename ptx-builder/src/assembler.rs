//! Assembles PTX into machine code ahead of time, with the CUDA toolkit's ptxas.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use xxhash_rust::xxh3::xxh3_128;

use crate::{Module, toolchain};

/// A ptxas, and a folder that keeps what it has made.
#[derive(Debug)]
pub struct Assembler {
    ptxas: PathBuf,
    /// What `ptxas --version` prints.
    version: Vec<u8>,
    folder: PathBuf,
}

impl Assembler {
    /// With the ptxas of a toolkit that the environment names, or else the one on `PATH`.
    pub fn new(folder: &Path) -> Result<Self> {
        let lists = ["CUDA_LIBRARY_PATH", "CUDA_PATH", "CUDA_HOME"].map(|name| env::var_os(name).unwrap_or_default());
        let mut toolkits = lists.iter().flat_map(env::split_paths).map(|toolkit| toolchain::ptxas(&toolkit));
        let ptxas = toolkits.find(|ptxas| ptxas.is_absolute() && ptxas.is_file()).unwrap_or_else(|| "ptxas".into());
        let version = Command::new(&ptxas).arg("--version").output();
        let version = version.context("found no ptxas on PATH, or in the toolkit that CUDA_LIBRARY_PATH names")?.stdout;
        fs::create_dir_all(folder)?;
        Ok(Self { ptxas, version, folder: folder.into() })
    }

    /// A module's machine code for a compute `capability`, such as 90. None if that does not run its target, or if only a later
    /// ptxas reads the module's instructions for bytes.
    pub fn assemble(&self, module: &Module, capability: u32) -> Result<Option<Vec<u8>>> {
        let target = module.target().with_context(|| format!("{} has no target", module.kernel))?;
        let Some(gpu) = gpu_name(target, capability) else { return Ok(None) };
        let hash = xxh3_128(&[&self.version[..], module.ptx.as_bytes()].concat());
        let [ptx, partial, cubin] =
            ["ptx", "partial", "cubin"].map(|kind| self.folder.join(format!("{hash:032x}-{gpu}.{kind}")));
        if !cubin.exists() {
            fs::write(&ptx, &module.ptx)?;
            let output = Command::new(&self.ptxas)
                .args(["--gpu-name", &gpu, "--output-file"])
                .args([&partial, &ptx])
                .output()?;
            let log = String::from_utf8_lossy(&output.stderr);
            // Only a few kernels for 8-bit operands need CUDA 12.4, and the others should not be refused with them.
            if log.contains("Unsupported .version 8.4;") {
                return Ok(None);
            }
            ensure!(output.status.success(), "ptxas cannot assemble {} for {gpu}:\n{log}", module.kernel);
            fs::remove_file(&ptx).and_then(|()| fs::rename(&partial, &cubin))?;
        }
        Ok(Some(fs::read(cubin)?))
    }
}

/// What ptxas calls a compute capability that runs PTX of this `target`.
fn gpu_name(target: &str, capability: u32) -> Option<String> {
    let number: u32 = target.strip_prefix("sm_")?.trim_end_matches('a').parse().ok()?;
    match target.ends_with('a') {
        true => (number == capability).then(|| target.into()),
        false => (number <= capability).then(|| format!("sm_{capability}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_assembled_for_the_gpus_that_run_it() {
        let names = |target| [75, 90, 120].map(|capability| gpu_name(target, capability).unwrap_or_default());
        assert_eq!(names("sm_70"), ["sm_75", "sm_90", "sm_120"]);
        assert_eq!(names("sm_80"), ["", "sm_90", "sm_120"]);
        assert_eq!(names("sm_90a"), ["", "sm_90a", ""]);
    }
}
