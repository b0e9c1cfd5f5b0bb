//! Which arguments suit which parameters of a kernel, and their bytes.

use warpweft_kernels::instr::entry::packed_offset;
use warpweft_std::{SliceMut, Value};

use crate::prelude::*;
use crate::{View, ViewMut};

/// A launch's arguments so far. Nothing outside this crate can name it, which seals the traits that take one.
pub struct Packed<'a> {
    pub(super) stream: &'a Stream,
    /// Those of the parameters that are left.
    names: &'static [&'static str],
    pub(super) bytes: Vec<u8>,
    /// Where each PTX parameter starts.
    pub(super) offsets: Vec<usize>,
    pub(super) regions: Vec<Region>,
}

impl<'a> Packed<'a> {
    pub(super) fn new(stream: &'a Stream, names: &'static [&'static str]) -> Self {
        Self { stream, names, bytes: Vec::new(), offsets: Vec::new(), regions: Vec::new() }
    }

    /// The name of the parameter whose turn it is.
    pub(super) fn name(&self) -> &'static str {
        self.names[0]
    }

    /// Adds a PTX parameter.
    pub(super) fn push<T: Pod>(&mut self, value: T) {
        let offset = packed_offset(self.bytes.len(), size_of::<T>());
        self.offsets.push(offset);
        self.bytes.resize(offset, 0);
        self.bytes.extend(bytemuck::bytes_of(&value));
    }

    /// Lets the kernel read a view, and returns its address and length.
    pub(super) fn read<T>(&mut self, view: View<'_, T>) -> Result<[u64; 2]> {
        let address = view.read_on(self.stream, &self.described())?;
        Ok(self.region::<T>(address, view.len(), false))
    }

    fn write<T>(&mut self, mut view: ViewMut<'_, T>) -> Result<[u64; 2]> {
        let address = view.write_on(self.stream, &self.described())?;
        Ok(self.region::<T>(address, view.len(), true))
    }

    fn described(&self) -> String {
        format!("argument `{}`", self.name())
    }

    fn region<T>(&mut self, address: u64, len: usize, writable: bool) -> [u64; 2] {
        self.regions.push(Region { name: self.name(), address, bytes: (len * size_of::<T>()) as u64, writable });
        // An empty buffer has no address, but a slice may not be null.
        [if len == 0 { align_of::<T>() as u64 } else { address }, len as u64]
    }
}

/// What a launch may pass for a kernel's parameter of type `P`. It is sealed.
#[diagnostic::on_unimplemented(
    message = "a kernel's parameter of type `{P}` cannot take a `{Self}`",
    label = "an argument of the wrong type",
    note = "`&[T]` takes `&Buffer<T>`, `SliceMut<T>` takes `&mut Buffer<T>`, and `Value<T>` takes a `T`"
)]
pub trait Argument<P> {
    #[doc(hidden)]
    fn pack(self, packed: &mut Packed<'_>) -> Result<()>;
}

#[diagnostic::do_not_recommend]
impl<T: Pod> Argument<Value<T>> for T {
    fn pack(self, packed: &mut Packed<'_>) -> Result<()> {
        packed.push(self);
        Ok(())
    }
}

/// Stamps the arguments of parameters that are memory. A slice has two PTX parameters, and a pointer the first of those.
macro_rules! memory_arguments {
    ($($parameter:ty: $access:ident, $words:literal, [$($argument:ty),*];)*) => {$($(
        #[diagnostic::do_not_recommend]
        impl<T: Pod> Argument<$parameter> for $argument {
            fn pack(self, packed: &mut Packed<'_>) -> Result<()> {
                packed.$access::<T>(self.into())?.into_iter().take($words).for_each(|word| packed.push(word));
                Ok(())
            }
        }
    )*)*};
}

memory_arguments! {
    &'static [T]: read, 2, [&Buffer<T>, View<'_, T>];
    *const T: read, 1, [&Buffer<T>, View<'_, T>];
    SliceMut<'static, T>: write, 2, [&mut Buffer<T>, ViewMut<'_, T>];
    *mut T: write, 1, [&mut Buffer<T>, ViewMut<'_, T>];
}

/// A tuple with an [`Argument`] for each of the parameters in the tuple `P`. It is sealed.
#[diagnostic::on_unimplemented(
    message = "a kernel with the parameters `{P}` cannot take `{Self}`",
    note = "pass a tuple with one argument for each parameter, such as `(&x, &mut y)` or `(&mut y,)`"
)]
pub trait Arguments<P> {
    #[doc(hidden)]
    fn pack(self, packed: &mut Packed<'_>) -> Result<()>;
}

/// Stamps the tuples of each length.
macro_rules! tuples {
    () => {
        impl Arguments<()> for () {
            fn pack(self, _: &mut Packed<'_>) -> Result<()> {
                Ok(())
            }
        }
    };
    ($($argument:ident $parameter:ident)+) => {
        impl<$($argument: Argument<$parameter>, $parameter),+> Arguments<($($parameter,)+)> for ($($argument,)+) {
            #[allow(non_snake_case, reason = "each value has its type's name")]
            fn pack(self, packed: &mut Packed<'_>) -> Result<()> {
                let ($($argument,)+) = self;
                $(
                    $argument.pack(packed)?;
                    packed.names = &packed.names[1..];
                )+
                Ok(())
            }
        }
        tuples!(@shorter $($argument $parameter)+);
    };
    (@shorter $first:ident $its:ident $($rest:ident)*) => { tuples!($($rest)*); };
}
tuples!(A0 P0 A1 P1 A2 P2 A3 P3 A4 P4 A5 P5 A6 P6 A7 P7 A8 P8 A9 P9 A10 P10 A11 P11 A12 P12 A13 P13 A14 P14 A15 P15);
