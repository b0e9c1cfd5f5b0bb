//! Rankings: listing, timing and planning the candidates for a problem.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use warpweft::{
    AttentionCandidate, Candidate, ConvCandidate, Ranking, Result, SddmmCandidate, SpmmCandidate, TuningCache,
};

use crate::boundary::{Growable, c_string, create, require, required, text, write_growable};
use crate::codes::{Coded, ww_algorithm};
use crate::plan::{Plan, ww_plan};
use crate::status::{guard, ww_status};

/// The candidates for one problem on one device, best first.
pub struct ww_ranking {
    candidates: Candidates,
    /// One for each candidate, in the same order.
    descriptions: Vec<CString>,
}

pub(crate) enum Candidates {
    Conv(Ranking<ConvCandidate>),
    Sddmm(Ranking<SddmmCandidate>),
    Spmm(Ranking<SpmmCandidate>),
    Attention(Ranking<AttentionCandidate>),
}

/// Evaluates `$body` with `$ranking` bound to whichever operation's ranking `$candidates` holds.
macro_rules! with_ranking {
    ($candidates:expr, $ranking:ident => $body:expr) => {
        match $candidates {
            Candidates::Conv($ranking) => $body,
            Candidates::Sddmm($ranking) => $body,
            Candidates::Spmm($ranking) => $body,
            Candidates::Attention($ranking) => $body,
        }
    };
}

/// One recipe for a problem. Start from `WW_CANDIDATE_INIT`; the library fills in the rest.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ww_candidate {
    /// The size of this struct.
    pub struct_size: u32,
    /// Its algorithm.
    pub algorithm: ww_algorithm,
    /// The kernel's name and the choices made for it, in a form that may change. It is valid until the ranking is
    /// changed or destroyed.
    pub description: *const c_char,
    /// The scratch memory that a run needs.
    pub workspace_bytes: usize,
    /// The microseconds that the planner expects on a real GPU of this kind.
    pub estimated_us: f64,
    /// The microseconds that `ww_ranking_tune` measured, or NaN if it did not.
    pub measured_us: f64,
}

// SAFETY: two 32-bit integers, then 64-bit fields.
unsafe impl Growable for ww_candidate {
    const FIRST_SIZE: usize = 40;
}

impl ww_candidate {
    /// All but the description.
    fn new(candidate: &impl Candidate) -> Self {
        let microseconds = |time: Duration| time.as_secs_f64() * 1e6;
        Self {
            struct_size: size_of::<Self>() as u32,
            algorithm: candidate.algorithm().encode(),
            description: ptr::null(),
            workspace_bytes: candidate.workspace_bytes(),
            estimated_us: microseconds(candidate.estimated_time()),
            measured_us: candidate.measured_time().map_or(f64::NAN, microseconds),
        }
    }
}

impl Candidates {
    fn descriptions(&self) -> Vec<CString> {
        with_ranking!(self, ranking => ranking.candidates().iter().map(c_string).collect())
    }
}

impl ww_ranking {
    pub(crate) fn new(candidates: Candidates) -> Self {
        Self { descriptions: candidates.descriptions(), candidates }
    }

    fn describe(&self, index: usize) -> Result<ww_candidate> {
        let facts = with_ranking!(&self.candidates, ranking => ww_candidate::new(candidate(ranking, index)?));
        Ok(ww_candidate { description: self.descriptions[index].as_ptr(), ..facts })
    }

    fn plan(&self, index: usize) -> Result<Plan> {
        match &self.candidates {
            Candidates::Conv(ranking) => candidate(ranking, index)?.plan().map(Plan::Conv),
            Candidates::Sddmm(ranking) => candidate(ranking, index)?.plan().map(Plan::Sddmm),
            Candidates::Spmm(ranking) => candidate(ranking, index)?.plan().map(Plan::Spmm),
            Candidates::Attention(ranking) => candidate(ranking, index)?.plan().map(Plan::Attention),
        }
    }
}

fn candidate<C>(ranking: &Ranking<C>, index: usize) -> Result<&C> {
    // An empty ranking has a better explanation than a bad index.
    ranking.best()?;
    let candidates = ranking.candidates();
    require!(index < candidates.len(), "`index` is {index}, but the last candidate is {}", candidates.len() - 1);
    Ok(&candidates[index])
}

/// Reorders the candidates. If that fails, the ranking stays as it was.
fn tune(handle: Option<&mut ww_ranking>, budget_seconds: f64, cache: Option<&TuningCache>) -> Result<()> {
    let handle = required(handle, "ranking")?;
    let is_a_time = (0.0..=f64::INFINITY).contains(&budget_seconds);
    require!(is_a_time, "`budget_seconds` is {budget_seconds}, but must be 0 or more");
    let budget = Duration::try_from_secs_f64(budget_seconds).unwrap_or(Duration::MAX);
    with_ranking!(&mut handle.candidates, ranking => ranking.tune_with(cache, budget, |_, _| ()))?;
    handle.descriptions = handle.candidates.descriptions();
    Ok(())
}

/// Writes the number of candidates. It is 0 only if a forced algorithm cannot take the problem.
#[unsafe(no_mangle)]
pub extern "C" fn ww_ranking_get_count(
    ranking: Option<&ww_ranking>,
    count: Option<&mut MaybeUninit<usize>>,
) -> ww_status {
    guard(|| {
        required(count, "count")?.write(required(ranking, "ranking")?.descriptions.len());
        Ok(())
    })
}

/// Describes the candidate at `index`.
///
/// # Safety
///
/// `candidate` is as large as it says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_ranking_get_candidate(
    ranking: Option<&ww_ranking>,
    index: usize,
    candidate: *mut ww_candidate,
) -> ww_status {
    guard(|| {
        let described = required(ranking, "ranking")?.describe(index)?;
        // SAFETY: the caller's contract.
        unsafe { write_growable(candidate, described, "candidate") }
    })
}

/// Times the promising candidates and ranks them by the result. It allocates operands of its own, and waits for the
/// device. No candidate is started once `budget_seconds` have passed; infinity sets no limit.
#[unsafe(no_mangle)]
pub extern "C" fn ww_ranking_tune(ranking: Option<&mut ww_ranking>, budget_seconds: f64) -> ww_status {
    guard(|| tune(ranking, budget_seconds, None))
}

/// As `ww_ranking_tune`, but it keeps the times in `folder`, and launches nothing if that holds them from a budget at
/// least as large. Processes may share the folder. If it is missing, damaged, out of date or read-only, that costs only
/// time.
///
/// # Safety
///
/// `folder` is a string, in UTF-8.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_ranking_tune_cached(
    ranking: Option<&mut ww_ranking>,
    budget_seconds: f64,
    folder: *const c_char,
) -> ww_status {
    guard(|| {
        // SAFETY: the caller's contract.
        let folder = unsafe { text(folder, "folder") }?;
        tune(ranking, budget_seconds, Some(&TuningCache::new(folder)))
    })
}

/// Loads the kernels of the candidate at `index`, builds any tables, and makes a plan of it. The best is at 0.
#[unsafe(no_mangle)]
pub extern "C" fn ww_ranking_plan(
    ranking: Option<&ww_ranking>,
    index: usize,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    guard(|| create(plan, "plan", || required(ranking, "ranking")?.plan(index).map(ww_plan::new)))
}

/// Frees a ranking. Its plans stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ww_ranking_destroy(ranking: Option<Box<ww_ranking>>) {
    drop(ranking);
}
