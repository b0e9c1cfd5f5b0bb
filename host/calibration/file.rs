//! The file that `warpweft calibrate` writes. `docs/calibration.md` describes its format.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::{Calibration, Field};
use crate::{Device, Error, Result};

const FORMAT: u32 = 1;
/// The revision of the cost models. Raise it when a formula changes and its constants do not.
const FORMULAS: u32 = 4;
/// No calibration comes near this size.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// All that every format has in common.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    format: u32,
    /// The version of warpweft that wrote it.
    warpweft: String,
    /// The [`fingerprint`] of the table that the fit started from.
    models: String,
    gpu: String,
    arch: String,
    /// By model and by name.
    constants: BTreeMap<String, BTreeMap<String, Vec<f64>>>,
}

impl Device {
    /// The same device, whose plans use the cost models that `warpweft calibrate` fitted to it and wrote to `path`.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the file cannot be read or is damaged. [`Error::Unsupported`] if it is for another
    /// card, is stale because the cost models have changed since, or has a newer format.
    pub fn with_calibration(&self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failure = |cause| format!("cannot use the calibration {}: {cause}", path.display());
        let text = read(path).map_err(|error| Error::InvalidArgument(failure(error.to_string())))?;
        let table = parse(&text, self).map_err(|fault| match fault {
            Fault::Damaged(cause) => Error::InvalidArgument(failure(format!("it is damaged: {}", cause.trim_end()))),
            Fault::Unsuitable(cause) => Error::Unsupported(failure(cause)),
        })?;
        let mut device = self.clone();
        device.target.calibration = intern(table);
        Ok(device)
    }
}

/// The text of the file that gives `device` this table.
pub fn text(table: &Calibration, device: &Device) -> String {
    let mut constants = BTreeMap::<_, BTreeMap<_, _>>::new();
    for Field { model: [model, _], name, values } in { *table }.fields() {
        constants.entry(model.into()).or_default().insert(name.into(), values.into());
    }
    let contents = Contents {
        format: FORMAT,
        warpweft: env!("CARGO_PKG_VERSION").into(),
        models: fingerprint(device),
        gpu: device.name().into(),
        arch: device.arch().to_string(),
        constants,
    };
    toml::to_string(&contents).expect("TOML has all these types")
}

/// The values that a file may give a constant. Far beyond them, estimates overflow.
pub fn legal_range(built_in: f64) -> RangeInclusive<f64> {
    built_in / 16.0..=built_in * 16.0
}

enum Fault {
    Damaged(String),
    Unsuitable(String),
}

fn parse(text: &str, device: &Device) -> Result<Calibration, Fault> {
    let damaged = |error: toml::de::Error| Fault::Damaged(error.to_string());
    match toml::from_str::<Version>(text).map_err(damaged)?.format {
        FORMAT => (),
        0 => return Err(Fault::Damaged("there is no format 0".into())),
        newer => {
            let cause = format!("it has format {newer}, and this version reads {FORMAT}: update warpweft");
            return Err(Fault::Unsuitable(cause));
        }
    }
    let Contents { warpweft, models, gpu, arch, constants, .. } = toml::from_str(text).map_err(damaged)?;
    if gpu != device.name() || arch != device.arch().to_string() {
        let cause = format!("it is for {gpu} ({arch}), but {device} is {} ({})", device.name(), device.arch());
        return Err(Fault::Unsuitable(cause));
    }
    let mut table = *Calibration::of(device.arch());
    if models != fingerprint(device) {
        return Err(Fault::Unsuitable(format!(
            "it is stale, as the cost models have changed since warpweft {warpweft} wrote it: run `warpweft \
             calibrate` again"
        )));
    }

    for Field { model: [model, _], name, values } in table.fields() {
        let damaged = |cause: String| Err(Fault::Damaged(format!("{model}.{name} {cause}")));
        let Some(given) = constants.get(model).and_then(|fields| fields.get(name)) else {
            return damaged("is missing".into());
        };
        if given.len() != values.len() {
            return damaged(format!("has {} values, but must have {}", given.len(), values.len()));
        }
        for (value, given) in values.iter_mut().zip(given) {
            let range = legal_range(*value);
            if !range.contains(given) {
                return damaged(format!("has {given}, but must be from {} to {}", range.start(), range.end()));
            }
            *value = *given;
        }
    }
    Ok(table)
}

/// A hash of what a fit for this card starts from: the formulas, the card's rates, and the built-in constants.
fn fingerprint(device: &Device) -> String {
    let (mut hash, mut table) = (Xxh3::new(), *Calibration::of(device.arch()));
    hash.update(format!("{FORMULAS} {:?}", device.target.rates).as_bytes());
    for Field { model: [model, _], name, values } in table.fields() {
        hash.update(format!("{model}.{name}").as_bytes());
        values.iter().for_each(|value| hash.update(&value.to_le_bytes()));
    }
    format!("{:016x}", hash.digest())
}

fn read(path: &Path) -> io::Result<String> {
    let mut text = String::new();
    if File::open(path)?.take(MAX_FILE_BYTES).read_to_string(&mut text)? as u64 == MAX_FILE_BYTES {
        return Err(io::Error::other("it is too large to be one"));
    }
    Ok(text)
}

/// Recipes borrow their table for good, so the process keeps one copy of each that differs, of under 2 KiB.
fn intern(table: Calibration) -> &'static Calibration {
    static LOADED: Mutex<Vec<&Calibration>> = Mutex::new(Vec::new());
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    loaded.iter().copied().find(|&known| *known == table).unwrap_or_else(|| {
        let table = &*Box::leak(Box::new(table));
        loaded.push(table);
        table
    })
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;
    use crate::Arch;

    fn l4() -> Device {
        Device::emulated_card("l4".parse().unwrap())
    }

    fn fitted() -> Calibration {
        let mut table = *Calibration::of(Arch::Sm89);
        (table.fma.tile_cycles, table.halo.k_block_cycles) = (4321.0, [100.0 / 3.0, 70.0]);
        table
    }

    fn load(bytes: impl AsRef<[u8]>, device: &Device) -> Result<&'static Calibration> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        device.with_calibration(&file).map(|device| device.target.calibration)
    }

    #[test]
    fn a_table_is_read_back_exactly_whatever_an_editor_did_to_its_lines() {
        let text = text(&fitted(), &l4());
        let first = load(&text, &l4()).unwrap();
        assert_eq!(*first, fitted());
        for text in [format!("\u{feff}{text}"), text.replace('\n', "\r\n")] {
            assert!(std::ptr::eq(load(text, &l4()).unwrap(), first));
        }
    }

    #[test]
    fn damage_is_named() {
        let text = text(&fitted(), &l4());
        for (bytes, cause) in [
            (Vec::new(), "missing field `format`"),
            (b"\x93NUMPY".into(), "UTF-8"),
            (vec![b' '; 2 << 20], "too large"),
            (text[..text.find("4321").unwrap()].into(), "it is damaged: TOML parse error at line"),
            (text[..text.find("[constants.wgrad]").unwrap()].into(), "wgrad.launch_us is missing"),
            (text.replace("4321.0", "1.0, 2.0").into(), "fma.tile_cycles has 2 values, but must have 1"),
            (text.replace("4321.0", "-1").into(), "fma.tile_cycles has -1, but must be from"),
            (text.replace("4321.0", "nan").into(), "fma.tile_cycles has NaN"),
        ] {
            let error = load(bytes, &l4()).unwrap_err();
            assert!(matches!(&error, Error::InvalidArgument(message) if message.contains(cause)), "{error}");
        }
        let error = l4().with_calibration("absent.toml").unwrap_err().to_string();
        assert!(error.starts_with("cannot use the calibration absent.toml: "), "{error}");
    }

    #[test]
    fn a_sound_file_that_does_not_suit_says_why() {
        /// Format 1, which every later version must still understand.
        const OLD: &str = "format = 1\nwarpweft = \"0.1.0\"\nmodels = \"0123456789abcdef\"\ngpu = \"emulated l4\"\n\
                           arch = \"sm_89\"\n[constants.retired]\nlaunch_us = [2.0]\n";
        for (text, cause) in [
            (OLD, "it is stale, as the cost models have changed since warpweft 0.1.0"),
            ("format = 2\ngpu = 7", "it has format 2, and this version reads 1"),
            (&text(&fitted(), &Device::emulated(Arch::Sm89)), "is for emulated sm_89 (sm_89), but emulated:l4 is"),
        ] {
            let error = load(text, &l4()).unwrap_err();
            assert!(matches!(&error, Error::Unsupported(message) if message.contains(cause)), "{error}");
        }
    }
}
