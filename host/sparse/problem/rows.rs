//! A pattern's entries by row or by column, which all plans on the pattern share.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError, Weak};

use warpweft_kernels::ops::sparse::attention::indexing::Structure;

use super::grouping::Grouping;
use super::mask::Band;
use super::pattern::Form;
use super::scratch;
use super::segments::{Segments, Spans};
use super::tables::{Table, Tables};
use super::tiling::{Tiling, implicit};
use crate::Pattern;
use crate::prelude::*;

/// Analyses that are made once, and last for as long as anything uses them.
#[derive(derive_more::Debug)]
#[debug("..")]
pub(crate) struct Analyses<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for Analyses<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V> Analyses<K, V> {
    fn get_or_make(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(analysis) = known.get(&key).and_then(Weak::upgrade) {
            return Ok(analysis);
        }
        let analysis = Arc::new(make()?);
        known.insert(key, Arc::downgrade(&analysis));
        Ok(analysis)
    }
}

/// The rows of a pattern, or of its transpose. There may be millions, so `Debug` leaves them out.
#[derive(derive_more::Debug)]
#[debug("Rows {{ longest: {longest}, .. }}")]
pub(crate) struct Rows {
    device: Device,
    shape: [usize; 2],
    terms: Terms,
    /// The entries of the longest row.
    pub longest: u32,
    /// Each entry's column, or each block's. A mask has none.
    pub sources: Table,
    /// The position of each of those in the pattern. It is empty if that is its index.
    pub positions: Table,
    cuts: Analyses<u32, Cut>,
    tiling: OnceLock<Option<Arc<Tiling>>>,
}

/// How rows number their entries, as the terms of segments.
enum Terms {
    /// Row `i` has the entries `starts[i]..starts[i + 1]`.
    Listed { starts: Vec<u32> },
    /// Row `i` of blocks has the blocks `starts[i]..starts[i + 1]`, with a term for each of their columns. `steps` are
    /// those of a position along a block's sides.
    Blocks { starts: Vec<u32>, block: [u32; 2], steps: [u32; 2] },
    /// `lines` are those of the `band`. If that is a transpose, `original` has the pattern's own rows.
    Mask { band: Band, lines: Table, original: Option<Arc<Rows>> },
}

impl Spans for Rows {
    fn height(&self) -> u32 {
        self.shape[0] as u32
    }

    fn span(&self, row: u32) -> Range<u32> {
        match &self.terms {
            Terms::Listed { starts } => starts.span(row),
            Terms::Blocks { starts, block: [height, width], .. } => {
                let blocks = starts.span(row / height);
                blocks.start * width..blocks.end * width
            }
            Terms::Mask { band, .. } => band.terms(row),
        }
    }
}

/// The tables of [`Segments`].
#[derive(Debug)]
pub(crate) struct Cut {
    pub segments: Table,
    pub pieces: Table,
    pub cut_rows: Table,
}

impl Cut {
    pub(super) fn upload(stream: &Stream, Segments { segments, pieces, cut_rows }: &Segments) -> Result<Self> {
        Ok(Self {
            segments: Table::upload(stream, "segments", segments)?,
            pieces: Table::upload(stream, "pieces", pieces)?,
            cut_rows: Table::upload(stream, "cut rows", cut_rows)?,
        })
    }
}

impl Rows {
    /// The rows as lists. The first call copies the pattern to the host, and takes time linear in its entries and rows.
    pub fn of(pattern: &Pattern, transposed: bool) -> Result<Arc<Self>> {
        pattern.rows.get_or_make([transposed, false], || {
            let (starts, tables) = sort(pattern, transposed)?;
            Ok(Self::new(pattern, transposed, Terms::Listed { starts }, tables))
        })
    }

    /// The same without listing the entries of blocks or of a mask, for kernels that take a [`Self::structure`].
    pub fn unexpanded(pattern: &Pattern, transposed: bool) -> Result<Arc<Self>> {
        match pattern.form {
            Form::Listed | Form::Stack(_) => Self::of(pattern, transposed),
            Form::Blocks { ref places, block } => pattern.rows.get_or_make([transposed, true], || {
                let ((starts, tables), [height, width]) = (sort(places, transposed)?, block.map(|side| side as u32));
                let (block, steps) =
                    if transposed { ([width, height], [1, width]) } else { ([height, width], [width, 1]) };
                Ok(Self::new(pattern, transposed, Terms::Blocks { starts, block, steps }, tables))
            }),
            Form::Mask(band) => {
                let original = transposed.then(|| Self::unexpanded(pattern, false)).transpose()?;
                pattern.rows.get_or_make([transposed, true], || {
                    let (stream, band) =
                        (pattern.device().stream()?, if transposed { band.transposed() } else { band });
                    let lines = Table::upload(&stream, "mask's lines", &band.lines()?)?;
                    let none = Table::upload::<u32>(&stream, "sources", &[])?;
                    Ok(Self::new(pattern, transposed, Terms::Mask { band, lines, original }, [none.clone(), none]))
                })
            }
        }
    }

    fn new(pattern: &Pattern, transposed: bool, terms: Terms, [sources, positions]: [Table; 2]) -> Self {
        let (device, shape) =
            (pattern.device().clone(), [transposed, !transposed].map(|it| pattern.shape()[usize::from(it)]));
        let (cuts, tiling) = Default::default();
        let rows = Self { device, shape, terms, longest: 0, sources, positions, cuts, tiling };
        Self { longest: (0..rows.height()).map(|row| rows.span(row).len() as u32).max().unwrap_or(0), ..rows }
    }

    /// Whether a kernel works their entries out, instead of reading lists.
    pub fn is_implicit(&self) -> bool {
        !matches!(self.terms, Terms::Listed { .. })
    }

    /// What a kernel needs to work the entries out, which is zeros if they are listed. The `tables` keep what it reads.
    pub fn structure(&self, tables: &mut Tables) -> Structure {
        match &self.terms {
            Terms::Listed { .. } => Structure::zeroed(),
            &Terms::Blocks { block, steps, .. } => {
                Structure { block: block.map(Divisor::new), steps, ..Structure::zeroed() }
            }
            Terms::Mask { lines, original, .. } => {
                let rows = original.as_ref().map_or(Global::new(0), |rows| rows.structure(tables).lines);
                Structure { lines: tables.share(lines), rows, ..Structure::zeroed() }
            }
        }
    }

    /// The rows in segments of at most `longest` entries, which is at least 2.
    pub fn cut(&self, longest: u32) -> Result<Arc<Cut>> {
        let longest = longest.min(self.longest.max(2));
        self.cuts.get_or_make(longest, || Cut::upload(&self.device.stream()?, &Segments::new(self, longest)?))
    }

    /// The rows' dense tiles, if they have any. The first call takes time linear in the listed entries or, for blocks
    /// and masks, in the tiles.
    pub fn tiling(&self) -> Result<Option<&Arc<Tiling>>> {
        if let Some(known) = self.tiling.get() {
            return Ok(known.as_ref());
        }
        let stream = self.device.stream()?;
        let ([height, width], sources) = (self.shape, stream.download(&*self.sources.buffer)?);
        let tiling = match &self.terms {
            Terms::Listed { starts } => Tiling::new(&stream, starts, &sources, width),
            Terms::Blocks { starts, block, .. } => {
                Tiling::whole(&stream, implicit::of_blocks(starts, &sources, *block)?, height)
            }
            Terms::Mask { band, .. } => Tiling::whole(&stream, implicit::of_mask(band)?, height),
        }?;
        Ok(self.tiling.get_or_init(|| tiling.map(Arc::new)).as_ref())
    }

    /// The slots for partials that such a cut needs.
    pub fn slots(&self, longest: u32) -> u64 {
        if longest >= self.longest { 0 } else { Segments::slots(self, longest, |_| 0) }
    }
}

/// Sorts a pattern's entries by row or by column. Returns where each of those starts, the sources and the positions.
fn sort(pattern: &Pattern, transposed: bool) -> Result<(Vec<u32>, [Table; 2])> {
    let stream = pattern.device().stream()?;
    let entries = pattern.download(&stream)?;
    let (rows, columns) = if transposed { (entries.columns, entries.rows) } else { (entries.rows, entries.columns) };
    let Grouping { starts, order } = Grouping::new(&rows, pattern.shape()[usize::from(transposed)], |row| row)?;
    let sources = match &order {
        None => pattern.lists()?[usize::from(!transposed)].clone(),
        Some(order) => {
            let in_order = scratch::collect(order.len(), order.iter().map(|&entry| columns[entry as usize]))?;
            Table::upload(&stream, "sources", &in_order)?
        }
    };
    Ok((starts, [sources, Table::upload(&stream, "positions", order.as_deref().unwrap_or_default())?]))
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;

    #[test]
    fn analyses_are_shared_while_they_are_used() {
        let device = Device::emulated(crate::Arch::Sm90);
        let pattern = Pattern::coo(&device.stream().unwrap(), [2, 3], &[1, 0, 1], &[0, 2, 1]).unwrap();
        let before = device.memory_usage().unwrap().used_bytes;
        let [rows, again, columns] = [false, false, true].map(|it| Rows::of(&pattern.clone(), it).unwrap());
        assert!(Arc::ptr_eq(&rows, &again) && Arc::ptr_eq(&rows.cut(16).unwrap(), &rows.cut(32).unwrap()));
        assert_eq!([rows.span(0), rows.span(1), columns.span(1), columns.span(2)], [0..1, 1..3, 1..2, 2..3]);
        drop((rows, again, columns));
        assert_eq!(device.memory_usage().unwrap().used_bytes, before);
    }
}
