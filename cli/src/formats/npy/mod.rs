//! NumPy's `.npy` files.

mod header;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Result, bail};
use npyz::{AutoSerialize, WriteOptions, WriterBuilder};
use warpweft::{DType, Element, f16};

pub(super) use self::header::Header;
use super::input::{self, Kind};
use super::npz;
use super::stored::{CHUNK, Data, Stored, length_of};
use crate::progress::Progress;
use crate::tensor::Tensor;

const NOT_NPY: &str = "it is not a .npy file: save the array with numpy.save";

pub fn open(path: &Path) -> Result<Stored> {
    let file = File::open(path)?;
    match input::identify(file.try_clone()?)? {
        (Kind::Npy, source) => from_stream(Box::new(source), length_of(&file)?),
        (Kind::Zip, _) => Err(npz::Archive::new(file)?.not_found(None)),
        (Kind::Gzip, _) => bail!("it is compressed with gzip: unpack it first"),
        _ => bail!(NOT_NPY),
    }
}

/// Reads the header of a file of this `length`, if that is known.
pub(super) fn from_stream(mut source: Box<dyn Read>, length: Option<u64>) -> Result<Stored> {
    Header::read(&mut source)?.describe(Data::Stream(source), length)
}

/// Writes a tensor in its own type, or as f32 if that is bf16 or FP8, which NumPy lacks.
pub fn write<T: Element>(file: impl Write, tensor: &Tensor<T>) -> io::Result<()> {
    match T::DTYPE {
        DType::F16 => write_as::<f16, T>(file, tensor),
        DType::F64 => write_as::<f64, T>(file, tensor),
        DType::I8 => write_as::<i8, T>(file, tensor),
        DType::U8 => write_as::<u8, T>(file, tensor),
        DType::I32 => write_as::<i32, T>(file, tensor),
        _ => write_as::<f32, T>(file, tensor),
    }
}

fn write_as<U: Element + AutoSerialize, T: Element>(file: impl Write, tensor: &Tensor<T>) -> io::Result<()> {
    let shape: Vec<_> = tensor.shape.iter().map(|&size| size as u64).collect();
    let mut writer = WriteOptions::<U>::new().default_dtype().shape(&shape).writer(file).begin_nd()?;
    let progress = Progress::bar("Writing", tensor.values.len());
    for chunk in tensor.values.chunks(CHUNK) {
        writer.extend(chunk.iter().map(|value| U::from_f64(value.to_f64())))?;
        progress.advance(chunk.len());
    }
    writer.finish()
}
