//! Recognises git's own files by their paths, and says how refs have moved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_proto::text::as_text;

use crate::{Change, Node, Run, StepId, Timeline};

const PACKED_REFS: &str = "packed-refs";
/// Git rewrites these as it works, and nothing obeys them.
const SCRATCH_FILES: [&str; 8] = [
    "AUTO_MERGE",
    "COMMIT_EDITMSG",
    "FETCH_HEAD",
    "ORIG_HEAD",
    "REBASE_HEAD",
    "gc.log",
    "gc.pid",
    "info/refs",
];

/// The config, the hooks and the state of a paused rebase are `Other`, and are treated as any file is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GitFile {
    /// It is named by its content and never changes.
    Object,
    /// `HEAD`, or a file that holds refs.
    Ref,
    Index,
    /// A reflog, a cache or a scratch file.
    Bookkeeping,
    Other,
}

/// Finds the git folder that a path lies in.
pub struct GitFolders {
    /// The roots that are git folders, as a worktree's main repository is. They need not be called `.git`.
    roots: Vec<PathBuf>,
}

#[derive(Debug, Clone)]
pub struct RefMove {
    pub git_folder: PathBuf,
    /// Its path from the git folder, such as `refs/heads/main`.
    pub name: String,
    /// An object's id, or the name of another ref.
    pub before: Option<String>,
    pub after: Option<String>,
    pub steps: Vec<StepId>,
}

pub fn is_git_folder(path: &Path) -> bool {
    path.join("HEAD").is_file() && path.join("objects").is_dir()
}

impl GitFolders {
    pub fn of(run: &Run) -> Self {
        let is_one = |root: &PathBuf| {
            *root != run.record.workspace.0
                && (root.extension().is_some_and(|it| it == "git") || is_git_folder(root))
        };
        Self { roots: run.record.roots.iter().map(|root| root.0.clone()).filter(is_one).collect() }
    }

    /// The outermost git folder that is the path or holds it.
    pub fn folder_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let is_one = |it: &&Path| it.ends_with(".git") || self.roots.iter().any(|root| root == it);
        path.ancestors().filter(is_one).last()
    }

    /// `None` outside a git folder.
    pub fn classify(&self, path: &Path) -> Option<GitFile> {
        let inside = as_text(path.strip_prefix(self.folder_of(path)?).ok()?);
        // A submodule and a worktree each have such a folder further down.
        let is_in = |name: &str| inside.split('/').rev().skip(1).any(|folder| folder == name);
        let is_called = |name: &str| Path::new(&inside).ends_with(name);
        Some(if repository_of_object(path).is_some() {
            GitFile::Object
        } else if is_in("hooks") && !is_in("refs") || is_called("info/alternates") {
            GitFile::Other
        } else if is_in("logs") || is_in("rr-cache") || SCRATCH_FILES.into_iter().any(is_called) {
            GitFile::Bookkeeping
        } else if is_in("refs") || is_in("reftable") || is_called("HEAD") || is_called(PACKED_REFS)
        {
            GitFile::Ref
        } else if is_in("objects") {
            GitFile::Bookkeeping
        } else if is_called("index") {
            GitFile::Index
        } else {
            GitFile::Other
        })
    }

    /// The refs whose value these changes have altered, whether in a file of their own or among the packed ones.
    pub fn ref_moves(&self, timeline: &Timeline, changes: &[Change]) -> Vec<RefMove> {
        let is_a_ref = |change: &&Change| {
            !change.is_of_a_folder() && self.classify(&change.path) == Some(GitFile::Ref)
        };
        let changed: BTreeMap<&Path, &Change> =
            changes.iter().filter(is_a_ref).map(|change| (change.path.as_path(), change)).collect();
        let text = |node: &Node| {
            let bytes = timeline.contents.text(&node.file()?.content)?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        // The text of a file before and after the changes.
        let texts = |path: &Path| match changed.get(path) {
            Some(change) => [text(change.before()), text(change.after())],
            None => std::array::repeat(text(&timeline.present(path))),
        };

        let mut moves = Vec::new();
        let repositories: BTreeSet<_> =
            changed.keys().filter_map(|path| repository_of_ref(path)).collect();
        for repository in repositories {
            let packed_path = repository.join(PACKED_REFS);
            let packed =
                texts(&packed_path).map(|text| packed_refs(repository, &text.unwrap_or_default()));
            let [packed_before, packed_after] = &packed;
            let repacked = packed.iter().flat_map(BTreeMap::keys);
            let repacked =
                repacked.filter(|path| packed_before.get(*path) != packed_after.get(*path));
            let loose = changed.keys().filter(|path| {
                **path != packed_path && repository_of_ref(path) == Some(repository)
            });
            for path in BTreeSet::from_iter(loose.copied().chain(repacked.map(PathBuf::as_path))) {
                let [before, after] = texts(path).map(|text| text.as_deref().map(ref_value));
                let before = before.or_else(|| packed_before.get(path).cloned());
                let after = after.or_else(|| packed_after.get(path).cloned());
                let Some(git_folder) = self.folder_of(path).filter(|_| before != after) else {
                    continue;
                };
                let change = changed.get(path).or(changed.get(packed_path.as_path()));
                moves.push(RefMove {
                    git_folder: git_folder.into(),
                    name: as_text(path.strip_prefix(git_folder).unwrap_or(path)),
                    before,
                    after,
                    steps: change.map(|change| change.steps()).unwrap_or_default(),
                });
            }
        }
        moves
    }
}

/// The folder whose `objects` holds this loose object, pack or large file.
pub fn repository_of_object(path: &Path) -> Option<&Path> {
    let objects = path.ancestors().skip(1).find(|folder| folder.ends_with("objects"))?;
    let inside = as_text(path.strip_prefix(objects).ok()?);
    let is_hex = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'/');
    let is_an_object = match inside.strip_prefix("pack/pack-") {
        Some(pack) => pack.split_once('.').is_some_and(|(name, _)| is_hex(name)),
        None => inside.len() > 40 && is_hex(&inside),
    };
    let above = objects.parent().filter(|_| is_an_object)?;
    if above.ends_with("lfs") { above.parent() } else { Some(above) }
}

fn repository_of_ref(path: &Path) -> Option<&Path> {
    let inside_git = path.ancestors().take_while(|folder| !folder.ends_with(".git"));
    inside_git.filter(|folder| folder.ends_with("refs")).last().unwrap_or(path).parent()
}

fn ref_value(text: &str) -> String {
    text.trim_start_matches("ref: ").lines().next().unwrap_or_default().into()
}

/// Each ref's value, by the path that it would have as a file.
fn packed_refs(repository: &Path, text: &str) -> BTreeMap<PathBuf, String> {
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    let refs = lines.filter(|(_, name)| name.starts_with("refs/"));
    refs.map(|(id, name)| (repository.join(name), id.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gits_own_files_are_taken_for_them() {
        let folders = GitFolders { roots: vec!["/main.git".into()] };
        let object = format!("objects/ab/{}", "c".repeat(38));
        for (inside, kind) in [
            (object.as_str(), GitFile::Object),
            ("modules/m/objects/pack/pack-ab12.idx", GitFile::Object),
            ("objects/info/commit-graph", GitFile::Bookkeeping),
            ("objects/info/alternates", GitFile::Other),
            ("logs/refs/heads/main", GitFile::Bookkeeping),
            ("refs/heads/objects/index", GitFile::Ref),
            ("worktrees/w/HEAD", GitFile::Ref),
            ("index", GitFile::Index),
            ("hooks/logs/run", GitFile::Other),
            ("config", GitFile::Other),
            ("rebase-merge/git-rebase-todo", GitFile::Other),
        ] {
            for folder in ["/p/.git", "/main.git"] {
                assert_eq!(
                    folders.classify(&Path::new(folder).join(inside)),
                    Some(kind),
                    "{inside}"
                );
            }
            assert_eq!(folders.classify(&Path::new("/p/x.git").join(inside)), None);
        }
    }
}
