//! The one epilogue: `output = activation(α acc + β residual + bias)`, after an optional [affine](super::affine) stage.
//! The residual may also come after the activation, and the activation's input may be stored too.

use super::activation::Function;
use super::affine::Affine;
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
    /// The function that follows.
    pub activation: Function,
    /// A second output with the same strides, for the activation's input, or null.
    pub pre_activation: Global<u8>,
    /// 1 if the residual, which is then not null, is added after the activation, and otherwise 0.
    pub is_residual_last: u32,
    /// Nonzero if all but the affine stage is [`Self::combine`] and a [short](Function::is_short) activation.
    pub is_short: u32,
    /// The discriminant of the [`DType`] of both outputs and the residual.
    pub dtype: u64,
    /// The stage before. If it is active, it has α and the bias, and those above are 1 and null.
    pub affine: Affine,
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
    /// The results of some accumulators, which have passed [`Affine::apply`].
    ///
    /// The kernel knows where each belongs, so it supplies the accesses: `load` and `store` are for a tensor with the
    /// output's strides. None is called for an absent tensor.
    pub fn apply<R: Real, const N: usize>(
        &self,
        acc: [R; N],
        load: impl Fn(Global<u8>) -> [R; N],
        bias: impl FnOnce() -> [R; N],
        store: impl FnOnce(Global<u8>, [R; N]),
    ) -> [R; N] {
        let is_residual_first = !self.residual.is_null() & (self.is_residual_last == 0);
        let residual = if is_residual_first { load(self.residual) } else { [R::ZERO; N] };
        let values = self.combine(acc, residual, if self.bias.is_null() { [R::ZERO; N] } else { bias() });
        if !self.pre_activation.is_null() {
            store(self.pre_activation, values);
        }
        let mut values = self.activation.apply(values);
        if self.is_residual_last != 0 {
            let residual = load(self.residual);
            for i in 0..N {
                values[i] = R::from_scalar(self.beta).fma(residual[i], values[i]);
            }
        }
        values
    }

    /// The arithmetic between the affine stage and the [activation](super::activation), for every kernel. Absent tensors
    /// count as zeros.
    pub fn combine<R: Real, const N: usize>(&self, acc: [R; N], residual: [R; N], mut bias: [R; N]) -> [R; N] {
        let (alpha, beta) = (R::from_scalar(self.alpha), R::from_scalar(self.beta));
        for i in 0..N {
            bias[i] = alpha.fma(acc[i], beta.fma(residual[i], bias[i]));
        }
        bias
    }

    /// One of the two rounds in which a kernel with f32 accumulators can apply the epilogue, with the same code. Neither has
    /// a residual last. The second adds that, and is needed only if there is one.
    #[must_use]
    pub fn round(&self, is_second: bool) -> Self {
        let residual = if is_second || self.is_residual_last == 0 { self.residual } else { Global::new(0) };
        if is_second {
            Self { residual, beta: self.beta, alpha: Scalar::new(1.0, DType::F32), ..Self::zeroed() }
        } else {
            Self { residual, is_residual_last: 0, ..*self }
        }
    }

    /// The same epilogue for a filter gradient, which has no affine stage, no second output and no residual last. Saying
    /// so with constants leaves their code out.
    #[must_use]
    pub fn of_filter_gradient(&self) -> Self {
        Self { pre_activation: Global::new(0), is_residual_last: 0, affine: Affine::zeroed(), ..*self }
    }

    /// Whether the outputs and the residual hold f32, although the kernel's operands are a 16-bit `T`. There is then no
    /// bias but that of the affine stage.
    pub fn is_wider_than<T>(&self) -> bool {
        size_of::<T>() == 2 && self.dtype as u32 == DType::F32 as u32
    }

    /// Finishes and stores one element.
    ///
    /// # Safety
    ///
    /// The operands hold `T`, `place` is in bounds, and no other thread finishes it.
    pub unsafe fn finish<T: Element>(&self, acc: T::Acc, place: Place) {
        self.finish_as(T::DTYPE as u32, acc, place);
    }

    /// Finishes and stores one element of the type that accumulates in `R` and whose [`DType`] has this `code`.
    ///
    /// # Safety
    ///
    /// The operands hold that type, `place` is in bounds, and no other thread finishes it.
    pub unsafe fn finish_as<R: Real>(&self, code: u32, acc: R, place: Place) {
        let load = |tensor: Global<u8>, index: u64| -> [R; 1] {
            with_summed_element!(R, code, T => bytemuck::cast(tensor.cast::<T>().offset(index).load().widen()))
        };
        let store = |tensor: Global<u8>, value: [R; 1]| {
            with_summed_element!(R, code, T => {
                tensor.cast::<T>().offset(place.offset).store(T::narrow(bytemuck::cast(value)));
            });
        };
        let acc = self.affine.apply::<R, 1, 1>(code, [acc], |_| place);
        store(
            self.output,
            self.apply(acc, |tensor| load(tensor, place.offset), || load(self.bias, place.channel), store),
        );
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
