//! Marks whether this process holds any state of a connection that its death would lose, such as
//! part of a frame or an open request. The mark outlives the process, and a restarted checkpoint
//! resumes the connection only if the mark is clear.

use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::PollFlags;

use crate::{lock, pipes};

pub struct BusyMarker {
    /// The two ends of a pipe, in which one byte is the mark. The sandbox's init keeps both too, so the
    /// mark outlives this process.
    reader: OwnedFd,
    writer: OwnedFd,
    /// A bit for each `BusyReason`.
    reasons: Mutex<u8>,
}

/// Why the mark is set.
#[derive(Clone, Copy)]
pub enum BusyReason {
    /// Bytes have been read from the client and not yet passed on.
    ClientBytes,
    /// The same, from the server.
    ServerBytes,
    OpenRequests,
    /// The server's exit status is being read.
    Ending,
}

impl BusyMarker {
    /// `None` if an earlier process died with the mark set.
    pub fn take_over(reader: OwnedFd, writer: OwnedFd) -> Option<Self> {
        let is_set = pipes::is_ready(&reader, PollFlags::IN, Some(Duration::ZERO));
        (!is_set).then(|| Self { reader, writer, reasons: Mutex::new(0) })
    }

    pub fn set(&self, reason: BusyReason) {
        self.change(|reasons| reasons | reason.bit());
    }

    /// Clears one reason for the mark. The bytes that were held may have opened or closed a
    /// request, so `has_open_requests` is asked under the same lock.
    pub fn release(&self, reason: BusyReason, has_open_requests: impl FnOnce() -> bool) {
        let open = BusyReason::OpenRequests.bit();
        self.change(|reasons| {
            let others = reasons & !(reason.bit() | open);
            if has_open_requests() { others | open } else { others }
        });
    }

    fn change(&self, change: impl FnOnce(u8) -> u8) {
        let mut reasons = lock(&self.reasons);
        let before = *reasons;
        let after = change(*reasons);
        *reasons = after;
        // Neither call can fail or block on a pipe that holds one byte at most.
        let _ = match (before, after) {
            (0, 1..) => rustix::io::write(&self.writer, b"."),
            (1.., 0) => rustix::io::read(&self.reader, &mut [0]),
            _ => Ok(0),
        };
    }
}

impl BusyReason {
    fn bit(self) -> u8 {
        1 << self as u8
    }
}
