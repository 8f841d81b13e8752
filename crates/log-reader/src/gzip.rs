//! Reads the lines of a gzip file that [`bulkhead_audit_log::gzip`] writes, even while it grows.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Take};

use bulkhead_audit_log::gzip::HEADER;
use flate2::{Decompress, FlushDecompress, Status};

/// A line must hold the bus's largest message, with every byte escaped.
const MAX_LINE_BYTES: usize = 64 << 20;
/// How much text is uncompressed at a time.
const STEP_BYTES: usize = 64 << 10;

/// It ends at the last whole line, and goes on from there if it is asked again. A file that is
/// damaged gives an error of the kind [`ErrorKind::InvalidData`].
pub struct GzipLines {
    file: BufReader<Take<File>>,
    /// The offset in the file beyond which nothing is read.
    limit: u64,
    unread_header: &'static [u8],
    decompressor: Decompress,
    text: Vec<u8>,
    /// Where in `text` the current line lies.
    line: std::ops::Range<usize>,
    number: u64,
}

impl GzipLines {
    pub fn new(file: File, limit: u64) -> Self {
        Self {
            file: BufReader::new(file.take(limit)),
            limit,
            unread_header: HEADER,
            decompressor: Decompress::new(false),
            text: Vec::new(),
            line: 0..0,
            number: 0,
        }
    }

    /// Returns whether that is further than before.
    pub(crate) fn raise_limit(&mut self, limit: u64) -> bool {
        let more = limit.saturating_sub(self.limit);
        self.limit += more;
        let file = self.file.get_mut();
        file.set_limit(file.limit() + more);
        more > 0
    }

    /// Moves to the next whole line, and returns whether there is one.
    pub fn advance(&mut self) -> io::Result<bool> {
        let mut start = self.line.end;
        let mut searched = start;
        loop {
            if let Some(offset) = memchr::memchr(b'\n', self.text.split_at(searched).1) {
                self.line = start..searched + offset + 1;
                self.number += 1;
                return Ok(true);
            }
            self.text.drain(..start);
            self.line = 0..0;
            start = 0;
            searched = self.text.len();
            if searched > MAX_LINE_BYTES {
                return Err(ErrorKind::InvalidData.into());
            }
            if !self.uncompress()? {
                return Ok(false);
            }
        }
    }

    /// The current line, with its line break.
    pub fn line(&self) -> &[u8] {
        self.text.get(self.line.clone()).unwrap_or_default()
    }

    /// How many lines have been read.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Whether any text follows the last whole line.
    pub(crate) fn has_unfinished_line(&self) -> bool {
        self.line.end < self.text.len()
    }

    /// Returns whether it has made any progress.
    fn uncompress(&mut self) -> io::Result<bool> {
        let input = self.file.fill_buf()?;
        if !self.unread_header.is_empty() {
            let length = input.len().min(self.unread_header.len());
            let (expected, rest) = self.unread_header.split_at(length);
            if !input.starts_with(expected) {
                return Err(ErrorKind::InvalidData.into());
            }
            self.unread_header = rest;
            self.file.consume(length);
            return Ok(length > 0);
        }
        let taken_before = self.decompressor.total_in();
        let length_before = self.text.len();
        self.text.reserve(STEP_BYTES);
        match self.decompressor.decompress_vec(input, &mut self.text, FlushDecompress::None) {
            Ok(Status::Ok | Status::BufError) => {}
            // The writer never ends the stream.
            Ok(Status::StreamEnd) | Err(_) => return Err(ErrorKind::InvalidData.into()),
        }
        let taken = self.decompressor.total_in() - taken_before;
        self.file.consume(taken as usize);
        Ok(taken > 0 || self.text.len() > length_before)
    }
}
