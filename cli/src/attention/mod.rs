//! `warpweft attention`.

mod flags;
mod job;
mod mask;
mod problem;

use anyhow::Result;
use warpweft::{Attention, AttentionPass, Element};

pub use self::flags::Flags;
use self::flags::Pass;
use self::job::Tensors;
use self::problem::Problem;
use crate::formats::sparse::Need;
use crate::operand::{Operand, Source};
use crate::options::with_element;
use crate::output::OutFile;
use crate::pattern::{Extent, Validated};
use crate::report::Report;
use crate::{memory, require};

pub fn run(flags: &Flags) -> Result<()> {
    flags.options.refuse_contradictions()?;
    require!(
        flags.grad.is_none() || flags.pass == Pass::Backward,
        "--grad needs --pass backward: the forward pass takes no gradient"
    );
    flags.algorithm.refuse_gemm()?;
    with_element!(flags.options.dtype, run_as(flags))
}

/// All that can be refused is refused before any dense tensor is allocated.
fn run_as<T: Element>(flags: &Flags) -> Result<()> {
    let (options, mut notes) = (&flags.options, Vec::new());
    let out = OutFile::requested(options, &["npy"])?;
    let matrices = flags.pattern.read_all(Need::Positions, &mut notes)?;
    let [q, k, v] =
        [Operand::open("query", &flags.q)?, Operand::open("key", &flags.k)?, Operand::open("value", &flags.v)?];
    let bias = flags.bias.as_ref().map(|source| Operand::open("bias", source)).transpose()?;
    let extent = match matrices.first() {
        Some(matrix) => Extent::from(matrix),
        None => problem::extent_of_mask(flags, &q.shape, &k.shape)?,
    };
    let problem = Problem::new(flags, extent, [&q.shape, &k.shape, &v.shape], bias.as_ref().map(|it| &it.shape))?;
    let (pass, output) = (problem.pass, &problem.output);
    let gradient = Operand::open("output's gradient", flags.grad.as_ref().unwrap_or(&Source::Random(output.clone())))?;
    require!(
        gradient.shape == *output,
        "--grad has the shape {}, but must have the output's, {output}",
        gradient.shape
    );

    let device = options.open_device()?;
    let validated = match &matrices[..] {
        [] => Validated::of_mask(extent.shape, flags.mask.mask(), &device),
        matrices => Validated::of_stack(matrices, &device),
    }?;
    let problem = problem.with_entries_of(&validated.pattern, matrices.len().max(1))?;
    let bytes = problem.work(size_of::<T>()).bytes as usize;
    let attention = problem.describe(&validated.pattern).workspace_limit(options.workspace_limit);
    let attention = flags.algorithm.forced().into_iter().fold(attention, Attention::algorithm);
    let planned_pass = if pass == Pass::Forward { AttentionPass::Forward } else { AttentionPass::Backward };
    let rank = || attention.rank(planned_pass, T::DTYPE, T::DTYPE, &device);
    let (explained, plan) = validated.plan(options, bytes, &mut notes, rank, |best| best.plan()?.typed::<T>())?;
    let Some(plan) = plan else { return Report::planned(&device, problem, explained, notes).conclude(options.json) };
    memory::admit(&device, bytes, plan.workspace_bytes() + plan.table_bytes())?;

    let tensors = Tensors {
        inputs: [q.load(&mut notes)?, k.load(&mut notes)?, v.load(&mut notes)?],
        bias: bias.map(|bias| bias.load(&mut notes)).transpose()?,
        output_gradient: (pass == Pass::Backward).then(|| gradient.load(&mut notes)).transpose()?,
    };
    let outcome = job::run(&attention, &plan, &problem, &tensors)?;
    outcome.conclude(Report::planned(&device, problem, explained, notes), out, options.json)
}
