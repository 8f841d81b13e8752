//! A checkpoint's session with the decider. It holds a channel to `presence.sock` open, so each
//! side learns at once when the other has gone, and it reconnects after a restart.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use bulkhead_proto::v1::close_connections::Closing;
use bulkhead_proto::v1::{FromCheckpoint, ToCheckpoint, from_checkpoint, to_checkpoint};
use bulkhead_proto::{Channel, ChannelError};
use nng::options::protocol::reqrep::ResendTime;
use nng::options::{Options, ReconnectMinTime, RecvMaxSize, RecvTimeout, SendTimeout};
use nng::{Protocol, Socket};

use crate::direct::DirectChannels;
use crate::{BusError, DEADLINE, MAX_MESSAGE_BYTES, VERSION, lock};

/// How long after the decider has gone calls still wait for it, which covers a restart.
const RESTART_TIMEOUT: Duration = Duration::from_secs(5);
const QUICK_RETRY: Duration = Duration::from_millis(3);
const SLOW_RETRY: Duration = Duration::from_millis(100);

/// What a checkpoint must do with the connections that it has had decided.
pub enum Revocation {
    Close(Vec<Closing>),
    /// The decider that watched them has gone.
    CloseAll,
}

pub(crate) struct Session {
    endpoint: String,
    state: Mutex<State>,
    changed: Condvar,
}

enum State {
    Connected(Arc<DeciderConnection>),
    /// `refusal` is why the decider refused the last `Hello`, if it did.
    Absent {
        since: Instant,
        refusal: Option<String>,
    },
}

/// Every socket that leads to one run of the decider.
pub(crate) struct DeciderConnection {
    pub instance: String,
    pub channel: Channel,
    pub direct_channels: Option<DirectChannels>,
    url: String,
    /// `None` once that decider has gone.
    sockets: Mutex<Option<Sockets>>,
}

/// A REQ socket has one request in flight, so each concurrent call takes its own.
#[derive(Default)]
struct Sockets {
    idle: Vec<Socket>,
    busy: Vec<Socket>,
}

/// A call may find the decider gone before the session's channel has closed.
fn to_bus_error(error: nng::Error) -> BusError {
    match error {
        nng::Error::ConnectionReset | nng::Error::ConnectionRefused => BusError::Stopped,
        other => other.into(),
    }
}

impl Session {
    pub fn start(
        endpoint: &str,
        on_revoke: impl Fn(Revocation) + Send + 'static,
    ) -> std::io::Result<Arc<Self>> {
        let state = State::Absent { since: Instant::now(), refusal: None }.into();
        let session = Arc::new(Self { endpoint: endpoint.into(), state, changed: Condvar::new() });
        let weak = Arc::downgrade(&session);
        std::thread::Builder::new()
            .name("session".into())
            .spawn(move || Self::stay_connected(&weak, &on_revoke))?;
        Ok(session)
    }

    pub fn wait_for_decider(&self) -> Result<Arc<DeciderConnection>, BusError> {
        // However long the decider has been gone, there is time for one more try.
        let mut state = lock(&self.state);
        let earliest_deadline = Instant::now() + 2 * SLOW_RETRY;
        loop {
            let left = match &*state {
                State::Connected(decider) => return Ok(Arc::clone(decider)),
                State::Absent { refusal: Some(reason), .. } => {
                    return Err(BusError::Refused(reason.clone()));
                }
                State::Absent { since, .. } => earliest_deadline
                    .max(*since + RESTART_TIMEOUT)
                    .checked_duration_since(Instant::now())
                    .ok_or(BusError::Absent)?,
            };
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    pub fn decider_if_connected(&self) -> Option<Arc<DeciderConnection>> {
        match &*lock(&self.state) {
            State::Connected(decider) => Some(Arc::clone(decider)),
            State::Absent { .. } => None,
        }
    }

    /// Keeps the session connected for as long as its `Client` exists.
    fn stay_connected(session: &Weak<Self>, on_revoke: &impl Fn(Revocation)) {
        let mut since = Instant::now();
        while let Some(session) = session.upgrade() {
            let refusal = match session.connect() {
                Ok(decider) => {
                    session.set(State::Connected(Arc::clone(&decider)));
                    decider.receive_revocations(on_revoke);
                    since = Instant::now();
                    session.set(State::Absent { since, refusal: None });
                    decider.end();
                    on_revoke(Revocation::CloseAll);
                    None
                }
                Err(BusError::Refused(reason)) => Some(reason),
                Err(_) => None,
            };
            let is_early = refusal.is_none() && since.elapsed() < RESTART_TIMEOUT;
            session.set(State::Absent { since, refusal });
            std::thread::sleep(if is_early { QUICK_RETRY } else { SLOW_RETRY });
        }
    }

    fn set(&self, state: State) {
        *lock(&self.state) = state;
        self.changed.notify_all();
    }

    fn connect(&self) -> Result<Arc<DeciderConnection>, BusError> {
        let greet = || -> Result<_, ChannelError> {
            let channel =
                Channel::from(UnixStream::connect(crate::sockets::session(&self.endpoint))?);
            let instance = crate::text::random_hex::<8>()?;
            let hello = from_checkpoint::Hello { version: VERSION, instance: instance.clone() };
            channel.set_send_timeout(Some(DEADLINE))?;
            channel.send(&FromCheckpoint { body: Some(from_checkpoint::Body::Hello(hello)) })?;
            Ok((channel.receive::<ToCheckpoint>()?.body, channel, instance))
        };
        match greet().map_err(|_| BusError::Absent)? {
            (Some(to_checkpoint::Body::Welcome(_)), channel, instance) => {
                let sockets = Some(Sockets::default()).into();
                let direct_channels = DirectChannels::open(&self.endpoint);
                let url = crate::sockets::url(&self.endpoint);
                Ok(Arc::new(DeciderConnection { instance, channel, direct_channels, url, sockets }))
            }
            (Some(to_checkpoint::Body::Refused(reason)), ..) => Err(BusError::Refused(reason)),
            _ => Err(BusError::Malformed),
        }
    }
}

impl DeciderConnection {
    /// Sends a message that has no reply on the session's channel.
    pub fn notify(&self, body: from_checkpoint::Body) {
        if self.channel.send(&FromCheckpoint { body: Some(body) }).is_err() {
            // Half a message may have gone, so both sides must start afresh.
            self.channel.close();
        }
    }

    pub fn call(&self, request: &[u8]) -> Result<nng::Message, BusError> {
        let idle = lock(&self.sockets).as_mut().ok_or(BusError::Stopped)?.idle.pop();
        let socket = idle.map_or_else(|| self.dial(), Ok).map_err(to_bus_error)?;
        lock(&self.sockets).as_mut().ok_or(BusError::Stopped)?.busy.push(socket.clone());
        let reply = socket.send(request).map_err(|(_, error)| error).and_then(|()| socket.recv());
        match &mut *lock(&self.sockets) {
            Some(sockets) => {
                sockets.busy.retain(|other| *other != socket);
                if reply.is_ok() {
                    sockets.idle.push(socket);
                }
                reply.map_err(to_bus_error)
            }
            None => reply.map_err(|_| BusError::Stopped),
        }
    }

    /// If this fails, the next call dials for itself and reports the cause.
    pub fn dial_ahead(&self) {
        if let Ok(socket) = self.dial()
            && let Some(sockets) = &mut *lock(&self.sockets)
        {
            sockets.idle.push(socket);
        }
    }

    fn receive_revocations(&self, on_revoke: &impl Fn(Revocation)) {
        while let Ok(ToCheckpoint { body }) = self.channel.receive() {
            if let Some(to_checkpoint::Body::Close(close)) = body {
                on_revoke(Revocation::Close(close.closing));
                self.notify(from_checkpoint::Body::Closed(true));
            }
        }
    }

    /// Fails the calls that are waiting for an answer.
    fn end(&self) {
        self.channel.close();
        if let Some(direct_channels) = &self.direct_channels {
            direct_channels.end_leases();
        }
        let sockets = lock(&self.sockets).take();
        if let Some(sockets) = &sockets {
            sockets.busy.iter().for_each(Socket::close);
        }
    }

    fn dial(&self) -> Result<Socket, nng::Error> {
        const NEVER: Duration = Duration::from_secs(20 * 24 * 60 * 60);
        let socket = Socket::new(Protocol::Req0)?;
        // REQ would otherwise send a request again, perhaps to the next decider, and it could count twice.
        socket.set_opt::<ResendTime>(None)?;
        socket.set_opt::<ReconnectMinTime>(Some(NEVER))?;
        socket.set_opt::<RecvMaxSize>(MAX_MESSAGE_BYTES)?;
        socket.set_opt::<SendTimeout>(Some(DEADLINE))?;
        socket.set_opt::<RecvTimeout>(Some(DEADLINE))?;
        socket.dial(&self.url)?;
        Ok(socket)
    }
}
