//! Finds the documents that are lost with a box's /tmp. Tools leave much else there, which nobody misses.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use bulkhead_proto::text::{as_text, bytes};
use bulkhead_sandbox::tmp_in;

#[rustfmt::skip]
const DOCUMENTS: &[&str] = &[
    "csv", "diff", "docx", "gz", "html", "ipynb", "jpeg", "jpg", "json", "md", "patch", "pdf", "png",
    "pptx", "rst", "sql", "svg", "tar", "tgz", "tsv", "txt", "xlsx", "xml", "zip",
];
/// The names of tools' own files and folders start with these.
#[rustfmt::skip]
const SCRATCH: &[&str] =
    &[".", "claude", "codex", "gemini", "go-build", "node-", "npm-", "opencode", "pip-", "pytest-", "tmp", "yarn-"];
const MAX_DEPTH: usize = 2;
const MAX_SEARCHED: usize = 10_000;
const MAX_FOUND: usize = 100;

/// Returns each by the path that it had in the box. It follows no link and opens no file.
pub(super) fn find(runtime_dir: &Path) -> Vec<Vec<u8>> {
    let tmps = (0..).map(|network| tmp_in(runtime_dir, network)).take_while(|tmp| tmp.is_dir());
    let mut folders: VecDeque<_> = tmps.map(|tmp| (tmp, PathBuf::from("/tmp"), 1)).collect();
    let mut found = Vec::new();
    let mut left = MAX_SEARCHED;
    while let Some((folder, in_the_box, depth)) = folders.pop_front() {
        for entry in folder.read_dir().into_iter().flatten().flatten().take(left) {
            left -= 1;
            let name = as_text(entry.file_name());
            let Ok(metadata) = entry.metadata() else { continue };
            if SCRATCH.iter().any(|start| name.starts_with(start)) {
                continue;
            }
            let is_a_document =
                name.rsplit_once('.').is_some_and(|(_, end)| DOCUMENTS.contains(&end));
            if metadata.is_dir() && depth < MAX_DEPTH {
                folders.push_back((entry.path(), in_the_box.join(name), depth + 1));
            } else if metadata.is_file() && metadata.len() > 0 && is_a_document {
                found.push(bytes(in_the_box.join(name)));
            }
        }
    }
    found.truncate(MAX_FOUND);
    found.sort();
    found
}
