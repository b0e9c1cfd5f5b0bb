//! One tensor of a safetensors file. The others are not read, so a checkpoint may be larger than memory.

use std::cmp::Reverse;
use std::fs::File;
use std::io::Seek;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::{Number, Stored, check_data_length, read_exact};
use crate::memory;
use crate::tensor::Shape;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const SUGGESTIONS: usize = 5;

pub fn open(path: &Path, name: Option<&str>) -> Result<Stored> {
    let mut file = File::open(path)?;
    let metadata = read_header(&mut file)?;
    check_data_length(&mut file, metadata.data_len())?;
    let Some(name) = name else { bail!("name a tensor, as in FILE.safetensors:NAME: {}", suggest(&metadata, "")) };
    let info = metadata.info(name).with_context(|| format!("there is no such tensor: {}", suggest(&metadata, name)))?;

    let bytes = info.dtype.bitsize() / 8;
    let number = match info.dtype {
        Dtype::BOOL => Number::Bool,
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Number::Signed { bytes },
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Number::Unsigned { bytes },
        Dtype::BF16 => Number::Bf16,
        Dtype::F16 => Number::F16,
        Dtype::F32 => Number::F32,
        Dtype::F64 => Number::F64,
        other => bail!("it holds {other}, and only real floats of 16 bits or more, integers and booleans can be used"),
    };
    file.seek_relative(info.data_offsets.0.try_into()?)?;
    Ok(Stored { shape: Shape(info.shape.clone()), file, number, big_endian: false, first_axis_innermost: false })
}

/// Reads up to the data. The library checks that each tensor's bytes match its shape.
fn read_header(file: &mut File) -> Result<Metadata> {
    let mut length = [0; 8];
    read_exact(file, &mut length, "header")?;
    ensure!(&length != b"version ", "it is a Git LFS pointer: fetch the file itself with `git lfs pull`");
    let claimed = u64::from_le_bytes(length);
    ensure!(claimed <= MAX_HEADER_BYTES, "it is not a safetensors file: its header would have {claimed} bytes");
    ensure!(claimed <= file.metadata()?.len(), "the file is truncated: it ends within its header");
    let mut text = memory::zeros(claimed as usize)?;
    read_exact(file, &mut text, "header")?;
    serde_json::from_slice(&text).context("its header is damaged")
}

/// Lists the names that are most like `wanted`.
fn suggest(metadata: &Metadata, wanted: &str) -> String {
    let mut names = metadata.offset_keys();
    names.sort_by_cached_key(|name| {
        let shared_prefix = name.bytes().zip(wanted.bytes()).take_while(|(a, b)| a == b).count();
        (!name.contains(wanted), Reverse(shared_prefix), name.clone())
    });
    match names.len() {
        0 => "the file has none".into(),
        1..=SUGGESTIONS => format!("the file has {}", names.join(", ")),
        count => format!("the file has {} and {} more", names[..SUGGESTIONS].join(", "), count - SUGGESTIONS),
    }
}
