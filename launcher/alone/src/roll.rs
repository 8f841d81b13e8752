//! This process's socket among those that `bulkhead status` asks.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use bulkhead_checkpoint::proto::Services;
use bulkhead_checkpoint::proto::services::{self, State};
use bulkhead_checkpoint::{Channel, text};
use bulkhead_launcher::alone::ROLL;
use bulkhead_sandbox::Service;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

pub(crate) struct Entry {
    pub listener: UnixListener,
    name: String,
    pidfd: OwnedFd,
}

impl Entry {
    /// Also removes the sockets of those that have ended, which were too confined to do so.
    pub fn new(service: Service, name: String) -> io::Result<Self> {
        fs::create_dir_all(ROLL)?;
        // A socket that is bound and not yet listening would pass for a dead one.
        let turn = File::open(ROLL)?;
        turn.lock()?;
        for entry in fs::read_dir(ROLL)? {
            let path = entry?.path();
            if UnixStream::connect(&path)
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            {
                fs::remove_file(path)?;
            }
        }
        let socket = format!("{}-{}", service.name(), text::random_hex::<8>()?);
        let listener = UnixListener::bind(Path::new(ROLL).join(socket))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, name, pidfd: pidfd_open(getpid(), PidfdFlags::empty())? })
    }

    pub fn answer(&self) {
        let Ok((operator, _)) = self.listener.accept() else { return };
        let service = services::Service {
            name: self.name.clone(),
            state: State::Serving.into(),
            has_answered: true,
            ..Default::default()
        };
        // It fits the socket's buffer, and one who only looked for a sign of life has left.
        let _ = Channel::from(operator)
            .send_with(&Services { services: vec![service] }, &[self.pidfd.as_fd()]);
    }
}
