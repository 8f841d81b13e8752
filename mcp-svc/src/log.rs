//! A server's log: its standard error, and what the broker has to say of it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

use bulkhead_audit_log::{open_log, rotate_log};
use bulkhead_checkpoint::text::printable;

use crate::{limits, lock};

pub struct Log {
    path: PathBuf,
    /// Opened on first use, with its size.
    file: Mutex<Option<(File, u64)>>,
}

impl Log {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: Mutex::default() }
    }

    /// Writes a line of the broker's own.
    pub fn note(&self, text: &str) {
        self.write("bulkhead", text);
    }

    /// Copies the server's standard error to the log. It reads to the end even if nothing can be
    /// written, so that the server never waits for its log.
    pub fn copy_stderr(&self, stderr: impl Read) {
        let mut stderr = BufReader::new(stderr);
        let mut line = Vec::new();
        while let Ok(1..) = (&mut stderr).take(limits::LOG_LINE_BYTES).read_until(b'\n', &mut line)
        {
            self.write("stderr", &String::from_utf8_lossy(line.trim_ascii_end()));
            line.clear();
        }
    }

    fn write(&self, source: &str, text: &str) {
        let time = humantime::format_rfc3339_seconds(SystemTime::now());
        if let Err(error) =
            self.append(&format!("{time} {source}: {}\n", printable(&text.replace('\t', "    "))))
        {
            tracing::debug!(%error, path = %self.path.display(), "a line was not logged");
        }
    }

    fn append(&self, line: &str) -> io::Result<()> {
        let mut open = lock(&self.file);
        let (mut file, mut bytes) = open.take().map_or_else(|| self.open(), Ok)?;
        if bytes >= limits::LOG_BYTES {
            file = rotate_log(&self.path, &self.path.with_added_extension("1"))?;
            bytes = 0;
        }
        file.write_all(line.as_bytes())?;
        *open = Some((file, bytes + line.len() as u64));
        Ok(())
    }

    fn open(&self) -> io::Result<(File, u64)> {
        let file = open_log(&self.path)?;
        let bytes = file.metadata()?.len();
        Ok((file, bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_keeps_two_files_and_stays_text() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::new(folder.path().join("a.b.log"));
        log.copy_stderr(
            io::repeat(b'x').take(limits::LOG_BYTES + 1).chain(&b"\n\x1b[2J\rlast\r\n"[..]),
        );
        let newest = std::fs::read_to_string(folder.path().join("a.b.log")).unwrap();
        assert!(newest.ends_with(" stderr: \\u{1b}[2J\\rlast\n") && newest.len() < 1 << 20);
        assert!(folder.path().join("a.b.log.1").is_file());
    }
}
