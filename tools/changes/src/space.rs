//! `bulkhead list`: what each project keeps on disk.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_changes::{RUNS_FOLDER, STORE_FOLDER};
use bulkhead_cli_args::changes::List;
use bulkhead_config::HostEnv;
use bulkhead_preset::{PNPM_STORE, PRESETS, Project, shown};
use bulkhead_proto::text::as_text;
use bulkhead_service_spec::decider::{HISTORY_FOLDER, LOG_FOLDER};
use serde_json::json;

use crate::boxes::Boxes;
use crate::{Result, words};

/// Where tools keep what they can download again, in a box's home.
#[rustfmt::skip]
const HOME_CACHES: [&str; 11] = [
    ".bun/install/cache", ".cache", ".cargo/git", ".cargo/registry", ".gradle/caches", ".local/share/pnpm/store",
    ".m2/repository", ".npm", ".yarn/berry/cache", "Library/Caches", "go/pkg/mod",
];

/// The files and folders that belong to one box directory.
pub(crate) struct Kept<'a>(pub &'a Path);

impl Kept<'_> {
    pub fn changes(&self) -> Vec<PathBuf> {
        vec![self.0.join(STORE_FOLDER), self.0.join(RUNS_FOLDER)]
    }

    /// The journal lies beside the history, which is not part of this.
    pub fn log(&self) -> Vec<PathBuf> {
        let mut journal = children(&self.0.join(HISTORY_FOLDER));
        journal.retain(|path| path.extension().is_none_or(|it| it != "redb"));
        [children(&self.0.join(LOG_FOLDER)), journal].concat()
    }

    /// The box could have put a link on the way to one, so only those without are given.
    pub fn caches(&self) -> Vec<PathBuf> {
        let home = self.beside("home");
        let caches = HOME_CACHES.iter().map(|cache| home.join(cache));
        let caches =
            caches.chain([self.0.join(bulkhead_launcher::SERVER_CACHES), self.beside(PNPM_STORE)]);
        caches.filter(|path| path.canonicalize().is_ok_and(|real| real == *path)).collect()
    }

    /// The box directory, its home, and each agent's settings and sessions.
    pub fn everything(&self) -> Vec<PathBuf> {
        let beside = PRESETS.into_iter().chain(["home", PNPM_STORE]).map(|name| self.beside(name));
        beside.chain([self.0.into()]).collect()
    }

    fn beside(&self, name: &str) -> PathBuf {
        let mut path = self.0.as_os_str().to_owned();
        path.push(format!("-{name}"));
        path.into()
    }
}

/// Every project, and every config that keeps its box in the state folder.
pub(crate) fn all_boxes(host_env: &HostEnv) -> Vec<Boxes> {
    let boxes = |box_dirs, state| Boxes {
        host_env: host_env.clone(),
        box_dirs,
        state,
        top: None,
        flag: String::new(),
    };
    let projects = Project::state_folders(host_env).into_iter();
    let projects = projects.map(|state| boxes(Project::box_dirs_in(&state), Some(state)));
    let others = children(&host_env.state_home).into_iter();
    let others = others.filter(|folder| bulkhead_config::BoxDir::id_in(folder).is_some());
    projects
        .chain(others.map(|box_dir| boxes(vec![box_dir], None)))
        .filter(|it| !it.box_dirs.is_empty())
        .collect()
}

/// The folder that the boxes last worked in, or else their own.
pub(crate) fn folder_of(boxes: &Boxes) -> PathBuf {
    let workspace =
        boxes.box_dirs.iter().find_map(|box_dir| bulkhead_launcher::last_workspace(box_dir));
    workspace.or_else(|| boxes.box_dirs.first().cloned()).unwrap_or_default()
}

pub(crate) fn list(options: &List) -> Result<ExitCode> {
    let host_env = HostEnv::from_environment()?;
    let mut projects = Vec::new();
    for boxes in all_boxes(&host_env) {
        let size = |part: fn(&Kept<'_>) -> Vec<PathBuf>| {
            size_of(boxes.box_dirs.iter().flat_map(|box_dir| part(&Kept(box_dir))))
        };
        let sizes = [
            size(|it| it.changes()),
            size(|it| it.log()),
            size(|it| it.caches()),
            size(|it| it.everything()),
        ];
        let last_run =
            boxes.runs().ok().and_then(|runs| runs.last().map(|run| words::time(run.started())));
        let is_running =
            boxes.box_dirs.iter().any(|it| matches!(bulkhead_config::running_pid(it), Ok(Some(_))));
        projects.push((sizes, folder_of(&boxes), last_run, is_running));
    }
    projects.sort_by_key(|([.., total], ..)| std::cmp::Reverse(*total));

    let mut rows =
        vec![["PROJECT", "LAST RUN", "CHANGES", "LOG", "CACHES", "TOTAL"].map(String::from)];
    let mut objects = Vec::new();
    for ([changes, log, caches, total], folder, last_run, is_running) in projects {
        objects.push(json!({
            "folder": as_text(&folder), "exists": folder.exists(), "running": is_running, "last_run": last_run,
            "bytes": { "changes": changes, "log": log, "caches": caches, "total": total },
        }));
        let name = shown(&folder, &host_env) + if folder.exists() { "" } else { " (gone)" };
        let last_run = if is_running { "running".into() } else { last_run.unwrap_or_default() };
        let [changes, log, caches, total] = [changes, log, caches, total].map(words::size);
        rows.push([name, last_run, changes, log, caches, total]);
    }
    let lines = if options.json {
        objects.iter().map(words::json_line).collect()
    } else if objects.is_empty() {
        vec!["No project has a box yet.".into()]
    } else {
        words::table(&rows)
    };
    words::print(&lines)?;
    Ok(ExitCode::SUCCESS)
}

/// The space that these take on disk, with all that is in them. A file with several names counts once.
pub(crate) fn size_of(paths: impl IntoIterator<Item = PathBuf>) -> u64 {
    const BLOCK_BYTES: u64 = 512;
    let mut waiting = Vec::from_iter(paths);
    let mut seen = HashSet::new();
    let mut bytes = 0;
    while let Some(path) = waiting.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        if found.is_dir() {
            waiting.extend(children(&path));
        }
        if found.is_dir() || found.nlink() == 1 || seen.insert(found.ino()) {
            bytes += found.blocks() * BLOCK_BYTES;
        }
    }
    bytes
}

pub(crate) fn children(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
