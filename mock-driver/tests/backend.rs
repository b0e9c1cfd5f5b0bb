//! The CUDA back end on the mock's GPUs. `test.sh` runs this under several drivers.

mod support;

use std::time::Duration;
use std::{ptr, thread};

use warpweft::{Conv, ConvOperands, DType, Device, Element, Error, Layout, Pass, Pattern, RawStream, Sddmm, Tier, f16};

use self::support::call;

const ILLEGAL_ADDRESS: u32 = 700;
const CONTEXT_IS_DESTROYED: u32 = 709;

const TOO_OLD: usize = 2;
// Each of these GPUs belongs to one test.
const SPARE: usize = 11;
const TO_RESET: usize = 12;
const TO_FAULT: usize = 13;
const OPENED_LATE: usize = 14;

/// Plans and launches each pass of a dense layer and a depthwise one.
fn exercise<T: Element>(device: &Device) {
    let stream = device.stream().unwrap();
    let (operand, mut result) = (stream.zeros::<T>(1 << 18).unwrap(), device.stream().unwrap().zeros(1 << 18).unwrap());
    let dense = Conv::new([2, 128, 28, 28], [128, 128, 3, 3]);
    for conv in [dense.clone().layout(Layout::ChannelsLast), dense, Conv::new([2, 8, 9, 9], [8, 1, 3, 3]).groups(8)] {
        for pass in [Pass::Forward, Pass::Data, Pass::Filter] {
            let plan = conv.plan_untyped(pass, T::DTYPE, T::DTYPE, device).unwrap().typed::<T>().unwrap();
            plan.run(&stream, &operand, &operand, &mut result).unwrap_or_else(|error| panic!("{error} on {device}"));
        }
    }
    stream.download_pinned(&result, &mut stream.pinned(1 << 18).unwrap()).unwrap();
}

#[test]
fn each_gpu_runs_the_best_tier_that_it_and_the_driver_have() {
    for ordinal in (0..SPARE).filter(|&ordinal| ordinal != TOO_OLD) {
        let device = Device::cuda(ordinal).unwrap();
        let best = match device.arch().capability() {
            (7, ..5) => Tier::Sm70,
            (7, _) => Tier::Sm75,
            (9, 0) => Tier::Sm90a,
            _ => Tier::Sm80,
        };
        let is_disabled =
            |tier: Tier| device.limitations().iter().any(|it| it.starts_with(&format!("the {tier} kernels")));
        assert_eq!(
            Some(device.tier()),
            [Tier::Sm90a, Tier::Sm80, Tier::Sm75, Tier::Sm70]
                .into_iter()
                .find(|&tier| tier <= best && !is_disabled(tier))
        );
        [exercise::<f16>, exercise::<f32>, exercise::<f64>].into_iter().for_each(|exercise| exercise(&device));
    }
}

#[test]
fn a_gpu_before_volta_is_refused() {
    let refusal = Device::cuda(TOO_OLD).unwrap_err().to_string();
    assert_eq!(refusal, "cannot use GPU 2: compute capability 6.1 is too old: the least is 7.0");
}

#[test]
fn the_second_gpu_runs_in_its_own_context_and_leaves_the_callers() {
    let (mut before, mut after) = (0usize, 0usize);
    assert_eq!([call::<_, u32>("cuCtxPushCurrent_v2", 1usize), call("cuCtxGetCurrent", &raw mut before)], [0; 2]);
    let device = Device::cuda(1).unwrap();
    exercise::<f16>(&device);
    let stream = device.stream().unwrap();
    // The mock runs no kernel, so only a pattern without entries passes its validation.
    let pattern = Pattern::coo(&stream, [2, 2], &[0u32; 0], &[0u32; 0]).unwrap();
    assert!(Sddmm::new(&pattern, 4).plan::<f32>(&Device::cuda(0).unwrap()).is_err());
    assert_eq!((call::<_, u32>("cuCtxGetCurrent", &raw mut after), after), (0, before));
}

#[test]
fn a_run_enters_the_context_once_for_all_its_launches_and_tensor_maps() {
    let device = Device::cuda(0).unwrap();
    let stream = device.stream().unwrap();
    let plan = Conv::new([2, 128, 28, 28], [128, 128, 3, 3]).forward::<f32>(&device).unwrap();
    let [input, filter, output, workspace] = [(); 4].map(|()| stream.zeros::<u8>(1 << 24).unwrap());
    let mut operands = ConvOperands::new(input.address(), filter.address(), output.address());
    operands.workspace = workspace.address();
    assert!((1..1 << 24).contains(&plan.workspace_bytes()), "{plan} is a single launch");

    call::<_, usize>("mockReplacePushes", 0usize);
    // SAFETY: the buffers are distinct and long enough.
    unsafe { plan.run_raw(stream.as_raw(), &operands) }.unwrap();
    assert_eq!(call::<_, usize>("mockReplacePushes", 0usize), 1);
}

#[test]
fn a_gpu_is_opened_and_a_layer_planned_and_run_during_a_capture() {
    let (mut context, mut stream, mut memory) = (0usize, 0usize, 0u64);
    // SAFETY: the mock is loaded already, and those are the functions' types.
    let codes = unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        let retain = driver.get::<extern "system" fn(&mut usize, i32) -> u32>(b"cuDevicePrimaryCtxRetain").unwrap();
        let create = driver.get::<extern "system" fn(&mut usize, u32) -> u32>(b"cuStreamCreate").unwrap();
        let allocate = driver.get::<extern "system" fn(&mut u64, usize) -> u32>(b"cuMemAlloc_v2").unwrap();
        [
            retain(&mut context, OPENED_LATE as i32),
            call("cuCtxPushCurrent_v2", context),
            create(&mut stream, 0),
            allocate(&mut memory, 768),
        ]
    };
    assert_eq!(codes, [0; 4]);
    let raw = RawStream::from_ptr(ptr::without_provenance_mut(stream));

    call::<_, ()>("mockBeginCapture", stream);
    let device = Device::cuda(OPENED_LATE).unwrap();
    let plan = Conv::new([1, 1, 4], [1, 1, 1]).workspace_limit(0).forward::<f32>(&device).unwrap();
    // SAFETY: the stream is live, and the operands are distinct parts of one allocation.
    unsafe {
        plan.run_raw(raw, &ConvOperands::new(memory, memory + 256, memory + 512)).unwrap();
        assert_eq!([raw, RawStream::DEFAULT].map(|stream| device.is_capturing(stream)), [Ok(true), Ok(false)]);
        assert_eq!(call::<_, u32>("mockEndCapture", stream), 0);
        assert_eq!(device.is_capturing(raw), Ok(false));
    }
    let mut mode = 0u32;
    assert_eq!((call::<_, u32>("cuThreadExchangeStreamCaptureMode", &raw mut mode), mode), (0, 0));
}

#[test]
fn memory_and_plans_of_another_gpu_are_refused() {
    let [first, second] = [0, 1].map(|ordinal| Device::cuda(ordinal).unwrap().stream().unwrap());
    let plan = Conv::new([1, 1, 4], [1, 1, 1]).forward::<f32>(first.device()).unwrap();
    let [near, far] = [&first, &second].map(|stream| stream.zeros(4).unwrap());
    let (mut output, pinned) = (first.zeros(4).unwrap(), second.pinned(4).unwrap());
    let refusals = [
        plan.run(&first, &near, &far, &mut output),
        plan.run(&second, &far, &far, &mut output),
        first.upload_pinned(&pinned, &mut output),
    ];
    let expected = [
        "the filter is on cuda:1, but is used on cuda:0",
        "the plan is on cuda:0, but is used on cuda:1",
        "the pinned source is on cuda:1, but is used on cuda:0",
    ];
    assert_eq!(refusals.map(|refusal| refusal.unwrap_err().to_string()), expected);
    plan.run(&first, &near, &near, &mut output).unwrap();
}

#[test]
fn a_reset_leaves_nothing_behind_and_spares_other_gpus() {
    let bystander = Device::cuda(0).unwrap().stream().unwrap();
    let live = [(); 3].map(|()| {
        let stream = Device::cuda(TO_RESET).unwrap().stream().unwrap();
        let (early, late) = (stream.zeros::<u8>(1).unwrap(), stream.zeros::<u8>(1).unwrap());
        assert_eq!(call::<_, u32>("cuDevicePrimaryCtxReset_v2", TO_RESET as i32), 0);

        // Dropping a buffer must not bring the context back.
        drop(early);
        let mut current = 0usize;
        assert_eq!(call::<_, u32>("cuCtxPushCurrent_v2", TO_RESET + 1), 0);
        assert_eq!(call::<_, u32>("cuStreamSynchronize", 0usize), CONTEXT_IS_DESTROYED);
        assert_eq!(call::<_, u32>("cuCtxPopCurrent_v2", &raw mut current), 0);

        Device::cuda(TO_RESET).unwrap();
        drop(late);
        call::<_, usize>("mockLiveObjects", TO_RESET)
    });
    assert_eq!(live, [live[0]; 3]);
    bystander.synchronize().unwrap();
}

#[test]
fn a_sticky_error_is_reported_as_itself_and_not_as_a_reset() {
    let stream = Device::cuda(TO_FAULT).unwrap().stream().unwrap();
    let buffer = stream.zeros::<u8>(1).unwrap();
    call::<_, ()>("mockFault", TO_FAULT);
    for error in [stream.download(&buffer).unwrap_err(), Device::cuda(TO_FAULT).unwrap().stream().unwrap_err()] {
        assert!(matches!(error, Error::Driver { code: ILLEGAL_ADDRESS, .. }), "{error}");
    }
    assert!(!stream.device().was_reset());
}

/// The mock's compiler takes 2 MiB of stack.
#[test]
fn a_small_stack_suffices_and_nothing_is_left_behind() {
    let work = || {
        let device = Device::cuda(SPARE).unwrap();
        let cycle = || {
            exercise::<f16>(&device);
            let mut ranking =
                Conv::new([1, 4, 6], [4, 4, 3]).rank(Pass::Data, DType::F64, DType::F64, &device).unwrap();
            ranking.tune(Duration::MAX, |_, _| ()).unwrap();

            let stream = device.stream().unwrap();
            let free = device.memory_usage().unwrap().free_bytes.unwrap() - (1 << 20);
            let _held = stream.zeros::<u8>(1 << 20).unwrap();
            let error = stream.zeros::<u8>(1 << 30).unwrap_err();
            assert!(matches!(error, Error::OutOfMemory { .. }));
            assert_eq!(
                error.to_string(),
                format!("out of memory: cannot allocate 1073741824 bytes on mock, which has {free} free")
            );
        };
        let live = [(); 3].map(|()| (cycle(), call::<_, usize>("mockLiveObjects", SPARE)).1);
        assert_eq!((live, device.memory_usage().unwrap().used_bytes), ([live[0]; 3], 0));
    };
    thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap();
}
