//! Numbered lines of bounded length, and the words on them.
//!
//! Both are bytes, as old files have comments in any encoding.

use std::io::{BufRead, BufReader, Read};
use std::num::IntErrorKind;

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

/// With its ending. The format itself allows 1024 characters, which some comments pass.
pub const MAX_LINE_BYTES: usize = 1 << 16;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

pub struct Lines<'a> {
    text: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
    number: u64,
}

impl<'a> Lines<'a> {
    /// Unzips the source if it is gzipped, and obeys a byte-order mark.
    pub fn new(mut source: impl Read + 'a) -> Result<Self> {
        let mut start = Vec::new();
        source.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut start)?;
        let (is_gzip, source) = (start == GZIP_MAGIC, std::io::Cursor::new(start).chain(source));
        let bytes: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(source)) } else { Box::new(source) };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(Self { text: BufReader::with_capacity(MAX_LINE_BYTES, Box::new(text)), line: Vec::new(), number: 0 })
    }

    /// The number of the last line that was read, or that failed to be.
    pub fn number(&self) -> u64 {
        self.number.max(1)
    }

    /// The next line that is not blank.
    pub fn next_filled(&mut self) -> Result<Option<Words<'_>>> {
        self.next_with(<[u8]>::len)
    }

    /// The next line that is not blank without its comment.
    pub fn next_data(&mut self) -> Result<Option<Words<'_>>> {
        self.next_with(|line| line.iter().take_while(|&&byte| byte != b'%').count())
    }

    /// The next line that is not blank when cut to `length`.
    fn next_with(&mut self, length: impl Fn(&[u8]) -> usize) -> Result<Option<Words<'_>>> {
        loop {
            self.line.clear();
            let read = self.text.by_ref().take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut self.line);
            if let Ok(0) = read {
                return Ok(None);
            }
            self.number += 1;
            let bytes = read.map_err(|error| match error.raw_os_error() {
                Some(_) => anyhow!(error),
                None => anyhow!("the gzip stream is truncated or damaged: {error}"),
            })?;
            ensure!(bytes <= MAX_LINE_BYTES, "it is longer than the limit of {MAX_LINE_BYTES} bytes");
            self.line.truncate(length(&self.line));
            if !self.line.trim_ascii_start().is_empty() {
                return Ok(Some(Words(&self.line)));
            }
        }
    }
}

/// What is left of a line. Each method takes one word, which `what` names in an error.
pub struct Words<'a>(&'a [u8]);

impl<'a> Words<'a> {
    pub fn word(&mut self, what: &str) -> Result<&'a [u8]> {
        let rest = self.0.trim_ascii_start();
        let word;
        (word, self.0) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace).unwrap_or(rest.len()));
        ensure!(!word.is_empty(), "the {what} is missing");
        Ok(word)
    }

    /// One of some names, in any letter case.
    pub fn choice<T: Copy>(&mut self, what: &str, choices: &[(&str, T)]) -> Result<T> {
        let word = self.word(what)?;
        let found = choices.iter().find(|(name, _)| word.eq_ignore_ascii_case(name.as_bytes()));
        found.map(|&(_, choice)| choice).with_context(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            format!("the {what} is {}, but must be {}", quote(word), names.join(" or "))
        })
    }

    pub fn count(&mut self, what: &str) -> Result<u64> {
        let word = self.word(what)?;
        str::from_utf8(word).unwrap_or_default().parse::<u64>().map_err(|error| match error.kind() {
            IntErrorKind::PosOverflow => anyhow!("the {what} is {}, which overflows 64 bits", quote(word)),
            _ => anyhow!("the {what} is {}, but must be a whole number with no sign or point", quote(word)),
        })
    }

    /// One of `size` indices. The file counts them from 1, and the result from 0.
    pub fn index(&mut self, what: &str, size: u32) -> Result<u32> {
        match self.count(what)? {
            0 => bail!("the {what} is 0, but this format counts from 1"),
            index if index > size.into() => bail!("the {what} is {index}, but the matrix has only {size}"),
            index => Ok(index as u32 - 1),
        }
    }

    pub fn real(&mut self, what: &str) -> Result<f64> {
        let word = self.word(what)?;
        let text = str::from_utf8(word).unwrap_or_default();
        // Fortran marks a double's exponent with a D.
        let value = text.parse().or_else(|_| text.replace(['d', 'D'], "e").parse());
        value.map_err(|_| anyhow!("the {what} is {}, but must be a number such as -1.5e3", quote(word)))
    }

    /// Checks that no word is left.
    pub fn end(self) -> Result<()> {
        let rest = self.0.trim_ascii();
        ensure!(rest.is_empty(), "{} is left over at its end", quote(rest));
        Ok(())
    }
}

/// The start of some bytes, fit to print.
fn quote(bytes: &[u8]) -> String {
    const SHOWN: usize = 32;
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(SHOWN)]);
    format!("`{}{}`", text.escape_debug(), if bytes.len() > SHOWN { "..." } else { "" })
}
