//! Timing candidates on operands that belong to no caller.

use std::time::{Duration, Instant};

use super::Operation;
use super::candidate::Choice;
use crate::problem::element::with_element;
use crate::{Buffer, DType, Element, RawStream, Result, Stream};

const MAX_RUNS_IN_A_BATCH: f64 = 48.0;
const MAX_OPERAND_SETS: f64 = 16.0;
/// Clearing so much keeps a GPU busy for several times as long as the host takes to ask for it.
const BALLAST_BYTES: usize = 64 << 20;

/// What tuning needs of an operation. The operation's plan layer implements it.
pub(crate) trait Tunable: Operation {
    type Plan;

    /// One line that tells this problem from every other, in any process.
    fn cache_key(&self) -> Result<String>;

    /// The type and the length of each tensor that a run reads or writes.
    fn tensors(choice: &Choice<Self>) -> Vec<(DType, u64)>;

    fn plan(choice: &Choice<Self>) -> Result<Self::Plan>;

    /// Orders a `stream`'s later work after any that is still filling the plan's tables.
    fn await_tables(_plan: &Self::Plan, _stream: &Stream) -> Result<()> {
        Ok(())
    }

    /// Enqueues a run.
    ///
    /// # Safety
    ///
    /// `tensors` and `workspace` are the addresses of distinct buffers, as long as [`Self::tensors`] and the plan say,
    /// which only `stream` uses. They and the plan live until the run has ended.
    unsafe fn run(plan: &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()>;
}

pub(super) struct Stopwatch {
    stream: Stream,
    /// Copies of a run's tensors: enough that L2 has forgotten one set when its turn comes again.
    sets: Vec<Vec<Buffer<u8>>>,
    turn: usize,
    /// On a GPU it is also the ballast.
    workspace: Buffer<u8>,
}

impl Stopwatch {
    /// For some `choices` of one ranking, of which there is at least one.
    pub fn new<O: Tunable>(choices: &[&Choice<O>]) -> Result<Self> {
        let device = &choices[0].planner.device;
        let (stream, is_gpu) = (device.stream()?, device.ordinal().is_some());
        let mut tensors = O::tensors(choices[0]);
        for choice in choices {
            tensors.iter_mut().zip(O::tensors(choice)).for_each(|((_, most), (_, len))| *most = len.max(*most));
        }
        let bytes: f64 = tensors.iter().map(|&(dtype, len)| len as f64 * dtype.size() as f64).sum();
        let enough = (2.0 * device.l2_bytes() as f64 / bytes).ceil().clamp(1.0, MAX_OPERAND_SETS);
        let mut sets: Vec<_> = (0..if is_gpu { enough as usize } else { 1 }).map(|_| Vec::new()).collect();
        for (dtype, len) in tensors {
            let noise = stream.upload(&with_element!(dtype, T => noise::<T>(len as usize)))?;
            for set in &mut sets {
                set.push(repeated(&stream, &noise, len as usize * dtype.size())?);
            }
        }
        let least = if is_gpu { BALLAST_BYTES } else { 0 };
        let workspace_bytes = choices.iter().map(|choice| choice.workspace_bytes).fold(least, usize::max);
        Ok(Self { workspace: Buffer::uninitialized(&stream, workspace_bytes)?, stream, sets, turn: 0 })
    }

    /// Hands its memory back to the driver, as a caller with an allocator of its own would have no use for it.
    pub fn release(self) -> Result<()> {
        let Self { stream, sets, workspace, .. } = self;
        drop((sets, workspace));
        stream.synchronize().and_then(|()| stream.device().release_unused_memory())
    }

    /// The device's time for one run of one of its choices, in a batch of runs that lasts about so long.
    pub fn time<O: Tunable>(&mut self, choice: &Choice<O>, batch: Duration) -> Result<Duration> {
        let plan = O::plan(choice)?;
        O::await_tables(&plan, &self.stream)?;
        // After a failure, earlier runs may still be reading the plan's tables.
        self.time_plan::<O>(&plan, batch).inspect_err(|_| drop(self.stream.synchronize()))
    }

    fn time_plan<O: Tunable>(&mut self, plan: &O::Plan, batch: Duration) -> Result<Duration> {
        let Self { stream, sets, turn, workspace } = self;
        let addresses: Vec<Vec<_>> = sets.iter().map(|set| set.iter().map(Buffer::address).collect()).collect();
        let mut run = || {
            *turn = (*turn + 1) % sets.len();
            // SAFETY: the buffers are distinct, long enough for each of the choices, and used on this stream alone.
            // `Self::time` keeps the plan until the stream has run this.
            unsafe { O::run(plan, stream.as_raw(), &addresses[*turn], workspace.address()) }
        };
        let mut host_time = Duration::ZERO;
        let once = stream.time(|| {
            let start = Instant::now();
            run().map(|()| host_time = start.elapsed())
        })?;
        if stream.device().ordinal().is_none() || once > 4 * batch {
            return Ok(once);
        }

        // A run may be quicker than its launches. The GPU is then kept busy until the host is a whole batch ahead.
        let runs = batch.div_duration_f64(once).clamp(1.0, MAX_RUNS_IN_A_BATCH) as u32;
        let ballast_us = BALLAST_BYTES as f64 / stream.device().target.bytes_per_us;
        let lead = if once < 4 * host_time { host_time * runs } else { host_time };
        for _ in 0..(lead.min(batch).as_secs_f64() * 1e6 / ballast_us).ceil() as u32 {
            // SAFETY: the workspace is that long, and used on this stream alone.
            unsafe { stream.backend().zero(workspace.address(), BALLAST_BYTES, stream.as_raw()) }?;
        }
        run()?;
        Ok(stream.time(|| (0..runs).try_for_each(|_| run()))? / runs)
    }
}

/// The bytes of at most `len` random values. Zeros would draw less power, and so run at a higher clock.
fn noise<T: Element>(len: usize) -> Vec<u8> {
    const PERIOD: usize = 1 << 16;
    let mut random = fastrand::Rng::with_seed(1);
    let most = if T::Sum::DTYPE == DType::I32 { i8::MAX.into() } else { 1.0 };
    let values: Vec<_> = (0..len.min(PERIOD)).map(|_| T::from_f64(most * (random.f64() * 2.0 - 1.0))).collect();
    bytemuck::cast_slice(&values).into()
}

/// A buffer of `len` bytes that repeats a pattern.
fn repeated(stream: &Stream, pattern: &Buffer<u8>, len: usize) -> Result<Buffer<u8>> {
    let (mut buffer, mut filled) = (Buffer::uninitialized(stream, len)?, pattern.len().min(len));
    stream.copy(pattern.view(..filled)?, buffer.view_mut(..filled)?)?;
    while filled < len {
        let (start, count) = (buffer.address(), filled.min(len - filled));
        // SAFETY: both ranges lie in the buffer, apart from each other, and only this stream has used it.
        unsafe { stream.backend().copy(start + filled as u64, start, count, stream.as_raw()) }?;
        filled += count;
    }
    Ok(buffer)
}
