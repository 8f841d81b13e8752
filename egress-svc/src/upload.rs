//! A request's body: measured for the decision, then counted as it is sent.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Sleep, sleep, timeout};

use crate::connections::RevocationGuard;
use crate::meter::Meter;
use crate::{BoxError, limits};

pub struct Upload {
    /// The bytes that were read ahead in order to measure the body.
    held: Vec<u8>,
    /// The share of the gateway's memory that `held` takes.
    allowance: Option<OwnedSemaphorePermit>,
    trailers: Option<HeaderMap>,
    /// `None` once the client has sent it all.
    rest: Option<BoxBody<Bytes, BoxError>>,
    declared: Option<u64>,
    /// The client is waiting for `100 Continue`, which the first read of the body sends.
    expects_continue: bool,
    meter: Meter,
    /// One permit for each byte that all requests together may still hold.
    memory: Arc<Semaphore>,
    /// The longest silence in a body of known length. A body without one may be a stream, which can
    /// be idle for any time.
    longest_pause: Duration,
    pause: Option<Pin<Box<Sleep>>>,
    /// Resolves to whether the server wants the body, after `Expect: 100-continue` was passed on.
    consent: Option<Pin<Box<dyn Future<Output = bool> + Send + Sync>>>,
    guard: Arc<RevocationGuard>,
}

impl Upload {
    pub fn new(
        body: Incoming,
        expects_continue: bool,
        guard: Arc<RevocationGuard>,
        memory: Arc<Semaphore>,
        longest_pause: Duration,
    ) -> Self {
        Self {
            expects_continue,
            held: Vec::new(),
            allowance: None,
            trailers: None,
            declared: body.size_hint().exact(),
            rest: (!body.is_end_stream()).then(|| body.map_err(Into::into).boxed()),
            meter: Meter::default(),
            memory,
            longest_pause,
            pause: None,
            consent: None,
            guard,
        }
    }

    /// Makes the upload for a retry of a request that has no body.
    pub fn empty_copy(&self) -> Self {
        Self {
            held: Vec::new(),
            allowance: None,
            trailers: None,
            rest: None,
            pause: None,
            consent: None,
            meter: Meter::default(),
            memory: Arc::clone(&self.memory),
            guard: Arc::clone(&self.guard),
            ..*self
        }
    }

    /// If the client is waiting for `100 Continue`, holds the body back until the returned sender
    /// says whether the server wants it.
    pub fn wait_for_continue(&mut self) -> Option<mpsc::Sender<bool>> {
        let (answer, mut answers) = mpsc::channel(1);
        let consent = async move {
            let is_refused =
                timeout(limits::CONTINUE_TIMEOUT, answers.recv()).await == Ok(Some(false));
            if is_refused {
                // Failing the body ends the connection, on which the refusal is still arriving.
                sleep(limits::DRAIN_TIMEOUT).await;
            }
            !is_refused
        };
        if !self.expects_continue || self.is_end_stream() {
            return None;
        }
        self.consent = Some(Box::pin(consent));
        Some(answer)
    }

    /// The length that the client gave. hyper delivers no more than that.
    pub fn declared(&self) -> Option<u64> {
        self.declared
    }

    pub fn meter(&self) -> Meter {
        self.meter.clone()
    }

    /// The size for the decision. The body that is sent is never larger.
    ///
    /// A body of unknown length is read to its end. If it is too large or too slow for that, the
    /// answer is `UNMEASURED_BYTES`, which fails every rule that caps a size.
    pub async fn measure(&mut self, pause: Duration, limit: usize) -> Result<u64, BoxError> {
        if let Some(length) = self.declared {
            return Ok(length);
        }
        let whole = self.read_whole(pause, limit).await?;
        Ok(whole.map_or(limits::UNMEASURED_BYTES, |body| body.len() as u64))
    }

    /// The whole body, unless it is over `limit` or too slow. What is read is still sent.
    pub async fn read_whole(
        &mut self,
        pause: Duration,
        limit: usize,
    ) -> Result<Option<&[u8]>, BoxError> {
        if self.declared.is_some_and(|length| length > limit as u64) {
            return Ok(None);
        }
        self.expects_continue = false;
        let deadline = Instant::now() + limits::HOLD_TIMEOUT;
        while let Some(rest) = &mut self.rest {
            if self.held.len() > limit || Instant::now() > deadline {
                return Ok(None);
            }
            let Ok(frame) = timeout(pause, rest.frame()).await else { return Ok(None) };
            match frame.transpose()?.map(Frame::into_data) {
                Some(Ok(chunk)) => {
                    if !self.hold(&chunk) {
                        return Ok(None);
                    }
                }
                Some(Err(frame)) => self.trailers = frame.into_trailers().ok(),
                None => self.rest = None,
            }
        }
        Ok(Some(&self.held))
    }

    /// The part of the body that has been read so far.
    pub fn beginning(&self) -> &[u8] {
        &self.held
    }

    /// Replaces a body that has been read whole.
    pub fn replace(&mut self, head: &mut Parts, body: Vec<u8>) {
        if let Some(length) = head.headers.get_mut(CONTENT_LENGTH) {
            *length = body.len().into();
        }
        self.declared = self.declared.map(|_| body.len() as u64);
        self.held = body;
    }

    /// Takes the next bytes out of the body. They are neither sent nor counted.
    pub async fn take_chunk(&mut self) -> Result<Option<Bytes>, BoxError> {
        let frame = std::future::poll_fn(|context| self.poll_next(context)).await.transpose()?;
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }

    /// Puts a body of known length in the place of one that has been taken.
    pub fn replace_stream(&mut self, head: &mut Parts, body: BoxBody<Bytes, BoxError>) {
        let length = body.size_hint().lower();
        head.headers.insert(CONTENT_LENGTH, length.into());
        self.declared = Some(length);
        self.rest = Some(body);
    }

    /// Keeps the chunk, and says whether the gateway had room for it.
    fn hold(&mut self, chunk: &[u8]) -> bool {
        self.held.extend(chunk);
        let charged = chunk.len().min(self.held.len().saturating_sub(limits::FREELY_HELD_BYTES));
        let bytes = u32::try_from(charged).unwrap_or(u32::MAX);
        let Ok(share) = Arc::clone(&self.memory).try_acquire_many_owned(bytes) else {
            return false;
        };
        match &mut self.allowance {
            Some(allowance) => allowance.merge(share),
            None => self.allowance = Some(share),
        }
        true
    }

    /// Whether a body of known length has been silent for too long.
    fn has_stalled(&mut self, context: &mut Context<'_>) -> bool {
        let start = || Box::pin(sleep(self.longest_pause));
        self.declared.is_some()
            && self.pause.get_or_insert_with(start).as_mut().poll(context).is_ready()
    }

    fn poll_next(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.held.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.held).into()))));
        }
        // hyper asks for more only when it has written nearly all that it was given.
        self.allowance = None;
        self.expects_continue = false;
        if let Some(rest) = &mut self.rest {
            match ready!(Pin::new(rest).poll_frame(context)) {
                None => self.rest = None,
                frame => return Poll::Ready(frame),
            }
        }
        Poll::Ready(self.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(consent) = &mut self.consent {
            let is_wanted = ready!(consent.as_mut().poll(context));
            self.consent = None;
            if !is_wanted {
                return Poll::Ready(Some(Err("the server has refused the request's body".into())));
            }
        }
        let frame = match self.poll_next(context) {
            Poll::Ready(frame) => frame.transpose()?,
            Poll::Pending if self.has_stalled(context) => {
                return Poll::Ready(Some(Err("the request's body has stalled".into())));
            }
            Poll::Pending => return Poll::Pending,
        };
        self.pause = None;
        let bytes = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        if frame.is_some() && !self.meter.count(bytes as u64) {
            return Poll::Ready(Some(Err("the request's body ran past its recorded size".into())));
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty()
            && self.trailers.is_none()
            && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        if self.declared.is_none() {
            return SizeHint::default();
        }
        self.rest.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for Upload {
    /// Many clients read the answer only after their last write, and a closed connection would
    /// show them a broken pipe in place of the refusal.
    fn drop(&mut self) {
        self.meter.end();
        let unread =
            self.rest.take().filter(|rest| !rest.is_end_stream() && !self.expects_continue);
        if let (Some(mut rest), Ok(runtime)) = (unread, Handle::try_current()) {
            runtime.spawn(timeout(limits::DRAIN_TIMEOUT, async move {
                while let Some(Ok(_)) = rest.frame().await {}
            }));
        }
    }
}
