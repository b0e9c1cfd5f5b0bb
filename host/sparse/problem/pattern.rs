//! Sparse patterns: lists of entries, blocks, masks, and stacks of those.

use std::sync::OnceLock;

use warpweft_kernels::ops::sparse::analysis::import::ENTRIES_A_THREAD;
use xxhash_rust::xxh3::xxh3_128;

use super::analysis::Analyses;
use super::bitmaps::Bitmaps;
use super::census::Census;
use super::home::Home;
use super::import::{LIST_NAMES, Lists, MAX_ENTRIES, Source, unit_of};
use super::mask::{Band, Mask};
use super::rows::Rows;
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
/// Making a pattern checks every index and waits for the stream, unless they are [trusted](Indices::trusted). It keeps
/// eight bytes for each entry or block that it was given, and nothing of the caller's. Dropping it waits for nothing.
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
    pub(super) home: Arc<Home>,
    shape: [usize; 2],
    len: usize,
    pub(super) form: Form,
    /// Whether its entries are known to be in order of row.
    pub(super) is_by_row: bool,
    pub(super) known: Arc<Known>,
}

/// The analyses that a pattern's plans share.
#[derive(Debug, Default)]
pub(super) struct Known {
    /// Full from the start if the form is [`Form::Listed`].
    lists: OnceLock<Lists>,
    /// By whether they are the transpose's, and whether they are implicit.
    pub rows: Analyses<[bool; 2], Rows>,
    pub census: OnceLock<Census>,
    pub is_strictly_sorted: OnceLock<bool>,
    /// By the tiles' shape, and their least number of entries.
    pub bitmaps: Analyses<([u32; 2], u32), Bitmaps>,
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
        let (source, home) = (Source { shape, block: [1, 1], compressed: false }, home_for(stream, [rows, columns])?);
        Ok(Self::listed(&home, shape, source.entries(&home, [rows, columns])?, false))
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
        let (home, is_by_row) = (home_for(stream, [offsets, columns])?, block[0] == 1);
        if block == [1, 1] || columns.len as u128 * block[0].max(block[1]) as u128 > MAX_TERMS {
            return Ok(Self::listed(&home, shape, source.entries(&home, [offsets, columns])?, is_by_row));
        }
        let places = source.places(&home, [offsets, columns])?;
        let places = Arc::new(Self::listed(&home, source.blocks().map(|count| count as usize), places, true));
        Ok(Self::new(home, shape, places.len * block[0] * block[1], Form::Blocks { places, block }, is_by_row))
    }

    /// A matrix of `shape` with the entries that a `mask` allows, row by row and from left to right.
    ///
    /// It takes time linear in the rows to count them, and no memory on the device.
    ///
    /// # Errors
    ///
    /// If a side is over 2³¹ − 1, or the driver fails.
    pub fn mask(device: &Device, shape: [usize; 2], mask: Mask) -> Result<Self> {
        require_sides(shape)?;
        let band = mask.band(shape.map(|side| side as u32));
        Ok(Self::new(Home::checked(device)?, shape, band.count(), Form::Mask(band), true))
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
        let (first @ Self { shape, .. }, mut len) = (&patterns[0], 0usize);
        for (index, pattern) in patterns.iter().enumerate() {
            require!(pattern.parts().len() == 1, "pattern {index} of the stack is itself a stack");
            require!(
                pattern.shape == *shape,
                "pattern {index} of the stack is {:?}, but the first is {shape:?}",
                pattern.shape
            );
            pattern.device().require_same(first.device(), "stack's first pattern")?;
            len = len.saturating_add(pattern.len);
        }
        require!(len <= isize::MAX as usize, "the stack's entries overflow 63 bits");
        Ok(if let [only] = patterns {
            only.clone()
        } else {
            Self::new(first.home.clone(), *shape, len, Form::Stack(patterns.into()), false)
        })
    }

    fn new(home: Arc<Home>, shape: [usize; 2], len: usize, form: Form, is_by_row: bool) -> Self {
        Self { home, shape, len, form, is_by_row, known: Arc::default() }
    }

    fn listed(home: &Arc<Home>, shape: [usize; 2], (len, lists): (usize, Lists), is_by_row: bool) -> Self {
        let known = Arc::new(Known { lists: lists.into(), ..Known::default() });
        Self { known, ..Self::new(home.clone(), shape, len, Form::Listed, is_by_row) }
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
        self.home.stream.device()
    }

    /// Has `enqueue` give a caller's `stream` raw runs of a `plan` on this pattern, and keeps the plan's tables for them.
    ///
    /// The runs follow the pattern's analyses, and every handle of the plan and the pattern may be dropped at once, with no
    /// wait. If a CUDA graph is capturing the stream, the graph keeps the `plan` until it is destroyed. It is then the
    /// caller who orders its replays after any analysis that the graph did not capture.
    ///
    /// # Errors
    ///
    /// If `enqueue` or the driver fails, or the pattern was made in a capture and this is another stream or capture.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of the device's primary context.
    pub unsafe fn track_raw<P: Clone + Send + 'static, E: From<Error>>(
        &self,
        stream: RawStream,
        plan: &P,
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let (backend, homes) = (self.device().backend(), || self.parts().iter().map(|part| &part.home));
        // SAFETY: the caller's contract, and each call is given the stream in the state that it needs.
        unsafe {
            let is_captured = backend.capture_id(stream)?.is_some();
            homes().try_for_each(|home| home.lead(stream, is_captured))?;
            if is_captured {
                backend.retain(stream, Box::new(plan.clone()))?;
                return enqueue();
            }
            // A run that fails may have enqueued some of its launches.
            let result = enqueue();
            result.and(homes().try_for_each(|home| home.follow(stream)).map_err(E::from))
        }
    }

    /// Whether tiles may be sought in it, or why not.
    pub(crate) fn admit_tiles(&self) -> Result<(), &'static str> {
        let is_trusted = self.parts().iter().any(|part| part.home.is_trusted);
        if is_trusted { Err("finding tiles waits for the device, which trusted indices rule out") } else { Ok(()) }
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
        if let Some(lists) = self.known.lists.get() {
            return Ok(lists);
        }
        require!(
            self.parts().len() == 1,
            "the pattern is a stack of {}, which only attention takes",
            self.parts().len()
        );
        self.require_positions("an operation with a value for each")?;
        let lists = match &self.form {
            Form::Listed | Form::Stack(_) => unreachable!("one is made with its lists, and the other was refused"),
            &Form::Blocks { ref places, block } => {
                // SAFETY: the lists have that many, and are made and freed on the pattern's stream.
                let list = |list: &Table| unsafe { Indices::from_raw::<u32>(list.buffer.address(), places.len) };
                let source = Source { shape: self.shape, block, compressed: false };
                source.entries(&self.home, places.lists()?.each_ref().map(list))?.1
            }
            Form::Mask(band) => {
                let Entries { rows, columns } = band.entries(self.len.next_multiple_of(ENTRIES_A_THREAD))?;
                self.home.analyse(|it| Ok([it.upload(LIST_NAMES[0], &rows)?, it.upload(LIST_NAMES[1], &columns)?]))?
            }
        };
        Ok(self.known.lists.get_or_init(|| lists))
    }

    pub(crate) fn download(&self) -> Result<Entries> {
        let [rows, columns] = self.lists()?;
        self.home
            .analyse(|it| Ok(Entries { rows: it.download(rows, self.len)?, columns: it.download(columns, self.len)? }))
    }

    /// Its part of the key of a tuning result, with a digest of any entries or blocks in their order.
    pub(crate) fn cache_key(&self) -> Result<String> {
        match &self.form {
            Form::Listed => {
                let Entries { rows, columns } = self.download()?;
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

/// The home of a pattern that is made on a `stream` from these two arrays of indices.
fn home_for(stream: &Stream, [first, second]: [Indices<'_>; 2]) -> Result<Arc<Home>> {
    require!(
        first.is_trusted == second.is_trusted,
        "only one array of indices is trusted, but both or neither must be"
    );
    Home::after(stream, first.is_trusted)
}

fn require_sides(shape: [usize; 2]) -> Result<()> {
    require!(shape.iter().all(|&side| side <= MAX_SIDE), "the matrix is {shape:?}, but a side is at most {MAX_SIDE}");
    Ok(())
}
