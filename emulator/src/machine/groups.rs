//! Asynchronous work that is committed, and waited for, in groups.

use std::{collections::VecDeque, mem};

pub(crate) struct Groups<T> {
    open: Vec<T>,
    /// Oldest first.
    committed: VecDeque<Vec<T>>,
}

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self { open: Vec::new(), committed: VecDeque::new() }
    }
}

impl<T> Groups<T> {
    pub fn push(&mut self, work: T) {
        self.open.push(work);
    }

    /// Closes a group, even an empty one.
    pub fn commit(&mut self) {
        self.committed.push_back(mem::take(&mut self.open));
    }

    /// Removes the work of all but the last `pending` committed groups.
    pub fn retire(&mut self, pending: u32) -> Vec<T> {
        let due = self.committed.len().saturating_sub(pending as usize);
        self.committed.drain(..due).flatten().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.committed.iter().all(Vec::is_empty)
    }
}
