//! Reads a user's PTX file, whose form `ptx-builder/src/program.rs` describes.

use crate::prelude::*;

const KERNEL_MARK: &str = "\n// kernel ";
const END_OF_HEADER: &str = ".address_size 64\n";

/// A file's kernels, and the declarations that they share.
#[derive(derive_more::Debug)]
#[debug("{:?}", self.names())]
pub(super) struct Program {
    declarations: String,
    kernels: Vec<Section>,
}

/// One kernel's part of a file.
pub(super) struct Section {
    name: String,
    pub tier: Tier,
    version: String,
    pub static_shared_bytes: u32,
    pub signature: u32,
    definition: String,
}

impl Program {
    pub fn parse(ptx: &str) -> Result<Self> {
        // Git may have changed the line endings of a committed file.
        let ptx = ptx.replace("\r\n", "\n");
        let mut parts = ptx.split(KERNEL_MARK);
        let declarations = parts.next().and_then(|top| top.split_once(END_OF_HEADER.trim_end()));
        let kernels = parts.map(Section::parse).collect::<Option<Vec<_>>>().filter(|kernels| !kernels.is_empty());
        match declarations.zip(kernels).filter(|_| !ptx.contains('\0')) {
            Some(((_, declarations), kernels)) => Ok(Self { declarations: declarations.into(), kernels }),
            None => Err(Error::InvalidArgument(
                "the text is not PTX as warpweft-builder writes it, with a `// kernel` line before each kernel".into(),
            )),
        }
    }

    pub fn find(&self, name: &str) -> Result<&Section> {
        self.kernels.iter().find(|kernel| kernel.name == name).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "the PTX has no kernel {name}, so it is stale, another crate's, or for too early an architecture. It has {}",
                self.names().join(", ")
            ))
        })
    }

    /// A module that has only this kernel, and so needs no later GPU or driver than that does.
    pub fn module_of(&self, Section { tier, version, definition, .. }: &Section) -> String {
        format!(".version {version}\n.target {tier}\n{END_OF_HEADER}{}\n{definition}\n", self.declarations)
    }

    /// Those of the kernels that the user wrote, and not of an epilogue's many copies of ours.
    fn names(&self) -> Vec<&str> {
        self.kernels.iter().map(|kernel| kernel.name.as_str()).filter(|name| !name.contains("_conv_")).collect()
    }
}

impl Section {
    fn parse(text: &str) -> Option<Self> {
        let (line, definition) = text.split_once('\n')?;
        let field = |key: &str| line.split(' ').find_map(|field| field.strip_prefix(key)?.strip_prefix('='));
        let target = field("target")?;
        Some(Self {
            name: line.split(' ').next()?.into(),
            tier: crate::device::capabilities::Capabilities::all().tiers().find(|tier| tier.to_string() == target)?,
            version: field("version")?.into(),
            static_shared_bytes: field("static_shared")?.parse::<u16>().ok()?.into(),
            signature: field("signature")?.parse().ok()?,
            definition: definition.into(),
        })
    }
}
