//! `#[kernel]`.

use proc_macro2::{Literal, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::meta::ParseNestedMeta;
use syn::punctuated::Punctuated;
use syn::{
    Error, Expr, GenericArgument, Ident, ItemFn, LitStr, Pat, PathArguments, Result, ReturnType, Token, Type, TypePtr,
};

/// The longest tuple of arguments that the host takes.
const MAX_PARAMETERS: usize = 16;

pub struct Options {
    /// The most threads in a block, and the least blocks on a multiprocessor.
    bounds: [TokenStream; 2],
    tier: Ident,
}

impl Default for Options {
    fn default() -> Self {
        Self { bounds: [quote!(1024), quote!(1)], tier: format_ident!("Sm70") }
    }
}

impl Options {
    pub fn parse(&mut self, option: &ParseNestedMeta) -> Result<()> {
        if option.path.is_ident("launch_bounds") {
            let list;
            syn::parenthesized!(list in option.input);
            let given = Punctuated::<Expr, Token![,]>::parse_terminated(&list)?;
            if !matches!(given.len(), 1 | 2) {
                return Err(option.error("expected the most threads in a block, and perhaps a number of blocks"));
            }
            self.bounds.iter_mut().zip(given).for_each(|(bound, given)| *bound = given.into_token_stream());
        } else if option.path.is_ident("arch") {
            let arch: LitStr = option.value()?.parse()?;
            self.tier = match arch.value().as_str() {
                name @ ("sm_70" | "sm_75" | "sm_80" | "sm_90a") => format_ident!("Sm{}", name["sm_".len()..]),
                _ => return Err(Error::new_spanned(arch, "expected sm_70, sm_75, sm_80 or sm_90a")),
            };
        } else {
            return Err(option.error("expected `launch_bounds(..)` or `arch = \"..\"`"));
        }
        Ok(())
    }
}

/// How a parameter gets from the host to the function.
enum Passing<'a> {
    Slice(&'a Type),
    SliceMut(&'a Type),
    Pointer(&'a TypePtr),
    TensorMap,
    Value(&'a Type),
}

impl<'a> Passing<'a> {
    fn of(ty: &'a Type) -> Result<Self> {
        Ok(match ty {
            Type::Group(group) => Self::of(&group.elem)?,
            Type::Ptr(pointer) => Self::Pointer(pointer),
            Type::Reference(reference) => match (&*reference.elem, reference.mutability) {
                (Type::Slice(slice), None) => Self::Slice(&slice.elem),
                (_, Some(_)) => {
                    return Err(Error::new_spanned(ty, "all threads would hold this `&mut`: take a `SliceMut<T>`"));
                }
                _ => return Err(Error::new_spanned(ty, "a kernel takes this by value, or as a slice")),
            },
            Type::Path(path) => match path.path.segments.last().map(|last| (&last.ident, &last.arguments)) {
                Some((name, PathArguments::AngleBracketed(arguments))) if name == "SliceMut" => {
                    match arguments.args.last() {
                        Some(GenericArgument::Type(element)) => Self::SliceMut(element),
                        _ => return Err(Error::new_spanned(ty, "expected `SliceMut<T>`")),
                    }
                }
                Some((name, _)) if name == "TensorMapRef" => Self::TensorMap,
                _ => Self::Value(ty),
            },
            _ => Self::Value(ty),
        })
    }

    /// What stands for it among the parameters of a `Kernel`.
    fn in_handle(&self) -> TokenStream {
        match self {
            Self::Slice(element) => quote!(&'static [#element]),
            Self::SliceMut(element) => quote!(::warpweft_std::SliceMut<'static, #element>),
            Self::Pointer(ty) => quote!(#ty),
            Self::TensorMap => quote!(::warpweft_std::tma::TensorMapRef),
            Self::Value(ty) => quote!(::warpweft_std::Value<#ty>),
        }
    }

    /// What the kernel's signature has of it.
    fn in_signature(&self) -> TokenStream {
        let (kind, ty) = match self {
            Self::Slice(element) => (b's', quote!(#element)),
            Self::SliceMut(element) => (b'S', quote!(#element)),
            Self::Pointer(TypePtr { elem, mutability, .. }) => {
                (if mutability.is_some() { b'P' } else { b'p' }, quote!(#elem))
            }
            Self::TensorMap => (b't', quote!(u8)),
            Self::Value(ty) => (b'v', quote!(#ty)),
        };
        quote!(::warpweft_std::__private::parameter::<#ty>(#kind))
    }

    /// The types of its PTX parameters.
    fn in_ptx(&self) -> Vec<TokenStream> {
        match self {
            Self::Slice(_) | Self::SliceMut(_) => vec![quote!(u64); 2],
            Self::Pointer(_) => vec![quote!(u64)],
            Self::TensorMap => vec![quote!(::warpweft_std::__private::instr::tma::TensorMap)],
            Self::Value(ty) => vec![quote!(#ty)],
        }
    }

    /// The function's argument, from the PTX parameters from number `index` on.
    fn argument(&self, index: usize) -> TokenStream {
        let ([first, address], [second, _]) = (names(index), names(index + 1));
        match self {
            Self::Slice(_) => quote!(::warpweft_std::__private::slice_at(#first, #second)),
            Self::SliceMut(_) => quote!(::warpweft_std::SliceMut::in_global(#first, #second)),
            Self::Pointer(ty) => quote!(#first as usize as #ty),
            Self::TensorMap => {
                quote!(::warpweft_std::__private::instr::entry::Arguments::new(&#first, #address).tensor_map(0))
            }
            Self::Value(_) => quote!(#first),
        }
    }
}

/// The names of a PTX parameter and of its address.
fn names(index: usize) -> [Ident; 2] {
    [format_ident!("__parameter_{index}"), format_ident!("__address_{index}")]
}

pub fn expand(Options { bounds: [threads, blocks], tier }: &Options, mut function: ItemFn) -> Result<TokenStream> {
    let (docs, visibility) = crate::take_public_parts(&mut function);
    let (name, parameters) = (&function.sig.ident, crate::parameters_of(&function)?);
    if let ReturnType::Type(_, ty) = &function.sig.output {
        return Err(Error::new_spanned(ty, "a kernel returns nothing: write the result to a `SliceMut`"));
    }
    if let Some(extra) = parameters.get(MAX_PARAMETERS) {
        return Err(Error::new_spanned(extra, format!("a kernel may have {MAX_PARAMETERS} parameters: pass a struct")));
    }

    let (mut labels, mut in_handle, mut in_ptx, mut arguments) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let mut in_signature = Vec::new();
    for parameter in parameters {
        let passing = Passing::of(&parameter.ty)?;
        labels.push(match &*parameter.pat {
            Pat::Ident(binding) => binding.ident.to_string(),
            pattern => pattern.to_token_stream().to_string(),
        });
        in_signature.push(passing.in_signature());
        in_handle.push(passing.in_handle());
        arguments.push(passing.argument(in_ptx.len()));
        in_ptx.extend(passing.in_ptx());
    }
    let declarations = in_ptx.iter().enumerate().map(|(index, ty)| {
        let ([parameter, address], index) = (names(index), Literal::usize_unsuffixed(index));
        quote!(#parameter @ #address[#index]: #ty)
    });

    // Under its own name, the function could be shadowed by those that `entry_point!` declares.
    let (label, handle) = (name.to_string(), name.clone());
    let declarations = quote!(#(#declarations),*);
    function.sig.ident = Ident::new("__kernel", name.span());
    Ok(quote! {
        #(#docs)*
        #[allow(clippy::type_complexity)]
        #visibility const fn #handle() -> ::warpweft_std::Kernel<(#(#in_handle,)*)> {
            #[allow(dead_code)]
            #function

            let entry = ::warpweft_std::__private::entry_point!(
                #label,
                ::warpweft_std::__private::bounds(
                    ::warpweft_std::__private::kernel::Tier::#tier,
                    [(#threads) as u32, (#blocks) as u32],
                    &[#(#in_signature),*],
                ),
                | #declarations | __kernel(#(#arguments),*)
            );
            ::warpweft_std::Kernel { entry, parameter_names: &[#(#labels),*], parameters: ::core::marker::PhantomData }
        }
    })
}
