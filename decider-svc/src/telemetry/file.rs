//! The log file, which is kept to whole lines so that any JSON tool can read it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

pub struct LogFile {
    file: File,
}

impl LogFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        if path.is_symlink() {
            return Err(io::Error::other("it is a symbolic link"));
        }
        let file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
        let log = Self { file };
        log.drop_torn_line()?;
        Ok(log)
    }

    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        let before = self.file.metadata()?.len();
        self.file.write_all(lines).or_else(|error| self.file.set_len(before).and(Err(error)))
    }

    /// A crash in the middle of a write leaves part of a line.
    fn drop_torn_line(&self) -> io::Result<()> {
        let length = self.file.metadata()?.len();
        let mut whole = length;
        let mut block = Vec::new();
        while whole > 0 {
            let start = whole.saturating_sub(4096);
            block.resize((whole - start) as usize, 0);
            self.file.read_exact_at(&mut block, start)?;
            whole = start;
            if let Some(newline) = block.iter().rposition(|&byte| byte == b'\n') {
                whole += newline as u64 + 1;
                break;
            }
        }
        if whole < length {
            tracing::warn!(bytes = length - whole, "dropping the log's unfinished last line");
            self.file.set_len(whole)?;
        }
        Ok(())
    }
}
