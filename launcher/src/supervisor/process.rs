//! One start of one service.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use bulkhead_proto::v1::{Setup, Started};
use bulkhead_proto::{Channel, ChannelError};
#[cfg(target_os = "linux")]
pub(super) use bulkhead_sandbox::linux::View;
use bulkhead_sandbox::{Enclosure, Launch, Sandbox, Service, sys};
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use rustix::process::Pid;

use crate::Result;
use crate::plan::Program;

/// For a service to take a message, and for the rest of one that it has begun.
const SEND_TIME: Duration = Duration::from_secs(5);
const RECEIVE_TIME: Duration = Duration::from_secs(1);

#[cfg(not(target_os = "linux"))]
pub(super) enum View {}

/// All that a service is started with. It is kept, so that a restart changes nothing for anyone else.
pub(super) struct Blueprint {
    pub service: Service,
    pub sandbox: Sandbox,
    pub program: Program,
    pub setup: Setup,
    /// For the files checkpoint, which gets a copy of its own as the first descriptor.
    pub view: Option<View>,
    pub descriptors: Vec<OwnedFd>,
}

impl Blueprint {
    /// The files checkpoint leaves its device in the last descriptor. Callers whose requests it had taken
    /// cannot be killed until that is let go, and one of them may be a builder with a copy of the socket.
    pub fn give_up_view(&mut self) {
        if let Some((_, exit)) = self.view.take().zip(self.descriptors.last()) {
            let _ = shutdown(exit, Shutdown::Both);
            while recv(exit, &mut [0], RecvFlags::DONTWAIT).is_ok_and(|(length, _)| length > 0) {}
        }
    }
}

pub(super) struct Process {
    pub pid: Pid,
    pub control: Channel,
    /// On which the decider, the gateway and the score service make their own requests.
    pub requests: Option<Channel>,
    pub pulse: UnixStream,
    /// Beats since its last answer.
    pub unanswered: u32,
    pub has_answered: bool,
    /// Its messages since the last beat.
    pub messages: u32,
    pub stopped_since: Option<Instant>,
}

impl Process {
    /// Returns at once, so that services start side by side.
    pub fn spawn(enclosure: &Enclosure, blueprint: &Blueprint, diagnostics: &File) -> Result<Self> {
        let Blueprint { service, sandbox, program, setup, view, descriptors } = blueprint;
        let (control, far) = bounded_link()?;

        let stdio = [far.as_fd(), diagnostics.as_fd(), diagnostics.as_fd()];
        let makes_requests = matches!(service, Service::Decider | Service::Egress | Service::Score);
        let (requests, requester) = makes_requests.then(bounded_link).transpose()?.unzip();
        let (pulse, echo) = UnixStream::pair()?;
        pulse.set_nonblocking(true)?;
        let device: Option<OwnedFd> = match view {
            #[cfg(target_os = "linux")]
            Some(view) => Some(view.serving_copy()?),
            _ => None,
        };

        // A service that cannot be told why it failed is reported by its exit.
        let refuse = |error: bulkhead_sandbox::SandboxError| {
            drop(far.send(&Started { refused: Some(error.to_string()), ..Started::default() }))
        };
        let pid = enclosure.spawn(
            sandbox,
            &Launch {
                program: &program.path,
                argv: program.argv.clone(),
                env: &program.env,
                stdio,
            },
            || (),
            drop,
            refuse,
        )?;
        drop(far);
        let process = Self {
            pid,
            control,
            requests,
            pulse,
            unanswered: 0,
            has_answered: false,
            messages: 0,
            stopped_since: None,
        };
        let first = requester.iter().map(AsFd::as_fd).chain(device.iter().map(AsFd::as_fd));
        let all: Vec<_> =
            first.chain(descriptors.iter().map(AsFd::as_fd)).chain([echo.as_fd()]).collect();
        match process.control.send_with(setup, &all) {
            Ok(()) | Err(ChannelError::Closed) => {}
            Err(ChannelError::TimedOut) => process.signal(libc::SIGKILL),
            Err(error) => {
                process.signal(libc::SIGKILL);
                return Err(
                    format!("the {} service cannot be set up: {error}", service.name()).into()
                );
            }
        }
        Ok(process)
    }

    pub fn signal(&self, number: i32) {
        signal(self.pid, number);
    }

    pub fn beat(&mut self) {
        (self.unanswered, self.messages) = (self.unanswered + 1, 0);
        // A beat that cannot be sent gets no answer.
        let _ = self.pulse.write(b".");
    }

    /// False if the service has closed the socket.
    pub fn read_pulse(&mut self) -> bool {
        (self.unanswered, self.has_answered) = (0, true);
        !matches!(self.pulse.read(&mut [0; 64]), Ok(0))
    }
}

pub(super) fn signal(pid: Pid, number: i32) {
    // A child that has not been reaped can always be signalled.
    let _ = sys::kill(pid.as_raw_nonzero().get(), number);
}

/// The keeper's end, which never waits long, and then the other.
fn bounded_link() -> std::io::Result<(Channel, Channel)> {
    let (near, far) = Channel::pair()?;
    near.set_send_timeout(Some(SEND_TIME))?;
    near.set_receive_timeout(Some(RECEIVE_TIME))?;
    Ok((near, far))
}
