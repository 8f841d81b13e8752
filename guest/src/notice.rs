//! Messages from the box to the agent. They go to the process's own standard error, whatever the script has redirected.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock};

use bulkhead_proto::lock;

use crate::escape;

/// After this many distinct messages, the earlier ones may be printed again.
const REMEMBERED: usize = 4096;
const RELAYED_BYTES: u64 = 1 << 20;
const PREFIX: &str = "bulkhead: ";
/// Tells Python the path of the pipe that its notices go to. See [`Relay`].
pub const RELAY_VARIABLE: &str = "BULKHEAD_NOTICES";
pub const RELAY_DESCRIPTOR: i32 = 9;

static RELAY: OnceLock<File> = OnceLock::new();

/// Prints a notice, unless this process has printed the same one before.
pub fn say(message: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut said = lock(&SAID);
    if said.len() >= REMEMBERED {
        said.clear();
    }
    if said.insert(message.to_owned()) {
        let line = escape::decode(format!("{PREFIX}{message}\n"));
        let _ = match RELAY.get() {
            Some(mut relay) => relay.write_all(&line),
            None => io::stderr().write_all(&line),
        };
    }
}

/// Sends later notices to the shell that started this process, if `path` is its pipe.
pub fn relay_to(path: &Path) {
    let pipe = OpenOptions::new().append(true).open(path).ok();
    let is_pipe = |pipe: &File| pipe.metadata().is_ok_and(|found| found.file_type().is_fifo());
    if let Some(pipe) = pipe.filter(is_pipe) {
        let _ = RELAY.set(pipe);
    }
}

/// The shell's end of the pipe that carries Python's notices. Python is another process, whose standard error the
/// script may have redirected.
pub struct Relay {
    pipe: PipeReader,
    pending: Vec<u8>,
}

impl Relay {
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (pipe, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        Ok((Self { pipe, pending: Vec::new() }, writer.into()))
    }

    /// Prints each complete line that has arrived.
    pub fn pass_on(&mut self) {
        // The pipe is non-blocking, so the read ends with an error once it is empty.
        let _ = (&self.pipe).take(RELAYED_BYTES).read_to_end(&mut self.pending);
        let complete = self.pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        let text = escape::encode(self.pending.drain(..complete).as_slice());
        text.lines().for_each(|line| say(line.trim_start_matches(PREFIX)));
        self.pending.truncate(RELAYED_BYTES as usize);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.pass_on();
    }
}

/// Returns an error's text as `strerror` gives it, without Rust's "(os error N)".
pub fn reason(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error ").next().unwrap_or_default().to_owned()
}

/// An error for a feature that the portable engine lacks. The agent is told even if the script hides its errors.
pub fn unsupported(what: &str) -> io::Error {
    let text = format!("{what} is not supported by the portable engine");
    io::Error::new(io::ErrorKind::Unsupported, text)
}
