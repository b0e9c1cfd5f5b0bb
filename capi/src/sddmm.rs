//! Describing an SDDMM, ranking its candidates, and running it.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{Algorithm, Precision, RawStream, Sddmm, SddmmOperands, SddmmPlan, Untyped};

use crate::boundary::{address, create, required};
use crate::codes::{Coded, WW_OPERAND_A, WW_OPERAND_B, ww_algorithm, ww_dtype, ww_operand, ww_precision};
use crate::description::{Description, create_plan, create_ranking, set};
use crate::device::ww_device;
use crate::pattern::ww_pattern;
use crate::plan::{run, ww_plan};
use crate::ranking::{Candidates, ww_ranking};
use crate::spmm::ww_spmm;
use crate::status::{guard, ww_status};
use crate::storage::Operands;

/// A sampled dense-dense product: the value of a pattern's entry (i, j) is the dot product of A's row i and B's row j.
///
/// Sizes are checked against each other when it is ranked, so the setters may come in any order.
pub struct ww_sddmm {
    product: Sddmm,
    operands: Operands,
}

impl Description for ww_sddmm {
    const NAME: &str = "sddmm";
    type Inner = Sddmm;

    fn inner(&mut self) -> &mut Sddmm {
        &mut self.product
    }

    fn described(&self) -> Sddmm {
        let [a, b] = self.operands.dense;
        let product = self.product.clone().a(a.storage()).b(b.storage());
        self.operands.value_strides.into_iter().fold(product, Sddmm::value_strides)
    }
}

/// Describes the product of operands with rows of `depth` elements, at the entries of `pattern`.
#[unsafe(no_mangle)]
pub extern "C" fn ww_sddmm_create(
    pattern: Option<&ww_pattern>,
    depth: usize,
    sddmm: Option<&mut MaybeUninit<*mut ww_sddmm>>,
) -> ww_status {
    let operands = Operands::new([WW_OPERAND_A, WW_OPERAND_B]);
    let describe = || Ok(ww_sddmm { product: Sddmm::new(&required(pattern, "pattern")?.0, depth), operands });
    guard(|| create(sddmm, "sddmm", describe))
}

/// Sets the number of products, or heads, that share the pattern. The default is 1.
#[unsafe(no_mangle)]
pub extern "C" fn ww_sddmm_set_batches(sddmm: Option<&mut ww_sddmm>, batches: usize) -> ww_status {
    set(sddmm, |product| Ok(product.batches(batches)))
}

/// Sets the elements from one index to the next along each of an operand's axes: batch, row and depth for A and B,
/// and batch and entry for the values. By default each is packed in that order.
///
/// Inputs may overlap themselves. Each stride of the values must step over the axis with the smaller one.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_sddmm_set_memory_strides(
    sddmm: Option<&mut ww_sddmm>,
    operand: ww_operand,
    strides: *const usize,
    count: usize,
) -> ww_status {
    // SAFETY: the caller's contract.
    guard(|| unsafe { required(sddmm, "sddmm")?.operands.set_strides(operand, strides, count) })
}

/// Sets the least alignment of the addresses that A or B will have. The default is 16 bytes. Values need only their
/// type's.
#[unsafe(no_mangle)]
pub extern "C" fn ww_sddmm_set_alignment(sddmm: Option<&mut ww_sddmm>, operand: ww_operand, bytes: usize) -> ww_status {
    guard(|| required(sddmm, "sddmm")?.operands.set_alignment(operand, bytes))
}

/// Sets how f32 may be multiplied. The default is `WW_PRECISION_FULL`.
#[unsafe(no_mangle)]
pub extern "C" fn ww_sddmm_set_precision(sddmm: Option<&mut ww_sddmm>, precision: ww_precision) -> ww_status {
    set(sddmm, |product| Ok(product.precision(Precision::decode(precision)?)))
}

/// Allows one algorithm only. `WW_ALGORITHM_GATHER` skips the analysis, which suits a pattern that is used once.
#[unsafe(no_mangle)]
pub extern "C" fn ww_sddmm_set_algorithm(sddmm: Option<&mut ww_sddmm>, algorithm: ww_algorithm) -> ww_status {
    set(sddmm, |product| Ok(product.algorithm(Algorithm::decode(algorithm)?)))
}

/// Sets the most workspace that a plan may need, also for the gradients. Every problem has a plan with a limit of 0. The
/// default is 256 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn ww_sddmm_set_workspace_limit(sddmm: Option<&mut ww_sddmm>, bytes: usize) -> ww_status {
    set(sddmm, |product| Ok(product.workspace_limit(bytes)))
}

/// Analyses the pattern on the device, and plans what is expected to be fastest.
///
/// `dtype` is that of A and B. `values_dtype` is the same or, if they have 16 bits, may be f32.
#[unsafe(no_mangle)]
pub extern "C" fn ww_sddmm_plan(
    sddmm: Option<&ww_sddmm>,
    dtype: ww_dtype,
    values_dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(sddmm, [dtype, values_dtype], device, plan, |product, [dtype, values_dtype], device| {
        product.plan_untyped(dtype, values_dtype, device)
    })
}

/// Analyses the pattern, and lists the candidates for the product, of which the first is what `ww_sddmm_plan` chooses.
#[unsafe(no_mangle)]
pub extern "C" fn ww_sddmm_rank(
    sddmm: Option<&ww_sddmm>,
    dtype: ww_dtype,
    values_dtype: ww_dtype,
    device: Option<&ww_device>,
    ranking: Option<&mut MaybeUninit<*mut ww_ranking>>,
) -> ww_status {
    create_ranking(sddmm, [dtype, values_dtype], device, ranking, |product, [dtype, values_dtype], device| {
        product.rank(dtype, values_dtype, device).map(Candidates::Sddmm)
    })
}

/// Describes the gradient of A or of B, given the values' gradient G: G times B, or G's transpose times A. Its output
/// lies in memory as `operand` does, its dense input as the other one, and G as the values.
#[unsafe(no_mangle)]
pub extern "C" fn ww_sddmm_create_gradient(
    sddmm: Option<&ww_sddmm>,
    operand: ww_operand,
    spmm: Option<&mut MaybeUninit<*mut ww_spmm>>,
) -> ww_status {
    let describe = || {
        let ww_sddmm { product, operands } = required(sddmm, "sddmm")?;
        let side = operands.position(operand)?;
        let mut gradient = ww_spmm::new(if side == 0 { product.gradient_of_a() } else { product.gradient_of_b() });
        gradient.operands.dense = [operands.dense[1 - side], operands.dense[side]];
        gradient.operands.value_strides = operands.value_strides;
        Ok(gradient)
    };
    guard(|| create(spmm, "spmm", describe))
}

/// Frees a description. Its gradients, rankings and plans stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ww_sddmm_destroy(sddmm: Option<Box<ww_sddmm>>) {
    drop(sddmm);
}

/// Enqueues value = `alpha` * product * factor + `beta` * value for each entry, on `stream`. It allocates no device
/// memory and waits for nothing, so it can be captured in a CUDA graph.
///
/// The old values are read only if `beta` is not 0. `factors` is null for none; they have the values' type and strides.
/// The workspace is as for `ww_conv_run`.
///
/// # Safety
///
/// The stream belongs to the device's primary context. Each array is as large as the description says. They, the
/// workspace and the plan, whose tables the run reads, live until the run has ended. Until then nothing else writes any
/// of them, or reads the values or the workspace. Those two overlap nothing, except that the factors may be exactly the
/// values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_sddmm_run(
    plan: Option<&ww_plan>,
    a: *const c_void,
    b: *const c_void,
    values: *mut c_void,
    factors: *const c_void,
    alpha: f64,
    beta: f64,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    run(plan, workspace_bytes, |plan: &SddmmPlan<Untyped>| {
        let mut operands = SddmmOperands::new(address(a), address(b), address(values));
        (operands.factors, operands.workspace) = (address(factors), address(workspace));
        (operands.alpha, operands.beta) = (alpha, beta);
        // SAFETY: the caller's contract.
        unsafe { plan.run_raw(RawStream::from_ptr(stream), &operands) }
    })
}
