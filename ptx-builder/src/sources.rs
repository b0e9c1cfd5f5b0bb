//! The kernel crate's families, and the fingerprint that tells whether their PTX is fresh.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err as fs;
use walkdir::WalkDir;
use xxhash_rust::xxh3::Xxh3;

use crate::recipe::{PROFILE, RUSTFLAGS, TARGET, family_flags};

/// The post-processing shapes the PTX as much as the flags do.
const POST_PROCESSING: &str = include_str!("module.rs");

/// Families whose kernels lie in another's module of `ops/`, each with that other.
const GUESTS: [(&str, &str); 4] = [
    ("conv_turing", "conv_ampere"),
    ("quantized_direct", "conv_direct"),
    ("quantized_hopper", "conv_hopper"),
    ("quantized_mma", "conv_ampere"),
];

/// The folder of the kernel crate.
#[derive(Debug)]
pub struct Sources {
    dir: PathBuf,
    families: Vec<String>,
}

impl Sources {
    /// Reads the list of families: one for each file in `src/table/` but `mod.rs`.
    pub fn open(dir: &Path) -> Result<Self> {
        let files = rust_files(&dir.join("src/table"))?;
        let names = files.iter().filter_map(|file| file.strip_suffix(".rs"));
        let families = names.filter(|name| *name != "mod" && !name.contains('/')).map(str::to_owned).collect();
        Ok(Self { dir: dir.to_owned(), families })
    }

    /// The families, in order of name.
    pub fn families(&self) -> &[String] {
        &self.families
    }

    /// A hash of the recipe, the manifest, and every source file that is not another family's own, unless it uses those.
    ///
    /// It depends neither on line endings nor on where the checkout lies.
    pub fn fingerprint(&self, family: &str) -> Result<String> {
        let settings = [&[TARGET, POST_PROCESSING], RUSTFLAGS, family_flags(family), PROFILE].concat();
        let mut texts: Vec<_> = settings.into_iter().map(str::to_owned).collect();
        texts.push(fs::read_to_string(self.manifest())?);
        let src = self.dir.join("src");
        for file in rust_files(&src)? {
            if self.owner(&file).is_none_or(|owner| owner == family || GUESTS.contains(&(family, owner))) {
                let text = fs::read_to_string(src.join(&file))?;
                texts.extend([file, text]);
            }
        }
        Ok(fingerprint(texts))
    }

    pub(crate) fn manifest(&self) -> PathBuf {
        self.dir.join("Cargo.toml")
    }

    /// The family that alone uses `file`. A family owns its file in `table/`, and the module of `ops/` that has its name:
    /// `ops/repack`, `ops/sparse/spmm` or, for `conv_hopper`, `ops/conv/hopper`.
    fn owner(&self, file: &str) -> Option<&str> {
        let within = file.strip_prefix("table/").or_else(|| file.strip_prefix("ops/"))?;
        let mut modules = within.split(['/', '.']);
        let (outer, inner) = (modules.next()?, modules.next()?);
        let names = [outer, inner, &format!("{outer}_{inner}")];
        self.families.iter().map(String::as_str).find(|family| names.contains(family))
    }
}

/// A hash of some files' contents, whatever their line endings.
pub fn fingerprint(texts: impl IntoIterator<Item: AsRef<[u8]>>) -> String {
    let mut hasher = Xxh3::new();
    for text in texts {
        text.as_ref().split(|&byte| byte == b'\r').for_each(|piece| hasher.update(piece));
        hasher.update(&[0]);
    }
    format!("{:032x}", hasher.digest128())
}

/// The Rust files under `dir`, sorted, relative to it, and with `/` as the separator on every system.
fn rust_files(dir: &Path) -> Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(dir) {
        let entry = entry?;
        if entry.file_type().is_file() && entry.path().extension().is_some_and(|extension| extension == "rs") {
            files.push(entry.path().strip_prefix(dir)?.to_string_lossy().replace('\\', "/"));
        }
    }
    files.sort();
    Ok(files)
}
