//! The optional first stage of the [epilogue](super::fusion): `acc = α scale acc + bias`.
//!
//! It takes what the common stage has no time for: a scale for each channel, and a bias that is wider than the operands
//! or differs from image to image. A run without those skips it with one branch.

use super::batches::in_batches;
use super::fusion::Place;
use crate::prelude::*;

/// The stage's operands. All zeros skip it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Affine {
    /// 1 if there is such a stage, and otherwise 0.
    pub is_active: u32,
    /// Nonzero if each image has a bias of its own.
    pub has_images: u32,
    /// The factor of the accumulator.
    pub alpha: Scalar,
    /// An element for each channel.
    pub scale: Term,
    /// An element for each channel, of each image if it [has images](Self::has_images).
    pub bias: Term,
    /// Which element of the result is in which image.
    pub images: Images,
}

/// A vector that is aligned only to its elements.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Term {
    /// Its first element, or null.
    pub data: Global<u8>,
    /// Nonzero if it has the accumulators' type. Otherwise it has the kernel's.
    pub is_wide: u64,
}

/// The image of an element is `offset % period / stride`. So no kernel need know how its rows or tiles were merged.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Images {
    /// The least stride of the result that is larger than the images'. The others are multiples of it.
    pub period: WideDivisor,
    /// The elements from one image of the result to the next.
    pub stride: WideDivisor,
    /// The last image, which also stands for any offset that lies in none.
    pub last: u64,
    /// The elements from one image's bias to the next.
    pub channels: u64,
}

impl Images {
    /// The image of the element at this `offset`, which is below 2⁶³.
    pub fn of(&self, offset: u64) -> u64 {
        self.stride.div_rem(self.period.div_rem(offset & u64::MAX >> 1).1).0.min(self.last)
    }
}

impl Term {
    /// Element number `index`, if that is `wanted` and the term is not null, and otherwise zero. `dtype` is the code of
    /// the kernel's [`DType`]. The loads are predicated, so that many can be in flight.
    ///
    /// # Safety
    ///
    /// The term is null or, if it is `wanted`, has that element.
    unsafe fn load<R: Real>(&self, dtype: u32, index: u64, wanted: bool) -> R {
        let (wanted, is_wide) = (wanted & !self.data.is_null(), self.is_wide != 0);
        if size_of::<R>() == 8 || dtype == DType::F32 as u32 {
            return self.data.cast::<R>().offset(index).load_if(wanted);
        }
        let (address, mut words) = (self.data.offset(index << (1 + u32::from(is_wide))), [0; 4]);
        address.cast::<u16>().load_words_if((wanted & !is_wide).into(), 1, &mut words);
        address.cast::<u32>().load_words_if((wanted & is_wide).into(), 1, &mut words);
        let narrow =
            if dtype == DType::F16 as u32 { half::f16::element(&words, 0) } else { half::bf16::element(&words, 0) };
        bytemuck::cast(if is_wide { f32::from_bits(words[0]) } else { narrow })
    }
}

impl Affine {
    /// The factor and the addend of one `channel` of an `image`, if they are `wanted`. `dtype` is the code of the
    /// kernel's [`DType`].
    ///
    /// # Safety
    ///
    /// If they are `wanted`, the result has that channel and image. The image is 0 unless each has a bias.
    pub unsafe fn load<R: Real>(&self, dtype: u32, [image, channel]: [u64; 2], wanted: bool) -> [R; 2] {
        let (alpha, scale) = (R::from_scalar(self.alpha), self.scale.load::<R>(dtype, channel, wanted));
        let bias = self.bias.load(dtype, image * self.images.channels + channel, wanted);
        [if self.scale.data.is_null() { alpha } else { alpha * scale }, bias]
    }

    /// Applies the stage, if there is one. Accumulator `i` has the image and the channel of `place(i % PLACES)`.
    ///
    /// # Safety
    ///
    /// The result has each place's channel. Its offset may be anything.
    pub unsafe fn apply<R: Real, const N: usize, const PLACES: usize>(
        &self,
        dtype: u32,
        mut acc: [R; N],
        place: impl Fn(usize) -> Place,
    ) -> [R; N] {
        if self.is_active == 0 {
            return acc;
        }
        let (places, mut images) = (array::from_fn::<_, PLACES, _>(place), [0; PLACES]);
        if self.has_images != 0 {
            images = array::from_fn(|i| self.images.of(places[i].offset));
        }
        let terms: [[R; 2]; PLACES] = array::from_fn(|i| self.load(dtype, [images[i], places[i].channel], true));
        for i in 0..N {
            acc[i] = acc[i].fma(terms[i % PLACES][0], terms[i % PLACES][1]);
        }
        acc
    }

    /// As [`Self::apply`], in a rolled loop, for a kernel that has no registers for all the loads. `place` gets the index of
    /// a batch's first accumulator, and a constant one within the batch.
    ///
    /// # Safety
    ///
    /// As [`Self::apply`].
    pub unsafe fn apply_in_batches<R: Real, const N: usize, const BATCH: usize>(
        &self,
        dtype: u32,
        acc: [R; N],
        place: impl Fn(u32, usize) -> Place,
    ) -> [R; N] {
        const { assert!(N.is_multiple_of(BATCH)) };
        if self.is_active == 0 {
            return acc;
        }
        in_batches::<R, N, BATCH>(acc, self.is_active, |first, batch| {
            let values = self.apply::<R, BATCH, BATCH>(dtype, array::from_fn(|i| batch[i]), |i| place(first, i));
            batch.copy_from_slice(&values);
        })
    }
}
