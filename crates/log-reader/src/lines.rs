//! The log's files of OTLP-JSON, read line by line in order, even while they are being rotated.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_audit_log::{FILE_NAME, ROTATED_FILES};
use memchr::memmem::Finder;

use crate::error::LogError;

/// Twice the longest line that the decider writes.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// Tells the lines that may hold a wanted record from the many that need not be parsed.
pub(crate) struct Keywords(Vec<Finder<'static>>);

impl Keywords {
    /// Each word is the end of a string in a line's JSON.
    pub fn new(words: &[&str]) -> Self {
        Self(words.iter().map(|word| Finder::new(&format!("{word}\"")).into_owned()).collect())
    }

    pub fn any_in(&self, line: &[u8]) -> bool {
        self.0.iter().any(|word| word.find(line).is_some())
    }
}

/// The file after the one with this inode, or the oldest if there is none with it.
fn file_after(folder: &Path, inode: Option<u64>) -> io::Result<Option<(PathBuf, File)>> {
    loop {
        let before = ROTATED_FILES.list(folder)?;
        let mut files = Vec::new();
        for path in before.iter().map(|(_, path)| path.clone()).chain([folder.join(FILE_NAME)]) {
            match File::open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => files.push((path, file?)),
            }
        }
        // A file that was rotated meanwhile would be skipped, so the folder is then listed again.
        if ROTATED_FILES.list(folder)? == before {
            let has_inode = |file: &File| file.metadata().ok().map(|found| found.ino()) == inode;
            let next = files.iter().position(|(_, file)| has_inode(file)).map_or(0, |at| at + 1);
            return Ok(files.into_iter().nth(next));
        }
    }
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
        match file_after(folder, None) {
            Ok(Some((path, file))) => Ok(Self::new(folder, path, file)),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(LogError::Unreadable { path, cause })
            }
            _ => Err(LogError::Missing { path }),
        }
    }

    /// Leaves out every line that has been written so far.
    pub fn open_at_end(folder: &Path) -> io::Result<Self> {
        let path = folder.join(FILE_NAME);
        let mut file = File::open(&path)?;
        file.seek(SeekFrom::End(0))?;
        Ok(Self::new(folder, path, file))
    }

    fn new(folder: &Path, path: PathBuf, file: File) -> Self {
        let file = Some(BufReader::with_capacity(64 << 10, file));
        Self { folder: folder.into(), path, number: 0, file, line: Vec::new() }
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
            let inode = file.get_ref().metadata()?.ino();
            let Some((path, next)) = file_after(&self.folder, Some(inode))? else {
                return Ok(false);
            };
            // More may have been written before this file was rotated.
            if self.read_line()? {
                break;
            }
            // A rotated file gets no more writes, so its unfinished line is returned as it is.
            if !self.line.is_empty()
                && let Some(file) = &mut self.file
            {
                file.seek(SeekFrom::End(0))?;
                self.number += 1;
                break;
            }
            *self = Self::new(&self.folder, path, next);
        }
        Ok(true)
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
