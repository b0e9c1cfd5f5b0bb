//! A folder of generated PTX: `<family>/<kernel>.ptx`, and `<family>/fingerprint`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err as fs;

use crate::{Module, Sources};

const STAMP_FILE: &str = "fingerprint";

/// What a family's PTX was generated from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// See [`Sources::fingerprint`].
    pub fingerprint: String,
    /// The compiler's release. Another one may emit other PTX from the same sources, which is no reason to recompile.
    pub rustc: String,
}

/// A folder of generated PTX, which need not exist yet.
#[derive(Debug)]
pub struct Store {
    dir: PathBuf,
    /// Where the families named `*_hopper` lie. Those are published in a crate of their own.
    hopper_dir: PathBuf,
}

impl Store {
    /// The store in `dir`, but for Hopper's families, which are in `hopper_dir`.
    pub fn new(dir: impl Into<PathBuf>, hopper_dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into(), hopper_dir: hopper_dir.into() }
    }

    /// The store that has a checkout's layout under `root`.
    pub fn under(root: &Path) -> Self {
        Self::new(root.join("ptx"), root.join("ptx-hopper"))
    }

    /// The folders that it lies in.
    pub fn dirs(&self) -> [&Path; 2] {
        [&self.dir, &self.hopper_dir]
    }

    /// The families that it holds, in order of name.
    pub fn families(&self) -> Result<Vec<String>> {
        let mut names = [file_names(&self.dir)?, file_names(&self.hopper_dir)?].concat();
        names.retain(|name| self.dir_of(name).is_dir());
        names.sort();
        Ok(names)
    }

    /// The file of one kernel's module.
    pub fn path(&self, family: &str, kernel: &str) -> PathBuf {
        self.dir_of(family).join(format!("{kernel}.ptx"))
    }

    /// A family's stamp, unless it is missing or damaged, as by a merge conflict.
    pub fn stamp(&self, family: &str) -> Result<Option<Stamp>> {
        let text = match fs::read_to_string(self.dir_of(family).join(STAMP_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text?,
        };
        Ok(match text.split_whitespace().collect::<Vec<_>>()[..] {
            ["sources", fingerprint, "rustc", rustc] => {
                Some(Stamp { fingerprint: fingerprint.to_owned(), rustc: rustc.to_owned() })
            }
            _ => None,
        })
    }

    /// Whether it holds `family` as compiled from `sources` as they are now.
    pub fn is_fresh(&self, family: &str, sources: &Sources) -> Result<bool> {
        let fingerprint = sources.fingerprint(family)?;
        Ok(self.stamp(family)?.is_some_and(|stamp| stamp.fingerprint == fingerprint))
    }

    /// A family's modules, in order of name.
    pub fn read(&self, family: &str) -> Result<Vec<Module>> {
        let names = file_names(&self.dir_of(family))?;
        let read = |kernel: &str| {
            let ptx = fs::read_to_string(self.path(family, kernel))?.replace("\r\n", "\n");
            Ok(Module { kernel: kernel.to_owned(), ptx })
        };
        names.iter().filter_map(|name| name.strip_suffix(".ptx")).map(read).collect()
    }

    /// Replaces all that it holds of `family`. The stamp comes last, so an interrupted write leaves the family stale.
    pub fn write(&self, family: &str, stamp: &Stamp, modules: &[Module]) -> Result<()> {
        self.remove(family)?;
        let dir = self.dir_of(family);
        fs::create_dir_all(&dir)?;
        for module in modules {
            fs::write(self.path(family, &module.kernel), &module.ptx)?;
        }
        Ok(fs::write(dir.join(STAMP_FILE), format!("sources {}\nrustc {}\n", stamp.fingerprint, stamp.rustc))?)
    }

    /// Removes a family, if it is there.
    pub fn remove(&self, family: &str) -> Result<()> {
        match fs::remove_dir_all(self.dir_of(family)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => Ok(result?),
        }
    }

    fn dir_of(&self, family: &str) -> PathBuf {
        if family.ends_with("_hopper") { &self.hopper_dir } else { &self.dir }.join(family)
    }
}

/// The sorted names in `dir`; none if it does not exist.
pub(crate) fn file_names(dir: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    if dir.exists() {
        for entry in fs::read_dir(dir)? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
    }
    names.sort();
    Ok(names)
}
