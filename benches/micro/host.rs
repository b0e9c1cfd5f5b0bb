//! What the host spends on a first call, on planning and on a run, for each pass of the peers' layers in each mode.
//!
//! A first call includes the driver's compiler only with `CUDA_CACHE_DISABLE=1`.

use std::time::{Duration, Instant};

use warpweft::{Conv, ConvOperands, DType, Device, Layout, Pass, Precision, Result};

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
const REPEATS: usize = 5;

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

    let mut tables =
        ["first call", "planning", "raw run, one kernel", "safe run, one kernel"].map(|title| (title, Vec::new()));
    for (name, conv, pass, dtype) in cases() {
        let mut record = |table: usize, time| tables[table].1.push((time, name.clone()));
        let start = Instant::now();
        let plan = conv.plan_untyped(pass, dtype, dtype, &device)?;
        // SAFETY: the buffers are distinct and long enough, and only this stream uses them.
        let raw_run = || unsafe { plan.run_raw(stream.as_raw(), &operands) };
        raw_run().and_then(|()| stream.synchronize())?;
        record(0, start.elapsed());
        record(1, median(1, || conv.plan_untyped(pass, dtype, dtype, &device).map(drop), || Ok(()))?);
        // Every launch but the last leaves something in the workspace.
        if plan.workspace_bytes() == 0 {
            record(2, median(RUNS, raw_run, || stream.synchronize())?);
            if let Ok(plan) = plan.clone().typed() {
                record(3, median(RUNS, || plan.run(&stream, &input, &filter, &mut output), || stream.synchronize())?);
            }
        }
    }
    for (title, mut times) in tables {
        times.sort();
        let [median, ninth_decile] = [5, 9].map(|tenths| times[times.len() * tenths / 10].0);
        println!("{title}: median {median:.1?}, 90% within {ninth_decile:.1?}, of {} cases; the slowest:", times.len());
        times.iter().rev().take(5).for_each(|(time, name)| println!("  {time:.1?} {name}"));
    }
    Ok(())
}

/// The time of one of so many `calls` in a row. Each row is followed by `settle`, which is not timed.
fn median(calls: u32, mut call: impl FnMut() -> Result<()>, settle: impl Fn() -> Result<()>) -> Result<Duration> {
    let mut times = [Duration::ZERO; REPEATS];
    for time in &mut times {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        *time = start.elapsed() / calls;
        settle()?;
    }
    times.sort();
    Ok(times[REPEATS / 2])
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
