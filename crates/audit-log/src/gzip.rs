//! Appends to a gzip file whose stream never ends.
//!
//! Each append is flushed, so it can be read at once, and it can still refer back to the text before
//! it. A record therefore compresses well even if it is appended alone. A flush ends on a whole
//! byte, so a later process can continue the stream with a new compressor.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use flate2::Compression;
use flate2::write::DeflateEncoder;

/// The header of RFC 1952, with no name and no time.
pub const HEADER: &[u8] = &[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 255];
/// Each flush ends with these bytes.
const FLUSH_END: [u8; 4] = [0, 0, 0xff, 0xff];
/// The next level saves a sixth of the room, and takes four times as long.
const LEVEL: Compression = Compression::fast();

pub struct Appender {
    file: File,
    length: u64,
    compressor: DeflateEncoder<Vec<u8>>,
}

impl Appender {
    /// The file must be empty, or end where an append has ended.
    pub fn new(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        let header = if length == 0 { HEADER.to_vec() } else { Vec::new() };
        Ok(Self { file, length, compressor: DeflateEncoder::new(header, LEVEL) })
    }

    /// Writes all of the text or none. A failure ends the appender, whose later output would refer
    /// to text that the file lacks.
    pub fn append(mut self, text: &[u8]) -> io::Result<Self> {
        self.compressor.write_all(text)?;
        self.compressor.flush()?;
        let compressed = std::mem::take(self.compressor.get_mut());
        if let Err(error) = self.file.write_all(&compressed) {
            self.file.set_len(self.length)?;
            return Err(error);
        }
        self.length += compressed.len() as u64;
        Ok(self)
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// Whether a crash has cut the file's last append short.
    pub fn is_torn(&self) -> bool {
        let mut end = [0; FLUSH_END.len()];
        let offset = self.length.saturating_sub(end.len() as u64);
        self.length > 0 && (self.file.read_exact_at(&mut end, offset).is_err() || end != FLUSH_END)
    }
}
