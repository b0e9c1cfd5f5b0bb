//! A pattern's entries by row or by column, which all plans on the pattern share.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Mutex, OnceLock, PoisonError, Weak};

use super::grouping::Grouping;
use super::scratch;
use super::segments::Segments;
use super::tables::Table;
use super::tiling::Tiling;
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
    /// The number of columns.
    width: usize,
    /// Row `i` has the entries `starts[i]..starts[i + 1]`.
    pub starts: Vec<u32>,
    /// The entries of the longest row.
    pub longest: u32,
    /// Each entry's column.
    pub sources: Table,
    /// Each entry's position in the pattern. It is empty if that is its index.
    pub positions: Table,
    cuts: Analyses<u32, Cut>,
    tiling: OnceLock<Option<Arc<Tiling>>>,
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
    /// The first call copies the pattern to the host, and takes time linear in its entries and rows.
    pub fn of(pattern: &Pattern, transposed: bool) -> Result<Arc<Self>> {
        pattern.rows.get_or_make(transposed, || Self::new(pattern, transposed))
    }

    fn new(pattern: &Pattern, transposed: bool) -> Result<Self> {
        let stream = pattern.device().stream()?;
        let entries = pattern.download(&stream)?;
        let (rows, columns) =
            if transposed { (entries.columns, entries.rows) } else { (entries.rows, entries.columns) };
        let Grouping { starts, order } = Grouping::new(&rows, pattern.shape()[usize::from(transposed)], |row| row)?;
        let sources = match &order {
            None => pattern.lists[usize::from(!transposed)].clone(),
            Some(order) => {
                let in_order = scratch::collect(order.len(), order.iter().map(|&entry| columns[entry as usize]))?;
                Table::upload(&stream, "sources", &in_order)?
            }
        };
        Ok(Self {
            device: pattern.device().clone(),
            width: pattern.shape()[usize::from(!transposed)],
            longest: starts.array_windows().map(|[start, end]| end - start).max().unwrap_or(0),
            starts,
            sources,
            positions: Table::upload(&stream, "positions", order.as_deref().unwrap_or_default())?,
            cuts: Analyses::default(),
            tiling: OnceLock::new(),
        })
    }

    /// The rows in segments of at most `longest` entries, which is at least 2.
    pub fn cut(&self, longest: u32) -> Result<Arc<Cut>> {
        let longest = longest.min(self.longest.max(2));
        self.cuts.get_or_make(longest, || Cut::upload(&self.device.stream()?, &Segments::new(&self.starts, longest)?))
    }

    /// The rows' dense tiles, if they have any. The first call copies the entries to the host, and takes linear time.
    pub fn tiling(&self) -> Result<Option<&Arc<Tiling>>> {
        if let Some(known) = self.tiling.get() {
            return Ok(known.as_ref());
        }
        let stream = self.device.stream()?;
        let tiling = Tiling::new(&stream, &self.starts, &stream.download(&*self.sources.buffer)?, self.width)?;
        Ok(self.tiling.get_or_init(|| tiling.map(Arc::new)).as_ref())
    }

    /// The slots for partials that such a cut needs.
    pub fn slots(&self, longest: u32) -> u64 {
        if longest >= self.longest { 0 } else { Segments::slots(&self.starts, longest, |_| 0) }
    }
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
        assert_eq!([&rows.starts[..], &columns.starts], [&[0, 1, 3][..], &[0, 1, 2, 3]]);
        drop((rows, again, columns));
        assert_eq!(device.memory_usage().unwrap().used_bytes, before);
    }
}
