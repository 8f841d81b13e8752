//! Keeps a copy of each socket that a channel has sent, until the peer has it.
//!
//! macOS shuts down the reading side of a socket that no process holds, even while it is in a message on its way. The
//! sender learns of the arrival by a receipt: the writing end of a pipe, which follows the sockets in the same frame
//! and which the receiver closes.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::lock;

/// How long a sender waits for the receipt. A copy hides the socket's closing from its other end, so it should go soon.
const RECEIPT_TIMEOUT: Duration = Duration::from_millis(100);
/// A peer that returns no receipt cannot make the sender hold the sockets of more messages than this.
const MAX_MESSAGES: usize = 64;
/// Has a debug build on Linux imitate a Mac.
const SWITCH: &str = "BULKHEAD_NO_NAMESPACES";

#[derive(Debug, Default)]
pub(crate) struct InFlight(Mutex<VecDeque<Copies>>);

/// The sockets of one message.
#[derive(Debug)]
pub(crate) struct Copies {
    _sockets: Vec<OwnedFd>,
    receipt: PipeReader,
}

impl InFlight {
    pub fn if_needed() -> Option<Self> {
        let is_imitated = cfg!(debug_assertions) && std::env::var_os(SWITCH).is_some();
        (cfg!(target_os = "macos") || is_imitated).then(Self::default)
    }

    /// Waits briefly for the receipt, and otherwise leaves the copies to a later `release`.
    pub fn keep(&self, copies: Copies) {
        if !copies.have_arrived(RECEIPT_TIMEOUT) {
            let mut kept = lock(&self.0);
            if kept.len() == MAX_MESSAGES {
                kept.pop_front();
            }
            kept.push_back(copies);
        }
        // Another thread may have had the peer's answer just before the copies were stored.
        self.release();
    }

    /// Closes the copies of the sockets that have arrived.
    pub fn release(&self) {
        lock(&self.0).retain(|copies| !copies.have_arrived(Duration::ZERO));
    }
}

impl Copies {
    /// Also returns the receipt to send. Returns `None` if no descriptor is a socket.
    pub fn of(descriptors: &[BorrowedFd<'_>]) -> io::Result<Option<(Self, PipeWriter)>> {
        let sockets = descriptors.iter().filter(|it| rustix::net::sockopt::socket_type(it).is_ok());
        let sockets: Vec<_> =
            sockets.map(BorrowedFd::try_clone_to_owned).collect::<io::Result<_>>()?;
        if sockets.is_empty() {
            return Ok(None);
        }
        let (receipt, far_end) = io::pipe()?;
        Ok(Some((Self { _sockets: sockets, receipt }, far_end)))
    }

    /// It is also true once the peer has gone, since the kernel then closes what it had not read.
    fn have_arrived(&self, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).unwrap_or_default();
        poll(&mut [PollFd::new(&self.receipt, PollFlags::IN)], Some(&timeout)) == Ok(1)
    }
}
