//! The C++ functions of PyTorch that its stable ABI has no equivalent of.
//!
//! That ABI cannot read `torch.backends.cudnn`. It also turns every exception into a status, whereas a call that falls
//! back must raise what PyTorch raises, `OutOfMemoryError` included.
//!
//! A mangled name spells out a function's parameters and its standard library. So a release that changes either is
//! refused when the package is imported, and is never called wrongly. The structs here mirror libstdc++'s layouts.

pub mod norm;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use super::stable::Handle;
use super::stack::arguments;
use super::symbols::{Symbols, function_table};
use super::tensor::{Location, Tensor};
use crate::error::Error;

/// The one word of an `at::Tensor`. A tensor's handle is the address of that word.
type TensorImpl = *mut c_void;
type Context = *const c_void;

/// `std::optional<T>`, and `c10::OptionalArrayRef`.
#[repr(C)]
struct Optional<T> {
    value: T,
    is_engaged: bool,
}

/// `at::IntArrayRef`.
#[repr(C)]
struct Ints(*const i64, usize);

impl From<&Vec<i64>> for Ints {
    fn from(values: &Vec<i64>) -> Self {
        Self(values.as_ptr(), values.len())
    }
}

/// `std::array<bool, 3>`.
#[repr(C)]
struct Mask([bool; 3]);

/// Room for a returned `at::Tensor`, or a tuple of three, whose last comes first. C++ returns those through a hidden
/// pointer because they have destructors, and C returns this struct in the same way because of its size.
#[repr(C)]
struct Returned([MaybeUninit<TensorImpl>; 3]);

/// `at::Float32Op`.
#[repr(i32)]
pub enum Float32Op {
    Conv = 1,
    Matmul = 3,
}

function_table! {
    struct Functions: extern "C-unwind" {
        context = "_ZN2at13globalContextEv": fn() -> Context;
        cudnn_enabled = "_ZNK2at7Context16userEnabledCuDNNEv": fn(Context) -> bool;
        benchmark = "_ZNK2at7Context14benchmarkCuDNNEv": fn(Context) -> bool;
        allow_tf32 = "_ZNK2at7Context14allowTF32CuDNNESt8optionalINS_9Float32OpEE":
            fn(Context, Optional<Float32Op>) -> bool;
        /// `at::native::_convolution`.
        convolution = "_ZN2at6native12_convolutionERKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_bSA_lbbbb":
            fn(Handle, Handle, &Optional<TensorImpl>, Ints, Ints, Ints, bool, Ints, i64, bool, bool, bool, bool)
                -> Returned;
    }
}

/// `convolution_backward`, in any of PyTorch's namespaces.
type Backward = unsafe extern "C-unwind" fn(
    Handle,
    Handle,
    Handle,
    Optional<Ints>,
    Ints,
    Ints,
    Ints,
    bool,
    Ints,
    i64,
    Mask,
) -> Returned;

struct Cxx {
    functions: Functions,
    backward: Backward,
    /// The same behind a device guard, which only a build for CUDA has.
    cuda_backward: Option<Backward>,
}

static CXX: OnceLock<Cxx> = OnceLock::new();

pub(super) fn load(symbols: &Symbols) -> Result<(), String> {
    let backward = |namespace: &str| {
        let name = "20convolution_backwardERKNS_6TensorES3_S3_N3c1016OptionalArrayRefIlEENS4_8ArrayRefIlEES8_S8_bS8_l\
                    St5arrayIbLm3EE";
        // SAFETY: the name spells out that signature.
        unsafe { symbols.function::<Backward>(&format!("_ZN2at{}{namespace}{name}", namespace.len())) }
    };
    let functions = Functions::load(symbols)?;
    norm::load(symbols)?;
    let cuda_backward = super::stable::has_cuda().then(|| backward("cuda")).transpose()?;
    backward("native").map(|backward| _ = CXX.set(Cxx { functions, backward, cuda_backward }))
}

fn cxx() -> &'static Cxx {
    CXX.get().expect("importing the package loads PyTorch's functions")
}

/// Whether PyTorch's settings, old or new, let an operation on a GPU round f32 to TF32.
pub fn allows_tf32(operation: Float32Op) -> bool {
    let (cxx, operation) = (&cxx().functions, Optional { value: operation, is_engaged: true });
    // SAFETY: the context lives as long as the process. Given an operation, the getter does not throw.
    unsafe { (cxx.allow_tf32)((cxx.context)(), operation) }
}

arguments! {
    /// The settings of `torch.backends.cudnn`, as `aten::_convolution` takes them.
    #[derive(Clone, Copy)]
    pub struct Flags {
        pub benchmark: bool,
        /// Only PyTorch's own kernels need it, as every plan is deterministic.
        deterministic: bool,
        pub cudnn_enabled: bool,
        pub allow_tf32: bool,
    }
}

impl Flags {
    pub fn current() -> Self {
        let cxx = &cxx().functions;
        // SAFETY: the context lives as long as the process, and the getters only read it.
        let [benchmark, cudnn_enabled] = [cxx.benchmark, cxx.cudnn_enabled].map(|get| unsafe { get((cxx.context)()) });
        Self { benchmark, deterministic: false, cudnn_enabled, allow_tf32: allows_tf32(Float32Op::Conv) }
    }
}

arguments! {
    /// The arguments that all of PyTorch's convolution operators share, unchecked.
    pub struct Geometry {
        pub stride: Vec<i64>,
        pub padding: Vec<i64>,
        pub dilation: Vec<i64>,
        pub transposed: bool,
        pub output_padding: Vec<i64>,
        pub groups: i64,
    }
}

arguments! {
    /// The last argument of PyTorch's backward operators, unchecked.
    pub struct OutputMask {
        mask: Vec<bool>,
    }
}

impl OutputMask {
    /// Whether the gradients of the input, the weight and the bias are wanted.
    pub fn wanted(&self) -> crate::error::Result<[bool; 3]> {
        let mask = &self.mask;
        mask[..].try_into().map_err(|_| Error::Failed(format!("the output mask is {mask:?}, but must have 3 values")))
    }
}

/// PyTorch's own `aten::_convolution`, whatever overrides it. It throws C++ exceptions.
pub fn convolution([input, weight]: [&Tensor; 2], bias: Option<&Tensor>, geometry: &Geometry, flags: Flags) -> Tensor {
    let Geometry { stride, padding, dilation, transposed, output_padding, groups } = geometry;
    // SAFETY: the tensors and the lists outlive the call, which only borrows them, and returns one new tensor.
    unsafe {
        let Returned([output, ..]) = (cxx().functions.convolution)(
            input.handle(),
            weight.handle(),
            &optional(bias),
            stride.into(),
            padding.into(),
            dilation.into(),
            *transposed,
            output_padding.into(),
            *groups,
            flags.benchmark,
            flags.deterministic,
            flags.cudnn_enabled,
            flags.allow_tf32,
        );
        adopt(output)
    }
}

/// PyTorch's own `aten::convolution_backward`, whatever overrides it. It throws C++ exceptions.
pub fn convolution_backward(
    [gradient, input, weight]: [&Tensor; 3],
    bias_shape: Option<&Vec<i64>>,
    geometry: &Geometry,
    wanted: [bool; 3],
) -> [Tensor; 3] {
    let Geometry { stride, padding, dilation, transposed, output_padding, groups } = geometry;
    let is_on_gpu = [gradient, input, weight].iter().any(|tensor| matches!(tensor.location(), Ok(Location::Cuda(_))));
    let backward = cxx().cuda_backward.filter(|_| is_on_gpu).unwrap_or(cxx().backward);
    // SAFETY: the tensors and the lists outlive the call, which only borrows them, and returns three new tensors.
    unsafe {
        let Returned([of_bias, of_weight, of_input]) = backward(
            gradient.handle(),
            input.handle(),
            weight.handle(),
            Optional { value: bias_shape.map_or(Ints(ptr::null(), 0), Ints::from), is_engaged: bias_shape.is_some() },
            stride.into(),
            padding.into(),
            dilation.into(),
            *transposed,
            output_padding.into(),
            *groups,
            Mask(wanted),
        );
        [adopt(of_input), adopt(of_weight), adopt(of_bias)]
    }
}

/// A `std::optional<at::Tensor>` that holds no reference of its own, for a function that only borrows it.
fn optional(tensor: Option<&Tensor>) -> Optional<TensorImpl> {
    // SAFETY: a handle is the address of its tensor's one word.
    let value = tensor.map_or(ptr::null_mut(), |tensor| unsafe { *tensor.handle().cast() });
    Optional { value, is_engaged: tensor.is_some() }
}

/// Moves a returned tensor into a handle.
///
/// # Safety
///
/// `returned` is the word of an `at::Tensor` whose reference nothing else will release.
unsafe fn adopt(returned: MaybeUninit<TensorImpl>) -> Tensor {
    let tensor = Tensor::undefined();
    // SAFETY: the caller's contract. The undefined tensor that is overwritten counts no references.
    unsafe { tensor.handle().cast::<TensorImpl>().write(returned.assume_init()) };
    tensor
}
