//! Raises `inotify` events in the box for edits that are made outside it.
//!
//! The kernel raises an event only for a call on the view. So the events service makes such a call for each outside edit,
//! and the files service answers that it has succeeded without touching any file. The calls need a process of their own:
//! a killed process cannot exit while one of its threads waits for an answer from another.

pub(crate) mod service;

use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bulkhead_change_store::record::RawPath;
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use serde::{Deserialize, Serialize};

/// The events service's first argument, by which the files service knows it.
pub(crate) const SERVICE_NAME: &str = "bulkhead-events";
/// It has room for two of the longest paths that a call can take.
const MAX_MESSAGE_BYTES: usize = 3 * libc::PATH_MAX as usize;
/// A call takes longer only if the service has died, or a held denial keeps the folder locked.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Each path is relative to the view's top folder.
#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Create {
        path: RawPath,
        is_folder: bool,
    },
    Remove {
        path: RawPath,
        is_folder: bool,
    },
    Move {
        from: RawPath,
        to: RawPath,
    },
    /// Raises `IN_MODIFY` and `IN_CLOSE_WRITE`.
    Write(RawPath),
    /// Raises `IN_MODIFY` without opening the file for writing, which would make an exec of it fail with ETXTBSY.
    Touch(RawPath),
    /// Raises `IN_ATTRIB`.
    ChangeAttributes(RawPath),
    /// Raises nothing. It makes the kernel look the name up, and the answer to that is not cached. The files service
    /// cannot expire a name itself: it would wait, past SIGKILL, for a folder's lock whose holder waits for it.
    Expire(RawPath),
}

/// The files service's end of a pair of datagram sockets. Both ends outlast a restart of either service.
pub(crate) struct EventsClient {
    socket: OwnedFd,
    /// Numbers the calls, so that a late answer is not taken for that of a later call or a later process.
    serial: u128,
}

impl EventsClient {
    pub fn new(socket: OwnedFd) -> std::io::Result<Self> {
        set_socket_timeout(&socket, Timeout::Recv, Some(CALL_TIMEOUT))?;
        let serial = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        Ok(Self { socket, serial })
    }

    /// Returns whether the call has succeeded.
    pub fn make(&mut self, call: &Call) -> bool {
        self.serial += 1;
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        let Ok(message) = postcard::to_slice(&(self.serial, call), &mut buffer) else {
            return false;
        };
        if send(&self.socket, message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_err() {
            return false;
        }
        while let Some((serial, has_succeeded)) = receive::<(u128, bool)>(&self.socket) {
            if serial == self.serial {
                return has_succeeded;
            }
        }
        false
    }
}

fn receive<T: for<'a> Deserialize<'a>>(socket: &OwnedFd) -> Option<T> {
    let mut buffer = [0; MAX_MESSAGE_BYTES];
    let (length, _) = retry_on_intr(|| recv(socket, &mut buffer[..], RecvFlags::empty())).ok()?;
    postcard::from_bytes(buffer.get(..length)?).ok()
}
