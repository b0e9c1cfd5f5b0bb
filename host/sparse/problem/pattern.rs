//! Sparse patterns: lists of entries, blocks, masks, and stacks of those.

use std::sync::OnceLock;

use warpweft_kernels::ops::sparse::import::ENTRIES_A_THREAD;
use xxhash_rust::xxh3::xxh3_128;

use super::import::{LIST_NAMES, Lists, MAX_ENTRIES, Source, unit_of};
use super::mask::{Band, Mask};
use super::rows::{Analyses, Rows};
use super::tables::Table;
use crate::Indices;
use crate::prelude::*;

/// The most rows or columns.
const MAX_SIDE: usize = i32::MAX as usize;
/// Blocks stay blocks if their number times their longer side is at most this, as kernels divide such numbers.
const MAX_TERMS: u128 = (1 << 31) - 256;

/// The positions of a sparse matrix's entries, in a device's memory. Clones are cheap.
///
/// Entries may come in any order and more than once, and values always follow the order in which they were given.
/// Making a pattern checks every index and waits for the stream. It keeps eight bytes for each entry or block that it was
/// given, and nothing of the caller's.
///
/// Attention takes [blocks](Self::blocks) and [masks](Self::mask) as they are. The first plan of any other operation lists
/// their entries, which the pattern then keeps, and fails if there are more than 2³² − 256.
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
    pub(super) form: Form,
    /// Full from the start if the form is [`Form::Listed`].
    lists: Arc<OnceLock<Lists>>,
    /// By whether they are the transpose's, and whether they are implicit.
    pub(super) rows: Arc<Analyses<[bool; 2], Rows>>,
}

/// What a pattern is made of.
#[derive(Clone, Debug)]
pub(super) enum Form {
    Listed,
    Blocks {
        /// An entry for each block.
        places: Arc<Pattern>,
        block: [usize; 2],
    },
    Mask(Band),
    /// Two or more, none of them a stack.
    Stack(Arc<[Pattern]>),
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
        require_sides(shape)?;
        let source = Source { shape, block: [1, 1], compressed: false };
        Ok(Self::listed(stream, shape, source.entries(stream, rows, columns)?))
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
        require_sides(shape)?;
        let (source, columns) = (Source { shape, block, compressed: true }, columns.into());
        if block == [1, 1] || columns.len as u128 * block[0].max(block[1]) as u128 > MAX_TERMS {
            return Ok(Self::listed(stream, shape, source.entries(stream, offsets, columns)?));
        }
        let places = source.places(stream, offsets, columns)?;
        let places = Arc::new(Self::listed(stream, source.blocks().map(|count| count as usize), places));
        Ok(Self::new(stream.device(), shape, places.len * block[0] * block[1], Form::Blocks { places, block }))
    }

    /// A matrix of `shape` with the entries that a `mask` allows, row by row and from left to right.
    ///
    /// It takes time linear in the rows to count them, and no memory on the device.
    ///
    /// # Errors
    ///
    /// If a side is over 2³¹ − 1.
    pub fn mask(device: &Device, shape: [usize; 2], mask: Mask) -> Result<Self> {
        require_sides(shape)?;
        let band = mask.band(shape.map(|side| side as u32));
        Ok(Self::new(device, shape, band.count(), Form::Mask(band)))
    }

    /// One pattern for each batch or head, which only [attention](crate::Attention) takes.
    ///
    /// The key heads are divided evenly among the `patterns`, in order, and a query head has the pattern of its key head.
    /// The entries are those of one pattern after another. A stack of one pattern is that pattern.
    ///
    /// # Errors
    ///
    /// If there are none, they differ in shape or device, or one is itself a stack.
    pub fn stack(patterns: &[Self]) -> Result<Self> {
        require!(!patterns.is_empty(), "a stack has no pattern, but must have at least one");
        let (Self { device, shape, .. }, mut len) = (&patterns[0], 0usize);
        for (index, pattern) in patterns.iter().enumerate() {
            require!(pattern.parts().len() == 1, "pattern {index} of the stack is itself a stack");
            require!(
                pattern.shape == *shape,
                "pattern {index} of the stack is {:?}, but the first is {shape:?}",
                pattern.shape
            );
            pattern.device.require_same(device, "stack's first pattern")?;
            len = len.saturating_add(pattern.len);
        }
        require!(len <= isize::MAX as usize, "the stack's entries overflow 63 bits");
        Ok(if let [only] = patterns {
            only.clone()
        } else {
            Self::new(device, *shape, len, Form::Stack(patterns.into()))
        })
    }

    fn new(device: &Device, shape: [usize; 2], len: usize, form: Form) -> Self {
        Self { device: device.clone(), shape, len, form, lists: Arc::default(), rows: Arc::default() }
    }

    fn listed(stream: &Stream, shape: [usize; 2], (len, lists): (usize, Lists)) -> Self {
        Self { lists: Arc::new(lists.into()), ..Self::new(stream.device(), shape, len, Form::Listed) }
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

    /// The patterns of a stack, or else itself.
    pub(crate) fn parts(&self) -> &[Self] {
        if let Form::Stack(parts) = &self.form { parts } else { std::slice::from_ref(self) }
    }

    pub(crate) fn band(&self) -> Option<Band> {
        if let Form::Mask(band) = self.form { Some(band) } else { None }
    }

    /// Checks that a 32-bit position can name each entry, which this `user` needs.
    pub(crate) fn require_positions(&self, user: &str) -> Result<()> {
        let len = self.len;
        require!(len <= MAX_ENTRIES, "the pattern has {len} entries, but {user} may have at most {MAX_ENTRIES}");
        Ok(())
    }

    /// The first call lists the entries of blocks or of a mask.
    pub(crate) fn lists(&self) -> Result<&Lists> {
        if let Some(lists) = self.lists.get() {
            return Ok(lists);
        }
        require!(
            self.parts().len() == 1,
            "the pattern is a stack of {}, which only attention takes",
            self.parts().len()
        );
        self.require_positions("an operation with a value for each")?;
        let stream = &self.device.stream()?;
        let lists = match &self.form {
            Form::Listed | Form::Stack(_) => unreachable!("one is made with its lists, and the other was refused"),
            &Form::Blocks { ref places, block } => {
                let list = |side: usize| places.lists()?[side].buffer.view(..places.len).map(Indices::from);
                Source { shape: self.shape, block, compressed: false }.entries(stream, list(0)?, list(1)?)?.1
            }
            Form::Mask(band) => {
                let Entries { rows, columns } = band.entries(self.len.next_multiple_of(ENTRIES_A_THREAD))?;
                [Table::upload(stream, LIST_NAMES[0], &rows)?, Table::upload(stream, LIST_NAMES[1], &columns)?]
            }
        };
        Ok(self.lists.get_or_init(|| lists))
    }

    pub(crate) fn download(&self, stream: &Stream) -> Result<Entries> {
        let list = |side: usize| stream.download(self.lists()?[side].buffer.view(..self.len)?);
        Ok(Entries { rows: list(0)?, columns: list(1)? })
    }

    /// Its part of the key of a tuning result, with a digest of any entries or blocks in their order.
    pub(crate) fn cache_key(&self) -> Result<String> {
        match &self.form {
            Form::Listed => {
                let Entries { rows, columns } = self.download(&self.device.stream()?)?;
                let [rows, columns] = [rows, columns].map(|list| xxh3_128(bytemuck::cast_slice(&list)));
                Ok(format!("{:?} with {} entries {rows:032x} {columns:032x}", self.shape, self.len))
            }
            Form::Blocks { places, block } => Ok(format!("blocks of {block:?} in {}", places.cache_key()?)),
            Form::Mask(band) => Ok(format!("{band:?}")),
            Form::Stack(parts) => {
                let keys = parts.iter().map(Self::cache_key).collect::<Result<Vec<_>>>()?.join(", ");
                Ok(format!("a stack of {} patterns {:032x}", parts.len(), xxh3_128(keys.as_bytes())))
            }
        }
    }
}

fn require_sides(shape: [usize; 2]) -> Result<()> {
    require!(shape.iter().all(|&side| side <= MAX_SIDE), "the matrix is {shape:?}, but a side is at most {MAX_SIDE}");
    Ok(())
}
