//! Attention's gather family. Its recipes differ in how lanes share a row, and in how long rows are cut.

use warpweft_kernels::ops::sparse::attention::{Role, Spec};
use warpweft_kernels::table::attention::ROWS;

use super::problem::Problem;
use crate::families::search::{Cost, Search};
use crate::prelude::*;
use crate::sparse::families::balance::{MAX_CHAIN, MIN_SEGMENT, balanced_length, fitting_length};
use crate::sparse::problem::rows::Rows;
use crate::{Algorithm, AttentionPass};

/// One number for all kernels, so that the forward and the backward pass cut the rows alike and share their tables.
const THREADS_A_MULTIPROCESSOR: f64 = 512.0;
/// The factors of the default length of segments that tuning tries.
const STRETCHES: [f64; 5] = [1.0, 0.25, 0.5, 2.0, 4.0];

/// The launches of a run.
#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    pub lanes: Lanes,
    /// Over the rows and, backward, then over the columns.
    pub sweeps: Vec<Sweep>,
}

/// How a subwarp shares a row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lanes {
    pub count: u32,
    /// That of the forward kernel with their loads.
    spec: Spec,
}

/// A launch over all rows or columns, and those that finish the ones that it cuts.
#[derive(Clone, Debug)]
pub(crate) struct Sweep {
    pub role: Role,
    pub rows: Arc<Rows>,
    pub heads: u32,
    /// The most entries in a segment.
    pub length: u32,
    slots: u64,
    /// Where the partials of both results start in the workspace, after the statistics, and where they end.
    pub offsets: [u64; 3],
}

pub(super) fn search(problem: &Problem, target: &Target, search: &mut Search<Recipe>) -> Result<()> {
    if !search.admits("attention", Algorithm::Gather) {
        return Ok(());
    }
    let roles: &[Role] = match problem.pass {
        AttentionPass::Forward => &[Role::Forward],
        AttentionPass::Backward => &[Role::QueryGradient, Role::KeyValueGradients],
    };
    let rows = roles.iter().map(|&role| Rows::of(&problem.pattern, role == Role::KeyValueGradients));
    let rows: Vec<_> = rows.collect::<Result<_>>()?;

    let choices = Lanes::all(problem).flat_map(|lanes| STRETCHES.map(|stretch| (lanes, stretch)));
    let (limit, mut offered) = (search.limit_bytes(), Vec::new());
    for (lanes, stretch) in choices.take(if search.is_thorough() { usize::MAX } else { 1 }) {
        let sweep = |(&role, rows)| Sweep::new(problem, role, rows, (lanes, stretch), target, limit);
        let recipe = Recipe { lanes, sweeps: roles.iter().zip(&rows).map(sweep).collect() };
        if !offered.contains(&recipe.to_string()) {
            offered.push(recipe.to_string());
            let us = recipe.sweeps.iter().map(|sweep| sweep.estimate_us(problem, lanes, target)).sum();
            let bytes = recipe.sweeps.iter().map(|sweep| sweep.offsets[2]).fold(0, u64::max);
            search.offer(Cost { us, bytes }, recipe);
        }
    }
    Ok(())
}

/// The workspace that every recipe needs: backward, two statistics for each row and head.
pub(super) fn fixed_workspace_bytes(problem: &Problem) -> u64 {
    if problem.pass == AttentionPass::Backward { 8 * problem.head_rows() } else { 0 }
}

/// The kernel for a role that reads rows one element at a time.
pub(super) fn elementwise_kernel(role: Role, dtype: DType) -> &'static Entry {
    entry_for(ROWS, |&spec| spec == Spec { role, dtype, elements: 1, loads: 1 })
}

impl Lanes {
    /// Those that suit the operands, fastest first. There is always one.
    fn all(problem: &Problem) -> impl Iterator<Item = Self> {
        let (dtype, [key_depth, value_depth]) = (problem.dtype(), problem.definition.depths);
        let is_scalar = |operand: usize| problem.definition.negative_slope.is_some() && operand % 4 < 2;
        let in_vectors = (0..).zip(&problem.dense).all(|(operand, it)| {
            let is_near = it.strides[1] * it.expected.size <= i32::MAX as u64;
            is_near && (is_scalar(operand) || it.expected.elements == 0 || it.is_in_vectors())
        });
        // Empty operands do not show whether the depths are whole vectors.
        let in_vectors = in_vectors && problem.head_rows() > 0;
        let specs =
            ROWS.iter().map(|row| row.spec).filter(move |spec| spec.role == Role::Forward && spec.dtype == dtype);
        specs.filter(move |spec| spec.elements == 1 || in_vectors).filter_map(move |spec| {
            let depth = key_depth.max(value_depth);
            // A lane that loaded a short row alone would take a cycle of the cache for each element.
            let count =
                depth.div_ceil(spec.elements * spec.loads).max(if spec.elements == 1 { depth.min(4) } else { 1 });
            (count <= LANES).then_some(Self { count: count.next_power_of_two(), spec })
        })
    }

    pub fn kernel(&self, role: Role) -> &'static Entry {
        entry_for(ROWS, |&spec| spec == Spec { role, ..self.spec })
    }
}

impl Sweep {
    fn new(
        problem: &Problem,
        role: Role,
        rows: &Arc<Rows>,
        (lanes, stretch): (Lanes, f64),
        target: &Target,
        limit_bytes: u64,
    ) -> Self {
        let heads = problem.definition.heads[usize::from(role == Role::KeyValueGradients)];
        let [key_bytes, value_bytes] = problem.definition.depths.map(|depth| 4 * u64::from(depth));
        let slot_bytes = match role {
            Role::Forward => [8, 0, value_bytes],
            Role::QueryGradient => [0, key_bytes, 0],
            _ => [0, key_bytes, value_bytes],
        };
        let offsets = |slots: u64| {
            let mut end = fixed_workspace_bytes(problem);
            slot_bytes.map(|bytes| {
                // No memory is as large as this bound, which keeps the sums from overflowing.
                end += slots.saturating_mul(u64::from(heads) * bytes).min(1 << 60);
                end = if slots == 0 { end } else { end.next_multiple_of(VECTOR_BYTES) };
                end
            })
        };

        let share = share(problem, heads, lanes, target);
        // Where threads have thousands of entries each, longer segments balance as well and leave fewer partials.
        let length = f64::from(balanced_length(rows.longest, share)).max(share / 8.0) * stretch;
        let length = (length as u32).clamp(MIN_SEGMENT, MAX_CHAIN).next_multiple_of(4);
        let (length, slots) = fitting_length(rows, length, |slots| offsets(slots)[2] <= limit_bytes);
        Self { role, rows: rows.clone(), heads, length, slots, offsets: offsets(slots) }
    }

    /// A rough time, which only decides what tuning tries. It is not fitted: it borrows the rates of SDDMM's gather kernel.
    fn estimate_us(&self, problem: &Problem, lanes: Lanes, target: &Target) -> f64 {
        let (fit, Spec { loads, .. }) = (&target.calibration.sddmm_gather, lanes.spec);
        let passes = f64::from(problem.definition.heads[0] / self.heads.max(1));
        let entry_bytes = THREADS_A_MULTIPROCESSOR * f64::from(2 * loads) * VECTOR_BYTES as f64;
        let entry_us = passes * entry_bytes / (fit.bytes_per_cycle * target.cycles_per_us);
        let entries =
            share(problem, self.heads, lanes, target).max(f64::from(self.length.min(self.rows.longest)) / 2.0);
        let merge_rounds = f64::from(self.rows.longest / self.length / 16);
        let merge_us = if self.slots == 0 { 0.0 } else { fit.launch_us + merge_rounds * fit.load_us };
        fit.launch_us + entries * entry_us + merge_us
    }
}

/// The entries that each of the device's threads would go over if all had the same number.
fn share(problem: &Problem, heads: u32, lanes: Lanes, target: &Target) -> f64 {
    let terms = problem.pattern.len() as f64 * f64::from(heads) * f64::from(lanes.count);
    terms / (THREADS_A_MULTIPROCESSOR * f64::from(target.multiprocessors))
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.sweeps.iter().map(|sweep| self.lanes.kernel(sweep.role).name).collect();
        write!(f, "{}: subwarps of {}", names.join(", "), self.lanes.count)?;
        self.sweeps.iter().zip(["rows", "columns"]).try_for_each(|(sweep, lines)| match sweep.slots {
            0 => write!(f, ", whole {lines}"),
            _ => write!(f, ", {lines} in segments of {}", sweep.length),
        })
    }
}
