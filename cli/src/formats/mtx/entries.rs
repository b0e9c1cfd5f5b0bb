//! Entries in the order of a file, and their conversion to compressed rows.

use anyhow::{Result, anyhow};

use super::Matrix;
use crate::memory;

/// The least growth, in entries.
const FIRST_CAPACITY: usize = 1 << 16;

#[derive(Default)]
pub struct Entries(Vec<Entry>);

struct Entry {
    row: u32,
    column: u32,
    value: f64,
}

impl Entries {
    #[inline]
    pub fn push(&mut self, row: u32, column: u32, value: f64) -> Result<()> {
        if self.0.len() == self.0.capacity() {
            self.grow()?;
        }
        self.0.push(Entry { row, column, value });
        Ok(())
    }

    #[cold]
    fn grow(&mut self) -> Result<()> {
        let (len, more) = (self.0.len(), FIRST_CAPACITY.max(self.0.len() / 2));
        memory::admit_on_host(more * size_of::<Entry>(), "further entries")?;
        self.0.try_reserve_exact(more).map_err(|_| anyhow!("out of memory: the host holds only {len} entries"))
    }

    /// Sorts them, and sums those that share a position.
    pub fn compress(self, rows: u32, columns: u32) -> Result<Matrix> {
        let Self(mut entries) = self;
        // A stable sort would need half as much memory again. With the values in the key, sums are repeatable without.
        entries.sort_unstable_by_key(|entry| (entry.row, entry.column, entry.value.to_bits()));
        entries.dedup_by(|next, kept| {
            let repeats = (next.row, next.column) == (kept.row, kept.column);
            if repeats {
                kept.value += next.value;
            }
            repeats
        });

        let (rows, columns, len) = (rows as usize, columns as usize, entries.len());
        let bytes = (rows + 1) * size_of::<u64>() + len * (size_of::<u32>() + size_of::<f64>());
        memory::admit_on_host(bytes, &format!("{rows} rows and {len} entries"))?;
        let (mut offsets, mut indices, mut values) =
            (memory::zeros(rows + 1)?, memory::zeros(len)?, memory::zeros(len)?);
        for (i, entry) in entries.iter().enumerate() {
            offsets[entry.row as usize + 1] += 1;
            (indices[i], values[i]) = (entry.column, entry.value);
        }
        for row in 0..rows {
            offsets[row + 1] += offsets[row];
        }
        Ok(Matrix { rows, columns, offsets, indices, values })
    }
}
