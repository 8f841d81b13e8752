//! Has git read an index or look for objects. It runs in an empty repository of its own, so that nothing in the
//! project's config is obeyed.
//!
//! Any `git status` rewrites the index, so only its entries can tell whether someone has staged anything.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use bulkhead_changes::{Contents, File, Node};
use bulkhead_proto::text;
use tempfile::TempDir;

/// An index does not say which hash it uses, and git refuses to read it as the other.
const OBJECT_FORMATS: [(&str, usize); 2] = [("sha1", 40), ("sha256", 64)];

/// For each path, its lines of `git ls-files --stage -v`: a flag, a mode, an id and a stage. A path in conflict has several.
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

/// The index `now`, with each entry that is still as in `base` put back as it is in `wanted`.
pub(crate) fn merge(base: &File, now: &File, wanted: &File, contents: &Contents) -> Option<File> {
    let base = Index::read(base, contents)?;
    let merged = Index::read(now, contents)?;
    let staged_since = differing(&base.entries, &merged.entries);
    if staged_since.is_empty() {
        return Some(wanted.clone());
    }
    let earlier = Index::read(wanted, contents)?.entries;
    let mut input = Vec::new();
    for path in differing(&base.entries, &earlier).difference(&staged_since) {
        // A mode of 0 removes the path.
        input.extend(
            [format!("0 {}\t", "0".repeat(merged.id_digits)).as_bytes(), path, b"\0"].concat(),
        );
        for line in
            earlier.get(path).into_iter().flat_map(|lines| lines.split_inclusive(|byte| *byte == 0))
        {
            // An entry that is marked, as with `--skip-worktree`, cannot be written back this way.
            input.extend(line.strip_prefix(b"H ").or_else(|| line.strip_prefix(b"M "))?);
        }
    }
    run(&mut git(&merged.folder, &["update-index", "-z", "--index-info"]), &input)?;
    Some(File::with_bytes(wanted.mode, fs::read(merged.folder.path().join(".git/index")).ok()?))
}

/// The ids of the files that `wanted` stages and `now` does not.
pub(crate) fn newly_staged(now: &Node, wanted: &Node, contents: &Contents) -> Vec<String> {
    let ids = |node: &Node| -> BTreeSet<String> {
        let entries = node.file().and_then(|file| Index::read(file, contents)).map(|it| it.entries);
        let lines =
            entries.iter().flat_map(Entries::values).flat_map(|it| it.split(|byte| *byte == 0));
        let id = |line: &[u8]| {
            let mut fields = line.split(|byte| *byte == b' ').skip(1);
            // A submodule's commit is in another repository.
            fields.next().filter(|mode| *mode != b"160000")?;
            Some(String::from_utf8_lossy(fields.next()?).into_owned())
        };
        lines.filter_map(id).collect()
    };
    ids(wanted).difference(&ids(now)).cloned().collect()
}

/// Whether git says that any of these is not in the folder `objects`. The ids are hexadecimal.
pub(crate) fn lacks_any(objects: &Path, ids: &[String]) -> bool {
    let ask = |format| {
        let folder = new_repository(format)?;
        let mut command = git(&folder, &["cat-file", "--batch-check"]);
        run(command.env("GIT_OBJECT_DIRECTORY", objects), (ids.join("\n") + "\n").as_bytes())
    };
    let digits = ids.first().map(String::len);
    let format = OBJECT_FORMATS.into_iter().find(|(_, id_digits)| Some(*id_digits) == digits);
    let answer = format.and_then(|(format, _)| ask(format)).unwrap_or_default();
    answer.split(|byte| *byte == b'\n').any(|line| line.ends_with(b" missing"))
}

fn differing(one: &Entries, other: &Entries) -> BTreeSet<Vec<u8>> {
    let paths = one.keys().chain(other.keys());
    paths.filter(|path| one.get(*path) != other.get(*path)).cloned().collect()
}

impl Index {
    fn read(file: &File, contents: &Contents) -> Option<Self> {
        OBJECT_FORMATS.into_iter().find_map(|(format, id_digits)| {
            let folder = new_repository(format)?;
            let mut index = fs::File::create(folder.path().join(".git/index")).ok()?;
            contents.write(&file.content, &mut index).ok()?;
            let mut entries = Entries::new();
            let listing = run(&mut git(&folder, &["ls-files", "--stage", "-v", "-z"]), b"")?;
            for line in listing.split_inclusive(|byte| *byte == 0) {
                let path = line.splitn(2, |byte| *byte == b'\t').nth(1)?.strip_suffix(b"\0")?;
                entries.entry(path.into()).or_default().extend(line);
            }
            Some(Self { folder, id_digits, entries })
        })
    }
}

fn new_repository(format: &str) -> Option<TempDir> {
    let folder = tempfile::tempdir().ok()?;
    run(&mut git(&folder, &["init", "--template=", &format!("--object-format={format}")]), b"")?;
    Some(folder)
}

fn git(folder: &TempDir, args: &[&str]) -> Command {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut command = Command::new("git");
    command.env_clear().env("PATH", path).env("GIT_CONFIG_NOSYSTEM", "1");
    command.current_dir(folder).args(args).stderr(Stdio::null());
    command
}

/// The output, if the command succeeds.
fn run(command: &mut Command, input: &[u8]) -> Option<Vec<u8>> {
    let mut file = tempfile::tempfile().ok()?;
    file.write_all(input).and_then(|()| file.rewind()).ok()?;
    let output = command.stdin(file).output().ok()?;
    output.status.success().then_some(output.stdout)
}
