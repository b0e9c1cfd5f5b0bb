//! The one epilogue: `output = activation(α acc + β residual + bias)`.

use super::activation::Function;
use crate::prelude::*;

/// The neighbouring channels that are finished together: one 16-byte access of 16-bit elements, or two of f32.
pub const VECTOR: usize = 8;

/// Where results go, and what happens to them on the way.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Epilogue {
    /// The output tensor.
    pub output: Global<u8>,
    /// A tensor with the output's strides, which may be the output itself, or null.
    pub residual: Global<u8>,
    /// One element per channel, or null. It is aligned only to its element.
    pub bias: Global<u8>,
    /// The factor of the accumulator.
    pub alpha: Scalar,
    /// The factor of the residual.
    pub beta: Scalar,
    /// The function that is applied last.
    pub activation: Function,
    /// Keeps the size a multiple of 16 bytes.
    pub padding: u64,
}

/// One element's place in the output.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// Elements from the start of the tensor.
    pub offset: u64,
    /// Its channel.
    pub channel: u64,
}

impl Epilogue {
    /// The results of some accumulators.
    ///
    /// The kernel knows where each belongs, so it supplies the loads: `per_element` reads a tensor with the output's
    /// strides, and `per_channel` one with an element for each channel. Neither is called for an absent tensor.
    pub fn apply<R: Real, const N: usize>(
        &self,
        acc: [R; N],
        per_element: impl FnOnce(Global<u8>) -> [R; N],
        per_channel: impl Fn(Global<u8>) -> [R; N],
    ) -> [R; N] {
        let residual = if self.residual.is_null() { [R::ZERO; N] } else { per_element(self.residual) };
        let per_channel = |tensor: Global<u8>| if tensor.is_null() { [R::ZERO; N] } else { per_channel(tensor) };
        self.activation.apply(self.combine(acc, residual, per_channel))
    }

    /// All arithmetic before the [activation](super::activation), for every kernel. A new operation goes here, and its
    /// operands in [`Epilogue`].
    ///
    /// Absent tensors count as zeros.
    pub fn combine<R: Real, const N: usize>(
        &self,
        acc: [R; N],
        residual: [R; N],
        per_channel: impl Fn(Global<u8>) -> [R; N],
    ) -> [R; N] {
        let (alpha, beta, mut values) = (R::from_scalar(self.alpha), R::from_scalar(self.beta), per_channel(self.bias));
        for i in 0..N {
            values[i] = alpha.fma(acc[i], beta.fma(residual[i], values[i]));
        }
        values
    }

    /// The `per_channel` loader of a kernel that has loaded the `bias` ahead, and loads no other such tensor.
    pub fn preloaded_bias<V>(&self, bias: impl Fn() -> V) -> impl Fn(Global<u8>) -> V {
        move |tensor| {
            debug_assert!(tensor == self.bias, "this kernel needs a load for the new per-channel operand");
            bias()
        }
    }

    /// Finishes and stores one element.
    ///
    /// # Safety
    ///
    /// The operands hold `T`, `place` is in bounds, and no other thread finishes it.
    pub unsafe fn finish<T: Element>(&self, acc: T::Acc, place: Place) {
        let at = |index: u64| move |tensor: Global<u8>| [tensor.cast::<T>().offset(index).load().widen()];
        let [result] = self.apply([acc], at(place.offset), at(place.channel));
        self.output.cast::<T>().offset(place.offset).store(T::narrow(result));
    }

    /// Finishes and stores one element of the type that accumulates in `R` and whose [`DType`] has this `code`.
    ///
    /// # Safety
    ///
    /// The operands hold that type, `place` is in bounds, and no other thread finishes it.
    pub unsafe fn finish_as<R: Real>(&self, code: u32, acc: R, place: Place) {
        with_summed_element!(R, code, T => self.finish::<T>(bytemuck::cast(acc), place));
    }
}

/// Reads `V` neighbouring elements that need only an element's alignment, as a bias does: in one access if they happen
/// to be aligned to their size, and otherwise one by one.
///
/// # Safety
///
/// They lie in an operand of the launch, and together have 2, 4, 8 or 16 bytes.
pub unsafe fn load_unaligned<T: Packed, const V: usize>(first: Global<T>) -> [f32; V] {
    let mut values = [0.0; V];
    if first.address().is_multiple_of(size_of::<[T; V]>() as u64) {
        let mut words = [0; 4];
        first.load_words_if(1, V, &mut words);
        for i in 0..V {
            values[i] = T::element(&words, i);
        }
    } else {
        for i in 0..V {
            values[i] = first.offset(i as u64).load().widen();
        }
    }
    values
}

/// If `wanted`, rounds the first `V` of `results`, and stores them in one access. Only bf16 needs `sm_80`.
///
/// # Safety
///
/// If `wanted`, they lie in an output, aligned to their size, and no other thread is accessing them.
pub unsafe fn store_vector_if<T: Packed, const V: usize>(to: Global<T>, wanted: bool, results: &[f32]) {
    store_vector_on::<T, V>(if T::DTYPE == DType::F16 { Tier::Sm70 } else { Tier::Sm80 }, to, wanted, results);
}

/// [`store_vector_if`], by the instructions of a constant `tier`.
///
/// # Safety
///
/// If `wanted`, the results lie in an output, aligned to their size, and no other thread is accessing them.
pub unsafe fn store_vector_on<T: Packed, const V: usize>(tier: Tier, to: Global<T>, wanted: bool, results: &[f32]) {
    if V == 1 {
        let result = if is_before_ampere(tier) { T::narrow(results[0]) } else { T::narrow_natively(results[0]) };
        return to.store_if(wanted, result);
    }
    let mut words = [0; 4];
    for i in 0..(V * size_of::<T>() / 4).min(4) {
        words[i] = T::word_on(tier, results, i);
    }
    to.store_words_if(wanted, V, words);
}
