//! Edge lists: text with an edge on each line, under any comments, titles and header.

mod columns;
mod fields;

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use self::columns::{Columns, Header};
use self::fields::Fields;
use super::entries::MAX_DIMENSION;
use super::{Entries, Need, Request};
use crate::formats::delimiter::Delimiter;
use crate::formats::lines::{Lines, Words, quote};
use crate::formats::mtx;

/// The most lines that may come before the first edge, comments aside.
const MAX_HEADINGS: usize = 16;
/// A comment with more words is prose, and no header.
const MAX_COMMENTED_NAMES: usize = 64;
/// Cells that are no comments. An edge would be lost if they were taken for one.
const SPREADSHEET_ERRORS: [&str; 7] = ["#N/A", "#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"];
const NO_EDGE: &str = "no line so far is an edge, which is two nodes that are numbered from 0, as in `0,1`";

pub fn read(lines: &mut Lines<'_>, request: Request, notes: &mut Vec<String>) -> Result<Entries> {
    let mut entries = Entries::of_edges();
    let Some((mut fields, columns)) = read_headings(lines, request, notes)? else { return Ok(entries) };
    notes.extend(columns.note());
    loop {
        if fields.len() > 0 {
            let [row, column] = columns.ends.map(|at| fields.get(at));
            let (row, column) = (node(row, "row")?, node(column, "column")?);
            columns.check_width(fields.len())?;
            let value = columns.value.filter(|_| request.need == Need::Values);
            entries.push(row, column, value.map_or(Ok(1.0), |at| real(fields.get(at)))?)?;
        }
        let Some(line) = lines.next_filled()? else { return Ok(entries) };
        let line = content(line.rest(), request.need)?;
        fields.split(line);
        let is_like_offsets = fields.len() == 1 && line.starts_with(b"0 ");
        ensure!(
            !(is_like_offsets && columns.value.is_some() && lines.number() == 2),
            "it is not an edge like the first: if this is a DLMC file, its name must end in .smtx"
        );
    }
}

/// Reads up to the first edge, if there is one, and returns its fields.
fn read_headings(
    lines: &mut Lines<'_>,
    request: Request,
    notes: &mut Vec<String>,
) -> Result<Option<(Fields, Columns)>> {
    let (mut header, mut commented, mut headings) = (None::<Header>, HashMap::new(), 0);
    let is_complete = |header: &Option<Header>| header.as_ref().and_then(Header::ends).is_some();
    while let Some(line) = lines.next_filled()? {
        let whole = line.rest();
        let line = content(whole, request.need)?;
        if line.trim_ascii().is_empty() {
            // `numpy.savetxt` and SNAP write the header as a comment.
            let comment = &whole.trim_ascii_start()[1..];
            let mut fields = Fields::new(Delimiter::of(comment));
            fields.split(comment);
            let names = Header::new(&fields);
            if names.ends().is_some() && names.width() <= MAX_COMMENTED_NAMES {
                commented.insert(names.width(), names);
            }
            continue;
        }
        // Without a header no field may be empty, so tabs may be mixed with spaces or doubled.
        let delimiter = match Delimiter::of(line) {
            Delimiter::Tab if header.is_none() && is_number(line.trim_ascii_start()) => Delimiter::Blanks,
            delimiter => delimiter,
        };
        let mut fields = Fields::new(delimiter);
        fields.split(line);
        if fields.len() == 0 {
            continue;
        }
        if is_complete(&header) || is_number(fields.get(0)) || is_number(fields.get(1)) {
            if headings > usize::from(is_complete(&header)) {
                notes.push(format!(
                    "the edges start on line {}, and what is above is taken for a header",
                    lines.number()
                ));
            }
            let header = header.or(commented.remove(&fields.len()));
            let columns = Columns::new(header.as_ref(), fields.len())?;
            return Ok(Some((fields, columns)));
        }
        (header, headings) = (Some(Header::new(&fields)), headings + 1);
        ensure!(headings <= MAX_HEADINGS, NO_EDGE);
    }
    ensure!(is_complete(&header) || headings == 0 && request.nodes.is_some(), NO_EDGE);
    Ok(None)
}

/// A line without its comment, or the dictionary of attributes that NetworkX ends it with.
fn content(line: &[u8], need: Need) -> Result<&[u8]> {
    ensure!(!mtx::is_banner(line), "a Matrix Market banner must be the file's first line");
    if line.trim_ascii_start().starts_with(b"%") {
        return Ok(&[]);
    }
    let is_cut = |at: usize| match line[at] {
        b'#' if SPREADSHEET_ERRORS.iter().any(|error| line[at..].starts_with(error.as_bytes())) => false,
        b'#' | b'{' => at == 0 || line[at - 1].is_ascii_whitespace(),
        _ => false,
    };
    let (kept, rest) = line.split_at((0..line.len()).position(is_cut).unwrap_or(line.len()));
    ensure!(
        need == Need::Positions || !rest.starts_with(b"{") || rest.starts_with(b"{}"),
        "the values would be among the attributes {}: save them with networkx.write_weighted_edgelist",
        quote(rest)
    );
    Ok(kept)
}

fn is_number(field: &[u8]) -> bool {
    matches!(field, [b'0'..=b'9', ..] | [b'+' | b'-' | b'.', b'0'..=b'9', ..])
}

/// A node's number. NumPy and pandas may write it as a float.
fn node(field: &[u8], what: &str) -> Result<u32> {
    ensure!(!field.is_empty(), "the {what} is missing");
    if let [b'1'..=b'9', .., b'.', _, _, _] = field
        && field.len() <= "999.000".len()
    {
        bail!("the {what} is {}, whose point may mark thousands or a fraction: write it without", quote(field));
    }
    match str::from_utf8(field).unwrap_or_default().parse::<f64>() {
        Ok(node) if node >= MAX_DIMENSION.into() => {
            bail!("the {what} is {}, but the limit is {MAX_DIMENSION} nodes: number them from 0", quote(field))
        }
        Ok(node) if node >= 0.0 && node.fract() == 0.0 => Ok(node as u32),
        _ => bail!("the {what} is {}, but must be a whole number from 0 up", quote(field)),
    }
}

fn real(field: &[u8]) -> Result<f64> {
    let mut words = Words::new(field);
    let value = words.real("value")?;
    words.end().map(|()| value)
}
