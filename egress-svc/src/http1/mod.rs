//! An HTTP/1 client's stream as hyper gets it, which adds what hyper's server lacks: informational replies, trailers
//! that were not asked for or announced, and telling a client that has left from one that has only finished sending.
//!
//! INVARIANT: hyper flushes this stream only once it has written all that it has encoded, and does so each time that it
//! is polled. So a flush is a known place in the output, at which bytes can be added.

mod heads;

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, StatusCode};
use hyper::body::{Body, Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

pub use heads::{Defect, Scanner};

use crate::refusal::MARKER;
use crate::{BoxError, ReplyBody, Stream, headers, limits, lock};

/// hyper gets this in place of a defective head, so that the refusal goes out in its turn.
const STAND_IN: &[u8] = b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n";
const REPLY_START: &[u8] = b"HTTP/1.";
const LAST_CHUNK: &[u8] = b"0\r\n";
const READ_BYTES: usize = 8 << 10;

/// The handle through which a connection's exchanges reach its stream.
#[derive(Clone, Default)]
pub struct Replies(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// How many requests hyper has delivered.
    requests: u64,
    /// The defect, after the number of sound requests that came before it.
    defect: Option<(u64, Defect)>,
    /// A request has been delivered, and its final reply has not begun.
    is_answering: bool,
    /// The connection has become a tunnel or a WebSocket.
    has_switched: bool,
    informational: Vec<u8>,
    /// The informational replies wait for the final one.
    are_held: bool,
    /// The fields of the current reply's trailers, until the next flush.
    trailers: Option<Vec<u8>>,
    /// Wakes the connection's task.
    waker: Option<Waker>,
}

pub struct ClientStream {
    stream: Box<dyn Stream>,
    replies: Replies,
    scanner: Scanner,
    /// What has been scanned, and hyper has not read yet.
    scanned: Bytes,
    /// What has been added to the output, and goes before hyper's next bytes.
    added: Bytes,
    /// The fields that follow the last chunk, which is what hyper writes next.
    trailers: Option<Vec<u8>>,
    /// How much of [`REPLY_START`] has been sent before its reply.
    ahead: usize,
    end_of_input: Option<EndOfInput>,
    idle: Duration,
}

/// TCP shows no difference between a client that has left and one that has closed its sending side, until something is
/// sent to it. While it waits for a reply, that can be the bytes with which every reply starts.
struct EndOfInput {
    probes: usize,
    /// When the input ended, or something was last written after that.
    since: Instant,
    has_written: bool,
    timer: Pin<Box<Sleep>>,
}

/// A reply's body whose trailers go out through the stream.
pub struct WithTrailers {
    body: ReplyBody,
    replies: Replies,
    is_ending: bool,
}

impl Replies {
    /// Notes that hyper has delivered a request. Returns the defect if it only stands in for one.
    pub fn begin(&self) -> Option<Defect> {
        let mut state = lock(&self.0);
        state.is_answering = true;
        state.requests += 1;
        let (sound, defect) = state.defect?;
        (state.requests > sound).then_some(defect)
    }

    /// Passes an informational reply on, at once unless it `is_held`. One that a slow client has no room for is dropped.
    pub fn inform(&self, status: StatusCode, headers: &HeaderMap, is_held: bool) {
        let reason = status.canonical_reason().unwrap_or_default();
        let line = format!("HTTP/1.1 {} {reason}\r\n", status.as_str());
        let head = [line.as_bytes(), &encode(headers), b"\r\n"].concat();
        let mut state = lock(&self.0);
        if state.is_answering && state.informational.len() + head.len() <= limits::HEAD_BYTES {
            state.informational.extend(head);
            state.are_held = is_held;
            state.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Drops what has not been sent of a reply that the gateway refuses.
    pub fn withhold(&self) {
        lock(&self.0).informational.clear();
    }

    /// Waits until the final reply can begin.
    pub async fn finish(&self, switches: bool) {
        std::future::poll_fn(|_| {
            let mut state = lock(&self.0);
            state.are_held = false;
            if !state.informational.is_empty() {
                // The flush that takes them wakes this task.
                return Poll::Pending;
            }
            state.is_answering = false;
            state.has_switched = switches;
            Poll::Ready(())
        })
        .await;
    }

    pub fn with_trailers(&self, body: ReplyBody) -> WithTrailers {
        WithTrailers { body, replies: self.clone(), is_ending: false }
    }
}

fn encode(fields: &HeaderMap) -> Vec<u8> {
    let mut fields = fields.clone();
    headers::strip_hop_by_hop(&mut fields);
    let kept = fields.iter().filter(|(name, _)| *name != MARKER && *name != CONTENT_LENGTH);
    kept.flat_map(|(name, value)| [name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"].concat())
        .collect()
}

impl ClientStream {
    pub fn new(stream: Box<dyn Stream>, replies: Replies, idle: Duration) -> Self {
        Self {
            stream,
            replies,
            scanner: Scanner::default(),
            scanned: Bytes::new(),
            added: Bytes::new(),
            trailers: None,
            ahead: 0,
            end_of_input: None,
            idle,
        }
    }

    /// Moves what can be passed on into `buffer`.
    fn deliver(&mut self, buffer: &mut ReadBuf<'_>) {
        while buffer.remaining() > 0 {
            if self.scanned.is_empty() {
                self.scanned = match self.scanner.advance() {
                    Ok(Some(bytes)) => bytes,
                    Ok(None) => return,
                    Err(defect) => {
                        lock(&self.replies.0).defect = Some((self.scanner.heads, defect));
                        Bytes::from_static(STAND_IN)
                    }
                };
            }
            buffer.put_slice(&self.scanned.split_to(self.scanned.len().min(buffer.remaining())));
        }
    }

    fn poll_input(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.scanner.input.reserve(READ_BYTES);
        if ready!(pin!(self.stream.read_buf(&mut self.scanner.input)).poll(context))? == 0 {
            let timer = Box::pin(sleep(self.idle));
            self.end_of_input =
                Some(EndOfInput { probes: 0, since: Instant::now(), has_written: false, timer });
        }
        Poll::Ready(Ok(()))
    }

    /// Reads a body straight into hyper's buffer, and takes back whatever follows it.
    fn poll_body(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        let end = start + self.scanner.pass(buffer.filled().len() - start);
        self.scanner.input.extend_from_slice(buffer.filled().get(end..).unwrap_or_default());
        buffer.set_filled(end);
        self.deliver(buffer);
        Poll::Ready(Ok(()))
    }

    fn poll_added(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.added.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.added))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.added.advance(written),
            }
            self.note_write();
        }
        Poll::Ready(Ok(()))
    }

    fn note_write(&mut self) {
        if let Some(end) = &mut self.end_of_input {
            end.since = Instant::now();
            end.has_written = true;
        }
    }

    /// Takes what the exchange has left for a flush. Returns whether there is more to write now.
    fn take_additions(&mut self, context: &Context<'_>) -> bool {
        let mut state = lock(&self.replies.0);
        if let Some(trailers) = state.trailers.take() {
            self.trailers = Some(trailers);
            context.waker().wake_by_ref();
        }
        if state.informational.is_empty() || state.are_held {
            state.waker = Some(context.waker().clone());
            return false;
        }
        self.added = std::mem::take(&mut state.informational).into();
        self.added.advance(std::mem::take(&mut self.ahead).min(self.added.len()));
        context.waker().wake_by_ref();
        true
    }

    /// Fails if the client must be taken to have left. Returns whether there is a probe to write.
    fn watch(&mut self, context: &mut Context<'_>) -> io::Result<bool> {
        let State { is_answering, has_switched, .. } = *lock(&self.replies.0);
        if has_switched {
            return Ok(false);
        }
        if self.end_of_input.is_none()
            && self.scanner.is_at_rest()
            && self.poll_input(context)?.is_ready()
        {
            // hyper may be waiting for what has just been read.
            context.waker().wake_by_ref();
        }
        let Some(end) = &mut self.end_of_input else { return Ok(false) };
        let probe = if is_answering { limits::HALF_CLOSE_PROBES.get(end.probes) } else { None };
        let silence = if end.has_written { self.idle } else { limits::HALF_CLOSE_SILENCE };
        end.timer.as_mut().reset(end.since + probe.copied().unwrap_or(silence));
        if end.timer.as_mut().poll(context).is_pending() {
            return Ok(false);
        }
        if probe.is_none() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        end.probes += 1;
        self.added = REPLY_START.get(self.ahead..=self.ahead).unwrap_or_default().into();
        self.ahead += 1;
        Ok(true)
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        loop {
            self.deliver(buffer);
            if buffer.remaining() < room || room == 0 || self.end_of_input.is_some() {
                return Poll::Ready(Ok(()));
            }
            if self.scanner.is_passing() {
                return self.poll_body(context, buffer);
            }
            ready!(self.poll_input(context))?;
        }
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_added(context))?;
        let first = slices.iter().find(|slice| !slice.is_empty()).map_or(&[][..], |slice| slice);
        if self.ahead > 0 {
            let skipped = self.ahead.min(first.len());
            self.ahead -= skipped;
            return Poll::Ready(Ok(skipped));
        }
        if let Some(trailers) = self.trailers.take()
            && first.starts_with(LAST_CHUNK)
        {
            self.added = [LAST_CHUNK, &trailers].concat().into();
            return Poll::Ready(Ok(LAST_CHUNK.len()));
        }
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, slices))?;
        self.note_write();
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.poll_added(context))?;
            ready!(Pin::new(&mut self.stream).poll_flush(context))?;
            if !self.take_additions(context) && !self.watch(context)? {
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Body for WithTrailers {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.is_ending {
            let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?;
            let Some(trailers) = frame.as_ref().and_then(Frame::trailers_ref) else {
                return Poll::Ready(frame.map(Ok));
            };
            lock(&self.replies.0).trailers = Some(encode(trailers));
            self.is_ending = true;
        }
        // The flush that takes them wakes this task.
        if lock(&self.replies.0).trailers.is_some() { Poll::Pending } else { Poll::Ready(None) }
    }

    fn is_end_stream(&self) -> bool {
        !self.is_ending && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
