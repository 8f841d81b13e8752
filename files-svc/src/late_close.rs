//! Leaves the closing of a descriptor to the kernel, for a process that is about to exit.
//!
//! Whoever closes an inotify instance waits for the kernel to free its watches, which often takes 10 ms or more.

use std::os::fd::{AsFd, BorrowedFd};

use bulkhead_checkpoint::Channel;
use bulkhead_checkpoint::proto::Stop;

/// Sends the descriptor to a socket along with that socket itself. Once this process has gone, nobody can reach either,
/// and the kernel's collector of such cycles closes both. If this fails, the exit only takes longer.
pub(crate) fn after_exit(descriptor: BorrowedFd<'_>) {
    let Ok((sender, receiver)) = Channel::pair() else { return };
    let _ = sender.send_with(&Stop::default(), &[descriptor, receiver.as_fd()]);
    // Closing a socket starts the collector, which must not let go of the descriptor before this process does.
    std::mem::forget((sender, receiver));
}
