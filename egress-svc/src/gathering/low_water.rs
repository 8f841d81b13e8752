//! `SO_RCVLOWAT`, for which no library that the gateway uses has a wrapper.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// The socket is reported as readable only once it has this many bytes, or has ended.
pub(super) fn set(socket: &impl AsFd, bytes: libc::c_int) -> io::Result<()> {
    let socket = socket.as_fd().as_raw_fd();
    let value = (&raw const bytes).cast();
    let size = size_of_val(&bytes) as libc::socklen_t;
    // SAFETY: the kernel only reads the stated size of `bytes`, during the call.
    match unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
