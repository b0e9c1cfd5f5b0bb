//! `warpweft spmm`.

use anyhow::Result;
use serde::Serialize;
use warpweft::reference::Expected;
use warpweft::{Element, Precision, Spmm, SpmmPlan, Storage};

use crate::formats::sparse::{Matrix, Need};
use crate::memory;
use crate::operand::{self, Operand, Source};
use crate::options::{Options, spelling, with_element};
use crate::output::OutFile;
use crate::pattern::{self, Algorithm, ByRow, PatternFlags, Validated};
use crate::report::{Facts, Report, Rows};
use crate::tensor::{Shape, Tensor};
use crate::timing::Work;
use crate::trial::{Outcome, Output, Trial};

const EXAMPLES: &str = "\
The sparse matrix has the values of its file, or ones if that has none. Repeated edges add up.

Examples:
  warpweft spmm --pattern graph.mtx.gz --dense 2708x64 --dtype f16
  warpweft spmm --pattern edge_index.npy --transpose-pattern --dense features.npy --out sums.npy";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    #[command(flatten)]
    pattern: PatternFlags,
    /// The pattern's columns × depth, with an optional leading batch axis
    #[arg(long, value_name = "OPERAND")]
    dense: Source,
    /// Where the heads, or batches, are. With 1, the operand and the result are rows × heads × depth
    #[arg(long, value_name = "AXIS", default_value_t = 0, value_parser = clap::value_parser!(u8).range(0..=1))]
    heads_axis: u8,
    /// Allows one algorithm only
    #[arg(long, value_enum, ignore_case = true, default_value_t = Algorithm::Auto)]
    algorithm: Algorithm,

    #[command(flatten)]
    options: Options,
}

#[derive(Serialize)]
struct Problem {
    pattern: Shape,
    entries: usize,
    dense: Shape,
    output: Shape,
    batches: usize,
    heads_axis: usize,
    depth: usize,
    dtype: String,
}

pub fn run(flags: &Flags) -> Result<()> {
    flags.options.refuse_contradictions()?;
    with_element!(flags.options.dtype, run_as(flags))
}

/// All that can be refused is refused before any dense tensor is allocated.
fn run_as<T: Element>(flags: &Flags) -> Result<()> {
    let (options, mut notes, heads_axis) = (&flags.options, Vec::new(), usize::from(flags.heads_axis));
    let out = OutFile::requested(options, &["npy"])?;
    let (matrix, dense) =
        (flags.pattern.read(Need::Values, &mut notes)?, Operand::open("dense operand", &flags.dense)?);
    let [batches, depth] = pattern::heads_and_depth("--dense", &dense.shape, &matrix, 1, heads_axis)?;
    let problem = Problem {
        pattern: Shape(vec![matrix.rows, matrix.columns]),
        entries: matrix.row_indices.len(),
        dense: dense.shape.clone(),
        output: pattern::resized(&dense.shape, heads_axis, [matrix.rows, depth]),
        batches,
        heads_axis,
        depth,
        dtype: spelling(options.dtype),
    };

    let (device, bytes) = (options.open_device()?, problem.bytes::<T>());
    let validated = Validated::new(&matrix, &device)?;
    let side_by_side = Storage::strided([depth, batches.saturating_mul(depth), 1]);
    let storage = if heads_axis == 0 { Storage::row_major() } else { side_by_side };
    let spmm =
        Spmm::new(&validated.pattern, depth).batches(batches).value_strides([0, 1]).dense(storage).output(storage);
    let spmm = flags.algorithm.forced().into_iter().fold(spmm.precision(options.precision()), Spmm::algorithm);
    let rank = || spmm.workspace_limit(options.workspace_limit).rank(T::DTYPE, T::DTYPE, &device);
    let (explained, plan) = validated.plan(options, bytes, &mut notes, rank, |best| best.plan()?.typed::<T>())?;
    let Some(plan) = plan else { return Report::planned(&device, problem, explained, notes).conclude(options.json) };
    let values = operand::round_all("pattern", &matrix.values, &mut notes)?;
    memory::admit(&device, bytes, plan.workspace_bytes() + plan.table_bytes())?;

    let outcome = problem.execute(&plan, options.precision(), &matrix, &values, &dense.load(&mut notes)?)?;
    outcome.conclude(Report::planned(&device, problem, explained, notes), out, options.json)
}

impl Problem {
    fn bytes<T>(&self) -> usize {
        self.dense
            .elements()
            .saturating_add(self.output.elements())
            .saturating_add(self.entries)
            .saturating_mul(size_of::<T>())
    }

    fn execute<T: Element>(
        &self,
        plan: &SpmmPlan<T>,
        precision: Precision,
        matrix: &Matrix,
        values: &[T],
        dense: &Tensor<T>,
    ) -> Result<Outcome<T>> {
        let (stream, by_row) = (&plan.device().stream()?, ByRow::new(&matrix.row_indices));
        let rows_axis = if self.output.len() == 3 { 1 - self.heads_axis } else { 0 };
        // Only a dense GEMM multiplies in any but the strict way.
        let precision =
            if plan.algorithm() == warpweft::Algorithm::ImplicitGemm { precision } else { Precision::Strict };
        let reference = |index: usize| {
            let position = self.output.position(index);
            let pair = |entry: usize| {
                let column = matrix.column_indices[entry] as usize;
                let source = self.dense.index(|axis, _| if axis == rows_axis { column } else { position[axis] });
                (values[entry].to_f64(), dense.values[source].to_f64())
            };
            Expected::dot(T::DTYPE, precision, by_row.entries_of(position[rows_axis]).map(pair))
        };
        let output =
            Output::new(stream, &self.output, &self.output.packed_strides(), by_row.cost(matrix.rows), reference)?;
        let (values, dense) = (stream.upload(values)?, stream.upload(&dense.values)?);
        let flops = 2.0 * self.entries as f64 * self.batches as f64 * self.depth as f64;
        let trial = Trial { stream, work: Work { flops, bytes: self.bytes::<T>() as f64 } };
        trial.run(output, (), |output, ()| plan.run(stream, &values, &dense, output))
    }
}

impl Facts for Problem {
    fn add_to(&self, rows: &mut Rows) {
        let Self { pattern, entries, dense, output, dtype, .. } = self;
        rows.add("problem", format_args!("{entries} entries of {pattern} * {dense} -> {output}, {dtype}"));
    }
}
