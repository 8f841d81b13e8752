//! Messages from the box to the agent. They go to the process's own standard error, whatever the script has redirected.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::escape;

/// Past this many distinct sentences, the earlier ones may be said again.
const REMEMBERED: usize = 4096;
const RELAYED_BYTES: u64 = 1 << 20;
const PREFIX: &str = "bulkhead: ";
pub const RELAY_VARIABLE: &str = "BULKHEAD_NOTICES";
pub const RELAY_DESCRIPTOR: i32 = 9;

static RELAY: OnceLock<File> = OnceLock::new();

pub fn say(sentence: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if said.len() >= REMEMBERED {
        said.clear();
    }
    if said.insert(sentence.to_owned()) {
        let line = escape::decode(format!("{PREFIX}{sentence}\n"));
        let _ =
            RELAY.get().map_or_else(|| io::stderr().write_all(&line), |mut it| it.write_all(&line));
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
    unsaid: Vec<u8>,
}

impl Relay {
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (pipe, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        Ok((Self { pipe, unsaid: Vec::new() }, writer.into()))
    }

    pub fn pass_on(&mut self) {
        // It ends with an error when the pipe is empty.
        let _ = (&self.pipe).take(RELAYED_BYTES).read_to_end(&mut self.unsaid);
        let whole = self.unsaid.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        let text = escape::encode(self.unsaid.drain(..whole).as_slice());
        text.lines().for_each(|line| say(line.trim_start_matches(PREFIX)));
        self.unsaid.truncate(RELAYED_BYTES as usize);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.pass_on();
    }
}

/// An error as `strerror` words it.
pub fn reason(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error ").next().unwrap_or_default().to_owned()
}
