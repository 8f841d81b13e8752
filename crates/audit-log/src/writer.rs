//! Appends to the log: whole lines only, chained, synced, and rotated when the file is full.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::chain::Mark;
use crate::head::HeadFile;
use crate::reads::{Read, ReadsWriter};
use crate::rotation::{NumberedFiles, Rotation, open_log, rotate_log};

/// The log's name inside a box's log folder.
pub const FILE_NAME: &str = "records.jsonl";
/// A rotated file is named for the number of its last line.
pub const ROTATED_FILES: NumberedFiles =
    NumberedFiles { prefix: "records.", digits: 12, suffix: ".jsonl" };

/// The room on disk for each part of the log.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub lines: Rotation,
    pub reads: Rotation,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            lines: Rotation { file_bytes: 32 << 20, kept_bytes: 300 << 20 },
            reads: Rotation { file_bytes: 4 << 20, kept_bytes: 28 << 20 },
        }
    }
}

pub struct Writer {
    folder: PathBuf,
    rotation: Rotation,
    file: File,
    head_file: HeadFile,
    /// The last line written, which may be ahead of the head.
    tip: Mark,
    reads: ReadsWriter,
}

impl Writer {
    pub fn open(folder: &Path, limits: Limits) -> io::Result<Self> {
        let file = open_log(&current(folder)?)?;
        let whole = line_start(&file, file.metadata()?.len())?;
        // A crash in the middle of a write leaves part of a line.
        if whole < file.metadata()?.len() {
            file.set_len(whole)?;
        }
        let head_file = HeadFile::open(folder)?;
        let last = &head_file.head().last;
        // If the file ends before the head says it does, lines were removed. The chain then goes on
        // from the head, so that verification still finds the gap.
        let tip = last_mark(&file, whole)?.filter(|mark| mark.number > last.number);
        Ok(Self {
            folder: folder.into(),
            rotation: limits.lines,
            file,
            tip: tip.unwrap_or(last.clone()),
            head_file,
            reads: ReadsWriter::new(folder, limits.reads),
        })
    }

    /// Makes all of the reads durable, or writes none. Their positions count the lines of the next
    /// [`Self::append`] from 1. Reads go first, so that whoever finds a line can find the reads
    /// before it.
    pub fn append_reads(&mut self, reads: &[Read<'_>]) -> io::Result<()> {
        self.reads.append(reads, self.tip.number, &mut self.head_file)
    }

    /// Writes all of the lines or none.
    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        if self.file.metadata()?.len() >= self.rotation.file_bytes {
            self.rotate()?;
        }
        let mut sealed = Vec::with_capacity(lines.len() + 1024);
        let mut tip = self.tip.clone();
        for line in lines.split_inclusive(|byte| *byte == b'\n') {
            tip = tip
                .seal(line, &mut sealed)
                .ok_or_else(|| io::Error::other("a line has no resource"))?;
        }
        let before = self.file.metadata()?.len();
        self.file.write_all(&sealed).or_else(|error| self.file.set_len(before).and(Err(error)))?;
        self.tip = tip;
        Ok(())
    }

    /// Makes what has been appended durable. Only then may the head say that it is there.
    pub fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()?;
        self.head_file.update(|head| head.last = self.tip.clone())
    }

    /// Can be tried again after a failure at any point.
    fn rotate(&mut self) -> io::Result<()> {
        self.sync()?;
        self.head_file.sync()?;
        let rotated_path = ROTATED_FILES.path(&self.folder, self.tip.number);
        let path = current(&self.folder)?;
        self.file = if rotated_path.exists() {
            open_log(&path)?
        } else {
            rotate_log(&path, &rotated_path)?
        };
        File::open(&self.folder)?.sync_all()?;
        for (last_line, path) in self.rotation.expired(&ROTATED_FILES.list(&self.folder)?)? {
            self.head_file.update(|head| head.first = last_line.saturating_add(1))?;
            self.head_file.sync()?;
            fs::remove_file(path)?;
        }
        Ok(())
    }
}

/// The path of the file that is appended to.
fn current(folder: &Path) -> io::Result<PathBuf> {
    let path = folder.join(FILE_NAME);
    if path.is_symlink() {
        return Err(io::Error::other("it is a symbolic link"));
    }
    Ok(path)
}

fn last_mark(file: &File, length: u64) -> io::Result<Option<Mark>> {
    let start = line_start(file, length.saturating_sub(1))?;
    let mut line = vec![0; (length - start) as usize];
    file.read_exact_at(&mut line, start)?;
    Ok(Mark::read(&line).map(|(_, own)| own))
}

/// The offset just after the last line break before `end`.
fn line_start(file: &File, mut end: u64) -> io::Result<u64> {
    let mut block = Vec::new();
    while end > 0 {
        let start = end.saturating_sub(4096);
        block.resize((end - start) as usize, 0);
        file.read_exact_at(&mut block, start)?;
        if let Some(newline) = block.iter().rposition(|&byte| byte == b'\n') {
            return Ok(start + newline as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}
