//! A bad launch, or PTX that does not suit its handle, is refused by name before anything runs.

use kernels::{faulty, probes};
use warpweft::{Device, Error, LaunchConfig, Module, TensorMap, bf16};
use warpweft_own_kernels::PTX;

use crate::{Bench, assert_says};

#[test]
fn a_bad_configuration() {
    let Bench { stream, module } = &Bench::emulated("sm_80");
    let idle = module.get_function(probes::idle).unwrap();
    for (config, words) in [
        (LaunchConfig::new(0, 1), "the grid of idle has 0 blocks along x, but must have 1 to 2147483647"),
        (LaunchConfig::new((1, 65_536), 1), "65536 blocks along y, but must have 1 to 65535"),
        (LaunchConfig::new(1, u32::MAX), "has 4294967295 threads, but its launch bounds allow 1 to 64"),
        (LaunchConfig::new(1, (13, 5)), "the block of idle has 65 threads, but its launch bounds allow 1 to 64"),
        (
            LaunchConfig::new(1, 1).shared_bytes(200_000),
            "200000 bytes of dynamic shared memory, but emulated:sm_80 has 166912",
        ),
    ] {
        // SAFETY: the kernel does nothing.
        let error = unsafe { idle.launch(stream, config, ()) }.unwrap_err();
        assert!(matches!(error, Error::InvalidArgument(_)));
        assert_says(error, &[words]);
    }
}

#[test]
fn a_block_that_is_too_deep() {
    let Bench { stream, module } = &Bench::emulated("sm_80");
    let (places, mut out) = (module.get_function(probes::places).unwrap(), stream.zeros(65).unwrap());
    // SAFETY: it is refused.
    let error = unsafe { places.launch(stream, LaunchConfig::new(1, (1, 1, 65)), (&mut out,)) }.unwrap_err();
    assert_says(error, &["the block of places has 65 threads along z, but must have 1 to 64"]);
}

#[test]
fn static_arrays_count_against_shared_memory() {
    let Bench { stream, module } = &Bench::emulated("sm_80");
    let (x, mut y) = (stream.zeros(64).unwrap(), stream.zeros(64).unwrap());
    let reverses = module.get_function(faulty::reverses).unwrap();
    // SAFETY: no barrier is missing.
    let mut run =
        |bytes| unsafe { reverses.launch(stream, LaunchConfig::new(1, 64).shared_bytes(bytes), (&x, &mut y, 0)) };
    assert_eq!(run(165_888), Ok(()));
    assert_says(run(165_889).unwrap_err(), &["has 165888 for a block"]);
}

#[test]
fn an_empty_buffer_is_an_empty_slice() {
    let Bench { stream, module } = &Bench::emulated("sm_70");
    let (empty, mut out) = (stream.zeros(0).unwrap(), stream.zeros(0).unwrap());
    let function = module.get_function(kernels::ported::hypotenuses).unwrap();
    // SAFETY: no thread has an element.
    assert_eq!(unsafe { function.launch(stream, LaunchConfig::new(1, 32), (&empty, &empty, &mut out)) }, Ok(()));
}

#[test]
fn a_kernel_that_the_device_cannot_run() {
    let error = Bench::emulated("sm_89").module.get_function(probes::hopper_gemm).unwrap_err();
    assert!(matches!(error, Error::Unsupported(_)));
    assert_says(error, &["cannot run hopper_gemm on emulated:sm_89", "wgmma"]);
}

#[test]
fn ptx_that_does_not_suit() {
    let device = &Device::emulated("sm_90".parse().unwrap());
    let load = |ptx: &str| Module::from_ptx(device, ptx)?.get_function(probes::places).map(drop);
    assert_eq!(load(&format!("\u{feff}{}", PTX.replace('\n', "\r\n"))), Ok(()));
    for other in ["", ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry places() {}"] {
        assert_says(load(other).unwrap_err(), &["not PTX as warpweft-builder writes it"]);
    }
    assert_says(load(&PTX.replace("places", "spots")).unwrap_err(), &["has no kernel places", "spots"]);
    let signature = |name: &str| PTX.lines().find(|line| line.starts_with(&format!("// kernel {name} "))).unwrap();
    let stale = PTX.replace(signature("places"), &signature("idle").replace("idle", "places"));
    assert_says(load(&stale).unwrap_err(), &["compiled with other parameters"]);
}

#[test]
fn a_tensor_map_that_breaks_a_rule() {
    let Bench { stream, module } = &Bench::emulated("sm_90");
    let (a, mut c) = (stream.zeros::<bf16>(4096).unwrap(), stream.zeros(4096).unwrap());
    let gemm = module.get_function(probes::hopper_gemm).unwrap();
    for (map, words) in [
        (TensorMap::tiled(&a, [64, 65], [64, 64]), "the tensor of `b` has the sizes [64, 65]"),
        (TensorMap::tiled(&a, [64, 64], [64, 257]), "each must be from 1 to 256"),
        (TensorMap::tiled(&a, [60, 64], [64, 64]), "the row, in bytes, of `b` is 120"),
        (TensorMap::tiled(a.view(1..).unwrap(), [64, 8], [64, 64]), "the address of `b`"),
        (TensorMap::tiled(&a, [64, 64], [32, 64]).swizzle(128), "has 128 bytes and its box's row 64"),
    ] {
        let arguments = (&mut c, TensorMap::tiled(&a, [64, 64], [64, 64]), map);
        // SAFETY: it is refused.
        assert_says(unsafe { gemm.launch(stream, LaunchConfig::new(1, 128), arguments) }.unwrap_err(), &[words]);
    }
}
