//! The socket on which a standalone service answers `bulkhead status`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use bulkhead_proto::v1::Services;
use bulkhead_proto::v1::services::{self, State};
use bulkhead_proto::{Channel, text};
use bulkhead_service_spec::Service;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::paths::STATUS_FOLDER;

pub(super) struct StatusSocket {
    listener: UnixListener,
    /// The name that `bulkhead status` shows.
    pub name: String,
    /// This process and not its child, since this is the one that the operator signals.
    pidfd: OwnedFd,
}

impl StatusSocket {
    /// Also removes the sockets of services that have ended, which were too confined to do so.
    pub fn listen(service: Service) -> io::Result<Self> {
        fs::create_dir_all(STATUS_FOLDER)?;
        // Without the lock, a socket that is bound and not yet listening would pass for a dead one.
        let folder = File::open(STATUS_FOLDER)?;
        folder.lock()?;
        for entry in fs::read_dir(STATUS_FOLDER)? {
            let path = entry?.path();
            if UnixStream::connect(&path)
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            {
                fs::remove_file(path)?;
            }
        }
        let socket = format!("{}-{}", service.name, text::random_hex::<8>()?);
        let listener = UnixListener::bind(Path::new(STATUS_FOLDER).join(socket))?;
        listener.set_nonblocking(true)?;
        let pidfd = pidfd_open(getpid(), PidfdFlags::empty())?;
        Ok(Self { listener, name: service.name.into(), pidfd })
    }

    pub fn answer(&self) {
        let Ok((operator, _)) = self.listener.accept() else { return };
        let service = services::Service {
            name: self.name.clone(),
            state: State::Serving.into(),
            has_answered: true,
            ..Default::default()
        };
        // The reply fits the socket's buffer. A caller that only checked for a sign of life has left already.
        let _ = Channel::from(operator)
            .send_with(&Services { services: vec![service] }, &[self.pidfd.as_fd()]);
    }
}

impl AsFd for StatusSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}
