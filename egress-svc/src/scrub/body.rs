//! A reply's body without the secret.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use hyper::body::{Body, Frame};

use super::{ScrubStream, Scrubber};
use crate::framing::Framing;
use crate::{BoxError, ReplyBody};

pub struct ScrubbedBody {
    body: ReplyBody,
    scrubbing: ScrubStream,
    framing: Option<Framing>,
    trailers: Option<HeaderMap>,
    ended: bool,
}

impl Scrubber {
    /// Scrubs a body as it streams. With `framing`, each message keeps its length, and is passed on
    /// whole as soon as it ends.
    pub fn body(&self, body: ReplyBody, framing: Option<Framing>) -> ScrubbedBody {
        let scrubber = if framing.is_some() { self.clone().keeping_length() } else { self.clone() };
        ScrubbedBody { body, scrubbing: scrubber.start(), framing, trailers: None, ended: false }
    }
}

impl ScrubbedBody {
    fn advance(&mut self, mut chunk: &[u8]) -> Result<Vec<u8>, BoxError> {
        let Some(framing) = &mut self.framing else {
            return Ok(self.scrubbing.advance(chunk, false));
        };
        let mut clean = Vec::with_capacity(chunk.len());
        while !chunk.is_empty() {
            let (part, ends) = framing.take(&mut chunk)?;
            clean.extend(self.scrubbing.advance(part, ends));
        }
        Ok(clean)
    }
}

impl Body for ScrubbedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        while !this.ended {
            let frame = ready!(Pin::new(&mut this.body).poll_frame(context)).transpose()?;
            let clean = match frame.map(Frame::into_data) {
                Some(Ok(chunk)) => this.advance(&chunk)?,
                last => {
                    let trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    this.trailers =
                        trailers.map(|trailers| this.scrubbing.scrubber.headers(&trailers));
                    this.ended = true;
                    this.scrubbing.advance(&[], true)
                }
            };
            if !clean.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(clean.into()))));
            }
        }
        Poll::Ready(this.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }
}
