//! The log's permitted reads, file after file, even while they are being written and rotated.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use bulkhead_audit_log::reads::{FILES, Header, Position, Read, VERSION};
use bulkhead_audit_log::{Decision, Head, Verdict};

use crate::error::LogError;
use crate::gzip::GzipLines;

/// The last millisecond of the year 9999. A later time cannot be printed.
const MAX_TIME: u64 = 253_402_300_799_999;

pub(crate) enum ReadsLine {
    Header(Header),
    Read(Position, Box<Decision>),
}

/// It ends at the last read that the head names, and goes on from there if it is asked again. After
/// an error it goes on with the next file.
pub(crate) struct ReadsLines {
    folder: PathBuf,
    /// The number of the current file, or 0 before the first.
    pub file_number: u64,
    /// `None` before the first file, and after an error.
    file: Option<GzipLines>,
}

impl ReadsLines {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), file_number: 0, file: None }
    }

    pub fn next(&mut self) -> Result<Option<ReadsLine>, LogError> {
        let next = match self.advance() {
            Ok(true) => self.parse().map(Some),
            Ok(false) => Ok(None),
            Err(cause) if cause.kind() == ErrorKind::InvalidData => Err(self.damaged(1)),
            Err(cause) => Err(LogError::Unreadable { path: self.path(), cause }),
        };
        next.inspect_err(|_| self.file = None)
    }

    /// The text of the line that [`Self::next`] has returned.
    pub fn text(&self) -> &[u8] {
        self.file.as_ref().map(GzipLines::line).unwrap_or_default()
    }

    pub fn path(&self) -> PathBuf {
        FILES.path(&self.folder, self.file_number)
    }

    fn parse(&self) -> Result<ReadsLine, LogError> {
        let text = self.text();
        if text.starts_with(br#"{"version":"#) {
            let header: Header = serde_json::from_slice(text).map_err(|_| self.damaged(0))?;
            if header.version != VERSION {
                return Err(LogError::UnknownVersion {
                    path: self.path(),
                    version: header.version,
                });
            }
            return Ok(ReadsLine::Header(header));
        }
        match serde_json::from_slice::<Read>(text) {
            Ok(read) if read.time <= MAX_TIME => {
                Ok(ReadsLine::Read(read.before, to_decision(read).into()))
            }
            _ => Err(self.damaged(0)),
        }
    }

    /// The error for the line that lies so far after the current one.
    fn damaged(&self, lines_ahead: u64) -> LogError {
        let line = self.file.as_ref().map_or(0, GzipLines::number) + lines_ahead;
        LogError::DamagedReads { path: self.path(), line }
    }

    fn advance(&mut self) -> io::Result<bool> {
        loop {
            if let Some(file) = &mut self.file
                && file.advance()?
            {
                return Ok(true);
            }
            // The folder is listed before the head is read. So if there is a next file, the head
            // already says that this one is complete.
            let mut files = FILES.list(&self.folder)?.into_iter();
            let next = files.find(|(number, _)| *number > self.file_number);
            if let Some(file) = &mut self.file {
                let head = Head::read(&self.folder)?.map(|head| head.reads);
                let head = head.filter(|head| head.last_file == self.file_number);
                if file.raise_limit(head.map_or(u64::MAX, |head| head.length)) {
                    continue;
                }
                if file.has_unfinished_line() {
                    return Err(ErrorKind::InvalidData.into());
                }
            }
            let Some((number, path)) = next else { return Ok(false) };
            self.file_number = number;
            self.file = match File::open(path) {
                Ok(file) => Some(GzipLines::new(file, 0)),
                // It has just been rotated away.
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                Err(error) => return Err(error),
            };
        }
    }
}

fn to_decision(read: Read<'_>) -> Decision {
    Decision {
        time: UNIX_EPOCH + Duration::from_millis(read.time),
        verdict: Verdict::Permit,
        action: "fs:read".into(),
        resource: read.resource.into(),
        rule: read.rule.into(),
        caller: read.caller.into(),
        cause: read.cause.into(),
        run_id: read.run_id.into(),
        operation: Some(read.operation.into()),
        rename: None,
        method: None,
        args: Vec::new(),
        subcommand: None,
        cwd: None,
        description: read.description.map(Into::into),
        reason: read.reason.map(Into::into),
        findings: Vec::new(),
        scores: Default::default(),
        score_failures: Default::default(),
    }
}
