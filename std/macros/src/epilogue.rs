//! `#[epilogue]`.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{Error, Ident, ItemFn, Result};

/// As many as the kernels have room for.
const MAX_PARAMETERS: usize = 4;

pub fn expand(element: TokenStream, mut function: ItemFn) -> Result<TokenStream> {
    let element = match element.to_string().as_str() {
        "bf16" | "f16" => quote!(::warpweft_std::#element),
        "f32" => element,
        _ => {
            return Err(Error::new(
                Span::call_site(),
                "expected the convolution's type: #[epilogue(bf16)], f16 or f32",
            ));
        }
    };
    let (docs, visibility) = crate::take_public_parts(&mut function);
    let count = crate::parameters_of(&function)?.len().checked_sub(1).filter(|&count| count <= MAX_PARAMETERS);
    let Some(count) = count else {
        let advice = format!("an epilogue takes a value, and up to {MAX_PARAMETERS} parameters of its channel");
        return Err(Error::new_spanned(&function.sig, advice));
    };

    let (handle, indices) = (function.sig.ident.clone(), 0..count);
    let label = handle.to_string();
    function.sig.ident = Ident::new("__function", handle.span());
    Ok(quote! {
        #(#docs)*
        #visibility const fn #handle() -> ::warpweft_std::Epilogue<#element> {
            #[inline(always)]
            #function

            struct __Function;

            impl ::warpweft_std::__private::tile::custom::Custom for __Function {
                const PARAMETERS: usize = #count;

                #[inline(always)]
                fn apply(x: f32, _parameters: ::warpweft_std::__private::tile::custom::Parameters) -> f32 {
                    __function(x #(, _parameters[#indices])*)
                }
            }

            ::warpweft_std::__epilogue!(#label, __Function, #element)
        }
    })
}
