//! The whole [quantized epilogue](super) for a thread's block of results, in any type and layout.

use super::{Quantization, add_bits, byte_dtypes, is_integer, sum_value};
use crate::gemm::epilogue::destination::{RowOffset, Vectors};
use crate::gemm::epilogue::fusion::Epilogue;
use crate::prelude::*;
use crate::tile::bytes::{converts_fp8, fp8_values, fp8_word, integer_values, integer_word};
use crate::tile::element::{bf16, f16};

/// The channels of a block.
pub const CHANNELS: usize = 4;

/// Four elements as they are stored, in one, two or four words.
type Words = [u32; 4];

/// `ROWS` pixels of four neighbouring channels. Its values go by pixel and, innermost, by channel.
#[derive(Clone, Copy, Debug)]
pub struct Block<const ROWS: usize> {
    /// Where each pixel starts.
    pub rows: [RowOffset; ROWS],
    /// The first channel.
    pub channel: u64,
    /// How many of the channels the result has, from 0 to 4.
    pub channels: u32,
    /// The result's stride along its channels.
    pub channel_stride: u64,
    /// What is contiguous. Vectors of rows count only in a block of four.
    pub vectors: Vectors,
}

impl<const ROWS: usize> Block<ROWS> {
    /// Stores the results of these accumulators of `M`, whose zero points are gone. Returns their largest magnitude, if
    /// that is wanted. `tier` is the kernel's.
    ///
    /// # Safety
    ///
    /// The epilogue is as [`Quantized`](super::Quantized) describes it, the kernel may access its tensors, and no other
    /// thread stores these results.
    pub unsafe fn finish<M: Math, const N: usize>(
        &self,
        tier: Tier,
        (epilogue, quantization): (&Epilogue, &Quantization),
        acc: [f32; N],
    ) -> f32 {
        const { assert!(N == ROWS * CHANNELS) };
        let codec = Codec::<M> { tier, dtype: epilogue.dtype as u32, quantization, math: PhantomData };
        let (mut values, mut amax) = (self.affine::<M, N>(epilogue, quantization, acc), 0.0f32);
        let (has_residual, mut residual) = (!epilogue.residual.is_null(), [0.0; N]);
        if has_residual {
            residual = self.transposed(codec.decode(self.load(epilogue.residual, codec.bytes())));
        }
        let add_residual =
            |values: [f32; N]| array::from_fn(|i| f32::from_scalar(epilogue.beta).fma(residual[i], values[i]));

        if has_residual && epilogue.is_residual_last == 0 {
            values = add_residual(values);
        }
        // The two outputs share the code that stores.
        let mut is_output = epilogue.pre_activation.is_null();
        loop {
            if is_output {
                values = epilogue.activation.apply(values);
                if epilogue.is_residual_last != 0 {
                    values = add_residual(values);
                }
                if !quantization.amax.is_null() {
                    for i in 0..N {
                        let is_kept = self.rows[i / CHANNELS].is_kept() & (((i % CHANNELS) as u32) < self.channels);
                        amax = if is_kept { amax.max(values[i].abs()) } else { amax };
                    }
                }
            }
            let tensor = if is_output { epilogue.output } else { epilogue.pre_activation };
            self.store(tensor, codec.bytes(), codec.encode(self.transposed(values)));
            if is_output {
                return amax;
            }
            is_output = opaque(1) != 0;
        }
    }

    /// Applies α, the scale and the bias. A result of i32 stays in the accumulators' form.
    ///
    /// # Safety
    ///
    /// As [`Self::finish`].
    unsafe fn affine<M: Math, const N: usize>(
        &self,
        epilogue: &Epilogue,
        quantization: &Quantization,
        mut acc: [f32; N],
    ) -> [f32; N] {
        let (affine, dtype) = (&epilogue.affine, epilogue.dtype as u32);
        let first: [[f32; 2]; CHANNELS] = array::from_fn(|c| {
            affine.load(DType::F32 as u32, [0, self.channel + c as u64], (c as u32) < self.channels)
        });
        let mut biases: [f32; N] = array::from_fn(|i| first[i % CHANNELS][1]);
        if affine.has_images != 0 {
            for row in 0..ROWS {
                let index = affine.images.of(self.rows[row].0) * affine.images.channels + self.channel;
                for c in 0..CHANNELS {
                    let bias = affine.bias.data.cast::<f32>().offset(index).offset(c as u64);
                    biases[CHANNELS * row + c] = bias.load_if((c as u32) < self.channels);
                }
            }
        }
        if is_integer::<M>() && quantization.is_bias_integer != 0 {
            for i in 0..N {
                (acc[i], biases[i]) = (add_bits(acc[i], biases[i]), 0.0);
            }
        }
        if is_integer::<M>() && dtype == DType::I32 as u32 {
            return acc;
        }
        array::from_fn(|i| sum_value::<M>(acc[i]).fma(first[i % CHANNELS][0], biases[i]))
    }

    fn is_along_rows(&self) -> bool {
        ROWS == CHANNELS && self.vectors == Vectors::OF_ROWS
    }

    fn has_vectors(&self) -> bool {
        self.vectors != Vectors::NONE && (ROWS == CHANNELS || self.vectors != Vectors::OF_ROWS)
    }

    /// Takes values from the block's order to that of its [runs](Self::run), or back.
    fn transposed<const N: usize>(&self, values: [f32; N]) -> [f32; N] {
        if self.is_along_rows() {
            array::from_fn(|i| values[(i % CHANNELS * CHANNELS + i / CHANNELS) % N])
        } else {
            values
        }
    }

    /// The address of a *run* of four elements, and how many of them the result has. A run is a pixel's channels or, with
    /// vectors of rows, a channel's pixels.
    fn run<T: Pod>(&self, tensor: Global<T>, index: usize) -> (Global<T>, u32) {
        let (row, skip) = if self.is_along_rows() { (self.rows[0], index as u32) } else { (self.rows[index], 0) };
        (self.address(tensor, row, skip), if row.is_kept() { self.channels.saturating_sub(skip) } else { 0 })
    }

    /// The address of a pixel's channel number `skip` of the block. It builds on the tensor's, as offsets that several
    /// tensors shared would stay in registers.
    fn address<T: Pod>(&self, tensor: Global<T>, row: RowOffset, skip: u32) -> Global<T> {
        let first = tensor.offset(self.channel.wrapping_mul(self.channel_stride)).offset(row.0);
        first.offset(u64::from(skip).wrapping_mul(self.channel_stride))
    }

    /// The runs of a tensor with the result's strides, whose elements have so many `bytes`.
    ///
    /// # Safety
    ///
    /// It is an operand of the launch.
    unsafe fn load(&self, tensor: Global<u8>, bytes: u32) -> [Words; ROWS] {
        match bytes {
            1 => self.load_as(tensor),
            2 => self.load_as(tensor.cast::<u16>()),
            _ => self.load_as(tensor.cast::<u32>()),
        }
    }

    /// # Safety
    ///
    /// As [`Self::load`].
    unsafe fn load_as<T: Pod>(&self, tensor: Global<T>) -> [Words; ROWS] {
        let mut runs = [Words::default(); ROWS];
        if self.has_vectors() {
            for i in 0..ROWS {
                let (from, count) = self.run(tensor, i);
                from.load_words_if(count, CHANNELS, &mut runs[i]);
            }
            return runs;
        }
        for i in 0..ROWS * CHANNELS {
            let ((from, is_kept), byte) = (self.element(tensor, i), i % CHANNELS * size_of::<T>());
            let mut element = Words::default();
            from.load_words_if(is_kept.into(), 1, &mut element);
            runs[i / CHANNELS][byte / 4] |= element[0] << (byte % 4 * 8);
        }
        runs
    }

    /// Writes the `runs` to a tensor with the result's strides, whose elements have so many `bytes`.
    ///
    /// # Safety
    ///
    /// It is an output of the launch, and no other thread accesses these elements.
    unsafe fn store(&self, tensor: Global<u8>, bytes: u32, runs: [Words; ROWS]) {
        match bytes {
            1 => self.store_as(tensor, runs),
            2 => self.store_as(tensor.cast::<u16>(), runs),
            _ => self.store_as(tensor.cast::<u32>(), runs),
        }
    }

    /// # Safety
    ///
    /// As [`Self::store`].
    unsafe fn store_as<T: Pod>(&self, tensor: Global<T>, runs: [Words; ROWS]) {
        if self.has_vectors() {
            for i in 0..ROWS {
                let (to, count) = self.run(tensor, i);
                to.store_words_if(count > 0, CHANNELS, runs[i]);
            }
            return;
        }
        for i in 0..ROWS * CHANNELS {
            let ((to, is_kept), byte) = (self.element(tensor, i), i % CHANNELS * size_of::<T>());
            to.store_words_if(is_kept, 1, [runs[i / CHANNELS][byte / 4] >> (byte % 4 * 8); 4]);
        }
    }

    /// The address of the block's element number `index`, and whether the result has it.
    fn element<T: Pod>(&self, tensor: Global<T>, index: usize) -> (Global<T>, bool) {
        let (row, skip) = (self.rows[index / CHANNELS], (index % CHANNELS) as u32);
        (self.address(tensor, row, skip), row.is_kept() & (skip < self.channels))
    }
}

/// The conversions between f32 and the result's type, which is one that the arithmetic `M` can have.
struct Codec<'a, M> {
    tier: Tier,
    dtype: u32,
    quantization: &'a Quantization,
    math: PhantomData<M>,
}

impl<M: Math> Codec<'_, M> {
    fn is(&self, dtype: DType) -> bool {
        self.dtype == dtype as u32
    }

    /// Whether it is u8 or E5M2, given that it has 8 bits.
    fn is_second(&self) -> bool {
        self.dtype == byte_dtypes::<M>()[1]
    }

    /// The size of an element.
    fn bytes(&self) -> u32 {
        self.quantization.output_bytes
    }

    /// The stored values, less the zero point.
    fn decode<const ROWS: usize, const N: usize>(&self, runs: [Words; ROWS]) -> [f32; N] {
        fn each<const ROWS: usize, const N: usize>(runs: [Words; ROWS], of: impl Fn(Words) -> [f32; 4]) -> [f32; N] {
            array::from_fn(|i| of(runs[i / CHANNELS])[i % CHANNELS])
        }
        let zero_point = self.quantization.output_zero_point;
        match self.bytes() {
            1 if is_integer::<M>() => each(runs, |run| integer_values(self.is_second(), zero_point, run[0])),
            1 if self.is_second() => each(runs, |run| fp8_values(converts_fp8::<M>(self.tier), true, run[0])),
            1 => each(runs, |run| fp8_values(converts_fp8::<M>(self.tier), false, run[0])),
            2 if self.is(DType::Bf16) => each(runs, |run| array::from_fn(|i| bf16::element(&run, i))),
            2 => each(runs, |run| array::from_fn(|i| f16::element(&run, i))),
            _ => each(runs, bytemuck::cast),
        }
    }

    /// Scales and rounds the values, unless the result is i32.
    fn encode<const ROWS: usize, const N: usize>(&self, mut values: [f32; N]) -> [Words; ROWS] {
        fn each<const ROWS: usize>(values: &[f32], of: impl Fn([f32; 4]) -> Words) -> [Words; ROWS] {
            array::from_fn(|row| of(array::from_fn(|i| values[CHANNELS * row + i])))
        }
        let (tier, &Quantization { output_factor, output_zero_point, .. }) = (self.tier, self.quantization);
        if output_factor != 1.0 {
            values = array::from_fn(|i| values[i] * output_factor);
        }
        match self.bytes() {
            1 if is_integer::<M>() => {
                each(&values, |run| [integer_word(self.is_second(), output_zero_point, run), 0, 0, 0])
            }
            1 if self.is_second() => each(&values, |run| [fp8_word(converts_fp8::<M>(tier), true, run), 0, 0, 0]),
            1 => each(&values, |run| [fp8_word(converts_fp8::<M>(tier), false, run), 0, 0, 0]),
            2 if self.is(DType::Bf16) => {
                each(&values, |run| [bf16::word_on(tier, &run, 0), bf16::word_on(tier, &run, 1), 0, 0])
            }
            2 => each(&values, |run| [f16::word_on(tier, &run, 0), f16::word_on(tier, &run, 1), 0, 0]),
            _ => each(&values, bytemuck::cast),
        }
    }
}
