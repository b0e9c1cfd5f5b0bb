//! Refits the constants of warpweft's cost models, and finds the kernel rows that never win. `docs/calibration.md` is
//! its manual.

mod cases;
mod report;
mod rows;
mod table;
#[cfg(test)]
mod tests;
mod timings;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use warpweft::calibration::Calibration;
use warpweft::{Arch, Device};
use warpweft_fit::fit;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Times the promising candidates of many layers on the first GPU.
    Time {
        /// The file to write. It is valid after each layer.
        timings: PathBuf,
        /// Starts no layer after this many seconds. The layers are shuffled, so a short run is still a fair sample.
        #[arg(long, default_value_t = 600)]
        seconds: u64,
        /// Times only the cases whose names hold this text, such as a layer, a mode or a pass.
        #[arg(long, default_value = "")]
        matching: String,
    },
    /// Fits the constants to timings, and reports the error before and after. It needs no GPU.
    Fit {
        /// A file that `time` wrote.
        timings: PathBuf,
        /// How often the estimates are differentiated, which takes nearly all the time. 0 only reports.
        #[arg(long, default_value_t = 1)]
        rounds: usize,
        /// Leaves alone the constants whose names hold any of these, such as `sddmm` or `read_share`.
        #[arg(long, value_name = "TEXT,...", value_delimiter = ',')]
        keep: Vec<String>,
        /// Lists so many of the cases with the most regret.
        #[arg(long, default_value_t = 10)]
        worst: usize,
        /// Writes the fitted table here, as in host/calibration/sm_90.rs.
        #[arg(long)]
        output: Option<PathBuf>,
    },
    /// Reports how often the planner chooses each row of the kernel table, and by what margin. It needs no GPU.
    Rows {
        /// The seeded layers to plan, besides the benchmarks'.
        #[arg(long, default_value_t = 20_000)]
        seeds: u64,
    },
}

fn main() -> Result<()> {
    // It only holds patterns, which any other emulated device can plan for.
    let emulated = Device::emulated(Arch::Sm90);
    match Command::parse() {
        Command::Time { timings, seconds, matching } => {
            let device = Device::cuda(0)?;
            let mut cases = cases::to_time(&device)?;
            cases.retain(|case| case.name.contains(&matching));
            anyhow::ensure!(!cases.is_empty(), "no case has `{matching}` in its name");
            timings::record(&cases, &device, Duration::from_secs(seconds), fs_err::File::create(timings)?)?;
        }
        Command::Fit { timings, rounds, keep, worst, output } => {
            let (gpu, timings) = timings::parse(&fs_err::read_to_string(timings)?, cases::to_time(&emulated)?)?;
            let before = Calibration::of(timings.model.arch());
            timings::require_current(&timings, before)?;
            let after = fit::fit(&timings, before, &keep, rounds, &|_| ());
            report::print(&gpu, &timings, before, &after);
            report::print_worst(&timings, &after, worst);
            if let Some(path) = output {
                fs_err::write(path, table::source(&after, &gpu))?;
            }
        }
        Command::Rows { seeds } => rows::print(&cases::in_every_mode(seeds, &emulated)?),
    }
    Ok(())
}
