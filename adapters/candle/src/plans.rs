//! A cache of plans.

use std::hash::Hash;
use std::sync::{Mutex, PoisonError};

use hashlink::LruCache;
use warpweft::{DType, Device};

use crate::operation::Call;

/// A description, the type, and the GPU's ordinal.
type Key<D> = (D, DType, Option<usize>);
/// Each plan has the device that it was made on beside it, as a reset of that device ends its use.
type Known<D, P> = LruCache<Key<D>, (Device, P)>;

/// The plans `P` that were used last, by their descriptions `D`.
#[derive(Debug)]
pub(crate) struct Plans<D: Eq + Hash, P> {
    capacity: usize,
    known: Mutex<Option<Known<D, P>>>,
}

impl<D: Eq + Hash, P: Clone> Plans<D, P> {
    pub const fn new(capacity: usize) -> Self {
        Self { capacity, known: Mutex::new(None) }
    }

    /// The plan for a description, in the call's type and on its device.
    pub fn get(
        &self,
        description: D,
        call: &Call<'_>,
        make: impl FnOnce(&D) -> warpweft::Result<P>,
    ) -> warpweft::Result<P> {
        let key = (description, call.dtype, call.device.ordinal());
        if let Some(plan) = self.with(|known| usable(known, &key)) {
            return Ok(plan);
        }
        // Planning may compile kernels, so other threads go on meanwhile. If one of them was quicker, its plan stays.
        let plan = make(&key.0)?;
        Ok(self.with(|known| {
            usable(known, &key).unwrap_or_else(|| (known.insert(key, (call.device.clone(), plan.clone())), plan).1)
        }))
    }

    fn with<R>(&self, work: impl FnOnce(&mut Known<D, P>) -> R) -> R {
        work(
            self.known
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .get_or_insert_with(|| LruCache::new(self.capacity)),
        )
    }
}

fn usable<D: Eq + Hash, P: Clone>(known: &mut Known<D, P>, key: &Key<D>) -> Option<P> {
    known.get(key).filter(|(device, _)| !device.was_reset()).map(|(_, plan)| plan.clone())
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;

    #[test]
    fn a_plan_is_made_once_until_it_is_the_oldest() {
        let operands = [&candle_core::Tensor::new(0f32, &candle_core::Device::Cpu).unwrap()].into();
        let (call, plans) = (Call::new(&operands, vec![0], Vec::new()).unwrap(), Plans::new(2));
        let made_in_turn =
            "abacab".chars().zip(0..).map(|(description, turn)| plans.get(description, &call, |_| Ok(turn)));
        assert_eq!(made_in_turn.map(Result::unwrap).collect::<Vec<_>>(), [0, 1, 0, 3, 0, 5]);
    }
}
