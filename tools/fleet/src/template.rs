//! A config's folder as it was at the start, from which each task's home is made.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bulkhead_config::{ConfigFile, HostEnv};
use bulkhead_preset::{Flags, Job};

use crate::{Result, digest};

const MAX_BYTES: u64 = 512 << 20;
const MAX_ENTRIES: usize = 100_000;
const FIX: &str = "give the template a folder of its own, with its project inside and named by a relative path, as examples/demo has";

/// A snapshot of the config's folder. Its paths are relative to that folder, a copy of which
/// becomes each box's home.
pub struct Template {
    pub config: PathBuf,
    box_dir: PathBuf,
    pub policy_text: String,
    workspace: PathBuf,
    host_env: HostEnv,
    /// A folder comes before what is in it.
    entries: Vec<(PathBuf, Entry)>,
}

enum Entry {
    Folder,
    File { bytes: Vec<u8>, mode: u32 },
    Link(PathBuf),
}

impl Template {
    pub fn read(path: &Path) -> Result<Self> {
        let mut template = Self::locate(path)?;
        template.snapshot(&template.host_env.home.clone())?;
        Ok(template)
    }

    /// Checks a copy of the template. Only a copy can show that an absolute path or a link leads
    /// back to the original.
    pub fn check_copy(config: &Path) -> Result<()> {
        Self::locate(config).map(drop)
    }

    fn locate(path: &Path) -> Result<Self> {
        let path = path
            .canonicalize()
            .map_err(|error| format!("cannot read the template {}: {error}", path.display()))?;
        let home = path.parent().ok_or("the template is not a file")?;
        let host_env =
            HostEnv::from_environment().map_err(|error| error.to_string())?.at_home(home);
        let prepared = bulkhead_preset::prepare(
            &ConfigFile::named(&path),
            &host_env,
            &Flags::default(),
            Job::Shell,
        );
        let config = prepared.map_err(|error| error.to_string())?.config;
        let inside = |what: &str, place: &Path| {
            let relative = place.strip_prefix(home).ok().filter(|it| *it != Path::new(""));
            relative.map(Path::to_owned).ok_or_else(|| {
                format!(
                    "the template's {what}, {}, is not below each task's copy of its folder, so tasks would share it\n  fix: {FIX}",
                    place.display()
                )
            })
        };
        // A task's files could replace a policy that lies in the workspace.
        if config.policy.as_ref().is_some_and(|policy| policy.path.starts_with(&config.workspace))
            && config.workspace != home
        {
            return Err(
                format!("the template's policy is inside its workspace\n  fix: {FIX}").into()
            );
        }
        Ok(Self {
            config: inside("config", &path)?,
            workspace: inside("`[agent]` workspace", &config.workspace)?,
            box_dir: inside("box_dir", &config.box_dir)?,
            policy_text: config.policy.map(|policy| policy.text).unwrap_or_default(),
            host_env,
            entries: Vec::new(),
        })
    }

    /// Returns a digest that changes whenever a box would start out differently.
    pub fn digest(&self) -> String {
        let describe = |(path, entry): &(PathBuf, Entry)| match entry {
            Entry::Folder => format!("{path:?}"),
            Entry::File { bytes, mode } => format!("{path:?} {mode} {}", digest(bytes)),
            Entry::Link(target) => format!("{path:?} {target:?}"),
        };
        digest(
            (self.entries.iter().map(describe).collect::<String>() + self.policy_text.as_str())
                .as_bytes(),
        )
    }

    /// Returns the log folder of the copy in `home`. It is looked up for each copy, since the
    /// default box directory depends on the config's path.
    pub fn log_folder(&self, home: &Path) -> Result<PathBuf> {
        let box_dir =
            bulkhead_config::locate_box_dir(&home.join(&self.config), &self.host_env.at_home(home));
        Ok(box_dir.map_err(|error| error.to_string())?.join(bulkhead_launcher::LOG_FOLDER))
    }

    pub fn lay_out(&self, home: &Path) -> io::Result<()> {
        self.entries.iter().try_for_each(|(path, entry)| match entry {
            Entry::Folder => fs::create_dir(home.join(path)),
            Entry::File { bytes, mode } => create(&home.join(path), bytes, *mode),
            Entry::Link(target) => std::os::unix::fs::symlink(target, home.join(path)),
        })
    }

    /// Writes a task's file into the workspace. `name` must be relative and have no `..`. No link
    /// is followed, since a link in the template may lead anywhere.
    pub fn add_file(&self, home: &Path, name: &str, text: &str) -> io::Result<()> {
        let mut path = home.join(&self.workspace);
        let mut parts = Path::new(name).components().peekable();
        while let Some(part) = parts.next() {
            path.push(part);
            match (path.symlink_metadata(), parts.peek()) {
                (Ok(found), Some(_)) if found.is_dir() => {}
                (Ok(_), Some(_)) => {
                    return Err(io::Error::other(
                        "a link or a file stands where it needs a folder",
                    ));
                }
                (Ok(_), None) => fs::remove_file(&path)?,
                (Err(error), _) if error.kind() != ErrorKind::NotFound => return Err(error),
                (Err(_), Some(_)) => fs::create_dir(&path)?,
                (Err(_), None) => {}
            }
        }
        create(&path, text.as_bytes(), if text.starts_with("#!") { 0o755 } else { 0o644 })
    }

    fn snapshot(&mut self, home: &Path) -> Result<()> {
        let mut folders = vec![PathBuf::new()];
        let mut total = 0;
        while let Some(folder) = folders.pop() {
            let unreadable = |path: &Path, error| {
                format!("cannot read {} for the template: {error}", home.join(path).display())
            };
            let names = home.join(&folder).read_dir().and_then(|entries| {
                entries.map(|entry| Ok(folder.join(entry?.file_name()))).collect()
            });
            let mut paths: Vec<_> = names.map_err(|error| unreadable(&folder, error))?;
            paths.sort();
            for path in paths.into_iter().filter(|path| *path != self.box_dir) {
                let real = home.join(&path);
                let unreadable = |error| unreadable(&path, error);
                let found = real.symlink_metadata().map_err(unreadable)?;
                total += found.len();
                if total > MAX_BYTES || self.entries.len() >= MAX_ENTRIES {
                    return Err(format!(
                        "{} holds over 512 MiB or {MAX_ENTRIES} files\n  fix: {FIX}",
                        home.display()
                    )
                    .into());
                }
                let entry = match found.file_type() {
                    kind if kind.is_dir() => Entry::Folder,
                    kind if kind.is_symlink() => Entry::Link(real.read_link().map_err(unreadable)?),
                    kind if kind.is_file() => Entry::File {
                        bytes: fs::read(&real).map_err(unreadable)?,
                        mode: found.permissions().mode() & 0o777,
                    },
                    _ => continue,
                };
                if found.is_dir() {
                    folders.push(path.clone());
                }
                self.entries.push((path, entry));
            }
        }
        Ok(())
    }
}

fn create(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(bytes)
}
