//! The patterns that Python holds. Operators take only tensors and numbers, so each is known by a number.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use warpweft::{Indices, Mask};

use super::attention;
use super::cache::Plans;
use super::plan::{Plan, Problem};
use crate::error::{Error, Result, require};
use crate::place::Place;
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::{Location, Tensor};
use crate::{lock, stats};

static PATTERNS: Mutex<BTreeMap<i64, Arc<Pattern>>> = Mutex::new(BTreeMap::new());
/// Numbers are never reused, so a stale one finds nothing.
static NEXT_NUMBER: AtomicI64 = AtomicI64::new(0);

pub struct Pattern {
    pub entries: warpweft::Pattern,
    /// The patterns of a stack, or 1.
    pub parts: usize,
    pub place: Place,
    /// Whether a graph captured its making, and so can capture its analyses.
    pub is_captured: bool,
    plans: Plans<Problem, Plan>,
    pub(super) attention: Plans<attention::Problem, attention::Plan>,
}

impl Pattern {
    /// The pattern whose number a `handle` holds. That is a tensor, so that autograd keeps the pattern alive.
    pub fn of(handle: &Tensor) -> Result<Arc<Self>> {
        let is_handle = handle.index_bytes() == Some(8) && handle.location()? == Location::Cpu && handle.shape() == [1];
        require!(is_handle && handle.address() != 0, "a pattern's handle is one int64 on the CPU");
        // SAFETY: the tensor has one such element, in the host's memory.
        let number = unsafe { std::ptr::with_exposed_provenance::<i64>(handle.address() as usize).read_unaligned() };
        Self::numbered(number)
    }

    pub fn numbered(number: i64) -> Result<Arc<Self>> {
        lock(&PATTERNS).get(&number).cloned().ok_or_else(|| Error::Declined(format!("there is no pattern {number}")))
    }

    /// Keeps a pattern until it is released, and returns its number.
    fn register(entries: warpweft::Pattern, parts: usize, place: Place, is_captured: bool) -> i64 {
        let (number, plans, attention) = (NEXT_NUMBER.fetch_add(1, Relaxed), Plans::new(), Plans::new());
        lock(&PATTERNS).insert(number, Arc::new(Self { entries, parts, place, is_captured, plans, attention }));
        number
    }

    /// Enqueues an operation of two `operands` on the current stream.
    ///
    /// # Safety
    ///
    /// The `problem` describes the live tensors at those addresses, and the `result`, which is new.
    pub(super) unsafe fn run(&self, problem: Problem, [first, second]: [u64; 2], result: &Tensor) -> Result<()> {
        self.plans.run(self, problem, Plan::new, |plan, stream| {
            let scratch = Tensor::workspace(plan.workspace_bytes, self.place.location())?;
            let addresses = [first, second, result.address(), scratch.as_ref().map_or(0, Tensor::address)];
            // SAFETY: the caller's contract, and the last two are new. PyTorch reuses memory in the order of the current
            // stream. The cache keeps the plan's tables.
            unsafe { plan.run(stream, addresses) }
        })?;
        stats::count_call();
        Ok(())
    }
}

/// Stacks the patterns with these `numbers`, and returns the stack's.
pub fn stack(numbers: &[i64]) -> Result<i64> {
    let parts = numbers.iter().map(|&number| Pattern::numbered(number)).collect::<Result<Vec<_>>>()?;
    let stack = warpweft::Pattern::stack(&parts.iter().map(|part| part.entries.clone()).collect::<Vec<_>>())?;
    Ok(Pattern::register(stack, parts.len(), parts[0].place, parts.iter().all(|part| part.is_captured)))
}

/// Frees a pattern and its plans, once their runs have ended.
pub fn release(number: i64) {
    let released = lock(&PATTERNS).remove(&number);
    drop(released);
}

arguments! {
    /// Copies indices, checks them unless they are `trusted`, and returns the new pattern's number.
    pub struct Import {
        /// Each entry's row or, if there is a `block`, the offsets of the rows of blocks.
        rows: Tensor,
        columns: Tensor,
        shape: Vec<i64>,
        block: Option<Vec<i64>>,
        trusted: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Import {
    const SCHEMA: &CStr =
        c"import_pattern(Tensor rows, Tensor columns, int[] shape, int[]? block, bool trusted) -> int";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Import {
    const NAME: &CStr = c"import_pattern";
    type Results = i64;

    fn run(&self) -> Result<i64> {
        let location = self.columns.location()?;
        let (place, shape) = (Place::of(location)?, pair("shape", &self.shape)?);
        let is_captured = place.is_capturing()?;
        require!(
            self.trusted || !is_captured,
            "checking a pattern's indices waits for the GPU, so a graph captures only a pattern with trusted=True"
        );
        // SAFETY: PyTorch's streams belong to the device's primary context, and it never destroys them.
        let stream = unsafe { place.device()?.borrow_stream(place.current_stream()?) };
        // SAFETY: the current stream has written the indices, and PyTorch reuses their memory in its order.
        let given = unsafe { [indices(&self.rows, location)?, indices(&self.columns, location)?] };
        let [rows, columns] = if self.trusted { given.map(Indices::trusted) } else { given };
        let entries = match &self.block {
            Some(block) => warpweft::Pattern::blocks(&stream, shape, pair("block", block)?, rows, columns),
            None => warpweft::Pattern::coo(&stream, shape, rows, columns),
        }?;
        Ok(Pattern::register(entries, 1, place, is_captured))
    }
}

arguments! {
    /// Makes the pattern of a mask, and returns its number.
    pub struct MakeMask {
        /// Any tensor on the pattern's device.
        like: Tensor,
        shape: Vec<i64>,
        causal: bool,
        window: Option<Vec<i64>>,
        global_tokens: Vec<i64>,
        offset: i64,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for MakeMask {
    const SCHEMA: &CStr =
        c"make_mask(Tensor like, int[] shape, bool causal, int[]? window, int[] global_tokens, int offset) -> int";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for MakeMask {
    const NAME: &CStr = c"make_mask";
    type Results = i64;

    fn run(&self) -> Result<i64> {
        let (place, shape) = (Place::of(self.like.location()?)?, pair("shape", &self.shape)?);
        let [before, after] = self.window.as_ref().map_or(Ok([usize::MAX; 2]), |window| pair("window", window))?;
        let [queries, keys] = pair("count of global tokens", &self.global_tokens)?;
        let mask = Mask::new().window(before, after).global(queries, keys).offset(self.offset as isize);
        let mask = if self.causal { mask.causal() } else { mask };
        Ok(Pattern::register(warpweft::Pattern::mask(&place.device()?, shape, mask)?, 1, place, false))
    }
}

fn pair(name: &str, values: &[i64]) -> Result<[usize; 2]> {
    match *values {
        [rows, columns] if rows >= 0 && columns >= 0 => Ok([rows as usize, columns as usize]),
        _ => Err(Error::Declined(format!("the {name} is {values:?}, but must be two sizes"))),
    }
}

/// The elements of a contiguous vector of integers at this `location`.
///
/// # Safety
///
/// They are written before the stream of any import reads them, and do not change until it has.
unsafe fn indices(tensor: &Tensor, location: Location) -> Result<Indices<'_>> {
    require!(tensor.location()? == location, "a pattern's rows and columns must both be on {location}");
    require!(tensor.shape().len() == 1 && tensor.has_strides(&[1]), "a pattern's indices must be contiguous vectors");
    let (address, len) = (tensor.address(), tensor.shape()[0]);
    // SAFETY: the tensor holds so many of that type on the pattern's device, and the caller vouches for the order.
    unsafe {
        match tensor.index_bytes() {
            Some(4) => Ok(Indices::from_raw::<i32>(address, len)),
            Some(_) => Ok(Indices::from_raw::<i64>(address, len)),
            None => Err(Error::Declined("a pattern's indices must be int32 or int64".into())),
        }
    }
}
