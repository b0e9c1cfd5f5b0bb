//! Recipes for the kernel of small pointwise layers.

use warpweft_kernels::ops::conv::gemv::{BATCH, Params, SHARED_BYTES, THREADS};
use warpweft_kernels::table::conv_gemv::ROWS;

use crate::conv::families::gemm::{self, OutputPath, destination};
use crate::conv::families::prelude::*;

/// It loads both factors of every product, so it cannot win with more than this.
const MAX_PRODUCTS: f64 = (1 << 24) as f64;
/// The most products that a thread adds in one chain.
const MAX_CHAIN: u64 = 1024;

pub(super) fn search(request @ &Request { problem, target, .. }: &Request, search: &mut Search) -> Result<(), String> {
    let is_small = problem.products() <= MAX_PRODUCTS;
    decline_unless!(is_small, "there are over {MAX_PRODUCTS} products");
    let gemm = request.gemm()?;
    let matrices = Matrices::of(gemm).ok_or("the layer is not one product of two matrices under 2 GiB")?;
    let mut options = search.draft();
    for split_bits in 0..=THREADS.ilog2().min(matrices.terms.next_power_of_two().ilog2()) {
        for is_along_k in [false, true].into_iter().take(if split_bits == 0 { 1 } else { 2 }) {
            let threads = Threads { split_bits, is_along_k };
            if matrices.terms >> split_bits <= MAX_CHAIN / u64::from(gemm.chain_divisor) {
                options.offer(Cost::of_us(matrices.estimate_us(threads, target)), threads);
            }
        }
    }
    let is_built = search.adopt(options, |threads| recipe(gemm, &matrices, threads, target));
    decline_unless!(is_built, "its dot products are too long");
    Ok(())
}

/// How a block's threads share out its results.
#[derive(Clone, Copy, Debug)]
struct Threads {
    split_bits: u32,
    is_along_k: bool,
}

/// A GEMM whose operands each have two strides.
struct Matrices {
    /// The rows and the columns.
    sizes: [u64; 2],
    terms: u64,
    /// As [`Params::strides`].
    strides: [[i32; 2]; 2],
    /// Whether the result's rows lie closer together than its columns, or it has only one column.
    is_along_m: bool,
}

impl Matrices {
    fn of(gemm: &Gemm) -> Option<Self> {
        let is_pointwise = gemm.rank() == 1 && gemm.dims[0].is_pointwise();
        (is_pointwise && gemm.groups == 1 && gemm.images() == 1).then_some(())?;
        let [[m, a_k], [n, b_k], [result_m, result_n]] = match gemm.pass {
            Pass::Filter => [[CHANNEL, WIDTH], [CHANNEL, WIDTH], [CHANNEL, OUTER]],
            _ => [[WIDTH, CHANNEL], [OUTER, CHANNEL], [WIDTH, CHANNEL]],
        };
        let bytes = |view: &View, axis: usize| i32::try_from(view.strides[axis] * view.element_bytes).ok();
        let (a, b, result, sizes) = (&gemm.a, &gemm.b, &gemm.result, [gemm.a.sizes[m], gemm.columns()]);
        Some(Self {
            sizes,
            terms: a.sizes[a_k],
            strides: [[bytes(a, m)?, bytes(a, a_k)?], [bytes(b, n)?, bytes(b, b_k)?]],
            is_along_m: sizes[1] == 1 || (sizes[0] > 1 && result.strides[result_m] < result.strides[result_n]),
        })
    }

    fn blocks(&self, threads: Threads) -> u64 {
        (self.sizes[0] * self.sizes[1]).div_ceil((THREADS >> threads.split_bits).into())
    }

    /// A multiprocessor waits for each round of loads, and its L1 looks up each cache line that a warp touches.
    fn estimate_us(&self, threads @ Threads { split_bits, is_along_k }: Threads, target: &Target) -> f64 {
        let fit = &target.calibration.gemv;
        let (splits, inner) = (1 << split_bits, usize::from(!self.is_along_m));
        let term_lanes = if is_along_k { splits.min(LANES) } else { (LANES * splits).div_ceil(THREADS) };
        let result_lanes = f64::from(LANES / term_lanes);
        let inner_lanes = result_lanes.min(self.sizes[inner] as f64);
        let lines = |lanes: f64, stride: i32| 1.0 + (lanes - 1.0) * (f64::from(stride) / LINE_BYTES as f64).min(1.0);
        let load_lines = |i: usize| {
            let lanes = if i == inner { inner_lanes } else { (result_lanes / inner_lanes).min(self.sizes[i] as f64) };
            lines(lanes, self.strides[i][0]) * lines(term_lanes.into(), self.strides[i][1])
        };

        let (loads, blocks) = (self.terms.div_ceil(splits.into()), self.blocks(threads));
        let rounds = loads.div_ceil(BATCH.into()) as f64;
        let warps = blocks.div_ceil(target.multiprocessors.into()) as f64 * f64::from(THREADS / LANES);
        let each = fit.warp_cycles + loads as f64 * (load_lines(0) + load_lines(1)) * fit.line_cycles;
        let reduction = f64::from(split_bits) * fit.halving_cycles;
        fit.launch_us + (rounds * fit.round_cycles + warps * each + reduction) / target.cycles_per_us
    }
}

fn recipe(gemm: &Arc<Gemm>, matrices: &Matrices, threads: Threads, target: &Target) -> Option<Recipe> {
    let (&Matrices { sizes, terms, strides, is_along_m }, Threads { split_bits, is_along_k }) = (matrices, threads);
    let params = Params {
        destination: destination(gemm, sizes[0], 1)?,
        strides,
        terms: terms as u32,
        results: (sizes[0] * sizes[1]) as u32,
        inner: divisor(sizes[usize::from(!is_along_m)]),
        is_along_m: is_along_m.into(),
        split_bits,
        is_along_k: is_along_k.into(),
        ..Params::zeroed()
    };
    let entry = target.entry_for(ROWS, |&dtype| dtype == gemm.dtype);
    let lanes = if is_along_k { "terms" } else { "results" };
    let description = format!("{}: {} threads a result, lanes across {lanes}", entry.name, 1 << split_bits);
    let launch = (entry, Grid { shared_bytes: SHARED_BYTES, ..Grid::of(matrices.blocks(threads) as u32) });
    Some(gemm::recipe(Algorithm::Direct, &description, gemm, OutputPath::packed(gemm, None), launch, move |_, run| {
        let mut params = Params { operands: [run.a, run.b].map(Global::new), ..params };
        params.destination.epilogue = run.destination.epilogue;
        Ok(params)
    }))
}
