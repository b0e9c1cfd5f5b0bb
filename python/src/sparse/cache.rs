//! The latest plans on one pattern. Unlike other plans they own tables on the GPU, so evicting one takes care.

use std::hash::Hash;
use std::sync::{Arc, Mutex};

use hashlink::LruCache;
use warpweft::{Pattern, RawStream};

use crate::error::{Result, require};
use crate::lock;
use crate::place::Place;

/// The most plans that a pattern keeps for its products, and for attention.
const CAPACITY: usize = 256;

pub struct Plans<K, P>(Mutex<State<K, P>>);

struct State<K, P> {
    latest: LruCache<K, Arc<P>>,
    /// Those that a CUDA graph has captured. It may be replayed at any time, so they live as long as the pattern.
    captured: Vec<Arc<P>>,
    /// Those on which a plan has run, outside a capture, since the last eviction.
    streams: Vec<RawStream>,
}

impl<K: Eq + Hash, P> Plans<K, P> {
    pub fn new() -> Self {
        Self(Mutex::new(State { latest: LruCache::new(CAPACITY), captured: Vec::new(), streams: Vec::new() }))
    }

    /// Has `enqueue` put the plan for a `problem` on the current stream, after it has had to `make` any that is missing.
    ///
    /// The plan lives until that run has ended, unless `self` is dropped first.
    pub fn run(
        &self,
        (pattern, place): (&Pattern, Place),
        problem: K,
        make: impl FnOnce(&K, &Pattern) -> Result<P>,
        enqueue: impl FnOnce(&P, RawStream) -> Result<()>,
    ) -> Result<()> {
        let stream = place.current_stream()?;
        // SAFETY: PyTorch's streams are live, and belong to the device's primary context.
        let is_capturing = unsafe { pattern.device().is_capturing(stream) }?;
        // It stays locked until the run is on its stream, so that no other thread can evict the plan before that.
        let mut state = lock(&self.0);
        let plan = match state.latest.get(&problem) {
            Some(plan) => plan.clone(),
            None => {
                require!(
                    !is_capturing,
                    "the first such product on a pattern waits for the GPU, so run it once before capturing a graph"
                );
                let plan = Arc::new(make(&problem, pattern)?);
                if state.latest.len() == CAPACITY {
                    state.finish_runs(pattern)?;
                }
                state.latest.insert(problem, plan.clone());
                plan
            }
        };
        if is_capturing && !state.captured.iter().any(|other| Arc::ptr_eq(other, &plan)) {
            state.captured.push(plan.clone());
        }
        if !is_capturing && !state.streams.contains(&stream) {
            state.streams.push(stream);
        }
        enqueue(&plan, stream)
    }
}

impl<K, P> State<K, P> {
    /// Waits until no run reads any plan's tables, except for replays of graphs.
    fn finish_runs(&mut self, pattern: &Pattern) -> Result<()> {
        let follower = pattern.device().stream()?;
        for &stream in &self.streams {
            // SAFETY: PyTorch never destroys its streams, and they belong to the device's primary context.
            unsafe { follower.wait_for_raw(stream) }?;
        }
        follower.synchronize()?;
        self.streams.clear();
        Ok(())
    }
}
