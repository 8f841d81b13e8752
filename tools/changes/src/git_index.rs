//! Compares and merges versions of git's index by their entries.
//!
//! Any `git status` rewrites the index, so its bytes cannot tell whether someone has staged anything. Git does the
//! reading, in an empty repository of its own, so that nothing in the project's config is obeyed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{Seek, Write};
use std::process::{Command, Stdio};

use bulkhead_changes::{Contents, File, Node};
use bulkhead_proto::text;
use tempfile::TempDir;

/// An index does not say which hash it uses, and git refuses to read it as the other.
const OBJECT_FORMATS: [(&str, usize); 2] = [("sha1", 40), ("sha256", 64)];

/// For each path, its lines of `git ls-files --stage`. A path in conflict has several.
type Entries = BTreeMap<Vec<u8>, Vec<u8>>;

/// A temporary repository with one index.
struct Index {
    folder: TempDir,
    id_digits: usize,
    entries: Entries,
}

/// The paths whose entries differ. `None` if git is missing, or cannot read one of the two.
pub(crate) fn differences(one: &Node, other: &Node, contents: &Contents) -> Option<Vec<String>> {
    let entries = |node: &Node| match node {
        Node::Absent => Some(Entries::new()),
        node => Some(Index::read(node.file()?, contents)?.entries),
    };
    let paths = differing(&entries(one)?, &entries(other)?);
    Some(paths.iter().map(|path| text::as_text(text::path(path))).collect())
}

/// The index `wanted`, with whatever has been staged since `base` to give `now`.
pub(crate) fn merge(base: &File, now: &File, wanted: &File, contents: &Contents) -> Option<File> {
    let base = Index::read(base, contents)?;
    let now = Index::read(now, contents)?;
    let staged = differing(&base.entries, &now.entries);
    if staged.is_empty() {
        return Some(wanted.clone());
    }
    let merged = Index::read(wanted, contents)?;
    let mut input = tempfile::tempfile().ok()?;
    for path in staged {
        // A mode of 0 removes the path.
        let removal = format!("0 {}\t", "0".repeat(merged.id_digits));
        let lines = now.entries.get(&path).map_or(&[][..], Vec::as_slice);
        input.write_all(&[removal.as_bytes(), &path, b"\0", lines].concat()).ok()?;
    }
    input.rewind().ok()?;
    git(&merged.folder, &["update-index", "-z", "--index-info"], input.into())?;
    Some(File::with_bytes(wanted.mode, fs::read(merged.folder.path().join(".git/index")).ok()?))
}

fn differing(one: &Entries, other: &Entries) -> BTreeSet<Vec<u8>> {
    let paths = one.keys().chain(other.keys());
    paths.filter(|path| one.get(*path) != other.get(*path)).cloned().collect()
}

impl Index {
    fn read(file: &File, contents: &Contents) -> Option<Self> {
        OBJECT_FORMATS.into_iter().find_map(|(format, id_digits)| {
            let folder = tempfile::tempdir().ok()?;
            git(
                &folder,
                &["init", "--template=", &format!("--object-format={format}")],
                Stdio::null(),
            )?;
            let mut index = fs::File::create(folder.path().join(".git/index")).ok()?;
            contents.write(&file.content, &mut index).ok()?;
            let mut entries = Entries::new();
            let listing = git(&folder, &["ls-files", "--stage", "-z"], Stdio::null())?;
            for line in listing.split_inclusive(|byte| *byte == 0) {
                let path = line.splitn(2, |byte| *byte == b'\t').nth(1)?.strip_suffix(b"\0")?;
                entries.entry(path.into()).or_default().extend(line);
            }
            Some(Self { folder, id_digits, entries })
        })
    }
}

fn git(folder: &TempDir, args: &[&str], input: Stdio) -> Option<Vec<u8>> {
    // A relative entry would be looked up in the temporary folder, which holds no program.
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut command = Command::new("git");
    command.env_clear().env("PATH", path).env("GIT_CONFIG_NOSYSTEM", "1").current_dir(folder);
    let output = command.args(args).stdin(input).stderr(Stdio::null()).output().ok()?;
    output.status.success().then_some(output.stdout)
}
