//! `cargo xtask ptx`: keeps `ptx/` and `ptx-hopper/` in step with the kernels' source.

use anyhow::{Result, bail, ensure};
use fs_err as fs;
use warpweft_ptx_builder::{Compiler, Sources, Store, fingerprint, recipe, toolchain};

use crate::ptxas::{self, Assembler};
use crate::root;
use crate::setup::OLDEST_HOPPER_RELEASE;

/// Holds a hash of the kernels that users compile their epilogues into. PTX that was compiled under another is refused.
const GEMM_FINGERPRINT: &str = "std/src/gemm.fingerprint";

#[derive(clap::Args)]
pub struct Options {
    /// The families to work on [default: the stale ones; with --check, all]
    #[arg(value_name = "FAMILY")]
    families: Vec<String>,
    /// Changes nothing, and fails on stale PTX, a spill, a stack frame or a warning from ptxas, new or old
    #[arg(long)]
    check: bool,
    /// Only lints the kernels for the GPU target, with warnings denied
    #[arg(long, conflicts_with_all = ["check", "families"])]
    clippy: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let sources = Sources::open(&root().join("kernels-gpu"))?;
    let known = sources.families();
    if let Some(unknown) = options.families.iter().find(|family| !known.contains(family)) {
        bail!("there is no family {unknown}; the families are {}", known.join(", "));
    }
    let target_dir = root().join("target/ptx");
    let compiler = Compiler::new(&sources, &target_dir)?;
    if options.clippy {
        return compiler.clippy();
    }

    let tree = Tree { sources: &sources, compiler, store: Store::under(root()) };
    let families = if options.check { tree.check(&options.families)? } else { tree.update(&options.families)? };
    if families.is_empty() {
        eprintln!("The PTX is fresh. Name a family to recompile it anyway.");
        return Ok(());
    }
    let mut runs = vec![(Assembler::Current, "ptxas".to_owned(), "cubin")];
    if options.check {
        runs.push((Assembler::OldestForHopper, format!("ptxas {OLDEST_HOPPER_RELEASE}"), "cubin-oldest"));
    }
    for (assembler, name, folder) in runs {
        let reports = ptxas::assemble(&tree.store, &families, assembler, &target_dir.join(folder))?;
        print!("{name}:\n{}", ptxas::table(&reports));
        let faulty = reports.iter().filter(|report| !report.usage.is_clean());
        let faulty: Vec<_> = faulty.map(|report| format!("{} for {}", report.kernel, report.arch)).collect();
        if !faulty.is_empty() {
            let message = format!("{name} reports a spill, a stack frame or a warning in {}", faulty.join(", "));
            ensure!(!options.check, message);
            eprintln!("warning: {message}");
        }
    }
    Ok(())
}

/// The checkout's kernels and their committed PTX.
struct Tree<'a> {
    sources: &'a Sources,
    compiler: Compiler<'a>,
    store: Store,
}

impl Tree<'_> {
    /// Recompiles the `named` families, or else the stale ones, and returns which.
    fn update(&self, named: &[String]) -> Result<Vec<String>> {
        for orphan in self.orphans()? {
            self.store.remove(&orphan)?;
        }
        let families = if named.is_empty() { self.stale(self.sources.families())? } else { named.to_vec() };
        for family in &families {
            eprintln!("Compiling the family {family}");
            self.compiler.compile_into(family, &self.store)?;
        }
        if !self.is_gemm_fingerprint_fresh()? {
            fs::write(root().join(GEMM_FINGERPRINT), self.gemm_fingerprint()? + "\n")?;
        }
        Ok(families)
    }

    /// Fails unless the `named` families, or else all, are fresh. Returns those that it checked.
    fn check(&self, named: &[String]) -> Result<Vec<String>> {
        let families = if named.is_empty() { self.sources.families() } else { named };
        let stale = [self.stale(families)?, self.orphans()?].concat();
        ensure!(stale.is_empty(), "the PTX of {} is stale: run `cargo xtask ptx`", stale.join(", "));
        ensure!(self.is_gemm_fingerprint_fresh()?, "{GEMM_FINGERPRINT} is stale: run `cargo xtask ptx`");

        // The fingerprint cannot see an edited PTX file, or a new version of a dependency.
        let release = toolchain::rustc_release()?;
        for family in families {
            if self.store.stamp(family)?.is_some_and(|stamp| stamp.rustc == release) {
                eprintln!("Recompiling the family {family} to compare");
                ensure!(
                    self.compiler.compile(family)? == self.store.read(family)?,
                    "the PTX of {family} is not what its source compiles to: run `cargo xtask ptx {family}`"
                );
            } else {
                eprintln!("Checked only the fingerprint of {family}, as rustc {release} did not generate it");
            }
        }
        Ok(families.to_vec())
    }

    /// It covers their PTX, which a mere comment leaves alone, and the source of the one kernel that we do not compile.
    fn gemm_fingerprint(&self) -> Result<String> {
        let mut texts = vec![fs::read_to_string(root().join("kernels-gpu/src/ops/conv/pointwise.rs"))?];
        for family in recipe::CUSTOMIZABLE_FAMILIES {
            texts.extend(self.store.read(family)?.into_iter().map(|module| module.ptx));
        }
        Ok(fingerprint(texts))
    }

    fn is_gemm_fingerprint_fresh(&self) -> Result<bool> {
        Ok(fs::read_to_string(root().join(GEMM_FINGERPRINT))?.trim() == self.gemm_fingerprint()?)
    }

    fn stale(&self, families: &[String]) -> Result<Vec<String>> {
        let mut stale = Vec::new();
        for family in families {
            if !self.store.is_fresh(family, self.sources)? {
                stale.push(family.clone());
            }
        }
        Ok(stale)
    }

    /// The families that have PTX but no source.
    fn orphans(&self) -> Result<Vec<String>> {
        let mut families = self.store.families()?;
        families.retain(|family| !self.sources.families().contains(family));
        Ok(families)
    }
}
