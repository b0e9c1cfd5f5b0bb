//! Rankings: listing, timing and planning the ways to run a problem.

use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::time::Duration;

use warpweft::{Candidate, Ranking, Result};

use crate::boundary::{Growable, c_string, create, require, required, write_growable};
use crate::codes::{Coded, ww_algorithm};
use crate::plan::ww_plan;
use crate::status::{guard, ww_status};

/// The ways to run one problem on one device, best first.
pub struct ww_ranking {
    ranking: Ranking,
    /// One for each candidate, in the same order.
    descriptions: Vec<CString>,
}

/// One way to run a problem. Start from `WW_CANDIDATE_INIT`; the library fills in the rest.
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
    fn new(candidate: &Candidate, description: &CStr) -> Self {
        let microseconds = |time: Duration| time.as_secs_f64() * 1e6;
        Self {
            struct_size: size_of::<Self>() as u32,
            algorithm: candidate.algorithm().encode(),
            description: description.as_ptr(),
            workspace_bytes: candidate.workspace_bytes(),
            estimated_us: microseconds(candidate.estimated_time()),
            measured_us: candidate.measured_time().map_or(f64::NAN, microseconds),
        }
    }
}

impl ww_ranking {
    pub(crate) fn new(ranking: Ranking) -> Self {
        Self { descriptions: ranking.candidates().iter().map(c_string).collect(), ranking }
    }

    fn candidate(&self, index: usize) -> Result<&Candidate> {
        // An empty ranking has a better explanation than a bad index.
        self.ranking.best()?;
        let candidates = self.ranking.candidates();
        require!(index < candidates.len(), "`index` is {index}, but the last candidate is {}", candidates.len() - 1);
        Ok(&candidates[index])
    }
}

/// Changes the list of candidates. If that fails, the ranking stays as it was.
fn change(handle: Option<&mut ww_ranking>, edit: impl FnOnce(&mut Ranking) -> Result<()>) -> ww_status {
    guard(|| {
        let handle = required(handle, "ranking")?;
        let mut ranking = handle.ranking.clone();
        edit(&mut ranking)?;
        *handle = ww_ranking::new(ranking);
        Ok(())
    })
}

/// Writes the number of candidates. It is 0 only if a forced algorithm cannot take the problem.
#[unsafe(no_mangle)]
pub extern "C" fn ww_ranking_get_count(
    ranking: Option<&ww_ranking>,
    count: Option<&mut MaybeUninit<usize>>,
) -> ww_status {
    guard(|| {
        required(count, "count")?.write(required(ranking, "ranking")?.ranking.candidates().len());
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
        let ranking = required(ranking, "ranking")?;
        let described = ww_candidate::new(ranking.candidate(index)?, &ranking.descriptions[index]);
        // SAFETY: the caller's contract.
        unsafe { write_growable(candidate, described, "candidate") }
    })
}

/// Drops the candidates that need more than `bytes` of workspace. The direct algorithm needs none.
#[unsafe(no_mangle)]
pub extern "C" fn ww_ranking_limit_workspace(ranking: Option<&mut ww_ranking>, bytes: usize) -> ww_status {
    change(ranking, |ranking| {
        ranking.limit_workspace(bytes);
        Ok(())
    })
}

/// Times the promising candidates and ranks them by the result. It allocates operands of its own, and waits for the
/// device. No candidate is started once `budget_seconds` have passed; infinity sets no limit.
#[unsafe(no_mangle)]
pub extern "C" fn ww_ranking_tune(ranking: Option<&mut ww_ranking>, budget_seconds: f64) -> ww_status {
    change(ranking, |ranking| {
        let is_a_time = (0.0..=f64::INFINITY).contains(&budget_seconds);
        require!(is_a_time, "`budget_seconds` is {budget_seconds}, but must be 0 or more");
        ranking.tune(Duration::try_from_secs_f64(budget_seconds).unwrap_or(Duration::MAX), |_, _| ())
    })
}

/// Loads the kernels of the candidate at `index`, and makes a plan of it. The best is at 0.
#[unsafe(no_mangle)]
pub extern "C" fn ww_ranking_plan(
    ranking: Option<&ww_ranking>,
    index: usize,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    guard(|| create(plan, "plan", || required(ranking, "ranking")?.candidate(index)?.plan().map(ww_plan)))
}

/// Frees a ranking. Its plans stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ww_ranking_destroy(ranking: Option<Box<ww_ranking>>) {
    drop(ranking);
}
