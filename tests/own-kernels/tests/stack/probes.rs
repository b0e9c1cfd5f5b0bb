//! Each part of the device library gives the right result.

use kernels::{ported, probes};
use warpweft::{LaunchConfig, Result, TensorMap, bf16, f16, launch};

use crate::{Bench, on_both_back_ends};

on_both_back_ends! {
    kernels_from_rust_cuda_run,
    threads_find_their_places_in_three_dimensions,
    values_of_any_size_arrive,
    float_functions_agree_with_std,
    narrowing_rounds_to_even_and_keeps_nan,
    lanes_and_blocks_exchange_and_reduce,
    atomics_lose_no_update,
    shared_memory_is_divided_and_arrays_stay_apart,
    tma_and_wgmma_multiply,
}

fn kernels_from_rust_cuda_run(Bench { stream, module }: &Bench) -> Result<()> {
    let (hypotenuses, shuffle) =
        (module.get_function(ported::hypotenuses)?, module.get_function(ported::reverse_and_rotate)?);
    let (a, b, mut c) = (stream.upload(&[3.0, 5.0])?, stream.upload(&[4.0, 12.0])?, stream.zeros(2)?);
    let (from, mut to) = (stream.upload(&[1, 2, 3, 4])?, stream.zeros(4)?);
    // SAFETY: each thread writes its own element, in bounds.
    unsafe {
        launch!(hypotenuses<<<1, 32, 0, stream>>>(&a, &b, &mut c))?;
        launch!(shuffle<<<1, 4, 16, stream>>>(&from, &mut to, 4))?;
    }
    assert_eq!((stream.download(&c)?, stream.download(&to)?), (vec![5.0, 13.0], vec![3, 2, 1, 4]));
    Ok(())
}

fn threads_find_their_places_in_three_dimensions(Bench { stream, module }: &Bench) -> Result<()> {
    let mut places = stream.zeros(24 * 60)?;
    // SAFETY: each thread writes its own element.
    unsafe {
        module.get_function(probes::places)?.launch(stream, LaunchConfig::new((2, 3, 4), (5, 4, 3)), (&mut places,))
    }?;
    let expected = (0..24 * 60).map(|i| {
        let (block, thread) = (i / 60, i % 60);
        [block % 2 * 5 + thread % 5, block / 2 % 3 * 4 + thread / 5 % 4, block / 6 * 3 + thread / 20, thread % 32]
    });
    assert_eq!(stream.download(&places)?, expected.collect::<Vec<[u32; 4]>>());
    Ok(())
}

fn values_of_any_size_arrive(Bench { stream, module }: &Bench) -> Result<()> {
    let (mut echo, large) = (stream.zeros(5)?, std::array::from_fn(|i| i as u64));
    let arguments = (200, f16::from_f32(1.5), [1, 2, 3], 0.1, large, &mut echo);
    // SAFETY: there is one thread.
    unsafe {
        module.get_function(probes::idle)?.launch(stream, LaunchConfig::new(1, 1), ())?;
        module.get_function(probes::values)?.launch(stream, LaunchConfig::new(1, 1), arguments)?;
    }
    assert_eq!(stream.download(&echo)?, [200.0, 1.5, 3.0, 0.1, 19.0]);
    Ok(())
}

fn narrowing_rounds_to_even_and_keeps_nan(Bench { stream, module }: &Bench) -> Result<()> {
    let uppers = [0, 1, 0x3f80, 0x3f81, 0x477f, 0x7f7f, 0x7f80, 0x7fff].into_iter().flat_map(|it| [it, it | 0x8000]);
    let lowers = [0, 1, 0x1000, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff];
    let x: Vec<_> = uppers.flat_map(|upper| lowers.map(|lower| f32::from_bits(upper << 16 | lower))).collect();
    let mut rounded = stream.zeros(x.len())?;
    let (config, arguments) = (LaunchConfig::new(1, x.len() as u32), (&stream.upload(&x)?, &mut rounded));
    // SAFETY: each thread writes its own element.
    unsafe { module.get_function(probes::narrowed)?.launch(stream, config, arguments) }?;
    for (x, [brain, half]) in x.into_iter().zip(stream.download(&rounded)?) {
        let is_right = match x.is_nan() {
            true => bf16::from_bits(brain).is_nan() && f16::from_bits(half).is_nan(),
            false => [brain, half] == [bf16::from_f32(x).to_bits(), f16::from_f32(x).to_bits()],
        };
        assert!(is_right, "{:#x} became {brain:#x} and {half:#x}", x.to_bits());
    }
    Ok(())
}

fn float_functions_agree_with_std(Bench { stream, module }: &Bench) -> Result<()> {
    let x: Vec<_> = (0..64).map(|i| (i as f32 + 0.5) / 64.0).collect();
    let (mut single, mut double, mut quick) = (stream.zeros(64)?, stream.zeros(64)?, stream.zeros(64)?);
    let arguments = (&stream.upload(&x)?, &mut single, &mut double, &mut quick);
    // SAFETY: each thread writes its own elements.
    unsafe { module.get_function(probes::floats)?.launch(stream, LaunchConfig::new(2, 32), arguments) }?;
    let (single, double, quick) = (stream.download(&single)?, stream.download(&double)?, stream.download(&quick)?);
    for (i, x) in x.into_iter().map(f64::from).enumerate() {
        for (j, exact) in kernels::functions!(x, f64::from).into_iter().enumerate() {
            assert!((f64::from(single[i][j]) - exact).abs() <= 4e-7 * exact.abs(), "function {j} of {x} in f32");
            assert!((double[i][j] - exact).abs() <= 2e-15 * exact.abs(), "function {j} of {x} in f64");
        }
        let root = x.sqrt().recip();
        for (j, exact) in [x.exp(), x.exp2(), x.ln(), x.log2(), x.sin(), x.cos(), x.tanh(), x.recip(), root, root]
            .into_iter()
            .enumerate()
        {
            assert!((f64::from(quick[i][j]) - exact).abs() <= 1e-6 * exact.abs().max(1.0), "fast function {j} of {x}");
        }
    }
    Ok(())
}

fn lanes_and_blocks_exchange_and_reduce(Bench { stream, module }: &Bench) -> Result<()> {
    let mut results = stream.zeros(96)?;
    // SAFETY: each thread writes its own element, and the block is whole warps.
    unsafe { module.get_function(probes::exchanges)?.launch(stream, LaunchConfig::new(1, (12, 8)), (&mut results,)) }?;
    let of = |rank: u64| rank << 32 | 1;
    let expected = (0..96).map(|rank| {
        let (first, lane) = (rank / 32 * 32, rank % 32);
        let (up, down) = (if lane < 2 { rank } else { rank - 2 }, if lane < 30 { rank + 2 } else { rank });
        [
            of(first + 5),
            of(rank ^ 3),
            of(up),
            of(down),
            0x1111_1111,
            (first..first + 32).map(of).sum(),
            (0..96).map(of).sum(),
            95,
        ]
    });
    assert_eq!(stream.download(&results)?, expected.collect::<Vec<_>>());
    Ok(())
}

fn atomics_lose_no_update(Bench { stream, module }: &Bench) -> Result<()> {
    let keys = stream.upload(&(0..1280).map(|i| i % 5).collect::<Vec<u32>>())?;
    let (mut counts, mut least, mut single, mut double) =
        (stream.zeros(4)?, stream.zeros(1)?, stream.zeros(1)?, stream.zeros(1)?);
    let arguments = (&keys, &mut counts, &mut least, &mut single, &mut double);
    // SAFETY: there is a key for each thread, and every update is atomic.
    unsafe { module.get_function(probes::histogram)?.launch(stream, LaunchConfig::new(20, 64), arguments) }?;
    assert_eq!((stream.download(&counts)?, stream.download(&least)?), (vec![512, 256, 256, 256], vec![-4]));
    assert_eq!((stream.download(&single)?, stream.download(&double)?), (vec![1280.0 + 2560.0], vec![640.0]));
    Ok(())
}

fn shared_memory_is_divided_and_arrays_stay_apart(Bench { stream, module }: &Bench) -> Result<()> {
    let mut x: Vec<_> = (0..128u8).map(f16::from).collect();
    let (mut y, mut sizes, config) =
        (stream.zeros(128)?, stream.zeros(2)?, LaunchConfig::new(1, 32).shared_bytes(60_001));
    // SAFETY: the block is one warp.
    unsafe {
        module.get_function(probes::neighbours)?.launch(stream, config, (&stream.upload(&x)?, &mut y, &mut sizes))
    }?;
    x.rotate_left(4);
    assert_eq!((stream.download(&y)?, stream.download(&sizes)?), (x, vec![29_992, 7]));
    Ok(())
}

fn tma_and_wgmma_multiply(Bench { stream, module }: &Bench) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    // The second matrix has fewer rows than its box, so TMA fills in zeros.
    let [a, b] = [64, 50].map(|rows| (0..rows * 64).map(|_| bf16::from(random.i8(-3..=3))).collect::<Vec<_>>());
    let (on_device, mut c) = ([stream.upload(&a)?, stream.upload(&b)?], stream.zeros(64 * 64)?);
    let [a_map, b_map] =
        on_device.each_ref().map(|it| TensorMap::tiled(it, [64, it.len() / 64], [64, 64]).swizzle(128));
    let config = LaunchConfig::new(1, 128).shared_bytes(16 << 10);
    // SAFETY: the block is one warpgroup, with room for both boxes.
    unsafe { module.get_function(probes::hopper_gemm)?.launch(stream, config, (&mut c, a_map, b_map)) }?;
    let dot = |i: usize| {
        a[i / 64 * 64..][..64].iter().zip(b.iter().skip(i % 64 * 64)).map(|(a, b)| a.to_f32() * b.to_f32()).sum()
    };
    assert_eq!(stream.download(&c)?, (0..64 * 64).map(dot).collect::<Vec<f32>>());
    Ok(())
}
