//! What the sparse operations share: the flags that name a pattern, and the way from its file to a plan.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use warpweft::{Candidate, Device, Mask, Pattern, Ranking};

use crate::formats::sparse::{self, Matrix, Need, Request};
use crate::operand::{Operand, Source};
use crate::options::Options;
use crate::progress::Progress;
use crate::report::{self, Planning, microseconds};
use crate::tensor::Shape;
use crate::{memory, require, tuning};

/// What an entry may cost while a pattern is validated and analysed: its lists, a copy of them, and a plan's tables.
const PLANNING_BYTES_AN_ENTRY: usize = 40;
/// The same for a row or a column.
const PLANNING_BYTES_A_ROW: usize = 8;
/// The same for a row or a column of a mask, whose entries cost nothing.
const PLANNING_BYTES_A_MASKS_ROW: usize = 64;

#[derive(clap::Args)]
pub struct PatternFlags {
    /// Matrix Market, SciPy's .npz, a .npy of edges or booleans, an edge list, .smtx or SuiteSparse's .tar.gz
    #[arg(long, value_name = "FILE", required = true, action = clap::ArgAction::Set, num_args = 1)]
    pattern: Vec<PathBuf>,
    /// Swaps the pattern's rows and columns, so that an edge is (column, row)
    #[arg(long)]
    transpose_pattern: bool,
    /// The nodes of a list of edges, or its rows × columns (100x50) [default: up to the last that has an edge]
    #[arg(long, value_name = "N", value_parser = parse_nodes)]
    nodes: Option<[u32; 2]>,
}

impl PatternFlags {
    /// The pattern of a subcommand that takes one.
    pub fn read(&self, need: Need, notes: &mut Vec<String>) -> Result<Matrix> {
        self.read_from(&self.pattern[0], need, notes)
    }

    /// Each pattern of a subcommand that lets the flag repeat, or be absent.
    pub fn read_all(&self, need: Need, notes: &mut Vec<String>) -> Result<Vec<Matrix>> {
        self.pattern.iter().map(|path| self.read_from(path, need, notes)).collect()
    }

    /// The `path` is a file or, unless a file has that very name, a tensor that is named as an operand is.
    fn read_from(&self, path: &Path, need: Need, notes: &mut Vec<String>) -> Result<Matrix> {
        let request = Request { need, transposed: self.transpose_pattern, nodes: self.nodes };
        let named = path.to_str().and_then(Source::named).filter(|_| !path.exists());
        let named = named.map(|source| Operand::open("pattern", &source)).transpose()?;
        let matrix = match named.and_then(Operand::into_stored) {
            Some(tensor) => sparse::read_tensor(tensor, request, notes),
            None => sparse::read(path, request, notes),
        };
        matrix.with_context(|| format!("cannot read the pattern from {}", path.display()))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Algorithm {
    Auto,
    Gather,
    Tiles,
    /// A dense GEMM, which only spmm has
    ImplicitGemm,
}

impl Algorithm {
    /// For a command other than `spmm`.
    pub fn refuse_gemm(self) -> Result<()> {
        require!(self != Self::ImplicitGemm, "--algorithm implicit-gemm is for spmm only");
        Ok(())
    }

    pub fn forced(self) -> Option<warpweft::Algorithm> {
        match self {
            Self::Auto => None,
            Self::Gather => Some(warpweft::Algorithm::Gather),
            Self::Tiles => Some(warpweft::Algorithm::Tiles),
            Self::ImplicitGemm => Some(warpweft::Algorithm::ImplicitGemm),
        }
    }
}

fn parse_nodes(text: &str) -> Result<[u32; 2]> {
    let count = |nodes: usize| sparse::dimension(nodes as u64, "count of nodes");
    match text.parse::<Shape>()?[..] {
        [nodes] => Ok([count(nodes)?; 2]),
        [rows, columns] => Ok([count(rows)?, count(columns)?]),
        _ => bail!("give one number, or the rows and the columns, as in 100x50"),
    }
}

/// A pattern's rows and columns.
#[derive(Clone, Copy)]
pub struct Extent {
    pub shape: [usize; 2],
    /// Whether that is only what the edges of a list reach.
    pub is_inferred: bool,
}

impl From<&Matrix> for Extent {
    fn from(matrix: &Matrix) -> Self {
        Self { shape: [matrix.rows, matrix.columns], is_inferred: matrix.shape_is_inferred }
    }
}

/// The heads and the depth of an operand that has a row for each of the pattern's rows or, on `side` 1, its columns.
pub fn heads_and_depth(
    name: &str,
    shape: &Shape,
    pattern: impl Into<Extent>,
    side: usize,
    heads_axis: usize,
) -> Result<[usize; 2]> {
    let pattern = pattern.into();
    let (rows, axis) = (pattern.shape[side], ["rows", "columns"][side]);
    let actual = rows_in(shape, heads_axis);
    let batched = if heads_axis == 0 { format!("batch x {rows}") } else { format!("{rows} x heads") };
    let hint = match actual {
        _ if rows_in(shape, 1 - heads_axis) == Some(rows) => format!(": try --heads-axis {}", 1 - heads_axis),
        Some(_) if pattern.is_inferred => ": that is as far as its edges reach, so give --nodes".into(),
        _ => String::new(),
    };
    require!(
        actual == Some(rows),
        "{name} has the shape {shape}, but must be {rows} x depth or {batched} x depth, as the pattern has {rows} \
         {axis}{hint}"
    );
    Ok([matrices_in(shape, heads_axis), shape[shape.len() - 1]])
}

/// The matrices in an operand.
pub fn matrices_in(operand: &Shape, heads_axis: usize) -> usize {
    if operand.len() == 3 { operand[heads_axis] } else { 1 }
}

/// The rows of each, if it is a matrix or a batch of them.
pub fn rows_in(operand: &Shape, heads_axis: usize) -> Option<usize> {
    match operand.len() {
        2 => Some(operand[0]),
        3 => Some(operand[1 - heads_axis]),
        _ => None,
    }
}

/// The shape of an operand like this one, but with so many rows and that depth.
pub fn resized(operand: &Shape, heads_axis: usize, [rows, depth]: [usize; 2]) -> Shape {
    let mut shape = vec![rows, depth];
    if operand.len() == 3 {
        shape.insert(heads_axis, operand[heads_axis]);
    }
    Shape(shape)
}

/// The entries of each row of a pattern, for a reference that sums over them.
pub struct ByRow<'a> {
    rows: &'a [u32],
    order: Vec<usize>,
}

impl<'a> ByRow<'a> {
    /// `rows` has each entry's.
    pub fn new(rows: &'a [u32]) -> Self {
        let mut order: Vec<_> = (0..rows.len()).collect();
        order.sort_unstable_by_key(|&entry| rows[entry]);
        Self { rows, order }
    }

    pub fn entries_of(&self, row: usize) -> impl Iterator<Item = usize> {
        let start = self.order.partition_point(|&entry| (self.rows[entry] as usize) < row);
        self.order[start..].iter().copied().take_while(move |&entry| self.rows[entry] as usize == row)
    }

    /// What a sum over a typical one of so many `rows` costs, in products.
    pub fn cost(&self, rows: usize) -> usize {
        /// Finding a row's entries takes a binary search.
        const LOCATING: usize = 32;
        /// Each term comes from another row, and so costs as much as several products.
        const FETCHING: usize = 8;
        LOCATING + FETCHING * self.rows.len() / rows.max(1)
    }
}

/// A pattern that is on its device.
pub struct Validated {
    pub pattern: Pattern,
    validation_us: f64,
}

impl Validated {
    pub fn new(Matrix { rows, columns, row_indices, column_indices, .. }: &Matrix, device: &Device) -> Result<Self> {
        // Where a GPU refuses an allocation, the host may grant it and kill the process.
        let bytes = rows.max(columns) * PLANNING_BYTES_A_ROW + row_indices.len() * PLANNING_BYTES_AN_ENTRY;
        memory::admit_on_host(bytes, "the pattern's copies and tables")?;
        let stream = device.stream()?;
        let (pattern, validation_us) =
            timed("Validating the pattern", || Pattern::coo(&stream, [*rows, *columns], row_indices, column_indices))?;
        Ok(Self { pattern, validation_us })
    }

    pub fn of_stack(matrices: &[Matrix], device: &Device) -> Result<Self> {
        let parts = matrices.iter().map(|matrix| Self::new(matrix, device)).collect::<Result<Vec<_>>>()?;
        let validation_us = parts.iter().map(|part| part.validation_us).sum();
        let patterns: Vec<_> = parts.into_iter().map(|part| part.pattern).collect();
        Ok(Self { pattern: Pattern::stack(&patterns)?, validation_us })
    }

    pub fn of_mask(shape: [usize; 2], mask: Mask, device: &Device) -> Result<Self> {
        let bytes = shape[0].saturating_add(shape[1]).saturating_mul(PLANNING_BYTES_A_MASKS_ROW);
        memory::admit_on_host(bytes, "the mask's tables")?;
        let (pattern, validation_us) = timed("Counting the mask's entries", || Pattern::mask(device, shape, mask))?;
        Ok(Self { pattern, validation_us })
    }

    /// Has `rank` analyse it, and unless this is a dry run has `build` make a plan, for tensors of so many `bytes`.
    pub fn plan<C: Candidate, P>(
        &self,
        options: &Options,
        bytes: usize,
        notes: &mut Vec<String>,
        rank: impl FnOnce() -> warpweft::Result<Ranking<C>>,
        build: impl FnOnce(&C) -> warpweft::Result<P>,
    ) -> Result<(report::Plan, Option<P>)> {
        let (device, validation_us) = (self.pattern.device(), self.validation_us);
        // The analysis takes time for every row, so tensors that cannot fit are refused before it.
        if !options.dry_run {
            memory::admit(device, bytes, 0)?;
        }
        let (mut ranking, analysis_us) = timed("Analysing the pattern", rank)?;
        ranking.best()?;
        let mut built = None;
        if !options.dry_run {
            tuning::tune(&mut ranking, options, device, bytes, notes)?;
            built = Some(timed("Planning", || build(ranking.best()?))?);
        }
        let (plan, building_us) = built.unzip();
        Ok((report::Plan::new(&ranking, Some(Planning { validation_us, analysis_us, building_us })), plan))
    }
}

/// The result of a step, and the microseconds that it took.
fn timed<R>(label: &str, step: impl FnOnce() -> warpweft::Result<R>) -> Result<(R, f64)> {
    let (_progress, start) = (Progress::spinner(label), Instant::now());
    Ok((step()?, microseconds(start.elapsed())))
}
