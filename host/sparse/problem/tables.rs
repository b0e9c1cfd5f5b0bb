//! The device memory that a sparse plan owns.

use std::collections::HashSet;

use crate::View;
use crate::prelude::*;

/// An array on the device that is complete, and never changes. Clones share it.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    pub name: &'static str,
    pub buffer: Arc<Buffer<u32>>,
}

impl Table {
    pub fn upload<S: Pod>(stream: &Stream, name: &'static str, values: &[S]) -> Result<Self> {
        Ok(Self { name, buffer: Arc::new(stream.upload(bytemuck::cast_slice(values))?) })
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
        Global::new(self.keep(table).buffer.address())
    }

    /// Makes a table, and returns its address, which is null if it is empty.
    pub fn upload<S: Pod, T: Pod>(&mut self, stream: &Stream, name: &'static str, values: &[S]) -> Result<Global<T>> {
        Ok(self.share(&Table::upload(stream, name, values)?))
    }

    /// Makes the tables' release wait for the work that `stream` is about to get.
    pub fn read_on(&self, stream: &Stream) -> Result<()> {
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
