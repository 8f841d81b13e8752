//! The head says where each chain begins and ends, so that nothing can go missing there unnoticed.

use std::fmt::{self, Display, Formatter};
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::chain::Mark;

pub const HEAD_NAME: &str = "records.head";
const VERSION: &str = "2";
/// This version ends before the fields of [`ReadsHead`].
const VERSION_WITHOUT_READS: &str = "1";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Head {
    /// Lines before this one were rotated away.
    pub first: u64,
    /// The last line that is known to be on disk.
    pub last: Mark,
    pub reads: ReadsHead,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReadsHead {
    /// Files with a lower number were rotated away.
    pub first_file: u64,
    /// The file that is appended to, or 0 before there is one.
    pub last_file: u64,
    /// How many of that file's bytes belong to the log. Any more are an unfinished append.
    pub length: u64,
    pub last: Mark,
}

/// The head on disk, and what it holds.
pub(crate) struct HeadFile {
    file: File,
    head: Head,
}

impl Head {
    /// `None` if it is absent or not understood.
    pub fn read(folder: &Path) -> io::Result<Option<Self>> {
        match std::fs::read(folder.join(HEAD_NAME)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => Ok(Self::parse(&String::from_utf8_lossy(&other?))),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let fields: Vec<_> = text.split_whitespace().collect();
        let ([version, first, number, hash], rest) = fields.split_first_chunk()?;
        let reads = match (*version, rest) {
            (VERSION_WITHOUT_READS, []) => ReadsHead::empty(),
            (VERSION, [first_file, last_file, length, number, hash]) => ReadsHead {
                first_file: first_file.parse().ok()?,
                last_file: last_file.parse().ok()?,
                length: length.parse().ok()?,
                last: parse_mark(number, hash)?,
            },
            _ => return None,
        };
        Some(Self { first: first.parse().ok()?, last: parse_mark(number, hash)?, reads })
    }
}

/// Always the same length, and within one sector, so that a write replaces it whole.
impl Display for Head {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let Self { first, last: Mark { number, hash }, reads } = self;
        write!(formatter, "{VERSION} {first:020} {number:020} {hash} ")?;
        let ReadsHead { first_file, last_file, length, last: Mark { number, hash } } = reads;
        writeln!(formatter, "{first_file:020} {last_file:020} {length:020} {number:020} {hash}")
    }
}

impl ReadsHead {
    fn empty() -> Self {
        Self { first_file: 1, last_file: 0, length: 0, last: Mark::origin() }
    }
}

impl HeadFile {
    /// A head that is absent or not understood is replaced by that of an empty log.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let found = Head::read(folder)?;
        let mut options = File::options();
        options.write(true).create(true).truncate(found.is_none()).mode(0o600);
        let file = options.open(folder.join(HEAD_NAME))?;
        if let Some(head) = found {
            return Ok(Self { file, head });
        }
        let head = Head { first: 1, last: Mark::origin(), reads: ReadsHead::empty() };
        let mut new = Self { file, head };
        new.update(|_| ())?;
        Ok(new)
    }

    pub fn head(&self) -> &Head {
        &self.head
    }

    /// The change takes effect only if it can be written.
    pub fn update(&mut self, change: impl FnOnce(&mut Head)) -> io::Result<()> {
        let mut head = self.head.clone();
        change(&mut head);
        self.file.write_all_at(head.to_string().as_bytes(), 0)?;
        self.head = head;
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

fn parse_mark(number: &str, hash: &str) -> Option<Mark> {
    let number = number.parse().ok()?;
    let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_hash.then(|| Mark { number, hash: hash.into() })
}
