//! The launches of a planned pass, and the tables that they read.

use warpweft_kernels::instr::tma::TensorMap;
use warpweft_kernels::ops::sparse::attention::dropout::Dropout;
use warpweft_kernels::ops::sparse::attention::indexing::Structure;
use warpweft_kernels::ops::sparse::attention::{Params, Role, tiles};
use warpweft_kernels::ops::sparse::spmm;
use warpweft_kernels::ops::sparse::tile::SIDE;

use crate::prelude::*;
use crate::sparse::attention::families::{Lanes, Recipe, Sweep, elementwise_kernel, gathered_operands};
use crate::sparse::attention::problem::{Definition, Problem};
use crate::sparse::families::balance::{Launch, Spread};
use crate::sparse::families::row_sums::RowSums;
use crate::sparse::problem::segments::Cut;
use crate::sparse::problem::storage::{Matrices, ValueArray};
use crate::sparse::problem::tables::Tables;
use crate::{AttentionOperand, AttentionOperands};

#[derive(Clone, Debug)]
pub(super) struct Work {
    pub tables: Tables,
    stages: Vec<Stage>,
    /// Those of the recipe's sweeps with tiles.
    tiled: Vec<Stage>,
}

/// The launches of one [`Sweep`].
#[derive(Clone, Debug)]
struct Stage {
    sweep: Sweep,
    cut: Arc<Cut>,
    /// The launch over the tiles, without its common parameters and its maps.
    tiles: Option<(&'static Entry, Grid, tiles::Params)>,
    /// The columns of the entries that it gathers.
    sources: Global<u32>,
    structure: Structure,
    /// The launch over the segments of entries.
    gather: Launch,
    /// The same for a run that has no bias, and stores neither the weights nor the bias's gradient.
    plain_gather: Launch,
    follow_up: FollowUp,
}

#[derive(Clone, Debug)]
enum FollowUp {
    Forward {
        merge: Launch,
        weights: Launch,
    },
    /// Adds up the partials of dQ.
    QueryGradient(RowSums),
    /// Adds up those of dK and of dV.
    KeyValueGradients(Box<RowSums<[spmm::Params; 2]>>),
}

impl Work {
    pub fn new(problem: &Problem, recipe: &Recipe, target: &Target) -> Result<Self> {
        let mut tables = Tables::default();
        let mut stages = |sweeps: &[Sweep]| {
            sweeps
                .iter()
                .map(|sweep| Stage::new(problem, recipe.lanes, sweep, &mut tables, target))
                .collect::<Result<_>>()
        };
        Ok(Self { stages: stages(&recipe.sweeps)?, tiled: stages(&recipe.tiled)?, tables })
    }

    /// Every kernel that a run may launch.
    pub fn kernels(&self) -> Vec<&'static Entry> {
        let of_stage = |Stage { sweep, gather, plain_gather, follow_up, .. }: &Stage| {
            let later = match follow_up {
                FollowUp::Forward { merge, weights } => [merge.kernel(), weights.kernel()],
                FollowUp::QueryGradient(sums) => [sums.kernel(), None],
                FollowUp::KeyValueGradients(sums) => [sums.kernel(), None],
            };
            let tiles = sweep.tiles.as_ref().map(|(tiles, _)| tiles.entry);
            [tiles, gather.kernel(), plain_gather.kernel()].into_iter().chain(later)
        };
        self.stages.iter().chain(&self.tiled).flat_map(of_stage).flatten().collect()
    }

    /// # Safety
    ///
    /// The operands are those of the `problem` that it was made for, and meet the contract of a raw run.
    pub unsafe fn enqueue(&self, queue: &Queue<'_>, problem: &Problem, operands: &AttentionOperands) -> Result<()> {
        let is_plain = [operands.bias, operands.bias_gradient, operands.weights] == [0; 3];
        for stage in if is_plain && !self.tiled.is_empty() { &self.tiled } else { &self.stages } {
            let params = stage.params(problem, operands);
            let of_gradient = |side: usize, sums: spmm::Params| {
                let (output, partials) = (params.gradients[side], params.partials[side].cast());
                spmm::Params { output, partials, alpha: Scalar::new(1.0, problem.dtype()), ..sums }
            };
            // SAFETY: the caller's contract. The tables come from the validated pattern, and the workspace has room for
            // the partials that the first launches leave for the others.
            unsafe {
                if let Some((entry, grid, tiles)) = stage.tiles {
                    let maps =
                        if entry.tier == Tier::Sm90a { stage.maps(queue, problem, &params)? } else { tiles.maps };
                    queue.launch(entry, grid, &tiles::Params { maps, common: params, ..tiles })?;
                }
                if is_plain { stage.plain_gather } else { stage.gather }.enqueue(queue, &params)?;
                match &stage.follow_up {
                    FollowUp::Forward { merge, weights } => {
                        merge.enqueue(queue, &Params { work: merge.work, ..params })?;
                        if operands.weights != 0 {
                            weights.enqueue(queue, &params)?;
                        }
                    }
                    FollowUp::QueryGradient(sums) => sums.enqueue(queue, &of_gradient(0, sums.params))?,
                    FollowUp::KeyValueGradients(sums) => {
                        sums.enqueue(queue, &[0, 1].map(|side| of_gradient(side, sums.params[side])))?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Stage {
    fn new(problem: &Problem, lanes: Lanes, sweep: &Sweep, tables: &mut Tables, target: &Target) -> Result<Self> {
        let (cut, sources, tiles) = match &sweep.tiles {
            None => {
                tables.keep(&sweep.rows.positions);
                (sweep.rows.cut(sweep.length)?, &sweep.rows.sources, None)
            }
            Some((tiles, spec)) => {
                let [rows, columns] = problem.pattern.shape();
                let sides = if sweep.role == Role::KeyValueGradients { [columns, rows] } else { [rows, columns] };
                let (work, grid, cut) = tiles.cut(sweep.length, sides, tables)?;
                let params = tiles::Params { work, masks: tables.share(&tiles.tiling.masks), ..Zeroable::zeroed() };
                let grid = Grid { shared_bytes: spec.shared_bytes, ..grid };
                (Arc::new(cut), &tiles.tiling.sources, Some((tiles.entry, grid, params)))
            }
        };
        for table in [&cut.segments, &cut.pieces, &cut.cut_rows] {
            tables.keep(table);
        }
        let (spread, dtype) = (Spread::new(sweep.heads, lanes.count), problem.dtype());
        let in_own_heads = |gradient: AttentionOperand| {
            let all @ Matrices { sizes: [_, rows, depth], .. } = problem.dense[gradient as usize];
            Matrices { sizes: [sweep.heads.into(), rows, depth], ..all }
        };
        let follow_up = match sweep.role {
            Role::Forward => {
                let by_element = Spread::new(sweep.heads, problem.definition.depths[1].next_power_of_two());
                FollowUp::Forward {
                    merge: by_element.over(&cut.cut_rows, elementwise_kernel(Role::Merge, dtype, false))?,
                    weights: spread
                        .over(&cut.segments, elementwise_kernel(Role::Weights, DType::F32, sweep.rows.is_implicit()))?,
                }
            }
            Role::QueryGradient => {
                let gradient = in_own_heads(AttentionOperand::QueryGradient);
                FollowUp::QueryGradient(RowSums::of_partials(&cut.cut_rows, &gradient, dtype, target)?)
            }
            _ => {
                let gradients = [AttentionOperand::KeyGradient, AttentionOperand::ValueGradient].map(in_own_heads);
                FollowUp::KeyValueGradients(RowSums::of_both_partials(&cut.cut_rows, &gradients, dtype, target)?.into())
            }
        };
        let gather = spread.over(&cut.segments, lanes.general_kernel(sweep))?;
        let plain_gather = spread.over(&cut.segments, lanes.kernel(sweep))?;
        let (sources, structure) = (tables.share(sources), sweep.rows.structure(tables));
        Ok(Self { sweep: sweep.clone(), cut, tiles, sources, structure, gather, plain_gather, follow_up })
    }

    /// Those of the gathered operands, in the heads of the sweep's part.
    fn maps(&self, queue: &Queue<'_>, problem: &Problem, params: &Params) -> Result<[TensorMap; 2]> {
        let heads = self.sweep.part.heads[usize::from(self.sweep.role != Role::KeyValueGradients)];
        let map = |side: usize| {
            let all @ Matrices { sizes: [_, rows, depth], .. } = gathered_operands(problem, self.sweep.role)[side];
            let own = Matrices { sizes: [heads.into(), rows, depth], ..all };
            queue.tensor_map(&own.map(SIDE), params.gathered[side].data.address())
        };
        Ok([map(0)?, map(1)?])
    }

    fn params(&self, problem: &Problem, operands: &AttentionOperands) -> Params {
        let Definition { heads: [heads, key_heads], depths, scale, negative_slope, dropout, .. } = problem.definition;
        let (Sweep { role, part, rows, offsets, .. }, addresses) = (&self.sweep, operands.addresses());
        let [q, k, v, output, dq, dk, dv, of_output] = std::array::from_fn(|i| {
            let (operand, first_head) = (&problem.dense[i], part.first_heads[usize::from(matches!(i % 4, 1 | 2))]);
            operand.at(addresses[i] + u64::from(first_head) * operand.strides[0] * operand.expected.size)
        });
        let values = |array: &ValueArray, address: u64| {
            array.at(if address == 0 { 0 } else { address + part.first_entry * array.strides[1] * array.expected.size })
        };
        let (own, gathered, gradients, by_entry) = match role {
            Role::Forward => ([q, of_output], [k, v], [dq; 2], operands.weights),
            Role::QueryGradient => ([q, of_output], [k, v], [dq; 2], operands.bias_gradient),
            _ => ([k, v], [q, of_output], [dk, dv], 0),
        };
        let seed = if dropout > 0.0 { operands.seed } else { 0 };
        let needs_positions = operands.bias != 0 || by_entry != 0 || seed != 0;
        Params {
            work: self.gather.work,
            own,
            gathered,
            gradients,
            output,
            bias: values(&problem.bias, operands.bias),
            by_entry: values(&problem.by_entry, by_entry),
            sources: self.sources,
            positions: Global::new(if needs_positions { rows.positions.buffer.address() } else { 0 }),
            pieces: self.cut.pieces.address(),
            log_sum_exp: Global::new(operands.log_sum_exp),
            statistics: Global::new(operands.workspace),
            partials: [0, 1].map(|side| Global::new(operands.workspace.wrapping_add(offsets[side]))),
            dropout: Dropout {
                seed: Global::new(seed),
                threshold: (dropout * 2f64.powi(32)) as u32,
                factor: if dropout < 1.0 { (1.0 - dropout).recip() as f32 } else { 0.0 },
            },
            depths,
            group: Divisor::new(heads.checked_div(key_heads).unwrap_or(1)),
            scale: scale as f32,
            additive: negative_slope.is_some().into(),
            negative_slope: negative_slope.unwrap_or(1.0) as f32,
            structure: Structure { needs_positions: needs_positions.into(), ..self.structure },
            first_head: part.first_heads[0],
            all_heads: heads,
        }
    }
}
