//! What a project is recognised by, besides the path that it first had.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use bulkhead_config::{HostEnv, PROJECTS};
use bulkhead_proto::text::as_text;
use serde::{Deserialize, Serialize};

use super::replace;
use crate::Result;
use crate::host_files::{children, read_text};

/// It is in the project's state folder. It is beside its rules too, so that deleting the state sheds no rule.
const FILE: &str = "project.json";
const VERSION: u32 = 1;
/// The oldest worktrees are forgotten. One that still exists is found again through git.
const MAX_WORKTREES: usize = 256;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    version: u32,
    /// The name of the project's folders in the state and the config folder.
    #[serde(skip)]
    pub key: String,
    /// Each name that the project's top folder has had.
    pub names: Vec<PathBuf>,
    /// The last is the folder that is in use.
    pub identities: Vec<Identity>,
    pub worktrees: Vec<Identity>,
    pub is_repository: bool,
    /// The keys under which its subfolders and worktrees had boxes of their own.
    pub adopted: Vec<String>,
}

/// A folder on disk, whatever its name.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Identity {
    inode: u64,
    /// An inode's number is used again once its folder is gone.
    birth: Option<Duration>,
    /// A device's number may change at a reboot, so it serves only where no birth is recorded.
    device: Option<u64>,
}

impl Identity {
    pub fn of(folder: &Path) -> Option<Self> {
        let found = folder.metadata().ok()?;
        let birth = found.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Some(Self { inode: found.ino(), birth, device: birth.is_none().then(|| found.dev()) })
    }
}

impl Record {
    pub fn new(key: String) -> Self {
        Self { version: VERSION, key, ..Self::default() }
    }

    /// A record that cannot be read is an error only beside rules, which would otherwise be shed at a rename.
    pub fn read_all(host_env: &HostEnv) -> Result<Vec<Self>> {
        let mut records = Vec::<Self>::new();
        for home in [&host_env.config_home, &host_env.state_home] {
            for folder in children(&home.join(PROJECTS)) {
                let key = as_text(folder.file_name().unwrap_or_default());
                let file = folder.join(FILE);
                let Some(text) = read_text(&file) else { continue };
                match serde_json::from_str::<Self>(&text).ok().filter(|it| it.version == VERSION) {
                    Some(_) if records.iter().any(|known| known.key == key) => {}
                    Some(record) => records.push(Self { key, ..record }),
                    None if *home == host_env.state_home => {}
                    None => {
                        return Err(format!(
                            "{} is damaged, or is of a later release\n  fix: remove it, and run `bulkhead shell` in that project",
                            file.display()
                        )
                        .into());
                    }
                }
            }
        }
        Ok(records)
    }

    pub fn lives_elsewhere_than(&self, folder: &Path) -> bool {
        let found =
            self.names.last().filter(|name| *name != folder).and_then(|name| Identity::of(name));
        found.is_some_and(|it| self.identities.last() == Some(&it))
    }

    pub fn note_main(&mut self, folder: &Path) {
        move_to_end(&mut self.names, Some(folder.into()));
        move_to_end(&mut self.identities, Identity::of(folder));
    }

    pub fn note_worktree(&mut self, folder: &Path) {
        let identity = Identity::of(folder).filter(|it| !self.worktrees.contains(it));
        self.worktrees.extend(identity);
        self.worktrees.drain(..self.worktrees.len().saturating_sub(MAX_WORKTREES));
    }

    /// Writes it into those of the project's two folders that exist.
    pub fn store(&self, host_env: &HostEnv) -> Result<()> {
        let text = serde_json::to_string_pretty(self)?;
        let folders = [&host_env.config_home, &host_env.state_home];
        let folders = folders.map(|home| home.join(PROJECTS).join(&self.key));
        folders.iter().filter(|it| it.is_dir()).try_for_each(|it| replace(&it.join(FILE), &text))
    }
}

fn move_to_end<T: PartialEq>(list: &mut Vec<T>, item: Option<T>) {
    list.retain(|known| Some(known) != item.as_ref());
    list.extend(item);
}
