//! A pattern's entries by row or by column, which all plans on the pattern share.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use warpweft_kernels::ops::sparse::analysis::rows::IsUnsorted;
use warpweft_kernels::ops::sparse::attention::indexing::Structure;

use super::analysis::{Analyses, Analysis};
use super::import::Lists;
use super::mask::Band;
use super::pattern::Form;
use super::segments::{Counts, Cut, Sizes, Spans};
use super::tables::{Table, Tables};
use super::tiling::{Contents, Tiling, implicit};
use crate::Pattern;
use crate::prelude::*;

/// The rows of a pattern, or of its transpose.
#[derive(derive_more::Debug)]
#[debug("Rows {{ longest: {longest}, .. }}")]
pub(crate) struct Rows {
    pattern: Pattern,
    is_transposed: bool,
    terms: Terms,
    spans: Spans,
    /// The entries of the longest row or, if the indices are trusted, the most that it may have.
    pub longest: u32,
    /// Each entry's column, or each block's. A mask has none.
    pub sources: Table,
    /// The position of each of those in the pattern. It is empty if that is its index.
    pub positions: Table,
    /// By the length of the segments, as are the cuts.
    sizes: Mutex<HashMap<u32, Sizes>>,
    cuts: Analyses<u32, Cut>,
    tilings: Analyses<Contents, Tiling>,
}

/// How rows number their entries, as the terms of segments.
enum Terms {
    /// By their indices among the sources.
    Listed,
    /// With a term for each column of each block. `steps` are those of a position along a block's sides.
    Blocks { steps: [u32; 2] },
    /// `lines` are those of the `band`. If that is a transpose, `original` has the pattern's own rows.
    Mask { band: Band, lines: Table, original: Option<Arc<Rows>> },
}

/// Entries in order of row, as the fields of [`Rows`] describe them.
pub(super) struct Grouped {
    pub spans: Spans,
    pub sources: Table,
    pub positions: Table,
}

/// What is known of whether entries are in order of row.
#[derive(Clone, Copy)]
pub(super) enum Order {
    Sorted,
    /// The device is asked, which waits for it.
    ToBeChecked,
    Unknown,
}

impl Grouped {
    /// Groups the first `len` entries of some `lists` into so many `rows`. Entries keep their order within a row.
    pub fn new(analysis: &mut Analysis, [keys, columns]: &Lists, len: u32, rows: u32, order: Order) -> Result<Self> {
        let is_sorted = match order {
            Order::Sorted => true,
            Order::Unknown => false,
            Order::ToBeChecked => {
                let keys = analysis.read(keys);
                // SAFETY: the list has that many.
                0 == unsafe {
                    analysis.maximum(|result| IsUnsorted { keys, minor_keys: Global::new(0), len: len.into(), result })
                }?
            }
        };
        let (keys, sources, positions) = if is_sorted {
            (keys.clone(), columns.clone(), analysis.table("positions", 0)?)
        } else {
            let sorted = analysis.sort(keys, len, rows.saturating_sub(1))?;
            // SAFETY: both lists have that many.
            let sources = unsafe { analysis.permute(columns, &sorted.order) }?;
            (sorted.keys, sources, sorted.order)
        };
        Ok(Self { spans: Spans::new(analysis.starts(&keys, len, rows)?), sources, positions })
    }

    /// Those of a pattern's lists, or of their transpose.
    fn of(pattern: &Pattern, transposed: bool) -> Result<Self> {
        let (lists, side) = (pattern.lists()?, usize::from(transposed));
        let order = match (pattern.is_by_row && !transposed, pattern.home.is_trusted) {
            (true, _) => Order::Sorted,
            (false, true) => Order::Unknown,
            (false, false) => Order::ToBeChecked,
        };
        let (lists, rows) = ([lists[side].clone(), lists[1 - side].clone()], pattern.shape()[side] as u32);
        pattern.home.analyse(|analysis| Self::new(analysis, &lists, pattern.len() as u32, rows, order))
    }
}

impl Pattern {
    /// Whether its entries or blocks ascend by row and then by column, or the other way round, which shows that none is
    /// repeated. The first call waits for the device.
    pub(crate) fn is_strictly_sorted(&self) -> Result<bool> {
        match (&self.form, self.known.is_strictly_sorted.get()) {
            (Form::Mask(_), _) => return Ok(true),
            (Form::Blocks { places, .. }, _) => return places.is_strictly_sorted(),
            (_, Some(&known)) => return Ok(known),
            _ => {}
        }
        let (lists, len) = (self.lists()?, self.len() as u64);
        let is_sorted_by = |side: usize| {
            self.home.analyse(|analysis| {
                let [keys, minor_keys] = [side, 1 - side].map(|side| analysis.read(&lists[side]));
                // SAFETY: both lists have that many.
                Ok(0 == unsafe { analysis.maximum(|result| IsUnsorted { keys, minor_keys, len, result }) }?)
            })
        };
        let is_sorted = is_sorted_by(0)? || is_sorted_by(1)?;
        Ok(*self.known.is_strictly_sorted.get_or_init(|| is_sorted))
    }
}

impl Rows {
    /// The rows as lists. The first call sorts the entries on the device.
    pub fn of(pattern: &Pattern, transposed: bool) -> Result<Arc<Self>> {
        let make = || Self::new(pattern, transposed, Terms::Listed, Grouped::of(pattern, transposed)?);
        pattern.known.rows.get_or_make([transposed, false], make)
    }

    /// The same without listing the entries of blocks or of a mask, for kernels that take a [`Self::structure`].
    pub fn unexpanded(pattern: &Pattern, transposed: bool) -> Result<Arc<Self>> {
        let (known, rows) = (&pattern.known.rows, pattern.shape()[usize::from(transposed)] as u32);
        match pattern.form {
            Form::Listed | Form::Stack(_) => Self::of(pattern, transposed),
            Form::Blocks { ref places, block } => known.get_or_make([transposed, true], || {
                let (of_blocks, [height, width]) = (Grouped::of(places, transposed)?, block.map(|side| side as u32));
                let (block, steps) =
                    if transposed { ([width, height], [1, width]) } else { ([height, width], [width, 1]) };
                let spans = Spans { rows, block, ..of_blocks.spans };
                Self::new(pattern, transposed, Terms::Blocks { steps }, Grouped { spans, ..of_blocks })
            }),
            Form::Mask(band) => {
                let original = transposed.then(|| Self::unexpanded(pattern, false)).transpose()?;
                known.get_or_make([transposed, true], || {
                    let band = if transposed { band.transposed() } else { band };
                    let (lines, bounds, none) = pattern.home.analyse(|analysis| {
                        let lines = analysis.upload("mask's lines", &band.lines()?)?;
                        Ok((lines, analysis.upload("mask's terms", &band.bounds()?)?, analysis.table("sources", 0)?))
                    })?;
                    let spans = Spans { rows, bounds, ends: rows.into(), block: [1, 1] };
                    let grouped = Grouped { spans, sources: none.clone(), positions: none };
                    Self::new(pattern, transposed, Terms::Mask { band, lines, original }, grouped)
                })
            }
        }
    }

    fn new(pattern: &Pattern, is_transposed: bool, terms: Terms, grouped: Grouped) -> Result<Self> {
        let (Grouped { spans, sources, positions }, home) = (grouped, &pattern.home);
        let longest = match home.is_trusted {
            true => (pattern.len() / spans.block[0] as usize) as u32,
            false => home.analyse(|analysis| spans.longest(analysis))?,
        };
        let (pattern, (sizes, cuts, tilings)) = (pattern.clone(), Default::default());
        Ok(Self { pattern, is_transposed, terms, spans, longest, sources, positions, sizes, cuts, tilings })
    }

    /// Whether a kernel works their entries out, instead of reading lists.
    pub fn is_implicit(&self) -> bool {
        !matches!(self.terms, Terms::Listed)
    }

    /// What a kernel needs to work the entries out, which is zeros if they are listed. The `tables` keep what it reads.
    pub fn structure(&self, tables: &mut Tables) -> Structure {
        match &self.terms {
            Terms::Listed => Structure::zeroed(),
            &Terms::Blocks { steps } => {
                Structure { block: self.spans.block.map(Divisor::new), steps, ..Structure::zeroed() }
            }
            Terms::Mask { lines, original, .. } => {
                let rows = original.as_ref().map_or(Global::new(0), |rows| rows.structure(tables).lines);
                Structure { lines: tables.share(lines), rows, ..Structure::zeroed() }
            }
        }
    }

    /// The shortest length to cut them to by default.
    ///
    /// With trusted indices, the workspace and the launch that merges pieces are sized for as many pieces as there may be.
    /// Both shrink with the length.
    pub fn least_length(&self) -> u32 {
        if self.pattern.home.is_trusted { 64 } else { 0 }
    }

    /// The entries of the longest row, unless [`Self::longest`] is only a bound, as with trusted indices.
    pub fn known_longest(&self) -> Option<u32> {
        (!self.pattern.home.is_trusted).then_some(self.longest)
    }

    /// The rows in segments of at most `length` entries.
    pub fn cut(&self, length: u32) -> Result<Arc<Cut>> {
        let length = length.min(self.longest.max(1));
        self.cuts.get_or_make(length, || {
            let sizes = self.sizes(length)?;
            self.count(length, |mut counts| counts.cut(sizes))
        })
    }

    /// The slots for partials that such a cut needs.
    pub fn slots(&self, length: u32) -> Result<u64> {
        self.sizes(length).map(|sizes| sizes.slots)
    }

    /// Segments of at most `length` entries, for launches that each add one more of each long row to the output. It waits
    /// for the device.
    pub fn rounds(&self, length: u32) -> Result<Vec<Table>> {
        let home = &self.pattern.home;
        let longest =
            if home.is_trusted { home.analyse(|analysis| self.spans.longest(analysis))? } else { self.longest };
        self.count(length, |mut counts| counts.rounds(longest.div_ceil(length).max(1)))
    }

    /// The rows' dense tiles, if they have any. Only listed rows have values. The first call waits for the device.
    pub fn tiling(&self, contents: Contents) -> Result<Option<Arc<Tiling>>> {
        let (Spans { rows, bounds, block, .. }, home) = (&self.spans, &self.pattern.home);
        self.tilings.get_or_find(contents, || match &self.terms {
            Terms::Listed => Tiling::new(&self.pattern, self.is_transposed, contents),
            Terms::Blocks { .. } => {
                let download = |table: &Table| home.analyse(|it| it.download(table, table.count::<u32>() as usize));
                Tiling::whole(home, implicit::of_blocks(&download(bounds)?, &download(&self.sources)?, *block)?, *rows)
            }
            Terms::Mask { band, .. } => Tiling::whole(home, implicit::of_mask(band)?, *rows),
        })
    }

    fn sizes(&self, length: u32) -> Result<Sizes> {
        if length >= self.longest {
            return Ok(Sizes::at_most(self.spans.rows, 0, 1));
        } else if self.pattern.home.is_trusted {
            return Ok(Sizes::at_most(self.spans.rows, self.pattern.len() as u64, length));
        }
        let mut known = self.sizes.lock().unwrap_or_else(PoisonError::into_inner);
        let sizes =
            known.get(&length).map_or_else(|| self.count(length, |counts| counts.sizes()), |&sizes| Ok(sizes))?;
        known.insert(length, sizes);
        Ok(sizes)
    }

    fn count<R>(&self, length: u32, then: impl FnOnce(Counts<'_>) -> Result<R>) -> Result<R> {
        self.pattern.home.analyse(|analysis| then(Counts::new(analysis, (&self.spans, length), None)?))
    }
}

#[cfg(test)]
mod tests {
    use warpweft_kernels::ops::sparse::segments::Segment;

    use super::*;
    use crate::Indices;
    use crate::testing::on_both_back_ends;

    on_both_back_ends!(segments_have_each_entry_once_and_the_longest_first);

    #[cfg(feature = "emulator")]
    #[test]
    fn analyses_are_shared_while_they_are_used() {
        let device = Device::emulated(crate::Arch::Sm90);
        let pattern = Pattern::coo(&device.stream().unwrap(), [2, 3], &[1, 0, 1], &[0, 2, 1]).unwrap();
        let before = device.memory_usage().unwrap().used_bytes;
        let [rows, again, columns] = [false, false, true].map(|it| Rows::of(&pattern.clone(), it).unwrap());
        assert!(Arc::ptr_eq(&rows, &again) && Arc::ptr_eq(&rows.cut(16).unwrap(), &rows.cut(32).unwrap()));
        let starts = |rows: &Rows| device.stream().unwrap().download(&*rows.spans.bounds.buffer).unwrap();
        assert_eq!([starts(&rows), starts(&columns)], [vec![0, 1, 3], vec![0, 1, 2, 3]]);
        assert_eq!([rows.longest, columns.longest], [2, 1]);
        drop((rows, again, columns));
        assert_eq!(device.memory_usage().unwrap().used_bytes, before);
    }

    fn segments_have_each_entry_once_and_the_longest_first(device: &Device) {
        let (stream, mut random) = (device.stream().unwrap(), fastrand::Rng::with_seed(0));
        // Skewed rows, and then the two cases that the sizes for trusted indices just allow for.
        let skewed = (0..6000).map(|_| random.u32(..3000) >> random.u32(..12)).collect();
        for keys in [skewed, vec![7; 321], (0..170).map(|entry| entry % 10).collect::<Vec<u32>>()] {
            for indices in [Indices::from(&keys), Indices::from(&keys).trusted()] {
                let rows = Rows::of(&Pattern::coo(&stream, [3000; 2], indices, indices).unwrap(), false).unwrap();
                let (cut, positions) = (rows.cut(16).unwrap(), stream.download(&*rows.positions.buffer).unwrap());
                let [segments, pieces, cut_rows] = [&cut.segments, &cut.pieces, &cut.cut_rows].map(|table| {
                    let all: Vec<Segment> = bytemuck::pod_collect_to_vec(&stream.download(&*table.buffer).unwrap());
                    Vec::from_iter(all.into_iter().take_while(|segment| segment.row != Segment::PADDING.row))
                });
                let count = |row: u32| keys.iter().filter(|&&key| key == row).count().div_ceil(16).max(1);
                assert_eq!(segments.len(), (0..3000).map(count).sum::<usize>());
                assert!(segments.is_sorted_by_key(|it| (4 - (it.end - it.start).div_ceil(4), it.row, it.start)));

                let mut seen = vec![0; keys.len()];
                for Segment { row, start, end, slot } in segments {
                    let of_term = |term: u32| positions.get(term as usize).map_or(term, |&it| it) as usize;
                    (start..end).map(of_term).for_each(|entry| seen[entry] += u32::from(keys[entry] == row));
                    let slots = cut_rows.iter().find(|it| it.row == row).map(|it| it.start..it.end);
                    assert_eq!(slots.as_ref().map_or(1, ExactSizeIterator::len), count(row));
                    assert!(slots.map_or(slot == Segment::WHOLE, |it| it.contains(&slot)
                        && pieces[slot as usize].start == start));
                }
                assert!(seen.iter().all(|&times| times == 1) && pieces.len() as u64 <= rows.slots(16).unwrap());
            }
        }
    }
}
