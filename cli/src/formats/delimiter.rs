//! What separates the fields of a table in text.

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Delimiter {
    Comma,
    Semicolon,
    Tab,
    /// Any run of spaces and tabs.
    Blanks,
}

impl Delimiter {
    /// The one that a line has. A comma comes late, as it may also be part of a number.
    pub fn of(line: &[u8]) -> Self {
        let line = line.trim_ascii();
        match line.iter().position(|&byte| byte == b'\t') {
            Some(at) if !b",;".contains(&line[at - 1]) => Self::Tab,
            _ if line.contains(&b';') => Self::Semicolon,
            _ if line.contains(&b',') => Self::Comma,
            _ => Self::Blanks,
        }
    }

    /// What a CSV reader splits at. Each run of blanks must first be made one space.
    pub fn byte(self) -> u8 {
        match self {
            Self::Comma => b',',
            Self::Semicolon => b';',
            Self::Tab => b'\t',
            Self::Blanks => b' ',
        }
    }
}
