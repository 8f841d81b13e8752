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
use bulkhead_sandbox::{Enclosure, Launch, Sandbox, sys};
use bulkhead_service_spec::Service;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use rustix::process::Pid;

use crate::Result;
use crate::plan::Program;

/// How long a service gets to take a message, and to send the rest of one that it has begun.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(1);

/// A service manager sends these to every process of a unit. Only the supervisor acts on them, so that the
/// service is stopped in order.
const STOP_SIGNALS: u64 =
    1 << (libc::SIGHUP - 1) | 1 << (libc::SIGINT - 1) | 1 << (libc::SIGTERM - 1);

#[cfg(not(target_os = "linux"))]
pub(super) enum View {}

/// Everything that a service is started with. The supervisor keeps it, so that a restart changes nothing for anyone
/// else.
pub(super) struct ProcessSpec {
    pub service: Service,
    pub sandbox: Sandbox,
    pub program: Program,
    pub setup: Setup,
    /// Only the files checkpoint has this. It gets a copy of its own as its first descriptor.
    pub view: Option<View>,
    pub descriptors: Vec<OwnedFd>,
    /// It runs without a box. It is then killed when the supervisor ends, and is never restarted.
    pub is_standalone: bool,
}

impl ProcessSpec {
    /// Closes every copy of the FUSE device. The files checkpoint stores its copy in the last descriptor, a socket.
    /// Callers whose requests it had taken cannot be killed until that copy is closed, and one of them may be a child
    /// that is building a sandbox and holds the socket too. So the socket is drained, and not only closed.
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
    /// The channel on which the decider, the gateway and the score service make their own requests.
    pub requests: Option<Channel>,
    pub heartbeat: UnixStream,
    /// Heartbeats since its last answer.
    pub unanswered: u32,
    pub has_answered: bool,
    /// Its messages since the last heartbeat.
    pub messages: u32,
    pub stopped_since: Option<Instant>,
}

/// A service's process that has yet to be given its set-up.
pub(super) struct Launched {
    pub pid: Pid,
    control: Channel,
}

impl Launched {
    /// Returns at once, so that services start side by side.
    pub fn new(
        enclosure: &Enclosure,
        sandbox: &Sandbox,
        program: &Program,
        is_standalone: bool,
        diagnostics: &File,
    ) -> Result<Self> {
        let (control, far) = bounded_channel()?;
        let stdio = [far.as_fd(), diagnostics.as_fd(), diagnostics.as_fd()];
        // A service that cannot be told why it failed is reported by its exit.
        let refuse = |error: bulkhead_sandbox::SandboxError| {
            drop(far.send(&Started { refused: Some(error.to_string()), ..Started::default() }))
        };
        let end_with_supervisor = |_| {
            // If this fails, or the supervisor has gone already, the closed heartbeat socket ends the service.
            #[cfg(target_os = "linux")]
            if is_standalone {
                let _ = rustix::process::set_parent_process_death_signal(Some(
                    rustix::process::Signal::KILL,
                ));
            }
        };
        let pid = enclosure.spawn(
            sandbox,
            &Launch {
                program: &program.path,
                argv: program.argv.clone(),
                env: &program.env,
                stdio,
                ignored_signals: if is_standalone { STOP_SIGNALS } else { 0 },
            },
            || (),
            end_with_supervisor,
            refuse,
        )?;
        Ok(Self { pid, control })
    }
}

impl Process {
    /// Sends the set-up, and does not wait for the answer.
    pub fn set_up(launched: Launched, spec: &ProcessSpec) -> Result<Self> {
        let pid = launched.pid;
        Self::send_setup(launched, spec).inspect_err(|_| signal(pid, libc::SIGKILL))
    }

    fn send_setup(Launched { pid, control }: Launched, spec: &ProcessSpec) -> Result<Self> {
        let ProcessSpec { service, setup, view, descriptors, .. } = spec;
        let (requests, requester) =
            service.makes_requests.then(bounded_channel).transpose()?.unzip();
        let (heartbeat, echo) = UnixStream::pair()?;
        heartbeat.set_nonblocking(true)?;
        let device: Option<OwnedFd> = match view {
            #[cfg(target_os = "linux")]
            Some(view) => Some(view.serving_copy()?),
            _ => None,
        };
        let process = Self {
            pid,
            control,
            requests,
            heartbeat,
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
                return Err(
                    format!("the {} service cannot be set up: {error}", service.name).into()
                );
            }
        }
        Ok(process)
    }

    pub fn signal(&self, number: i32) {
        signal(self.pid, number);
    }

    pub fn send_heartbeat(&mut self) {
        self.unanswered += 1;
        self.messages = 0;
        // A heartbeat that cannot be sent gets no answer.
        let _ = self.heartbeat.write(b".");
    }

    /// Reads the answers to heartbeats. Returns false if the service has closed the socket.
    pub fn read_heartbeat(&mut self) -> bool {
        self.unanswered = 0;
        self.has_answered = true;
        !matches!(self.heartbeat.read(&mut [0; 64]), Ok(0))
    }
}

pub(super) fn signal(pid: Pid, number: i32) {
    // A child that has not been reaped can always be signalled.
    let _ = sys::kill(pid.as_raw_nonzero().get(), number);
}

/// Returns the supervisor's end, which has timeouts, and the service's end.
fn bounded_channel() -> std::io::Result<(Channel, Channel)> {
    let (near, far) = Channel::pair()?;
    near.set_send_timeout(Some(SEND_TIMEOUT))?;
    near.set_receive_timeout(Some(RECEIVE_TIMEOUT))?;
    Ok((near, far))
}
