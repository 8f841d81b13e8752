//! Labels the folders in which the default rules guard nothing, so that one decision holds for all that is in them.
//!
//! The box can write git's files there. So no folder is labelled if git on the host may already be led into one, and the
//! files checkpoint and the reviewer keep it that way.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use bulkhead_config::{Config, DEFAULT_CONFIG, Label};
use bulkhead_proto::text::{as_text, bytes};
use bulkhead_substitutes::git_index::{self, MAX_BYTES};
use bulkhead_substitutes::unreviewed::{is_an_index, leads_in};
use rustix::fs::{Mode, OFlags};

use crate::git::{self, Setting};
use crate::host_files::children;
use crate::plumbing::Repository;
use crate::{hooks, quoting};

const PACKAGES: &str = "installed_packages";
const CARGO: &str = "cargo_output";
/// Each of these labels gets what the user and the preset have added to the others.
const STILL_GUARDED: [(&str, &[&str]); 2] = [
    ("guarded_in_packages", &REACH_PACKAGES),
    ("guarded_in_cargo", &[hooks::FOLDERS, hooks::LINKED_ENV, hooks::SECRETS, hooks::SETTINGS]),
];
const REACH_PACKAGES: [&str; 5] =
    ["git", "git_nested", hooks::GIT, "git_worktrees", "packages_in_settings"];

/// Where agents keep their worktrees.
pub(crate) const WORKTREES: [&str; 2] = [".claude/worktrees", ".worktrees"];
/// A glob for a name that neither starts with a dot, as a folder of settings does, nor ends like a git folder's.
const PLAIN: &str = "{[!.],[!.]{t,it,*{[!tT/],[!iI/][tT],[!gG/]it}}}";
/// How many such folders may lie above a folder of packages or a virtual environment.
const MAX_DEPTH: usize = 5;

/// What the files checkpoint needs to keep git out of the folders. It does so even in a run that labels none, since an
/// earlier run may have written there.
pub struct Unreviewed {
    /// The project's git folder, which may have any name.
    pub git_folder: Option<PathBuf>,
    pub cargo_targets: Vec<PathBuf>,
}

/// For each kind of folder, the patterns of its label and then those of its exceptions. One without folders is left out.
pub fn unguarded_patterns(config: &Config) -> Vec<[Vec<String>; 2]> {
    let patterns = |name: &str| {
        let labels = config.labels.iter().filter(|label| label.name == name);
        labels.flat_map(|label| label.patterns.clone()).collect::<Vec<_>>()
    };
    let kinds = [PACKAGES, CARGO].into_iter().zip(STILL_GUARDED);
    let kinds = kinds.map(|(label, (exceptions, _))| [label, exceptions].map(patterns));
    kinds.filter(|[folders, _]| !folders.is_empty()).collect()
}

/// Whether the config has the default labels, and a view that can keep git out of the folders.
pub(crate) fn are_possible(config: &Config) -> bool {
    let mut names = [PACKAGES, CARGO].into_iter().chain(STILL_GUARDED.map(|(name, _)| name));
    config.has_its_own_view() && names.all(|name| config.labels.iter().any(|it| it.name == name))
}

/// Whether an index leads git into such a folder already. No box can have made it so. `entries` are the project's files.
pub(crate) fn has_an_index_that_leads_in(own: Option<&Repository>, entries: &[PathBuf]) -> bool {
    // The project's own git folder may lie outside it.
    let folders = own.iter().flat_map(|it| [git::submodules(&it.own), vec![it.own.clone()]]);
    let in_own: Vec<_> = folders.flatten().flat_map(|folder| children(&folder)).collect();
    let git_folder = own.map(|it| it.common.as_path());
    let indexes: BTreeSet<_> =
        entries.iter().chain(&in_own).filter(|path| is_an_index(path, git_folder)).collect();
    indexes.into_iter().any(|path| !git_index::find_routes(path, &read_index(path)).is_empty())
}

/// The same for a `.git` file or a remote.
pub(crate) fn has_a_pointer_that_leads_in(
    top: &Path,
    entries: &[PathBuf],
    settings: &[Setting],
) -> bool {
    let is_inside = |path: &Path| leads_in(&bytes(path.strip_prefix(top).unwrap_or(path)));
    let is_a_remote_inside = |Setting { key, value, .. }: &Setting| {
        let path = value.strip_prefix("file://").unwrap_or(value);
        let is_a_url = key.starts_with("remote.") && key.ends_with("url");
        is_a_url && !path.contains(':') && is_inside(path.as_ref())
    };
    let points_inside = |entry: &PathBuf| {
        let folders = entry.parent().filter(|_| entry.ends_with(".git")).and_then(git::folders_of);
        folders.is_some_and(|(own, common)| is_inside(&own) || is_inside(&common))
    };
    settings.iter().any(is_a_remote_inside) || entries.iter().any(points_inside)
}

pub(crate) fn add_labels(config: &mut Config, cargo_targets: &[PathBuf]) {
    let mut added = Vec::new();
    for (name, sources) in STILL_GUARDED {
        // What reaches into packages reaches into cargo's output too.
        added.extend(added_patterns(config, sources));
        extend(config, name, added.clone());
    }
    extend(config, PACKAGES, vec![packages_pattern(&config.top)]);
    let profiles = |target: &PathBuf| {
        format!("{}/{{debug,release,*-*-*/debug,*-*-*/release}}", quoting::glob(target))
    };
    extend(config, CARGO, cargo_targets.iter().map(profiles).collect());
}

fn extend(config: &mut Config, name: &str, patterns: Vec<String>) {
    if let Some(label) = config.labels.iter_mut().find(|label| label.name == name) {
        label.patterns.extend(patterns);
    }
}

/// `**` would also pass through a folder of hooks or settings, whose packages are run.
fn packages_pattern(top: &Path) -> String {
    let first = format!("{{{PLAIN},{}}}", WORKTREES.join(","));
    let environments = format!("{{.env,.venv,.venv{PLAIN},{{.nox,.pixi/envs,.tox}}/{PLAIN}}}");
    let last = format!("{{node_modules,site-packages,{environments}/lib/{PLAIN}/site-packages}}");
    // A brace cannot have an empty choice, so each has the slash that follows.
    let more = (1..MAX_DEPTH).fold("/".to_owned(), |more, _| format!("{{/,/{PLAIN}{more}}}"));
    let top = quoting::glob(top);
    format!("{top}{{/,/{first}{more}}}{last}")
}

/// The patterns of these labels that are not the default ones, and may match in the project outside its `.git`.
fn added_patterns(config: &Config, names: &[&str]) -> Vec<String> {
    let defaults: toml::Table = DEFAULT_CONFIG.parse().unwrap_or_default();
    let starts: Vec<_> =
        config.roots.iter().chain([&config.top]).map(|it| quoting::glob(it) + "/").collect();
    let top = as_text(&config.top);
    let git_folder = format!("{top}/.git/");
    let added = |Label { name, patterns, .. }: &Label| -> Vec<String> {
        let defaults = defaults.get("labels").and_then(|it| it.get(name)?.as_array());
        let is_a_default = |pattern: &str| {
            let mut rests = starts.iter().filter_map(|start| pattern.strip_prefix(start));
            rests.any(|rest| defaults.into_iter().flatten().any(|it| it.as_str() == Some(rest)))
        };
        let may_match = |pattern: &str| {
            let plain = pattern.split(['*', '?', '[', '{', '\\']).next().unwrap_or_default();
            top.starts_with(plain) || plain.starts_with(&top) && !plain.starts_with(&git_folder)
        };
        patterns.iter().filter(|it| !is_a_default(it) && may_match(it)).cloned().collect()
    };
    config.labels.iter().filter(|it| names.contains(&it.name.as_str())).flat_map(added).collect()
}

/// It opens without blocking, since a pipe in the file's place must not hang the start. The box may have made a link.
fn read_index(path: &Path) -> Vec<u8> {
    let flags =
        OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let mut content = Vec::new();
    if let Ok(file) = rustix::fs::open(path, flags, Mode::empty()) {
        // Git could not read the rest either.
        let _ = std::fs::File::from(file).take(MAX_BYTES).read_to_end(&mut content);
    }
    content
}
