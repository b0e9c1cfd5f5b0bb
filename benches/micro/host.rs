//! What the host spends on a first call, on planning and on a run, for each pass of the peers' layers in each mode.
//!
//! A first call includes the driver's compiler only with `CUDA_CACHE_DISABLE=1`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use warpweft::{Conv, ConvOperands, ConvPlan, DType, Device, Layout, Pass, Precision, Result, Untyped};

const LAYERS: &str = include_str!("../peers/conv_shapes.csv");
const MODES: [(&str, DType, Layout, Precision); 4] = [
    ("bf16-nhwc", DType::Bf16, Layout::ChannelsLast, Precision::Full),
    ("bf16-nchw", DType::Bf16, Layout::ChannelsFirst, Precision::Full),
    ("tf32-nchw", DType::F32, Layout::ChannelsFirst, Precision::Tf32),
    ("f32-nchw", DType::F32, Layout::ChannelsFirst, Precision::Full),
];
/// More than any operand of those layers has.
const OPERAND_BYTES: usize = 1 << 30;
/// Few enough that the driver's queue never makes the host wait.
const RUNS: u32 = 64;
/// Each goes through all the cases. So a problem is not planned twice running, which no user does and the CPU's branch
/// predictors would flatter, and a disturbance spoils only one of a case's times.
const ROUNDS: usize = 7;

/// The times of one step, for each case that takes it.
#[derive(Default)]
struct Table<'a>(BTreeMap<&'a str, Vec<Duration>>);

impl<'a> Table<'a> {
    /// Records the time of one of so many `calls` in a row, and returns what the last gave.
    fn time<T>(&mut self, case: &'a str, calls: u32, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let result = (1..calls).try_fold(call()?, |_, _| call());
        let time = start.elapsed() / calls;
        self.0.entry(case).or_default().push(time);
        result
    }

    /// Summarises each case's median time.
    fn print(self, step: &str) {
        let median = |mut times: Vec<Duration>| {
            times.sort();
            times[times.len() / 2]
        };
        let mut times: Vec<_> = self.0.into_iter().map(|(case, times)| (median(times), case)).collect();
        times.sort();
        let [median, ninth_decile] = [5, 9].map(|tenths| times[times.len() * tenths / 10].0);
        println!("{step}: median {median:.2?}, 90% within {ninth_decile:.2?}, of {} cases; the slowest:", times.len());
        times.iter().rev().take(10).for_each(|(time, case)| println!("  {time:.2?} {case}"));
    }
}

fn main() -> Result<()> {
    let start = Instant::now();
    if Device::cuda_count()? == 0 {
        eprintln!("This benchmark times calls into the driver. There is no NVIDIA GPU, so it was not run.");
        return Ok(());
    }
    let device = Device::cuda(0)?;
    let stream = device.stream()?;
    println!("Starting the driver and opening {} took {:.0?}", device.name(), start.elapsed());
    let buffer = || stream.zeros::<warpweft::bf16>(OPERAND_BYTES / 2);
    let (input, filter, mut output, workspace) = (buffer()?, buffer()?, buffer()?, buffer()?);
    let mut operands = ConvOperands::new(input.address(), filter.address(), output.address());
    operands.workspace = workspace.address();
    // SAFETY: the buffers are distinct and long enough, and only this stream uses them.
    let run_raw = |plan: &ConvPlan<Untyped>| unsafe { plan.run_raw(stream.as_raw(), &operands) };
    let cases: Vec<_> = cases().collect();
    let [mut first_calls, mut planning, mut raw_runs, mut safe_runs]: [Table; 4] = Default::default();

    let mut plans = Vec::new();
    for (name, conv, pass, dtype) in &cases {
        let first_call = || {
            let plan = conv.plan_untyped(*pass, *dtype, *dtype, &device)?;
            run_raw(&plan).and_then(|()| stream.synchronize()).map(|()| plan)
        };
        plans.push((name, first_calls.time(name, 1, first_call)?));
    }
    first_calls.print("first call");

    for (name, conv, pass, dtype) in (0..ROUNDS).flat_map(|_| &cases) {
        planning.time(name, 1, || conv.plan_untyped(*pass, *dtype, *dtype, &device).map(drop))?;
    }
    planning.print("planning");

    // Every launch but the last leaves something in the workspace.
    plans.retain(|(_, plan)| plan.workspace_bytes() == 0);
    for (name, plan) in (0..ROUNDS).flat_map(|_| &plans) {
        raw_runs.time(name, RUNS, || run_raw(plan))?;
        stream.synchronize()?;
        if let Ok(plan) = plan.clone().typed() {
            safe_runs.time(name, RUNS, || plan.run(&stream, &input, &filter, &mut output))?;
            stream.synchronize()?;
        }
    }
    raw_runs.print("raw run, one kernel");
    safe_runs.print("safe run, one kernel");
    Ok(())
}

fn cases() -> impl Iterator<Item = (String, Conv, Pass, DType)> {
    LAYERS.lines().skip(1).flat_map(|line| {
        let (name, conv) = layer(line);
        MODES.into_iter().flat_map(move |(mode, dtype, layout, precision)| {
            let conv = conv.clone().layout(layout).precision(precision);
            [Pass::Forward, Pass::Data, Pass::Filter]
                .map(|pass| (format!("{name} {mode} {pass:?}"), conv.clone(), pass, dtype))
        })
    })
}

fn layer(line: &str) -> (&str, Conv) {
    let fields: Vec<_> = line.split(',').collect();
    let numbers = |field: &&str| field.split('x').map(|number| number.parse().expect("a size")).collect();
    let [n, c, k, input, taps, stride, padding, dilation, groups]: [Vec<usize>; 9] =
        fields[2..].iter().map(numbers).collect::<Vec<_>>().try_into().expect("a layer has nine sizes");
    let conv = Conv::new([&[n[0], c[0]], &input[..]].concat(), [&[k[0], c[0] / groups[0]], &taps[..]].concat());
    (fields[1], conv.stride(stride).padding(padding).dilation(dilation).groups(groups[0]))
}
