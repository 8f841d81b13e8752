//! A checkpoint's standing link to the decider, by which each learns at once that the other has gone.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use bulkhead_proto::v1::close_connections::Closing;
use bulkhead_proto::v1::{FromCheckpoint, ToCheckpoint, from_checkpoint, to_checkpoint};
use bulkhead_proto::{Channel, ChannelError};
use nng::options::protocol::reqrep::ResendTime;
use nng::options::{Options, ReconnectMinTime, RecvMaxSize, RecvTimeout, SendTimeout};
use nng::{Protocol, Socket};

use crate::lane::Lanes;
use crate::{BusError, DEADLINE, MAX_MESSAGE_BYTES, VERSION, lock};

/// A call waits for a decider that has been gone for less than this, as one that is being restarted has.
const PATIENCE: Duration = Duration::from_secs(5);
const QUICK_RETRY: Duration = Duration::from_millis(3);
const SLOW_RETRY: Duration = Duration::from_millis(100);

/// What a checkpoint must do with the connections that it has had decided.
pub enum Order {
    Close(Vec<Closing>),
    /// The decider that watched them has gone.
    CloseAll,
}

pub(crate) struct Presence {
    endpoint: String,
    standing: Mutex<Standing>,
    arrived: Condvar,
}

enum Standing {
    Present(Arc<Line>),
    Absent { since: Instant, refusal: Option<String> },
}

/// All that leads to one run of the decider.
pub(crate) struct Line {
    pub instance: String,
    pub link: Channel,
    pub lanes: Option<Lanes>,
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

pub(crate) fn socket_beside(endpoint: &str) -> PathBuf {
    Path::new(endpoint).with_file_name("presence.sock")
}

/// A call may meet the decider's death before the standing link has told of it.
fn failure(error: nng::Error) -> BusError {
    match error {
        nng::Error::ConnectionReset | nng::Error::ConnectionRefused => BusError::Stopped,
        other => other.into(),
    }
}

impl Presence {
    pub fn start(
        endpoint: &str,
        obey: impl Fn(Order) + Send + 'static,
    ) -> std::io::Result<Arc<Self>> {
        let standing = Standing::Absent { since: Instant::now(), refusal: None }.into();
        let presence =
            Arc::new(Self { endpoint: endpoint.into(), standing, arrived: Condvar::new() });
        let kept = Arc::downgrade(&presence);
        std::thread::Builder::new()
            .name("presence".into())
            .spawn(move || Self::keep(&kept, &obey))?;
        Ok(presence)
    }

    pub fn line(&self) -> Result<Arc<Line>, BusError> {
        // However long the decider has been gone, there is time for one more try.
        let (mut standing, soonest) = (lock(&self.standing), Instant::now() + 2 * SLOW_RETRY);
        loop {
            let left = match &*standing {
                Standing::Present(line) => return Ok(Arc::clone(line)),
                Standing::Absent { refusal: Some(reason), .. } => {
                    return Err(BusError::Refused(reason.clone()));
                }
                Standing::Absent { since, .. } => soonest
                    .max(*since + PATIENCE)
                    .checked_duration_since(Instant::now())
                    .ok_or(BusError::Absent)?,
            };
            standing =
                self.arrived.wait_timeout(standing, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    pub fn line_now(&self) -> Option<Arc<Line>> {
        match &*lock(&self.standing) {
            Standing::Present(line) => Some(Arc::clone(line)),
            Standing::Absent { .. } => None,
        }
    }

    fn keep(presence: &Weak<Self>, obey: &impl Fn(Order)) {
        let mut since = Instant::now();
        while let Some(presence) = presence.upgrade() {
            let refusal = match presence.present() {
                Ok(line) => {
                    presence.set(Standing::Present(Arc::clone(&line)));
                    line.follow(obey);
                    since = Instant::now();
                    presence.set(Standing::Absent { since, refusal: None });
                    line.end();
                    obey(Order::CloseAll);
                    None
                }
                Err(BusError::Refused(reason)) => Some(reason),
                Err(_) => None,
            };
            let is_early = refusal.is_none() && since.elapsed() < PATIENCE;
            presence.set(Standing::Absent { since, refusal });
            std::thread::sleep(if is_early { QUICK_RETRY } else { SLOW_RETRY });
        }
    }

    fn set(&self, standing: Standing) {
        *lock(&self.standing) = standing;
        self.arrived.notify_all();
    }

    fn present(&self) -> Result<Arc<Line>, BusError> {
        let greet = || -> Result<_, ChannelError> {
            let link = Channel::from(UnixStream::connect(socket_beside(&self.endpoint))?);
            let instance = crate::text::random_hex::<8>()?;
            let hello = from_checkpoint::Hello { version: VERSION, instance: instance.clone() };
            link.set_send_timeout(Some(DEADLINE))?;
            link.send(&FromCheckpoint { body: Some(from_checkpoint::Body::Hello(hello)) })?;
            Ok((link.receive::<ToCheckpoint>()?.body, link, instance))
        };
        match greet().map_err(|_| BusError::Absent)? {
            (Some(to_checkpoint::Body::Welcome(_)), link, instance) => {
                let sockets = Some(Sockets::default()).into();
                let (lanes, url) = (Lanes::open(&self.endpoint), crate::url(&self.endpoint));
                Ok(Arc::new(Line { instance, link, lanes, url, sockets }))
            }
            (Some(to_checkpoint::Body::Refused(reason)), ..) => Err(BusError::Refused(reason)),
            _ => Err(BusError::Malformed),
        }
    }
}

impl Line {
    pub fn tell(&self, news: from_checkpoint::Body) {
        if self.link.send(&FromCheckpoint { body: Some(news) }).is_err() {
            // Half a message may have gone, so both sides must start afresh.
            self.link.close();
        }
    }

    pub fn call(&self, request: &[u8]) -> Result<nng::Message, BusError> {
        let idle = lock(&self.sockets).as_mut().ok_or(BusError::Stopped)?.idle.pop();
        let socket = idle.map_or_else(|| self.dial(), Ok).map_err(failure)?;
        lock(&self.sockets).as_mut().ok_or(BusError::Stopped)?.busy.push(socket.clone());
        let reply = socket.send(request).map_err(|(_, error)| error).and_then(|()| socket.recv());
        match &mut *lock(&self.sockets) {
            Some(sockets) => {
                sockets.busy.retain(|other| *other != socket);
                sockets.idle.extend(reply.is_ok().then_some(socket));
                reply.map_err(failure)
            }
            None => reply.map_err(|_| BusError::Stopped),
        }
    }

    fn follow(&self, obey: &impl Fn(Order)) {
        while let Ok(ToCheckpoint { body }) = self.link.receive() {
            if let Some(to_checkpoint::Body::Close(order)) = body {
                obey(Order::Close(order.closing));
                self.tell(from_checkpoint::Body::Closed(true));
            }
        }
    }

    /// Fails the calls that are waiting for an answer.
    fn end(&self) {
        self.link.close();
        self.lanes.iter().for_each(Lanes::end_leases);
        let sockets = lock(&self.sockets).take();
        sockets.iter().flat_map(|sockets| &sockets.busy).for_each(Socket::close);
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
