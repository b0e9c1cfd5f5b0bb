//! The summary as a table: for a terminal, and as CSV.

use std::io::{self, Write};

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
use indexmap::IndexMap;

use super::network::printable;
use super::summary::{Peaks, Row, Summary, Total};
use crate::conv::layer::{Layer, Padding};
use crate::options::spelling;
use crate::report::{Facts, Rows};

impl Facts for Summary {
    fn add_to(&self, rows: &mut Rows) {
        let Self { model, dtype, layout, peaks: Peaks { tflop_per_s, gb_per_s }, .. } = self;
        rows.add("device", &self.device);
        rows.add("model", format_args!("{}, {dtype}, {layout}", printable(model)));
        rows.add("limit", format_args!("{tflop_per_s:.1} TFLOP/s and {gb_per_s:.0} GB/s"));
        rows.add_block(format_args!("\n{}\n", self.table().trim_fmt()));

        let remarks = |of: fn(&Row) -> Option<&String>| {
            self.layers.iter().filter_map(move |row| Some(format!("{}: {}", row.label(), of(row)?)))
        };
        let checks: Vec<_> = self.layers.iter().filter_map(|row| row.outcome.check.as_ref()).collect();
        if !checks.is_empty() {
            let passed = checks.iter().filter(|check| check.passed()).count();
            rows.add("check", format_args!("{passed} of the {} rows passed", self.layers.len()));
        }
        rows.add_each("failed", remarks(|row| row.outcome.error.as_ref()));
        rows.add_each("warning", remarks(|row| row.outcome.warning.as_ref()));
        // One cause often hides every layer after it.
        let mut skipped = IndexMap::<_, Vec<_>>::new();
        self.skipped.iter().for_each(|each| skipped.entry(&each.reason).or_default().push(printable(&each.name)));
        for (reason, names) in skipped {
            rows.add("skipped", format_args!("{}, as {}:\n  {}", names.len(), printable(reason), names.join("\n  ")));
        }
        rows.add_each("wrote", self.out.iter().chain(&self.plot));
        let estimated =
            (!self.measured).then_some("the times are the planner's estimates. A run on a GPU measures them");
        rows.add_each("note", estimated.into_iter().chain(self.notes.iter().map(String::as_str)));
    }
}

impl Summary {
    fn table(&self) -> Table {
        let time = if self.measured { "µs" } else { "est. µs" };
        let columns =
            ["#", "name", "input", "filter", "with", "pass", "count", time, "total", "of limit", "workspace", "kernel"];
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(columns);
        let bytes = |count: usize| ByteSize(count as u64).to_string();
        let percent = |share: Option<f64>| share.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default();
        let tenths = |us: Option<f64>| us.map(|us| format!("{us:.1}")).unwrap_or_default();

        for (index, Row { layer, uses, problem, outcome, share_of_limit, .. }) in self.layers.iter().enumerate() {
            let described = match index.checked_sub(1).map(|above| self.layers[above].layer) {
                Some(above) if above == *layer => Default::default(),
                _ => {
                    let Layer { input, filter, .. } = &problem.layer;
                    [
                        layer.to_string(),
                        shortened(&uses.names[0]),
                        input.to_string(),
                        filter.to_string(),
                        peculiarities(&problem.layer),
                    ]
                }
            };
            table.add_row(described.into_iter().chain([
                spelling(problem.pass),
                uses.count.to_string(),
                tenths(outcome.time_us),
                tenths(outcome.time_us.map(|us| us * uses.count as f64)),
                percent(*share_of_limit),
                outcome.plan.as_ref().map(|plan| bytes(plan.workspace_bytes)).unwrap_or_default(),
                match (&outcome.plan, &outcome.error) {
                    (Some(plan), None) => plan.kernel.split_once(':').map_or(&*plan.kernel, |(name, _)| name).into(),
                    _ => "FAILED".into(),
                },
            ]));
        }
        let Total { count, workspace_bytes, time_us, share_of_limit, .. } = self.total;
        let totals =
            [count.to_string(), String::new(), tenths(Some(time_us)), percent(share_of_limit), bytes(workspace_bytes)];
        table.add_row(["", "total", "", "", "", ""].map(String::from).into_iter().chain(totals));

        for (index, column) in table.column_iter_mut().enumerate() {
            let is_number = matches!(index, 0 | 6..=10);
            column.set_padding((0, 2)).set_cell_alignment(if is_number {
                CellAlignment::Right
            } else {
                CellAlignment::Left
            });
        }
        table
    }
}

/// The end of a name, which says most of an exported node's.
fn shortened(name: &str) -> String {
    const WIDTH: usize = 28;
    let name = printable(name.strip_suffix("/Conv").or(name.strip_suffix("/ConvTranspose")).unwrap_or(name));
    match name.char_indices().nth_back(WIDTH - 1) {
        Some((start, _)) if start > 0 => format!("…{}", name[start..].chars().skip(1).collect::<String>()),
        _ => name,
    }
}

/// What a layer has beyond the defaults, as in `s2 p1 bias relu`.
fn peculiarities(layer: &Layer) -> String {
    let padding = match &layer.padding {
        Padding::Same => " same".into(),
        explicit => explicit.to_string(),
    };
    let geometry = [
        ("s", layer.stride.to_string(), "1"),
        ("p", padding, "0"),
        ("d", layer.dilation.to_string(), "1"),
        ("g", layer.groups.to_string(), "1"),
        ("op", layer.output_padding.to_string(), "0"),
    ];
    let geometry = geometry.iter().filter_map(|(letter, axes, default)| {
        let value = axes.split('x').next().filter(|&first| axes.split('x').all(|axis| axis == first)).unwrap_or(axes);
        (value != *default).then(|| format!("{letter}{value}"))
    });
    let transposed = layer.transposed.then(|| "transposed".into());
    transposed
        .into_iter()
        .chain(geometry)
        .chain(layer.unusual_padding_mode())
        .chain(layer.epilogue())
        .collect::<Vec<_>>()
        .join(" ")
}

/// Its first columns are those of a file of layers.
pub fn write_csv(file: impl Write, summary: &Summary) -> io::Result<()> {
    let mut writer = csv::WriterBuilder::new().comment(Some(b'#')).from_writer(file);
    for (index, row) in summary.layers.iter().enumerate() {
        let cells = cells(row, summary.measured);
        if index == 0 {
            writer.write_record(cells.iter().map(|(column, _)| column))?;
        }
        writer.write_record(cells.iter().map(|(_, cell)| cell))?;
    }
    writer.flush()
}

fn cells(row: &Row, measured: bool) -> Vec<(&'static str, String)> {
    let (layer, plan) = (&row.problem.layer, row.outcome.plan.as_ref());
    let spatial = |shape: &[usize]| crate::tensor::Shape(shape[2..].into()).to_string();
    let flag = |is_set: bool| if is_set { "yes" } else { "no" }.to_string();
    let number = |value: Option<f64>| value.map(|value| format!("{value:.3}")).unwrap_or_default();
    // A spreadsheet would run a name that starts like a formula.
    let name = printable(&row.uses.names[0]);
    let name = if name.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{name}") } else { name };
    vec![
        ("name", name),
        ("n", layer.input[0].to_string()),
        ("c", layer.input[1].to_string()),
        ("k", row.problem.output[1].to_string()),
        ("input", spatial(&layer.input)),
        ("filter", spatial(&layer.filter)),
        ("stride", layer.stride.to_string()),
        ("padding", layer.padding.to_string()),
        ("padding_mode", spelling(layer.padding_mode)),
        ("dilation", layer.dilation.to_string()),
        ("groups", layer.groups.to_string()),
        ("transposed", flag(layer.transposed)),
        ("output_padding", layer.output_padding.to_string()),
        ("bias", flag(layer.bias)),
        ("residual", flag(layer.residual)),
        ("activation", layer.activation.map_or("none".into(), |it| it.to_string())),
        ("count", row.uses.count.to_string()),
        ("pass", spelling(row.problem.pass)),
        ("kernel", plan.map(|plan| plan.kernel.clone()).unwrap_or_default()),
        ("workspace_bytes", plan.map(|plan| plan.workspace_bytes.to_string()).unwrap_or_default()),
        (if measured { "time_us" } else { "estimated_us" }, number(row.outcome.time_us)),
        ("limit_us", number(Some(row.limit_us))),
        ("share_of_limit", number(row.share_of_limit)),
    ]
}
