//! Attention's recipes. They differ in how lanes share a row, in how long rows are cut, and in whether dense tiles go to
//! the tensor cores.

use warpweft_kernels::ops::sparse::attention::{Role, Spec, TileSpec};
use warpweft_kernels::ops::sparse::tile::SIDE;
use warpweft_kernels::table::{Row, attention::ROWS};

use super::problem::{Part, Problem};
use crate::families::search::{Cost, Search};
use crate::prelude::*;
use crate::sparse::families::balance::{MAX_CHAIN, MIN_SEGMENT, fitting_length, length_for_serial_merge};
use crate::sparse::families::tile_work::{MOST_TILES, Tiles};
use crate::sparse::problem::rows::Rows;
use crate::sparse::problem::storage::Matrices;
use crate::sparse::problem::tiling::Contents;
use crate::{Algorithm, AttentionOperand, AttentionPass};

/// The name under which the tile kernels decline together.
const TILES: &str = "attention_tiles";
/// One number for all kernels, so that the forward and the backward pass cut the rows alike and share their tables.
const THREADS_A_MULTIPROCESSOR: f64 = 512.0;
/// Past so many waves of those threads, the kernels with the fewest entries in flight are the fastest, on an H200.
const MANY_WAVES: f64 = 3.0;
/// The factors of the default length of segments that tuning tries.
const STRETCHES: [f64; 5] = [1.0, 0.25, 0.5, 2.0, 4.0];

/// The launches of a run.
#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    pub lanes: Lanes,
    /// For each pattern in turn: over the rows and, backward, then over the columns.
    pub sweeps: Vec<Sweep>,
    /// The same with tiles where there are any, perhaps for a few heads at a time, or none. A run that has a bias or a result
    /// by entry takes the others.
    pub tiled: Vec<Sweep>,
}

/// How a subwarp shares a row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lanes {
    pub count: u32,
    /// That of the forward kernel with their loads.
    spec: Spec,
    /// Whether scores are dot products and there is no dropout, so that a run without optional operands is plain.
    may_be_plain: bool,
}

/// A launch over all rows or columns, and those that finish the ones that it cuts.
#[derive(Clone, Debug)]
pub(crate) struct Sweep {
    pub role: Role,
    pub part: Part,
    pub rows: Arc<Rows>,
    /// Those of the part.
    pub heads: u32,
    /// The most entries in a segment.
    pub length: u32,
    slots: u64,
    /// Whether it has more than [`MANY_WAVES`].
    has_many_waves: bool,
    /// Where the partials of both results start in the workspace, after the statistics, and where they end.
    pub offsets: [u64; 3],
    pub tiles: Option<(Tiles, TileSpec)>,
}

pub(super) fn search(problem: &Problem, target: &Target, search: &mut Search<Recipe>) -> Result<()> {
    let roles: &[Role] = match problem.pass {
        AttentionPass::Forward => &[Role::Forward],
        AttentionPass::Backward => &[Role::QueryGradient, Role::KeyValueGradients],
    };
    let (mut analyses, limit) = (Vec::new(), search.limit_bytes());
    for (part, &role) in problem.parts().flat_map(|part| std::iter::repeat(part).zip(roles)) {
        analyses.push((Rows::unexpanded(&part.pattern, role == Role::KeyValueGradients)?, part, role));
    }
    let mut gathers = Lanes::all(problem).flat_map(|lanes| STRETCHES.map(|stretch| (lanes, stretch))).map(|choice| {
        let sweeps = analyses.iter().map(|analysis| Sweep::new(problem, analysis.clone(), choice, target, limit));
        Ok::<_, Error>(Recipe { lanes: choice.0, sweeps: sweeps.collect::<Result<_>>()?, tiled: Vec::new() })
    });
    let default = gathers.next().expect("some lanes suit any operands")?;

    if search.admits("attention", Algorithm::Gather) {
        let mut offered = Vec::new();
        let others = gathers.take(if search.is_thorough() { usize::MAX } else { 0 });
        for recipe in [Ok(default.clone())].into_iter().chain(others) {
            let recipe = recipe?;
            if !offered.contains(&recipe.to_string()) {
                offered.push(recipe.to_string());
                recipe.offer(target, search);
            }
        }
    }
    if search.admits(TILES, Algorithm::Tiles) {
        match (default.lanes.tile_depth(problem, target), fewest_rounds(problem, &default.sweeps, limit)?) {
            (Err(reason), _) => search.refuse(TILES, reason),
            (_, Err(bytes)) => search.refuse(
                TILES,
                format_args!("its long rows need at least {bytes} bytes of workspace, and the limit is {limit}"),
            ),
            (Ok(depth), Ok(rounds)) => {
                let mut tiled = Vec::new();
                for sweeps in default.sweeps.chunks(roles.len()) {
                    for part in sweeps[0].part.in_rounds(rounds) {
                        for sweep in sweeps {
                            let sweep = sweep.for_part(problem, part.clone());
                            tiled.push(sweep.tiled(problem, default.lanes, depth, target, limit)?);
                        }
                    }
                }
                if tiled.iter().any(|sweep| sweep.tiles.is_some()) {
                    Recipe { tiled, ..default }.offer(target, search);
                } else {
                    search.refuse(TILES, "the entries are too scattered for any tile, or the tiles too many");
                }
            }
        }
    }
    Ok(())
}

/// The fewest rounds in which tiles can take a pattern's heads within the limit, or else the bytes that one key head needs. A
/// long causal mask has gigabytes of tiles, so this goes by the rows' lengths alone.
fn fewest_rounds(problem: &Problem, sweeps: &[Sweep], limit_bytes: u64) -> Result<Result<u32, u64>> {
    let slots = sweeps.iter().map(|sweep| sweep.rows.slots(most_tiles(problem) * SIDE)).collect::<Result<Vec<_>>>()?;
    let bytes = |rounds: u32| {
        let each = sweeps.iter().zip(&slots).map(|(it, &slots)| offsets(problem, it.role, it.heads / rounds, slots)[2]);
        each.fold(0, u64::max)
    };
    let key_heads = problem.definition.part_heads[1].max(1);
    if bytes(key_heads) > limit_bytes {
        return Ok(Err(bytes(key_heads)));
    }
    let fits = |&rounds: &u32| key_heads.is_multiple_of(rounds) && bytes(rounds) <= limit_bytes;
    Ok(Ok((1..key_heads).find(fits).unwrap_or(key_heads)))
}

impl Recipe {
    /// The sweeps of a run that has no bias and no result by entry.
    fn plain_sweeps(&self) -> &[Sweep] {
        if self.tiled.is_empty() { &self.sweeps } else { &self.tiled }
    }

    /// Describes the `sweeps` of one pattern.
    fn describe(&self, sweeps: &[Sweep], f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tiles: Vec<_> = sweeps.iter().filter_map(|sweep| Some(&sweep.tiles.as_ref()?.0)).collect();
        if let Some(first) = tiles.first() {
            let (names, [count, entries]) = (tiles.iter().map(|it| it.entry.name), first.tiling.counts());
            write!(f, "{}: {count} tiles, and {entries} entries by ", names.collect::<Vec<_>>().join(", "))?;
        }
        let names: Vec<_> = sweeps.iter().map(|sweep| self.lanes.kernel(sweep).name).collect();
        write!(f, "{}: subwarps of {}", names.join(", "), self.lanes.count)?;
        sweeps.iter().zip(["rows", "columns"]).try_for_each(|(sweep, lines)| match sweep.slots {
            0 => write!(f, ", whole {lines}"),
            _ => write!(f, ", {lines} in segments of {}", sweep.length),
        })
    }

    fn offer(self, target: &Target, search: &mut Search<Self>) {
        let us = self.plain_sweeps().iter().map(|sweep| sweep.estimate_us(self.lanes, target)).sum();
        let bytes = self.sweeps.iter().chain(&self.tiled).map(|sweep| sweep.offsets[2]).fold(0, u64::max);
        search.offer(Cost { us, bytes }, self);
    }
}

/// The workspace that every recipe needs: backward, two statistics for each row and head.
pub(super) fn fixed_workspace_bytes(problem: &Problem) -> u64 {
    if problem.pass == AttentionPass::Backward { 8 * problem.head_rows() } else { 0 }
}

/// The operands whose rows a launch in this `role` gathers.
pub(super) fn gathered_operands(problem: &Problem, role: Role) -> [Matrices; 2] {
    use AttentionOperand::{Key, OutputGradient, Query, Value};
    if role == Role::KeyValueGradients { [Query, OutputGradient] } else { [Key, Value] }
        .map(|it| problem.dense[it as usize])
}

/// The kernel for a role that reads rows one element at a time.
pub(super) fn elementwise_kernel(role: Role, dtype: DType, is_implicit: bool) -> &'static Entry {
    entry_for(ROWS, |&spec| {
        spec == Spec { role, dtype, elements: 1, loads: 1, batch: 1, tile: None, is_implicit, is_plain: false }
    })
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
        let may_be_plain = problem.definition.negative_slope.is_none() && problem.definition.dropout == 0.0;
        let specs = ROWS.iter().map(|row| row.spec).filter(|spec| !spec.is_implicit && !spec.is_plain);
        let specs = specs.filter(move |spec| spec.role == Role::Forward && spec.dtype == dtype && spec.tile.is_none());
        specs.filter(move |spec| spec.elements == 1 || in_vectors).filter_map(move |spec| {
            let depth = key_depth.max(value_depth);
            // A lane that loaded a short row alone would take a cycle of the cache for each element.
            let count =
                depth.div_ceil(spec.elements * spec.loads).max(if spec.elements == 1 { depth.min(4) } else { 1 });
            (count <= LANES).then_some(Self { count: count.next_power_of_two(), spec, may_be_plain })
        })
    }

    /// The depth of the tile kernels that can run beside these lanes, or why there are none.
    fn tile_depth(&self, problem: &Problem, target: &Target) -> Result<u32, String> {
        let (definition, dtype) = (problem.definition, problem.dtype());
        let needed = definition.depths[0].max(definition.depths[1]);
        let depths = ROWS.iter().filter(|row| row.spec.dtype == dtype).filter_map(|row| Some(row.spec.tile?.depth));
        let depth = depths.filter(|&depth| depth >= needed).min();
        let depth = depth.ok_or_else(|| format!("none of its kernels takes {dtype} at a depth of {needed}"))?;
        target.admit(Tier::Sm80)?;
        problem.pattern.admit_tiles()?;
        if !self.may_be_plain {
            Err("it has neither an additive score nor dropout".into())
        } else if self.spec.elements == 1 {
            Err("the rows of some operand are not contiguous, aligned and a multiple of 16 bytes long".into())
        } else {
            Ok(depth)
        }
    }

    /// The kernel that gathers in a run that has no bias and no result by entry. Where threads wait for room on the device,
    /// more of them hide memory's latency better than more entries in flight do.
    pub fn kernel(&self, sweep: &Sweep) -> &'static Entry {
        let plain = self.rows(sweep, true).filter(|_| self.may_be_plain);
        let batch = |row: &&Row<Spec>| row.spec.batch;
        let best = if sweep.has_many_waves { plain.min_by_key(batch) } else { plain.max_by_key(batch) };
        best.map_or_else(|| self.general_kernel(sweep), |row| &row.entry)
    }

    /// The one that takes any run.
    pub fn general_kernel(&self, sweep: &Sweep) -> &'static Entry {
        &self.rows(sweep, false).next().expect("each role has the same loads").entry
    }

    /// The rows for a sweep that have these lanes' loads.
    fn rows(&self, sweep: &Sweep, is_plain: bool) -> impl Iterator<Item = &'static Row<Spec>> + use<> {
        let wanted = Spec { role: sweep.role, is_implicit: sweep.rows.is_implicit(), is_plain, ..self.spec };
        ROWS.iter().filter(move |row| Spec { batch: wanted.batch, ..row.spec } == wanted)
    }
}

impl Sweep {
    fn new(
        problem: &Problem,
        (rows, part, role): (Arc<Rows>, Part, Role),
        (lanes, stretch): (Lanes, f64),
        target: &Target,
        limit_bytes: u64,
    ) -> Result<Self> {
        let heads = part.heads[usize::from(role == Role::KeyValueGradients)];
        let length = segment_length(&rows, share(part.pattern.len(), heads, lanes, target), stretch);
        // Without heads any number of slots would fit, and a mask's segments might fill the device's memory.
        let fits = |slots| slots < u32::MAX.into() && offsets(problem, role, heads.max(1), slots)[2] <= limit_bytes;
        let (length, slots) = fitting_length(&rows, length, fits)?;
        let items = part.pattern.shape()[usize::from(role == Role::KeyValueGradients)] + slots as usize;
        let has_many_waves = share(items, heads, lanes, target) > MANY_WAVES;
        Ok(Self {
            role,
            part,
            rows,
            heads,
            length,
            slots,
            has_many_waves,
            offsets: offsets(problem, role, heads, slots),
            tiles: None,
        })
    }

    /// The same over a `part` that has some of its heads.
    fn for_part(&self, problem: &Problem, part: Part) -> Self {
        let heads = part.heads[usize::from(self.role == Role::KeyValueGradients)];
        Self { part, heads, offsets: offsets(problem, self.role, heads, self.slots), ..self.clone() }
    }

    /// The same with its dense tiles on the kernel for this `depth`, if it has any and one launch can take them.
    fn tiled(&self, problem: &Problem, lanes: Lanes, depth: u32, target: &Target, limit_bytes: u64) -> Result<Self> {
        let has_maps = gathered_operands(problem, self.role).iter().all(Matrices::is_mappable);
        let tier = if has_maps && target.admit(Tier::Sm90a).is_ok() { Tier::Sm90a } else { Tier::Sm80 };
        let mut rows = ROWS
            .iter()
            .filter(|row| (row.entry.tier, row.spec.role, row.spec.dtype) == (tier, self.role, problem.dtype()));
        let (entry, spec) = rows
            .find_map(|row| Some((&row.entry, row.spec.tile.filter(|tile| tile.depth == depth)?)))
            .expect("each tier has the same depths");
        let tiles =
            self.rows.tiling(Contents::Entries)?.and_then(|it| Tiles::new(entry, it, self.heads.into(), target));
        let Some(tiles) = tiles else { return Ok(self.clone()) };
        let length =
            segment_length(&self.rows, share(tiles.tiling.counts()[1] as usize, self.heads, lanes, target), 1.0);
        let offsets = |slots| offsets(problem, self.role, self.heads, slots);
        let (tiles, length, slots) =
            tiles.fitted(length, most_tiles(problem), |slots| offsets(slots)[2] <= limit_bytes)?;
        Ok(Self { length, slots, offsets: offsets(slots), tiles: Some((tiles, spec)), ..self.clone() })
    }

    /// A rough time, which is not fitted: it borrows the rates of SDDMM's gather kernel, and the tensor cores' peak.
    fn estimate_us(&self, lanes: Lanes, target: &Target) -> f64 {
        let (fit, Spec { loads, .. }) = (&target.calibration.sddmm_gather, lanes.spec);
        let passes = f64::from(self.part.heads[0] / self.heads.max(1));
        let entry_bytes = THREADS_A_MULTIPROCESSOR * f64::from(2 * loads) * VECTOR_BYTES as f64;
        let entry_us = passes * entry_bytes / (fit.bytes_per_cycle * target.cycles_per_us);
        let gathered =
            self.tiles.as_ref().map_or(self.part.pattern.len(), |(tiles, _)| tiles.tiling.counts()[1] as usize);
        let longest = gathered.min(self.rows.longest as usize) as u32;
        let entries = share(gathered, self.heads, lanes, target).max(f64::from(self.length.min(longest)) / 2.0);
        let partials_us = 2.0 * (self.offsets[2] - self.offsets[0]) as f64 / target.bytes_per_us;
        let merge_us = fit.launch_us + partials_us + f64::from(longest / self.length / 16) * fit.load_us;
        let tiles_us = |(tiles, spec): &(Tiles, TileSpec)| {
            fit.launch_us + passes * tiles.busy_us(tile_cycles(self.role, spec.depth, target), target)
        };
        (if gathered > 0 || self.tiles.is_none() { fit.launch_us + entries * entry_us } else { 0.0 })
            + if self.slots > 0 { merge_us } else { 0.0 }
            + self.tiles.as_ref().map_or(0.0, tiles_us)
    }
}

/// The longest segment of tiles. bf16 rounds weights and results eight times as coarsely as f16, which hides as much more drift.
fn most_tiles(problem: &Problem) -> u32 {
    MOST_TILES * if problem.dtype() == DType::Bf16 { 8 } else { 1 }
}

/// The cycles of a tile's products in a `role`, on a kernel of this `depth`.
fn tile_cycles(role: Role, depth: u32, target: &Target) -> f64 {
    /// Reading a tile from shared memory, and its exponentials, each take about as long as its products.
    const SHARE_OF_PEAK: f64 = 0.5;
    let products = match role {
        Role::Forward => 2,
        Role::QueryGradient => 3,
        _ => 4,
    };
    f64::from(SIDE * SIDE * depth * products) / (SHARE_OF_PEAK * target.rates.tensor_16_bit)
}

/// Where the partials of both results start in the workspace and where they end, for so many `slots` in each head.
fn offsets(problem: &Problem, role: Role, heads: u32, slots: u64) -> [u64; 3] {
    let [key_bytes, value_bytes] = problem.definition.depths.map(|depth| 4 * u64::from(depth));
    let slot_bytes = match role {
        Role::Forward => [8, 0, value_bytes],
        Role::QueryGradient => [0, key_bytes, 0],
        _ => [0, key_bytes, value_bytes],
    };
    let mut end = fixed_workspace_bytes(problem);
    slot_bytes.map(|bytes| {
        // No memory is as large as this bound, which keeps the sums from overflowing.
        end += slots.saturating_mul(u64::from(heads) * bytes).min(1 << 60);
        end = if slots == 0 { end } else { end.next_multiple_of(VECTOR_BYTES) };
        end
    })
}

/// The length to cut rows to for a thread's `share` of entries, times a `stretch`.
fn segment_length(rows: &Rows, share: f64, stretch: f64) -> u32 {
    // Where threads have thousands of entries each, longer segments balance as well and leave fewer partials.
    let length = f64::from(length_for_serial_merge(rows, share)).max(share / 8.0) * stretch;
    (length as u32).clamp(MIN_SEGMENT, MAX_CHAIN).next_multiple_of(4)
}

/// The part of so many `entries` that each of the device's threads would go over if all had the same number.
fn share(entries: usize, heads: u32, lanes: Lanes, target: &Target) -> f64 {
    let terms = entries as f64 * f64::from(heads) * f64::from(lanes.count);
    terms / (THREADS_A_MULTIPROCESSOR * f64::from(target.multiprocessors))
}

impl fmt::Display for Recipe {
    /// The patterns of a stack that are treated alike are described once.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut descriptions = Vec::new();
        for sweeps in self.plain_sweeps().chunk_by(|_, next| next.role == Role::KeyValueGradients) {
            let description = fmt::from_fn(|f| self.describe(sweeps, f)).to_string();
            if !descriptions.contains(&description) {
                descriptions.push(description);
            }
        }
        f.write_str(&descriptions.join("; "))
    }
}
