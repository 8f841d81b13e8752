//! `runs`, `diff`, `undo` and `redo`.

mod files;
mod git;
#[cfg(target_os = "linux")]
mod native;
mod snapshot;

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde_json::Value;

use crate::harness::{Output, TestBox};

/// Ten lines, so that edits at its two ends can be merged.
const POEM: &str = "one\ntwo\nthree\nfour\nfive\nsix\nseven\neight\nnine\nten\n";

/// Each path in the project, with its type and mode, and its content's hash or its link's target.
pub type Tree = BTreeMap<PathBuf, String>;

impl TestBox {
    pub fn tree(&self) -> Tree {
        let top = self.at("project");
        let mut tree = Tree::new();
        let mut waiting = vec![top.clone()];
        while let Some(path) = waiting.pop() {
            let found = path.symlink_metadata().unwrap();
            let mut about = format!("{:o}", found.mode());
            if found.is_dir() {
                waiting.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            } else if found.is_symlink() {
                about += &format!(" -> {:?}", path.read_link().unwrap());
            } else if found.is_file() {
                let mut hasher = DefaultHasher::new();
                fs::read(&path).unwrap().hash(&mut hasher);
                about += &format!(" {} bytes {:x}", found.len(), hasher.finish());
            }
            tree.insert(path.strip_prefix(&top).unwrap().into(), about);
        }
        tree
    }

    fn undo(&self, args: &[&str]) -> Output {
        self.bulkhead("undo", args)
    }

    fn diff(&self, args: &[&str]) -> String {
        self.bulkhead("diff", args).ok().into()
    }

    /// Runs a verb with `--json`.
    fn objects(&self, verb: &str, args: &[&str]) -> Vec<Value> {
        let output = self.bulkhead(verb, &[&["--json"], args].concat());
        output.ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
