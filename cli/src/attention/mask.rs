//! The flags that describe a mask, in place of a pattern's file.

use anyhow::{Result, bail};
use warpweft::Mask;

#[derive(clap::Args)]
#[group(id = "mask", conflicts_with_all = ["pattern", "transpose_pattern", "nodes"])]
pub struct MaskFlags {
    /// In place of --pattern: no query attends to a later key
    #[arg(long)]
    causal: bool,
    /// In place of --pattern: a query attends to so many keys on each side of its own, or before and after it (128,0)
    #[arg(long, value_name = "N", value_parser = parse_pair)]
    window: Option<[usize; 2]>,
    /// Exempts the first so many tokens from the window, or so many queries and keys (0,4)
    #[arg(long, value_name = "N", value_parser = parse_pair, requires = "window")]
    global_tokens: Option<[usize; 2]>,
    /// The position of the first query among the keys [default: 0]
    #[arg(long, value_name = "N")]
    query_offset: Option<isize>,
}

impl MaskFlags {
    pub fn mask(&self) -> Mask {
        let ([before, after], [queries, keys]) =
            (self.window.unwrap_or([usize::MAX; 2]), self.global_tokens.unwrap_or([0; 2]));
        let mask = Mask::new().window(before, after).global(queries, keys).offset(self.query_offset.unwrap_or(0));
        if self.causal { mask.causal() } else { mask }
    }
}

fn parse_pair(text: &str) -> Result<[usize; 2]> {
    let (first, second) = text.split_once(',').unwrap_or((text, text));
    let (Ok(first), Ok(second)) = (first.parse(), second.parse()) else {
        bail!("give one count, or two, as in 128,0");
    };
    Ok([first, second])
}
