//! The folder that holds a box's state. A lock gives it to one run at a time.

mod pid;
mod record;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::model::Config;
use pid::PidFile;
pub use pid::running_pid;
use record::Record;

const PRIVATE: &str = "private";
const FOLDERS: &[&str] =
    &["bin", "run", "trust", "private/history", "private/mcp", "private/telemetry"];
const CONFIG_COPY: &str = "box.toml";
const POLICY_COPY: &str = "policy.dw";
const ADDED_RULES: &str = "added.dw";
const OWNER_ONLY: u32 = 0o700;

/// Holds the box's lock until it, and every forked copy of its descriptors, is dropped.
#[derive(Debug)]
pub struct BoxDir {
    // Dropped before the lock, so that a pid is never published for a box that is free.
    pid: PidFile,
    _lock: File,
    private: PathBuf,
    record: Record,
    change: Change,
}

/// How the config and the policy compare with those of the last run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Created,
    Updated,
    Unchanged,
}

#[derive(Debug, thiserror::Error)]
pub enum BoxDirError {
    #[error(
        "box directory {} is in use by another run\n  \
         fix: wait for it to end, join it with `bulkhead shell`, or set another `box_dir`",
        path.display()
    )]
    Busy { path: PathBuf },
    #[error("box directory {} is refused: {reason}\n  fix: {fix}", path.display())]
    Refused { path: PathBuf, reason: String, fix: &'static str },
    #[error("box directory {} cannot be prepared: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

/// A `BoxDirError` without its path.
enum PrepareError {
    Busy,
    Refused(String, &'static str),
    Io(io::Error),
}

impl PrepareError {
    fn at(self, path: &Path) -> BoxDirError {
        let path = path.into();
        match self {
            Self::Busy => BoxDirError::Busy { path },
            Self::Refused(reason, fix) => BoxDirError::Refused { path, reason, fix },
            Self::Io(cause) => BoxDirError::Io { path, cause },
        }
    }
}

impl From<io::Error> for PrepareError {
    fn from(cause: io::Error) -> Self {
        Self::Io(cause)
    }
}

impl BoxDir {
    /// Creates the folder if need be, takes its lock and brings it up to date with `config`.
    ///
    /// Each step can be repeated, so a crash at any point leaves a folder that opens next time.
    pub fn open(config: &Config) -> Result<Self, BoxDirError> {
        Self::prepare(config).map_err(|failure| failure.at(&config.box_dir))
    }

    /// The box's id: `box-` and 16 hexadecimal digits, chosen at the first run.
    pub fn id(&self) -> &str {
        &self.record.id
    }

    /// The id of the box in this folder, if that has been prepared. Takes no lock.
    pub fn id_in(path: &Path) -> Option<String> {
        let record = Record::read(&path.join(PRIVATE)).ok()??;
        FOLDERS.iter().all(|name| path.join(name).is_dir()).then_some(record.id)
    }

    /// Takes the lock of a prepared folder, and changes nothing in it.
    pub fn lock_only(path: &Path) -> Result<File, BoxDirError> {
        lock(path).map_err(|failure| failure.at(path))
    }

    pub fn change(&self) -> Change {
        self.change
    }

    /// Whether an earlier run created a history. If so, a missing history has been lost.
    pub fn has_history(&self) -> bool {
        self.record.has_history
    }

    /// Records, durably, that the history exists.
    pub fn mark_history(&mut self) -> io::Result<()> {
        if !self.record.has_history {
            let marked = Record { has_history: true, ..self.record.clone() };
            marked.store(&self.private)?;
            self.record = marked;
        }
        Ok(())
    }

    /// Writes the pid file, from which `running_pid` learns that the box has started.
    pub fn publish_pid(&self, pid: u32) -> io::Result<()> {
        self.pid.publish(pid)
    }

    fn prepare(config: &Config) -> Result<Self, PrepareError> {
        let path = &config.box_dir;
        let lock = lock(path)?;
        let private = path.join(PRIVATE);
        let found = Record::read(&private)?;
        if found.is_none() && !is_unused(path)? {
            let reason = "it is not empty and contains no valid private record";
            return Err(PrepareError::Refused(
                reason.into(),
                "set `box_dir` to a new or empty directory",
            ));
        }
        make_folder(path, PRIVATE)?;
        let pid = PidFile::create(&private)?;
        let own = found.map_or_else(|| Record::create(&private), Ok)?;
        // A further run of a project starts only once the first has made the history.
        let record = Record::read(&config.shared_dir.join(PRIVATE))?.unwrap_or(own);
        for name in FOLDERS {
            make_folder(path, name)?;
        }
        let change = update_copies(&private, config)?;
        let added = Some(config.added_rules.as_bytes()).filter(|rules| !rules.is_empty());
        write_if_changed(&private.join(ADDED_RULES), added)?;
        Ok(Self { pid, _lock: lock, private, record, change })
    }
}

/// Locks the folder itself, so that nothing is written into one that turns out not to be a box's.
fn lock(path: &Path) -> Result<File, PrepareError> {
    let refuse = |reason: String, fix| Err(PrepareError::Refused(reason, fix));
    let elsewhere = "set `box_dir` to a directory of your own";
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_symlink() => {
            return refuse("it is a symbolic link".into(), elsewhere);
        }
        Ok(found) if !found.is_dir() => return refuse("it is not a directory".into(), elsewhere),
        Ok(_) => {}
        Err(_) => DirBuilder::new().recursive(true).mode(OWNER_ONLY).create(path)?,
    }
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = File::from(rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from)?);
    let metadata = folder.metadata()?;
    check_private(metadata.uid(), metadata.mode(), rustix::process::geteuid().as_raw())?;
    match folder.try_lock() {
        Ok(()) => Ok(folder),
        Err(TryLockError::WouldBlock) => Err(PrepareError::Busy),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

fn check_private(owner: u32, mode: u32, user: u32) -> Result<(), PrepareError> {
    if owner != user {
        let reason = format!("it belongs to user {owner}, and you are user {user}");
        return Err(PrepareError::Refused(reason, "set `box_dir` to a directory of your own"));
    }
    if mode & 0o777 != OWNER_ONLY {
        let reason = format!("its mode is {:04o}, and must be 0700", mode & 0o777);
        return Err(PrepareError::Refused(reason, "run `chmod 700` on it"));
    }
    Ok(())
}

/// Whether the folder holds nothing but what `prepare` writes before the record.
fn is_unused(path: &Path) -> io::Result<bool> {
    let holds_only = |folder: &Path, names: &[&str]| -> io::Result<bool> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_symlink()
                || !names.iter().any(|name| entry.file_name() == *name)
            {
                return Ok(false);
            }
        }
        Ok(true)
    };
    let private = path.join(PRIVATE);
    let early = [pid::NAME, pid::STAGED, record::STAGED];
    Ok(holds_only(path, &[PRIVATE])?
        && (!private.exists() || private.is_dir() && holds_only(&private, &early)?))
}

fn make_folder(box_dir: &Path, name: &str) -> Result<(), PrepareError> {
    let path = box_dir.join(name);
    match fs::symlink_metadata(&path) {
        Ok(found) if found.is_dir() => Ok(()),
        Ok(_) => {
            Err(PrepareError::Refused(format!("its `{name}` is not a directory"), "remove that"))
        }
        Err(_) => Ok(DirBuilder::new().mode(OWNER_ONLY).create(path)?),
    }
}

/// Stores copies of the config and the policy, and reports whether either has changed. The
/// copies serve only to detect edits, so they are not synced: a half-written one looks like
/// an edit.
fn update_copies(private: &Path, config: &Config) -> io::Result<Change> {
    let is_first = !private.join(CONFIG_COPY).exists();
    let mut change = Change::Unchanged;
    let rules = config.policy.as_ref().map(|_| config.rules());
    for (name, text) in [(POLICY_COPY, rules.as_ref()), (CONFIG_COPY, Some(&config.source.text))] {
        if write_if_changed(&private.join(name), text.map(String::as_bytes))? {
            change = Change::Updated;
        }
    }
    Ok(if is_first { Change::Created } else { change })
}

/// Makes the file hold `text`, or removes it for `None`. Returns whether that changed
/// anything.
fn write_if_changed(path: &Path, text: Option<&[u8]>) -> io::Result<bool> {
    let differs = if_present(fs::read(path))?.as_deref() != text;
    if differs {
        match text {
            Some(text) => fs::write(path, text)?,
            None => fs::remove_file(path)?,
        }
    }
    Ok(differs)
}

/// The text of the config that the running box has started with.
pub fn config_in_force(box_dir: &Path) -> Option<String> {
    fs::read_to_string(box_dir.join(PRIVATE).join(CONFIG_COPY)).ok()
}

/// What [`Config::rules`] gave when the running box started, or was last reloaded.
pub fn rules_in_force(box_dir: &Path) -> Option<String> {
    fs::read_to_string(box_dir.join(PRIVATE).join(POLICY_COPY)).ok()
}

/// Records that the running box has reloaded these rules.
pub fn note_reload(box_dir: &Path, rules: &str) -> io::Result<()> {
    write_if_changed(&box_dir.join(PRIVATE).join(POLICY_COPY), Some(rules.as_bytes())).map(drop)
}

/// Returns the rules that the latest run's flags and preset added to its policy. A reload
/// keeps them.
pub fn added_rules(box_dir: &Path) -> io::Result<String> {
    Ok(if_present(fs::read_to_string(box_dir.join(PRIVATE).join(ADDED_RULES)))?.unwrap_or_default())
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_of_another_user_is_refused() {
        assert!(check_private(1000, 0o42700, 1000).is_ok());
        let refusal = check_private(0, 0o40700, 1000);
        assert!(
            matches!(refusal, Err(PrepareError::Refused(reason, _)) if reason.contains("user 0"))
        );
    }
}
