//! The journal's files: numbered, with a line of JSON for each entry, and the oldest removed to make
//! room. Those that hold reads are compressed, and each read says where in the main series it belongs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_audit_log::gzip::Appender;
use bulkhead_audit_log::{Rotation, open_log};
use serde::{Deserialize, Serialize};

use super::{Entry, Series, Setting, VERSION};

/// The room on disk for each series.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub main: Rotation,
    pub reads: Rotation,
    pub watched_reads: Rotation,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            main: Rotation { file_bytes: 8 << 20, kept_bytes: 68 << 20 },
            reads: Rotation { file_bytes: 4 << 20, kept_bytes: 28 << 20 },
            watched_reads: Rotation { file_bytes: 1 << 20, kept_bytes: 7 << 20 },
        }
    }
}

/// The number of a file of the main series, and an offset in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position(pub u64, pub u64);

/// The first line of a file of reads.
#[derive(Serialize, Deserialize)]
pub struct ReadsHeader {
    pub version: u32,
}

pub struct Journal {
    folder: PathBuf,
    rotation: Rotation,
    /// The main series' file and its number. `None` before the first entry, and after a failure.
    file: Option<(u64, File)>,
    reads: [ReadsWriter; 2],
    /// The setting in force.
    setting: Option<Arc<Setting>>,
    /// The number of the file that this run wrote to before another run took its turn.
    interrupted_in: Option<u64>,
    has_warned: bool,
}

struct ReadsWriter {
    series: Series,
    rotation: Rotation,
    /// `None` before the first entry, and after a failure.
    file: Option<Appender>,
    /// The lines that have yet to be written.
    lines: Vec<u8>,
}

impl Journal {
    pub fn new(folder: &Path, limits: Limits) -> Self {
        let reads = [(Series::Reads, limits.reads), (Series::WatchedReads, limits.watched_reads)];
        let writer =
            |(series, rotation)| ReadsWriter { series, rotation, file: None, lines: Vec::new() };
        Self {
            folder: folder.into(),
            rotation: limits.main,
            file: None,
            reads: reads.map(writer),
            setting: None,
            interrupted_in: None,
            has_warned: false,
        }
    }

    /// Forgets where the files end, since another run has written to them.
    pub fn interrupt(&mut self) {
        self.interrupted_in = self.file.take().map(|(number, _)| number).or(self.interrupted_in);
        self.reads.iter_mut().for_each(|reads| reads.file = None);
    }

    pub fn append(&mut self, entries: &[(SystemTime, Series, Entry)]) {
        let mut result = self.write(entries);
        for reads in &mut self.reads {
            result = result.and(reads.write(&self.folder));
        }
        if let Err(error) = result
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(%error, "the journal has a gap, so `bulkhead policy explain` may be misled");
        }
        for (.., entry) in entries {
            if let Entry::Setting(setting) = entry {
                self.setting = Some(Arc::clone(setting));
            }
        }
    }

    /// Writes the main series' entries, and hands each of the others to its writer.
    fn write(&mut self, entries: &[(SystemTime, Series, Entry)]) -> io::Result<()> {
        let Some((first, ..)) = entries.first() else { return Ok(()) };
        let mut lines = Vec::new();
        let (number, mut file) = match self.file.take() {
            Some((number, file)) if file.metadata()?.len() < self.rotation.file_bytes => {
                (number, file)
            }
            _ => {
                let (number, file) = self.open()?;
                if let Some(setting) = &self.setting {
                    let entry = if self.interrupted_in.take() == Some(number) {
                        Entry::Resumed(setting.run_id.clone())
                    } else {
                        Entry::Setting(Arc::clone(setting))
                    };
                    encode(&mut lines, &(nanoseconds(*first), entry))?;
                }
                (number, file)
            }
        };
        let before = file.metadata()?.len();
        for (time, series, entry) in entries {
            let time = nanoseconds(*time);
            if let Some(reads) = self.reads.iter_mut().find(|reads| reads.series == *series) {
                let position = Position(number, before + lines.len() as u64);
                encode(&mut reads.lines, &(time, entry, position))?;
            } else {
                encode(&mut lines, &(time, entry))?;
            }
        }
        file.write_all(&lines).or_else(|error| file.set_len(before).and(Err(error)))?;
        self.file = Some((number, file));
        Ok(())
    }

    /// The last file, unless it is full or a crash has cut its last line short.
    fn open(&self) -> io::Result<(u64, File)> {
        let found = Series::Main.files().list(&self.folder)?;
        if let Some((number, path)) = found.last() {
            let file = open_log(path)?;
            let mut last = [0];
            let length = file.metadata()?.len();
            if length == 0
                || length < self.rotation.file_bytes
                    && file.read_at(&mut last, length - 1)? == 1
                    && last == *b"\n"
            {
                return Ok((*number, file));
            }
        } else {
            // The main series was deleted, so any reads that are left have places in files that are gone.
            for series in Series::OF_READS {
                remove(&series.files().list(&self.folder)?)?;
            }
        }
        start_next(&self.folder, Series::Main, self.rotation, &found)
    }
}

impl ReadsWriter {
    fn write(&mut self, folder: &Path) -> io::Result<()> {
        let lines = std::mem::take(&mut self.lines);
        if lines.is_empty() {
            return Ok(());
        }
        let mut file = match self.file.take() {
            Some(file) if file.length() < self.rotation.file_bytes => file,
            _ => self.open(folder)?,
        };
        if file.length() == 0 {
            let mut header = Vec::new();
            encode(&mut header, &ReadsHeader { version: VERSION })?;
            file = file.append(&header)?;
        }
        self.file = Some(file.append(&lines)?);
        Ok(())
    }

    /// The last file, unless it is full or a crash has cut it short.
    fn open(&self, folder: &Path) -> io::Result<Appender> {
        let found = self.series.files().list(folder)?;
        if let Some((_, path)) = found.last() {
            let file = Appender::new(open_log(path)?)?;
            if file.length() < self.rotation.file_bytes && !file.is_torn() {
                return Ok(file);
            }
        }
        Appender::new(start_next(folder, self.series, self.rotation, &found)?.1)
    }
}

/// Makes room, and creates the file that follows those that were `found`.
fn start_next(
    folder: &Path,
    series: Series,
    rotation: Rotation,
    found: &[(u64, PathBuf)],
) -> io::Result<(u64, File)> {
    remove(rotation.expired(found)?)?;
    let number = found.last().map_or(1, |(number, _)| number.saturating_add(1));
    Ok((number, open_log(&series.files().path(folder, number))?))
}

fn remove(files: &[(u64, PathBuf)]) -> io::Result<()> {
    files.iter().try_for_each(|(_, path)| fs::remove_file(path))
}

fn encode(lines: &mut Vec<u8>, line: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *lines, line)?;
    lines.push(b'\n');
    Ok(())
}

fn nanoseconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i64
}
