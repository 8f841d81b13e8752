//! Reads the host's files for a preset, and decides which paths it may trust. An earlier run may
//! have left anything in a place where the box can write.

use std::collections::VecDeque;
use std::env::split_paths;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use bulkhead_config::{Config, HostEnv};
use bulkhead_proto::text::as_text;
use bulkhead_sandbox::links_along;
use rustix::fs::{Mode, OFlags};
use serde_json::Value;

/// The limit is high because Claude Code's record of its projects reaches several MiB.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// The most entries that are listed in one folder and all below it.
pub(crate) const MAX_SEARCHED: usize = 500_000;

/// Tells the paths that a box can write from those that only the operator can.
#[derive(Clone)]
pub struct TrustedPaths<'a> {
    pub host_env: &'a HostEnv,
    pub workspace: &'a Path,
    writable: Vec<PathBuf>,
}

/// Returns one of the operator's environment variables, unless it is blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

impl<'a> TrustedPaths<'a> {
    pub fn new(config: &'a Config, host_env: &'a HostEnv) -> Self {
        let grants = config.tables().flat_map(|table| &table.grants).filter(|grant| grant.writes());
        let writable =
            grants.map(|grant| &grant.path).chain(&config.roots).chain([&config.workspace]);
        Self { host_env, workspace: &config.workspace, writable: writable.cloned().collect() }
    }

    pub fn is_writable(&self, real: &Path) -> bool {
        self.writable.iter().any(|place| real.starts_with(place))
    }

    /// The real path, if it exists and the box can have chosen neither it nor its content.
    pub fn real_if_trusted(&self, path: &Path) -> Option<PathBuf> {
        let real = path
            .canonicalize()
            .ok()
            .filter(|real| path.is_absolute() && !self.is_writable(real))?;
        links_along(path).iter().all(|(link, _)| !self.is_writable(link)).then_some(real)
    }

    /// Whether a direct grant of `path` is safe. It must be trusted, must not contain a folder
    /// that the box can write, and must not lie in Bulkhead's own state or configs. Otherwise it
    /// would bypass the policy.
    pub fn may_grant(&self, path: &Path) -> bool {
        let own = [&self.host_env.state_home, &self.host_env.config_home];
        self.real_if_trusted(path).is_some_and(|real| {
            path.to_str().is_some()
                && !self.writable.iter().any(|place| place.starts_with(&real))
                && !own.iter().any(|folder| real.starts_with(folder))
        })
    }

    /// The operator's variables, for a program that runs outside the box. Whatever leads to a place where the box can
    /// write is left out, since the program might run what lies there.
    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        let is_trusted = |path: &PathBuf| self.real_if_trusted(path).is_some();
        let is_the_boxs = |path: PathBuf| {
            self.is_writable(&path) || path.is_absolute() && path.exists() && !is_trusted(&path)
        };
        let trusted = |(name, value): (OsString, OsString)| {
            if name == "PATH" {
                Some((name, std::env::join_paths(split_paths(&value).filter(is_trusted)).ok()?))
            } else {
                let is_harmless = !split_paths(&value).any(is_the_boxs);
                is_harmless.then_some((name, value))
            }
        };
        std::env::vars_os().filter_map(trusted).collect()
    }

    /// Takes these places for the box's too, as after a grant.
    pub fn add_writable(&mut self, places: Vec<PathBuf>) {
        self.writable.extend(places);
        self.writable.sort();
        self.writable.dedup();
    }

    /// The files that a shell command names, by a path or as a program on `PATH`. What those run in turn is not seen.
    pub fn files_named_in(&self, command: &str) -> Vec<PathBuf> {
        let command = command.replace("${HOME}", "~").replace("$HOME", "~");
        let is_a_separator = |it: char| it.is_whitespace() || ";|&()<>=`'\"".contains(it);
        let quoted = shlex::split(&command).unwrap_or_default();
        let words = quoted.iter().map(String::as_str).chain(command.split(is_a_separator));
        // A program outside the box gets only this part of `PATH`.
        let path = self
            .variables()
            .into_iter()
            .find(|(name, _)| name == "PATH")
            .map(|(_, path)| as_text(path));
        let on_path = |word: &str| bulkhead_config::find_on_path(word, path.as_deref()?);
        let file =
            |word: &str| if word.contains('/') { Some(self.path(word)) } else { on_path(word) };
        words
            .filter_map(file)
            .filter(|path| path.is_absolute() && !path.starts_with("/dev"))
            .collect()
    }

    /// The first of the files that the box can change.
    pub fn first_writable<'f>(&self, files: &'f [PathBuf]) -> Option<&'f PathBuf> {
        files.iter().find(|path| {
            self.is_writable(path) || path.exists() && self.real_if_trusted(path).is_none()
        })
    }

    pub fn read(&self, path: &Path) -> Option<String> {
        read_text(&self.real_if_trusted(path)?)
    }

    pub fn settings(&self, path: &Path) -> Option<Value> {
        parse_settings(path, &self.read(path)?)
    }

    /// Expands a leading `~/` to the operator's home.
    pub fn path(&self, text: &str) -> PathBuf {
        text.strip_prefix("~/").map_or_else(|| text.into(), |rest| self.host_env.home.join(rest))
    }
}

/// Parses a file's text as TOML if its name ends in `.toml`, and otherwise as JSON with comments.
pub(crate) fn parse_settings(path: &Path, text: &str) -> Option<Value> {
    if path.extension().is_some_and(|extension| extension == "toml") {
        toml::from_str(text).ok()
    } else {
        jsonc_parser::parse_to_serde_value(text, &Default::default()).ok()
    }
}

/// Returns a path as a person would write it, with `~` for the home.
pub fn shown(path: &Path, host_env: &HostEnv) -> String {
    as_text(
        path.strip_prefix(&host_env.home)
            .map_or_else(|_| path.into(), |rest| Path::new("~").join(rest)),
    )
}

/// Reads a regular file, and drops any byte order mark. It opens without blocking, since a
/// pipe in the file's place must not hang the start.
pub fn read_text(path: &Path) -> Option<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    read_file(rustix::fs::open(path, flags, Mode::empty()).ok()?.into())
}

pub(crate) fn read_file(file: std::fs::File) -> Option<String> {
    file.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_FILE_BYTES)?;
    let mut text = String::new();
    file.take(MAX_FILE_BYTES).read_to_string(&mut text).ok()?;
    Some(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
}

/// Returns a folder's entries in sorted order, or nothing if it cannot be listed.
pub(crate) fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub(crate) fn links_in(folder: &Path) -> Vec<PathBuf> {
    children(folder).into_iter().filter(|child| child.is_symlink()).collect()
}

/// Lists the entries below `top` breadth first, down to `depth` levels. It follows no link,
/// and does not enter folders that hold only packages, build output or git's data.
pub(crate) fn entries_below(top: PathBuf, depth: usize) -> Vec<PathBuf> {
    entries_within(top, depth, MAX_SEARCHED)
}

pub(crate) fn entries_within(top: PathBuf, depth: usize, max_entries: usize) -> Vec<PathBuf> {
    const SKIPPED: [&str; 6] =
        [".git/logs", ".git/objects", ".git/refs", "node_modules", "site-packages", "target"];
    let mut waiting = VecDeque::from([(top, depth)]);
    let mut found = Vec::new();
    while found.len() < max_entries
        && let Some((folder, depth)) = waiting.pop_front()
    {
        for entry in
            folder.read_dir().into_iter().flatten().flatten().take(max_entries - found.len())
        {
            let path = entry.path();
            let is_searched = depth > 1 && !SKIPPED.iter().any(|passed| path.ends_with(passed));
            if is_searched && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                waiting.push_back((path.clone(), depth - 1));
            }
            found.push(path);
        }
    }
    found
}
