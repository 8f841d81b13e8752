//! Gives git what it needs in a box: the repository's folders, which may lie outside the project,
//! and the operator's name. Also finds the hooks and config files that git would obey outside the
//! box.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bulkhead_config::{Config, HostEnv};
use bulkhead_proto::text::as_text;

use crate::catalog;
use crate::host_files::{TrustedPaths, children, read_text};
use crate::overlay::PresetOverlay;
use crate::{hooks, quoting};

/// Each submodule uses one pattern of a label, and a label's patterns are limited.
const MAX_SUBMODULES: usize = 200;
/// A config that declares this label gets each submodule's objects and branches in it.
pub(crate) const SUBMODULE_DATA: &str = "submodule_data";
/// A glob for the entries of a git folder that git changes in its ordinary work.
const DATA_GLOB: &str = "{[A-Z]*,gc.*,index*,info,lfs,logs,next-index-*,objects,packed-refs*,rebase-*,refs,reftable,rr-cache,sequencer,shallow*,sharedindex*}";
const IGNORE_FILE: &str = ".gitignore-bulkhead";

/// One entry of the git config that holds in the project. Its value may be a secret.
#[derive(Clone)]
pub struct Setting {
    /// It is the repository's, and not the user's or the system's.
    pub is_local: bool,
    pub file: PathBuf,
    pub key: String,
    pub value: String,
}

/// Returns the files for the box's home, with git's config first, and the paths whose content git runs.
pub(crate) fn add_to_overlay(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    config: &Config,
    data: &catalog::Git,
    settings: &[Setting],
) -> ([(String, String); 2], Vec<PathBuf>) {
    let last = |key: &str| settings.iter().rfind(|setting| setting.key == key);
    let mut run = Vec::new();
    let top = top_of(trusted_paths.workspace, trusted_paths.host_env);
    if let Some(top) = top {
        let believed = common_folder(top, last("core.worktree"));
        if let Some(folder) = &believed {
            add_root(overlay, trusted_paths, folder, &["readable", "writable"]);
        }
        let named = believed.clone().or_else(|| Some(folders_of(top)?.1));
        // The grant itself is what permits such a folder, so that revoking it takes that back.
        let is_granted =
            |folder: &PathBuf| config.roots.iter().any(|root| folder.starts_with(root));
        if believed.is_some() || named.as_ref().is_some_and(is_granted) {
            // The whole work tree must be readable, since git reports a file that it cannot see as deleted.
            add_root(overlay, trusted_paths, top, &["readable"]);
        }
        // A grant may come during the run.
        if let Some(folder) = named.filter(|folder| folder.to_str().is_some()) {
            run.extend(guard_repository(overlay, trusted_paths, config, &folder));
        }
    }
    run.extend(run_by(trusted_paths, settings, top));

    // Where secrets are masked, a file that the box makes is its own whatever its name.
    let masks = config.diverts() && config.labels.iter().any(|label| label.name == hooks::SECRETS);
    let unreadable = if masks { String::new() } else { data.ignore.join("\n") };
    let ignore = format!("{unreadable}\n{}\n", own_ignore(trusted_paths, settings));
    // Runs that share a home may differ in both files.
    let suffix = if config.slot == 1 { String::new() } else { format!("-{}", config.slot) };
    let [config_file, ignore_file] =
        [".gitconfig", IGNORE_FILE].map(|name| format!("{name}{suffix}"));
    if let Some(home) = overlay.env.get("HOME").filter(|_| config.slot != 1) {
        overlay.env.insert("GIT_CONFIG_GLOBAL".into(), format!("{home}/{config_file}"));
    }
    let text = config_text(settings, data, &ignore_file, config.diverts());
    ([(config_file, text), (ignore_file, ignore)], run)
}

/// The text of the operator's own ignore file.
pub(crate) fn own_ignore(trusted_paths: &TrustedPaths<'_>, settings: &[Setting]) -> String {
    let default_ignore = || {
        crate::host_files::variable("XDG_CONFIG_HOME")
            .map_or_else(|| trusted_paths.path("~/.config"), PathBuf::from)
            .join("git/ignore")
    };
    let named =
        settings.iter().rfind(|setting| setting.key == "core.excludesfile" && !setting.is_local);
    let text = trusted_paths
        .read(&named.map_or_else(default_ignore, |setting| trusted_paths.path(&setting.value)));
    text.unwrap_or_default()
}

/// If `top` is a linked worktree: the top of the main one, or the repository itself if that is bare.
pub(crate) fn main_of_worktree(top: &Path) -> Option<PathBuf> {
    let common = common_folder(top, None).filter(|folder| !folder.starts_with(top))?;
    Some(common.parent().filter(|_| common.ends_with(".git")).unwrap_or(&common).into())
}

/// The folders that stand for `main` in its repository's linked worktrees.
pub(crate) fn in_worktrees(main: &Path) -> Vec<PathBuf> {
    let Some(top) = main.ancestors().find(|folder| folder.join(".git").is_dir()) else {
        return Vec::new();
    };
    let there = |entry: &PathBuf| {
        let link = entry.join(read_text(&entry.join("gitdir"))?.trim_end());
        let worktree = link.parent()?.canonicalize().ok()?;
        Some(worktree.iter().chain(main.strip_prefix(top).ok()?).collect())
    };
    children(&top.join(".git/worktrees")).iter().filter_map(there).collect()
}

/// The top of the work tree that the workspace lies in. A repository of the whole home is for dotfiles, and is not this
/// project's.
pub(crate) fn top_of<'w>(workspace: &'w Path, host_env: &HostEnv) -> Option<&'w Path> {
    let mut below_home =
        workspace.ancestors().take_while(|folder| !host_env.home.starts_with(folder));
    below_home.find(|folder| folder.join(".git").exists())
}

fn add_root(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    path: &Path,
    labels: &[&str],
) {
    if !path.starts_with(trusted_paths.workspace) && path.to_str().is_some() {
        overlay.roots.insert(path.into());
        for label in labels {
            overlay.label(label, quoting::glob(path));
        }
    }
}

/// Gives a git folder the labels of one, whatever its name. Returns the further paths that git obeys.
fn guard_repository(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    config: &Config,
    folder: &Path,
) -> Vec<PathBuf> {
    if folder != config.top.join(".git") {
        for name in [".git", "*.git"] {
            hooks::repeat_labels(overlay, config, name, folder);
        }
    }
    let mut run = vec![folder.join("hooks")];
    if folder.join("objects").is_symlink() {
        overlay.label(hooks::GIT, quoting::glob(&folder.join("objects/info/alternates")));
    }
    for module in submodules(folder).iter().filter(|module| module.to_str().is_some()) {
        if config.labels.iter().any(|label| label.name == SUBMODULE_DATA) {
            overlay.label(SUBMODULE_DATA, format!("{}/{DATA_GLOB}", quoting::glob(module)));
        }
        run.extend(run_by_submodule(trusted_paths, module));
    }
    run
}

/// Returns the git folders of the submodules. Each is recognised by its `config` file.
pub(crate) fn submodules(folder: &Path) -> Vec<PathBuf> {
    let mut waiting = vec![folder.join("modules")];
    let mut found = Vec::new();
    while let Some(above) = waiting.pop()
        && found.len() < MAX_SUBMODULES
    {
        for path in children(&above).into_iter().filter(|path| path.is_dir() && !path.is_symlink())
        {
            if path.join("config").is_file() {
                waiting.push(path.join("modules"));
                found.push(path);
            } else {
                waiting.push(path);
            }
        }
    }
    found.truncate(MAX_SUBMODULES);
    found
}

/// What a submodule's own config makes git run.
fn run_by_submodule(trusted_paths: &TrustedPaths<'_>, folder: &Path) -> Vec<PathBuf> {
    let file = folder.join("config");
    let text = read_text(&file).unwrap_or_default().to_ascii_lowercase();
    if !text.contains("hookspath") && !text.contains("include") {
        return vec![folder.join("hooks")];
    }
    let settings =
        settings(trusted_paths, &["--includes".as_ref(), "--file".as_ref(), file.as_os_str()]);
    let worktree = settings.iter().rfind(|setting| setting.key == "core.worktree");
    let top = worktree.and_then(|setting| folder.join(&setting.value).canonicalize().ok());
    run_by(trusted_paths, &settings, top.as_deref()).chain([folder.join("hooks")]).collect()
}

/// Returns the config files that `settings` come from or include, and any folder of hooks
/// that they name.
fn run_by(
    trusted_paths: &TrustedPaths<'_>,
    settings: &[Setting],
    top: Option<&Path>,
) -> impl Iterator<Item = PathBuf> {
    settings.iter().flat_map(move |Setting { file, key, value, .. }| {
        let is_include =
            key == "include.path" || key.starts_with("includeif.") && key.ends_with(".path");
        let hooks = if key == "core.hookspath" {
            top.map(|top| top.join(trusted_paths.path(value)))
        } else {
            None
        };
        let included = is_include.then(|| file.with_file_name(trusted_paths.path(value)));
        [file.clone()].into_iter().chain(included).chain(hooks)
    })
}

/// The work tree's own git folder and the one that holds the objects, wherever its `.git` says that they are.
pub(crate) fn folders_of(top: &Path) -> Option<(PathBuf, PathBuf)> {
    let entry = top.join(".git");
    let own = match read_text(&entry) {
        Some(link) => top.join(link.strip_prefix("gitdir: ")?.trim_end()),
        None => entry,
    };
    let own = own.canonicalize().ok()?;
    let common = own.join(read_text(&own.join("commondir")).unwrap_or_default().trim_end());
    let common = common.canonicalize().ok().filter(|it| it.join("objects").is_dir())?;
    Some((own, common))
}

/// The folder with the objects and the config. A `.git` that leads elsewhere is believed only if that
/// place points back, since it may have come with a download.
fn common_folder(top: &Path, worktree: Option<&Setting>) -> Option<PathBuf> {
    let entry = top.join(".git");
    if entry.symlink_metadata().ok()?.is_dir() {
        return Some(entry);
    }
    let follow = |file: &Path, prefix: &str| {
        let text = read_text(file)?;
        file.with_file_name(text.strip_prefix(prefix)?.trim_end_matches(['\r', '\n']))
            .canonicalize()
            .ok()
    };
    let own = if entry.is_dir() { entry.canonicalize().ok()? } else { follow(&entry, "gitdir: ")? };
    let named_here = worktree
        .and_then(|setting| own.join(&setting.value).canonicalize().ok())
        .is_some_and(|path| path == top);
    if follow(&own.join("gitdir"), "").is_some_and(|back| back == entry) {
        return own
            .ancestors()
            .nth(2)
            .filter(|common| Some(*common) == follow(&own.join("commondir"), "").as_deref())
            .map(Into::into);
    }
    (named_here || own.starts_with(top)).then_some(own)
}

/// The operator's git, unless a box could have put it there.
pub(crate) fn program(trusted_paths: &TrustedPaths<'_>) -> Option<PathBuf> {
    let folders =
        std::env::split_paths(trusted_paths.host_env.path.as_deref().unwrap_or("/usr/bin"));
    folders
        .map(|folder| folder.join("git"))
        .find(|git| git.is_file() && trusted_paths.real_if_trusted(git).is_some())
}

/// Asks git for the settings that it would use in the project, with their includes. `git
/// config --list` runs no program that they name.
pub(crate) fn settings(trusted_paths: &TrustedPaths<'_>, options: &[&OsStr]) -> Vec<Setting> {
    let Some(git) = program(trusted_paths) else { return Vec::new() };
    // A wrapper script would find its helpers on PATH, which may lead into the project.
    let path = format!("{}:/usr/bin:/bin", as_text(git.parent().unwrap_or(&git)));
    let mut command = Command::new(git);
    command.args(["--no-pager", "-c", "safe.bareRepository=explicit", "config"]).args(options);
    command.args(["--list", "--null", "--show-scope", "--show-origin"]);
    let output = command
        .env("PATH", path)
        .current_dir(trusted_paths.workspace)
        .stdin(Stdio::null())
        .output();
    let text = String::from_utf8_lossy(&output.map(|output| output.stdout).unwrap_or_default())
        .into_owned();
    let fields: Vec<_> = text.split('\0').collect();
    // Git prints a relative origin from the top of the worktree.
    let top = trusted_paths
        .workspace
        .ancestors()
        .find(|folder| folder.join(".git").exists())
        .unwrap_or(trusted_paths.workspace);
    let setting = |[scope, origin, entry]: &[&str; 3]| {
        let (key, value) = entry.split_once('\n').unwrap_or((entry, "true"));
        let is_local = !matches!(*scope, "system" | "global");
        Some(Setting {
            is_local,
            file: top.join(origin.strip_prefix("file:")?),
            key: key.into(),
            value: value.into(),
        })
    };
    fields.as_chunks().0.iter().filter_map(setting).collect()
}

fn config_text(
    settings: &[Setting],
    data: &catalog::Git,
    ignore_file: &str,
    can_write_configs: bool,
) -> String {
    let is_carried = |setting: &&Setting| {
        let mut rests = data.carry.iter().filter_map(|carried| setting.key.strip_prefix(carried));
        // Of the repository's own settings only `user.*` is copied, since it may come from an
        // included file that the box cannot see.
        rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
            && (!setting.is_local || setting.key.starts_with("user."))
    };
    let carried = settings
        .iter()
        .filter(is_carried)
        .map(|setting| (setting.key.as_str(), setting.value.as_str()));
    let ignore = format!("~/{ignore_file}");
    let set = data
        .set
        .iter()
        .map(|(key, value)| (key.as_str(), value.as_str()))
        .chain([("core.excludesfile", ignore.as_str())])
        .chain((!can_write_configs).then_some(("branch.autosetupmerge", "false")));
    let heading =
        "# Each start of the box writes this file anew, from your own git config.\n".to_owned();
    [heading].into_iter().chain(carried.chain(set).filter_map(config_entry)).collect()
}

pub(crate) fn config_entry((key, value): (&str, &str)) -> Option<String> {
    let (section, name) = key.rsplit_once('.')?;
    let section = section
        .split_once('.')
        .map_or(section.into(), |(section, inner)| format!("{section} {}", quoting::git(inner)));
    Some(format!("[{section}]\n\t{name} = {}\n", quoting::git(value)))
}
