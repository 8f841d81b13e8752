//! One connection to a stdio server, from its start to the end of its last process.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Builder;
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::from_broker::Body;
use bulkhead_checkpoint::proto::job_status::Status;
use bulkhead_checkpoint::proto::{FromBroker, JobStatus, McpConnection, Recorded};
use bulkhead_checkpoint::{Channel, ChannelError, DEADLINE};
use rustix::event::PollFlags;

use crate::busy::{BusyMarker, BusyReason};
use crate::frame::Rejection;
use crate::pipes::{self, Interruptible, Line, Lines};
use crate::session::{Client, ClientAction, Delivery, HeldFrame, Session, Transport};
use crate::{Server, Servers, limits, lock};

/// A client that writes through a text stream may start with this.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// One client joined to one server process.
struct Connection<'a> {
    server: &'a Server,
    session: Session,
    client: Client,
    busy: BusyMarker,
    to_client: Mutex<OwnedFd>,
    /// `None` once the client has sent all that it will.
    to_server: Mutex<Option<OwnedFd>>,
    /// Set, with the cause, once the connection can carry no more messages. The cause is empty if the
    /// server closed its end, since its exit status then says more.
    broken: OnceLock<String>,
}

/// The connections that the shell checkpoint has handed over.
pub struct Connections {
    servers: Servers,
    /// By its id, each connection being served, with the channel on which it was last offered.
    offers: Mutex<HashMap<String, Channel>>,
}

impl Connections {
    pub fn new(servers: Servers) -> Self {
        Self { servers, offers: Mutex::default() }
    }

    /// Takes a connection's descriptors from the shell checkpoint, relays it to its end, and reports
    /// how the server ended.
    pub fn serve(&self, offer: Channel) -> Result<(), ChannelError> {
        offer.set_receive_timeout(Some(DEADLINE))?;
        let (McpConnection { server, caller, traceparent, id }, descriptors) =
            offer.receive_with()?;
        let [shell, busy, marker, streams @ ..]: [OwnedFd; 8] =
            descriptors.try_into().map_err(|_| ChannelError::Closed)?;
        let server = self.servers.get(&server).ok_or(ChannelError::Closed)?;
        offer.send(&Recorded {})?;
        // A shell checkpoint that has been restarted offers each connection again.
        if lock(&self.offers).insert(id.clone(), offer).is_some() {
            return Ok(());
        }
        let shell = Channel::from(shell);
        let ended = match BusyMarker::take_over(busy, marker) {
            Some(busy) => {
                relay(server, Client { caller, traceparent, number: 0 }, &shell, busy, streams)
            }
            None => Ok(Status::Failed(
                "the MCP checkpoint was restarted in the middle of a call; connect again".into(),
            )),
        };
        let reported = ended.and_then(|ended| {
            shell.send(&FromBroker { body: Some(Body::Done(JobStatus { status: Some(ended) })) })
        });
        lock(&self.offers).remove(&id);
        reported
    }
}

/// Runs one thread for each direction and one for the server's log, until the server has ended.
fn relay(
    server: &Arc<Server>,
    client: Client,
    shell: &Channel,
    busy: BusyMarker,
    [from_client, to_client, to_server, from_server, stderr]: [OwnedFd; 5],
) -> Result<Status, ChannelError> {
    shell.set_receive_timeout(Some(DEADLINE))?;
    shell.set_send_timeout(Some(DEADLINE))?;
    // No one else writes to this end of the socket.
    rustix::io::ioctl_fionbio(&to_server, true)?;
    server.log.note(&format!("connected to {}", client.caller));
    let connection = Connection {
        server,
        session: Session::new(Arc::clone(server), Transport::Stdio),
        client,
        busy,
        to_client: to_client.into(),
        to_server: Some(to_server).into(),
        broken: OnceLock::new(),
    };
    // The server's output is read to its end, so only the client's reader is ever stopped.
    let (stopped, stop) = std::io::pipe()?;
    let (never, _kept) = std::io::pipe()?;
    let ended = std::thread::scope(|scope| {
        let started = Builder::new()
            .spawn_scoped(scope, || server.log.copy_stderr(File::from(stderr)))
            .and_then(|_| {
                Builder::new().spawn_scoped(scope, || {
                    connection.relay_server_messages(from_server, never.as_fd())
                })
            })
            .and_then(|_| {
                Builder::new().spawn_scoped(scope, || {
                    connection.relay_client_frames(from_client, stopped.as_fd())
                })
            });
        let ended = started.map_err(ChannelError::from).and_then(|_| connection.watch(shell));
        drop(stop);
        // The server is then killed, which ends the other two threads.
        ended.inspect_err(|_| shell.close())
    });
    let exit = ended.as_ref().map_or_else(|_| "the box lost it".into(), describe);
    server.log.note(&exit);
    let cause = connection.broken.get().filter(|cause| !cause.is_empty()).unwrap_or(&exit);
    connection
        .session
        .fail_all(cause)
        .iter()
        .for_each(|error| connection.send_to_client(error.as_bytes()));
    ended
}

impl Connection<'_> {
    fn relay_client_frames(&self, source: OwnedFd, stop: BorrowedFd<'_>) {
        let has_ended = AtomicBool::new(false);
        std::thread::scope(|scope| {
            self.read_requests(source, stop, |frame| {
                let is_wanted = || !has_ended.load(Relaxed);
                let wait = move || {
                    self.send_decided(self.session.wait_for(&self.client, frame, is_wanted))
                };
                if let Err(error) = Builder::new().spawn_scoped(scope, wait) {
                    self.broken.get_or_init(|| format!("a call could not be held: {error}"));
                }
            });
            has_ended.store(true, Relaxed);
        });
        if let Some(socket) = lock(&self.to_server).take() {
            // It fails only if the server has gone.
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write);
        }
        self.busy.release(BusyReason::ClientBytes, || self.session.has_open_requests());
    }

    /// Frames are decided one at a time, so the server gets them in the order in which they were sent. Only one that
    /// awaits approval is overtaken.
    fn read_requests(&self, source: OwnedFd, stop: BorrowedFd<'_>, hold: impl Fn(HeldFrame)) {
        let before_reading = &|| self.busy.set(BusyReason::ClientBytes);
        let mut lines =
            Lines::new(Interruptible { source, stop, before_reading }, limits::REFUSED_FRAME_BYTES);
        while let Some(line) = self.next_line(&mut lines, BusyReason::ClientBytes) {
            let action = match line {
                Line::TooLong => self.session.reject(&self.client, Rejection::too_large()),
                Line::Whole(line) => {
                    match line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii() {
                        [] => continue,
                        frame => self.session.admit(&self.client, frame),
                    }
                }
            };
            match action {
                ClientAction::Hold(frame) => hold(*frame),
                decided => self.send_decided(decided),
            }
            if self.broken.get().is_some() {
                break;
            }
        }
    }

    /// Sends a decided frame to the server, or its refusal to the client.
    fn send_decided(&self, action: ClientAction<'_>) {
        match action {
            ClientAction::Forward(frame, _) => {
                self.send_to_server(lock(&self.to_server).as_ref(), &on_one_line(&frame))
            }
            ClientAction::Refuse(refusal) if !refusal.expects_no_answer => {
                self.send_to_client(refusal.frame.as_bytes())
            }
            ClientAction::Refuse(_) | ClientAction::Hold(_) => {}
        }
    }

    /// Reads a line, first clearing `reason` from the busy mark if no bytes are left over.
    fn next_line<'l>(
        &self,
        lines: &'l mut Lines<Interruptible<'_>>,
        reason: BusyReason,
    ) -> Option<Line<'l>> {
        if lines.is_drained() {
            self.busy.release(reason, || self.session.has_open_requests());
        }
        lines.next()
    }

    fn relay_server_messages(&self, source: OwnedFd, stop: BorrowedFd<'_>) {
        let before_reading = &|| self.busy.set(BusyReason::ServerBytes);
        let mut lines =
            Lines::new(Interruptible { source, stop, before_reading }, limits::MESSAGE_BYTES);
        let cause = loop {
            match self.next_line(&mut lines, BusyReason::ServerBytes) {
                None => break String::new(),
                Some(Line::TooLong) => {
                    break format!("it sent a message of over {} MiB", limits::MESSAGE_BYTES >> 20);
                }
                Some(Line::Whole(message)) => match self.session.deliver(&self.client, message) {
                    Delivery::Unchanged => self.send_to_client(message),
                    Delivery::Rewritten(message) => self.send_to_client(message.as_bytes()),
                    Delivery::Nothing => {}
                },
            }
        };
        self.broken.get_or_init(|| cause);
    }

    /// Fails the calls that wait too long, and ends a server that is of no more use. Returns how it
    /// ended.
    fn watch(&self, shell: &Channel) -> Result<Status, ChannelError> {
        let tick =
            (self.server.timeout / 4).clamp(Duration::from_millis(10), limits::EXIT_TIMEOUT / 4);
        let mut signals = [libc::SIGTERM, libc::SIGKILL].into_iter();
        let mut waiting_since = None;
        loop {
            if pipes::is_ready(shell, PollFlags::IN, Some(tick)) {
                self.busy.set(BusyReason::Ending);
                match shell.receive::<JobStatus>()?.status {
                    Some(Status::Stopped(_) | Status::Terminal(_)) | None => {
                        self.busy.release(BusyReason::Ending, || self.session.has_open_requests())
                    }
                    Some(ended) => return Ok(ended),
                }
            }
            for (error, cancellation) in self.session.time_out() {
                self.send_to_client(error.as_bytes());
                // A server that has stopped reading must not hold this thread.
                if let Ok(pipe) = self.to_server.try_lock() {
                    let has_room = |pipe: &&OwnedFd| {
                        pipes::is_ready(pipe, PollFlags::OUT, Some(Duration::ZERO))
                    };
                    self.send_to_server(pipe.as_ref().filter(has_room), &cancellation);
                }
            }
            let client_has_left = self.to_server.try_lock().is_ok_and(|pipe| pipe.is_none())
                && self.session.is_idle();
            if (client_has_left || self.broken.get().is_some())
                && waiting_since.get_or_insert_with(Instant::now).elapsed() >= limits::EXIT_TIMEOUT
                && let Some(signal) = signals.next()
            {
                shell.send(&FromBroker { body: Some(Body::Signal(signal)) })?;
                waiting_since = Some(Instant::now());
            }
        }
    }

    fn send_to_server(&self, pipe: Option<&OwnedFd>, frame: &str) {
        if let Some(Err(error)) =
            pipe.map(|pipe| pipes::write_line(pipe, frame.as_bytes(), Some(self.server.timeout)))
        {
            let has_stalled = error.kind() == std::io::ErrorKind::TimedOut;
            self.broken.get_or_init(|| {
                if has_stalled { "it stopped reading".into() } else { String::new() }
            });
        }
    }

    fn send_to_client(&self, message: &[u8]) {
        if pipes::write_line(&*lock(&self.to_client), message, None).is_err() {
            self.broken.get_or_init(|| "its client has gone".into());
        }
    }
}

fn describe(ended: &Status) -> String {
    match ended {
        Status::Exited(status) => format!("it exited with status {status}"),
        Status::Killed(signal) | Status::Stopped(signal) => {
            format!("it was killed by signal {signal}")
        }
        Status::Failed(reason) => reason.clone(),
        _ => String::new(),
    }
}

/// Some servers end a line at these too, and would find a second frame in it. In valid JSON a carriage
/// return is only ever a space, and the others only ever stand in a string.
fn on_one_line(frame: &str) -> Cow<'_, str> {
    let breaks =
        [("\r", " "), ("\u{85}", "\\u0085"), ("\u{2028}", "\\u2028"), ("\u{2029}", "\\u2029")];
    breaks.into_iter().fold(frame.into(), |frame, (raw, plain)| {
        if frame.contains(raw) { frame.replace(raw, plain).into() } else { frame }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_keeps_its_meaning_on_one_line() {
        let frame = "{\"a\":\r{\"b\":\"\\\\\u{2028}é\u{85}\u{2029}\"}\r}";
        let line = on_one_line(frame);
        assert!(!line.contains(['\r', '\u{85}', '\u{2028}', '\u{2029}']));
        assert_eq!(
            line.parse::<serde_json::Value>().unwrap(),
            frame.parse::<serde_json::Value>().unwrap()
        );
    }
}
