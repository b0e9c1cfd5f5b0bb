//! `warpweft model`: plans, checks and times each distinct convolution of a network.

mod chart;
mod csv_layers;
mod flags;
mod network;
mod onnx;
mod summary;
mod table;

use std::io::Write;

use anyhow::{Context, Result, bail};
use warpweft::{Device, Element};

pub use self::flags::Flags;
use self::network::Network;
use self::summary::{Outcome, Row, Summary};
use crate::conv::{Dtypes, Job, Operands, Pass, Passes, Problem};
use crate::options::{Options, with_element};
use crate::output::OutFile;
use crate::progress::Progress;
use crate::report::Facts;
use crate::{Usage, require};

pub fn run(flags: &Flags) -> Result<()> {
    flags.options.refuse_contradictions()?;
    with_element!(flags.options.dtype, run_as(flags))
}

fn run_as<T: Element>(flags: &Flags) -> Result<()> {
    let options = &flags.options;
    options.refuse_to_replace(&flags.file, "the model")?;
    // Unlike a tensor, the table and the chart are there after a dry run too.
    let out = options.out.as_deref().map(|path| OutFile::new("--out", path, &["csv"])?.tried()).transpose()?;
    let plot = flags.plot.as_deref().map(|path| OutFile::new("--plot", path, &["svg"])?.tried()).transpose()?;
    let network = read(flags)?;
    let has_bias = network.layers.keys().any(|layer| layer.bias);
    require!(
        has_bias || flags.method.pass != Passes::One(Pass::Bias),
        "--pass bias has no work, as no layer has a bias"
    );
    let device = options.open_device()?;
    let mut summary = Summary::new(&device, flags, T::DTYPE, network.skipped, network.notes);

    let passes = flags.method.pass.each();
    let progress = Progress::bar("Layers", network.layers.len() * passes.len());
    for (number, (layer, uses)) in (1..).zip(network.layers) {
        for &pass in passes.iter().filter(|&&pass| pass != Pass::Bias || layer.bias) {
            let problem = Problem::new(&layer, pass, &flags.method, options, Dtypes::all(T::DTYPE))?;
            // Layers that differ only in their epilogues have the same gradients.
            let earlier =
                summary.layers.iter().find(|row| row.problem.pass == pass && row.problem.layer == problem.layer);
            let outcome = match earlier {
                Some(row) => row.outcome.clone(),
                None => measure::<T>(&problem, options, &device, &mut summary.notes).unwrap_or_else(Outcome::failed),
            };
            summary.add(Row::new(number, uses.clone(), problem, outcome, &summary.peaks));
            progress.advance(1);
        }
    }
    drop(progress);

    let is_right = summary.require_passed();
    if is_right.is_ok() {
        let chart = plot.map(|plot| anyhow::Ok((plot, chart::draw(&summary)?))).transpose()?;
        summary.out = out.map(|out| out.replace(|file| table::write_csv(file, &summary))).transpose()?;
        summary.plot = chart.map(|(plot, svg)| plot.replace(|file| file.write_all(svg.as_bytes()))).transpose()?;
    }
    summary.print(options.json)?;
    is_right
}

/// The file's layers, of which there is at least one.
fn read(flags: &Flags) -> Result<Network> {
    let (path, failure) = (&flags.file, || format!("cannot read the model from {}", flags.file.display()));
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let network = match extension.as_str() {
        "onnx" => onnx::read(path, flags.batch, &flags.input_shape),
        "csv" | "tsv" | "txt" => {
            require!(flags.input_shape.is_empty(), "--input-shape is for ONNX: a CSV file has each layer's own");
            csv_layers::read(path, flags.batch)
        }
        _ => bail!(Usage(format!(
            "{} must end in .onnx or .csv. Export a PyTorch model with torch.onnx.export, as a checkpoint has no graph",
            path.display()
        ))),
    };
    let network = network.with_context(failure)?;
    match &network.skipped[..] {
        _ if !network.layers.is_empty() => Ok(network),
        [] => {
            bail!("{}", [&[format!("{} has no convolution", path.display())], &network.notes[..]].concat().join("; "))
        }
        [first, ..] => bail!("no convolution of {} can be run. {first}", path.display()),
    }
}

/// Plans one pass and, unless this is a dry run, checks and times it on random operands.
fn measure<T: Element>(
    problem: &Problem,
    options: &Options,
    device: &Device,
    notes: &mut Vec<String>,
) -> Result<Outcome> {
    let job = Job::<T>::plan(problem.clone(), options, device)?;
    let mut report = match options.dry_run {
        true => job.into_report(),
        false => job.run(&Operands::random(problem)?.load::<T, T, T>(&[problem.pass], problem.dtypes, notes)?, None)?.0,
    };
    for note in report.notes.drain(..) {
        if !notes.contains(&note) {
            notes.push(note);
        }
    }
    Ok(report.into())
}
