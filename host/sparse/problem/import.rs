//! Checks a caller's indices on the device, and lists the entries or the blocks that they stand for.

use warpweft_kernels::ops::sparse::analysis::THREADS;
use warpweft_kernels::ops::sparse::analysis::import::{ENTRIES_A_THREAD, Findings, Params};

use super::analysis::Analysis;
use super::home::Home;
use super::indices::DeviceIndices;
use super::tables::Table;
use crate::Indices;
use crate::prelude::*;

/// The most entries in a list, which leaves 32-bit positions room to run past the end.
pub(crate) const MAX_ENTRIES: usize = u32::MAX as usize - 255;

/// Each entry's row, and its column. Both are filled up with zeros to a multiple of [`ENTRIES_A_THREAD`].
pub(crate) type Lists = [Table; 2];

pub(super) const LIST_NAMES: [&str; 2] = ["pattern's rows", "pattern's columns"];

/// The form in which a caller gave a pattern.
pub(super) struct Source {
    pub shape: [usize; 2],
    pub block: [usize; 2],
    pub compressed: bool,
}

impl Source {
    /// The number of entries, and their lists.
    pub fn entries(&self, home: &Home, indices: [Indices<'_>; 2]) -> Result<(usize, Lists)> {
        home.analyse(|analysis| self.import(analysis, indices, self.block, home.is_trusted))
    }

    /// The same with one entry for each block, in a matrix of [`Self::blocks`].
    pub fn places(&self, home: &Home, indices: [Indices<'_>; 2]) -> Result<(usize, Lists)> {
        home.analyse(|analysis| self.import(analysis, indices, [1, 1], home.is_trusted))
    }

    /// Lists a `block` of entries for each column index.
    fn import(
        &self,
        analysis: &mut Analysis,
        [rows, columns]: [Indices<'_>; 2],
        block: [usize; 2],
        is_trusted: bool,
    ) -> Result<(usize, Lists)> {
        let compressed = self.compressed;
        let capacity = columns.len as u128 * (block[0] * block[1]) as u128;
        require!(
            capacity <= MAX_ENTRIES as u128,
            "the column indices stand for {capacity} entries, but a pattern has at most {MAX_ENTRIES}"
        );
        require!(
            !is_trusted || capacity == 0 || !self.shape.contains(&0),
            "there are {} column indices, but a matrix of {:?} has no room for any",
            columns.len,
            self.shape
        );
        let threads = (capacity as usize).div_ceil(ENTRIES_A_THREAD);
        let padded = (threads * ENTRIES_A_THREAD) as u64;
        let lists = [analysis.table(LIST_NAMES[0], padded)?, analysis.table(LIST_NAMES[1], padded)?];
        let findings = analysis.zeros("findings", if is_trusted { 0 } else { size_of::<Findings>() as u64 / 4 })?;
        let given = [
            rows.on_device(analysis, if compressed { "offsets" } else { "rows" })?,
            columns.on_device(analysis, "columns")?,
        ];

        let params = Params {
            rows: given[0].indices,
            columns: given[1].indices,
            listed_rows: lists[0].address(),
            listed_columns: lists[1].address(),
            findings: findings.address(),
            block_width: WideDivisor::new(block[1] as u64),
            block_height: WideDivisor::new(block[0] as u64),
            shape: self.blocks(),
            capacity: columns.len as u32,
            compressed: compressed.into(),
        };
        let blocks = threads.max(if compressed { rows.len } else { 1 }).div_ceil(THREADS as usize);
        // SAFETY: the arrays have the lengths in the parameters, and last until the stream has run the launch.
        unsafe { analysis.launch(Grid::of(blocks as u32), &params) }?;
        if is_trusted {
            return Ok((capacity as usize, lists));
        }

        let (findings, stream) = (analysis.download::<Findings>(&findings, 1)?[0], analysis.stream());
        if let Some(message) = self.explain(findings, &given, columns.len, stream)? {
            return Err(Error::InvalidArgument(message));
        }
        let (len, [rows, columns]) = (findings.count as usize * block[0] * block[1], lists);
        Ok((len, [trimmed(rows, len, stream)?, trimmed(columns, len, stream)?]))
    }

    /// The rows and columns of blocks.
    pub fn blocks(&self) -> [u32; 2] {
        [0, 1].map(|i| (self.shape[i] / self.block[i]) as u32)
    }

    /// The first fault that the kernel found, if any.
    fn explain(
        &self,
        findings: Findings,
        [rows, columns]: &[DeviceIndices; 2],
        capacity: usize,
        stream: &Stream,
    ) -> Result<Option<String>> {
        if findings.bad_offset != 0 {
            let (index, offset) = (!findings.bad_offset, rows.get(stream, !findings.bad_offset)?);
            return Ok(Some(match index.checked_sub(1).map(|before| rows.get(stream, before)).transpose()? {
                None => format!("the first offset is {offset}, but must be 0"),
                Some(before) if offset < before => {
                    format!("offset {index} is {offset}, less than the {before} before it")
                }
                Some(_) => format!("offset {index} is {offset}, but there are only {capacity} column indices"),
            }));
        }
        if findings.bad_index == 0 {
            return Ok(None);
        }
        let (index, [height, width]) = (!findings.bad_index, self.blocks());
        let row = if self.compressed { 0 } else { rows.get(stream, index)? };
        let (axis, value, count) = if (0..height.into()).contains(&row) {
            ("column", columns.get(stream, index)?, width)
        } else {
            ("row", row, height)
        };
        let (what, unit) = (if self.block == [1, 1] { "entry" } else { "block" }, unit_of(self.block));
        Ok(Some(format!("{what} {index} has {axis} {value}, but the matrix has {count} {axis}s{unit}")))
    }
}

/// What follows "rows" or "columns" in a message.
pub(super) fn unit_of(block: [usize; 2]) -> &'static str {
    if block == [1, 1] { "" } else { " of blocks" }
}

/// A complete list of `entries`, without the room that it had for columns past the last offset.
fn trimmed(list: Table, entries: usize, stream: &Stream) -> Result<Table> {
    let len = entries.next_multiple_of(ENTRIES_A_THREAD);
    if len == list.buffer.len() {
        return Ok(list);
    }
    let mut shorter = Buffer::uninitialized(stream, len)?;
    stream.copy(list.buffer.view(..len)?, &mut shorter)?;
    Ok(Table { buffer: Arc::new(shorter), ..list })
}
