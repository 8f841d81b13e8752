//! Merges the log's lines and its permitted reads into the order in which they were decided.

use std::collections::VecDeque;
use std::path::Path;

use bulkhead_audit_log::reads::Position;
use bulkhead_audit_log::{Decision, Mark, parse_line};

use crate::error::LogError;
use crate::filter::Filter;
use crate::lines::{Keywords, Lines};
use crate::reads::{ReadsLine, ReadsLines};

/// Iterates over the log's decisions. It ends at the last whole line, and goes on from there if it
/// is asked again.
pub(crate) struct Reader {
    filter: Filter,
    /// It will be asked again, so a read waits for a line before it that has yet to be written.
    is_following: bool,
    lines: Lines,
    /// A line with none of these is not parsed.
    keywords: Option<Keywords>,
    /// The rest of the current line.
    ready: VecDeque<Decision>,
    /// The place of the next record in the lines.
    position: Position,
    /// `None` if the filter lets no read through.
    reads: Option<ReadsLines>,
    next_read: Option<(Position, Box<Decision>)>,
    /// There was no further read when the current line had been found. Reads are written before the
    /// lines that follow them, so none can come before any of its records.
    has_all_reads: bool,
}

/// The logged decisions, oldest first. A damaged line gives one error and the rest follows. Once it
/// has ended, it can be asked again for those that have been logged since.
pub fn decisions(
    log_folder: &Path,
) -> Result<impl Iterator<Item = Result<Decision, LogError>> + use<>, LogError> {
    Reader::open(log_folder, Filter::default(), true)
}

impl Reader {
    pub fn open(log_folder: &Path, filter: Filter, is_following: bool) -> Result<Self, LogError> {
        let keywords = filter.keywords();
        Ok(Self {
            filter,
            is_following,
            lines: Lines::open(log_folder)?,
            reads: keywords.is_none().then(|| ReadsLines::new(log_folder)),
            keywords,
            ready: VecDeque::new(),
            position: Position(1, 0),
            next_read: None,
            has_all_reads: false,
        })
    }

    fn next_unfiltered(&mut self) -> Result<Option<Decision>, LogError> {
        loop {
            self.look_for_a_read()?;
            if let Some((_, read)) = self.next_read.take_if(|(before, _)| *before <= self.position)
            {
                return Ok(Some(*read));
            }
            if let Some(decision) = self.ready.pop_front() {
                let Position(line, index) = self.position;
                self.move_to(line, index + 1);
                return Ok(Some(decision));
            }
            if !self.read_line()? {
                self.has_all_reads = false;
                return Ok(self.next_read.take_if(|_| !self.is_following).map(|(_, read)| *read));
            }
        }
    }

    fn look_for_a_read(&mut self) -> Result<(), LogError> {
        let Some(reads) = &mut self.reads else { return Ok(()) };
        while self.next_read.is_none() && !self.has_all_reads {
            match reads.next() {
                Ok(Some(ReadsLine::Header(_))) => {}
                Ok(Some(ReadsLine::Read(before, read))) => self.next_read = Some((before, read)),
                Ok(None) => self.has_all_reads = true,
                Err(error @ LogError::Unreadable { .. }) => {
                    // This may not pass, and must not keep the lines from being read.
                    self.reads = None;
                    return Err(error);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Returns whether there was a further line.
    fn read_line(&mut self) -> Result<bool, LogError> {
        let Some(line) = self.lines.next()? else { return Ok(false) };
        let number = Mark::number_of(line).unwrap_or(self.position.0);
        let is_wanted = self.keywords.as_ref().is_none_or(|keywords| keywords.any_in(line));
        let parsed = if is_wanted { parse_line(line, &mut self.ready) } else { Ok(()) };
        self.move_to(number, 0);
        self.has_all_reads &= self.ready.is_empty();
        parsed.map(|()| true).map_err(|cause| LogError::Damaged {
            path: self.lines.path.clone(),
            line: self.lines.number,
            cause,
        })
    }

    /// Moves on to the next line instead, if this one has no decision left.
    fn move_to(&mut self, line: u64, index: usize) {
        self.position = if self.ready.is_empty() {
            Position(line.saturating_add(1), 0)
        } else {
            Position(line, index)
        };
    }
}

impl Iterator for Reader {
    type Item = Result<Decision, LogError>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.next_unfiltered().transpose()? {
                Ok(decision) if !self.filter.accepts(&decision) => {}
                other => return Some(other),
            }
        }
    }
}
