//! Development tasks, run as `cargo xtask`. `docs/toolchain.md` describes them.

mod bundle;
mod header;
#[path = "../../host/backend/cuda/optional.rs"]
mod optional;
mod ptx;
mod ptxas;
mod setup;

use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

/// Development tasks of warpweft.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Finds or installs rust-src and the CUDA tools, and prints the shell line that `--features cust` needs.
    Setup,
    /// Compiles kernels into ptx/, and reports what ptxas makes of them.
    Ptx(ptx::Options),
    /// Generates the C header.
    Header(header::Options),
    /// Writes a folder that runs on a GPU machine without Rust.
    Bundle(bundle::Options),
}

/// The workspace's folder.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Setup => setup::run(),
        Task::Ptx(options) => ptx::run(&options),
        Task::Header(options) => header::run(&options),
        Task::Bundle(options) => bundle::run(&options),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
