//! The latest plans on one pattern. Unlike other plans they own tables on the GPU, so their runs are tracked.

use std::hash::Hash;
use std::sync::{Arc, Mutex};

use hashlink::LruCache;
use warpweft::RawStream;

use super::pattern::Pattern;
use crate::error::{Result, require};
use crate::lock;

/// The most plans that a pattern keeps for its products, and for attention.
const CAPACITY: usize = 256;

pub struct Plans<K, P>(Mutex<LruCache<K, Arc<P>>>);

impl<K: Eq + Hash, P: Send + Sync + 'static> Plans<K, P> {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(CAPACITY)))
    }

    /// Has `enqueue` put the plan for a `problem` on the current stream, after it has had to `make` any that is missing.
    ///
    /// The plan's tables live until that run has ended or, in a capture, for as long as the graph.
    pub fn run(
        &self,
        pattern: &Pattern,
        problem: K,
        make: impl FnOnce(&K, &warpweft::Pattern) -> Result<P>,
        enqueue: impl FnOnce(&P, RawStream) -> Result<()>,
    ) -> Result<()> {
        let mut latest = lock(&self.0);
        let plan = match latest.get(&problem) {
            Some(plan) => plan.clone(),
            None => {
                require!(
                    pattern.is_captured || !pattern.place.is_capturing()?,
                    "the pattern was made before this capture, and has no plan for such a product: run it once before \
                     capturing a graph"
                );
                let plan = Arc::new(make(&problem, &pattern.entries)?);
                latest.insert(problem, plan.clone());
                plan
            }
        };
        drop(latest);
        let stream = pattern.place.current_stream()?;
        // SAFETY: PyTorch's streams are live, and belong to the device's primary context.
        unsafe { pattern.entries.track_raw(stream, &plan, || enqueue(&plan, stream)) }
    }
}
