//! Assembles PTX as the driver will, to learn what each kernel costs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use rayon::prelude::*;
use warpweft_ptx_builder::{Store, toolchain};

use crate::{optional, setup};

/// A release of ptxas.
#[derive(Clone, Copy)]
pub enum Assembler {
    /// The toolkit's.
    Current,
    /// That of the oldest driver for Hopper's kernels, which serialises `wgmma` in code that later ones leave alone.
    OldestForHopper,
}

impl Assembler {
    fn path(self) -> Result<PathBuf> {
        let cuda = match self {
            Self::Current => setup::cuda(),
            Self::OldestForHopper => setup::oldest_hopper_cuda(),
        };
        Ok(toolchain::ptxas(&cuda?))
    }

    /// What to assemble a PTX target for: the oldest architecture that ptxas 13 offers for it, and Hopper.
    fn architectures(self, target: Option<&str>) -> Result<&'static [&'static str]> {
        Ok(match (target, self) {
            (Some("sm_70" | "sm_75"), Self::Current) => &["sm_75", "sm_90"],
            (Some("sm_80"), Self::Current) => &["sm_80", "sm_90"],
            (Some("sm_89"), Self::Current) => &["sm_89", "sm_90"],
            (Some("sm_70" | "sm_75" | "sm_80" | "sm_89"), Self::OldestForHopper) => &[],
            (Some("sm_90a"), _) => &["sm_90a"],
            _ => bail!("its .target is not one of the tiers"),
        })
    }
}

/// What ptxas made of one kernel for one architecture.
pub struct Report {
    pub kernel: String,
    pub arch: &'static str,
    pub usage: Usage,
}

/// The resources of one thread, and any complaints.
#[derive(Debug, PartialEq, Eq)]
pub struct Usage {
    registers: u32,
    stack_bytes: u32,
    /// Spill stores and loads together.
    spill_bytes: u32,
    warnings: Vec<String>,
}

impl Usage {
    /// Reads the output of `ptxas --verbose` for a module with one kernel.
    fn parse(log: &str) -> Result<Self> {
        let number_before = |unit: &str| {
            let number = log.lines().find_map(|line| line.split_once(unit)?.0.rsplit(' ').next()?.parse::<u32>().ok());
            number.with_context(|| format!("ptxas did not report{unit}:\n{log}"))
        };
        // Serialised `wgmma` and an ignored `setmaxnreg` come as mere information, under a code such as (C7510).
        let is_warning =
            |line: &&str| ["ptxas warning", "; warning", "Performance Loss"].iter().any(|s| line.contains(s));
        let message = |line: &str| line.split_once(" : ").map_or(line, |(_, message)| message).to_owned();
        Ok(Self {
            registers: number_before(" registers")?,
            stack_bytes: number_before(" bytes stack frame")?,
            spill_bytes: number_before(" bytes spill stores")? + number_before(" bytes spill loads")?,
            warnings: log.lines().filter(is_warning).map(message).collect(),
        })
    }

    /// Whether the kernel lives in registers and runs as written.
    pub fn is_clean(&self) -> bool {
        self.stack_bytes == 0 && self.spill_bytes == 0 && self.warnings.is_empty()
    }
}

/// Assembles every kernel of `families`, in parallel, into `cubin_dir/<kernel>.<arch>.cubin`.
pub fn assemble(store: &Store, families: &[String], assembler: Assembler, cubin_dir: &Path) -> Result<Vec<Report>> {
    let ptxas = assembler.path()?;
    fs::create_dir_all(cubin_dir)?;
    let mut jobs = Vec::new();
    for family in families {
        for module in store.read(family)? {
            // No driver that has the oldest ptxas is given PTX of a later version.
            if matches!(assembler, Assembler::OldestForHopper) && module.ptx.contains("\n.version 8.4\n") {
                continue;
            }
            let path = store.path(family, &module.kernel);
            for &arch in assembler.architectures(module.target()).with_context(|| path.display().to_string())? {
                let ptx = if arch == "sm_90" { optional::restore(&module.ptx, true) } else { module.ptx.clone() };
                jobs.push((module.kernel.clone(), arch, ptx));
            }
        }
    }
    jobs.into_par_iter()
        .map(|(kernel, arch, ptx)| {
            let path = cubin_dir.join(format!("{kernel}.{arch}.ptx"));
            fs::write(&path, ptx)?;
            let mut command = Command::new(&ptxas);
            command.args(["--verbose", "--gpu-name", arch]).arg(path);
            command.arg("--output-file").arg(cubin_dir.join(format!("{kernel}.{arch}.cubin")));
            let output = command.output().with_context(|| format!("cannot start {}", ptxas.display()))?;
            let log = String::from_utf8_lossy(&output.stderr);
            ensure!(output.status.success(), "ptxas cannot assemble {kernel} for {arch}:\n{log}");
            Ok(Report { kernel, arch, usage: Usage::parse(&log)? })
        })
        .collect()
}

/// A line for each report, with its warnings below it.
pub fn table(reports: &[Report]) -> String {
    let width = reports.iter().map(|report| report.kernel.len()).max().unwrap_or_default();
    let mut table = format!("{:width$}  arch    registers  spill bytes  stack bytes\n", "kernel");
    for Report { kernel, arch, usage: Usage { registers, stack_bytes, spill_bytes, warnings } } in reports {
        table += &format!("{kernel:width$}  {arch:6}  {registers:9}  {spill_bytes:11}  {stack_bytes:11}\n");
        table.extend(warnings.iter().map(|warning| format!("    {warning}\n")));
    }
    table
}
