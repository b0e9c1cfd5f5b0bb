//! Launches the kernels that analyse a pattern, on arrays that it keeps track of.

use std::any::TypeId;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Mutex, PoisonError, Weak};

use warpweft_kernels::ops::sparse::analysis::{Entries, Measure, Step, THREADS};
use warpweft_kernels::table::analysis::ROWS;

use super::scratch;
use super::tables::Table;
use crate::backend::release_retained;
use crate::prelude::*;

/// A step's grid fills the device once, and its threads loop over the rest.
const BLOCKS_A_MULTIPROCESSOR: u32 = 2048 / THREADS;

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
    pub(super) fn get_or_make(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        Ok(self.get_or_find(key, || make().map(Some))?.expect("one was made"))
    }

    /// The same for an analysis that may `find` nothing, and then runs again each time.
    pub(super) fn get_or_find(&self, key: K, find: impl FnOnce() -> Result<Option<V>>) -> Result<Option<Arc<V>>> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(analysis) = known.get(&key).and_then(Weak::upgrade) {
            return Ok(Some(analysis));
        }
        Ok(find()?.map(Arc::new).inspect(|analysis| drop(known.insert(key, Arc::downgrade(analysis)))))
    }
}

/// A series of launches on a pattern's stream. It keeps every table that they touch until it ends.
pub(crate) struct Analysis {
    stream: Stream,
    /// While a graph captures that stream, another on which to allocate. The graph then has no memory of its own.
    allocator: Option<Stream>,
    tables: Vec<Table>,
    regions: Vec<Region>,
}

impl Analysis {
    /// One on a `stream` that is not being captured.
    pub(super) fn new(stream: &Stream) -> Self {
        release_retained();
        Self { stream: stream.clone(), allocator: None, tables: Vec::new(), regions: Vec::new() }
    }

    /// Records `work` in the graph that is capturing the `stream`, which then keeps its tables.
    pub(super) fn capture<R>(stream: &Stream, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let _relaxed = stream.backend().enter_beside_capture()?;
        let allocator = stream.device().stream()?;
        let (tables, regions) = Default::default();
        let mut analysis = Self { stream: stream.clone(), allocator: Some(allocator.clone()), tables, regions };
        let result = work(&mut analysis);
        // SAFETY: the stream is live, and is being captured.
        unsafe { stream.backend().retain(stream.as_raw(), Box::new(analysis.tables)) }?;
        // The allocations must precede any replay. They are all that this stream has, so no work is waited for.
        allocator.synchronize().and(result)
    }

    /// Ends it, and returns the size of the tables that it made.
    pub(super) fn into_bytes(self) -> usize {
        self.regions.iter().filter(|region| region.writable).map(|region| region.bytes as usize).sum()
    }

    /// Whether a graph is recording its launches.
    pub fn is_captured(&self) -> bool {
        self.allocator.is_some()
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A new table of `len` words of garbage.
    pub fn table(&mut self, name: &'static str, len: u64) -> Result<Table> {
        let buffer = Buffer::uninitialized(self.allocator.as_ref().unwrap_or(&self.stream), len as usize)?;
        let table = Table { name, buffer: Arc::new(buffer), is_captured: self.is_captured() };
        self.regions.push(table.buffer.region(name, true));
        self.tables.push(table.clone());
        Ok(table)
    }

    /// A new table of `len` zeros.
    pub fn zeros(&mut self, name: &'static str, len: u64) -> Result<Table> {
        let (table, stream) = (self.table(name, len)?, &self.stream);
        if len > 0 {
            // SAFETY: the table is new, and the stream may use it.
            unsafe { stream.backend().zero(table.buffer.address(), table.buffer.bytes(), stream.as_raw()) }?;
        }
        Ok(table)
    }

    /// A new table of `values`. Waits for the stream, unless there are none.
    pub fn upload<S: Pod>(&mut self, name: &'static str, values: &[S]) -> Result<Table> {
        if values.is_empty() {
            return self.table(name, 0);
        }
        let buffer = Arc::new(self.waiting_stream()?.upload(bytemuck::cast_slice(values))?);
        let table = Table { name, buffer, is_captured: false };
        self.read::<u32>(&table);
        Ok(table)
    }

    /// The first `len` values of a table. Waits for the stream.
    pub fn download<S: Pod>(&self, table: &Table, len: usize) -> Result<Vec<S>> {
        let (mut values, words) = (scratch::zeros(len)?, len * size_of::<S>() / 4);
        self.waiting_stream()?.download_into(table.buffer.view(..words)?, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// One word of a table. Waits for the stream.
    pub fn word(&self, table: &Table, index: u64) -> Result<u32> {
        Ok(self.waiting_stream()?.download(table.buffer.view(index as usize..=index as usize)?)?[0])
    }

    /// The stream, for a call that waits for it.
    pub fn waiting_stream(&self) -> Result<&Stream> {
        require!(!self.is_captured(), "this needs a copy to or from the host, which a graph cannot capture");
        Ok(&self.stream)
    }

    /// Lets the launches read a table of the same pattern, and returns its address.
    pub fn read<T: Pod>(&mut self, table: &Table) -> Global<T> {
        if !self.tables.iter().any(|known| Arc::ptr_eq(&known.buffer, &table.buffer)) {
            self.regions.push(table.buffer.region(table.name, false));
            self.tables.push(table.clone());
        }
        table.address()
    }

    /// The same for the first `len` entries of a pattern's `lists`.
    pub fn entries(&mut self, lists: &[Table; 2], len: usize) -> Entries {
        Entries { lists: lists.each_ref().map(|list| self.read(list)), len: len as u64 }
    }

    /// Lets the launches read a caller's memory.
    pub fn admit(&mut self, region: Region) {
        self.regions.push(region);
    }

    /// Enqueues the kernel whose argument has this type, unless the grid is empty.
    ///
    /// # Safety
    ///
    /// `params` and `grid` meet its contract, with tables that this has made or read, or memory that it has admitted.
    pub unsafe fn launch<P: Pod>(&self, grid: Grid, params: &P) -> Result<()> {
        let entry = entry_for(ROWS, |&argument| argument == TypeId::of::<P>());
        let queue = Queue::new(self.stream.backend(), self.stream.as_raw(), &self.regions)?;
        // SAFETY: the caller's contract. Tables are freed in the order of the stream, or after the graph.
        if grid.blocks == 0 { Ok(()) } else { unsafe { queue.launch(entry, grid, params) } }
    }

    /// Enqueues a step.
    ///
    /// # Safety
    ///
    /// As [`Self::launch`].
    pub unsafe fn run(&self, step: &impl Step) -> Result<()> {
        // SAFETY: the caller's contract, and any grid works.
        unsafe { self.launch(self.grid_for(step.count()), step) }
    }

    /// The maximum of a `measure`, which is given the place of its result. Waits for the stream.
    ///
    /// # Safety
    ///
    /// As [`Self::launch`].
    pub unsafe fn maximum<M: Measure>(&mut self, measure: impl FnOnce(Global<u32>) -> M) -> Result<u32> {
        let result = self.zeros("maximum", 1)?;
        let measure = measure(result.address());
        // SAFETY: the caller's contract, and any grid works.
        unsafe { self.launch(self.grid_for(measure.count()), &measure) }?;
        self.word(&result, 0)
    }

    fn grid_for(&self, indices: u64) -> Grid {
        let most = BLOCKS_A_MULTIPROCESSOR * self.stream.device().target.multiprocessors;
        Grid::of(indices.div_ceil(THREADS.into()).min(most.into()) as u32)
    }
}
