//! Recognises git's own files by their paths, and says how refs have moved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_proto::text::as_text;

use crate::{Change, Node, Run, StepId, Timeline};

/// It is a reflog, but git has no other record of any stash but the last.
pub const STASH_LIST: &str = "logs/refs/stash";
const PACKED_REFS: &str = "packed-refs";
/// Enough for a million packed refs.
const MAX_REFS_BYTES: u64 = 128 << 20;
/// The first name below a repository's own folder tells which part of it a path is in.
const PARTS: [&str; 7] = ["hooks", "info", "logs", "objects", "refs", "reftable", "rr-cache"];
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

/// The config, the hooks, the list of stashes and the state of a paused rebase are `Other`, and are treated as any file is.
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
        let own = within_its_repository(&inside);
        let (part, below) = own.split_once('/').unwrap_or((own, ""));
        Some(match part {
            _ if repository_of_object(path).is_some() => GitFile::Object,
            _ if own == STASH_LIST || own == "objects/info/alternates" => GitFile::Other,
            "logs" if below == "HEAD" || below.starts_with("refs/") => GitFile::Bookkeeping,
            "objects" | "rr-cache" => GitFile::Bookkeeping,
            _ if SCRATCH_FILES.contains(&own) => GitFile::Bookkeeping,
            "refs" | "reftable" => GitFile::Ref,
            _ if own == "HEAD" || own == PACKED_REFS => GitFile::Ref,
            _ if own == "index" => GitFile::Index,
            _ => GitFile::Other,
        })
    }

    /// The refs whose value these changes have altered, whether in a file of their own or among the packed ones.
    pub fn ref_moves(&self, timeline: &Timeline, changes: &[Change]) -> Vec<RefMove> {
        let is_a_ref = |change: &&Change| {
            !change.is_of_a_folder()
                && self.classify(&change.path) == Some(GitFile::Ref)
                && change.path.parent().is_none_or(|folder| !folder.ends_with("reftable"))
        };
        let changed: BTreeMap<&Path, &Change> =
            changes.iter().filter(is_a_ref).map(|change| (change.path.as_path(), change)).collect();
        let text = |node: &Node| text_of(node, timeline);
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
                // If the ref has been packed since, the packed value is no longer the one from before.
                let is_packed_since = after.is_some() && timeline.present(path).is_absent();
                let is_known = !is_packed_since || changed.contains_key(packed_path.as_path());
                let before =
                    before.or_else(|| packed_before.get(path).filter(|_| is_known).cloned());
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

/// A submodule and a worktree each have a folder of their own, whose name may have slashes.
fn within_its_repository(inside: &str) -> &str {
    let named = inside.strip_prefix("modules/").or_else(|| inside.strip_prefix("worktrees/"));
    let Some((_, mut rest)) = named.and_then(|named| named.split_once('/')) else { return inside };
    while let Some((_, below)) = rest.split_once('/').filter(|(name, _)| !PARTS.contains(name)) {
        rest = below;
    }
    rest
}

/// Whether the ref that would have this file is among the packed ones now.
pub fn is_packed(path: &Path, timeline: &Timeline) -> bool {
    repository_of_ref(path).is_some_and(|repository| {
        let text = text_of(&timeline.present(&repository.join(PACKED_REFS)), timeline);
        packed_refs(repository, &text.unwrap_or_default()).contains_key(path)
    })
}

/// The value of a ref's own file: an object's id, or the name of another ref.
pub fn value_of_ref(node: &Node, timeline: &Timeline) -> Option<String> {
    text_of(node, timeline).as_deref().map(ref_value)
}

fn text_of(node: &Node, timeline: &Timeline) -> Option<String> {
    let bytes = timeline
        .contents
        .read(&node.file().filter(|it| it.content.size <= MAX_REFS_BYTES)?.content);
    Some(String::from_utf8_lossy(&bytes.ok()?).into_owned())
}

pub fn repository_of_ref(path: &Path) -> Option<&Path> {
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
            ("logs/notes.txt", GitFile::Other),
            (STASH_LIST, GitFile::Other),
            ("refs/heads/logs/fix", GitFile::Ref),
            ("modules/logs/lib/refs/heads/main", GitFile::Ref),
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
