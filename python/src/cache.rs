//! The latest plans of one kind. They hold no device memory, and a captured graph does not need its own any more.

use std::hash::Hash;
use std::sync::{Arc, LazyLock, Mutex};

use hashlink::LruCache;

use crate::error::{Error, Result};
use crate::lock;

const CAPACITY: usize = 4096;

/// The problems that were met last, each with its plan or the reason why it has none.
pub struct Plans<K, P>(LazyLock<Mutex<LruCache<K, Outcome<P>>>>);

type Outcome<P> = Result<Arc<P>>;

impl<K: Eq + Hash, P> Plans<K, P> {
    pub const fn new() -> Self {
        Self(LazyLock::new(|| Mutex::new(LruCache::new(CAPACITY))))
    }

    /// The plan for a `problem`, which it may first have to `make`.
    pub fn get(&self, problem: K, make: impl FnOnce(&K) -> Result<P>) -> Outcome<P> {
        if let Some(known) = lock(&self.0).get(&problem) {
            return known.clone();
        }
        // Planning may compile kernels, so other threads go on meanwhile.
        let made = make(&problem).map(Arc::new);
        if let Err(Error::Failed(_)) = made {
            return made;
        }
        // If another thread was quicker its plan stays, so that all calls give the same bits.
        let mut plans = lock(&self.0);
        plans.get(&problem).cloned().unwrap_or_else(|| (plans.insert(problem, made.clone()), made).1)
    }
}
