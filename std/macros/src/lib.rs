//! The attributes of `warpweft-std`. This crate is internal: depend on that one instead.

mod epilogue;
mod kernel;

use std::sync::atomic::{AtomicU32, Ordering};

use proc_macro::{Literal, TokenStream, TokenTree};
use syn::{Attribute, Error, FnArg, ItemFn, PatType, Result, parse_macro_input};

/// Makes a function a kernel, which each thread of a launch runs.
///
/// Its name becomes that of the PTX entry point, and on the host it gives a `Kernel` for `warpweft::Module::get_function`.
///
/// | Parameter | The launch passes | In PTX |
/// |---|---|---|
/// | `&[T]` | `&Buffer<T>` or `View<T>` | An address and a length |
/// | `SliceMut<T>` | `&mut Buffer<T>` or `ViewMut<T>` | An address and a length |
/// | `*const T`, `*mut T` | As for those two. Nothing checks accesses through it | An address |
/// | `TensorMapRef` | `TensorMap<T>` | 128 bytes |
/// | Any other `bytemuck::Pod` type | A value of that type | Its bytes |
///
/// | Option | Means | Default |
/// |---|---|---|
/// | `launch_bounds(THREADS)`, `launch_bounds(THREADS, BLOCKS)` | The most threads in a block, and the blocks that must fit a multiprocessor together. They limit each thread's registers | 1024 and 1, which leaves 64 registers |
/// | `arch = "sm_80"` | The least architecture that has its instructions: `sm_70`, `sm_75`, `sm_80` or `sm_90a` | `sm_70` |
#[proc_macro_attribute]
pub fn kernel(options: TokenStream, function: TokenStream) -> TokenStream {
    let mut parsed = kernel::Options::default();
    let parser = syn::meta::parser(|option| parsed.parse(&option));
    parse_macro_input!(options with parser);
    kernel::expand(&parsed, parse_macro_input!(function)).unwrap_or_else(Error::into_compile_error).into()
}

/// Compiles `fn(x: f32, ..) -> f32` into warpweft's convolutions of `bf16`, `f16` or `f32`, in the activation's place.
///
/// Up to four f32 parameters may follow `x`, which differ from channel to channel. The function uses no collective and
/// no shared memory. It is also called on a tile's padding, with any `x` and zeros for parameters, and must return from that.
/// On the host, its name gives an `Epilogue` for `warpweft::Conv::forward_with`.
#[proc_macro_attribute]
pub fn epilogue(element: TokenStream, function: TokenStream) -> TokenStream {
    epilogue::expand(element.into(), parse_macro_input!(function)).unwrap_or_else(Error::into_compile_error).into()
}

/// A `u32` that no other expansion in the crate gives. Lines and columns would not do, as all that one macro writes has the same.
#[doc(hidden)]
#[proc_macro]
pub fn next_number(_: TokenStream) -> TokenStream {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    TokenTree::from(Literal::u32_suffixed(NEXT.fetch_add(1, Ordering::Relaxed))).into()
}

/// The parameters of a function that can be compiled to an entry point.
fn parameters_of(function: &ItemFn) -> Result<Vec<&PatType>> {
    let signature = &function.sig;
    if !signature.generics.params.is_empty() {
        let advice = "an entry point cannot be generic: call a generic function from one for each type";
        return Err(Error::new_spanned(&signature.generics, advice));
    }
    if signature.asyncness.is_some()
        || !signature.ident.to_string().chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    {
        return Err(Error::new_spanned(&signature.ident, "an entry point is a plain function with an ASCII name"));
    }
    let typed = signature.inputs.iter().map(|parameter| match parameter {
        FnArg::Typed(typed) => Ok(typed),
        FnArg::Receiver(receiver) => Err(Error::new_spanned(receiver, "an entry point cannot be a method")),
    });
    typed.collect()
}

/// Removes a function's documentation and visibility, which belong to the handle that takes its place.
fn take_public_parts(function: &mut ItemFn) -> (Vec<Attribute>, syn::Visibility) {
    let docs = function.attrs.extract_if(.., |attribute| attribute.path().is_ident("doc")).collect();
    (docs, std::mem::replace(&mut function.vis, syn::Visibility::Inherited))
}
