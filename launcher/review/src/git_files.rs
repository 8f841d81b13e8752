//! Says which changes of git's own files are safe: those that make git run nothing, and point only inside the project.

use std::path::{Path, PathBuf};

use bulkhead_proto::text;
use bulkhead_proto::v1::review_question::{Change, Content};

use crate::Safe;
use crate::places::{GitFile, Places};

/// The commands of a rebase, without `exec`.
#[rustfmt::skip]
const REBASE_COMMANDS: &[&str] = &[
    "b", "break", "d", "drop", "e", "edit", "f", "fixup", "l", "label", "m", "merge", "noop", "p", "pick", "r", "reset",
    "reword", "s", "squash", "t", "u", "update-ref",
];

/// Any other is the name of a program.
const MERGE_STRATEGIES: [&str; 6] = ["octopus", "ort", "ours", "recursive", "resolve", "subtree"];

/// `check_config` gets the text before and after.
pub(crate) fn check(
    file: &GitFile<'_>,
    change: &Change,
    places: &Places,
    check_config: impl FnOnce(&[u8], &[u8]) -> Option<Safe>,
) -> Option<Safe> {
    let before = data(&change.before);
    let after = data(&change.after);
    let text = after.map(str::from_utf8).transpose().ok()?;
    let line = text.map(|text| text.strip_suffix('\n').unwrap_or(text));
    let safe_if = |is_safe: bool| is_safe.then(Safe::default);
    match (file.names.as_slice(), line) {
        // A root's own pointer says which repository the project is.
        ([], None) => safe_if(!file.path.parent().is_some_and(|top| places.is_a_root(top))),
        ([], Some(line)) if file.path.ends_with(".git") => {
            let target = line.strip_prefix("gitdir: ")?;
            // Moving a submodule changes only how far up the path goes.
            let old = before.map(|old| text::as_text(text::path(old)).replace("../", ""));
            let is_redirected = old.is_some_and(|old| old.trim_end() != line.replace("../", ""));
            check_pointer(file, target, places).filter(|_| change.is_own || !is_redirected)
        }
        (["worktrees", name, ..], None) if is_gone(&file.folder.join("worktrees").join(name)) => {
            Some(Safe::default())
        }
        ([place @ .., "worktrees", _, "commondir"], Some(line)) if is_a_git_folder(place) => {
            safe_if(line == "../..")
        }
        ([place @ .., "worktrees", _, "gitdir"], Some(line)) if is_a_git_folder(place) => {
            let admin = file.path.parent()?;
            let pointer = places.resolve(admin, line, file.folder.parent()?)?;
            let is_a_pointer = places.git_file(&pointer).is_some_and(|it| it.names.is_empty());
            let pinned = vec![pointer.parent()?.into()];
            (is_a_pointer && is_gone_or_moved(admin, places))
                .then_some(Safe { pinned, ..Safe::default() })
        }
        ([.., "rebase-merge", "strategy"], _) => {
            safe_if(line.is_none_or(|name| MERGE_STRATEGIES.contains(&name)))
        }
        // It has the format of a config, and names a strategy only if one was chosen.
        ([.., "sequencer", "opts"], _) => {
            safe_if(!text.unwrap_or_default().to_ascii_lowercase().contains("strategy"))
        }
        ([place @ .., "rebase-merge", "git-rebase-todo"], _) if is_a_git_folder(place) => {
            let commands =
                text.unwrap_or_default().lines().filter_map(|line| line.split_whitespace().next());
            safe_if(
                commands
                    .into_iter()
                    .all(|word| word.starts_with('#') || REBASE_COMMANDS.contains(&word)),
            )
        }
        // A submodule's branch may have this name.
        (["modules" | "worktrees", .., "config"], _)
            if is_a_ref(after.or(before)?) && before.is_none_or(is_a_ref) =>
        {
            Some(Safe::default())
        }
        ([place @ .., "config" | "config.worktree"], _) if is_a_git_folder(place) => {
            check_config(before.unwrap_or_default(), after.unwrap_or_default())
        }
        _ => None,
    }
}

fn data(content: &Option<Content>) -> Option<&[u8]> {
    content.as_ref()?.data.as_deref()
}

/// Whether it is a ref or its log, from which git would take no setting.
fn is_a_ref(text: &[u8]) -> bool {
    let is_an_id =
        |word: &[u8]| matches!(word.len(), 40 | 64) && word.iter().all(u8::is_ascii_hexdigit);
    is_an_id(text.trim_ascii_end())
        || text.contains(&b' ') && text.split(|byte| *byte == b' ').take(2).all(is_an_id)
}

/// Whether these names below a git folder lead to that of the repository, a submodule or a worktree.
fn is_a_git_folder(names: &[&str]) -> bool {
    // What lies in a folder of hooks may be run, whatever it is called.
    let is_in_hooks = names.split_last().is_some_and(|(_, above)| above.contains(&"hooks"));
    matches!(names, [] | ["modules" | "worktrees", _, ..]) && !is_in_hooks
}

/// A `.git` file is safe if the config and the hooks that it leads to are reviewed.
fn check_pointer(file: &GitFile<'_>, target: &str, places: &Places) -> Option<Safe> {
    // The file may be moved with its folder. A path of this form then still leads into a git folder.
    let first = Path::new(target).iter().find(|name| *name != "..")?;
    if first != "/" && first != ".git" {
        return None;
    }
    let resolved = places.resolve(file.path.parent()?, target, Path::new("/"))?;
    let is_reviewed = places
        .git_file(&resolved)
        .is_some_and(|it| is_a_git_folder(&it.names) && it.path != file.path);
    is_reviewed.then(|| Safe { pinned: vec![resolved], ..Safe::default() })
}

/// Where the worktree that this folder describes has its `.git` file.
fn pointer_of(admin: &Path) -> Option<PathBuf> {
    let file = admin.join("gitdir");
    let is_small = file.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() < 8192);
    let text = is_small.then(|| std::fs::read(file).ok())??;
    Some(admin.join(text::path(text.trim_ascii_end())))
}

/// Whether the host lacks the worktree too.
fn is_gone(admin: &Path) -> bool {
    pointer_of(admin).is_none_or(|pointer| pointer.symlink_metadata().is_err())
}

/// A worktree outside the project must not be made to look gone, since git would then prune it.
fn is_gone_or_moved(admin: &Path, places: &Places) -> bool {
    is_gone(admin)
        || pointer_of(admin)
            .and_then(|it| it.canonicalize().ok())
            .is_some_and(|it| places.contains(&it))
}
