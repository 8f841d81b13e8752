//! Appends to the log: whole lines only, chained, synced, and rotated when the file is full.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::chain::{HEAD_NAME, Head, Mark};
use crate::{FILE_NAME, files, open_log, rotate_log};

#[derive(Debug, Clone, Copy)]
pub struct Rotation {
    /// A file this large is rotated before the next write.
    pub file_bytes: u64,
    /// How many rotated files are kept.
    pub kept: usize,
}

impl Default for Rotation {
    fn default() -> Self {
        Self { file_bytes: 64 << 20, kept: 16 }
    }
}

pub struct Writer {
    folder: PathBuf,
    rotation: Rotation,
    file: File,
    head_file: File,
    /// What `head_file` holds.
    head: Head,
    /// The last line written, which may be ahead of the head.
    tip: Mark,
}

impl Writer {
    pub fn open(folder: &Path, rotation: Rotation) -> io::Result<Self> {
        let file = open_log(&current(folder)?)?;
        let whole = line_start(&file, file.metadata()?.len())?;
        // A crash in the middle of a write leaves part of a line.
        if whole < file.metadata()?.len() {
            file.set_len(whole)?;
        }
        let found = Head::read(folder)?;
        let head = found.clone().unwrap_or(Head { first: 1, last: Mark::origin() });
        // If the file ends before the head says it does, lines were removed. The chain then goes on
        // from the head, so that `verify` still finds the gap.
        let tip = last_mark(&file, whole)?.filter(|mark| mark.number > head.last.number);
        let head_file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(folder.join(HEAD_NAME))?;
        let writer = Self {
            folder: folder.into(),
            rotation,
            file,
            head_file,
            tip: tip.unwrap_or(head.last.clone()),
            head,
        };
        if found.is_none() {
            writer.head_file.set_len(0)?;
            writer.write_head()?;
        }
        Ok(writer)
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
        self.head.last = self.tip.clone();
        self.write_head()
    }

    /// Can be tried again after a failure at any point.
    fn rotate(&mut self) -> io::Result<()> {
        self.sync()?;
        self.head_file.sync_data()?;
        let rotated_path = self.folder.join(files::rotated_name(self.tip.number));
        let path = current(&self.folder)?;
        self.file = if rotated_path.exists() {
            open_log(&path)?
        } else {
            rotate_log(&path, &rotated_path)?
        };
        File::open(&self.folder)?.sync_all()?;
        let rotated = files::rotated(&self.folder)?;
        for (last_line, path) in
            rotated.iter().take(rotated.len().saturating_sub(self.rotation.kept))
        {
            self.head.first = last_line.saturating_add(1);
            self.write_head()?;
            self.head_file.sync_data()?;
            fs::remove_file(path)?;
        }
        Ok(())
    }

    fn write_head(&self) -> io::Result<()> {
        self.head_file.write_all_at(self.head.to_string().as_bytes(), 0)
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
