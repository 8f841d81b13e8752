//! Which paths of the host a preset may believe. An earlier run may have left anything where the box writes.

use std::collections::VecDeque;
use std::io::Read;
use std::path::{Path, PathBuf};

use bulkhead_config::{Config, HostEnv};
use bulkhead_proto::text::as_text;
use bulkhead_sandbox::links_along;
use rustix::fs::{Mode, OFlags};
use serde_json::Value;

/// Claude Code's own record of its projects reaches several MiB.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// Entries in one folder and all below it.
pub(crate) const MAX_SEARCHED: usize = 500_000;

pub(crate) struct Ground<'a> {
    pub operator: &'a HostEnv,
    pub workspace: &'a Path,
    writable: Vec<PathBuf>,
}

/// One of the operator's, unless it is blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

impl<'a> Ground<'a> {
    pub fn new(config: &'a Config, operator: &'a HostEnv) -> Self {
        let grants = config.tables().flat_map(|table| &table.grants).filter(|grant| grant.writes());
        let writable =
            grants.map(|grant| &grant.path).chain(&config.roots).chain([&config.workspace]);
        Self { operator, workspace: &config.workspace, writable: writable.cloned().collect() }
    }

    pub fn is_writable(&self, real: &Path) -> bool {
        self.writable.iter().any(|place| real.starts_with(place))
    }

    /// The real path, if it exists and the box can have chosen neither it nor its content.
    pub fn trusted(&self, path: &Path) -> Option<PathBuf> {
        let real = path
            .canonicalize()
            .ok()
            .filter(|real| path.is_absolute() && !self.is_writable(real))?;
        links_along(path).iter().all(|(link, _)| !self.is_writable(link)).then_some(real)
    }

    /// Whether it can be granted without passing the policy by.
    pub fn may_grant(&self, path: &Path) -> bool {
        let own = [&self.operator.state_home, &self.operator.config_home];
        self.trusted(path).is_some_and(|real| {
            path.to_str().is_some()
                && !self.writable.iter().any(|place| place.starts_with(&real))
                && !own.iter().any(|folder| real.starts_with(folder))
        })
    }

    pub fn read(&self, path: &Path) -> Option<String> {
        read_text(&self.trusted(path)?)
    }

    /// TOML or JSON, by its name.
    pub fn settings(&self, path: &Path) -> Option<Value> {
        let text = self.read(path)?;
        match path.extension().is_some_and(|extension| extension == "toml") {
            true => toml::from_str(&text).ok(),
            false => serde_json::from_str(&text).ok(),
        }
    }

    /// A path of the presets' data.
    pub fn path(&self, text: &str) -> PathBuf {
        text.strip_prefix("~/").map_or_else(|| text.into(), |rest| self.operator.home.join(rest))
    }
}

/// A path as a person would write it.
pub fn shown(path: &Path, operator: &HostEnv) -> String {
    as_text(
        path.strip_prefix(&operator.home)
            .map_or_else(|_| path.into(), |rest| Path::new("~").join(rest)),
    )
}

/// A regular file, without a byte order mark. A pipe in its place must not hang the start.
pub(crate) fn read_text(path: &Path) -> Option<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    read_file(rustix::fs::open(path, flags, Mode::empty()).ok()?.into())
}

pub(crate) fn read_file(file: std::fs::File) -> Option<String> {
    file.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_FILE_BYTES)?;
    let mut text = String::new();
    file.take(MAX_FILE_BYTES).read_to_string(&mut text).ok()?;
    Some(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
}

/// What a folder holds, sorted. Nothing if it cannot be listed.
pub(crate) fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub(crate) fn links_in(folder: &Path) -> Vec<PathBuf> {
    children(folder).into_iter().filter(|child| child.is_symlink()).collect()
}

/// Level by level, without following a link, and not into what only packages and builds fill.
pub(crate) fn entries_below(top: PathBuf, depth: usize) -> Vec<PathBuf> {
    const PASSED_OVER: [&str; 6] =
        [".git/logs", ".git/objects", ".git/refs", "node_modules", "site-packages", "target"];
    let (mut waiting, mut found) = (VecDeque::from([(top, depth)]), Vec::new());
    while let Some((folder, depth)) = waiting.pop_front() {
        for entry in
            folder.read_dir().into_iter().flatten().flatten().take(MAX_SEARCHED - found.len())
        {
            let path = entry.path();
            let is_searched = depth > 1 && !PASSED_OVER.iter().any(|passed| path.ends_with(passed));
            if is_searched && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                waiting.push_back((path.clone(), depth - 1));
            }
            found.push(path);
        }
    }
    found
}
