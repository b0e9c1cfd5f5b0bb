//! PyTorch's stable C ABI, as of 2.10: `torch/csrc/stable/c/shim.h` and `torch/csrc/inductor/aoti_torch/c/shim.h`.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use warpweft::{DType, RawStream};

use super::symbols::{Symbols, function_table};
use crate::error::{Error, Result};

/// The release whose encoding of boxed values this crate uses. Later ones keep to it when told.
pub const VERSION: u64 = 2 << 56 | 10 << 48;

/// An `AtenTensorHandle`, a `StableListHandle` or a `TorchLibraryHandle`.
pub type Handle = *mut c_void;
/// A boxed kernel. It takes its stack, and the counts of its arguments and of its results.
pub type Kernel = unsafe extern "C-unwind" fn(*mut u64, u64, u64);

/// An `AOTITorchError`. A function that fails has caught an exception, and has logged its message.
#[must_use]
#[repr(transparent)]
pub struct Status(i32);

impl Status {
    pub fn is_ok(&self) -> bool {
        self.0 == 0
    }
}

function_table! {
    pub struct Functions: extern "C-unwind" {
        is_defined = "aoti_torch_is_defined": fn(Handle, *mut bool) -> Status;
        dim = "aoti_torch_get_dim": fn(Handle, *mut i64) -> Status;
        sizes = "aoti_torch_get_sizes": fn(Handle, *mut *const i64) -> Status;
        strides = "aoti_torch_get_strides": fn(Handle, *mut *const i64) -> Status;
        dtype = "aoti_torch_get_dtype": fn(Handle, *mut i32) -> Status;
        device_type = "aoti_torch_get_device_type": fn(Handle, *mut i32) -> Status;
        device_index = "aoti_torch_get_device_index": fn(Handle, *mut i32) -> Status;
        data = "torch_get_const_data_ptr": fn(Handle, *mut *const c_void) -> Status;
        undefined = "aoti_torch_new_uninitialized_tensor": fn(*mut Handle) -> Status;
        empty_strided = "aoti_torch_empty_strided":
            fn(i64, *const i64, *const i64, i32, i32, i32, *mut Handle) -> Status;
        copy = "aoti_torch_copy_": fn(Handle, Handle, i32) -> Status;
        delete_tensor = "aoti_torch_delete_tensor_object": fn(Handle) -> Status;

        list_size = "torch_list_size": fn(Handle, *mut usize) -> Status;
        list_item = "torch_list_get_item": fn(Handle, usize, *mut u64) -> Status;
        delete_list = "torch_delete_list": fn(Handle) -> Status;
        /// C++'s `operator delete`, with which the ABI has a kernel free the box of an optional argument.
        delete_box = "_ZdlPv": fn(*mut u64);

        new_definitions = "aoti_torch_library_init_def": fn(*const c_char, *const c_char, u32, *mut Handle) -> Status;
        new_kernels = "aoti_torch_library_init_impl":
            fn(*const c_char, *const c_char, *const c_char, u32, *mut Handle) -> Status;
        define = "aoti_torch_library_def": fn(Handle, *const c_char) -> Status;
        implement = "torch_library_impl": fn(Handle, *const c_char, Kernel, u64) -> Status;
        delete_library = "aoti_torch_delete_library_object": fn(Handle) -> Status;
        /// Throws unless its first argument is true.
        check = "aoti_torch_check": fn(bool, *const c_char, *const c_char, u32, *const c_char);
    }
}

function_table! {
    /// What only a build for CUDA has.
    struct CudaFunctions: extern "C" {
        current_stream = "aoti_torch_get_current_cuda_stream": fn(i32, *mut *mut c_void) -> Status;
    }
}

/// The numbers of types and of kinds of device, which the ABI gives through functions.
pub struct Codes {
    pub elements: [(DType, i32); 4],
    /// The types that only a quantized convolution has.
    pub quantized: [(DType, i32); 5],
    pub uint8: i32,
    pub int32: i32,
    pub int64: i32,
    pub cpu: i32,
    pub cuda: i32,
}

impl Codes {
    fn load(symbols: &Symbols) -> Result<Self, String> {
        let code = |name: &str| {
            // SAFETY: each such function takes nothing and returns a constant.
            unsafe { symbols.function::<extern "C" fn() -> i32>(&format!("aoti_torch_{name}")) }.map(|get| get())
        };
        Ok(Self {
            elements: [
                (DType::Bf16, code("dtype_bfloat16")?),
                (DType::F16, code("dtype_float16")?),
                (DType::F32, code("dtype_float32")?),
                (DType::F64, code("dtype_float64")?),
            ],
            quantized: [
                (DType::E4m3, code("dtype_float8_e4m3fn")?),
                (DType::E5m2, code("dtype_float8_e5m2")?),
                (DType::I8, code("dtype_int8")?),
                (DType::U8, code("dtype_uint8")?),
                (DType::I32, code("dtype_int32")?),
            ],
            uint8: code("dtype_uint8")?,
            int32: code("dtype_int32")?,
            int64: code("dtype_int64")?,
            cpu: code("device_type_cpu")?,
            cuda: code("device_type_cuda")?,
        })
    }
}

struct Abi {
    functions: Functions,
    cuda: Option<CudaFunctions>,
    codes: Codes,
}

static ABI: OnceLock<Abi> = OnceLock::new();

pub fn load(symbols: &Symbols) -> Result<(), String> {
    let (functions, codes) = (Functions::load(symbols)?, Codes::load(symbols)?);
    ABI.get_or_init(|| Abi { functions, cuda: CudaFunctions::load(symbols).ok(), codes });
    Ok(())
}

fn abi() -> &'static Abi {
    ABI.get().expect("importing the package loads PyTorch's functions")
}

pub fn functions() -> &'static Functions {
    &abi().functions
}

pub fn codes() -> &'static Codes {
    &abi().codes
}

/// Whether PyTorch was built for CUDA.
pub fn has_cuda() -> bool {
    abi().cuda.is_some()
}

/// What `call` writes through its argument, unless it fails.
///
/// # Safety
///
/// Whenever `call` succeeds, it has written a valid `T`.
pub unsafe fn output<T>(call: impl FnOnce(*mut T) -> Status) -> Option<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the caller's contract.
    call(value.as_mut_ptr()).is_ok().then(|| unsafe { value.assume_init() })
}

/// This thread's current stream on a GPU.
pub fn current_stream(ordinal: usize) -> Result<RawStream> {
    // SAFETY: the function writes one handle.
    let stream = abi().cuda.as_ref().and_then(|cuda| unsafe { output(|to| (cuda.current_stream)(ordinal as i32, to)) });
    stream.map(RawStream::from_ptr).ok_or_else(|| Error::Failed(format!("PyTorch has no stream on cuda:{ordinal}")))
}
