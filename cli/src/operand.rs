//! Operands as the command line names them: a shape to fill with random numbers, or a tensor in a file.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result};
use warpweft::{DType, Element};

use crate::formats::{Stored, npy, npz, safetensors};
use crate::memory;
use crate::progress::Progress;
use crate::tensor::{Shape, Tensor};

/// Elements between two updates of the progress bar.
const CHUNK: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Random(Shape),
    Npy(PathBuf),
    /// A file, and the name of an array in it.
    Npz(PathBuf, String),
    /// A file, and the name of a tensor in it unless the user forgot that.
    Safetensors(PathBuf, Option<String>),
}

impl Source {
    /// The tensor that `text` names, if it is of the form `FILE.safetensors:NAME` or `FILE.npz:NAME`.
    pub fn named(text: &str) -> Option<Self> {
        let lower = text.to_ascii_lowercase();
        let split = |extension: &str| {
            let end = lower.find(&format!("{extension}:"))? + extension.len();
            Some((PathBuf::from(&text[..end]), String::from(&text[end + 1..])))
        };
        (split(".safetensors").map(|(path, name)| Self::Safetensors(path, Some(name))))
            // PyTorch's files are opened as the zip archives that they are, to be refused by name.
            .or_else(|| [".npz", ".pt", ".pth"].into_iter().find_map(split).map(|(path, name)| Self::Npz(path, name)))
            .or_else(|| lower.ends_with(".safetensors").then(|| Self::Safetensors(text.into(), None)))
    }
}

impl FromStr for Source {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(named) = Self::named(text) {
            return Ok(named);
        }
        let meant_as_shape = text.starts_with(|first: char| first.is_ascii_digit()) && !text.contains(['.', '/']);
        match text.parse() {
            Ok(shape) => Ok(Self::Random(shape)),
            Err(error) if meant_as_shape && !Path::new(text).exists() => Err(error),
            Err(_) => Ok(Self::Npy(text.into())),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Random(shape) => shape.fmt(f),
            Self::Npy(path) | Self::Safetensors(path, None) => path.display().fmt(f),
            Self::Npz(path, name) | Self::Safetensors(path, Some(name)) => write!(f, "{}:{name}", path.display()),
        }
    }
}

/// An operand whose shape is known, and whose values are not yet in memory.
pub struct Operand {
    pub shape: Shape,
    role: &'static str,
    source: Source,
    stored: Option<Stored>,
}

impl Operand {
    /// Reads no more than a header. `role` names the operand in messages, and seeds its random numbers.
    pub fn open(role: &'static str, source: &Source) -> Result<Self> {
        let operand = |shape, stored| Self { shape, role, source: source.clone(), stored };
        let stored = match source {
            Source::Random(shape) => return Ok(operand(shape.clone(), None)),
            Source::Npy(path) => npy::open(path),
            Source::Npz(path, name) => npz::open(path, name),
            Source::Safetensors(path, name) => safetensors::open(path, name.as_deref()),
        };
        let stored = stored.with_context(|| failure(role, source))?;
        Ok(operand(stored.shape.clone(), Some(stored)))
    }

    /// The tensor in its file, unless it is random.
    pub fn into_stored(self) -> Option<Stored> {
        self.stored
    }

    /// The values, each rounded to the nearest `T`. Those that do not fit it are mentioned in `notes`.
    pub fn load<T: Element>(self, notes: &mut Vec<String>) -> Result<Tensor<T>> {
        let Self { shape, role, source, stored } = self;
        let mut values = memory::zeros(shape.elements())?;
        let progress = Progress::bar(format!("Loading the {role}"), values.len());
        let Some(stored) = stored else {
            let seed = role.bytes().fold(0u64, |seed, byte| seed.rotate_left(8) ^ u64::from(byte));
            let mut random = fastrand::Rng::with_seed(seed);
            let [least, most] = match T::DTYPE {
                DType::I8 | DType::I32 => [-128.5, 127.5],
                DType::U8 => [-0.5, 255.5],
                _ => [-1.0, 1.0],
            };
            for chunk in values.chunks_mut(CHUNK) {
                chunk.fill_with(|| T::from_f64(random.f64() * (most - least) + least));
                progress.advance(chunk.len());
            }
            return Ok(Tensor { shape, values });
        };

        let mut rounding = Rounding::default();
        let put = |index: usize, value: f64| {
            values[index] = rounding.round(value);
            Ok(())
        };
        stored.read(|count| progress.advance(count), put).with_context(|| failure(role, &source))?;
        notes.extend(rounding.note::<T>(role));
        Ok(Tensor { shape, values })
    }
}

/// Values that are in memory already, rounded and noted as by [`Operand::load`].
pub fn round_all<T: Element>(role: &str, exact: &[f64], notes: &mut Vec<String>) -> Result<Vec<T>> {
    memory::admit_on_host(exact.len() * size_of::<T>(), &format!("the {role}'s values"))?;
    let (mut values, mut rounding) = (memory::zeros(exact.len())?, Rounding::default());
    values.iter_mut().zip(exact).for_each(|(slot, &value)| *slot = rounding.round(value));
    notes.extend(rounding.note::<T>(role));
    Ok(values)
}

/// Counts the values that rounding makes infinite or saturates and, for integers, all that it changes.
#[derive(Default)]
struct Rounding {
    misfits: usize,
}

impl Rounding {
    fn round<T: Element>(&mut self, value: f64) -> T {
        let rounded = T::from_f64(value);
        self.misfits += usize::from(match T::DTYPE {
            DType::I8 | DType::U8 | DType::I32 => rounded.to_f64() != value,
            DType::E4m3 | DType::E5m2 => value.abs() > T::from_f64(f64::MAX).to_f64(),
            _ => rounded.to_f64().is_infinite() && value.is_finite(),
        });
        rounded
    }

    fn note<T: Element>(self, role: &str) -> Option<String> {
        let (count, dtype) = (self.misfits, T::DTYPE);
        let (fault, fate) = match dtype {
            DType::I8 | DType::U8 | DType::I32 => ("no values of", "were rounded or saturated"),
            DType::E4m3 | DType::E5m2 => ("too large for", "were saturated"),
            _ => ("too large for", "are now infinite"),
        };
        (count > 0).then(|| format!("{count} of the {role}'s values are {fault} {dtype}, and {fate}"))
    }
}

fn failure(role: &str, source: &Source) -> String {
    format!("cannot read the {role} from {source}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_and_files_are_told_apart() {
        let parse = |text: &str| text.parse::<Source>().unwrap();
        assert_eq!(parse("8x64x56"), Source::Random(Shape(vec![8, 64, 56])));
        assert_eq!(parse("8×64, 56"), parse("8x64x56"));
        assert_eq!(parse("3x3.npy"), Source::Npy("3x3.npy".into()));
        assert_eq!(parse(r"C:\m.safetensors:a:0"), Source::Safetensors(r"C:\m.safetensors".into(), Some("a:0".into())));
        assert_eq!(parse("m.NPZ:layer/w"), Source::Npz("m.NPZ".into(), "layer/w".into()));
        assert_eq!("8x-1x3".parse::<Source>().unwrap_err().to_string(), "`-1` is not a whole number from 0 up");
    }
}
