//! Loading kernels, and launching them.

use std::ffi::{CStr, c_char};
use std::hint::black_box;

use crate::devices::current_gpu;
use crate::memory::check_range;
use crate::objects::{check, create};
use crate::{INVALID_VALUE, ensure, status, version};

const INVALID_PTX: u32 = 218;
const UNSUPPORTED_PTX_VERSION: u32 = 222;
/// More than a thread of Windows has by default.
const COMPILER_STACK_BYTES: usize = 2 << 20;

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuModuleLoadData(module: &mut usize, ptx: *const c_char) -> u32 {
    black_box(&mut [0u8; COMPILER_STACK_BYTES]);
    let ptx = CStr::from_ptr(ptx).to_string_lossy();
    let directive = |name| ptx.lines().find_map(|line| line.strip_prefix(name)).ok_or(INVALID_PTX);
    status(|| {
        let first_driver = match directive(".version ")? {
            "6.0" => 9_000,
            "7.0" => 11_000,
            "8.0" => 12_000,
            _ => return Err(UNSUPPORTED_PTX_VERSION),
        };
        ensure(first_driver <= version(), UNSUPPORTED_PTX_VERSION)?;
        let (target, (capability, _)) = (directive(".target sm_")?, current_gpu()?);
        let number: u32 = target.trim_end_matches('a').parse().map_err(|_| INVALID_PTX)?;
        ensure(if target.ends_with('a') { number == capability } else { number <= capability }, INVALID_PTX)?;
        create(module)
    })
}

#[unsafe(no_mangle)]
pub extern "system" fn cuModuleGetFunction(function: &mut usize, module: usize, _name: *const c_char) -> u32 {
    status(|| check(&[module]).map(|()| *function = module))
}

fn check_launch(handles: &[usize], shared_bytes: u32) -> u32 {
    status(|| check(handles).and(current_gpu()).and_then(|(_, most)| ensure(shared_bytes <= most, INVALID_VALUE)))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuFuncSetAttribute(function: usize, _attribute: u32, shared_bytes: u32) -> u32 {
    check_launch(&[function], shared_bytes)
}

#[unsafe(no_mangle)]
pub extern "system" fn cuLaunchKernel(
    function: usize,
    _grid_x: u32,
    _grid_y: u32,
    _grid_z: u32,
    _block_x: u32,
    _block_y: u32,
    _block_z: u32,
    shared_bytes: u32,
    stream: usize,
    _params: *mut *mut u8,
    _extra: *mut *mut u8,
) -> u32 {
    check_launch(&[function, stream], shared_bytes)
}

/// The start of a `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    sizes: [u32; 6],
    shared_bytes: u32,
    stream: usize,
}

pub extern "system" fn launch_with_attributes(
    config: &LaunchConfig,
    function: usize,
    _params: *mut *mut u8,
    _extra: *mut *mut u8,
) -> u32 {
    check_launch(&[function, config.stream], config.shared_bytes)
}

pub extern "system" fn encode_tensor_map(_map: *mut u8, _data_type: u32, _rank: u32, tensor: *const u8) -> u32 {
    status(|| check_range(tensor, 1))
}
