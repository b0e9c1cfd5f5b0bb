//! Describing a sparse-times-dense product, planning it, and running it.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{Algorithm, Precision, RawStream, Spmm, SpmmOperands, SpmmPlan, Untyped};

use crate::boundary::{address, create, required};
use crate::codes::{Coded, WW_OPERAND_DENSE, WW_OPERAND_OUTPUT, ww_algorithm, ww_dtype, ww_operand, ww_precision};
use crate::description::{Description, create_plan, create_ranking, set};
use crate::device::ww_device;
use crate::pattern::ww_pattern;
use crate::plan::{run, ww_plan};
use crate::ranking::{Candidates, ww_ranking};
use crate::status::{guard, ww_status};
use crate::storage::Operands;

/// A sparse matrix, or its transpose, times a dense one. Repeated entries add up.
///
/// Sizes are checked against each other when it is planned, so the setters may come in any order.
pub struct ww_spmm {
    product: Spmm,
    /// The dense input comes before the output.
    pub(crate) operands: Operands,
}

impl ww_spmm {
    pub(crate) fn new(product: Spmm) -> Self {
        Self { product, operands: Operands::new([WW_OPERAND_DENSE, WW_OPERAND_OUTPUT]) }
    }
}

impl Description for ww_spmm {
    const NAME: &str = "spmm";
    type Inner = Spmm;

    fn inner(&mut self) -> &mut Spmm {
        &mut self.product
    }

    fn described(&self) -> Spmm {
        let [dense, output] = self.operands.dense;
        let product = self.product.clone().dense(dense.storage()).output(output.storage());
        self.operands.value_strides.into_iter().fold(product, Spmm::value_strides)
    }
}

/// Describes the product of a matrix with this pattern and a dense one, which has a row of `depth` elements for each of
/// the pattern's columns.
#[unsafe(no_mangle)]
pub extern "C" fn ww_spmm_create(
    pattern: Option<&ww_pattern>,
    depth: usize,
    spmm: Option<&mut MaybeUninit<*mut ww_spmm>>,
) -> ww_status {
    guard(|| create(spmm, "spmm", || Ok(ww_spmm::new(Spmm::new(&required(pattern, "pattern")?.0, depth)))))
}

/// Sets how f32 may be multiplied. The default is `WW_PRECISION_FULL` or, for a gradient, the SDDMM's.
#[unsafe(no_mangle)]
pub extern "C" fn ww_spmm_set_precision(spmm: Option<&mut ww_spmm>, precision: ww_precision) -> ww_status {
    set(spmm, |product| Ok(product.precision(Precision::decode(precision)?)))
}

/// Allows one algorithm only. `WW_ALGORITHM_GATHER` spares planning the search for tiles.
#[unsafe(no_mangle)]
pub extern "C" fn ww_spmm_set_algorithm(spmm: Option<&mut ww_spmm>, algorithm: ww_algorithm) -> ww_status {
    set(spmm, |product| Ok(product.algorithm(Algorithm::decode(algorithm)?)))
}

/// Sets the most workspace that a plan may need. Every problem has a plan with a limit of 0. The default is 256 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn ww_spmm_set_workspace_limit(spmm: Option<&mut ww_spmm>, bytes: usize) -> ww_status {
    set(spmm, |product| Ok(product.workspace_limit(bytes)))
}

/// Transposes the sparse matrix, or undoes that. Values stay in the order of the pattern's entries.
#[unsafe(no_mangle)]
pub extern "C" fn ww_spmm_transpose(spmm: Option<&mut ww_spmm>) -> ww_status {
    set(spmm, |product| Ok(product.transposed()))
}

/// Sets the number of products, or heads, that share the pattern. The default is 1.
#[unsafe(no_mangle)]
pub extern "C" fn ww_spmm_set_batches(spmm: Option<&mut ww_spmm>, batches: usize) -> ww_status {
    set(spmm, |product| Ok(product.batches(batches)))
}

/// Sets the elements from one index to the next along each of an operand's axes: batch, row and depth for the dense
/// input and the output, and batch and entry for the values. By default each is packed in that order.
///
/// Inputs may overlap themselves. Each stride of the output must step over all axes with smaller ones.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_spmm_set_memory_strides(
    spmm: Option<&mut ww_spmm>,
    operand: ww_operand,
    strides: *const usize,
    count: usize,
) -> ww_status {
    // SAFETY: the caller's contract.
    guard(|| unsafe { required(spmm, "spmm")?.operands.set_strides(operand, strides, count) })
}

/// Sets the least alignment of the addresses that the dense input or the output will have. The default is 16 bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ww_spmm_set_alignment(spmm: Option<&mut ww_spmm>, operand: ww_operand, bytes: usize) -> ww_status {
    guard(|| required(spmm, "spmm")?.operands.set_alignment(operand, bytes))
}

/// Analyses the pattern on the device, and makes a plan.
///
/// `dtype` is that of the dense input and the output. `values_dtype` is the same or, if they have 16 bits, may be f32.
#[unsafe(no_mangle)]
pub extern "C" fn ww_spmm_plan(
    spmm: Option<&ww_spmm>,
    dtype: ww_dtype,
    values_dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(spmm, [dtype, values_dtype], device, plan, |product, [dtype, values_dtype], device| {
        product.plan_untyped(dtype, values_dtype, device)
    })
}

/// Lists the candidates for the product, of which the first is what `ww_spmm_plan` chooses. Their estimates are rough,
/// so tune to choose another.
#[unsafe(no_mangle)]
pub extern "C" fn ww_spmm_rank(
    spmm: Option<&ww_spmm>,
    dtype: ww_dtype,
    values_dtype: ww_dtype,
    device: Option<&ww_device>,
    ranking: Option<&mut MaybeUninit<*mut ww_ranking>>,
) -> ww_status {
    create_ranking(spmm, [dtype, values_dtype], device, ranking, |product, [dtype, values_dtype], device| {
        product.rank(dtype, values_dtype, device).map(Candidates::Spmm)
    })
}

/// Frees a description. Its rankings and plans stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ww_spmm_destroy(spmm: Option<Box<ww_spmm>>) {
    drop(spmm);
}

/// Enqueues output = `alpha` * sparse * dense + `beta` * output, as `ww_sddmm_run` enqueues its product. The old output
/// is read only if `beta` is not 0. Every run of a plan gives the same bits.
///
/// # Safety
///
/// The stream belongs to the device's primary context. Each array is as large as the description says. They, the
/// workspace and the plan, whose tables the run reads, live until the run has ended. Until then nothing else writes any
/// of them, or reads the output or the workspace. Those two overlap nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_spmm_run(
    plan: Option<&ww_plan>,
    values: *const c_void,
    dense: *const c_void,
    output: *mut c_void,
    alpha: f64,
    beta: f64,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    run(plan, workspace_bytes, |plan: &SpmmPlan<Untyped>| {
        let mut operands = SpmmOperands::new(address(values), address(dense), address(output));
        (operands.alpha, operands.beta, operands.workspace) = (alpha, beta, address(workspace));
        // SAFETY: the caller's contract.
        unsafe { plan.run_raw(RawStream::from_ptr(stream), &operands) }
    })
}
