//! Whether this process holds anything of a connection that its death would lose: a part of a frame, or an open
//! request. The mark outlives the process, and a successor carries on only if it is clear.

use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::PollFlags;

use crate::{lock, pipes};

pub struct Busy {
    /// The two ends of a pipe, in which one byte is the mark.
    reader: OwnedFd,
    writer: OwnedFd,
    /// A bit for each `Hold`.
    holds: Mutex<u8>,
}

#[derive(Clone, Copy)]
pub enum Hold {
    ClientsBytes,
    ServersBytes,
    OpenRequests,
    Ending,
}

impl Busy {
    /// `None` if an earlier process died with the mark set.
    pub fn take_over(reader: OwnedFd, writer: OwnedFd) -> Option<Self> {
        let is_set = pipes::is_ready(&reader, PollFlags::IN, Some(Duration::ZERO));
        (!is_set).then(|| Self { reader, writer, holds: Mutex::new(0) })
    }

    pub fn hold(&self, hold: Hold) {
        self.change(|holds| holds | hold.bit());
    }

    /// What was held may have opened or closed a request, which is looked up in the same step.
    pub fn release(&self, hold: Hold, has_open_requests: impl FnOnce() -> bool) {
        let open = Hold::OpenRequests.bit();
        self.change(|holds| {
            holds & !hold.bit() & !open | if has_open_requests() { open } else { 0 }
        });
    }

    fn change(&self, change: impl FnOnce(u8) -> u8) {
        let mut holds = lock(&self.holds);
        let (before, after) = (*holds, change(*holds));
        *holds = after;
        // Neither can fail or wait on a pipe that holds one byte at most.
        let _ = match (before, after) {
            (0, 1..) => rustix::io::write(&self.writer, b"."),
            (1.., 0) => rustix::io::read(&self.reader, &mut [0]),
            _ => Ok(0),
        };
    }
}

impl Hold {
    fn bit(self) -> u8 {
        1 << self as u8
    }
}
