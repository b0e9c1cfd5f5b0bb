//! Moving tensors between logical order on the host and a packed layout on a device.
//!
//! They go a piece at a time, so that changing the layout needs no second copy.

use std::ops::Range;

use anyhow::Result;
use warpweft::{Buffer, Element, Stream};

use crate::memory;
use crate::progress::Progress;
use crate::tensor::{Shape, Tensor};

const PIECE: usize = 1 << 20;

pub fn upload<T: Element>(stream: &Stream, tensor: &Tensor<T>, strides: &[usize]) -> Result<Buffer<T>> {
    fill(stream, tensor.values.len(), tensor.shape.in_memory_order(strides).map(|index| tensor.values[index]))
}

/// A buffer for a result. It holds NaN, so that an element that is never written cannot pass for right. An integer
/// holds 0.
pub fn poisoned<T: Element>(stream: &Stream, len: usize) -> Result<Buffer<T>> {
    fill(stream, len, std::iter::repeat(T::from_f64(f64::NAN)))
}

pub fn download<T: Element>(stream: &Stream, buffer: &Buffer<T>, shape: Shape, strides: &[usize]) -> Result<Tensor<T>> {
    let (mut values, mut indices) = (memory::zeros(buffer.len())?, shape.in_memory_order(strides));
    in_pieces("Downloading", buffer.len(), |range, piece| {
        stream.download_into(buffer.view(range)?, piece)?;
        piece.iter().zip(&mut indices).for_each(|(&value, index)| values[index] = value);
        Ok(())
    })?;
    Ok(Tensor { shape, values })
}

/// A buffer of the first `len` of `values`.
pub fn fill<T: Element>(stream: &Stream, len: usize, values: impl Iterator<Item = T>) -> Result<Buffer<T>> {
    let mut buffer = stream.zeros(len)?;
    overwrite(stream, &mut buffer, values).map(|()| buffer)
}

/// Gives a buffer as many of `values` as it holds.
pub fn overwrite<T: Element>(
    stream: &Stream,
    buffer: &mut Buffer<T>,
    mut values: impl Iterator<Item = T>,
) -> Result<()> {
    in_pieces("Uploading", buffer.len(), |range, piece| {
        piece.iter_mut().zip(&mut values).for_each(|(slot, value)| *slot = value);
        stream.upload_into(piece, buffer.view_mut(range)?)
    })
}

/// Calls `step` with each piece of `0..len`, and as much scratch memory.
fn in_pieces<T: Element>(
    label: &str,
    len: usize,
    mut step: impl FnMut(Range<usize>, &mut [T]) -> warpweft::Result<()>,
) -> Result<()> {
    let (mut scratch, progress) = (memory::zeros(len.min(PIECE))?, Progress::bar(label, len));
    for start in (0..len).step_by(PIECE) {
        let count = PIECE.min(len - start);
        step(start..start + count, &mut scratch[..count])?;
        progress.advance(count);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use warpweft::{Arch, Device};

    use super::*;

    #[test]
    fn a_tensor_of_several_pieces_is_transposed_there_and_back() {
        let stream = Device::emulated(Arch::Sm90).stream().unwrap();
        let (rows, columns) = (3, PIECE / 2 + 1);
        let values = (0..rows * columns).map(|index| index as f32).collect();
        let tensor = Tensor { shape: Shape(vec![rows, columns]), values };

        let buffer = upload(&stream, &tensor, &[1, rows]).unwrap();
        let transposed = (0..rows * columns).map(|offset| (offset % rows * columns + offset / rows) as f32);
        assert!(stream.download(&buffer).unwrap().into_iter().eq(transposed));
        assert!(download(&stream, &buffer, tensor.shape, &[1, rows]).unwrap().values == tensor.values);
    }
}
