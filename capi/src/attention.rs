//! Describing attention at a pattern's entries, planning a pass of it, and running that.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{
    Algorithm, Attention, AttentionOperand, AttentionOperands, AttentionPass, AttentionPlan, RawStream, Result, Untyped,
};

use crate::boundary::{Growable, address, axes, create, read_growable, require, required};
use crate::codes::{Coded, WW_PASS_BACKWARD, WW_PASS_FORWARD, ww_algorithm, ww_dtype, ww_pass};
use crate::description::{Description, create_plan, create_ranking, set};
use crate::device::ww_device;
use crate::pattern::ww_pattern;
use crate::plan::{run, ww_plan};
use crate::ranking::{Candidates, ww_ranking};
use crate::status::{guard, ww_status};
use crate::storage::{Dense, exactly};

/// One of attention's tensors.
pub type ww_attention_operand = i32;
/// Heads x the pattern's rows x depth.
pub const WW_ATTENTION_QUERY: ww_attention_operand = 0;
/// Key heads x the pattern's columns x depth.
pub const WW_ATTENTION_KEY: ww_attention_operand = 1;
/// Key heads x the pattern's columns x the values' depth.
pub const WW_ATTENTION_VALUE: ww_attention_operand = 2;
/// Heads x the pattern's rows x the values' depth.
pub const WW_ATTENTION_OUTPUT: ww_attention_operand = 3;
/// By default it has the query's strides and alignment.
pub const WW_ATTENTION_QUERY_GRADIENT: ww_attention_operand = 4;
/// By default it has the key's strides and alignment.
pub const WW_ATTENTION_KEY_GRADIENT: ww_attention_operand = 5;
/// By default it has the value's strides and alignment.
pub const WW_ATTENTION_VALUE_GRADIENT: ww_attention_operand = 6;
/// By default it has the output's strides and alignment.
pub const WW_ATTENTION_OUTPUT_GRADIENT: ww_attention_operand = 7;
/// Heads x entries. With a stride of 0, all heads share one.
pub const WW_ATTENTION_BIAS: ww_attention_operand = 8;
/// The weights, and the bias's gradient: heads x entries.
pub const WW_ATTENTION_WEIGHTS: ww_attention_operand = 9;

impl Coded for AttentionOperand {
    const NAME: &str = "dense ww_attention_operand";
    const CODES: &[(i32, Self)] = &[
        (WW_ATTENTION_QUERY, Self::Query),
        (WW_ATTENTION_KEY, Self::Key),
        (WW_ATTENTION_VALUE, Self::Value),
        (WW_ATTENTION_OUTPUT, Self::Output),
        (WW_ATTENTION_QUERY_GRADIENT, Self::QueryGradient),
        (WW_ATTENTION_KEY_GRADIENT, Self::KeyGradient),
        (WW_ATTENTION_VALUE_GRADIENT, Self::ValueGradient),
        (WW_ATTENTION_OUTPUT_GRADIENT, Self::OutputGradient),
    ];
}

impl Coded for AttentionPass {
    const NAME: &str = "ww_pass of attention";
    const CODES: &[(i32, Self)] = &[(WW_PASS_FORWARD, Self::Forward), (WW_PASS_BACKWARD, Self::Backward)];
}

/// softmax(scale * Q K^T + bias) V at a pattern's entries. A row without any, or with only scores of minus infinity,
/// gives zeros.
///
/// Its sizes are checked when it is planned, so the setters may come in any order.
pub struct ww_attention {
    attention: Attention,
    /// By their codes.
    dense: [Dense; 8],
}

impl Description for ww_attention {
    const NAME: &str = "attention";
    type Inner = Attention;

    fn inner(&mut self) -> &mut Attention {
        &mut self.attention
    }

    fn described(&self) -> Attention {
        AttentionOperand::CODES.iter().fold(self.attention.clone(), |attention, &(code, operand)| {
            attention.storage(operand, self.dense[code as usize].or(self.dense[code as usize % 4]).storage())
        })
    }
}

impl ww_attention {
    fn dense(&mut self, operand: ww_attention_operand) -> Result<&mut Dense> {
        AttentionOperand::decode(operand).map(|_| &mut self.dense[operand as usize])
    }
}

/// The tensors of a run of attention, in the device's memory. Start from `WW_ATTENTION_OPERANDS_INIT`, and leave null
/// those that the run does not have.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ww_attention_operands {
    /// The size of this struct.
    pub struct_size: u32,
    /// 0.
    pub reserved: u32,
    /// For both passes.
    pub query: *const c_void,
    /// For both passes.
    pub key: *const c_void,
    /// For both passes.
    pub value: *const c_void,
    /// Optional: a term of each score.
    pub bias: *const c_void,
    /// For dropout: one number, which is read when the kernels run.
    pub seed: *const u64,
    /// The forward pass writes it, and the backward pass reads it.
    pub output: *mut c_void,
    /// Packed as rows x heads. The forward pass writes it unless it is null, and the backward pass reads it.
    pub log_sum_exp: *mut f32,
    /// Optional, for a forward pass that has `log_sum_exp`: the weights after dropout.
    pub weights: *mut f32,
    /// For the backward pass.
    pub output_gradient: *const c_void,
    /// For the backward pass.
    pub query_gradient: *mut c_void,
    /// For the backward pass.
    pub key_gradient: *mut c_void,
    /// For the backward pass.
    pub value_gradient: *mut c_void,
    /// Optional, for the backward pass. It has the bias's type, and an element for every head and entry.
    pub bias_gradient: *mut c_void,
}

// SAFETY: two 32-bit integers, then pointers.
unsafe impl Growable for ww_attention_operands {
    const FIRST_SIZE: usize = 112;
}

/// Describes attention with queries, keys and values of `depth` elements, from 1 to 256.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_create(
    pattern: Option<&ww_pattern>,
    depth: usize,
    attention: Option<&mut MaybeUninit<*mut ww_attention>>,
) -> ww_status {
    let new = || Ok(Attention::new(&required(pattern, "pattern")?.0, depth));
    guard(|| {
        create(attention, "attention", || new().map(|attention| ww_attention { attention, dense: Default::default() }))
    })
}

/// Gives the values and the output another depth than the queries and the keys.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_set_value_depth(attention: Option<&mut ww_attention>, depth: usize) -> ww_status {
    set(attention, |it| Ok(it.value_depth(depth)))
}

/// Sets the heads of the queries, and those of the keys and values, each of which serves as many neighbouring ones. The
/// default is 1 of each.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_set_heads(
    attention: Option<&mut ww_attention>,
    heads: usize,
    key_heads: usize,
) -> ww_status {
    set(attention, |it| Ok(it.heads(heads).key_heads(key_heads)))
}

/// Sets the factor of the dot products. The default is 1 / sqrt(depth), or 1 for an additive score.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_set_scale(attention: Option<&mut ww_attention>, scale: f64) -> ww_status {
    set(attention, |it| Ok(it.scale(scale)))
}

/// Uses GAT's score, LeakyReLU(scale * (q + k) + bias). The query and the key then have one element in each row.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_set_additive(attention: Option<&mut ww_attention>, negative_slope: f64) -> ww_status {
    set(attention, |it| Ok(it.additive(negative_slope)))
}

/// Sets the probability of dropping a weight. Unless it is 0, which is the default, each run needs a seed.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_set_dropout(attention: Option<&mut ww_attention>, probability: f64) -> ww_status {
    set(attention, |it| Ok(it.dropout(probability)))
}

/// Allows only `WW_ALGORITHM_GATHER` or `WW_ALGORITHM_TILES`. The latter may spread a NaN across a tile.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_set_algorithm(
    attention: Option<&mut ww_attention>,
    algorithm: ww_algorithm,
) -> ww_status {
    set(attention, |it| Ok(it.algorithm(Algorithm::decode(algorithm)?)))
}

/// Sets the most workspace that a plan may need to cut long rows. A backward pass needs 8 bytes for each row and head
/// besides. The default is 256 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_set_workspace_limit(attention: Option<&mut ww_attention>, bytes: usize) -> ww_status {
    set(attention, |it| Ok(it.workspace_limit(bytes)))
}

/// Sets the elements from one index to the next along each of an operand's axes. By default each is packed.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_attention_set_memory_strides(
    attention: Option<&mut ww_attention>,
    operand: ww_attention_operand,
    strides: *const usize,
    count: usize,
) -> ww_status {
    guard(|| {
        // SAFETY: the caller's contract.
        let (handle, strides) = (required(attention, "attention")?, unsafe { axes(strides, count, "strides") }?);
        match operand {
            WW_ATTENTION_BIAS => handle.attention = handle.attention.clone().bias_strides(exactly(strides)?),
            WW_ATTENTION_WEIGHTS => handle.attention = handle.attention.clone().weight_strides(exactly(strides)?),
            _ => handle.dense(operand)?.strides = Some(exactly(strides)?),
        }
        Ok(())
    })
}

/// Sets the least alignment of the addresses that an operand of three axes will have. The default is 16 bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_set_alignment(
    attention: Option<&mut ww_attention>,
    operand: ww_attention_operand,
    bytes: usize,
) -> ww_status {
    guard(|| required(attention, "attention")?.dense(operand).map(|dense| dense.alignment = Some(bytes)))
}

/// Plans `WW_PASS_FORWARD` or `WW_PASS_BACKWARD`. `dtype` is bf16, f16 or f32, and `bias_dtype` is the same or f32.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_plan(
    attention: Option<&ww_attention>,
    pass: ww_pass,
    dtype: ww_dtype,
    bias_dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(attention, [dtype, bias_dtype], device, plan, |attention, [dtype, bias_dtype], device| {
        attention.plan_untyped(AttentionPass::decode(pass)?, dtype, bias_dtype, device)
    })
}

/// Lists the candidates for a pass, of which the first is what `ww_attention_plan` chooses. Their estimates are rough,
/// so tune to choose another.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_rank(
    attention: Option<&ww_attention>,
    pass: ww_pass,
    dtype: ww_dtype,
    bias_dtype: ww_dtype,
    device: Option<&ww_device>,
    ranking: Option<&mut MaybeUninit<*mut ww_ranking>>,
) -> ww_status {
    create_ranking(attention, [dtype, bias_dtype], device, ranking, |attention, [dtype, bias_dtype], device| {
        attention.rank(AttentionPass::decode(pass)?, dtype, bias_dtype, device).map(Candidates::Attention)
    })
}

/// Frees a description. Its rankings and plans stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ww_attention_destroy(attention: Option<Box<ww_attention>>) {
    drop(attention);
}

/// Enqueues the plan's pass, as `ww_sddmm_run` enqueues its product. Every run of a plan gives the same bits.
///
/// # Safety
///
/// The stream belongs to the device's primary context. The tensors have the described sizes. They, the workspace and the
/// plan, whose tables the run reads, live until the run has ended. Until then nothing else writes any of them, or reads
/// the workspace or those that the run writes, which overlap nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_attention_run(
    plan: Option<&ww_plan>,
    operands: *const ww_attention_operands,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    run(plan, workspace_bytes, |plan: &AttentionPlan<Untyped>| {
        // SAFETY: the caller's contract.
        let (given, mut raw) = (unsafe { read_growable(operands, "operands") }?, AttentionOperands::default());
        require!(given.reserved == 0, "`operands->reserved` is {}, but must be 0", given.reserved);
        [raw.query, raw.key, raw.value, raw.bias, raw.seed, raw.output_gradient] =
            [given.query, given.key, given.value, given.bias, given.seed.cast(), given.output_gradient].map(address);
        [raw.output, raw.log_sum_exp, raw.weights, raw.workspace] =
            [given.output, given.log_sum_exp.cast(), given.weights.cast(), workspace].map(|it| address(it));
        [raw.query_gradient, raw.key_gradient, raw.value_gradient, raw.bias_gradient] =
            [given.query_gradient, given.key_gradient, given.value_gradient, given.bias_gradient].map(|it| address(it));
        // SAFETY: the caller's contract.
        unsafe { plan.run_raw(RawStream::from_ptr(stream), &raw) }
    })
}
