//! NumPy's `.npy` files.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use npyz::{AutoSerialize, Endianness, NpyHeader, Order, TypeChar, TypeStr, WriteOptions, WriterBuilder};
use warpweft::{DType, Element, f16};

use super::{CHUNK, Number, Stored, check_data_length, read_exact};
use crate::progress::Progress;
use crate::tensor::{Shape, Tensor};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;
const RECORDS: &str = "it holds records, not plain numbers";
const DAMAGED: &str = "its header does not describe an array of numbers";

pub fn open(path: &Path) -> Result<Stored> {
    let mut file = File::open(path)?;
    let header = read_header(&mut file)?;
    let npyz::DType::Plain(name) = header.dtype() else { bail!(RECORDS) };
    let number = number(&name)?;
    let shape = Shape(header.shape().iter().map(|&size| size.try_into()).collect::<Result<_, _>>()?);
    let bytes = shape.elements().checked_mul(number.bytes()).filter(|&bytes| bytes < usize::MAX);
    check_data_length(&mut file, bytes.with_context(|| format!("the size of its shape, {shape}, overflows"))?)?;
    let (big_endian, first_axis_innermost) = (name.endianness() == Endianness::Big, header.order() == Order::Fortran);
    Ok(Stored { shape, file, number, big_endian, first_axis_innermost })
}

/// Reads up to the data. `npyz` would allocate any length that the file claims, so it is given a bounded copy.
fn read_header(file: &mut File) -> Result<NpyHeader> {
    let mut magic = Vec::new();
    file.take(MAGIC.len() as u64).read_to_end(&mut magic)?;
    ensure!(!magic.is_empty(), "the file is empty");
    ensure!(!magic.starts_with(b"PK"), "it is a zip archive, such as .npz or .pt: save one array with numpy.save");
    ensure!(MAGIC.starts_with(&magic), "it is not a .npy file: save the array with numpy.save");

    let (mut version, mut length) = ([0; 2], [0; 4]);
    read_exact(file, &mut version, "header")?;
    let length_bytes = match version {
        [1, 0] => 2,
        [2 | 3, 0] => 4,
        [major, minor] => bail!("it has version {major}.{minor} of the format, and only 1.0, 2.0 and 3.0 are known"),
    };
    read_exact(file, &mut length[..length_bytes], "header")?;
    let claimed = u32::from_le_bytes(length) as usize;
    ensure!(claimed <= MAX_HEADER_BYTES, "its header claims {claimed} bytes, and the limit is {MAX_HEADER_BYTES}");
    let mut text = vec![0; claimed];
    read_exact(file, &mut text, "header")?;

    // A plain array has one dictionary and one tuple. The parser's time is exponential in the nesting of any more.
    let brackets = text.iter().filter(|byte| b"{([".contains(byte)).count();
    ensure!(brackets <= 2, "{}", if text.windows(2).any(|pair| pair == b"[(") { RECORDS } else { DAMAGED });
    let header = [MAGIC, &version, &length[..length_bytes], &text].concat();
    NpyHeader::from_reader(header.as_slice()).context(DAMAGED)
}

fn number(name: &TypeStr) -> Result<Number> {
    Ok(match (name.type_char(), name.size_field() as usize) {
        (TypeChar::Bool, _) => Number::Bool,
        (TypeChar::Int, bytes) => Number::Signed { bytes },
        (TypeChar::Uint, bytes) => Number::Unsigned { bytes },
        (TypeChar::Float, 2) => Number::F16,
        (TypeChar::Float, 4) => Number::F32,
        (TypeChar::Float, 8) => Number::F64,
        // The file does not say which long double it holds. Like NumPy, take it for this machine's.
        (TypeChar::Float, 16) if cfg!(target_arch = "x86_64") => Number::Extended,
        (TypeChar::Float, 16) => Number::Quadruple,
        (TypeChar::Complex, _) => bail!("it holds complex numbers ({name}), and only real ones can be used"),
        (TypeChar::RawData, _) => bail!("it holds untyped bytes ({name}), as NumPy saves bfloat16: save it as float32"),
        _ => bail!("it holds {name}, and only floats, integers and booleans can be used"),
    })
}

/// Writes a tensor in its own type, or as f32 if that is bf16, which NumPy lacks.
pub fn write<T: Element>(file: impl Write, tensor: &Tensor<T>) -> io::Result<()> {
    match T::DTYPE {
        DType::F16 => write_as::<f16, T>(file, tensor),
        DType::F64 => write_as::<f64, T>(file, tensor),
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
