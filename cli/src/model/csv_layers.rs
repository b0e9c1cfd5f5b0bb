//! A CSV file with a row for each layer.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use csv::{ReaderBuilder, StringRecord, Trim};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::network::{Network, printable};
use crate::activation::Activation;
use crate::conv::layer::{Layer, Padding, PaddingMode};
use crate::formats::delimiter::Delimiter;
use crate::formats::input::{Kind, identify};
use crate::tensor::{Shape, parse_size};

const REQUIRED: [&str; 5] = ["n", "c", "k", "input", "filter"];
const OPTIONAL: [&str; 12] = [
    "name",
    "count",
    "stride",
    "padding",
    "padding_mode",
    "dilation",
    "groups",
    "transposed",
    "output_padding",
    "bias",
    "residual",
    "activation",
];
const MAX_BYTES: u64 = 16 << 20;

pub fn read(path: &Path, batch: Option<NonZeroUsize>) -> Result<Network> {
    let mut text = String::new();
    let (kind, bytes) = identify(File::open(path)?)?;
    ensure!(kind == Kind::Other, "it is not text: unpack it or, if it is a spreadsheet, save it as CSV");
    let decoded = DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(bytes);
    decoded.take(MAX_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_BYTES, "it has over {} MiB, the most for a list of layers", MAX_BYTES >> 20);
    parse(&text, batch)
}

fn parse(text: &str, batch: Option<NonZeroUsize>) -> Result<Network> {
    // The reader ends a comment only at LF.
    let text = text.replace("\r\n", "\n").replace('\r', "\n") + "\n";
    let (header, records) = table(&text)?;
    let mut network = Network::default();
    // A spreadsheet may start a layer's name with `#` too.
    let comments = text.lines().filter(|line| line.starts_with('#')).count();
    network.notes.extend((comments > 0).then(|| format!("lines that start with # were skipped: {comments}")));
    for row in records.map(|record| Row { header: &header, record }).filter(|row| !row.record.iter().all(str::is_empty))
    {
        let line = row.record.position().map_or(0, csv::Position::line);
        // The error loses its type, as a bad file is no bad usage.
        let (layer, count) = row.layer(batch).map_err(|error| anyhow!("line {line}: {error:#}"))?;
        network.add(layer, row.cell("name").map_or_else(|| format!("line {line}"), Into::into), count);
    }
    let is_used = |column: &&String| column.is_empty() || REQUIRED.iter().chain(&OPTIONAL).any(|it| it == column);
    let ignored: Vec<_> = header.iter().filter(|column| !is_used(column)).map(|column| printable(column)).collect();
    network.notes.extend((!ignored.is_empty()).then(|| format!("these columns were ignored: {}", ignored.join(", "))));
    Ok(network)
}

/// The first row that names the required columns, in lower case, and the rows below it.
fn table(text: &str) -> Result<(Vec<String>, impl Iterator<Item = StringRecord>)> {
    let mut fewest_missing = REQUIRED.to_vec();
    // Lines above the header may have other delimiters than the table. A cell may have blanks within it.
    let delimiters: BTreeSet<_> = text.lines().map(|line| Delimiter::of(line.as_bytes())).collect();
    for delimiter in delimiters.into_iter().filter(|&it| it != Delimiter::Blanks).map(Delimiter::byte) {
        let mut builder = ReaderBuilder::new();
        let reader = builder.delimiter(delimiter).comment(Some(b'#')).has_headers(false).flexible(true).trim(Trim::All);
        let mut records = reader.from_reader(text.as_bytes()).into_records().map(|it| it.expect("it is all UTF-8"));
        while let Some(record) = records.next() {
            let header: Vec<_> = record.iter().map(|column| column.to_lowercase().replace([' ', '-'], "_")).collect();
            let count = |name: &str| header.iter().filter(|column| *column == name).count();
            let missing: Vec<_> = REQUIRED.into_iter().filter(|name| count(name) == 0).collect();
            if missing.is_empty() {
                if let Some(name) = REQUIRED.iter().chain(&OPTIONAL).find(|name| count(name) > 1) {
                    bail!("it has two columns named {name}");
                }
                return Ok((header, records));
            }
            fewest_missing = std::cmp::min_by_key(fewest_missing, missing, Vec::len);
        }
    }
    bail!("its header lacks {}: it needs the columns {}", fewest_missing.join(", "), REQUIRED.join(", "))
}

struct Row<'a> {
    header: &'a [String],
    record: StringRecord,
}

impl Row<'_> {
    /// The cell's text, unless it is empty or absent.
    fn cell(&self, column: &str) -> Option<&str> {
        self.record.get(self.header.iter().position(|name| name == column)?).filter(|text| !text.is_empty())
    }

    /// A cell's value. An empty `default` is for a cell that must be there.
    fn parse<T>(&self, column: &str, default: &str, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        let text = self.cell(column).unwrap_or(default);
        // pandas writes a column of whole numbers in this way if it has an empty cell.
        parse(text.strip_suffix(".0").unwrap_or(text)).with_context(|| format!("the column {column}"))
    }

    /// The layer, and how often the network has it.
    fn layer(&self, batch: Option<NonZeroUsize>) -> Result<(Layer, u64)> {
        let (cells, columns) = (self.record.len(), self.header.len());
        ensure!(
            self.record.iter().skip(columns).all(str::is_empty),
            "it has {cells} cells, and the header {columns}. Write sizes as in 56x56"
        );
        let size = |column, default| self.parse(column, default, parse_size);
        let (n, c, k, groups) = (size("n", "")?, size("c", "")?, size("k", "")?, size("groups", "1")?);
        let pixels: Shape = self.parse("input", "", str::parse)?;
        let rank = pixels.len();
        let axes = |column, default| {
            anyhow::Ok(Shape(for_each_axis(self.parse(column, default, str::parse::<Shape>)?.0, rank)))
        };
        let flag = |column| self.parse(column, "no", parse_flag);

        let transposed = flag("transposed")?;
        let [outer, inner] = if transposed { [c, k] } else { [k, c] };
        ensure!(groups > 0 && inner.is_multiple_of(groups), "{groups} groups do not divide {inner} channels");
        let layer = Layer {
            input: Shape([&[batch.map_or(n, NonZeroUsize::get), c], &pixels[..]].concat()),
            filter: Shape([&[outer, inner / groups], &axes("filter", "")?[..]].concat()),
            stride: axes("stride", "1")?,
            padding: match self.parse("padding", "0", str::parse)? {
                Padding::Explicit { before, after } => {
                    Padding::Explicit { before: for_each_axis(before, rank), after: for_each_axis(after, rank) }
                }
                same => same,
            },
            padding_mode: self.parse("padding_mode", "zeros", parse_padding_mode)?,
            dilation: axes("dilation", "1")?,
            groups,
            transposed,
            output_padding: axes("output_padding", "0")?,
            scale: false,
            bias: flag("bias")?,
            bias_per_image: false,
            residual_last: false,
            residual: flag("residual")?,
            activation: self.parse("activation", "none", parse_activation)?,
        };
        layer.conv().shape_of(warpweft::Operand::Output)?;
        let count = u32::try_from(size("count", "1")?).context("the column count")?;
        Ok((layer, count.into()))
    }
}

/// Equal layers must compare equal, whether they have one number for all axes or one for each.
fn for_each_axis<T: Copy>(values: Vec<T>, rank: usize) -> Vec<T> {
    if let [all] = values[..] { vec![all; rank] } else { values }
}

fn parse_padding_mode(text: &str) -> Result<PaddingMode> {
    PaddingMode::from_str(text, true).map_err(|_| anyhow!("`{text}` is not zeros, reflect, replicate or circular"))
}

fn parse_flag(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "yes" | "y" | "true" | "1" => Ok(true),
        "no" | "n" | "false" | "0" => Ok(false),
        _ => bail!("`{text}` is neither yes nor no"),
    }
}

fn parse_activation(text: &str) -> Result<Option<Activation>> {
    (!text.eq_ignore_ascii_case("none")).then(|| text.parse()).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "name,n,c,k,input,filter,stride,padding,groups,transposed,activation,count\n\
                         stem,2,3,8,9x9,3x3,2x2,1x1,1,,relu,1\n\
                         up,2,8,4,5,4,2,1:0,2,yes,,3\n";

    #[test]
    fn no_damage_panics() {
        let (mut random, mut refused) = (fastrand::Rng::with_seed(0), 0);
        let pieces =
            ["", "0", "-1", "x", ":", ",", "\"", "\n", "\r", ";", "#", "é", "99999999999", "18446744073709551615"];
        for _ in 0..5000 {
            let mut text = CLEAN.to_owned();
            for _ in 0..random.usize(1..4) {
                let start = text.floor_char_boundary(random.usize(..text.len()));
                let end = text.ceil_char_boundary(text.len().min(start + random.usize(..3)));
                text.replace_range(start..end, random.choice(pieces).unwrap());
            }
            match parse(&text, None) {
                Ok(network) => assert!(network.layers.keys().all(|layer| layer.output().is_ok()), "{text}"),
                Err(_) => refused += 1,
            }
        }
        assert!((1000..4900).contains(&refused), "{refused}");
    }
}
