//! The values of a sparse pattern's entries, and SDDMM's epilogue: `value = α acc factor + β value`.

use crate::prelude::*;

/// One value for each entry of a pattern, in each batch. Strides are in values.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Values {
    /// The first value.
    pub data: Global<u8>,
    /// From one batch to the next.
    pub batch_stride: u64,
    /// From one entry to the next.
    pub entry_stride: u64,
    /// Nonzero if they have the type that the operands are summed in, instead of the operands' own.
    pub wide: u64,
}

impl Values {
    /// The values from the first to that of an entry.
    pub fn index(&self, batch: u64, position: u32) -> u64 {
        batch * self.batch_stride + u64::from(position) * self.entry_stride
    }

    /// Reads a value, for operands of `T`.
    ///
    /// # Safety
    ///
    /// The operands hold `T`, the value exists, and no other thread is writing it.
    pub unsafe fn load<T: Element>(&self, index: u64) -> T::Acc {
        if self.is_wide::<T>() {
            self.data.cast::<T::Acc>().offset(index).load()
        } else {
            self.data.cast::<T>().offset(index).load().widen()
        }
    }

    /// Reads the values at the first `count` of some `positions` in a batch, all in flight together. The others are zero.
    ///
    /// # Safety
    ///
    /// The operands hold `T`, those values exist, and no other thread is writing them.
    pub unsafe fn load_each<T: Element, const N: usize>(
        &self,
        batch: u32,
        positions: [u32; N],
        count: u32,
    ) -> [T::Acc; N] {
        let index = |i: usize| self.index(batch.into(), positions[i]);
        if self.is_wide::<T>() {
            array::from_fn(|i| self.data.cast::<T::Acc>().offset(index(i)).load_if((i as u32) < count))
        } else {
            array::from_fn(|i| self.data.cast::<T>().offset(index(i)).load_if((i as u32) < count).widen())
        }
    }

    /// Writes the values at the first `count` of some `positions` in a batch.
    ///
    /// # Safety
    ///
    /// The operands hold `T`, those values exist, and no other thread is accessing them.
    pub unsafe fn store_each<T: Element, const N: usize>(
        &self,
        batch: u32,
        positions: [u32; N],
        count: u32,
        values: [T::Acc; N],
    ) {
        for i in 0..N {
            let index = self.index(batch.into(), positions[i]);
            if self.is_wide::<T>() {
                self.data.cast::<T::Acc>().offset(index).store_if((i as u32) < count, values[i]);
            } else {
                self.data.cast::<T>().offset(index).store_if((i as u32) < count, T::narrow(values[i]));
            }
        }
    }

    fn is_wide<T: Element>(&self) -> bool {
        size_of::<T>() == size_of::<T::Acc>() || self.wide != 0
    }
}

/// Where an SDDMM's results go, and what happens to them on the way.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Results {
    /// The output.
    pub values: Values,
    /// A factor for each result, laid out as the output, or null.
    pub factors: Global<u8>,
    /// The factor of every accumulator.
    pub alpha: Scalar,
    /// The factor of the old value.
    pub beta: Scalar,
    /// Nonzero if the old value is read.
    pub accumulates: u32,
    /// The bytes from one entry's value to the next if results are *plain*, else 0. Plain results have no factors, read
    /// nothing, and have the operands' type.
    pub plain_stride: u32,
}

impl Results {
    /// The function from an entry's accumulator and position to its result and address, if results are plain.
    pub fn plain<T: Element>(&self, batch: u64) -> impl Fn(T::Acc, u32) -> (T::Acc, Global<T>) + use<T> {
        let first = self.values.data.offset(batch * self.values.batch_stride * size_of::<T>() as u64);
        let (alpha, stride) = (T::Acc::from_scalar(self.alpha), u64::from(self.plain_stride));
        move |acc, position| (alpha * acc, first.offset(u64::from(position) * stride).cast())
    }

    /// Finishes and stores the result of one entry.
    ///
    /// # Safety
    ///
    /// The operands hold `T`, the entry exists, and no other thread finishes it.
    pub unsafe fn finish<T: Element>(&self, acc: T::Acc, batch: u64, position: u32) {
        let (values, index) = (&self.values, self.values.index(batch, position));
        let mut result = T::Acc::from_scalar(self.alpha) * acc;
        if !self.factors.is_null() {
            result = result * Values { data: self.factors, ..*values }.load::<T>(index);
        }
        if self.accumulates != 0 {
            result = T::Acc::from_scalar(self.beta).fma(values.load::<T>(index), result);
        }
        if values.is_wide::<T>() {
            values.data.cast::<T::Acc>().offset(index).store(result);
        } else {
            values.data.cast::<T>().offset(index).store(T::narrow(result));
        }
    }
}
