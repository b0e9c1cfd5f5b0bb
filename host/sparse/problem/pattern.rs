//! Sparse patterns: validated once, on the device, into one form.

use warpweft_kernels::ops::sparse::import::{ENTRIES_A_THREAD, Findings, Params};
use warpweft_kernels::table::import::ROWS;
use xxhash_rust::xxh3::xxh3_128;

use super::indices::DeviceIndices;
use super::rows::{Analyses, Rows};
use super::tables::Table;
use crate::Indices;
use crate::prelude::*;

/// The most rows or columns.
const MAX_SIDE: usize = i32::MAX as usize;
/// The most entries, which leaves 32-bit positions room to run past the end.
const MAX_ENTRIES: usize = u32::MAX as usize - 255;

/// The positions of a sparse matrix's entries, in a device's memory. Clones are cheap.
///
/// Entries may come in any order and more than once, and values always follow the order in which they were given.
/// Making a pattern checks every index and waits for the stream. It keeps eight bytes an entry, and nothing of the
/// caller's.
///
/// ```
/// # let stream = warpweft::Device::best()?.stream()?;
/// use warpweft::Pattern;
///
/// let pattern = Pattern::csr(&stream, [2, 5], &[0, 1, 3], &[4, 0, 2])?;
/// assert_eq!(pattern.len(), 3);
/// let error = Pattern::coo(&stream, [2, 5], &[0, 1], &[4, 5]).unwrap_err();
/// assert_eq!(error.to_string(), "entry 1 has column 5, but the matrix has 5 columns");
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pattern {
    device: Device,
    shape: [usize; 2],
    len: usize,
    /// Each entry's row, and its column. Both are filled up with zeros to a multiple of four.
    pub(crate) lists: [Table; 2],
    /// By whether they are the transpose's.
    pub(super) rows: Arc<Analyses<bool, Rows>>,
}

/// A pattern's entries, on the host.
pub(crate) struct Entries {
    pub rows: Vec<u32>,
    pub columns: Vec<u32>,
}

impl Pattern {
    /// A matrix of `shape` with an entry at each pair of a row and a column.
    ///
    /// # Errors
    ///
    /// If the two differ in length, an index is outside the matrix, or there is too little memory.
    pub fn coo<'a>(
        stream: &Stream,
        shape: [usize; 2],
        rows: impl Into<Indices<'a>>,
        columns: impl Into<Indices<'a>>,
    ) -> Result<Self> {
        let (rows, columns) = (rows.into(), columns.into());
        require!(rows.len == columns.len, "there are {} row indices, but {} column indices", rows.len, columns.len);
        Source { shape, block: [1, 1], compressed: false }.import(stream, rows, columns)
    }

    /// A matrix of `shape` whose row `i` has entries at `columns[offsets[i]..offsets[i + 1]]`. Later columns are not
    /// read.
    ///
    /// # Errors
    ///
    /// If the offsets do not rise from 0 within the columns, a column is outside the matrix, or there is too little
    /// memory.
    pub fn csr<'a>(
        stream: &Stream,
        shape: [usize; 2],
        offsets: impl Into<Indices<'a>>,
        columns: impl Into<Indices<'a>>,
    ) -> Result<Self> {
        Self::blocks(stream, shape, [1, 1], offsets, columns)
    }

    /// A matrix of `shape` made of full blocks, whose places are given as for [`Self::csr`] but counted in blocks.
    ///
    /// Entries are in the order of the blocks, and row by row within each: the format that cuSPARSE calls BSR.
    ///
    /// # Errors
    ///
    /// As [`Self::csr`], or if `block` does not divide `shape`.
    pub fn blocks<'a>(
        stream: &Stream,
        shape: [usize; 2],
        block: [usize; 2],
        offsets: impl Into<Indices<'a>>,
        columns: impl Into<Indices<'a>>,
    ) -> Result<Self> {
        require!(
            (0..2).all(|i| (1..=MAX_SIDE).contains(&block[i]) && shape[i].is_multiple_of(block[i])),
            "blocks of {block:?} do not divide a matrix of {shape:?}"
        );
        let (offsets, rows) = (offsets.into(), shape[0] / block[0]);
        require!(
            offsets.len.checked_sub(1) == Some(rows),
            "there are {} offsets, but {rows} rows{} need {}",
            offsets.len,
            unit_of(block),
            rows as u128 + 1
        );
        Source { shape, block, compressed: true }.import(stream, offsets, columns.into())
    }

    /// The rows and the columns of the matrix.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn download(&self, stream: &Stream) -> Result<Entries> {
        let list = |i: usize| stream.download(self.lists[i].buffer.view(..self.len)?);
        Ok(Entries { rows: list(0)?, columns: list(1)? })
    }

    /// Its part of the key of a tuning result, with a digest of the entries in their order.
    pub(crate) fn cache_key(&self) -> Result<String> {
        let Entries { rows, columns } = self.download(&self.device.stream()?)?;
        let [rows, columns] = [rows, columns].map(|list| xxh3_128(bytemuck::cast_slice(&list)));
        Ok(format!("{:?} with {} entries {rows:032x} {columns:032x}", self.shape, self.len))
    }
}

/// The form in which a caller gave a pattern.
struct Source {
    shape: [usize; 2],
    block: [usize; 2],
    compressed: bool,
}

impl Source {
    fn import(&self, stream: &Stream, rows: Indices<'_>, columns: Indices<'_>) -> Result<Pattern> {
        let Self { shape, block, compressed } = *self;
        require!(
            shape.iter().all(|&side| side <= MAX_SIDE),
            "the matrix is {shape:?}, but a side is at most {MAX_SIDE}"
        );
        let capacity = columns.len as u128 * (block[0] * block[1]) as u128;
        require!(
            capacity <= MAX_ENTRIES as u128,
            "the column indices stand for {capacity} entries, but a pattern has at most {MAX_ENTRIES}"
        );
        let threads = (capacity as usize).div_ceil(ENTRIES_A_THREAD);
        let list = || Buffer::<u32>::uninitialized(stream, threads * ENTRIES_A_THREAD);
        let (listed_rows, listed_columns, findings) = (list()?, list()?, stream.zeros::<Findings>(1)?);
        let given = [
            rows.on_device(stream, if compressed { "offsets" } else { "rows" })?,
            columns.on_device(stream, "columns")?,
        ];

        let params = Params {
            rows: given[0].indices,
            columns: given[1].indices,
            listed_rows: Global::new(listed_rows.address()),
            listed_columns: Global::new(listed_columns.address()),
            findings: Global::new(findings.address()),
            block_width: WideDivisor::new(block[1] as u64),
            block_height: WideDivisor::new(block[0] as u64),
            shape: self.blocks(),
            capacity: columns.len as u32,
            compressed: compressed.into(),
        };
        let outputs = [listed_rows.region("listed rows", true), listed_columns.region("listed columns", true)];
        let regions = &[given[0].region, given[1].region, outputs[0], outputs[1], findings.region("findings", true)];
        let entry = &ROWS[0].entry;
        let blocks = threads.max(if compressed { rows.len } else { 1 }).div_ceil(entry.threads as usize);
        let queue = &Queue::new(stream.backend(), stream.as_raw(), regions)?;
        // SAFETY: the arrays have the lengths in the parameters, and the download below waits for the launch.
        unsafe { queue.launch(entry, Grid::of(blocks as u32), &params) }?;
        let findings = stream.download(&findings)?[0];

        if let Some(message) = self.explain(findings, &given, columns.len, stream)? {
            return Err(Error::InvalidArgument(message));
        }
        let len = findings.count as usize * block[0] * block[1];
        let table = |name, list| trimmed(list, len, stream).map(|list| Table { name, buffer: Arc::new(list) });
        let lists = [table("pattern's rows", listed_rows)?, table("pattern's columns", listed_columns)?];
        Ok(Pattern { device: stream.device().clone(), shape, len, lists, rows: Arc::default() })
    }

    /// The rows and columns of blocks.
    fn blocks(&self) -> [u32; 2] {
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
fn unit_of(block: [usize; 2]) -> &'static str {
    if block == [1, 1] { "" } else { " of blocks" }
}

/// A complete list of `entries`, without the room that it had for columns past the last offset.
fn trimmed(list: Buffer<u32>, entries: usize, stream: &Stream) -> Result<Buffer<u32>> {
    let len = entries.next_multiple_of(ENTRIES_A_THREAD);
    if len == list.len() {
        return Ok(list);
    }
    let mut shorter = Buffer::uninitialized(stream, len)?;
    stream.copy(list.view(..len)?, &mut shorter)?;
    stream.synchronize().map(|()| shorter)
}
