//! Reads and writes lines on descriptors that other processes share, so their flags must not be
//! changed.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

/// What a line's buffer is trimmed to, and how much is read at once.
const BUFFER_BYTES: usize = 64 << 10;

/// A reader that fails once `stop` becomes readable.
pub struct Interruptible<'a> {
    pub source: OwnedFd,
    pub stop: BorrowedFd<'a>,
    /// Runs once there is something to read, before any of it is taken.
    pub before_reading: &'a dyn Fn(),
}

pub struct Lines<R> {
    source: BufReader<R>,
    line: Vec<u8>,
    limit: usize,
}

pub enum Line<'a> {
    /// A line, without its line feed.
    Whole(&'a [u8]),
    /// A line over the limit. The next call skips the rest of it.
    TooLong,
}

impl Read for Interruptible<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let mut sources = [self.source.as_fd(), self.stop]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            retry_on_intr(|| poll(&mut sources, None))?;
            if !sources[1].revents().is_empty() {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            (self.before_reading)();
            match rustix::io::read(&self.source, &mut *buffer) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                other => return Ok(other?),
            }
        }
    }
}

impl<R: Read> Lines<R> {
    pub fn new(source: R, limit: usize) -> Self {
        Self { source: BufReader::with_capacity(BUFFER_BYTES, source), line: Vec::new(), limit }
    }

    pub fn next(&mut self) -> Option<Line<'_>> {
        let is_cut = self.is_cut();
        self.line.clear();
        self.line.shrink_to(BUFFER_BYTES);
        if is_cut {
            self.source.skip_until(b'\n').ok()?;
        }
        let mut bounded = (&mut self.source).take(self.limit as u64 + 1);
        match bounded.read_until(b'\n', &mut self.line).ok()? {
            0 => None,
            _ if self.is_cut() => Some(Line::TooLong),
            _ => Some(Line::Whole(self.line.strip_suffix(b"\n").unwrap_or(&self.line))),
        }
    }

    /// Whether all that was read has been given out as whole lines.
    pub fn is_drained(&self) -> bool {
        self.source.buffer().is_empty() && !self.is_cut()
    }

    fn is_cut(&self) -> bool {
        self.line.len() > self.limit && !self.line.ends_with(b"\n")
    }
}

/// With `time_limit`, a descriptor that does not block fails once it has taken nothing for that long.
pub fn write_line(sink: impl AsFd, line: &[u8], time_limit: Option<Duration>) -> io::Result<()> {
    let mut parts = [io::IoSlice::new(line), io::IoSlice::new(b"\n")];
    let mut rest = parts.as_mut_slice();
    while !rest.is_empty() {
        match rustix::io::writev(&sink, rest) {
            Ok(written) => io::IoSlice::advance_slices(&mut rest, written),
            Err(Errno::AGAIN) if !is_ready(&sink, PollFlags::OUT, time_limit) => {
                return Err(io::ErrorKind::TimedOut.into());
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

pub fn is_ready(descriptor: impl AsFd, flags: PollFlags, time_limit: Option<Duration>) -> bool {
    let timeout = time_limit.and_then(|time_limit| Timespec::try_from(time_limit).ok());
    retry_on_intr(|| poll(&mut [PollFd::new(&descriptor, flags)], timeout.as_ref())) == Ok(1)
}
