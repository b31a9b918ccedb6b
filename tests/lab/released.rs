//! What each release left behind: `tests/released/` has a folder for each, named after its commit.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::tools;

/// The files of every release whose names contain `part`. There is at least one.
pub fn files(part: &str) -> Vec<PathBuf> {
    let entries = |folder: PathBuf| {
        fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    let found: Vec<PathBuf> = entries(tools::repository().join("tests/released"))
        .flat_map(entries)
        .filter(|file| file.file_name().unwrap().to_string_lossy().contains(part))
        .collect();
    assert!(!found.is_empty(), "no release has a file named like {part}");
    found
}

pub fn json(file: &Path) -> Value {
    serde_json::from_str(&fs::read_to_string(file).unwrap()).unwrap()
}

/// Every `MachineRemoval` and `ClusterTeardown`.
pub fn records() -> Vec<Value> {
    let all = [files("removal-"), files("teardown-")].concat();
    all.iter().map(|file| json(file)).collect()
}
