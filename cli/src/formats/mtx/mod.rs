//! Matrix Market files, plain or gzipped.
//!
//! The reader streams: its memory follows the entries that it has met, never the count that the header claims.

mod entries;
mod header;
mod lines;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use warpweft::Element;

use self::entries::Entries;
use self::header::{Field, Format, Header, Symmetry};
use self::lines::{Lines, Words};
use crate::progress::Progress;

/// A sparse matrix in compressed rows. Each row's columns ascend, and none repeats.
#[derive(Debug, PartialEq)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// Row `r` has the entries `offsets[r]..offsets[r + 1]`.
    pub offsets: Vec<u64>,
    /// Each entry's column, counted from 0.
    pub indices: Vec<u32>,
    /// Where a file has no real values, each of its lines counts 1.
    pub values: Vec<f64>,
}

/// What the caller will use. Complex values are refused only if they would be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Positions,
    Values,
}

/// Reads a matrix, expanding its symmetry, keeping its stored zeros and summing its duplicates.
pub fn read(path: &Path, need: Need) -> Result<Matrix> {
    let file = File::open(path)?;
    let progress = Progress::bar("Reading the pattern", file.metadata()?.len().try_into()?);
    parse(progress.track(file), need)
}

fn parse(source: impl Read, need: Need) -> Result<Matrix> {
    let mut lines = Lines::new(source)?;
    let (header, entries) = scan(&mut lines, need).with_context(|| format!("line {}", lines.number()))?;
    entries.compress(header.rows, header.columns)
}

fn scan(lines: &mut Lines<'_>, need: Need) -> Result<(Header, Entries)> {
    let header = Header::read(lines, need)?;
    let (mut entries, mut array_positions) = (Entries::default(), header.array_positions());
    for done in 0..header.lines {
        let mut words = (lines.next_data()?)
            .with_context(|| format!("the file ends after {done} of the {} entries that it declares", header.lines))?;
        let (row, column) = match header.format {
            Format::Coordinate => (words.index("row", header.rows)?, words.index("column", header.columns)?),
            Format::Array => array_positions.next().expect("an array has a position for each line"),
        };
        let value = value(&mut words, header.field)?;
        words.end()?;

        entries.push(row, column, value)?;
        match (header.symmetry, row == column) {
            (Symmetry::General, _) | (Symmetry::Symmetric, true) => {}
            (Symmetry::Symmetric, false) => entries.push(column, row, value)?,
            (Symmetry::Skew, false) => entries.push(column, row, -value)?,
            (Symmetry::Skew, true) => ensure!(
                value == 0.0 || header.field != Field::Real,
                "the value is {value}, but a skew-symmetric matrix has zeros on its diagonal"
            ),
        }
    }
    ensure!(lines.next_data()?.is_none(), "the file has more than the {} entries that it declares", header.lines);
    if (header.format, header.symmetry) == (Format::Array, Symmetry::Skew) {
        // An array has every position, although this kind does not spell out its diagonal.
        (0..header.rows).try_for_each(|i| entries.push(i, i, 0.0))?;
    }
    Ok((header, entries))
}

fn value(words: &mut Words<'_>, field: Field) -> Result<f64> {
    match field {
        Field::Pattern => Ok(1.0),
        Field::Real => words.real("value"),
        Field::Complex => words.real("real part").and_then(|_| words.real("imaginary part")).map(|_| 1.0),
    }
}

/// Writes `values` at the positions of `pattern`, with the digits that read back exactly.
///
/// # Panics
///
/// Unless there is one value for each entry.
pub fn write<T: Element>(mut file: impl Write, pattern: &Matrix, values: &[T]) -> io::Result<()> {
    assert_eq!(values.len(), pattern.indices.len(), "each entry needs one value");
    writeln!(file, "%%MatrixMarket matrix coordinate real general")?;
    writeln!(file, "{} {} {}", pattern.rows, pattern.columns, values.len())?;
    let progress = Progress::bar("Writing", values.len());
    for (row, &[start, end]) in pattern.offsets.array_windows().enumerate() {
        let entries = start as usize..end as usize;
        progress.advance(entries.len());
        for (column, value) in pattern.indices[entries.clone()].iter().zip(&values[entries]) {
            writeln!(file, "{} {} {:?}", row + 1, column + 1, value.to_f64())?;
        }
    }
    Ok(())
}
