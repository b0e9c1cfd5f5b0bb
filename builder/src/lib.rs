//! Compiles a crate of `warpweft-std` kernels to PTX from a build script, as rust-cuda's `cuda_builder` does.
//!
//! ```no_run
//! use std::{env, path::PathBuf};
//!
//! let out_dir = PathBuf::from(env::var_os("OUT_DIR").unwrap());
//! warpweft_builder::CudaBuilder::new("kernels").copy_to(out_dir.join("kernels.ptx")).build().unwrap();
//! ```
//!
//! It needs the stable compiler and its `rust-src` component, and nothing of CUDA's.

mod committed;

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fmt};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use warpweft_ptx_builder::recipe::{USER_CRATE_FLAGS, USER_RUSTFLAGS};
use warpweft_ptx_builder::{InnerCargo, fingerprint, link};

use self::committed::Committed;

/// An architecture to compile for. PTX runs on every later one too, except that for `sm_90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NvvmArch {
    /// Volta.
    Compute70 = 70,
    /// Turing.
    Compute75 = 75,
    /// Ampere.
    Compute80 = 80,
    /// Hopper alone.
    Compute90a = 90,
}

/// Why kernels could not be compiled, and what to do. `Debug` prints that too, so `unwrap` reports it well.
pub struct CudaBuilderError(anyhow::Error);

impl fmt::Display for CudaBuilderError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.chain().map(ToString::to_string).collect::<Vec<_>>().join(":\n"))
    }
}

impl fmt::Debug for CudaBuilderError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for CudaBuilderError {}

/// How to compile one crate of kernels into one PTX file. Relative paths start at the folder of the build script's crate.
#[derive(Clone, Debug)]
#[must_use]
pub struct CudaBuilder {
    folder: PathBuf,
    arch: Option<NvvmArch>,
    build_args: Vec<String>,
    copy: Option<PathBuf>,
    committed: Option<PathBuf>,
}

impl CudaBuilder {
    /// For the crate whose `Cargo.toml` is in this folder.
    pub fn new(path_to_crate_root: impl AsRef<Path>) -> Self {
        Self {
            folder: path_to_crate_root.as_ref().into(),
            arch: None,
            build_args: Vec::new(),
            copy: None,
            committed: None,
        }
    }

    /// Compiles every kernel for `arch`, and leaves out those that declare a later one. Build once for each architecture.
    ///
    /// Without this, each kernel is compiled for the architecture that it declares. warpweft loads kernels one by one, so
    /// that file serves every GPU. cust loads a file whole, and needs a GPU that can run all of it.
    pub fn arch(self, arch: NvvmArch) -> Self {
        Self { arch: Some(arch), ..self }
    }

    /// Adds arguments for the cargo that compiles the crate, such as `--features=wide`.
    pub fn build_args(mut self, args: &[impl AsRef<str>]) -> Self {
        self.build_args.extend(args.iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Writes the PTX to this file.
    pub fn copy_to(self, path: impl AsRef<Path>) -> Self {
        Self { copy: Some(path.as_ref().into()), ..self }
    }

    /// Keeps the PTX in this file, to be committed, so that dependents need only cargo.
    ///
    /// The file is used as it is if it was made with these options from the sources as they are, or if the kernels'
    /// folder is absent, as it is in a packaged crate. Otherwise the kernels are compiled, and the file is rewritten.
    /// It does not depend on the versions of other people's crates, so delete it to compile against new ones.
    pub fn committed(self, path: impl AsRef<Path>) -> Self {
        Self { committed: Some(path.as_ref().into()), ..self }
    }

    /// Compiles the kernels if they have changed, and returns the path of their PTX. Call it from a build script, which
    /// cargo then runs again when one of their sources changes.
    ///
    /// # Errors
    ///
    /// If `rust-src` is missing, the crate does not compile for a GPU, or a file cannot be written.
    pub fn build(self) -> Result<PathBuf, CudaBuilderError> {
        self.try_build().map_err(CudaBuilderError)
    }

    fn try_build(&self) -> Result<PathBuf> {
        let out_dir = PathBuf::from(env::var_os("OUT_DIR").context("OUT_DIR is not set: build from a build script")?);
        let folder = std::path::absolute(&self.folder)?;
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let options = format!("{:?} {:?}", self.arch.map(|arch| arch as u32), self.build_args);
        let committed = self.committed.as_deref().map(|file| Committed::new(file, &folder, &options));

        let (ptx, sources) = match committed.as_ref().map(Committed::read).transpose()?.flatten() {
            Some(fresh) => fresh,
            None => {
                let (ptx, sources) = self.compile(&folder, &name, &out_dir)?;
                (committed.map_or(Ok(ptx.clone()), |file| file.write(&ptx, &sources))?, sources)
            }
        };
        // A workspace's manifest and lock file choose the dependencies.
        let around = folder.ancestors().flat_map(|it| ["Cargo.toml", "Cargo.lock"].map(|name| it.join(name)));
        for file in around.filter(|it| it.is_file()).chain(sources).chain(self.committed.clone()) {
            println!("cargo::rerun-if-changed={}", file.display());
        }
        let arch = self.arch.map(|arch| format!("-{arch:?}")).unwrap_or_default();
        let path = self.copy.clone().unwrap_or_else(|| out_dir.join(format!("{name}{arch}.ptx")));
        write_if_changed(&path, &ptx).map(|()| path)
    }

    /// The PTX of the crate in `folder`, and the files that it was made from.
    fn compile(&self, folder: &Path, name: &str, out_dir: &Path) -> Result<(String, Vec<PathBuf>)> {
        let manifest = folder.join("Cargo.toml");
        ensure!(manifest.is_file(), "there is no crate of kernels in {}: it has no Cargo.toml", folder.display());
        // `OUT_DIR` is `target/PROFILE/build/CRATE/out`. In `target`, all profiles share one compilation.
        let target = out_dir.ancestors().nth(4).filter(|_| out_dir.ends_with("out")).unwrap_or(out_dir);
        let own = format!("{name}-{:.16}", fingerprint([folder.as_os_str().as_encoded_bytes()]));
        let cargo = InnerCargo::new(&manifest, &target.join("warpweft-builder").join(own), USER_RUSTFLAGS)?;
        loop {
            let start = SystemTime::now();
            let assembly = cargo.assembly(&self.build_args, USER_CRATE_FLAGS).with_context(|| {
                format!(
                    "the kernels in {} do not compile for the GPU, where neither they nor their dependencies may use \
                     `std` or allocate. Mend these errors",
                    folder.display()
                )
            })?;
            // A file that was saved meanwhile would lend its fingerprint to the PTX of its older self.
            let (sources, meanwhile) = (cargo.sources()?, start..SystemTime::now());
            if !sources
                .iter()
                .any(|it| it.metadata().and_then(|it| it.modified()).is_ok_and(|at| meanwhile.contains(&at)))
            {
                let ptx = link(&assembly, self.arch.map(|arch| arch as u32));
                return Ok((ptx.with_context(|| format!("cannot use the crate in {}", folder.display()))?, sources));
            }
        }
    }
}

/// Leaves an equal file alone, so that nothing that includes it is compiled again.
fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    path.parent().map(fs::create_dir_all).transpose()?;
    Ok(fs::write(path, text)?)
}
