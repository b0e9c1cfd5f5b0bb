//! The host's imports run one way. A file's layer is the folder or file name in its path that [`LAYERS`] lists.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Each imports only from itself, those before it, and what is in none of them: devices, back ends and errors.
const LAYERS: [&str; 4] = ["problem", "families", "planner", "plan"];
/// Shared code imports from none of these, and neither do they from each other.
const OPERATIONS: [&str; 4] = ["conv", "norm", "sparse", "conv_norm"];

/// Whether code of one operation, or of none, may import from `another`. One that joins others is named after them.
fn may_import(operation: Option<usize>, another: usize) -> bool {
    operation.is_some_and(|own| own == another || OPERATIONS[own].split('_').any(|part| part == OPERATIONS[another]))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The layer and the operation that a path names, of a file or of an item.
fn place_of(path: &str) -> [Option<usize>; 2] {
    [&LAYERS[..], &OPERATIONS].map(|names| words(path).find_map(|word| names.iter().position(|&name| name == word)))
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// The imports that run backward, given each file's path and text. Unit tests, which are indented, may import anything.
fn backward_imports(files: &[(String, String)]) -> Vec<String> {
    // Public types are imported from the crate's root, so their paths name no layer.
    let mut public = HashMap::new();
    for (path, text) in files {
        let declarations = text.lines().filter_map(|line| {
            ["pub struct ", "pub enum ", "pub trait ", "pub const "].iter().find_map(|start| line.strip_prefix(start))
        });
        public.extend(declarations.filter_map(|rest| words(rest).next()).map(|name| (name, place_of(path))));
    }

    let mut backward = Vec::new();
    for (path, text) in files {
        let [layer, operation] = place_of(path);
        let starts = ["\nuse ", "\npub use ", ") use "].into_iter().flat_map(|start| text.split(start).skip(1));
        for import in starts.filter_map(|rest| rest.split(';').next()) {
            let from_root = import.strip_prefix("crate::").filter(|rest| !rest.contains("::")).unwrap_or_default();
            let by_path = (import.starts_with("crate::") || import.starts_with("super::")).then(|| place_of(import));
            let mut places = words(from_root).filter_map(|name| public.get(name).copied()).chain(by_path);
            if places.any(|[its_layer, its_operation]| {
                its_layer > layer || its_operation.is_some_and(|another| !may_import(operation, another))
            }) {
                backward.push(format!("{path}: use {import}"));
            }
        }
    }
    backward
}

#[test]
fn no_import_runs_backward() {
    let Some(host) = std::env::var_os("CARGO_MANIFEST_DIR").map(|root| Path::new(&root).join("host")) else {
        return eprintln!("skipped, as only cargo says where the sources are");
    };
    let files = files_under(&host).into_iter().filter_map(|file| {
        let path = file.strip_prefix(&host).unwrap().to_str().unwrap().to_owned();
        let is_checked = !words(&path).any(|word| ["reference", "testing", "tests"].contains(&word));
        is_checked.then(|| (path, fs::read_to_string(&file).unwrap()))
    });
    assert_eq!(backward_imports(&files.collect::<Vec<_>>()), [""; 0]);
}

#[test]
fn each_kind_of_backward_import_is_found() {
    let is_backward = |path: &str, import: &str| {
        let files = [("conv/plan/mod.rs", "pub struct ConvPlan;".into()), (path, format!("\nuse {import};"))];
        !backward_imports(&files.map(|(path, text)| (path.into(), text))).is_empty()
    };
    assert!(is_backward("conv/problem/mod.rs", "crate::conv::families::gemm::Gemm"));
    assert!(is_backward("conv/planner/mod.rs", "crate::{ConvPlan, Result}"));
    assert!(is_backward("sparse/spmm/problem.rs", "super::planner::SpmmCandidate"));
    assert!(is_backward("planner/mod.rs", "crate::conv::problem::Problem"));
    assert!(is_backward("backend/mod.rs", "crate::plan::workspace::Workspace"));
    assert!(is_backward("conv/plan/mod.rs", "crate::conv_norm::ConvNormPlan"));
    assert!(!is_backward("conv_norm/plan.rs", "crate::{ConvPlan, Result}"));
    assert!(!is_backward("conv/planner/mod.rs", "crate::families::search::Cost"));
}
