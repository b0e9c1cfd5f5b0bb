//! One tensor of a safetensors file. The others are not read, so a checkpoint may be larger than memory.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::input;
use super::names::{self, Listed};
use super::number::Number;
use super::stored::{Data, Stored, check_data_length, length_of, read_exact};
use crate::memory;
use crate::tensor::Shape;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub fn open(path: &Path, name: Option<&str>) -> Result<Stored> {
    let mut file = File::open(path)?;
    let metadata = read_header(&mut file)?;
    let info = name.and_then(|name| metadata.info(name));
    let info = info.ok_or_else(|| names::not_found("safetensors", metadata.offset_keys(), name))?;
    let (number, (start, end)) = (number(info.dtype)?, info.data_offsets);
    file.seek_relative(start.try_into()?)?;
    let data = Data::Stream(Box::new(file.take((end - start) as u64)));
    Ok(Stored { shape: Shape(info.shape.clone()), data, number, big_endian: false, first_axis_innermost: false })
}

pub(super) fn list(mut file: File) -> Result<Vec<Listed>> {
    let listed = |(name, info): (String, &TensorInfo)| {
        let (dtype, shape) = (info.dtype.to_string().to_lowercase(), Shape(info.shape.clone()));
        let refusal = number(info.dtype).err().map(|error| error.to_string());
        Listed { name, dtype: Some(dtype), shape: Some(shape), refusal }
    };
    Ok(read_header(&mut file)?.tensors().into_iter().map(listed).collect())
}

fn number(dtype: Dtype) -> Result<Number> {
    let bytes = dtype.bitsize() / 8;
    Ok(match dtype {
        Dtype::BOOL => Number::Bool,
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Number::Signed { bytes },
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Number::Unsigned { bytes },
        Dtype::F8_E4M3 => Number::E4m3,
        Dtype::F8_E5M2 => Number::E5m2,
        Dtype::BF16 => Number::Bf16,
        Dtype::F16 => Number::F16,
        Dtype::F32 => Number::F32,
        Dtype::F64 => Number::F64,
        other => bail!(
            "it holds {other}, and only real floats of 16 bits or more, E4M3, E5M2, integers and booleans can be used"
        ),
    })
}

/// Reads up to the data. The library checks that each tensor's bytes match its shape.
fn read_header(file: &mut File) -> Result<Metadata> {
    let mut length = [0; 8];
    read_exact(file, &mut length, "header")?;
    let claimed = u64::from_le_bytes(length);
    if claimed > MAX_HEADER_BYTES {
        drop(input::identify(length.as_slice().chain(file))?);
        bail!("it is not a safetensors file: its header would have {claimed} bytes");
    }
    ensure!(claimed <= file.metadata()?.len(), "the file is truncated: it ends within its header");
    let mut text = memory::zeros(claimed as usize)?;
    read_exact(file, &mut text, "header")?;
    let metadata: Metadata = serde_json::from_slice(&text).context("its header is damaged")?;
    check_data_length(length_of(file)?, length.len() as u64 + claimed, metadata.data_len())?;
    Ok(metadata)
}
