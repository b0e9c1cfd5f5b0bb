//! Where a pattern's entries are. Side 0 is that of the rows, and side 1 that of the columns.

use crate::sparse::Band;
use crate::{Pattern, Result};

#[derive(Clone, Debug)]
pub(super) enum Places {
    Listed {
        /// Each entry's row, and its column.
        places: [Vec<u32>; 2],
        /// The entries of each row, and of each column.
        lines: [Vec<Vec<usize>>; 2],
    },
    /// It may have more entries than any memory could list.
    Mask {
        band: Band,
        /// Each row's first entry, and the number of entries.
        starts: Vec<usize>,
    },
}

impl Places {
    pub fn new(pattern: &Pattern) -> Result<Self> {
        if let Some(band) = pattern.band() {
            let mut starts = vec![0];
            (0..band.shape[0]).for_each(|row| starts.push(starts[row as usize] + band.terms(row).len()));
            return Ok(Self::Mask { band, starts });
        }
        let entries = pattern.download()?;
        let (places, mut lines) =
            ([entries.rows, entries.columns], pattern.shape().map(|count| vec![Vec::new(); count]));
        for (places, lines) in places.iter().zip(&mut lines) {
            places.iter().enumerate().for_each(|(entry, &line)| lines[line as usize].push(entry));
        }
        Ok(Self::Listed { places, lines })
    }

    /// An entry's row or column.
    pub fn of(&self, side: usize, entry: usize) -> usize {
        match self {
            Self::Listed { places, .. } => places[side][entry] as usize,
            Self::Mask { starts, .. } if side == 0 => starts.partition_point(|&start| start <= entry) - 1,
            Self::Mask { band, starts } => {
                let row = self.of(0, entry);
                band.columns(row as u32).nth(entry - starts[row]).expect("the row has the entry") as usize
            }
        }
    }

    /// The entries of a row or a column, in order.
    pub fn line(&self, side: usize, index: usize) -> Box<dyn Iterator<Item = usize> + '_> {
        match self {
            Self::Listed { lines, .. } => Box::new(lines[side][index].iter().copied()),
            Self::Mask { starts, .. } if side == 0 => Box::new(starts[index]..starts[index + 1]),
            Self::Mask { band, starts } => Box::new(band.transposed().columns(index as u32).map(move |row| {
                let before = band.runs(row).map(|run| (run.start..run.end.min(index as u32)).len());
                starts[row as usize] + before[0] + before[1]
            })),
        }
    }

    /// An entry's row, and the number of entries before it there.
    pub fn in_row(&self, entry: usize) -> (usize, usize) {
        let row = self.of(0, entry);
        match self {
            Self::Listed { lines, .. } => (row, lines[0][row].partition_point(|&other| other < entry)),
            Self::Mask { starts, .. } => (row, entry - starts[row]),
        }
    }
}
