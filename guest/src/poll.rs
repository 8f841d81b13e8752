//! Waits on streams that may be non-blocking, as those inherited from the agent can be.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// How often a waiting job checks whether it has been stopped.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Like `Write::write_all`, but also waits on a non-blocking stream.
pub fn write_all(mut stream: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match stream.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => bytes = bytes.get(written..).unwrap_or_default(),
            Err(error) if is_transient(&error) => {
                _ = is_ready(stream, PollFlags::OUT, POLL_INTERVAL)
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock)
}

/// Waits up to `wait` for the stream. An error counts as ready, since the next call will report it.
pub fn is_ready(stream: impl AsFd, wanted: PollFlags, wait: Duration) -> bool {
    let wait = Timespec::try_from(wait).ok();
    !matches!(poll(&mut [PollFd::new(&stream, wanted)], wait.as_ref()), Ok(0) | Err(Errno::INTR))
}
