//! The device memory that a sparse plan owns.

use std::collections::HashSet;

use crate::View;
use crate::prelude::*;

pub(super) const ONLY_IN_ITS_CAPTURE: &str =
    "the pattern was made in a graph's capture, so it serves only raw runs in that capture, on that stream";

/// An array on the device that never changes once an analysis has filled it. Clones share it.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    pub name: &'static str,
    pub buffer: Arc<Buffer<u32>>,
    /// Whether only the replays of a CUDA graph fill it.
    pub is_captured: bool,
}

impl Table {
    /// Its address, which is null if it is empty.
    pub fn address<T: Pod>(&self) -> Global<T> {
        Global::new(self.buffer.address())
    }

    /// Its length, as an array of `S`.
    pub fn count<S>(&self) -> u64 {
        (self.buffer.bytes() / size_of::<S>()) as u64
    }
}

/// The tables that a plan's launches read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tables(Vec<Table>);

impl Tables {
    /// Keeps a table alive, and returns it.
    pub fn keep<'a>(&mut self, table: &'a Table) -> &'a Table {
        self.0.push(table.clone());
        table
    }

    /// Keeps a table alive, and returns its address.
    pub fn share<T: Pod>(&mut self, table: &Table) -> Global<T> {
        self.keep(table).address()
    }

    /// Orders the work that `stream` is about to get after the tables' analysis, and before their release.
    pub fn read_on(&self, stream: &Stream) -> Result<()> {
        require!(!self.0.iter().any(|table| table.is_captured), "{ONLY_IN_ITS_CAPTURE}");
        self.0.iter().try_for_each(|table| View::from(&*table.buffer).read_on(stream, table.name).map(drop))
    }

    pub fn regions(&self) -> impl Iterator<Item = Region> {
        self.0.iter().map(|table| table.buffer.region(table.name, false))
    }

    /// A table that was kept twice counts once.
    pub fn bytes(&self) -> usize {
        let mut seen = HashSet::new();
        self.0.iter().filter(|table| seen.insert(Arc::as_ptr(&table.buffer))).map(|table| table.buffer.bytes()).sum()
    }
}
