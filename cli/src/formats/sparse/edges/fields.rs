//! The fields on one line of an edge list.

use csv_core::{Reader, ReaderBuilder};

use crate::formats::delimiter::Delimiter;

/// Splits lines, and keeps the fields of the last.
pub struct Fields {
    delimiter: Delimiter,
    reader: Reader,
    line: Vec<u8>,
    text: Vec<u8>,
    ends: Vec<usize>,
    len: usize,
}

impl Fields {
    pub fn new(delimiter: Delimiter) -> Self {
        let reader = ReaderBuilder::new().delimiter(delimiter.byte()).build();
        Self { delimiter, reader, line: Vec::new(), text: Vec::new(), ends: Vec::new(), len: 0 }
    }

    pub fn split(&mut self, line: &[u8]) {
        self.line.clear();
        if self.delimiter == Delimiter::Blanks {
            for word in line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()) {
                self.line.extend(word.iter().chain(b" "));
            }
        } else {
            self.line.extend(line);
        }
        self.line.push(b'\n');
        self.text.resize(self.line.len(), 0);
        self.ends.resize(self.line.len(), 0);
        self.reader.reset();
        (.., self.len) = self.reader.read_record(&self.line, &mut self.text, &mut self.ends);
        self.len = (0..self.len).rfind(|&at| !self.get(at).is_empty()).map_or(0, |last| last + 1);
    }

    /// The fields up to the last that is not empty.
    pub fn len(&self) -> usize {
        self.len
    }

    /// A field without its quotes and padding. Past the last it is empty.
    pub fn get(&self, at: usize) -> &[u8] {
        if at >= self.len {
            return &[];
        }
        self.text[at.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[at]].trim_ascii()
    }
}
