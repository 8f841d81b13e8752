//! The journal's files: numbered, with a line of JSON for each entry, and the oldest removed to make room.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Entry, Setting};

const FILE_BYTES: u64 = 32 << 20;
const FILES_KEPT: usize = 8;

pub struct Journal {
    folder: PathBuf,
    /// `None` before the first entry, and after a failure.
    file: Option<File>,
    /// The setting in force.
    setting: Option<Arc<Setting>>,
    has_warned: bool,
}

impl Journal {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), file: None, setting: None, has_warned: false }
    }

    pub fn append(&mut self, entries: &[(SystemTime, Entry)]) {
        if let Err(error) = self.write(entries)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(%error, "the journal has a gap, so `bulkhead policy explain` may be misled");
        }
        for (_, entry) in entries {
            if let Entry::Setting(setting) = entry {
                self.setting = Some(Arc::clone(setting));
            }
        }
    }

    fn write(&mut self, entries: &[(SystemTime, Entry)]) -> io::Result<()> {
        let Some((first, _)) = entries.first() else { return Ok(()) };
        let mut lines = Vec::new();
        let mut file = match self.file.take() {
            Some(file) if file.metadata()?.len() < FILE_BYTES => file,
            _ => {
                if let Some(setting) = &self.setting {
                    encode(&mut lines, *first, &Entry::Setting(Arc::clone(setting)))?;
                }
                self.open()?
            }
        };
        entries.iter().try_for_each(|(time, entry)| encode(&mut lines, *time, entry))?;
        let before = file.metadata()?.len();
        file.write_all(&lines).or_else(|error| file.set_len(before).and(Err(error)))?;
        self.file = Some(file);
        Ok(())
    }

    /// The last file, unless it is full or a crash has cut its last line short.
    fn open(&self) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).append(true).create(true).mode(0o600);
        let found = list(&self.folder)?;
        if let Some((_, path)) = found.last() {
            let file = options.open(path)?;
            let mut last = [0];
            let length = file.metadata()?.len();
            if length == 0
                || length < FILE_BYTES
                    && file.read_at(&mut last, length - 1)? == 1
                    && last == *b"\n"
            {
                return Ok(file);
            }
        }
        found.iter().rev().skip(FILES_KEPT - 1).try_for_each(|(_, path)| fs::remove_file(path))?;
        let number = found.last().map_or(1, |(number, _)| number.saturating_add(1));
        options.open(self.folder.join(format!("journal.{number:06}.jsonl")))
    }
}

fn encode(lines: &mut Vec<u8>, time: SystemTime, entry: &Entry) -> io::Result<()> {
    let nanoseconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i64;
    serde_json::to_writer(&mut *lines, &(nanoseconds, entry))?;
    lines.push(b'\n');
    Ok(())
}

/// Returns the journal's files with their numbers, oldest first.
pub fn list(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut found = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let number = name
            .strip_prefix("journal.")
            .and_then(|rest| rest.strip_suffix(".jsonl")?.parse().ok());
        found.extend(number.map(|number| (number, path.clone())));
    }
    found.sort();
    Ok(found)
}
