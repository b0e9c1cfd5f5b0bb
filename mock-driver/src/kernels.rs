//! Loading kernels, and launching them.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::hint::black_box;
use std::sync::Mutex;
use std::{env, slice};

use warpweft_emulator::{Gpu, Launch, Region};
use warpweft_kernels::instr::entry::packed_offset;
use warpweft_kernels::kernel::target_number;
use warpweft_kernels::table::{self, Entry};

use crate::capture::enqueue;
use crate::contexts::current;
use crate::devices::current_gpu;
use crate::memory::allocations;
use crate::objects::{check, create};
use crate::{INVALID_VALUE, ensure, status, version};

const INVALID_PTX: u32 = 218;
const UNSUPPORTED_PTX_VERSION: u32 = 222;
const NOT_FOUND: u32 = 500;
const CLUSTER_DIMENSIONS: u32 = 4;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
/// More than a thread of Windows has by default.
const COMPILER_STACK_BYTES: usize = 2 << 20;

/// The kernels of each module, with the sizes of their parameters.
static MODULES: Mutex<BTreeMap<usize, BTreeMap<String, Vec<usize>>>> = Mutex::new(BTreeMap::new());
/// The kernel of each function, likewise.
static FUNCTIONS: Mutex<BTreeMap<usize, (Entry, Vec<usize>)>> = Mutex::new(BTreeMap::new());

/// The name of the kernel that a line of PTX declares, if it does, and the sizes of its parameters.
fn declaration(line: &str) -> Option<(String, Vec<usize>)> {
    let (name, parameters) = line.strip_prefix(".visible .entry ")?.strip_suffix(')')?.split_once('(')?;
    let size = |parameter: &str| match parameter.split_once('[') {
        Some((_, count)) => count.trim_end_matches(']').parse().ok(),
        None => parameter.split(' ').nth(1)?[".u".len()..].parse().ok().map(|bits: usize| bits / 8),
    };
    Some((name.into(), parameters.split_terminator(',').map(size).collect::<Option<_>>()?))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuModuleLoadData(module: &mut usize, ptx: *const c_char) -> u32 {
    black_box(&mut [0u8; COMPILER_STACK_BYTES]);
    let ptx = CStr::from_ptr(ptx).to_string_lossy();
    let directive = |name| ptx.lines().find_map(|line| line.strip_prefix(name)).ok_or(INVALID_PTX);
    status(|| {
        let first_driver = match directive(".version ")? {
            "6.0" => 9_000,
            "6.5" => 10_020,
            "7.0" => 11_000,
            "8.0" => 12_000,
            "8.4" => 12_040,
            _ => return Err(UNSUPPORTED_PTX_VERSION),
        };
        ensure(first_driver <= version(), UNSUPPORTED_PTX_VERSION)?;
        let (target, (capability, _)) = (directive(".target sm_")?, current_gpu()?);
        let number: u32 = target.trim_end_matches('a').parse().map_err(|_| INVALID_PTX)?;
        ensure(if target.ends_with('a') { number == capability } else { number <= capability }, INVALID_PTX)?;
        create(module)?;
        MODULES.lock().unwrap().insert(*module, ptx.lines().filter_map(declaration).collect());
        Ok(())
    })
}

/// It ignores the options.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuModuleLoadDataEx(
    module: &mut usize,
    ptx: *const c_char,
    _: u32,
    _: usize,
    _: usize,
) -> u32 {
    cuModuleLoadData(module, ptx)
}

/// The module stays until its context ends.
#[unsafe(no_mangle)]
pub extern "system" fn cuModuleUnload(module: usize) -> u32 {
    status(|| check(&[module]))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuModuleGetFunction(function: &mut usize, module: usize, name: *const c_char) -> u32 {
    let name = CStr::from_ptr(name).to_string_lossy();
    status(|| {
        check(&[module])?;
        let sizes = MODULES.lock().unwrap()[&module].get(&*name).cloned().ok_or(NOT_FOUND)?;
        let mut entries = table::entries().map(|(_, entry)| *entry).chain(warpweft_test_kernels::entries());
        let entry = entries.find(|entry| entry.name == name).ok_or(NOT_FOUND)?;
        create(function)?;
        FUNCTIONS.lock().unwrap().insert(*function, (entry, sizes));
        Ok(())
    })
}

fn check_launch(handles: &[usize], shared_bytes: u32) -> Result<(), u32> {
    check(handles).and(current_gpu()).and_then(|(_, most)| ensure(shared_bytes <= most, INVALID_VALUE))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuFuncSetAttribute(function: usize, _attribute: u32, shared_bytes: u32) -> u32 {
    status(|| check_launch(&[function], shared_bytes))
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: usize,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

/// Checks a launch and, if the mock emulates, runs it. The kernel may touch all of its context's memory.
unsafe fn launch(config: &LaunchConfig, function: usize, params: *const *const u8) -> Result<(), u32> {
    check_launch(&[function, config.stream], config.shared_bytes)?;
    if env::var_os("MOCK_CUDA_EMULATES").is_none() {
        return Ok(());
    }
    let ((entry, sizes), mut packed) = (FUNCTIONS.lock().unwrap()[&function].clone(), Vec::new());
    for (index, size) in sizes.into_iter().enumerate() {
        packed.resize(packed_offset(packed.len(), size), 0);
        packed.extend(slice::from_raw_parts(*params.add(index), size));
    }
    let attributes = slice::from_raw_parts(config.attributes, config.attribute_count as usize);
    let cluster = attributes.iter().find(|it| it.id == CLUSTER_DIMENSIONS).map_or(1, |it| it.value[0]);
    let pdl = attributes.iter().any(|it| it.id == PROGRAMMATIC_STREAM_SERIALIZATION && it.value[0] != 0);
    let (context, (capability, shared_bytes_per_block)) = (current()?, current_gpu()?);
    let LaunchConfig { grid: blocks, block: threads, shared_bytes, stream, .. } = *config;
    enqueue(stream, move || {
        let regions: Vec<_> = (allocations(context).into_iter())
            .map(|it| Region { name: "allocation", address: it.start as u64, bytes: it.len() as u64, writable: true })
            .collect();
        let launch = Launch {
            name: entry.name,
            kernel: entry.emulate,
            target: target_number(entry.tier),
            params: &packed,
            blocks,
            threads,
            cluster,
            shared_bytes,
            pdl,
            regions: &regions,
            is_thorough: false,
        };
        Gpu { capability, shared_bytes_per_block, seed: 0 }.launch(&launch).unwrap_or_else(|fault| panic!("{fault}"));
    });
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuLaunchKernel(
    function: usize,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: usize,
    params: *const *const u8,
    _extra: *mut *mut u8,
) -> u32 {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let config = LaunchConfig { grid, block, shared_bytes, stream, attributes: [].as_ptr(), attribute_count: 0 };
    status(|| launch(&config, function, params))
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuLaunchKernelEx(
    config: &LaunchConfig,
    function: usize,
    params: *const *const u8,
    _extra: *mut *mut u8,
) -> u32 {
    status(|| launch(config, function, params))
}
