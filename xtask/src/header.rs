//! `cargo xtask header`: keeps the C header in step with the C interface's source.

use anyhow::{Context, Result, anyhow, ensure};
use fs_err as fs;

use crate::root;

const HEADER: &str = "capi/include/warpweft.h";

#[derive(clap::Args)]
pub struct Options {
    /// Changes nothing, and fails if the header is stale
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let config = cbindgen::Config::from_file(root().join("capi/cbindgen.toml")).map_err(|error| anyhow!(error))?;
    let builder = cbindgen::Builder::new().with_config(config).with_src(root().join("capi/src/lib.rs"));
    let mut fresh = Vec::new();
    builder.generate().context("cannot generate the header")?.write(&mut fresh);

    let path = root().join(HEADER);
    if options.check {
        let committed = fs::read_to_string(path)?.replace("\r\n", "\n");
        ensure!(committed.as_bytes() == fresh, "{HEADER} is stale: run `cargo xtask header`");
    } else {
        fs::write(path, fresh)?;
    }
    Ok(())
}
