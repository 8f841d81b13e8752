//! Keeps descriptors open across a restart, by leaving them unread in a socket that the launcher holds.
//!
//! They travel as one message: the FUSE device, then the handles that no path could bring back. A
//! change sends a new message before it discards the old, so the first in the socket is always whole,
//! and has all that any reply has depended on.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recv, recvmsg, sendmsg,
};

use crate::handles::Handle;

/// The kernel's limit for one message.
const MAX_DESCRIPTORS: usize = 253;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
/// The number under which the FUSE device is stored. No handle has it.
pub(crate) const DEVICE: u64 = 0;

pub(crate) struct FdStore {
    /// The ends of a `SOCK_SEQPACKET` pair.
    sender: OwnedFd,
    receiver: OwnedFd,
    /// Until it is set, the socket stays as the last process left it.
    device: Option<OwnedFd>,
    handles: BTreeMap<u64, Arc<Handle>>,
}

impl FdStore {
    pub fn new(sender: OwnedFd, receiver: OwnedFd) -> Self {
        Self { sender, receiver, device: None, handles: BTreeMap::new() }
    }

    /// Copies of the stored descriptors, by number.
    pub fn contents(&self) -> io::Result<HashMap<u64, OwnedFd>> {
        let mut numbers = [[0; size_of::<u64>()]; MAX_DESCRIPTORS];
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let buffer = IoSliceMut::new(numbers.as_flattened_mut());
        match recvmsg(&self.receiver, &mut [buffer], &mut control, flags) {
            Ok(_) | Err(Errno::AGAIN) => {}
            Err(errno) => return Err(errno.into()),
        }
        let descriptors = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        Ok(numbers.into_iter().map(u64::from_le_bytes).zip(descriptors.flatten()).collect())
    }

    /// Closes what the last process stored, except for the handles that have been added again.
    pub fn set_device(&mut self, device: OwnedFd) {
        self.device = Some(device);
        self.update();
    }

    /// Handles for which there is no room are left out.
    pub fn add<'a>(&mut self, handles: impl IntoIterator<Item = &'a Arc<Handle>>) {
        let before = self.handles.len();
        for handle in handles {
            if self.handles.len() + 1 < MAX_DESCRIPTORS {
                self.handles.insert(handle.number, Arc::clone(handle));
            }
        }
        if self.handles.len() > before {
            self.update();
        }
    }

    pub fn remove(&mut self, number: u64) {
        if self.handles.remove(&number).is_some() {
            self.update();
        }
    }

    fn update(&self) {
        let Some(device) = &self.device else { return };
        // The old message is discarded even if sending fails, or a closed file would keep its lock.
        let sent = self.send(device).unwrap_or_else(|error| {
            tracing::warn!(%error, "some open files would not survive a restart");
            0
        });
        while ioctl_fionread(&self.receiver).is_ok_and(|queued| queued > sent as u64)
            && recv(&self.receiver, &mut [0; 1], RecvFlags::DONTWAIT).is_ok()
        {}
    }

    fn send(&self, device: &OwnedFd) -> rustix::io::Result<usize> {
        let handles = self.handles.iter().map(|(number, handle)| (*number, handle.file.as_fd()));
        let (numbers, descriptors): (Vec<_>, Vec<_>) = ([(DEVICE, device.as_fd())].into_iter())
            .chain(handles)
            .map(|(number, descriptor)| (number.to_le_bytes(), descriptor))
            .unzip();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !control.push(SendAncillaryMessage::ScmRights(&descriptors)) {
            return Err(Errno::NOBUFS);
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        sendmsg(&self.sender, &[IoSlice::new(numbers.as_flattened())], &mut control, flags)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::connection::packet_pair;
    use crate::journal::Opening;

    #[test]
    fn what_is_stored_can_be_taken_any_number_of_times_until_it_is_removed() {
        let (sender, receiver) = packet_pair().unwrap();
        let next = FdStore::new(sender.try_clone().unwrap(), receiver.try_clone().unwrap());
        let numbers = || Vec::from_iter(BTreeMap::from_iter(next.contents().unwrap()).into_keys());
        let file = || File::open("/dev/null").unwrap();
        let opening = Opening { node: 2, access: 0, birth: None };
        assert!(numbers().is_empty());

        let mut fd_store = FdStore::new(sender, receiver);
        fd_store.set_device(file().into());
        fd_store.add(&Vec::from_iter(
            (1..300).map(|number| Handle::new(number, file(), opening, None, None)),
        ));
        assert_eq!(numbers(), Vec::from_iter(0..253));
        (2..300).for_each(|number| fd_store.remove(number));
        drop(fd_store);
        assert_eq!([numbers(), numbers()], [[DEVICE, 1]; 2]);
    }
}
