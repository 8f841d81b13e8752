//! The log's permitted reads: gzip files with a line of JSON for each.
//!
//! A hash would take more room than the read itself. So the chain runs through every read, but its
//! value is stored only in the head, and in a header wherever a writer has opened a file.

use std::borrow::Cow;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::chain::Mark;
use crate::gzip::Appender;
use crate::head::HeadFile;
use crate::rotation::{NumberedFiles, Rotation, open_log};

pub const FILES: NumberedFiles =
    NumberedFiles { prefix: "records.reads.", digits: 6, suffix: ".gz" };
pub const VERSION: u32 = 1;

/// States the chain of the reads before it.
#[derive(Serialize, Deserialize)]
pub struct Header {
    pub version: u32,
    pub reads: u64,
    pub hash: String,
}

/// The fields that seldom change lie together, so that they compress into one reference.
#[derive(Clone, Serialize, Deserialize)]
pub struct Read<'a> {
    /// Milliseconds since the Unix epoch.
    pub time: u64,
    pub resource: Cow<'a, str>,
    pub operation: Cow<'a, str>,
    pub caller: Cow<'a, str>,
    pub rule: Cow<'a, str>,
    pub cause: Cow<'a, str>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<Cow<'a, str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Cow<'a, str>>,
    pub run_id: Cow<'a, str>,
    /// The read comes before the record in this place. A clock can go back, so times cannot give
    /// the order.
    pub before: Position,
}

/// A line's number in the chain, and the index of a record in that line.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position(pub u64, pub usize);

pub(crate) struct ReadsWriter {
    folder: PathBuf,
    rotation: Rotation,
    /// `None` before the first read, and after a failure.
    file: Option<Appender>,
}

impl ReadsWriter {
    pub fn new(folder: &Path, rotation: Rotation) -> Self {
        Self { folder: folder.into(), rotation, file: None }
    }

    /// Adds all of the reads or none. They belong to the log once the head says so. Their positions
    /// are counted from `last_line`.
    pub fn append(
        &mut self,
        reads: &[Read<'_>],
        last_line: u64,
        head_file: &mut HeadFile,
    ) -> io::Result<()> {
        let mut tip = head_file.head().reads.last.clone();
        let mut text = Vec::new();
        let file = match self.file.take() {
            Some(file) if file.length() < self.rotation.file_bytes => file,
            _ => {
                let header = Header { version: VERSION, reads: tip.number, hash: tip.hash.clone() };
                serde_json::to_writer(&mut text, &header)?;
                text.push(b'\n');
                self.open(head_file)?
            }
        };
        for read in reads {
            let start = text.len();
            let Position(line, index) = read.before;
            let before = Position(last_line.saturating_add(line), index);
            serde_json::to_writer(&mut text, &Read { before, ..read.clone() })?;
            text.push(b'\n');
            tip = tip.followed_by(&[text.split_at(start).1]);
        }
        let file = file.append(&text)?;
        file.sync()?;
        head_file.update(|head| {
            head.reads.length = file.length();
            head.reads.last = tip;
        })?;
        self.file = Some(file);
        Ok(())
    }

    /// Opens the file that the head names, unless it is full. If it is not as the head describes
    /// it, it is left as it is, so that verification still fails.
    fn open(&self, head_file: &mut HeadFile) -> io::Result<Appender> {
        let head = head_file.head().reads.clone();
        let files = FILES.list(&self.folder)?;
        let newest = files.last().map_or(0, |(number, _)| *number);
        if head.last_file >= newest.max(1) {
            let file = open_log(&FILES.path(&self.folder, head.last_file))?;
            if file.metadata()?.len() >= head.length {
                file.set_len(head.length)?;
                if head.length < self.rotation.file_bytes {
                    return Appender::new(file);
                }
            }
        }
        let next = newest.max(head.last_file).saturating_add(1);
        let expired = self.rotation.expired(&files)?;
        head_file.update(|head| {
            head.reads.last_file = next;
            head.reads.length = 0;
            if let Some((number, _)) = expired.last() {
                head.reads.first_file = number.saturating_add(1);
            }
        })?;
        head_file.sync()?;
        expired.iter().try_for_each(|(_, path)| fs::remove_file(path))?;
        Appender::new(open_log(&FILES.path(&self.folder, next))?)
    }
}

impl Header {
    pub fn mark(self) -> Mark {
        Mark { number: self.reads, hash: self.hash }
    }
}
