//! File formats. No header is trusted: what it promises is compared with the file's length before anything is
//! allocated.

pub mod mtx;
pub mod npy;
mod number;
pub mod safetensors;

use std::cmp::Ordering;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek};

use anyhow::{Result, anyhow, bail};

use self::number::Number;
use crate::progress::Progress;
use crate::tensor::Shape;

/// Elements read or written at a time.
const CHUNK: usize = 1 << 16;

/// A dense tensor in a file, whose cursor is on the first element.
pub struct Stored {
    pub shape: Shape,
    file: File,
    number: Number,
    big_endian: bool,
    first_axis_innermost: bool,
}

impl Stored {
    /// Gives each value to `put`, with its index in logical order.
    pub fn read(mut self, progress: &Progress, mut put: impl FnMut(usize, f64)) -> Result<()> {
        let axes = 0..self.shape.len();
        let mut indices = if self.first_axis_innermost { self.shape.walk(axes.rev()) } else { self.shape.walk(axes) };
        let (elements, size) = (self.shape.elements(), self.number.bytes());
        let mut buffer = vec![0; CHUNK * size];
        for start in (0..elements).step_by(CHUNK) {
            let count = CHUNK.min(elements - start);
            let bytes = &mut buffer[..count * size];
            read_exact(&mut self.file, bytes, "data")?;
            for (element, index) in bytes.chunks_exact_mut(size).zip(&mut indices) {
                if self.big_endian {
                    element.reverse();
                }
                put(index, self.number.decode(element));
            }
            progress.advance(count);
        }
        Ok(())
    }
}

/// Fills `bytes` from the named part of a file.
fn read_exact(file: &mut File, bytes: &mut [u8], part: &str) -> Result<()> {
    file.read_exact(bytes).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => anyhow!("the file is truncated: it ends within its {part}"),
        _ => error.into(),
    })
}

/// Checks that exactly `promised` bytes follow the cursor. A pipe's length shows only as it is read.
fn check_data_length(file: &mut File, promised: usize) -> Result<()> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Ok(());
    }
    let actual = metadata.len().saturating_sub(file.stream_position()?);
    let fault = match actual.cmp(&(promised as u64)) {
        Ordering::Equal => return Ok(()),
        Ordering::Less => "is truncated",
        Ordering::Greater => "is damaged, or has had more appended",
    };
    bail!("the file {fault}: its header describes {promised} bytes of data, but {actual} follow")
}
