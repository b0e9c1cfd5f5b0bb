//! Test data, and its way between logical order on the host and strided device memory.

use warpweft::{Buffer, Element, Stream, View, ViewMut};

/// What operands hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    /// Uniform in ±1.
    Noise,
    /// −1, 0 and 1, whose sums are exact.
    Integers,
}

impl Fill {
    pub fn values<T: Element>(self, len: usize, random: &mut fastrand::Rng) -> Vec<T> {
        let mut value = || if self == Self::Noise { random.f64() * 2.0 - 1.0 } else { random.i8(-1..=1).into() };
        (0..len).map(|_| T::from_f64(value())).collect()
    }
}

/// NaN or, for an integer, a value that is not 0.
pub fn poison<T: Element>() -> T {
    Some(T::from_f64(f64::NAN)).filter(|nan| nan.to_f64().is_nan()).unwrap_or(T::from_f64(77.0))
}

/// A tensor on a device. Everything around and between its elements is [`poison`], so a stray read or write shows.
pub struct Placed<T> {
    buffer: Buffer<T>,
    start: usize,
    /// Where each element lies in the buffer, in logical order.
    offsets: Vec<usize>,
}

impl<T: Element> Placed<T> {
    /// Places `values` at an address with exactly this alignment.
    pub fn new(stream: &Stream, values: &[T], shape: &[usize], strides: &[usize], alignment: usize) -> Self {
        const GUARD: usize = 64;
        let start = (alignment / size_of::<T>()).max(1);
        let mut offsets = vec![start];
        for (&size, &stride) in shape.iter().zip(strides) {
            offsets = offsets.iter().flat_map(|&outer| (0..size).map(move |i| outer + i * stride)).collect();
        }
        assert_eq!(offsets.len(), values.len());
        let mut memory = vec![poison(); offsets.iter().max().unwrap_or(&start) + GUARD];
        offsets.iter().zip(values).for_each(|(&offset, &value)| memory[offset] = value);
        Self { buffer: stream.upload(&memory).unwrap(), start, offsets }
    }

    pub fn view(&self) -> View<'_, T> {
        self.buffer.view(self.start..).unwrap()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.buffer.view_mut(self.start..).unwrap()
    }

    /// The elements in logical order, of a tensor that may overlap itself.
    pub fn stored(&self, stream: &Stream) -> Vec<f64> {
        let memory = stream.download(&self.buffer).unwrap();
        self.offsets.iter().map(|&offset| memory[offset].to_f64()).collect()
    }

    /// The elements in logical order. Panics if anything else was written.
    pub fn values(&self, stream: &Stream) -> Vec<f64> {
        let mut memory: Vec<_> = stream.download(&self.buffer).unwrap().into_iter().map(T::to_f64).collect();
        let poison = poison::<T>().to_f64();
        let values = self.offsets.iter().map(|&offset| std::mem::replace(&mut memory[offset], poison)).collect();
        assert_eq!(
            memory.iter().position(|&value| !value.is_nan() && value != poison),
            None,
            "memory outside the tensor was written"
        );
        values
    }
}

/// A buffer of `len` elements that repeats a pattern, without a copy of it all on the host.
pub fn repeated<T: Element>(stream: &Stream, pattern: &[T], len: usize) -> Buffer<T> {
    let run = stream.upload(&pattern.repeat((1usize << 22).div_ceil(pattern.len()))).unwrap();
    let mut buffer = stream.zeros(len).unwrap();
    for start in (0..len).step_by(run.len()) {
        let count = run.len().min(len - start);
        stream.copy(run.view(..count).unwrap(), buffer.view_mut(start..start + count).unwrap()).unwrap();
    }
    buffer
}
