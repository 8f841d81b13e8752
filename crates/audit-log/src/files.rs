//! The log's files, read line by line in order, even while they are being rotated.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{FILE_NAME, LogError};

/// Twice the longest line that the decider writes.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// A file that was set aside is named for its last line.
pub(crate) fn rotated_name(last_line: u64) -> String {
    format!("records.{last_line:012}.jsonl")
}

/// The rotated files, oldest first, each with the number of its last line.
pub(crate) fn rotated(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut found = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let number = name
            .strip_prefix("records.")
            .and_then(|rest| rest.strip_suffix(".jsonl")?.parse().ok());
        found.extend(number.map(|number| (number, path.clone())));
    }
    found.sort();
    Ok(found)
}

/// Iterates over the log's lines. It ends at the last whole line, and goes on from there if it is
/// asked again.
pub(crate) struct Lines {
    folder: PathBuf,
    pub path: PathBuf,
    /// The line's number within `path`.
    pub number: u64,
    /// `None` after a read has failed.
    file: Option<BufReader<File>>,
    line: Vec<u8>,
}

impl Lines {
    pub fn open(folder: &Path) -> Result<Self, LogError> {
        let path = folder.join(FILE_NAME);
        let mut lines = Self {
            folder: folder.into(),
            path: path.clone(),
            number: 0,
            file: None,
            line: Vec::new(),
        };
        match lines.following(None) {
            Ok(Some(first)) => lines.enter(first),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                return Err(LogError::Unreadable { path, cause });
            }
            _ => return Err(LogError::Missing { path }),
        }
        Ok(lines)
    }

    /// Leaves out every line that has been written so far.
    pub fn open_at_end(folder: &Path) -> io::Result<Self> {
        let path = folder.join(FILE_NAME);
        let mut file = File::open(&path)?;
        file.seek(SeekFrom::End(0))?;
        let mut lines = Self {
            folder: folder.into(),
            path: path.clone(),
            number: 0,
            file: None,
            line: Vec::new(),
        };
        lines.enter((path, file));
        Ok(lines)
    }

    pub fn next(&mut self) -> Result<Option<&[u8]>, LogError> {
        match self.advance() {
            Ok(found) => Ok(found.then_some(self.line.as_slice())),
            Err(cause) => {
                self.file = None;
                Err(LogError::Unreadable { path: self.path.clone(), cause })
            }
        }
    }

    /// The bytes that follow the last whole line.
    pub fn unfinished(&self) -> &[u8] {
        &self.line
    }

    fn advance(&mut self) -> io::Result<bool> {
        while !self.read_line()? {
            let Some(file) = &self.file else { return Ok(false) };
            let Some(next) = self.following(Some(file.get_ref().metadata()?.ino()))? else {
                return Ok(false);
            };
            // More may have been written before this file was set aside.
            if self.read_line()? {
                break;
            }
            // Nobody will finish a line here, so it is given as it is.
            if !self.line.is_empty()
                && let Some(file) = &mut self.file
            {
                file.seek(SeekFrom::End(0))?;
                self.number += 1;
                break;
            }
            self.enter(next);
        }
        Ok(true)
    }

    /// The file after the one with this inode, or the oldest if that is gone.
    fn following(&self, inode: Option<u64>) -> io::Result<Option<(PathBuf, File)>> {
        loop {
            let before = rotated(&self.folder)?;
            let paths =
                before.iter().map(|(_, path)| path.clone()).chain([self.folder.join(FILE_NAME)]);
            let mut files = Vec::new();
            for path in paths {
                match File::open(&path) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    file => files.push((path, file?)),
                }
            }
            // Otherwise a file was set aside meanwhile, and would be skipped.
            if rotated(&self.folder)? == before {
                let is_own = |(_, file): &(PathBuf, File)| {
                    file.metadata().ok().map(|found| found.ino()) == inode
                };
                let next = files.iter().position(is_own).map_or(0, |own| own + 1);
                return Ok(files.into_iter().nth(next));
            }
        }
    }

    fn enter(&mut self, (path, file): (PathBuf, File)) {
        (self.path, self.number, self.file) =
            (path, 0, Some(BufReader::with_capacity(64 << 10, file)));
    }

    /// Returns whether there was a whole line. An overlong one is cut, and so fails to parse.
    fn read_line(&mut self) -> io::Result<bool> {
        let Some(file) = &mut self.file else { return Ok(false) };
        self.line.clear();
        let length = file.take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line)?;
        if length as u64 == MAX_LINE_BYTES && !self.line.ends_with(b"\n") {
            file.skip_until(b'\n')?;
        } else if !self.line.ends_with(b"\n") {
            // The writer will finish this line or, after a crash, replace it.
            file.seek(SeekFrom::Current(-(length as i64)))?;
            return Ok(false);
        }
        self.number += 1;
        Ok(true)
    }
}
