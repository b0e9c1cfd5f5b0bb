//! Splits LLVM's assembly into one compact, self-contained PTX module per kernel.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail, ensure};
use regex_lite::Captures;

const NOTICE: &str = "// Generated from kernels-gpu/ by `cargo xtask ptx`. Do not edit.";
const ENTRY: &str = ".visible .entry ";
const DYNAMIC_SMEM: &str = "dynamic_smem";
/// The copy engine reads a tensor map only at a multiple of this many bytes.
const TENSOR_MAP_ALIGNMENT: u32 = 64;
/// What LLVM's registers of 1, 16, 32 and 64 bits start with after their `%`, and what they start with instead.
const REGISTER_PREFIXES: [(&str, &str); 4] = [("p", "p"), ("rs", "h"), ("r", "r"), ("rd", "d")];
/// Each type of scratch register, and what its names start with.
const SCRATCH_PREFIXES: [(&str, &str); 4] = [("pred", "q"), ("b16", "s"), ("b32", "t"), ("b64", "u")];

/// A regular expression that is compiled once.
macro_rules! regex {
    ($pattern:literal) => {{
        use regex_lite::Regex;
        use std::sync::LazyLock;
        static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("the pattern is valid"));
        &*REGEX
    }};
}
pub(crate) use regex;

/// A PTX module that holds one kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    /// The name of its entry point.
    pub kernel: String,
    /// Its text.
    pub ptx: String,
}

impl Module {
    /// The architecture in its `.target` directive, such as `sm_90a`.
    pub fn target(&self) -> Option<&str> {
        self.ptx.lines().find_map(|line| line.strip_prefix(".target "))
    }
}

/// Splits the assembly of a family into modules, in order of name.
///
/// Fails, naming every culprit, if a kernel lacks its marker or needs anything but registers and dynamic shared memory.
pub fn split(assembly: &str) -> Result<Vec<Module>> {
    let Assembly { version, outside, entries } = Assembly::parse(assembly)?;
    ensure!(!entries.is_empty(), "there is no kernel: is the family listed in `table/mod.rs`?");
    let is_dynamic_smem =
        |line: &&str| line.starts_with(".extern .shared ") && line.ends_with(&format!(" {DYNAMIC_SMEM}[];"));
    let (dynamic_smem, strays): (Vec<_>, Vec<_>) =
        outside.lines().filter(|line| line.starts_with('.')).partition(is_dynamic_smem);

    let module = |entry: &Entry| {
        let (text, (target, least)) = (entry.render()?, target_of(entry.marker.target)?);
        for statement in text.lines() {
            let opcode = statement.split(' ').find(|word| !word.starts_with('@')).unwrap_or_default();
            ensure!(opcode != ".local", "it uses local memory, as for an array indexed at run time: {statement}");
            ensure!(opcode.split('.').next() != Some("call"), "it calls a function, not inlined: {statement:.160}");
        }
        let mixes_integers = regex!(r"wgmma\.mma_async\S+\.(u8\.s8|s8\.u8) ").is_match(&text);
        let has_fp8_mma = regex!(r"mma\.sync\S+\.(e4m3|e5m2)\.f32 ").is_match(&text);
        let least = if mixes_integers || has_fp8_mma { BYTE_INSTRUCTIONS } else { least };
        let target = if has_fp8_mma && target == "sm_80" { "sm_89" } else { target };
        let mut ptx = format!("{NOTICE}\n{}", header(target, least.max(version)));
        if text.contains(DYNAMIC_SMEM) {
            ptx += dynamic_smem.first().with_context(|| format!("it uses {DYNAMIC_SMEM}, which is not declared"))?;
            ptx += "\n";
        }
        Ok(Module { kernel: entry.name.clone(), ptx: ptx + &text })
    };
    let (mut modules, mut faults) = (Vec::new(), Vec::new());
    for entry in &entries {
        match module(entry) {
            Ok(module) => modules.push(module),
            Err(fault) => faults.push(format!("{}: {fault}", entry.name)),
        }
    }
    faults.extend(strays.iter().map(|stray| format!("a function or data lies outside the kernels: {stray:.160}")));
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(modules)
}

/// A PTX ISA version: major, minor.
type Version = (u32, u32);

/// The first version whose `wgmma` multiplies signed bytes by unsigned ones, and whose `mma.sync` takes FP8.
const BYTE_INSTRUCTIONS: Version = (8, 4);

/// The `.target` with this `number`, and the oldest PTX version with all of its instructions, so that old drivers load it.
pub(crate) fn target_of(number: u32) -> Result<(&'static str, Version)> {
    Ok(match number {
        70 => ("sm_70", (6, 0)),
        75 => ("sm_75", (6, 5)),
        80 => ("sm_80", (7, 0)),
        90 => ("sm_90a", (8, 0)),
        other => bail!("its target is {other}, which is not 70, 75, 80 or 90"),
    })
}

pub(crate) fn header(target: &str, (major, minor): Version) -> String {
    format!(".version {major}.{minor}\n.target {target}\n.address_size 64\n")
}

/// LLVM's assembly of a crate.
pub(crate) struct Assembly {
    /// The version that LLVM's own instructions need.
    pub version: Version,
    /// The lines of all that is neither the header nor a kernel.
    pub outside: String,
    /// The kernels, in order of name.
    pub entries: Vec<Entry>,
}

impl Assembly {
    pub fn parse(assembly: &str) -> Result<Self> {
        // The instruction layer's `collective!` leaves these, only to keep LLVM from copying what follows them.
        let assembly = regex!(r"bar\.warp\.sync\s+0;").replace_all(assembly, "");
        let mut chunks = assembly.split(ENTRY);
        let (mut outside, mut entries) = (strip_comments(chunks.next().unwrap_or_default()), Vec::new());
        for chunk in chunks {
            let (entry, rest) = Entry::parse(chunk)?;
            outside += &rest;
            entries.extend((entry.marker.threads > 0).then_some(entry));
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        let version = regex!(r"\.version (\d+)\.(\d+)").captures(&outside).context("there is no .version directive")?;
        let lines = outside.lines().map(str::trim_end);
        let lines =
            lines.filter(|line| !line.is_empty() && !regex!(r"^\.(version|target|address_size) ").is_match(line));
        let outside = lines.flat_map(|line| [line, "\n"]).collect();
        Ok(Self { version: (version[1].parse()?, version[2].parse()?), outside, entries })
    }
}

/// What `entry_point!` leaves in a comment.
pub(crate) struct Marker {
    pub target: u32,
    threads: u32,
    resident_blocks: u32,
    pub signature: u32,
}

impl Marker {
    fn find(text: &str) -> Option<Self> {
        let marker = text[text.find("// warpweft:")?..].lines().next()?;
        let fields = regex!(r"target=(\d+) threads=(\d+) resident_blocks=(\d+) signature=(\d+)").captures(marker)?;
        let number = |index: usize| fields[index].parse().ok();
        Some(Self { target: number(1)?, threads: number(2)?, resident_blocks: number(3)?, signature: number(4)? })
    }
}

/// One kernel's part of the assembly.
pub(crate) struct Entry {
    pub name: String,
    pub marker: Marker,
    parameters: Vec<String>,
    body: String,
}

impl Entry {
    /// Parses the text that follows `.visible .entry`, and also returns what follows the kernel's closing brace.
    fn parse(chunk: &str) -> Result<(Self, String)> {
        let text = strip_comments(chunk);
        let head = regex!(r"^([\w$]+)\(([^)]*)\)\s*\{")
            .captures(&text)
            .with_context(|| format!("expected a kernel without directives, found {text:.160}"))?;
        let name = head[1].to_owned();
        let marker =
            Marker::find(chunk).with_context(|| format!("{name} was declared by neither #[kernel] nor `rows!`"))?;
        let (body, rest) = split_at_closing_brace(&text[head[0].len()..])
            .with_context(|| format!("{name}: its braces do not pair"))?;
        let rename = |text: &str| {
            text.replace(&format!("{name}_param_0"), "params").replace(&format!("{name}_param_"), "params")
        };
        let (parameters, body) = (rename(&head[2]).split(',').map(compact).collect(), rename(body));
        Ok((Self { name, marker, parameters, body }, rest.to_owned()))
    }

    /// Its definition, with its launch bounds.
    pub fn render(&self) -> Result<String> {
        let statements = statements(&self.body)?.join("\n");
        let mut body = shorten_registers(&flatten_scratch_scopes(&renumber_labels(&statements)));
        comment_out_beyond(self.marker.target, &mut body);

        let mut parameters = self.parameters.clone();
        for map in regex!(r"params(\d*);\ncvta\.param").captures_iter(&body) {
            let (parameter, alignment) = (&mut parameters[map[1].parse().unwrap_or(0)], regex!(r"\.align \d+"));
            ensure!(alignment.is_match(parameter), "it reads a tensor map, but `{parameter}` has no .align to raise");
            *parameter = alignment.replace(parameter, format!(".align {TENSOR_MAP_ALIGNMENT}")).into_owned();
        }

        let (name, parameters, Marker { threads, resident_blocks, .. }) =
            (&self.name, parameters.join(","), &self.marker);
        Ok(format!(
            "{ENTRY}{name}({parameters})\n.maxntid {threads}\n.minnctapersm {resident_blocks}\n{{\n{body}\n}}\n"
        ))
    }
}

/// Comments out the optional statements that a `target` lacks. For newer GPUs, the library's loader restores them.
pub(crate) fn comment_out_beyond(target: u32, ptx: &mut String) {
    *ptx = ptx.replace("from_sm_80 ", if target < 80 { "//sm_80 " } else { "" });
    if target < 90 {
        *ptx = ptx.replace("griddepcontrol.", "//pdl griddepcontrol.");
    }
}

fn strip_comments(text: &str) -> String {
    text.lines().flat_map(|line| [line.split_once("//").map_or(line, |(code, _)| code), "\n"]).collect()
}

/// Splits text that follows an opening brace around the brace that closes it.
fn split_at_closing_brace(text: &str) -> Option<(&str, &str)> {
    let mut depth = 1;
    for (at, brace) in text.match_indices(['{', '}']) {
        depth += if brace == "{" { 1 } else { -1 };
        if depth == 0 {
            return Some((&text[..at], &text[at + 1..]));
        }
    }
    None
}

/// A body's statements, labels and scope braces. Lines mean nothing: one `asm!` may hold several, or part of one.
fn statements(body: &str) -> Result<Vec<String>> {
    let mut statements = Vec::new();
    let mut rest = body.trim_start();
    while !rest.is_empty() {
        // An opcode such as `ld.shared::cta` has colons too, but only after a dot.
        let (word, after_word) = split_identifier(rest);
        let last = if rest.starts_with(['{', '}']) {
            0
        } else if after_word.starts_with(':') {
            word.len()
        } else {
            rest.find(';').with_context(|| format!("a statement has no semicolon: {rest:.160}"))?
        };
        statements.push(compact(&rest[..=last]));
        rest = rest[last + 1..].trim_start();
    }
    Ok(statements)
}

/// Keeps only the white space that separates two words.
fn compact(statement: &str) -> String {
    let mut text = String::with_capacity(statement.len());
    for word in statement.split_whitespace() {
        if !(text.is_empty() || text.ends_with([',', '{']) || word.starts_with([',', ';', '}'])) {
            text.push(' ');
        }
        text += word;
    }
    text
}

/// Numbers LLVM's labels in order of appearance. Their own names hold the kernel's position in its family.
fn renumber_labels(body: &str) -> String {
    let mut numbers = HashMap::new();
    let mut pieces = body.split("$L_");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (label, rest) = split_identifier(piece);
        let next = numbers.len();
        text += &format!("$L{}{rest}", numbers.entry(label).or_insert(next));
    }
    text
}

/// Replaces each scope that only declares a scratch register by a numbered register, which the kernel declares.
///
/// LLVM and the instruction layer open such a scope for each use. Each keeps a register of its own, as reusing one could
/// change how ptxas allocates the hardware's.
fn flatten_scratch_scopes(body: &str) -> String {
    let mut counts = BTreeMap::new();
    let scope = regex!(r"\{\n\.reg \.(pred|b16|b32|b64) (\w+);\n((?:[^.\n].*;\n)+)\}");
    let body = scope.replace_all(body, |scope: &Captures| {
        let &(ty, prefix) = SCRATCH_PREFIXES.iter().find(|(ty, _)| *ty == &scope[1]).expect("the pattern lists them");
        let count = counts.entry((ty, prefix)).or_insert(0);
        let register = format!("{prefix}{count}");
        *count += 1;
        let rename = |word: &Captures| if word[0] == scope[2] { &register } else { &word[0] }.to_owned();
        regex!(r"[\w%$.:]+").replace_all(scope[3].trim_end(), rename).into_owned()
    });
    let declarations = counts.iter().map(|((ty, prefix), count)| format!(".reg .{ty} {prefix}<{count}>;\n"));
    declarations.chain([body.into_owned()]).collect()
}

/// Gives LLVM's registers names of one letter and their number. They are a tenth of the text.
fn shorten_registers(body: &str) -> String {
    let mut pieces = body.split('%');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (class, rest) = piece.split_at(piece.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(piece.len()));
        match REGISTER_PREFIXES.iter().find(|(llvm, _)| *llvm == class) {
            Some((_, prefix)) => text.extend([prefix, rest]),
            // A special register, such as `%tid`.
            None => text.extend(["%", piece]),
        }
    }
    text
}

/// Splits `text` after the identifier, perhaps empty, with which it starts.
fn split_identifier(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !(c.is_ascii_alphanumeric() || c == '_' || c == '$'));
    text.split_at(end.unwrap_or(text.len()))
}
